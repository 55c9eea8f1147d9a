"""The plain scan: the true distance to every row."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from nearbound.collectors import offer_all, threshold
from nearbound.metrics.base import Metric
from nearbound.runtime.jit import frozen, kernel
from nearbound.runtime.lanes import F64, Code, Pointer, Value, Variable, emitted
from nearbound.runtime.threads import checkpoint, run_jobs, run_slices
from nearbound.stores.values import Measure, Values, measure_rows, widen

WORK_IN_A_CALL = 3e8  # dimensions of pairs: some tens of milliseconds, so that Ctrl-C is prompt
WORK_FOR_A_THREAD = 3e6  # less is not worth waking one


def pair_work(values: Values, metric: Metric) -> float:
    """The time for one true distance, in dimensions of a Euclidean one."""
    return (values.array.shape[1] + 24) * metric.work


def _slots(values: Values) -> int:
    """How many widened queries fit in cache together."""
    return max(4, min(64, 2**15 // values.array.shape[1] & -4))


def _block(values: Values) -> int:
    return max(16, min(256, 2**17 // values.array.strides[0] & -4))


@emitted(types.UniTuple(types.float64, 2))
def _least_and_sum(code: Code, distances: Pointer, count: Value) -> tuple[Value, Value]:
    """Lanes past `count` repeat the last distance, as `measure_rows` leaves them."""
    least, total = Variable(code.constant(np.inf, F64, 4)), Variable(code.constant(0, F64, 4))
    with code.loop(0, count, 4) as at:
        values = (distances + at).load(4)
        least.value, total.value = least.value.at_most(values), total.value + values
    return least.value.fold(Value.at_most), total.value.fold()


@kernel
def _offer_rows(measure: Any, first: int, slots: int, rows: Any, collector: Any) -> float:
    """Offer the rows to queries first..first+slots-1. Returns the sum of the distances."""
    block, total = measure.distances.shape[1] - 4, 0.0
    for slot in range(slots):
        widen(measure.queries, first + slot, measure.widened[slot])
    for start in range(0, len(rows), block):
        count = min(block, len(rows) - start)
        measure_rows(measure, slots, rows[start:], count)
        for slot in range(slots):
            least, part = _least_and_sum(measure.distances[slot], count)
            total += part
            if least <= threshold(collector, first + slot):
                offer_all(collector, first + slot, rows[start:], measure.distances[slot], count)
    return total


@kernel
def _write_block(measure: Any, first: int, slots: int, rows: Any, out: Any) -> None:
    block = measure.distances.shape[1] - 4
    for slot in range(slots):
        widen(measure.queries, first + slot, measure.widened[slot])
    for start in range(0, len(rows), block):
        count = min(block, len(rows) - start)
        measure_rows(measure, slots, rows[start:], count)
        for slot in range(slots):
            line, distances = out[first + slot, rows[start] :], measure.distances[slot]
            for place in range(count):
                line[place] = distances[place]


@kernel
def _write_pairs(measure: Any, queries: Any, rows: Any, out: Any) -> None:
    for pair in range(len(out)):
        widen(measure.queries, queries[pair], measure.widened)
        measure_rows(measure, 1, rows[pair:], 1)
        out[pair] = measure.distances[0, 0]


def _numbers(part: slice | range) -> np.ndarray:
    return frozen(np.arange(part.start, part.stop, dtype=np.int32))


class PlainScan:
    name = "plain"
    nbytes = 0

    def __init__(self, values: Values, metric: Metric, suspect: Callable[[], None] = lambda: None) -> None:
        """`suspect` is called when a distance is not finite, for rows that nobody has checked yet."""
        self.values, self.metric, self._suspect = values, metric, suspect

    def batch_size(self, k: int) -> int:
        return max(_slots(self.values), int(WORK_IN_A_CALL / self.query_work()) // 10)

    def query_work(self) -> float:
        return max(len(self.values), 1) * pair_work(self.values, self.metric)

    def collect(self, queries: Values, collector: Any, part: int = 0, parts: int = 1) -> None:
        count = len(self.values)
        self.offer(queries, range(count * part // parts, count * (part + 1) // parts), collector)

    def offer(self, queries: Values, rows: range | np.ndarray, collector: Any) -> None:
        """Offer just these rows."""
        measure, step = self._measure(queries)
        for start in range(0, len(rows), step):
            some = rows[start : start + step]
            picks = _numbers(some) if isinstance(some, range) else frozen(some)
            for first in range(0, len(queries), len(measure.widened)):
                checkpoint()
                if (
                    not _offer_rows(measure, first, min(len(measure.widened), len(queries) - first), picks, collector)
                    < np.inf
                ):
                    self._suspect()

    def _measure(self, queries: Values) -> tuple[Measure, int]:
        """Space for these queries, and how many rows one kernel call may take."""
        slots = max(1, min(_slots(self.values), len(queries)))
        step = int(WORK_IN_A_CALL / (slots + 4) / pair_work(self.values, self.metric))
        return self.values.measure(self.metric, queries, slots, _block(self.values)), max(step, 16)

    def matrix(self, queries: Values, threads: int) -> np.ndarray:
        """(queries, rows) distances."""
        out = np.empty((len(queries), len(self.values)))
        if not out.size:
            return out
        threads = max(1, min(threads, int(len(queries) * self.query_work() / WORK_FOR_A_THREAD)))
        measure, step = self._measure(queries)
        slots = len(measure.widened)
        tall = slots * max(1, min(step // len(self.values), len(queries) // slots // threads // 4))
        down = -(-len(queries) // tall)
        wide = min(step, -(-len(self.values) // -(-threads // down)))
        across = -(-len(self.values) // wide)

        def fill(number: int) -> None:
            top, left = number // across * tall, number % across * wide
            rows, own = _numbers(range(left, min(left + wide, len(self.values)))), self._measure(queries)[0]
            for first in range(top, min(top + tall, len(queries)), slots):
                _write_block(own, first, min(slots, len(queries) - first), rows, out)

        run_jobs(fill, down * across, threads, "Measuring")
        return out

    def pairs(self, queries: Values, threads: int) -> np.ndarray:
        """The distance of query i from row i. A single query or row is paired with all of the others."""
        out = np.empty(len(self.values) if len(queries) == 1 else len(queries))

        def fill(part: slice) -> None:
            numbers = _numbers(part)
            picks = (frozen(numbers * (len(side) > 1)) for side in (queries, self.values))
            _write_pairs(self.values.measure(self.metric, queries, 1, 1), *picks, out[part])

        run_slices(fill, len(out), int(WORK_FOR_A_THREAD / pair_work(self.values, self.metric)), threads)
        return out
