"""The public estimator: checks its input, and delegates."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from nearbound.cluster.fitting import Fitted, Run, at_one_length, has_collapsed, live_weights, total_cost, variance
from nearbound.cluster.floats import FloatRows, floats_pay
from nearbound.cluster.rows import DenseRows, Rows, codes_pay
from nearbound.cluster.seeding import random_rows, spread_rows
from nearbound.estimators import as_input, unchanged_on_failure
from nearbound.index import device as devices
from nearbound.index.arrays import as_matrix
from nearbound.index.functions import pairwise
from nearbound.index.vectors import require_all_valid, whole_number
from nearbound.metrics import find_metric
from nearbound.metrics.base import Metric
from nearbound.runtime.threads import thread_count

# Each metric, and the distance whose sum its centres lower.
OBJECTIVES = {"euclidean": "sqeuclidean", "cosine": "cosine", "manhattan": "manhattan", "ts-ss": "ts-ss"}
_SEEDINGS = {"k-means++": spread_rows, "random": random_rows}
_USUAL_ROUNDS = 20
_BANDS_PAY_ABOVE = 128  # centres
_CODES_BEAT_FLOATS_ABOVE = 16  # dimensions, over the rounds of a fit
_FEWEST_CODED = 16  # centres that repay encoding the rows for a single pass
_idle_generators: list[np.random.RandomState] = []
_COLLAPSED = (
    "Under TS-SS these rows flock to whichever centre is shortest, because they lie far apart in angle. "
    "So every centre was given the rows' mean norm, and the clusters follow direction alone, as under cosine."
)


def objective(metric: str) -> Metric:
    if not isinstance(metric, str) or metric.lower() not in OBJECTIVES:
        raise ValueError(f"k-means has no centres for the metric {metric!r}. Choose one of: {', '.join(OBJECTIVES)}.")
    return find_metric(OBJECTIVES[metric.lower()])


def _on_host(numbers: Any) -> np.ndarray:
    """As float64. Centres of sparse rows can be wider than dense vectors may be."""
    return np.asarray(numbers.detach().cpu().double() if hasattr(numbers, "detach") else numbers, np.float64, order="C")


def _as_weights(given: Any, count: int) -> np.ndarray:
    if given is None:
        return np.ones(count)
    weights = _on_host(given)
    if weights.shape not in ((), (count,)):
        raise ValueError(f"sample_weight has the shape {weights.shape}, but X has {count} rows.")
    weights = np.broadcast_to(weights, count)
    if len(bad := np.flatnonzero(~((weights >= 0) & (weights < np.inf)))):
        raise ValueError(f"sample_weight has {weights[bad[0]]} in row {bad[0]}. Weights must be finite and 0 or more.")
    if not weights.any():
        raise ValueError("Every sample_weight is zero. At least one must be positive.")
    return weights


@contextmanager
def _generator(random_state: Any) -> Iterator[np.random.RandomState]:
    """Making a RandomState takes as long as a third of a small fit, and seeding one again takes no time."""
    if type(random_state) is not int:
        yield check_random_state(random_state)
        return
    try:
        random = _idle_generators.pop()
    except IndexError:
        random = np.random.RandomState()
    random.seed(random_state)
    yield random
    _idle_generators.append(random)


class KMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """k-means for dense or sparse rows, as a scikit-learn estimator.

    Args:
        n_clusters: How many clusters. With fewer distinct rows it warns, and makes one for each.
        metric: "euclidean" (means), "cosine" (mean directions), "manhattan" (medians) or "ts-ss" (mean directions,
            at the members' mean norm; where that would put nearly all rows in one cluster, it warns, and gives
            all centres one norm).
        init: "k-means++", "random", or the (n_clusters, dim) first centres.
        n_init: How many runs to keep the best of. "auto" is one, or ten for init="random".
        max_iter: The most rounds in a run.
        tol: A run ends once its centres' squared shifts sum to no more than this times the columns' mean variance.
        random_state: A seed, which gives the same result for any number of threads; None for a new one each time.
        threads: How many to use; by default, all that this process may.
        device: "cuda", or one GPU such as "cuda:1". A CUDA tensor then gives CUDA tensors.

    Attributes:
        cluster_centers_: (clusters, dim) float64. No cluster is empty.
        labels_: (rows,) int32: each row's exactly nearest centre, with ties going to the first.
        inertia_: The weighted sum of the rows' distances from their centres, which are squared under "euclidean".
        n_iter_: The rounds of the best run.

    >>> KMeans(2, metric="manhattan", init=[[0], [9]]).fit([[0], [1], [3], [10], [11]]).cluster_centers_
    array([[ 1. ],
           [10.5]])
    """

    cluster_centers_: Any
    labels_: Any
    inertia_: float
    n_iter_: int

    def __init__(
        self,
        n_clusters: int = 8,
        metric: str = "euclidean",
        *,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        random_state: Any = 0,
        threads: int | None = None,
        device: Any = None,
    ) -> None:
        self.n_clusters, self.metric, self.init, self.n_init = n_clusters, metric, init, n_init
        self.max_iter, self.tol, self.random_state = max_iter, tol, random_state
        self.threads, self.device = threads, device

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def _shaped(self, X: Any, fitting: bool) -> Any:
        """An array or a CSR matrix, whose values are not checked yet, or for a GPU a valid CUDA tensor."""
        if devices.find_device(self.device) and devices.is_cuda(X):
            X = devices.checked(X, "X", objective(self.metric), thread_count(self.threads), matrix=True)
            return validate_data(self, X, reset=fitting, skip_check_array=True)
        return X if scipy.sparse.issparse(X := as_input(self, X, fitting)) else as_matrix(X, "X")

    def _checked(self, X: Any) -> Any:
        metric, threads = objective(self.metric), thread_count(self.threads)
        try:
            if isinstance(X, np.ndarray):
                require_all_valid(X, "X", metric, threads)
            elif scipy.sparse.issparse(X):
                from nearbound.cluster.sparse import checked

                return checked(X, metric, threads)
        except ValueError as error:  # scikit-learn's tools look for these words
            raise ValueError(str(error).replace("be finite,", "be finite (no NaN or inf),")) from None
        return X

    def _takes_floats(self, X: Any, centres: int, metric: Metric) -> bool:
        on_host = isinstance(X, np.ndarray) and not devices.find_device(self.device)
        return on_host and floats_pay(X.shape, centres, metric)

    def _new_rows(self, X: Any, centres: int) -> Rows:
        """For one pass with the fitted centres."""
        if self._takes_floats(X, centres, metric := objective(self.metric)):
            return FloatRows(X, metric, thread_count(self.threads), self._checked)
        return self._rows(self._checked(X), centres, fitting=False)

    def _rows(self, X: Any, centres: int, fitting: bool, name: str | None = None) -> Rows:
        metric, threads = objective(name or self.metric), thread_count(self.threads)
        if X.shape[1] <= _CODES_BEAT_FLOATS_ABOVE and self._takes_floats(X, centres, metric):
            return FloatRows(X, metric, threads, self._checked)
        if gpu := devices.find_device(self.device):
            from nearbound.cluster.gpu import GpuRows

            return GpuRows.of(X, metric, gpu)
        if scipy.sparse.issparse(X):
            from nearbound.cluster.sparse import SparseRows

            return SparseRows(X, metric, threads)
        if not codes_pay(X.shape, centres * (_USUAL_ROUNDS if fitting else centres >= _FEWEST_CODED)):
            return DenseRows(X, metric, threads)
        from nearbound.cluster.banded import BandedRows
        from nearbound.cluster.coded import CodedRows

        banded = fitting and centres > _BANDS_PAY_ABOVE and not metric.uses_norms
        return (BandedRows if banded else CodedRows)(X, metric, threads)

    def _like(self, X: Any, array: np.ndarray) -> Any:
        """A result beside its input."""
        if not (devices.find_device(self.device) and devices.is_cuda(X)):
            return array
        import torch

        return torch.from_numpy(array).to(X.device)

    def _centres(self) -> np.ndarray:
        if not hasattr(self, "cluster_centers_"):
            check_is_fitted(self)
        return _on_host(self.cluster_centers_)

    def _given_start(self, k: int, dim: int) -> np.ndarray | None:
        if isinstance(self.init, str):
            if self.init not in _SEEDINGS:
                raise ValueError(f"Unknown init {self.init!r}. Choose 'k-means++' or 'random', or pass the centres.")
            return None
        start = _on_host(self.init.toarray() if scipy.sparse.issparse(self.init) else self.init)
        if start.shape != (k, dim):
            raise ValueError(f"init has the shape {start.shape}, but n_clusters and X need {(k, dim)}.")
        require_all_valid(start, "init", objective(self.metric), 1)
        return start

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Cluster the (rows, dim) matrix X. A row with a weight of w counts as w copies; `y` is ignored."""
        with unchanged_on_failure(self), _generator(self.random_state) as random:
            self._fit(X, sample_weight, random)
        return self

    def _fit(self, X: Any, sample_weight: Any, random: np.random.RandomState) -> None:
        k, rounds = whole_number(self.n_clusters, "n_clusters", 1), whole_number(self.max_iter, "max_iter", 1)
        runs = None if self.n_init == "auto" else whole_number(self.n_init, "n_init", 1)
        if not isinstance(self.tol, Real) or not 0 <= float(self.tol) < np.inf:
            raise ValueError(f"tol must be a number from 0 up, not {self.tol!r}.")
        X = self._checked(self._shaped(X, fitting=True))
        if X.shape[0] < k:
            raise ValueError(f"n_clusters={k} is more than the rows of X (n_samples={X.shape[0]}). Ask for fewer.")
        start, weights = self._given_start(k, X.shape[1]), _as_weights(sample_weight, X.shape[0])
        dim, used = X.shape[1], None
        if scipy.sparse.issparse(X):
            from nearbound.cluster.sparse import narrowed

            X, start, used = narrowed(X, start, k)
        rows, heaviest = self._rows(X, k, fitting=True), 2.0 ** (math.frexp(weights.max())[1] - 1)  # divides exactly
        if not (weights := live_weights(rows, weights / heaviest)).any():
            raise ValueError(f"Every row that has weight is zero, so {self.metric} has no direction to cluster by.")
        runs = 1 if start is not None else runs or (10 if self.init == "random" else 1)

        def best_run(rows: Rows) -> Fitted:
            tolerance, best = self.tol and self.tol * variance(rows, weights) / dim, None
            for _ in range(runs):
                first = rows.take(_SEEDINGS[self.init](rows, weights, k, random)) if start is None else start
                fitted = Run(rows, weights, k, tolerance).fit(first, rounds)
                if best is None or fitted.inertia < best.inertia * (1 - 1e-12):  # rounding does not decide
                    best = fitted
            assert best
            return best

        best = best_run(rows)
        if rows.metric.uses_norms and has_collapsed(rows, weights, best):
            warnings.warn(_COLLAPSED, stacklevel=3)
            best = at_one_length(rows, weights, best_run(self._rows(X, k, fitting=True, name="cosine")))
        if len(best.centres) < k:
            kind = "directions" if rows.metric.name == "cosine" else "rows"
            message = f"Only {len(best.centres)} of the {k} clusters exist: the data has no more distinct {kind}."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        centres = best.centres
        if used is not None:
            centres = np.zeros((len(centres), dim))
            centres[:, used] = best.centres
        self.cluster_centers_, self.labels_ = self._like(X, centres), self._like(X, best.labels)
        self.inertia_, self.n_iter_ = float(best.inertia * heaviest), best.rounds

    def predict(self, X: Any) -> Any:
        """The number of each row's nearest centre."""
        centres, X = self._centres(), self._shaped(X, fitting=False)
        return self._like(X, self._new_rows(X, len(centres)).exact_labels(centres))

    def transform(self, X: Any) -> Any:
        """The (rows, clusters) float64 distances from the centres."""
        centres, X = self._centres(), self._checked(self._shaped(X, fitting=False))
        if gpu := devices.find_device(self.device):
            from nearbound.cluster.gpu import distances

            return distances(X, centres, find_metric(self.metric), gpu)
        return pairwise(X, centres, self.metric, threads=self.threads)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The inertia of these rows, negated so that larger is better."""
        centres = self._centres()
        costs = (rows := self._new_rows(self._shaped(X, fitting=False), len(centres))).nearest(centres)[1]
        return -total_cost(costs, live_weights(rows, _as_weights(sample_weight, rows.count)))
