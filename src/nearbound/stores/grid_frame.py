"""Byte codes on one grid for all rows, whose gaps bound Manhattan and Chebyshev distances.

By the triangle inequality, the distance between two rows is within the two rounding errors of the
distance between their grid points. A row's error is its slack, and a query's goes into its margin.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearbound.metrics.base import Geometry
from nearbound.runtime.jit import frozen, generic, inner
from nearbound.runtime.lanes import F64, I8, I32, Code, Pointer, Value, Variable, emitted
from nearbound.stores.encoded import VECTOR, encode_rows
from nearbound.stores.product_frame import BIAS_ROUNDING
from nearbound.stores.values import widen


class GapSumGrid(NamedTuple):
    edges: np.ndarray  # (2,) int64: one level
    unit: float  # grid steps in one unit of distance
    origin: np.ndarray  # (padded dim,) float64


class GapMaxGrid(NamedTuple):
    edges: np.ndarray
    unit: float
    origin: np.ndarray


def fit_grid(sample: np.ndarray, geometry: Geometry) -> GapSumGrid | GapMaxGrid:
    """Span each dimension's range, but for far outliers, with the step that the widest needs."""
    sample, dim = sample.astype(np.float64), sample.shape[1]
    spreads = abs(sample - np.median(sample[:: -(-len(sample) // 63)], axis=0)).max(axis=1)
    usual = sample[spreads <= 10 * np.quantile(spreads, 0.9)]
    low, high = usual.min(axis=0), usual.max(axis=0)
    widest = float((high - low).max())
    unit = 255 / widest if widest > 1e-100 else 1.0
    origin = np.zeros(dim + VECTOR - 1 & -VECTOR)
    origin[:dim] = low - np.floor((255 - (high - low) * unit) / 2).clip(0) / unit
    kind = GapSumGrid if geometry is Geometry.GAP_SUM else GapMaxGrid
    return kind(frozen(np.array([0, dim], np.int64)), unit, frozen(origin))


@emitted(types.UniTuple(types.float64, 3))
def _round_to_grid(code: Code, frame: Any, row: Pointer, out: Pointer) -> tuple[Value, Value, Value]:
    """Returns the bytes' sum, and the metric's size of the rounding inside the grid and of the part outside it."""
    combine = Value.__add__ if frame.kind is GapSumGrid else Value.at_least
    total, inside, outside = (Variable(code.constant(0, F64, VECTOR)) for _ in range(3))
    with code.loop(0, frame.origin.shape[0], VECTOR) as at:
        value = ((row + at).load(VECTOR) - (frame.origin + at).load(VECTOR)) * frame.unit
        clamped = (value > 0).choose(value, 0).at_most(255)
        rounded = clamped.rounded()
        (out + at).store(rounded.to(I32).to(I8))
        total.value += rounded
        inside.value = combine(inside.value, abs(clamped - rounded))
        outside.value = combine(outside.value, abs(value - clamped))
    return total.value.fold(), inside.value.fold(combine), outside.value.fold(combine)


@generic
def _describe(frame: Any, total: Any, inside: Any, outside: Any, as_query: Any) -> Any:
    """The scale, the vector's own part of the cost, and its error."""


@_describe.of(GapSumGrid)
def _describe_sum(frame: Any, total: Any, inside: Any, outside: Any, as_query: Any) -> Any:
    # Σ|q - x| = Σq + Σx - 2 Σ min(q, x). What a query has outside the grid adds to its distance from any row
    # inside; a row outside can win that back, but no more than its own part outside.
    return (2.0, total + outside, inside) if as_query else (1.0, total, inside + outside)


@_describe.of(GapMaxGrid)
def _describe_max(frame: Any, total: Any, inside: Any, outside: Any, as_query: Any) -> Any:
    return -1.0 if as_query else 1.0, 0.0, inside + outside


@inner
def _encode_one(frame: Any, widened: Any, as_query: bool, out: Any, place: int) -> None:
    total, inside, outside = _round_to_grid(frame, widened, out.bytes[place])
    scale, own, error = _describe(frame, total, inside, outside, as_query)
    error += BIAS_ROUNDING * (255 + 2 * total + inside) + 1e-10 * outside
    out.scales[place, 0], out.slacks[place, 0] = scale, 1.0 if as_query else error * (1 + BIAS_ROUNDING)
    # A row's true cost lies within `error` either side, so one key may need twice that to be compared with another.
    out.biases[place], out.offsets[place], out.margins[place] = own, own, 2 * error
    out.norms[place] = 0


@encode_rows.of(GapSumGrid, GapMaxGrid)
def _encode_on_grid(frame: Any, rows: Any, picks: Any, as_queries: Any, space: Any, out: Any) -> Any:
    for place in range(len(picks)):
        widen(rows, picks[place], space.widened)
        _encode_one(frame, space.widened, as_queries, out, place)
