"""What comes back: shapes, ties, a row's own place, and radii."""

import numpy as np
import pytest
from oracle import METRICS, Truth, assert_identical, options
from samples import sample

import nearbound

methods = pytest.mark.parametrize("method", ["plain", "scan"])


@methods
@pytest.mark.parametrize("count", [0, 3])
def test_results_are_never_padded(count, method):
    rows = np.eye(4)[:count]
    index = nearbound.Index(rows, method=method)
    for queries, shape in ((np.ones((2, 4)), (2, count)), (np.ones(4), (count,)), (np.ones((0, 4)), (0, count))):
        for ids, distances in (index.search(queries), index.search(queries), nearbound.search(queries, rows, 10**30)):
            assert ids.shape == distances.shape == shape
            assert (ids.dtype, distances.dtype) == (np.int64, np.float64)
    assert index.similar().ids.shape == (count, max(count - 1, 0))
    assert index.within(np.ones((0, 4)), 1) == []
    assert nearbound.pairwise(np.ones((2, 4)), rows).shape == (2, count)
    assert nearbound.distance(rows, rows).shape == nearbound.distance(np.ones(4), rows).shape == (count,)


@methods
@pytest.mark.parametrize("metric", ["cosine", "euclidean", "ts-ss", "manhattan", "hamming"])
def test_copies_come_in_stored_order(metric, method):
    five = sample("noise", 5, 16)[0]
    index = nearbound.Index(np.tile(five, (200, 1)), metric, method=method)
    for k in (1, 7, 100, 200):
        assert index.search(five, k).ids.tolist() == [list(range(first, 5 * k, 5)) for first in range(5)]


@methods
def test_infinite_distances_are_returned_in_stored_order(method):
    rows = np.zeros((100, 2))
    rows[50] = 1
    index = nearbound.Index(rows, "ts-ss", method=method)
    for _ in range(2):
        assert index.search([1, 1], 3).ids.tolist() == [50, 0, 1]
        assert index.search([0, 0], 3).distances.tolist() == [np.inf] * 3
    assert len(index.within([1, 1], np.inf).ids) == 100
    assert index.within([1, 1], 1e300).ids.tolist() == [50]


def test_extreme_rows_rank_as_they_should():
    ids, distances = nearbound.search([0, 0], np.float32([[1e20, 2e19], [1e20, 1e19]]), metric="euclidean")
    assert ids.tolist() == [1, 0] and np.isfinite(distances).all()
    assert nearbound.search([1, 0], [[1, 0], [100, 100]], 1, "dot").ids.tolist() == [1]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("shape", ["zero rows", "duplicates"])
def test_similar_leaves_out_the_row_itself(shape, metric):
    rows = sample(shape, 500, 12)[0]
    index = nearbound.Index(rows, method="scan", **options(metric))
    ids, distances = index.similar(k=5)
    Truth(rows, rows, metric).without_self().check_nearest((ids, distances), 5)
    assert_identical(index.similar([122, 7], k=5), (ids[[122, 7]], distances[[122, 7]]))
    assert_identical(index.similar(122, k=5), (ids[122], distances[122]))


def test_similar_keeps_a_copy_of_the_row():
    rows = sample("noise", 200, 8)[0]
    rows[122] = rows[121]
    ids = nearbound.Index(rows).similar(122, k=3).ids.tolist()
    assert ids[0] == 121 and 122 not in ids and len(ids) == 3


@pytest.mark.parametrize("metric", METRICS)
def test_within_at_any_radius(metric):
    rows, queries = sample("few values", 400, 6)
    index, truth = nearbound.Index(rows, method="scan", **options(metric)), Truth(queries, rows, metric)
    for radius in (-np.inf, -1e300, -1, 0, 1e-300, 0.5, 1, 2, 1e30, 1e300, np.inf):
        truth.check_within(index.within(queries, radius), radius)
    assert_identical(index.within(queries[3], 1), index.within(queries, 1)[3])


@methods
def test_within_outgrows_its_first_buffer(method):
    rows, queries = sample("noise", 5000, 4, queries=40)
    answers = nearbound.Index(rows, "euclidean", method=method).within(queries, 4, threads=1)
    assert sum(len(answer.ids) for answer in answers) > 150_000
    Truth(queries, rows, "euclidean").check_within(answers, 4)


def test_a_result_is_not_overwritten_by_the_next():
    index = nearbound.Index(np.eye(5))
    answers = [index.search(row, 1) for row in np.eye(5)]
    assert [answer.ids.tolist() for answer in answers] == [[0], [1], [2], [3], [4]]
