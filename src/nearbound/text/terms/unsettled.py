"""One query on a collection that has just changed.

A change moves every weight, and rebuilding the inverted lists costs as much as some ten passes over the counts. So the
first few queries make such a pass instead. It leaves a handful of rows, which get just a rebuild's weights.
"""

from typing import Any

import numpy as np

from nearbound.text.terms.counts import Counts
from nearbound.text.terms.weights import Weights

Run = tuple[Counts, np.ndarray | None]  # with its remaining rows, or None for all
_ROUNDING = 1e-5  # of a product of float32 weights that are never negative


def _looked_up(values: np.ndarray, keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The value of each wanted key, or 0. Both are sorted, and the fewer are searched for among the more."""
    if keys is wanted:
        return values
    found, (few, many) = np.zeros(len(wanted), values.dtype), sorted((keys, wanted), key=len)
    places = np.searchsorted(many, few)
    shared = np.flatnonzero(many.take(places, mode="clip") == few)
    ours, theirs = (shared, places[shared]) if few is keys else (places[shared], shared)
    found[theirs] = values[ours]
    return found


def _statistics(run: Counts, kept: np.ndarray | None) -> tuple[np.ndarray, int, int]:
    if kept is None:
        return run.frequencies, len(run), run.tokens
    removed = run.rows(np.delete(np.arange(len(run)), kept))
    return run.frequencies - removed.frequencies, len(kept), run.tokens - removed.tokens


class Unsettled:
    """For the metrics that rank as the product of the weights does."""

    def __init__(self, runs: tuple[Run, ...], weighting: str, metric: str) -> None:
        self._runs, self._settings = runs, (weighting, metric)
        self._held, sizes, tokens = zip(*(_statistics(*run) for run in runs), strict=True)
        self._size, self._tokens = sum(sizes), sum(tokens)

    def _frequencies(self, keys: np.ndarray) -> Any:
        return sum(_looked_up(held, run.keys, keys) for held, (run, _) in zip(self._held, self._runs, strict=True))

    def _weights(self, keys: np.ndarray) -> Weights:
        return Weights(keys, self._frequencies(keys), self._size, self._tokens, *self._settings)

    def known(self, keys: np.ndarray) -> np.ndarray:
        """The distinct keys that some document holds."""
        distinct = np.unique(keys)
        return distinct[self._frequencies(distinct) > 0]

    def shortlist(self, query: np.ndarray, k: int, allowed: np.ndarray | None, threads: int) -> np.ndarray:
        """The positions of the documents that can be among the k best for a query's keys."""
        known, parts = self.known(query), []
        _, asked = self._weights(known).query(query)
        for run, kept in self._runs:
            products = self._weights(run.keys).products(run, _looked_up(asked, known, run.keys), threads)
            parts.append(products if kept is None else products[kept])
        products = np.concatenate(parts) if allowed is None else np.concatenate(parts) * allowed
        related = np.flatnonzero(products > 0)
        if len(related) <= k:
            return related
        return related[products[related] >= np.partition(products[related], -k)[-k] * (1 - _ROUNDING)]

    def vectors(self, query: np.ndarray, rows: Counts) -> tuple[np.ndarray, np.ndarray, Any]:
        """The query's columns and weights, and the rows' matrix, over only the terms that they have."""
        keys = np.union1d(self.known(query), rows.keys)
        weights = self._weights(keys)
        return *weights.query(query), weights.matrix(rows.among(keys), 1)
