"""The triangle and sector areas of Heidarian and Dinneen (2016), and their product, TS-SS.

For given norms, each area follows from the *chord* |q/|q| - x/|x||, which the codes of unit vectors
bound. Rows are stored in order of norm, so one limit on the chord serves a whole run of them.
"""

import math
from typing import Any, ClassVar, NamedTuple

import numpy as np

from nearbound.metrics.base import Geometry, Metric, key_interval, update_cost_limits
from nearbound.metrics.pairs import Pairs
from nearbound.metrics.products import cosine, squared_gap
from nearbound.runtime.elementary import each_lane
from nearbound.runtime.instructions import GROUP
from nearbound.runtime.jit import frozen, inner
from nearbound.runtime.lanes import Value

_TEN_DEGREES = math.radians(10)
_SIN_10, _COS_10 = math.sin(_TEN_DEGREES), math.cos(_TEN_DEGREES)  # cos 10° is also sin 100°
_CHORD_AT_80 = 2 * math.sin(math.radians(40))
# θ = 2 asin(chord / 2) as a series. Its terms are positive, so stopping early gives a lower bound, and
# one more term, sized to reach π at chord 2, an upper bound.
_C3, _C5, _C7 = 1 / 24, 3 / 640, 5 / 7168
_C9_UPPER = (math.pi - 2 - 8 * _C3 - 32 * _C5 - 128 * _C7) / 512
_ROUNDING = 1e-6  # covers rounding keys to float32, and the reported angle's error near 0


class AreaBound(NamedTuple):
    norms: np.ndarray  # (places,) float64, divided by `typical_norm` so that keys fit float32
    norm_ranges: np.ndarray  # (groups, 2) float64: the least and greatest in each group
    typical_norm: float
    unit: float  # what the codes multiply 1 - cos by
    triangle: bool
    sector: bool


@inner
def _area(bound: Any, chord: float, product: float, gap: float, upper: bool) -> float:
    """A bound on the area at this chord, for norms with this product and difference. It rises with the chord.

    The sine peaks at θ = 80°, so the lower bound caps it at sin 100° and the upper one keeps it at 1.
    """
    square, area = chord * chord, 1.0
    if bound.triangle:
        sine = chord * math.sqrt(max(1 - square / 4, 0.0)) * _COS_10 + (1 - square / 2) * _SIN_10
        sine = 1.0 if chord > _CHORD_AT_80 else sine
        area = product * (sine if upper else min(sine, _COS_10)) / 2
    if bound.sector:
        last = _C7 + square * _C9_UPPER if upper else _C7
        angle = chord * (1 + square * (_C3 + square * (_C5 + square * last))) + _TEN_DEGREES
        radius = math.sqrt(gap * gap + product * square) + gap
        area *= radius * radius * angle / 2
    return area * (1 + _ROUNDING if upper else 1 - _ROUNDING)


@inner
def _chord(bound: Any, cost: float) -> float:
    return math.sqrt(min(max(2 * cost / bound.unit, 0.0), 4.0))


@key_interval.of(AreaBound)
def _area_interval(bound: Any, queries: Any, query: Any, place: Any, low: Any, high: Any) -> Any:
    a, b = queries.norms[query] / bound.typical_norm, bound.norms[place]
    gap, doubt, offset = abs(a - b), (a + b) * 1e-11, queries.offsets[query]
    least = _area(bound, _chord(bound, low + offset - queries.margins[query]), a * b, max(gap - doubt, 0.0), False)
    most = _area(bound, _chord(bound, high + offset), a * b, gap + doubt, True)
    if bound.triangle and a * b == 0:
        most = np.inf
    return np.float32(least), np.float32(most + 1e-37)


@update_cost_limits.of(AreaBound)
def _bisect_chords(bound: Any, queries: Any, members: Any, first: Any, last: Any, shortlist: Any) -> Any:
    shortest, longest = np.inf, 0.0
    for group in range(first, last):
        shortest, longest = min(shortest, bound.norm_ranges[group, 0]), max(longest, bound.norm_ranges[group, 1])
    chords, inverse = shortlist.cost_limits, 1 / bound.typical_norm
    for query in members:
        chords[query] = 2.0
    # Members are the inner loop, so that the processor overlaps their square roots.
    step = 1.0
    for _ in range(9):
        for query in members:
            a, chord = queries.norms[query] * inverse, chords[query] - step
            gap = max(max(shortest - a, a - longest) - (a + longest) * 1e-11, 0.0)
            too_far = _area(bound, chord, a * shortest, gap, False) > shortlist.key_limits[query]
            chords[query] = chord + step * (not too_far)
        step /= 2
    for query in members:
        cost = chords[query] * chords[query] / 2 * bound.unit
        chords[query] = cost * (1 + _ROUNDING) - queries.offsets[query] * (1 - _ROUNDING) + queries.margins[query]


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
        return AreaBound(frozen(groups.ravel()), frozen(ranges), typical, unit, self.triangle, self.sector)

    def key_limits(self, radius: float, bound: Any, queries: Any, unit: float) -> np.ndarray:
        return np.full(len(queries.norms), radius / bound.typical_norm ** (2 * (self.triangle + self.sector)))


class TriangleArea(_Area):
    name, triangle = "ts", True


class SectorArea(_Area):
    name, sector = "ss", True


class TriangleSectorArea(_Area):
    name, triangle, sector = "ts-ss", True, True
