"""A scan that needs no preparation: 16-bit products rule out most rows as they pass, and the rest are measured."""

import math
from typing import Any, NamedTuple

import numpy as np

from nearbound.collectors import Nearest, narrowed
from nearbound.methods.base import Method
from nearbound.methods.copies import without_spare_copies
from nearbound.methods.crowds import can_split, crowds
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

# Shares of the pairs that get their true distance: past the first it pays to split the queries into crowds, and past
# the second to measure every pair.
_CROWDED, _HOPELESS = 0.015, 0.15
_WIDEST_CROWD, _SMALLEST_CROWD = 40, 3  # times a query's limit; queries


class _Sieving(NamedTuple):
    shorts: Shorts
    shortlist: Shortlist
    measure: Any
    directions: bool
    radius: float  # as a cost
    most_measured: float  # the share of pairs at which to give up


@inner
def _begin(state: Any) -> None:
    shorts, shortlist, measure = state.shorts, state.shortlist, state.measure
    count, sample = len(shortlist.counts), measure.widened[0]
    samples = min(count, 16)
    for query in range(samples):
        widen(measure.queries, query * count // samples, sample)
        square = 1e-300 if state.directions else 1.0
        for at in range(measure.dim * state.directions):
            square += sample[at] * sample[at]
        weight = 1 / (samples * math.sqrt(square))
        for at in range(measure.dim):
            shorts.centre[at] += sample[at] * weight
    round_queries(shorts, measure.queries)
    for query in range(count if state.radius < np.inf else 0):
        limit = state.radius - shorts.query_terms[BIAS, query]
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
    while done < len(rows) and shortlist.measured[0] <= queries * (usual + state.most_measured * done):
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
        most_measured = _CROWDED if can_split(self.metric) else _HOPELESS
        rest, limits = self._pass(queries, self.plain.share(part, parts), collector, most_measured)
        if not len(rest):
            return
        if collector.k:
            rest = without_spare_copies(self.values, rest, collector.k)
        few = []
        for crowd, reach in crowds(queries, self.metric, limits, _WIDEST_CROWD):
            if len(crowd) < _SMALLEST_CROWD or reach == np.inf:
                few.append(crowd)
                continue
            with narrowed(collector, crowd) as own:
                self.plain.offer(queries[crowd], self._pass(queries[crowd], rest, own, _HOPELESS)[0], own)
        if few:
            with narrowed(collector, crowd := np.concatenate(few)) as own:
                self.plain.offer(queries[crowd], rest, own)

    def _pass(self, queries: Values, rows: Any, collector: Any, most_measured: float) -> tuple[Any, np.ndarray]:
        """Sieve the rows until too many are measured. Returns the rest of them, and each query's limit as a cost."""
        geometry = self.metric.geometry
        assert geometry is not None
        shorts = Shorts.empty(geometry, queries.array, self.values.array)
        shortlist = Shortlist.empty(len(queries), collector.k, CostBound())
        measure = self.values.measure(self.metric, queries, 1, shortlist.rows.shape[1])
        radius = math.inf if isinstance(collector, Nearest) else float(self.metric.cost_of(collector.radius))
        state = _Sieving(shorts, shortlist, measure, geometry is Geometry.DIRECTIONS, radius, most_measured)
        step = int(WORK_IN_A_CALL * 100 / (len(queries) + 16) / (self.values.dim + 24)) + 1
        for start in range(0, len(rows), step):
            checkpoint()
            picks = numbers(rows[start : start + step])
            done, wild = _sieve(state, picks, not start, start + step >= len(rows), collector)
            if wild:
                self.plain.suspect()
            if done < len(picks):
                offsets = shorts.query_terms[BIAS, : len(queries)].astype(np.float64)
                return rows[start + done :], shortlist.key_limits + offsets
        return (), shortlist.key_limits
