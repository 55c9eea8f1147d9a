"""Sparse rows in memory, and the ways between them and dense ones."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from nearbound.runtime.jit import frozen
from nearbound.stores.seals import NO_SEALS
from nearbound.stores.values import Values

MAX_COLUMNS = 2**31 - 1
_VALUES_AT_ONCE = 2**20


def starts_of(lengths: np.ndarray) -> np.ndarray:
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=starts[1:])
    return starts


class SparseVector:
    """One query, made without SciPy. Columns may come in any order, and the weights of a repeated one add up."""

    __slots__ = ("array", "columns", "shape")
    ndim = 1

    def __init__(self, columns: Sequence[int] | np.ndarray, weights: Sequence[float] | np.ndarray, dim: int) -> None:
        self.columns, self.array, self.shape = columns, weights, (dim,)


class SparseValues(Values):
    """Compressed sparse rows. Within a row the columns rise, and no value is zero.

    `ndim` is 1 for one row that the user gave as a vector.
    """

    def __init__(self, starts: np.ndarray, columns: np.ndarray, array: np.ndarray, dim: int, ndim: int = 2) -> None:
        super().__init__(array, dim)
        self.starts, self.columns, self.ndim = frozen(starts), frozen(columns), ndim  # int64 and int32

    @classmethod
    def empty(cls, dim: int, dtype: Any) -> "SparseValues":
        return cls(np.zeros(1, np.int64), np.empty(0, np.int32), np.empty(0, dtype), dim)

    @classmethod
    def of_dense(cls, array: np.ndarray) -> "SparseValues":
        matrix = np.atleast_2d(array)
        starts, step = starts_of(np.count_nonzero(matrix, axis=1)), -(-_VALUES_AT_ONCE // matrix.shape[1])
        columns, values = np.empty(starts[-1], np.int32), np.empty(starts[-1], matrix.dtype)
        numbers = np.arange(matrix.shape[1], dtype=np.int32)
        for first in range(0, len(matrix), step):
            part = matrix[first : first + step]
            kept, places = part != 0, slice(starts[first], starts[first + len(part)])
            columns[places], values[places] = np.broadcast_to(numbers, part.shape)[kept], part[kept]
        return cls(starts, columns, values, matrix.shape[1], array.ndim)

    @classmethod
    def stacked(cls, parts: Sequence["SparseValues"], dtype: Any = None) -> "SparseValues":
        return cls(
            starts_of(np.concatenate([np.diff(part.starts) for part in parts])),
            np.concatenate([part.columns for part in parts]),
            np.concatenate([part.array for part in parts], dtype=dtype, casting="unsafe"),
            parts[0].dim,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), self.dim)[-self.ndim :]

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def mean_length(self) -> float:
        return len(self.array) / max(len(self), 1)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, rows: slice | np.ndarray) -> "SparseValues":
        """Some rows: a slice without a step, or row numbers."""
        if isinstance(rows, slice):
            first, last, _ = rows.indices(len(self))
            starts = self.starts[first : max(first, last) + 1]
            places = slice(starts[0], starts[-1])
            return SparseValues(starts - starts[0], self.columns[places], self.array[places], self.dim)
        old = self.starts[rows]
        lengths = self.starts[1:][rows] - old
        starts = starts_of(lengths)
        columns, array = np.empty(starts[-1], np.int32), np.empty(starts[-1], self.dtype)
        for part in parts_of(starts):
            first, last = starts[part.start], starts[part.stop]
            sources = np.repeat(old[part] - starts[part], lengths[part]) + np.arange(first, last)
            columns[first:last], array[first:last] = self.columns[sources], self.array[sources]
        return SparseValues(starts, columns, array, self.dim)

    def with_array(self, array: np.ndarray) -> "SparseValues":
        """Other values in the same places."""
        return SparseValues(self.starts, self.columns, array, self.dim, self.ndim)

    def without_zeros(self) -> "SparseValues":
        kept = self.array != 0
        if np.count_nonzero(kept) == len(kept):
            return self
        return SparseValues(starts_of(kept)[self.starts], self.columns[kept], self.array[kept], self.dim, self.ndim)

    def locate(self, place: int) -> tuple[int, int]:
        """The row and column of a place in `array`."""
        return int(np.searchsorted(self.starts, place, side="right")) - 1, int(self.columns[place])

    def unpacked(self) -> np.ndarray:
        matrix = np.zeros((len(self), self.dim), self.dtype)
        matrix[np.repeat(np.arange(len(self)), np.diff(self.starts)), self.columns] = self.array
        return matrix

    def to_scipy(self) -> Any:
        """A copy, as a `csr_array`. SciPy has no float16, so that becomes float32."""
        from scipy.sparse import csr_array

        array = self.array.astype(np.float32 if self.dtype == np.float16 else self.dtype)
        starts = self.starts.astype(np.int32 if len(array) < 2**31 else np.int64)
        return csr_array((array, self.columns.copy(), starts), shape=(len(self), self.dim))


def parts_of(starts: np.ndarray, size: int = _VALUES_AT_ONCE) -> Iterator[slice]:
    """Consecutive runs of rows with about `size` values in each."""
    first, count = 0, len(starts) - 1
    while first < count:
        last = count if starts[-1] - starts[first] <= size else int(np.searchsorted(starts, starts[first] + size))
        yield slice(first, last)
        first = last


class Densified(Values):
    """Sparse queries for dense rows. Only the batch that a thread is searching for is ever written out."""

    def __init__(self, sparse: SparseValues, packed: bool) -> None:
        self._sparse, self.dim, self.packed = sparse, sparse.dim, packed
        self.seals, self.damage = NO_SEALS, ""

    @cached_property
    def array(self) -> np.ndarray:  # type: ignore[override]
        matrix = self._sparse.unpacked()
        if self.packed:
            return Values.of_bits(matrix).array
        return frozen(matrix.view(np.uint8) if matrix.dtype == bool else matrix)

    def __len__(self) -> int:
        return len(self._sparse)

    def __getitem__(self, rows: slice | np.ndarray) -> "Densified":
        return Densified(self._sparse[rows], self.packed)
