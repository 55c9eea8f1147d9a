"""Item nodes that grow as items are added, in memory or in the file that they will be searched in."""

import mmap
import os
import weakref
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

from nearbound.files.ann import AnnFormat
from nearbound.files.replacing import sync, write_through

_SPARE_BYTES = 2**30


def write_words(file: BinaryIO, parts: Iterable[np.ndarray]) -> None:
    write_through(file, [words.reshape(-1).view(np.uint8).data for words in parts])


class InMemory:
    def __init__(self, format: AnnFormat) -> None:
        self._stride = format.stride

    def resized(self, items: np.ndarray, least: int) -> np.ndarray:
        """Room for at least this many item nodes, which begins with `items` and goes on with zeros."""
        # Pages cost nothing until they are written, and copying to fresh ones costs as much as adding the items did.
        room = max(least, 2 * len(items), min(16 * len(items), _SPARE_BYTES // (4 * self._stride)), 64)
        larger = np.zeros((room, self._stride), np.int32)
        larger[: len(items)] = items
        return larger

    def trees_after(self, items: np.ndarray, expected: int) -> "_Words":
        """A place to append the words of about `expected` trees."""
        return _Words(expected)


class _Words:
    def __init__(self, expected: int) -> None:
        self._words, self._end, self._expected = np.empty(0, np.int32), 0, expected

    def append(self, part: np.ndarray) -> None:
        end = self._end + len(part)
        if end > len(self._words):
            foreseen = min(self._expected * len(part) * 9 // 8, _SPARE_BYTES)
            larger = np.empty(max(2 * end, foreseen), np.int32)
            larger[: self._end], self._words = self._words[: self._end], larger
        self._words[self._end : end], self._end = part, end

    def finished(self) -> np.ndarray:
        return self._words[: self._end]


class OnDisk:
    def __init__(self, format: AnnFormat, path: str) -> None:
        self._stride, self._path, self._item_words = format.stride, os.path.realpath(path), 0
        self._begin()

    def _begin(self) -> None:
        if os.path.isfile(self._path):
            os.unlink(self._path)  # truncating it would crash any process that has it mapped
        self._file = open(self._path, "x+b", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._has_trees = False

    def is_at(self, path: str) -> bool:
        return os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(self._file.fileno()))

    def _mapped(self, words: int) -> np.ndarray:
        return np.frombuffer(mmap.mmap(self._file.fileno(), 4 * words) if words else bytearray(), np.int32)

    def resized(self, items: np.ndarray, least: int) -> np.ndarray:
        room = max(least, len(items) * 3 // 2, 64)
        if self._has_trees:
            self._begin()
            write_words(self._file, [items])
            self._file.flush()
        size = 4 * room * self._stride
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._file.fileno(), 0, size)  # a full disk under a mapping would kill the process
        self._file.truncate(size)
        return self._mapped(room * self._stride).reshape(room, self._stride)

    def cut_to(self, count: int) -> np.ndarray:
        """The first item nodes, with nothing after them in the file."""
        self._file.truncate(self._file.seek(4 * count * self._stride))
        return self._mapped(count * self._stride).reshape(count, self._stride)

    def trees_after(self, items: np.ndarray, expected: int) -> "OnDisk":
        """`items` must come from `cut_to`."""
        self._item_words, self._has_trees = items.size, True
        return self

    def append(self, part: np.ndarray) -> None:
        write_words(self._file, [part])

    def finished(self) -> np.ndarray:
        """The trees' words."""
        self._file.flush()
        sync(self._file.fileno())
        return self._mapped(self._file.tell() // 4)[self._item_words :]
