"""Searches and distances that need no index."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nearbound.index.arrays import MAX_DIMENSIONS, as_rows, as_vectors, is_sparse_input, require_matrix, require_shape
from nearbound.index.device import find_device, search_on_gpu
from nearbound.index.neighbors import Neighbors, drop_own
from nearbound.index.vectors import (
    as_queries,
    as_sparse,
    borrowed,
    checked_recall,
    require_all_valid,
    require_width,
    whole_number,
)
from nearbound.methods import batches, small
from nearbound.methods.base import Method
from nearbound.methods.plain import PlainScan, can_sieve
from nearbound.methods.planner import approximating_pays, one_job
from nearbound.methods.tree.rent import SURE_DIMENSIONS, TreeOption
from nearbound.metrics import find_metric
from nearbound.metrics.base import Metric
from nearbound.runtime.threads import thread_count
from nearbound.stores.values import Values

MAX_CELLS = 2**30  # of a `pairwise` matrix, which take 8 bytes each
_LISTS_PAY_FROM = 64  # queries
_TREE_PAYS_FROM = 200  # queries, in few dimensions
_CODES_BEAT_THE_SIEVE_FROM = 512  # queries
_FEW_ROWS = 512


def _codes_pay(queries: int, stored: Values, metric: Metric) -> bool:
    """Encoding a row costs as much as some tens of true distances, and fitting a frame a millisecond or two."""
    if can_sieve(metric):
        return queries >= _CODES_BEAT_THE_SIEVE_FROM and len(stored) * (stored.dim + 100) > 4e6
    is_large = queries >= 32 and len(stored) >= 512 and (queries - 24) * len(stored) * (stored.dim + 24) > 6e7
    return is_large and metric.geometry is not None


def _small(a: Any, b: Any, metric: Metric, threads: int | None, k: int = 0) -> Any:
    """The answer to a small job on ordinary arrays, or None."""
    if threads is not None:
        thread_count(threads)
    if type(a) is not np.ndarray or type(b) is not np.ndarray:
        return None
    return small.solve(a if a.ndim == 2 else a[None], b if b.ndim == 2 else b[None], metric, k)


def _hides_faults(matrix: np.ndarray, metric: Metric) -> bool:
    """Elsewhere a bad value shows as a distance that is not finite, which saves a pass over the rows."""
    return metric.counts_matches or matrix.dtype == np.float64


def _dense_method(queries: Any, matrix: np.ndarray, metric: Metric, k: int, threads: int) -> tuple[Method, Values]:
    require_shape(matrix.shape, "vectors")
    stored = borrowed(matrix, metric)
    wanted = as_queries(queries, stored, metric, threads)
    unchecked = [matrix]

    def check() -> None:
        for rows in unchecked:
            require_all_valid(rows, "vectors", metric, threads)
        unchecked.clear()

    method: Method = PlainScan(stored, metric, suspect=check)
    coded, tree = _codes_pay(len(wanted), stored, metric), TreeOption(method)
    if coded or tree.may_come(k) or metric.counts_matches:
        check()
    if coded and not (stored.dim <= SURE_DIMENSIONS and tree.may_come(k) and len(wanted) >= _TREE_PAYS_FROM):
        from nearbound.methods.scan import Scan

        is_narrow = stored.dim <= 8 and tree.may_come(k)  # so either the queries are few or a tree will take them
        method = Scan.build(stored, metric, threads, seed=0, queries=0 if is_narrow else len(wanted))
    return tree.instead_of(method, max(len(wanted), 1), k, threads), wanted


def _sparse_method(queries: Any, matrix: Any, metric: Metric, k: int, threads: int) -> tuple[Method, Values]:
    from nearbound.index.sparse import SparseSearcher, sparse_method
    from nearbound.methods.inverted.plain import SparseScan

    if not is_sparse_input(matrix) and matrix.shape[1] <= (_FEW_ROWS if len(matrix) <= _FEW_ROWS else MAX_DIMENSIONS):
        return _dense_method(queries, matrix, metric, k, threads)  # which writes out only a batch of queries at a time
    stored = as_sparse(matrix, "vectors", metric)
    wanted = as_queries(queries, stored, metric, threads)
    if not is_sparse_input(matrix):  # a few wide rows, as centres are
        return SparseScan(stored, metric, swapped=True), wanted
    method = sparse_method(stored, metric, "auto" if len(wanted) >= _LISTS_PAY_FROM else "plain")
    SparseSearcher(method).ready(threads)
    return method, wanted


def one_off_method(queries: Any, matrix: Any, metric: Metric, k: int, threads: int) -> tuple[Method, Values]:
    """The exact method that suits this one batch, and its checked queries. A k of 0 stands for a radius."""
    return (_sparse_method if is_sparse_input(queries) or is_sparse_input(matrix) else _dense_method)(
        queries, matrix, metric, k, threads
    )


def _index(matrix: Any, metric: str, p: float | None, recall: float, threads: int | None) -> Any:
    from nearbound.index.index import Index  # which a plain search need not wait for

    return Index(matrix, metric, recall=recall, threads=threads, p=p)


def search(
    queries: ArrayLike,
    vectors: ArrayLike,
    k: int = 10,
    metric: str = "cosine",
    *,
    p: float | None = None,
    recall: float = 1.0,
    threads: int | None = None,
    device: str | None = None,
) -> Neighbors:
    """Find the k closest vectors to each query, exactly by default. To search the same vectors again, build an `Index`.

    Args:
        queries: (m, dim) rows to search for, or one vector.
        vectors: (n, dim) rows to search. Either side may be a SciPy sparse matrix.
        k: How many neighbours to return for each query; fewer if there are fewer rows.
        metric: The name of a distance, such as "cosine" or "euclidean".
        p: The power of the "minkowski" metric.
        recall: The least share of the true neighbours to find, on average. Below 1, large batches go faster.
        threads: How many to use; by default, all that this process may.
        device: "cuda", or one GPU such as "cuda:1", to search there. Queries in a CUDA tensor then give CUDA tensors.

    Returns:
        Row numbers and distances, both (m, k), closest first. Ties go to the earlier row.

    >>> search([[3, 3]], [[1, 0], [3, 4]], k=1).ids
    array([[1]])
    """
    measure, k, recall = find_metric(metric, p), whole_number(k, "k", 1), checked_recall(recall)
    if device is not None and (gpu := find_device(device)):
        return search_on_gpu(queries, vectors, k, measure, gpu, thread_count(threads))
    given, matrix = as_vectors(queries, "queries"), require_matrix(as_vectors(vectors, "vectors"), "vectors")
    k = min(k, len(matrix))
    if not (found := _small(given, matrix, measure, threads, k)):
        asked, threads = as_rows(given), thread_count(threads)
        batches.require_room(len(asked) * k)
        is_dense = not (is_sparse_input(given) or is_sparse_input(matrix))
        if recall < 1 and is_dense and approximating_pays(len(asked), len(matrix)):
            with one_job(len(asked), k, calibrates=True):
                index = _index(matrix, metric, p, recall, threads)
                index.calibrate(asked)
            return index.search(asked, k)
        found = batches.nearest(*one_off_method(asked, matrix, measure, k, threads), k, threads)
    rows, distances = found
    return Neighbors(rows, distances, measure) if given.ndim == 2 else Neighbors(rows[0], distances[0], measure)


def similar(
    vectors: ArrayLike,
    k: int = 10,
    metric: str = "cosine",
    *,
    p: float | None = None,
    recall: float = 1.0,
    threads: int | None = None,
) -> Neighbors:
    """Find each row's k closest other rows. Like `Index(vectors).similar()`, but builds only what this job needs.

    The arguments are those of `search`.

    >>> similar([[0], [1], [5]], k=1, metric="euclidean").ids.tolist()
    [[1], [0], [1]]
    """
    matrix, k = require_matrix(as_vectors(vectors, "vectors"), "vectors"), whole_number(k, "k", 1)
    measure, recall = find_metric(metric, p), checked_recall(recall)
    if found := _small(matrix, matrix, measure, threads, min(k + 1, len(matrix))):
        return Neighbors(*drop_own(found[0], found[1], np.arange(len(matrix)), k), measure)
    with one_job(len(matrix), k + 1):
        index = _index(matrix, metric, p, recall, threads)
    answer = index.similar(k=k)
    if recall < 1 and approximating_pays(len(matrix), len(matrix)) and not is_sparse_input(matrix):
        from nearbound.methods.mutual import offer_back

        offer_back(answer.ids, answer.distances)
    return answer


def _measured(a: Any, b: Any, measure: Metric, threads: int, how: str) -> np.ndarray:
    """`how` names the scan's method: "pairs" or "matrix"."""
    require_width(a, b.shape[-1], ("The vectors in a", "those in b"))
    if is_sparse_input(a) or is_sparse_input(b):
        from nearbound.methods.inverted.plain import SparseScan

        queries = as_sparse(a, "a", measure)
        rows = queries if b is a else as_sparse(b, "b", measure)
        return getattr(SparseScan(rows, measure, swapped=not is_sparse_input(b)), how)(queries, threads)
    require_shape(a.shape, "a")
    stored = borrowed(b, measure, packed=False if measure.name == "hamming" and a.dtype != bool else None)
    measured = partial(getattr(PlainScan(stored, measure), how), threads=threads)
    if len(a) and len(b) and not (_hides_faults(a, measure) or _hides_faults(b, measure)):
        distances = measured(borrowed(a, measure))
        telling = [distances] if how == "pairs" else [distances[0], distances[:, 0]]  # each row is in one of them
        if not all(np.isfinite(line).all() for line in telling):
            require_all_valid(b, "b", measure, threads)
            require_all_valid(a, "a", measure, threads)
        return distances
    require_all_valid(b, "b", measure, threads)
    return measured(as_queries(a, stored, measure, threads, "a"))


def distance(
    a: ArrayLike, b: ArrayLike, metric: str = "cosine", *, p: float | None = None, threads: int | None = None
) -> np.ndarray | float:
    """The distance between each row of `a` and the same row of `b`.

    A single vector is compared with every row of the other side. Two single vectors give a float.

    >>> distance([0, 0], [3, 4], metric="euclidean")
    5.0
    """
    first, second, measure = as_vectors(a, "a"), as_vectors(b, "b"), find_metric(metric, p)
    if 1 in (first.ndim, second.ndim) and (found := _small(first, second, measure, threads)) is not None:
        return found.item() if first.ndim == second.ndim else found.ravel()
    left, right = as_rows(first), as_rows(second)
    if len(left) != len(right) and 1 not in (len(left), len(right)):
        raise ValueError(
            f"a has {len(left)} rows and b has {len(right)}. Use pairwise to compare every row with every row."
        )
    distances = _measured(left, right, measure, thread_count(threads), "pairs")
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
    left, measure = as_rows(as_vectors(a, "a")), find_metric(metric, p)
    right = left if b is None else as_rows(as_vectors(b, "b"))
    if (found := _small(left, right, measure, threads)) is not None:
        return found
    threads = thread_count(threads)
    if len(left) * len(right) > MAX_CELLS:
        raise ValueError(
            f"A {len(left):,} x {len(right):,} matrix is past the limit of {MAX_CELLS:,} distances. "
            "Use search for the nearest rows, or pass fewer rows at a time."
        )
    if b is None:
        require_all_valid(left, "a", measure, threads)
    return _measured(left, right, measure, threads, "matrix")
