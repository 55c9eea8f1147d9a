"""A scan that needs no preparation: 16-bit products rule out most rows as they pass, and the rest are measured."""

import math
from typing import Any, NamedTuple

import numpy as np

from nearbound.collectors import Nearest
from nearbound.methods.base import Method
from nearbound.methods.plain import WORK_IN_A_CALL, PlainScan, numbers
from nearbound.methods.shortlist import Shortlist, hold, settle_all
from nearbound.metrics.base import CostBound, Geometry
from nearbound.runtime.jit import inner, kernel
from nearbound.runtime.lanes import lowest_bit
from nearbound.runtime.threads import checkpoint
from nearbound.stores.seals import test_seals
from nearbound.stores.shorts import (
    BIAS,
    DOUBT,
    SIDE,
    SLACK,
    TALLEST,
    Shorts,
    round_queries,
    round_rows,
    score_block,
)
from nearbound.stores.values import Values, widen

_HOPELESS = 0.1  # where this share of the pairs is measured, the plain scan is faster


class _Sieving(NamedTuple):
    shorts: Shorts
    shortlist: Shortlist
    measure: Any
    centred: bool
    offset: float  # the part of every cost that the estimates leave out
    radius: float  # as a cost


@inner
def _begin(state: Any) -> None:
    shorts, shortlist, measure = state.shorts, state.shortlist, state.measure
    count = len(shortlist.counts)
    samples = min(count, 16) if state.centred else 0
    for query in range(samples):
        widen(measure.queries, query * count // samples, measure.widened)
        for at in range(measure.dim):
            shorts.centre[at] += measure.widened[0, at] / samples
    round_queries(shorts, measure.queries)
    for query in range(count if state.radius < np.inf else 0):
        limit = state.radius - state.offset - shorts.query_terms[BIAS, query]
        limit += 2e-7 * (abs(limit) + abs(state.radius)) + 1e-37 if limit > -np.inf else 0
        shortlist.key_limits[query] = limit if limit < 1e37 else np.inf


@inner
def _hold_open_pairs(state: Any, tile: int, rows: Any, collector: Any) -> None:
    shorts = state.shorts
    lanes, corner = np.int64(shorts.tiles[tile, 0]), shorts.tiles[tile, 1]
    while lanes:
        lane = lowest_bit(lanes)
        lanes &= lanes - 1
        query, row, lower = corner // TALLEST + lane % SIDE, corner % TALLEST + lane // SIDE, shorts.costs[tile, lane]
        if lower <= state.shortlist.key_limits[query]:
            slack = shorts.query_terms[SLACK, query] * shorts.row_terms[SLACK, row]
            doubt = shorts.query_terms[DOUBT, query] + shorts.row_terms[DOUBT, row]
            upper = lower + 2 * slack + doubt if slack < np.inf else np.inf
            hold(state.shortlist, query, rows[row], lower, upper, state.measure, collector)


@kernel
def _sieve(state: Any, rows: Any, is_first: bool, is_last: bool, collector: Any) -> tuple[int, int]:
    """Returns how many rows were done, which is fewer than all where that proved hopeless, and how many were wild."""
    shorts, shortlist, measure = state.shorts, state.shortlist, state.measure
    if is_first:
        _begin(state)
    done = wild = shortlist.measured[0] = 0
    queries, usual = len(shortlist.counts), shortlist.rows.shape[1]
    while done < len(rows) and shortlist.measured[0] <= queries * (usual + _HOPELESS * done):
        block = rows[done : done + len(shorts.rows)]
        test_seals(measure.seals, measure.data, block)
        wild += round_rows(shorts, measure.data, measure.dim, rows[done:])
        upcoming = measure.data[rows[min(done + 2 * len(block), len(rows) - 1)] :]
        for tile in range(score_block(shorts, shortlist.key_limits, upcoming)):
            _hold_open_pairs(state, tile, block, collector)
        done += len(block)
    if is_last or done < len(rows):
        settle_all(state, collector)
    return done, wild


class Sieve(Method):
    """Stands in for a plain scan, with the same answers."""

    name, shares_rows = "plain", True

    def __init__(self, plain: PlainScan) -> None:
        self.plain, self.values, self.metric = plain, plain.values, plain.metric
        self.few_queries = max(24, plain.count // 256)

    def time_for(self, queries: int) -> float:
        return self.plain.time_for(queries)

    def batch_size(self, k: int) -> int:
        return max(24, 2**18 // (self.values.dim + 8 * k + 128))

    def collect(self, queries: Values, collector: Any, part: int = 0, parts: int = 1) -> None:
        geometry, rows = self.metric.geometry, self.plain.share(part, parts)
        assert geometry is not None
        shortlist = Shortlist.empty(len(queries), collector.k, CostBound())
        state = _Sieving(
            Shorts.empty(geometry, queries.array, self.values.array),
            shortlist,
            self.values.measure(self.metric, queries, 1, shortlist.rows.shape[1]),
            geometry is Geometry.OFFSETS,
            float(geometry is Geometry.DIRECTIONS),
            math.inf if isinstance(collector, Nearest) else float(self.metric.cost_of(collector.radius)),
        )
        step = int(WORK_IN_A_CALL * 100 / (len(queries) + 16) / (self.values.dim + 24)) + 1
        for start in range(0, len(rows), step):
            checkpoint()
            picks = numbers(rows[start : start + step])
            done, wild = _sieve(state, picks, not start, start + step >= len(rows), collector)
            if wild:
                self.plain.suspect()
            if done < len(picks):
                return self.plain.offer(queries, rows[start + done :], collector)
