"""Best-first walks over the graph.

It stops when the best node not yet expanded is more than `effort` farther than the k-th best, in
proportion to that one's distance; a negative effort stops it before that. Hard queries therefore walk
longer than easy ones. A query whose neighbours barely stand out from the other rows, as happens when
it is unlike them, is the hardest kind, and walks a second time with more effort.

A batch keeps a few walks going, each in its own *lane*. They take steps in turn, so that what one has asked
of memory arrives while the others work.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearbound.methods.kmeans import cheapest
from nearbound.methods.plain import FETCHED_AHEAD, offer_measured
from nearbound.methods.routing import contrast, reach
from nearbound.runtime.instructions import GROUP, has_wide_registers
from nearbound.runtime.jit import inner
from nearbound.runtime.lanes import (
    F32,
    I8,
    I32,
    I64,
    Code,
    Pointer,
    Value,
    Variable,
    emitted,
    lowest_bit,
    prefetch,
    prefetch_row,
)
from nearbound.stores.nibbles import encode_apart, estimate, fetch_codes, query_shift

_DOORS, MOST_DOORS = 2, 8  # hubs of each tier that a first and a second walk pass through
CONTRAST_RANK = 10
_LEAST_BOOST, MOST_BOOST = 2.0, 12.0
FIRST_ROWS = 8  # that a fine hub leads to
_EXPANDED = -(2**31)
HOPS, ESTIMATES, MEASURED, SHORT = range(4)
_IDLE, _STARTING, _AT_COARSE_HUBS, _AT_FINE_HUBS, _AT_ROWS, _MEASURING = range(6)
PROGRESS = np.dtype(
    [
        ("stage", "i8"),
        ("query", "i8"),
        ("doors", "i8"),
        ("mark", "i8"),  # what this walk writes in `seen`
        ("beam", "i8"),  # the places of `costs` and `nodes` that it uses
        ("count", "i8"),  # of `fresh` nodes
        ("next", "i8"),  # the node to expand, or -1
        ("twin", "i8"),  # a node with the query's own values, or -1
        ("effort", "f8"),
        ("limit", "f8"),  # the cost past which no node is expanded
        ("shift", "f4"),  # the query's
    ],
    align=True,
)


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
    doubt: float  # how far past the k-th estimate a row is still worth its true distance; see `_choose_finalists`
    progress: np.ndarray  # (lanes,) PROGRESS
    costs: np.ndarray  # (lanes, beam) float32: the best estimates, in order
    nodes: np.ndarray  # (lanes, beam) int32: their nodes, with the sign bit set once expanded
    seen: np.ndarray  # (lanes, nodes) uint8: the mark of the last walk that met each
    fresh: np.ndarray  # (lanes, room) int32: nodes to estimate next, and at last the rows to measure
    estimates: np.ndarray  # (room,) float32
    doors: np.ndarray  # (MOST_DOORS,) int32
    query: Any  # Encoded, of each lane's query
    heads: np.ndarray  # (lanes, GROUP) float32
    queries: Any  # Rows
    space: Any
    measure: Any
    counters: np.ndarray  # int64, indexed by HOPS, ESTIMATES, MEASURED and SHORT (queries left with too few rows)


@emitted(types.UniTuple(types.int64, 2))
def _hashed(code: Code, twins: Pointer, fingerprint: Value) -> tuple[Value, Value]:
    """The first slot to try, and the bits that an entry for this fingerprint begins with."""
    mixed = (fingerprint.view(I64) ^ (fingerprint.view(I64) >> 29)) * 0x61C8864680B583EB
    return ((mixed >> 32) * twins.shape[0]) >> 32, (mixed >> 1) & 0x7FFFFFFF


@inner
def twin_slot(twins: Any, fingerprint: float) -> tuple[int, int]:
    """The slot that holds this fingerprint's node, or the free one where it would go; and its entry's high bits."""
    slot, bits = _hashed(twins, fingerprint)
    while twins[slot] >= 0 and twins[slot] >> 32 != bits:
        slot = slot + 1 if slot + 1 < len(twins) else 0
    return slot, bits << 32


@emitted()
def _insert_better(code: Code, walk: Any, lane: Value, beam: Value, count: Value, wanted: Value) -> None:
    """Put the fresh nodes whose estimates are below `wanted` in their places in the beam."""
    all_costs, all_nodes = walk.costs.row(lane), walk.nodes.row(lane)
    with code.loop(0, count, 64) as start:
        real = code.counting(I32, 64) < (count - start).to(I32)
        bits = Variable((((walk.estimates + start).load(64) < wanted.to(F32)) & real).mask())
        with code.loop(0, bits.value.apply("ctpop")):
            place = start + bits.value.lowest_bit()
            bits.value &= bits.value - 1
            cost, node = walk.estimates[place], walk.fresh.row(lane)[place]
            # A lone walk has nothing to do while it waits for edges, so it fetches all that it may want.
            with code.when(walk.costs.shape[0].equals(1)), code.loop(0, walk.links.edges.shape[1], GROUP) as at:
                (walk.links.edges.row(node) + at).prefetch()
            costs_before = Variable(code.constant(-np.inf, F32, GROUP))
            nodes_before = Variable(code.constant(0, I32, GROUP))
            with code.loop(0, beam, GROUP) as at:
                costs, nodes = (all_costs + at).load(GROUP), (all_nodes + at).load(GROUP)
                earlier, moved = costs.shifted_after(costs_before.value), nodes.shifted_after(nodes_before.value)
                # Not a choice, which would become a masked store, and that stalls the next insertion's load.
                changes = (earlier > cost).choose(moved, node) ^ nodes
                (all_nodes + at).store(nodes ^ (changes & (0 - (costs > cost).to(I32))))
                (all_costs + at).store((costs < earlier.at_least(cost)).choose(costs, earlier.at_least(cost)))
                costs_before.value, nodes_before.value = costs, nodes


@emitted(types.int64)
def _waiting(code: Code, nodes: Pointer, start: Value) -> Value:
    return ((nodes + start).load(GROUP) >= 0).mask()


@emitted(types.int64)
def _gather(code: Code, walk: Any, lane: Value, mark: Value, node: Value, degree: Value, count: Value) -> Value:
    """Append those of a node's first edges, a multiple of 8, that this walk has not met. Returns the new count."""
    edges, seen, fresh, total = walk.links.edges.row(node), walk.seen.row(lane), walk.fresh.row(lane), Variable(count)
    stamp = mark.to(I8).to(I32)
    with code.loop(0, degree, 8) as at:
        marks = [seen + edges[at + n].to(I64, signed=False) for n in range(8)]
        olds = [place.load().to(I32) for place in marks]
        for place in marks:
            place.store(mark.to(I8))
        if has_wide_registers():
            new = code.vector(olds).differs(stamp)
            (fresh + total.value).store((edges + at).load(8).compress(new))
            total.value += new.mask().apply("ctpop")
        else:
            for n, old in enumerate(olds):
                fresh[total.value] = edges[at + n]
                total.value += old.differs(stamp).to(I64)
    return total.value


@inner
def _next_waiting(walk: Any, lane: int, beam: int, limit: float) -> int:
    """The best node within the limit that is not yet expanded, which it now is; or -1."""
    nodes = walk.nodes[lane]
    for start in range(0, beam, GROUP):
        bits = _waiting(nodes, start)
        if bits:
            rank = np.uint64(start + lowest_bit(bits))
            if walk.costs[lane, rank] > limit:
                break
            node = nodes[rank]
            nodes[rank] = node | _EXPANDED
            prefetch_row(walk.links.edges, node)
            prefetch(walk.links.rows, node)
            if bits & bits - 1:  # the likely one after it
                prefetch_row(walk.links.edges, nodes[np.uint64(start + lowest_bit(bits & bits - 1))])
            return node
    return -1


@inner
def boosted(effort: float, boost: float) -> float:
    return max(effort + min(0.03, 2 * effort), 0.003) * boost  # the addition makes a boost count at low efforts too


@inner
def beam_for(k: int, effort: float) -> int:
    return int(min(1.2 * max(k, CONTRAST_RANK) + 12 + max(effort, 0) * (400 + 8 * k), 4096)) + GROUP - 1 & -GROUP


@inner
def _start(walk: Any, lane: int, now: Any) -> None:
    now.beam, now.mark, now.next, now.limit = beam_for(walk.k, now.effort), now.mark % 255 + 1, -1, np.inf
    if now.mark == 1:
        for node in range(walk.seen.shape[1]):
            walk.seen[lane, node] = 0
    for rank in range(now.beam):
        walk.costs[lane, rank], walk.nodes[lane, rank] = np.inf, -1
    for n in range(len(walk.links.entries)):
        walk.fresh[lane, n] = walk.links.entries[n]
    now.stage, now.count = _AT_COARSE_HUBS, len(walk.links.entries)


@inner
def _descend(walk: Any, lane: int, now: Any) -> None:
    """Go from the best of the hubs just estimated to the nodes below them, and at last to any twin of the query."""
    links, doors, count = walk.links, min(now.doors, now.count), 0
    for n in range(now.count, now.count + GROUP):
        walk.estimates[n] = np.inf
    for door in range(doors):
        best = cheapest(walk.estimates[: now.count])
        walk.estimates[best], walk.doors[door] = np.inf, walk.fresh[lane, best]
        prefetch_row(links.edges, walk.doors[door])
    now.stage += 1
    for door in range(doors):
        degree = FIRST_ROWS if now.stage == _AT_ROWS else links.edges.shape[1]
        walk.seen[lane, walk.doors[door]] = now.mark  # its unused edges lead to itself
        count = _gather(walk, lane, now.mark, walk.doors[door], degree, count)
    if now.stage == _AT_ROWS:
        entry = links.twins[twin_slot(links.twins, walk.query.fingerprints[lane])[0]]
        twin = entry & 0x7FFFFFFF
        now.twin = twin if entry >= 0 and not np.isnan(links.nibbles.terms[twin, 1]) else -1
        if now.twin >= 0 and walk.seen[lane, twin] != now.mark:
            walk.fresh[lane, count], walk.seen[lane, twin] = twin, now.mark
            count += 1
    fetch_codes(links.nibbles, walk.fresh[lane], 0, count)
    now.count = count


@inner
def _step(walk: Any, lane: int, now: Any) -> bool:
    """Estimate the fresh nodes, and meanwhile fetch the next node's neighbours. Returns whether the walk goes on."""
    nibbles, fresh, count, queued = walk.links.nibbles, walk.fresh[lane], now.count, now.count
    if now.next >= 0:
        queued = _gather(walk, lane, now.mark, now.next, walk.links.edges.shape[1], count)
        walk.counters[HOPS] += 1
    query, scale = walk.query.bytes[lane], walk.query.scales[lane, 0]
    estimate(nibbles, query, scale, now.shift, walk.heads[lane], fresh, count, queued, walk.estimates)
    walk.counters[ESTIMATES] += count
    if now.stage != _AT_ROWS:
        _descend(walk, lane, now)
        return True
    costs, rank = walk.costs[lane], max(walk.k, CONTRAST_RANK) - 1  # a walk for fewer rows stops too easily
    _insert_better(walk, lane, now.beam, count, min(max(now.limit, costs[rank]), costs[now.beam - 1]))
    kth = costs[rank]
    now.limit = kth + now.effort * reach(nibbles.frame, walk.query, lane, kth) if kth < np.inf else np.inf
    _move_to_front(fresh, count, walk.links.edges.shape[1])
    now.count, now.next = queued - count, _next_waiting(walk, lane, now.beam, now.limit)
    return now.count > 0 or now.next >= 0


@emitted()
def _move_to_front(code: Code, nodes: Pointer, start: Value, count: Value) -> None:
    with code.loop(0, count, GROUP) as at:
        (nodes + at).store((nodes + start + at).load(GROUP))


@inner
def _choose_finalists(walk: Any, lane: int, now: Any) -> None:
    """An estimate's error grows with the query's distance from the row, so the band past the k-th does too."""
    frame, costs, nodes, finalists = walk.links.nibbles.frame, walk.costs[lane], walk.nodes[lane], walk.fresh[lane]
    size = reach(frame, walk.query, lane, costs[walk.k - 1])
    band = min(walk.doubt * (size if frame.products else math.sqrt(2 * size)), (max(now.effort, 0) + 0.03) * size)
    # The query's own row is a finalist however poorly it is linked or estimated.
    count = 1 if now.twin >= 0 else 0
    finalists[0] = walk.links.rows[max(now.twin, 0)]
    for rank in range(now.beam):
        if costs[rank] > costs[walk.k - 1] + band or nodes[rank] == -1:
            break
        node = nodes[rank] & ~_EXPANDED
        finalists[count] = walk.links.rows[node]
        count += node != now.twin
    for n in range(min(count, FETCHED_AHEAD)):
        prefetch_row(walk.measure.data, finalists[n])
    now.stage, now.count = _MEASURING, count


@inner
def search_graph(walk: Any, collector: Any) -> None:
    total, begun, done, lane = len(collector.counts), 0, 0, 0
    while done < total:
        lane = lane + 1 if lane + 1 < len(walk.progress) else 0
        now = walk.progress[lane]
        if now.stage == _MEASURING:
            offer_measured(walk.measure, now.query, walk.fresh[lane], now.count, collector)
            walk.counters[MEASURED] += now.count
            walk.counters[SHORT] += collector.counts[now.query] < walk.k
            now.stage, done = _IDLE, done + 1
        if now.stage == _IDLE:
            if begun == total:
                continue
            encode_apart(walk.links.nibbles, walk.queries, begun, True, walk.space, walk.query, lane, walk.heads[lane])
            prefetch(walk.links.twins, _hashed(walk.links.twins, walk.query.fingerprints[lane])[0])
            prefetch_row(walk.queries.data, begun + 1)
            now.stage, now.query, now.effort, now.doors, begun = _STARTING, begun, walk.effort, _DOORS, begun + 1
            now.shift = query_shift(walk.query.bytes[lane])
        if now.stage == _STARTING:
            _start(walk, lane, now)
        if _step(walk, lane, now):
            continue
        own = contrast(walk.links.nibbles.frame, walk.query, lane, walk.costs[lane, CONTRAST_RANK - 1])
        boost = (walk.links.usual_contrast / own) ** 4
        if boost > 1 and now.doors == _DOORS:
            now.stage, now.doors = _STARTING, MOST_DOORS
            now.effort = boosted(now.effort, min(_LEAST_BOOST * boost, MOST_BOOST))
        else:
            _choose_finalists(walk, lane, now)
