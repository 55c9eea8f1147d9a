"""Searches and distances that need no index."""

from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from nearbound.index.arrays import as_array, as_matrix
from nearbound.index.device import find_device, search_on_gpu
from nearbound.index.neighbors import Neighbors
from nearbound.index.vectors import as_queries, borrowed, require_all_valid, require_width, whole_number
from nearbound.methods import batches
from nearbound.methods.base import Method
from nearbound.methods.plain import PlainScan
from nearbound.metrics import find_metric
from nearbound.runtime.threads import thread_count
from nearbound.stores.values import Values

MAX_CELLS = 2**30  # of a `pairwise` matrix, which take 8 bytes each


def _codes_pay(queries: int, stored: Values) -> bool:
    """Encoding a row costs as much as some tens of true distances, and fitting a frame a millisecond or two."""
    return queries >= 32 and len(stored) >= 512 and (queries - 24) * len(stored) * (stored.dim + 24) > 6e7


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
        vectors: (n, dim) rows to search.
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
    given, matrix = as_array(queries, "queries"), as_matrix(vectors, "vectors")
    k = min(k, len(matrix))
    batches.require_room(len(np.atleast_2d(given)) * k)
    stored = borrowed(matrix, measure)
    wanted = as_queries(np.atleast_2d(given), stored, measure, threads)

    check = cache(lambda: require_all_valid(matrix, "vectors", measure, threads))
    method: Method = PlainScan(stored, measure, suspect=check)
    if measure.geometry and _codes_pay(len(wanted), stored):
        from nearbound.methods.scan import Scan

        check()
        method = Scan.build(stored, measure, threads, seed=0, queries=len(wanted))
    elif measure.counts_matches or matrix.dtype == np.float64:
        check()  # elsewhere a bad value shows as a distance that is not finite, which saves a pass over the rows
    rows, distances = batches.nearest(method, wanted, k, threads)
    return Neighbors(rows, distances, measure) if given.ndim == 2 else Neighbors(rows[0], distances[0], measure)


def _prepare(a: np.ndarray, b: np.ndarray, metric: str, p: float | None, threads: int) -> tuple[PlainScan, Values]:
    measure = find_metric(metric, p)
    require_width(a, b.shape[1], ("The vectors in a", "those in b"))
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
    first, second, threads = as_array(a, "a"), as_array(b, "b"), thread_count(threads)
    left, right = np.atleast_2d(first, second)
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
    left, threads = np.atleast_2d(as_array(a, "a")), thread_count(threads)
    right = left if b is None else np.atleast_2d(as_array(b, "b"))
    if len(left) * len(right) > MAX_CELLS:
        raise ValueError(
            f"A {len(left):,} x {len(right):,} matrix is past the limit of {MAX_CELLS:,} distances. "
            "Use search for the nearest rows, or pass fewer rows at a time."
        )
    if b is None:
        require_all_valid(left, "a", find_metric(metric, p), threads)
    scan, queries = _prepare(left, right, metric, p, threads)
    return scan.matrix(queries, threads)
