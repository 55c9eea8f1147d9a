"""Labels dense rows through float32 products. For one pass with few centres, that is quicker than encoding them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nearbound.cluster.rows import DenseRows
from nearbound.metrics.base import Metric
from nearbound.runtime.jit import kernel
from nearbound.runtime.threads import run_slices
from nearbound.transforms.maps.affine import Affine
from nearbound.transforms.maps.base import as_floats

_FLOATS_PAY_ABOVE = 4e6  # rows x centres x dimensions
_MOST_CENTRES = 64  # with more, codes are quicker
_VALUES_IN_A_JOB = 2**18  # so that the second pass over them finds them in cache


def floats_pay(shape: tuple[int, int], centres: int, metric: Metric) -> bool:
    suits = metric.name in ("sqeuclidean", "cosine") and 1 < centres <= _MOST_CENTRES
    return suits and shape[0] * centres * (shape[1] + 24) > _FLOATS_PAY_ABOVE


@kernel
def _clear_winners(scores: Any, slack: float, labels: Any) -> None:
    """The place of each line's least score, or -1 where another is within the slack of it."""
    for row in range(len(labels)):
        best, least, second = 0, scores[row, 0], np.float32(np.inf)
        for centre in range(1, scores.shape[1]):
            score = scores[row, centre]
            second, best = min(second, max(least, score)), centre if score < least else best
            least = min(least, score)
        labels[row] = best if second - least > slack else -1


class FloatRows(DenseRows):
    """A row's *score* for a centre is its cost, less what is the same for all centres.

    The values need not be checked, as every invalid row is left in doubt.
    """

    def __init__(self, matrix: np.ndarray, metric: Metric, threads: int, check: Callable[[Any], Any]) -> None:
        super().__init__(matrix, metric, threads)
        self._check = check

    def _scoring(self, centres: np.ndarray) -> Affine:
        middle = np.zeros(self.dim) if self.directional else centres.mean(axis=0)
        squares = np.square(offsets := centres - middle).sum(axis=1)
        if self.directional:
            weights, squares = -offsets.T / np.sqrt(np.where(squares > 0, squares, 1)), 0 * squares
        else:
            weights = -2 * offsets.T
        with np.errstate(over="ignore"):  # scores that are not finite leave all rows in doubt
            return Affine(weights.astype(np.float32, order="C"), middle, squares.astype(np.float32))

    def exact_labels(self, centres: np.ndarray) -> np.ndarray:
        scoring, labels = self._scoring(centres), np.full(self.count, -1, np.int32)
        low, high, bias = float(scoring.centre.min()), float(scoring.centre.max()), float(scoring.bias.max())
        heaviest = float(abs(scoring.weights).sum(axis=0, dtype=np.float64).max())

        def label(part: slice) -> None:
            rows = as_floats(self.matrix[part])
            if scoring.fill(rows, scores := np.empty((len(rows), len(centres)), np.float32)):
                peak = max(float(rows.max()) - low, high - float(rows.min()))
                # Twice what rounding and underflow can do to a score, and what float64 can do to a true distance.
                size = peak * heaviest + bias + 2.0**-28 * self.dim * peak**2 * (not self.directional)
                _clear_winners(
                    scores, (self.dim + 4) * (1.1 * 2.0**-23 * size + 1e-37 * (1 + peak + heaviest)), labels[part]
                )

        run_slices(label, self.count, _VALUES_IN_A_JOB // (self.dim + len(centres)), self.threads)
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
