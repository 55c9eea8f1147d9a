"""The sums of `pairs.py` in another layout, for many queries against the same rows.

Sixteen rows are widened once and turned on their side, so that a lane holds a row. No sum then crosses lanes, and no
lane is padding. Each pair still adds the same terms in the same order, so its distance has the same bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from nearbound.metrics.base import Metric
from nearbound.metrics.pairs import LANES, Combine, Element, Pairs, each_vector, measuring_routine
from nearbound.runtime import instructions
from nearbound.runtime.lanes import F64, I32, I64, Code, Pointer, Value, Variable, joined, lane_totals

PANEL_ROWS = 16


def _transposed(vectors: list[Value]) -> list[Value]:
    half = LANES // 2
    zips = [[lane + side for lane in range(start, start + half) for side in (0, LANES)] for start in (0, half)]
    for _ in range(3):
        vectors = [a.pick(order, b) for a, b in zip(vectors[:half], vectors[half:], strict=True) for order in zips]
    return vectors


def _column(panel: Pointer, width: Value, dimension: Value) -> Pointer:
    """Dimensions lie in the order in which they are summed: lane by lane."""
    return panel + ((dimension & LANES - 1) * ((width + (LANES - 1)) // LANES) + dimension // LANES) * PANEL_ROWS


class _Fusing(Value):
    """Subtracts by a multiply-add, which has the same result. Where adders are the bottleneck, that relieves them."""

    minus_one: Value  # not a constant, or LLVM would turn it back

    def __sub__(self, other: Any) -> Value:
        return other.times_plus(self.minus_one, self)


@dataclass
class _Panel(Pairs):
    """`rows` holds one pointer, to the (width, PANEL_ROWS) values."""

    is_new: Value  # whether these are the first queries to meet the rows
    row_squares: Pointer
    minus_one: Value

    def _sums(self, terms: Callable[[Value, Value], list[Value]], count: int, combine: Combine) -> list[Value]:
        """`terms(dimension, the rows' values there)` gives `count` vectors."""
        kind = I64 if self.element.as_integer else F64

        def zeros() -> list[Variable]:
            return [Variable(self.code.constant(0, kind, PANEL_ROWS)) for _ in range(count)]

        def add(totals: list[Variable], values: list[Value]) -> None:
            for total, value in zip(totals, values, strict=True):
                total.value = combine(total.value, value.to(kind))

        def tree(first: Value, span: int) -> list[Value]:
            """The total of `span` neighbouring lanes of `pairs.py`. Those past the width would only add zero."""
            totals = zeros()
            if span > 1:
                with self.code.loop(first, (first + span).at_most(self.width), span // 2) as half:
                    add(totals, tree(half, span // 2))
            else:
                with self.code.loop(first, self.width, 1 if kind == I64 else LANES) as at:
                    add(totals, terms(at, _column(self.rows[0], self.width, at).view(kind).load(PANEL_ROWS)))
            return [total.value for total in totals]

        return tree(self.code.constant(0), 1 if kind == I64 else LANES)  # integers add up alike in any order

    def _query_squares(self) -> Value:
        totals = [Variable(self.code.constant(0, F64, LANES)) for _ in self.queries]
        with self.code.loop(0, self.width, LANES) as at:
            for total, query in zip(totals, self.queries, strict=True):
                total.value += (values := (query + at).load(LANES)) * values
        squares = lane_totals([total.value for total in totals])
        return squares.pick(np.arange(len(totals)).repeat(PANEL_ROWS).tolist())

    def _sweep(self, term: Callable, per_pair: Sequence[Value], combine: Combine, with_squares: bool) -> list[Value]:
        def terms(at: Value, rows: Value) -> list[Value]:
            values = [query.view(rows.element)[at].spread(PANEL_ROWS) for query in self.queries]
            for n in range(1, len(values) if rows.is_float and instructions.has_wide_registers() else 0, 2):
                values[n] = fusing = _Fusing(self.code, values[n].ir)
                fusing.minus_one = self.minus_one
            return [term(q, rows, *(v.split(PANEL_ROWS)[n] for v in per_pair)) for n, q in enumerate(values)]

        totals = joined(self._sums(terms, len(self.queries), combine)).to(F64)
        if not with_squares:
            return [totals]
        with self.code.when(self.is_new):
            self.row_squares.store(self._sums(lambda _, rows: [rows * rows], 1, combine)[0])
        return [totals, self._query_squares(), joined([self.row_squares.load(PANEL_ROWS)] * len(self.queries))]


@cache
def panel_address(metric: Metric, element: Element, only_width: int = 0) -> int:
    """Like `measure_address`, but it uses the PANEL_ROWS lines before `queries`, and rounds `count` up to as many.

    Made for packed rows of `only_width` words, it turns them so cheaply that it takes the queries one at a time.
    """

    def emit(code: Code, arguments: list) -> None:
        data, width, dim, picks, count, queries, query_count, query_stride, out, out_stride = arguments
        width, minus_one = code.constant(only_width or width), dim.to(F64) / (0 - dim).to(F64)
        stride, panel = width * np.dtype(element.dtype).itemsize, queries + query_stride * -PANEL_ROWS
        at_once = 1 if only_width else 4 if instructions.has_wide_registers() else 2
        row_squares = code.scratch(F64, PANEL_ROWS)
        with code.loop(0, count, PANEL_ROWS) as place:
            with code.loop(0, PANEL_ROWS, LANES) as half:
                rows = [data + picks[(place + half + n).at_most(count - 1)].to(I64) * stride for n in range(LANES)]

                def turn(offset: Value, some: Value | None) -> None:
                    for n, column in enumerate(_transposed([element.load(row, offset, some) for row in rows])):
                        (_column(panel, width, offset + n) + half).store(column)

                if only_width:
                    numbers = (picks + place + half).load(LANES, count - place - half)
                    adjacent = (numbers - code.counting(I32, LANES)).equals(numbers[0]).mask().equals(2**LANES - 1)
                    with code.when(adjacent):
                        words = (data + numbers[0].to(I64) * stride).view(I64).load(LANES * only_width)
                        for n in range(only_width):
                            (panel + n * PANEL_ROWS + half).store(words.pick(range(n, LANES * only_width, only_width)))
                    with code.when(adjacent ^ 1):
                        for n in range(only_width):
                            (panel + n * PANEL_ROWS + half).store(code.vector([row.view(I64)[n] for row in rows]))
                else:
                    each_vector(code, width, turn)
            with code.loop(0, query_count, at_once) as first:
                # The next rows arrive from memory meanwhile, one for each turn.
                upcoming = data + picks[(place + PANEL_ROWS + first // at_once).at_most(count - 1)].to(I64) * stride
                with code.loop(0, 0 if only_width else stride, 64) as offset:
                    (upcoming + offset).prefetch(soon=False)
                slots = [(first + n).at_most(query_count - 1) for n in range(at_once)]
                starts = [queries + slot * query_stride for slot in slots]
                pairs = _Panel(code, element, starts, [panel], width, dim, [], first.equals(0), row_squares, minus_one)
                for slot, line in zip(slots, metric.emit(pairs).split(PANEL_ROWS), strict=True):
                    (out + slot * out_stride + place).store(line)

    return measuring_routine(f"panel {metric} {element} {only_width}", emit)
