"""Rows rounded to 16-bit integers as they pass, for searches too few to repay byte codes.

A vector is placed as in `product_frame.py`, but around the queries' own centre. It is then scaled to the length
`_NORM` and rounded, which moves it by at most sqrt(dim) / 2. By Cauchy-Schwarz every sum of products fits 32 bits,
and as in `encoded.py`

    cost ≈ bias[x] - scale[q] * scale[x] * (their integers, paired)

is within slack[q] * slack[x] of the true cost less offset[q].
"""

import itertools
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearbound.metrics.base import Geometry
from nearbound.metrics.pairs import Element, each_vector
from nearbound.runtime import instructions
from nearbound.runtime.jit import aligned_zeros, routine_address
from nearbound.runtime.lanes import F32, I16, I32, I64, Code, Pointer, Value, Variable, emitted, lane_totals

GEOMETRIES = Geometry.OFFSETS, Geometry.DIRECTIONS, Geometry.PRODUCTS
SIDE = 4  # a tile holds this many rows against as many queries, and a step takes this many words of each
TALLEST = 64  # rows in a block
SCALE, SLACK, BIAS, DOUBT = range(4)  # the terms of a vector; its bias is too low by at most its doubt
_TOGETHER = 8  # vectors; blocks and queries are padded to multiples of it
_BLOCK_VALUES = 3072  # so that a block stays in the nearest cache, both as given and rounded
_LANES = 16
_NORM = 32_500.0
_FLOAT32 = 2.0**-24
_TINY, _WILD = 1e-25, 1e30  # squared lengths between which float32 neither underflows nor overflows


class Shorts(NamedTuple):
    """One thread's rounded queries, and its latest block of rows."""

    rounds_queries: int  # addresses of the routines
    rounds_rows: int
    centre: np.ndarray  # (padded dim,) float32
    queries: np.ndarray  # (padded queries / SIDE, padded dim * SIDE / 2) int32: step by step, query by query
    query_terms: np.ndarray  # (4, padded queries) float32
    rows: np.ndarray  # (block, padded dim / 2) int32
    row_terms: np.ndarray  # (4, TALLEST) float32
    costs: np.ndarray  # (tiles, SIDE * SIDE) float32: the lowest costs in each tile that has an open pair, row by row
    tiles: np.ndarray  # (tiles, 2) int32: its open pairs as bits; its first query * TALLEST + its first row

    @classmethod
    def empty(cls, geometry: Geometry, queries: np.ndarray, rows: np.ndarray) -> "Shorts":
        count, dim = len(queries) + _TOGETHER - 1 & -_TOGETHER, rows.shape[1] + _LANES - 1 & -_LANES
        block = min(TALLEST, max(_TOGETHER, _BLOCK_VALUES // dim & -_TOGETHER))
        words, tiles = aligned_zeros((block + count, dim // 2), np.int32), count * block // SIDE**2 + 1
        return cls(
            _rounding_address(queries.dtype, geometry),
            _rounding_address(rows.dtype, geometry),
            np.zeros(dim, np.float32),
            words[block:].reshape(count // SIDE, -1),
            np.empty((4, count), np.float32),
            words[:block],
            np.empty((4, TALLEST), np.float32),
            np.empty((tiles, SIDE * SIDE), np.float32),
            np.empty((tiles, 2), np.int32),
        )


def _terms(square: Value, tame: Value, dim: Value, geometry: Geometry) -> list[Value]:
    """The terms of placed vectors. A wild one has no bound, so it always gets its true distance."""
    floats = (dim.to(F32) / _LANES + 32) * (2 * _FLOAT32)  # the relative error of a square or a cost in float32
    moved = dim.to(F32).sqrt() * (0.505 / _NORM) + floats
    length, blur = square.at_least(_TINY).sqrt(), moved * (moved + 2)
    # Making a vector unit length moves it by `floats`, which no nearness to the centre makes smaller.
    reach = length + 2 * floats / blur if geometry is Geometry.DIRECTIONS else length
    bias = square * (0 if geometry is Geometry.PRODUCTS else 0.5)
    terms = length * (1 / _NORM), reach * blur.sqrt(), bias * (1 - floats), bias * (2 * floats)
    return [tame.choose(term, np.inf if n == SLACK else 0) for n, term in enumerate(terms)]


@cache
def _rounding_address(dtype: np.dtype, geometry: Geometry) -> int:
    """round(data, dim, picks, count, block, centre, words, terms): the first `block` of `count` picked rows.

    Returns how many are wild. The rows of the next block are fetched meanwhile.
    """
    element = Element(dtype.str)

    @emitted(types.int64)
    def emit(code: Code, arguments: list) -> Value:
        data, dim, picks, count, block, centre, words, terms = arguments
        (shrinks, stretches), wild = (code.scratch(F32, TALLEST) for _ in range(2)), Variable(code.constant(0))
        is_unit = geometry is Geometry.DIRECTIONS

        def sweep(first: Value, fetched: range, placed: bool, use: Callable[[int, Value, Value], None]) -> None:
            rows, upcoming = (
                [data + picks[(start + n).at_most(count - 1)].to(I64) * dim * dtype.itemsize for n in numbers]
                for start, numbers in ((first, range(_TOGETHER)), (first + block, fetched))
            )

            def step(offset: Value, some: Value | None) -> None:
                for row, line in itertools.product(upcoming, range(0, _LANES * dtype.itemsize, 64)):
                    (row + offset * dtype.itemsize + line).prefetch()
                middle = (centre + offset).load(_LANES)
                for n, row in enumerate(rows):
                    values = element.floats(row, offset, some, _LANES)
                    if placed and is_unit:
                        values = values.to(F32).times_plus(shrinks[first + n], -middle)
                    elif placed and geometry is Geometry.OFFSETS:
                        values -= middle.to(values.element)
                    use(n, offset, values.to(F32))

            each_vector(code, dim, step, _LANES)

        def squares(first: Value, fetched: range, placed: bool) -> Value:
            def add(n: int, _: Value, values: Value) -> None:
                totals[n].value = values.times_plus(values, totals[n].value)

            totals = [Variable(code.constant(0, F32, _LANES)) for _ in range(_TOGETHER)]
            sweep(first, fetched, placed, add)
            return lane_totals([total.value for total in totals])

        def write(n: int, offset: Value, values: Value) -> None:
            place = words.view(I16) + (first + n) * (dim + (_LANES - 1) & -_LANES) + offset
            place.store((values * stretch[n]).nearest_bits().to(I16))

        # Each step runs over the whole block, so that nothing waits for a square root.
        if is_unit:
            with code.loop(0, block, _TOGETHER) as first:
                square = squares(first, range(2), placed=False)
                (shrinks + first).store(((square > _TINY) & (square < _WILD)).choose(1 / square.sqrt(), np.nan))
        with code.loop(0, block, _TOGETHER) as first:
            square = squares(first, range(2 * is_unit, _TOGETHER // 2), placed=True)
            tame, real = square < _WILD, code.counting(I32, _TOGETHER) < (count - first).to(I32)
            (stretches + first).store(_NORM / square.at_least(_TINY).sqrt())
            for n, term in enumerate(_terms(square, tame, dim, geometry)):
                (terms + first + n * TALLEST).store(real.choose(term, np.nan))
            wild.value += (real & tame.equals(0)).mask().apply("ctpop")
        with code.loop(0, block, _TOGETHER) as first:
            stretch = [stretches[first + n] for n in range(_TOGETHER)]
            sweep(first, range(_TOGETHER // 2, _TOGETHER), True, write)
        return wild.value

    def round_block(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any, h: Any) -> int:
        return emit((a, b, c, d, e, f, g, h))

    size, data, words, floats = types.int64, *map(types.CPointer, (types.uint8, types.int32, types.float32))
    signature = size(data, size, words, size, size, floats, words, floats)
    return routine_address(f"shorts {element} {geometry.name}", signature, round_block)


@emitted(types.int64)
def round_rows(code: Code, shorts: Any, data: Pointer, dim: Value, picks: Pointer) -> Value:
    """Make the first of the picked rows the latest block. Returns how many of them are wild."""
    sizes = picks.shape[0], shorts.rows.shape[0]
    return code.call(shorts.rounds_rows, I64, data, dim, picks, *sizes, shorts.centre, shorts.rows, shorts.row_terms)


@emitted()
def round_queries(code: Code, shorts: Any, queries: Any) -> None:
    picks, count = code.scratch(I32, _TOGETHER), queries.data.shape[0]
    with code.loop(0, count, _TOGETHER) as first:
        picks.store(code.counting(I32, _TOGETHER) + first.to(I32))
        given = queries.data, queries.width, picks, (count - first).at_most(_TOGETHER), code.constant(_TOGETHER)
        code.call(shorts.rounds_queries, I64, *given, shorts.centre, shorts.rows, shorts.row_terms)
        for term in range(4):
            (shorts.query_terms.row(term) + first).store(shorts.row_terms.row(term).load(_TOGETHER))
        with code.loop(0, _TOGETHER) as n, code.loop(0, shorts.rows.shape[1], SIDE) as at:
            place = shorts.queries.row((first + n) // SIDE) + (at + (n & SIDE - 1)) * SIDE
            place.store((shorts.rows.row(n) + at).load(SIDE))


@emitted(types.int64)
def score_block(code: Code, shorts: Any, limits: Pointer, upcoming: Pointer) -> Value:
    """Score the latest rows against all queries, and list the tiles that the limits leave open. Returns how many.

    Meanwhile the memory from `upcoming` on is fetched, as far as a block of rows reaches.
    """
    tall, widths = (_TOGETHER, (3, 1)) if instructions.has_wide_registers() else (SIDE, (1,))
    count, (block, words) = limits.shape[0], shorts.rows.shape
    columns, across, down = (count + SIDE - 1) // SIDE, [*range(SIDE)] * SIDE, sorted([*range(SIDE)] * SIDE)
    found, fetched, done = Variable(code.constant(0)), Variable(code.constant(0)), code.constant(0)
    steps = (words // SIDE * (columns // widths[0]) * (block // tall)).at_least(1)
    pace = ((upcoming.shape[1] * (block // 2) + steps - 1) // steps).at_most(64)

    def tiles(first: Value, wide: int, top: Value) -> None:
        sums = [[Variable(code.constant(0, I32, _LANES)) for _ in range(tall)] for _ in range(wide)]
        with code.loop(0, words, SIDE) as at:
            for _ in range(2 * (wide == widths[0])):
                (upcoming + fetched.value).prefetch()
                fetched.value += pace
            queries = [(shorts.queries.row(first + n) + at * SIDE).load(_LANES) for n in range(wide)]
            for row in range(tall):
                spread = (shorts.rows.row(top + row) + at).load(SIDE).pick(across)
                for totals, query in zip(sums, queries, strict=True):
                    totals[row].value += instructions.word_products(query, spread)
        for n, totals in enumerate(sums):
            query = (first + n) * SIDE
            limit = (limits + query).load(SIDE, count - query).pick(across)
            scale, slack = ((shorts.query_terms.row(t) + query).load(SIDE).pick(across) for t in (SCALE, SLACK))
            for row in range(0, tall, SIDE):
                own = [(shorts.row_terms.row(t) + top + row).load(SIDE).pick(down) for t in range(BIAS + 1)]
                products = lane_totals([total.value for total in totals[row : row + SIDE]], lanes=_LANES).to(F32)
                lowest = own[SLACK].times_plus(-slack, (products * own[SCALE]).times_plus(-scale, own[BIAS]))
                is_open = (lowest <= limit).mask()
                # Written in any case and counted only if open, which costs less than a branch.
                shorts.costs.row(found.value).store(lowest)
                tile = shorts.tiles + 2 * found.value
                tile[0], tile[1] = is_open.to(I32), (query * TALLEST + top + row).to(I32)
                found.value += is_open.differs(0).to(I64)

    for wide in widths:
        stop = done + (columns - done) // wide * wide
        with code.loop(done, stop, wide) as first, code.loop(0, block, tall) as top:
            tiles(first, wide, top)
        done = stop
    return found.value
