"""The rows within a radius of each query in a batch, as flat arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Matches(NamedTuple):
    """Query by query, and closest first for each."""

    starts: np.ndarray  # (queries + 1,) where each query's matches begin
    rows: np.ndarray
    distances: np.ndarray

    @classmethod
    def gathered(cls, queries: int, parts: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> "Matches":
        """Each part has the query, row and distance of some matches, in order. Ties go to the earlier part."""
        nothing = np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0)
        owners, rows, distances = map(np.concatenate, zip(nothing, *parts, strict=True))
        order = np.lexsort((distances, owners)) if len(parts) > 1 else slice(None)
        return cls(owners[order].searchsorted(np.arange(queries + 1)), rows[order], distances[order])

    def owners(self) -> np.ndarray:
        """The query of each match."""
        return np.arange(len(self.starts) - 1).repeat(self.starts[1:] - self.starts[:-1])

    def keeping(self, mask: np.ndarray) -> "Matches":
        (places,) = mask.nonzero()
        return Matches(places.searchsorted(self.starts), self.rows[places], self.distances[places])
