"""One run of k-means from given centres, in which no cluster stays empty."""

from typing import NamedTuple

import numpy as np

from nearbound.cluster.centres import Means, Medians
from nearbound.cluster.rows import Rows
from nearbound.methods.kmeans import lloyd
from nearbound.metrics.base import Geometry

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


def mean_variance(rows: Rows, weights: np.ndarray) -> float:
    """The columns' mean variance, from rows spread evenly over the data. Under cosine, that of the unit rows."""
    live = np.flatnonzero(weights)
    picks = live[:: -(-len(live) // _SAMPLED)]
    shares, norms, mean = weights[picks] / weights[picks].sum(), rows.norms[picks], np.zeros((1, rows.dim))
    stretches = 1 / norms if rows.directional and not rows.metric.uses_norms else np.ones(len(picks))
    rows.add_to(mean, picks, np.zeros(len(picks), np.int32), shares * stretches)
    square = (shares * (norms * stretches) ** 2).sum()
    # Where rounding hides the spread, as in a tight cloud far from 0, this gives 0 and the run goes on to the end.
    return max(0.0, square * (1 - 1e-12) - np.square(mean).sum()) / rows.dim


class Run:
    def __init__(self, rows: Rows, weights: np.ndarray, k: int, tolerance: float) -> None:
        """It ends when no label changes, or when the centres' squared shifts sum to `tolerance` at most."""
        self._rows, self._weights, self._k, self._tolerance = rows, weights, k, tolerance
        self._live = slice(None) if weights.all() else weights > 0
        self._rule = (Medians if rows.metric.geometry is Geometry.GAP_SUM else Means)(rows, weights, k)
        self._before: np.ndarray | None = None
        self._last: tuple[np.ndarray, np.ndarray] | None = None  # exact labels and costs for the present centres
        self._exhausted = False  # every row lies on a centre, and some clusters are still empty

    def _empty(self, labels: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.bincount(labels[self._live], minlength=self._k) == 0)

    def _nearest(self, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Labels and costs, after moving the centres of empty clusters to the rows that cost most."""
        rows, spare = self._rows, self._weights > 0
        while True:
            labels, costs = rows.nearest(centres)
            if not len(empty := self._empty(labels)):
                return labels, costs
            far = np.flatnonzero(spare & (costs > (_SAME_DIRECTION if rows.metric.name == "cosine" else 0)))
            if not len(far):
                self._exhausted = True
                return labels, costs
            picks = far[np.unique(-costs[far], return_index=True)[1][: len(empty)]]  # copies of a row share a cost
            centres[empty[: len(picks)]], spare[picks] = as_centres(rows, rows.take(picks)), False

    def _label(self, centres: np.ndarray) -> np.ndarray:
        labels = self._rows.label(centres)
        if self._before is not None and not len(self._changed(labels)):  # only exact labels may end the run
            self._last = self._nearest(centres)
            return self._last[0]
        return self._nearest(centres)[0] if len(self._empty(labels)) else labels

    def _changed(self, labels: np.ndarray) -> np.ndarray:
        changed = np.empty(0, np.int64) if self._before is None else np.flatnonzero(labels != self._before)
        return changed[self._weights[changed] > 0]

    def _move(self, centres: np.ndarray, labels: np.ndarray, left: int) -> tuple[np.ndarray, bool]:
        changed = self._changed(labels)
        if self._exhausted or (self._last and not len(changed)):
            return centres, True
        moved, shift = self._rule.move(centres, labels, self._before, changed)
        self._before, self._last = labels, None
        return moved, shift <= self._tolerance

    def fit(self, start: np.ndarray, rounds: int) -> Fitted:
        centres, done = lloyd(self._label, self._move, as_centres(self._rows, start), rounds)
        labels, costs = self._last or self._nearest(centres)
        if self._exhausted:
            centres = np.delete(centres, self._empty(labels), axis=0)
            labels, costs = self._rows.nearest(centres)
        return Fitted(centres, labels, total_cost(costs, self._weights), done)
