"""The sieve gives the very rows and bits of the matrix of all distances, whatever the data."""

import numpy as np
import pytest
from oracle import Truth
from samples import SHAPES, sample, with_strangers

import nearbound
from nearbound.methods import batches, sieve
from nearbound.methods.copies import without_spare_copies
from nearbound.methods.plain import PlainScan
from nearbound.metrics import find_metric
from nearbound.stores.values import Values

GEOMETRIES = ["cosine", "dot", "euclidean"]


def check(rows, queries, metric, ks=(1, 10), picks=None, threads=1):
    method = sieve.Sieve(PlainScan(Values(rows), find_metric(metric), picks))
    picks = np.arange(len(rows)) if picks is None else picks
    matrix = nearbound.pairwise(queries, rows, metric)[:, picks]
    for k in ks:
        found, distances = batches.nearest(method, Values(queries), k, threads)
        order = np.argsort(matrix, axis=1, kind="stable")[:, :k]
        np.testing.assert_array_equal(found, picks[order], "a closer row was missed")
        np.testing.assert_array_equal(distances, np.take_along_axis(matrix, order, 1))
    for radius in np.quantile(distances[:, -1], [0.2, 0.6], method="lower").tolist():  # some row lies exactly on it
        starts, found, _ = batches.matches(method, Values(queries), radius, threads)
        for own, line in zip(np.split(found, starts[1:-1]), matrix, strict=True):
            np.testing.assert_array_equal(np.sort(own), picks[line <= radius])


@pytest.mark.parametrize("metric", [*GEOMETRIES, "angular", "sqeuclidean"])
@pytest.mark.parametrize("shape", SHAPES)
def test_awkward_data(shape, metric):
    for dim in (3, 37):
        rows, queries = sample(shape, 1000, dim)
        check(rows, queries, metric)
        check(rows, with_strangers(queries, rows), metric)


@pytest.mark.parametrize("dim", [1, 16, 37])
def test_only_rows_with_k_earlier_copies_are_spared(dim):
    rows = np.zeros((40, dim), np.float32)
    rows[1::2, -1] = 1
    assert without_spare_copies(Values(rows), range(1, 40), 3).tolist() == [1, 2, 3, 4, 5, 6]
    assert without_spare_copies(Values(rows), np.int32([8, 6, 4, 2]), 1).tolist() == [8, 6, 4, 2]


@pytest.mark.every_path
@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_every_width_and_count(metric):
    for dim in (1, 2, 15, 16, 17, 33, 48, 49, 200, 385, 4096):
        rows, queries = sample("embeddings", 150 + dim % 17, dim, queries=dim % 29 + 1)
        check(rows, queries, metric)
    signs = np.where(np.random.default_rng(0).random((100, 4096)) < np.linspace(0, 1, 100)[:, None], 1, -1)
    rows = np.concatenate([signs, -signs, np.eye(8, 4096)]).astype(np.float32)  # the largest sums and values
    check(rows, rows[::9].copy(), metric)


@pytest.mark.parametrize("dtype", ["f2", "u1", "i1", "i8"])
def test_other_element_types(dtype):
    rows, queries = (abs(100 * side).clip(0, 127).astype(dtype) for side in sample("embeddings", 700, 21))
    check(rows + (2**40 if dtype == "i8" else 0), queries + (2**40 if dtype == "i8" else 0), "euclidean")


@pytest.mark.parametrize("metric", GEOMETRIES)
def test_some_rows_shared_between_threads_and_calls(metric, monkeypatch):
    monkeypatch.setattr(sieve, "WORK_IN_A_CALL", 300)
    monkeypatch.setattr(batches, "WORK_FOR_A_THREAD", 1)
    rows, queries = sample("near duplicates", 3000, 20, queries=7)
    check(rows, queries, metric, (1, 300), np.flatnonzero(np.random.default_rng(0).random(3000) < 0.6), threads=3)


@pytest.mark.parametrize("metric", GEOMETRIES)
def test_it_rules_out_most_rows(metric, monkeypatch):
    """Otherwise a bound that is far too loose would pass every other test."""
    made, empty = [], sieve.Shortlist.empty
    monkeypatch.setattr(sieve.Shortlist, "empty", lambda *sizes: made.append(empty(*sizes)) or made[-1])
    rows, queries = sample("offset" if metric == "euclidean" else "embeddings", 9000, 40)
    Truth(queries, rows, metric).check_nearest(nearbound.search(queries, rows, 10, metric, threads=1), 10)
    assert 10 <= made[0].measured[0] / len(queries) < 15


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_queries_from_far_apart_clusters_are_sieved_cluster_by_cluster(metric, monkeypatch):
    rows, queries = sample("far clusters", 6000, 24, queries=90)
    check(rows, with_strangers(queries, rows), metric)
    measured, offer = [], PlainScan.offer
    monkeypatch.setattr(PlainScan, "offer", lambda *given: measured.append(len(given[2])) or offer(*given))
    nearbound.search(queries, rows, metric=metric, threads=1)
    assert measured == [0] * 6


@pytest.mark.parametrize("metric", GEOMETRIES)
@pytest.mark.parametrize(("dtype", "bad"), [("f4", np.nan), ("f4", -np.inf), ("f8", 1e70)])
def test_a_bad_row_is_named(metric, dtype, bad):
    rows, queries = (side.astype(dtype) for side in sample("embeddings", 9000, 40))
    rows[8765, 39] = bad
    with pytest.raises(ValueError, match="Row 8765 of vectors"):
        nearbound.search(queries, rows, metric=metric)
    if metric == "cosine":
        with pytest.raises(ValueError, match="Row 17 of vectors"):
            nearbound.search(queries, np.where(np.arange(8000)[:, None] == 17, np.float64(1e-70), rows[:8000]))
