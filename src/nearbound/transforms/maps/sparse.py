"""Multiplies sparse rows by dense or sparse weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nearbound.runtime.jit import frozen, kernel
from nearbound.runtime.lanes import prefetch_row
from nearbound.transforms.maps.base import VALUES_AT_ONCE, Map, as_csr, is_sparse

_AHEAD = 6  # non-zeros between asking for a row of weights and using it


def csr_parts(rows: Any, dtype: Any) -> tuple[np.ndarray, ...]:
    """The starts, columns and values, each in one type so that a kernel compiles once."""
    rows = rows if is_sparse(rows) else as_csr(rows)
    parts = (rows.indptr, np.int64), (rows.indices, np.int32), (rows.data, dtype)
    with np.errstate(over="ignore"):  # the kernels report what is not finite
        return tuple(frozen(np.ascontiguousarray(part, kind)) for part, kind in parts)


@dataclass(frozen=True, eq=False)
class SparseMap(Map):
    """A map that visits only the non-zero values."""

    def _rows_at_once(self, rows: Any, inputs: int, outputs: int) -> int:
        filled = len(rows.data) // max(1, rows.shape[0]) + 1 if is_sparse(rows) else inputs
        return max(1, min(VALUES_AT_ONCE // max(8 * filled, outputs), 64 * VALUES_AT_ONCE // (filled * outputs)))


@kernel
def _add_lines(starts: Any, columns: Any, values: Any, weights: Any, bias: Any, out: Any) -> bool:
    finite = True
    for row in range(len(out)):
        sums = out[row]
        for j in range(len(sums)):
            sums[j] = bias[j]
        for place in range(starts[row], starts[row + 1]):
            prefetch_row(weights, columns[min(place + _AHEAD, len(columns) - 1)])
            value, line = values[place], weights[columns[place]]
            for j in range(len(sums)):
                sums[j] += value * line[j]
        for j in range(len(sums)):
            finite &= abs(sums[j]) < np.inf
    return finite


@dataclass(frozen=True, eq=False)
class SparseAffine(SparseMap):
    """row @ weights + bias, summed in order of column."""

    weights: np.ndarray  # (inputs, outputs) float32 or float64
    bias: np.ndarray  # (outputs,) like the weights

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.weights), len(self.bias)

    @property
    def dtype(self) -> np.dtype:
        return self.weights.dtype

    def fill(self, rows: Any, out: np.ndarray) -> bool:
        return _add_lines(*csr_parts(rows, self.dtype), frozen(self.weights), frozen(self.bias), out)


@kernel
def _scatter(starts: Any, columns: Any, values: Any, firsts: Any, targets: Any, weights: Any, out: Any) -> bool:
    finite = True
    for row in range(len(out)):
        sums = out[row]
        for j in range(len(sums)):
            sums[j] = 0
        for place in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):  # unsigned: no test for wrapping
            value, column = values[place], np.uint32(columns[place])
            finite &= abs(value) < np.inf
            for entry in range(np.uint64(firsts[column]), np.uint64(firsts[column + 1])):
                sums[np.uint32(targets[entry])] += value * weights[entry]
        for j in range(len(sums)):
            finite &= abs(sums[j]) < np.inf
    return finite


@dataclass(frozen=True, eq=False)
class Scattered(SparseMap):
    """row @ weights, for an (inputs, outputs) matrix of weights in CSR form."""

    firsts: np.ndarray  # (inputs + 1,) int64
    targets: np.ndarray  # (entries,) int32
    weights: np.ndarray  # (entries,) float32 or float64
    outputs: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.firsts) - 1, self.outputs

    @property
    def dtype(self) -> np.dtype:
        return self.weights.dtype

    def _rows_at_once(self, rows: Any, inputs: int, outputs: int) -> int:
        spread = super()._rows_at_once(rows, inputs, 8 * len(self.weights) // inputs + 1)
        return max(1, min(spread, VALUES_AT_ONCE // outputs))

    def fill(self, rows: Any, out: np.ndarray) -> bool:
        return _scatter(*csr_parts(rows, self.dtype), *map(frozen, (self.firsts, self.targets, self.weights)), out)
