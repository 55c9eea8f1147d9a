"""What a search keeps: the k nearest rows, or all rows within a radius. One collector serves a batch of queries."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from nearbound.runtime.jit import generic, inner, kernel
from nearbound.runtime.lanes import F64, I64, Code, Pointer, Value, Variable, emitted
from nearbound.runtime.threads import checkpoint

_SHORT_HEAP, _SHORT_LINE, _LONG_LINE = 24, 128, 4096
_BUCKET, _FEWEST_BUCKETS = 8, 8  # entries, on average; and buckets that repay dealing


class Nearest(NamedTuple):
    """Each query's best rows. A full line is a heap with the worst at its root, until `sort_nearest`."""

    distances: np.ndarray  # (queries, k) float64
    rows: np.ndarray  # (queries, k) int64
    counts: np.ndarray  # (queries,) int64; distances can be infinite, so they cannot mark empty places

    @classmethod
    def empty(cls, queries: int, k: int) -> "Nearest":
        return cls(np.empty((queries, k)), np.empty((queries, k), np.int64), np.zeros(queries, np.int64))

    @property
    def k(self) -> int:
        return self.rows.shape[1]


class Within(NamedTuple):
    """Matches of all queries in the order found. Past its room it only counts, and the caller tries again."""

    radius: float
    distances: np.ndarray  # (room,) float64
    rows: np.ndarray  # (room,) int64
    queries: np.ndarray  # (room,) int32
    found: np.ndarray  # (1,) int64

    @classmethod
    def empty(cls, radius: float, room: int) -> "Within":
        return cls(radius, np.empty(room), np.empty(room, np.int64), np.empty(room, np.int32), np.zeros(1, np.int64))

    @property
    def k(self) -> int:
        return 0


@contextmanager
def narrowed(collector: Any, queries: np.ndarray) -> Iterator[Any]:
    """A collector that numbers just these queries from 0, and passes on what it gets."""
    if isinstance(collector, Nearest):
        yield (own := Nearest(*(array[queries] for array in collector)))
        for array, part in zip(collector, own, strict=True):
            array[queries] = part
    else:
        first = collector.found[0]
        yield collector
        numbers = collector.queries[first : collector.found[0]]
        numbers[:] = queries[numbers]


@generic
def threshold(collector: Any, query: Any) -> Any:
    """No row farther than this is wanted."""


@generic
def offer(collector: Any, query: Any, row: Any, distance: Any) -> Any:
    """Keep the row if it is wanted. The distance must be within the threshold."""


@inner
def _comes_after(distance: float, row: int, other_distance: float, other_row: int) -> bool:
    return (distance > other_distance) | ((distance == other_distance) & (row > other_row))


@inner
def _sink(distances: Any, rows: Any, size: int, place: int, distance: float, row: int) -> None:
    child = 2 * place + 1
    while child < size:
        other = min(child + 1, size - 1)
        child += _comes_after(distances[other], rows[other], distances[child], rows[child])
        if not _comes_after(distances[child], rows[child], distance, row):
            break
        distances[place], rows[place] = distances[child], rows[child]
        place, child = child, 2 * child + 1
    distances[place], rows[place] = distance, row


@emitted()
def _sort_by_counting(code: Code, distances: Pointer, rows: Pointer, size: Value, worst_first: Value) -> None:
    """Put each entry after as many as come before it. Quadratic, but with no branch to mispredict."""
    old_distances, old_rows = code.scratch(F64, _SHORT_LINE + 8), code.scratch(I64, _SHORT_LINE + 8)
    with code.loop(0, size, 8) as at:
        real = code.counting(I64, 8) < size - at
        (old_distances + at).store(real.choose((distances + at).load(8, size - at), np.nan))
        (old_rows + at).store((rows + at).load(8, size - at))
    with code.loop(0, size) as entry:
        distance, row, before = old_distances[entry], old_rows[entry], Variable(code.constant(0))
        with code.loop(0, size, 8) as at:
            others = (old_distances + at).load(8)
            earlier = (others < distance) | (others.equals(distance) & ((old_rows + at).load(8) < row))
            before.value += earlier.mask().apply("ctpop")
        place = worst_first.choose(size - 1 - before.value, before.value)
        distances[place], rows[place] = distance, row


@inner
def _make_heap(distances: Any, rows: Any, size: int) -> None:
    if size <= _SHORT_HEAP:
        return _sort_by_counting(distances, rows, size, True)
    for place in range(size // 2 - 1, -1, -1):
        _sink(distances, rows, size, place, distances[place], rows[place])


@inner
def sort_line(distances: Any, rows: Any, size: int) -> None:
    """Sort by distance, then by row."""
    if size <= _SHORT_LINE:
        return _sort_by_counting(distances, rows, size, False)
    _make_heap(distances, rows, size)
    for last in range(size - 1, 0, -1):
        distance, row = distances[last], rows[last]
        distances[last], rows[last] = distances[0], rows[0]
        _sink(distances, rows, last, 0, distance, row)


@threshold.of(Nearest)
def _worst_kept(collector: Any, query: Any) -> Any:
    return collector.distances[query, 0] if collector.counts[query] == collector.rows.shape[1] else np.inf


@offer.of(Nearest)
def _replace_worst(collector: Any, query: Any, row: Any, distance: Any) -> Any:
    distances, rows, count = collector.distances[query], collector.rows[query], collector.counts[query]
    if count < len(rows):
        distances[count], rows[count] = distance, row
        collector.counts[query] = count + 1
        if count + 1 == len(rows):
            _make_heap(distances, rows, len(rows))
    elif _comes_after(distances[0], rows[0], distance, row):
        _sink(distances, rows, count, 0, distance, row)


@threshold.of(Within)
def _radius(collector: Any, query: Any) -> Any:
    return collector.radius


@offer.of(Within)
def _append(collector: Any, query: Any, row: Any, distance: Any) -> Any:
    place = collector.found[0]
    if place < len(collector.rows):
        collector.distances[place], collector.rows[place], collector.queries[place] = distance, row, query
    collector.found[0] = place + 1


@inner
def offer_all(collector: Any, query: int, rows: Any, distances: Any, count: int) -> None:
    limit = threshold(collector, query)
    for place in range(count):
        # Most rows lose, so test before calling. Equal passes: the collector settles ties.
        if distances[place] <= limit:
            offer(collector, query, np.int64(rows[place]), distances[place])
            limit = threshold(collector, query)


@inner
def finish_one(collector: Any, trusted: bool) -> int:
    """Sort the answer to a lone query and clear the count for the next. Returns that count, or -1 if not trusted."""
    count, collector.counts[0] = collector.counts[0], 0
    sort_line(collector.distances[0], collector.rows[0], count)
    return count if trusted else -1


@kernel
def _sort_each(collector: Any) -> None:
    for query in range(len(collector.counts)):
        sort_line(collector.distances[query], collector.rows[query], collector.rows.shape[1])


def sort_nearest(collector: Nearest) -> None:
    """Every line must be full."""
    if collector.k < _FEWEST_BUCKETS * _BUCKET:
        return _sort_each(collector)
    starts = np.arange(len(collector.counts) + 1) * collector.k
    sort_lines(starts, collector.distances.reshape(-1), collector.rows.reshape(-1))


@kernel
def merge_nearest(collector: Any, other: Any) -> None:
    for query in range(len(other.counts)):
        offer_all(collector, query, other.rows[query], other.distances[query], other.counts[query])


@kernel
def deal_matches(collector: Any, ends: Any, distances: Any, rows: Any) -> None:
    """Copy each match to its query's next free place, which `ends` holds."""
    for match in range(collector.found[0]):
        place = ends[collector.queries[match]]
        distances[place], rows[place] = collector.distances[match], collector.rows[match]
        ends[collector.queries[match]] = place + 1


@inner
def _deal_to_buckets(distances: Any, rows: Any, spare: Any) -> int:
    """Order a line by equal ranges of distance. Returns their number, and leaves each one's end in `ends`."""
    old_distances, old_rows, ends = spare
    low, high, buckets = np.inf, -np.inf, len(rows) // _BUCKET
    ends[0] = len(rows)
    if buckets < _FEWEST_BUCKETS:
        return 1
    for place in range(len(rows)):
        old_distances[place], old_rows[place] = distances[place], rows[place]
        low, high = low if low < distances[place] else distances[place], max(high, distances[place])
    scale = (buckets - 0.5) / (high - low)
    for place in range(len(rows)):
        if not 0 <= (distances[place] - low) * scale < buckets:  # all are equal, or one is not finite
            return 1
    for bucket in range(buckets + 1):
        ends[bucket] = 0
    for place in range(len(rows)):
        ends[np.int64((distances[place] - low) * scale) + 1] += 1
    for bucket in range(buckets):
        ends[bucket + 1] += ends[bucket]
    for place in range(len(rows)):
        bucket = int((old_distances[place] - low) * scale)
        distances[ends[bucket]], rows[ends[bucket]] = old_distances[place], old_rows[place]
        ends[bucket] += 1
    return buckets


@kernel
def _sort_short_lines(starts: Any, distances: Any, rows: Any, spare: Any) -> None:
    for query in range(len(starts) - 1):
        first, last = starts[query], starts[query + 1]
        if last - first <= _LONG_LINE:
            start = first
            for bucket in range(_deal_to_buckets(distances[first:last], rows[first:last], spare)):
                stop = first + spare[2][bucket]
                sort_line(distances[start:], rows[start:], stop - start)
                start = stop


def sort_lines(starts: np.ndarray, distances: np.ndarray, rows: np.ndarray) -> None:
    """Sort each query's matches. NumPy's vector sorts win on long lines, but are not stable, so ties take a second."""
    _sort_short_lines(starts, distances, rows, (np.empty(_LONG_LINE), *np.empty((2, _LONG_LINE), np.int64)))
    for query in np.flatnonzero(np.diff(starts) > _LONG_LINE) if len(rows) > _LONG_LINE else ():
        checkpoint()
        line = slice(starts[query], starts[query + 1])
        order = distances[line].argsort()
        distances[line] = ordered = distances[line].take(order)
        keys = rows[line].take(order)
        keys[1:] |= np.cumsum(ordered[1:] != ordered[:-1]) << 32
        keys.sort()
        rows[line] = keys & 0xFFFFFFFF
