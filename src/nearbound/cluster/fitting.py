"""One run of k-means from given centres, in which no cluster stays empty."""

from typing import Any, NamedTuple

import numpy as np

from nearbound.cluster.centres import Means, Medians
from nearbound.cluster.rows import Rows
from nearbound.methods.kmeans import lloyd
from nearbound.metrics.base import Geometry
from nearbound.runtime.jit import kernel

_SAME_DIRECTION = 1e-14  # a cosine distance below this is rounding
_SAMPLED = 2048  # rows that give the variance


class Fitted(NamedTuple):
    centres: np.ndarray
    labels: np.ndarray
    inertia: float
    rounds: int


def live_weights(rows: Rows, weights: np.ndarray) -> np.ndarray:
    """A zero row has no direction, so where directions count it places no centre and adds no cost."""
    return np.where(rows.norms > 0, weights, 0) if rows.directional else weights


def total_cost(costs: np.ndarray, weights: np.ndarray) -> float:
    return float(np.einsum("i,i", weights, np.where(weights > 0, costs, 0)))


def as_centres(rows: Rows, vectors: np.ndarray) -> np.ndarray:
    """A copy, at unit length under cosine."""
    centres = np.array(vectors, np.float64, order="C")
    if rows.directional and not rows.metric.uses_norms:
        norms = np.sqrt(np.einsum("ij,ij->i", centres, centres))
        centres /= np.where(norms > 0, norms, 1)[:, None]
    return centres


def variance(rows: Rows, weights: np.ndarray) -> float:
    """The sum of the columns' variances, from rows spread evenly over the data. Under cosine, that of the unit rows."""
    live = np.flatnonzero(weights)
    picks = live[:: -(-len(live) // _SAMPLED)]
    shares, norms, mean = weights[picks] / weights[picks].sum(), rows.norms[picks], np.zeros((1, rows.dim))
    stretches = 1 / norms if rows.directional and not rows.metric.uses_norms else np.ones(len(picks))
    rows.add_to(mean, picks, np.zeros(len(picks), np.int32), shares * stretches)
    square = (shares * (norms * stretches) ** 2).sum()
    # Where rounding hides the spread, as in a tight cloud far from 0, this gives 0 and the run goes on to the end.
    return max(0.0, square * (1 - 1e-12) - np.square(mean).sum())


@kernel
def _compare(labels: Any, before: Any, weights: Any, old_sizes: Any, sizes: Any, changed: Any) -> tuple[int, bool]:
    """List the rows with weight that have changed cluster. Returns how many, and whether every cluster has one."""
    count, all_filled = 0, True
    for cluster in range(len(sizes)):
        sizes[cluster] = old_sizes[cluster]
    for row in range(len(labels)):
        changed[count] = row
        count += (labels[row] != before[row]) & (weights[row] > 0)
    for row in changed[:count]:
        sizes[labels[row]] += 1
        sizes[before[row]] -= before[row] >= 0
    for size in sizes:
        all_filled &= size > 0
    return count, all_filled


class Run:
    def __init__(self, rows: Rows, weights: np.ndarray, k: int, tolerance: float) -> None:
        """It ends when no label changes, or when the centres' squared shifts sum to `tolerance` at most."""
        self._rows, self._weights, self._k, self._tolerance = rows, weights, k, tolerance
        self._rule = (Medians if rows.metric.geometry is Geometry.GAP_SUM else Means)(rows, weights, k)
        self._before = np.full(rows.count, -1, np.int32)  # the labels of the last move
        self._changed, self._count = np.empty(rows.count, np.int64), 0  # the rows whose labels differ from those
        self._old_sizes, self._sizes = np.zeros((2, k), np.int64)
        self._last: tuple[np.ndarray, np.ndarray] | None = None  # exact labels and costs for the present centres
        self._exhausted = False  # every row lies on a centre, and some clusters are still empty

    def _fills_all(self, labels: np.ndarray) -> bool:
        """Compare with the last move's labels, and return whether no cluster is empty."""
        self._count, filled = _compare(labels, self._before, self._weights, self._old_sizes, self._sizes, self._changed)
        return filled

    def _nearest(self, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Labels and costs, after moving the centres of empty clusters to the rows that cost most."""
        rows, spare = self._rows, self._weights > 0
        while True:
            labels, costs = rows.nearest(centres)
            if self._fills_all(labels):
                return labels, costs
            empty = np.flatnonzero(self._sizes == 0)
            far = np.flatnonzero(spare & (costs > (_SAME_DIRECTION if rows.metric.name == "cosine" else 0)))
            if not len(far):
                self._exhausted = True
                return labels, costs
            picks = far[np.unique(-costs[far], return_index=True)[1][: len(empty)]]  # copies of a row share a cost
            centres[empty[: len(picks)]], spare[picks] = as_centres(rows, rows.take(picks)), False

    def _label(self, centres: np.ndarray) -> np.ndarray:
        if not self._fills_all(labels := self._rows.label(centres)) or not self._count:  # only exact labels end a run
            labels, _ = self._last = self._nearest(centres)
        return labels

    def _move(self, centres: np.ndarray, labels: np.ndarray, left: int) -> tuple[np.ndarray, bool]:
        if self._exhausted or not self._count:
            return centres, True
        shift = self._rule.move(centres, labels, self._before, self._changed[: self._count])
        self._before, self._last, self._old_sizes, self._sizes = labels, None, self._sizes, self._old_sizes
        return centres, shift <= self._tolerance

    def fit(self, start: np.ndarray, rounds: int) -> Fitted:
        centres, done = lloyd(self._label, self._move, as_centres(self._rows, start), rounds)
        labels, costs = self._last or self._nearest(centres)
        if self._exhausted:
            centres = centres[self._sizes > 0]
            labels, costs = self._rows.nearest(centres)
        return Fitted(centres, labels, total_cost(costs, self._weights), done)


def has_collapsed(rows: Rows, weights: np.ndarray, fitted: Fitted) -> bool:
    """Whether a TS-SS run gathered its rows by the centres' lengths.

    Past 60° from a row, a centre gets nearer the shorter it is, whatever the row's own length. Where most rows lie
    that far from their centres, the shortest centre takes more and more of them.
    """
    k, lengths = len(fitted.centres), np.linalg.norm(fitted.centres, axis=1)
    largest = np.bincount(fitted.labels, weights).max() / weights.sum()
    if largest <= min(4 / k, (1 + 1 / k) / 2) or lengths.max() < 1.001 * lengths.min():
        return False
    sums = np.zeros_like(fitted.centres)
    rows.add_to(sums, np.arange(rows.count), fitted.labels, weights / np.where(weights > 0, rows.norms, 1))
    return np.linalg.norm(sums, axis=1).sum() < 0.5 * weights.sum()  # the rows' mean cosine with their centres


def at_one_length(rows: Rows, weights: np.ndarray, spherical: Fitted) -> Fitted:
    """The directions of a cosine run, as centres at the rows' mean norm."""
    centres = spherical.centres * np.average(rows.norms, weights=weights)
    return Run(rows, weights, len(centres), 0).fit(centres, 0)._replace(rounds=spherical.rounds)
