"""Scores one query against a run of groups, level by level.

With no other query to work on meanwhile, each group that survives a level would wait for memory at the next. So
the survivors are listed, and their next level is fetched while the rest of the run is scored.
"""

import functools
import operator
from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearbound.runtime.instructions import GROUP
from nearbound.runtime.jit import aligned_zeros
from nearbound.runtime.lanes import I64, Code, Pointer, Value, emitted
from nearbound.stores.tile import Bucket, Level

LONGEST_RUN = 1024  # groups
_LEAD = 2048  # bytes by which fetching runs ahead


class Trail(NamedTuple):
    """The groups of a run in which some row is not yet ruled out."""

    costs: np.ndarray  # (room, GROUP) float32: estimates after the levels scored so far
    groups: np.ndarray  # (room,) int32

    @classmethod
    def empty(cls) -> "Trail":
        return cls(aligned_zeros((LONGEST_RUN + 1, GROUP), np.float32), np.empty(LONGEST_RUN + 1, np.int32))


def _keep_open(level: Level, bucket: Bucket, groups: list[Value], costs: list[Value], limits: Pointer) -> None:
    code, codes = level.code, level.codes
    opens = [level.is_open(code.constant(0), group, cost, limits) for group, cost in zip(groups, costs, strict=True)]
    with code.when(functools.reduce(operator.or_, opens).differs(0), likely=False):
        for group, cost, open_rows in zip(groups, costs, opens, strict=True):
            bucket.keep(group, cost, open_rows)
            with code.when(open_rows.differs(0) & (codes.scales.shape[0] > level.number + 1)):
                Level(code, codes, level.queries, level.number + 1).fetch(group)


@emitted(types.int64)
def score_run(code: Code, codes: Any, queries: Any, first: Value, last: Value, limits: Pointer, trail: Any) -> Value:
    """List the groups from `first` to `last` that survive every level, for query 0. Returns how many there are."""
    level, bucket, query = Level(code, codes, queries, 0), Bucket(code, trail.costs, trail.groups), code.constant(0)
    for numbers in level.each_tile(last - first, (level.pairing.tile[1], 1)):
        groups = [first + n for n in numbers]
        level.stream(groups, _LEAD)
        costs = level.costs([query], groups, [codes.biases + group * GROUP for group in groups])
        _keep_open(level, bucket, groups, costs, limits)
    with code.loop(1, codes.scales.shape[0]) as number:
        level, count = Level(code, codes, queries, number), bucket.count.value
        bucket.count.value = code.constant(0)
        with code.loop(0, count) as n:
            groups = [trail.groups[n].to(I64)]
            _keep_open(level, bucket, groups, level.costs([query], groups, [trail.costs.row(n)]), limits)
    return bucket.count.value
