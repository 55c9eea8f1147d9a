"""Neighbours of stored rows, without the rows themselves."""

import numpy as np

from nearbound.index.neighbors import drop_own
from nearbound.index.searchers import Found
from nearbound.index.snapshot import Snapshot, View
from nearbound.methods.batches import require_room
from nearbound.runtime.progress import report, reporting

VALUES_AT_ONCE = 2**23  # of stored rows that are copied out as queries
_FEWEST_ORDERED = 4096  # queries


def recall_of_stored(recall: float) -> float:
    """What to aim for when stored rows are the queries. Each drew its centre towards itself, and so looks easy."""
    return 1 - 0.65 * (1 - recall)


def _locality_order(state: Snapshot, rows: np.ndarray) -> np.ndarray:
    """An order for these rows as queries that keeps similar ones together, so that they share what they read."""
    stored = state.segments[0].whole.planner.locality() if len(rows) > _FEWEST_ORDERED else None
    if stored is None:
        return np.arange(len(rows))
    places = np.arange(state.firsts[-1])
    places[stored] = np.arange(len(stored))
    return np.argsort(places[rows])


def similar_rows(state: Snapshot, view: View, own: np.ndarray, k: int, recall: float, threads: int) -> Found:
    require_room(len(own) * min(k, view.count))
    recall, wide, step = recall_of_stored(recall), min(k + 1, view.count), max(1, VALUES_AT_ONCE // state.row_length)
    if 0 < len(own) <= min(step, _FEWEST_ORDERED):
        queries = state.values_at(own)
        is_lone = wide and len(own) == 1 and not (state.is_sparse or queries.packed)
        if is_lone and (found := view.one(queries.array[0], wide, recall, threads)):
            return drop_own(found[0][None], found[1][None], own, k)
        return drop_own(*view.nearest(queries, wide, recall, threads), own, k)
    order = _locality_order(state, own)
    rows, distances = np.empty((len(own), wide), np.int64), np.empty((len(own), wide))
    for start in range(0, len(own), step):
        some = order[start : start + step]
        with reporting(None, unless=len(own) <= step):
            rows[some], distances[some] = view.nearest(state.values_at(own[some]), wide, recall, threads)
        report("Searching", start + len(some), len(own))
    return drop_own(rows, distances, own, k)
