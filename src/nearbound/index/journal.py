"""Small changes that follow one another, noted down now and made together when the index is next read.

Making a snapshot costs tens of microseconds, however few rows change. A journal takes only what is sure to succeed,
and leaves all else to `changes`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from nearbound.index import changes
from nearbound.index.ids import LARGEST_ID, as_ids
from nearbound.index.lazy import lazy
from nearbound.index.snapshot import Snapshot
from nearbound.index.vectors import require_valid

_MOST_AT_ONCE = 32  # rows in one change; more share the cost of a snapshot well enough
_ONE_ID, _MANY_IDS = (int, str, np.int64), (list, tuple, range)  # which can be read again, unlike an iterator


class Journal:
    """Writers hold the index's lock. Readers need none, since a change appears in `_entries` in one step."""

    def __init__(self, state: Snapshot, room: int) -> None:
        """`state` must have rows. `room` is how many may change."""
        assert state.blank is not None
        self._state, self._room, self._next_id, self._dim = state, room, state.next_id, state.blank.dim
        self._entries: list[tuple[list, Any, Any]] = []  # ids, their vectors' bytes or None if removed, and metadata
        self._holds: dict[int | str, bool] = {}  # for each id in the entries
        self._has_numbers = state.id_kind == "integers"
        self._dtype, self._takes_vectors = state.blank.array.dtype, not state.is_sparse and not state.blank.packed

    def _listed(self, given: Any) -> np.ndarray | None:
        kind = type(given)
        size = given.size if kind is np.ndarray else len(given) if kind in _MANY_IDS else kind in _ONE_ID
        if not 0 < size <= min(self._room, _MOST_AT_ONCE):
            return None
        ids = as_ids(given)
        return ids if ids.dtype.hasobject != self._has_numbers else None

    def _count_held(self, ids: list) -> int:
        held, unknown = 0, []
        for id in ids:
            if (known := self._holds.get(id)) is not None:
                held += known
            elif not self._has_numbers or id < self._next_id:
                unknown.append(id)
        if len(unknown) > 1:
            return held + int(np.count_nonzero(self._state.find(as_ids(unknown)) >= 0))
        return held + (self._state.row_of(*unknown) >= 0) if unknown else held

    def _note(self, ids: list, data: bytes | None, records: list[dict] | None) -> None:
        room, self._room = self._room - len(ids), 0  # if Ctrl-C comes now, nothing more is taken
        self._entries.append((ids, data, records))
        for id in ids:
            self._holds[id] = data is not None
            if self._has_numbers and id >= self._next_id:
                self._next_id = id + 1
        self._room = room

    def store(self, vectors: Any, given_ids: Any, metadata: Any, replacing: bool) -> np.ndarray | None:
        """The new rows' ids, or None if the change was not taken."""
        if type(vectors) is not np.ndarray or not self._takes_vectors:
            return None
        shape, records = vectors.shape, None
        count = 1 if shape == (self._dim,) else shape[0] if shape[1:] == (self._dim,) else 0
        if not 0 < count <= self._room or count > _MOST_AT_ONCE or vectors.dtype.kind != "f":
            return None
        if vectors.dtype is not self._dtype:
            if self._dtype.kind != "f" or vectors.itemsize > self._dtype.itemsize:
                return None
            vectors = vectors.astype(self._dtype)
        if given_ids is None:
            if not self._has_numbers or self._next_id + count > LARGEST_ID:
                return None
            names = [*range(self._next_id, self._next_id + count)]
            ids: Any = np.array(names, np.int64)
        else:
            names = [] if (ids := self._listed(given_ids)) is None else ids.tolist()
            if not len(names) == len({*names}) == count or (not replacing and self._count_held(names)):
                return None
        if metadata is not None and (records := self._records(metadata, count, len(shape) == 1)) is None:
            return None
        if count > 1 or not 1e-30 < float(np.vdot(vectors, vectors)) < 1e30:  # a usual length vouches for a row
            require_valid(vectors.reshape(count, -1), "vectors", self._state.settings.metric)
        self._note(names, vectors.tobytes(), records)
        return ids

    @lazy
    def _copy_record(self) -> Callable[[Any], dict | None]:
        from nearbound.index.metadata import record_copier

        return record_copier(self._state.blank_metadata().schema)

    def _records(self, metadata: Any, count: int, one_row: bool) -> list[Any] | None:
        given = [metadata] if one_row and type(metadata) is dict else metadata
        if type(given) is not list or len(given) != count or not self._state.has_metadata:
            return None
        return None if None in (records := [*map(self._copy_record, given)]) else records

    def remove(self, given_ids: Any) -> int | None:
        """How many rows went, or None if the change was not taken."""
        if (ids := self._listed(given_ids)) is None or self._count_held(names := [*{*ids.tolist()}]) < len(names):
            return None
        self._note(names, None, None)
        return len(names)

    def applied(self, threads: int) -> Snapshot:
        """The state after the entries so far. Segments are not merged, which could keep a reader waiting."""
        state, entries = self._state, self._entries[:]
        additions = [entry for entry in entries if entry[1] is not None]
        added = [id for ids, *_ in additions for id in ids]
        places = dict(zip(added, range(len(added)), strict=True))  # the last of each id's vectors
        if len(additions) < len(entries):
            gone = [id for id, data in {id: data for ids, data, _ in entries for id in ids}.items() if data is None]
            rows = state.find(as_ids(gone))
            state = changes.without(state, rows[rows >= 0], threads, merging=False)
            for id in gone:
                places.pop(id, None)
        if places:
            picks = sorted(places.values())
            vectors = np.frombuffer(b"".join([data for _, data, _ in additions]), self._dtype).reshape(len(added), -1)
            records = [record for ids, _, own in additions for record in own or [{}] * len(ids)]
            ids, metadata = [added[n] for n in picks], [records[n] for n in picks] if state.has_metadata else None
            state = changes.added(state, vectors[picks], ids, metadata, True, threads, merging=False)[0]
        return replace(state, next_id=max(state.next_id, max(added) + 1)) if added and self._has_numbers else state
