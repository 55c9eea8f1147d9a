"""Changes are built into what an index already has, when that pays, and recall holds."""

import copy

import numpy as np
import pytest
from oracle import Truth, assert_identical
from samples import embeddings

import nearbound
from nearbound.methods import batches, planner


@pytest.fixture
def fits(monkeypatch):
    """The sizes of the builds from nothing."""
    sizes, build = [], planner.build

    def counting(values, metric, recall, method, threads, seed, thorough=True, *rest):
        sizes.extend([len(values)] * (method != "plain" and thorough))
        return build(values, metric, recall, method, threads, seed, thorough, *rest)

    monkeypatch.setattr(planner, "build", counting)
    return sizes


def delivered(index, queries, metric):
    ids, distances = index.search(queries)
    return Truth(queries, index.get(index.ids).vectors, metric).recall((np.searchsorted(index.ids, ids), distances), 10)


@pytest.mark.parametrize("method", ["partitions", "graph"])
@pytest.mark.parametrize("metric", ["cosine", "dot", "manhattan", "ts-ss", "hamming"])
def test_a_bulk_change_keeps_the_fit_and_the_recall(metric, method, fits, tmp_path):
    rows = embeddings(9300, 96) > 0 if metric == "hamming" else embeddings(9300, 24)
    queries, first, new = np.split(rows, [500, 8500])
    index = nearbound.Index(first, metric, recall=0.9, method=method)
    index.remove(range(0, 8000, 20))
    index.add(new)
    assert delivered(index, queries, metric) >= 0.88
    assert fits == [8000] and len(index._state.segments) == 1
    index.save(tmp_path / "index")
    assert_identical(nearbound.load(tmp_path / "index").search(queries), index.search(queries))
    index.compact()
    assert fits == [8000, 8400]


@pytest.mark.parametrize("method", ["partitions", "graph"])
@pytest.mark.parametrize("unlike", ["far", "far and harder", "copies"])
def test_recall_holds_among_new_rows_unlike_the_old(unlike, method):
    new = {
        "far": embeddings(2300, 24, seed=1) + 3,
        "far and harder": np.random.default_rng(0).normal(size=(2300, 24)) + 3,
        "copies": np.tile(embeddings(23, 24, seed=1), (100, 1)),
    }[unlike]
    index = nearbound.Index(embeddings(10_000, 24), "euclidean", recall=0.95, method=method)
    index.add(new[300:])
    # A fresh build promises the mean over all rows, so a harder part of them can get less.
    fresh = nearbound.Index(index.get(index.ids).vectors, "euclidean", recall=0.95, method=method)
    assert delivered(index, new[:300], "euclidean") >= min(0.94, delivered(fresh, new[:300], "euclidean")) - 0.01


@pytest.mark.parametrize(("method", "metric"), [("partitions", "euclidean"), ("graph", "cosine")])
def test_recall_holds_where_removals_leave_few_rows(method, metric, fits):
    rows = embeddings(14_000, 32)[:9000]
    index = nearbound.Index(rows, metric, recall=0.95, method=method)
    gone = np.delete(nearbound.search(rows[0], rows, 2400, metric).ids, np.s_[::12])
    for part in np.array_split(gone, 8):
        index.remove(part)
        index = copy.copy(index)  # which joins, as saving does
    assert fits == [9000] and delivered(index, rows[gone[:600]], metric) >= 0.93


def test_single_rows_are_joined_only_once_searches_have_paid_for_it(fits):
    rows = embeddings(6200, 24)
    index = nearbound.Index(rows[:6000], recall=0.9)
    for number in range(6000, 6200):
        index.add(rows[number])
        assert index.search(rows[number], 1).ids == number
    assert len(index._state.segments) > 1
    index.search(np.tile(rows, (2, 1)))
    assert len(index._state.segments) == 1 and fits == [6000]


def test_small_batches_keep_their_answers_and_errors_when_they_go_one_by_one(monkeypatch):
    rows, queries = embeddings(3000, 24), embeddings(3, 24, seed=1)
    index = nearbound.Index(rows)
    for _ in range(12):
        Truth(queries, rows, "cosine").check_nearest(index.search(queries), 10)
    with pytest.raises(ValueError, match="Row 2 of queries has nan"):
        index.search(queries * [[1], [1], [np.nan]])
    expected = nearbound.search(queries, rows)
    monkeypatch.delattr(batches, "nearest")
    assert_identical(index.search(queries), expected)


def test_a_lone_query_after_a_change_keeps_its_prepared_call(monkeypatch):
    rows = embeddings(3002, 24)
    index = nearbound.Index(rows[:3000])
    for row in rows[:2]:
        index.search(row)
    monkeypatch.delattr(batches, "nearest")
    for number in (3000, 3001):
        index.add(rows[number])
        assert index.search(rows[number]).ids[0] == number


def test_a_named_method_keeps_its_answers_however_often_it_is_searched():
    rows = embeddings(6050, 24)
    index = nearbound.Index(rows[:6000], recall=0.8, method="graph")
    index.add(rows[6000:])
    before = index.search(rows[:200] + 0.1)
    index.search(np.tile(rows, (3, 1)))
    assert_identical(index.search(rows[:200] + 0.1), before)


@pytest.mark.parametrize("metric", ["cosine", "dot", "manhattan"])
def test_an_exact_index_keeps_its_clusters_and_codes_through_changes(metric, fits, tmp_path):
    rows, queries = embeddings(15_000, 101), embeddings(20, 101, seed=1)
    index = nearbound.Index(rows[:13_000], metric)
    for step in (0, 1):
        index.remove(range(step, 13_000, 20))
        index.add(rows[13_000 + 1000 * step :][:1000])
        index.compact()
        index.save(tmp_path / "index")
        index = nearbound.load(tmp_path / "index")
    ids, distances = index.search(np.concatenate([queries, rows[-20:]]))
    truth = Truth(np.concatenate([queries, rows[-20:]]), rows[index.ids], metric)
    truth.check_nearest((np.searchsorted(index.ids, ids), distances), 10)
    assert fits == [13_000] and len(index._state.segments) == 1


def test_an_exact_index_is_fitted_again_for_unlike_rows_and_after_many_changes(fits):
    rows = embeddings(13_000, 101)
    index = nearbound.Index(rows, "euclidean")
    index.add(rows[:500] + 3)
    index.compact()
    index.remove(range(6000))
    index.add(rows[:6000])
    index.compact()
    assert fits == [13_000, 13_500, 13_500]


def test_an_exact_index_is_joined_after_every_list_lost_its_last_rows():
    rows = embeddings(25, 101)[np.arange(14_000) % 25]
    index = nearbound.Index(rows, "euclidean")
    index.remove(range(12_000, 14_000))
    index.compact()
    Truth(rows[:25], rows[:12_000], "euclidean").check_nearest(index.search(rows[:25]), 10)


@pytest.mark.parametrize("share", [0.3, 1.0])
@pytest.mark.parametrize("k", [1, 129])
def test_many_copies_of_a_row_still_come_in_stored_order(share, k):
    rows, random = embeddings(5000, 24), np.random.default_rng(0)
    copies = random.random(len(rows)) < share
    rows[copies] = rows[random.integers(2, size=copies.sum())]
    index, queries = nearbound.Index(rows, "euclidean"), rows[:4] + np.float32(0.01)
    distances = np.linalg.norm(queries[:, None].astype(np.float64) - rows, axis=2)
    order = np.argsort(distances, kind="stable")
    assert (index.search(queries, k).ids == order[:, :k]).all()
    for _ in range(3):
        assert (index.search(queries[0], k).ids == order[0, :k]).all()
    assert (index.search(queries[0], k, exclude=order[0, :125]).ids == order[0, 125 : 125 + k]).all()
