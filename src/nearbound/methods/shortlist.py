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
from nearbound.runtime.lanes import F32, I32, I64, Code, Pointer, Value, Variable, emitted, lowest_bit, prefetch_row
from nearbound.stores.product_frame import BIAS_ROUNDING
from nearbound.stores.tile import MOST_MEMBERS, Hits, open_rows, score_column, score_level
from nearbound.stores.trail import LONGEST_RUN, Trail, score_run

_LANES = 16
_MOST_IN_ORDER = 128  # upper ends; more are gathered in no order, and thinned out when their room is full


@lru_cache(16)
def _blank_uppers(k: int) -> np.ndarray:
    if k > _MOST_IN_ORDER:
        return np.full(k + k // 4 + _LANES & -_LANES, np.inf, np.float32)
    return np.repeat(np.array([-np.inf, np.inf], np.float32), [-k % _LANES, k])


class Shortlist(NamedTuple):
    k: int  # 0 where the limit is a radius
    uppers: np.ndarray  # (queries, room) float32: the k smallest upper ends in order after -inf, or those gathered
    gathered: np.ndarray  # (queries,) int64: how many there are, where they are in no order
    key_limits: np.ndarray  # (queries,) float32
    cost_limits: np.ndarray  # (queries,) float32: the same limits as costs, for the rows being scanned
    rows: np.ndarray  # (queries, room) int32
    lowers: np.ndarray  # (queries, room) float32
    counts: np.ndarray  # (queries,) int64
    measured: np.ndarray  # (1,) int64: true distances computed so far
    forgets: np.ndarray  # (1,) int64: set while only the limits are wanted

    @classmethod
    def empty(cls, count: int, k: int, bound: Any) -> "Shortlist":
        limits = np.full(count, np.inf, np.float32)
        uppers, room = aligned_zeros((count, len(blank := _blank_uppers(k))), np.float32), 3 * k + 98
        uppers[:] = blank
        cost_limits = limits if isinstance(bound, CostBound) else np.empty_like(limits)
        rows, lowers = np.empty((count, room), np.int32), np.empty((count, room), np.float32)
        tallies = np.zeros(2 * count + 2, np.int64)
        return cls(
            k,
            uppers,
            tallies[:count],
            limits,
            cost_limits,
            rows,
            lowers,
            tallies[count:-2],
            tallies[-2:-1],
            tallies[-1:],
        )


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
    shortlist.counts[query], shortlist.gathered[query], shortlist.key_limits[query] = 0, 0, limit
    for place in range(-shortlist.k % _LANES, shortlist.uppers.shape[1] if shortlist.k <= _MOST_IN_ORDER else 0):
        shortlist.uppers[query, place] = limit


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


def _flipped(bits: Value) -> Value:
    """Turns the bits of floats into integers in the same order, and back."""
    return (bits < 0).choose(bits ^ 0x7FFFFFFF, bits)


@emitted()
def tighten(code: Code, shortlist: Any, query: Value) -> None:
    """Where upper ends are gathered in no order, bisect for a limit that k or a few more are within, and keep those."""
    line, count, k = shortlist.uppers.row(query), shortlist.gathered[query], shortlist.k
    with code.when((k > _MOST_IN_ORDER) & (count >= k), likely=False):
        low, high = (Variable(code.constant(end, F32, _LANES)) for end in (np.inf, -np.inf))
        with code.loop(count, count + (_LANES - 1) & -_LANES) as place:
            line[place] = code.constant(np.nan, F32)
        with code.loop(0, count, _LANES) as at:
            keys = (line + at).load(_LANES)
            low.value, high.value = low.value.at_most(keys), high.value.at_least(keys)
        ends = low.value.fold(Value.at_most), high.value.fold(Value.at_least)
        low, high = (Variable(_flipped(end.view(I32)).to(I64)) for end in ends)
        with code.as_long_as(lambda: low.value < high.value):
            middle, within = low.value + ((high.value - low.value) >> 1), Variable(code.constant(0, I32, _LANES))
            with code.loop(0, count, _LANES) as at:
                within.value += ((line + at).load(_LANES) <= _flipped(middle.to(I32)).view(F32)).to(I32)
            spare = within.value.fold().to(I64) - k
            high.value = (spare < 0).choose(high.value, middle)
            low.value = (spare < 0).choose(middle + 1, (spare <= k >> 6).choose(middle, low.value))
        limit, kept = _flipped(high.value.to(I32)).view(F32), Variable(code.constant(0))
        with code.loop(0, count) as place:
            line[kept.value] = key = line[place]
            kept.value += (key < limit).to(I64)
        with code.loop(kept.value, k) as place:
            line[place] = limit
        shortlist.gathered[query], shortlist.key_limits[query] = kept.value.at_least(k), limit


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
    tighten(shortlist, query)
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
        key, place = np.float32(upper), shortlist.gathered[query]
        shortlist.uppers[query, place], shortlist.gathered[query] = key, place + (key < shortlist.key_limits[query])
        if shortlist.gathered[query] == shortlist.uppers.shape[1]:
            tighten(shortlist, query)
    elif shortlist.k > 0:
        shortlist.key_limits[query] = _insert_in_order(shortlist.uppers, query, upper)
    if count + 1 == room and shortlist.forgets[0]:
        shortlist.counts[query] = 0
    elif count + 1 == room and _drop_losers(shortlist, query) > room * 3 // 4:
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
