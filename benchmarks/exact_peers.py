"""The exact peers, each at the best settings that trials found."""

from collections.abc import Callable
from functools import partial
from typing import Any

import faiss
import numpy as np
from scipy.spatial.distance import cdist
from sklearn.metrics import pairwise_distances
from sklearn.neighbors import NearestNeighbors

from .measure import Sides, spread

# Counted in queries x dimensions: every batch here goes to BLAS, and a lone query, which BLAS slows, does not.
faiss.cvar.distance_compute_blas_threshold = 16_384
FAISS_METRICS = {
    "euclidean": faiss.METRIC_L2,
    "cosine": faiss.METRIC_INNER_PRODUCT,
    "manhattan": faiss.METRIC_L1,
    "minkowski": faiss.METRIC_Lp,
}
PANORAMA = ((16, 512), (8, 2048), (8, 4096))  # levels and batch size: the best differs from set to set


def flat(base: np.ndarray, metric: str, p: float = 0) -> faiss.Index:
    index = faiss.IndexFlat(base.shape[1], FAISS_METRICS[metric])
    index.metric_arg = p
    index.add(base)
    return index


def batches(name: str, search: Callable, queries: np.ndarray, *arguments: Any) -> Callable[[int], Sides]:
    """A Faiss batch on its own threads, and split between Python's, which is often the faster."""

    def alone(part: np.ndarray) -> Any:
        faiss.omp_set_num_threads(1)  # for the calling thread only
        return search(part, *arguments)

    def sides(threads: int) -> Sides:
        split = {f"{name}, split": partial(spread, alone, queries, threads)} if threads > 1 else {}
        return {name: partial(search, queries, *arguments), **split}

    return sides


def panoramas(base: np.ndarray) -> dict[str, Callable]:
    """One-query searches of IndexFlatPanorama. It prunes by leading dimensions, so PCA comes first."""
    sample = base[:20_000] - base[:20_000].mean(axis=0)
    axes = np.linalg.eigh((sample.T @ sample).astype(float))[1].T[::-1].astype(np.float32, order="C")
    rotated = base @ axes.T

    def build(levels: int, batch: int) -> Callable:
        index = faiss.IndexFlatL2Panorama(base.shape[1], levels, batch)
        index.add(rotated)
        # vecdot starts no BLAS threads, which would compete with Faiss's.
        return lambda query, k: index.search(np.vecdot(axes, query)[None], k)

    return {f"Faiss Panorama {levels}/{batch}": build(levels, batch) for levels, batch in PANORAMA}


def nearest(distances: np.ndarray, k: int) -> np.ndarray:
    top = np.argpartition(distances, k)[..., :k]
    return np.take_along_axis(top, np.take_along_axis(distances, top, -1).argsort(), -1)


def numpy_obvious(query: np.ndarray, base: np.ndarray, metric: str, k: int) -> np.ndarray:
    if metric == "cosine":
        return nearest(-(base @ query) / np.linalg.norm(base, axis=1), k)
    return nearest(np.linalg.norm(base - query, axis=1), k)


def numpy_tuned(query: np.ndarray, base: np.ndarray, metric: str, k: int) -> np.ndarray:
    dots, squares = base @ query, np.einsum("ij,ij->i", base, base)
    return nearest(-dots / np.sqrt(squares) if metric == "cosine" else squares - 2 * dots, k)


def lp_sides(queries: np.ndarray, base: np.ndarray, metric: str, p: int, k: int, threads: int) -> dict[str, Sides]:
    """The peers' calls for the whole matrix and for a search, under Manhattan or Minkowski distance."""
    options = {"p": p} if metric == "minkowski" else {}
    scipy = partial(cdist, XB=base.astype(float), metric=metric if options else "cityblock", **options)
    neighbors = NearestNeighbors(n_neighbors=k, algorithm="brute", metric=metric, p=p, n_jobs=threads).fit(base)
    return {
        "pairwise": {
            "Faiss": partial(faiss.pairwise_distances, queries, base, FAISS_METRICS[metric], p),
            "SciPy": partial(spread, scipy, queries, threads),
            "scikit-learn": partial(pairwise_distances, queries, base, metric, n_jobs=threads, **options),
        },
        "search": {
            "Faiss": partial(flat(base, metric, p).search, queries, k),
            "SciPy": partial(spread, lambda part: nearest(scipy(part), k), queries, threads),
            "scikit-learn": partial(neighbors.kneighbors, queries),
        },
    }
