"""The triangle and sector areas of Heidarian and Dinneen (2016), and their product, TS-SS.

For given norms, each area follows from the *chord* |q/|q| - x/|x||, which the codes of unit vectors
bound. Rows are stored in order of norm, so one limit on the chord serves a whole run of them.
"""

import math
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numba import types

from nearbound.metrics.base import Geometry, Metric, key_interval, update_cost_limits
from nearbound.metrics.pairs import Pairs
from nearbound.metrics.products import cosine, squared_gap
from nearbound.runtime.elementary import each_lane
from nearbound.runtime.instructions import GROUP
from nearbound.runtime.jit import frozen
from nearbound.runtime.lanes import F32, F64, Code, Pointer, Value, Variable, emitted

_TEN_DEGREES = math.radians(10)
_SIN_10, _COS_10 = math.sin(_TEN_DEGREES), math.cos(_TEN_DEGREES)  # cos 10° is also sin 100°
_CHORD_AT_80 = 2 * math.sin(math.radians(40))
# θ = 2 asin(chord / 2) as a series. Its terms are positive, so stopping early gives a lower bound, and
# one more term, sized to reach π at chord 2, an upper bound.
_C3, _C5, _C7 = 1 / 24, 3 / 640, 5 / 7168
_C9_UPPER = (math.pi - 2 - 8 * _C3 - 32 * _C5 - 128 * _C7) / 512
_TOGETHER = 16  # queries whose limits are found at once
_ROUNDING = 1e-6  # covers rounding keys to float32, and the reported angle's error near 0


class AreaBound(NamedTuple):
    norms: np.ndarray  # (places,) float64, times `shrink` so that keys fit float32
    norm_ranges: np.ndarray  # (groups, 2) float64: the least and greatest in each group
    shrink: float
    chord_unit: float  # the squared chord for a cost of 1
    triangle: bool
    sector: bool


def _area(bound: Any, chord: Value, product: Value, gap: Value, upper: bool) -> Value:
    """A bound on the area at this chord, for norms with this product and difference. It rises with the chord.

    The sine peaks at θ = 80°, so the lower bound caps it at sin 100° and the upper one keeps it at 1.
    """
    square = chord * chord
    sine = chord * (1 - square * 0.25).at_least(0).sqrt() * _COS_10 + (1 - square * 0.5) * _SIN_10
    triangle = product * (chord > _CHORD_AT_80).choose(1, sine).at_most(1 if upper else _COS_10) * 0.5
    last = square * _C9_UPPER + _C7 if upper else _C7
    angle = chord * (1 + square * (_C3 + square * (_C5 + square * last))) + _TEN_DEGREES
    radius = (gap * gap + product * square).sqrt() + gap
    area = bound.triangle.choose(triangle, 1) * bound.sector.choose(radius * radius * angle * 0.5, 1)
    return area * (1 + _ROUNDING if upper else 1 - _ROUNDING)


def area_key(bound: Any, a: Value, b: Value, cost: Value, upper: bool) -> Value:
    """A bound on the key, for shrunk norms and a bound on the whole cost."""
    gap, doubt, chord = abs(a - b), (a + b) * 1e-11, (cost * bound.chord_unit).at_least(0).at_most(4).sqrt()
    if not upper:
        return _area(bound, chord, a * b, (gap - doubt).at_least(0), upper).to(F32)
    most = (bound.triangle & (a * b).equals(0)).choose(np.inf, _area(bound, chord, a * b, gap + doubt, upper))
    return (most + 1e-37).to(F32)


@emitted(types.UniTuple(types.float32, 2))
def _area_interval(code: Code, bound: Any, queries: Any, query: Value, place: Value, low: Value, high: Value) -> Any:
    a, b, offset = queries.norms[query] * bound.shrink, bound.norms[place], queries.offsets[query]
    least = area_key(bound, a, b, low - queries.margins[query] + offset, upper=False)
    return least, area_key(bound, a, b, high + offset, upper=True)


@emitted()
def _bisect_chords(
    code: Code, bound: Any, queries: Any, members: Pointer, first: Value, last: Value, shortlist: Any
) -> None:
    shortest, longest = Variable(code.constant(np.inf, F64)), Variable(code.constant(0, F64))
    with code.loop(first, last) as group:
        shortest.value = shortest.value.at_most(bound.norm_ranges[2 * group])
        longest.value = longest.value.at_least(bound.norm_ranges[2 * group + 1])
    with code.loop(0, members.shape[0], _TOGETHER) as start:
        some = [members[(start + n).at_most(members.shape[0] - 1)] for n in range(_TOGETHER)]
        norms, offsets, margins, limits = (
            code.vector([array[query] for query in some]).to(F64)
            for array in (queries.norms, queries.offsets, queries.margins, shortlist.key_limits)
        )
        a = norms * bound.shrink
        gap = ((shortest.value - a).at_least(a - longest.value) - (a + longest.value) * 1e-11).at_least(0)
        chord, step = Variable(code.constant(2, F64, _TOGETHER)), Variable(code.constant(1, F64))
        with code.loop(0, 10):
            trial = chord.value - step.value
            chord.value = (_area(bound, trial, a * shortest.value, gap, upper=False) > limits).choose(
                trial, chord.value
            )
            step.value *= 0.5
        cost = chord.value * chord.value * ((1 + _ROUNDING) / bound.chord_unit) - offsets * (1 - _ROUNDING) + margins
        for n, query in enumerate(some):
            shortlist.cost_limits[query] = cost.to(F32)[n]


@key_interval.of(AreaBound)
def _keys(bound: Any, queries: Any, query: Any, place: Any, low: Any, high: Any) -> Any:
    return _area_interval(bound, queries, query, place, low, high)


@update_cost_limits.of(AreaBound)
def _limits(bound: Any, queries: Any, members: Any, first: Any, last: Any, shortlist: Any) -> Any:
    _bisect_chords(bound, queries, members, first, last, shortlist)


class _Area(Metric):
    geometry, uses_norms, work = Geometry.DIRECTIONS, True, 2.0
    triangle: ClassVar[bool] = False
    sector: ClassVar[bool] = False

    def emit(self, pairs: Pairs) -> Value:
        product, query_square, row_square = pairs.products()
        cos, a, b = cosine(product, query_square, row_square), query_square.sqrt(), row_square.sqrt()
        area: Any = 1
        if self.sector:
            radius = squared_gap(pairs).sqrt() + abs(a - b)
            area = radius * radius * (each_lane("acos", cos) + _TEN_DEGREES) / 2
        if self.triangle:
            # Past 90° the paper's sine would shrink and then turn negative, so it stays at sin 100°.
            acute = cos.at_least(0)
            sine = ((1 - acute) * (1 + acute)).sqrt() * _COS_10 + acute * _SIN_10
            area = (a * b).equals(0).choose(math.inf, a * b * sine / 2 * area)
        return area

    def bound(self, norms: np.ndarray, unit: float) -> AreaBound:
        typical = float(np.median(norms[norms > 0])) if norms.any() else 1.0
        groups = (norms / typical).reshape(-1, GROUP)
        ranges = np.stack([groups.min(axis=1), groups.max(axis=1)], axis=1)
        return AreaBound(frozen(groups.ravel()), frozen(ranges), 1 / typical, 2 / unit, self.triangle, self.sector)

    def key_limits(self, radius: float, bound: Any, queries: Any, unit: float) -> np.ndarray:
        return np.full(len(queries.norms), radius * bound.shrink ** (2 * (self.triangle + self.sector)))


class TriangleArea(_Area):
    name, triangle = "ts", True
    is_local = False  # the shortest rows are nearest to everything


class SectorArea(_Area):
    name, sector = "ss", True


class TriangleSectorArea(_Area):
    name, triangle, sector = "ts-ss", True, True
