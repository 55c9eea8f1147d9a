"""Searches rows that lie in Annoy's item nodes, and reports distances as Annoy does."""

import math
from typing import Any, NamedTuple

import numpy as np

from nearbound.collectors import offer_all, sort_line
from nearbound.methods.forest.nodes import LANES, Layout, prefetch_words
from nearbound.methods.forest.search import DAMAGED, Search, bound_found, gather, keep_likely, nearest_of
from nearbound.methods.forest.space import BITS, DIRECTIONS, PRODUCTS
from nearbound.runtime.jit import inner
from nearbound.runtime.lanes import F32, I64, Code, Pointer, Value, Variable, emitted
from nearbound.stores.values import Measure, measure_rows, widen

BLOCK = 16  # items that are measured together
NO_ITEM = -1
_AHEAD = 6  # items


class Ruler(NamedTuple):
    """The library's distance routine wants rows side by side, so a few items at a time are copied to `block`."""

    geometry: int
    layout: Layout
    items: np.ndarray  # int32: the words of the item nodes
    measure: Measure  # from `query` to the rows of `block`
    query: np.ndarray  # int32 words, with LANES more behind them for what copying spills
    block: np.ndarray  # (BLOCK + LANES, words) int32; the last rows take what copying spills
    places: np.ndarray  # (BLOCK,) int32: 0, 1, 2, ...


class ItemSearch(NamedTuple):
    search: Search
    ruler: Ruler
    request: np.ndarray  # (3,) int32: Annoy's n and search_k, and the item that is the query or NO_ITEM
    ids: np.ndarray  # (BLOCK,) int32: those of the items in the ruler's block


@emitted()
def _copy(code: Code, source: Pointer, start: Value, count: Value, out: Pointer) -> None:
    with code.loop(0, count, LANES) as at:
        (out + at).store((source + (start + at)).load(LANES, count - at))


@emitted()
def _count_differences(code: Code, search: Any, items: Pointer, count: Value) -> None:
    """Bits are their own codes: fill both `bounds` with each distance, or with NaN for a gap."""
    layout = search.trees.layout
    with code.loop(0, count) as n:
        node, later = (items + search.found[(n + lead).at_most(count - 1)].to(I64) * layout.stride for lead in (0, 24))
        later.prefetch()
        (later + (layout.stride - 1)).prefetch()
        total = Variable(code.constant(0))
        with code.loop(0, layout.width, 2) as at:
            differing = (node + (layout.normal + at)).view(I64)[0] ^ (search.point + at).view(I64)[0]
            total.value += differing.apply("ctpop")
        search.bounds.row(0)[n] = search.bounds.row(1)[n] = node[0].equals(1).choose(total.value.to(F32), np.nan)


@inner
def _reported(geometry: int, distance: float) -> Any:
    value = math.sqrt(2 * distance) if geometry == DIRECTIONS else 0 - distance if geometry == PRODUCTS else distance
    return np.float64(np.float32(value))


@inner
def _copy_item(ruler: Any, item: int, out: Any) -> None:
    _copy(ruler.items, item * ruler.layout.stride + ruler.layout.normal, ruler.layout.width, out)


@inner
def measure_pair(state: Any) -> float:
    """`state` is a ruler and two items. NaN if it lacks one, as when another thread has loaded a smaller file."""
    ruler, pair = state
    if max(pair[0], pair[1]) * ruler.layout.stride >= len(ruler.items):
        return np.nan
    _copy_item(ruler, pair[0], ruler.query)
    _copy_item(ruler, pair[1], ruler.block[0])
    widen(ruler.measure.queries, 0, ruler.measure.widened)
    measure_rows(ruler.measure, 1, ruler.places, 1)
    return _reported(ruler.geometry, ruler.measure.distances[0, 0])


@inner
def _offer_items(state: Any, count: int, collector: Any) -> None:
    search, ruler, _, ids = state
    layout, items, distances, filled = ruler.layout, ruler.items, ruler.measure.distances[0], 0
    widen(ruler.measure.queries, 0, ruler.measure.widened)
    for n in range(-_AHEAD, count):
        prefetch_words(items, search.found[min(n + _AHEAD, count - 1)] * layout.stride, layout.stride)
        if n < 0:
            continue
        item = search.found[n]
        _copy_item(ruler, item, ruler.block[filled])
        ids[filled] = item
        filled += items[item * layout.stride] == 1  # the others are gaps
        if filled == BLOCK or (filled and n == count - 1):
            measure_rows(ruler.measure, 1, ruler.places, filled)
            for place in range(filled):
                distances[place] = np.inf if np.isnan(distances[place]) else distances[place]
            offer_all(collector, 0, ids, distances, filled)
            filled = 0


@inner
def search_items(state: Any) -> int:
    """Leave the nearest items in `search.best`, in order, and return how many; or DAMAGED."""
    search, ruler, wanted, budget = state.search, state.ruler, np.int64(state.request[0]), np.int64(state.request[1])
    if budget == -1:
        budget = wanted * len(search.trees.roots)
    if state.request[2] != NO_ITEM:
        _copy_item(ruler, state.request[2], ruler.query)
    if ruler.geometry == BITS:
        _copy(ruler.query, 0, len(ruler.query), search.point.view(np.int32))
    count = gather(search, 0, budget if budget >= 0 else 2**62, 0)
    if count == DAMAGED or count == 0 or wanted == 0:
        return min(count, 0)
    k = count if wanted < 0 else min(wanted, count)
    if ruler.geometry == BITS:
        _count_differences(search, ruler.items, count)
    if ruler.geometry == BITS or bound_found(search, count, k):
        count = keep_likely(search, count, k)
    collector = nearest_of(search, k)
    _offer_items(state, count, collector)
    count, distances = collector.counts[0], collector.distances[0]
    sort_line(distances, collector.rows[0], count)
    for place in range(count):
        distances[place] = _reported(ruler.geometry, distances[place])
    return count
