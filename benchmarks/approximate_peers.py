"""The approximate indexes. Each builder imports its own library, and returns search(queries, k, effort, threads).

Queries are always 2-d, and under cosine a peer's rows come at unit length.
"""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from .measure import US, spread

THREADS = 2
BEAMS = (10, 14, 20, 28, 40, 56, 80, 112, 160, 224, 320, 450, 640, 900, 1300)
PROBES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
RECALLS = (0.6, 0.7, 0.8, 0.85, 0.88, 0.9, 0.92, 0.94, 0.95, 0.96, 0.97, 0.98, 0.985, 0.99, 0.995, 0.999, 1.0)

Search = Callable[[np.ndarray, int, float, int], np.ndarray]


def ours(base: np.ndarray, metric: str) -> Search:
    import nearbound

    index = nearbound.Index(base, metric=metric, recall=0.95, threads=THREADS)
    return lambda queries, k, effort, threads: index.search(queries, k, recall=effort, threads=threads).ids


def symphonyqg(base: np.ndarray, metric: str, bits: int) -> Search:
    from rabitqlib import SymqgIndex

    index = SymqgIndex(base.shape[1], nbits=bits, max_degree=32, seed=0)
    index.add(base, num_threads=THREADS)
    return lambda queries, k, effort, threads: index.search(queries, k, effort, num_threads=threads)[0]


def ivf_rabitq(base: np.ndarray, metric: str) -> Search:
    from rabitqlib import IvfIndex

    index = IvfIndex(base.shape[1], int(2 * len(base) ** 0.5), nbits=32, seed=0)
    index.add(base, num_threads=THREADS)
    return lambda queries, k, effort, threads: index.search(queries, k, effort, num_threads=threads)[0]


def hnsw(base: np.ndarray, metric: str) -> Search:
    import faiss

    index = faiss.IndexHNSWFlat(base.shape[1], 16)
    index.hnsw.efConstruction = 100
    faiss.omp_set_num_threads(THREADS)
    index.add(base)

    def search(queries: np.ndarray, k: int, effort: float, threads: int) -> np.ndarray:
        faiss.omp_set_num_threads(threads)
        index.hnsw.efSearch = effort
        return index.search(queries, k)[1]

    return search


def usearch(base: np.ndarray, metric: str) -> Search:
    from usearch.index import Index

    index = Index(ndim=base.shape[1], metric="ip" if metric == "cosine" else "l2sq", expansion_add=100)
    index.add(np.arange(len(base)), base, threads=THREADS)

    def search(queries: np.ndarray, k: int, effort: float, threads: int) -> np.ndarray:
        index.expansion_search = effort
        return np.atleast_2d(index.search(queries, k, threads=threads).keys).astype(np.int64)

    return search


def scann(base: np.ndarray, metric: str) -> Search:
    from scann import scann_ops_pybind

    sphere = metric == "cosine"
    builder = scann_ops_pybind.builder(base, 10, "dot_product" if sphere else "squared_l2")
    leaves, soar = int(1.5 * len(base) ** 0.5), 1.5 if sphere else None
    builder.tree(leaves, 10, training_sample_size=100_000, spherical=sphere, quantize_centroids=True, soar_lambda=soar)
    builder.score_ah(2, anisotropic_quantization_threshold=0.2 if sphere else float("nan"))
    index = builder.reorder(100).set_n_training_threads(THREADS).build()
    index.set_num_threads(THREADS)

    def search(queries: np.ndarray, k: int, effort: float, threads: int) -> np.ndarray:
        knobs = k, 3 * k + min(4 * effort, 170), effort  # neighbours, rows rescored, leaves
        if threads == 1:
            return index.search(queries[0], *knobs)[0][None]
        return index.search_batched_parallel(queries, *knobs)[0]

    return search


def annoy(base: np.ndarray, metric: str) -> Search:
    from annoy import AnnoyIndex

    index = AnnoyIndex(base.shape[1], "euclidean")
    for number, row in enumerate(base):
        index.add_item(number, row.tolist())
    index.build(50, THREADS)

    def search(queries: np.ndarray, k: int, effort: float, threads: int) -> np.ndarray:
        if threads > 1:
            return np.concatenate(spread(lambda part: search(part, k, effort, 1), queries, threads))
        return np.array([(index.get_nns_by_vector(row, k, 50 * effort) + [-1] * k)[:k] for row in queries.tolist()])

    return search


class Contender(NamedTuple):
    label: str
    module: str
    build: Callable[[np.ndarray, str], Search]
    efforts: tuple[float, ...]

    def installed(self) -> bool:
        return importlib.util.find_spec(self.module) is not None


CONTENDERS = {
    US: Contender(US, "nearbound", ours, RECALLS),
    "symphonyqg": Contender("SymphonyQG", "rabitqlib", partial(symphonyqg, bits=32), BEAMS),
    "symphonyqg-8": Contender("SymphonyQG 8-bit", "rabitqlib", partial(symphonyqg, bits=8), BEAMS),
    "hnsw": Contender("Faiss HNSW", "faiss", hnsw, BEAMS),
    "ivf-rabitq": Contender("IVF-RaBitQ", "rabitqlib", ivf_rabitq, PROBES),
    "scann": Contender("ScaNN", "scann", scann, PROBES),
    "usearch": Contender("USearch", "usearch", usearch, BEAMS),
    "annoy": Contender("Annoy", "annoy", annoy, BEAMS[::2]),
}
