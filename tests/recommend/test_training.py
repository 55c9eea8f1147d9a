"""The two methods: their mathematics, their quality and their determinism."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from logs import clubs, skewed
from numpy.testing import assert_allclose, assert_array_equal

from nearbound import Recommender
from nearbound.recommend import als, hold_out, item2vec, popularity
from nearbound.recommend.interactions import Lists
from nearbound.recommend.kernels import skipgram
from nearbound.recommend.kernels.factors import padded, parts_of

METHODS = pytest.mark.parametrize("method", ["als", "item2vec"])
MOVIELENS = Path(__file__).parents[3] / "shared" / "corpora" / "movielens_small_ratings.parquet"


@pytest.mark.every_path
@pytest.mark.parametrize("factors", [3, 64])
def test_als_reaches_the_solution_of_both_normal_equations(factors):
    users, items = clubs()
    counts = np.random.default_rng(0).choice([1, 20, 20, 300], len(users))
    model = Recommender("als", factors, 300, regularization=5, alpha=2).fit(users, items, counts)
    liked = np.zeros((120, 60))
    liked[users, items] = 1
    confidence = np.ones((120, 60))
    confidence[users, items] += 2 * np.log2(1 + counts / 20)

    def solved(others, confidence, liked):
        matrices = np.einsum("ui,if,ig->ufg", confidence, others, others, optimize=True) + 5 * np.eye(factors)
        return np.linalg.solve(matrices, ((confidence * liked) @ others)[..., None])[..., 0]

    x, y = model.user_vectors.astype(float), model.item_vectors.astype(float)
    assert np.abs(x).max() > 0.1
    assert_allclose(x, solved(y, confidence, liked), atol=2e-3)
    assert_allclose(y, solved(x, confidence.T, liked.T), atol=2e-3)
    found = model.recommend(history=items[:8], weights=counts[:8])
    assert_allclose(found.similarities, y[found.ids] @ solved(y, confidence, liked)[0], atol=1e-5)


@pytest.mark.every_path
def test_skip_gram_steps_match_float64():
    random = np.random.default_rng(0)
    centres, contexts = (padded(random.normal(0, 0.4, (6, 64))) for _ in range(2))
    pairs, noise = random.integers(6, size=(1, 40, 2), dtype=np.int32), np.empty((256, 5), np.int32)
    v, w = centres.astype(float), contexts.astype(float)
    weights = skipgram.Weights(parts_of(centres), (0,) * 5, centres, contexts)
    shards = skipgram.Shards(pairs, np.array([[0, 40, 40]]))
    skipgram.learn_bucket(weights, shards, 0, np.arange(6, dtype=np.int32), 0.02, np.uint64(1), noise)

    for (centre, context), negatives in zip(pairs[0], noise, strict=False):
        targets = [context, *(item for item in negatives if item not in (centre, context))]
        steps, before = (
            0.02 * ((np.arange(len(targets)) == 0) - 1 / (1 + np.exp(-w[targets] @ v[centre]))),
            v[centre].copy(),
        )
        for target, step in zip(targets, steps, strict=True):
            v[centre] += step * w[target]
            w[target] += step * before
    assert set(noise[:40].ravel()) == set(range(6))
    assert_allclose(centres, v, atol=2e-4)
    assert_allclose(contexts, w, atol=2e-4)


@METHODS
def test_it_finds_the_clubs(method):
    model = Recommender(method).fit(*clubs())
    assert (model.similar(k=5).ids % 3 == model.items[:, None] % 3).all()
    assert all((found.ids % 3 == user % 3).all() for user, found in enumerate(model.recommend(k=5)))
    assert (model.recommend(history=[1, 4], k=5).ids % 3 == 1).all()


def test_item2vec_follows_the_order_of_the_times():
    users, items = np.divmod(np.random.default_rng(0).permutation(50 * 40), 40)  # everyone has every item
    days = np.datetime64("2020-01-01") + items
    for times in (items, days, days.astype(str).tolist(), days.tolist()):
        model = Recommender("item2vec", iterations=50, window=3).fit(users, items, times=times)
        assert np.abs(model.similar(k=1).ids[:, 0] - model.items).max() <= 3
    model = Recommender("item2vec", iterations=50, window=3).fit(users, items)
    assert np.abs(model.similar(k=1).ids[:, 0] - model.items).mean() > 5


@METHODS
def test_neither_threads_nor_the_order_of_rows_change_the_model(method, monkeypatch):
    monkeypatch.setattr(als, "_WORK_IN_A_JOB", 2**16)
    monkeypatch.setattr(item2vec, "_PAIRS_IN_A_STRETCH", 2**17)
    users, items = skewed(5000, 2500, 60_000)
    order = np.random.default_rng(0).permutation(len(users))
    first, *others = (
        Recommender(method, iterations=2, threads=threads, seed=seed).fit(users[rows], items[rows]).item_vectors
        for threads, seed, rows in [(1, 0, slice(None)), (2, 0, order), (8, 0, slice(None)), (1, 1, slice(None))]
    )
    assert [np.array_equal(first, other) for other in others] == [True, True, False]


@METHODS
def test_popularity_counts_where_a_log_shows_no_tastes_and_only_there(method):
    random = np.random.default_rng(0)
    users, items = random.integers(1500, size=8000), (900 * random.random(8000) ** 3).astype(int)
    held, usual = hold_out(users, items), (als if method == "als" else item2vec).POPULARITY[0]
    tried, fixed = (Recommender(method, popularity=p).fit(users[~held], items[~held]) for p in (None, usual))
    found = tried.evaluate(users[held], items[held])
    assert found.ndcg > 0.95 * found.popular_ndcg > fixed.evaluate(users[held], items[held]).ndcg

    clubbed = Recommender(method).fit(users, 30 * random.integers(30, size=8000) + users % 30)
    assert np.mean(clubbed.recommend(history=[1, 31]).ids % 30 == 1) == 1


@METHODS
def test_a_score_is_its_explanation_plus_popularity(method):
    users, items = clubs()
    model = pickle.loads(pickle.dumps(Recommender(method, iterations=30, popularity=0.25).fit(users, items)))
    found = model.recommend(history=items[:8], k=1)
    shares = model.explain(None, found.ids[0], 99, history=items[:8]).similarities
    assert found.similarities[0] == pytest.approx(shares.sum() + 0.25 * np.log((items == found.ids[0]).sum()), abs=1e-4)
    assert_allclose(model.recommend(0, k=1).similarities, found.similarities, atol=0.01)


def test_item2vec_lists_rare_items_only_when_others_run_out():
    users, items = skewed(rows=6000)
    model = Recommender("item2vec", iterations=5).fit(users, items)
    likes = np.bincount(np.unique([users, items], axis=1)[1])
    found = model.similar()
    assert likes[found.ids].min() >= 5 and (found.ids != model.items[:, None]).all()
    assert_array_equal([model.similar(item).ids for item in model.items[:300]], found.ids[:300])
    rare = model.items[likes[model.items] < 5][:4]
    assert_array_equal(np.sort(model.similar(0, only=iter(rare)).ids), rare)
    assert 5 not in model.similar(model.items, exclude=[5]).ids


@METHODS
@pytest.mark.skipif(not MOVIELENS.exists(), reason="needs MovieLens")
def test_it_beats_most_popular_on_movielens(method):
    import pyarrow.parquet

    log = [column.to_numpy() for column in pyarrow.parquet.read_table(MOVIELENS).columns]
    held = hold_out(log[0], log[1], log[3])
    model = Recommender(method).fit(*(column[~held] for column in log))
    found = model.evaluate(*(column[held] for column in log[:3]))
    assert found.ndcg > 1.25 * found.popular_ndcg and found.recall > 1.25 * found.popular_recall


def test_the_trial_ranks_held_out_likes_as_a_full_sort_does():
    random, weights = np.random.default_rng(0), (0.0, 0.5, 2.0**20)
    tastes, items = (random.integers(-2, 3, (count, 4)).astype(np.float32) for count in (30, 1500))  # exact, with ties
    logs, draws = random.integers(0, 3, 1500).astype(float), random.random((30, 1500))

    def lists(mask):
        starts, rows = np.append(0, mask.sum(axis=1).cumsum()), mask.nonzero()[1].astype(np.int32)
        return Lists(starts, rows, np.ones(len(rows), np.float32), 1500)

    ranks = popularity._ranks(tastes, items, logs, weights, lists(draws < 0.3), lists(draws > 0.7), 2)
    for weight, found in zip(weights, ranks.T, strict=True):
        costs = np.where(draws < 0.3, np.inf, -(tastes @ items.T + weight * logs))
        true = costs.argsort(kind="stable").argsort()[draws > 0.7]
        assert_array_equal(found.clip(max=20), true.clip(max=20))
