"""The one routine behind every distance between sparse rows.

Queries are *scattered* into a small table, and a row looks up each of its columns there, so a pair costs
as much as the row is long. The columns that only the query has are accounted for by taking the shared
ones off the query's own total. Where that would cancel, they are summed one by one. All sums run in
float64 by rising column, so a pair has the same bits whichever other pairs are computed beside it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearbound.metrics.base import Metric
from nearbound.metrics.pairs import Combine, Element
from nearbound.runtime.jit import aligned_zeros, inner, routine_address
from nearbound.runtime.lanes import F32, F64, I32, I64, VOID, Code, Pointer, Value, Variable, emitted
from nearbound.stores.sparse.lookup import emit_slot, slot_of
from nearbound.stores.sparse.values import SparseValues

ROOM = 256  # rows in one call
_FEWEST_SLOTS, _SLOTS_FOR_A_VALUE, _CACHED_SLOTS = 2048, 16, 2**16
_SHORT_QUERY = 12  # values
_MOST_TOTALS = 4  # that one metric asks for
_CANCELS_BELOW = 1 / 16  # of the query's own total


class SparseRows(NamedTuple):
    starts: np.ndarray
    columns: np.ndarray
    data: np.ndarray  # stored rows: the bytes of float32 or float64 values; queries: float64


class SparseMeasure(NamedTuple):
    """What one thread needs to compute true distances from a few consecutive queries, one in each lane."""

    rows: SparseRows
    queries: SparseRows
    dim: int
    routine: int
    slots: np.ndarray  # (slots, 2) int32: numbers the scattered columns
    taken: np.ndarray  # (values + 1,) int64: the slot of each number
    table: np.ndarray  # (values + 1, lanes) float64: the queries' values by number; line 0 is zeros
    sizes: np.ndarray  # (2,) int64: the slots and the numbers in use
    spans: np.ndarray  # (lanes + 1,) int64: where each lane's query starts
    totals: np.ndarray  # (_MOST_TOTALS, lanes) float64: the metric's sums over each query alone
    distances: np.ndarray  # (ROOM, lanes) float64: the latest result

    @classmethod
    def of(cls, rows: SparseValues, queries: SparseValues, metric: Metric, lanes: int) -> "SparseMeasure":
        """The queries must be float64."""
        most = int(min(np.diff(queries.starts).max(initial=0) * lanes, len(queries.array), rows.dim))
        return cls(
            SparseRows(rows.starts, rows.columns, rows.array.view(np.uint8)),
            SparseRows(queries.starts, queries.columns, queries.array),
            rows.dim,
            _routine(metric, rows.dtype.str, lanes),
            np.zeros((max(_FEWEST_SLOTS, min(_SLOTS_FOR_A_VALUE * most, _CACHED_SLOTS), 3 * most), 2), np.int32),
            np.empty(most + 1, np.int64),
            aligned_zeros((most + 1, lanes), np.float64),
            np.zeros(2, np.int64),
            np.empty(lanes + 1, np.int64),
            np.empty((_MOST_TOTALS, lanes)),
            np.empty((ROOM, lanes)),
        )


@dataclass
class _SparsePairs:
    """Stands in for `Pairs`: the scattered queries against one row, or against none to record their own totals."""

    code: Code
    element: Element
    given: Any  # the routine's arguments
    lanes: int
    span: tuple[Value, Value] | None  # of the row
    asked: int = 0  # totals so far

    @property
    def dim(self) -> Value:
        return self.given.dim

    def _zero(self, lanes: int) -> Value:
        return self.code.constant(0, F64, lanes)

    def _stored(self, at: Value) -> Value:
        return (
            self.given.data.view(F32 if np.dtype(self.element.dtype) == np.float32 else F64)[at]
            .to(F64)
            .spread(self.lanes)
        )

    def _term(self, term: Callable[..., Value], q: Value, x: Value, per_pair: Any) -> Value:
        if self.element.packed:  # each value is a word of one boolean
            q, x = q.differs(0).to(I64), x.differs(0).to(I64)
        return term(q, x, *per_pair).to(F64)

    def _sweep(self, terms: list[Callable[[Value, Value], Value]], combine: Combine) -> list[Value]:
        """Combine each of the terms over the row's columns."""
        code, given = self.code, self.given
        sums = [Variable(self._zero(self.lanes)) for _ in terms]
        if self.span:
            with code.loop(*self.span) as at:
                number = given.slots[2 * emit_slot(code, given.slots, given.size, given.columns[at]) + 1]
                q, x = (given.table + number.to(I64) * self.lanes).load(self.lanes), self._stored(at)
                for total, term in zip(sums, terms, strict=True):
                    total.value = combine(total.value, term(q, x))
        return [total.value for total in sums]

    def _unshared(self, term: Callable, per_pair: Any, combine: Combine, wanted: Value, otherwise: Value) -> Value:
        """In the wanted lanes, combine the term over the columns that only the query has."""
        code, given = self.code, self.given
        out, *extras = (code.scratch(F64, self.lanes) for _ in range(1 + len(per_pair)))
        for space, value in zip((out, *extras), (otherwise, *per_pair), strict=True):
            space.store(value)
        first, last = self.span or (code.constant(0), code.constant(0))
        lanes = wanted.mask()
        with code.when(lanes.differs(0)), code.loop(0, self.lanes) as lane, code.when(((lanes >> lane) & 1) > 0):
            total, at = Variable(self._zero(1)), Variable(first)

            def next_column() -> Value:
                column = Variable(code.constant(2**31 - 1, I32))
                with code.when(at.value < last):
                    column.value = given.columns[at.value]
                return column.value

            with code.loop(given.spans[lane], given.spans[lane + 1]) as place:
                with code.as_long_as(lambda: next_column() < given.query_columns[place]):
                    at.value += 1
                q = next_column().equals(given.query_columns[place]).choose(0, given.query_data[place]).spread(1)
                own = [(extra + lane).load(1) for extra in extras]
                total.value = combine(total.value, self._term(term, q, self._zero(1), own))
            (out + lane).store(total.value)
        return out.load(self.lanes)

    def _alone(self, term: Callable, combine: Combine) -> Value:
        """The term over all of each query's columns, computed once."""
        kept, zero = self.given.totals + self.asked * self.lanes, self._zero(self.lanes)
        self.asked += 1
        assert self.asked <= _MOST_TOTALS
        if not self.span:
            kept.store(self._unshared(term, (), combine, zero.equals(0), zero))
        return kept.load(self.lanes)

    def _product(self) -> Value:
        """A lone query of a few values finds them in the row, which is quicker than the other way round."""
        if self.lanes > 1 or not self.span:
            return self._sweep([Value.__mul__], Value.__add__)[0]
        code, given, (first, last), total = self.code, self.given, self.span, Variable(self._zero(1))
        is_short = given.spans[1] - given.spans[0] <= ((last - first) >> 2).at_most(_SHORT_QUERY)
        with code.when(is_short), code.loop(given.spans[0], given.spans[1]) as place:
            column, at = given.query_columns[place], Variable(first)
            with code.loop(0, last - first, 16) as offset:  # counts the columns before it, with no branch to mispredict
                held, left = given.columns + first + offset, last - first - offset
                before = (held.load(16, left) < column) & (code.counting(I32, 16) < left.to(I32))
                at.value += before.mask().apply("ctpop")
            at.value = at.value.at_most(last - 1)
            q = given.columns[at.value].equals(column).choose(given.query_data[place], 0)
            total.value += self._stored(at.value) * q
        with code.when(is_short ^ 1):
            total.value = self._sweep([Value.__mul__], Value.__add__)[0]
        return total.value

    def total(self, term: Callable[..., Value], *per_pair: Value, combine: Combine = Value.__add__) -> Value:
        """`combine` adds, or takes the largest."""
        zero = self._zero(self.lanes)
        if term is Value.__mul__:  # zero wherever either is
            return self._product()
        own, shared = self._sweep(
            [lambda q, x: self._term(term, q, x, per_pair), lambda q, x: self._term(term, q, zero, per_pair)], combine
        )
        if per_pair:
            rest, doubtful = zero, zero.equals(0)
        elif combine is Value.__add__:
            alone = self._alone(term, combine)
            rest = alone - shared
            doubtful = own + rest < alone * _CANCELS_BELOW
        else:
            rest = self._alone(term, combine)
            doubtful = (shared >= rest) & (own < rest)
        return combine(own, self._unshared(term, per_pair, combine, doubtful, rest))

    def products(self) -> list[Value]:
        product, row_square = self._sweep([Value.__mul__, lambda q, x: x * x], Value.__add__)
        return [product, self._alone(lambda q, x: q * q, Value.__add__), row_square]


_INTS, _LONGS, _FLOATS = (types.CPointer(kind) for kind in (types.int32, types.int64, types.float64))
_ARGUMENTS = {
    **{"starts": _LONGS, "columns": _INTS, "data": types.CPointer(types.uint8), "dim": types.int64},
    **{"spans": _LONGS, "query_columns": _INTS, "query_data": _FLOATS},
    **{"slots": _INTS, "size": types.int64, "table": _FLOATS, "totals": _FLOATS},
    **{"picks": _INTS, "count": types.int64, "out": _FLOATS},
}
_LEAD = 4  # rows that are fetched ahead


@cache
def _routine(metric: Metric, dtype: str, lanes: int) -> int:
    """Writes the distances to `count` picked rows. A count of -1 records the queries' own totals instead."""
    element = Element(dtype, packed=metric.name == "jaccard")

    @emitted()
    def emit(code: Code, arguments: list) -> None:
        given = SimpleNamespace(**dict(zip(_ARGUMENTS, arguments, strict=True)))

        def span(place: Value) -> tuple[Value, Value]:
            return given.starts[given.picks[place]], given.starts[given.picks[place] + 1]

        with code.when(given.count < 0):
            metric.emit(_SparsePairs(code, element, given, lanes, None))  # type: ignore[arg-type]
        with code.loop(0, given.count) as place:
            if lanes == 1:  # the rows are scattered in memory
                ahead = (place + _LEAD + 1).at_most(given.count)
                with code.loop(place.equals(0).choose(place, place + _LEAD), ahead) as coming:
                    first, last = span(coming)
                    with code.loop(first, last.at_most(first + 256), 16) as at:
                        (given.columns + at).prefetch()
                    with code.loop(first, last.at_most(first + 16), 8) as at:
                        (given.data + at * np.dtype(dtype).itemsize).prefetch()
            distances = metric.emit(_SparsePairs(code, element, given, lanes, span(place)))  # type: ignore[arg-type]
            (given.out + place * lanes).store(distances)

    def measure(a, b, c, d, e, f, g, h, i, j, k, m, n, o):  # type: ignore[no-untyped-def]
        emit((a, b, c, d, e, f, g, h, i, j, k, m, n, o))

    return routine_address(f"sparse measure {metric} {dtype} {lanes}", types.void(*_ARGUMENTS.values()), measure)


@emitted()
def measure_sparse(code: Code, measure: Any, picks: Pointer, count: Value) -> None:
    """Fill measure.distances[:count] from the scattered queries and the rows in `picks`."""
    rows, queries = measure.rows, measure.queries
    code.call(
        measure.routine,
        VOID,
        *(rows.starts, rows.columns, rows.data, measure.dim, measure.spans, queries.columns, queries.data),
        *(measure.slots, measure.sizes[0], measure.table, measure.totals, picks, count, measure.distances),
    )


@inner
def scatter(measure: Any, first: int, last: int) -> None:
    """Put queries first..last-1 in the lanes, in place of the earlier ones."""
    slots, table, spans, queries = measure.slots, measure.table, measure.spans, measure.queries
    for number in range(1, measure.sizes[1] + 1):
        slots[measure.taken[number], 0] = slots[measure.taken[number], 1] = 0
    for lane in range(len(spans)):
        spans[lane] = queries.starts[min(first + lane, last)]
    size, numbers = min(len(slots), max(_FEWEST_SLOTS, _SLOTS_FOR_A_VALUE * (spans[-1] - spans[0]))), 0
    for lane in range(last - first):
        for place in range(spans[lane], spans[lane + 1]):
            offset = place - spans[lane]
            # Dense queries, such as centres, have the first one's columns, which are numbered in order.
            if lane and offset < spans[1] - spans[0] and queries.columns[place] == queries.columns[spans[0] + offset]:
                table[offset + 1, lane] = queries.data[place]
                continue
            slot = slot_of(slots, size, queries.columns[place])
            if slots[slot, 1] == 0:
                numbers += 1
                slots[slot, 0], slots[slot, 1], measure.taken[numbers] = queries.columns[place] + 1, numbers, slot
                for other in range(table.shape[1]):
                    table[numbers, other] = 0
            table[slots[slot, 1], lane] = queries.data[place]
    measure.sizes[0], measure.sizes[1] = size, numbers
    measure_sparse(measure, slots, -1)
