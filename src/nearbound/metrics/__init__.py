"""The distances. Each says how it is computed and how byte codes bound it; none knows about storage or k."""

import math
from numbers import Real

from nearbound.metrics.areas import SectorArea, TriangleArea, TriangleSectorArea
from nearbound.metrics.base import Metric
from nearbound.metrics.gaps import Chebyshev, Manhattan, Minkowski
from nearbound.metrics.matches import Hamming, Jaccard
from nearbound.metrics.products import Angular, Cosine, Dot, Euclidean, SquaredEuclidean

_PRODUCTS = (Cosine, Angular, Dot, Euclidean, SquaredEuclidean)
_OTHERS = (Manhattan, Chebyshev, Minkowski, Hamming, Jaccard, TriangleArea, SectorArea, TriangleSectorArea)
METRICS: dict[str, type[Metric]] = {kind.name: kind for kind in _PRODUCTS + _OTHERS}
_SPECIAL_POWERS: dict[float, type[Metric]] = {1: Manhattan, 2: Euclidean, math.inf: Chebyshev}


def find_metric(name: str, p: float | None = None) -> Metric:
    """The metric that a user named."""
    kind = METRICS.get(name.lower()) if isinstance(name, str) else None
    if kind is None:
        raise ValueError(f"Unknown metric {name!r}. Choose one of: {', '.join(METRICS)}.")
    if kind is not Minkowski:
        if p is not None:
            raise ValueError(f"p applies only to the minkowski metric, not to {name}.")
        return kind()
    p = 2 if p is None else p
    if not isinstance(p, Real) or not (0.1 <= float(p) <= 500 or p == math.inf):
        raise ValueError(f"p must be a number from 0.1 to 500, or infinity, not {p!r}.")
    return _SPECIAL_POWERS[p]() if p in _SPECIAL_POWERS else Minkowski(float(p))
