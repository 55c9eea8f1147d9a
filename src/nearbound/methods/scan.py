"""The certified scan: byte codes prove that most rows cannot be wanted, and the rest get their true distance.

Where many searches repay it, rows are stored cluster by cluster. A query's nearest clusters then give
a tight limit before the scan starts, and the rows that survive it crowd into few groups. Where the clusters
lie apart, their walls rule out most of them whole.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nearbound.collectors import Nearest, finish_one, narrowed
from nearbound.methods.base import MOST_RANKED, Method, Work, pair_work
from nearbound.methods.crowds import can_split, crowds
from nearbound.methods.lists import Clustering, Lists, fit_frame
from nearbound.methods.plain import WORK_IN_A_CALL, PlainScan
from nearbound.methods.routing import Routes, route, route_batch, take_members
from nearbound.methods.shortlist import Scanning, Shortlist, restart, settle_all, sift, tighten
from nearbound.methods.spans import beginnings, spans_of
from nearbound.methods.walls import NO_WALLS, Walls, build_walls, mark_batch, mark_open, take_open
from nearbound.metrics.base import Metric, cost_limits
from nearbound.runtime import instructions
from nearbound.runtime.instructions import GROUP
from nearbound.runtime.jit import frozen, inner, kernel
from nearbound.runtime.prepared import prepared
from nearbound.runtime.threads import checkpoint, run_slices
from nearbound.stores.codes import Codes, build_codes, padded_to_groups
from nearbound.stores.encoded import EncodingSpace, encode, encode_rows
from nearbound.stores.levels import choose_levels
from nearbound.stores.product_frame import ProductFrame
from nearbound.stores.tile import Hits, open_rows
from nearbound.stores.trail import LONGEST_RUN, Trail, score_run
from nearbound.stores.values import Values, is_ordinary

_CACHED_BYTES = 5 * 2**18  # codes that a core keeps in its own cache are scanned too fast to repay any care
_HOPELESS = 0.6  # the share of rows that codes may leave, and still be kept
_HOLDING_WORK = 14  # for a row that they leave
_PATIENCE = 1.0  # a batch gives up on them when such rows cost this many times what a search without codes would
_WORTH_WATCHING = 3e6  # work
_WIDEST_CROWD = 4  # times a query's limit
_PRIMING_EFFORT = 0.05
_BAND_WIDTH = 0.02  # in the logarithm of the norm


def row_norms(values: Values, threads: int) -> np.ndarray:
    def norms(part: slice) -> np.ndarray:
        return np.sqrt(np.einsum("ij,ij->i", values.array[part], values.array[part], dtype=np.float64))

    return np.concatenate(run_slices(norms, len(values), 2**20 // values.dim, threads))


def _cluster(
    values: Values, metric: Metric, norms: np.ndarray | None, random: np.random.Generator, threads: int
) -> Lists:
    """Given `norms`, rows are ordered by narrow bands of norm first, and by cluster within each."""
    clusters = math.isqrt(2 * len(values))
    if norms is not None:
        logarithms = np.log(norms + 1e-300)
        low, high = np.quantile(logarithms, [0.001, 0.999])
        bands = ((logarithms.clip(low, high) - low) / max(_BAND_WIDTH, (high - low) / 96)).astype(np.int64)
        clusters = math.ceil(clusters * np.bincount(bands).max() ** 0.5 / len(values) ** 0.5)
    clustering = Clustering.fit(values, metric, random.permutation(len(values))[: 16 * clusters], clusters, 3, threads)
    if can_split(metric):
        lists = clustering.lists(aligned=True)
        if walls := build_walls(lists, values, clustering.assigned.costs, random, threads):
            return replace(lists, walls=walls)
    return (clustering if norms is None else clustering.split(values, bands, threads)).lists(aligned=False)


def _rounded_up(limits: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        limits = np.where(np.isnan(limits), np.inf, limits)  # infinite costs on both sides
        return np.nextafter(limits.astype(np.float32), np.float32(np.inf))


@kernel
def _mark_open_rows(codes: Any, query: Any, spans: Any, limit: Any, trail: Any, masks: Any) -> None:
    for span in range(len(spans)):
        for first in range(spans[span, 0], spans[span, 1], LONGEST_RUN):
            for hit in range(score_run(codes, query, first, min(first + LONGEST_RUN, spans[span, 1]), limit, trail)):
                group = np.int64(trail.groups[hit])
                masks[group] = open_rows(codes, query, np.int64(0), group, limit, trail.costs[hit])


class _Guide(NamedTuple):
    """What the lists tell a batch. Each query's nearest lists *prime* its limit, and then its walls shut others."""

    routes: Routes
    spans: np.ndarray  # the first groups of each list
    walls: Walls
    limits: np.ndarray  # (queries,) float64: costs in the centres' frame


class _Audience(NamedTuple):
    """The queries that pass over a span: in priming those that probe its list, and then those that it is open for."""

    members: np.ndarray  # (queries,) int32
    probes: np.ndarray  # as in `Routes`
    marks: np.ndarray  # from `mark_open`; none where every list is open

    @classmethod
    def of_all(cls, count: int) -> "_Audience":
        return cls(np.arange(count, dtype=np.int32), np.empty((0, 0), np.int64), np.empty((0, 0), np.uint16))


@inner
def _sift_spans(scan: Any, audience: Any, spans: Any, finish: bool, collector: Any) -> None:
    for span in range(len(spans)):
        count = len(audience.members)
        if scan.shortlist.forgets[0]:
            count = take_members(audience, spans[span, 2])
        elif len(audience.marks):
            count = take_open(audience.marks, spans[span, 2], audience.members)
        if count:
            sift(scan, audience.members[:count], spans[span, 0], spans[span, 1], collector)
    if finish:
        settle_all(scan, collector)


@kernel
def _scan_batch(scan: Any, audience: Any, spans: Any, finish: bool, collector: Any) -> None:
    _sift_spans(scan, audience, spans, finish, collector)


@inner
def _keep_limits(shortlist: Any, queries: Any, unit: float, guide: Any) -> None:
    """End priming. Its rows are forgotten, since the scan meets them again."""
    shortlist.forgets[0] = False
    for query in range(len(shortlist.counts)):
        tighten(shortlist, query)
        restart(shortlist, query, shortlist.key_limits[query])
        limit = shortlist.key_limits[query] + queries.offsets[query] + queries.margins[query]
        guide.limits[query], guide.routes.members[query] = limit / unit * guide.routes.centres.frame.unit, query


@kernel
def _keep_batch_limits(shortlist: Any, queries: Any, unit: float, guide: Any) -> None:
    _keep_limits(shortlist, queries, unit, guide)


@inner
def begin_one(scan: Any, members: Any, space: Any) -> None:
    encode_rows(scan.codes.frame, scan.measure.queries, members, True, space, scan.queries)
    restart(scan.shortlist, 0, np.inf)


@inner
def _pass_one(scan: Any, space: Any, spans: Any, guide: Any, audience: Any, collector: Any) -> None:
    if guide is None:
        _sift_spans(scan, audience, spans, True, collector)
    else:
        routes, shortlist = guide.routes, scan.shortlist
        encode_rows(routes.centres.frame, scan.measure.queries, audience.members, True, space, routes.queries)
        route(routes)
        shortlist.forgets[0] = True
        while True:  # both passes share one call, which is slow to compile
            is_last = not shortlist.forgets[0]
            _sift_spans(scan, audience, spans if is_last else guide.spans, is_last, collector)
            if is_last:
                break
            _keep_limits(shortlist, scan.queries, scan.codes.frame.unit, guide)
            if len(audience.marks):
                mark_open(guide.walls, routes, guide.limits, True, audience.marks)


@inner
def _search_one(state: Any) -> int:
    scan, space, spans, guide, audience, collector = state
    begin_one(scan, audience.members, space)
    _pass_one(scan, space, spans, guide, audience, collector)
    return finish_one(collector, is_ordinary(scan.measure))


class Scan(Method):
    name, shares_rows = "scan", True

    def __init__(self, plain: PlainScan, codes: Codes, bound: Any, lists: Lists | None) -> None:
        self.plain, self.codes, self.bound, self.lists = plain, codes, bound, lists
        self.values, self.metric, self.count = plain.values, plain.metric, plain.count
        self._spans = spans_of(codes, lists, self.metric)
        self._span_rows = GROUP * int((self._spans[:, 1] - self._spans[:, 0]).max())
        first_level = len(codes.rows) * (int(codes.frame.edges[1]) + 12)
        self.streamed_bytes = first_level
        scanned = first_level * (lists.walls.open_share if lists and lists.walls else 1)
        self.work = Work((scanned + 0.3 * first_level) / instructions.active().speed + 3000, scanned)

    @classmethod
    def over(cls, plain: PlainScan, frame: Any, rows: np.ndarray, lists: Lists | None, threads: int) -> "Scan":
        """Encode the rows in the given order."""
        codes, norms = build_codes(frame, plain.values, rows, threads)
        return cls(plain, codes, plain.metric.bound(norms, frame.unit), lists)

    @classmethod
    def build(cls, values: Values, metric: Metric, threads: int, seed: int, queries: float = math.inf) -> "Scan":
        """Prepare the rows with as much care as the expected number of `queries` repays."""
        assert metric.geometry is not None
        random, count, lists = np.random.default_rng(seed), len(values), None
        queries = queries if count >= 8192 and count * (values.dim + 12) > _CACHED_BYTES else 0
        norms = row_norms(values, threads) if metric.uses_norms else None
        if queries > 32 * math.sqrt(count):
            lists = _cluster(values, metric, norms, random, threads)
            rows = lists.rows
        else:
            rows = padded_to_groups(np.arange(count) if norms is None else np.argsort(norms))
        frame = fit_frame(values, metric.geometry)
        if isinstance(frame, ProductFrame):
            frame = choose_levels(frame, values, rows[rows >= 0], queries, random, threads)
        return cls.over(PlainScan(values, metric), frame, rows, lists, threads)

    def only(self, allowed: np.ndarray) -> "Scan":
        biases = frozen(np.where(allowed[self.codes.rows], self.codes.biases, np.float32(np.nan)))
        lists = self.lists and self.lists.only(allowed)
        return Scan(self.plain.only(allowed), self.codes._replace(biases=biases), self.bound, lists)

    def prunes(self, k: int) -> bool:
        return k <= min(MOST_RANKED, self.count // 8)

    def batch_size(self, k: int) -> int:
        if not self.prunes(k):
            return self.plain.batch_size(k)
        return max(24, min(2048, 2**21 // (self.values.dim + 16 * k)))

    def start(self, queries: Values, collector: Any) -> Scanning:
        encoded = encode(self.codes.frame, queries, as_queries=True)
        shortlist = Shortlist.empty(len(queries), collector.k, self.bound)
        if not isinstance(collector, Nearest) and collector.radius < np.inf:
            limits = self.metric.key_limits(collector.radius, self.bound, encoded, self.codes.frame.unit)
            shortlist.key_limits[:] = _rounded_up(limits)
        measure = self.values.measure(self.metric, queries, 1, shortlist.rows.shape[1])
        return Scanning(self.codes, self.bound, encoded, shortlist, Hits.empty(len(queries)), measure)

    def _guide(self, queries: Values, k: int) -> tuple[_Guide | None, _Audience]:
        lists, audience = self.lists, _Audience.of_all(len(queries))
        if not lists or not (k or lists.walls):
            return None, audience
        routes = lists.routes(encode(lists.centres.frame, queries, as_queries=True), _PRIMING_EFFORT, 8 * k)
        routes.members[:] = audience.members
        marks = np.empty((lists.centres.groups, len(queries)), np.uint16) if lists.walls else audience.marks
        spans = beginnings(lists.starts, 48 + k // 2)  # copies of one row can fill a huge list
        guide = _Guide(routes, spans, lists.walls or NO_WALLS, np.empty(len(queries)))
        return guide, _Audience(routes.members, routes.probes, marks)

    def _prime(self, scan: Scanning, guide: _Guide, audience: _Audience, collector: Any) -> None:
        if collector.k:
            route_batch(guide.routes)
            scan.shortlist.forgets[0] = True
            _scan_batch(scan, audience, guide.spans, False, collector)
        _keep_batch_limits(scan.shortlist, scan.queries, self.codes.frame.unit, guide)
        if len(audience.marks):
            mark_batch(guide.walls, guide.routes, guide.limits, collector.k > 0, audience.marks)

    def share(self, part: int, parts: int) -> np.ndarray:
        return frozen(self._spans[part::parts].copy())

    def is_hopeless(self) -> bool:
        """Whether the codes rule out too little for a few stored rows, as when most rows are copies of one."""
        queries = self.values[:: -(-self.count // 8)]
        collector, spans = Nearest.empty(len(queries), 1), self._spans[:8]
        scan = self.start(queries, collector)
        _scan_batch(scan, _Audience.of_all(len(queries)), spans, True, collector)
        return scan.shortlist.measured[0] / len(queries) > _HOPELESS * GROUP * np.ptp(spans[:, :2], axis=1).sum()

    def collect(self, queries: Values, collector: Any, part: int = 0, parts: int = 1) -> None:
        if not self.prunes(collector.k):
            return self.plain.collect(queries, collector, part, parts)
        scan, (guide, audience) = self.start(queries, collector), self._guide(queries, collector.k)
        if guide:
            self._prime(scan, guide, audience, collector)
        spans = self.share(part, parts)
        # Sized for the worst case, in which every row needs its true distance.
        step = max(1, int(3 * WORK_IN_A_CALL / (len(queries) * pair_work(self.values, self.metric) * self._span_rows)))
        done, price = 0, self.plain.time_for(len(queries)) * len(queries) / parts  # of doing without the codes
        while done < len(spans):
            checkpoint()
            before, done = done, done + (min(step, max(4, done)) if price > _WORTH_WATCHING else step)
            _scan_batch(scan, audience, spans[before:done], done >= len(spans), collector)
            spent = scan.shortlist.measured[0] * (_HOLDING_WORK + pair_work(self.values, self.metric))
            if done < len(spans) and spent > _PATIENCE * price * max((done - 3) / len(spans), 0.1):
                _scan_batch(scan, audience, spans[:0], True, collector)
                return self._finish_without_codes(scan, queries, spans[done:], collector)

    def _finish_without_codes(self, scan: Scanning, queries: Values, spans: np.ndarray, collector: Any) -> None:
        """The codes still tell which rows lie near each crowd of queries."""
        frame, encoded = self.codes.frame, scan.queries
        limits = (scan.shortlist.key_limits + encoded.offsets + encoded.margins) / frame.unit
        for crowd, reach in crowds(queries, self.metric, limits, _WIDEST_CROWD):
            leader, masks = encode(frame, queries, crowd[:1], as_queries=True), np.zeros(self.codes.groups, "<u2")
            limit = cost_limits(reach, leader, frame.unit)
            _mark_open_rows(self.codes, leader, spans, _rounded_up(limit), Trail.empty(), masks)
            rows = self.codes.rows[np.unpackbits(masks.view(np.uint8), bitorder="little").view(bool)]
            near = PlainScan(self.values, self.metric, np.sort(rows)).suited_to(len(crowd), collector.k)
            with narrowed(collector, crowd) as own:
                near.collect(queries[crowd], own)

    def prepare_one(self, query: Values, collector: Nearest, part: int, parts: int) -> Callable[[], int]:
        if not self.prunes(collector.k):
            return self.plain.prepare_one(query, collector, part, parts)
        scan, space = self.start(query, collector)._replace(hits=Trail.empty()), EncodingSpace.empty(1, query.dim)
        state = scan, space, self.share(part, parts), *self._guide(query, collector.k), collector
        return prepared(_search_one, state)
