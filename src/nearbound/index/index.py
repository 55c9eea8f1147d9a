"""The index: vectors prepared once, searched many times, changed and saved."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nearbound.files.saved import Saved, Stored
from nearbound.index import changes, facts
from nearbound.index import device as devices
from nearbound.index.arrays import as_vectors, require_matrix
from nearbound.index.duplicates import Duplicates, find_duplicates
from nearbound.index.ids import as_ids, is_one_id
from nearbound.index.journal import Journal
from nearbound.index.neighbors import Items, Neighbors, lines_of
from nearbound.index.similar import similar_rows
from nearbound.index.snapshot import Settings, Snapshot
from nearbound.index.upkeep import Upkeep
from nearbound.index.vectors import checked_radius, checked_recall, storage_type, whole_number
from nearbound.methods.calibration import recalls
from nearbound.methods.forest.settings import ForestSettings
from nearbound.methods.planner import METHODS, MOST_SAMPLES
from nearbound.metrics import find_metric
from nearbound.runtime.threads import thread_count
from nearbound.stores.sparse import SparseVector
from nearbound.stores.values import Values


class Index(Saved):
    """Vectors with ids and metadata, ready to be searched. It is safe to use from many threads.

    Args:
        vectors: (n, dim) rows, which are copied. Without any, the first `add` sets the dimension.
            If the first rows come in a SciPy sparse matrix, all are kept sparse, and searched exactly.
        metric: The name of a distance, such as "cosine" or "euclidean".
        ids: Unique integers or strings; by default 0, 1, 2 and so on.
        metadata: A dict of columns, a list of dicts, or a pandas, Polars or Arrow table.
        recall: The least share of the true neighbours that searches find, on average. 1 is exact.
        method: "auto" builds what pays. "partitions", "graph" and "forest" insist on one approximate
            method, and "scan" and "plain" on an exact one, with or without byte codes.
        dtype: A type to round the stored vectors to. By default they are kept exactly.
        threads: How many to use; by default, all that this process may.
        seed: The same data and seed give the same index.
        p: The power of the "minkowski" metric.
        trees: How many trees the forest has; by default 32, or fewer in few dimensions.
        split: "two-means", the default, or "random", which leaves the forest's splits unrefined.
        device: "cuda" keeps the vectors on a GPU and searches them there; see `GpuIndex`.
        reduce: A transformer from `nearbound.reduce` for rows and queries alike; see `ReducedIndex`.

    >>> index = Index([[1, 0], [0, 1], [1, 1]], ids=["east", "north", "north-east"])
    >>> index.search([2, 1.5], k=2).ids.tolist()
    ['north-east', 'east']
    """

    def __new__(cls, *arguments: Any, device: Any = None, reduce: Any = None, **options: Any) -> "Index":
        if cls is Index and reduce is not None:
            from nearbound.index.reduced import ReducedIndex

            return super().__new__(ReducedIndex)
        if cls is Index and device is not None and devices.find_device(device) is not None:
            from nearbound.index.gpu_index import GpuIndex

            return super().__new__(GpuIndex)
        return super().__new__(cls)

    def __init__(
        self,
        vectors: ArrayLike | None = None,
        metric: str = "cosine",
        ids: Any = None,
        metadata: Any = None,
        recall: float = 1.0,
        method: str = "auto",
        dtype: DTypeLike | None = None,
        threads: int | None = None,
        seed: int = 0,
        *,
        p: float | None = None,
        trees: int | None = None,
        split: str | None = None,
        device: Any = None,
        reduce: Any = None,
    ) -> None:
        if method not in METHODS:
            raise ValueError(f"Unknown method {method!r}. Choose one of: {', '.join(METHODS)}.")
        kept_as = None if dtype is None else storage_type(dtype)
        forest = ForestSettings.checked(method, trees, split)
        settings = Settings(
            find_metric(metric, p), checked_recall(recall), method, kept_as, whole_number(seed, "seed", 0), forest
        )
        self._open(Snapshot(settings), threads)
        if reduce is not None:
            self._adopt(reduce, vectors, device)
        self._fill(vectors, ids, metadata, device)

    def _adopt(self, reducer: Any, vectors: Any, device: Any) -> None:
        raise TypeError(f"{type(self).__name__} takes no reducer.")

    def _fill(self, vectors: Any, ids: Any, metadata: Any, device: Any) -> None:
        if vectors is not None and not (isinstance(vectors, list | tuple) and not vectors):
            self.add(require_matrix(as_vectors(vectors, "vectors"), "vectors"), ids, metadata)
        elif any(given is not None and len(given) for given in (ids, metadata)):
            raise ValueError("ids and metadata need vectors to belong to.")

    def _open(self, state: Snapshot, threads: int | None) -> Self:
        if threads is not None:
            thread_count(threads)
        self._upkeep, self._threads = Upkeep(state, threads), threads
        return self

    @property
    def _state(self) -> Snapshot:
        return self._upkeep.state()

    # Searching

    def search(
        self,
        queries: ArrayLike,
        k: int = 10,
        where: Any = None,
        only: Any = None,
        exclude: Any = None,
        recall: float | None = None,
        threads: int | None = None,
    ) -> Neighbors:
        """Find the k closest rows to each query.

        Args:
            queries: (m, dim) rows, or one vector.
            k: How many neighbours to return for each query; fewer only if fewer rows are allowed.
            where: A filter on the metadata: a dict, (column, operator, value) tuples, or a PyArrow expression.
            only: Return none but these ids.
            exclude: Return none of these ids.
            recall: Overrides the index's. An exact index stays exact.
            threads: Overrides the index's.

        Returns:
            Ids and true distances, both (m, k) or (k,), closest first. Ties go to the row stored first.
        """
        state: Any = self._upkeep.latest
        given: Any = queries
        if not (type(given) is np.ndarray and given.dtype.kind == "f") and type(given) is not SparseVector:
            given = as_vectors(queries, "queries")
        if state is not self._upkeep.idle:
            state = self._upkeep.searchable(given.shape[0] if given.ndim == 2 else 1)
        view = (
            state.everything if where is None and only is None and exclude is None else state.view(where, only, exclude)
        )
        if type(k) is not int or not 0 < k <= view.count:
            k = min(whole_number(k, "k", 1), view.count)
        recall = state.settings.recall if recall is None else checked_recall(recall)
        if threads is None:
            threads = self._threads
        found = None
        if k and (type(given) is np.ndarray or state.is_sparse) and (threads is None or type(threads) is int):
            if given.shape not in state.lone_shapes:
                found = view.few(given, k, recall, threads)
            elif found := view.one(given, k, recall, threads):
                return state.neighbors(*found) if given.ndim == 1 else state.neighbors(found[0][None], found[1][None])
        if not found:
            workers = thread_count(threads)
            found = view.nearest(state.queries(given, workers), k, recall, workers)
        return state.neighbors(found[0][0], found[1][0]) if given.ndim == 1 else state.neighbors(*found)

    def similar(
        self,
        ids: Any = None,
        k: int = 10,
        where: Any = None,
        only: Any = None,
        exclude: Any = None,
        recall: float | None = None,
        threads: int | None = None,
    ) -> Neighbors:
        """Find the k closest other rows to stored ones: to all, in the order of `index.ids`, or to those given.

        The other arguments are those of `search`; they choose among the neighbours, not among `ids`.
        Where a filter allows k rows or fewer and one of `ids` is among them, every line is one shorter.
        """
        state = self._upkeep.searchable(len(self) if ids is None else 1)
        workers, recall = self._workers(threads), self._recall(recall)
        view, own = state.view(where, only, exclude), state.live_rows() if ids is None else state.require(ids)
        rows, distances = similar_rows(state, view, own, whole_number(k, "k", 1), recall, workers)
        return state.neighbors(rows[0], distances[0]) if is_one_id(ids) else state.neighbors(rows, distances)

    def within(
        self,
        queries: ArrayLike,
        radius: float,
        where: Any = None,
        only: Any = None,
        exclude: Any = None,
        recall: float | None = None,
        threads: int | None = None,
    ) -> Any:
        """Find the rows whose distance is at most `radius`: `Neighbors` for one query, and a list for a batch."""
        radius, given, workers = checked_radius(radius), as_vectors(queries, "queries"), self._workers(threads)
        state = self._upkeep.searchable(given.shape[0] if given.ndim == 2 else 1)
        view, wanted = state.view(where, only, exclude), state.queries(given, workers)
        starts, rows, distances = view.within(wanted, radius, self._recall(recall), workers)
        found = state.neighbors(rows, distances)
        return lines_of(found, starts.tolist()) if given.ndim == 2 else found

    def duplicates(
        self, min_similarity: float | None = None, *, max_distance: float | None = None, threads: int | None = None
    ) -> Duplicates:
        """Group near-duplicate rows. A row is dropped only if it is this close to an earlier row that stays.

        `min_similarity`, 0.9 by default, suits cosine, angular, hamming and jaccard. `max_distance` suits any metric.
        """
        state = self._upkeep.searchable()
        return find_duplicates(state, min_similarity, max_distance, state.settings.recall, self._workers(threads))

    def measure_recall(self, queries: ArrayLike, k: int = 10, **options: Any) -> float:
        """The share of these queries' true k neighbours that `search`, given the same options, finds."""
        state = self._upkeep.searchable()
        if any(segment.whole.planner.approximate for segment in state.segments):
            fixed = index_of(replace(state, overdue=False, changed=0), self._threads)
            found, truth = (fixed.search(queries, k, **own).distances for own in (options, {**options, "recall": 1.0}))
        else:
            found = truth = self.search(queries, k, **options).distances
        if not len(truth) and truth.ndim == 2:
            raise ValueError("measure_recall needs at least one query.")
        return float(recalls(*np.atleast_2d(found, truth)).mean()) if truth.size and found is not truth else 1.0

    def calibrate(self, queries: ArrayLike) -> None:
        """Tune the effort behind each recall to queries like these. A few hundred or more give a tight margin.

        Up to 2,000 of them are kept, and saved with the index, to calibrate it again whenever it refits.
        """
        matrix = require_matrix(as_vectors(queries, "queries"), "queries")
        if not len(matrix) or self._state.blank is None:
            raise ValueError("calibrate needs at least one query, and an index that has held vectors.")

        def change(state: Snapshot, threads: int) -> Snapshot:
            picks = np.random.default_rng(state.settings.seed).permutation(len(matrix))[:MOST_SAMPLES]
            samples = state.queries(matrix, threads)[picks]
            if state.settings.recall == 1 or state.is_sparse:
                return state
            return changes.calibrated(state, Values(samples.array, samples.dim, samples.packed), threads)

        self._upkeep.change(change)

    def _workers(self, threads: int | None) -> int:
        return thread_count(self._threads if threads is None else threads)

    def _recall(self, recall: float | None) -> float:
        return self._state.settings.recall if recall is None else checked_recall(recall)

    # Changing

    def add(self, vectors: ArrayLike, ids: Any = None, metadata: Any = None) -> np.ndarray:
        """Store new rows, or one vector, and return their ids. An id that is taken is an error.

        Automatic ids count up from past the largest that the index has ever held.
        """
        return self._store(vectors, ids, metadata, replacing=False)

    def upsert(self, vectors: ArrayLike, ids: Any, metadata: Any = None) -> np.ndarray:
        """Like `add`, but a row replaces any with the same id, metadata included, and counts as stored last."""
        if ids is None:
            raise ValueError("upsert needs ids, to know which rows to replace.")
        return self._store(vectors, ids, metadata, replacing=True)

    def _store(self, vectors: ArrayLike, ids: Any, metadata: Any, replacing: bool) -> np.ndarray:
        if type(vectors) is not np.ndarray:
            vectors = as_vectors(vectors, "vectors")
        if (noted := self._upkeep.note(Journal.store, vectors, ids, metadata, replacing)) is not None:
            return noted
        stored = np.empty(0, np.int64)

        def change(state: Snapshot, threads: int) -> Snapshot:
            nonlocal stored
            state, stored = changes.added(state, vectors, ids, metadata, replacing, threads)
            return state

        self._upkeep.change(change)
        return stored

    def remove(self, ids: Any = None, where: Any = None) -> int:
        """Remove the rows with these ids, or those that match a filter, and return how many went.

        Given both, a row goes only if it meets both. An id that is not in the index is an error.
        """
        if where is None and (gone := self._upkeep.note(Journal.remove, ids)):
            return gone

        def change(state: Snapshot, threads: int) -> Snapshot:
            nonlocal gone
            after = changes.removed(state, ids, where, threads)
            gone = state.count - after.count
            return after

        self._upkeep.change(change)
        return gone

    def compact(self) -> None:
        """Refit now, for the speed and size of a fresh build. The index also does this by itself as it changes."""
        self._upkeep.change(changes.compacted)

    # Looking inside

    def get(self, ids: Any) -> Items:
        """The vectors and metadata of these ids, in their order. One id gives a 1-d vector.

        Sparse vectors come as the rows of a `csr_array`, even for one id.
        """
        state = self._state
        rows = state.require(ids)
        vectors = state.vectors_at(rows)
        return Items(vectors[0] if is_one_id(ids) and not state.is_sparse else vectors, state.metadata_at(rows))

    @property
    def ids(self) -> np.ndarray:
        """Every id, in stored order."""
        state = self._state
        return state.ids_at(state.live_rows())

    def __len__(self) -> int:
        return self._state.count

    def __contains__(self, id: Any) -> bool:
        try:
            return is_one_id(id) and self._state.row_of(as_ids(id).item()) >= 0
        except (TypeError, ValueError):
            return False

    @property
    def notes(self) -> dict[str, Any]:
        """Yours to fill with what JSON can hold, such as the embedding model's name. It is saved with the index."""
        return self._state.notes

    @property
    def dim(self) -> int | None:
        """The number of dimensions, or None before the first vector."""
        blank = self._state.blank
        return None if blank is None else blank.dim

    @property
    def nbytes(self) -> int:
        """The size of the vectors, ids, metadata and everything built to search them."""
        from nearbound.index.saving import stored_bytes

        return stored_bytes(self._state)

    def _built(self) -> tuple[list[str], list[str]]:
        return facts.what_was_built(self._state)

    def describe(self) -> dict[str, Any]:
        """The settings, what was built, and the size."""
        return facts.described(self._state, self.dim, *self._built(), self.nbytes)

    def plot_cells(self, query: ArrayLike | None = None, k: int = 10, recall: float | None = None) -> Any:
        """Draw a forest over 2-d vectors, with the cells that a search for `query` visits, as a Matplotlib figure."""
        from nearbound.index.cells import plot_cells

        state = self._upkeep.searchable()
        asked = None if query is None else state.queries(query, 1)
        return plot_cells(state, asked, whole_number(k, "k", 1), self._recall(recall))

    def __repr__(self) -> str:
        return f"<nearbound.Index: {facts.summary(self._state, self.describe())}>"

    # Saving

    def _stored(self, prefix: str = "") -> Stored:
        from nearbound.index.saving import stored_snapshot

        return stored_snapshot(self._upkeep.change(changes.purged), prefix)

    def _restore(self, container: Any, manifest: dict, threads: int | None, prefix: str = "") -> Self:
        from nearbound.index.saving import read_snapshot

        return self._open(read_snapshot(container, manifest, prefix), threads)


def state_of(index: Index) -> Snapshot:
    """For the layers above, which work with rows. It is no method, so that users do not meet it."""
    return index._state


def threads_of(index: Index) -> int | None:
    return index._threads


def index_of(state: Snapshot, threads: int | None) -> Index:
    return object.__new__(Index)._open(state, threads)
