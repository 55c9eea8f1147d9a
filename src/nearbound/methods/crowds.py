"""Splits a batch whose queries lie in clusters that are far apart.

Rounding errors grow with the distance from the centre that rows are rounded around, and in such data they hide every
difference within a cluster. Each crowd of nearby queries can have a centre of its own.
"""

from collections.abc import Iterator

import numpy as np

from nearbound.methods.plain import PlainScan
from nearbound.metrics.base import Geometry, Metric
from nearbound.stores.values import Values

_MOST_CROWDS = 64


def can_split(metric: Metric) -> bool:
    """Whether the root of the cost obeys the triangle inequality."""
    return metric.geometry in (Geometry.OFFSETS, Geometry.DIRECTIONS) and not metric.uses_norms


def crowds(queries: Values, metric: Metric, limits: np.ndarray, width: float) -> Iterator[tuple[np.ndarray, float]]:
    """Queries within `width` times their `limits` of the first among them, and the cost within which of that one
    lies every row that they want. `limits` are the costs that they still accept. The last crowd may be all the rest.
    """
    scan, left = PlainScan(queries, metric), np.arange(len(queries))
    for _ in range(_MOST_CROWDS * can_split(metric)):
        costs = np.array(list(map(metric.cost_of, scan.matrix(queries[left[:1]], 1)[0, left].tolist())))
        is_close = costs <= width * np.minimum(limits[left], limits[left[0]])
        is_close[0] = True
        reach = (np.sqrt(costs[is_close]) + np.sqrt(limits[left[is_close]].clip(0))).max()
        # The root of a cosine's rounding error is not small beside the cost of a very near row.
        yield left[is_close], float(reach * (1 + 1e-6) + 1e-5 * (metric.geometry is Geometry.DIRECTIONS)) ** 2
        if not len(left := left[~is_close]):
            return
    yield left, np.inf
