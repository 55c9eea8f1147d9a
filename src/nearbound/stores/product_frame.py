"""Byte codes whose products bound q·x.

With q' and x' as decoded from their bytes, the levels seen so far and the rest give

    |q·x - Σ q'·x'| ≤ Σ (|q||x - x'| + |q - q'||x'|) + |q_rest||x_rest|.

Cauchy-Schwarz turns that sum of products into one product of two slacks, where for any weight w

    slack² = Σ (w (|v| + |v - v'|)² + |v - v'|² / w) + |v_rest|² + (float rounding) |v|².
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearbound.metrics.base import Geometry
from nearbound.runtime import instructions
from nearbound.runtime.instructions import BLOCK_STEPS, ROW_NORM_LIMIT
from nearbound.runtime.jit import frozen, inner, kernel
from nearbound.runtime.lanes import F32, F64, I8, I32, Code, Pointer, Value, Variable, emitted, prefetch_row
from nearbound.stores.encoded import VECTOR, Encoded, encode_rows
from nearbound.stores.values import Values, widen
from nearbound.transforms.linear import PANEL, as_panels, multiply

_WEIGHT = 0.009  # the slack is tightest where this is the relative error of rounding
MISS_IN_A_SLACK = math.sqrt(_WEIGHT)  # a vector is within this share of its last slack from what its bytes say
_FLOAT32, _FLOAT64 = 2.0**-24, 2.0**-53  # unit roundoffs
_TINY = 1e-15  # squares of float32 values below this could vanish
_WILD = 1e30  # a squared length past this could overflow float32, so such a row is always a candidate
_FETCHED_AHEAD = 2048  # bytes of rows
BIAS_ROUNDING = 1e-6  # by how much of itself a bias is rounded down


def _median(rows: np.ndarray) -> np.ndarray:
    """Of each column. On a small sample, `np.median` takes several times as long as sorting."""
    ordered = np.sort(rows, axis=0)
    return (ordered[len(rows) - 1 >> 1] + ordered[len(rows) >> 1]) / 2


class ProductFrame(NamedTuple):
    """The map from values to the space that is rounded: make unit length, centre, scale, rotate."""

    edges: np.ndarray  # (levels + 1,) int64: the dimensions where levels begin and end
    unit: float  # costs are multiplied by this, which keeps them near 1
    centre: np.ndarray  # (padded dim,) float64
    witness: np.ndarray  # (padded dim,) float64: a vector's product with it is its fingerprint
    rotation: np.ndarray  # (panels, dim, PANEL) float32; no panels for no rotation
    directions: bool  # whether only directions count
    products: bool  # whether the cost is -q·x, for which queries are not centred and rows have no bias

    @classmethod
    def fit(cls, sample: np.ndarray, geometry: Geometry) -> "ProductFrame":
        """One level and no rotation. Far outliers move neither the centre nor the scale."""
        sample, dim = sample.astype(np.float64), sample.shape[1]
        if geometry is Geometry.DIRECTIONS:
            norms = np.sqrt(np.einsum("ij,ij->i", sample, sample))
            sample /= np.where(norms > 0, norms, 1)[:, None]
        gaps = sample - _median(sample[:: -(-len(sample) // 63)])
        spreads = np.sqrt(np.einsum("ij,ij->i", gaps, gaps))
        typical = float(_median(apart)) if len(apart := spreads[spreads > 1e-100]) else 1.0
        centre = np.zeros(dim + PANEL - 1 & -PANEL)
        centre[:dim] = sample[spreads <= 10 * typical].mean(axis=0)
        witness = np.sin(np.arange(1.0, len(centre) + 1) ** 2)
        flags = geometry is Geometry.DIRECTIONS, geometry is Geometry.PRODUCTS
        return cls(
            frozen(np.array([0, dim], np.int64)),
            typical**-2,
            frozen(centre),
            frozen(witness),
            as_panels(np.empty((dim, 0))),
            *flags,
        )

    def with_levels(self, edges: list[int], rotation: np.ndarray | None) -> "ProductFrame":
        panels = self.rotation if rotation is None else as_panels(rotation)
        return self._replace(edges=frozen(np.array(edges, np.int64)), rotation=panels)

    def place(self, rows: np.ndarray, picks: np.ndarray | None = None, as_queries: bool = False) -> np.ndarray:
        """The picked rows, or all, as they are before rotation, for fitting. Far outliers are pulled in."""
        picks, dim = np.arange(len(rows)) if picks is None else picks, rows.shape[1]
        placed, given = np.empty((len(picks), len(self.centre)), np.float32), Values(np.ascontiguousarray(rows)).rows()
        space = np.zeros(len(self.centre)), Encoded.empty(1, dim, 1)
        _place_rows(self, given, picks.astype(np.int32), as_queries, space, placed)
        return placed.clip(-1e6, 1e6, out=placed)[:, :dim]


@emitted(types.float64)
def _dot(code: Code, a: Pointer, b: Pointer) -> Value:
    total = Variable(code.constant(0, F64, 32))
    with code.loop(0, a.shape[0], 32) as at:
        total.value += (a + at).load(32) * (b + at).load(32)  # not fused, so every processor agrees
    return total.value.fold()


@emitted(types.float64)
def _shift(code: Code, row: Pointer, stretch: Value, centre: Pointer, pull: Value, scale: Value, out: Pointer) -> Value:
    """out = (row * stretch - centre * pull) * scale. Returns its squared length."""
    total = Variable(code.constant(0, F64, 32))
    with code.loop(0, row.shape[0], 32) as at:
        moved = ((row + at).load(32) * stretch - (centre + at).load(32) * pull) * scale
        total.value = moved.times_plus(moved, total.value)
        (out + at).store(moved.to(F32))
    return total.value.fold()


@emitted(types.UniTuple(types.float32, 3))
def _round_level(
    code: Code, values: Pointer, start: Value, stop: Value, as_query: Value, out: Pointer, corrections: Pointer
) -> tuple[Value, Value, Value]:
    """Round values[start:stop] to bytes. Returns the scale, the squared length and the squared error."""
    path, block = instructions.active(), 4 * BLOCK_STEPS
    square, error, peak = (Variable(code.constant(0, F32, VECTOR)) for _ in range(3))
    heaviest = Variable(code.constant(0, F32, 4))  # the largest squared norm that one 16-bit sum sees
    with code.loop(start, stop, block) as first:
        part = Variable(code.constant(0, F32, VECTOR))
        with code.loop(first, (first + block).at_most(stop), VECTOR) as at:
            value = (values + at).load(VECTOR)
            part.value, peak.value = value.times_plus(value, part.value), abs(value).at_least(peak.value)
        quarters = part.value.fold(lanes=4)
        heaviest.value = (quarters + quarters.pick([1, 0, 3, 2])).at_least(heaviest.value)
        square.value += part.value

    def limit(for_query: float, for_row: float) -> Value:
        return as_query.choose(code.constant(for_query, F32), for_row)

    scale = (peak.value.fold(Value.at_least) / limit(path.query_limit, 127)).at_least(_TINY)
    scale = scale.at_least(heaviest.value.fold(Value.at_least).sqrt() / limit(path.query_norm_limit, ROW_NORM_LIMIT))
    inverse, offset = 1 / scale, as_query.choose(code.constant(0, I32), 128)
    span = block if path.narrow_sums else 2**30
    with code.loop(start, stop, span) as first:
        total = Variable(code.constant(0, I32, VECTOR))
        with code.loop(first, (first + span).at_most(stop), VECTOR) as at:
            value = (values + at).load(VECTOR)
            rounded = (value * inverse).rounded()
            missed = value - rounded * scale
            error.value, total.value = missed.times_plus(missed, error.value), total.value + rounded.to(I32)
            (out + at).store((rounded.to(I32) + offset).to(I8))
        sums = total.value.fold(lanes=4)
        corrections[first // VECTOR] = path.correction(sums[0] + sums[1], sums[2] + sums[3])
    return scale, square.value.fold(), error.value.fold()


@inner
def place_row(frame: Any, widened: Any, as_query: bool, placed: Any, out: Any, place: int) -> None:
    scale, dim = math.sqrt(frame.unit), frame.edges[-1]
    norm, fingerprint = math.sqrt(_dot(widened[:dim], widened)), _dot(widened[:dim], frame.witness)
    stretch = 1 / norm if frame.directions and norm > 0 else 1.0
    square = _shift(widened, stretch, frame.centre, 0.0 if as_query and frame.products else 1.0, scale, placed)
    # `own` is this vector's own part of the cost; `size` is what float64 rounding of a distance is relative to.
    own, size = square / 2, square
    if frame.directions:
        own += frame.unit / 2 if norm == 0 else 0.0  # puts a zero vector at cosine 0 from everything
        size += frame.unit
    if frame.products:
        own = -_dot(widened, frame.centre) * frame.unit if as_query else 0.0
        size = norm * math.sqrt(_dot(frame.centre, frame.centre)) * frame.unit
    out.norms[place], out.offsets[place], out.fingerprints[place] = norm, own, fingerprint
    out.margins[place] = 8 * (dim + 16) * _FLOAT64 * size + 1e-30 + 1e-300 * frame.unit
    out.biases[place] = own * (1 - BIAS_ROUNDING)
    out.slacks[place, 0] = 0
    if not max(square, abs(0.0 if as_query else own)) < _WILD:
        _shift(widened, 0.0, frame.centre, 0.0, 0.0, placed)
        out.biases[place], out.slacks[place, 0] = 0, np.inf


@kernel
def _place_rows(frame: Any, rows: Any, picks: Any, as_queries: bool, space: Any, placed: Any) -> None:
    widened, unused = space
    for n in range(len(picks)):
        prefetch_row(rows.data, picks[min(n + 2, len(picks) - 1)])
        widen(rows, picks[n], widened)
        place_row(frame, widened, as_queries, placed[n], unused, np.int64(0))


@inner
def round_row(frame: Any, values: Any, as_query: bool, out: Any, place: int) -> None:
    dim, levels = frame.edges[-1], len(frame.edges) - 1
    slacks = out.slacks[place]
    unbounded = slacks[0]
    # A rotation in float32 moves a vector by at most dim^1.5 roundoffs of its length.
    rounding = _FLOAT32 * (64 + (2.2 * dim * math.sqrt(dim) if len(frame.rotation) else 0))
    whole, doubt = 0.0, 0.0
    for level in range(levels):
        start, stop = frame.edges[level], frame.edges[level + 1]
        scale, square, error = _round_level(values, start, stop, as_query, out.bytes[place], out.corrections[place])
        missed = math.sqrt(error) + _TINY
        length = math.sqrt(square) + missed
        whole, doubt = whole + square, doubt + _WEIGHT * length * length + missed * missed / _WEIGHT
        out.scales[place, level], slacks[level] = scale, doubt
        for earlier in range(level):
            slacks[earlier] += square
    for level in range(levels):
        slacks[level] = math.sqrt(slacks[level] + rounding * whole) * (1 + _FLOAT32 * (dim + 64)) + unbounded


@encode_rows.of(ProductFrame)
def _encode_products(frame: Any, rows: Any, picks: Any, as_queries: Any, space: Any, out: Any) -> Any:
    block, rotates, lead = space.floats.shape[1], len(frame.rotation) > 0, 1 + _FETCHED_AHEAD // rows.data.shape[1]
    for first in range(0, len(picks), block):
        count = min(block, len(picks) - first)
        for n in range(count):
            prefetch_row(rows.data, picks[min(first + n + lead, len(picks) - 1)])
            widen(rows, picks[first + n], space.widened)
            place_row(frame, space.widened, as_queries, space.floats[0, n], out, first + n)
        multiply(space.floats[0], count, frame.rotation, space.floats[1])
        for n in range(count):
            round_row(frame, space.floats[np.int64(rotates), n], as_queries, out, first + n)
