"""Centres and multiplies dense rows, and turns such outputs into bits, classes or probabilities."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nearbound.runtime.jit import aligned_zeros, frozen, kernel
from nearbound.transforms.linear import PANEL, as_panels, multiply
from nearbound.transforms.maps.base import Map, as_floats

_BLOCK = 48  # rows that are centred at a time, and stay in the cache for all panels


@kernel
def _project(rows: Any, centre: Any, panels: Any, bias: Any, centred: Any, sums: Any, out: Any) -> bool:
    finite = True
    for first in range(0, len(rows), len(centred)):
        count = min(len(centred), len(rows) - first)
        for n in range(count):
            row, target = rows[first + n], centred[n]
            for j in range(len(row)):
                target[j] = row[j] - centre[j]  # in float64, so a far centre costs no digits
        multiply(centred, count, panels, sums)
        for n in range(count):
            line, target = sums[n], out[first + n]
            for j in range(len(target)):
                target[j] = value = line[j] + bias[j]
                finite &= abs(value) < np.inf  # a bad input reaches every output, even through a zero weight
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
        return frozen(self.centre), as_panels(self.weights, self.dtype), frozen(self.bias)

    def fill(self, rows: Any, out: np.ndarray) -> bool:
        (inputs, outputs), block = self.shape, min(_BLOCK, len(out))
        centred = np.empty((block, inputs), self.dtype)
        sums = (aligned_zeros if block == _BLOCK else np.empty)((block, outputs + PANEL - 1 & -PANEL), self.dtype)
        return _project(as_floats(rows), *self._operands, centred, sums, out)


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
