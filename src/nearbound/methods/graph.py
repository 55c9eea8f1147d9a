"""Approximate search by walking a graph of neighbours."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nearbound.collectors import Nearest, finish_one
from nearbound.methods.base import UNCALIBRATED, Method, Work, rerank_work
from nearbound.methods.batches import nearest
from nearbound.methods.graph_build import DEGREE, connect
from nearbound.methods.kmeans import fit_centres
from nearbound.methods.lists import Clustering, routing_geometry
from nearbound.methods.partitions import Partitions
from nearbound.methods.plain import WORK_IN_A_CALL, PlainScan
from nearbound.methods.routing import usual_contrast
from nearbound.methods.scan import Scan
from nearbound.methods.walk import (
    CONTRAST_RANK,
    FIRST_ROWS,
    MOST_BOOST,
    MOST_DOORS,
    PROGRESS,
    Links,
    Walk,
    beam_for,
    boosted,
    search_graph,
    twin_slot,
)
from nearbound.metrics.base import Metric
from nearbound.metrics.products import Cosine, Euclidean
from nearbound.runtime import instructions
from nearbound.runtime.instructions import GROUP
from nearbound.runtime.jit import aligned_zeros, frozen, inner, kernel
from nearbound.runtime.prepared import prepared
from nearbound.stores.encoded import Encoded, EncodingSpace
from nearbound.stores.nibbles import Nibbles, build_nibbles, encode_tails, query_width
from nearbound.stores.values import Values, is_ordinary

_FINE_HUBS_IN_A_COARSE = 16
_LANES, _IN_TURNS = 2, 0.83  # walks that take turns in a batch, and the share of the time that each then takes
_EVEN = 0.08  # the effort at which a walk stops right at its k-th best; calibration needs efforts above 0
_UNUSUAL = 0.05  # the share of ordinary queries that walk twice


@kernel
def _fill_twins(twins: Any, fingerprints: Any, nodes: Any) -> None:
    for n in range(len(nodes)):
        slot, bits = twin_slot(twins, fingerprints[n])
        twins[slot] = bits | nodes[n]


def _link_copies(edges: np.ndarray, fingerprints: np.ndarray) -> None:
    """Pruning keeps one of many equal rows. A ring through them lets a walk collect them all."""
    order = np.argsort(fingerprints, kind="stable")
    _, starts, sizes = np.unique(fingerprints[order], return_index=True, return_counts=True)
    following = np.arange(1, len(order) + 1)
    following[starts + sizes - 1] = starts
    nodes, others = (order[places[np.repeat(sizes > 1, sizes)]] for places in (np.arange(len(order)), following))
    missing = ~(edges[nodes] == others[:, None]).any(axis=1)
    edges[nodes[missing], -1] = others[missing]


@kernel
def _search_batch(walk: Any, collector: Any) -> None:
    search_graph(walk, collector)


@inner
def _search_one(state: Any) -> int:
    walk, collector = state
    search_graph(walk, collector)
    return finish_one(collector, is_ordinary(walk.measure))


def _central_nodes(labels: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """(clusters with rows, FIRST_ROWS): the nodes nearest to each centre, or -1 where there are too few."""
    sizes, ranks = np.unique(labels, return_counts=True)[1][:, None], np.arange(FIRST_ROWS)
    places = np.cumsum(sizes, axis=0) - sizes + np.minimum(ranks, sizes - 1)
    return np.where(ranks < sizes, np.lexsort((costs, labels))[places], -1)


def _link_hubs(edges: np.ndarray, count: int, central: np.ndarray, fine: Values, coarse: Values, geometry: Any) -> None:
    """`edges` are those of the fine hubs and then the coarse, which are numbered from `count`."""
    edges[:] = count + np.arange(len(edges))[:, None]
    np.copyto(edges[: len(fine), :FIRST_ROWS], central, where=central >= 0)
    # Each fine hub hangs under its two nearest coarse ones; where room runs out, first choices go first.
    parents = nearest(PlainScan(coarse, geometry), fine, min(2, len(coarse)), 1)[0].T
    for parent in range(len(coarse)):
        children = np.nonzero(parents == parent)[1][:DEGREE]
        edges[len(fine) + parent, : len(children)] = count + children


def _usual_contrast(nibbles: Nibbles, values: Values, sample: np.ndarray, scan: Any) -> float:
    """`scan` searches the other rows in the frame's geometry."""
    frame, queries = nibbles.frame, encode_tails(nibbles, values, sample, as_queries=True)[0]
    distances = nearest(scan, values[sample], min(CONTRAST_RANK, scan.count), 1)[1][:, -1]
    costs = np.array([scan.metric.cost_of(distance) for distance in distances]) * frame.unit - queries.offsets
    return usual_contrast(frame, queries, costs, _UNUSUAL)


@dataclass(frozen=True)
class Graph(Method):
    values: Values
    metric: Metric
    links: Links
    effort: float = 0.1
    work: Work = UNCALIBRATED

    name = "graph"
    most_neighbours = 100  # past this the partitions are cheaper
    efforts = _EVEN + np.array([-0.06, -0.035, -0.015, 0, *0.012 * 1.4 ** np.arange(18)])

    @classmethod
    def build(
        cls,
        partitions: Partitions,
        clustering: Clustering,
        settled: np.ndarray,
        threads: int,
        old: np.ndarray | None = None,
    ) -> "Graph":
        """`partitions` find each row's neighbours, at their own effort. Edges are Euclidean under every metric.

        No edge among the `settled` rows is chosen with the others in view, so those can stand for new queries.
        The first rows keep their `old` edges, if any are given, and only the others look for neighbours.
        """
        exact, lists, frame = partitions.exact, partitions.lists, clustering.frame._replace(products=False)
        values, rows, stand_in = (
            exact.values,
            lists.rows[lists.rows >= 0],
            Cosine() if frame.directions else Euclidean(),
        )
        if routing_geometry(exact.metric) is not exact.metric.geometry or clustering.frame.products:
            lists = replace(clustering, frame=frame).lists(aligned=True)
            scan = Scan.over(PlainScan(Values(values.unpacked()), stand_in), frame, lists.rows, lists, threads)
            partitions = replace(partitions, exact=scan, lists=lists)

        labels, _, costs, fingerprints = (column[rows] for column in clustering.assigned)
        fine = Values(clustering.centres[np.unique(labels)])
        picks = np.random.default_rng(0).permutation(len(fine))
        coarse = Values(fit_centres(frame, fine, picks, -(-len(fine) // _FINE_HUBS_IN_A_COARSE), 6, 1))
        nibbles = build_nibbles(
            frame, [(values, rows), *((hubs, np.arange(len(hubs))) for hubs in (fine, coarse))], threads
        )
        edges = aligned_zeros((len(nibbles.codes), DEGREE), np.int32)
        searched = (exact if clustering.frame.products else partitions.exact).only(settled)
        coded: Any = partitions.exact
        plain = PlainScan(coded.values, stand_in)
        partitions = replace(partitions, exact=Scan(plain, coded.codes, coded.bound, coded.lists))
        connect(partitions, nibbles, rows, settled[rows], edges, threads, old)
        _link_copies(edges, fingerprints)
        central = _central_nodes(labels, np.where(settled[rows], costs, np.inf))
        _link_hubs(edges[len(rows) :], len(rows), central, fine, coarse, stand_in)
        if clustering.frame.products:
            nibbles = nibbles._replace(frame=clustering.frame).with_biases(slice(None), 0)

        twins = np.full(2 * len(rows), -1, np.int64)
        _fill_twins(twins, *np.unique(fingerprints, return_index=True))
        entries = np.arange(len(rows) + len(fine), len(edges), dtype=np.int32)
        usual = _usual_contrast(nibbles, searched.values, np.flatnonzero(~settled)[:512], searched)
        links = Links(nibbles, frozen(edges), frozen(entries), frozen(rows), frozen(twins), usual)
        return cls(values, exact.metric, links)

    def renumbered(self, numbers: np.ndarray) -> np.ndarray:
        """Each row's edges as rows, once row n is numbers[n], or -1 if it went. A lost edge leads to its own row."""
        rows = numbers[self.links.rows]
        kept = np.flatnonzero(rows >= 0)
        edges = rows[self.links.edges[kept[np.argsort(rows[kept])]]]
        return np.where(edges < 0, np.arange(len(edges), dtype=np.int32)[:, None], edges)

    def at(self, effort: float, work: Work) -> "Graph":
        return replace(self, effort=effort, work=work)

    def only(self, allowed: np.ndarray) -> "Graph":
        """For calibration: the graph without the rows that stand for queries."""
        nibbles = self.links.nibbles.with_biases(np.flatnonzero(~allowed[self.links.rows]), np.nan)
        return replace(self, links=self.links._replace(nibbles=nibbles))

    def time_for(self, queries: int) -> float:
        return self.work.arithmetic * (_IN_TURNS if queries >= _LANES else 1)

    def batch_size(self, k: int) -> int:
        return max(1, min(1024, int(WORK_IN_A_CALL / self.work.arithmetic)))

    def _walk(self, queries: Values, k: int) -> Walk:
        links, metric = self.links, self.metric
        effort = (self.effort - _EVEN) * min(1, CONTRAST_RANK / k) ** 0.7  # a walk for many rows is already a long one
        beam = beam_for.py_func(k, boosted.py_func(effort, MOST_BOOST))
        room, lanes = max(len(links.entries), MOST_DOORS * DEGREE, beam) + 128, min(len(queries), _LANES)
        # Under a stand-in geometry the estimates say little, and every row that the walk keeps is measured.
        doubt = (
            links.nibbles.error * (1.1 + 8 * max(self.effort - _EVEN, 0) ** 0.5)
            if routing_geometry(metric) is metric.geometry
            else np.inf
        )
        return Walk(
            links,
            k,
            float(effort),
            doubt,
            progress=np.zeros(lanes, PROGRESS),
            costs=aligned_zeros((lanes, beam), np.float32),
            nodes=aligned_zeros((lanes, beam), np.int32),
            seen=np.empty((lanes, len(links.edges)), np.uint8),
            fresh=np.zeros((lanes, room), np.int32),
            estimates=aligned_zeros(room, np.float32),
            doors=np.empty(MOST_DOORS, np.int32),
            query=Encoded.empty(lanes, query_width(queries.dim), 1),
            heads=aligned_zeros((lanes, GROUP), np.float32),
            queries=queries.numbers(),
            space=EncodingSpace.empty(1, queries.dim),
            measure=self.values.measure(metric, queries, 1, beam + 1),
            counters=np.zeros(4, np.int64),
        )

    def collect(self, queries: Values, collector: Any, part: int = 0, parts: int = 1) -> Work:
        walk = self._walk(queries, collector.k)
        _search_batch(walk, collector)
        (hops, estimates, measured, short), k = (walk.counters / len(queries)).tolist(), collector.k
        if short:  # negative rows tell the caller to answer these queries another way
            few = collector.counts < k
            collector.rows[few], collector.distances[few], collector.counts[few] = -1 - np.arange(k), np.inf, k
        width = self.links.nibbles.codes[0].nbytes + self.links.nibbles.terms[0].nbytes
        estimating = estimates * (3 + width / 45 + 2 * width / instructions.active().speed)
        walking = 400 + queries.dim + hops * (100 + beam_for.py_func(k, walk.effort) / 3) + estimating
        return Work(walking + rerank_work(self.values, self.metric, measured) + short * len(self.values) * width / 15)

    def prepare_one(self, query: Values, collector: Nearest, part: int, parts: int) -> Callable[[], int]:
        return prepared(_search_one, (self._walk(query, collector.k), collector))
