"""The sums of `pairs.py` in another layout, for many queries against the same rows.

Sixteen rows are widened once and turned on their side, so that a lane holds a row. No sum then crosses lanes, and no
lane is padding. The queries are turned too, so that both are read in one sweep. Each pair still adds the same terms in
the same order, so its distance has the same bits.

Where all values are bytes, in whatever type, the terms and their sums are whole numbers that float32 holds exactly. A
vector then takes twice as many.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from numba import types

from nearbound.metrics.base import Metric
from nearbound.metrics.pairs import LANES, Combine, Element, Pairs, each_vector, measuring_routine
from nearbound.runtime import instructions
from nearbound.runtime.jit import frozen, kernel
from nearbound.runtime.lanes import F32, F64, I32, I64, Code, Pointer, Value, Variable, emitted, joined, lane_totals
from nearbound.runtime.threads import run_slices

PANEL_ROWS = 16
_LEVELS = LANES.bit_length() - 1  # of the tree that combines the lanes
MOST_QUERIES = 64  # in one call
WIDEST_PANEL = 2048  # values in a row
_BYTES_IN_A_RUN = 256  # whose products sum to less than 2**24
_BYTES_PAY_FROM = 24  # queries, and dimensions
_VALUES_IN_A_JOB = 2**19


def spare_lines(queries: Any) -> Any:
    """The lines before the widened queries that the routine writes to."""
    return PANEL_ROWS + (queries + LANES - 1 & -LANES)


def transposed(vectors: list[Value]) -> list[Value]:
    half = LANES // 2
    zips = [[lane + side for lane in range(start, start + half) for side in (0, LANES)] for start in (0, half)]
    for _ in range(3):
        vectors = [a.pick(order, b) for a, b in zip(vectors[:half], vectors[half:], strict=True) for order in zips]
    return vectors


def _place(width: Value, dimension: Value) -> Value:
    """Dimensions lie in the order in which they are summed: lane by lane."""
    return (dimension & LANES - 1) * ((width + (LANES - 1)) // LANES) + dimension // LANES


def _turn(width: Value, readers: Sequence[Callable], target: Pointer, step: int, squares: Pointer) -> None:
    """Write LANES vectors side by side, `step` values from one place to the next, and their squared lengths."""
    totals = [Variable(width.code.constant(0, F64, LANES)) for _ in readers]

    def turn(offset: Value, some: Value | None) -> None:
        vectors = [read(offset, some) for read in readers]
        for total, vector in zip(totals, vectors, strict=True):
            total.value += vector.view(F64) * vector.view(F64)  # LLVM drops these where the metric needs none
        narrowed = [vector.to(F32) for vector in vectors] if target.element == F32 else vectors
        for n, column in enumerate(transposed(narrowed)):
            (target + _place(width, offset + n) * step).store(column)

    each_vector(width.code, width, turn)
    squares.store(lane_totals([total.value for total in totals]))


class _Fusing(Value):
    """Subtracts by a multiply-add, which has the same result. Where adders are the bottleneck, that relieves them."""

    minus_one: Value  # not a constant, or LLVM would turn it back

    def __sub__(self, other: Any) -> Value:
        return other.times_plus(self.minus_one, self)


@dataclass
class _Panel(Pairs):
    """`rows` holds one pointer, to the (width, PANEL_ROWS) values."""

    query_step: int  # from one of a query's values to the next
    query_squares: Pointer
    row_squares: Pointer

    def _terms(self, term: Callable, per_pair: Sequence[Value], place: Value) -> list[Value]:
        rows = (self.rows[0] + place * PANEL_ROWS).load(PANEL_ROWS)
        values = [query[place * self.query_step].spread(PANEL_ROWS) for query in self.queries]
        for n in range(1, len(values) if rows.is_float and instructions.has_wide_registers() else 0, 2):
            values[n] = fusing = _Fusing(self.code, values[n].ir)
            fusing.minus_one = self.dim.to(rows.element) / (0 - self.dim).to(rows.element)
        return [term(q, rows, *(v.split(PANEL_ROWS)[n] for v in per_pair)) for n, q in enumerate(values)]

    def _run(self, terms: Callable[[Value], list[Value]], start: Any, stop: Value, combine: Combine) -> Value:
        kind = self.rows[0].element
        totals = [Variable(self.code.constant(0, kind, PANEL_ROWS)) for _ in self.queries]
        with self.code.loop(start, stop) as at:
            for total, value in zip(totals, terms(at), strict=True):
                total.value = combine(total.value, value.to(kind))
        return joined([total.value for total in totals]).to(F64)

    def _tree(self, terms: Callable[[Value], list[Value]], combine: Combine) -> Value:
        """The lanes of `pairs.py`, combined as a binary counter carries. Those past the width would only add zero."""
        code, lanes, size = self.code, self.width.at_most(LANES), len(self.queries) * PANEL_ROWS
        total, waiting = Variable(code.constant(0, F64, size)), code.scratch(F64, _LEVELS * size)
        with code.loop(0, lanes) as lane:
            start = _place(self.width, lane)
            total.value = self._run(terms, start, start + (self.width - lane + (LANES - 1)) // LANES, combine)
            for level in range(_LEVELS):
                bit, slot = 1 << level, waiting + level * size
                carries, is_second = (lane & bit - 1).equals(bit - 1), (lane & bit).differs(0)
                with code.when((carries | lane.equals(lanes - 1)) & is_second):
                    total.value = combine(slot.load(size), total.value)
                with code.when(carries & (is_second ^ 1)):
                    slot.store(total.value)
        return total.value

    def _runs(self, terms: Callable[[Value], list[Value]], combine: Combine) -> Value:
        """For bytes, whose sums are exact in any order."""
        places = self.width + (LANES - 1) & -LANES
        total = Variable(self.code.constant(0, F64, len(self.queries) * PANEL_ROWS))
        with self.code.loop(0, places, _BYTES_IN_A_RUN) as at:
            total.value = combine(total.value, self._run(terms, at, (at + _BYTES_IN_A_RUN).at_most(places), combine))
        return total.value

    def _sweep(self, term: Callable, per_pair: Sequence[Value], combine: Combine, with_squares: bool) -> list[Value]:
        terms, count = partial(self._terms, term, per_pair), len(self.queries)
        if self.element.as_integer:  # which add up alike in any order
            return [self._run(lambda at: terms(_place(self.width, at)), 0, self.width, combine)]
        totals = (self._runs if self.rows[0].element == F32 else self._tree)(terms, combine)
        if not with_squares:
            return [totals]
        query_squares = self.query_squares.load(count).pick(np.arange(count).repeat(PANEL_ROWS).tolist())
        return [totals, query_squares, joined([self.row_squares.load(PANEL_ROWS)] * count)]


def _turn_words(code: Code, rows: list[Pointer], picks: Value, words: int, target: Pointer) -> None:
    """The same for LANES rows of a few words, which take only a few loads where they are adjacent."""
    adjacent = (picks - code.counting(I32, LANES)).equals(picks[0]).mask().equals(2**LANES - 1)
    with code.when(adjacent):
        values = rows[0].view(I64).load(LANES * words)
        for n in range(words):
            (target + n * PANEL_ROWS).store(values.pick(range(n, LANES * words, words)))
    with code.when(adjacent ^ 1):
        for n in range(words):
            (target + n * PANEL_ROWS).store(code.vector([row.view(I64)[n] for row in rows]))


@cache
def panel_address(metric: Metric, element: Element, only_width: int = 0, as_bytes: bool = False) -> int:
    """Like `measure_address`, but it uses the `spare_lines` before `queries`, and rounds `count` up to PANEL_ROWS.

    Made for packed rows of `only_width` words, it turns them so cheaply that it takes the queries one at a time.
    """
    kind = I64 if element.as_integer else F32 if as_bytes else F64
    at_once = 1 if only_width else (4 if instructions.has_wide_registers() else 2) * (2 if kind == F32 else 1)

    def emit(code: Code, arguments: list) -> None:
        data, width, dim, picks, count, queries, query_count, query_stride, out, out_stride = arguments
        width = code.constant(only_width or width)
        stride, panel = width * np.dtype(element.dtype).itemsize, (queries + query_stride * -PANEL_ROWS).view(kind)
        turned = (queries + query_stride * -spare_lines(query_count)).view(kind)
        query_squares, row_squares = code.scratch(F64, MOST_QUERIES), code.scratch(F64, PANEL_ROWS)

        def row(place: Value) -> Pointer:
            return data + picks[place.at_most(count - 1)].to(I64) * stride

        with code.loop(0, 0 if only_width else query_count, LANES) as first:
            lines = (queries + (first + n).at_most(query_count - 1) * query_stride for n in range(LANES))
            readers = [partial(Element("<f8").load, line) for line in lines]
            _turn(width, readers, turned + first * query_stride, LANES, query_squares + first)
        with code.loop(0, count, PANEL_ROWS) as place:
            with code.loop(0, PANEL_ROWS, LANES) as half:
                rows = [row(place + half + n) for n in range(LANES)]
                if only_width:
                    numbers = (picks + place + half).load(LANES, count - place - half)
                    _turn_words(code, rows, numbers, only_width, panel + half)
                else:
                    _turn(width, [partial(element.load, r) for r in rows], panel + half, PANEL_ROWS, row_squares + half)
            with code.loop(0, query_count, at_once) as first:
                if only_width:
                    start, step = queries.view(kind) + first * query_stride, 1
                else:
                    start, step = turned + (first & -LANES) * query_stride + (first & LANES - 1), LANES
                    # The next rows arrive from memory meanwhile, one for every four queries.
                    with code.loop(first // 4, (first + at_once) // 4) as ahead, code.loop(0, stride, 64) as offset:
                        (row(place + PANEL_ROWS + ahead) + offset).prefetch(soon=False)
                starts = [start + n for n in range(at_once)]
                pairs = _Panel(code, element, starts, [panel], width, dim, [], step, query_squares + first, row_squares)
                for n, line in enumerate(metric.emit(pairs).split(PANEL_ROWS)):
                    (out + (first + n).at_most(query_count - 1) * out_stride + place).store(line)

    return measuring_routine(f"panel {metric} {element} {only_width} {as_bytes}", emit)


@emitted(types.boolean)
def _emit_byte_test(code: Code, values: Pointer, low: Value) -> Value:
    misfits, least = Variable(code.constant(0)), low.to(values.element)

    def test(offset: Value, count: Value | None) -> None:
        some = (values + offset).load(PANEL_ROWS, count)
        misfits.value |= (some.at_least(least).at_most(least + 255).rounded().equals(some) ^ 1).mask()

    each_vector(code, values.shape[0], test, PANEL_ROWS)
    return misfits.value.equals(0)


@kernel
def _are_bytes(values: Any, low: int) -> bool:
    """Whether all floats are whole numbers from `low` to 255 more."""
    return _emit_byte_test(values, low)


def _fits(array: np.ndarray, low: int, threads: int) -> bool:
    if array.dtype.kind != "f":
        return low <= int(array.min()) and int(array.max()) <= low + 255
    if array.dtype == np.float16 or array.item(0) % 1:  # as most floats show at once
        return False
    values = frozen(array.ravel())
    if not _are_bytes(values[:4096], low):
        return False
    return all(run_slices(lambda part: _are_bytes(values[part], low), len(values), _VALUES_IN_A_JOB, threads))


def bytes_pay(metric: Metric, queries: np.ndarray, rows: np.ndarray, threads: int) -> bool:
    """Whether to take panels `as_bytes`. Only a metric with a geometry is known to sum nothing above a square."""
    if metric.geometry is None or min(queries.shape) < _BYTES_PAY_FROM:
        return False
    return any(_fits(queries, low, threads) and _fits(rows, low, threads) for low in (0, -128))
