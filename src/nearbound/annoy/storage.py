"""Item nodes that grow as items are added, in memory or in the file that they will be searched in."""

import mmap
import os
import weakref
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

from nearbound.files.ann import AnnFormat

_SPARE_BYTES = 2**30
_BYTES_AT_ONCE = 2**24  # so that Ctrl-C is prompt


def write_words(file: BinaryIO, parts: Iterable[np.ndarray]) -> None:
    for words in parts:
        data = words.reshape(-1).view(np.uint8)
        for start in range(0, len(data), _BYTES_AT_ONCE):
            file.write(data[start : start + _BYTES_AT_ONCE].data)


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

    def with_trees(self, items: np.ndarray, trees: Iterable[np.ndarray]) -> np.ndarray:
        """Store the trees' words after the items, and return them as one array."""
        parts = list(trees)[::-1]
        words, end = np.empty(sum(map(len, parts)), np.int32), 0
        while parts:  # each is freed once it is copied
            part = parts.pop()
            words[end : end + len(part)] = part
            end += len(part)
        return words


class OnDisk:
    def __init__(self, format: AnnFormat, path: str) -> None:
        self._stride, self._path = format.stride, os.path.realpath(path)
        self._begin()

    def _begin(self) -> None:
        if os.path.isfile(self._path):
            os.unlink(self._path)  # truncating it would crash any process that has it mapped
        self._file = open(self._path, "x+b", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._finished = False

    def is_at(self, path: str) -> bool:
        return os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(self._file.fileno()))

    def _mapped(self, words: int) -> np.ndarray:
        return np.frombuffer(mmap.mmap(self._file.fileno(), 4 * words) if words else bytearray(), np.int32)

    def resized(self, items: np.ndarray, least: int) -> np.ndarray:
        room = max(least, len(items) * 3 // 2, 64)
        if self._finished:
            self._begin()
            write_words(self._file, [items])
        self._file.truncate(items.nbytes)
        size = 4 * room * self._stride
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._file.fileno(), 0, size)  # a full disk under a mapping would kill the process
        self._file.truncate(size)
        return self._mapped(room * self._stride).reshape(room, self._stride)

    def with_trees(self, items: np.ndarray, trees: Iterable[np.ndarray]) -> np.ndarray:
        self._file.truncate(self._file.seek(items.nbytes))
        write_words(self._file, trees)
        self._file.flush()
        os.fsync(self._file.fileno())
        self._finished = True
        return self._mapped(self._file.tell() // 4)[items.size :]
