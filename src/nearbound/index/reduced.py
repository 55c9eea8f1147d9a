"""An index that sends rows and queries through a reducer, and stores and measures what comes out."""

from importlib import import_module
from typing import Any, Self

import numpy as np

from nearbound.files.saved import Stored, stored
from nearbound.index.arrays import as_array
from nearbound.index.device import find_device
from nearbound.index.index import Index, index_of
from nearbound.index.neighbors import Neighbors
from nearbound.index.snapshot import Snapshot
from nearbound.index.vectors import require_width
from nearbound.metrics import find_metric
from nearbound.transforms.maps.base import Map, as_csr, is_sparse, read_field


def metric_for(fitted: Map | None, metric: str) -> str:
    """Signatures are compared under Hamming, and so are bits, unless Jaccard was asked for and suits them."""
    if fitted is None or fitted.dtype is None or fitted.dtype.kind == "f":
        return metric
    return metric if metric == "jaccard" and fitted.keeps_jaccard else "hamming"


def _is_fitted(reducer: Any) -> bool:
    if hasattr(reducer, "fit_resample"):
        raise TypeError(f"{type(reducer).__name__} keeps fewer rows, not shorter ones. Index its `fit_resample`.")
    if not (hasattr(reducer, "_stored") and hasattr(reducer, "fit_transform")):
        raise TypeError(f"reduce must be one of nearbound.reduce's transformers, such as PCA(64), not {reducer!r}.")
    return reducer.__sklearn_is_fitted__()


class ReducedIndex(Index):
    """What `Index(vectors, reduce=reducer)` gives.

    `add`, `search` and the others take original vectors, of width `dim`. Distances, `recall` and the vectors that
    `get` returns are those of the reduced space.
    """

    def _adopt(self, reducer: Any, vectors: Any, device: Any) -> None:
        """Take a copy of the reducer's arrays. An unfitted one is cloned and fitted on the vectors."""
        if find_device(device) is not None:
            raise ValueError("An index on a GPU takes no reducer. Transform the rows and queries yourself.")
        reducer = getattr(reducer, "reducer", reducer)  # what `choose` returns
        if not _is_fitted(reducer):
            if vectors is None or (isinstance(vectors, list | tuple) and not vectors):
                raise ValueError(f"{reducer!r} is not fitted. Fit it first, or give the index vectors to fit it on.")
            reducer = type(reducer)(**reducer.get_params() | {"threads": self._threads}).fit(vectors)
        entry, arrays = stored(reducer, "reducer.")
        self._hold(entry, {name: np.array(array, order="C") for name, array in arrays.items()})
        settings = self._state.settings
        if (metric := metric_for(self._map, settings.metric.name)) != settings.metric.name:
            self._open(Snapshot(settings._replace(metric=find_metric(metric))), self._threads)

    def _hold(self, entry: dict, arrays: dict[str, np.ndarray]) -> None:
        self._reducer, self._map = (entry, arrays), read_field(entry["fitted"]["map_"], arrays)

    def _fill(self, vectors: Any, ids: Any, metadata: Any, device: Any) -> None:
        if vectors is None or (isinstance(vectors, list | tuple) and not vectors):
            return super()._fill(None, ids, metadata, device)
        self.add(vectors, ids, metadata)

    def _reduced(self, given: Any, name: str, threads: int | None = None) -> Any:
        inputs = self._map.shape[0]
        if inputs is None:
            from nearbound.transforms.maps.tokens import as_token_rows, is_one_set

            single = is_one_set(given)
            rows: Any = as_token_rows([given] if single else given, name)
        else:
            self._require_same_columns(given, name)
            rows = given if is_sparse(given) else as_array(given, name)
            single = rows.ndim == 1
            rows = as_csr(rows.reshape(1, -1) if single else rows) if is_sparse(rows) else np.atleast_2d(rows)
            require_width(rows, inputs, (name, "those that the reducer was fitted on"))
        reduced = self._map.apply(rows, 1 if single else self._workers(threads), name)
        if single and is_sparse(reduced):
            from scipy.sparse import coo_array

            return coo_array(reduced).reshape(reduced.shape[1:])
        return reduced[0] if single else reduced

    def _require_same_columns(self, given: Any, name: str) -> None:
        known = self._reducer[0]["fitted"].get("feature_names_in_")
        if known and hasattr(given, "iloc") and given.ndim == 2:
            names = list(given.columns)
            if names != known["texts"] and set(names) == set(known["texts"]):
                raise ValueError(f"The columns of {name} are in another order than the reducer was fitted on.")

    @property
    def reduced(self) -> Index:
        """A plain index of the rows as they are now, for queries that are reduced already, such as `get`'s."""
        return index_of(self._upkeep.searchable(), self._threads)

    @property
    def reducer(self) -> Any:
        """A copy of the fitted reducer."""
        entry, arrays = self._reducer
        copies = {name: array.copy() for name, array in arrays.items()}
        return import_module("nearbound.reduce.base").restored_reducer(entry, copies, self._threads, "The index")

    def search(
        self,
        queries: Any,
        k: int = 10,
        where: Any = None,
        only: Any = None,
        exclude: Any = None,
        recall: float | None = None,
        threads: int | None = None,
    ) -> Neighbors:
        return super().search(self._reduced(queries, "queries", threads), k, where, only, exclude, recall, threads)

    def within(
        self,
        queries: Any,
        radius: float,
        where: Any = None,
        only: Any = None,
        exclude: Any = None,
        recall: float | None = None,
        threads: int | None = None,
    ) -> Any:
        return super().within(self._reduced(queries, "queries", threads), radius, where, only, exclude, recall, threads)

    def measure_recall(self, queries: Any, k: int = 10, **options: Any) -> float:
        return self.reduced.measure_recall(self._reduced(queries, "queries"), k, **options)

    def calibrate(self, queries: Any) -> None:
        super().calibrate(self._reduced(queries, "queries"))

    def _store(self, vectors: Any, ids: Any, metadata: Any, replacing: bool) -> np.ndarray:
        return super()._store(self._reduced(vectors, "vectors"), ids, metadata, replacing)

    @property
    def dim(self) -> int | None:
        """The width of the vectors that go in; None if they are sets of tokens."""
        return self._map.shape[0]

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(array.nbytes for array in self._reducer[1].values())

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"reduce": self._reducer[0]["class"], "reduced_dim": self._map.shape[1]}

    def __repr__(self) -> str:
        plain = repr(index_of(self._state, None))
        return f"{plain[:-1]}, after {self._reducer[0]['class']} of {self.dim or 'tokens'}>"

    def _stored(self, prefix: str = "") -> Stored:
        """Its own kind, so that a release which would ignore the reducer refuses the file."""
        (manifest, arrays), (entry, own) = super()._stored(prefix), self._reducer
        arrays |= {prefix + name: array for name, array in own.items()}
        return manifest | {"kind": "ReducedIndex", "reducer": entry}, arrays

    def _restore(self, container: Any, manifest: dict, threads: int | None, prefix: str = "") -> Self:
        own = [name for name in container.arrays if name.startswith(f"{prefix}reducer.") and ".padding" not in name]
        container.verify(own)
        self._hold(manifest["reducer"], {name.removeprefix(prefix): container.arrays[name] for name in own})
        return super()._restore(container, manifest, threads, prefix)
