"""The whole state of an index at one moment, and searches of it.

A snapshot never changes. A search uses the one that it started with, and a change swaps in a new one.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nearbound.index.arrays import as_rows, as_vectors
from nearbound.index.ids import as_ids, missing_ids
from nearbound.index.lazy import lazy
from nearbound.index.neighbors import Neighbors
from nearbound.index.searchers import Found, MostRows
from nearbound.index.segment import Segment
from nearbound.index.vectors import as_queries, borrowed
from nearbound.methods.batches import require_room
from nearbound.methods.forest.settings import DEFAULT_FOREST, ForestSettings
from nearbound.methods.matches import Matches
from nearbound.methods.planner import EXACT_METHODS
from nearbound.metrics.base import Metric
from nearbound.runtime.jit import thawed
from nearbound.stores.sparse import SparseValues
from nearbound.stores.values import Values

_ANOTHER_CALL = 4000  # work in Python


@cache
def _filters() -> Any:
    """It imports PyArrow, so it waits for the first filter. An import statement would cost every search."""
    from nearbound.index import filters

    return filters


class Settings(NamedTuple):
    metric: Metric
    recall: float
    method: str
    dtype: np.dtype | None  # what values are rounded to, if the user asked for that
    seed: int
    forest: ForestSettings = DEFAULT_FOREST

    @property
    def adapts(self) -> bool:
        """Whether searches may lead to building. A method that was asked for by name never changes its answers."""
        return self.recall == 1 or self.method in ("auto", *EXACT_METHODS)


class View:
    """The rows that one search may return. A *row* here counts through all segments, in stored order."""

    def __init__(self, parts: Iterable[tuple[int, Any]]) -> None:
        """`parts` pairs each segment's first row with its searcher."""
        self.parts, self.count = [], 0
        for part in parts:
            if part[1].count:
                self.parts.append(part)
                self.count += part[1].count
        if len(self.parts) == 1 and self.parts[0][0] == 0:
            self.one = self.parts[0][1].one  # type: ignore[method-assign]

    def nearest(self, queries: Values, k: int, recall: float, threads: int) -> Found:
        require_room(len(queries) * k)
        found = [(first, *part.nearest(queries, min(k, part.count), recall, threads)) for first, part in self.parts]
        return merged(found, k) if found else (np.empty((len(queries), 0), np.int64), np.empty((len(queries), 0)))

    def one(self, query: np.ndarray, k: int, recall: float, threads: int | None) -> Found | None:
        best = None
        for first, part in self.parts:
            found = part.one(query, min(k, part.count), recall, threads)
            if found is None:
                return None
            if best is None:
                best = (found[0] + first, found[1]) if first else found
            elif len(best[1]) < k or found[1][0] < best[1][-1]:  # a small segment seldom has anything to add
                best = merged([(0, *best), (first, *found)], k)
        return best

    def few(self, queries: Any, k: int, recall: float, threads: int | None) -> Found | None:
        first, part = self.parts[0]
        return part.few(queries, k, recall, threads) if len(self.parts) == 1 and not first else None

    def within(self, queries: Values, radius: float, recall: float, threads: int) -> Matches:
        found = [(first, part.within(queries, radius, recall, threads)) for first, part in self.parts]
        if len(found) == 1 and not found[0][0]:
            return found[0][1]
        return Matches.gathered(len(queries), [(m.owners(), m.rows + first, m.distances) for first, m in found])


def merged(found: list[tuple], k: int | None) -> Found:
    """Each item is a part's first row, and the rows and distances that it found."""
    if len(found) == 1:
        first, rows, distances = found[0]
        return rows + first if first else rows, distances
    rows = np.concatenate([rows + first if first else rows for first, rows, _ in found], axis=-1)
    distances = np.concatenate([distances for *_, distances in found], axis=-1)
    order = distances.argsort(axis=-1, kind="stable")[..., :k]  # stable, so ties go to the earlier segment
    if order.ndim == 2:
        order += np.arange(len(rows))[:, None] * rows.shape[1]
    return rows.take(order), distances.take(order)


@dataclass(frozen=True, eq=False)
class Snapshot:
    settings: Settings
    segments: tuple[Segment, ...] = ()
    blank: Values | None = None  # no rows, in the stored width and the widest type given so far; None before the first
    id_kind: str | None = None
    next_id: int = 0
    has_metadata: bool = False
    blank_metadata: Any = lambda: None  # gives the columns as a table of no rows, even when no segment is left
    notes: dict[str, Any] = field(default_factory=dict)  # shared by all snapshots of one index
    samples: Values | None = None  # the user's calibration queries, used again at every refit
    overdue: bool = False  # whether changes have put off building
    changed: int = 0  # rows added and removed since the index was one segment, or was loaded
    memory: int | None = None  # the bytes that `build` was allowed, to which refits keep as well
    folder: Path | None = None  # of the file that it was loaded from, where it has `memory`

    @lazy
    def firsts(self) -> list[int]:
        """Each segment's first row, and then the number of rows, removed ones included."""
        return list(accumulate((len(segment.ids) for segment in self.segments), initial=0))

    @lazy
    def count(self) -> int:
        return sum(segment.count for segment in self.segments)

    @lazy
    def everything(self) -> View:
        return View([(first, segment.searcher) for first, segment in zip(self.firsts, self.segments, strict=False)])

    @lazy
    def rent(self) -> float:
        """The work that one query would be spared if all rows were in one segment."""
        later = sum(
            _ANOTHER_CALL + s.whole.planner.choose(10, self.settings.recall, 1).time_for(8) for s in self.segments[1:]
        )
        return later + _ANOTHER_CALL * sum(segment.live is not None for segment in self.segments)

    @lazy
    def price(self) -> float:
        """The work of putting them there."""
        head, dim, extends = self.segments[0], min(self.row_length, 2048), False
        if self.memory is None and head.is_clustered:  # not on disk
            from nearbound.methods.extending import can_extend

            extends = can_extend(head.whole.planner, self.count, head.whole.planner.changed + self.changed)
        dearness = (0.2 if extends else 1) if self.settings.recall == 1 else (1 if extends else 12)
        return 1e6 + self.count * (2000 + 8 * dim) * dearness

    @lazy
    def is_sparse(self) -> bool:
        return isinstance(self.blank, SparseValues)

    @lazy
    def row_length(self) -> int:
        """How many values a usual row holds."""
        if self.is_sparse:
            return 1 + sum(len(segment.values.array) for segment in self.segments) // max(self.firsts[-1], 1)
        return 1 if self.blank is None else self.blank.dim

    @lazy
    def lone_shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shapes in which one query can come."""
        return () if self.blank is None else ((self.blank.dim,), (1, self.blank.dim))

    def queries(self, given: Any, threads: int) -> Values:
        """A user's queries, checked and in the stored form."""
        matrix, metric, blank = as_rows(as_vectors(given, "queries")), self.settings.metric, self.blank
        if blank is None:
            blank = matrix if isinstance(matrix, SparseValues) else borrowed(matrix[:0], metric)
        return as_queries(matrix, blank, metric, threads)

    def neighbors(self, rows: np.ndarray, distances: np.ndarray) -> Neighbors:
        ids = self.ids_at(rows)
        if self.has_metadata:
            return Neighbors(ids, distances, self.settings.metric, self, rows.copy() if ids is rows else rows)
        return Neighbors(ids, distances, self.settings.metric)

    def _each(self, rows: np.ndarray) -> Iterator[tuple[Segment, np.ndarray, np.ndarray]]:
        """Each segment, with which of the rows it holds and its own numbers for them."""
        for first, segment in zip(self.firsts, self.segments, strict=False):
            inside = (rows >= first) & (rows < first + len(segment.ids))
            yield segment, inside, rows[inside] - first

    def split(self, rows: np.ndarray) -> list[np.ndarray]:
        """Each segment's own numbers for those of the rows that it holds. No row may be -1."""
        return [rows] if len(self.segments) == 1 else [own for *_, own in self._each(rows)]

    def live_rows(self) -> np.ndarray:
        if self.count == self.firsts[-1]:
            return np.arange(self.count)
        parts = (segment.live_rows() + first for first, segment in zip(self.firsts, self.segments, strict=False))
        return np.concatenate([np.empty(0, np.int64), *parts])

    @lazy
    def ids_at(self) -> Callable[[np.ndarray], np.ndarray]:
        """Gives the ids of rows, and may return the same array."""
        return self.segments[0].ids.taker if len(self.segments) == 1 else partial(_ids_at, self.segments, self.id_kind)

    def values_at(self, rows: np.ndarray, dtype: Any = None) -> Values:
        assert self.blank is not None
        if len(self.segments) == 1 and (dtype is None or dtype == self.segments[0].values.array.dtype):
            return self.segments[0].values[rows]
        if self.is_sparse:
            parts: list[Any] = [
                (segment.values[own], np.flatnonzero(inside)) for segment, inside, own in self._each(rows)
            ]
            stacked = SparseValues.stacked([values for values, _ in parts] or [self.blank], dtype)
            return stacked[np.argsort(np.concatenate([n for _, n in parts]))] if len(parts) > 1 else stacked
        dtype = dtype or np.result_type(
            np.uint8 if self.segments else self.blank.array, *(s.values.array for s in self.segments)
        )
        array = np.empty((len(rows), self.blank.array.shape[1]), dtype)
        for segment, inside, own in self._each(rows):
            array[inside] = segment.values[own].array
        return Values(array, self.blank.dim, self.blank.packed)

    def vectors_at(self, rows: np.ndarray) -> Any:
        """A copy for the user, in the type that was given."""
        if (blank := self.blank) is None:
            return np.empty((0, 0))
        if len(self.segments) == 1 and (own := self.segments[0].values).array.dtype is self._plain_type:
            own.require_intact(rows)
            return own.array.take(rows, 0)
        stored = self.values_at(rows, blank.array.dtype)
        if isinstance(stored, SparseValues):
            return stored.to_scipy()
        return stored.unpacked().astype(bool) if blank.packed else thawed(stored.array)

    @lazy
    def _plain_type(self) -> np.dtype | None:
        return None if self.blank is None or self.blank.packed or self.is_sparse else self.blank.array.dtype

    def metadata_at(self, rows: np.ndarray) -> Any:
        """An Arrow table, or None if the index has no metadata."""
        if not self.has_metadata:
            return None
        from nearbound.index.metadata import take_rows

        return take_rows([piece for s in self.segments for piece in s.metadata_pieces], rows, self.blank_metadata())

    def find(self, ids: np.ndarray, name: str = "ids") -> np.ndarray:
        """The row of each id, or -1. It may return `ids` itself."""
        if len(ids) and self.id_kind not in (None, "strings" if ids.dtype.hasobject else "integers"):
            raise TypeError(f"This index's ids are {self.id_kind}, but {name} holds {ids[:1].tolist()[0]!r}.")
        if not self.segments:
            return np.full(len(ids), -1)
        if len(ids) <= 1:
            return np.array([*map(self.row_of, ids.tolist())], np.int64)
        rows = self.segments[0].find(ids)
        for first, segment in zip(self.firsts[1:], self.segments[1:], strict=False):
            own = segment.find(ids)
            rows = np.where(own >= 0, own + first, rows)
        return rows

    def row_of(self, id: int | str) -> int:
        """`find` for one id, which may be of the wrong kind."""
        if self.id_kind == ("strings" if isinstance(id, str) else "integers"):
            for first, segment in zip(self.firsts, self.segments, strict=False):
                row = segment.ids.row_of(id)
                if row >= 0 and (segment.live is None or segment.live[row]):
                    return first + row
        return -1

    def require(self, given: Any) -> np.ndarray:
        """The rows of ids that must all exist."""
        ids = as_ids(given)
        rows = self.find(ids)
        if len(rows) and rows[rows.argmin()] < 0:  # on few values, `min` takes several times as long
            raise missing_ids(ids[rows < 0])
        return rows

    def filter_key(self, where: Any) -> Any:
        """Reading a filter can use up an iterator, so this is done once."""
        key = _filters().filter_key(where)
        if not self.segments and self.has_metadata:
            _filters().matches(self.blank_metadata(), 0, where, key)  # a wrong column is an error here too
        return key

    def matching(self, where: Any, key: Any) -> np.ndarray:
        """A new mask of the rows that match, removed ones too."""
        return np.concatenate([np.zeros(0, bool), *(segment.matching(where, key) for segment in self.segments)])

    def allowed(self, where: Any, only: Any, exclude: Any) -> np.ndarray | None:
        """The rows that `view` shows, as a mask, or None without any filter. Removed rows may be among them."""
        if where is None and only is None and exclude is None:
            return None
        mask = np.ones(self.firsts[-1], bool) if where is None else self.matching(where, self.filter_key(where))
        if only is not None:
            mask &= np.bincount(self._distinct_rows(only, "only"), minlength=len(mask)) > 0
        if exclude is not None:
            mask[self._distinct_rows(exclude, "exclude")] = False
        return mask

    def _distinct_rows(self, ids: Any, name: str) -> np.ndarray:
        """Those of the known ids, in order. `np.unique` hashes, which takes ten times as long."""
        rows = self.find(as_ids(ids, name), name)
        if len(rows) and (rows[0] < 0 or np.count_nonzero(rows[1:] <= rows[:-1])):
            rows = np.sort(np.append(rows, -1))
            return rows[1:][rows[1:] != rows[:-1]]
        return rows

    def view(self, where: Any, only: Any, exclude: Any) -> View:
        """An id in `only` or `exclude` that is not in the index is ignored."""
        if where is None and only is None and exclude is None:
            return self.everything
        key = None if where is None else self.filter_key(where)
        parts = [(s.live, s.searcher) if where is None else s.filtered(where, key) for s in self.segments]
        if only is None and exclude is None:
            return View([(first, searcher) for first, (_, searcher) in zip(self.firsts, parts, strict=False)])
        listed = self._distinct_rows(exclude, "exclude") if only is None else self._distinct_rows(only, "only")
        if only is not None and exclude is not None:
            listed = np.setdiff1d(listed, self._distinct_rows(exclude, "exclude"), assume_unique=True)
        searchers = []
        for segment, (allowed, searcher), rows in zip(self.segments, parts, self.split(listed), strict=True):
            rows = rows if allowed is None else rows[allowed[rows]]
            searchers.append(
                _except(searcher, rows) if only is None else segment.whole.some(rows.astype(np.int32), once=True)
            )
        return View(zip(self.firsts, searchers, strict=False))


def _ids_at(segments: tuple[Segment, ...], kind: str | None, rows: np.ndarray) -> np.ndarray:
    """Most rows lie in the first segment, so all are looked up there, and the few past its end are mended."""
    if not segments:
        return np.empty(rows.shape, object if kind == "strings" else np.int64)
    size = len(segments[0].ids)
    later = rows >= size
    if not np.count_nonzero(later):
        return segments[0].ids.take(rows)
    ids = segments[0].ids.take(np.minimum(rows, size - 1))
    ids[later] = _ids_at(segments[1:], kind, rows[later] - size)
    return ids


def _except(searcher: Any, hidden: np.ndarray) -> Any:
    """`hidden` is sorted. Excluded rows are mostly near the query, as items that a user has already seen are."""

    def shown(rows: np.ndarray) -> np.ndarray:
        return hidden.take(np.searchsorted(hidden, rows), mode="clip") != rows

    return MostRows(searcher, shown, len(hidden), spare=min(len(hidden), 16)) if len(hidden) else searcher
