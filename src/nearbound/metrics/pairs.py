"""The one routine that computes every reported distance.

Values widen to float64. Dimension j is summed in lane j % 8, and the lanes are combined in one fixed
tree, so a pair's distance has the same bits whichever other pairs are computed beside it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from nearbound.metrics.base import Metric
from nearbound.runtime import instructions
from nearbound.runtime.jit import routine_address
from nearbound.runtime.lanes import (
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    Code,
    Pointer,
    Value,
    Variable,
    emitted,
    lane_totals,
)

LANES = 8
ROWS_AT_ONCE = 4
_ZIPPED_AHEAD = 2 * ROWS_AT_ONCE  # rows
Combine = Callable[[Value, Value], Value]


@dataclass(frozen=True)
class Element:
    """How stored values are read."""

    dtype: str
    as_integer: bool = False  # compare as int64, which holds signatures that float64 would round
    packed: bool = False  # each value is a word of 64 booleans

    def _read(self, start: Pointer, offset: Value, count: Value | None, lanes: int) -> Value:
        dtype = np.dtype(self.dtype)
        stored = {"f4": F32, "f8": F64}.get(dtype.str[1:]) or ir.IntType(8 * dtype.itemsize)
        values = (start.view(stored) + offset).load(lanes, count)
        if dtype == np.float16:
            return _widen_half(values)
        return values.to(I32, signed=dtype.kind != "u") if dtype.itemsize < 4 else values

    def load(self, start: Pointer, offset: Value, count: Value | None, lanes: int = LANES) -> Value:
        signed = self.dtype[1:] not in ("u4", "u8")
        return self._read(start, offset, count, lanes).to(I64 if self.as_integer else F64, signed)

    def floats(self, start: Pointer, offset: Value, count: Value | None, lanes: int) -> Value:
        """As float32 where that holds every value of the type."""
        if np.can_cast(self.dtype, np.float32):
            return self._read(start, offset, count, lanes).to(F32)
        return self.load(start, offset, count, lanes)


def _widen_half(bits: Value) -> Value:
    if instructions.features() & {"f16c", "neon"}:
        return bits.view(I16).view(F16).to(F32)
    # Without the instruction LLVM calls a library function that may not exist.
    wide = bits.to(I32, signed=False)
    shifted = (wide & 0x7FFF) << 13
    size = (shifted >= 0x7C00 << 13).choose(shifted | 0x7F800000, (shifted.view(F32) * 2.0**112).view(I32))
    return (size | ((wide & 0x8000) << 16)).view(F32)


def each_vector(code: Code, width: Value, body: Callable[[Value, Value | None], None], lanes: int = LANES) -> None:
    whole = width & -lanes
    with code.loop(0, whole, lanes) as offset:
        body(offset, None)
    with code.when(whole < width):
        body(whole, width - whole)


@dataclass
class Pairs:
    """A few queries against four rows. Results have one lane for each pair, query by query."""

    code: Code
    element: Element
    queries: list[Pointer]
    rows: list[Pointer]
    width: Value  # stored values in a row
    dim: Value
    upcoming: list[Pointer]  # rows to fetch meanwhile; processors drop fetches that are asked for in one burst

    def _pairs(self) -> list[tuple[int, int]]:
        return [(q, x) for q in range(len(self.queries)) for x in range(len(self.rows))]

    def _query(self, start: Pointer, offset: Value, count: Value | None) -> Value:
        return (start.view(I64 if self.element.as_integer else F64) + offset).load(LANES)

    def total(self, term: Callable[..., Value], *per_pair: Value, combine: Combine = Value.__add__) -> Value:
        """Combine `term(q, x, *per_pair)` over the dimensions. The term must be 0 where q and x are."""
        return self._sweep(term, per_pair, combine, with_squares=False)[0]

    def products(self) -> list[Value]:
        """q·x, q·q and x·x."""
        return self._sweep(Value.__mul__, (), Value.__add__, with_squares=True)

    def _sweep(self, term: Callable, per_pair: Sequence[Value], combine: Combine, with_squares: bool) -> list[Value]:
        kind = I64 if self.element.as_integer else F64
        pairs = self._pairs()
        squared = len(self.queries) + len(self.rows) if with_squares else 0
        sums = [Variable(self.code.constant(0, kind, LANES)) for _ in range(len(pairs) + squared)]

        def add(offset: Value, count: Value | None) -> None:
            queries = [self._query(query, offset, count) for query in self.queries]
            rows = [self.element.load(row, offset, count) for row in self.rows]
            for row in self.upcoming:
                (row + offset * np.dtype(self.element.dtype).itemsize).prefetch()
            terms = [term(queries[q], rows[x], *(v[n] for v in per_pair)) for n, (q, x) in enumerate(pairs)]
            terms += [value * value for value in (queries + rows)[:squared]]
            for total, value in zip(sums, terms, strict=True):
                total.value = combine(total.value, value.to(kind))

        each_vector(self.code, self.width, add)
        values = [total.value for total in sums]
        results = [lane_totals(values[: len(pairs)], combine).to(F64)]
        if with_squares:
            results.append(lane_totals(values[len(pairs) : -len(self.rows)], combine).pick(q for q, _ in pairs))
            results.append(lane_totals(values[-len(self.rows) :], combine).pick(x for _, x in pairs))
        return results


@dataclass
class _Zipped(Pairs):
    """Each query, as it is stored, against the row of the same number."""

    query_element: Element

    def _query(self, start: Pointer, offset: Value, count: Value | None) -> Value:
        (start + (offset + self.width * _ZIPPED_AHEAD) * np.dtype(self.query_element.dtype).itemsize).prefetch()
        return self.query_element.load(start, offset, count)

    def _pairs(self) -> list[tuple[int, int]]:
        return [(n, n) for n in range(len(self.rows))]


_BYTES, _PICKS, _FLOATS = (types.CPointer(kind) for kind in (types.uint8, types.int32, types.float64))
_SIZE = types.int64


@cache
def widen_address(element: Element) -> int:
    """widen(row, width, out): write a row as `measure` takes queries, zero-padded to whole vectors."""

    @emitted()
    def emit(code: Code, row: Pointer, width: Value, out: Pointer) -> None:
        each_vector(code, width, lambda offset, count: (out + offset).store(element.load(row, offset, count)))

    def widen(row: Any, width: Any, out: Any) -> None:
        emit(row, width, out)

    return routine_address(f"widen {element}", types.void(_BYTES, _SIZE, _FLOATS), widen)


@cache
def unpack_address() -> int:
    """Like `widen`, but from packed bits to zeros and ones."""

    @emitted()
    def emit(code: Code, row: Pointer, dim: Value, out: Pointer) -> None:
        with code.loop(0, dim, LANES) as offset:
            (out + offset).store(((row[offset // 8].to(I32) >> code.counting(I32, LANES)) & 1).to(F64))

    def unpack(row: Any, dim: Any, out: Any) -> None:
        emit(row, dim, out)

    return routine_address("unpack", types.void(_BYTES, _SIZE, _FLOATS), unpack)


@cache
def measure_address(metric: Metric, element: Element) -> int:
    """measure(data, width, dim, picks, count, queries, query_count, query_stride, out, out_stride).

    Writes the distance from each widened query to each picked row. Each line of `out` needs room for
    `count` rounded up to four.
    """

    def emit(code: Code, arguments: list) -> None:
        data, width, dim, picks, count, queries, query_count, query_stride, out, out_stride = arguments
        stride = width * np.dtype(element.dtype).itemsize
        done = code.constant(0)
        for at_once in (4, 1) if instructions.has_wide_registers() and metric.work < 4 else (1,):
            stop = query_count & -at_once
            with code.loop(done, stop, at_once) as first, code.loop(0, count, ROWS_AT_ONCE) as place:
                rows, upcoming = (
                    [data + picks[(place + n + lead).at_most(count - 1)].to(I64) * stride for n in range(ROWS_AT_ONCE)]
                    for lead in (0, 2 * ROWS_AT_ONCE)
                )
                starts = [queries + (first + n) * query_stride for n in range(at_once)]
                distances = metric.emit(
                    Pairs(code, element, starts, rows, width, dim, upcoming if at_once == 1 else [])
                )
                for n, line in enumerate(distances.split(ROWS_AT_ONCE)):
                    (out + (first + n) * out_stride + place).store(line)
            done = stop

    return measuring_routine(f"measure {metric} {element}", emit)


@cache
def zipped_address(metric: Metric, element: Element, query_element: Element) -> int:
    """Like `measure_address`, but it writes one line: the distance of each picked row from the query at its place.

    The queries are not widened, and their stride is in bytes. Nothing past `count` distances is written.
    """

    def emit(code: Code, arguments: list) -> None:
        data, width, dim, picks, count, queries, _, query_stride, out, _ = arguments
        stride = width * np.dtype(element.dtype).itemsize
        with code.loop(0, count, ROWS_AT_ONCE) as first:
            places = [(first + n).at_most(count - 1) for n in range(ROWS_AT_ONCE)]
            rows = [data + picks[place].to(I64) * stride for place in places]
            starts = [queries.view(I8) + query_stride * place for place in places]
            upcoming = [row + stride * _ZIPPED_AHEAD for row in rows]
            distances = metric.emit(_Zipped(code, element, starts, rows, width, dim, upcoming, query_element))
            for n, place in enumerate(places):
                out[place] = distances[n]

    return measuring_routine(f"zipped {metric} {element} {query_element}", emit)


def measuring_routine(name: str, body: Callable[[Code, list], None]) -> int:
    emit = emitted()(body)

    def measure(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any, h: Any, i: Any, j: Any) -> None:
        emit((a, b, c, d, e, f, g, h, i, j))

    signature = types.void(_BYTES, _SIZE, _SIZE, _PICKS, _SIZE, _FLOATS, _SIZE, _SIZE, _FLOATS, _SIZE)
    return routine_address(name, signature, measure)
