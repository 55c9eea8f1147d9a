"""Centres and multiplies dense rows, and turns such outputs into bits, classes or probabilities."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numba import types

from nearbound.runtime import instructions
from nearbound.runtime.jit import aligned_zeros, kernel
from nearbound.runtime.lanes import F32, F64, I32, VOID, Code, Pointer, Value, Variable, emitted
from nearbound.transforms.linear import as_panels, multiply_columns
from nearbound.transforms.maps.ahead import Ahead
from nearbound.transforms.maps.base import Map, as_floats, zero_padded

_LANES = 16
BLOCK = 48  # rows that are centred at a time, and stay in the cache for all panels


@emitted()
def multiply_block(
    code: Code, rows: Pointer, count: Value, panels: Pointer, width: Value, upcoming: Pointer, out: Pointer
) -> None:
    """The sums of `linear.multiply`, without the work on a last panel's padding, which few components mostly are."""
    wide, ahead = instructions.has_wide_registers(), Ahead(upcoming)
    lanes = (16 if wide else 8) // (1 if panels.element == F32 else 2)
    shapes = {4: 6, 3: 8, 2: 8, 1: 8} if wide else {2: 6, 1: 6}  # rows at once, by the vectors in a line of sums
    with code.loop(0, width, max(shapes) * lanes) as column:
        vectors = ((width - column + (lanes - 1)) // lanes).at_most(max(shapes))
        for across, many in shapes.items():
            with code.when(vectors.equals(across)):
                multiply_columns(rows, count, panels, out, column, range(0, across * lanes, lanes), many, ahead.fetch)


@emitted(types.float64)
def centre_block(code: Code, rows: Pointer, centre: Pointer, out: Pointer) -> Value:
    """Subtract in the centre's type, where float64 keeps a far one from costing digits. Returns the largest size."""
    peaks, width, whole = Variable(code.constant(0, out.element, _LANES)), rows.shape[1], rows.shape[1] & -_LANES
    with code.loop(0, rows.shape[0]) as n:
        own = Variable(code.constant(0, out.element, _LANES))
        for start, stop, some in ((0, whole, None), (whole, width, width - whole)):
            with code.loop(start, stop, _LANES) as at:
                value = (rows.row(n) + at).load(_LANES, some).to(centre.element) - (centre + at).load(_LANES)
                (out.row(n) + at).store(value := value.to(out.element))
                own.value = own.value.at_least(abs(value))
        peaks.value = peaks.value.at_least(own.value)
    return peaks.value.fold(Value.at_least).to(F64)


@emitted(types.boolean)
def _deliver(code: Code, sums: Pointer, bias: Pointer, out: Pointer) -> Value:
    """Add the bias, and return whether all is finite. A bad input reaches every output, even through a zero weight."""
    count, width = out.shape
    zeros = Variable(code.constant(0, out.element, _LANES))
    with code.loop(0, count) as row, code.loop(0, width, _LANES) as at:
        value = (sums.row(row) + at).load(_LANES) + (bias + at).load(_LANES)
        zeros.value = value.times_plus(0, zeros.value)
        wanted = code.counting(I32, _LANES) < (width - at).to(I32)
        code.call(f"llvm.masked.store.{value.suffix}.p0", VOID, value, out.row(row) + at, I32(1), wanted)
    return zeros.value.fold().equals(0)


@kernel
def _project(rows: Any, centre: Any, panels: Any, bias: Any, centred: Any, sums: Any, out: Any) -> bool:
    finite, block = True, len(centred)
    for first in range(0, len(rows), block):
        count = min(block, len(rows) - first)
        centre_block(rows[first : first + count], centre, centred)
        multiply_block(centred, count, panels, out.shape[1], rows[first + count : first + count + block], sums)
        finite &= _deliver(sums, bias, out[first : first + count])
    return finite


@dataclass(frozen=True, eq=False)
class Affine(Map):
    """(row - centre) @ weights + bias, summed in order of input and in the weights' type."""

    weights: np.ndarray  # (inputs, outputs) float32 or float64
    centre: np.ndarray  # (inputs,) float64
    bias: np.ndarray  # (outputs,) like the weights

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.centre), len(self.bias)

    @property
    def dtype(self) -> np.dtype:
        return self.weights.dtype

    @cached_property
    def _operands(self) -> tuple[np.ndarray, ...]:
        centre, bias = (zero_padded(part, _LANES) for part in (self.centre, self.bias))
        return centre, as_panels(self.weights, self.dtype), bias

    def fill(self, rows: Any, out: np.ndarray) -> bool:
        (centre, panels, bias), block = self._operands, min(BLOCK, len(out))
        centred = (aligned_zeros if block == BLOCK else np.zeros)((block, len(centre) + _LANES), self.dtype)
        sums = (aligned_zeros if block == BLOCK else np.zeros)((block, len(bias)), self.dtype)
        return _project(as_floats(rows), centre, panels, bias, centred, sums, out)


@dataclass(frozen=True, eq=False)
class Activated(Map):
    """Another map's outputs through "relu" or "softmax", or as bits: those "positive", or the first "largest"."""

    inner: Map
    activation: str

    @property
    def shape(self) -> tuple[int | None, int]:
        return self.inner.shape

    @property
    def dtype(self) -> np.dtype | None:
        return self.inner.dtype if self.activation in ("relu", "softmax") else np.dtype(bool)

    def _rows_at_once(self, rows: Any, inputs: int, outputs: int) -> int:
        return self.inner._rows_at_once(rows, inputs, outputs)

    def fill(self, rows: Any, out: np.ndarray) -> bool:
        scores = np.empty(out.shape, self.inner.dtype) if out.dtype == bool else out
        if not self.inner.fill(rows, scores):
            return False
        if self.activation == "relu":
            np.maximum(scores, 0, out=out)
        elif self.activation == "softmax":
            np.exp(scores - scores.max(axis=1, keepdims=True), out=out)
            out /= out.sum(axis=1, keepdims=True)
        elif self.activation == "positive":
            np.greater(scores, 0, out=out)
        else:
            np.equal(scores.argmax(axis=1)[:, None], np.arange(out.shape[1]), out=out)
        return True
