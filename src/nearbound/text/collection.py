"""The whole state of a `DocumentIndex` at one moment. It never changes; a change makes the next.

Ids and metadata live in `labels`, an index whose vectors mean nothing, so they follow `Index`'s rules without a second
copy of those. A document's *position* is its place among the live rows there, and in the texts and the contents.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa

from nearbound.index import changes
from nearbound.index.functions import search
from nearbound.index.ids import as_ids
from nearbound.index.index import Index, index_of, state_of
from nearbound.index.lazy import lazy
from nearbound.index.neighbors import Neighbors
from nearbound.index.snapshot import Snapshot
from nearbound.metrics.base import Metric
from nearbound.stores.sparse import SparseVector
from nearbound.text.results import Hits
from nearbound.text.shelf import Shelf
from nearbound.text.strings import picked

Filters = tuple[Any, Any, Any]  # where, only and exclude
_PASSES_FOR_A_REBUILD = 10


def text_shelf(texts: pa.LargeStringArray) -> Shelf:
    return Shelf(picked, lambda runs, _: pa.concat_arrays(runs), ((texts, None),))


def blank_index(metric: Metric, threads: int | None = None) -> Index:
    return Index(metric=metric.name, p=getattr(metric, "p", None), threads=threads)


def no_labels() -> Snapshot:
    return state_of(Index(metric="chebyshev", method="plain"))


@dataclass(frozen=True, eq=False)
class Collection:
    metric: Metric
    labels: Snapshot
    texts: Shelf
    contents: Any  # `Terms` or `Passages`
    index: Index | None = None  # a vector for each document; once it is here, rows are positions
    passes: Iterator[int] = field(default_factory=count)  # counts the queries answered without it

    @lazy
    def live(self) -> np.ndarray:
        return self.labels.live_rows()

    def positions(self, ids: Any) -> np.ndarray:
        return np.searchsorted(self.live, self.labels.require(ids))

    def _without(self, labels: Snapshot, positions: np.ndarray, threads: int) -> "Collection":
        if not len(positions):
            return Collection(self.metric, labels, self.texts, self.contents)
        return Collection(self.metric, labels, self.texts.without(positions), self.contents.without(positions, threads))

    def added(
        self, texts: pa.LargeStringArray, alone: bool, ids: Any, metadata: Any, replacing: bool, threads: int
    ) -> tuple["Collection", np.ndarray]:
        """For a text that came `alone`, a dict of metadata holds that text's values."""
        try:
            stand_ins = np.zeros(1 if alone else (len(texts), 1), np.uint8)
            labels, ids = changes.added(self.labels, stand_ins, ids, metadata, replacing, threads)
        except (TypeError, ValueError) as error:
            if type(error) in (TypeError, ValueError):  # subclasses keep other things in their arguments
                error.args = (str(error).replace(" vectors but ", " texts but ").replace("the vectors,", "the texts,"),)
            raise
        old = self.labels.find(ids if replacing else ids[:0])
        rest = self._without(labels, np.searchsorted(self.live, old[old >= 0]) if len(old) else old, threads)
        contents = rest.contents.added(texts, labels, threads)
        return replace(rest, texts=rest.texts.added(texts, threads), contents=contents), ids

    def removed(self, ids: Any, where: Any, threads: int) -> "Collection":
        ids = None if ids is None else as_ids(ids)
        labels = changes.removed(self.labels, ids, where, threads)
        if labels.count == self.labels.count:
            return self
        asked = np.arange(self.labels.count) if ids is None else np.unique(self.positions(ids))
        return self._without(labels, asked[labels.find(self.labels.ids_at(self.live[asked])) < 0], threads)

    def settled(self, threads: int) -> "Collection":
        """With one run of labels and of contents, and no trace of removed documents in them."""
        if self.index is not None:
            return self
        return replace(self, labels=changes.compacted(self.labels, threads), contents=self.contents.settled(threads))

    def indexed(self, threads: int) -> "Collection":
        """The index is built from the whole collection, and so is just what a fresh build's would be."""
        if self.index is not None:
            return self
        state = self.settled(threads)
        index = blank_index(self.metric, threads)
        if state.labels.count:
            index.add(state.contents.vectors(threads))
        labels, blank = state.labels, state.contents.blank
        # Where a blank document is not simply unrelated, it would be near to everything.
        shown = ~blank if blank.any() and state.contents.unrelated == np.inf else None
        segments = tuple(
            replace(built, ids=named.ids, read_metadata=named.read_metadata, live=shown)
            for built, named in zip(state_of(index).segments, labels.segments, strict=True)
        )
        described = {name: getattr(labels, name) for name in ("id_kind", "has_metadata", "blank_metadata")}
        return replace(state, index=index_of(replace(state_of(index), segments=segments, **described), threads))

    def neighbors(self, rows: np.ndarray, distances: np.ndarray) -> Neighbors:
        ids, labels = self.labels.ids_at(rows), self.labels
        return Neighbors(ids, distances, self.metric, *((labels, rows.copy()) if labels.has_metadata else ()))

    def nearest(self, queries: Any, k: int, filters: Filters, threads: int) -> Hits:
        """Search with a sparse matrix. A query without any known term has no hits."""
        assert self.index is not None
        if not self.labels.count:
            return self._nothing(queries.shape[0], filters)
        found = self.index.search(queries, k, *filters, None, threads)
        return Hits(found, (found.distances < self.contents.unrelated) & (np.diff(queries.indptr) > 0)[:, None])

    def nearest_unindexed(self, keys: np.ndarray, k: int, filters: Filters, threads: int) -> Neighbors | None:
        """One query's hits, or None once such searches have cost as much as building the index would."""
        if next(self.passes) >= _PASSES_FOR_A_REBUILD or (unsettled := self.contents.unsettled) is None:
            return None
        allowed = self.labels.allowed(*filters)
        positions = unsettled.shortlist(keys, k, None if allowed is None else allowed[self.live], threads)
        if not len(positions):
            return self.neighbors(positions, np.empty(0))
        columns, weights, rows = unsettled.vectors(keys, self.contents.shelf.take(positions))
        query: Any = SparseVector(columns, weights, rows.shape[1])
        best, distances = search(query, rows, k, self.metric.name, threads=1)
        return self.neighbors(self.live[positions[best]], distances)

    def _nothing(self, queries: int, filters: Filters) -> Hits:
        self.labels.view(*filters)  # a wrong filter is an error all the same
        none = np.empty((queries, 0), np.int64)
        return Hits(self.neighbors(none, none.astype(np.float64)), none.astype(bool))

    def similar(self, ids: Any, k: int, filters: Filters, threads: int) -> Hits:
        assert self.index is not None
        own, state = self.live if ids is None else self.labels.require(ids), state_of(self.index)
        view, queries = state.view(*filters), self.contents.queries_at(own, threads)
        if not (len(own) and view.count):
            return self._nothing(len(own), filters)
        if queries is None and state.count == self.labels.count and view.count > k:
            found = self.index.similar(None if ids is None else state.ids_at(own), k, *filters, None, threads)
            keep = np.ones(found.ids.shape, bool)
        else:
            values = state.values_at(own) if queries is None else state.queries(queries, threads)
            rows, distances = view.nearest(values, min(k + 1, view.count), 1.0, threads)
            found, keep = self.neighbors(rows, distances), rows != own[:, None]
            keep &= keep.cumsum(axis=1) <= k
        return Hits(found, keep & (found.distances < self.contents.unrelated) & ~self.contents.blank[own, None])
