"""The float32 space in which the planes lie, and byte codes of the rows in it."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearbound.methods.forest.nodes import LANES
from nearbound.runtime.jit import aligned_zeros, frozen, inner, kernel
from nearbound.runtime.lanes import F32, F64, I8, I32, Code, Pointer, Value, Variable, emitted, prefetch_row
from nearbound.runtime.threads import run_slices
from nearbound.stores.values import Rows, widen

EUCLIDEAN, DIRECTIONS, PRODUCTS, MANHATTAN, BITS = range(5)  # saved files hold these numbers
TINY = 1e-17  # squares below this could vanish in float32
_VALUES_AT_ONCE = 2**21
_CENTRED_ON = 127  # rows


def padded(dim: int) -> int:
    return dim + LANES - 1 & -LANES


class Space(NamedTuple):
    """A row x is *placed* at (x - origin) * scale, or at x / |x| under DIRECTIONS."""

    geometry: int
    origin: np.ndarray  # (padded dim,) float64
    scale: float
    unit_queries: bool  # whether a query is placed at q / |q|

    @classmethod
    def plain(cls, geometry: int, dim: int) -> "Space":
        return cls(geometry, frozen(np.zeros(padded(dim))), 1.0, geometry == DIRECTIONS)


class Points(NamedTuple):
    """One thread's access to rows or queries as placed."""

    space: Space
    rows: Rows
    widened: np.ndarray  # (padded dim,) float64

    @classmethod
    def of(cls, space: Space, rows: Rows) -> "Points":
        return cls(space, rows, aligned_zeros(len(space.origin), np.float64))


class ByteRows(NamedTuple):
    """A placed row is within its error of centre + scale * bytes. With no rows, every row is in doubt."""

    centre: np.ndarray  # (padded dim,) float32
    bytes: np.ndarray  # (rows, padded dim) int8
    terms: np.ndarray  # (rows, 2) float32: scale and error

    @classmethod
    def empty(cls, count: int, centre: np.ndarray) -> "ByteRows":
        return cls(frozen(centre), aligned_zeros((count, len(centre)), np.int8), aligned_zeros((count, 2), np.float32))

    @classmethod
    def none(cls, space: Space) -> "ByteRows":
        return cls.empty(0, np.zeros(len(space.origin), np.float32)).finished()

    def finished(self) -> "ByteRows":
        return ByteRows(*map(frozen, self))


@emitted(types.float64)
def _square(code: Code, row: Pointer) -> Value:
    total = Variable(code.constant(0, F64, LANES))
    with code.loop(0, row.shape[0], LANES) as at:
        total.value = (value := (row + at).load(LANES)).times_plus(value, total.value)
    return total.value.fold()


@emitted()
def _shift(code: Code, row: Pointer, origin: Pointer, scale: Value, out: Pointer) -> None:
    with code.loop(0, row.shape[0], LANES) as at:
        (out + at).store((((row + at).load(LANES) - (origin + at).load(LANES)) * scale).to(F32))


@inner
def place(points: Any, row: int, as_query: bool, out: Any) -> None:
    space, scale = points.space, points.space.scale
    widen(points.rows, row, points.widened)
    if space.geometry == DIRECTIONS or (as_query and space.unit_queries):
        square = _square(points.widened)
        scale = 1 / math.sqrt(square) if square > 0 else 0.0
    _shift(points.widened, space.origin, scale, out)


@emitted(types.float32)
def product(code: Code, a: Pointer, b: Pointer) -> Value:
    total = Variable(code.constant(0, F32, LANES))
    with code.loop(0, a.shape[0], LANES) as at:
        total.value = (a + at).load(LANES).times_plus((b + at).load(LANES), total.value)
    return total.value.fold()


@emitted()
def mix(code: Code, a: Pointer, a_weight: Value, b: Pointer, b_weight: Value, out: Pointer) -> None:
    """out = a * a_weight + b * b_weight"""
    with code.loop(0, out.shape[0], LANES) as at:
        (out + at).store((a + at).load(LANES).times_plus(a_weight.to(F32), (b + at).load(LANES) * b_weight.to(F32)))


@inner
def scale_into(vector: Any, weight: float, out: Any) -> None:
    mix(vector, weight, vector, 0.0, out)


@emitted(types.UniTuple(types.float32, 3))
def _round(code: Code, values: Pointer, out: Pointer) -> tuple[Value, Value, Value]:
    """Returns the scale, and the error's Euclidean and Manhattan lengths."""
    peak, squares, gaps = (Variable(code.constant(0, F32, LANES)) for _ in range(3))
    with code.loop(0, values.shape[0], LANES) as at:
        peak.value = abs((values + at).load(LANES)).at_least(peak.value)
    scale = (peak.value.fold(Value.at_least) / 127).at_least(TINY)
    inverse = 1 / scale
    with code.loop(0, values.shape[0], LANES) as at:
        value = (values + at).load(LANES)
        rounded = (value * inverse).rounded()
        rounded = (abs(rounded) <= 127).choose(rounded, 0)
        missed = value - rounded * scale
        squares.value, gaps.value = missed.times_plus(missed, squares.value), gaps.value + abs(missed)
        (out + at).store(rounded.to(I32).to(I8))
    return scale, squares.value.fold().sqrt(), gaps.value.fold()


@inner
def rounding(width: int) -> float:
    """The most that float32 can move a sum over this many dimensions, relative to its terms."""
    return (width / LANES + 16) * 2.0**-23


@kernel
def _encode(points: Any, start: int, stop: int, placed: Any, codes: Any) -> None:
    geometry, width = points.space.geometry, len(placed)
    reach = math.sqrt(product(codes.centre, codes.centre))
    for row in range(start, stop):
        prefetch_row(points.rows.data, row + 2)
        place(points, row, False, placed)
        length = math.sqrt(product(placed, placed))
        mix(placed, 1.0, codes.centre, -1.0, placed)
        scale, straight, summed = _round(placed, codes.bytes[row])
        slack = (2 * rounding(width) * (length + reach) + TINY) * (math.sqrt(width) if geometry == MANHATTAN else 1)
        error = (summed if geometry == MANHATTAN else straight) * (1 + rounding(width)) + slack
        # A zero vector has no direction, and in Annoy's files it may be a gap: neither may narrow a search.
        codes.terms[row, 0], codes.terms[row, 1] = scale, error if length > 0 else np.inf


@kernel
def _place_all(points: Any, rows: Any, out: Any) -> None:
    for n in range(len(rows)):
        place(points, rows[n], False, out[n])


def blank_codes(space: Space, rows: Rows, members: np.ndarray) -> ByteRows:
    """Room for all rows' codes, centred on a sample of the members."""
    picks = members[:: -(-len(members) // _CENTRED_ON)].astype(np.int32)
    sample = np.zeros((len(picks), len(space.origin)), np.float32)
    _place_all(Points.of(space, rows), picks, sample)
    sample[np.isnan(sample)] = 0
    ordered = np.sort(sample.clip(-1e18, 1e18), axis=0)  # several times as fast as `np.median`
    return ByteRows.empty(len(rows.data), (ordered[(len(picks) - 1) // 2] + ordered[len(picks) // 2]) / 2)


def fill_codes(space: Space, rows: Rows, codes: ByteRows, start: int, stop: int, threads: int) -> None:
    def fill(part: slice) -> None:
        _encode(Points.of(space, rows), start + part.start, start + part.stop, np.zeros_like(codes.centre), codes)

    run_slices(fill, stop - start, _VALUES_AT_ONCE // len(codes.centre), threads)


def encoded(space: Space, rows: Rows, members: np.ndarray, threads: int) -> ByteRows:
    codes = blank_codes(space, rows, members)
    fill_codes(space, rows, codes, 0, len(rows.data), threads)
    return codes.finished()


@kernel
def _squares(points: Any, first: int, out: Any) -> None:
    for n in range(len(out)):
        widen(points.rows, first + n, points.widened)
        out[n] = _square(points.widened)


def squared_lengths(space: Space, rows: Rows, threads: int) -> np.ndarray:
    """Of the rows as stored."""
    out, step = np.empty(len(rows.data)), _VALUES_AT_ONCE // len(space.origin)
    run_slices(lambda part: _squares(Points.of(space, rows), part.start, out[part]), len(out), step, threads)
    return out
