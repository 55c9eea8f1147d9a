"""The tree, the panels and the small jobs must each give the very bits of the plain routine."""

import numpy as np
import pytest

import nearbound
from nearbound.methods import batches, small
from nearbound.methods.plain import PlainScan
from nearbound.methods.tree.method import Tree
from nearbound.metrics import find_metric
from nearbound.stores.values import Values


def one_by_one(queries, rows, metric, p=None):
    """The matrix from the routine that takes a single query."""
    scan = PlainScan(Values(rows), find_metric(metric, p))
    return np.vstack([scan.matrix(Values(query[None]), 1) for query in queries])


def assert_nearest(found, matrix, k):
    order = np.argsort(matrix, axis=1, kind="stable")[:, :k]
    np.testing.assert_array_equal(found[0], order)
    np.testing.assert_array_equal(found[1], np.take_along_axis(matrix, order, 1))


def clouds(dim):
    random = np.random.default_rng(dim)
    normal = random.normal(size=(1500, dim))
    return {
        "normal": normal,
        "ties": random.integers(1, 5, normal.shape).astype(np.float64),
        "equal": np.ones(normal.shape),
        "sorted": np.sort(normal, axis=0),
        "shifted": normal + 1e9,
        "all sizes": normal * 10.0 ** random.integers(-55, 55, (len(normal), 1)),
    }


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine", "angular", "manhattan", "chebyshev"])
@pytest.mark.parametrize("dim", [1, 3, 11])
def test_the_tree_answers_as_the_scan_does(metric, dim):
    for cloud in clouds(dim).values():
        rows, queries = cloud[: 1400 + dim], np.vstack([cloud[1395:1425], np.zeros(dim), cloud[:1] * 1e3])
        tree, matrix = Tree.build(PlainScan(Values(rows), find_metric(metric)), 2), one_by_one(queries, rows, metric)
        for k in (1, 40):
            assert_nearest(batches.nearest(tree, Values(queries), k, 2), matrix, k)
        for radius in (-1.0, 0.0, float(np.sort(matrix[-3])[20]), np.inf):
            starts, near, _ = batches.matches(tree, Values(queries), radius, 2)
            for found, line in zip(np.split(near, starts[1:-1]), matrix, strict=True):
                np.testing.assert_array_equal(np.sort(found), np.flatnonzero(line <= radius))


def test_a_tree_comes_with_use_and_follows_filters_and_changes(monkeypatch, tmp_path):
    grown, build = [], Tree.build
    monkeypatch.setattr(Tree, "build", lambda plain, threads: grown.append(plain.count) or build(plain, threads))
    random = np.random.default_rng(0)
    rows, queries = random.normal(size=(20_000, 2)), random.normal(size=(1500, 2))
    index, plain = (
        nearbound.Index(rows, "euclidean", metadata={"n": np.arange(len(rows)) % 2}, method=method)
        for method in ("auto", "plain")
    )
    index.search(queries[0])
    assert not grown
    expected = tuple(plain.search(queries))
    assert not grown
    np.testing.assert_equal(tuple(index.search(queries)), expected)
    np.testing.assert_equal([index.search(query).ids for query in queries[:5]], expected[0][:5].tolist())
    np.testing.assert_equal(tuple(nearbound.search(queries, rows, metric="euclidean")), expected)
    index.save(tmp_path / "index")
    np.testing.assert_equal(tuple(nearbound.load(tmp_path / "index").search(queries)), expected)
    assert grown == [20_000] * 3
    for own in (index, plain):
        own.remove(expected[0][:50, 0])
        own.add(queries[:20], metadata={"n": [1] * 20})
    for _ in range(3):
        np.testing.assert_equal(*(tuple(own.search(queries, where={"n": 1})) for own in (index, plain)))
    assert 9000 < grown[-1] < 11_000


def test_a_zero_row_under_cosine_leaves_the_search_to_the_scan():
    rows = np.vstack([np.random.default_rng(0).uniform(1, 2, size=(3000, 2)), [[0, 0]]])
    assert (nearbound.search(-rows[:3000], rows, 1).ids == 3000).all()


@pytest.mark.parametrize(
    ("metric", "dtype"),
    [("cosine", "f4"), ("euclidean", "f8"), ("dot", "u1"), ("chebyshev", "f4"), ("ts-ss", "f4"), ("hamming", "f4")],
)
def test_every_layout_gives_the_same_bits(metric, dtype):
    random = np.random.default_rng(0)
    for dim in (1, 2, 3, 5, 7, 8, 9, 22, 97):
        queries, rows = np.split(abs(40 * random.normal(size=(310, dim))).astype(dtype), [11])
        expected, scan = one_by_one(queries, rows, metric), PlainScan(Values(rows), find_metric(metric))
        np.testing.assert_array_equal(scan.matrix(Values(queries), 1), expected)
        np.testing.assert_array_equal(nearbound.pairwise(queries, rows, metric), expected)
        np.testing.assert_array_equal(nearbound.distance(queries, rows[:11], metric), expected.diagonal())
        assert_nearest(tuple(nearbound.search(queries, rows, 7, metric)), expected, 7)


@pytest.mark.every_path
@pytest.mark.parametrize(("metric", "dtype"), [("cosine", "f4"), ("euclidean", "f8"), ("chebyshev", "f4")])
def test_bytes_in_floats_give_the_same_bits_as_other_values(metric, dtype):
    random = np.random.default_rng(0)
    for dim, ends in ((29, (-128, 127)), (1001, (0, 255))):
        queries, rows = np.split(random.choice(ends, (150, dim), p=(0.4, 0.6)).astype(dtype), [27])
        queries[0], rows[:2] = ends[1], np.array(ends)[:, None]  # the largest sums
        for last in (ends[0], 0.1, 1e-30, 5001):
            rows[-1, -1] = last
            found = PlainScan(Values(rows), find_metric(metric)).matrix(Values(queries), 2)
            np.testing.assert_array_equal(found, one_by_one(queries, rows, metric))


@pytest.mark.every_path
@pytest.mark.parametrize("count", [1, 31, 32, 100, 4096])
def test_a_small_job_finds_the_nearest_and_the_matches_among_some_rows(count):
    for cloud in clouds(3).values():
        rows, queries = np.tile(cloud, (3, 1)).clip(-1e20, 1e20).astype(np.float32), cloud[:9].clip(-9, 9).round(9)
        picks = np.sort(np.random.default_rng(0).permutation(len(rows))[:count]).astype(np.int32)
        matrix, metric = one_by_one(queries, rows, "euclidean")[:, picks], find_metric("euclidean")
        for k in {min(k, count) for k in (1, 10, 11, 16, 17, 128)}:
            found, distances = small.solve(queries, rows, metric, k, picks=picks)
            assert_nearest((np.searchsorted(picks, found), distances), matrix, k)
        starts, found, distances = small.solve(queries, rows, metric, 0, radius := np.median(matrix), picks)
        for first, last, line in zip(starts[:-1], starts[1:], matrix, strict=True):
            places = np.searchsorted(picks, found[None, first:last])
            assert_nearest((places, distances[None, first:last]), line[None], (line <= radius).sum())


@pytest.mark.parametrize("bits", [1, 64, 70, 256, 300])
def test_packed_rows_give_the_same_answer_alone_and_in_a_batch(bits):
    queries, rows = np.split(np.random.default_rng(bits).random((1010, bits)) < 0.4, [9])
    expected, index = (queries[:, None] != rows).sum(axis=2) / bits, nearbound.Index(rows, "hamming")
    assert_nearest(tuple(index.search(queries)), expected, 10)
    for form in (bool, np.float32):
        assert_nearest(np.stack([tuple(index.search(query.astype(form))) for query in queries], 1), expected, 10)


@pytest.mark.parametrize("dim", [2, 20])
@pytest.mark.parametrize("k", [100, 257, 272, 1100])
def test_long_answers_are_complete_and_in_order(dim, k):
    random = np.random.default_rng(k)
    for cloud in (random.normal(size=(9010, dim)), random.integers(0, 4, (9010, dim)).astype(float)):
        queries, rows = np.split(cloud, [10])
        index, expected = nearbound.Index(rows, "euclidean"), one_by_one(queries, rows, "euclidean")
        index.search(rows[:2000])  # brings a tree, where one pays
        assert_nearest(tuple(index.search(queries, k)), expected, k)
        assert_nearest(np.stack([tuple(index.search(query, k)) for query in queries], 1), expected, k)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e70, 1e-70])
def test_a_small_job_does_not_vouch_for_a_bad_row(bad):
    rows, cosine = np.ones((9, 3)), find_metric("cosine")
    assert small.solve(rows, rows, cosine) is not None
    rows[8] = bad
    assert small.solve(rows[:1], rows, cosine) is None
    assert small.solve(rows, rows[:1], cosine) is None
    with pytest.raises(ValueError, match="Row 8 of vectors"):
        nearbound.search(rows[0], rows)


def test_long_lists_of_floats_are_read_as_numpy_reads_them():
    rows = np.random.default_rng(0).normal(size=(5, 20)).tolist()
    rows[3][7] = 2
    np.testing.assert_array_equal(nearbound.pairwise(rows), nearbound.pairwise(np.array(rows)))
    for last, message in (([1.0] * 19, "Row 5 of a has 19 values"), ([None] * 20, "Row 5 of a has nan")):
        with pytest.raises(ValueError, match=message):
            nearbound.pairwise([*rows, last])


def test_a_lone_row_without_a_stride_meets_many_queries():
    queries = np.random.default_rng(0).normal(size=(40_000, 70))
    expected = np.linalg.norm(queries - queries[7], axis=1)[:, None]
    np.testing.assert_allclose(nearbound.pairwise(queries, queries[7], "euclidean"), expected)
    np.testing.assert_allclose(nearbound.search(queries, queries[7][None], 1, "euclidean").distances, expected)


def test_bad_rows_are_named_among_many_pairs():
    rows = np.ones((5000, 3), np.float32)
    spoiled = rows.copy()
    spoiled[4321, 1] = np.inf
    for sides, name in (((rows, spoiled), "b"), ((spoiled, rows), "a")):
        with pytest.raises(ValueError, match=f"Row 4321 of {name}"):
            nearbound.distance(*sides)


@pytest.mark.parametrize("metric", ["cosine", "chebyshev", "ts-ss"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_bad_rows_are_named_in_a_large_matrix(metric, value):
    rows, spoiled = np.zeros((40, 30), np.float32), np.ones((5000, 30), np.float32)
    spoiled[4321, 1] = value
    for sides, name in (((rows, spoiled), "b"), ((spoiled, rows), "a")):
        with pytest.raises(ValueError, match=f"Row 4321 of {name}"):
            nearbound.pairwise(*sides, metric)


def test_rows_too_many_for_a_tree_after_loading_get_their_partitions(monkeypatch, tmp_path):
    monkeypatch.setattr("nearbound.methods.tree.rent._MOST_MAPPED", 10_000)
    nearbound.Index(np.random.default_rng(0).normal(size=(5000, 3)), "euclidean", recall=0.9).save(tmp_path / "index")
    assert "partitions" in nearbound.load(tmp_path / "index").describe()["built"]
