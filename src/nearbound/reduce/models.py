"""Reducers whose output is a model's view of the row: clusters, classes, or a network's hidden layer."""

import warnings
from typing import Any

import numpy as np

from nearbound.index.centres import Centres
from nearbound.index.vectors import whole_number
from nearbound.reduce.base import Transformer, linear_map, mixed_algebra, one_of
from nearbound.reduce.labels import as_target
from nearbound.runtime.jit import frozen
from nearbound.transforms.maps.affine import Activated
from nearbound.transforms.maps.base import Map, float_type, is_sparse
from nearbound.transforms.maps.moments import mean_of


def narrow_indices(X: Any) -> Any:
    """Some of scikit-learn's models refuse sparse rows with 64-bit indices."""
    if not is_sparse(X) or max(X.nnz, *X.shape) >= 2**31:
        return X
    return type(X)((X.data, X.indices.astype(np.int32, copy=False), X.indptr.astype(np.int32, copy=False)), X.shape)


def standardised(X: Any) -> tuple[Any, np.ndarray | None, np.ndarray]:
    """The rows as models train best on them, and the centre and scales that did it. Sparse rows stay as they are."""
    if is_sparse(X):
        return narrow_indices(X).astype(float_type(X.dtype), copy=False), None, np.ones(X.shape[1])
    centre = mean_of(X)
    rows = np.subtract(X, centre, out=np.empty(X.shape, float_type(X.dtype)), casting="same_kind")
    scales = np.sqrt(np.einsum("ij,ij->j", rows, rows, dtype=np.float64) / len(rows))
    if not scales.any():
        raise ValueError("Every column of X is constant, so no model can tell its rows apart.")
    scales[scales == 0] = 1
    rows /= scales.astype(rows.dtype)
    return rows, centre, scales


class Clusters(Transformer):
    """Cluster the rows with `nearbound.KMeans`, and describe each by the centres.

    Args:
        n_components: How many clusters.
        output: "distances" to each centre, or "one_hot" for booleans that mark the nearest.
        metric: One that `KMeans` takes.
        random_state: Seeds the first centres.
        threads: How many to use; by default, all that this process may.

    Attributes:
        cluster_centers_: (n_components, dim) centres.
    """

    map_: Centres

    def __init__(
        self,
        n_components: int = 8,
        *,
        output: str = "distances",
        metric: str = "euclidean",
        random_state: Any = 0,
        threads: int | None = None,
    ) -> None:
        self.n_components, self.output, self.metric = n_components, output, metric
        self.random_state, self.threads = random_state, threads

    def _fit(self, X: Any, y: Any) -> Map:
        from nearbound.cluster.kmeans import KMeans

        one_of(self.output, "output", ("distances", "one_hot"))
        if (count := whole_number(self.n_components, "n_components", 1)) > X.shape[0]:
            raise ValueError(f"n_components={count} is more than the data has, with {X.shape[0]:,} sample(s).")
        model: Any = KMeans(count, metric=self.metric, random_state=self._seed(), threads=self.threads).fit(X)
        output = float_type(X.dtype).name if self._gives_floats() else "bool"
        return Centres(np.ascontiguousarray(model.cluster_centers_), self.metric, output, is_sparse(X))

    def _most_components(self, X: Any) -> int:
        return min(X.shape)

    @property
    def cluster_centers_(self) -> np.ndarray:
        return frozen(self.map_.centres)

    def _gives_floats(self) -> bool:
        return self.output == "distances"


class Classes(Transformer):
    """Fit a multinomial logistic regression to the labels, and give one column for each class.

    Args:
        output: "probabilities", or "one_hot" for booleans that mark the likeliest class.
        C: The inverse strength of the penalty on the weights.
        max_iter: The most rounds of fitting.
        threads: How many to transform with; by default, all that this process may.

    Attributes:
        classes_: The label that each column stands for.
    """

    _needs_labels = True

    def __init__(
        self, *, output: str = "probabilities", C: float = 1.0, max_iter: int = 200, threads: int | None = None
    ) -> None:
        self.output, self.C, self.max_iter, self.threads = output, C, max_iter, threads

    def _fit(self, X: Any, y: Any) -> Map:
        from sklearn.linear_model import LogisticRegression

        one_of(self.output, "output", ("probabilities", "one_hot"))
        labels, (rows, centre, scales) = as_target(y, X.shape[0], "Classes", classes=True), standardised(X)
        with mixed_algebra(max(X.shape) * (labels.values.max() if is_sparse(X) else min(X.shape))):
            model = LogisticRegression(C=self.C, max_iter=self.max_iter).fit(rows, labels.values)
        weights, bias = model.coef_.T / scales[:, None], model.intercept_
        if len(bias) == 1:  # of two classes, the first scores 0
            weights, bias = np.pad(weights, ((0, 0), (1, 0))), np.pad(bias, (1, 0))
        self.classes_, self.n_iter_ = labels.classes, max(1, int(model.n_iter_[0]))
        return Activated(linear_map(X, weights, centre, bias), "softmax" if self._gives_floats() else "largest")

    def _gives_floats(self) -> bool:
        return self.output == "probabilities"


class HiddenLayer(Transformer):
    """Train a network with one hidden layer of ReLU units to predict the labels, and give that layer.

    Args:
        n_components: How many hidden units.
        max_iter: The most passes over the rows.
        random_state: Seeds the weights and the order of the rows.
        threads: How many to transform with; by default, all that this process may.
    """

    _needs_labels = True

    def __init__(
        self, n_components: int = 32, *, max_iter: int = 200, random_state: Any = 0, threads: int | None = None
    ) -> None:
        self.n_components, self.max_iter = n_components, max_iter
        self.random_state, self.threads = random_state, threads

    def _fit(self, X: Any, y: Any) -> Map:
        from sklearn.neural_network import MLPClassifier, MLPRegressor

        (target, classes), count = as_target(y, X.shape[0], "HiddenLayer"), self._count(X.shape)
        rows, centre, scales = standardised(X)
        if classes is None:
            target = (target - target.mean()) / target.std()
        network = (MLPRegressor if classes is None else MLPClassifier)(
            hidden_layer_sizes=(count,), max_iter=self.max_iter, tol=1e-3, random_state=self._seed()
        )
        with warnings.catch_warnings():  # scikit-learn turns Ctrl-C into a warning and a half-trained network
            warnings.filterwarnings("error", "Training interrupted")
            try:
                network.fit(rows, target)
            except UserWarning as warning:
                if isinstance(warning.__context__, KeyboardInterrupt):
                    raise warning.__context__ from None
                raise
        self.n_iter_ = network.n_iter_
        return Activated(linear_map(X, network.coefs_[0] / scales[:, None], centre, network.intercepts_[0]), "relu")
