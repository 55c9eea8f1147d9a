"""How the columns that two sparse rows share bound each metric.

Values are *lifted*: raised to a power that the metric chooses. The lists give a *score* for each row, an
upper bound on the product of the lifted vectors that is exactly 0 where they share no column. With the two
norms that makes a *key*: a float32 that is within the query's limit for every row that may be wanted.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nearbound.metrics.areas import area_key
from nearbound.metrics.base import Geometry, Metric
from nearbound.runtime.jit import inner
from nearbound.runtime.lanes import F32, F64, Code, Value

GROUP, TILE = 16, 128  # rows in a vector, and rows that are kept or skipped together
PRODUCT, COSINE, ANGLE, OVERLAP, GAPS, AREA = range(6)  # forms; up to ANGLE, a key is minus the score
SHORTEST = 1e-100  # norms are divided by no less than this
KeyOf = Callable[[Value, Value], Value]


class Rule(NamedTuple):
    """A metric, as the kernels need it."""

    form: int
    power: float = 1.0  # of the lift. Any but 1 drops the sign, and 0 makes every value 1.
    by_direction: bool = False  # whether each row is divided by its norm
    apart: float = math.nan  # the distance of rows that share no column, if it is the same for all
    exponent: float = 1.0  # GAPS: distance ** exponent * factor is at least the squared gap of the lifted vectors
    factor: float = 1.0
    triangle: bool = False
    sector: bool = False
    chord_unit: float = 2.0  # AREA: the squared chord for a cosine of 0


def rule_of(metric: Metric, dim: int) -> Rule | None:
    """None where shared columns bound nothing: for Chebyshev, and for Minkowski with p above 2."""
    if metric.uses_norms:
        return Rule(AREA, by_direction=True, triangle=metric.triangle, sector=metric.sector)  # type: ignore[attr-defined]
    if metric.geometry is Geometry.GAP_SUM or getattr(metric, "p", math.inf) < 2:
        p = getattr(metric, "p", 1.0)
        return Rule(GAPS, p / 2, exponent=p)  # |q - x| ** p >= (|q| ** (p / 2) - |x| ** (p / 2)) ** 2
    return {
        "dot": Rule(PRODUCT, apart=0.0),
        "cosine": Rule(COSINE, by_direction=True, apart=1.0),
        "angular": Rule(ANGLE, by_direction=True, apart=0.5),
        "euclidean": Rule(GAPS, exponent=2.0),
        "sqeuclidean": Rule(GAPS),
        "hamming": Rule(GAPS, 0.0, factor=float(dim)),
        "jaccard": Rule(OVERLAP, 0.0, apart=1.0),
    }.get(metric.name)


class Sizes(NamedTuple):
    """What the keys need to know of the rows' lifted norms."""

    unit: float  # the lists hold lifted values over this, or over the row's norm; for AREA, a typical norm
    squares: np.ndarray  # (places,) float32. GAPS: (norm / unit)² / 2, rounded down. OVERLAP: the row's length.
    norms: np.ndarray  # (places,) float64. AREA: norm / unit.

    @classmethod
    def of(cls, rule: Rule, squares: np.ndarray) -> "Sizes":
        """`squares` are the squared norms, padded to whole tiles."""
        none = squares[:0].copy()
        if rule.form == AREA:
            norms = np.sqrt(squares)
            typical = float(np.median(norms[norms > 0])) if norms.any() else 1.0
            return cls(typical, none.astype(np.float32), norms / typical)
        if rule.form == OVERLAP:
            return cls(1.0, squares.astype(np.float32), none)
        unit = 1.0 if rule.by_direction else max(math.sqrt(squares.max(initial=0)), SHORTEST)
        halves = squares * (0.499999 / unit**2) if rule.form == GAPS else none
        return cls(unit, halves.astype(np.float32), none)


@inner
def lifted(value: float, power: float) -> float:
    if power == 1:
        return value
    return 1.0 if power == 0 else math.sqrt(abs(value)) if power == 0.5 else abs(value) ** power


@inner
def query_unit(rule: Any, sizes: Any, square: float) -> float:
    """What a query's lifted values are divided by, given the sum of their squares. It keeps float32 in range."""
    if rule.form == OVERLAP:
        return 1.0
    return max(math.sqrt(square), sizes.unit if rule.form == GAPS else SHORTEST)


@inner
def key_limit(rule: Any, sizes: Any, square: float, distance: float) -> Any:
    """No row within this distance has a larger key."""
    if distance == np.inf:
        return np.float32(np.inf)
    if rule.form == PRODUCT:
        limit = distance / (query_unit(rule, sizes, square) * sizes.unit)
    elif rule.form == GAPS:
        reach = max(distance, 0.0)
        reach = reach * reach if rule.exponent == 2 else lifted(reach, rule.exponent)
        limit = (reach * rule.factor * (1 + 1e-9) - square * (1 - 1e-9)) / (2 * sizes.unit)
        limit /= query_unit(rule, sizes, square)
    elif rule.form == AREA:
        limit = distance / sizes.unit**2
        limit = limit / sizes.unit**2 if rule.triangle and rule.sector else limit
    else:
        limit = (-math.cos(math.pi * min(max(distance, 0.0), 1.0)) if rule.form == ANGLE else distance - 1) + 1e-12
    return np.float32(limit * (1 + math.copysign(2e-7, limit)) + 1e-37)


@inner
def spare_weight(rule: Any, sizes: Any, square: float, limit: float) -> float:
    """A row that has only columns whose squared weights add up to less than this has a key above the limit.

    That is Cauchy-Schwarz: the rows in the lists are no longer than 1, or for OVERLAP hold only ones.
    """
    need = max(-np.float64(limit), 0.0) * (1 - 1e-5)
    if rule.form == GAPS:
        return 2 * need * sizes.unit / query_unit(rule, sizes, square)
    return need * need if rule.form <= ANGLE else need * square if rule.form == OVERLAP else 0.0


def each_form(code: Code, rule: Any, sizes: Any, square: Value, body: Callable[[KeyOf, int], None]) -> None:
    """Emit `body(key_of, form)` for each form, to run for the rule's own.

    `key_of` takes a group's scores and its first row.
    """
    norm = square.sqrt()
    share = (sizes.unit / norm.at_least(sizes.unit)).to(F32)

    def overlap(scores: Value, row: Value) -> Value:
        lengths = (sizes.squares + row).load(GROUP) + square.to(F32)
        return lengths.equals(0).choose(-1, -scores / (lengths - scores).at_least(1))

    def area(scores: Value, row: Value) -> Value:
        b = (sizes.norms + row).load(GROUP)
        least = area_key(rule, norm / sizes.unit, b, 1 - 1e-12 - scores.to(F64), upper=False)
        return rule.triangle.choose(b.equals(0).choose(np.inf, least), least)

    forms: dict[int, KeyOf] = {
        ANGLE: lambda scores, row: -scores,
        OVERLAP: overlap,
        GAPS: lambda scores, row: (sizes.squares + row).load(GROUP) * share - scores,
        AREA: area,
    }
    for form, key_of in forms.items():
        with code.when(rule.form.at_least(ANGLE).equals(form)):
            body(key_of, form)
