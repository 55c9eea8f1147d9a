"""The rows turned on their side: for each column, the rows that have a value there.

Positive and negative values go to separate lists, which hold only sizes. A query can then round each
list's weight in the safe direction. A list that holds many of the rows becomes a *strip* with a 16-bit
float for every row, which vector instructions add up far faster than they could follow row numbers.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from nearbound.methods.inverted.keys import GROUP, SHORTEST, TILE, Rule, Sizes, lifted
from nearbound.runtime.jit import aligned_zeros, frozen, kernel
from nearbound.runtime.lanes import Code, Pointer, Value, emitted
from nearbound.runtime.threads import run_jobs, run_slices
from nearbound.stores.sparse.lookup import number_of, slot_of
from nearbound.stores.sparse.values import SparseValues, parts_of, starts_of

TINY = 2.0**-50  # smaller sizes and weights are raised to this, so that no product underflows
STRIP_ERROR = 2.0**-8 * 1.01  # a bfloat16 has 8 significant bits
_STRIP_SHARE = 16  # a list with one row in this many becomes a strip


class Postings(NamedTuple):
    slots: np.ndarray  # (slots, 2) int32: numbers the columns in use
    signs: int  # lists for each column: 1, or 2 if any value is negative
    starts: np.ndarray  # (lists + 1,) int64
    rows: np.ndarray  # (entries,) int32, rising within a list
    weights: np.ndarray  # (entries,) float32
    strip_of: np.ndarray  # (lists,) int32: -1, or the strip that stands in for the list
    strips: np.ndarray  # (strips, places) uint16: bfloat16, with rows r and r + 16 of each 32 side by side
    peaks: np.ndarray  # (strips, tiles + GROUP) float32: the largest in each tile
    raised: bool  # whether any size was raised to TINY
    sizes: Sizes

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (*self, *self.sizes) if isinstance(part, np.ndarray))


@kernel
def _sum_squares(starts: Any, array: Any, power: float, out: Any) -> None:
    for row in range(len(starts) - 1):
        total = 0.0
        for place in range(starts[row], starts[row + 1]):
            value = lifted(np.float64(array[place]), power)
            total += value * value
        out[row] = total


@kernel
def _number(columns: Any, first: int, slots: Any) -> None:
    for place in range(len(columns)):
        slot = slot_of(slots, len(slots), columns[place])
        slots[slot, 0], slots[slot, 1] = columns[place] + 1, first + place + 1


@kernel
def _find_lists(columns: Any, array: Any, power: float, slots: Any, signs: int, out: Any) -> None:
    for place in range(len(columns)):
        out[place] = (number_of(slots, columns[place]) - 1) * signs + (lifted(np.float64(array[place]), power) < 0)


@emitted()
def _prefetch(code: Code, array: Pointer, place: Value) -> None:
    (array + place).prefetch()


@kernel
def _deal(source: Any, first: int, last: int, power: float, units: Any, postings: Any, ends: Any) -> bool:
    """Append rows first..last-1 to their lists, at `ends`. Returns whether any size had to be raised."""
    starts, lists, array = source
    raised = False
    for row in range(first, last):
        shrink, beside = 1 / units[row], (row & -32) + 2 * (row & 15) + (row >> 4 & 1)
        for place in range(starts[row], starts[row + 1]):
            value = lifted(np.float64(array[place]), power)
            own = lists[place]
            # With many columns, the end of each list is far from the core.
            _prefetch(ends, lists[min(place + 32, len(lists) - 1)])
            soon = max(ends[lists[min(place + 16, len(lists) - 1)]], 0)
            _prefetch(postings.rows, soon)
            _prefetch(postings.weights, soon)
            raised |= abs(value) * shrink < TINY
            size, end = np.float32(max(abs(value) * shrink, TINY)), ends[own]
            if end < 0:
                postings.strips[-1 - end, beside] = (np.float32(size).view(np.uint32) + 0x8000) >> 16
            else:
                postings.rows[end], postings.weights[end], ends[own] = row, size, end + 1
    return raised


def _counted(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct columns, in order, and how often each occurs."""
    span = int(columns.max(initial=0)) + 1
    if span > len(columns):
        return np.unique(columns, return_counts=True)
    step = max(2**20, span)
    counts = sum(np.bincount(columns[start : start + step], minlength=span) for start in range(0, len(columns), step))
    used = np.flatnonzero(counts)
    return used.astype(np.int32), counts[used]  # type: ignore[index]


def invert(values: SparseValues, rule: Rule, threads: int) -> Postings:
    parts, places = list(parts_of(values.starts)), -(-len(values) // TILE) * TILE
    squares = np.zeros(places)

    def measure(number: int) -> None:
        part = parts[number]
        _sum_squares(values.starts[part.start : part.stop + 1], values.array, rule.power, squares[part])

    run_jobs(measure, len(parts), threads)
    sizes = Sizes.of(rule, squares)
    units = np.maximum(np.sqrt(squares), SHORTEST) if rule.by_direction else np.full(places, sizes.unit)

    used, counts = _counted(values.columns)
    signs = 2 if rule.power == 1 and values.array.min(initial=0) < 0 else 1
    if signs == 2:
        below, how_many = _counted(values.columns[values.array < 0])
        negative = np.zeros_like(counts)
        negative[np.searchsorted(used, below)] = how_many
        counts = np.stack([counts - negative, negative], axis=1).ravel()
    slots = np.zeros((math.ceil(2.5 * len(used)) + 1, 2), np.int32)
    for first in range(0, len(used), 2**20):
        _number(used[first : first + 2**20], first, slots)

    common = counts * _STRIP_SHARE >= places + 1
    starts, strip_of = starts_of(np.where(common, 0, counts)), np.where(common, np.cumsum(common) - 1, -1)
    lists = np.empty(starts[-1], np.int32), np.empty(starts[-1], np.float32)
    strips = aligned_zeros((int(common.sum()), places), np.uint16)
    peaks = np.zeros((len(strips), places // TILE + GROUP), np.float32)
    postings = Postings(slots, signs, starts, *lists, strip_of.astype(np.int32), strips, peaks, False, sizes)
    owners = np.empty(len(values.array), np.int32)

    def find(part: slice) -> None:
        _find_lists(values.columns[part], values.array[part], rule.power, slots, signs, owners[part])

    run_slices(find, len(owners), 2**18, threads)
    source, ends = (values.starts, owners, values.array), np.where(common, -1 - strip_of, starts[:-1])

    def deal(number: int) -> bool:
        return _deal(source, parts[number].start, parts[number].stop, rule.power, units, postings, ends)

    postings = postings._replace(raised=any(run_jobs(deal, len(parts), 1, "Inverting")))
    peaks.view(np.uint32)[:, :-GROUP] = (
        strips.reshape(len(strips), places // TILE, TILE).max(axis=2).astype(np.uint32) << 16
    )
    return Postings(*(frozen(part) if isinstance(part, np.ndarray) else part for part in postings))  # type: ignore[arg-type]
