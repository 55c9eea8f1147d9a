"""Where each metric puts a cluster's centre. Both rules redo only what the changed labels touch."""

from typing import Any

import numpy as np
from numba import types

from nearbound.cluster.rows import VALUES_AT_ONCE, Rows
from nearbound.metrics.pairs import LANES
from nearbound.runtime.jit import kernel
from nearbound.runtime.lanes import F64, Code, Pointer, Value, Variable, emitted
from nearbound.runtime.threads import run_jobs, run_slices

_MOST_TRAFFIC = 1000  # times a cluster's own mass, after which rounding in its running sum could show


@emitted(types.float64)
def _scale_line(code: Code, sums: Pointer, scale: Value, old: Pointer, new: Pointer) -> Value:
    """new = sums * scale. Returns its squared distance from `old`."""
    whole, total = sums.shape[0] & -LANES, Variable(code.constant(0, F64, LANES))
    with code.loop(0, whole, LANES) as at:
        (new + at).store(values := (sums + at).load(LANES) * scale)
        gaps = values - (old + at).load(LANES)
        total.value += gaps * gaps
    shift = Variable(total.value.fold())
    with code.loop(whole, sums.shape[0]) as at:
        new[at] = value = sums[at] * scale
        shift.value += (value - old[at]) * (value - old[at])
    return shift.value


@kernel
def _scale(sums: Any, scales: Any, old: Any, new: Any, shifts: Any) -> None:
    for cluster in range(len(sums)):
        shifts[cluster] = _scale_line(sums[cluster], scales[cluster], old[cluster], new[cluster])


class Means:
    """The mean; under cosine the members' mean direction; and under TS-SS that direction, at their mean norm.

    TS-SS shrinks with a centre's norm, and a plain mean is the shorter the more varied its members are. So every row
    would join the most varied cluster.
    """

    def __init__(self, rows: Rows, weights: np.ndarray, k: int) -> None:
        self._rows, self._sums = rows, np.zeros((k, rows.dim))
        self._pulls = weights / np.where(weights > 0, rows.norms, 1) if rows.directional else weights
        self._masses = np.stack([weights, weights * rows.norms])
        self._totals, self._traffic = np.zeros((2, 2, k))

    def _tally(self, picks: np.ndarray | slice, labels: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(labels[picks], mass[picks], len(self._sums)) for mass in self._masses])

    def _sum(self, labels: np.ndarray, before: np.ndarray | None, changed: np.ndarray) -> None:
        if before is not None and 2 * len(changed) < len(labels):
            joined, left = self._tally(changed, labels), self._tally(changed, before)
            self._totals += joined - left
            self._traffic += left
            if (self._traffic <= _MOST_TRAFFIC * self._totals).all():
                ends = np.stack([labels[changed], before[changed]], axis=1).ravel()
                self._rows.add_to(self._sums, changed.repeat(2), ends, np.outer(self._pulls[changed], [1, -1]).ravel())
                return
        self._sums[:], self._traffic[:], self._totals = 0, 0, self._tally(slice(None), labels)
        self._rows.add_to(self._sums, np.arange(len(labels)), labels, self._pulls)

    def move(
        self, centres: np.ndarray, labels: np.ndarray, before: np.ndarray | None, changed: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """The new centres, and the sum of their squared shifts. No cluster is empty."""
        self._sum(labels, before, changed)
        rows, moved, shifts = self._rows, np.empty_like(centres), np.empty(len(centres))

        def scale(part: slice) -> None:
            sums, (weights, norms) = self._sums[part], self._totals[:, part]
            if not rows.directional:
                return _scale(sums, 1 / weights, centres[part], moved[part], shifts[part])
            lengths = np.sqrt(np.einsum("ij,ij->i", sums, sums))
            lost = lengths <= 1e-9 * weights  # directions that cancel have no mean, so the centre stays
            scales = (norms / weights if rows.metric.uses_norms else 1) / np.where(lost, 1, lengths)
            _scale(sums, scales, centres[part], moved[part], shifts[part])
            moved[part][lost], shifts[part][lost] = centres[part][lost], 0

        run_slices(scale, len(centres), VALUES_AT_ONCE // 8 // rows.dim, rows.threads)
        return moved, float(shifts.sum())


class Medians:
    """Each column's median, which makes the sum of Manhattan distances least."""

    def __init__(self, rows: Rows, weights: np.ndarray, k: int) -> None:
        self._rows, self._weights, self._live = rows, weights, np.flatnonzero(weights)

    def move(
        self, centres: np.ndarray, labels: np.ndarray, before: np.ndarray | None, changed: np.ndarray
    ) -> tuple[np.ndarray, float]:
        rows, own, moved = self._rows, labels[self._live], centres.copy()
        touched = np.arange(len(centres)) if before is None else np.union1d(labels[changed], before[changed])
        order = self._live[np.argsort(own.astype(np.min_scalar_type(len(centres))), kind="stable")]
        groups = np.split(order, np.cumsum(np.bincount(own))[:-1])

        def place(number: int) -> float:
            cluster = touched[number]
            moved[cluster] = rows.medians(groups[cluster], self._weights[groups[cluster]])
            return np.square(moved[cluster] - centres[cluster]).sum()

        threads = rows.threads if rows.count * rows.dim > 2**15 * len(centres) else 1  # small sorts wait for Python
        return moved, float(sum(run_jobs(place, len(touched), threads)))
