"""The result of a search."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from nearbound.metrics.base import Metric

if TYPE_CHECKING:
    import pyarrow


class Neighbors:
    """Ids and distances, closest first: (queries, k) for a batch, or 1-d for one query.

    It unpacks as `ids, distances`.
    """

    __slots__ = ("_metric", "distances", "ids")

    def __init__(self, ids: np.ndarray, distances: np.ndarray, metric: Metric) -> None:
        self.ids, self.distances, self._metric = ids, distances, metric

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.ids, self.distances))

    def __repr__(self) -> str:
        return f"Neighbors(ids={self.ids!r}, distances={self.distances!r})"

    @property
    def similarities(self) -> np.ndarray:
        """Larger is closer: 1 - distance for cosine, angular, hamming and jaccard; a·b for dot; else 1 / (1 + distance)."""
        return self._metric.similarity(self.distances)

    def to_table(self) -> "pyarrow.Table":
        """One row for each neighbour: the query's position, the rank from 1, the id and the distance."""
        import pyarrow

        query, rank = np.indices(np.atleast_2d(self.ids).shape).reshape(2, -1)
        return pyarrow.table(
            {"query": query, "rank": rank + 1, "id": self.ids.ravel(), "distance": self.distances.ravel()}
        )
