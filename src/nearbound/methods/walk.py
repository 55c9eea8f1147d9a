"""A best-first walk over the graph, for one query.

It stops when the best node not yet expanded is more than `effort` farther than the k-th best, in
proportion to that one's distance; a negative effort stops it before that. Hard queries therefore walk
longer than easy ones. A query whose neighbours barely stand out from the other rows, as happens when
it is unlike them, is the hardest kind, and walks a second time with more effort.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearbound.methods.kmeans import cheapest
from nearbound.methods.plain import FETCHED_AHEAD, offer_measured
from nearbound.methods.routing import contrast, reach
from nearbound.runtime.jit import inner
from nearbound.runtime.lanes import F32, I32, I64, Code, Pointer, Value, Variable, emitted, lowest_bit, prefetch_row
from nearbound.stores.nibbles import encode_apart, estimate, query_shift

LANES = 16
_DOORS, MOST_DOORS = 2, 8  # hubs of each tier that a first and a second walk pass through
CONTRAST_RANK = 10
_LEAST_BOOST, MOST_BOOST = 2.0, 12.0
FIRST_ROWS = 8  # that a fine hub leads to
_EXPANDED = -(2**31)
WALKS, HOPS, ESTIMATES, MEASURED = range(4)


class Links(NamedTuple):
    """The graph. Nodes past `rows` are hubs: coarse centres, which lead to fine ones, which lead to rows."""

    nibbles: Any
    edges: np.ndarray  # (nodes, degree) int32
    entries: np.ndarray  # int32: the coarse hubs
    rows: np.ndarray  # int32: the row that each node stands for
    twins: np.ndarray  # int64: a hash table from a fingerprint to a node with those values; -1 where free
    usual_contrast: float = 0.0  # few stored rows have less with their CONTRAST_RANK-th neighbour


class Walk(NamedTuple):
    """One thread's settings and space."""

    links: Links
    k: int
    effort: float
    doubt: float  # how far past the k-th estimate a row is still worth its true distance; see `_rerank`
    costs: np.ndarray  # (beam,) float32: the best estimates, in order
    nodes: np.ndarray  # (beam,) int32: their nodes, with the sign bit set once expanded
    seen: np.ndarray  # (nodes,) uint8: the mark of the last walk that met each
    fresh: np.ndarray  # (2, room) int32: nodes to estimate next
    estimates: np.ndarray  # (room,) float32
    finalists: np.ndarray  # (beam + 1,) int32
    query: Any  # Encoded, of one query
    twin: np.ndarray  # (1,) int32: a node with the query's own values, or -1
    queries: Any  # Rows
    head: np.ndarray  # (LANES,) float32: the query's
    space: Any
    measure: Any
    counters: np.ndarray  # int64, indexed by WALKS, HOPS, ESTIMATES and MEASURED


def _hash(twins: Pointer, fingerprint: Value) -> tuple[Value, Value]:
    """The first slot to try, and the bits that an entry for this fingerprint begins with."""
    mixed = (fingerprint.view(I64) ^ (fingerprint.view(I64) >> 29)) * 0x61C8864680B583EB
    return ((mixed >> 32) * twins.shape[0]) >> 32, (mixed >> 1) & 0x7FFFFFFF


@emitted(types.UniTuple(types.int64, 2))
def _hashed(code: Code, twins: Pointer, fingerprint: Value) -> tuple[Value, Value]:
    return _hash(twins, fingerprint)


@emitted()
def _fetch_slot(code: Code, twins: Pointer, fingerprint: Value) -> None:
    (twins + _hash(twins, fingerprint)[0]).prefetch()


@inner
def twin_slot(twins: Any, fingerprint: float) -> tuple[int, int]:
    """The slot that holds this fingerprint's node, or the free one where it would go; and its entry's high bits."""
    slot, bits = _hashed(twins, fingerprint)
    while twins[slot] >= 0 and twins[slot] >> 32 != bits:
        slot = slot + 1 if slot + 1 < len(twins) else 0
    return slot, bits << 32


@emitted()
def _insert(code: Code, walk: Any, beam: Value, cost: Value, node: Value) -> None:
    costs_before, nodes_before = Variable(code.constant(-np.inf, F32, LANES)), Variable(code.constant(0, I32, LANES))
    with code.loop(0, beam, LANES) as at:
        costs, nodes = (walk.costs + at).load(LANES), (walk.nodes + at).load(LANES)
        earlier, moved = costs.shifted_after(costs_before.value), nodes.shifted_after(nodes_before.value)
        (walk.costs + at).store(earlier.at_least(cost).at_most(costs))
        (walk.nodes + at).store((costs > cost).choose((earlier > cost).choose(moved, node), nodes))
        costs_before.value, nodes_before.value = costs, nodes


@emitted(types.int64)
def _waiting(code: Code, nodes: Pointer, start: Value) -> Value:
    return ((nodes + start).load(LANES) >= 0).mask()


@emitted(types.int64)
def _below(code: Code, costs: Pointer, count: Value, limit: Value) -> Value:
    """A bit for each of up to 64 costs."""
    return ((costs.load(64) < limit.to(F32)) & (code.counting(I32, 64) < count.to(I32))).mask()


@inner
def _gather(walk: Any, neighbours: Any, mark: int, fresh: Any, count: int) -> int:
    """Append the neighbours that this walk has not met, which must be distinct, and start fetching them."""
    first = count
    for node in neighbours:
        fresh[np.uint64(count)] = node
        count += walk.seen[np.uint32(node)] != mark
    for n in range(first, count):
        walk.seen[np.uint32(fresh[n])] = mark
        prefetch_row(walk.links.nibbles.terms, fresh[n])
        prefetch_row(walk.links.nibbles.codes, fresh[n])
    return count


@inner
def _estimate(walk: Any, shift: float, nodes: Any, count: int) -> None:
    estimate(
        walk.links.nibbles, walk.query.bytes[0], walk.query.scales[0, 0], shift, walk.head, nodes, count, walk.estimates
    )
    walk.counters[ESTIMATES] += count


@inner
def _enter(walk: Any, doors: int, mark: int, shift: float) -> int:
    """Go down through the hubs. Leaves the first rows in fresh[0], and returns how many."""
    links = walk.links
    count = _gather(walk, links.entries, mark, walk.fresh[0], 0)
    for side in range(2):
        _estimate(walk, shift, walk.fresh[side], count)
        for n in range(count, count + LANES):
            walk.estimates[n] = np.inf
        found = 0
        for _ in range(min(doors, count)):
            best = cheapest(walk.estimates[:count])
            walk.estimates[best] = np.inf
            below = links.edges[walk.fresh[side, best], : FIRST_ROWS if side else links.edges.shape[1]]
            found = _gather(walk, below, mark, walk.fresh[1 - side], found)
        count = found
    entry = links.twins[twin_slot(links.twins, walk.query.fingerprints[0])[0]]
    has_twin = entry >= 0 and not np.isnan(links.nibbles.terms[entry & 0x7FFFFFFF, 1])
    walk.twin[0] = entry & 0x7FFFFFFF if has_twin else -1
    return _gather(walk, walk.twin[: np.int64(has_twin)], mark, walk.fresh[0], count)


@inner
def _next_waiting(walk: Any, beam: int, limit: float) -> int:
    """The best node within the limit that is not yet expanded, which it now is; or -1."""
    for start in range(0, beam, LANES):
        bits = _waiting(walk.nodes, start)
        if bits:
            rank = start + lowest_bit(bits)
            if walk.costs[rank] > limit:
                break
            node = walk.nodes[rank]
            walk.nodes[rank] = node | _EXPANDED
            return node
    return -1


@inner
def boosted(effort: float, boost: float) -> float:
    return max(effort + min(0.03, 2 * effort), 0.003) * boost  # the addition makes a boost count at low efforts too


@inner
def beam_for(k: int, effort: float) -> int:
    return int(min(1.2 * max(k, CONTRAST_RANK) + 12 + max(effort, 0) * (400 + 8 * k), 4096)) + LANES - 1 & -LANES


@inner
def _explore(walk: Any, effort: float, doors: int) -> int:
    """Fill the beam, and return its length."""
    beam = beam_for(walk.k, effort)
    mark = walk.counters[WALKS] % 255 + 1
    walk.counters[WALKS] += 1
    if mark == 1:
        for node in range(len(walk.seen)):
            walk.seen[node] = 0
    for rank in range(beam):
        walk.costs[rank], walk.nodes[rank] = np.inf, -1
    shift = query_shift(walk.query.bytes[0])
    fresh, count, hops = walk.fresh[0], _enter(walk, doors, mark, shift), 0
    kth = limit = np.inf
    while True:
        # The next node's neighbours are fetched while the last one's are estimated.
        node = _next_waiting(walk, beam, limit)
        if node < 0 and count == 0:
            break
        queued = count
        if node >= 0:
            queued = _gather(walk, walk.links.edges[node], mark, fresh, count)
            hops += 1
        _estimate(walk, shift, fresh, count)
        wanted = min(max(limit, kth), walk.costs[beam - 1])
        for start in range(0, count, 64):
            bits = _below(walk.estimates[start:], count - start, wanted)
            while bits:
                n = start + lowest_bit(bits)
                bits &= bits - 1
                _insert(walk, beam, walk.estimates[n], fresh[n])
                prefetch_row(walk.links.edges, fresh[n])
        kth = walk.costs[max(walk.k, CONTRAST_RANK) - 1]  # a walk for fewer rows stops too easily
        limit = kth + effort * reach(walk.links.nibbles.frame, walk.query, 0, kth) if kth < np.inf else np.inf
        for n in range(queued - count):
            fresh[n] = fresh[count + n]
        count = queued - count
    walk.counters[HOPS] += hops
    return beam


@inner
def _choose_finalists(walk: Any, beam: int, effort: float) -> int:
    """An estimate's error grows with the query's distance from the row, so the band past the k-th does too."""
    frame, kth = walk.links.nibbles.frame, walk.costs[walk.k - 1]
    size = reach(frame, walk.query, 0, kth)
    limit = kth + min(walk.doubt * (size if frame.products else math.sqrt(2 * size)), (max(effort, 0) + 0.01) * size)
    # The query's own row is a finalist however poorly it is linked or estimated.
    count, twin = 1 if walk.twin[0] >= 0 else 0, walk.twin[0]
    walk.finalists[0] = walk.links.rows[max(twin, 0)]
    for rank in range(beam):
        if walk.costs[rank] > limit or walk.nodes[rank] == -1:
            break
        node = walk.nodes[rank] & ~_EXPANDED
        walk.finalists[count] = walk.links.rows[node]
        count += node != twin
    for n in range(min(count, FETCHED_AHEAD)):
        prefetch_row(walk.measure.data, walk.finalists[n])
    return count


@inner
def search_graph(walk: Any, query: int, collector: Any) -> None:
    prefetch_row(walk.queries.data, query + 1)
    encode_apart(walk.links.nibbles, walk.queries, query, True, walk.space, walk.query, 0, walk.head)
    _fetch_slot(walk.links.twins, walk.query.fingerprints[0])
    beam, effort = _explore(walk, walk.effort, _DOORS), walk.effort
    own = contrast(walk.links.nibbles.frame, walk.query, 0, walk.costs[CONTRAST_RANK - 1])
    boost = (walk.links.usual_contrast / own) ** 4
    if boost > 1:
        effort = boosted(effort, min(_LEAST_BOOST * boost, MOST_BOOST))
        beam = _explore(walk, effort, MOST_DOORS)
    count = _choose_finalists(walk, beam, effort)
    offer_measured(walk.measure, query, walk.finalists, count, collector)
    walk.counters[MEASURED] += count
