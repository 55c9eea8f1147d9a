"""What an index returns."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nearbound.metrics.base import Metric

if TYPE_CHECKING:
    import pyarrow


def _on_host(array: Any) -> np.ndarray:
    return np.asarray(array.cpu() if hasattr(array, "cpu") else array)


def drop_own(rows: np.ndarray, distances: np.ndarray, own: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """From up to k + 1 neighbours of stored rows, drop each row itself, or the last where copies crowded it out."""
    if not rows.shape[1]:
        return rows, distances
    if len(own) and not np.count_nonzero(rows[:, 0] != own):  # as is usual
        return rows[:, 1:].copy(), distances[:, 1:].copy()
    others, wide = rows != own[:, None], rows.shape[1]
    if wide <= k and others.all():
        return rows, distances
    others[:, -1] &= ~others.all(axis=1)
    return rows[others].reshape(len(own), wide - 1), distances[others].reshape(len(own), wide - 1)


class Items(NamedTuple):
    """Stored rows. `metadata` is None for an index without any."""

    vectors: np.ndarray
    metadata: "pyarrow.Table | None"


class _Joined(NamedTuple):
    """Stands in for a snapshot in a pickled result, which should not carry the whole index."""

    table: Any

    def metadata_at(self, rows: np.ndarray) -> Any:
        return self.table


class Neighbors:
    """Ids and distances, closest first: (queries, k) for a batch, or 1-d for one query.

    It unpacks as `ids, distances`.
    """

    __slots__ = ("_metric", "_rows", "_source", "distances", "ids")

    def __init__(
        self, ids: np.ndarray, distances: np.ndarray, metric: Metric, source: Any = None, rows: Any = None
    ) -> None:
        self.ids, self.distances, self._metric, self._source, self._rows = ids, distances, metric, source, rows

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.ids, self.distances))

    def __repr__(self) -> str:
        return f"Neighbors(ids={self.ids!r}, distances={self.distances!r})"

    def __reduce__(self) -> tuple:
        return Neighbors, (self.ids, self.distances, self._metric, self._source and _Joined(self.metadata), self._rows)

    @property
    def similarities(self) -> np.ndarray:
        """Larger is closer.

        It is 1 - distance for cosine, angular, hamming and jaccard, a·b for dot, and otherwise 1 / (1 + distance).
        """
        return self._metric.similarity(self.distances)

    @property
    def metadata(self) -> "pyarrow.Table | None":
        """A row for each neighbour, query by query, as it was at the time of the search. None if there is none."""
        return self._source and self._source.metadata_at(_on_host(self._rows).ravel())

    def to_table(self) -> "pyarrow.Table":
        """A row for each neighbour: the query's position, the rank from 1, the id, the distance and the metadata.

        A metadata column named like one of the first four gets the prefix "metadata.".
        """
        import pyarrow

        ids, distances = map(_on_host, self)
        query, rank = np.indices(np.atleast_2d(ids).shape).reshape(2, -1)
        listed = pyarrow.array(ids.ravel(), pyarrow.large_string() if ids.dtype == object else None)
        table = pyarrow.table({"query": query, "rank": rank + 1, "id": listed, "distance": distances.ravel()})
        if (metadata := self.metadata) is not None:
            for name, column in zip(metadata.column_names, metadata.columns, strict=True):
                table = table.append_column(f"metadata.{name}" if name in table.column_names else name, column)
        return table


def part_of(found: Neighbors, places: Any) -> Neighbors:
    """Those that a slice or mask picks."""
    source = found._source
    return Neighbors(found.ids[places], found.distances[places], found._metric, source, source and found._rows[places])


def lines_of(found: Neighbors, starts: Sequence[int]) -> list[Neighbors]:
    """Cut a flat result at these places, the last of which is its end."""
    (ids, distances), metric, source, rows = found, found._metric, found._source, found._rows
    return [Neighbors(ids[a:b], distances[a:b], metric, source, source and rows[a:b]) for a, b in pairwise(starts)]
