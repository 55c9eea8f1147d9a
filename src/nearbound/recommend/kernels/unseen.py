"""Searches with rows hidden from each query by itself.

In the certified scan a hidden row is dropped before it reaches the shortlist, so it neither tightens the limit nor
costs a true distance.
"""

from typing import Any

import numpy as np

from nearbound.collectors import offer_all, sort_line
from nearbound.methods.shortlist import settle_all, sift
from nearbound.runtime.instructions import GROUP
from nearbound.runtime.jit import kernel


@kernel
def mark_hidden(starts: Any, rows: Any, places: Any, hidden: Any) -> None:
    """Set a bit in the (groups, queries) masks for each row of each query's list."""
    for query in range(len(starts) - 1):
        for entry in range(starts[query], starts[query + 1]):
            place = places[rows[entry]]
            hidden[place // GROUP, query] |= 1 << place % GROUP


@kernel
def scan_unhidden(scan: Any, members: Any, spans: Any, hidden: Any, collector: Any) -> None:
    """Leave each query's nearest rows in order in the collector, whose lines need not be full."""
    for span in range(len(spans)):
        sift(scan, members, spans[span, 0], spans[span, 1], collector, hidden)
    settle_all(scan, collector)
    for line in range(len(members)):
        sort_line(collector.distances[line], collector.rows[line], collector.counts[line])


@kernel
def keep_unhidden(distances: Any, numbers: Any, starts: Any, rows: Any, collector: Any) -> None:
    """The same from all the distances. No limit admits NaN."""
    for query in range(len(distances)):
        for entry in range(starts[query], starts[query + 1]):
            distances[query, rows[entry]] = np.nan
        offer_all(collector, query, numbers, distances[query], len(numbers))
        sort_line(collector.distances[query], collector.rows[query], collector.counts[query])
