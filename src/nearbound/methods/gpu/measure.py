"""True distances in float64, summed in the order of `metrics/pairs.py` so that both devices break ties alike."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nearbound.metrics.base import Geometry, Metric

INTERPRETED = triton.knobs.runtime.interpret  # the interpreter pays by the operation, so it takes larger blocks
NO_ROW = 2**31 - 1  # marks an empty place, and sorts after every row


class Formula(NamedTuple):
    distance: Callable[[torch.Tensor], torch.Tensor]  # from the geometry's measure: cos, q·x or |q - x|²
    cost: Callable[[torch.Tensor], torch.Tensor]  # from a distance, as `Metric.cost_of`


FORMULAS = {
    "cosine": Formula(lambda cos: 1 - cos, lambda distance: distance),
    "angular": Formula(lambda cos: cos.acos() / math.pi, lambda distance: 1 - (distance.clamp(max=1) * math.pi).cos()),
    "dot": Formula(lambda product: 0 - product, lambda distance: distance),
    "euclidean": Formula(torch.sqrt, lambda distance: distance * distance / 2),
    "sqeuclidean": Formula(lambda square: square, lambda distance: distance / 2),
}


def measure(
    metric: Metric, queries: torch.Tensor, members: torch.Tensor, matrix: torch.Tensor, rows: torch.Tensor
) -> torch.Tensor:
    """The distance from each member query to each row on its line of `rows`; infinite at an empty place."""
    out, block = torch.empty_like(rows, dtype=torch.float64), 2**14 if INTERPRETED else 16
    flags = metric.geometry is Geometry.DIRECTIONS, metric.geometry is Geometry.OFFSETS
    _measure[(triton.cdiv(rows.numel(), block),)](
        queries, members, matrix, rows, out, rows.numel(), rows.shape[1], matrix.shape[1], *flags, NO_ROW, block,
        num_warps=1, enable_fp_fusion=False,
    )  # fmt: skip
    return FORMULAS[metric.name].distance(out).masked_fill_(rows == NO_ROW, math.inf)


@triton.jit
def load_wide(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    values = tl.load(pointers, mask, other=0.0)
    if values.dtype == tl.bfloat16:
        values = values.to(tl.float32)
    return values.to(tl.float64)


@triton.jit
def _total(lanes: tl.tensor) -> tl.tensor:
    """Neighbouring lanes added, three times over."""
    return tl.sum(tl.sum(tl.sum(tl.reshape(lanes, (lanes.shape[0], 2, 2, 2)), 3), 2), 1)


@triton.jit(do_not_specialize=["count", "width"])
def _measure(
    queries: tl.tensor,
    members: tl.tensor,
    matrix: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    DIM: tl.constexpr,
    DIRECTIONS: tl.constexpr,
    OFFSETS: tl.constexpr,
    NO_ROW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pairs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + pairs, pairs < count, other=NO_ROW).to(tl.int64)
    live = row != NO_ROW
    query = tl.load(members + pairs // width, live, other=0).to(tl.int64)
    sums = tl.zeros((BLOCK, 8), tl.float64)
    query_squares, row_squares = sums, sums
    if tl.min(row) != NO_ROW:
        for first in tl.range(0, DIM, 8, loop_unroll_factor=4):
            at = first + tl.arange(0, 8)[None, :]
            q = load_wide(queries + query[:, None] * DIM + at, live[:, None] & (at < DIM))
            x = load_wide(matrix + row[:, None] * DIM + at, live[:, None] & (at < DIM))
            sums += (q - x) * (q - x) if OFFSETS else q * x
            if DIRECTIONS:
                query_squares += q * q
                row_squares += x * x
    total = _total(sums)
    if DIRECTIONS:
        lengths = tl.sqrt(_total(query_squares) * _total(row_squares))
        total = tl.maximum(tl.minimum(total / tl.where(lengths > 0, lengths, 1.0), 1.0), -1.0)
    tl.store(out + pairs, total, pairs < count)
