"""The certified scan, with rows hidden from each query by itself.

A hidden row is dropped before it reaches the shortlist, so it neither tightens the limit nor costs a true distance.
"""

from typing import Any

import numpy as np

from nearbound.collectors import sort_line
from nearbound.methods.shortlist import admit_rows, settle_all
from nearbound.runtime.instructions import GROUP
from nearbound.runtime.jit import kernel
from nearbound.runtime.lanes import I16, Code, Pointer, Value, emitted
from nearbound.stores.tile import MOST_MEMBERS, score_column, score_level


@kernel
def mark_hidden(starts: Any, rows: Any, places: Any, hidden: Any) -> None:
    """Set a bit in the (groups, queries) masks for each row of each query's list."""
    for query in range(len(starts) - 1):
        for entry in range(starts[query], starts[query + 1]):
            place = places[rows[entry]]
            hidden[place // GROUP, query] |= 1 << place % GROUP


@emitted()
def _hide(code: Code, costs: Pointer, mask: Value) -> None:
    bits = code.constant(1, I16, GROUP) << code.counting(I16, GROUP)
    costs.store((bits & mask).equals(0).choose(costs.load(GROUP), np.nan))  # no limit admits NaN


@kernel
def scan_unhidden(scan: Any, members: Any, spans: Any, hidden: Any, collector: Any) -> None:
    """Leave each query's nearest rows in order in the collector, whose lines need not be full. For plain costs only."""
    codes, _, queries, shortlist, hits, _ = scan
    for span in range(len(spans)):
        for start in range(0, len(members), MOST_MEMBERS):
            some, group, last = members[start : start + MOST_MEMBERS], spans[span, 0], spans[span, 1]
            while group < last:
                for slot in range(score_column(codes, queries, some, group, last, shortlist.cost_limits, hits)):
                    level = 1
                    while hits.counts[slot] and level < len(codes.scales):
                        score_level(codes, queries, level, group, shortlist.cost_limits, hits, slot)
                        level += 1
                    for hit in range(hits.counts[slot]):
                        query = np.int64(hits.queries[slot, hit])
                        _hide(hits.costs[slot, hit], hidden[group, query])
                        admit_rows(scan, query, group, hits.costs[slot, hit], collector)
                    group += 1
    settle_all(scan, collector)
    for line in range(len(members)):
        sort_line(collector.distances[line], collector.rows[line], collector.counts[line])
