"""Grows trees, each from a seed of its own, so that the number of threads changes nothing."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nearbound.methods.forest.bits import split_by_bit
from nearbound.methods.forest.nodes import LANES, Layout, strides_for
from nearbound.methods.forest.settings import MOST_TREES
from nearbound.methods.forest.space import ByteRows, Points, Space
from nearbound.methods.forest.splits import Splitter, split_by_plane
from nearbound.runtime.jit import frozen, inner, kernel
from nearbound.runtime.lanes import Code, Pointer, Value, Variable, emitted
from nearbound.runtime.threads import checkpoint, run_jobs
from nearbound.stores.values import Rows

MOST_NODES = 2**31 - 1
_TRIES = 3
_DEEPEST = 96  # below this, rows are dealt out evenly, which ends within 32 more levels
_VALUES_IN_A_CALL = 2**28
_VALUES_FOR_A_THREAD = 2**17  # with fewer, threads mostly wait for each other's Python
_OVERHEAD = 64  # of visiting a row, in values
_PENDING, _USED = range(2)


class _Tree(NamedTuple):
    """Nodes fill `words` from its end, so that children come before their parents, as in Annoy's files.

    Until the tree is moved to its place, a node's number is minus its distance from that end.
    """

    layout: Layout
    all_rows: int  # what a root counts, gaps included
    order: np.ndarray  # int32: the rows, with those of each node together
    spare: np.ndarray  # int32, with room for two vectors more
    sides: np.ndarray  # uint8, with room for one vector more
    pending: np.ndarray  # (room, 4) int64: a node's start and stop in `order`, its depth, and its parent's link to it
    counts: np.ndarray  # int64, indexed by _PENDING and _USED
    words: np.ndarray


@emitted()
def _separate(code: Code, rows: Pointer, sides: Pointer, second: Value, out: Pointer) -> None:
    """List the rows of side 0 from out[0] on, and the others from out[second]. Each list spills up to a vector."""
    ends = Variable(code.constant(0)), Variable(second)
    with code.loop(0, rows.shape[0], LANES) as at:
        some, own = (rows + at).load(LANES, rows.shape[0] - at), (sides + at).load(LANES)
        for side, end in enumerate(ends):
            (out + end.value).store(some.compress(own.equals(side)))
            end.value += own.equals(side).mask().apply("ctpop")


@inner
def _divide(splitter: Any, tree: Any, node: Any, rows: Any, depth: int) -> int:
    """Choose the node's split, and move the rows of child 0 to the front. Returns how many those are."""
    layout, sides, ones = tree.layout, tree.sides, 0
    for attempt in range(_TRIES if depth < _DEEPEST else 0):
        last, ones = attempt == _TRIES - 1, 0
        if layout.bits:
            split_by_bit(splitter, layout, node, rows, last, sides)
        elif not split_by_plane(splitter, layout, node, rows, last, sides):
            continue
        for n in range(len(rows)):
            ones += sides[n]
        if 20 * min(ones, len(rows) - ones) > len(rows):
            break
    if not 0 < ones < len(rows):  # a search takes a plane with no normal to lie at the query, and visits both sides
        node[1 : layout.normal + layout.width] = 0
        return len(rows) // 2
    zeros = len(rows) - ones
    _separate(rows, sides, zeros + LANES, tree.spare)
    for n in range(zeros):
        rows[n] = tree.spare[n]
    for n in range(zeros, len(rows)):
        rows[np.uint64(n)] = tree.spare[np.uint64(n + LANES)]
    return zeros


@kernel
def _grow(splitter: Any, tree: Any, effort: int) -> bool:
    """Make nodes until the tree is whole or `effort` rows have been visited. False if `words` is full."""
    layout, words, pending, counts = tree.layout, tree.words, tree.pending, tree.counts
    while counts[_PENDING] and effort > 0:
        top = counts[_PENDING] - 1
        start, stop, depth, link = pending[top, 0], pending[top, 1], pending[top, 2], pending[top, 3]
        rows = tree.order[start:stop]
        count = len(rows) if depth else tree.all_rows
        is_row = depth > 0 and count == 1
        used = counts[_USED] + (0 if is_row else strides_for(layout, count))
        if used * layout.stride > len(words):
            return False
        counts[_PENDING], counts[_USED], effort = top, used, effort - len(rows) - 256
        if depth:
            words[len(words) - link] = rows[0] if is_row else -used
        if is_row:
            continue
        node = words[len(words) - used * layout.stride :]
        if count <= layout.leaf:
            for n in range(len(rows)):
                node[layout.children + n] = rows[n]
        elif len(rows) == 1:  # a root whose other rows are all gaps
            node[layout.children] = node[layout.children + 1] = rows[0]
        else:
            middle = start + _divide(splitter, tree, node, rows, depth)
            for side in range(2):
                task = pending[top + side]
                task[0], task[1] = (middle, stop) if side else (start, middle)
                task[2], task[3] = depth + 1, used * layout.stride - layout.children - side
            counts[_PENDING] = top + 2
        node[0] = count
    return True


@kernel
def _renumber(layout: Any, words: Any, end: int) -> None:
    at = 0
    while at < len(words):
        if words[at] > layout.leaf:
            for link in range(at + layout.children, at + layout.children + 2):
                words[link] += end if words[link] < 0 else 0
        at += strides_for(layout, words[at]) * layout.stride


def lifts_for(squares: np.ndarray) -> np.ndarray:
    """One more coordinate that makes all rows equally long. The largest product is then the least angle."""
    largest = np.max(squares, where=np.isfinite(squares), initial=0)
    return np.sqrt(np.fmax(largest - squares, 0)).clip(max=np.finfo(np.float32).max).astype(np.float32)


@dataclass(frozen=True)
class Nursery:
    """All that the trees of one forest are grown from."""

    layout: Layout
    space: Space
    rows: Rows
    members: np.ndarray  # the rows that the trees hold
    codes: ByteRows
    seed: int
    refines: bool = True
    lifts: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    shunned: np.ndarray = field(default_factory=lambda: np.empty(0, bool))

    def _tree(self, number: int) -> np.ndarray:
        layout, count = self.layout, len(self.members)
        points = Points.of(self.space, self.rows)
        splitter = Splitter.empty(points, self.codes, self.lifts, self.shunned, self.refines, self.seed, number)
        pending = np.zeros((_DEEPEST + 40, 4), np.int64)
        pending[0, 1] = count
        strides = (strides_for.py_func(layout, layout.leaf + more) for more in (0, 1))
        words = np.zeros((2 * count // layout.leaf + 1) * sum(strides) * layout.stride, np.int32)
        scratch = np.empty(count + 2 * LANES, np.int32), np.empty(count + LANES, np.uint8)
        tree = _Tree(
            layout, len(self.rows.data), self.members.astype(np.int32), *scratch, pending, np.array([1, 0]), words
        )
        while tree.counts[_PENDING]:
            checkpoint()
            if not _grow(splitter, tree, _VALUES_IN_A_CALL // (layout.width + _OVERHEAD)):
                tree = tree._replace(words=np.concatenate([np.zeros_like(tree.words), tree.words]))
        return tree.words[len(tree.words) - tree.counts[_USED] * layout.stride :]

    def grow(self, wanted: int | None, threads: int, keep: Callable[[np.ndarray], None]) -> np.ndarray:
        """Hand each tree's words to `keep`, numbered so that they can be stored one after another. Returns the roots.

        With no number `wanted`, there are enough trees once they have as many nodes as there are rows.
        """
        layout, rows, turn = self.layout, len(self.rows.data), threading.Lock()
        ends, ready = [rows], {}
        threads = min(threads, 1 + len(self.members) * (layout.width + _OVERHEAD) // _VALUES_FOR_A_THREAD)

        def is_done() -> bool:
            return ends[-1] >= 2 * rows if wanted is None else len(ends) > wanted

        def add_tree(first: int, job: int) -> None:
            grown = self._tree(first + job)
            with turn:  # whoever completes the next tree in order stores it, while the others go on growing
                ready[first + job] = grown
                while not is_done() and (words := ready.pop(len(ends) - 1, None)) is not None:
                    ends.append(ends[-1] + len(words) // layout.stride)
                    if ends[-1] + len(ends) > MOST_NODES:
                        raise ValueError(f"These trees need more than {MOST_NODES:,} nodes. Build fewer.")
                    _renumber(layout, words, ends[-1])
                    keep(frozen(words))

        while not is_done():
            done = len(ends) - 1
            jobs = 4 * threads if wanted is None else min(wanted - done, MOST_TREES)
            run_jobs(partial(add_tree, done), jobs, threads, "Growing trees")
        return np.array(ends[1:], np.int32) - np.int32(strides_for.py_func(layout, rows))
