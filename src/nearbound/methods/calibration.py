"""Measures how much effort a method needs for a recall, and what that effort costs."""

import math
from bisect import bisect_left
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from nearbound.collectors import Nearest
from nearbound.methods.base import Work
from nearbound.runtime.threads import run_jobs
from nearbound.stores.values import Values

# The margin for sampling error. A search for one row is all or nothing, so its recall also varies most among queries.
_STANDARD_ERRORS, _FOR_ONE_ROW = 2.5, 3.5
_COUNTED = 75  # queries that run at every effort, to count its work
_LITTLE = 0.7  # a recall
_FAR = 4  # times the misses that a goal allows; two steps of effort do not close such a gap
_ENOUGH = 0.9985  # a mean recall past which the sample has too few misses to say more


class Curve(NamedTuple):
    """What a method gave for one k, at rising efforts."""

    efforts: np.ndarray
    recalls: np.ndarray  # less the margin; never falling
    arithmetic: np.ndarray
    traffic: np.ndarray

    def reading(self, recall: float) -> list[float] | None:
        """The logarithms of the effort and the work for this recall, or None if it was never reached.

        Every batch asks, and plain Python is several times as quick as NumPy on so few numbers.
        """
        efforts, recalls, arithmetic, traffic = (column.tolist() for column in self)
        if (above := bisect_left(recalls, recall)) == len(recalls):
            return None
        # Misses fall about as a power of the effort, so logarithms interpolate well.
        below = max(above - 1, 0)
        least, wanted, most = (math.log1p(-share) for share in (recalls[below], recall, recalls[above]))
        low, high = ([math.log(x) for x in (efforts[n], arithmetic[n], traffic[n] + 1)] for n in (below, above))
        return _between(low, high, (wanted - least) / (most - least) if above else 0)


def _between(low: list[float], high: list[float], share: float) -> list[float]:
    return [start + share * (stop - start) for start, stop in zip(low, high, strict=True)]


def read_curves(curves: dict[int, Curve], k: int, recall: float) -> tuple[float, Work] | None:
    """The effort and the work for any k between the least and the greatest that were measured."""
    if not curves or not min(curves) <= k <= max(curves):
        return None
    below, above = max(n for n in curves if n <= k), min(n for n in curves if n >= k)
    low = curves[below].reading(recall)
    high = curves[above].reading(recall) if above > below else low
    if low is None or high is None:
        return None
    share = math.log(k / below) / math.log(above / below) if above > below else 0
    high[0] = max(high[0], low[0])  # where a large k needed less, it got its rows anyway, as a smaller k would not
    effort, arithmetic, traffic = map(math.exp, _between(low, high, share))
    # Between two measured values of k nothing was measured, so lean towards more effort.
    return effort * (1 + 0.4 * share * (1 - share)), Work(arithmetic, traffic)


def recalls(distances: np.ndarray, true_distances: np.ndarray) -> np.ndarray:
    """Each query's share of right answers. A row that ties with the k-th true neighbour is as good as it."""
    return (distances <= true_distances[:, -1:]).mean(axis=1)


def attempt(method: Any, queries: Values, truth: np.ndarray, threads: int) -> tuple[np.ndarray, Work]:
    """Each query's recall, and the work of the first few, which are the same for any number of threads."""
    count, most = len(queries), method.batch_size(truth.shape[1])
    size = min(most, max(_COUNTED, -(-(count - _COUNTED) // threads)))  # large batches share the codes that they read
    parts = [slice(*ends) for ends in pairwise([0, *range(min(_COUNTED, most), count, size), count])]

    def run(number: int) -> tuple[np.ndarray, Work]:
        collector = Nearest.empty(*truth[parts[number]].shape)
        work = method.collect(queries[parts[number]], collector)
        return recalls(collector.distances, truth[parts[number]]), work

    found, work = zip(*run_jobs(run, len(parts), threads), strict=True)
    return np.concatenate(found), work[0]


def measure_curve(
    method: Any, queries: Values, truth: np.ndarray, most_work: float, after: Curve | None, goal: float, threads: int
) -> Curve:
    """Raise the effort until recall is all but full or the work passes `most_work`. `truth` holds distances.

    Efforts that gave little `after` a smaller k are skipped. With a `goal` below 1, only that recall matters.
    """
    count, points, work = len(queries), [], method.work
    found, errors = np.zeros(count), _FOR_ONE_ROW if truth.shape[1] == 1 else _STANDARD_ERRORS
    least = max(after.efforts[after.recalls < _LITTLE], default=0) if after else 0
    for effort in (efforts := iter(method.efforts[method.efforts >= least])):
        # A query that has all of its neighbours keeps them at a higher effort, so most need not run again.
        pending = np.flatnonzero((found < 1) | (np.arange(count) < _COUNTED))
        found[pending], work = attempt(method.at(effort, work), queries[pending], truth[pending], threads)
        margin = errors * math.sqrt((found.var() + 1 / count) / count)
        points.append((effort, max(found.mean() - margin, 0), *work))
        # Where even the least effort is dear, the codes are too coarse, and so the exact scan is dearer than it counts.
        most_work = max(most_work, 1.5 * points[0][2])
        if found.mean() >= min(_ENOUGH, 1 - 1 / count) or points[-1][1] >= goal or work.arithmetic > most_work:
            break
        if goal < 1 and 1 - found.mean() > _FAR * (1 - goal):
            next(efforts, None)
    tried, reached, arithmetic, traffic = np.array(points).T
    return Curve(tried, np.maximum.accumulate(reached), arithmetic, traffic)
