"""Where each metric puts a cluster's centre. Both rules redo only what the changed labels touch."""

import math
from typing import Any

import numpy as np
from numba import types

from nearbound.cluster.rows import VALUES_AT_ONCE, Rows, product
from nearbound.metrics.pairs import LANES
from nearbound.runtime.jit import kernel
from nearbound.runtime.lanes import F64, Code, Pointer, Value, Variable, emitted
from nearbound.runtime.threads import run_jobs, run_slices

_MOST_TRAFFIC = 1000  # times a cluster's own mass, after which rounding in its running sum could show


@emitted(types.float64)
def _scale_line(code: Code, sums: Pointer, scale: Value, centre: Pointer) -> Value:
    """centre = sums * scale. Returns the square of its shift."""
    whole, total = sums.shape[0] & -LANES, Variable(code.constant(0, F64, LANES))
    with code.loop(0, whole, LANES) as at:
        gaps = (values := (sums + at).load(LANES) * scale) - (centre + at).load(LANES)
        (centre + at).store(values)
        total.value += gaps * gaps
    shift = Variable(total.value.fold())
    with code.loop(whole, sums.shape[0]) as at:
        gap = (value := sums[at] * scale) - centre[at]
        centre[at] = value
        shift.value += gap * gap
    return shift.value


@kernel
def _place(sums: Any, totals: Any, directional: bool, keeps_norms: bool, centres: Any) -> float:
    shift = 0.0
    for cluster in range(len(sums)):
        line, weight = sums[cluster], totals[cluster, 0]
        length = math.sqrt(product(line, line, len(line))) if directional else weight
        if length > 1e-9 * weight:  # directions that cancel have no mean, so the centre stays
            shift += _scale_line(line, (totals[cluster, 1] / weight if keeps_norms else 1) / length, centres[cluster])
    return shift


@kernel
def _list_moves(changed: Any, labels: Any, before: Any, amounts: Any, totals: Any, traffic: Any, moves: Any) -> int:
    """List what to add to which sum. Returns how many entries, or -1 where a sum should be made afresh."""
    (weights, norms, pulls), (picks, clusters, factors), count = amounts, moves, 0
    for row in changed:
        for cluster, sign in ((labels[row], 1.0), (before[row], -1.0)):
            if cluster >= 0:
                picks[count], clusters[count], factors[count] = row, cluster, sign * pulls[row]
                count += 1
                for kind, mass in ((0, weights[row]), (1, weights[row] * norms[row])):
                    totals[cluster, kind] += sign * mass
                    traffic[cluster, kind] += mass * (sign < 0)
    for cluster in range(len(totals)):
        for kind in range(2):
            if not traffic[cluster, kind] <= _MOST_TRAFFIC * totals[cluster, kind]:
                return -1
    return count


class Means:
    """The mean; under cosine the members' mean direction; and under TS-SS that direction, at their mean norm.

    TS-SS shrinks with a centre's norm, and a plain mean is the shorter the more varied its members are. So every row
    would join the most varied cluster.
    """

    def __init__(self, rows: Rows, weights: np.ndarray, k: int) -> None:
        self._rows, self._sums = rows, np.zeros((k, rows.dim))
        pulls = weights / np.where(weights > 0, rows.norms, 1) if rows.directional else weights
        self._amounts = weights, rows.norms, pulls
        self._totals, self._traffic = np.zeros((2, k, 2))  # of the weights, and of the weighted norms
        self._moves = np.empty(rows.count, np.int64), np.empty(rows.count, np.int32), np.empty(rows.count)

    def _sum(self, labels: np.ndarray, before: np.ndarray, changed: np.ndarray) -> None:
        state = self._amounts, self._totals, self._traffic, self._moves
        if 2 * len(changed) >= len(labels) or (count := _list_moves(changed, labels, before, *state)) < 0:
            self._sums[:] = self._totals[:] = self._traffic[:] = 0
            count = _list_moves(self._amounts[0].nonzero()[0], labels, np.full_like(labels, -1), *state)
        self._rows.add_to(self._sums, *(part[:count] for part in self._moves))

    def move(self, centres: np.ndarray, labels: np.ndarray, before: np.ndarray, changed: np.ndarray) -> float:
        """Move the centres, and return the sum of their squared shifts. No cluster is empty.

        `changed` lists the rows with weight whose labels differ from those `before`, which at first are -1.
        """
        self._sum(labels, before, changed)
        rows = self._rows

        def place(part: slice) -> float:
            return _place(self._sums[part], self._totals[part], rows.directional, rows.metric.uses_norms, centres[part])

        return sum(run_slices(place, len(centres), VALUES_AT_ONCE // 8 // rows.dim, rows.threads))


class Medians:
    """Each column's median, which makes the sum of Manhattan distances least."""

    def __init__(self, rows: Rows, weights: np.ndarray, k: int) -> None:
        self._rows, self._weights, self._live = rows, weights, np.flatnonzero(weights)

    def move(self, centres: np.ndarray, labels: np.ndarray, before: np.ndarray, changed: np.ndarray) -> float:
        rows, own = self._rows, labels[self._live]
        touched = np.union1d(labels[changed], before[changed].clip(min=0))
        order = self._live[np.argsort(own.astype(np.min_scalar_type(len(centres))), kind="stable")]
        groups = np.split(order, np.cumsum(np.bincount(own))[:-1])

        def place(number: int) -> float:
            cluster = touched[number]
            medians = rows.medians(groups[cluster], self._weights[groups[cluster]])
            shift, centres[cluster] = np.square(medians - centres[cluster]).sum(), medians
            return shift

        threads = rows.threads if rows.count * rows.dim > 2**15 * len(centres) else 1  # small sorts wait for Python
        return float(sum(run_jobs(place, len(touched), threads)))
