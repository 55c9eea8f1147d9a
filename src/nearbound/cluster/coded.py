"""Dense rows that are encoded once, and then labelled exactly through the tile.

The byte codes give each centre an interval of costs. Where one interval lies below all the others, that settles the
label, and otherwise the few centres in doubt get their true distance.

Each row also keeps its *lead*: how much farther than its own centre every other is, at least. By the triangle
inequality a move of the centres takes no more than their shifts off it, so the row is skipped until it is used up
(Hamerly, 2010).
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearbound.cluster.rows import DenseRows
from nearbound.methods.kmeans import TOGETHER, encode_centres
from nearbound.methods.lists import fit_frame
from nearbound.methods.plain import WORK_IN_A_CALL, PlainScan
from nearbound.metrics.base import Geometry, Metric
from nearbound.runtime import instructions
from nearbound.runtime.instructions import GROUP
from nearbound.runtime.jit import aligned_zeros, inner, kernel
from nearbound.runtime.lanes import F32, I32, I64, Code, Pointer, Value, Variable, emitted, prefetch_row
from nearbound.runtime.threads import checkpoint, run_jobs, run_slices
from nearbound.stores.encoded import Encoded, encode
from nearbound.stores.product_frame import BIAS_ROUNDING
from nearbound.stores.tile import Level
from nearbound.stores.values import Values, measure_rows, widen

_BYTES_IN_A_PART = 2**21


class Labelling(NamedTuple):
    """One call's share of the rows. With `ceilings` it fills `costs`, and otherwise `labels` and `leads`."""

    labels: np.ndarray  # (all rows,) int32
    leads: np.ndarray  # (all rows,) float64
    losses: np.ndarray  # (centres,) float64: what the last move takes off the leads of a centre's rows
    ceilings: np.ndarray  # (rows,) float64, as limits on the estimates; or empty
    costs: np.ndarray  # (centres, all rows) float64
    first: int  # the number of this part's first row
    unit: float  # from a true cost to an estimate's units
    squared: bool  # whether the triangle inequality holds for the roots of costs


class Space(NamedTuple):
    members: np.ndarray  # (TOGETHER,) int32
    estimates: np.ndarray  # (TOGETHER, places) float32
    doubted: np.ndarray  # (TOGETHER, places) int32: the centres that are not ruled out
    counts: np.ndarray  # (TOGETHER,) int64
    bounds: np.ndarray  # (TOGETHER, 2) float64: the most that the nearest can cost, and the least of those ruled out

    @classmethod
    def empty(cls, places: int) -> "Space":
        estimates, doubted = aligned_zeros((TOGETHER, places), np.float32), np.empty((TOGETHER, places), np.int32)
        return cls(
            np.empty(TOGETHER, np.int32), estimates, doubted, np.empty(TOGETHER, np.int64), np.empty((TOGETHER, 2))
        )


@emitted()
def _estimate(code: Code, centres: Any, rows: Any, members: Pointer, out: Pointer) -> None:
    """Write the n-th member's estimates for every centre to out[n]."""
    level = Level(code, centres, rows, 0)
    tall, wide = level.pairing.tile
    for groups in level.each_tile(centres.biases.shape[0] // GROUP, (wide, min(wide, 2), 1)):
        with code.loop(0, members.shape[0], tall) as first:
            # A last tile repeats a member, which keeps the code short; `out` has room for it.
            numbers = [(first + n).at_most(members.shape[0] - 1) for n in range(tall)]
            biases = [centres.biases + group * GROUP for group in groups]
            costs = iter(level.costs([members[n].to(I64) for n in numbers], groups, biases * tall))
            for n in numbers:
                for group in groups:
                    (out.row(n) + group * GROUP).store(next(costs))


@emitted(types.float32)
def _least_upper(code: Code, centres: Any, slack: Value, estimates: Pointer) -> Value:
    least = Variable(code.constant(np.inf, F32, GROUP))
    with code.loop(0, estimates.shape[0], GROUP) as at:
        upper = (centres.slacks + at).load(GROUP).times_plus(slack, (estimates + at).load(GROUP))
        least.value = least.value.at_most((centres.biases + at).load(GROUP).times_plus(3 * BIAS_ROUNDING, upper))
    return least.value.fold(Value.at_most)


@emitted(types.Tuple((types.int64, types.float32)))
def _list_doubted(
    code: Code, centres: Any, slack: Value, estimates: Pointer, limit: Value, out: Pointer
) -> tuple[Value, Value]:
    """List the centres whose cost may be within the limit. Returns their count, and the least cost of the rest."""
    count, rest = Variable(code.constant(0)), Variable(code.constant(np.inf, F32, GROUP))
    with code.loop(0, estimates.shape[0], GROUP) as at:
        lower = (centres.slacks + at).load(GROUP).times_plus(-slack, (estimates + at).load(GROUP))
        within = lower <= limit.to(F32)
        rest.value = rest.value.at_most(within.choose(np.inf, lower))
        (out + count.value).store((code.counting(I32, GROUP) + at.to(I32)).compress(within))
        count.value += within.mask().apply("ctpop")
    return count.value, rest.value.fold(Value.at_most)


@inner
def _reach(cost: float, squared: bool) -> float:
    return math.sqrt(max(cost, 0.0)) if squared else cost


@inner
def _settle(rows: Any, row: int, measure: Any, space: Any, n: int, job: Any) -> None:
    doubted, count, costs, place = space.doubted[n], space.counts[n], measure.distances[0], job.first + row
    if count > (not len(job.ceilings)):
        widen(measure.queries, row, measure.widened)
        measure_rows(measure, 1, doubted, count)
    if len(job.ceilings):
        for entry in range(count):
            job.costs[doubted[entry], place] = costs[entry]
        return
    best, nearest, other = 0, space.bounds[n, 0] + rows.offsets[row], space.bounds[n, 1] + rows.offsets[row]
    if count > 1:
        for entry in range(1, count):
            other = min(other, max(costs[entry], costs[best]) * job.unit)
            best = entry if costs[entry] < costs[best] else best
        nearest = costs[best] * job.unit
    job.labels[place], margin = doubted[best], rows.margins[row]
    job.leads[place] = _reach(other - margin, job.squared) - _reach(nearest + margin, job.squared) * (1 + BIAS_ROUNDING)


@kernel
def _label(centres: Any, rows: Any, start: int, stop: int, measure: Any, space: Any, job: Any) -> None:
    row, members = start, space.members
    while row < stop:
        count = 0
        while row < stop and count < len(members):
            lead = 0.0
            if not len(job.ceilings):
                lead = job.leads[job.first + row] - job.losses[job.labels[job.first + row]]
                job.leads[job.first + row] = lead
            members[count] = row
            row, count = row + 1, count + (not lead > 0)
        _estimate(centres, rows, members[:count], space.estimates)
        for n in range(count):
            member = members[n]
            prefetch_row(rows.bytes, row + n)
            slack, estimates = rows.slacks[member, 0], space.estimates[n]
            if len(job.ceilings):
                limit = job.ceilings[member]
            else:
                limit = _least_upper(centres, slack, estimates) + rows.margins[member]
            space.counts[n], space.bounds[n, 1] = _list_doubted(centres, slack, estimates, limit, space.doubted[n])
            space.bounds[n, 0] = limit
            if space.counts[n] > 1:
                prefetch_row(measure.queries.data, member)
        for n in range(count):
            _settle(rows, np.int64(members[n]), measure, space, n, job)


class CodedRows(DenseRows):
    """For metrics that rise with the cost that codes bound: all but TS-SS."""

    def __init__(self, matrix: np.ndarray, metric: Metric, threads: int) -> None:
        super().__init__(matrix, metric, threads)
        assert metric.geometry
        instructions.active()
        self._frame = fit_frame(self.values, metric.geometry)
        self._size = max(TOGETHER, min(_BYTES_IN_A_PART // (self.dim + 64), -(-self.count // threads)))

        def part(some: slice) -> tuple[Values, Encoded]:
            return self.values[some], encode(self._frame, self.values[some], as_queries=True)

        self._parts = run_slices(part, self.count, self._size, threads)
        self._centres, self._labels = np.empty((0, self.dim)), np.zeros(self.count, np.int32)
        self._job = Labelling(
            self._labels,
            np.zeros(self.count),
            np.empty(0),
            np.empty(0),
            np.empty((0, 0)),
            0,
            metric.cost_of(1.0) * self._frame.unit,
            metric.geometry is not Geometry.GAP_SUM,
        )

    @cached_property
    def norms(self) -> np.ndarray:
        if self.metric.geometry is Geometry.GAP_SUM:  # whose codes do not hold them
            return super().norms
        return np.concatenate([encoded.norms for _, encoded in self._parts])

    def _run(self, centres: np.ndarray, job: Labelling, ceilings: np.ndarray | None = None) -> None:
        codes, stored = encode_centres(self._frame, centres), Values(centres)
        # Sized for the worst case, in which every centre needs its true distance.
        step = max(1, int(3 * WORK_IN_A_CALL / PlainScan(stored, self.metric).work.arithmetic) // TOGETHER) * TOGETHER

        def work(number: int) -> None:
            (values, encoded), own = self._parts[number], job._replace(first=number * self._size)
            if ceilings is not None:
                highest: Any = ceilings[own.first : own.first + len(values)]
                own = own._replace(ceilings=self.metric.key_limits(highest, None, encoded, self._frame.unit))
            measure, space = stored.measure(self.metric, values, 1, len(centres)), Space.empty(len(codes.rows))
            for start in range(0, len(values), step):
                checkpoint()
                _label(codes, encoded, start, min(start + step, len(values)), measure, space, own)

        run_jobs(work, len(self._parts), self.threads_for(self.count * (8 + len(centres)) // 8))

    def _losses(self, centres: np.ndarray) -> np.ndarray:
        """A centre's own shift, and the largest among the others."""
        if centres.shape != self._centres.shape:
            self._labels[:] = 0
            return np.full(len(centres), np.inf)
        moves = DenseRows(centres, self.metric, 1).own_costs(self._centres, np.arange(len(centres), dtype=np.int32))
        rounding = 8 * (self.dim + 16) * 2.0**-53
        shifts = (moves * (1 + rounding) + rounding * self.directional) * self._job.unit
        shifts = np.sqrt(shifts) if self._job.squared else shifts
        second, largest = np.sort(np.append(shifts, 0))[-2:]
        return shifts + np.where(shifts == largest, second, largest)

    def label(self, centres: np.ndarray) -> np.ndarray:
        self._run(centres, self._job._replace(losses=self._losses(centres)))
        self._centres = centres.copy()
        return self._labels.copy()

    def nearest(self, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        labels = self.label(centres) if len(centres) > 1 else np.zeros(self.count, np.int32)
        return labels, self.own_costs(centres, labels)

    def costs_from(self, picks: np.ndarray, ceilings: np.ndarray) -> np.ndarray:
        costs = np.full((len(picks), self.count), np.inf)
        self._run(self.take(picks), self._job._replace(costs=costs), ceilings)
        return costs
