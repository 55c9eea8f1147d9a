"""The float32 space in which the planes lie, and byte codes of the rows in it.

A code gives an interval for a row's distance, or for its margin from a plane, at a quarter of the
memory traffic. Only the rows that an interval leaves in doubt are read in full, so codes change no search.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearbound.methods.forest.nodes import LANES
from nearbound.runtime.jit import aligned_zeros, frozen, inner, kernel
from nearbound.runtime.lanes import (
    F32,
    F64,
    I8,
    I32,
    I64,
    Code,
    Pointer,
    Value,
    Variable,
    emitted,
    lane_totals,
    prefetch_row,
)
from nearbound.runtime.threads import run_slices
from nearbound.stores.values import Rows, widen

EUCLIDEAN, DIRECTIONS, PRODUCTS, MANHATTAN, BITS = range(5)  # saved files hold these numbers
AT_ONCE = 8  # rows that are bounded together
_AHEAD = 16  # rows
_TINY = 1e-17  # squares below this could vanish in float32
_ROUNDER = 1.5 * 2.0**23
_VALUES_AT_ONCE = 2**21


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
    with code.loop(0, out.shape[0], LANES) as at:
        (out + at).store((a + at).load(LANES).times_plus(a_weight.to(F32), (b + at).load(LANES) * b_weight.to(F32)))


@emitted(types.UniTuple(types.float32, 3))
def _round(code: Code, values: Pointer, out: Pointer) -> tuple[Value, Value, Value]:
    """Returns the scale, and the error's Euclidean and Manhattan lengths."""
    peak, squares, gaps = (Variable(code.constant(0, F32, LANES)) for _ in range(3))
    with code.loop(0, values.shape[0], LANES) as at:
        peak.value = abs((values + at).load(LANES)).at_least(peak.value)
    scale = (peak.value.fold(Value.at_least) / 127).at_least(_TINY)
    inverse = 1 / scale
    with code.loop(0, values.shape[0], LANES) as at:
        value = (values + at).load(LANES)
        rounded = value * inverse + _ROUNDER - _ROUNDER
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
        slack = (2 * rounding(width) * (length + reach) + _TINY) * (math.sqrt(width) if geometry == MANHATTAN else 1)
        error = (summed if geometry == MANHATTAN else straight) * (1 + rounding(width)) + slack
        # A zero vector has no direction, and in Annoy's files it may be a gap: neither may narrow a search.
        codes.terms[row, 0], codes.terms[row, 1] = scale, error if length > 0 else np.inf


@kernel
def _place_all(points: Any, rows: Any, out: Any) -> None:
    for n in range(len(rows)):
        place(points, rows[n], False, out[n])


def blank_codes(space: Space, rows: Rows, members: np.ndarray) -> ByteRows:
    """Room for all rows' codes, centred on a sample of the members."""
    picks = members[:: -(-len(members) // 127)].astype(np.int32)
    sample = np.zeros((len(picks), len(space.origin)), np.float32)
    _place_all(Points.of(space, rows), picks, sample)
    return ByteRows.empty(len(rows.data), np.median(np.nan_to_num(sample).clip(-1e18, 1e18), axis=0))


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


def _bounder(geometry: int) -> Any:
    @emitted()
    def bound(code: Code, codes: Any, rows: Pointer, count: Value, vector: Pointer, slack: Any, out: Pointer) -> None:
        """Write each row's least and greatest value to out[0] and out[1]; NaN where nothing is known.

        `slack` holds what the ends are widened by: a multiple of the error, which counts as no more than a
        multiple of the scale; a multiple of the value; and a constant.
        """
        width, terms = codes.bytes.shape[1], codes.terms.view(I64)
        for_error, most_steps, for_value, besides = (part.to(F32) for part in slack)
        with code.loop(-_AHEAD, count, AT_ONCE) as first:
            now, later = (
                [rows[(first + n + lead).at_most(count - 1).at_least(0)].to(I64) for n in range(AT_ONCE)]
                for lead in (0, _AHEAD)
            )
            for row in later:
                (terms + row).prefetch()
                (codes.bytes.row(row) + (width - 1)).prefetch()
            pairs = code.vector([terms[row] for row in now]).view(F32)
            scales, errors = (pairs.pick(range(start, 2 * AT_ONCE, 2)) for start in (0, 1))
            totals = [Variable(code.constant(0, F32, LANES)) for _ in now]
            with code.loop(0, width, 64) as line:
                for row in later:
                    (codes.bytes.row(row) + line).prefetch()
                with code.loop(line, (first < 0).choose(0, (line + 64).at_most(width)), LANES) as at:
                    wanted = (vector + at).load(LANES)
                    for n, total in enumerate(totals):
                        value = (codes.bytes.row(now[n]) + at).load(LANES).to(F32)
                        if geometry == PRODUCTS:
                            total.value = value.times_plus(wanted, total.value)
                        else:
                            gap = value.times_plus(scales[n], -wanted)
                            total.value = (
                                total.value + abs(gap) if geometry == MANHATTAN else gap.times_plus(gap, total.value)
                            )
            sums = lane_totals([total.value for total in totals])
            values = -sums * scales if geometry == PRODUCTS else sums if geometry == MANHATTAN else sums.sqrt()
            doubt = errors.at_most(scales * most_steps) * for_error + abs(values) * for_value + besides
            (out.row(0) + first.at_least(0)).store(values - doubt)
            (out.row(1) + first.at_least(0)).store(values + doubt)

    return bound


bound_products, _bound_lengths, _bound_gaps = map(_bounder, (PRODUCTS, EUCLIDEAN, MANHATTAN))


@inner
def bound_distances(codes: Any, geometry: int, query: Any, rows: Any, count: int, out: Any) -> None:
    """Intervals that order the rows as their distances from the placed query do. The query is overwritten."""
    length, drift = np.float64(math.sqrt(product(query, query))) + _TINY, rounding(len(query))
    if geometry == PRODUCTS:
        return bound_products(codes, rows, count, query, (length * (1 + drift), np.inf, drift, 1e-30), out)
    mix(query, 1.0, codes.centre, -1.0, query)
    if geometry == MANHATTAN:
        return _bound_gaps(codes, rows, count, query, (1.0, np.inf, drift, drift * length * math.sqrt(len(query))), out)
    # Every row is equally far from a query with no direction.
    besides = np.inf if geometry == DIRECTIONS and length < 0.5 else drift * length
    _bound_lengths(codes, rows, count, query, (1.0, np.inf, drift, besides), out)
