"""A run of stored rows that never changes, with what was built to search it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from nearbound.index.ids import Ids
from nearbound.index.searchers import Searcher, restricted
from nearbound.stores.values import Values

_MOST_FILTERS = 64


@dataclass(frozen=True, eq=False)
class Segment:
    """Removing rows makes a new segment that shares all but its `live` mask with the old."""

    whole: Searcher  # of all its rows, removed ones too
    ids: Ids
    read_metadata: Callable[[], Any]  # an Arrow table or None; a file's is checked on first use
    live: np.ndarray | None = None
    _filters: dict[Hashable, Any] = field(default_factory=dict, init=False)

    @property
    def values(self) -> Values:
        return self.whole.values

    @cached_property
    def metadata(self) -> Any:
        return self.read_metadata()

    @cached_property
    def searcher(self) -> Any:
        return self.whole if self.live is None else restricted(self.whole, self.live)

    @cached_property
    def count(self) -> int:
        return len(self.ids) if self.live is None else int(np.count_nonzero(self.live))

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

    def filtered(self, where: Any, key: Hashable) -> tuple[np.ndarray, Any]:
        """The live rows that match, as a mask and as a searcher. Recent filters are remembered."""
        found = self._filters.pop(key, None)
        if found is None:
            from nearbound.index.filters import matches

            allowed = matches(self.metadata, len(self.ids), where, key)
            allowed = allowed if self.live is None else allowed & self.live
            found = allowed, restricted(self.whole, allowed)
            self._make_room()
        self._filters[key] = found
        return found

    def _make_room(self) -> None:
        """A remembered filter can hold its own copy of its rows' codes, so keep those to about twice the segment's."""
        held = 0
        for age, (key, (_, searcher)) in enumerate(reversed(list(self._filters.copy().items()))):
            held += searcher.count
            if age >= _MOST_FILTERS or held > 2 * len(self.ids):
                self._filters.pop(key, None)
