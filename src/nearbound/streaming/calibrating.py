"""Calibrates partitions that are not in memory.

Recall depends only on whether a query reaches its true neighbours, and its work only on the sizes of the lists that
it probes. So the curves are measured on a *model*: the same lists with their real sizes, which holds just those rows.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nearbound.files.regions import Region
from nearbound.methods.base import Work
from nearbound.methods.batches import nearest
from nearbound.methods.lists import Lists
from nearbound.methods.partitions import Partitions
from nearbound.methods.plain import PlainScan
from nearbound.methods.planner import CALIBRATED, Planner
from nearbound.methods.routing import Routes
from nearbound.methods.scan import Scan
from nearbound.metrics.base import Metric
from nearbound.runtime.progress import reporting
from nearbound.runtime.threads import run_slices
from nearbound.stores.codes import padded_to_groups
from nearbound.stores.encoded import encode
from nearbound.stores.values import Values
from nearbound.streaming.budget import Budget
from nearbound.streaming.intake import WrittenValues

_FEWEST_QUERIES = 8


def fingerprints(frame: Any, values: Values, threads: int) -> np.ndarray:
    """Equal for copies of a vector."""
    return np.concatenate(run_slices(lambda part: encode(frame, values[part]).fingerprints, len(values), 4096, threads))


@dataclass(frozen=True)
class _Model(Partitions):
    real: Any = None  # the real lists

    def _routes(self, encoded: Any, queries: Values, k: int) -> Routes:
        return super()._routes(encoded, queries, k)._replace(centres=self.real.centres, sizes=self.real.sizes)

    def collect(self, queries: Values, collector: Any, part: int = 0, parts: int = 1) -> Work:
        collector.distances[:] = np.inf  # the lists that a query probes may hold fewer than k of the model's rows
        return super().collect(queries, collector)


def _exact(values: Values, metric: Metric, frame: Any, rows: np.ndarray, lists: Lists | None, threads: int) -> Any:
    plain = PlainScan(values, metric, rows[rows >= 0])
    return plain if frame is None else Scan.over(plain, frame, rows, lists, threads)


class Truths:
    """Some queries' true neighbours among the rows seen so far. The first queries keep the longest lists."""

    def __init__(self, queries: Values, held: np.ndarray, metric: Metric, count: int, budget: Budget) -> None:
        """Rows with one of the `held` fingerprints are left out, since they are the queries or their copies."""
        self._queries, self._held, self._metric = queries, np.sort(held), metric
        self._found: dict[int, tuple[slice, np.ndarray, np.ndarray]] = {}
        room, start = budget.rows(0.2, queries.row_bytes + 2 * queries.dim + 100), 0
        for k in sorted((k for k in CALIBRATED if k <= max(10, count // 16)), reverse=True):
            stop = min(CALIBRATED[k], len(queries), start + room // k)
            if stop >= _FEWEST_QUERIES:
                empty = np.empty((stop - start, 0))
                self._found[k], start = (slice(start, stop), empty.astype(np.int64), empty), stop

    def see(self, first: int, values: Values, routing: Any, frame: Any, threads: int) -> None:
        rows = np.arange(len(values))
        if len(self._held):
            own = fingerprints(routing, values, threads)
            rows = rows[self._held.take(np.searchsorted(self._held, own), mode="clip") != own]
        if not len(rows):
            return
        with reporting(None):
            exact = _exact(values, self._metric, frame, padded_to_groups(rows), None, threads)
            for k, (part, *known) in self._found.items():
                if part.stop > part.start:
                    more, lengths = nearest(exact, self._queries[part], min(k, len(rows)), threads)
                    both = np.hstack([known[0], more + first]), np.hstack([known[1], lengths])
                    best = np.argsort(both[1], kind="stable")[:, :k]
                    self._found[k] = part, np.take_along_axis(both[0], best, 1), np.take_along_axis(both[1], best, 1)

    def calibrated(
        self, planner: Planner, values: WrittenValues, labelled: Region, frame: Any, threads: int
    ) -> Planner:
        truths: dict[int, np.ndarray] = {}
        for k in self._found:  # a query's longer list also gives its shorter ones
            lists = [lengths[:, :k] for longer, (_, _, lengths) in self._found.items() if longer >= k and len(lengths)]
            if lists and all(lengths.shape[1] == k for lengths in lists):
                truths[k] = np.concatenate(lists)
        rows = np.unique(np.concatenate([rows.ravel() for _, rows, _ in self._found.values()]))
        real, labels = planner.approximate[0].lists, labelled.take(rows)["label"]
        own = Lists.of(real.centres, real.usual_contrast, labels, np.argsort(labels, kind="stable"), aligned=True)
        with reporting(None):
            model = _Model(_exact(values.pick(rows), self._metric, frame, own.rows, own, threads), own, real=real)
        return replace(planner, curves={model.name: planner.measured_curves(model, self._queries, truths, threads)})
