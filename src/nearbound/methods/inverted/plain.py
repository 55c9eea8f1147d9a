"""The plain scan of sparse rows: the true distance to every row, for sixteen queries at a time."""

from typing import Any, NamedTuple

import numpy as np

from nearbound.collectors import offer, threshold
from nearbound.methods.base import Method, Work
from nearbound.methods.plain import WORK_FOR_A_THREAD, WORK_IN_A_CALL
from nearbound.metrics.base import Metric
from nearbound.runtime.jit import frozen, kernel
from nearbound.runtime.threads import checkpoint, run_jobs, run_slices
from nearbound.stores.sparse.measure import ROOM, SparseMeasure, measure_sparse, scatter
from nearbound.stores.sparse.values import SparseValues, parts_of

_LANES = 16


class DistanceMatrix(NamedTuple):
    """A collector that keeps everything."""

    distances: np.ndarray  # (queries, rows) float64


@threshold.of(DistanceMatrix)
def _no_limit(collector: Any, query: Any) -> Any:
    return np.inf


@offer.of(DistanceMatrix)
def _write(collector: Any, query: Any, row: Any, distance: Any) -> Any:
    collector.distances[query, row] = distance


@kernel
def _scatter(measure: Any, first: int, last: int) -> None:
    scatter(measure, first, last)


@kernel
def _offer_picks(measure: Any, first: int, last: int, picks: Any, swapped: bool, collector: Any) -> None:
    for start in range(0, len(picks), ROOM):
        count = min(ROOM, len(picks) - start)
        measure_sparse(measure, picks[start:], count)
        for lane in range(last - first):
            for place in range(count):
                query, row = np.int64(first + lane), np.int64(picks[start + place])
                if swapped:
                    query, row = row, query
                if measure.distances[place, lane] <= threshold(collector, query):
                    offer(collector, query, row, measure.distances[place, lane])


@kernel
def _write_pairs(measure: Any, picks: Any, out: Any) -> None:
    for pair in range(len(picks)):
        if pair < len(measure.queries.starts) - 1:
            scatter(measure, pair, pair + 1)
        measure_sparse(measure, picks[pair:], 1)
        out[pair] = measure.distances[0, 0]


def as_float64(values: Any) -> SparseValues:
    return values if values.dtype == np.float64 else values.with_array(values.array.astype(np.float64))


def _numbers(first: int, last: int) -> np.ndarray:
    return frozen(np.arange(first, last, dtype=np.int32))


def row_work(values: SparseValues, metric: Metric) -> float:
    """The work in measuring one row, for one query or a full set of lanes."""
    return (values.mean_length + 12) * metric.work


class SparseScan(Method):
    name, shares_rows = "plain", True

    def __init__(
        self, values: SparseValues, metric: Metric, rows: np.ndarray | None = None, swapped: bool = False
    ) -> None:
        """Scan the given rows, or all. Every metric is symmetric, so rows that are far longer than the
        queries can be `swapped` with them: the rows are scattered, and a pair costs as much as the query is long.
        """
        self.values, self.metric, self._swapped = values, metric, swapped
        self._rows = _numbers(0, len(values)) if rows is None else frozen(rows.astype(np.int32, copy=False))
        self.count, self.shares_rows = len(self._rows), not swapped
        self.work = Work((self.count + 1) * (30 if swapped else row_work(values, metric) / _LANES + 2))

    def time_for(self, queries: int) -> float:
        return self.work.arithmetic * max(1, _LANES / queries)

    def batch_size(self, k: int) -> int:
        return 2**20 if self._swapped else _LANES * max(1, int(WORK_IN_A_CALL / 100 / self.work.arithmetic))

    def collect(self, queries: Any, collector: Any, part: int = 0, parts: int = 1) -> None:
        if self._swapped:
            return self._sweep(as_float64(self.values), queries, _numbers(0, len(queries)), collector)
        picks = self._rows[self.count * part // parts : self.count * (part + 1) // parts]
        return self._sweep(as_float64(queries), self.values, picks, collector)

    def _sweep(self, scattered: SparseValues, swept: SparseValues, picks: np.ndarray, collector: Any) -> None:
        measure = SparseMeasure.of(swept, scattered, self.metric, _LANES)
        # At worst a pair also walks through the whole query.
        step = max(16, int(3 * WORK_IN_A_CALL / (row_work(swept, self.metric) + row_work(scattered, self.metric))))
        for first in range(0, len(scattered), _LANES):
            last = min(first + _LANES, len(scattered))
            _scatter(measure, first, last)
            for start in range(0, len(picks), step):
                checkpoint()
                _offer_picks(measure, first, last, picks[start : start + step], self._swapped, collector)

    def matrix(self, queries: SparseValues, threads: int) -> np.ndarray:
        """(queries, rows) distances."""
        out = np.empty((len(queries), len(self.values)))
        threads = max(1, min(threads, int(len(queries) * self.work.arithmetic / WORK_FOR_A_THREAD)))
        size = min(self.batch_size(0), -(-len(queries) // threads // _LANES) * _LANES)
        run_slices(
            lambda part: self.collect(queries[part], DistanceMatrix(out[part])), len(out), size, threads, "Measuring"
        )
        return out

    def pairs(self, queries: SparseValues, threads: int) -> np.ndarray:
        """The distance of query i from row i. A single query or row is paired with all of the others."""
        a, b = (self.values, queries) if len(self.values) == 1 != len(queries) else (queries, self.values)
        out = np.empty(len(b))
        costs = b.starts + 16 * np.arange(len(b.starts)) + (a.starts if len(a) > 1 else 0)
        parts = list(parts_of(costs, 2**19 + len(a.array) * (len(a) == 1)))

        def fill(number: int) -> None:
            part = parts[number]
            measure = SparseMeasure.of(b, as_float64(a if len(a) == 1 else a[part]), self.metric, 1)
            _write_pairs(measure, _numbers(part.start, part.stop), out[part])

        run_jobs(fill, len(parts), threads)
        return out
