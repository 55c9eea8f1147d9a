"""The peers' calls for exact searches and distances, under any metric that they have."""

from functools import partial
from typing import Any

import faiss
import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from sklearn.metrics import pairwise_distances

from ... import exact_peers
from ...measure import Sides, spread
from ...sets import unit
from .harness import THREADS

FAISS = {**exact_peers.FAISS_METRICS, "dot": faiss.METRIC_INNER_PRODUCT, "chebyshev": faiss.METRIC_Linf}
FAISS |= {"angular": FAISS["dot"], "sqeuclidean": FAISS["euclidean"]}
P = 3  # Minkowski's


def _on_threads(name: str, search: Any, queries: np.ndarray, *arguments: Any) -> Sides:
    return exact_peers.batches(name, search, queries, *arguments)(THREADS if len(queries) >= 100 else 1)


def flat(rows: np.ndarray, metric: str = "euclidean") -> faiss.Index:
    index = faiss.IndexFlat(rows.shape[1], FAISS[metric])
    index.metric_arg = P
    index.add(unit(rows) if metric in ("cosine", "angular") else rows)
    return index


def _tree_search(tree: KDTree, queries: np.ndarray, k: int) -> Any:
    return tree.query(queries, k, workers=THREADS if len(queries) >= 200 else 1)


def indexed(queries: np.ndarray, rows: np.ndarray, k: int, metric: str = "euclidean") -> Sides:
    """Searches of indexes that are built already."""
    if metric == "hamming":
        index = faiss.IndexBinaryFlat(rows.shape[1])
        index.add(np.packbits(rows, axis=1))
        return _on_threads("Faiss binary", index.search, np.packbits(queries, axis=1), k)
    if metric == "jaccard":
        from usearch.index import MetricKind, search

        packed = (np.packbits(side, axis=1) for side in (rows, queries))
        return {"USearch exact": partial(search, *packed, k, MetricKind.Tanimoto, exact=True, threads=THREADS)}
    sides = _on_threads("Faiss flat", flat(rows, metric).search, queries, k)
    if rows.shape[1] <= 8:
        return {"SciPy k-d tree": partial(_tree_search, KDTree(rows), queries, k), "Faiss flat": sides["Faiss flat"]}
    return sides


def one_off(queries: np.ndarray, rows: np.ndarray, k: int) -> Sides:
    sides = _on_threads("faiss.knn", faiss.knn, queries, rows, k)
    if rows.shape[1] <= 8:
        return {"SciPy k-d tree": lambda: _tree_search(KDTree(rows, balanced_tree=False), queries, k)}
    return sides


def matrix(a: np.ndarray, b: np.ndarray, metric: str) -> Sides:
    """Those that compute in float64, as we do. SciPy is left out where BLAS is far ahead of it."""
    name, options = {"manhattan": "cityblock"}.get(metric, metric), {"p": P} if metric == "minkowski" else {}
    a, b = (a, b) if a.dtype == bool else (a.astype(np.float64), b.astype(np.float64))
    if metric == "dot":
        return {"NumPy": lambda: -a @ b.T}
    scipy, blas = partial(cdist, XB=b, metric=name, **options), metric in ("cosine", "euclidean")
    sides = {"scikit-learn": partial(pairwise_distances, a, b, name)} if blas else {}
    if len(a) < 100:
        return {**sides, "SciPy": partial(scipy, a)}
    return sides if blas and a.shape[1] > 16 else {**sides, "SciPy": partial(spread, scipy, a, THREADS)}


def rough_matrix(a: np.ndarray, b: np.ndarray, metric: str) -> Sides:
    """Those that compute in float32."""
    if metric == "cosine":
        return {"NumPy, float32": lambda: np.subtract(1, products := unit(a) @ unit(b).T, out=products)}
    return {"Faiss, float32": partial(faiss.pairwise_distances, a, b, FAISS[metric], P)}
