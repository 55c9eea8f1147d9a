"""Answers from a fitted model, against plain NumPy."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from logs import clubs, skewed
from numpy.testing import assert_allclose, assert_array_equal

import nearbound
from nearbound import Recommender
from nearbound.files.errors import BadFile
from nearbound.recommend import hold_out

LOGS = {"few items": clubs(), "many items": skewed()}


@pytest.fixture(scope="module", params=LOGS)
def fitted(request):
    """A model, and which of its items each user has seen."""
    users, items = LOGS[request.param]
    model = Recommender(iterations=4, popularity=0).fit(
        users, items, item_metadata={"id": range(900), "shelf": np.arange(900) % 7}
    )
    assert (model._model.ranker._scan is None) == (request.param == "few items")
    seen = np.zeros((len(model.users), len(model.items)), bool)
    seen[model.users.searchsorted(users), model.items.searchsorted(items)] = True
    return model, seen


@pytest.mark.every_path
@pytest.mark.parametrize("k", [1, 10, 100, 5000])
@pytest.mark.parametrize(
    ("filters", "passes"),
    [
        ({}, lambda items: items >= 0),
        ({"where": {"shelf": 2}, "exclude": [9, 10**6]}, lambda items: (items % 7 == 2) & (items != 9)),
        ({"only": [0, 1, 2, 3]}, lambda items: items < 4),
        ({"where": {"shelf": 99}}, lambda items: items < 0),
    ],
)
def test_every_way_of_asking_gives_the_best_unseen_items(fitted, k, filters, passes):
    model, seen = fitted
    scores = model.user_vectors.astype(float) @ model.item_vectors.astype(float).T
    batch, table = model.recommend(k=k, **filters), model.recommend_table(k=k, **filters)
    assert isinstance(batch, list) and len(batch) == len(scores)
    for row, found in enumerate(batch):
        allowed, rows = ~seen[row] & passes(model.items), model.items.searchsorted(found.ids)
        assert allowed[rows].all() and len(set(rows)) == len(rows)
        assert_allclose(found.similarities, scores[row, rows], atol=1e-12)
        assert_allclose(found.similarities, np.sort(scores[row, allowed])[::-1][:k], atol=1e-12)
    for row, found in zip([5, 0, 5], model.recommend(model.users[[5, 0, 5]], k, **filters), strict=True):
        assert_array_equal(found.ids, batch[row].ids)
        assert_array_equal(model.recommend(model.users[row], k, **filters).ids, found.ids)
        assert found.metadata["shelf"].to_pylist() == (found.ids % 7).tolist()
    assert_array_equal(table["item"], np.concatenate([found.ids for found in batch]))
    assert_array_equal(table["user"], np.repeat(model.users, [len(found.ids) for found in batch]))


def test_similar_is_by_cosine_and_takes_filters(fitted):
    model, _ = fitted
    units = model.item_vectors / np.linalg.norm(model.item_vectors.astype(float), axis=1, keepdims=True)
    others = (model.items % 7 == 2) & (model.items != 2)
    found = model.similar(2, 5, where={"shelf": 2})
    assert_allclose(found.similarities, np.sort(units[others] @ units[2])[::-1][:5], atol=1e-9)
    for k in (4, 5000):
        batch = model.similar([2, 3, 2], k)
        assert batch.ids.shape == (3, min(k, len(units) - 1))
        assert_array_equal([model.similar(item, k).ids for item in (2, 3, 2)], batch.ids)


@pytest.mark.parametrize("method", ["als", "item2vec"])
def test_a_history_is_treated_as_a_user_and_explanations_add_up(method):
    users, items = clubs()
    model = Recommender(method, iterations=60).fit(users, items)
    own, known = items[:8].tolist(), model.recommend(0, 60)
    for history in (own, set(own), iter(own), dict.fromkeys(own, 1), [*own, 999], np.array(own)):
        found = model.recommend(history=history, k=60)
        assert_allclose(found.similarities, known.similarities, atol=2e-3)
        assert not set(found.ids) & set(own)
    batch = model.recommend(history=[own, [], [1]], k=60)
    assert [len(found.ids) for found in batch] == [52, 60, 59]
    reasons = model.explain(None, batch[0].ids[0], 99, history=own)
    assert sorted(reasons.ids) == sorted(own) and (np.diff(reasons.similarities) <= 0).all()
    assert_array_equal(model.explain(0, batch[0].ids[0]).ids, reasons.ids[:3])


def test_an_empty_history_gets_popular_items():
    users, items = skewed()
    likes = np.bincount(np.unique([users, items], axis=1)[1])
    assert likes[Recommender().fit(users, items).recommend(history=[], k=5).ids].min() >= np.sort(likes)[-15]


def test_a_user_who_has_seen_everything_gets_nothing():
    model = Recommender().fit([1, 1, 2], ["a", "b", "a"])
    assert model.recommend(1).ids.shape == (0,)
    assert [found.ids.tolist() for found in model.recommend()] == [[], ["b"]]
    assert model.recommend([]) == [] and len(model.recommend_table([])) == 0


def test_evaluation_matches_a_plain_count(fitted):
    model, seen = fitted
    random = np.random.default_rng(1)
    users, items = random.integers(-5, 100, 2000), random.integers(len(model.items) + 20, size=2000)
    found, popularity, lines = model.evaluate(users, items, k=5), seen.sum(axis=0), []
    for row, user in enumerate(model.users):
        if wanted := set(items[users == user]) - set(model.items[seen[row]]):
            popular = [model.items[n] for n in np.argsort(-popularity, kind="stable") if not seen[row, n]]
            gains = 1 / np.log2(np.arange(2, 7))
            hits = np.isin([model.recommend(user, 5).ids, popular[:5]], list(wanted))
            lines.append(np.ravel([(h.sum() / len(wanted), h @ gains / gains[: len(wanted)].sum()) for h in hits]))
    assert_allclose(found, [*np.mean(lines, axis=0), 5, len(lines)])
    with pytest.raises(ValueError, match="nothing to score"):
        model.evaluate([-1], [0])


def test_hold_out_takes_each_users_latest_and_keeps_repeats_together():
    users, items, times = list("aaaaaab"), [1, 2, 3, 4, 5, 2, 1], [1, 9, 3, 4, 5, 10, 1]
    assert np.flatnonzero(hold_out(users, items, times)).tolist() == [1, 5]
    assert not hold_out(users, items, share=0.99)[-1]
    users, items = clubs(each=10)
    assert (np.bincount(users[hold_out(users, items)]) == 2).all()
    assert (hold_out(users, items) != hold_out(users, items, seed=1)).any()


def test_metadata_can_be_replaced():
    model = Recommender().fit(*clubs())
    before = model.recommend(0).ids
    model.set_item_metadata({item: {"sold_out": item == before[0]} for item in range(60)})
    assert_array_equal(model.recommend(0, 9, where={"sold_out": False}).ids, before[1:])


@pytest.mark.parametrize("method", ["als", "item2vec"])
def test_saving_and_pickling_keep_every_answer(method, tmp_path):
    users, items = skewed()
    names, stars = np.char.add("사용자", users.astype(str)), np.random.default_rng(0).integers(2, 6, len(users))
    model = Recommender(method, iterations=2).fit(names, items, stars, item_metadata={"id": [1, 2], "tag": ["x", "y"]})
    model.save(path := tmp_path / "model.nearbound")
    for copy in (nearbound.load(path), pickle.loads(pickle.dumps(model))):
        assert copy.describe() == model.describe() and copy.recommend_table() == model.recommend_table()
        assert copy.similar().to_table() == model.similar().to_table()
        assert copy.recommend(history={1: 5, 2: 1}).to_table() == model.recommend(history={1: 5, 2: 1}).to_table()
    data = bytearray(path.read_bytes())
    data[data.index(model._model.seen.items.tobytes()) + 40] ^= 1
    (tmp_path / "damaged").write_bytes(data)
    with pytest.raises(BadFile, match="damaged"):
        nearbound.load(tmp_path / "damaged").recommend()
    assert "not fitted" in repr(pickle.loads(pickle.dumps(Recommender())))


@pytest.mark.parametrize("method", ["als", "item2vec"])
def test_files_of_the_first_version_still_open(method):
    """Made by Recommender(method, 4).fit(*clubs(12, 9, 3, 2)), with the items named and in metadata."""
    model = nearbound.load(Path(__file__).parent / f"{method}-1.nearbound", verify=True)
    assert model.describe()["method"] == method
    assert sorted(model.similar("item0", 2).ids) == ["item3", "item6"]
    assert model.recommend(1, 1).metadata["club"].to_pylist() == [1]
    assert model.recommend(history=["item2", "item5"], k=1).ids.tolist() == ["item8"]
