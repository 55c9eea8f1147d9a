"""The jobs of k-means and the reducers, beside the scikit-learn class or other peer that each stands for."""

import pickle
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import faiss
import numpy as np
from rensa import RMinHash
from sklearn import cluster, decomposition, feature_selection, metrics, random_projection, utils
from sklearn.base import clone
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.feature_extraction import FeatureHasher
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

import nearbound
from nearbound import reduce
from nearbound.cluster import nmi, purity

from ...measure import US, Sides
from .harness import DIM, USUAL, Input, Job, K, alone

_THEM = "scikit-learn"
_FITTED_ON = 300  # rows, where only `transform` is timed


@dataclass
class _Plain:
    """A peer that is no estimator, in an estimator's shape."""

    learn: Callable[[Any], Callable[[Any], Any]]

    def fit(self, rows: Any, _: Any = None) -> Self:
        self.transform = self.learn(rows)
        return self

    def fit_transform(self, rows: Any, _: Any = None) -> Any:
        return self.fit(rows).transform(rows)


def _faiss_pca(rows: np.ndarray) -> Callable:
    (matrix := faiss.PCAMatrix(DIM, 16)).train(rows)
    return matrix.apply


def _faiss_kmeans(rows: np.ndarray) -> Callable:
    (model := faiss.Kmeans(DIM, K, niter=20, min_points_per_centroid=1, max_points_per_centroid=len(rows))).train(rows)
    return model.assign


class _Predicting(Pipeline):
    def transform(self, rows: Any) -> Any:
        return self.predict_proba(rows)

    def fit_transform(self, rows: Any, labels: Any) -> Any:
        return self.fit(rows, labels).transform(rows)


def _predicting(model: Any) -> dict[str, Any]:
    return {_THEM: _Predicting(make_pipeline(StandardScaler(), model).steps)}


def _kmeans(method: str, form: str = "rows", metric: str = "euclidean") -> Job:
    def sides(data: Input) -> Sides:
        rows, models = getattr(data, form), {US: nearbound.KMeans(K, metric, max_iter=20, tol=0)}
        if metric in ("euclidean", "cosine"):  # sparse rows have unit length
            models[_THEM] = cluster.KMeans(K, init="random", n_init=1, max_iter=20, tol=0, random_state=0)
        for model in models.values() if method != "fit" else ():
            model.fit(rows[:_FITTED_ON])
        calls = {name: partial(getattr(model, method), rows) for name, model in models.items()}
        if form == "rows" and metric == "euclidean" and method in ("fit", "predict"):
            peer = _Plain(_faiss_kmeans)
            calls["Faiss"] = partial(
                peer.fit_transform if method == "fit" else peer.fit(rows[:_FITTED_ON]).transform, rows
            )
        return calls

    return Job(sides, 1, USUAL if metric == "euclidean" else 3000)


def _nmi(data: Input) -> Sides:
    both = data.labels, data.rows[:, -K:].argmax(axis=1)
    return {US: partial(nmi, *both), _THEM: partial(metrics.normalized_mutual_info_score, *both)}


CLUSTERS = {
    **{f"`KMeans.{method}`": _kmeans(method) for method in ("fit", "predict", "transform", "score")},
    **{f"`{method}`, sparse, cosine": _kmeans(method, "sparse", "cosine") for method in ("fit", "predict")},
    **{f"`fit`, {metric}": _kmeans("fit", metric=metric) for metric in ("manhattan", "ts-ss")},
    "`nmi`": Job(_nmi),
    "`purity`": alone(lambda data: partial(purity, data.labels, data.labels[::-1])),
}


def _reducer(ours: Any, theirs: Any, form: str = "rows", usual: int = USUAL) -> dict[str, Job]:
    """`theirs` is one of scikit-learn's, or any number of peers by name."""
    models = {US: ours, **(theirs if isinstance(theirs, dict) else {_THEM: theirs})}

    def fitting(data: Input) -> Sides:
        return {name: partial(model.fit_transform, getattr(data, form), data.labels) for name, model in models.items()}

    def transforming(data: Input) -> Sides:
        some = (rows := getattr(data, form))[:_FITTED_ON], data.labels[:_FITTED_ON]
        with warnings.catch_warnings(action="ignore"):
            return {name: partial(model.fit(*some).transform, rows) for name, model in models.items()}

    name = f"`{type(ours).__name__}`" + ", sparse" * (form == "sparse")
    return {name: Job(fitting, 1, usual), f"{name}, `transform`": Job(transforming, 1, usual)}


def _partial_fit(data: Input) -> Sides:
    both = {US: reduce.PCA(16), _THEM: decomposition.IncrementalPCA(16)}
    return {name: lambda model=model: clone(model).partial_fit(data.rows) for name, model in both.items()}


def _inverse(data: Input) -> Sides:
    both = {US: reduce.PCA(16).fit(data.rows), _THEM: decomposition.PCA(16).fit(data.rows)}
    return {name: partial(model.inverse_transform, model.transform(data.rows)) for name, model in both.items()}


def _reopened(data: Input) -> Sides:
    ours, theirs, path = reduce.PCA(16).fit(data.rows), decomposition.PCA(16).fit(data.rows), data.folder / "reducer"
    return {
        US: lambda: (ours.save(path), nearbound.load(path)),
        "pickle": lambda: (path.write_bytes(pickle.dumps(theirs)), pickle.loads(path.read_bytes())),
    }


def _sample(data: Input) -> Sides:
    theirs = partial(utils.resample, data.rows, replace=False, n_samples=data.count // 10)
    return {US: partial(reduce.Sample().fit_resample, data.rows), _THEM: theirs}


_rensa = partial(RMinHash.digest_matrix_from_token_sets, num_perm=128, seed=0)
_forest = ExtraTreesClassifier(n_jobs=-1, random_state=0)
REDUCERS = {
    **_reducer(reduce.PCA(16), {_THEM: decomposition.PCA(16), "Faiss": _Plain(_faiss_pca)}),
    "`PCA.partial_fit`": Job(_partial_fit, 1, 3000),
    "`PCA.inverse_transform`": Job(_inverse),
    "`PCA.save` and `load`": Job(_reopened),
    **_reducer(reduce.TruncatedSVD(16), decomposition.TruncatedSVD(16)),
    **_reducer(reduce.TruncatedSVD(16), decomposition.TruncatedSVD(16), "sparse", 1000),
    **_reducer(reduce.GaussianRandomProjection(32), random_projection.GaussianRandomProjection(32)),
    **_reducer(reduce.SparseRandomProjection(32), random_projection.SparseRandomProjection(32)),
    **_reducer(reduce.SignRandomProjection(32), random_projection.SparseRandomProjection(32, density=1 / 3)),
    **_reducer(reduce.HyperplaneBits(256), {"Faiss": _Plain(lambda _: faiss.IndexLSH(DIM, 256).sa_encode)}),
    **_reducer(reduce.MinHash(128), {"rensa": _Plain(lambda _: _rensa)}, "tokens"),
    **_reducer(reduce.HashingTrick(1024), FeatureHasher(1024, input_type="string"), "tokens"),
    **_reducer(reduce.BloomFilter(1024), {}, "tokens"),
    **_reducer(reduce.Prefix(16), {"NumPy": _Plain(lambda _: lambda rows: rows[:, :16].copy())}),
    **_reducer(reduce.SelectByTarget(16), feature_selection.SelectKBest(k=16)),
    **_reducer(reduce.SelectByModel(16), feature_selection.SelectFromModel(_forest, max_features=16), usual=300),
    **_reducer(reduce.NMF(10, max_iter=20), decomposition.NMF(10, max_iter=20, random_state=0), "sparse", 1000),
    **_reducer(reduce.LDA(10, max_iter=2), decomposition.LatentDirichletAllocation(10, max_iter=2), "sparse", 200),
    **_reducer(reduce.Clusters(K), cluster.KMeans(K, random_state=0), usual=3000),
    **_reducer(reduce.Classes(), _predicting(LogisticRegression(max_iter=200)), usual=3000),
    **_reducer(reduce.HiddenLayer(32, max_iter=5), _predicting(MLPClassifier((32,), max_iter=5)), usual=3000),
    "`Sample`": Job(_sample),
    "`Coreset`": alone(lambda data: partial(reduce.Coreset().fit_resample, data.rows)),
    "`evaluate`": alone(lambda data: partial(reduce.evaluate, reduce.PCA(16), data.rows), 3000),
    "`choose`": alone(lambda data: partial(reduce.choose, data.rows), 3000),
    "`bounds.subspace`": alone(lambda data: partial(nearbound.bounds.subspace, data.rows, data.rows[::-1], 16)),
    "`bounds.prefix`": alone(lambda data: partial(nearbound.bounds.prefix, data.rows, data.rows[::-1], 1, 1)),
}
