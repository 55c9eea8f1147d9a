"""Builds the methods that pay for some rows, and picks the cheapest for each call."""

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from nearbound.methods.base import Method
from nearbound.methods.batches import nearest
from nearbound.methods.calibration import Curve, measure_curve, read_curves
from nearbound.methods.plain import PlainScan
from nearbound.metrics.base import Metric
from nearbound.runtime.progress import report, reporting
from nearbound.stores.values import Values

if TYPE_CHECKING:
    from nearbound.methods.scan import Scan

METHODS = ("auto", "scan", "plain", "partitions", "graph")
_FEWEST_ENCODED = 2**15  # values; fewer are searched faster without codes
_FEWEST_APPROXIMATED = 4096  # rows; fewer are too few to calibrate on, and an exact search of them is quick
_CALIBRATED = {1: 2000, 10: 2000, 100: 600, 1000: 150}  # values of k, and the most queries for each
# The few neighbours that lie in far lists are the edges that a walk most needs.
_LINKING_RECALL, _MOST_LINKING_EFFORT = 0.97, 12.0
_GRAPH_PAYS_ABOVE = 8000  # work for one query in the partitions


@dataclass(frozen=True)
class Planner:
    exact: "Scan | PlainScan"
    approximate: tuple[Any, ...] = ()
    forced: bool = False  # use the last approximate method wherever it reaches the recall, even at a higher cost
    curves: dict[str, dict[int, Curve]] = field(default_factory=dict)

    def choose(self, k: int, recall: float, queries: int) -> Method:
        options: list[Method] = []
        for method in self.approximate[-1:] if self.forced else self.approximate:
            curves = self.curves.get(method.name)
            reading = read_curves(curves, k, recall) if curves and recall < 1 and k <= max(curves) else None
            if reading:
                options.append(method.at(*reading))
        if not (options and self.forced):
            options.append(self.exact)
        return min(options, key=lambda method: method.time_for(max(queries, 1)))

    def only(self, allowed: np.ndarray) -> "Planner":
        return replace(
            self, exact=self.exact.only(allowed), approximate=tuple(m.only(allowed) for m in self.approximate)
        )

    def calibrated(self, queries: Values, threads: int) -> "Planner":
        """Measure every approximate method on these queries."""
        truths = _truths(self.exact, queries, threads)
        curves = {m.name: _curves(m, queries, truths, self.forced, threads) for m in self.approximate}
        return replace(self, curves=curves)


def _truths(exact: Any, queries: Values, threads: int) -> dict[int, np.ndarray]:
    """True distances for each calibrated k. A query's longer list also gives its shorter ones."""
    truths: dict[int, np.ndarray] = {}
    known = np.empty((0, max(_CALIBRATED)))
    with reporting(None):
        for k in sorted({min(k, exact.count): 0 for k in _CALIBRATED if k <= max(10, exact.count // 16)}, reverse=True):
            count = min(len(queries), min(n for wanted, n in _CALIBRATED.items() if wanted <= max(k, 1)))
            known = np.concatenate([known[:, :k], nearest(exact, queries[len(known) : count], k, threads)[1]])
            truths[k] = known
    return truths


def _curves(
    method: Any, queries: Values, truths: dict[int, np.ndarray], forced: bool, threads: int
) -> dict[int, Curve]:
    curves = {}
    most_work = method.exact.time_for(1 if forced else 16) * (4 if forced else 0.5)
    for k, truth in sorted(truths.items()):
        if k <= method.most_neighbours:
            curves[k] = measure_curve(method, queries[: len(truth)], truth, most_work + 100 * k, threads)
            report(f"Calibrating {method.name}", len(curves), sum(n <= method.most_neighbours for n in truths))
    return curves


def _hold_out(candidates: np.ndarray, fingerprints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows to use as queries, and a mask of the rest. Copies go with their row: a new query would have none."""
    _, kinds, copies = np.unique(fingerprints, return_inverse=True, return_counts=True)
    distinct = candidates[np.sort(np.unique(kinds[candidates], return_index=True)[1])]
    distinct = distinct[copies[kinds[distinct]] <= len(kinds) // 16]
    held = distinct[np.cumsum(copies[kinds[distinct]]) <= len(kinds) // 8][: _CALIBRATED[1]]
    return held, ~np.isin(kinds, kinds[held])


def build_exact(values: Values, metric: Metric, method: str, threads: int, seed: int) -> "Scan | PlainScan":
    pays = len(values) >= 256 and len(values) * (values.dim + 24) >= _FEWEST_ENCODED
    if metric.geometry is None or not len(values) or method == "plain" or (method != "scan" and not pays):
        return PlainScan(values, metric)
    from nearbound.methods.scan import Scan

    return Scan.build(values, metric, threads, seed)


def build(values: Values, metric: Metric, recall: float, method: str, threads: int, seed: int) -> Planner:
    count, forced = len(values), method in ("partitions", "graph")
    if recall == 1 or method in ("scan", "plain") or count < (64 if forced else _FEWEST_APPROXIMATED):
        return Planner(build_exact(values, metric, method, threads, seed))
    from nearbound.methods.graph import Graph
    from nearbound.methods.graph_build import NEIGHBOURS
    from nearbound.methods.lists import Clustering
    from nearbound.methods.partitions import Partitions

    shuffled, lists = (
        np.random.default_rng(seed).permutation(count),
        max(1, min(int(2.2 * math.sqrt(count)), count // 48)),
    )
    spared = min(2 * _CALIBRATED[1], count // 8)  # rows that place no centre, and so can stand for new queries
    clustering = Clustering.fit(values, metric, shuffled[spared:][: 64 * lists], lists, 6, threads)
    held, rest = _hold_out(shuffled[:spared], clustering.assigned.fingerprints)
    if len(held) < 8:
        return Planner(build_exact(values, metric, method, threads, seed))
    partitions = Partitions.build(values, metric, clustering.lists(aligned=True), threads)
    queries, without_them = values[held], partitions.only(rest)
    truths = _truths(without_them.exact, queries, threads)
    curves = {partitions.name: _curves(without_them, queries, truths, forced, threads)}
    planner = Planner(partitions.exact, (partitions,), forced, curves)
    if method == "graph" or (not forced and planner.choose(10, 0.95, 1).time_for(1) > _GRAPH_PAYS_ABOVE):
        own = curves[partitions.name]
        effort, work = read_curves(own, min(NEIGHBOURS, max(own)), _LINKING_RECALL) or (
            _MOST_LINKING_EFFORT,
            partitions.work,
        )
        graph = Graph.build(partitions.at(min(effort, _MOST_LINKING_EFFORT), work), clustering, rest, threads)
        curves[graph.name] = _curves(graph.only(rest), queries, truths, forced, threads)
        planner = replace(planner, approximate=(partitions, graph))
    return planner
