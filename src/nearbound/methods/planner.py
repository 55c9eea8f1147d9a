"""Builds the methods that pay for some rows, and picks the cheapest for each call."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nearbound.methods.base import Method
from nearbound.methods.batches import nearest
from nearbound.methods.calibration import Curve, measure_curve, read_curves
from nearbound.methods.forest.settings import DEFAULT_FOREST, ForestSettings
from nearbound.methods.plain import PlainScan
from nearbound.methods.tree.rent import tree_is_sure
from nearbound.metrics.base import Geometry, Metric
from nearbound.runtime.progress import report, reporting
from nearbound.stores.values import Values

if TYPE_CHECKING:
    from nearbound.methods.scan import Scan

EXACT_METHODS = ("scan", "plain")
METHODS = ("auto", *EXACT_METHODS, "partitions", "graph", "forest")
FEWEST_ENCODED_ROWS, _FEWEST_ENCODED = 256, 2**15  # rows and values; fewer are searched faster without codes
_FEWEST_APPROXIMATED = 4096  # rows; fewer are too few to calibrate on, and an exact search of them is quick
MOST_SAMPLES = 2000
# The few neighbours that lie in far lists are the edges that a walk most needs.
_LINKING_RECALL, _MOST_LINKING_EFFORT = 0.97, 12.0
_GRAPH_PAYS_ABOVE = 8000  # work for one query in the partitions


class _Job(NamedTuple):
    queries: float = math.inf
    k: int = 0  # for any
    calibrates: bool = False  # on its own queries, after the build


_job = ContextVar("job", default=_Job())  # noqa: B039


@contextmanager
def one_job(queries: int, k: int, calibrates: bool = False) -> Iterator[None]:
    """What is built within it will serve only this many queries for k rows each, and gets no more than they repay."""
    token = _job.set(_Job(queries, k, calibrates))
    try:
        yield
    finally:
        _job.reset(token)


def approximating_pays(queries: float, count: int) -> bool:
    """Clustering and calibrating cost as much as some thousands of exact searches."""
    return queries > 6000 + 12 * math.sqrt(count) and queries * count > 5e8


def _samples_for(k: int) -> int:
    return min(max(60_000 // k, 150), MOST_SAMPLES)


CALIBRATED = {k: _samples_for(k) for k in (1, 10, 100, 1000)}


@dataclass(frozen=True)
class Planner:
    exact: "Scan | PlainScan"
    approximate: tuple[Any, ...] = ()  # the partitions, and then the graph or the forest if there is one
    forced: bool = False  # use the last method wherever it reaches the recall, even at a higher cost
    curves: dict[str, dict[int, Curve]] = field(default_factory=dict)
    spare_rows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # rows that placed no centre
    caution: float = 1.0  # searches aim for this many times fewer misses than were asked for
    changed: int = 0  # rows added and removed since the centres were fitted and the curves measured

    @property
    def names(self) -> list[str]:
        return [method.name for method in self.approximate or [self.exact]]

    def choose(self, k: int, recall: float, queries: int) -> Method:
        options: list[Any] = []
        for method in reversed(self.approximate if recall < 1 else ()):
            reading = read_curves(self.curves.get(method.name, {}), k, 1 - (1 - recall) / self.caution)
            if reading:
                options.append(method.at(*reading))
        if options and self.forced:
            return options[0]
        options = [method.for_batch(queries) if method.name == "partitions" else method for method in options]
        return min([*options, self.exact], key=lambda method: method.time_for(max(queries, 1)))

    def locality(self) -> np.ndarray | None:
        """The rows in an order that keeps similar ones together, if there is one."""
        lists = self.approximate[0].lists if self.approximate else None
        return lists and lists.rows[lists.allowed]

    def calibrated(self, queries: Values, threads: int) -> "Planner":
        """Measure every approximate method on these queries."""
        if not self.approximate:
            return self
        truths = _truths(self.exact, queries, self._wanted_ks(), threads)
        curves = {method.name: self.measured_curves(method, queries, truths, threads) for method in self.approximate}
        return replace(self, curves=curves, caution=1.0)

    def _ks(self) -> list[int]:
        return [k for k in CALIBRATED if k <= max(10, self.exact.count // 16)]

    def _wanted_ks(self) -> list[int]:
        only_k = _job.get().k
        return [min(only_k, self._ks()[-1])] if only_k else self._ks()

    def _needed(self, k: int) -> list[int]:
        """The calibrated values on either side of k that are still missing."""
        ks, known = self._ks(), self.curves.get("partitions", {})
        if not self.approximate or k > ks[-1]:
            return []
        return sorted({max(n for n in ks if n <= k), min(n for n in ks if n >= k)} - set(known))

    def lacks(self, k: int) -> bool:
        return bool(self._needed(k))

    def calibrating_work(self, k: int) -> float:
        each = 2 * self.exact.time_for(1000) + 20_000 + 300 * k  # its truth, and its searches at several efforts
        return sum(min(_samples_for(n), len(self.spare_rows)) for n in self._needed(k)) * each

    def calibrated_for(self, k: int, samples: Values | None, threads: int) -> "Planner":
        """Calibrate the partitions of a subset for this k, on the user's samples or else on spare rows not in it."""
        queries, (method,) = samples or self.exact.values[self.spare_rows[:MOST_SAMPLES]], self.approximate
        curves = self.measured_curves(method, queries, _truths(self.exact, queries, self._needed(k), threads), threads)
        return replace(self, curves={method.name: {**self.curves.get(method.name, {}), **curves}})

    def measured_curves(
        self, method: Any, queries: Values, truths: dict[int, np.ndarray], threads: int, goal: float = 1.0
    ) -> dict[int, Curve]:
        """`truths` holds the first queries' true distances for each k."""
        most_work = 4 * self.exact.time_for(1) + 1e5 if self.forced else self.exact.time_for(16) / 2
        ks = sorted(k for k in truths if k <= method.most_neighbours)
        curves: dict[int, Curve] = {}
        for k in ks:
            truth, after = truths[k], curves[max(curves)] if curves else None
            curves[k] = measure_curve(method, queries[: len(truth)], truth, most_work + 100 * k, after, goal, threads)
            report(f"Calibrating the {method.name}", len(curves), len(ks))
        return curves


def _truths(exact: Any, queries: Values, ks: list[int], threads: int) -> dict[int, np.ndarray]:
    """True distances for each k. A query's longer list also gives its shorter ones."""
    truths, known = {}, np.empty((0, max(ks)))
    with reporting(None):
        for k in reversed(ks):
            more = nearest(exact, queries[len(known) : _samples_for(k)], k, threads)[1]
            truths[k] = known = np.concatenate([known[:, :k], more])
    return truths


def without_hubs(rows: np.ndarray, values: Values, metric: Metric) -> np.ndarray:
    """Under some metrics the longest or shortest rows are everyone's neighbours, and the truth needs them."""
    if not (metric.uses_norms or metric.geometry is Geometry.PRODUCTS):
        return rows
    norms = np.linalg.norm(values.array[rows].astype(np.float64), axis=1)
    low, high = np.quantile(norms, [0.005, 0.995])
    return rows[(norms >= low) & (norms <= high)]


def hold_out(candidates: np.ndarray, fingerprints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows to use as queries, and a mask of the rest. Copies go with their row: a new query would have none."""
    _, kinds, copies = np.unique(fingerprints, return_inverse=True, return_counts=True)
    distinct = candidates[np.sort(np.unique(kinds[candidates], return_index=True)[1])]
    # A large group of copies can be most of many queries' neighbours, so it stays unless such groups are the rule.
    sizes = copies[kinds[distinct]]
    distinct = distinct[sizes <= min(len(kinds) // 16, 8 * np.median(sizes) if len(sizes) else 0)]
    held = distinct[np.cumsum(copies[kinds[distinct]]) <= len(kinds) // 8][:MOST_SAMPLES]
    return held, ~np.isin(kinds, kinds[held])


def _suits_a_tree(values: Values, metric: Metric) -> bool:
    return tree_is_sure(PlainScan(values, metric), may_be_saved=not _job.get().k)


def _build_exact(values: Values, metric: Metric, method: str, threads: int, seed: int, thorough: bool) -> Planner:
    pays = len(values) >= FEWEST_ENCODED_ROWS and len(values) * (values.dim + 24) >= _FEWEST_ENCODED
    if metric.geometry is None or method == "plain" or (method != "scan" and not pays):
        return Planner(PlainScan(values, metric), forced=method == "plain")
    from nearbound.methods.scan import Scan

    if method == "scan":
        return Planner(Scan.build(values, metric, threads, seed, math.inf if thorough else 0), forced=True)
    if _suits_a_tree(values, metric):  # which takes over after a few searches
        return Planner(Scan.build(values, metric, threads, seed, 0))
    scan = Scan.build(values, metric, threads, seed, _job.get().queries if thorough else 0)
    return Planner(scan.plain if thorough and scan.is_hopeless() else scan)


def build(
    values: Values,
    metric: Metric,
    recall: float,
    method: str,
    threads: int,
    seed: int,
    thorough: bool = True,
    trees: ForestSettings = DEFAULT_FOREST,
) -> Planner:
    """Rows that will soon be rebuilt with others need not be prepared `thorough`ly."""
    count, forced = len(values), method != "auto"
    fewest = 64 if forced and thorough else _FEWEST_APPROXIMATED if thorough else 4 * _FEWEST_APPROXIMATED
    if recall == 1 or method in EXACT_METHODS or count < fewest or not metric.is_local:
        return _build_exact(values, metric, method, threads, seed, thorough)
    expected, only_k, calibrates = _job.get()
    if not forced and (_suits_a_tree(values, metric) or not approximating_pays(expected, count)):
        return _build_exact(values, metric, method, threads, seed, thorough)
    from nearbound.methods.lists import Clustering
    from nearbound.methods.partitions import Partitions

    lists = max(1, min(int(2.2 * math.sqrt(count)), count // 48))
    spare, training = np.split(np.random.default_rng(seed).permutation(count), [min(2 * MOST_SAMPLES, count // 8)])
    each, rounds, samples, goal = 64, 6, MOST_SAMPLES, 1.0
    if only_k:  # rougher centres and a wider margin cost one job less than they save
        each, rounds, samples = 32, 3, int(max(600, 8000 / only_k, 15 / (1 - recall)))
        goal = 1 - 0.6 * (1 - recall)  # with room for stored rows, which aim higher as queries
    clustering = Clustering.fit(values, metric, training[: each * lists], lists, rounds, threads)
    held, rest = hold_out(without_hubs(spare, values, metric), clustering.assigned.fingerprints)
    if len(held) < 8:
        return _build_exact(values, metric, method, threads, seed, thorough)
    partitions = Partitions.build(values, metric, clustering.lists(aligned=True), threads)
    planner = Planner(partitions.exact, (partitions,), forced, spare_rows=spare)
    if calibrates:
        return planner
    queries, without_them = values[held[:samples]], partitions.only(rest)
    truths = _truths(without_them.exact, queries, planner._wanted_ks(), threads)
    planner.curves[partitions.name] = planner.measured_curves(without_them, queries, truths, threads, goal)
    if method == "forest":
        from nearbound.methods.forest.method import Forest

        forest = Forest.build(values, metric, clustering.frame, rest, trees, threads, seed)
        planner.curves[forest.name] = planner.measured_curves(forest.only(rest), queries, truths, threads)
        return replace(planner, approximate=(partitions, forest))
    pays = thorough and not only_k and _walk_can_pay(metric)
    pays = pays and planner.choose(10, 0.95, 1).time_for(1) > _GRAPH_PAYS_ABOVE
    if method == "graph" or (pays and not forced):
        graph = linked(partitions, planner.curves, clustering, rest, threads)
        walked = planner.measured_curves(graph.only(rest), queries, truths, threads)
        both = replace(planner, approximate=(partitions, graph), curves={**planner.curves, graph.name: walked})
        if any(both.choose(k, wanted, 1).name == graph.name for k in walked for wanted in (0.8, recall)) or forced:
            return both
    return planner


def linked(
    partitions: Any,
    curves: dict[str, dict[int, Curve]],
    clustering: Any,
    settled: np.ndarray,
    threads: int,
    old: Any = None,
) -> Any:
    """The graph, whose neighbours the partitions find at an effort that their `curves` call for."""
    from nearbound.methods.graph import Graph
    from nearbound.methods.graph_build import NEIGHBOURS

    own = curves[partitions.name]
    effort, work = read_curves(own, min(NEIGHBOURS, max(own)), _LINKING_RECALL) or (math.inf, partitions.exact.work)
    return Graph.build(partitions.at(min(effort, _MOST_LINKING_EFFORT), work), clustering, settled, threads, old)


def _walk_can_pay(metric: Metric) -> bool:
    """Popcounts are cheaper than the walk's own estimates."""
    return not metric.counts_matches
