"""Rows and queries rounded to bytes, with what is needed to bound the error of that rounding.

The dimensions are cut into *levels*. After levels 0..l, a query q and a row x have the estimate

    cost ≈ bias[x] - Σ scale[q, level] * scale[x, level] * (their bytes, paired)

which is within slack[q, l] * slack[x, l] of the true cost less offset[q].
"""

from typing import Any, NamedTuple

import numpy as np

from nearbound.runtime.jit import aligned_zeros, generic, kernel
from nearbound.stores.values import Values
from nearbound.transforms.linear import PANEL

VECTOR = 16  # bytes that are rounded at a time; levels begin on multiples of it
_BLOCK_ROWS = 96  # rows that are rotated together


class Encoded(NamedTuple):
    bytes: np.ndarray  # (count, padded dim) uint8; signed for a query whose bytes are multiplied
    scales: np.ndarray  # (count, levels) float32
    slacks: np.ndarray  # (count, levels) float32
    corrections: np.ndarray  # (count, padded dim / VECTOR) int32: what a query's sums start from
    biases: np.ndarray  # (count,) float32, rounded down; rows only
    offsets: np.ndarray  # (count,) float64; queries only
    margins: np.ndarray  # (count,) float64: the error that depends on the query alone
    norms: np.ndarray  # (count,) float64, of the values as given
    fingerprints: np.ndarray  # (count,) float64: the same for equal vectors, and rarely for others

    @classmethod
    def empty(cls, count: int, dim: int, levels: int) -> "Encoded":
        vectors = -(-dim // VECTOR)
        scales, slacks = np.empty((2, count, levels), np.float32)
        corrections, biases = np.zeros((count, vectors), np.int32), np.empty(count, np.float32)
        codes = np.zeros((count, vectors * VECTOR), np.uint8)
        return cls(codes, scales, slacks, corrections, biases, *np.empty((4, count)))


class EncodingSpace(NamedTuple):
    widened: np.ndarray  # (padded dim,) float64
    floats: np.ndarray  # (2, block, padded dim) float32: before and after rotation

    @classmethod
    def empty(cls, count: int, dim: int) -> "EncodingSpace":
        padded = dim + PANEL - 1 & -PANEL
        return cls(aligned_zeros(padded, np.float64), aligned_zeros((2, min(count, _BLOCK_ROWS), padded), np.float32))


@generic
def encode_rows(frame: Any, rows: Any, picks: Any, as_queries: Any, space: Any, out: Any) -> Any:
    """Encode rows[picks] into the first places of `out`."""


@kernel
def _encode(frame: Any, rows: Any, picks: Any, as_queries: bool, space: Any, out: Any) -> None:
    encode_rows(frame, rows, picks, as_queries, space, out)


def encode(frame: Any, values: Values, picks: np.ndarray | None = None, as_queries: bool = False) -> Encoded:
    """Encode the picked rows, or all of them."""
    picks = np.arange(len(values), dtype=np.int32) if picks is None else picks.astype(np.int32)
    out = Encoded.empty(len(picks), values.dim, len(frame.edges) - 1)
    _encode(frame, values.numbers(), picks, as_queries, EncodingSpace.empty(len(picks), values.dim), out)
    return out
