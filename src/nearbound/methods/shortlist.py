"""Rows that the codes could not rule out, held until the limit is as tight as it will get.

Each row comes with an interval of keys. The k-th smallest upper end limits the keys that are still
wanted, and only rows whose lower end is within the final limit need their true distance.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearbound.methods.plain import FETCHED_AHEAD, offer_measured
from nearbound.metrics.base import CostBound, key_interval, update_cost_limits
from nearbound.runtime.instructions import GROUP
from nearbound.runtime.jit import aligned_zeros, generic, inner
from nearbound.runtime.lanes import F32, I32, Code, Pointer, Value, Variable, emitted, lowest_bit, prefetch_row
from nearbound.stores.product_frame import BIAS_ROUNDING
from nearbound.stores.tile import MOST_MEMBERS, Hits, open_rows, score_column, score_level
from nearbound.stores.trail import LONGEST_RUN, Trail, score_run

_LANES = 16
_MOST_IN_ORDER = 256  # upper ends; more are kept in no order, with the largest of each 16 after them


@lru_cache(16)
def _blank_uppers(k: int) -> np.ndarray:
    counts = [k, -(-k // _LANES)] if k > _MOST_IN_ORDER else [k]
    return np.concatenate([np.repeat(np.array([-np.inf, np.inf], np.float32), [-n % _LANES, n]) for n in counts])


class Shortlist(NamedTuple):
    k: int  # 0 where the limit is a radius
    uppers: np.ndarray  # (queries, k padded) float32: the k smallest upper ends, after -inf
    key_limits: np.ndarray  # (queries,) float32
    cost_limits: np.ndarray  # (queries,) float32: the same limits as costs, for the rows being scanned
    rows: np.ndarray  # (queries, room) int32
    lowers: np.ndarray  # (queries, room) float32
    counts: np.ndarray  # (queries,) int64
    measured: np.ndarray  # (1,) int64: true distances computed so far

    @classmethod
    def empty(cls, count: int, k: int, bound: Any) -> "Shortlist":
        limits = np.full(count, np.inf, np.float32)
        uppers, room = aligned_zeros((count, len(blank := _blank_uppers(k))), np.float32), 3 * k + 98
        uppers[:] = blank
        cost_limits = limits if isinstance(bound, CostBound) else np.empty_like(limits)
        rows, lowers = np.empty((count, room), np.int32), np.empty((count, room), np.float32)
        return cls(k, uppers, limits, cost_limits, rows, lowers, np.zeros(count, np.int64), np.zeros(1, np.int64))


class Scanning(NamedTuple):
    """One thread's state while a batch of queries passes over the codes."""

    codes: Any
    bound: Any
    queries: Any
    shortlist: Shortlist
    hits: Any
    measure: Any


@inner
def restart(shortlist: Any, query: int, limit: float) -> None:
    """Forget the query's rows. At least k rows must have keys within `limit`."""
    shortlist.counts[query], shortlist.key_limits[query] = 0, limit
    k, width = shortlist.k, shortlist.uppers.shape[1]
    end = k + _LANES - 1 & -_LANES
    for place in range(width):
        is_used = place >= (end - k if place < end else width - end // _LANES)
        shortlist.uppers[query, place] = limit if is_used else -np.inf


@emitted(types.float32)
def _insert_in_order(code: Code, uppers: Pointer, query: Value, key: Value) -> Value:
    """Returns the last key. Each place takes the middle of its own key, the one before it, and the new one."""
    line, before, latest = uppers.row(query), *(Variable(code.constant(-np.inf, F32, _LANES)) for _ in range(2))
    with code.loop(0, uppers.shape[1], _LANES) as at:
        keys = (line + at).load(_LANES)
        shifted = keys.shifted_after(before.value)
        before.value, latest.value = keys, shifted.at_least(key.to(F32)).at_most(keys)
        (line + at).store(latest.value)
    return latest.value[_LANES - 1]


@emitted(types.float32)
def _replace_largest(code: Code, uppers: Pointer, query: Value, k: Value, largest: Value, key: Value) -> Value:
    """Put a smaller key in the place of the largest, and return the new largest."""
    line, end, lanes = uppers.row(query), k + _LANES - 1 & -_LANES, code.counting(I32, _LANES)
    place = Variable(end)
    with code.loop(end, uppers.shape[1], _LANES) as at:
        holders = (line + at).load(_LANES).equals(largest).mask()
        place.value = holders.equals(0).choose(place.value, at + holders.lowest_bit())
    block = line + end + (place.value - uppers.shape[1]) * _LANES
    keys = block.load(_LANES)
    block.store(keys := lanes.equals(keys.equals(largest).mask().lowest_bit().to(I32)).choose(key, keys))
    peak, top = keys.fold(Value.at_least), Variable(code.constant(-np.inf, F32, _LANES))
    with code.loop(end, uppers.shape[1], _LANES) as at:
        peaks = lanes.equals((place.value - at).to(I32)).choose(peak, (line + at).load(_LANES))
        (line + at).store(peaks)
        top.value = top.value.at_least(peaks)
    return top.value.fold(Value.at_least)


@emitted(types.int64)
def _drop_losers(code: Code, shortlist: Any, query: Value) -> Value:
    rows, lowers, kept = shortlist.rows.row(query), shortlist.lowers.row(query), Variable(code.constant(0))
    limit = shortlist.key_limits[query]
    with code.loop(0, shortlist.counts[query]) as entry:
        row, lower = rows[entry], lowers[entry]
        rows[kept.value], lowers[kept.value] = row, lower
        kept.value += (lower <= limit).to(kept.value.element)
    shortlist.counts[query] = kept.value
    return kept.value


@inner
def _fetch_finalists(shortlist: Any, query: int, measure: Any) -> None:
    for entry in range(min(_drop_losers(shortlist, query), FETCHED_AHEAD)):
        prefetch_row(measure.data, shortlist.rows[query, entry])
    prefetch_row(measure.queries.data, query)


@inner
def _settle(shortlist: Any, query: int, measure: Any, collector: Any) -> None:
    """Give the query's rows to the collector, with their true distances."""
    count, shortlist.counts[query] = shortlist.counts[query], 0
    offer_measured(measure, query, shortlist.rows[query], count, collector)
    shortlist.measured[0] += count


@inner
def settle_all(scan: Any, collector: Any) -> None:
    count = len(scan.shortlist.counts)
    for query in range(-1, count):
        if query + 1 < count:
            _fetch_finalists(scan.shortlist, query + 1, scan.measure)
        if query >= 0:
            _settle(scan.shortlist, query, scan.measure, collector)


@inner
def hold(shortlist: Any, query: int, row: int, lower: float, upper: float, measure: Any, collector: Any) -> None:
    """Take note of a row whose key lies between `lower` and `upper`."""
    count, room = shortlist.counts[query], shortlist.rows.shape[1]
    shortlist.rows[query, count], shortlist.lowers[query, count] = row, lower
    shortlist.counts[query] = count + (lower <= shortlist.key_limits[query])
    if shortlist.k > _MOST_IN_ORDER:
        key, limit = np.float32(upper), shortlist.key_limits[query]
        if key < limit:
            shortlist.key_limits[query] = _replace_largest(shortlist.uppers, query, shortlist.k, limit, key)
    elif shortlist.k > 0:
        shortlist.key_limits[query] = _insert_in_order(shortlist.uppers, query, upper)
    if count + 1 == room and _drop_losers(shortlist, query) > room * 3 // 4:
        _settle(shortlist, query, measure, collector)


@inner
def _admit_rows(scan: Any, query: int, group: int, shown: int, costs: Any, collector: Any) -> None:
    """Hold those rows of a fully scored hit that are still not ruled out."""
    codes, bound, queries, shortlist, _, measure = scan
    lanes = shown & open_rows(codes, queries, query, group, shortlist.cost_limits, costs)
    while lanes:
        lane = lowest_bit(lanes)
        lanes &= lanes - 1
        place = group * GROUP + lane
        cost, slack = costs[lane], queries.slacks[query, -1] * codes.slacks[-1, place]
        high = cost + slack + 3 * BIAS_ROUNDING * codes.biases[place] + queries.margins[query]
        lower, upper = key_interval(bound, queries, query, place, np.float64(cost - slack), high)
        hold(shortlist, query, codes.rows[place], lower, upper, measure, collector)


@generic
def _sift_for(hits: Any, scan: Any, members: Any, first: Any, last: Any, hidden: Any, collector: Any) -> Any:
    """A batch passes over one column of groups at a time, and a lone query over a long run of them."""


@_sift_for.of(Trail)
def _sift_runs(hits: Any, scan: Any, members: Any, first: Any, last: Any, hidden: Any, collector: Any) -> Any:
    limits = scan.shortlist.cost_limits
    size = LONGEST_RUN if scan.shortlist.key_limits[0] < np.inf else 4  # short runs find a limit first
    while first < last:
        for hit in range(score_run(scan.codes, scan.queries, first, min(first + size, last), limits, hits)):
            _admit_rows(scan, np.int64(0), np.int64(hits.groups[hit]), np.int64(-1), hits.costs[hit], collector)
        first, size = first + size, min(2 * size, LONGEST_RUN)


@_sift_for.of(Hits)
def _sift_columns(hits: Any, scan: Any, members: Any, first: Any, last: Any, hidden: Any, collector: Any) -> Any:
    codes, queries, shortlist = scan.codes, scan.queries, scan.shortlist
    for start in range(0, len(members), MOST_MEMBERS):
        some, group = members[start : start + MOST_MEMBERS], first
        while group < last:
            for slot in range(score_column(codes, queries, some, group, last, shortlist.cost_limits, hits)):
                level = 1
                while hits.counts[slot] and level < len(codes.scales):
                    score_level(codes, queries, level, group, shortlist.cost_limits, hits, slot)
                    level += 1
                for hit in range(hits.counts[slot]):
                    query = np.int64(hits.queries[slot, hit])
                    shown = -1 if hidden is None else ~np.int64(hidden[group, query])
                    _admit_rows(scan, query, group, shown, hits.costs[slot, hit], collector)
                group += 1


@inner
def sift(scan: Any, members: Any, first: int, last: int, collector: Any, hidden: Any = None) -> None:
    """Score the member queries against groups first..last-1, and hold the rows that are not ruled out.

    `hidden[group, query]` has a bit for each row that a query of a batch must not see.
    """
    update_cost_limits(scan.bound, scan.queries, members, first, last, scan.shortlist)
    _sift_for(scan.hits, scan, members, first, last, hidden, collector)
