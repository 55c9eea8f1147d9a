"""Under a tight limit, a row can be wanted only if it has one of the query's rarer columns.

The long lists are then dropped, and the rows in the short ones are measured directly. That takes no pass over
all rows, so a search for near-duplicates costs far less than the size of the index.
"""

from typing import Any

import numpy as np

from nearbound.collectors import offer, threshold
from nearbound.methods.inverted.keys import ANGLE, key_limit
from nearbound.runtime.jit import inner
from nearbound.runtime.lanes import Code, Value, emitted
from nearbound.stores.sparse.measure import measure_sparse

BATCH = 24  # rows that are measured before the limit is looked at again
_NO_ROW = 2**31


@emitted()
def prefetch_start(code: Code, rows: Any, row: Value) -> None:
    (rows.starts + row).prefetch()


@inner
def offer_picks(measure: Any, picks: Any, count: int, collector: Any, query: int) -> None:
    measure_sparse(measure, picks, count)
    for place in range(count):
        if measure.distances[place, 0] <= threshold(collector, query):
            offer(collector, query, np.int64(picks[place]), measure.distances[place, 0])


@inner
def choose_short_lists(space: Any, lists: int, strips: int, spare: float, row_work: float, rival: float) -> Any:
    """Drop the longest lists that the `spare` weight allows, and write the others' numbers to `space.kept`.

    Returns how many are kept, or -1 if following them would be more than the `rival` work of a pass without its
    lists; and the sum of the squared weights that were dropped.
    """
    dropped, longest, kept = 0.0, 0, 0
    for n in range(strips):
        dropped += max(np.float64(space.strip_weights[n]), 0.0) ** 2
    if dropped >= spare:
        return -1, dropped
    for n in range(lists):
        length = space.cursors[n, 1] - space.cursors[n, 0]
        rival, longest = rival + length, max(longest, length)
    work = 0.0
    while longest and work < rival:  # a class of lengths at a time, in place of a sort
        for n in range(lists):
            length = space.cursors[n, 1] - space.cursors[n, 0]
            if longest >> 1 < length <= longest:
                weight = max(np.float64(space.list_weights[n]), 0.0) ** 2
                if dropped + weight < spare:
                    dropped += weight
                else:
                    space.kept[kept], kept = n, kept + 1
                    work += length * (row_work + 2 * kept)
        longest >>= 1
    return kept if work < rival else -1, dropped


@inner
def follow_short_lists(search: Any, query: int, square: float, kept: int, dropped: float, collector: Any) -> int:
    """Merge what is left of the kept lists, and measure the rows that can be wanted. Returns how many."""
    postings, rule, allowed, measure, space = search
    row, count, measured, need = -1, 0, 0, -np.inf
    while row != _NO_ROW:
        score, covered, following = 0.0, 0.0, _NO_ROW
        for n in space.kept[:kept]:
            at, stop = space.cursors[n, 0], space.cursors[n, 1]
            if at < stop and postings.entries[at, 0] == row:
                size = np.float64(np.int32(postings.entries[at, 1]).view(np.float32))
                score, covered, at = score + size * space.list_weights[n], covered + size * size, at + 1
                space.cursors[n, 0] = at
            if at < stop:
                following = min(following, postings.entries[at, 0])
        is_hopeful = row >= 0 and score + np.sqrt(dropped * max(1.00001 - covered, 0.0)) >= need
        if is_hopeful and allowed[row >> 3] >> (row & 7) & 1:
            space.picks[count], count = row, count + 1
            prefetch_start(measure.rows, row)
        if count == BATCH or row < 0 or following == _NO_ROW:
            offer_picks(measure, space.picks, count, collector, query)
            measured, count = measured + count, 0
            if rule.form <= ANGLE:
                need = -key_limit(rule, postings.sizes, square, threshold(collector, query))
        row = following
    return measured
