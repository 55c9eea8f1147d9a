"""The rows' own values, from which every reported distance is computed."""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearbound.files.errors import BadFile
from nearbound.metrics.base import Metric
from nearbound.metrics.pairs import (
    LANES,
    ROWS_AT_ONCE,
    Element,
    each_vector,
    measure_address,
    unpack_address,
    widen_address,
)
from nearbound.runtime.jit import aligned_zeros, frozen
from nearbound.runtime.lanes import F64, VOID, Code, Pointer, Value, Variable, emitted
from nearbound.runtime.threads import run_slices
from nearbound.stores.seals import NO_SEALS, Seals, emit_test, sum_rows, test_rows


class Rows(NamedTuple):
    """A matrix of any element type, as kernels see it."""

    data: np.ndarray  # (rows, bytes) uint8
    width: int  # elements in a row
    widen: int  # address of the routine that reads one


class Measure(NamedTuple):
    """What one thread needs to compute true distances from a batch of queries to stored rows."""

    data: np.ndarray  # (rows, bytes) uint8
    seals: Seals
    dim: int
    routine: int
    queries: Rows
    widened: np.ndarray  # (slots, padded width) float64: the queries in use
    distances: np.ndarray  # (slots, room) float64: the latest result


class Values:
    """A C-contiguous matrix. `packed` rows hold 64 booleans in each element."""

    def __init__(self, array: np.ndarray, dim: int | None = None, packed: bool = False) -> None:
        self.array = frozen(array)
        self.dim = array.shape[1] if dim is None else dim
        self.packed = packed
        self.seals, self.damage = NO_SEALS, ""  # for values in a mapped file; `damage` is the error to raise

    @classmethod
    def of_bits(cls, matrix: np.ndarray) -> "Values":
        """Pack which values are non-zero."""
        count, dim = matrix.shape
        words = np.zeros((count, -(-dim // 64)), np.uint64)
        step = 2**22 // dim
        for start in range(0, count, step):
            bits = matrix[start : start + step].astype(bool, copy=False)
            words[start : start + step].view(np.uint8)[:, : -(-dim // 8)] = np.packbits(bits, axis=1, bitorder="little")
        return cls(words, dim, packed=True)

    def __len__(self) -> int:
        return len(self.array)

    @property
    def row_bytes(self) -> int:
        return self.array.shape[1] * self.array.itemsize  # a lone row's stride can be anything

    @property
    def is_short_bits(self) -> bool:
        """Whether a row would fill at most half of a vector."""
        return self.packed and self.array.shape[1] <= LANES // 2

    def __getitem__(self, rows: slice | np.ndarray) -> "Values":
        self.require_intact(rows)
        if isinstance(rows, np.ndarray) and rows.dtype != bool:  # for which `take` is the faster
            return Values(self.array.take(rows, 0), self.dim, self.packed)
        return Values(np.ascontiguousarray(self.array[rows]), self.dim, self.packed)

    def require_intact(self, rows: slice | np.ndarray) -> None:
        """Call before reading rows from `array`. Kernels that measure them test their seals themselves."""
        if self.damage:
            picks = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
            data, picks = self.array.view(np.uint8), picks.astype(np.int32)
            run_slices(lambda part: test_rows(self.seals, data, picks[part]), len(picks), 2**25 // data.shape[1], 1)
            self.require_unbroken()

    def require_unbroken(self) -> None:
        """Call after kernels have measured rows."""
        if self.seals.broken[0]:
            raise BadFile(self.damage)

    def checksums(self) -> np.ndarray:
        sums, data = np.empty(len(self), np.int32), self.array.view(np.uint8)
        run_slices(lambda part: sum_rows(data[part], sums[part]), len(self), 2**26 // data.shape[1], 1)
        return sums

    def unpacked(self) -> np.ndarray:
        """(rows, dim), in the stored type."""
        return (
            np.unpackbits(self.array.view(np.uint8), axis=1, count=self.dim, bitorder="little")
            if self.packed
            else self.array
        )

    def rows(self, as_integer: bool = False) -> Rows:
        element = Element(self.array.dtype.str, as_integer, self.packed)
        return Rows(self.array.view(np.uint8), self.array.shape[1], widen_address(element))

    def numbers(self) -> Rows:
        """The rows as `dim` float64 numbers each, also when they are packed."""
        if not self.packed:
            return self.rows()
        return Rows(self.array.view(np.uint8), self.dim, unpack_address())

    def measure(
        self, metric: Metric, queries: "Values", slots: int, room: int, layout: Any = measure_address
    ) -> Measure:
        """Space to compare `slots` of the queries at a time with up to `room` rows, by the routine of a `layout`."""
        as_integer = metric.counts_matches and self.array.dtype.kind in "iu" and queries.array.dtype.kind in "iu"
        routine = layout(metric, Element(self.array.dtype.str, as_integer, self.packed))
        widened = aligned_zeros((slots, self.array.shape[1] + LANES - 1 & -LANES), np.float64)
        distances = np.empty((slots, room + ROWS_AT_ONCE))
        return Measure(
            self.array.view(np.uint8), self.seals, self.dim, routine, queries.rows(as_integer), widened, distances
        )


@emitted(types.boolean)
def is_ordinary(code: Code, measure: Any) -> Value:
    """Whether no seal is broken and the first query is packed, or is float64 with a length far inside every limit."""
    rows = measure.queries
    row, total = rows.data.view(F64), Variable(code.constant(0, F64, LANES))

    def add(offset: Value, count: Value | None) -> None:
        values = (row + offset).load(LANES, count)
        total.value = values.times_plus(values, total.value)

    each_vector(code, rows.width, add)
    square = total.value.fold()
    return (((square > 1e-100) & (square < 1e100)) | (rows.width < measure.dim)) & measure.seals.broken[0].equals(0)


@emitted()
def widen(code: Code, rows: Any, row: Value, out: Pointer) -> None:
    """Write a row as float64, zero-padded to whole vectors."""
    code.call(rows.widen, VOID, rows.data.row(row), rows.width, out)


@emitted()
def measure_rows(code: Code, measure: Any, slots: Value, picks: Pointer, count: Value) -> None:
    """Fill measure.distances[:slots, :count] from the widened queries and the rows in `picks`."""
    emit_test(code, measure.seals, measure.data, picks, count)
    widened, distances = measure.widened, measure.distances
    arguments = (picks, count, widened, slots, widened.shape[1], distances, distances.shape[1])
    code.call(measure.routine, VOID, measure.data, measure.queries.width, measure.dim, *arguments)
