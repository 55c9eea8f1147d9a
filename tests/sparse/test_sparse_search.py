"""Searches of sparse rows against a float64 brute force over the same rows written out."""

import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sparse_samples import KINDS, rows, widened

import nearbound

MEASURES = [oracle.options(metric) for metric in oracle.METRICS] + [{"metric": "minkowski", "p": p} for p in (0.7, 9)]
each_measure = pytest.mark.parametrize("measure", MEASURES, ids=lambda m: f"{m['metric']}{m['p'] or ''}")


def truth_of(queries, stored, measure):
    return oracle.Truth(queries.toarray(), stored.toarray(), measure["metric"], measure["p"])


@each_measure
def test_every_metric_is_exact(measure):
    for kind in KINDS:
        stored, queries = rows(700, kind=kind).astype(np.float32), rows(25, kind=kind, seed=1)
        queries = sparse.vstack([queries, stored[:5], stored[5:10].astype(np.float64) * (1 + 2.0**-20)]).tocsr()
        truth, index = truth_of(queries, stored, measure), nearbound.Index(stored, **measure)
        matrix = nearbound.pairwise(queries, stored, **measure)
        truth.check_matrix(matrix)
        for k in (1, 10, 300, 700):
            order = matrix.argsort(axis=1, kind="stable")[:, :k]
            oracle.assert_identical(index.search(queries, k), (order, np.take_along_axis(matrix, order, 1)))
        for radius in np.sort(matrix, axis=None)[[0, 300, 15_000]]:
            for line, found in zip(matrix, index.within(queries, radius), strict=True):
                assert found.ids.tolist() == line.argsort(kind="stable")[: (line <= radius).sum()].tolist()


@each_measure
def test_a_query_alone_gets_the_bits_that_it_gets_in_a_batch(measure):
    stored, queries = rows(500, kind="signed"), rows(12, kind="signed", seed=1)
    index = nearbound.Index(stored, **measure)
    ids, distances = index.search(queries, threads=2)
    oracle.assert_identical(nearbound.search(queries, stored, **measure), (ids, distances))
    for n in range(12):
        oracle.assert_identical(index.search(queries[[n]]), (ids[[n]], distances[[n]]))
        oracle.assert_identical(index.search(queries[[n]].toarray()[0]), (ids[n], distances[n]))
    np.testing.assert_array_equal(nearbound.distance(queries, stored[ids[:, 3]], **measure), distances[:, 3])


@pytest.mark.parametrize("metric", ["cosine", "dot", "euclidean", "jaccard", "ts-ss"])
@pytest.mark.parametrize("kind", ["signed", "counts"])
def test_many_blocks_of_rows_match_the_plain_scan(metric, kind):
    stored, queries = rows(70_000, 50_000, 4, kind), rows(40, 50_000, 2, kind, seed=1)
    index, plain = nearbound.Index(stored, metric), nearbound.Index(stored, metric, method="plain")
    assert (index.describe()["built"], plain.describe()["built"]) == (["inverted"], ["plain"])
    for k, only in ((1, None), (10, None), (200, None), (10, np.arange(30_000, 70_000, 2))):
        oracle.assert_identical(index.search(queries, k, only=only), plain.search(queries, k, only=only))


@pytest.mark.parametrize("metric", ["cosine", "dot", "euclidean", "manhattan", "jaccard", "hamming"])
@pytest.mark.parametrize("kind", ["signed", "counts"])
def test_near_duplicates_are_found_from_their_rare_columns(metric, kind):
    """Each query has copies with a column changed, which may be its rarest. The radius passes through one of them."""
    queries = rows(100, 20_000, 5, kind, seed=1)
    copies = [queries + rows(100, 20_000, 2, kind, seed) for seed in (2, 3, 4)]
    stored = sparse.vstack([*copies, rows(40_000, 20_000, 5, kind), queries, *copies]).tocsr()
    index, matrix = nearbound.Index(stored, metric), nearbound.pairwise(copies[0], stored, metric)
    shown = np.arange(stored.shape[0]) % 7 > 0
    for n, line in enumerate(matrix):
        radius = line[100 + n]
        found = index.within(copies[0][[n]], radius, only=np.flatnonzero(shown) if n % 5 == 0 else None)[0]
        assert np.array_equal(np.sort(found.ids), np.flatnonzero((line <= radius) & (shown | (n % 5 > 0))))
    oracle.assert_identical(
        index.search(copies[0], 2), nearbound.Index(stored, metric, method="plain").search(copies[0], 2)
    )


@pytest.mark.every_path
@pytest.mark.parametrize("metric", ["cosine", "euclidean", "jaccard", "ts-ss"])
def test_each_form_of_key_and_each_way_through_the_lists_matches_float64(metric):
    stored, queries = rows(3000, 1500, 4), rows(40, 1500, 2, seed=1)
    queries = sparse.vstack([queries, stored[:10]]).tocsr()
    truth, index = oracle.Truth(queries.toarray(), stored.toarray(), metric), nearbound.Index(stored, metric)
    truth.check_matrix(matrix := nearbound.pairwise(queries, stored, metric))
    for k in (1, 10):
        truth.check_nearest(index.search(queries, k), k)
    radius = np.sort(matrix, axis=None)[200]
    assert [len(found.ids) for found in index.within(queries, radius)] == (matrix <= radius).sum(axis=1).tolist()


def test_rows_that_share_no_column_still_rank():
    stored = sparse.csr_array([[50.0, 0, 0], [0, 3, 0], [0, 0, 1], [-1, 0, 0], [0, 2, 0]])
    expected = {
        "euclidean": [2, 3, 4, 1, 0],
        "cosine": [0, 1, 2, 4, 3],
        "dot": [0, 1, 2, 4, 3],
        "ts-ss": [2, 3, 4, 1, 0],
    }
    for metric, order in expected.items():
        assert nearbound.Index(stored, metric).search([1, 0, 0], 5).ids.tolist() == order


@pytest.mark.parametrize("metric", ["cosine", "euclidean", "manhattan"])
def test_the_width_changes_nothing(metric):
    stored, queries = rows(400, kind="signed"), rows(70, kind="signed", seed=1)
    wide = [widened(matrix, 2**31 - 1) for matrix in (queries, stored)]
    oracle.assert_identical(nearbound.search(*wide, metric=metric), nearbound.search(queries, stored, metric=metric))
    assert nearbound.Index(wide[1], metric).nbytes < 100_000


@pytest.mark.parametrize("dim", [300, 70_000])
@pytest.mark.parametrize("metric", ["cosine", "euclidean", "jaccard"])
def test_either_side_may_be_dense(metric, dim):
    few, many = (
        np.random.default_rng(0).normal(size=(11, dim)).round(1).astype(np.float32),
        rows(30, dim, kind="signed"),
    )
    forward, backward = oracle.Truth(few, many.toarray(), metric), oracle.Truth(many.toarray(), few, metric)
    forward.check_nearest(nearbound.search(few, many, 4, metric), 4)
    forward.check_nearest(nearbound.Index(many, metric).search(few, 4), 4)
    forward.check_matrix(nearbound.pairwise(few, many, metric))
    backward.check_nearest(nearbound.search(many, few, 4, metric), 4)
    backward.check_matrix(matrix := nearbound.pairwise(many, few, metric))
    np.testing.assert_array_equal(nearbound.distance(many, few[2], metric), matrix[:, 2])
    if dim == 300:
        index = nearbound.Index(few, metric)
        backward.check_nearest(index.search(many, 4), 4)
        oracle.assert_identical(index.search(many[[3]], 4), index.search(many[[3]].toarray(), 4))


def test_a_small_gap_beside_a_large_shared_value_is_not_lost():
    a, b = sparse.csr_array([[1e9, 1e-3, 0]]), sparse.csr_array([[1e9, 0, 0]])
    for metric in ("euclidean", "manhattan", "chebyshev"):
        assert nearbound.distance(a, b, metric) == nearbound.distance(b, a, metric) == [1e-3]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.sampled_from(["cosine", "dot", "euclidean", "manhattan", "ts-ss"]), st.integers(0, 55))
def test_values_of_any_size_match_the_plain_scan(seed, metric, orders):
    random = np.random.default_rng(seed)
    stored, queries = rows(200, 80, 3, "signed", seed).astype(float), rows(9, 80, 3, "signed", seed + 1).astype(float)
    for matrix in (stored, queries):
        matrix.data = np.sign(matrix.data) * 10 ** random.uniform(-orders, orders, matrix.nnz)
    k = int(random.integers(1, 200) ** random.random())
    found = nearbound.Index(stored, metric).search(queries, k)
    oracle.assert_identical(found, nearbound.Index(stored, metric, method="plain").search(queries, k))


@pytest.mark.parametrize("stretch", [1, 1000])
def test_lists_that_several_threads_deal_give_the_true_products(stretch):
    random = np.random.default_rng(0)
    dense = random.integers(-3, 4, (9000, 600)) * (random.random((9000, 600)) < np.geomspace(0.3, 0.01, 600))
    narrow = sparse.csr_array(dense.astype(np.float32))
    matrix = sparse.csr_array((narrow.data, narrow.indices * stretch, narrow.indptr), (9000, 600 * stretch))
    true = np.argsort(-(narrow[:70] @ narrow.T).toarray(), kind="stable")[:, :5]
    for threads in (1, 4):
        assert (nearbound.search(matrix[:70], matrix, 5, "dot", threads=threads).ids == true).all()
