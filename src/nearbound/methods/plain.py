"""The plain scan: the true distance to every row."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numba import types

from nearbound.collectors import Nearest, finish_one, offer_all, threshold
from nearbound.methods import small
from nearbound.methods.base import MOST_RANKED, Method, Work, pair_work
from nearbound.metrics.base import Metric
from nearbound.metrics.pairs import Element, zipped_address
from nearbound.metrics.panels import MOST_QUERIES, PANEL_ROWS, WIDEST_PANEL, bytes_pay, panel_address, spare_lines
from nearbound.runtime.jit import frozen, inner, kernel
from nearbound.runtime.lanes import F64, VOID, Code, Pointer, Value, Variable, emitted
from nearbound.runtime.prepared import prepared
from nearbound.runtime.threads import checkpoint, run_jobs, run_slices
from nearbound.stores.seals import emit_test
from nearbound.stores.shorts import GEOMETRIES
from nearbound.stores.values import Measure, Values, is_ordinary, measure_rows, widen

WORK_IN_A_CALL = 3e7  # some tens of milliseconds, so that Ctrl-C is prompt
FETCHED_AHEAD = 8  # rows
WORK_FOR_A_THREAD = 1.5e5  # less is not worth waking one
_PANELS_PAY_FROM = 8  # queries
_SIEVE_PAYS_FROM = 4e4  # work
_RUN = 32  # distances that are tested together


def can_sieve(metric: Metric) -> bool:
    return metric.geometry in GEOMETRIES and not metric.uses_norms


def _slots(values: Values) -> int:
    """How many widened queries fit in cache together."""
    return max(4, min(MOST_QUERIES, 2**16 // values.array.shape[1] & -8))


def _block(values: Values, slots: int) -> int:
    """How many rows are measured at a time."""
    return max(16, min(1024 if slots == 1 else 256, 2**19 // values.row_bytes & -PANEL_ROWS))


@emitted(types.UniTuple(types.float64, 2))
def _least_and_sum(code: Code, distances: Pointer, count: Value) -> tuple[Value, Value]:
    """Lanes past `count` repeat the last distance, as `measure_rows` leaves them."""
    least, total = Variable(code.constant(np.inf, F64, _RUN)), Variable(code.constant(0, F64, _RUN))
    for start, stop, lanes, left in ((0, count & -_RUN, _RUN, 4), (count & -_RUN, count, 4, 1)):
        with code.loop(start, stop, lanes) as at:
            values = (distances + at).load(lanes)
            least.value, total.value = least.value.at_most(values), total.value + values
        least, total = Variable(least.value.fold(Value.at_most, left)), Variable(total.value.fold(lanes=left))
    return least.value, total.value


@inner
def offer_rows(measure: Any, members: Any, rows: Any, collector: Any) -> float:
    """Offer the rows to the member queries. Returns the sum of the distances."""
    block, total = measure.distances.shape[1] - 4, 0.0
    for first in range(0, len(members), len(measure.widened)):
        slots = min(len(measure.widened), len(members) - first)
        for slot in range(slots):
            widen(measure.queries, members[first + slot], measure.widened[slot])
        for start in range(0, len(rows), block):
            count = min(block, len(rows) - start)
            measure_rows(measure, slots, rows[start:], count)
            for slot in range(slots):
                query = np.int64(members[first + slot])
                least, part = _least_and_sum(measure.distances[slot], count)
                total += part
                for at in range(0, count if least <= threshold(collector, query) else 0, _RUN):
                    distances, some = measure.distances[slot, at:], min(_RUN, count - at)
                    if _least_and_sum(distances, some)[0] <= threshold(collector, query):
                        offer_all(collector, query, rows[start + at :], distances, some)
    return total


@inner
def offer_measured(measure: Any, query: int, rows: Any, count: int, collector: Any) -> None:
    """Offer one query a few scattered rows, the first FETCHED_AHEAD of which are already on their way from memory."""
    widen(measure.queries, query, measure.widened)
    measure_rows(measure, 1, rows, count)
    offer_all(collector, query, rows, measure.distances[0], count)


@kernel
def _offer_rows(measure: Any, members: Any, rows: Any, collector: Any) -> float:
    return offer_rows(measure, members, rows, collector)


@inner
def _search_one(state: Any) -> int:
    measure, members, rows, collector = state
    offer_rows(measure, members, rows, collector)
    return finish_one(collector, is_ordinary(measure))


def _emit_measure(code: Code, measure: Any, picks: Pointer, count: Value, *queries_and_out: Any) -> None:
    """Like `measure_rows`, but the routine's last arguments are given."""
    emit_test(code, measure.seals, measure.data, picks, count)
    code.call(measure.routine, VOID, measure.data, measure.queries.width, measure.dim, picks, count, *queries_and_out)


@emitted()
def _measure_in_place(code: Code, measure: Any, slots: Value, picks: Pointer, out: Pointer) -> None:
    queries = measure.widened, slots, measure.widened.shape[1]
    _emit_measure(code, measure, picks, picks.shape[0], *queries, out + picks[0], out.shape[1])


@kernel
def _write_block(measure: Any, top: int, bottom: int, rows: Any, block: int, out: Any) -> None:
    """The routines write whole vectors, so the last few rows' distances take a detour."""
    whole = len(rows) & -PANEL_ROWS
    for first in range(top, bottom, len(measure.widened)):
        slots = min(len(measure.widened), bottom - first)
        for slot in range(slots):
            widen(measure.queries, first + slot, measure.widened[slot])
        for start in range(0, whole, block):
            _measure_in_place(measure, slots, rows[start : min(start + block, whole)], out[first:])
        if whole < len(rows):
            measure_rows(measure, slots, rows[whole:], len(rows) - whole)
            for slot in range(slots):
                for place in range(whole, len(rows)):
                    out[first + slot, rows[place]] = measure.distances[slot, place - whole]


@emitted()
def _measure_zipped(code: Code, measure: Any, first: Value, step: Value, picks: Pointer, out: Pointer) -> None:
    queries, count = measure.queries.data, picks.shape[0]
    _emit_measure(code, measure, picks, count, queries.row(first * step), count, queries.shape[1] * step, out, count)


@kernel
def _write_pairs(measure: Any, first: int, step: int, rows: Any, out: Any) -> None:
    _measure_zipped(measure, first, step, rows, out)


def numbers(part: slice | range | np.ndarray) -> np.ndarray:
    return part if isinstance(part, np.ndarray) else frozen(np.arange(part.start, part.stop, dtype=np.int32))


class PlainScan(Method):
    name, shares_rows = "plain", True

    def __init__(
        self, values: Values, metric: Metric, rows: np.ndarray | None = None, suspect: Callable[[], None] = lambda: None
    ) -> None:
        """Scan the given rows, or all. `suspect` is called when a distance is not finite, for unchecked values."""
        self.values, self.metric, self.suspect = values, metric, suspect
        self._rows = range(len(values)) if rows is None else frozen(np.ascontiguousarray(rows, np.int32))
        self.count = len(self._rows)
        self.streamed_bytes = self.count * values.row_bytes
        self.work = Work((self.count + 1) * pair_work(values, metric), self.streamed_bytes)

    def only(self, allowed: np.ndarray) -> "PlainScan":
        return PlainScan(self.values, self.metric, np.flatnonzero(allowed))

    def row_numbers(self) -> np.ndarray:
        return numbers(self._rows)

    def at_once(self, queries: Values, k: int, radius: float | None = None) -> Any:
        if type(queries) is not Values or self.values.damage or (not k and radius is None):
            return None
        self._suspect_wide_values()
        return small.solve(queries.array, self.values.array, self.metric, k, radius, self._rows)

    def _suspect_wide_values(self) -> None:
        if self.values.array.dtype == np.float64:  # which can be past the limits and yet give finite distances
            self.suspect()

    def _sieves(self, queries: int, k: int) -> bool:
        if not can_sieve(self.metric) or k > min(MOST_RANKED, self.count // 32):
            return False
        return (queries - 1) * self.work.arithmetic > _SIEVE_PAYS_FROM

    def suited_to(self, queries: int, k: int) -> Method:
        if not self._sieves(queries, k):
            return self
        from nearbound.methods.sieve import Sieve

        return Sieve(self)

    def time_for(self, queries: int) -> float:
        sieved = Work(self.work.arithmetic * (0.08 + 1 / queries) + 2000, self.streamed_bytes)
        return (sieved if self._sieves(queries, 1) else self.work).in_batch(queries, self.streamed_bytes)

    def batch_size(self, k: int) -> int:
        return max(_slots(self.values), int(WORK_IN_A_CALL / self.work.arithmetic) // 10)

    def share(self, part: int, parts: int) -> range | np.ndarray:
        return self._rows[self.count * part // parts : self.count * (part + 1) // parts]

    def collect(self, queries: Values, collector: Any, part: int = 0, parts: int = 1) -> None:
        self.offer(queries, self.share(part, parts), collector)

    def offer(self, queries: Values, rows: range | np.ndarray, collector: Any) -> None:
        self._suspect_wide_values()
        measure, step = self.measure(queries)
        members = numbers(range(len(queries)))
        together = len(measure.widened) * max(1, step // (len(rows) + 1))
        for start in range(0, len(rows), step):
            picks = numbers(rows[start : start + step])
            for first in range(0, len(queries), together):
                checkpoint()
                if not abs(_offer_rows(measure, members[first : first + together], picks, collector)) < np.inf:
                    self.suspect()

    def prepare_one(self, query: Values, collector: Nearest, part: int, parts: int) -> Callable[[], int]:
        return prepared(
            _search_one, (self.measure(query)[0], numbers(range(1)), numbers(self.share(part, parts)), collector)
        )

    def _takes_panels(self, queries: int) -> bool:
        pay = queries >= _PANELS_PAY_FROM and self.metric.work < 4 and self.values.array.shape[1] <= WIDEST_PANEL
        return (pay or self.values.is_short_bits) and self.count >= PANEL_ROWS

    def measure(self, queries: Values, as_bytes: bool = False) -> tuple[Measure, int]:
        """Space for these queries, and how many rows one kernel call may take."""
        values, slots = self.values, max(1, min(_slots(self.values), len(queries)))
        step = max(16, int(WORK_IN_A_CALL / (slots + 4) / pair_work(values, self.metric)))
        if not self._takes_panels(len(queries)):
            return values.measure(self.metric, queries, slots, _block(values, slots)), step
        layout = partial(panel_address, only_width=values.array.shape[1] * values.is_short_bits, as_bytes=as_bytes)
        measure = values.measure(self.metric, queries, spare_lines(slots) + slots, _block(values, slots), layout)
        return measure._replace(widened=measure.widened[-slots:], distances=measure.distances[:slots]), step

    def matrix(self, queries: Values, threads: int) -> np.ndarray:
        """(queries, rows) distances."""
        out = np.empty((len(queries), len(self.values)))
        if not out.size:
            return out
        threads = max(1, min(threads, int(len(queries) * self.work.arithmetic / WORK_FOR_A_THREAD)))
        panels = self._takes_panels(len(queries))
        as_bytes = panels and bytes_pay(self.metric, queries.array, self.values.array, threads)
        measure, step = self.measure(queries, as_bytes)
        slots = len(measure.widened)
        tall = slots * max(1, min(step // len(self.values), len(queries) // slots // threads // 4))
        down = -(-len(queries) // tall)
        # The last line of jobs can be short, so where there are few, the threads share each.
        wide = min(step, -(-len(self.values) // (threads if down < 4 * threads else 1))) + PANEL_ROWS - 1 & -PANEL_ROWS
        across = -(-len(self.values) // wide)
        # Panels serve all queries at once. The other routine returns to its rows, which must stay in cache.
        block = wide if panels else _block(self.values, slots)

        def fill(number: int) -> None:
            top, left = number // across * tall, number % across * wide
            rows, own = numbers(range(left, min(left + wide, len(self.values)))), self.measure(queries, as_bytes)[0]
            _write_block(own, top, min(top + tall, len(queries)), rows, block, out)

        run_jobs(fill, down * across, threads, "Measuring")
        return out

    def pairs(self, queries: Values, threads: int) -> np.ndarray:
        """The distance of query i from the scan's row i. A single query or row is paired with all of the others."""

        def layout(metric: Metric, element: Element) -> int:
            return zipped_address(metric, element, replace(element, dtype=queries.array.dtype.str))

        out = np.empty(self.count if len(queries) == 1 else len(queries))
        measure = self.values.measure(self.metric, queries, 0, 0, layout)  # it needs no space, so threads share it

        def fill(part: slice) -> None:
            rows = numbers(self._rows[part]) if self.count > 1 else frozen(numbers(self._rows).repeat(len(out[part])))
            _write_pairs(measure, part.start, int(len(queries) > 1), rows, out[part])

        run_slices(fill, len(out), int(WORK_FOR_A_THREAD / 4 / pair_work(self.values, self.metric)), threads)
        return out
