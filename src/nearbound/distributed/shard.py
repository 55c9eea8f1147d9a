"""The actor that serves one shard. It holds nothing but its file, so a restart loses nothing."""

import pickle
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nearbound.files.errors import BadFile
from nearbound.index.ids import IntegerIds
from nearbound.index.index import Index, state_of
from nearbound.index.neighbors import Items
from nearbound.index.searchers import Found, steady
from nearbound.loading import load
from nearbound.methods.matches import Matches


def open_shard(path: Path, rows: int, threads: int | None = None, verify: bool = False) -> Index:
    try:
        index = load(path, threads=threads, verify=verify)
    except FileNotFoundError:
        raise BadFile(
            f"The shard {path} is missing. Every node must reach it. If the index was built again, open it again."
        ) from None
    if len(index) != rows:
        raise BadFile(f"The shard {path} has {len(index):,} rows, but it was built with {rows:,}.")
    return index


class Shard:
    def __init__(self, path: Path, rows: int, threads: int, blank: Items) -> None:
        self._path, self._rows, self._threads, self._blank = path, rows, threads, blank

    @cached_property
    def _index(self) -> Index:
        """Opened by the first call, so that a bad file is that call's error and not the actor's death."""
        index = open_shard(self._path, self._rows, self._threads)
        if self._blank.metadata is not None and not self._blank.metadata.equals(index.get([]).metadata):
            index.add(self._blank.vectors, metadata=self._blank.metadata)  # columns that only other shards fill
        return index

    def answer(self, *pieces: bytes) -> bytes:
        """Call the method that is named first in a pickle. Ray takes far longer to pack each array itself."""
        method, *arguments = pickle.loads(b"".join(pieces))
        return pickle.dumps(getattr(self, method)(*arguments), pickle.HIGHEST_PROTOCOL)

    def search(self, queries: np.ndarray, k: int, options: dict[str, Any], is_steady: bool) -> Found:
        with steady() if is_steady else nullcontext():
            found = self._index.search(queries, k, **options)
        return found.ids, found.distances

    def within(self, queries: np.ndarray, radius: float, options: dict[str, Any]) -> Matches:
        """With ids for rows. They are joined because Ray is slow to send many small arrays."""
        found = self._index.within(queries, radius, **options)
        ids, distances = map(np.concatenate, zip(*found, strict=True))
        return Matches(np.cumsum([0, *(len(each.ids) for each in found)]), ids, distances)

    def get(self, ids: np.ndarray, vectors: bool) -> tuple[np.ndarray, np.ndarray | None, Any]:
        """The places in `ids` of those that this shard holds, their vectors if wanted, and their metadata."""
        state = state_of(self._index)
        places = np.flatnonzero((rows := state.find(ids)) >= 0)
        return (places, *self._index.get(ids[places])) if vectors else (places, None, state.metadata_at(rows[places]))

    def id_range(self) -> tuple[int, int]:
        """The least and the greatest of integer ids."""
        stored = [s.ids.stored for s in state_of(self._index).segments if isinstance(s.ids, IntegerIds)]
        ends = [end for ids in stored for end in ((ids[0], ids[-1]) if type(ids) is range else (ids.min(), ids.max()))]
        return int(min(ends)), int(max(ends))

    def ids(self) -> np.ndarray:
        return self._index.ids
