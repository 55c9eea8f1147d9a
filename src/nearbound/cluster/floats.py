"""Labels dense rows through float32 products. With few centres, and one pass or few dimensions, that beats codes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nearbound.cluster.rows import DenseRows
from nearbound.metrics.base import Metric
from nearbound.runtime.jit import aligned_zeros, kernel
from nearbound.runtime.lanes import F32, I32, Code, Pointer, Value, Variable, emitted
from nearbound.runtime.threads import run_slices
from nearbound.transforms.linear import as_panels
from nearbound.transforms.maps.affine import BLOCK, centre_block, multiply_block
from nearbound.transforms.maps.base import as_floats, float_type, zero_padded

_FLOATS_PAY_ABOVE = 4e6  # rows x centres x dimensions
_MOST_CENTRES = 64  # with more, codes are quicker
_VALUES_IN_A_JOB = 2**20
_LANES = 16


def floats_pay(shape: tuple[int, int], centres: int, metric: Metric) -> bool:
    suits = metric.name in ("sqeuclidean", "cosine") and 1 < centres <= _MOST_CENTRES
    return suits and shape[0] * centres * (shape[1] + 24) > _FLOATS_PAY_ABOVE


class _Scoring(NamedTuple):
    """scores = (row - middle) @ weights + bias"""

    middle: np.ndarray  # (padded dim,) in the rows' float type
    panels: np.ndarray  # the float32 weights
    bias: np.ndarray  # (padded centres,) float32; infinite in the padding
    heaviest: float  # the largest sum of a centre's weights' sizes
    largest_bias: float
    squaring: float  # what a row's squared peak adds to the size of its scores


@emitted()
def _clear_winners(code: Code, sums: Pointer, bias: Pointer, slack: Value, labels: Pointer) -> None:
    """The place of each row's least score, or -1 where another is within the slack of it, or the scores are NaN."""
    with code.loop(0, labels.shape[0]) as row:
        least, near = Variable(code.constant(np.inf, F32, _LANES)), Variable(code.constant(0))
        with code.loop(0, bias.shape[0], _LANES) as at:
            least.value = least.value.at_most((sums.row(row) + at).load(_LANES) + (bias + at).load(_LANES))
        limit = least.value.fold(Value.at_most) + slack.to(F32)
        with code.loop(0, bias.shape[0], _LANES) as at:
            near.value |= ((sums.row(row) + at).load(_LANES) + (bias + at).load(_LANES) <= limit).mask() << at
        labels[row] = near.value.apply("ctpop").equals(1).choose(near.value.lowest_bit(), -1).to(I32)


@kernel
def _label(rows: Any, scoring: Any, centred: Any, sums: Any, labels: Any) -> None:
    for first in range(0, len(rows), BLOCK):
        block, upcoming = rows[first : first + BLOCK], rows[first + BLOCK : first + 2 * BLOCK]
        peak = centre_block(block, scoring.middle, centred)
        multiply_block(centred, len(block), scoring.panels, len(scoring.bias), upcoming, sums)
        # Twice what rounding and underflow can do to a score, and what float64 can do to a true distance.
        size = peak * scoring.heaviest + scoring.largest_bias + scoring.squaring * peak * peak
        slack = (rows.shape[1] + 5) * (1.1 * 2.0**-23 * size + 1e-37 * (1 + peak + scoring.heaviest))
        _clear_winners(sums, scoring.bias, slack if size < 1e37 else np.nan, labels[first : first + BLOCK])


class FloatRows(DenseRows):
    """A row's *score* for a centre is its cost, less what is the same for all centres.

    The values need not be checked, as every invalid row is left in doubt.
    """

    def __init__(self, matrix: np.ndarray, metric: Metric, threads: int, check: Callable[[Any], Any]) -> None:
        super().__init__(matrix, metric, threads)
        self._check = check

    def subset(self, picks: np.ndarray, costs_each: int) -> DenseRows:
        return DenseRows(self.matrix.take(picks, 0), self.metric, self.threads)

    def _scoring(self, centres: np.ndarray) -> _Scoring:
        with np.errstate(over="ignore", invalid="ignore"):  # scores that are not finite leave all rows in doubt
            middle = np.zeros(self.dim) if self.directional else centres.sum(axis=0) / len(centres)
            middle = middle.astype(float_type(self.matrix.dtype))
            squares = np.square(offsets := centres - middle).sum(axis=1)
            if self.directional:
                weights, squares = -offsets.T / np.sqrt(np.where(squares > 0, squares, 1)), 0 * squares
            else:
                weights = -2 * offsets.T
            bias = np.full(len(centres) + -len(centres) % _LANES, np.inf, np.float32)
            bias[: len(centres)] = squares
            sizes = abs(weights).sum(axis=0).max(), squares.max(), 2.0**-28 * self.dim * (not self.directional)
            return _Scoring(zero_padded(middle, _LANES), as_panels(weights), bias, *sizes)

    def exact_labels(self, centres: np.ndarray) -> np.ndarray:
        scoring, labels = self._scoring(centres), np.empty(self.count, np.int32)

        def label(part: slice) -> None:
            centred = aligned_zeros((BLOCK, len(scoring.middle) + _LANES), np.float32)
            sums = aligned_zeros((BLOCK, len(scoring.bias)), np.float32)
            _label(as_floats(self.matrix[part]), scoring, centred, sums, labels[part])

        threads = self.threads_for(self.count * len(centres) // 2)
        size = min(_VALUES_IN_A_JOB // (self.dim + len(centres)), -(-self.count // threads))
        run_slices(label, self.count, size, threads)
        if len(doubted := np.flatnonzero(labels < 0)):
            try:
                self._check(rows := self.matrix[doubted])
            except ValueError:
                self._check(self.matrix)  # names the row by its own number
                raise
            labels[doubted] = DenseRows(rows, self.metric, self.threads).nearest(centres)[0]
        return labels

    def nearest(self, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (labels := self.exact_labels(centres)), self.own_costs(centres, labels)
