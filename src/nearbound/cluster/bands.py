"""Labels encoded rows through the tile, scoring only the centres that can have become their nearest.

The centres lie in *bands* of similar ones. A row keeps the most that its own centre can be from it, and for each
band the least that any other centre in it can. By the triangle inequality these change by no more than the centres
*drift*, so a band is scored only once the two could have met (Yinyang k-means: Ding and others, 2015).
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearbound.runtime.instructions import GROUP
from nearbound.runtime.jit import aligned_zeros, inner, kernel
from nearbound.runtime.lanes import F32, I32, I64, Code, Pointer, Value, Variable, emitted, lowest_bit, prefetch_row
from nearbound.stores.product_frame import BIAS_ROUNDING
from nearbound.stores.tile import Level
from nearbound.stores.values import measure_rows, widen

MOST_BANDS = 32
_ESTIMATES_AT_ONCE, _BYTES_AT_ONCE = 2**16, 2**17  # for a block of rows, which stays in cache


class Bounds(NamedTuple):
    """What rows keep between rounds. A *reach* is a cost, or its root where that is what obeys the inequality.

    Reaches are stored against the total drift so far, so a row that is skipped needs no write.
    """

    places: np.ndarray  # (rows,) int32: where the row's own centre is stored
    own: np.ndarray  # (rows,) float64: its greatest reach, less its drift
    others: np.ndarray  # (rows * bands + MOST_BANDS,) float32: each band's least reach, plus its drift


class Round(NamedTuple):
    drifts: np.ndarray  # (places,) float64: how far each centre has moved in all
    band_drifts: np.ndarray  # (MOST_BANDS,) float32: the sum of each round's largest move in the band
    width: int  # places in a band
    share: float  # of the slack, which is a proof at 1
    unit: float  # from a true cost to an estimate's units
    squared: bool  # whether reaches are roots


class Block(NamedTuple):
    """The rows in hand. An *entry* is one band of one of them, and a row's entries are consecutive."""

    rows: np.ndarray  # (room,) int32
    ends: np.ndarray  # (room + 1,) int64: where each row's entries begin and end
    doubts: np.ndarray  # (room + 1,) int64: likewise in `doubted`
    limits: np.ndarray  # (room,) float64: the most that the nearest centre can cost
    bands: np.ndarray  # (entries,) int32
    estimates: np.ndarray  # (entries, width) float32
    counts: np.ndarray  # (bands,) int64: of each band's entries
    members: np.ndarray  # (bands, room) int32: their rows
    entries: np.ndarray  # (bands, room) int32
    doubted: np.ndarray  # int32: the places that are not ruled out
    picks: np.ndarray  # (places,) int32: the centres at one row's doubted places

    @classmethod
    def empty(cls, places: int, width: int, dim: int) -> "Block":
        bands = -(-places // width)
        entries = _ESTIMATES_AT_ONCE // width + bands
        room = max(48, min(384, _BYTES_AT_ONCE // dim))
        return cls(
            np.empty(room, np.int32),
            np.zeros(room + 1, np.int64),
            np.zeros(room + 1, np.int64),
            np.empty(room),
            np.empty(entries, np.int32),
            aligned_zeros((entries, width), np.float32),
            np.zeros(bands, np.int64),
            np.empty((bands, room), np.int32),
            np.empty((bands, room), np.int32),
            np.empty(entries * width + GROUP, np.int32),
            np.empty(places, np.int32),
        )


@emitted(types.int64)
def _open_bands(code: Code, others: Pointer, first: Value, drifts: Pointer, own: Value) -> Value:
    """A bit for each band that may hold a centre as near as the row's own."""
    beyond = (others + first).load(MOST_BANDS) - drifts.load(MOST_BANDS) > own.to(F32)
    return beyond.mask() ^ -1


@emitted()
def _score_band(code: Code, centres: Any, rows: Any, band: Value, block: Any) -> None:
    level, width = Level(code, centres, rows, 0), block.estimates.shape[1]
    members, entries, count = block.members.row(band), block.entries.row(band), block.counts[band]
    tall, wide = level.pairing.tile
    for offsets in level.each_tile(width // GROUP, [min(wide, 2)]):
        groups = [band * (width // GROUP) + offset for offset in offsets]
        with code.loop(0, count, tall) as first:
            numbers = [(first + n).at_most(count - 1) for n in range(tall)]  # a last tile repeats a member
            biases = [centres.biases + group * GROUP for group in groups]
            costs = iter(level.costs([members[n].to(I64) for n in numbers], groups, biases * tall))
            for n in numbers:
                for offset in offsets:
                    (block.estimates.row(entries[n]) + offset * GROUP).store(next(costs))


@emitted(types.float32)
def _least_upper(code: Code, centres: Any, slack: Value, block: Any, n: Value) -> Value:
    least, width = Variable(code.constant(np.inf, F32, GROUP)), block.estimates.shape[1]
    with code.loop(block.ends[n], block.ends[n + 1]) as entry, code.loop(0, width, GROUP) as at:
        place, estimates = block.bands[entry].to(I64) * width + at, (block.estimates.row(entry) + at).load(GROUP)
        upper = (centres.slacks + place).load(GROUP).times_plus(slack, estimates)
        least.value = least.value.at_most((centres.biases + place).load(GROUP).times_plus(3 * BIAS_ROUNDING, upper))
    return least.value.fold(Value.at_most)


@emitted(types.Tuple((types.int64, types.float32)))
def _list_doubted(
    code: Code, centres: Any, slack: Value, block: Any, entry: Value, limit: Value, listed: Value
) -> tuple[Value, Value]:
    """List the places whose cost may be within the limit. Returns the list's end, and the least cost of the rest."""
    count, rest, width = Variable(listed), Variable(code.constant(np.inf, F32, GROUP)), block.estimates.shape[1]
    with code.loop(0, width, GROUP) as at:
        place, estimates = block.bands[entry].to(I64) * width + at, (block.estimates.row(entry) + at).load(GROUP)
        lower = (centres.slacks + place).load(GROUP).times_plus(-slack, estimates)
        within = lower <= limit.to(F32)
        rest.value = rest.value.at_most(within.choose(np.inf, lower))
        with code.when(within.mask().differs(0), likely=False):
            (block.doubted + count.value).store((code.counting(I32, GROUP) + place.to(I32)).compress(within))
            count.value += within.mask().apply("ctpop")
    return count.value, rest.value.fold(Value.at_most)


@inner
def _reach(cost: float, squared: bool) -> float:
    return math.sqrt(max(cost, 0.0)) if squared else max(cost, 0.0)


@inner
def _floor(cost: float, band: int, round: Any) -> float:
    """What is stored for a band's least cost. It allows for rounding to float32, here and when it is compared."""
    return min(_reach(cost, round.squared) + round.band_drifts[band], 1e38) * (1 - BIAS_ROUNDING)


@inner
def _gather(start: int, stop: int, bounds: Any, round: Any, block: Any) -> tuple[int, int]:
    """Fill the block with the next rows that have open bands. Returns how many, and the first row not looked at."""
    bands, count, entry, row = len(block.counts), 0, 0, start
    for band in range(bands):
        block.counts[band] = 0
    while row < stop and count < len(block.rows) and entry + bands <= len(block.estimates):
        place = bounds.places[row]
        wanted = _open_bands(bounds.others, row * bands, round.band_drifts, bounds.own[row] + round.drifts[place])
        wanted &= (1 << bands) - 1
        wanted |= np.int64(wanted != 0) << np.uint32(place) // np.uint32(round.width)
        block.rows[count] = row
        count += wanted != 0
        while wanted:
            band = lowest_bit(wanted)
            wanted &= wanted - 1
            slot = block.counts[band]
            block.members[band, slot], block.entries[band, slot], block.counts[band] = row, entry, slot + 1
            block.bands[entry] = band
            entry += 1
        block.ends[count], row = entry, row + 1
    return count, row


@inner
def _sift(centres: Any, rows: Any, n: int, bounds: Any, round: Any, block: Any) -> None:
    """List a row's doubted places, and renew its bounds from all the others."""
    row, listed = np.int64(block.rows[n]), block.doubts[n]
    slack, base = np.float32(rows.slacks[row, 0] * round.share), rows.offsets[row] - rows.margins[row]
    limit = _least_upper(centres, slack, block, n) + rows.margins[row]
    for entry in range(block.ends[n], block.ends[n + 1]):
        listed, least = _list_doubted(centres, slack, block, entry, limit, listed)
        band = block.bands[entry]
        bounds.others[row * len(block.counts) + band] = _floor(least + base, band, round)
    block.limits[n], block.doubts[n + 1] = limit, listed


@inner
def _settle(centres: Any, rows: Any, n: int, measure: Any, bounds: Any, round: Any, block: Any) -> None:
    row, doubted = np.int64(block.rows[n]), block.doubted[block.doubts[n] : block.doubts[n + 1]]
    picks, costs, margin = block.picks, measure.distances[0], rows.margins[row]
    best, nearest = 0, block.limits[n] + rows.offsets[row]
    if len(doubted) > 1:
        for at in range(len(doubted)):
            picks[at] = centres.rows[doubted[at]]
        widen(measure.queries, row, measure.widened)
        measure_rows(measure, 1, picks, len(doubted))
        for at in range(1, len(doubted)):
            loser = at
            if (costs[at], picks[at]) < (costs[best], picks[best]):
                best, loser = at, best
            band = doubted[loser] // round.width
            kept = row * len(block.counts) + band
            bounds.others[kept] = min(bounds.others[kept], _floor(costs[loser] * round.unit - margin, band, round))
        nearest = costs[best] * round.unit
    bounds.places[row], drift = doubted[best], round.drifts[doubted[best]]
    bounds.own[row] = _reach(nearest + margin, round.squared) * (1 + BIAS_ROUNDING) - drift * (1 - 1e-12)


@kernel
def label_rows(
    centres: Any, rows: Any, start: int, stop: int, measure: Any, bounds: Any, round: Any, block: Any
) -> None:
    while start < stop:
        count, start = _gather(start, stop, bounds, round, block)
        for band in range(len(block.counts)):
            _score_band(centres, rows, band, block)
        for n in range(count):
            prefetch_row(rows.bytes, start + n)
            _sift(centres, rows, n, bounds, round, block)
            if block.doubts[n + 1] - block.doubts[n] > 1:
                prefetch_row(measure.queries.data, block.rows[n])
        for n in range(count):
            _settle(centres, rows, n, measure, bounds, round, block)
