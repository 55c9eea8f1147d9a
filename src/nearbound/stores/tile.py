"""Scores queries against groups of byte codes in registers, and lists the groups that may hold a wanted row."""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearbound.runtime import instructions
from nearbound.runtime.instructions import BLOCK_STEPS, GROUP, Portable
from nearbound.runtime.jit import aligned_zeros
from nearbound.runtime.lanes import F32, I8, I32, I64, Code, Pointer, Value, Variable, emitted
from nearbound.stores.encoded import VECTOR
from nearbound.stores.grid_frame import GapMaxGrid, GapSumGrid

MOST_MEMBERS = 192  # queries that pass over a column together
_FEW_STEPS = 12  # after a first level this short, a branch around the hits is cheaper than writing them all
_WIDEST = 4  # groups in a column


class Hits(NamedTuple):
    """For each group of a column, the queries for which some of its rows are not yet ruled out."""

    costs: np.ndarray  # (_WIDEST, room, GROUP) float32: estimates after the levels scored so far
    queries: np.ndarray  # (_WIDEST, room) int32
    counts: np.ndarray  # (_WIDEST,) int64

    @classmethod
    def empty(cls, queries: int) -> "Hits":
        shape = _WIDEST, min(queries, MOST_MEMBERS) + 1
        return cls(aligned_zeros((*shape, GROUP), np.float32), np.empty(shape, np.int32), np.zeros(_WIDEST, np.int64))


class _Minima(Portable):
    """Sums min(q, x), as a product with ones."""

    def __init__(self, path: Portable) -> None:
        self.path, self.tile, self.narrow_sums = path, (min(path.tile[0], 4), path.tile[1]), path.narrow_sums

    def start(self, code: Code, correction: Value) -> Value:
        return self.path.start(code, correction * 0)

    def add(self, sums: Value, unsigned: Value, signed: Value) -> Value:
        return self.path.add_bytes(sums, unsigned.apply("umin", signed))

    def finish(self, sums: Value) -> Value:
        return self.path.finish(sums)


class _WidestGaps(Portable):
    """Keeps the largest |q - x|."""

    def __init__(self, path: Portable) -> None:
        self.tile = min(path.tile[0], 4), path.tile[1]

    def start(self, code: Code, correction: Value) -> Value:
        return code.constant(0, I8, 64)

    def add(self, sums: Value, unsigned: Value, signed: Value) -> Value:
        return sums.apply("umax", unsigned.apply("umax", signed) - unsigned.apply("umin", signed))

    def merge(self, sums: Value, other: Value) -> Value:
        return sums.apply("umax", other)

    def finish(self, sums: Value) -> Value:
        for shift in (16, 8):
            sums = self.merge(sums, (sums.view(I32) >> shift).view(I8))
        return sums.view(I32) & 255


def _pairing(frame: Any) -> Portable:
    path = instructions.active()
    return {GapSumGrid: _Minima(path), GapMaxGrid: _WidestGaps(path)}.get(frame.kind, path)


class Level:
    """Emits the work on one level of the codes."""

    def __init__(self, code: Code, codes: Any, queries: Any, number: Value | int) -> None:
        self.code, self.codes, self.queries, self.number = code, codes, queries, number
        self.pairing = _pairing(codes.frame)
        self._ahead: tuple[Variable, list[Value | int]] | None = None  # an offset, and its strides in each step
        self.first_step = codes.frame.edges[number] // 4
        self.steps = (codes.frame.edges[number + 1] + 3) // 4 - self.first_step
        self.bytes = codes.bytes + self.first_step * 4 * codes.biases.shape[0]

    def group_bytes(self, group: Value) -> Pointer:
        return self.bytes + group * self.steps * 64

    def fetch_after(self, groups: Sequence[Value], members: Value) -> None:
        """While the members pass over these groups, fetch the next ones from memory, a little at each step."""
        tiles = (members + self.pairing.tile[0] - 1) // self.pairing.tile[0]
        self._ahead = (
            Variable(self.steps * 64 * (groups[-1] + 1)),
            [(self.code.constant(64 * len(groups)) // tiles + 1).at_most(64)],
        )

    def stream(self, groups: Sequence[Value], lead: int) -> None:
        """While one query passes over these groups, fetch as many bytes from `lead` further on."""
        self._ahead = Variable(self.steps * 64 * groups[0] + lead), [64] * len(groups)

    def fetch(self, group: Value) -> None:
        for array in (self.codes.scales, self.codes.slacks):
            (array.row(self.number) + group * GROUP).prefetch()
        with self.code.loop(0, self.steps) as step:
            (self.group_bytes(group) + step * 64).prefetch(soon=False)

    def _sums(self, members: Sequence[Value], groups: Sequence[Value], start: Value, stop: Value) -> list[Value]:
        code, pairing = self.code, self.pairing
        words = [self.queries.bytes.row(query).view(I32) + self.first_step for query in members]
        rows = [self.group_bytes(group) for group in groups]
        slot = (self.first_step + start) // (VECTOR // 4)
        starts = [pairing.start(code, self.queries.corrections.row(query)[slot]) for query in members for _ in groups]
        # A small tile works on several steps at once, since each sum must wait for its last addition.
        ways = max(1, 8 // len(starts)) if pairing.tile[1] > 1 else 1
        banks = [[Variable(value if way == 0 else value ^ value) for value in starts] for way in range(ways)]

        def add(bank: list[Variable], step: Value) -> None:
            if self._ahead:
                offset, strides = self._ahead
                for stride in strides:
                    (self.bytes + offset.value).prefetch(soon=False)
                    offset.value += stride
            vectors = [(row + step * 64).load(64) for row in rows]
            for n, word in enumerate(words):
                spread = word[step].spread(GROUP).view(I8)
                for total, vector in zip(bank[n * len(rows) :], vectors, strict=False):
                    total.value = pairing.add(total.value, vector, spread)

        whole = start + (stop - start) // ways * ways
        with code.loop(start, whole, ways) as step:
            for way, bank in enumerate(banks):
                add(bank, step + way)
        if ways > 1:
            with code.loop(whole, stop) as step:
                add(banks[0], step)
        for bank in banks[1:]:
            for total, part in zip(banks[0], bank, strict=True):
                total.value = pairing.merge(total.value, part.value)
        return [pairing.finish(total.value) for total in banks[0]]

    def costs(self, members: Sequence[Value], groups: Sequence[Value], before: Sequence[Pointer]) -> list[Value]:
        """Each member's estimates for each group, member by member, given where they are from before this level."""
        if self.pairing.narrow_sums:
            totals = [Variable(self.code.constant(0, I32, GROUP)) for _ in members for _ in groups]
            with self.code.loop(0, self.steps, BLOCK_STEPS) as start:
                block = self._sums(members, groups, start, (start + BLOCK_STEPS).at_most(self.steps))
                for total, part in zip(totals, block, strict=True):
                    total.value += part
            sums = iter([total.value for total in totals])
        else:
            sums = iter(self._sums(members, groups, self.code.constant(0), self.steps))
        return [
            (next(sums).to(F32) * self._terms(self.codes.scales, group)).times_plus(
                -self.queries.scales.row(query)[self.number], cost.load(GROUP)
            )
            for (query, group), cost in zip(itertools.product(members, groups), before, strict=True)
        ]

    def _terms(self, array: Pointer, group: Value) -> Value:
        return (array.row(self.number) + group * GROUP).load(GROUP)

    def lowest(self, query: Value, group: Value, costs: Value) -> Value:
        return self._terms(self.codes.slacks, group).times_plus(-self.queries.slacks.row(query)[self.number], costs)

    def is_open(self, query: Value, group: Value, costs: Value, limits: Pointer) -> Value:
        """A bit for each row that the query's limit does not rule out."""
        return (self.lowest(query, group, costs) <= limits[query]).mask()

    def each_tile(self, count: Value, heights: Sequence[int]) -> Iterator[list[Value]]:
        """Emit loops over range(count), as many at a time as each height in turn. Yields the numbers."""
        done = self.code.constant(0)
        for height in dict.fromkeys(heights):
            stop = done + (count - done) // height * height
            with self.code.loop(done, stop, height) as first:
                yield [first + n for n in range(height)]
            done = stop

    def first_costs(self, members: Pointer, groups: list[Value]) -> Iterator[tuple[Value, list[Value]]]:
        """Emit a loop over the members. Yields each query with its estimates for the groups."""
        for numbers in self.each_tile(members.shape[0], (self.pairing.tile[0], 2, 1)):
            queries = [members[n].to(I64) for n in numbers]
            costs = self.costs(queries, groups, [self.codes.biases + group * GROUP for group in groups] * len(queries))
            for n, query in enumerate(queries):
                yield query, costs[n * len(groups) : (n + 1) * len(groups)]


class Bucket:
    """Emits writes to a list of hits, each with its costs and the number of its query or its group."""

    def __init__(self, code: Code, costs: Pointer, numbers: Pointer) -> None:
        self.costs, self.numbers, self.count = costs, numbers, Variable(code.constant(0))

    @classmethod
    def of(cls, code: Code, hits: Any, slot: Value | int) -> "Bucket":
        return cls(code, hits.costs + hits.queries.shape[1] * slot * GROUP, hits.queries.row(slot))

    def keep(self, number: Value, costs: Value, open_rows: Value) -> None:
        """Write the hit in any case and count it only if it is one, which costs less than a branch."""
        place = self.count.value
        (self.costs + place * GROUP).store(costs)
        self.numbers[place] = number.to(I32)
        self.count.value = place + open_rows.differs(0).to(I64)


@emitted(types.int64)
def score_column(
    code: Code, codes: Any, queries: Any, members: Pointer, first: Value, last: Value, limits: Pointer, hits: Any
) -> Value:
    """Score the first level of a column of groups that starts at `first`, fill its hits, and return its width."""
    level = Level(code, codes, queries, 0)
    wide = level.pairing.tile[1]
    width = (last - first >= wide).choose(code.constant(wide), 1)
    for case in dict.fromkeys((wide, 1)):
        with code.when(width.equals(case)):
            groups, buckets = [first + n for n in range(case)], [Bucket.of(code, hits, n) for n in range(case)]
            level.fetch_after(groups, members.shape[0])
            for query, costs in level.first_costs(members, groups):
                opens = [level.is_open(query, group, cost, limits) for group, cost in zip(groups, costs, strict=True)]
                with code.when(functools.reduce(operator.or_, opens).differs(0) | (level.steps > _FEW_STEPS)):
                    for bucket, cost, open_rows in zip(buckets, costs, opens, strict=True):
                        bucket.keep(query, cost, open_rows)
            for n, bucket in enumerate(buckets):
                hits.counts[n] = bucket.count.value
    return width


@emitted()
def score_level(
    code: Code, codes: Any, queries: Any, number: Value, group: Value, limits: Pointer, hits: Any, slot: Value
) -> None:
    """Add a level to each hit of the group, whose place in its column is `slot`, and drop those that it rules out."""
    level, bucket = Level(code, codes, queries, number), Bucket.of(code, hits, slot)
    level.fetch_after([group], hits.counts[slot])
    for numbers in level.each_tile(hits.counts[slot], (4, 1)):
        members = [bucket.numbers[n].to(I64) for n in numbers]
        costs = level.costs(members, [group], [bucket.costs + n * GROUP for n in numbers])
        for query, cost in zip(members, costs, strict=True):
            bucket.keep(query, cost, level.is_open(query, group, cost, limits))
    hits.counts[slot] = bucket.count.value


@emitted(types.int64)
def open_rows(
    code: Code, codes: Any, queries: Any, query: Value, group: Value, limits: Pointer, costs: Pointer
) -> Value:
    """A bit for each row of a fully scored hit that the query's limit does not rule out."""
    return Level(code, codes, queries, codes.scales.shape[0] - 1).is_open(query, group, costs.load(GROUP), limits)


@emitted()
def estimate_all(code: Code, codes: Any, queries: Any, members: Pointer, out: Pointer) -> None:
    """Write each member's first-level estimates for every place. Members are consecutive, and the first gets out[0]."""
    level, top = Level(code, codes, queries, 0), members[0].to(I64)
    for groups in level.each_tile(codes.biases.shape[0] // GROUP, (level.pairing.tile[1], 1)):
        for query, costs in level.first_costs(members, groups):
            for group, cost in zip(groups, costs, strict=True):
                (out.row(query - top) + group * GROUP).store(cost)
