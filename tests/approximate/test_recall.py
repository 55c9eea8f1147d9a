"""The recall that is asked for is delivered on unseen queries, and every reported distance is true."""

from functools import lru_cache

import numpy as np
import pytest
from oracle import METRICS, Truth, assert_identical, options
from samples import embeddings, sample

import nearbound

SHORTFALL = 0.01  # the most that delivered recall may fall below what was asked
METHODS = ["partitions", "graph", "forest"]
methods = pytest.mark.parametrize("method", METHODS)


@lru_cache(1)
def problem(shape, metric, dim=32, count=6000, queries=400):
    rows, asked = sample(shape, count, dim, queries)
    if metric in ("hamming", "jaccard"):
        rows, asked = rows > 0, asked > 0
    return rows, asked, Truth(asked, rows, metric)


def chosen(index, k, recall, queries=1):
    return index._state.segments[0].whole.planner.choose(k, recall, queries).name


def check_recall(index, queries, truth, k, recall):
    ids, distances = index.search(queries, k, recall=recall)
    delivered = truth.recall((ids, distances), k)
    # These queries are a sample too, so allow for two of its standard errors.
    noise = 2 * np.sqrt(recall * (1 - recall) / len(queries) / min(k, 3))
    assert delivered >= recall - SHORTFALL - noise, f"k={k}: asked for {recall}, and got {delivered:.3f}"
    return delivered


@methods
@pytest.mark.parametrize("metric", METRICS)
def test_every_metric(metric, method):
    shape = "uneven norms" if metric == "dot" else "embeddings"
    rows, queries, truth = problem(shape, metric, 96 if metric in ("hamming", "jaccard") else 32)
    index = nearbound.Index(rows, recall=0.9, method=method, **options(metric))
    # The nearest rows under ts are the shortest, wherever they lie, so it stays exact.
    assert chosen(index, 10, 0.8) == ("scan" if metric == "ts" else method)
    for k in (1, 4, 10, 30, 100):
        for recall in (0.8, 0.95, 0.99):
            check_recall(index, queries, truth, k, recall)
    truth.check_nearest(index.search(queries, recall=1), 10)


@methods
@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.parametrize(
    "shape",
    ["noise", "duplicates", "near duplicates", "all equal", "far clusters", "sorted", "outlier", "offset", "zero rows"],
)
def test_awkward_data(shape, metric, method):
    rows, queries, truth = problem(shape, metric)
    index = nearbound.Index(rows, metric, recall=0.95, method=method)
    for k in (1, 10, 100):
        check_recall(index, queries, truth, k, 0.95)


@pytest.mark.parametrize("method", ["auto", *METHODS])
@pytest.mark.parametrize(("count", "dim"), [(10, 8), (64, 8), (100, 3), (700, 1), (6000, 2), (1000, 129), (700, 1100)])
def test_few_rows_and_odd_widths(count, dim, method):
    rows, queries, truth = problem("embeddings", "euclidean", dim, count, 200)
    index = nearbound.Index(rows, "euclidean", recall=0.95, method=method)
    for k in (1, 10, min(count, 50), count):
        check_recall(index, queries, truth, k, 0.95)


@pytest.mark.every_path
@methods
def test_a_lower_recall_really_searches_less(method):
    rows, queries, truth = problem("noise", "cosine")
    index = nearbound.Index(rows, recall=0.95, method=method)
    low, high = (check_recall(index, queries, truth, 10, recall) for recall in (0.8, 0.97))
    assert chosen(index, 10, 0.97) == method and low < high < 1
    assert index.measure_recall(queries, recall=0.8) == pytest.approx(low)
    assert method in repr(index) and "recall 0.95" in repr(index)


def test_auto_approximates_where_that_pays():
    rows, queries, truth = problem("embeddings", "cosine", 96, 40_000, 300)
    index = nearbound.Index(rows, recall=0.9)
    assert chosen(index, 10, 0.9) in METHODS
    for k in (1, 10, 100, 1500):
        check_recall(index, queries, truth, k, 0.9)
    one_by_one = [np.array(part) for part in zip(*map(index.search, queries), strict=True)]
    assert truth.recall(one_by_one, 10) >= 0.9 - SHORTFALL


@methods
@pytest.mark.parametrize("metric", ["cosine", "euclidean", "ts-ss", "manhattan", "hamming"])
@pytest.mark.parametrize("shape", ["noise", "uneven norms", "far clusters"])
def test_every_row_is_found_by_its_own_vector(shape, metric, method):
    rows = sample(shape, 4500, 24)[0]
    rows = rows > 0 if metric == "hamming" else rows
    index = nearbound.Index(rows, metric, recall=0.8, method=method)
    for k in (1, 10):
        lost = np.flatnonzero(index.search(rows, k).distances[:, 0] > 0)
        assert not len(lost)


@methods
def test_all_copies_of_a_query_return_in_stored_order(method):
    five = sample("noise", 5, 16)[0]
    index = nearbound.Index(np.tile(five, (100, 1)), recall=0.95, method=method)
    assert index.search(five, 100).ids.tolist() == [list(range(first, 500, 5)) for first in range(5)]


@methods
def test_many_copies_among_distinct_rows(method):
    rows, queries = sample("embeddings", 6000, 32, 300)
    rows[::2] = np.tile(rows[1:60:2], (100, 1))
    index = nearbound.Index(rows, "euclidean", recall=0.95, method=method)
    for asked in (queries, rows[1:60:2]):
        truth = Truth(asked, rows, "euclidean")
        for k in (10, 100):
            check_recall(index, asked, truth, k, 0.95)


@methods
@pytest.mark.parametrize("metric", ["cosine", "dot", "euclidean"])
def test_queries_unlike_the_data(metric, method):
    rows = embeddings(6000, 32)
    strangers = np.random.default_rng(1).normal(0.1, 0.3, (1400, 32))
    index, truth = nearbound.Index(rows, metric, recall=0.95, method=method), Truth(strangers[:400], rows, metric)
    before = truth.recall(index.search(strangers[:400]), 10)
    assert index.measure_recall(strangers[:400]) == pytest.approx(before)
    assert before > 0.8
    index.calibrate(strangers[400:])
    for k in (1, 10, 100):
        check_recall(index, strangers[:400], truth, k, 0.95)


@methods
@pytest.mark.parametrize("metric", ["cosine", "dot", "ts-ss", "manhattan", "hamming"])
def test_results_depend_on_the_seed_but_not_on_threads_or_batches(metric, method):
    rows, queries = sample("few values" if metric == "hamming" else "noise", 4500, 24, queries=1024)
    index = nearbound.Index(rows, metric, recall=0.8, method=method, threads=1)
    ids, distances = index.search(queries)
    for size in (19, 20):
        assert_identical(index.search(queries[:size]), (ids[:size], distances[:size]))
    for n in range(200):
        assert_identical(index.search(queries[n]), (ids[n], distances[n]))
    assert_identical(index.search(queries[::-1], threads=3), (ids[::-1], distances[::-1]))
    for threads in (2, 8):
        rebuilt = nearbound.Index(rows, metric, recall=0.8, method=method, threads=threads)
        assert_identical(rebuilt.search(queries), (ids, distances))
    assert (nearbound.Index(rows, metric, recall=0.8, method=method, seed=1).search(queries).ids != ids).any()


@methods
@pytest.mark.parametrize("metric", ["cosine", "dot"])
def test_similar_and_within(metric, method):
    rows, queries, truth = problem("noise", metric, 24, 4200)
    index = nearbound.Index(rows, metric, recall=0.9, method=method)
    ids, distances = index.similar(k=15)
    assert (
        0.9 - SHORTFALL <= Truth(rows[:500], rows, metric).without_self().recall((ids[:500], distances[:500]), 15) < 1
    )
    assert_identical(index.similar([4100, 3], k=15), (ids[[4100, 3]], distances[[4100, 3]]))
    for share in (0.0005, 0.002, 0.02, 0.3):
        radius = np.quantile(truth.high, share)
        assert truth.recall_within(index.within(queries, radius), radius) >= 0.9 - SHORTFALL


@methods
def test_extreme_queries_get_k_true_distances(method):
    rows = embeddings(2000, 16)
    queries = rows[:6] * np.array([[0], [1e-55], [1e-20], [1e20], [1e55], [-1]])
    for metric in ("cosine", "dot", "euclidean", "manhattan"):
        index = nearbound.Index(rows, metric, recall=0.9, method=method)
        ids, distances = index.search(queries, 50)
        Truth(queries, rows, metric).recall((ids, distances), 50)
        for n, query in enumerate(queries):
            assert_identical(index.search(query, 50), (ids[n], distances[n]))
        with pytest.raises(ValueError, match="nan in column 0"):
            index.search(rows[0] * np.nan, 50)


def test_an_exact_index_stays_exact():
    rows, queries, truth = problem("noise", "cosine")
    truth.check_nearest(nearbound.Index(rows).search(queries, recall=0.1), 10)


@pytest.mark.parametrize("recall", [0, -0.5, 1.01, 95, np.nan, "high", True])
def test_a_recall_outside_its_range_is_refused(recall):
    with pytest.raises(ValueError, match="recall must be above 0 and at most 1"):
        nearbound.Index(np.eye(2), recall=recall)
    with pytest.raises(ValueError, match="recall must be above 0 and at most 1"):
        nearbound.Index(np.eye(2)).search(np.ones(2), recall=recall)


def test_a_recall_past_a_plateau_needs_more_effort_than_the_plateau():
    from nearbound.methods.calibration import Curve, read_curves

    curve = Curve(np.array([1.0, 2, 4, 8]), np.array([0.9, 0.9, 0.9, 0.99]), np.ones(4), np.ones(4))
    assert read_curves({10: curve}, 10, 0.9)[0] == 1
    assert 4 < read_curves({10: curve}, 10, 0.91)[0] < 8


def test_the_graph_tells_near_rows_apart_when_one_axis_holds_nearly_all_the_variance():
    """As in patches of pictures, where brightness dwarfs the differences between neighbours."""
    random = np.random.default_rng(0)
    both = 100 * embeddings(8400, 64) * random.uniform(0.1, 1, (8400, 1)) + random.choice([0, 90, 300], (8400, 1))
    queries, rows = both[:400], both[400:]
    index = nearbound.Index(rows, "euclidean", recall=0.95, method="graph")
    assert chosen(index, 10, 0.95) == "graph"
    check_recall(index, queries, Truth(queries, rows, "euclidean"), 10, 0.95)


def test_the_graph_has_a_way_to_every_row_of_a_clump_whose_middle_is_near_them_all():
    """As in flat patches of pictures. The middle rows are everyone's neighbours, and have no edges for all."""
    random = np.random.default_rng(0)
    rows = random.normal(size=(4000, 96)) * random.uniform(0.05, 1, (4000, 1))
    index = nearbound.Index(rows, "euclidean", recall=0.95, method="graph")
    edges = index._state.segments[0].whole.planner.approximate[1].links.edges[: len(rows)]
    assert np.bincount(edges[edges != np.arange(len(rows))[:, None]], minlength=len(rows)).min() >= 1


def test_the_rows_that_calibration_held_out_are_found_as_often_as_the_others():
    """Calibration cannot see their misses. Uneven lengths make some rows the neighbours of far more than their own."""
    both = embeddings(8000, 96) * np.random.default_rng(0).lognormal(0, 1, (8000, 1))
    queries, rows = both[:2000], both[2000:]
    index = nearbound.Index(rows, "euclidean", recall=0.95, method="graph")
    assert chosen(index, 10, 0.95) == "graph"
    wanted = index.search(queries, recall=1).ids
    found = (wanted[:, :, None] == index.search(queries).ids[:, None]).any(axis=2)
    held = np.isin(wanted, index._state.segments[0].whole.planner.spare_rows)
    assert found[held].mean() > found[~held].mean() - 0.03 and found.mean() > 0.95 - SHORTFALL


def test_a_batch_does_without_codes_that_are_too_coarse_for_far_clusters():
    random = np.random.default_rng(0)
    both = embeddings(20_300, 32) + 100 * random.normal(size=(80, 32))[random.integers(0, 80, 20_300)]
    queries, rows = both[:300], both[300:]
    index = nearbound.Index(rows, "euclidean", recall=0.95)
    planner = index._state.segments[0].whole.planner
    assert [planner.choose(10, 0.95, count).exact.name for count in (1, 300)] == ["scan", "plain"]
    check_recall(index, queries, Truth(queries, rows, "euclidean"), 10, 0.95)
