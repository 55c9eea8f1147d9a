"""Replacements for scikit-learn's neighbour searches, with the same arguments and results."""

import math
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree
from sklearn import neighbors
from sklearn.neighbors._base import NeighborsBase
from sklearn.utils._param_validation import Interval
from sklearn.utils.validation import check_is_fitted, validate_data

from nearbound.index.arrays import as_vectors
from nearbound.index.functions import one_off_method, search, similar
from nearbound.index.index import Index, state_of
from nearbound.index.neighbors import drop_own
from nearbound.index.vectors import checked_radius
from nearbound.methods.batches import matches
from nearbound.methods.planner import approximating_pays, one_job
from nearbound.methods.tree.rent import SURE_DIMENSIONS
from nearbound.metrics import find_metric
from nearbound.runtime.threads import run_slices, thread_count

_POWERS = {
    "euclidean": 2,
    "l2": 2,
    "manhattan": 1,
    "cityblock": 1,
    "l1": 1,
    "chebyshev": math.inf,
    "infinity": math.inf,
}
_NAMES = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}
_OTHERS = ("cosine", "sqeuclidean", "hamming", "jaccard", "angular", "ts", "ss", "ts-ss")
_FITTED = (neighbors.KDTree, neighbors.BallTree, NeighborsBase)  # which scikit-learn takes in place of rows
_CALL = 100  # a search without an index costs as much as this many more queries


class _Search:
    """Goes before scikit-learn's class, which then serves any metric that nearbound lacks."""

    n_neighbors: Any
    metric: Any
    metric_params: Any
    n_jobs: Any
    p: Any
    recall: float
    _fit_X: Any
    _options: dict[str, Any] | None

    def _measure(self) -> dict[str, Any] | None:
        """The metric as `Index` takes it, or None."""
        options = dict(self.metric_params or {})
        power = options.pop("p", self.p)
        if options or not isinstance(self.metric, str):
            return None
        if self.metric in _OTHERS:
            return {"metric": self.metric}
        power = power if self.metric in ("minkowski", "p") else _POWERS.get(self.metric)
        if power is None or power < 1:
            return None
        return {"metric": _NAMES[power]} if power in _NAMES else {"metric": "minkowski", "p": power}

    def fit(self, X: Any, y: Any = None) -> Self:
        """Keep the rows. Whatever speeds up searches is built once they call for it."""
        self._validate_params()  # type: ignore[attr-defined]
        if isinstance(X, _Search) and X._options is not None:
            X = X._fit_X
        self._options = None if isinstance(X, _FITTED) else self._measure()
        if self._options is None:
            return super().fit(X, y)  # type: ignore[misc]
        self._fit_X = rows = validate_data(self, X, accept_sparse="csr", order="C")
        self.effective_metric_ = self._options["metric"] if self.metric == "minkowski" else self.metric
        self.effective_metric_params_ = {"p": self._options["p"]} if "p" in self._options else {}
        self.n_samples_fit_ = self._n_features_out = rows.shape[0]
        self._power = self._options.get("p")
        self._built: dict[str, Any] = {"queries": 0}  # searches fill it, and leave the attributes as they are
        if self._tree_pays():
            self._built["tree"] = KDTree(rows, leafsize=24, balanced_tree=False)
        return self

    def _tree_pays(self) -> bool:
        """SciPy's k-d tree serves the powers that ours lacks. Its work multiplies with each dimension."""
        count, dim = self._fit_X.shape
        return self._power is not None and not sparse.issparse(self._fit_X) and math.log2(count) > dim + 2

    def _threads(self) -> int:
        jobs = self.n_jobs or -1
        return jobs if jobs > 0 else max(1, thread_count(None) + 1 + jobs)

    def _new_index(self) -> Index:
        return Index(self._fit_X, recall=self.recall, threads=self._threads(), **self._options or {})

    def _index(self) -> Index:
        if "index" not in self._built:
            self._built["index"] = self._new_index()
        return self._built["index"]

    def _queries(self, X: Any) -> Any:
        queries = self._fit_X if X is None else validate_data(self, X, accept_sparse="csr", order="C", reset=False)
        return queries.toarray() if "tree" in self._built and sparse.issparse(queries) else queries

    def _nearest(self, queries: Any, k: int) -> tuple[np.ndarray, np.ndarray]:
        if tree := self._built.get("tree"):
            workers = self._threads() if len(queries) > 200 else 1
            distances, rows = tree.query(queries, k, p=self._power, workers=workers)
            return rows.reshape(-1, k), distances.reshape(-1, k)
        if self._index_pays(queries.shape[0]):
            found = self._index().search(queries, k)
        else:
            found = search(queries, self._fit_X, k, recall=self.recall, threads=self._threads(), **self._options or {})
        return found.ids, found.distances

    def _index_pays(self, queries: int) -> bool:
        """Note a search, and tell whether the earlier ones have cost as much as an index."""
        earlier = self._built["queries"]
        self._built["queries"] += queries + _CALL
        price = 0 if self._fit_X.shape[1] <= SURE_DIMENSIONS else 19 * _CALL + 16 * self.n_samples_fit_**0.5
        return "index" in self._built or earlier > price

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """The distances and rows of each query's neighbours. Without `X`, those of each row, less itself."""
        check_is_fitted(self)
        if self._options is None:
            return super().kneighbors(X, n_neighbors, return_distance)  # type: ignore[misc]
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        if not isinstance(k, Integral):
            raise TypeError(f"n_neighbors must be a whole number, not {k!r}.")
        queries, k, most = self._queries(X), int(k), self.n_samples_fit_ - (X is None)
        if not 0 < k <= most:
            raise ValueError(
                f"Expected n_neighbors from 1 to {most}, as n_samples_fit = {self.n_samples_fit_}, not {k}."
            )
        if X is not None:
            rows, distances = self._nearest(queries, k)
        elif "tree" in self._built:
            rows, distances = drop_own(*self._nearest(queries, k + 1), np.arange(self.n_samples_fit_), k)
        elif self._index_pays(self.n_samples_fit_):
            rows, distances = self._index().similar(k=k)
        else:
            rows, distances = similar(queries, k, recall=self.recall, threads=self._threads(), **self._options)
        return (distances, rows) if return_distance else rows


_CONSTRAINTS = {"metric": [str, callable], "recall": [Interval(Real, 0, 1, closed="right")]}


class NearestNeighbors(_Search, neighbors.NearestNeighbors):
    """scikit-learn's `NearestNeighbors`, searched by nearbound.

    `recall` below 1 trades exactness for speed. `algorithm` and `leaf_size` matter only for the metrics that
    nearbound lacks. `n_jobs=None` uses every core.
    """

    _parameter_constraints: ClassVar = {**neighbors.NearestNeighbors._parameter_constraints, **_CONSTRAINTS}

    def __init__(
        self,
        *,
        n_neighbors: int = 5,
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Any = "minkowski",
        p: float = 2,
        metric_params: dict | None = None,
        n_jobs: int | None = None,
        recall: float = 1.0,
    ) -> None:
        self.n_neighbors, self.radius, self.algorithm, self.leaf_size = n_neighbors, radius, algorithm, leaf_size
        self.metric, self.p, self.metric_params, self.n_jobs, self.recall = metric, p, metric_params, n_jobs, recall

    def _within(self, queries: Any, radius: float, in_order: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The query, row and distance of every match, query by query."""
        if (tree := self._built.get("tree")) and radius >= 0:  # it would square a negative one

            def match(part: slice) -> tuple[np.ndarray, ...]:
                own = KDTree(queries[part], leafsize=2, balanced_tree=False)
                pairs = own.sparse_distance_matrix(tree, radius, self._power, output_type="ndarray")
                order = np.lexsort((pairs["v"], pairs["i"])) if in_order else pairs["i"].argsort()
                return pairs["i"][order] + part.start, pairs["j"][order], pairs["v"][order]

            size = min(max(-(-len(queries) // self._threads()), 256), 2**15)
            owners, rows, distances = zip(*run_slices(match, len(queries), size, self._threads()), strict=True)
            return np.concatenate(owners), np.concatenate(rows), np.concatenate(distances)
        count, threads, radius = queries.shape[0], self._threads(), checked_radius(radius)
        if self._index_pays(count):
            state = state_of(self._index())
        elif self.recall < 1 and approximating_pays(count, self.n_samples_fit_):
            with one_job(count, 10):
                state = state_of(self._new_index())
        else:
            metric, sides = (
                find_metric((self._options or {})["metric"], self._power),
                (as_vectors(queries, "queries"), as_vectors(self._fit_X, "vectors")),
            )
            found = matches(*one_off_method(*sides, metric, 0, threads), radius, threads)
            return found.owners(), found.rows, found.distances
        found = state.everything.within(state.queries(queries, threads), radius, state.settings.recall, threads)
        return found.owners(), found.rows, found.distances

    def radius_neighbors(
        self, X: Any = None, radius: float | None = None, return_distance: bool = True, sort_results: bool = False
    ) -> Any:
        """The distances and rows within the radius of each query, as arrays of arrays."""
        check_is_fitted(self)
        if self._options is None:
            return super().radius_neighbors(X, radius, return_distance, sort_results)
        if sort_results and not return_distance:
            raise ValueError("sort_results needs return_distance=True.")
        queries = self._queries(X)
        radii = np.broadcast_to(np.asarray(self.radius if radius is None else radius, float), queries.shape[0])
        owners, rows, distances = self._within(queries, float(radii.max()), sort_results)
        if radii.min() < radii.max():  # scikit-learn's trees take a radius for each query
            owners, rows, distances = (column[distances <= radii[owners]] for column in (owners, rows, distances))
        if X is None:
            owners, rows, distances = (column[owners != rows] for column in (owners, rows, distances))
        ends = np.bincount(owners, minlength=queries.shape[0]).cumsum().tolist()

        def lines(flat: np.ndarray) -> np.ndarray:
            return np.fromiter((flat[a:b] for a, b in zip([0, *ends], ends, strict=False)), object, len(ends))

        return (lines(distances), lines(rows)) if return_distance else lines(rows)


class KNeighborsTransformer(_Search, neighbors.KNeighborsTransformer):
    """scikit-learn's `KNeighborsTransformer`, searched by nearbound. See `NearestNeighbors` for the arguments."""

    _parameter_constraints: ClassVar = {**neighbors.KNeighborsTransformer._parameter_constraints, **_CONSTRAINTS}

    def __init__(
        self,
        *,
        mode: str = "distance",
        n_neighbors: int = 5,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Any = "minkowski",
        p: float = 2,
        metric_params: dict | None = None,
        n_jobs: int | None = None,
        recall: float = 1.0,
    ) -> None:
        self.mode, self.n_neighbors, self.algorithm, self.leaf_size = mode, n_neighbors, algorithm, leaf_size
        self.metric, self.p, self.metric_params, self.n_jobs, self.recall = metric, p, metric_params, n_jobs, recall
        self.radius = None
