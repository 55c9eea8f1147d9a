"""Copies batches of values, ids and metadata into a draft, with the checks that `Index.add` makes."""

import itertools
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np

from nearbound.files.container import Draft
from nearbound.files.regions import Region
from nearbound.files.replacing import start_syncing
from nearbound.index.ids import IntegerIds, StringIds
from nearbound.index.snapshot import Settings
from nearbound.index.vectors import STORAGE_TYPES, owned
from nearbound.runtime.progress import report
from nearbound.stores.values import Values
from nearbound.streaming.budget import Budget, Scratch

_COPIED_BYTES = 2**24
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def bucket_of(keys: np.ndarray, buckets: int) -> np.ndarray:
    """Mixing spreads ids that are all multiples of the number of buckets."""
    return (keys.view(np.uint64) * _MIXER >> np.uint64(32)) % buckets


class WrittenValues(Values):
    """Values in a draft. `read` and `pick` leave the mapping untouched, and so take only the memory of their result."""

    def __init__(self, region: Region, seals: Region, dim: int, packed: bool) -> None:
        super().__init__(region.mapped, dim, packed)
        self.region, self._seals = region, seals

    def read(self, first: int, last: int) -> Values:
        return Values(self.region.read(first, last), self.dim, self.packed)

    def pick(self, rows: np.ndarray) -> Values:
        """The rows must be in rising order."""
        return Values(self.region.take(rows), self.dim, self.packed)

    def checksums(self) -> np.ndarray:
        return self._seals.mapped


class ValueWriter:
    """Keeps the narrowest type that has held every value so far. Nothing else may be reserved until it has finished."""

    def __init__(self, draft: Draft, count: int, settings: Settings, threads: int) -> None:
        self._draft, self._count, self._settings, self._threads = draft, count, settings, threads
        self._seals = draft.reserve((count,), np.int32)
        self._region: Region | None = None

    def write(self, first: int, matrix: np.ndarray, blank: Values, require_room: Callable[[int, int], None]) -> None:
        """Before the block is made or widened, `require_room` is told a row's bytes and the bytes already written."""
        metric, dtype, self._blank = self._settings.metric, self._settings.dtype, blank
        array = owned(matrix, metric, dtype, blank.packed, self._threads, first).array
        if self._region is None:
            require_room(array.shape[1] * array.itemsize, 0)
            self._region = self._draft.reserve((self._count, array.shape[1]), array.dtype)
        with np.errstate(all="ignore"):
            fits = np.can_cast(array.dtype, kept := self._region.dtype) or (array.astype(kept) == array).all()
        if not fits:
            joint = self._joint(kept, array.dtype)
            require_room(array.shape[1] * joint.itemsize, first * self._region.row_bytes)
            self._widen(self._region, first, joint)
        self._put(first, array)

    def _put(self, first: int, array: np.ndarray) -> None:
        assert self._region is not None
        self._region.write(first, array := array.astype(self._region.dtype, copy=False))
        self._seals.write(first, Values(array).checksums())

    def _joint(self, kept: np.dtype, needed: np.dtype) -> np.dtype:
        joint, given = np.result_type(kept, needed), self._blank.array.dtype
        if given.itemsize == 1:
            return given
        # float16 holds both kinds of byte.
        return joint if joint in STORAGE_TYPES or self._settings.metric.counts_matches else np.dtype(np.float16)

    def _widen(self, old: Region, written: int, joint: np.dtype) -> None:
        self._region, step = self._draft.widen_last(joint), max(1, _COPIED_BYTES // (8 * old.shape[1]))
        for first in reversed(range(0, written, step)):  # from the end, so that no row is overwritten before it moves
            self._put(first, old.read(first, min(first + step, written)))

    def finish(self) -> WrittenValues:
        assert self._region is not None
        start_syncing(self._region.file, self._region.offset, self._region.nbytes)
        return WrittenValues(self._region, self._seals, self._blank.dim, self._blank.packed)


def _moved(file: BinaryIO, dtype: Any, draft: Draft) -> np.ndarray:
    """Make a temporary file's contents a block."""
    source = Region(file, (file.seek(0, 2) // np.dtype(dtype).itemsize,), dtype)
    if not len(source):
        return np.empty(0, dtype)
    block = draft.reserve(source.shape, dtype)
    for first, piece in source.pieces(_COPIED_BYTES // source.row_bytes):
        block.write(first, piece)
    file.truncate(0)
    return block.mapped


class IdWriter:
    """A *key* is an integer id, or the hash of a string."""

    def __init__(self, scratch: Scratch, count: int) -> None:
        self._keys, self._starts = scratch.region(count, np.int64), scratch.region(count + 1, np.int64)
        self._text, self._text_size = scratch.file(), 0
        self._rising, self._first, self._last, self.largest = True, 0, 0, -1
        self.kind: str | None = None

    def write(self, first: int, ids: np.ndarray) -> None:
        kind = "strings" if ids.dtype == object else "integers"
        if self.kind not in (None, kind):
            raise TypeError(f"ids must be all integers or all strings, but item {first} is {ids[:1].tolist()[0]!r}.")
        self.kind = kind
        if kind == "strings":
            starts, text = StringIds(ids).encoded()
            self._starts.write(first, starts + self._text_size)
            self._text_size += self._text.write(text.data)
            ids, self._rising = np.fromiter(map(hash, ids), np.int64, len(ids)), False
        self._rising &= bool((not first or ids[0] > self._last) and (ids[1:] > ids[:-1]).all())
        self._first, self._last = self._first if first else int(ids[0]), int(ids[-1])
        self.largest = max(self.largest, int(ids.max())) if kind == "integers" else -1
        self._keys.write(first, ids)

    def _id(self, row: int) -> int | str:
        if self.kind == "integers":
            return int(self._keys.read(row, row + 1)[0])
        text = Region(self._text, (self._text_size,), np.uint8).read(*self._starts.read(row, row + 2).tolist())
        return text.tobytes().decode(errors="surrogatepass")

    def require_distinct(self, budget: Budget, place: Callable[[int], str]) -> None:
        """Sort the keys, in as many shares as memory calls for. Equal keys fall in the same share."""
        shares = 0 if self._rising else -(-len(self._keys) // budget.rows(0.8, 24, len(self._keys)))
        size = budget.rows(0.2, 64)
        for share in range(shares):
            report("Checking ids", share, shares)
            parts = []
            for _, keys in self._keys.pieces(size):
                parts.append(np.sort(keys[bucket_of(keys, shares) == share]))
                self._check(parts[-1], size, place)  # or copies of one id could fill the memory
            (keys := np.concatenate(parts)).sort()
            self._check(keys, size, place)

    def _check(self, ordered: np.ndarray, size: int, place: Callable[[int], str]) -> None:
        for key in ordered[1:][ordered[1:] == ordered[:-1]]:
            rows: dict[Any, int] = {}
            found = (first + np.flatnonzero(keys == key) for first, keys in self._keys.pieces(size))
            for row in map(int, itertools.chain.from_iterable(found)):
                if (earlier := rows.setdefault(given := self._id(row), row)) != row:
                    raise ValueError(f"The id {given!r} is given twice, for {place(earlier)} and {place(row)}.")

    def finish(self, draft: Draft) -> Any:
        if self.kind == "strings":
            return StringIds(None, (_moved(self._starts.file, np.int64, draft), _moved(self._text, np.uint8, draft)))
        ids = IntegerIds(range(self._first, self._first + len(self._keys)))
        if not self._rising or self._last - self._first != len(ids) - 1:
            ids.stored = _moved(self._keys.file, np.int64, draft)
        return ids


class MetadataWriter:
    def __init__(self, scratch: Scratch, schema: Any) -> None:
        import pyarrow

        self._file = scratch.file()
        self._writer = pyarrow.ipc.new_stream(self._file, schema)

    def write(self, table: Any) -> None:
        self._writer.write_table(table)

    def finish(self, draft: Draft) -> np.ndarray:
        self._writer.close()
        return _moved(self._file, np.uint8, draft)
