"""Metrics that count dimensions."""

import numpy as np

from nearbound.metrics.base import Metric
from nearbound.metrics.pairs import Pairs
from nearbound.runtime.lanes import F64, Value


def _mismatches(pairs: Pairs) -> Value:
    return pairs.total((lambda q, x: (q ^ x).apply("ctpop")) if pairs.element.packed else Value.differs)


class Hamming(Metric):
    name, counts_matches = "hamming", True

    def emit(self, pairs: Pairs) -> Value:
        return _mismatches(pairs) / pairs.dim.to(F64)

    def similarity(self, distances: np.ndarray) -> np.ndarray:
        return 1 - distances


class Jaccard(Hamming):
    """Any non-zero value counts as true, so its rows are always packed."""

    name = "jaccard"

    def emit(self, pairs: Pairs) -> Value:
        return _mismatches(pairs) / pairs.total(lambda q, x: (q | x).apply("ctpop")).at_least(1)
