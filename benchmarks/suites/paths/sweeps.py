"""What users vary. Each function's docstring introduces its table."""

from collections.abc import Iterator
from functools import partial

import faiss
import numpy as np

import nearbound

from ...measure import US
from ...results import Figure
from . import peers
from .harness import DIM, USUAL, K, raced, vectors


def _indexed(case: str, queries: np.ndarray, rows: np.ndarray, k: int = K, metric: str = "euclidean") -> Figure:
    index = nearbound.Index(rows, metric, p=peers.P if metric == "minkowski" else None)
    return raced(case, {US: partial(index.search, queries, k), **peers.indexed(queries, rows, k, metric)})


def dimensions(_: str) -> Iterator[Figure]:
    """1,000 Euclidean queries on 100,000 rows, or on 25 million values from 512 dimensions up: of a built index, and \
one-off with all preparation."""
    for dim in (2, 3, 4, 8, 16, 32, 128, 512, 4096):
        rows, queries = vectors(min(100_000, 25 * 10**6 // dim), dim), vectors(1000, dim, 1)
        yield _indexed(f"{dim:,}, index", queries, rows)
        ours = partial(nearbound.search, queries, rows, K, "euclidean")
        yield raced(f"{dim:,}, one-off", {US: ours, **peers.one_off(queries, rows, K)})


def neighbours(_: str) -> Iterator[Figure]:
    """500 queries of an index of 50,000 rows."""
    for dim in (3, DIM):
        rows, queries = vectors(50_000, dim), vectors(500, dim, 1)
        yield from (_indexed(f"k={k:,}, {dim} dimensions", queries, rows, k) for k in (1, 10, 100, 1000))


def batches(_: str) -> Iterator[Figure]:
    """Queries in one call, on 10,000 rows."""
    rows = vectors(USUAL)
    for count in (1, 3, 10, 30, 100, 1000, 100_000):
        queries = vectors(count, seed=1)
        yield _indexed(f"{count:,}, index", queries, rows)
        ours = partial(nearbound.search, queries, rows, K, "euclidean")
        yield raced(f"{count:,}, one-off", {US: ours, **peers.one_off(queries, rows, K)})


def types(_: str) -> Iterator[Figure]:
    """A one-off search of 500 queries on 20,000 rows, both in the given form. The peer is `faiss.knn`, after the \
quickest conversion to float32; for sparse rows, of 20,000 columns with 30 values each, it is `sparse_dot_topn`."""
    import pandas as pd
    import polars as pl
    import pyarrow as pa
    import scipy.sparse
    from sparse_dot_topn import sp_matmul_topn

    def arrow(rows: np.ndarray) -> pa.Array:
        return pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])

    floats = partial(np.ascontiguousarray, dtype=np.float32)
    forms = {
        **{name: (partial(np.asarray, dtype=name), floats) for name in ("float64", "float32", "float16")},
        "uint8": (lambda rows: (80 * rows + 128).clip(0, 255).astype(np.uint8), floats),
        "int8": (lambda rows: (80 * rows).clip(-128, 127).astype(np.int8), floats),
        "int64": (lambda rows: (1000 * rows).astype(np.int64), floats),
        "bool": (lambda rows: rows > 0, floats),
        "Fortran order": (np.asfortranarray, floats),
        "lists": (np.ndarray.tolist, floats),
        "pandas": (pd.DataFrame, floats),
        "Polars": (pl.DataFrame, lambda frame: frame.to_numpy(order="c")),
        "Arrow": (arrow, lambda lists: lists.values.to_numpy().reshape(len(lists), -1)),
    }
    both = vectors(500, seed=1), vectors(2 * USUAL)
    for name, (form, convert) in forms.items():
        given = list(map(form, both))
        sides = {
            US: partial(nearbound.search, *given, K, "euclidean"),
            "faiss.knn": lambda given=given, convert=convert: faiss.knn(*map(convert, given), K),
        }
        yield raced(name, sides)
    rows = scipy.sparse.csr_matrix(scipy.sparse.random_array((20_500, 20_000), density=0.0015, dtype="f4", rng=0))
    queries, rows = rows[:500], rows[500:]
    sides = {
        US: partial(nearbound.search, queries, rows, K, "dot"),
        "sparse_dot_topn": lambda: sp_matmul_topn(queries, rows.T.tocsr(), K, sort=True, n_threads=2),
    }
    yield raced("sparse", sides)


def metrics(_: str) -> Iterator[Figure]:
    """200 queries, or one, of an index of 20,000 rows. Hamming and Jaccard have 100,000 rows of bits, which the peers \
get packed. No peer has `ts`, `ss` or `ts-ss`, so they stand beside Faiss's cosine."""
    rows, queries = vectors(2 * USUAL), vectors(200, seed=1)
    for metric in sorted(peers.FAISS):
        yield _indexed(metric, queries[: 20 if metric == "minkowski" else None], rows, K, metric)
    for metric in ("ts", "ss", "ts-ss"):
        ours = partial(nearbound.Index(rows, metric).search, queries)
        yield raced(metric, {US: ours, **peers.indexed(queries, rows, K, "cosine")})
    for bits in (64, 256, 1024):
        rows, queries = vectors(100_000, bits) > 0, vectors(200, bits, 1) > 0
        for metric in ("hamming", "jaccard"):
            yield _indexed(f"{metric}, {bits:,} bits", queries, rows, K, metric)
            yield _indexed(f"{metric}, {bits:,} bits, one query", queries[:1], rows, K, metric)


def matrices(_: str) -> Iterator[Figure]:
    """`pairwise` of 500 rows with 4,000, beside the peers that also compute in float64, and then beside those that \
compute in float32, whose distances have 7 digits at best. Minkowski, Hamming and Jaccard have 100 rows for 500."""
    cases = [(metric, dim) for metric in ("cosine", "euclidean", "manhattan") for dim in (3, DIM, 768)]
    for metric, dim in [*cases, *((metric, DIM) for metric in ("dot", "chebyshev", "minkowski", "hamming", "jaccard"))]:
        a, b = vectors(100 if metric in ("minkowski", "hamming", "jaccard") else 500, dim, 1), vectors(4000, dim)
        a, b = (a > 0, b > 0) if metric in ("hamming", "jaccard") else (a, b)
        ours = {US: partial(nearbound.pairwise, a, b, metric, p=peers.P if metric == "minkowski" else None)}
        yield raced(f"{metric}, {dim}", ours | peers.matrix(a, b, metric))
        if (metric, dim) in cases:
            yield raced(f"{metric}, {dim}, beside float32", ours | peers.rough_matrix(a, b, metric))
