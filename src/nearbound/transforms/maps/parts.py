"""Describes a row as a non-negative mix of parts or topics. Each row iterates until it alone has converged."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from nearbound.runtime.jit import frozen, inner, kernel
from nearbound.transforms.maps.base import Map, require_non_negative
from nearbound.transforms.maps.sparse import SparseMap, csr_parts

_MIX_SWEEPS, _MIX_TOLERANCE = 500, 1e-4  # of the largest share
_TOPIC_ROUNDS, _TOPIC_TOLERANCE = 100, 1e-3  # scikit-learn's


@kernel
def _solve_mixes(gram: Any, slopes: Any, mix: Any, out: Any) -> None:
    """Coordinate descent for non-negative least squares. `out` comes in holding each row's products with the parts."""
    for row in range(len(out)):
        for j in range(len(mix)):
            slopes[j], mix[j] = out[row, j], 0
        for _ in range(_MIX_SWEEPS):
            moved, largest = 0.0, 0.0
            for part in range(len(mix)):
                line = gram[part]
                change = max(slopes[part] / line[part], -mix[part]) if line[part] > 0 else 0.0
                if change:
                    mix[part] += change
                    for j in range(len(mix)):
                        slopes[j] -= change * line[j]
                moved, largest = max(moved, change * change * line[part]), max(largest, mix[part] ** 2 * line[part])
            if moved <= _MIX_TOLERANCE**2 * largest:
                break
        for j in range(len(mix)):
            out[row, j] = mix[j]


@dataclass(frozen=True, eq=False)
class Mixture(Map):
    """The w ≥ 0 that brings w @ parts nearest to the row."""

    products: Map  # row @ parts.T
    gram: np.ndarray  # (outputs, outputs) float64: parts @ parts.T

    @property
    def shape(self) -> tuple[int | None, int]:
        return self.products.shape

    @property
    def dtype(self) -> np.dtype | None:
        return self.products.dtype

    def _rows_at_once(self, rows: Any, inputs: int, outputs: int) -> int:
        return min(self.products._rows_at_once(rows, inputs, outputs), 2**18 // outputs**2 + 1)

    def apply(self, rows: Any, threads: int, name: str = "X") -> Any:
        require_non_negative(rows, name)
        return super().apply(rows, threads, name)

    def fill(self, rows: Any, out: np.ndarray) -> bool:
        if finite := self.products.fill(rows, out):
            _solve_mixes(frozen(self.gram), *np.empty((2, len(self.gram))), out)
        return finite


@inner
def _exp_digamma(x: float) -> float:
    below = 0.0
    while x < 6:  # the series needs a large argument
        below, x = below + 1 / x, x + 1
    square = 1 / (x * x)
    return x * math.exp(-below - 0.5 / x - square * (1 / 12 - square * (1 / 120 - square / 252)))


@kernel
def _infer_topics(starts: Any, columns: Any, counts: Any, words: Any, prior: float, space: Any, out: Any) -> bool:
    shares, odds, pulls = space[0], space[1], space[2]
    topics, finite = len(shares), True
    for row in range(len(out)):
        for j in range(topics):
            shares[j] = odds[j] = 1
        for _ in range(_TOPIC_ROUNDS):
            for j in range(topics):
                pulls[j] = 0
            for place in range(starts[row], starts[row + 1]):
                line, total = words[columns[place]], 1e-100
                for j in range(topics):
                    total += odds[j] * line[j]
                weight = counts[place] / total
                for j in range(topics):
                    pulls[j] += weight * line[j]
            moved = 0.0
            for j in range(topics):
                share = prior + odds[j] * pulls[j]
                moved, shares[j] = moved + abs(share - shares[j]), share
                odds[j] = _exp_digamma(share)
            if not moved >= _TOPIC_TOLERANCE * topics:
                break
        total = 0.0
        for j in range(topics):
            total += shares[j]
        finite &= total < np.inf
        for j in range(topics):
            out[row, j] = shares[j] / total
    return finite


@dataclass(frozen=True, eq=False)
class Topics(SparseMap):
    """A document's shares of the topics, by the variational updates of Hoffman, Blei and Bach (2010)."""

    words: np.ndarray  # (inputs, outputs) float32 or float64: exp E[log p(word | topic)]
    prior: float

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.words), self.words.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.words.dtype

    def _rows_at_once(self, rows: Any, inputs: int, outputs: int) -> int:
        return super()._rows_at_once(rows, inputs, _TOPIC_ROUNDS * outputs)

    def apply(self, rows: Any, threads: int, name: str = "X") -> Any:
        require_non_negative(rows, name)
        return super().apply(rows, threads, name)

    def fill(self, rows: Any, out: np.ndarray) -> bool:
        space = np.empty((3, out.shape[1]))
        return _infer_topics(*csr_parts(rows, np.float64), frozen(self.words), self.prior, space, out)
