"""One query's way through the lists, a block of rows at a time.

Each block's scores are added up in cache and turned into keys. The rows with the best keys are measured
first, which gives a tight limit, and then the few others whose keys are within it.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearbound.collectors import Nearest, Within, offer, threshold
from nearbound.methods.inverted.keys import ANGLE, AREA, TILE, key_limit, lifted, query_unit, spare_weight
from nearbound.methods.inverted.postings import STRIP_ERROR, TINY
from nearbound.methods.inverted.scores import add_lists, gather_touched, write_keys
from nearbound.methods.inverted.shortcut import (
    BATCH,
    choose_short_lists,
    follow_short_lists,
    offer_picks,
    prefetch_start,
)
from nearbound.runtime.jit import aligned_zeros, generic, inner
from nearbound.runtime.lanes import F32, I32, I64, Code, Pointer, Value, Variable, emitted, lowest_bit, prefetch
from nearbound.stores.sparse.lookup import number_of
from nearbound.stores.sparse.measure import ROOM, scatter

BLOCK = 2**15  # rows
_BELOW_ZERO = np.float32(-(2.0**-126))
_SURELY_NEARER = np.float32(-1e-6)  # a key that no rounding makes as far as a row that shares nothing
_FEW_TOUCHED = 16  # with fewer entries than one for this many rows, revisiting them beats a pass over all


class VisitSpace(NamedTuple):
    scores: np.ndarray  # (BLOCK,) float32: zeros between blocks
    keys: np.ndarray  # (BLOCK,) float32
    least: np.ndarray  # (tiles in a block + 64,) float32
    touched: np.ndarray  # (BLOCK,) int32: the row of each key, where only rows in the lists have one
    marks: np.ndarray  # (lists,) int64: earlier cursors
    cursors: np.ndarray  # (lists, 2) int64: the next and last entry of each of the query's lists
    list_weights: np.ndarray  # (lists,) float32
    kept: np.ndarray  # (lists,) int32: those that the shortcut follows
    strips: np.ndarray  # (lists,) int32: the query's strips
    strip_weights: np.ndarray  # (lists,) float32
    picks: np.ndarray  # (ROOM,) int32: rows to measure

    @classmethod
    def of(cls, places: int, lists: int) -> "VisitSpace":
        return cls(
            aligned_zeros(min(places, BLOCK), np.float32),
            aligned_zeros(min(places, BLOCK), np.float32),
            np.empty(BLOCK // TILE + 64, np.float32),
            np.empty(min(places, BLOCK), np.int32),
            np.empty(lists, np.int64),
            np.empty((lists, 2), np.int64),
            np.empty(lists, np.float32),
            np.empty(lists, np.int32),
            np.empty(lists, np.int32),
            np.empty(lists, np.float32),
            np.empty(ROOM, np.int32),
        )


@generic
def _wants(collector: Any, query: Any, row: Any, distance: Any) -> Any:
    """Whether the collector would keep this row at this distance, ties considered."""


@_wants.of(Nearest)
def _beats_worst(collector: Any, query: Any, row: Any, distance: Any) -> Any:
    limit = threshold(collector, query)
    is_full = collector.counts[query] == collector.rows.shape[1]
    return distance < limit or (distance == limit and not (is_full and collector.rows[query, 0] < row))


@_wants.of(Within)
def _is_within(collector: Any, query: Any, row: Any, distance: Any) -> Any:
    return distance <= collector.radius


@emitted(types.int64)
def _between(code: Code, keys: Pointer, at: Value, low: Value, high: Value) -> Value:
    """A bit for each of 64 keys: whether it is above `low` and at most `high`. A `low` of NaN is below all."""
    values = (keys + at).load(64)
    return (values <= high).mask() & ((values <= low).mask() ^ -1)


@emitted(types.float32)
def _cut(code: Code, keys: Pointer, count: Value, k: Value, limit: Value) -> Value:
    """A key that k of these, or a few more, do not exceed; or the limit, if that is lower. It bisects the bits."""

    def flipped(bits: Value) -> Value:  # orders floats as integers, and is its own inverse
        return (bits < 0).choose(bits ^ (2**31 - 1), bits)

    def within(key: Value) -> Value:
        total = Variable(code.constant(0))
        with code.loop(0, count, 64) as at:
            total.value += ((keys + at).load(64) <= key).mask().apply("ctpop")
        return total.value

    def as_key(order: Value) -> Value:
        return flipped(order.to(I32)).view(F32)

    low, high = (Variable(flipped(key.view(I32)).to(I64)) for key in (code.constant(-np.inf, F32), limit))
    found = Variable(within(limit))
    with code.as_long_as(lambda: (found.value > k + (k >> 2)) & (high.value - low.value > 1)):
        middle = low.value + ((high.value - low.value) >> 1)
        there = within(as_key(middle))
        low.value, high.value = (there < k).choose(middle, low.value), (there < k).choose(high.value, middle)
        found.value = (there < k).choose(found.value, there)
    return as_key(high.value)


@inner
def _weigh(search: Any, query: int, square: float) -> tuple[int, int, bool]:
    """Find the query's lists and strips. Returns how many of each, and whether any product is negative."""
    postings, rule, _, measure, space = search
    queries = measure.queries
    start, stop = queries.starts[query], queries.starts[query + 1]
    shrink, error = 1 / query_unit(rule, postings.sizes, square), (stop - start + 16) * 2.0**-23
    error = error if error < 0.25 else np.expm1(min(error, 20.0))
    lists, strips, signed = 0, 0, False
    for place in range(start, stop):
        number = number_of(postings.slots, queries.columns[place])
        for sign in range(postings.signs if number else 0):
            own = (number - 1) * postings.signs + sign
            is_listed = postings.starts[own] < postings.starts[own + 1]
            if not is_listed and postings.strip_of[own] < 0:
                continue
            value = lifted(queries.data[place], rule.power) * (1 - 2 * sign)
            weight = value * shrink + abs(value) * shrink * (error if is_listed else error + STRIP_ERROR * (1 + error))
            if value < 0:
                signed = True
                if postings.raised or weight > -TINY:
                    continue  # leaving out a negative product only raises the bound
            else:
                weight = max(weight, TINY)
            if is_listed:
                space.cursors[lists, 0], space.cursors[lists, 1] = postings.starts[own], postings.starts[own + 1]
                space.list_weights[lists] = weight
                prefetch(postings.entries, 2 * postings.starts[own])
                prefetch(postings.entries, 2 * postings.starts[own] + 16)
                lists += 1
            else:
                space.strips[strips], space.strip_weights[strips] = postings.strip_of[own], weight
                strips += 1
    return lists, strips, signed


@inner
def _sweep(search: Any, query: int, square: float, first: int, tiles: int, low: Any, high: Any, collector: Any) -> int:
    """Measure the block's rows with keys above `low` and up to `high`, while they can matter. Returns how many.

    The keys are those of the rows from `first` on, or if that is -1, of `space.touched`.
    """
    postings, rule, _, measure, space = search
    count = measured = 0
    for start in range(0, tiles, 64):
        hopeful = _between(space.least, start, np.float32(np.nan), high)
        while hopeful:
            tile, hopeful = start + lowest_bit(hopeful), hopeful & (hopeful - 1)
            for at in range(tile * TILE, (tile + 1) * TILE, 64):
                bits = _between(space.keys, at, low, high)
                while bits:
                    place, bits = at + lowest_bit(bits), bits & (bits - 1)
                    space.picks[count] = space.touched[place] if first < 0 else first + place
                    prefetch_start(measure.rows, space.picks[count])
                    count += 1
            if count >= BATCH:
                offer_picks(measure, space.picks, count, collector, query)
                high = min(high, key_limit(rule, postings.sizes, square, threshold(collector, query)))
                measured, count = measured + count, 0
    offer_picks(measure, space.picks, count, collector, query)
    return measured + count


@inner
def _settle(
    search: Any, query: int, square: float, first: int, tiles: int, cut: Any, ceiling: Any, collector: Any
) -> int:
    """Measure the rows with keys up to the cut, and then those that can still matter. Returns how many."""
    measured, low, high = 0, np.float32(np.nan), cut
    while not high <= low:  # at most twice, since the limit only falls
        measured += _sweep(search, query, square, first, tiles, low, high, collector)
        low, high = high, min(ceiling, key_limit(search[1], search[0].sizes, square, threshold(collector, query)))
    return measured


@inner
def visit(search: Any, query: int, k: int, collector: Any) -> float:
    """Offer the collector every allowed row that it may want. k is 0 for a radius. Returns the work done."""
    postings, rule, allowed, measure, space = search
    keys, sizes, square, places = space.keys, postings.sizes, 0.0, 8 * len(allowed)
    for place in range(measure.queries.starts[query], measure.queries.starts[query + 1]):
        square += lifted(measure.queries.data[place], rule.power) ** 2
    lists, strips, signed = _weigh(search, query, square)
    scatter(measure, query, query + 1)
    apart = np.inf if rule.form == AREA and rule.triangle and square == 0 else rule.apart
    # Where all rows that share nothing are equally far, they have key 0 and are dealt with last.
    ceiling = np.float32(np.inf) if np.isnan(apart) else _BELOW_ZERO
    entries, measured, row_work = 0, 0, 30 + 2 * len(measure.rows.columns) / places
    listed = 0
    for n in range(lists):
        listed += space.cursors[n, 1] - space.cursors[n, 0]
    if 0 < k < listed < min(places // _FEW_TOUCHED, len(keys)) and rule.form <= ANGLE and not (strips or signed):
        count = gather_touched(postings, allowed, space, lists)
        cut, tiles = _cut(keys, count, k, _SURELY_NEARER), -(-count // TILE)
        if cut < _SURELY_NEARER:
            for tile in range(tiles + 64):
                space.least[tile] = -np.inf if tile < tiles else np.nan
            return 500 + 3 * listed + row_work * _settle(search, query, square, -1, tiles, cut, ceiling, collector)
        _weigh(search, query, square)  # too few rows, so start again
    for first in range(0, places, len(keys)):
        count = min(len(keys), places - first)
        tiles, high = count // TILE, min(ceiling, key_limit(rule, sizes, square, threshold(collector, query)))
        spare = spare_weight(rule, sizes, square, high) if high < ceiling else 0.0
        rival = (places - first) * (0.05 + strips / 100)
        kept, dropped = choose_short_lists(space, lists, strips, spare, row_work / (1 + (rule.form <= ANGLE)), rival)
        if kept >= 0:
            measured += follow_short_lists(search, query, square, kept, dropped, collector)
            break
        prunes = high < ceiling and rule.form <= ANGLE
        entries += add_lists(postings, space, lists, first, first + count)
        write_keys(search, square, strips, first, tiles, high if prunes else np.float32(np.inf))
        by_tiles = 3 * k <= tiles
        if k and (by_tiles or not prunes):
            high = _cut(space.least if by_tiles else keys, tiles if by_tiles else count, k, high)
        measured += _settle(search, query, square, first, tiles, high, ceiling, collector)
        for row in range(first, first if prunes else first + count):
            if not _wants(collector, query, row, apart):
                break
            key = keys[row - first]
            if key > ceiling and not signed:
                offer(collector, query, row, apart)
            elif ceiling < key <= key_limit(rule, sizes, square, threshold(collector, query)):
                space.picks[0], measured = row, measured + 1
                offer_picks(measure, space.picks, 1, collector, query)
    return 500 + entries + places * (0.2 + strips / 50) + measured * row_work
