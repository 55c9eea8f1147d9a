"""Builds the graph's edges: near neighbours in both directions, pruned as in Vamana (Subramanya et al., 2019)."""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearbound.collectors import Nearest
from nearbound.methods.kmeans import cheapest
from nearbound.methods.partitions import Partitions
from nearbound.methods.scan import Scan
from nearbound.runtime.instructions import GROUP
from nearbound.runtime.jit import aligned_zeros, inner, kernel
from nearbound.runtime.lanes import F32, I32, Code, Value, Variable, emitted, prefetch_row
from nearbound.runtime.threads import run_slices
from nearbound.stores.nibbles import Nibbles, encode_tails, estimate, query_shift, query_width

DEGREE = 48
NEIGHBOURS = 42  # found for each row before pruning
_SPREAD = 1.6  # a candidate is dropped when its cost is this many times its cost from a kept neighbour
_MOST_CANDIDATES = 256
_NODES_IN_A_JOB = 1024
_SHARP = 0.1  # the most that an estimate may be off, as a share of the farthest neighbour's cost
_INSISTING = 8  # of a newcomer's edges
_FEW_WAYS, _MANY_WAYS = 24, 40  # edges that lead to a node
_KEPT = 8  # of a node's nearest edges, which it never gives up
_VITAL = 2  # a node that has lost one of this many nearest edges looks for neighbours again


class _Nodes(NamedTuple):
    """Each node as a query, and its nearest nodes."""

    bytes: np.ndarray  # (nodes, query width) uint8
    scales: np.ndarray  # (nodes,) float32
    offsets: np.ndarray  # (nodes,) float32
    near: np.ndarray  # (nodes, NEIGHBOURS) int32; -1 where fewer were found
    costs: np.ndarray  # (nodes, NEIGHBOURS) float32
    farthest: np.ndarray  # (nodes,) float32
    settled: np.ndarray  # (nodes,) bool


class _Candidates(NamedTuple):
    nodes: np.ndarray  # int32
    costs: np.ndarray  # float32, from the node being pruned
    from_kept: np.ndarray  # float32: estimates from the neighbour kept last


@kernel
def _take_neighbours(scan: Any, node_of_row: Any, picks: Any, nodes: Any) -> None:
    shortlist = scan.shortlist
    for query in range(len(shortlist.counts)):
        node, found, offset = picks[query], 0, min(scan.queries.offsets[query], 1e30)
        for entry in range(shortlist.counts[query]):
            other, cost = node_of_row[shortlist.rows[query, entry]], shortlist.lowers[query, entry]
            if found < NEIGHBOURS:
                nodes.near[node, found], nodes.costs[node, found] = other, min(max(cost + offset, 0), 1e30)
                found += (cost <= shortlist.key_limits[query]) & (other != node)
        for entry in range(found, NEIGHBOURS):
            nodes.near[node, entry] = -1
        nodes.farthest[node] = shortlist.key_limits[query] + offset


@kernel
def _deal_reverse(nodes: Any, ends: Any, sources: Any, costs: Any) -> None:
    """Give each node those that list it and that it does not list. Without `sources`, only count them."""
    for node in range(len(nodes.near)):
        for n in range(NEIGHBOURS):
            other, cost = nodes.near[node, n], nodes.costs[node, n]
            if nodes.settled[node] and other >= 0 and cost > nodes.farthest[other]:
                if len(sources):
                    sources[ends[other]], costs[ends[other]] = node, cost
                ends[other] += 1


@emitted(types.int64)
def _drop_shadowed(code: Code, candidates: Any, count: Value, kept: Value, offset: Value) -> Value:
    """Returns how many remain. The costs after them are infinite up to the next whole vector."""
    left = Variable(code.constant(0))
    with code.loop(0, count, GROUP) as at:
        nodes, costs, from_kept = (
            (array + at).load(GROUP) for array in (candidates.nodes, candidates.costs, candidates.from_kept)
        )
        stay = (costs < (from_kept + offset) * _SPREAD) & nodes.differs(kept)
        stay &= code.counting(I32, GROUP) < (count - at).to(I32)
        for array, values in ((candidates.nodes, nodes), (candidates.costs, costs)):
            (array + left.value).store(values.compress(stay))
        left.value += stay.mask().apply("ctpop")
    (candidates.costs + left.value).store(code.constant(np.inf, F32, GROUP))
    return left.value


@inner
def _prune(nibbles: Any, nodes: Any, candidates: Any, count: int, edges: Any) -> None:
    for n in range(count):
        prefetch_row(nibbles.codes, candidates.nodes[n])
    for n in range(count, count + GROUP):
        candidates.costs[n] = np.inf
    for degree in range(len(edges)):
        if count == 0:
            break
        kept = candidates.nodes[cheapest(candidates.costs[:count])]
        edges[degree], query = kept, nodes.bytes[kept]
        estimate(
            nibbles,
            query,
            nodes.scales[kept],
            query_shift(query),
            nibbles.terms[kept],
            candidates.nodes,
            count,
            count,
            candidates.from_kept,
        )
        count = _drop_shadowed(candidates, count, kept, nodes.offsets[kept])


@kernel
def _prune_all(nibbles: Any, nodes: Any, reverse: Any, picks: Any, candidates: Any, most: int, edges: Any) -> None:
    """A node keeps at `most` so many settled neighbours, and then the others in whatever room is left."""
    starts, sources, costs = reverse
    for node in picks:
        count = 0
        for n in range(NEIGHBOURS):
            other = nodes.near[node, n]
            if other >= 0 and nodes.settled[other]:
                candidates.nodes[count], candidates.costs[count] = other, nodes.costs[node, n]
                prefetch_row(nodes.bytes, other)
                count += 1
        # A hub is listed by thousands; an even sample of them is enough.
        step = (starts[node + 1] - starts[node]) // (_MOST_CANDIDATES - NEIGHBOURS) + 1
        for entry in range(starts[node], starts[node + 1], step):
            candidates.nodes[count], candidates.costs[count] = sources[entry], costs[entry]
            count += 1
        for degree in range(DEGREE):
            edges[node, degree] = node  # an edge to itself is one that a walk has already seen
        _prune(nibbles, nodes, candidates, count, edges[node, :most])
        last = DEGREE - 1
        for other in nodes.near[node]:
            if other >= 0 and not nodes.settled[other] and edges[node, last] == node:
                edges[node, last] = other
                last -= 1


@kernel
def _link_back(edges: Any, width: int, ways_in: Any, picks: Any, enough: int, insisting: int) -> None:
    """Give each picked node edges from its own neighbours, nearest first, until `enough` lead to it.

    A neighbour with no room in its first `width` edges gives up the one to the node with the most ways in,
    if that has plenty and this one too few, and in any case if it is among the `insisting` nearest.
    """
    for node in picks:
        for n in range(DEGREE):
            other = edges[node, n]
            if ways_in[node] >= enough:
                break
            prefetch_row(edges, edges[node, min(n + 3, DEGREE - 1)])
            own, known = edges[other], other == node
            for place in range(DEGREE):
                known |= own[place] == node
            if known:
                continue
            spare, most = -1, 0 if n < insisting else _MANY_WAYS if ways_in[node] < _FEW_WAYS else len(edges)
            for place in range(width):
                if own[place] == other:
                    spare = place
                    break
                if place >= _KEPT and most < len(edges) and ways_in[own[place]] > most:
                    spare, most = place, ways_in[own[place]]
            if spare >= 0:
                ways_in[own[spare]] -= own[spare] != other
                own[spare] = node
                ways_in[node] += 1


@kernel
def _count_ways_in(edges: Any, counted: Any, ways_in: Any) -> None:
    for node in range(len(edges)):
        for n in range(DEGREE * counted[node]):
            ways_in[edges[node, n]] += edges[node, n] != node


def _link_in(edges: np.ndarray, settled: np.ndarray, most: int, fresh: np.ndarray | None) -> None:
    """Give ways in to the nodes that are `fresh` among old ones, or else not `settled`, and to any that have few.

    Where a few rows are everyone's neighbours, as in a dense clump, pruning leaves others with no way in at all.
    """
    ways_in = np.zeros(len(edges), np.int32)

    def link(picks: np.ndarray, width: int, enough: int = len(edges), insisting: int = 0) -> None:
        for start in range(0, len(picks), step := 8 * _NODES_IN_A_JOB):
            _link_back(edges, width, ways_in, picks[start : start + step], enough, insisting)

    def adopt(among: np.ndarray | bool, width: int, rounds: int) -> None:
        for enough in (1, 3, 8, _FEW_WAYS)[:rounds]:  # the poorest choose first, since all ask the same few neighbours
            link(np.flatnonzero(among & (ways_in < enough)), width, enough)

    _count_ways_in(edges, settled | (fresh is not None), ways_in)
    if fresh is not None:
        link(fresh, DEGREE, insisting=_INSISTING)
        return adopt(True, DEGREE, rounds=3)
    ways_in[~settled] = 0  # their ways in so far are mostly from outliers, which no walk passes
    adopt(settled, most, rounds=4)
    adopt(~settled, DEGREE, rounds=4)
    link(np.flatnonzero(~settled), DEGREE, insisting=1)


def _find_neighbours(
    partitions: Partitions,
    nibbles: Nibbles,
    rows: np.ndarray,
    node_of_row: np.ndarray,
    fresh: np.ndarray,
    settled: np.ndarray,
    threads: int,
) -> _Nodes:
    """Only `fresh` nodes get neighbours. They and those also serve as queries in pruning."""
    exact, count = partitions.exact, len(rows)
    assert isinstance(exact, Scan)
    scales, offsets, farthest = np.full((3, count), np.inf, np.float32)
    near, costs = np.full((count, NEIGHBOURS), -1, np.int32), np.empty((count, NEIGHBOURS), np.float32)
    nodes = _Nodes(
        aligned_zeros((count, query_width(exact.values.dim)), np.uint8), scales, offsets, near, costs, farthest, settled
    )
    most = 128 + count // len(partitions.lists.sizes) // 2  # groups; copies of one row can fill a huge list

    def find(part: slice) -> None:
        collector = Nearest.empty(part.stop - part.start, min(NEIGHBOURS + 1, count))
        scan, routes = partitions.start(exact, exact.values[rows[fresh[part]]], collector)
        noise = partitions.trust(exact) * scan.queries.slacks[:, 0].astype(np.float64) ** 2
        partitions.probe(scan, routes, 0.0, collector, most)
        _take_neighbours(scan, node_of_row, fresh[part], nodes)
        if len(blurred := fresh[part][noise > _SHARP * farthest[fresh[part]]]):
            measure(blurred)

    def measure(picks: np.ndarray) -> None:
        """For nodes whose neighbours are too near for bytes to tell apart."""
        collector = Nearest.empty(len(picks), min(NEIGHBOURS + 1, exact.count))
        partitions.probe(
            *partitions.start(exact, exact.values[rows[picks]], collector), partitions.trust(exact), collector, most
        )
        full = collector.counts == collector.k
        picks, found, distances = picks[full], node_of_row[collector.rows[full]], collector.distances[full]
        order = np.argsort(np.where(found == picks[:, None], np.inf, distances), axis=1, kind="stable")[:, :-1]
        cost_of: Any = exact.metric.cost_of  # which takes arrays too
        own = np.minimum(cost_of(np.take_along_axis(distances, order, 1)) * nibbles.frame.unit, 1e30)
        near[picks], farthest[picks] = -1, own[:, -1]
        near[picks, : own.shape[1]], costs[picks, : own.shape[1]] = np.take_along_axis(found, order, 1), own

    def encode(part: slice) -> None:
        picks = needed[part]
        queries = encode_tails(nibbles, exact.values, rows[picks], as_queries=True)[0]
        nodes.bytes[picks, : queries.bytes.shape[1]] = queries.bytes
        scales[picks], offsets[picks] = queries.scales[:, 0], np.minimum(queries.offsets, 1e30)

    run_slices(find, len(fresh), min(_NODES_IN_A_JOB, partitions.batch_size(NEIGHBOURS)), threads, "Finding neighbours")
    listed = np.zeros(count + 1, bool)  # the last is for -1
    listed[near[fresh] if len(fresh) < count else 0] = listed[fresh] = True
    needed = np.flatnonzero(listed[:-1])
    run_slices(encode, len(needed), _NODES_IN_A_JOB, threads)
    return nodes


def _topped_up(nodes: np.ndarray, new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """Each node's new edges, and then as many of its old ones as fit, since others may be reached only by those."""
    repeated = (old[:, :, None] == new[:, None]).any(axis=2)
    both = np.hstack([new, np.where(repeated, nodes[:, None], old)])
    return np.take_along_axis(both, np.argsort(both == nodes[:, None], axis=1, kind="stable")[:, :DEGREE], axis=1)


def connect(
    partitions: Partitions,
    nibbles: Nibbles,
    rows: np.ndarray,
    settled: np.ndarray,
    edges: np.ndarray,
    threads: int,
    old: np.ndarray | None,
) -> None:
    """Fill the edges of the nodes that stand for `rows`. Both stores must have the same Euclidean frame.

    Nodes that are not `settled` take no part in pruning. They are linked in afterwards, as are all past the `old` rows,
    and those whose nearest neighbours went. Otherwise a region that is emptied would lose its ways in and out.
    """
    node_of_row = np.empty(len(rows), np.int32)
    node_of_row[rows] = np.arange(len(rows))
    fresh = np.arange(len(rows))
    if old is not None:
        edges[: len(rows)] = fresh[:, None]
        edges[node_of_row[: len(old)]] = node_of_row[old]
        fresh = np.flatnonzero((edges[: len(rows), :_VITAL] == fresh[:, None]).any(axis=1))
    nodes = _find_neighbours(partitions, nibbles, rows, node_of_row, fresh, settled, threads)
    starts = np.zeros(len(rows) + 1, np.int64)
    _deal_reverse(nodes, starts[1:], np.empty(0, np.int32), np.empty(0, np.float32))
    np.cumsum(starts, out=starts)
    sources, costs = np.empty(starts[-1], np.int32), np.empty(starts[-1], np.float32)
    _deal_reverse(nodes, starts.copy(), sources, costs)
    most = DEGREE - 1 - int(2 * DEGREE * (1 - settled.mean()))  # leaves room for edges to the others

    def prune(part: slice) -> None:
        candidates = _Candidates(*(np.zeros(_MOST_CANDIDATES + 2 * GROUP, kind) for kind in ("i4", "f4", "f4")))
        picks, before = fresh[part], edges[fresh[part]]
        _prune_all(nibbles, nodes, (starts, sources, costs), picks, candidates, most, edges)
        if old is not None:
            edges[picks] = _topped_up(picks, edges[picks], before)

    run_slices(prune, len(fresh), _NODES_IN_A_JOB, threads, "Linking")
    _link_in(edges[: len(rows)], settled, most, None if old is None else fresh)
