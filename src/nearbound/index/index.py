"""The index: vectors prepared once and searched many times."""

import math
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nearbound.index.arrays import as_array, as_matrix
from nearbound.index.neighbors import Neighbors
from nearbound.index.vectors import as_queries, owned, storage_type, whole_number
from nearbound.methods import batches
from nearbound.methods.plain import PlainScan
from nearbound.metrics import find_metric
from nearbound.runtime.threads import thread_count

METHODS = ("auto", "scan", "plain")
_FEWEST_ENCODED = 2**15  # values; fewer are searched faster without codes


class Index:
    def __init__(
        self,
        vectors: ArrayLike,
        metric: str = "cosine",
        *,
        p: float | None = None,
        recall: float = 1.0,
        method: str = "auto",
        dtype: DTypeLike | None = None,
        threads: int | None = None,
        seed: int = 0,
    ) -> None:
        self._metric, self._threads = find_metric(metric, p), threads
        if method not in METHODS:
            raise ValueError(f"Unknown method {method!r}. Choose one of: {', '.join(METHODS)}.")
        seed, workers = whole_number(seed, "seed", 0), thread_count(threads)
        kept_as = None if dtype is None else storage_type(dtype)
        self._values = values = owned(as_matrix(vectors, "vectors"), self._metric, kept_as, workers)
        self._method: Any = PlainScan(values, self._metric)
        pays = method == "auto" and len(values) >= 256 and len(values) * (values.dim + 24) >= _FEWEST_ENCODED
        if self._metric.geometry and len(values) and (pays or method == "scan"):
            from nearbound.methods.scan import Scan

            self._method = Scan.build(values, self._metric, workers, seed)

    def __len__(self) -> int:
        return len(self._values)

    @property
    def nbytes(self) -> int:
        return self._values.array.nbytes + self._method.nbytes

    def _workers(self, threads: int | None) -> int:
        return thread_count(self._threads if threads is None else threads)

    def search(
        self, queries: ArrayLike, k: int = 10, *, recall: float | None = None, threads: int | None = None
    ) -> Neighbors:
        given, k, threads = (
            as_array(queries, "queries"),
            min(whole_number(k, "k", 1), len(self)),
            self._workers(threads),
        )
        wanted = as_queries(np.atleast_2d(given), self._values, self._metric, threads)
        rows, distances = batches.nearest(self._method, wanted, k, threads)
        return (
            Neighbors(rows, distances, self._metric)
            if given.ndim == 2
            else Neighbors(rows[0], distances[0], self._metric)
        )

    def similar(self, ids: ArrayLike | None = None, k: int = 10, *, threads: int | None = None) -> Neighbors:
        k = max(0, min(whole_number(k, "k", 1), len(self) - 1))
        own = np.arange(len(self)) if ids is None else np.asarray(ids)
        queries = self._values if ids is None else self._values[own.ravel()]
        rows, distances = batches.nearest(self._method, queries, min(k + 1, len(self)), self._workers(threads))
        keep = rows != own.reshape(-1, 1)
        keep[:, -1:] &= ~keep.all(axis=1, keepdims=True)
        return Neighbors(rows[keep].reshape(*own.shape, k), distances[keep].reshape(*own.shape, k), self._metric)

    def within(self, queries: ArrayLike, radius: float, *, threads: int | None = None) -> Neighbors | list[Neighbors]:
        if not isinstance(radius, Real) or math.isnan(radius):
            raise ValueError(f"radius must be a number, not {radius!r}.")
        given, threads = as_array(queries, "queries"), self._workers(threads)
        wanted = as_queries(np.atleast_2d(given), self._values, self._metric, threads)
        found = [
            Neighbors(*pair, self._metric) for pair in batches.within(self._method, wanted, float(radius), threads)
        ]
        return found if given.ndim == 2 else found[0]
