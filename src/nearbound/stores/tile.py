"""Scores queries against groups of byte codes in registers, and lists the groups that may hold a wanted row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearbound.runtime import instructions
from nearbound.runtime.instructions import BLOCK_STEPS, GROUP, Portable
from nearbound.runtime.jit import aligned_zeros
from nearbound.runtime.lanes import F32, I8, I32, I64, Code, Pointer, Value, Variable, emitted
from nearbound.stores.encoded import VECTOR
from nearbound.stores.grid_frame import GapMaxGrid, GapSumGrid

MOST_QUERIES = 6  # in one call of `score_first_level`
MOST_GROUPS = 256


class Hits(NamedTuple):
    """Pairs of a query and a group in which some row is not yet ruled out."""

    costs: np.ndarray  # (room, GROUP) float32: estimates after the levels scored so far
    pairs: np.ndarray  # (room, 2) int32: query and group

    @classmethod
    def empty(cls, queries: int, groups: int = MOST_GROUPS) -> "Hits":
        room = min(queries, MOST_QUERIES) * groups + 1
        return cls(aligned_zeros((room, GROUP), np.float32), np.empty((room, 2), np.int32))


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
        self.first_step = codes.frame.edges[number] // 4
        self.steps = (codes.frame.edges[number + 1] + 3) // 4 - self.first_step
        self.bytes = codes.bytes + self.first_step * 4 * codes.biases.shape[0]

    def group_bytes(self, group: Value) -> Pointer:
        return self.bytes + group * self.steps * 64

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
        """Each member's estimates for each group, member by member, given each group's before this level."""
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
            for query in members
            for group, cost in zip(groups, before, strict=True)
        ]

    def _terms(self, array: Pointer, group: Value) -> Value:
        return (array.row(self.number) + group * GROUP).load(GROUP)

    def lowest(self, query: Value, group: Value, costs: Value) -> Value:
        return self._terms(self.codes.slacks, group).times_plus(-self.queries.slacks.row(query)[self.number], costs)

    def keep(self, query: Value, group: Value, costs: Value, limits: Pointer, hits: Any, count: Variable) -> None:
        """Write the hit in any case and count it only if it is one, which costs less than a branch."""
        place = count.value
        (hits.costs + place * GROUP).store(costs)
        hits.pairs.view(I64)[place] = query | (group << 32)
        count.value = place + (self.lowest(query, group, costs) <= limits[query]).mask().differs(0).to(I64)

    def each_tile(self, members: Pointer, first: Value, last: Value, use: Any) -> None:
        """Call `use(query, group, costs)` for every member and each of groups first..last-1."""
        code, (tall, wide) = self.code, self.pairing.tile
        done: Any = 0
        for height in dict.fromkeys((tall, 2, 1)):
            stop = done + (members.shape[0] - done) // height * height
            with code.loop(done, stop, height) as member:
                queries = [members[member + n].to(I64) for n in range(height)]
                start = first
                for width in dict.fromkeys((wide, 1)):
                    end = start + (last - start) // width * width
                    with code.loop(start, end, width) as group:
                        groups = [group + n for n in range(width)]
                        costs = iter(self.costs(queries, groups, [self.codes.biases + g * GROUP for g in groups]))
                        for query in queries:
                            for each in groups:
                                use(query, each, next(costs))
                    start = end
            done = stop


@emitted(types.int64)
def queries_at_once(code: Code, codes: Any) -> Value:
    return code.constant(_pairing(codes.frame).tile[0])


@emitted(types.int64)
def score_first_level(
    code: Code, codes: Any, queries: Any, members: Pointer, first: Value, last: Value, limits: Pointer, hits: Any
) -> Value:
    """List the members' hits among groups first..last-1, and return how many there are."""
    level, count = Level(code, codes, queries, 0), Variable(code.constant(0))
    level.each_tile(
        members, first, last, lambda query, group, costs: level.keep(query, group, costs, limits, hits, count)
    )
    return count.value


def _pair(hits: Any, hit: Value) -> tuple[Value, Value]:
    return hits.pairs[2 * hit].to(I64), hits.pairs[2 * hit + 1].to(I64)


@emitted(types.int64)
def score_next_level(
    code: Code, codes: Any, queries: Any, number: Value, limits: Pointer, hits: Any, count: Value
) -> Value:
    """Add a level to each hit, drop those that it rules out, and return how many remain."""
    level, kept = Level(code, codes, queries, number), Variable(code.constant(0))
    with code.loop(0, count) as hit:
        query, group = _pair(hits, hit)
        level.keep(query, group, level.costs([query], [group], [hits.costs + hit * GROUP])[0], limits, hits, kept)
    return kept.value


@emitted(types.int64)
def open_places(code: Code, codes: Any, queries: Any, limits: Pointer, hits: Any, hit: Value) -> Value:
    """A bit for each row of a fully scored hit that its query's limit does not rule out."""
    query, group = _pair(hits, hit)
    level = Level(code, codes, queries, codes.scales.shape[0] - 1)
    return (level.lowest(query, group, (hits.costs + hit * GROUP).load(GROUP)) <= limits[query]).mask()


@emitted()
def estimate_all(code: Code, codes: Any, queries: Any, members: Pointer, out: Pointer) -> None:
    """Write each member's first-level estimates for every place. Members are consecutive, and the first gets out[0]."""
    first = members[0].to(I64)

    def write(query: Value, group: Value, costs: Value) -> None:
        (out.row(query - first) + group * GROUP).store(costs)

    Level(code, codes, queries, 0).each_tile(members, code.constant(0), codes.biases.shape[0] // GROUP, write)
