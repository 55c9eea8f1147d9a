"""Float16 codes whose products bound q·x.

Vectors are placed as on the CPU (unit length where only directions count, centred, scaled), so that a cost is
own(q) + own(x) - q·x. With q' and x' the codes, a tensor core's sum is within slack(q) slack(x) of q·x, where

    slack² = (w + accumulation) (|v| + |v - v'|)² + |v - v'|² / w

for any weight w. The error |v - v'| is measured, so values that float16 cannot hold only loosen the bound.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nearbound.methods.gpu.measure import INTERPRETED, load_wide
from nearbound.metrics.base import Geometry

STEP = 64  # codes are padded to a multiple of this many dimensions
_LENGTH = tl.constexpr(64.0)  # of a typical code, which leaves float16 room on both sides
_WEIGHT = tl.constexpr(2e-4)  # the slack is tightest where this is the relative error of rounding
_ROUNDING = tl.constexpr(1e-6)  # covers the float32 steps between a sum and its comparison
_WILD = tl.constexpr(1e30)  # a squared length past this could overflow float32, so such a row always survives


class Codes(NamedTuple):
    """A row's cost can be within a limit only if q'·x' + slack(q) slack(x) - bias(q) bias(x) ≥ base - gain limit."""

    halves: torch.Tensor  # (count, padded dim) float16
    slacks: torch.Tensor  # (count,) float32
    biases: torch.Tensor  # (count,) float32: a row's own cost, or what a query was multiplied by
    bases: torch.Tensor  # (count,) float64 for queries; empty for rows
    gains: torch.Tensor  # likewise


class Frame(NamedTuple):
    """The map from values to the space that is rounded."""

    geometry: Geometry
    centre: torch.Tensor  # (dim,) float64
    scale: torch.Tensor  # () float64

    @classmethod
    def fit(cls, sample: torch.Tensor, geometry: Geometry) -> "Frame":
        """By medians, so that far outliers move neither the centre nor the scale."""
        sample = sample.double()
        if geometry is Geometry.DIRECTIONS:
            sample = torch.nn.functional.normalize(sample, eps=1e-100)
        centre = sample.sort(dim=0).values[len(sample) // 2].clone()
        spreads = (sample - centre).norm(dim=1)
        typical = spreads.where(spreads > 1e-60, torch.nan).nanmedian().nan_to_num(1.0)
        return cls(geometry, centre, _LENGTH.value / typical)

    def encode(self, matrix: torch.Tensor, picks: torch.Tensor, as_queries: bool) -> Codes:
        """The codes of the picked rows, in that order."""
        count, dim, block = len(picks), matrix.shape[1], 1024 if INTERPRETED else 16
        codes = Codes(
            matrix.new_empty((count, triton.cdiv(dim, STEP) * STEP), dtype=torch.float16),
            *(matrix.new_empty(count, dtype=torch.float32) for _ in range(2)),
            *(matrix.new_empty(count * as_queries, dtype=torch.float64) for _ in range(2)),
        )
        flags = as_queries, self.geometry is Geometry.DIRECTIONS, self.geometry is Geometry.PRODUCTS
        _encode[(triton.cdiv(count, block),)](
            matrix, picks, count, self.centre, self.scale, *codes, dim, *flags, block, STEP, enable_fp_fusion=True
        )
        return codes


@triton.jit(do_not_specialize=["count"])
def _encode(
    matrix: tl.tensor,
    picks: tl.tensor,
    count: tl.tensor,
    centre: tl.tensor,
    scale: tl.tensor,
    halves: tl.tensor,
    slacks: tl.tensor,
    biases: tl.tensor,
    bases: tl.tensor,
    gains: tl.tensor,
    DIM: tl.constexpr,
    AS_QUERIES: tl.constexpr,
    DIRECTIONS: tl.constexpr,
    PRODUCTS: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live, columns, scale = places < count, tl.arange(0, STEP)[None, :], tl.load(scale)
    starts = matrix + tl.load(picks + places, live, other=0).to(tl.int64)[:, None] * DIM
    zeros, unit = tl.zeros((BLOCK, STEP), tl.float64), scale * scale
    pull: tl.constexpr = 0.0 if AS_QUERIES and PRODUCTS else 1.0

    stretch = tl.full((BLOCK, 1), 1, tl.float64)
    if DIRECTIONS:
        squares = zeros
        for first in range(0, DIM, STEP):
            values = load_wide(starts + first + columns, first + columns < DIM)
            squares += values * values
        norm = tl.sqrt(tl.sum(squares, 1))
        stretch /= tl.where(norm > 0, norm, 1.0)[:, None]

    squares, shifts, sizes = zeros, zeros, zeros
    for first in range(0, DIM, STEP):
        at = first + columns
        values, middle = load_wide(starts + at, at < DIM), load_wide(centre + at, at < DIM)
        placed = (values * stretch - middle * pull) * scale
        squares += placed * placed
        shifts += values * middle
        sizes += tl.abs(values * middle)
    square = tl.sum(squares, 1)
    # `own` is this vector's own part of the cost; `size` is what float64 rounding of a distance is relative to.
    own, size = square / 2, square
    if DIRECTIONS:
        own += tl.where(norm > 0, 0.0, unit / 2)  # puts a zero vector at cosine 0 from everything
        size += unit
    if PRODUCTS:
        own, size = tl.sum(shifts, 1) * unit * (pull - 1), tl.sum(sizes, 1) * unit

    # Each query is brought to the typical length. A short one is not, where that would blow up the rows' biases.
    factor = tl.full((BLOCK,), 1, tl.float64)
    if AS_QUERIES:
        factor = _LENGTH / tl.maximum(tl.sqrt(square), 1e-100 if PRODUCTS else 1e-3)
    errors = zeros
    for first in range(0, DIM, STEP):
        at = first + columns
        placed = load_wide(starts + at, at < DIM) * stretch - load_wide(centre + at, at < DIM) * pull
        placed *= scale * factor[:, None]
        # Without subnormal codes, the bound does not depend on how a tensor core treats them.
        held = tl.where(tl.abs(placed) < 2.0**-14, 0.0, tl.minimum(tl.maximum(placed, -65504.0), 65504.0))
        half = held.to(tl.float32).to(tl.float16)
        tl.store(halves + places[:, None] * tl.cdiv(DIM, STEP) * STEP + at, half, live[:, None])
        errors += (placed - half.to(tl.float64)) * (placed - half.to(tl.float64))
    missed = tl.sqrt(tl.sum(errors, 1)) + 1e-15
    length = tl.sqrt(square) * factor + missed
    # Tensor cores truncate as they add: allow each term two units in the last place of a float32.
    accumulation: tl.constexpr = (DIM + 64) * 2.0**-22
    slack = tl.sqrt(length * length * (accumulation + _WEIGHT) + missed * missed / _WEIGHT) * (1 + _ROUNDING)

    if AS_QUERIES:
        margin = 8 * (DIM + 16) * 2.0**-53 * size + 1e-300 * unit
        tl.store(bases + places, (own - margin) * factor, live)
        tl.store(gains + places, unit * factor, live)
        bias = factor * pull
    else:
        wild = tl.maximum(square, own) > _WILD
        slack, bias = tl.where(wild, float("inf"), slack), tl.where(wild, 0.0, own * (1 - _ROUNDING))
    tl.store(slacks + places, slack.to(tl.float32), live)
    tl.store(biases + places, bias.to(tl.float32), live)
