"""A run of stored rows that never changes, with what was built to search it."""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nearbound.index.ids import Ids
from nearbound.index.lazy import lazy
from nearbound.index.searchers import Searcher, restricted
from nearbound.stores.values import Values

_MOST_FILTERS, _MOST_MASKED = 64, 2**27  # filters, and their rows in all
_uses = itertools.count()


class _Recent(dict):
    """What was found for the filters used last. An entry is refreshed in place, or another thread would miss it."""

    def recall(self, key: Hashable) -> Any:
        if (entry := self.get(key)) is None:
            return None
        entry[0] = next(_uses)
        return entry[1]

    def remember(self, key: Hashable, found: Any, rows: int) -> None:
        self[key] = [next(_uses), found]
        most = min(_MOST_FILTERS, 2 + _MOST_MASKED // rows)
        for old, _ in self.newest_first()[most:] if len(self) > 1.25 * most else ():  # several share one sort
            self.pop(old, None)

    def newest_first(self) -> list[tuple[Hashable, Any]]:
        return [(key, entry[1]) for key, entry in sorted(self.copy().items(), key=lambda item: -item[1][0])]


@dataclass(frozen=True, eq=False)
class Segment:
    """Removing rows makes a new segment that shares all but its `live` mask with the old."""

    whole: Searcher  # of all its rows, removed ones too
    ids: Ids
    read_metadata: Callable[[], Any]  # an Arrow table or None; a file's is checked on first use
    live: np.ndarray | None = None
    built: bool = True  # false while it has only its values, whatever would pay
    metadata_block: np.ndarray | None = None  # the same table as a file holds it, which saving need not copy
    _matches: _Recent = field(default_factory=_Recent)  # masks over all rows, so they outlast a removal
    _filters: _Recent = field(default_factory=_Recent, init=False)

    @property
    def values(self) -> Values:
        return self.whole.values

    @lazy
    def metadata(self) -> Any:
        return self.read_metadata()

    @lazy
    def metadata_pieces(self) -> list:
        return self.metadata.to_batches()

    @lazy
    def searcher(self) -> Any:
        return self.whole if self.live is None else restricted(self.whole, self.live)

    @lazy
    def count(self) -> int:
        return len(self.ids) if self.live is None else int(np.count_nonzero(self.live))

    @property
    def is_clustered(self) -> bool:
        planner = self.whole.planner
        return self.built and bool(planner.approximate or getattr(planner.exact, "lists", None))

    def live_rows(self) -> np.ndarray:
        return np.arange(len(self.ids)) if self.live is None else np.flatnonzero(self.live)

    def find(self, ids: np.ndarray) -> np.ndarray:
        """The live row of each id, or -1."""
        rows = self.ids.find(ids)
        return rows if self.live is None else np.where(self.live[rows], rows, -1)

    def without(self, rows: np.ndarray) -> "Segment":
        if not len(rows):
            return self
        live = np.ones(len(self.ids), bool) if self.live is None else self.live.copy()
        live[rows] = False
        return replace(self, live=live)

    def with_metadata(self, table: Any) -> "Segment":
        return Segment(self.whole, self.ids, lambda: table, self.live, self.built)

    def matching(self, where: Any, key: Hashable) -> np.ndarray:
        """A mask of the rows that match, removed ones too."""
        if (allowed := self._matches.recall(key)) is None:
            from nearbound.index.filters import matches

            self._matches.remember(key, allowed := matches(self.metadata, len(self.ids), where, key), len(self.ids))
        return allowed

    def filtered(self, where: Any, key: Hashable) -> tuple[np.ndarray, Any]:
        """The live rows that match, as a mask and as a searcher. Recent filters are remembered."""
        found = self._filters.recall(key)
        if found is None:
            allowed = self.matching(where, key)
            allowed = allowed if self.live is None else allowed & self.live
            if not self.whole.is_plain:
                self._make_room()
            self._filters.remember(key, found := (allowed, restricted(self.whole, allowed)), len(self.ids))
        return found

    def _make_room(self) -> None:
        """A searcher can hold its own copy of its rows' codes, so keep those to about twice the segment's."""
        held = 0
        for key, (_, searcher) in self._filters.newest_first():
            held += searcher.copied_rows
            if held > 2 * len(self.ids):
                self._filters.pop(key, None)
