"""Walks all trees with one priority queue, and narrows the rows found to those that could be nearest.

A node's priority is the least margin on the way to it, and ties go to the higher number. Leaves are
taken in exactly that order, as Annoy takes them. Splits are opened a few at a time, ahead of their
turn, so that they load from memory together.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearbound.collectors import Nearest, offer_all, threshold
from nearbound.methods.forest.intervals import AT_ONCE, bound_distances
from nearbound.methods.forest.nodes import Trees, bit_at, margin, prefetch_words
from nearbound.methods.forest.space import ByteRows, Points, padded, place
from nearbound.runtime.jit import aligned_zeros, inner
from nearbound.runtime.lanes import I32, I64, Code, Pointer, Value, Variable, emitted

SPLITS, LEAVES, FOUND, MEASURED = range(4)
DAMAGED = -1
_ARITY = 8  # of the heap
_OPENED_TOGETHER = 8
_NUMBER = 2**32 - 1  # a key's low half; its high half is the priority
_HIGHEST, _LOWEST = 2**31 - 1, -(2**63)  # a priority, and a key


class Search(NamedTuple):
    """One thread's space. Most of it is sized for the longest search, and costs nothing until written."""

    trees: Trees
    codes: ByteRows
    queries: Points
    point: np.ndarray  # (padded dim,) float32: the query as placed, or its bits
    heap: np.ndarray  # int64 keys
    opened: np.ndarray  # (_OPENED_TOGETHER,) int64 keys
    seen: np.ndarray  # int32: a bit for each row, clear between searches
    found: np.ndarray  # int32 rows
    visited: np.ndarray  # int32: the latest search's leaves
    bounds: np.ndarray  # (2, rows) float32
    best: Nearest  # of one query
    counters: np.ndarray  # int64, indexed by SPLITS, LEAVES, FOUND and MEASURED

    @classmethod
    def empty(cls, trees: Trees, codes: ByteRows, queries: Points, most_neighbours: int) -> "Search":
        nodes = 2 * len(trees.words) // trees.layout.stride + len(trees.roots) + _ARITY  # see the limit in `_walk`
        return cls(
            trees,
            codes,
            queries,
            point=aligned_zeros(padded(trees.layout.width), np.float32),
            heap=np.empty(nodes, np.int64),
            opened=np.empty(_OPENED_TOGETHER, np.int64),
            seen=np.zeros(trees.rows // 32 + 1, np.int32),
            found=np.empty(trees.rows + 1, np.int32),
            visited=np.empty(nodes, np.int32),
            bounds=np.empty((2, trees.rows + AT_ONCE), np.float32),
            best=Nearest.empty(1, most_neighbours),
            counters=np.zeros(4, np.int64),
        )


@emitted(types.UniTuple(types.int64, 2))
def _greatest(code: Code, heap: Pointer, first: Value, size: Value) -> tuple[Value, Value]:
    keys = (code.counting(I64, _ARITY) < size - first).choose((heap + first).load(_ARITY), _LOWEST)
    key = keys.fold(Value.at_least)
    return key, first + keys.equals(key).mask().lowest_bit()


@inner
def _pop(heap: Any, size: int) -> int:
    size -= 1
    last, place = heap[np.uint64(size)], 0
    while _ARITY * place + 1 < size:
        key, child = _greatest(heap, _ARITY * place + 1, size)
        if key <= last:
            break
        heap[np.uint64(place)], place = key, child
    heap[np.uint64(place)] = last
    return size


@inner
def _push(heap: Any, size: int, key: int) -> int:
    place = np.uint64(size)
    while place:
        parent = (place - np.uint64(1)) // np.uint64(_ARITY)
        if heap[parent] >= key:
            break
        heap[place], place = heap[parent], parent
    heap[place] = key
    return size + 1


@emitted(types.int64)
def _as_priority(code: Code, number: Value) -> Value:
    """An integer that is ordered and negated as the float is. NaN counts as zero."""
    size = abs(number).view(I32).to(I64)
    return (number > 0).choose(size, (number < 0).choose(-size, 0))


@emitted(types.int64)
def _gather(code: Code, search: Any, source: Pointer, start: Value, count: Value, found: Value) -> Value:
    """Append the rows that are new, and return how many there are now; or DAMAGED, if one is no row at all."""
    total, last, wrong = Variable(found), search.trees.rows - 1, Variable(code.constant(0))
    with code.loop(start, start + count) as at:
        given = source[at].to(I64, signed=False)
        row = given.at_most(last)
        wrong.value |= given ^ row
        word, shift = search.seen[row >> 5], (row & 31).to(I32)
        search.found[total.value], search.seen[row >> 5] = row.to(I32), word | (code.constant(1, I32) << shift)
        total.value += (((word >> shift) & 1) ^ 1).to(I64)
    return wrong.value.equals(0).choose(total.value, DAMAGED)


@inner
def _children(search: Any, key: int) -> tuple[int, int]:
    """The keys of a split's children: the one on the query's side, and the other."""
    layout, rows, _, words = search.trees
    at, priority = ((key & _NUMBER) - rows) * layout.stride, key >> 32
    if layout.bits:
        side = bit_at(search.point, 0, min(np.uint32(words[np.uint64(at + layout.normal)]), 32 * layout.width - 1))
        near, far = priority, priority - 1
    else:
        lead = _as_priority(margin(layout, words, at, search.point))
        side, near, far = np.int64(lead > 0), min(priority, abs(lead)), min(priority, -abs(lead))
    links = words[np.uint64(at + layout.children + side)], words[np.uint64(at + layout.children + 1 - side)]
    return near << 32 | links[0] & _NUMBER, far << 32 | links[1] & _NUMBER


@inner
def _count(trees: Any, key: int) -> int:
    number = key & _NUMBER
    return trees.words[np.uint64((number - trees.rows) * trees.layout.stride)] if number >= trees.rows else 1


@inner
def _prefetch(trees: Any, key: int, words: int) -> None:
    prefetch_words(trees.words, ((key & _NUMBER) - trees.rows) * trees.layout.stride, words)


@inner
def _walk(search: Any, budget: int, fewest: int) -> int:
    trees, heap, opened = search.trees, search.heap, search.opened
    layout, rows, roots, words = trees
    nodes, split_words = len(words) // layout.stride, layout.normal + layout.width
    size = found = taken = leaves = splits = waiting = 0
    highest = _LOWEST  # of the keys that wait in `opened`
    for root in roots:
        size = _push(heap, size, _HIGHEST << 32 | root)
    while (size or waiting) and (taken < budget or found < fewest):
        if size:
            key, count = heap[0], _count(trees, heap[0])
            if count <= layout.leaf and key > highest:
                number, size = key & _NUMBER, _pop(heap, size)
                search.visited[leaves] = number
                if number < rows:
                    found = _gather(search, search.visited, leaves, 1, found)
                else:
                    found = _gather(search, words, (number - rows) * layout.stride + layout.children, count, found)
                taken, leaves = taken + count, leaves + 1
                if found == DAMAGED or count < 0:
                    return DAMAGED
                continue
            if count > layout.leaf and waiting < len(opened):
                _prefetch(trees, key, split_words)
                opened[waiting], waiting, highest, size = key, waiting + 1, max(highest, key), _pop(heap, size)
                continue
        kept, highest = 0, _LOWEST
        for n in range(waiting):
            if _count(trees, opened[n]) <= layout.leaf:
                size = _push(heap, size, opened[n])
                continue
            near, far = _children(search, opened[n])
            splits += 1
            # A sound file can list a tree twice, but more splits than that mean that a node is its own ancestor.
            if max(near & _NUMBER, far & _NUMBER) >= rows + nodes or splits > 2 * nodes:
                return DAMAGED
            _prefetch(trees, far, 1)
            size = _push(heap, size, far)
            if near > heap[0]:  # its turn has come, so it need not go through the heap
                _prefetch(trees, near, split_words)
                opened[kept], kept, highest = near, kept + 1, max(highest, near)
            else:
                _prefetch(trees, near, 1)
                size = _push(heap, size, near)
        waiting = kept
    search.counters[SPLITS] += splits
    search.counters[LEAVES] += leaves
    search.counters[FOUND] += found
    return found


@inner
def gather(search: Any, query: int, budget: int, fewest: int) -> int:
    """Take leaves until they hold `budget` rows, repeats included, and `fewest` distinct ones.

    Returns how many rows that leaves in `search.found`, or DAMAGED.
    """
    if not search.trees.layout.bits:
        place(search.queries, query, True, search.point)
    found = _walk(search, budget, fewest)
    if found == DAMAGED or found > len(search.seen) // 8:
        search.seen[:] = 0
    else:
        for n in range(found):
            search.seen[np.uint32(search.found[n]) >> 5] = 0
    return found


@inner
def nearest_of(search: Any, k: int) -> Any:
    """The search's own collector, emptied and cut to k places."""
    search.best.counts[0] = 0
    return Nearest(search.best.distances[:, :k], search.best.rows[:, :k], search.best.counts)


@inner
def keep_likely(search: Any, count: int, k: int) -> int:
    """Keep those of the rows found that their `bounds` allow to be among the k nearest, and return how many."""
    found, bounds, uppers, kept = search.found, search.bounds, nearest_of(search, k), 0
    offer_all(uppers, 0, found, bounds[1], count)
    limit = np.float32(threshold(uppers, 0))
    for n in range(count):
        found[np.uint64(kept)] = found[n]
        kept += not bounds[0, n] > limit
    return kept


@inner
def bound_found(search: Any, count: int, k: int) -> bool:
    """Fill `bounds` from the codes, if there are any and they could rule out much."""
    if len(search.codes.bytes) and count > 2 * k:
        bound_distances(search.codes, search.queries.space.geometry, search.point, search.found, count, search.bounds)
        return True
    return False
