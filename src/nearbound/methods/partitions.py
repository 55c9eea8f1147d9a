"""Approximate search in the lists nearest to each query.

A batch is turned around, so that each list is scanned once for all of the queries that probe it.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nearbound.collectors import Nearest, finish_one
from nearbound.methods.base import MOST_RANKED, UNCALIBRATED, Method, Work, pair_work, rerank_work
from nearbound.methods.lists import Lists, fit_frame, routing_geometry
from nearbound.methods.plain import WORK_IN_A_CALL, PlainScan, offer_rows
from nearbound.methods.routing import Routes, route, route_batch, take_members
from nearbound.methods.scan import Scan, begin_one
from nearbound.methods.shortlist import Scanning, settle_all, sift
from nearbound.metrics.base import Metric
from nearbound.runtime import instructions
from nearbound.runtime.jit import frozen, inner, kernel
from nearbound.runtime.prepared import prepared
from nearbound.runtime.threads import checkpoint
from nearbound.stores.encoded import EncodingSpace, encode, encode_rows
from nearbound.stores.product_frame import ProductFrame
from nearbound.stores.trail import Trail
from nearbound.stores.values import Values, is_ordinary

_UNCODED_PAYS_FROM = 32  # queries
_UNCACHED = 2**28  # bytes
_MOST_MARKS = 2**28  # pairs of a query and a list in one batch, which keeps routing to a fraction of a second


@inner
def _cut_slacks(scan: Any, trust: float) -> None:
    for query in range(len(scan.queries.slacks)):
        scan.queries.slacks[query, 0] *= trust


@inner
def _sift_lists(scan: Any, routes: Any, starts: Any, first: int, most: int, collector: Any) -> None:
    """Pass the queries of each list from `first` on over it, or over its first `most` groups."""
    for chosen in range(first, len(starts) - 1):
        count = take_members(routes, chosen)
        if count:
            sift(
                scan, routes.members[:count], starts[chosen], min(starts[chosen + 1], starts[chosen] + most), collector
            )


@kernel
def _probe_codes(scan: Any, routes: Any, starts: Any, first: int, most: int, finish: bool, collector: Any) -> None:
    _sift_lists(scan, routes, starts, first, most, collector)
    if finish:
        settle_all(scan, collector)


@kernel
def _probe_values(measure: Any, routes: Any, starts: Any, first: int, rows: Any, collector: Any) -> None:
    for chosen in range(first, len(starts) - 1):
        members = routes.members[: take_members(routes, chosen)]
        offer_rows(measure, members, rows[starts[chosen] : starts[chosen + 1]], collector)


@inner
def _search_one(state: Any) -> int:
    scan, members, space, routes, shares_frame, starts, trust, collector = state
    begin_one(scan, members, space)
    if not shares_frame:
        encode_rows(routes.centres.frame, scan.measure.queries, members, True, space, routes.queries)
    route(routes)
    _cut_slacks(scan, trust)
    _sift_lists(scan, routes, starts, 0, starts[-1], collector)
    settle_all(scan, collector)
    return finish_one(collector, is_ordinary(scan.measure))


@dataclass(frozen=True)
class Partitions(Method):
    """`exact` holds the rows' codes in list order, or just their values where the metric has no codes."""

    exact: Scan | PlainScan
    lists: Lists
    effort: float = 1.0
    work: Work = UNCALIBRATED

    name = "partitions"
    most_neighbours = MOST_RANKED
    efforts = 0.1 * 1.45 ** np.arange(24)

    @classmethod
    def build(cls, values: Values, metric: Metric, lists: Lists, threads: int) -> "Partitions":
        if metric.geometry is None:
            return cls(PlainScan(values, metric), lists)
        shared = metric.geometry is routing_geometry(metric)
        frame = lists.centres.frame if shared else fit_frame(values, metric.geometry)
        return cls(Scan.over(PlainScan(values, metric), frame, lists.rows, lists, threads), lists)

    @property
    def streamed_bytes(self) -> int:  # type: ignore[override]
        return 2 * self.exact.streamed_bytes  # each thread streams them for its own half of a batch

    def at(self, effort: float, work: Work) -> "Partitions":
        return replace(self, effort=effort, work=work)

    def for_batch(self, queries: int) -> "Partitions":
        """Where far clusters leave the codes too coarse to rule out much, a batch does better without them.

        Unlike `suited_to`, this can change the answers, so only the planner may apply it.
        """
        if isinstance(self.exact, PlainScan) or queries < _UNCODED_PAYS_FROM:
            return self
        probed = max(self.work.traffic / (self.exact.values.dim + 24) - len(self.lists.sizes) / 3, 0)  # see `_work`
        uncoded = Partitions(self.exact.plain, self.lists, self.effort)
        uncoded = uncoded.at(self.effort, uncoded._work(probed))
        return uncoded if 1.5 * uncoded.time_for(queries) < self.time_for(queries) else self

    def only(self, allowed: np.ndarray) -> "Partitions":
        exact = self.exact.only(allowed)
        return replace(self, exact=exact, lists=getattr(exact, "lists", None) or self.lists.only(allowed))

    def batch_size(self, k: int) -> int:
        worst = self.work.arithmetic * (1 if isinstance(self.exact, PlainScan) else 2)
        # Every batch streams nearly all of the codes, so where they are far larger than any cache, few batches win.
        most = 4 * 4096 if self.exact.streamed_bytes > _UNCACHED else min(4096, int(4 * WORK_IN_A_CALL / worst))
        return max(1, min(2**22 // (self.exact.values.dim + 32 * k), most, _MOST_MARKS // len(self.lists.sizes)))

    def trust(self, scan: Scan) -> float:
        # The bound is for rounding errors that all line up with the query. Real ones point anywhere.
        return min(1.0, 2 / math.sqrt(scan.values.dim)) if isinstance(scan.codes.frame, ProductFrame) else 1.0

    def start(self, exact: Scan, queries: Values, collector: Nearest) -> tuple[Scanning, Routes]:
        scan, shared = exact.start(queries, collector), exact.codes.frame is self.lists.centres.frame
        return scan, self._routes(scan.queries if shared else None, queries, collector.k)

    def _routes(self, encoded: Any, queries: Values, k: int) -> Routes:
        encoded = encoded or encode(self.lists.centres.frame, queries, as_queries=True)
        return self.lists.routes(encoded, self.effort, min(2 * k, self.exact.count))

    def _pieces(self, pairs: float) -> Iterator[tuple[int, int]]:
        """Ranges of lists that keep Ctrl-C prompt, even if every probed row needed its true distance."""
        count, work = len(self.lists.sizes), pairs * pair_work(self.exact.values, self.exact.metric)
        step = max(1, min(count, int(count * 8 * WORK_IN_A_CALL / (work + 1))))
        for first in range(0, count, step):
            checkpoint()
            yield first, min(first + step, count)

    def probe(self, scan: Scanning, routes: Routes, trust: float, collector: Nearest, most: int | None = None) -> int:
        """Scan the codes of each query's lists, with error bounds cut to `trust` times their size. Counts the rows.

        It takes at `most` so many groups from a list. With no `trust`, it leaves the rows in the shortlist, unmeasured.
        """
        probed, starts = route_batch(routes), self.lists.starts
        scan.queries.slacks[:] *= np.float32(max(trust, 1e-30))  # never 0, which would make an infinite slack NaN
        for first, last in self._pieces(probed):
            finish = trust > 0 and last == len(starts) - 1
            _probe_codes(scan, routes, starts[: last + 1], first, most or int(starts[-1]), finish, collector)
        return probed

    def _work(self, probed: float, k: int = 1, measured: float = 0) -> Work:
        """Of a query whose lists hold `probed` rows, of which the codes leave so many to be `measured`."""
        values, metric, lists = self.exact.values, self.exact.metric, len(self.lists.sizes)
        dim, speed = values.dim + 24, instructions.active().speed
        routing = lists * (dim / speed + 0.3) + dim
        if isinstance(self.exact, PlainScan):
            return Work(
                routing + probed * pair_work(values, metric), probed * max(values.row_bytes, 64) + lists * dim / 3
            )
        scoring = probed * (dim + 32) / speed + 12 * k * (1 + math.log(1 + probed / k))
        return Work(routing + scoring + rerank_work(values, metric, measured), (probed + lists / 3) * dim)

    def collect(self, queries: Values, collector: Any, part: int = 0, parts: int = 1) -> Work:
        exact, count = self.exact, len(queries)
        if isinstance(exact, PlainScan):
            starts, rows = self.lists.packed
            routes = self._routes(None, queries, collector.k)
            measure, probed = exact.measure(queries)[0], route_batch(routes)
            for first, last in self._pieces(probed):
                _probe_values(measure, routes, starts[: last + 1], first, rows, collector)
            return self._work(probed / count)
        scan, routes = self.start(exact, queries, collector)
        probed = self.probe(scan, routes, self.trust(exact), collector)
        return self._work(probed / count, collector.k, scan.shortlist.measured[0] / count)

    def prepare_one(self, query: Values, collector: Nearest, part: int, parts: int) -> Callable[[], int] | None:
        if isinstance(self.exact, PlainScan):
            return None
        scan, routes = self.start(self.exact, query, collector)
        scan = scan._replace(hits=Trail.empty())
        space, shared = EncodingSpace.empty(1, query.dim), routes.queries is scan.queries
        members, trust = np.zeros(1, np.int32), self.trust(self.exact)
        return prepared(
            _search_one, (scan, members, space, routes, shared, frozen(self.lists.starts), trust, collector)
        )
