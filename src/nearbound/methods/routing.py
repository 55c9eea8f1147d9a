"""Chooses the lists that a query probes.

With `gap` the cost of a centre over that of the nearest one, a query probes its r-th nearest list
while gap * sqrt(r) < effort * (its distance to the nearest centre). So a query near a boundary, or
far from all of the data, probes more lists than one in the middle of a cluster. A query that stands out
less from the rows than they do from each other, as questions do from passages, also gets more effort.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearbound.methods.kmeans import TOGETHER, cheapest
from nearbound.runtime.instructions import GROUP
from nearbound.runtime.jit import aligned_zeros, inner, kernel
from nearbound.runtime.lanes import F32, I32, I64, Code, Pointer, Value, Variable, emitted, lowest_bit
from nearbound.stores.codes import Codes
from nearbound.stores.encoded import Encoded
from nearbound.stores.tile import estimate_all

_UNUSUAL = 0.12  # the share of ordinary queries whose contrast is low enough to get more effort
_BOOST_POWER, _MOST_BOOST = 2.5, 4.0


class Routes(NamedTuple):
    """The lists, and space to route one batch of queries to them."""

    centres: Codes
    sizes: np.ndarray  # (padded lists,) int32: the rows of each list that a search may return
    usual_contrast: float  # few stored rows have less with their nearest centre
    effort: float
    fewest_rows: int  # a query probes lists until they hold this many
    queries: Encoded  # in the centres' frame
    members: np.ndarray  # (queries,) int32
    costs: np.ndarray  # (queries at a time, padded lists) float32
    probes: np.ndarray  # (padded lists, words) int64: a bit for each query that probes the list

    @classmethod
    def empty(
        cls, centres: Codes, sizes: np.ndarray, usual: float, effort: float, fewest_rows: int, queries: Encoded
    ) -> "Routes":
        count = len(queries.norms)
        costs = aligned_zeros((min(count, TOGETHER), len(sizes)), np.float32)
        probes = np.zeros((len(sizes), -(-count // 64)), np.int64)
        return cls(centres, sizes, usual, float(effort), fewest_rows, queries, np.empty(count, np.int32), costs, probes)


def usual_contrast(frame: Any, queries: Encoded, costs: np.ndarray, share: float = _UNUSUAL) -> float:
    """The contrast that only this share of sample queries falls below, with rows at these costs."""
    contrasts = np.empty(len(costs))
    _contrasts(frame, queries, costs.astype(np.float64), contrasts)
    return float(np.quantile(contrasts, share))


@kernel
def _contrasts(frame: Any, queries: Any, costs: Any, out: Any) -> None:
    for query in range(len(out)):
        out[query] = contrast(frame, queries, query, costs[query])


@emitted(types.int64)
def _count_up_to(code: Code, costs: Pointer, limit: Value) -> Value:
    count = Variable(code.constant(0, I32, GROUP))
    with code.loop(0, costs.shape[0], GROUP) as at:
        count.value += ((costs + at).load(GROUP) <= limit.to(F32)).to(I32)
    return count.value.fold().to(I64)


@emitted(types.int64)
def _bits_up_to(code: Code, costs: Pointer, start: Value, limit: Value) -> Value:
    """A bit for each of up to 64 costs from `start`."""
    bits = Variable(code.constant(0))
    with code.loop(start, (start + 64).at_most(costs.shape[0]), GROUP) as at:
        bits.value |= ((costs + at).load(GROUP) <= limit.to(F32)).mask() << (at - start)
    return bits.value


@inner
def _mark(routes: Any, costs: Any, limit: float, query: int) -> int:
    """Probe the lists up to this cost, and return how many rows they hold."""
    rows = 0
    for start in range(0, len(costs), 64):
        bits = _bits_up_to(costs, start, limit)
        while bits:
            chosen = start + lowest_bit(bits)
            bits &= bits - 1
            routes.probes[chosen, query >> 6] |= 1 << (query & 63)
            rows += routes.sizes[chosen]
    return rows


@inner
def reach(frame: Any, queries: Any, query: int, cost: float) -> float:
    """The size against which differences in cost count as large or small, for a query with a row at this cost."""
    noise = queries.slacks[query, 0] ** 2
    if frame.products:
        return queries.norms[query] * math.sqrt(frame.unit) + noise
    return max(cost + queries.offsets[query], 0.0) + noise


@inner
def contrast(frame: Any, queries: Any, query: int, cost: float) -> float:
    """How much nearer a row at this cost is than a usual row. The less, the more directions neighbours spread over."""
    size = reach(frame, queries, query, cost)
    if frame.products:
        return max(-cost / size, 1e-3)
    return max(math.log((queries.offsets[query] + 0.5) / size), 1e-3)  # the frame gives a usual row a bias of 0.5


@inner
def _choose(routes: Any, costs: Any, query: int) -> int:
    least = costs[cheapest(costs)]
    frame = routes.centres.frame
    own = contrast(frame, routes.queries, query, least)
    boost = min(max(routes.usual_contrast / own, 1.0) ** _BOOST_POWER, _MOST_BOOST)
    allowance = routes.effort * boost * reach(frame, routes.queries, query, least) + 1e-30
    # Bisect for the widest gap that the rule allows. It is between allowance / sqrt(lists) and allowance.
    factor = math.sqrt(math.sqrt(len(costs)))
    gap = allowance / factor
    for _ in range(6):
        factor = math.sqrt(factor)
        gap *= factor if gap * gap * _count_up_to(costs, least + gap) < allowance * allowance else 1 / factor
    while True:
        rows = _mark(routes, costs, least + gap, query)
        if rows >= routes.fewest_rows or not gap < np.inf:
            return rows
        gap *= 1.25 if gap < 1e6 else 1e6


@inner
def route(routes: Any) -> int:
    """Mark the lists that each query probes. Returns the rows that they hold, over all of the queries."""
    rows, members = 0, routes.members
    for query in range(len(members)):
        members[query] = query
    for start in range(0, len(members), len(routes.costs)):
        some = members[start : start + len(routes.costs)]
        estimate_all(routes.centres, routes.queries, some, routes.costs)
        for n in range(len(some)):
            rows += _choose(routes, routes.costs[n], start + n)
    return rows


@kernel
def route_batch(routes: Any) -> int:
    return route(routes)


@inner
def take_members(routes: Any, chosen: int) -> int:
    """Put the queries that probe a list in `members`, clear their marks, and return how many there are."""
    count = 0
    for word in range(routes.probes.shape[1]):
        bits, routes.probes[chosen, word] = routes.probes[chosen, word], 0
        while bits:
            routes.members[count] = 64 * word + lowest_bit(bits)
            bits &= bits - 1
            count += 1
    return count
