"""Proves that whole lists hold no wanted row, after Ramaswamy and Rose (2011).

A vector's *lead* is its cost from the query's nearest centre a, less its cost from another centre c. That is linear
in the vector, so lead(x) - lead(q) = (x - q)·(c - a) ≤ |x - q| |c - a|. The least lead among the rows of c's list
is a wall across the line from a to c, and no row of the list is nearer to the query than that wall.

The centres are taken to be just what their bytes say. Rounding a row or a query then only moves it a little.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nearbound.methods.kmeans import TOGETHER, cheapest
from nearbound.methods.plain import PlainScan
from nearbound.metrics.products import Euclidean
from nearbound.runtime.instructions import GROUP
from nearbound.runtime.jit import aligned_zeros, frozen, inner, kernel
from nearbound.runtime.lanes import F32, I16, Code, Pointer, Value, emitted
from nearbound.runtime.threads import run_slices
from nearbound.stores.codes import Codes, decoded
from nearbound.stores.encoded import encode
from nearbound.stores.product_frame import MISS_IN_A_SLACK
from nearbound.stores.tile import estimate_all
from nearbound.stores.values import Values

if TYPE_CHECKING:
    from nearbound.methods.lists import Lists

_ROUNDING = 4e-6  # of estimates in float32, relative to the biases and offsets in them
_TRIAL_LISTS, _TRIAL_QUERIES = 16, 96
_MOST_OPEN = 0.7  # the share of rows that walls may leave, and still be built
_VALUES_IN_A_JOB = 2**19


class Walls(NamedTuple):
    leads: np.ndarray  # (padded lists, padded lists) float32: [a, c] is at most the lead of any row in list c
    gaps: np.ndarray  # the same shape: at least |c - a|
    open_share: float  # of the rows, that a usual query must still scan


_NO_LISTS = frozen(np.empty((0, 0), np.float32))
NO_WALLS = Walls(_NO_LISTS, _NO_LISTS, 1.0)


@emitted()
def _lower(code: Code, leads: Pointer, gaps: Pointer, costs: Pointer, own: Value, miss: Value) -> None:
    with code.loop(0, costs.shape[0], GROUP) as at:
        lead = (gaps + at).load(GROUP).times_plus(-miss.to(F32), (costs + at).load(GROUP) - own.to(F32))
        (leads + at).store((lead > -np.inf).choose(lead, -np.inf).at_most((leads + at).load(GROUP)))


@kernel
def _lower_all(centres: Any, rows: Any, labels: Any, numbers: Any, costs: Any, gaps: Any, leads: Any) -> None:
    """`leads` starts with the first label's line."""
    for start in range(0, len(numbers), len(costs)):
        members = numbers[start : start + len(costs)]
        estimate_all(centres, rows, members, costs)
        for n in range(len(members)):
            row, label = start + n, labels[start + n]
            own = costs[n, label] + _ROUNDING * rows.offsets[row]
            _lower(leads[label - labels[0]], gaps[label], costs[n], own, MISS_IN_A_SLACK * rows.slacks[row, 0])


def _leads(centres: Codes, gaps: np.ndarray, values: Values, rows: Any, labels: Any, threads: int) -> np.ndarray:
    """The walls of just these rows, which are in the order of their labels."""
    leads = np.full(gaps.shape, np.inf, np.float32)

    def lower(part: slice) -> tuple[int, np.ndarray]:
        first, last = labels[part.start], labels[part.stop - 1] + 1
        own = np.full((last - first, len(gaps)), np.inf, np.float32)  # two jobs can share a list
        numbers, costs = np.arange(len(rows[part]), dtype=np.int32), aligned_zeros((TOGETHER, len(gaps)), np.float32)
        _lower_all(centres, encode(centres.frame, values, rows[part], True), labels[part], numbers, costs, gaps, own)
        return first, own

    for first, own in run_slices(lower, len(rows), _VALUES_IN_A_JOB // values.dim, threads):
        np.minimum(leads[first : first + len(own)], own, out=leads[first : first + len(own)])
    biases = np.nan_to_num(centres.biases)
    return np.ascontiguousarray(leads.T) - 2 * _ROUNDING * (biases + biases[:, None])


@emitted()
def _mark_open(
    code: Code, walls: Any, costs: Pointer, nearest: Value, own: Value, radius: Value, marks: Pointer, query: Value
) -> None:
    with code.loop(0, costs.shape[0], GROUP) as at:
        leads, gaps = ((array.row(nearest) + at).load(GROUP) for array in (walls.leads, walls.gaps))
        cost = (costs + at).load(GROUP)
        is_shut = leads + (cost - own.to(F32)) > gaps * radius.to(F32)
        marks.row(at // GROUP)[query] = ((is_shut ^ 1) & cost.equals(cost)).mask().to(I16)  # NaN for an empty list


@inner
def mark_open(walls: Any, routes: Any, limits: Any, is_routed: bool, marks: Any) -> None:
    """Set a bit in `marks` (lists / 16, queries) wherever a list may hold a row within a query's cost limit.

    A few queries that are just routed still have their costs from the centres.
    """
    queries, members, costs = routes.queries, routes.members, routes.costs
    for query in range(len(members)):
        members[query] = query
    for start in range(0, len(members), len(costs)):
        if not is_routed or len(members) > len(costs):
            estimate_all(routes.centres, queries, members[start : start + len(costs)], costs)
        for query in range(start, min(start + len(costs), len(members))):
            line = costs[query - start]
            nearest, reach = cheapest(line), math.sqrt(2 * max(limits[query] + queries.margins[query], 0))
            radius = (reach + MISS_IN_A_SLACK * queries.slacks[query, 0]) * (1 + _ROUNDING)
            _mark_open(walls, line, nearest, line[nearest] + _ROUNDING * queries.offsets[query], radius, marks, query)


@inner
def take_open(marks: Any, chosen: int, members: Any) -> int:
    """Put the queries for which a list is open in `members`, and return how many there are."""
    count, line, bit = 0, marks[chosen >> 4], chosen & 15
    for query in range(len(line)):
        members[np.uint64(count)] = query
        count += line[query] >> bit & 1
    return count


@kernel
def mark_batch(walls: Any, routes: Any, limits: Any, is_routed: bool, marks: Any) -> None:
    mark_open(walls, routes, limits, is_routed, marks)


def _listed(lists: "Lists") -> tuple[np.ndarray, np.ndarray]:
    return lists.packed[1], np.repeat(np.arange(len(lists.sizes), dtype=np.int32), lists.sizes)


def build_walls(
    lists: "Lists", values: Values, costs: np.ndarray, random: np.random.Generator, threads: int
) -> Walls | None:
    """For aligned lists, whose rows have these `costs` from their centres. None if a trial leaves too many open."""
    centres, (rows, labels) = lists.centres, _listed(lists)
    points = Values(decoded(centres))
    gaps = frozen((PlainScan(points, Euclidean()).matrix(points, threads) * (1 + _ROUNDING)).astype(np.float32))
    drawn, picks = random.choice(labels, _TRIAL_LISTS), random.choice(rows, _TRIAL_QUERIES)
    tried = np.isin(labels, drawn)
    trial = Walls(frozen(_leads(centres, gaps, values, rows[tried], labels[tried], threads)), gaps, 1.0)
    routes = lists.routes(encode(centres.frame, values, picks, as_queries=True), 0, 0)
    marks = np.empty((centres.groups, len(picks)), np.uint16)
    limits = costs[picks].astype(np.float64)  # neighbours are about as near as the centre
    mark_batch(trial, routes, limits, False, marks)
    share = float((marks[drawn >> 4] >> (drawn & 15)[:, None] & 1).mean())
    if share > _MOST_OPEN:
        return None
    return Walls(frozen(_leads(centres, gaps, values, rows, labels, threads)), gaps, max(share, 0.02))


def with_rows(
    walls: Walls, centres: Codes, values: Values, rows: np.ndarray, labels: np.ndarray, threads: int
) -> Walls:
    """The walls once these rows have joined those lists."""
    order = np.argsort(labels, kind="stable")
    leads = _leads(centres, walls.gaps, values, rows[order], labels[order], threads)
    return walls._replace(leads=frozen(np.minimum(walls.leads, leads)))
