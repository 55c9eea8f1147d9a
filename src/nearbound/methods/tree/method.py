"""The search of the tree: nearest box first, and no box that is farther than the limit.

The tree's own sums only shortlist rows, as byte codes do elsewhere, so its answers have the same bits as a scan's.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearbound.collectors import Nearest, finish_one
from nearbound.methods.base import Method, Work
from nearbound.methods.plain import WORK_IN_A_CALL, PlainScan
from nearbound.methods.shortlist import Shortlist, hold, restart, settle_all
from nearbound.methods.tree.growing import FAN, Cells, grow
from nearbound.metrics.base import CostBound, Geometry
from nearbound.runtime.jit import aligned_zeros, inner, kernel
from nearbound.runtime.lanes import F32, F64, I32, Code, Pointer, Value, Variable, emitted, lowest_bit
from nearbound.runtime.prepared import prepared
from nearbound.runtime.threads import checkpoint
from nearbound.stores.values import Measure, Values, is_ordinary, widen

_SQUARES, _SUM, _MAX = range(3)
_NORMS = {Geometry.OFFSETS: _SQUARES, Geometry.DIRECTIONS: _SQUARES, Geometry.GAP_SUM: _SUM, Geometry.GAP_MAX: _MAX}
_ROUNDING = 1e-6  # of itself: far more than a float32 key and the two float64 sums can be off by


class Costing(NamedTuple):
    """How gaps become a float32 key."""

    norm: int
    directions: bool  # whether points and queries are made unit length
    scale: float
    margin: float  # the error that is not relative to the key


class Descent(NamedTuple):
    """One thread's state."""

    cells: Cells
    costing: Costing
    shortlist: Shortlist
    measure: Measure
    query: np.ndarray  # (padded dim,) float64
    lowers: np.ndarray  # (levels + 1, FAN) float32: the least key in each unvisited child along the path
    visits: np.ndarray  # (1,) int64


def _emit_lowers(code: Code, descent: Any, gap_along: Callable[[Value, Value], Value], out: Pointer) -> None:
    costing, total = descent.costing, Variable(code.constant(0, F64, FAN))
    adders = {
        _SQUARES: lambda gap: gap.times_plus(gap, total.value),
        _SUM: lambda gap: abs(gap) + total.value,
        _MAX: lambda gap: abs(gap).at_least(total.value),
    }
    for norm, add in adders.items():
        with code.when(costing.norm.equals(norm)), code.loop(0, descent.cells.leaves.shape[1]) as axis:
            total.value = add(gap_along(axis, descent.query[axis]))
    out.store((total.value * (costing.scale * (1 - _ROUNDING)) - costing.margin).to(F32))


@emitted()
def _score_boxes(code: Code, descent: Any, boxes: Pointer, out: Pointer) -> None:
    def gap_along(axis: Value, value: Value) -> Value:
        low, high = (boxes.row(axis + offset).load(FAN) for offset in (0, boxes.shape[0] // 2))
        return (low - value).at_least(value - high).at_least(0)

    _emit_lowers(code, descent, gap_along, out)


@emitted(types.int64)
def _score_leaf(code: Code, descent: Any, leaf: Pointer, limit: Value, out: Pointer) -> Value:
    """Returns a mask of the points within the limit."""
    _emit_lowers(code, descent, lambda axis, value: leaf.row(axis).load(FAN) - value, out)
    return (out.load(FAN) <= limit).mask()


@emitted(types.int64)
def _take_nearest(code: Code, lowers: Pointer, limit: Value) -> Value:
    """Cross off the nearest child within the limit and return it, or FAN if there is none."""
    keys = lowers.load(FAN)
    inside = keys <= limit
    nearest = inside & keys.equals(inside.choose(keys, np.inf).fold(Value.at_most))
    lane = (nearest.mask() | 1 << FAN).lowest_bit()
    lowers.store(code.counting(I32, FAN).equals(lane.to(I32)).choose(np.nan, keys))
    return lane


@inner
def _load_query(descent: Any, query: int) -> None:
    point = descent.query
    widen(descent.measure.queries, query, point)
    if descent.costing.directions:
        square = 0.0
        for axis in range(descent.measure.dim):
            square += point[axis] * point[axis]
        for axis in range(descent.measure.dim):
            point[axis] /= math.sqrt(square) if square else 1.0


@inner
def _descend(descent: Any, query: int, collector: Any) -> None:
    cells, costing, shortlist, measure, _, lowers, visits = descent
    _load_query(descent, query)
    level, node, last = np.int64(0), np.int64(0), len(cells.firsts) - 1
    _score_boxes(descent, cells.boxes[0], lowers[0])
    while level >= 0:
        child = _take_nearest(lowers[level], shortlist.key_limits[query])
        visits[0] += 1
        if child == FAN:
            level, node = level - 1, node // FAN
        elif level < last:
            level, node = level + 1, node * FAN + child
            _score_boxes(descent, cells.boxes[cells.firsts[level] + node], lowers[level])
        else:
            leaf, keys = node * FAN + child, lowers[last + 1]
            lanes = _score_leaf(descent, cells.leaves[leaf], shortlist.key_limits[query], keys)
            while lanes:
                lane = lowest_bit(lanes)
                lanes &= lanes - 1
                upper = (keys[lane] + 3 * costing.margin) * (1 + 3 * _ROUNDING)
                hold(shortlist, query, cells.rows[leaf * FAN + lane], keys[lane], upper, measure, collector)


@kernel
def _search_some(descent: Any, first: int, most_visits: int, collector: Any) -> int:
    """Search from query `first` on, until the visits are spent, and return the next query."""
    count, most_visits = len(descent.shortlist.counts), descent.visits[0] + most_visits
    while first < count and descent.visits[0] < most_visits:
        _descend(descent, first, collector)
        first += 1
    if first == count:
        settle_all(descent, collector)
    return first


@inner
def _search_one(state: Any) -> int:
    descent, collector = state
    restart(descent.shortlist, 0, np.inf)
    _descend(descent, np.int64(0), collector)
    settle_all(descent, collector)
    return finish_one(collector, is_ordinary(descent.measure))


class Tree(Method):
    name = "tree"

    def __init__(self, plain: PlainScan, cells: Cells, costing: Costing, unit: float) -> None:
        self.values, self.metric, self.cells, self.costing, self._unit = (
            plain.values,
            plain.metric,
            cells,
            costing,
            unit,
        )
        trial = self.values[cells.rows[:: -(-plain.count // 32)]]
        collector = Nearest.empty(len(trial), min(10, plain.count))
        self.work = Work(200 + self._collect(trial, collector) * (12 + 2 * self.values.dim) / len(trial))

    @classmethod
    def build(cls, plain: PlainScan, threads: int) -> "Tree | None":
        """A tree of the scan's rows, which must be finite. None where a row has no direction and needs one."""
        geometry, rows = plain.metric.geometry, plain.row_numbers()
        assert geometry is not None
        points = plain.values[slice(None) if len(rows) == len(plain.values) else rows].array.astype(np.float64)
        if directions := geometry is Geometry.DIRECTIONS:
            if not (lengths := np.sqrt(np.einsum("ij,ij->i", points, points))).all():
                return None
            points /= lengths[:, None]
        sample, norm = points[:: -(-len(points) // 64)], _NORMS[geometry]
        spread = float(np.sort(abs(sample - sample[0]).max(axis=1))[len(sample) // 2])
        spread = max(spread, 1e-7) if directions else spread  # or the margin could overflow a key
        unit = (spread if spread > 1e-100 else 1.0) ** (-2 if norm == _SQUARES else -1)  # keeps keys near 1
        margin = 1e-36 + unit * (1e-13 if directions else 1e-300)
        costing = Costing(norm, directions, unit / 2 if norm == _SQUARES else unit, margin)
        return cls(plain, grow(points, rows, threads), costing, unit)

    def batch_size(self, k: int) -> int:
        return max(24, 2**16 // (k + 16))

    def _start(self, queries: Values, collector: Any) -> Descent:
        shortlist = Shortlist.empty(len(queries), collector.k, CostBound())
        if not collector.k:
            limit = max(self.metric.cost_of(collector.radius), 0) * self._unit + self.costing.margin
            shortlist.key_limits[:] = limit if limit < 1e38 else np.inf
        measure = self.values.measure(self.metric, queries, 1, shortlist.rows.shape[1])
        lowers, query = aligned_zeros((len(self.cells.firsts) + 1, FAN), np.float32), measure.widened[0].copy()
        return Descent(self.cells, self.costing, shortlist, measure, query, lowers, np.zeros(1, np.int64))

    def _collect(self, queries: Values, collector: Any) -> int:
        descent, done = self._start(queries, collector), 0
        while done < len(queries):
            checkpoint()
            done = _search_some(descent, done, int(WORK_IN_A_CALL / 200), collector)
        return int(descent.visits[0])

    def collect(self, queries: Values, collector: Any, part: int = 0, parts: int = 1) -> None:
        self._collect(queries, collector)

    def prepare_one(self, query: Values, collector: Nearest, part: int, parts: int) -> Callable[[], int]:
        return prepared(_search_one, (self._start(query, collector), collector))
