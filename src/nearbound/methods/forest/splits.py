"""Chooses the plane that splits a node, and finds each row's side of it."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearbound.methods.forest.intervals import AT_ONCE, bound_products
from nearbound.methods.forest.nodes import LANES, margin
from nearbound.methods.forest.space import (
    DIRECTIONS,
    MANHATTAN,
    PRODUCTS,
    ByteRows,
    Points,
    mix,
    place,
    product,
    rounding,
    scale_into,
)
from nearbound.runtime.jit import aligned_zeros, inner
from nearbound.runtime.lanes import F32, I8, I32, Code, Pointer, Value, Variable, emitted, lane_totals, prefetch_row

_SAMPLE, _ROUNDS = 256, 5
# Trees whose upper splits see few rows differ more, which helps long searches; those that see many help short ones.
_UPPER_SAMPLES, _LOWER_LEAVES = (256, 32, 128, 16, 64), 8
_BLOCK = 1024  # rows whose margins are bounded together
_AHEAD = 4  # rows
_WILD = 1e35  # sums of rows with a greater squared length could overflow
_UNFIT, _COPY, _DISTINCT = range(3)
_BASE, _NORMAL, _FIRST, _SECOND, _SPARE, _SUMS = range(6)
_LIKELY = 1.5  # steps of a code; its error along a normal is a sum of many roundings, and this is five deviations


class Splitter(NamedTuple):
    """One thread's state for choosing splits."""

    points: Points
    codes: ByteRows
    lifts: np.ndarray  # (rows,) float32 under PRODUCTS: one more coordinate, which puts every row on one sphere
    shunned: np.ndarray  # (rows,) bool, or empty: rows that no plane may depend on
    rounds: int  # of two-means
    upper_sample: int  # rows that it sees in a node of more than _LOWER_LEAVES leaves
    random: np.ndarray  # (1,) uint64
    picks: np.ndarray  # (_SAMPLE,) int32
    sample: np.ndarray  # (_SAMPLE, width) float32; a lift comes after the padding, which codes and `place` write
    vectors: np.ndarray  # float32, indexed by _BASE to _SUMS, which takes two
    margins: np.ndarray  # (2, _BLOCK) float32
    doubtful: np.ndarray  # (_BLOCK,) int32
    tally: np.ndarray  # (2, 64) uint8, for splits by a bit

    @classmethod
    def empty(
        cls,
        points: Points,
        codes: ByteRows,
        lifts: np.ndarray,
        shunned: np.ndarray,
        refines: bool,
        seed: int,
        tree: int,
    ) -> "Splitter":
        width = len(points.space.origin) + (LANES if len(lifts) else 0)
        return cls(
            points,
            codes,
            lifts,
            shunned,
            rounds=_ROUNDS if refines else 0,
            upper_sample=_UPPER_SAMPLES[tree % len(_UPPER_SAMPLES)],
            random=np.random.SeedSequence([seed, tree]).generate_state(1, np.uint64),
            picks=np.zeros(_SAMPLE, np.int32),
            sample=aligned_zeros((_SAMPLE, width), np.float32),
            vectors=aligned_zeros((_SUMS + 2, width), np.float32),
            margins=aligned_zeros((2, _BLOCK + AT_ONCE), np.float32),
            doubtful=np.zeros(_BLOCK + LANES, np.int32),
            tally=np.zeros((2, 64), np.uint8),
        )


@inner
def draw(random: Any, count: int) -> Any:
    """A number below `count`, by SplitMix64."""
    random[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = (random[0] ^ (random[0] >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(((bits >> np.uint64(32)) * np.uint64(count)) >> np.uint64(32))


@emitted(types.int32)
def _as_word(code: Code, number: Value) -> Value:
    return number.to(F32).view(I32)


@emitted(types.float32)
def _decode(code: Code, codes: Any, row: Value, base: Pointer, out: Pointer) -> Value:
    """out = the row as its code has it, less `base`. Returns its squared length."""
    total, scale = Variable(code.constant(0, F32, LANES)), codes.terms.row(row)[0]
    with code.loop(0, codes.bytes.shape[1], LANES) as at:
        shift = (codes.centre + at).load(LANES) - (base + at).load(LANES)
        value = (codes.bytes.row(row) + at).load(LANES).to(F32).times_plus(scale, shift)
        total.value = value.times_plus(value, total.value)
        (out + at).store(value)
    return total.value.fold()


@inner
def _read(splitter: Any, row: int, size: int) -> int:
    """Put a row in place `size` of the sample, relative to the first. Returns _UNFIT, _COPY (of that) or _DISTINCT."""
    codes, base, out, dim = splitter.codes, splitter.vectors[_BASE], splitter.sample[size], splitter.points.rows.width
    if len(splitter.shunned) and splitter.shunned[row]:
        return _UNFIT
    lift, lift_at = splitter.lifts[row] if len(splitter.lifts) else np.float32(0), len(codes.centre)
    if size and len(codes.bytes):
        square, error = _decode(codes, row, base, out), codes.terms[row, 1]
        spread = dim if splitter.points.space.geometry == MANHATTAN else 1  # its errors are sums, not lengths
        if square < _WILD and square * spread > 100 * error * error:  # or else the code is too coarse for this node
            if len(splitter.lifts):
                out[lift_at] = lift - base[lift_at]
            return _DISTINCT
    place(splitter.points, row, False, out)
    if len(splitter.lifts):
        out[lift_at] = lift
    if not product(out, out) < _WILD:
        return _UNFIT
    if not size:
        scale_into(out, 1.0, base)
    mix(out, 1.0, base, -1.0, out)
    return _DISTINCT if product(out, out) > 0 or not size else _COPY


@inner
def _draw_sample(splitter: Any, rows: Any, wanted: int) -> int:
    """Move `wanted` different rows into the sample, in random order. Returns how many were fit."""
    picks, size, stretch = splitter.picks, 0, (len(rows) << 16) // wanted
    for n in range(wanted):
        start, other = n * stretch >> 16, draw(splitter.random, n + 1)
        picks[n] = picks[other]
        picks[other] = rows[start + draw(splitter.random, ((n + 1) * stretch >> 16) - start)]
    for n in range(wanted):
        prefetch_row(splitter.codes.bytes, picks[min(n + _AHEAD, wanted - 1)])
        size += _read(splitter, picks[n], size) != _UNFIT
    return size


@inner
def _draw_unequal(splitter: Any, rows: Any) -> int:
    """Two rows that differ, even where nearly all are copies of one. Returns how many were found."""
    start, size = draw(splitter.random, len(rows)), 0
    for n in range(len(rows)):
        size += _read(splitter, rows[(start + n) % len(rows)], size) == _DISTINCT
        if size == 2:
            break
    return size


@emitted(types.int64)
def _sum_sides(code: Code, sample: Pointer, count: Value, normal: Pointer, cut: Value, sums: Pointer) -> Value:
    """Sum the first `count` rows on each side of a plane, and return how many are on side 1.

    It takes two passes, so that no sum waits for a row's side.
    """
    width, ones, zero = sample.shape[1], Variable(code.constant(0)), code.constant(0, F32, LANES)
    weights = [code.scratch(F32, _SAMPLE) for _ in range(2)]  # 1 for each row on that side

    def rows_from(first: Value) -> list[Pointer]:
        return [sample.row((first + n).at_most(count - 1)) for n in range(AT_ONCE)]

    with code.loop(0, count, AT_ONCE) as first:
        rows, totals = rows_from(first), [Variable(zero) for _ in range(AT_ONCE)]
        with code.loop(0, width, LANES) as at:
            for row, total in zip(rows, totals, strict=True):
                total.value = (row + at).load(LANES).times_plus((normal + at).load(LANES), total.value)
        present = code.counting(I32, AT_ONCE) < (count - first).to(I32)
        above = (lane_totals([total.value for total in totals]) > cut.to(F32)) & present
        (weights[0] + first).store((above ^ present).to(F32))
        (weights[1] + first).store(above.to(F32))
        ones.value += above.mask().apply("ctpop")
    with code.loop(0, 2 * width, LANES) as at:
        (sums + at).store(zero)
    with code.loop(0, count, AT_ONCE) as first:
        rows, factors = rows_from(first), [[own[first + n] for n in range(AT_ONCE)] for own in weights]
        with code.loop(0, width, LANES) as at:
            values = [(row + at).load(LANES) for row in rows]
            for side, own in enumerate(factors):
                halves = [zero, zero]
                for n, value in enumerate(values):
                    halves[n % 2] = value.times_plus(own[n], halves[n % 2])
                (sums.row(side) + at).store((sums.row(side) + at).load(LANES) + (halves[0] + halves[1]))
    return ones.value


@inner
def _two_means(splitter: Any, size: int, rounds: int) -> None:
    """Start from the sample's first two rows, and leave the two centres in `vectors`. Early rounds see fewer rows."""
    sample, vectors, sums = splitter.sample, splitter.vectors, splitter.vectors[_SUMS:]
    normal, first, second = vectors[_NORMAL], vectors[_FIRST], vectors[_SECOND]
    scale_into(sample[0], 1.0, first)
    scale_into(sample[1], 1.0, second)
    for halvings in range(rounds - 2, -2, -1):
        mix(first, 1.0, second, -1.0, normal)
        cut, seen = (product(normal, first) + product(normal, second)) / 2, max(size >> max(halvings, 0), min(size, 32))
        ones = _sum_sides(sample, seen, normal, cut, sums)
        if not 0 < ones < seen:
            break
        scale_into(sums[1], 1 / ones, first)
        scale_into(sums[0], 1 / (seen - ones), second)
    mix(first, 1.0, vectors[_BASE], 1.0, first)
    mix(second, 1.0, vectors[_BASE], 1.0, second)


@inner
def _inverse_length(vector: Any) -> float:
    square = np.float64(product(vector, vector))
    return 1 / math.sqrt(square) if square > 1e-36 else 0.0


@inner
def _put_plane(splitter: Any, layout: Any, node: Any) -> Any:
    """Write the plane halfway between the two centres, and return its offset."""
    normal, first, second = splitter.vectors[_NORMAL], splitter.vectors[_FIRST], splitter.vectors[_SECOND]
    on_sphere = splitter.points.space.geometry == DIRECTIONS or splitter.points.space.geometry == PRODUCTS
    weights = (_inverse_length(first), _inverse_length(second)) if on_sphere else (1.0, 1.0)
    mix(first, weights[0], second, -weights[1], normal)
    scale_into(normal, _inverse_length(normal), normal)
    offset = np.float32(0 if on_sphere else -(product(normal, first) + product(normal, second)) / 2)
    for at in range(layout.width):
        node[layout.normal + at] = _as_word(normal[at])
    if layout.offset:
        node[layout.offset] = _as_word(offset)
    return offset


@emitted(types.int64)
def _settle(code: Code, margins: Pointer, count: Value, cut: Value, sides: Pointer, doubtful: Pointer) -> Value:
    """Write the side of each row whose interval is clear of the cut. Lists the others, and returns how many."""
    unsure = Variable(code.constant(0))
    with code.loop(0, count, LANES) as at:
        zeros, ones = (margins.row(0) + at).load(LANES) > cut, (margins.row(1) + at).load(LANES) < cut
        places = code.counting(I32, LANES) + at.to(I32)
        in_doubt = ((zeros | ones) ^ 1) & (places < count.to(I32))
        (sides + at).store(ones.to(I8))
        (doubtful + unsure.value).store(places.compress(in_doubt))
        unsure.value += in_doubt.mask().apply("ctpop")
    return unsure.value


@inner
def _sides_of_plane(splitter: Any, layout: Any, node: Any, offset: float, rows: Any, sides: Any) -> None:
    points, codes, lifts, margins = splitter.points, splitter.codes, splitter.lifts, splitter.margins
    normal, placed, doubtful = splitter.vectors[_NORMAL], splitter.vectors[_SPARE], splitter.doubtful
    lift = normal[len(codes.centre)] if len(lifts) else np.float32(0)
    at_centre = np.float32(offset + product(codes.centre, normal))
    reach = math.sqrt(product(codes.centre, codes.centre))
    slack = 1.001, _LIKELY, 0.0, 2 * rounding(len(normal)) * (abs(offset) + reach)
    for start in range(0, len(rows), _BLOCK):
        block, own = rows[start : start + _BLOCK], sides[start:]
        if len(codes.bytes):
            bound_products(codes, block, len(block), normal, slack, margins)
        else:
            margins[:] = np.nan
        for n in range(len(block) if len(lifts) else 0):
            margins[0, n] -= lift * lifts[block[n]]
            margins[1, n] -= lift * lifts[block[n]]
        unsure = _settle(margins, len(block), at_centre, own, doubtful)
        for n in range(-_AHEAD if unsure else 0, unsure):
            prefetch_row(points.rows.data, block[doubtful[min(n + _AHEAD, unsure - 1)]])
            if n >= 0:
                row = block[doubtful[n]]
                place(points, row, False, placed)
                # Child 1 gets the higher number, and so comes first for a query that lies on the plane.
                own[doubtful[n]] = margin(layout, node, 0, placed) + (lift * lifts[row] if len(lifts) else 0) >= 0


@inner
def split_by_plane(splitter: Any, layout: Any, node: Any, rows: Any, last_try: bool, sides: Any) -> bool:
    """Write a plane into the node and each row's side into `sides`, unless no two rows differ."""
    if last_try:
        size = _draw_unequal(splitter, rows)
    else:
        wanted = splitter.upper_sample if len(rows) > _LOWER_LEAVES * layout.leaf else _SAMPLE
        size = _draw_sample(splitter, rows, min(len(rows), wanted if splitter.rounds else 3))
    if size < 2:
        return False
    _two_means(splitter, size, 0 if last_try else splitter.rounds)
    _sides_of_plane(splitter, layout, node, _put_plane(splitter, layout, node), rows, sides)
    return True
