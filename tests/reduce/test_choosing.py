import math
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist, pdist
from sklearn import decomposition
from sklearn.linear_model import LogisticRegression

import nearbound
from nearbound import bounds, reduce

RANDOM = np.random.default_rng(0)
BASIS = np.linalg.qr(RANDOM.normal(size=(64, 64)))[0]
ALL = ((RANDOM.normal(size=(1800, 64)) * 0.85 ** np.arange(64)) @ BASIS + 0.2).astype(np.float32)
ROWS, UNSEEN = ALL[:1500], ALL[1500:]
LABELS = np.where(ROWS @ BASIS[3] > np.median(ROWS @ BASIS[3]), "up", "down")


def nearest(queries, rows, metric, k):
    return cdist(queries, rows, metric).argsort(axis=1, kind="stable")[:, :k]


def overlap(found, truth):
    return np.mean([len(set(a) & set(b)) for a, b in zip(found, truth, strict=True)]) / truth.shape[1]


def test_scores_match_a_brute_force():
    trial, given = reduce.Trial(ROWS, LABELS, metric="euclidean", k=5, candidates=12), reduce.PCA(3)
    score = trial.score(given)
    assert not hasattr(given, "map_") and score.reducer.n_samples_ == 1200
    assert not set(trial.query_rows) & set(trial.stored_rows)
    stored, queries = ROWS[trial.stored_rows], ROWS[trial.query_rows]
    small = [score.reducer.transform(rows) for rows in (queries, stored)]
    truth, found = nearest(queries, stored, "euclidean", 5), nearest(*small, "euclidean", 12)
    assert score.recall == pytest.approx(overlap(found[:, :5], truth))
    assert score.reranked_recall == pytest.approx(overlap(found, truth))
    changes = abs(pdist(small[0], "sqeuclidean") / pdist(queries, "sqeuclidean") - 1)
    assert (score.distortion, score.typical_distortion) == pytest.approx((changes.max(), np.median(changes)))
    assert (score.dimensions, score.bytes_per_row, score.size, score.promised_distortion) == (3, 12, 3 / 64, math.inf)
    for accuracy, ids in ((score.accuracy, found[:, :5]), (score.full_accuracy, truth)):
        voted = (LABELS[trial.stored_rows][ids] == "up").sum(axis=1) > 2
        assert accuracy == pytest.approx((voted == (LABELS[trial.query_rows] == "up")).mean())
    assert trial.score(decomposition.PCA(3)).recall == pytest.approx(score.recall, abs=0.01)
    assert "neighbours kept" in str(score)


def test_other_kinds_of_reducer_and_label():
    wide = RANDOM.normal(size=(200, 600))
    score = reduce.evaluate(reduce.GaussianRandomProjection(300), wide)
    assert score.distortion < score.promised_distortion == bounds.jl_epsilon(40, 300)
    bits = reduce.evaluate(reduce.HyperplaneBits(512), ROWS)
    assert (bits.bytes_per_row, bits.distortion, bits.accuracy) == (64, None, None) and bits.reranked_recall > 0.9
    half = reduce.evaluate(reduce.Sample(0.5), ROWS)
    assert half.size == 0.5 and half.recall == pytest.approx(0.5, abs=0.05)
    assert reduce.evaluate(reduce.Classes(), ROWS, LABELS, model=LogisticRegression()).accuracy > 0.95
    amounts = reduce.evaluate(reduce.PCA(2), ROWS, ROWS @ BASIS[3], metric="euclidean")
    assert amounts.accuracy < 0.1 and amounts.full_accuracy > 0.7


def test_ties_with_the_last_neighbour_count():
    rows = np.column_stack([np.repeat(np.arange(5.0), 60), np.zeros(300)])
    assert reduce.evaluate(reduce.Sample(0.6), rows, metric="euclidean").recall == 1


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_the_choice_is_the_smallest_and_holds_on_unseen_queries(metric):
    trial = reduce.Trial(ROWS, metric=metric)
    choice = reduce.choose(trial, 0.9)
    smaller = trial.score(choice.reducer.truncated(choice.score.dimensions - 1), refit=False)
    assert smaller.recall < 0.9 <= choice.score.recall and choice.score.size < 0.4
    found = nearbound.Index(ROWS, metric, reduce=choice).search(UNSEEN).ids
    assert overlap(found, nearest(UNSEEN, ROWS, metric, 10)) > 0.88
    assert choice.tenth.size < 0.1 and not choice.tenth_is_enough and "keeps less than 80%" in str(choice)
    reranked = reduce.choose(trial, 0.9, rerank=True)
    assert reranked.score.size < 0.1 and reranked.score.reranked_recall >= 0.9 and reranked.tenth_is_enough


def test_when_nothing_smaller_is_enough():
    rows = RANDOM.normal(size=(400, 6)).astype(np.float32)
    choice = reduce.choose(rows, 0.99, rows=100)
    assert (choice.transform(rows) == rows).all()
    assert "No reducer" in str(choice) and "among 100 of 400 rows" in str(choice)


@pytest.mark.parametrize("metric", ["cosine", "jaccard"])
def test_sparse_rows(metric):
    topics = RANDOM.random((40, 3000)) < 0.05
    rows = sparse.csr_array(np.repeat(topics, 10, axis=0) & (RANDOM.random((400, 3000)) < 0.8), dtype=np.float32)
    choice = reduce.choose(rows, 0.9, metric=metric, k=5, rerank=True, candidates=12)
    assert choice.score.size < 0.1 and choice.score.reranked_recall >= 0.9


def test_errors():
    spoiled = ROWS.copy()
    spoiled[731, 5] = np.nan
    for call, message in (
        (lambda: reduce.choose(ROWS, 90), "keep must be above 0 and at most 1"),
        (lambda: reduce.choose(ROWS[:8]), "needs more rows"),
        (lambda: reduce.choose(spoiled), "Row 731 of vectors has nan"),
        (lambda: reduce.evaluate(reduce.Classes(), ROWS), "Give it a label"),
        (lambda: reduce.evaluate(reduce.PCA(2), ROWS, queries=ROWS[:, 1:]), "63 dimensions"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_a_fitted_reducer_is_scored_only_on_its_own_columns():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 6)) * [9, 9, 1e-3, 1e-3, 0, 0]).add_prefix("c")
    pca = reduce.PCA(2).fit(frame)
    with warnings.catch_warnings(action="error"):
        assert reduce.evaluate(pca, frame, refit=False, metric="euclidean").recall > 0.99
    with pytest.raises(ValueError, match="in that order"):
        reduce.evaluate(pca, frame.iloc[:, ::-1], refit=False)


@pytest.mark.parametrize("method", [reduce.SelectByTarget(), reduce.Clusters(), reduce.NMF(max_iter=2)], ids=repr)
@pytest.mark.filterwarnings("ignore:Maximum number of iterations")
def test_choose_tries_no_more_components_than_the_data_has(method):
    rows = np.pad(np.random.default_rng(0).random((20, 30)), ((0, 0), (0, 70)))  # few rows, and constant columns
    choice = reduce.choose(rows, 1.0, np.arange(20) % 2, methods=[method], k=3)
    assert choice.score.recall == 1 and max(score.dimensions for score in choice.tried) <= 30
