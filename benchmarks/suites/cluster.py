"""k-means beside Faiss, scikit-learn and SuperKMeans. Each function's docstring introduces its table."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyarrow.parquet as pq
import sklearn.cluster
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize

import nearbound

from .. import CORPORA
from ..measure import US, cost, timed
from ..results import Figure, Row
from ..sets import VectorSet

ROUNDS, THREADS, SEEDS = 20, 2, 5

Fit = Callable[[int], np.ndarray]  # from a seed to centres; every side also labels all rows


def _ours(rows, k: int, metric: str, seed: int) -> np.ndarray:
    return (
        nearbound.KMeans(k, metric, max_iter=ROUNDS, tol=0, random_state=seed, threads=THREADS)
        .fit(rows)
        .cluster_centers_
    )


def _scikit(rows, k: int, init: str, seed: int) -> np.ndarray:
    return (
        sklearn.cluster.KMeans(k, init=init, n_init=1, max_iter=ROUNDS, tol=0, random_state=seed)
        .fit(rows)
        .cluster_centers_
    )


def _faiss(rows: np.ndarray, k: int, seed: int) -> np.ndarray:
    import faiss

    model = faiss.Kmeans(rows.shape[1], k, niter=ROUNDS, seed=seed, max_points_per_centroid=len(rows))
    model.train(rows)
    model.assign(rows)
    return model.centroids


def _super(rows: np.ndarray, k: int, quantizer: str, seed: int) -> np.ndarray:
    from superkmeans import SuperKMeans

    whole = {"sampling_fraction": 1.0, "max_points_per_cluster": len(rows), "early_termination": False}
    model = SuperKMeans(
        k,
        rows.shape[1],
        False,
        quantizer,
        ROUNDS,
        n_threads=THREADS,
        seed=seed,
        full_precision_final_centroids=True,
        **whole,
    )
    model.assign_training_points(rows, centres := model.train(rows))
    return centres


def _compare(case: str, sides: dict[str, Fit], objective: Callable[[np.ndarray], float]) -> Iterator[Figure]:
    """Each side's best time and mean objective over the seeds. A peer that takes seconds runs only once."""
    sides[US](SEEDS)  # compiles
    seconds, objectives, peaks = {name: [] for name in sides}, {name: [] for name in sides}, {}
    for seed in range(SEEDS):
        leader = min((min(times) for name, times in seconds.items() if times and name != US), default=np.inf)
        for name, fit in sides.items():
            if seed == 0:
                spent, centres = cost(partial(fit, seed))
                taken, peaks[name] = spent.seconds, spent.peak
            elif name == US or min(seconds[name]) < max(1.5 * leader, 1):
                taken, centres = timed(partial(fit, seed))
            else:
                continue
            seconds[name].append(taken)
            objectives[name].append(objective(centres))
    best, means = (
        {name: float(reduce(v)) for name, v in d.items()} for d, reduce in ((seconds, min), (objectives, np.mean))
    )
    ours, fastest = best.pop(US), min(best, key=best.get)
    others = ", ".join(f"{name} {taken:.2f} s" for name, taken in best.items() if name != fastest)
    yield Figure(f"{case}, time", "s", ours, best, least=2, note=others)
    excess = 100 * (means[US] / min(value for name, value in means.items() if name != US) - 1)
    note = f"{100 * (means[US] / means[fastest] - 1):+.2f}% against the fastest"
    yield Figure(f"{case}, objective above the best peer's", "%", excess, most=0.2, note=note)
    yield Figure(f"{case}, peak memory", "MB", peaks[US], {fastest: peaks[fastest]}, most=np.inf)


def dense(k: int, data: VectorSet) -> Iterator[Figure]:
    rows = data.for_peers[0]
    sides = {
        US: partial(_ours, rows, k, "euclidean"),
        "Faiss": partial(_faiss, rows, k),
        "scikit-learn": partial(_scikit, rows, k, "random"),
        "SuperKMeans": partial(_super, rows, k, "f32"),
        "SuperKMeans RaBitQ": partial(_super, rows, k, "rabitq"),
    }

    def objective(centres: np.ndarray) -> float:
        return float(nearbound.search(rows, centres, 1, "sqeuclidean").distances.sum())

    yield from _compare(f"k={k}", sides, objective)


def few(data: VectorSet) -> Iterator[Figure]:
    """Twenty rounds of Euclidean k-means over all rows, and then each row's label, on two threads. Ours includes \
k-means++; the peers start from random rows, their quickest way. Times are the best, and objectives the mean, of up to \
five seeds."""
    return dense(20, data)


def many(data: VectorSet) -> Iterator[Figure]:
    """The same with many clusters."""
    return dense(1024, data)


def sparse(corpus: str) -> Iterator[Figure]:
    """Twenty rounds on unit TF-IDF rows: spherical k-means against scikit-learn's Euclidean one, as it has no other. \
The objective is the sum of cosine distances."""
    texts = pq.read_table(CORPORA / f"{corpus}.parquet")["text"].to_pylist()
    rows = TfidfVectorizer(dtype=np.float32).fit_transform(texts)

    def objective(centres: np.ndarray) -> float:
        return float((1 - (rows @ normalize(centres).T).max(axis=1)).sum(dtype=np.float64))

    peers = {f"scikit-learn, {init}": partial(_scikit, rows, 20, init) for init in ("random", "k-means++")}
    yield from _compare("k=20", {US: partial(_ours, rows, 20, "cosine"), **peers}, objective)


ROWS = {
    "few": Row("Dense rows, few clusters", few, ("wordnet", "fashion")),
    "many": Row("Dense rows, many clusters", many, ("wordnet",)),
    "sparse": Row("Sparse rows", sparse, ("20newsgroups",)),
}
