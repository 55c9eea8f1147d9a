"""Planners for the rows that a filter matches. Each costs more to make than the last, and searches faster."""

from dataclasses import replace

import numpy as np

from nearbound.methods.base import rerank_work
from nearbound.methods.lists import Lists
from nearbound.methods.partitions import Partitions
from nearbound.methods.plain import PlainScan
from nearbound.methods.planner import Planner
from nearbound.methods.scan import Scan
from nearbound.stores.codes import padded_to_groups, rearranged

_FEWEST_ENCODED = 64
_FEWEST_QUERIES = 200
_MOST_COPIED = 2**28  # bytes of codes; more stay in their file, which may be larger than memory, with the rest hidden


def in_place(whole: Planner, rows: np.ndarray) -> Planner:
    """An exact search that needs next to no preparation: the rows' own values, or all codes with the rest hidden."""
    exact = whole.exact
    if isinstance(exact, Scan) and rerank_work(exact.values, exact.metric, len(rows)) > exact.time_for(1):
        return Planner(exact.only(_mask(rows, len(exact.values))))
    return Planner(PlainScan(exact.values, exact.metric, rows))


def _mask(rows: np.ndarray, count: int) -> np.ndarray:
    allowed = np.zeros(count, bool)
    allowed[rows] = True
    return allowed


def _is_uneven(matching: np.ndarray, sizes: np.ndarray) -> bool:
    """Whether the matching rows vary from list to list far more than a random choice of rows would."""
    share = matching.sum() / sizes.sum()
    return bool(((matching - share * sizes) ** 2).sum() > 3 * share * (1 - share) * sizes.sum())


def gathering_work(whole: Planner, count: int) -> float:
    """The work of `gathered` for this many rows; infinite where it would gain nothing."""
    exact = whole.exact
    if not whole.approximate and (isinstance(exact, PlainScan) or count < _FEWEST_ENCODED):
        return np.inf
    return 2e5 + 8 * len(exact.values) + count * (100 + exact.values.dim)


def gathered(whole: Planner, rows: np.ndarray, threads: int) -> Planner:
    """Codes of just these rows, side by side. Where they are many, also their partitions, not yet calibrated.

    Calibration will use rows that the filter leaves out. Where the matching rows form clusters, recall
    differs widely with the side that a query comes from, so only a third of the usual misses are allowed.
    """
    exact, allowed = whole.exact, _mask(rows, len(whole.exact.values))
    plain, samples = PlainScan(exact.values, exact.metric, rows), whole.spare_rows[~allowed[whole.spare_rows]]
    copies = not exact.values.damage or len(rows) * (exact.values.dim + 40) <= _MOST_COPIED
    lists = None
    if whole.approximate and len(samples) >= _FEWEST_QUERIES and len(rows) >= 8 * len(whole.approximate[0].lists.sizes):
        lists = (old := whole.approximate[0].lists).only(allowed)
        caution = 3.0 if _is_uneven(lists.sizes, old.sizes) else 1.0
        if copies:
            labels = np.repeat(np.arange(len(old.sizes)), lists.sizes)
            lists = Lists.of(old.centres, old.usual_contrast, labels, old.rows[lists.allowed], aligned=True)
    narrowed: Scan | PlainScan = plain
    if not copies:
        narrowed = exact.only(allowed)
    elif isinstance(exact, Scan) and len(rows) >= _FEWEST_ENCODED:
        stored = exact.codes.rows
        order = lists.rows if lists else padded_to_groups(stored[allowed[stored] & (stored >= 0)])
        if exact.metric.uses_norms:  # whose bound follows the order too
            exact.values.require_intact(rows)
            narrowed = Scan.over(plain, exact.codes.frame, order, lists, threads)
        else:
            narrowed = Scan(plain, rearranged([exact.codes], len(allowed), order, threads), exact.bound, lists)
    if lists is None:
        return Planner(narrowed)
    return replace(
        whole,
        exact=narrowed,
        approximate=(Partitions(narrowed, lists),),
        curves={},
        spare_rows=samples,
        caution=caution,
    )
