"""The rows turned on their side: for each column, the rows that have a value there.

Positive and negative values go to separate lists, which hold only sizes. A query can then round each
list's weight in the safe direction. A list that holds many of the rows becomes a *strip* with a 16-bit
float for every row, which vector instructions add up far faster than they could follow row numbers.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from nearbound.methods.inverted.keys import GROUP, SHORTEST, TILE, Rule, Sizes, lifted
from nearbound.runtime.jit import aligned_zeros, frozen, inner, kernel
from nearbound.runtime.lanes import prefetch
from nearbound.runtime.progress import report
from nearbound.runtime.threads import checkpoint, run_jobs, run_slices
from nearbound.stores.sparse.lookup import number_of, slot_of
from nearbound.stores.sparse.values import SparseValues, parts_of, starts_of

TINY = 2.0**-50  # smaller sizes and weights are raised to this, so that no product underflows
STRIP_ERROR = 2.0**-8 * 1.01  # a bfloat16 has 8 significant bits
_STRIP_SHARE = 16  # a list with one row in this many becomes a strip
_CACHED_ENTRIES = 2**21  # past this, the end of each list is far from the core; below it, prefetching only costs
_MOST_SHARES, _ENTRIES_FOR_A_THREAD = 4, 2**16


class Postings(NamedTuple):
    slots: np.ndarray  # (slots, 2) int32: numbers the columns in use
    signs: int  # lists for each column: 1, or 2 if any value is negative
    starts: np.ndarray  # (lists + 1,) int64
    entries: np.ndarray  # (entries, 2) int32: a row, rising within a list, and the bits of its float32 size
    strip_of: np.ndarray  # (lists,) int32: -1, or the strip that stands in for the list
    strips: np.ndarray  # (strips, places) uint16: bfloat16, with rows r and r + 16 of each 32 side by side
    peaks: np.ndarray  # (strips, tiles + GROUP) float32: the largest in each tile
    raised: bool  # whether any size was raised to TINY
    sizes: Sizes

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (*self, *self.sizes) if isinstance(part, np.ndarray))


class _Source(NamedTuple):
    starts: np.ndarray  # (rows + 1,) int64
    ranks: np.ndarray  # (entries,) int32: each column's number less one, rising within a row
    array: np.ndarray
    power: float
    signs: int


@inner
def _list_of(source: Any, place: int) -> int:
    return source.ranks[place] * source.signs + (source.array[place] < 0) * (source.signs - 1)


@kernel
def _survey(source: Any, first: int, last: int, squares: Any, counts: Any) -> None:
    for row in range(first, last):
        total = 0.0
        for place in range(np.uint64(source.starts[row]), np.uint64(source.starts[row + 1])):
            value = lifted(np.float64(source.array[place]), source.power)
            total += value * value
            counts[np.uint64(_list_of(source, place))] += 1
        squares[row] = total


@kernel
def _number(columns: Any, numbers: Any, slots: Any) -> None:
    for place in range(len(columns)):
        slot = slot_of(slots, len(slots), columns[place])
        slots[slot, 0], slots[slot, 1] = columns[place] + 1, numbers[place] + 1


@kernel
def _rank(columns: Any, slots: Any, out: Any) -> None:
    for place in range(len(columns)):
        out[place] = number_of(slots, columns[place]) - 1


@kernel
def _deal(source: Any, first: int, last: int, low: int, high: int, units: Any, postings: Any, ends: Any) -> bool:
    """Append rows first..last-1 to the lists of ranks low..high-1, at `ends`. Returns whether any size was raised."""
    starts, ranks, array, power, signs = source
    raised, is_far = False, len(postings.entries) > _CACHED_ENTRIES
    for row in range(first, last):
        shrink, beside = 1 / units[row], (row & -32) + 2 * (row & 15) + (row >> 4 & 1)
        start = stop = np.uint64(starts[row])
        for place in range(start, np.uint64(starts[row + 1])):
            start, stop = start + np.uint64(ranks[place] < low), stop + np.uint64(ranks[place] < high)
        for place in range(start, stop):
            if is_far:
                prefetch(ends, min(max(ranks[min(np.int64(place) + 32, len(ranks) - 1)], low), high - 1) * signs)
                soon = max(ends[min(max(ranks[min(np.int64(place) + 16, len(ranks) - 1)], low), high - 1) * signs], 0)
                prefetch(postings.entries, 2 * soon)
            own, size = np.uint64(_list_of(source, place)), abs(lifted(np.float64(array[place]), power)) * shrink
            raised |= size < TINY
            bits, end = np.float32(max(size, TINY)).view(np.int32), ends[own]
            if end < 0:
                postings.strips[-1 - end, beside] = (bits + 0x8000) >> 16
            else:
                entry, ends[own] = postings.entries[np.uint64(end)], end + 1
                entry[0], entry[1] = row, bits
    return raised


def _slots_for(columns: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    slots = np.zeros((math.ceil(2.5 * len(columns)) + 1, 2), np.int32)
    for first in range(0, len(columns), 2**20):
        _number(columns[first : first + 2**20], ranks[first : first + 2**20], slots)
    return slots


def _ranked(columns: np.ndarray, threads: int) -> tuple[np.ndarray, int, np.ndarray | None]:
    """The ranks, how many there are, and the slots. Where most columns are in use, each is its own rank."""
    if 2 * (span := int(columns.max(initial=0)) + 1) <= len(columns):
        return columns, span, None
    used, ranks = np.unique(columns), np.empty_like(columns)
    slots = _slots_for(used, np.arange(len(used), dtype=np.int32))
    run_slices(lambda part: _rank(columns[part], slots, ranks[part]), len(ranks), 2**18, threads)
    return frozen(ranks), len(used), slots


def invert(values: SparseValues, rule: Rule, threads: int) -> Postings:
    parts, places = list(parts_of(values.starts)), -(-len(values) // TILE) * TILE
    ranks, width, slots = _ranked(values.columns, threads)
    signs = 2 if rule.power == 1 and values.array.min(initial=0) < 0 else 1
    source = _Source(values.starts, ranks, values.array, rule.power, signs)
    squares, counts = np.zeros(places), np.zeros(width * signs, np.int64)
    for part in parts:
        checkpoint()
        _survey(source, part.start, part.stop, squares, counts)
    if slots is None:
        used = np.flatnonzero(counts[::signs] + counts[signs - 1 :: signs]).astype(np.int32)
        slots = _slots_for(used, used)
    sizes = Sizes.of(rule, squares)
    units = np.maximum(np.sqrt(squares), SHORTEST) if rule.by_direction else np.full(places, sizes.unit)

    common, totals = np.flatnonzero(counts * _STRIP_SHARE > places), counts.cumsum()
    counts[common], strip_of = 0, np.full(len(counts), -1, np.int32)
    starts, strip_of[common] = starts_of(counts), np.arange(len(common))
    entries = np.empty((starts[-1], 2), np.int32)
    strips = aligned_zeros((len(common), places), np.uint16)
    peaks = np.zeros((len(strips), places // TILE + GROUP), np.float32)
    postings, ends = Postings(slots, signs, starts, entries, strip_of, strips, peaks, False, sizes), starts[:-1].copy()
    ends[common] = -1 - strip_of[common]
    # A thread takes a range of columns, so that no two write to the same list. Each reads all of the ranks.
    shares = max(1, min(threads, _MOST_SHARES, len(ranks) // _ENTRIES_FOR_A_THREAD))
    cuts = [0, *(totals.searchsorted(np.arange(1, shares) * len(ranks) // shares) // signs).tolist(), width]

    def deal(share: int) -> bool:
        raised = False
        for done, part in enumerate(parts, 1):
            checkpoint()
            raised |= _deal(source, part.start, part.stop, cuts[share], cuts[share + 1], units, postings, ends)
            report("Inverting", done, len(parts))
        return raised

    postings = postings._replace(raised=any(run_jobs(deal, shares, shares)))
    peaks.view(np.uint32)[:, :-GROUP] = (
        strips.reshape(len(strips), places // TILE, TILE).max(axis=2).astype(np.uint32) << 16
    )
    return Postings(*(frozen(part) if isinstance(part, np.ndarray) else part for part in postings))  # type: ignore[arg-type]
