"""Groups of near-duplicates, and finding them among vectors.

Rows are taken in stored order. A row stays unless it is close enough to an earlier one that stays, and then it
joins the first such row. So nothing is dropped for being like a row that is itself dropped.
"""

import math
from collections.abc import Iterator
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from nearbound.index.lazy import lazy
from nearbound.index.snapshot import Snapshot
from nearbound.methods.matches import Matches
from nearbound.metrics.base import Metric
from nearbound.runtime.progress import report, reporting

if TYPE_CHECKING:
    import pyarrow

DEFAULT_SIMILARITY = 0.9
_SHARE_METRICS = ("cosine", "angular", "hamming", "jaccard")  # whose similarity is 1 - distance
_MOST_MATCHES = 2**25  # in one search, were all rows alike


class Duplicates:
    """Groups of near-duplicates. It is a sequence of `groups`.

    Attributes:
        kept: The ids that stay, in stored order, with those that have no duplicate.
        dropped: The other ids, in stored order.
        originals: For each dropped id, the kept one that it duplicates.
        distances, similarities: Between each dropped row and its original.
    """

    def __init__(
        self, ids: np.ndarray, originals: np.ndarray, distances: np.ndarray, metric: Metric, similarities: Any = None
    ) -> None:
        """`originals` holds, for each row, its own position or that of the row that it duplicates."""
        copies = originals != np.arange(len(ids))
        similarities = metric.similarity(distances) if similarities is None else similarities
        self._ids, self._originals = ids, originals
        self._closeness = ("similarity", similarities) if metric.name in _SHARE_METRICS else ("distance", distances)
        self.kept, self.dropped, self.originals = ids[~copies], ids[copies], ids[originals[copies]]
        self.distances, self.similarities = distances[copies], similarities[copies]

    @lazy
    def _members(self) -> tuple[np.ndarray, np.ndarray]:
        """The positions of all rows in groups, group by group, and which of them lead one."""
        rows = np.flatnonzero(np.bincount(self._originals)[self._originals] > 1)
        rows = rows[np.argsort(self._originals[rows], kind="stable")]
        return rows, self._originals[rows] == rows

    @lazy
    def groups(self) -> list[np.ndarray]:
        """The ids of each group of two or more. The first stays, and all others are close enough to it."""
        rows, leads = self._members
        return np.split(self._ids[rows], np.flatnonzero(leads))[1:]

    def __len__(self) -> int:
        return int(self._members[1].sum())

    def __getitem__(self, group: Any) -> Any:
        return self.groups[group]

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(self.groups)

    def __repr__(self) -> str:
        return f"<nearbound.Duplicates: {len(self):,} groups, {len(self.dropped):,} of {len(self._ids):,} rows dropped>"

    def to_table(self) -> "pyarrow.Table":
        """A row for each member: its group from 1, its id, whether it is kept, and how close it is to the kept one."""
        import pyarrow

        (rows, leads), (name, values) = self._members, self._closeness
        ids = pyarrow.array(self._ids[rows], pyarrow.large_string() if self._ids.dtype == object else None)
        return pyarrow.table(
            {"group": leads.cumsum(), "id": ids, "kept": leads, name: pyarrow.array(values[rows], mask=leads)}
        )


def checked_similarity(given: Any, least: float = 0) -> float:
    if given is None:
        return DEFAULT_SIMILARITY
    if isinstance(given, bool) or not isinstance(given, Real) or not least < float(given) <= 1:
        raise ValueError(f"min_similarity must be above {least:g} and at most 1, such as 0.9, not {given!r}.")
    return float(given)


def duplicate_radius(metric: Metric, min_similarity: Any, max_distance: Any) -> float:
    if max_distance is None:
        if metric.name not in _SHARE_METRICS:
            raise ValueError(f"Under {metric.name}, duplicates need max_distance, as a similarity has no fixed scale.")
        return 1 - checked_similarity(min_similarity)
    if min_similarity is not None:
        raise ValueError("Give min_similarity or max_distance, not both.")
    if isinstance(max_distance, bool) or not isinstance(max_distance, Real) or not math.isfinite(max_distance):
        raise ValueError(f"max_distance must be a finite number, not {max_distance!r}.")
    return float(max_distance)


def _claims(rows: np.ndarray, found: Matches) -> np.ndarray:
    """The places of the matches that drop a row: the first for each, from a row that is not dropped itself."""
    places: dict[int, int] = {}
    starts, others = found.starts.tolist(), found.rows.data
    for row, start, stop in zip(rows.tolist(), starts, starts[1:], strict=False):
        if start < stop and row not in places:
            for place in range(start, stop):
                places.setdefault(others[place], place)
    return np.fromiter(places.values(), np.int64, len(places))


def originals_within(state: Snapshot, radius: float, recall: float, threads: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's original, and its distance from that. A removed row is its own."""
    originals, distances, live = np.arange(state.firsts[-1]), np.zeros(state.firsts[-1]), state.live_rows()
    # Dropped rows are not searched for, so a thousand copies of one row do not make a million matches.
    step = min(max(_MOST_MATCHES // max(len(live), 1), 96), 2048)
    for start in range(0, len(live), step):
        report("Finding duplicates", start, len(live))
        rows = live[start : start + step]
        rows = rows[originals[rows] == rows]
        if len(rows):
            with reporting(None):
                found = state.everything.within(state.values_at(rows), radius, recall, threads)
            found = found.keeping((found.rows > rows[found.owners()]) & (originals[found.rows] == found.rows))
            places = _claims(rows, found)
            copies = found.rows[places]
            originals[copies], distances[copies] = rows[found.owners()[places]], found.distances[places]
    return originals, distances


def find_duplicates(state: Snapshot, min_similarity: Any, max_distance: Any, recall: float, threads: int) -> Duplicates:
    metric, live = state.settings.metric, state.live_rows()
    originals, distances = originals_within(
        state, duplicate_radius(metric, min_similarity, max_distance), recall, threads
    )
    return Duplicates(state.ids_at(live), np.searchsorted(live, originals[live]), distances[live], metric)
