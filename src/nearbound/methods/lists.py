"""Rows grouped into lists around k-means centres, and stored list by list."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from nearbound.methods.kmeans import Assignment, assign, assign_encoded, encode_centres, fit_centres, means
from nearbound.methods.routing import Routes, usual_contrast
from nearbound.methods.walls import Walls
from nearbound.metrics.base import Geometry, Metric
from nearbound.runtime.instructions import GROUP
from nearbound.runtime.jit import frozen
from nearbound.runtime.progress import reporting
from nearbound.stores.codes import Codes, padded_to_groups
from nearbound.stores.encoded import Encoded, encode
from nearbound.stores.grid_frame import fit_grid
from nearbound.stores.product_frame import ProductFrame
from nearbound.stores.values import Values

_GRIDS = (Geometry.GAP_SUM, Geometry.GAP_MAX)
_FAMILY = 8  # centres


def fit_frame(values: Values, geometry: Geometry) -> Any:
    """A frame of one level, from rows spread evenly over the data."""
    if geometry in _GRIDS:
        return fit_grid(values.array[:: -(-len(values) * values.dim // 2**20)], geometry)
    return ProductFrame.fit(values[:: -(-len(values) // 512)].unpacked(), geometry)


def routing_geometry(metric: Metric) -> Geometry:
    """The metric's own geometry where centres have a meaning in it, and otherwise Euclid's."""
    own = metric.geometry
    return Geometry.OFFSETS if own is None or own in _GRIDS or metric.uses_norms else own


def _in_families(frame: ProductFrame, centres: np.ndarray) -> np.ndarray:
    """Near centres side by side, so that the lists that one query or a run of stored rows reads mostly are too."""
    if len(centres) <= _FAMILY:
        return centres
    values = Values(centres)
    heads = fit_centres(frame, values, np.arange(len(centres)), -(-len(centres) // _FAMILY), 2, 1)
    labels = assign(encode_centres(frame, _in_families(frame, heads)), values, 1).labels
    return centres[np.argsort(labels, kind="stable")]


@dataclass(frozen=True)
class Lists:
    centres: Codes
    usual_contrast: float
    starts: np.ndarray  # (padded lists + 1,) int64: each list's first group
    sizes: np.ndarray  # (padded lists,) int32: the rows in its groups that a search may return
    rows: np.ndarray  # (places,) int32: the row at each place, or -1
    allowed: np.ndarray  # (places,) bool
    walls: Walls | None = None  # of aligned lists

    @classmethod
    def of(cls, centres: Codes, usual: float, labels: np.ndarray, order: np.ndarray, aligned: bool) -> "Lists":
        """Store the rows in `order`, which follows their labels.

        Unless each list is `aligned` with empty places, a few of its rows count as those of the next.
        """
        counts = np.bincount(labels, minlength=len(centres.rows))
        if aligned:
            starts = np.concatenate([[0], np.cumsum(-(-counts // GROUP))])
            rows = np.full(starts[-1] * GROUP, -1, np.int32)
            rows[np.repeat(starts[:-1] * GROUP - (np.cumsum(counts) - counts), counts) + np.arange(len(order))] = order
        else:
            starts, rows = np.concatenate([[0], -(-np.cumsum(counts) // GROUP)]), padded_to_groups(order)
        return cls(centres, usual, frozen(starts), counts, frozen(rows), rows >= 0)._showing(rows >= 0)

    def only(self, allowed: np.ndarray) -> "Lists":
        """The lists as they are for a search of some rows: one without any is never probed."""
        return self._showing(allowed[self.rows] & self.allowed)

    def _showing(self, allowed: np.ndarray) -> "Lists":
        before = np.concatenate([[0], np.cumsum(allowed.reshape(-1, GROUP).sum(axis=1))])
        sizes = np.diff(before[self.starts]).astype(np.int32)
        biases = np.where(sizes > 0, self.centres.biases, np.float32(np.nan))
        return replace(self, centres=self.centres._replace(biases=frozen(biases)), sizes=frozen(sizes), allowed=allowed)

    @cached_property
    def packed(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each list starts, and the allowed rows with no empty places between them."""
        return np.concatenate([[0], np.cumsum(self.sizes, dtype=np.int64)]), frozen(self.rows[self.allowed])

    def routes(self, queries: Encoded, effort: float, fewest_rows: int) -> Routes:
        return Routes.empty(self.centres, self.sizes, self.usual_contrast, effort, fewest_rows, queries)


@dataclass(frozen=True)
class Clustering:
    """Every row's cluster. For `dot`, clusters are Euclidean, and only a query's route follows the product."""

    frame: ProductFrame
    centres: np.ndarray  # (clusters, dim) float64
    assigned: Assignment
    usual_contrast: float

    @classmethod
    def fit(
        cls, values: Values, metric: Metric, training: np.ndarray, count: int, rounds: int, threads: int
    ) -> "Clustering":
        """`training` lists the rows that place the centres, in random order."""
        euclidean = fit_frame(values, routing_geometry(metric))._replace(products=False)
        centres = fit_centres(euclidean, values, training, min(count, len(training)), rounds, threads)
        with reporting(None):
            centres = _in_families(euclidean, centres)
        return cls.around(values, metric, centres, threads)

    @classmethod
    def around(cls, values: Values, metric: Metric, centres: np.ndarray, threads: int) -> "Clustering":
        frame = fit_frame(values, routing_geometry(metric))
        euclidean = frame._replace(products=False)
        sample = encode(frame, values, np.arange(0, len(values), -(-len(values) // 512)), as_queries=True)
        nearest = assign_encoded(encode_centres(frame, centres), sample).costs - sample.offsets
        assigned = assign(encode_centres(euclidean, centres), values, threads)
        return cls(frame, centres, assigned, usual_contrast(frame, sample, nearest))

    def split(self, values: Values, bands: np.ndarray, threads: int) -> "Clustering":
        """Cut the clusters by each row's band, and order the pieces band by band."""
        _, labels, sizes = np.unique(
            bands * len(self.centres) + self.assigned.labels, return_inverse=True, return_counts=True
        )
        centres = means(values, np.arange(len(values)), labels, np.ones(len(values)), sizes, threads)
        return replace(self, centres=centres, assigned=self.assigned._replace(labels=labels))

    def lists(self, aligned: bool) -> Lists:
        """Within a list, rows with the same second choice lie together, since they are alike."""
        labels, small = self.assigned.labels, np.min_scalar_type(len(self.centres) + GROUP)
        order = np.lexsort((self.assigned.runners_up.astype(small), labels.astype(small)))
        return Lists.of(encode_centres(self.frame, self.centres), self.usual_contrast, labels, order, aligned)
