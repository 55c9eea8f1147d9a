"""Arrays that lie in a file, and are read and written in pieces.

A mapping would be simpler, but its pages count as the process's memory, and a full disk would kill the process.
"""

import itertools
import math
import mmap
import threading
from collections.abc import Iterator
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np

_SPAN_BYTES = 2**22  # the most that one read takes while gathering
_GAP_BYTES = 2**15  # reading through a gap this long costs as much as another call
_seeking = threading.Lock()


def bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class Region:
    """A C-ordered array that starts `offset` bytes into a file. Pieces are runs of its rows, from any thread."""

    def __init__(self, file: BinaryIO, shape: tuple[int, ...], dtype: Any, offset: int = 0) -> None:
        self.file, self.shape, self.dtype, self.offset = file, shape, np.dtype(dtype), offset
        self.row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        self.nbytes = shape[0] * self.row_bytes

    def __len__(self) -> int:
        return self.shape[0]

    def view(self, shape: tuple[int, ...], dtype: Any, skipped_bytes: int = 0) -> "Region":
        return Region(self.file, shape, dtype, self.offset + skipped_bytes)

    def write(self, first: int, rows: np.ndarray) -> None:
        data = bytes_of(rows.astype(self.dtype, copy=False))
        assert first * self.row_bytes + len(data) <= self.nbytes
        with _seeking:
            self.file.seek(self.offset + first * self.row_bytes)
            self.file.write(data.data)

    def read(self, first: int, last: int) -> np.ndarray:
        rows = np.empty((min(last, len(self)) - first, *self.shape[1:]), self.dtype)
        with _seeking:
            self.file.seek(self.offset + first * self.row_bytes)
            found = self.file.readinto(bytes_of(rows).data)  # type: ignore[attr-defined]
        assert found == rows.nbytes
        return rows

    def pieces(self, size: int) -> Iterator[tuple[int, np.ndarray]]:
        """Each run of `size` rows, after the number of its first."""
        return ((first, self.read(first, first + size)) for first in range(0, len(self), size))

    def take(self, picks: np.ndarray) -> np.ndarray:
        """The rows with these numbers, which must be in rising order."""
        taken, places = np.empty((len(picks), *self.shape[1:]), self.dtype), picks.astype(np.int64) * self.row_bytes
        cuts = np.flatnonzero((np.diff(places) > _GAP_BYTES) | (np.diff(places // _SPAN_BYTES) > 0)) + 1
        for start, stop in itertools.pairwise([0, *cuts.tolist(), len(picks)] if len(picks) else ()):
            first = int(picks[start])
            taken[start:stop] = self.read(first, int(picks[stop - 1]) + 1)[picks[start:stop] - first]
        return taken

    @cached_property
    def mapped(self) -> np.ndarray:
        """The whole as a read-only array, which takes no memory until it is read."""
        self.file.flush()
        start = self.offset - self.offset % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(self.file.fileno(), self.offset + self.nbytes - start, access=mmap.ACCESS_READ, offset=start)
        return np.frombuffer(pages, self.dtype, offset=self.offset - start).reshape(self.shape)
