"""Indexes that search the rows whose rank in a column is below a count."""

import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .approximate_peers import BEAMS, PROBES, THREADS

K = 10


class Filtered(NamedTuple):
    label: str
    under: Callable[
        [str, int], Callable[[np.ndarray, int], np.ndarray]
    ]  # (column, count) gives search(queries, effort)
    efforts: tuple[int, ...]
    queries: int  # a slow peer gets fewer


def faiss_indexes(base: np.ndarray, ranks: dict[str, np.ndarray], queries: int) -> Iterator[Filtered]:
    import faiss

    faiss.omp_set_num_threads(THREADS)
    dim, lists = base.shape[1], int(2 * len(base) ** 0.5)
    ivf, hnsw = faiss.index_factory(dim, f"IVF{lists},Flat"), faiss.IndexHNSWFlat(dim, 16)
    hnsw.hnsw.efConstruction, ivf.cp.min_points_per_centroid = 100, 1
    ivf.train(base)

    def filled(index: faiss.Index, settings: Callable) -> Callable:
        index.add(base)

        def under(column: str, count: int) -> Callable:
            selector = faiss.IDSelectorBitmap(np.packbits(ranks[column] < count, bitorder="little"))
            return lambda queries, effort: index.search(queries, K, params=settings(selector, effort))[1]

        return under

    under = filled(ivf, lambda selector, effort: faiss.SearchParametersIVF(sel=selector, nprobe=effort))
    yield Filtered("Faiss IVF", under, (*(n for n in PROBES[::2] if n < lists), lists), queries)
    under = filled(hnsw, lambda selector, effort: faiss.SearchParametersHNSW(sel=selector, efSearch=effort))
    yield Filtered("Faiss HNSW", under, BEAMS[::2], queries)
    under = filled(faiss.IndexFlatL2(dim), lambda selector, _: faiss.SearchParameters(sel=selector))
    yield Filtered("Faiss flat", under, (0,), queries // 5)


def lance_indexes(base: np.ndarray, ranks: dict[str, np.ndarray], queries: int, folder: Path) -> Iterator[Filtered]:
    if not importlib.util.find_spec("lancedb"):
        print("skipping LanceDB: the module lancedb is not installed")
        return
    import lancedb
    import pyarrow as pa

    vectors, lists = pa.FixedSizeListArray.from_arrays(base.ravel(), base.shape[1]), int(len(base) ** 0.5 / 2)
    columns = pa.table({"row": np.arange(len(base)), "vector": vectors, **ranks})
    table = lancedb.connect(folder).create_table("rows", columns)
    table.create_index("vector", config=lancedb.index.IvfFlat(num_partitions=lists, max_iterations=10))
    for column in ranks:
        table.create_index(column, config=lancedb.index.BTree())

    def under(column: str, count: int) -> Callable:
        def search(queries: np.ndarray, effort: int) -> np.ndarray:
            asked = table.search(list(queries)).where(f"{column} < {count}", prefilter=True)
            asked = asked.nprobes(effort) if effort else asked.bypass_vector_index()
            found, ids = asked.select(["row", "_distance"]).limit(K).to_arrow(), np.full((len(queries), K), -1)
            owners, rows = found["query_index"].to_numpy(), found["row"].to_numpy()
            for query, line in enumerate(ids):
                own = rows[owners == query]
                line[: len(own)] = own
            return ids

        return search

    yield Filtered("LanceDB IVF", under, (*(n for n in PROBES[3::2] if n < lists), lists), queries // 20)
    yield Filtered("LanceDB flat", under, (0,), queries // 100)


def clusters(base: np.ndarray, count: int = 100) -> np.ndarray:
    """Each row's k-means cluster, found by neither side's index."""
    import faiss

    model = faiss.Kmeans(base.shape[1], count, niter=10, seed=7, min_points_per_centroid=1)
    model.train(base)
    return model.assign(base)[1]


def hnswlib_adder(dim: int, room: int) -> Callable[[np.ndarray], None]:
    import hnswlib

    index = hnswlib.Index("l2", dim)
    index.init_index(room, M=16, ef_construction=100)
    index.set_num_threads(1)
    return index.add_items
