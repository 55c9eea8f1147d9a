"""Searches and distances that need no index."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nearbound.index.arrays import MAX_DIMENSIONS, as_rows, as_vectors, require_matrix, require_shape
from nearbound.index.device import find_device, search_on_gpu
from nearbound.index.neighbors import Neighbors
from nearbound.index.vectors import as_queries, as_sparse, borrowed, require_all_valid, require_width, whole_number
from nearbound.methods import batches
from nearbound.methods.base import Method
from nearbound.methods.plain import PlainScan
from nearbound.metrics import find_metric
from nearbound.metrics.base import Metric
from nearbound.runtime.threads import thread_count
from nearbound.stores.sparse import SparseValues
from nearbound.stores.values import Values

MAX_CELLS = 2**30  # of a `pairwise` matrix, which take 8 bytes each
_LISTS_PAY_FROM = 64  # queries
_FEW_ROWS = 512


def _codes_pay(queries: int, stored: Values) -> bool:
    """Encoding a row costs as much as some tens of true distances, and fitting a frame a millisecond or two."""
    return queries >= 32 and len(stored) >= 512 and (queries - 24) * len(stored) * (stored.dim + 24) > 6e7


def _is_sparse(*sides: Any) -> bool:
    return any(isinstance(side, SparseValues) for side in sides)


def _dense_method(queries: Any, matrix: np.ndarray, metric: Metric, threads: int) -> tuple[Method, Values]:
    require_shape(matrix.shape, "vectors")
    stored = borrowed(matrix, metric)
    wanted = as_queries(queries, stored, metric, threads)
    check = cache(lambda: require_all_valid(matrix, "vectors", metric, threads))
    if metric.geometry and _codes_pay(len(wanted), stored):
        from nearbound.methods.scan import Scan

        check()
        return Scan.build(stored, metric, threads, seed=0, queries=len(wanted)), wanted
    if metric.counts_matches or matrix.dtype == np.float64:
        check()  # elsewhere a bad value shows as a distance that is not finite, which saves a pass over the rows
    return PlainScan(stored, metric, suspect=check), wanted


def _sparse_method(queries: Any, matrix: Any, metric: Metric, threads: int) -> tuple[Method, Values]:
    from nearbound.index.sparse import SparseSearcher, sparse_method
    from nearbound.methods.inverted.plain import SparseScan

    if not _is_sparse(matrix) and matrix.shape[1] <= (_FEW_ROWS if len(matrix) <= _FEW_ROWS else MAX_DIMENSIONS):
        return _dense_method(queries, matrix, metric, threads)  # which writes out only a batch of queries at a time
    stored = as_sparse(matrix, "vectors", metric)
    wanted = as_queries(queries, stored, metric, threads)
    if not _is_sparse(matrix):  # a few wide rows, as centres are
        return SparseScan(stored, metric, swapped=True), wanted
    method = sparse_method(stored, metric, "auto" if len(wanted) >= _LISTS_PAY_FROM else "plain")
    SparseSearcher(method).ready(threads)
    return method, wanted


def search(
    queries: ArrayLike,
    vectors: ArrayLike,
    k: int = 10,
    metric: str = "cosine",
    *,
    p: float | None = None,
    threads: int | None = None,
    device: str | None = None,
) -> Neighbors:
    """Find the k closest vectors to each query, exactly. To search the same vectors again, build an `Index`.

    Args:
        queries: (m, dim) rows to search for, or one vector.
        vectors: (n, dim) rows to search. Either side may be a SciPy sparse matrix.
        k: How many neighbours to return for each query; fewer if there are fewer rows.
        metric: The name of a distance, such as "cosine" or "euclidean".
        p: The power of the "minkowski" metric.
        threads: How many to use; by default, all that this process may.
        device: "cuda", or one GPU such as "cuda:1", to search there. Queries in a CUDA tensor then give CUDA tensors.

    Returns:
        Row numbers and distances, both (m, k), closest first. Ties go to the earlier row.

    >>> search([[3, 3]], [[1, 0], [3, 4]], k=1).ids
    array([[1]])
    """
    measure, k, threads = find_metric(metric, p), whole_number(k, "k", 1), thread_count(threads)
    if gpu := find_device(device):
        return search_on_gpu(queries, vectors, k, measure, gpu, threads)
    given, matrix = as_vectors(queries, "queries"), require_matrix(as_vectors(vectors, "vectors"), "vectors")
    k = min(k, len(matrix))
    batches.require_room(len(as_rows(given)) * k)
    choose = _sparse_method if _is_sparse(given, matrix) else _dense_method
    method, wanted = choose(as_rows(given), matrix, measure, threads)
    rows, distances = batches.nearest(method, wanted, k, threads)
    return Neighbors(rows, distances, measure) if given.ndim == 2 else Neighbors(rows[0], distances[0], measure)


def _prepare(a: Any, b: Any, metric: str, p: float | None, threads: int) -> tuple[Any, Values]:
    measure = find_metric(metric, p)
    require_width(a, b.shape[-1], ("The vectors in a", "those in b"))
    if _is_sparse(a, b):
        from nearbound.methods.inverted.plain import SparseScan

        queries = as_sparse(a, "a", measure)
        rows = queries if b is a else as_sparse(b, "b", measure)
        return SparseScan(rows, measure, swapped=not _is_sparse(b)), queries
    require_shape(a.shape, "a")
    require_all_valid(b, "b", measure, threads)
    stored = borrowed(b, measure, packed=False if measure.name == "hamming" and a.dtype != bool else None)
    return PlainScan(stored, measure), as_queries(a, stored, measure, threads, "a")


def distance(
    a: ArrayLike, b: ArrayLike, metric: str = "cosine", *, p: float | None = None, threads: int | None = None
) -> np.ndarray | float:
    """The distance between each row of `a` and the same row of `b`.

    A single vector is compared with every row of the other side. Two single vectors give a float.

    >>> distance([0, 0], [3, 4], metric="euclidean")
    5.0
    """
    first, second, threads = as_vectors(a, "a"), as_vectors(b, "b"), thread_count(threads)
    left, right = as_rows(first), as_rows(second)
    if len(left) != len(right) and 1 not in (len(left), len(right)):
        raise ValueError(
            f"a has {len(left)} rows and b has {len(right)}. Use pairwise to compare every row with every row."
        )
    scan, queries = _prepare(left, right, metric, p, threads)
    distances = scan.pairs(queries, threads)
    return float(distances[0]) if first.ndim == second.ndim == 1 else distances


def pairwise(
    a: ArrayLike,
    b: ArrayLike | None = None,
    metric: str = "cosine",
    *,
    p: float | None = None,
    threads: int | None = None,
) -> np.ndarray:
    """The (len(a), len(b)) float64 matrix of distances. Without `b`, between the rows of `a`.

    >>> pairwise([[0, 0], [3, 4]], metric="manhattan")
    array([[0., 7.],
           [7., 0.]])
    """
    left, threads = as_rows(as_vectors(a, "a")), thread_count(threads)
    right = left if b is None else as_rows(as_vectors(b, "b"))
    if len(left) * len(right) > MAX_CELLS:
        raise ValueError(
            f"A {len(left):,} x {len(right):,} matrix is past the limit of {MAX_CELLS:,} distances. "
            "Use search for the nearest rows, or pass fewer rows at a time."
        )
    if b is None:
        require_all_valid(left, "a", find_metric(metric, p), threads)
    scan, queries = _prepare(left, right, metric, p, threads)
    return scan.matrix(queries, threads)
