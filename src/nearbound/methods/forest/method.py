"""Approximate search in the leaves of a forest that lie nearest to each query."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from nearbound.collectors import Nearest, finish_one
from nearbound.methods.base import NANOSECONDS_FOR_A_BYTE, UNCALIBRATED, Method, Work, rerank_work
from nearbound.methods.batches import nearest
from nearbound.methods.forest import space as spaces
from nearbound.methods.forest.growing import Nursery, lifts_for
from nearbound.methods.forest.nodes import Layout, Trees
from nearbound.methods.forest.search import FOUND, LEAVES, MEASURED, SPLITS, Search, bound_found, gather, keep_likely
from nearbound.methods.forest.settings import ForestSettings
from nearbound.methods.forest.space import ByteRows, Points, Space
from nearbound.methods.plain import FETCHED_AHEAD, WORK_IN_A_CALL, offer_measured
from nearbound.metrics.base import Geometry, Metric
from nearbound.runtime.jit import aligned_zeros, frozen, inner, kernel
from nearbound.runtime.lanes import prefetch_row
from nearbound.runtime.prepared import prepared
from nearbound.stores.product_frame import ProductFrame
from nearbound.stores.values import Measure, Values, is_ordinary

_GEOMETRIES = {
    Geometry.OFFSETS: spaces.EUCLIDEAN,
    Geometry.DIRECTIONS: spaces.DIRECTIONS,
    Geometry.PRODUCTS: spaces.PRODUCTS,
    Geometry.GAP_SUM: spaces.MANHATTAN,
}
_MEASURED_AT_ONCE = 512
_ANY = sys.float_info.max  # a distance; a saved manifest has no word for infinity
_UNUSUAL, _BOOST = 0.03, 5  # the share of ordinary queries that search again, and with how many times the effort


class _Query(NamedTuple):
    search: Search
    measure: Measure
    hidden: np.ndarray
    budget: int
    usual_distance: float


@inner
def _offer_leaves(state: Any, query: int, budget: int, collector: Any) -> None:
    search, measure, hidden = state.search, state.measure, state.hidden
    found, k = search.found, collector.rows.shape[1]
    # Unlike Annoy's search_k, repeats do not count: in a dense clump every tree gives the same few rows.
    count = gather(search, query, 0, budget)
    if len(hidden):
        count, gathered = 0, count
        for n in range(gathered):
            found[count] = found[n]
            count += not hidden[found[n]]
    if bound_found(search, count, k):
        count = keep_likely(search, count, k)
    search.counters[MEASURED] += count
    for n in range(min(count, FETCHED_AHEAD)):
        prefetch_row(measure.data, found[n])
    for start in range(0, count, _MEASURED_AT_ONCE):
        offer_measured(measure, query, found[start:], min(count - start, _MEASURED_AT_ONCE), collector)


@inner
def _search(state: Any, query: int, collector: Any) -> None:
    """A query far from every row is unlike the data, and its neighbours lie in many more leaves."""
    for boost in (1, _BOOST):
        collector.counts[query] = 0
        _offer_leaves(state, query, boost * max(state.budget, 2 * collector.rows.shape[1]), collector)
        for n in range(collector.counts[query]):
            if collector.distances[query, n] <= state.usual_distance:
                return


@kernel
def _search_batch(state: Any, collector: Any) -> None:
    for query in range(len(collector.counts)):
        _search(state, query, collector)


@inner
def _search_one(both: Any) -> int:
    state, collector = both
    _search(state, 0, collector)
    return finish_one(collector, is_ordinary(state.measure))


def _space(frame: ProductFrame, geometry: int, values: Values, threads: int) -> tuple[Space, np.ndarray]:
    """A space in which float32 holds the rows well, whatever their size and offset; and their lifts."""
    space, lifts = Space.plain(geometry, values.dim), np.empty(0, np.float32)
    if geometry == spaces.PRODUCTS:
        squares = spaces.squared_lengths(space, values.numbers(), threads)
        longest = float(squares.max()) or 1.0
        return space._replace(scale=longest**-0.5, unit_queries=True), lifts_for(squares / longest)
    if geometry != spaces.DIRECTIONS:
        space = space._replace(origin=frozen(frame.centre[: len(space.origin)].copy()), scale=math.sqrt(frame.unit))
    return space, lifts


@dataclass(frozen=True)
class Forest(Method):
    values: Values
    metric: Metric
    settings: ForestSettings
    trees: Trees
    space: Space
    byte_rows: ByteRows  # empty under a metric that they cannot bound
    usual_distance: float = _ANY  # few stored rows are farther from their nearest neighbour
    effort: float = 1000.0  # distinct rows to take from the leaves
    work: Work = UNCALIBRATED
    hidden: np.ndarray = field(default_factory=lambda: np.empty(0, bool))

    name = "forest"
    most_neighbours = 1000
    efforts = 16 * 1.4 ** np.arange(36)

    @classmethod
    def build(
        cls,
        values: Values,
        metric: Metric,
        frame: ProductFrame,
        settled: np.ndarray,
        settings: ForestSettings,
        threads: int,
        seed: int,
    ) -> "Forest":
        """No plane depends on a row that is not `settled`, so those rows can stand for new queries."""
        own = None if metric.uses_norms or metric.geometry is None else _GEOMETRIES.get(metric.geometry)
        space, lifts = _space(frame, own or spaces.EUCLIDEAN, values, threads)
        rows, members = values.numbers(), np.arange(len(values))
        codes = spaces.encoded(space, rows, members, threads)
        # A split costs as much as four rows' codes to keep or to test, so leaves grow with the dimension.
        layout = Layout.compact(values.dim, leaf=min(max(values.dim // 2 & -16, 32), 128) - 2)
        nursery = Nursery(layout, space, rows, members, codes, seed, settings.split != "random", lifts, ~settled)
        parts: list[np.ndarray] = []
        roots = nursery.grow(settings.trees or min(2 * values.dim, 32), threads, parts.append)
        words = np.concatenate(parts, out=aligned_zeros(sum(map(len, parts)), np.int32))
        trees = Trees(layout, len(values), frozen(roots), frozen(words))
        forest = cls(values, metric, settings, trees, space, ByteRows.none(space) if own is None else codes)
        if own == spaces.PRODUCTS or settled.all():  # a product tells more of a query's length than of its kind
            return forest
        distances = nearest(forest.only(settled), values[np.flatnonzero(~settled)[:512]], 1, threads)[1]
        return replace(forest, usual_distance=min(float(np.quantile(distances, 1 - _UNUSUAL, method="higher")), _ANY))

    def at(self, effort: float, work: Work) -> "Forest":
        return replace(self, effort=effort, work=work)

    def only(self, allowed: np.ndarray) -> "Forest":
        """For calibration: the forest without the rows that stand for queries."""
        return replace(self, hidden=~allowed)

    def batch_size(self, k: int) -> int:
        return max(1, min(1024, int(WORK_IN_A_CALL / self.work.arithmetic)))

    def _start(self, queries: Values, k: int) -> _Query:
        search = Search.empty(self.trees, self.byte_rows, Points.of(self.space, queries.numbers()), k)
        measure = self.values.measure(self.metric, queries, 1, _MEASURED_AT_ONCE)
        return _Query(search, measure, self.hidden, math.ceil(self.effort), self.usual_distance)

    def collect(self, queries: Values, collector: Any, part: int = 0, parts: int = 1) -> Work:
        state = self._start(queries, collector.k)
        _search_batch(state, collector)
        collector.distances[collector.counts < collector.k] = np.inf  # only where calibration hides rows
        counts, dim = state.search.counters / len(queries), self.values.dim
        walking = counts[SPLITS] * (40 + 4 * dim * NANOSECONDS_FOR_A_BYTE) + counts[LEAVES] * (
            30 + self.trees.layout.leaf
        )
        bounding = counts[FOUND] * (4 + dim * NANOSECONDS_FOR_A_BYTE) if len(self.byte_rows.bytes) else 0
        return Work(300 + walking + bounding + rerank_work(self.values, self.metric, counts[MEASURED]))

    def prepare_one(self, query: Values, collector: Nearest, part: int, parts: int) -> Callable[[], int]:
        return prepared(_search_one, (self._start(query, collector.k), collector))

    def visited(self, query: Values, k: int) -> np.ndarray:
        """The numbers of the leaves that a search for one query takes, in order."""
        state = self._start(query, k)
        _search_batch(state, Nearest.empty(1, k))
        return state.search.visited[: state.search.counters[LEAVES]]
