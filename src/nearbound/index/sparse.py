"""Searches of a segment of sparse rows. They are always exact."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nearbound.index.searchers import Searcher
from nearbound.methods.base import Method
from nearbound.methods.inverted.keys import rule_of
from nearbound.methods.inverted.lists import InvertedLists
from nearbound.methods.inverted.plain import SparseScan
from nearbound.methods.plain import WORK_IN_A_CALL
from nearbound.methods.planner import EXACT_METHODS, Planner
from nearbound.metrics.base import Metric
from nearbound.stores.sparse import SparseValues

_LONE_CALL_SAVES = 3e4  # work in Python, which a search through the lists can skip


def sparse_method(values: SparseValues, metric: Metric, method: str) -> Any:
    if method not in ("auto", *EXACT_METHODS):
        raise ValueError(f"method={method!r} needs dense vectors. Leave method out: sparse ones are searched exactly.")
    is_plain = method == "plain" or rule_of(metric, values.dim) is None
    return SparseScan(values, metric) if is_plain else InvertedLists(values, metric)


class SparseSearcher(Searcher):
    def __init__(self, method: Any) -> None:
        super().__init__(Planner(method))
        self._method = method

    @property
    def extra_bytes(self) -> int:
        """Beside the values themselves: where they lie, and the lists once they are made."""
        rows = self._method.values
        return rows.starts.nbytes + rows.columns.nbytes + getattr(self._method, "nbytes", 0)

    def ready(self, threads: int | None) -> "SparseSearcher":
        """Make the lists now, or the first search will."""
        if isinstance(self._method, InvertedLists):
            self._method.postings(threads)
        return self

    def _checked(self, method: Method) -> Method:
        self.ready(1)  # before threads share the search, and each would make its own
        return method

    def some(self, rows: np.ndarray, once: bool = False) -> "SparseSearcher":
        whole = self._method
        scan = SparseScan(whole.values, whole.metric, rows)
        if isinstance(whole, SparseScan) or scan.time_for(1) + _LONE_CALL_SAVES * (not once) < whole.time_for(1):
            return SparseSearcher(scan)
        return SparseSearcher(whole.only(rows))

    def _prepare(self, k: int, recall: float, threads: int | None) -> Callable | None:
        if isinstance(self._method, InvertedLists) and self._method.time_for(1) < WORK_IN_A_CALL:
            return self._method.prepare_lone(k)
        return None
