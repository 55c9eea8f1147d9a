"""What a log may look like, and what its weights mean."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from logs import clubs
from numpy.testing import assert_array_equal

from nearbound import Recommender
from nearbound.recommend.interactions import merged

RANDOM = np.random.default_rng(0)


def min_rating(weights, **options):
    rows = np.arange(len(weights))
    return Recommender(iterations=1, **options).fit(rows // 10, rows % 10, weights).describe()["min_rating"]


@pytest.mark.parametrize("method", ["als", "item2vec"])
@pytest.mark.parametrize(("liked", "disliked"), [(5, 1), (4.5, 2), (9, 3), (1, -1), (1, 0), (40, -3)])
@pytest.mark.filterwarnings("ignore:The weights are taken as")
def test_a_low_rating_is_no_like(method, liked, disliked):
    """Everyone rates the next club's items low, and more of them than of their own. All hate item 999."""
    (users, items), (critics, panned) = clubs(), clubs(each=12, seed=1)
    panned = np.where(np.arange(len(panned)) % 12, (panned + 1) % 60, 999)
    weights = np.repeat([liked, disliked], [len(users), len(critics)])
    model = Recommender(method, iterations=15).fit(np.r_[users, critics], np.r_[items, panned], weights)
    assert_array_equal(model.item_vectors, Recommender(method, iterations=15).fit(users, items).item_vectors)
    assert not set(model.recommend(0, 100).ids) & set(panned[:12])
    assert_array_equal(
        model.recommend(history={0: liked, 1: disliked}).ids, model.recommend(history=[0], exclude=[1]).ids
    )
    with pytest.raises(KeyError, match="nobody there liked it"):
        model.similar(999)


@pytest.mark.parametrize(
    ("weights", "least"),
    [
        (RANDOM.choice(np.arange(1, 11) / 2, 500), 3.5),
        (RANDOM.choice([1, 2, 3, 4, 5], 500, p=[0.1, 0.35, 0.4, 0.1, 0.05]), 3.5),
        (RANDOM.choice([2, 3, 4], 500), 3.5),
        (RANDOM.binomial(10, 0.7, 500), 7),
        (RANDOM.geometric(0.1, 500), None),
        (RANDOM.geometric(0.7, 100).clip(max=5), None),
        (1 + RANDOM.poisson(2, 500).clip(max=9), None),
        (RANDOM.exponential(1, 500), None),
        (RANDOM.random(500), None),
        ([1, 1, 2, 1, 3, 1, 5], None),
        ([1] * 20, None),
        (pd.Series([1, 1, 2, 1, 3, 1, 5], name="rating"), 3.5),
        (pd.Series([-1, 2, 9, 10], name="Book-Rating"), 7),
        (pd.Series([-10, -2, 0.5, 10], name="rating"), 0.5),
        (pl.Series("stars", [20, 90]), 70),
        (pl.Series("play_count", [5, 4, 2, 5]), None),
    ],
)
def test_ratings_are_told_from_counts(weights, least):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert min_rating(weights) == least


def test_a_close_call_warns_and_the_caller_has_the_last_word():
    weights = RANDOM.choice([1, 2, 3, 4, 5], 500, p=[0.45, 0.25, 0.12, 0.1, 0.08])
    with pytest.warns(UserWarning, match="ratings out of 5") as caught:
        assert min_rating(weights) == 3.5
    assert caught[0].filename == __file__
    assert min_rating(weights, feedback="counts") is None
    assert min_rating(weights, min_rating=2) == 2


def test_counts_matter_but_their_unit_does_not():
    users, items = clubs()
    plays = RANDOM.geometric(0.05, len(users))
    model = Recommender().fit(users, items, plays)
    assert_array_equal(model.item_vectors, Recommender().fit(users, items, plays * 1024).item_vectors)
    assert model.recommend(history={0: 500, 1: 1}, k=1).ids[0] % 3 == 0
    assert model.recommend(history={0: 1, 1: 500}, k=1).ids[0] % 3 == 1


def test_the_latest_rating_stands():
    log = [1, 1, 2], ["a", "a", "b"], [5, 2, 5]
    assert Recommender().fit(*log).items.tolist() == ["b"]
    assert Recommender().fit(*log, times=["2021-01-01", "2020-01-01", "2020-01-01"]).items.tolist() == ["a", "b"]


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 4), min_size=1, max_size=30), st.booleans(), st.booleans())
def test_repeated_rows_merge_as_a_dict_would(rows, latest, timed):
    expected = {}
    for user, item, weight, _ in sorted(rows, key=lambda row: row[3] * timed):
        expected[user, item] = weight + (0 if latest else expected.get((user, item), 0))
    users, items, weights, times = np.array(rows).T
    found = merged(users, items, weights, times if timed else None, (4, 4), latest)
    pairs = zip(np.repeat(range(4), np.diff(found.starts)), found.items, strict=True)
    assert list(zip(pairs, found.weights, strict=True)) == sorted(expected.items())


@pytest.mark.parametrize("ids", [[3, 1, 2], [2**63 - 1, -(2**63), 0], ["007", "7", "서울"]])
@pytest.mark.parametrize("kind", [list, np.array, pd.Series, partial(pd.Series, dtype="category"), pl.Series, pa.array])
def test_any_ids_in_any_column(ids, kind):
    a, b, c = ids
    model = Recommender().fit(kind([a, a, b, c]), kind([a, b, a, c]), kind([1, 1, 1, 1]), kind([1, 2, 3, 4]))
    assert model.items.tolist() == model.users.tolist() == sorted(ids)
    assert model.recommend(b, 1).ids.tolist() == model.recommend(history=kind([a]), k=1).ids.tolist() == [b]
    assert model.recommend_table(kind([b]), 1).select(["user", "item"]).to_pylist() == [{"user": b, "item": b}]


def test_ids_may_be_floats_that_are_surely_whole():
    assert Recommender().fit(*np.array([[1, 10, 4.5], [2, 20, 5]]).T).items.tolist() == [10, 20]
    for odd in (np.array([1.5]), np.array([2.0**53]), np.array([2**24], np.float32)):
        with pytest.raises(TypeError, match="all integers or all strings"):
            Recommender().fit(odd, [1])


TITLES = {"movieId": [30, 99, 10], "title": ["C", "unrated", "A"]}


@pytest.mark.parametrize(
    "metadata",
    [
        TITLES,
        {"title": TITLES["title"], "id": ["30", "99", "10"]},
        {"key": TITLES["movieId"], "title": TITLES["title"]},
        {"id": [10, 11, 12], **TITLES},
        pd.DataFrame(TITLES),
        pd.DataFrame(TITLES).set_index("movieId"),
        pl.DataFrame(TITLES),
        pa.table(TITLES).to_pylist(),
        {30: {"title": "C"}, 10: {"title": "A"}},
    ],
)
def test_metadata_is_joined_by_id(metadata):
    found = Recommender().fit([1, 1, 1], [10, 20, 30], item_metadata=metadata).recommend(history=[])
    assert dict(zip(found.ids, found.metadata["title"].to_pylist(), strict=True)) == {10: "A", 20: None, 30: "C"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], []), "log is empty"),
        (([1, 2], [1]), "2 users but 1 items"),
        (([1, 2], [1, 2], [1]), "2 users but 1 weights"),
        (([1, 2], [1, 2], None, [1]), "2 users but 1 times"),
        (([1, None], [1, 2]), "item 1 is None"),
        ((pd.Series([1, None]), [1, 2]), "Item 1 of users is missing"),
        (([1, 2], [1, "b"]), "all integers or all strings"),
        (([1, 2], [1, 2], [1, np.nan]), "Item 1 of weights is nan"),
        (([1, 2], [1, 2], ["a", "b"]), "weights must hold real numbers"),
        (([1, 2], [1, 2], [0, -1]), "Nobody likes anything"),
        (([1, 2], [1, 2], None, [1, None]), "item 1 is missing"),
        (([1, 2], [1, 2], None, ["today", "later"]), "times must be"),
        (([1, 2], [1, 2], None, None, {"year": [1999, 2000]}), "No column of the items' metadata"),
        (([1, 2], [1, 2], None, None, {"id": [1, 1], "year": [1999, 2000]}), "given twice"),
    ],
)
def test_a_bad_log_is_refused_and_the_model_stays(arguments, message):
    model = Recommender().fit(["u"], ["a"])
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(*arguments)
    assert model.items.tolist() == ["a"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.recommend(9), "user 9 is not in the log"),
        (lambda model: model.recommend([1, 9]), "user 9 is not in the log"),
        (lambda model: model.recommend("1"), "users are integers"),
        (lambda model: model.similar("z"), "item 'z' has no vector"),
        (lambda model: model.recommend(history=[["a"], ["z"]]), "No item of history 1"),
        (lambda model: model.recommend(1, history=["a"]), "not both"),
        (lambda model: model.recommend(history=["a"], weights=[1, 2]), "shape of history"),
        (lambda model: model.recommend(1, k=0), "k must be at least 1"),
        (lambda model: Recommender().recommend(1), "Call fit first"),
        (lambda model: Recommender("svd"), "als, item2vec"),
        (lambda model: Recommender(factors=10**6), "at most 512"),
        (lambda model: Recommender(regularization=0), "regularization must be from"),
        (lambda model: Recommender(min_rating=4).fit([1], [1]), "no weights"),
    ],
)
def test_a_bad_call_names_the_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(Recommender().fit([1, 2], ["a", "b"]))
