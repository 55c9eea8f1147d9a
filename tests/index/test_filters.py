"""Ids, metadata containers and filters."""

import operator
import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from decimal import Decimal
from types import MappingProxyType

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from oracle import Truth
from samples import embeddings

from nearbound import Index
from nearbound.index import filters

LINE = np.arange(5.0)[:, None]
COLUMNS = {
    "lang": ["ko", "en", "ko", None, "ja"],
    "year": [2019, 2020, 2021, 2022, 2020],
    "tags": [["a"], ["a", "b"], [], None, ["c"]],
    "day": [date(2020, 1, n) for n in range(1, 6)],
    "time": [datetime(2020, 1, n) for n in range(1, 6)],
    "new": [True, False, True, False, None],
    "price": [Decimal(n) / 2 for n in range(5)],
}


def matching(index, where=None, **choice):
    return sorted(index.search([0], 1000, where=where, **choice).ids.tolist())


def on_a_line(metadata, count=5):
    return Index(np.arange(count)[:, None], "euclidean", metadata=metadata)


@pytest.mark.parametrize(
    "where, expected",
    [
        ({}, [0, 1, 2, 3, 4]),
        ({"lang": "ko", "year": [2020, 2021]}, [2]),
        ({"lang": ["ja", None]}, [3, 4]),
        ({"lang": []}, []),
        ({"year": np.array([2019, 2022])}, [0, 3]),
        ({"year": range(2021, 2030)}, [2, 3]),
        ({"year": pa.array([2019])}, [0]),
        ({"year": ["2019", 2022]}, [0, 3]),
        ({"tags": "a"}, [0, 1]),
        ({"tags": {"b", "c"}}, [1, 4]),
        ({"tags": None}, [3]),
        ({"new": True}, [0, 2]),
        ({"new": 0}, [1, 3]),
        ({"new": "true"}, [0, 2]),
        ({"price": [0.5, 2]}, [1, 4]),
        ({"price": "1.5"}, [3]),
        ({"day": [date(2020, 1, 2), date(2020, 1, 3)]}, [1, 2]),
        ({"day": np.datetime64("2020-01-02")}, [1]),
        ({"time": np.array(["2020-01-02", "2020-01-03"], "M8[ns]")}, [1, 2]),
        ({"time": [date(2020, 1, 2), date(2020, 1, 3)]}, [1, 2]),
        ({"day": [datetime(2020, 1, 2, 12), datetime(2020, 1, 3)]}, [2]),
        (("year", ">", 2021), [3]),
        ([("year", ">=", 2020), ("lang", "!=", "ko")], [1, 4]),
        ([("lang", "not in", ["ko", "en"])], [4]),
        ([("lang", "!=", None)], [0, 1, 2, 4]),
        ([("tags", "!=", "a")], [2, 4]),
        ([("day", ">", "2020-01-04")], [4]),
        ([("time", "<", pd.Timestamp("2020-01-02"))], [0]),
        ([("price", ">", 1.25)], [3, 4]),
        ([[("year", "=", 2019)], [("lang", "==", "ja")]], [0, 4]),
        ((pc.field("year") > 2019) & pc.starts_with(pc.field("lang"), "k"), [2]),
        (pc.field("lang").is_null(), [3]),
        (pc.field(1) == 2019, [0]),
    ],
)
def test_filter_forms(where, expected):
    index = on_a_line(COLUMNS)
    assert matching(index, where) == expected
    if not isinstance(where, dict) or where:
        assert index.remove(where=where) == len(expected)
        assert index.ids.tolist() == sorted(set(range(5)) - set(expected))


@pytest.mark.parametrize("dtype", ["i1", "u1", "i8", "u8", "f4", "f8"])
def test_numbers_compare_as_in_python_whatever_the_columns_type(dtype):
    ends = [-0.0, np.inf, np.nan, 2**30] if dtype[0] == "f" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    cells = np.array([0, 1, 2, 100, *ends], dtype)
    index, cells = on_a_line({"x": cells}, len(cells)), cells.tolist()
    tests = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq}
    for value in (0, True, -1, 1.5, 2.0, 1000, 10**8 + 1, 2**63 - 2, 2**64 - 1, 10**30, 1e300, -np.inf, np.nan):
        for sign, test in {**tests, "!=": operator.ne}.items():
            expected = [n for n, cell in enumerate(cells) if test(cell, value)]
            assert matching(index, [("x", sign, value)]) == expected, (sign, value)
        assert matching(index, {"x": [value, 100]}) == [n for n, cell in enumerate(cells) if cell in (value, 100)]


def test_text_without_a_zone_is_read_in_the_columns():
    index = on_a_line({"t": pd.to_datetime(["2020-01-01 08:00", "2020-01-01 10:00"]).tz_localize("Asia/Seoul")}, 2)
    assert matching(index, [("t", ">", "2020-01-01 09:00")]) == matching(index, {"t": "2020-01-01T01:00Z"}) == [1]


def test_decimals_never_become_floats():
    with pytest.raises(TypeError, match="'price' holds decimal"):
        on_a_line(COLUMNS).add([0], metadata={"price": 0.5})


def test_a_decimal_fraction_finds_the_float32_it_was_stored_as():
    assert matching(on_a_line({"x": np.float32([0.1, 0.2])}, 2), {"x": 0.1}) == [0]


@pytest.mark.parametrize(
    "where, message",
    [
        ({"yaer": 1}, "'yaer'.*lang, year, tags"),
        (pc.field("yaer") == 1, "yaer.*lang, year, tags"),
        ({"year": "soon"}, "'year' holds int64.*soon"),
        ({"lang": 1}, "'lang'.*quotes"),
        ({"time": [datetime(2020, 1, n, tzinfo=UTC) for n in (1, 2)]}, "'time'"),
        ({"time": [1, 2]}, "'time'"),
        ({"year": {"$gt": 1}}, "cannot be a dict"),
        ([("year", "~", 1)], "Unknown operator '~'"),
        ([("year", ">", [1, 2])], "needs one value"),
        ([("year", ">")], "where must be"),
        ("year > 1", "where must be"),
        (pc.field("year") + 1, "Cannot evaluate"),
    ],
)
def test_bad_filters_name_the_cause(where, message):
    with pytest.raises((TypeError, ValueError), match=message):
        matching(on_a_line(COLUMNS), where)


@pytest.mark.parametrize("where", [{}, [], [[]], [[], [("year", "=", 2019)]], MappingProxyType({})])
def test_an_empty_filter_removes_nothing(where):
    index = on_a_line(COLUMNS)
    with pytest.raises(ValueError, match="empty"):
        index.remove(where=where)
    assert len(index) == 5


CONTAINERS = {
    "dict": dict,
    "dicts": lambda columns: pa.table(columns).to_pylist(),
    "arrow": pa.table,
    "batch": pa.record_batch,
    "arrow dictionary": lambda columns: {**columns, "lang": pa.array(columns["lang"]).dictionary_encode()},
    "arrow runs": lambda columns: {**columns, "lang": pc.run_end_encode(pa.array(columns["lang"]))},
    "arrow view": lambda columns: {**columns, "tags": pa.array(columns["tags"], pa.list_view(pa.string()))},
    "pandas": lambda columns: pd.DataFrame(columns, index=[9, 8, 7, 6, 5]).astype({"lang": "category"}),
    "pandas records": lambda columns: pd.DataFrame(columns).to_dict("records"),
    "polars": lambda columns: pl.DataFrame(columns).cast({"lang": pl.Categorical}),
    "polars series": lambda columns: pl.DataFrame(columns).to_dict(),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_containers_give_the_same_metadata_and_mix(container):
    index = on_a_line(CONTAINERS[container](COLUMNS))
    index.add(LINE, metadata=COLUMNS)
    assert index.get(index.ids).metadata.to_pydict() == {name: cells * 2 for name, cells in COLUMNS.items()}
    assert matching(index, {"lang": "ko", "tags": "a"}) == [0, 5]


def test_columns_can_appear_and_widen_later():
    index = on_a_line(None, 2000)
    index.add([7], metadata={"n": 1, "tags": [], "note": None})
    assert matching(index, {"n": 1}) == [2000]
    index.add([7], metadata={"n": 1.5, "tags": ["x"], "note": "hello"})
    assert index.get([0, 2000, 2001]).metadata.to_pydict() == {
        "n": [None, 1, 1.5],
        "tags": [None, [], ["x"]],
        "note": [None, None, "hello"],
    }


def test_later_edits_to_inputs_and_outputs_change_nothing():
    vectors, ids, column = LINE.copy(), np.array([5, 3, 8, 1, 2]), np.arange(5)
    index = Index(metric="euclidean")
    for array in (index.add(vectors, ids, {"x": column}), vectors, ids, column):
        array[:] = 0
    for array in (index.ids, index.get([5, 3]).vectors, *(found := index.search([1], 2))):
        array[:] = 0
    assert index.search([1], 2).ids.tolist() == [3, 5] and found.metadata["x"].to_pylist() == [1, 0]


def test_a_result_keeps_the_metadata_of_its_moment():
    index = Index(LINE, "euclidean", list("abcde"), {"id": range(5)})
    found = index.search([[0], [4]], 1)
    index.remove(index.ids)
    for each in (found, pickle.loads(pickle.dumps(found))):
        assert each.to_table().to_pylist()[1] == {"query": 1, "rank": 1, "id": "e", "distance": 0, "metadata.id": 4}
    assert index.search([0]).to_table().shape == (0, 5)


def test_only_and_exclude_ignore_unknown_ids():
    index = on_a_line(COLUMNS)
    assert matching(index, only=[4, 1, 1, 99]) == [1, 4] and matching(index, only=[]) == []
    assert matching(index, exclude=pd.Series([0, 99])) == [1, 2, 3, 4]
    assert matching(index, {"year": 2020}, only={0, 1, 4}, exclude=4) == [1]
    with pytest.raises(TypeError, match="integers, but only holds '1'"):
        matching(index, only=["1"])


def test_a_repeated_filter_is_not_evaluated_again(monkeypatch):
    index, calls, evaluate = on_a_line({"n": np.arange(4000) % 20}, 4000), [], filters.matches
    monkeypatch.setattr(filters, "matches", lambda *given: calls.append(1) or evaluate(*given))

    def search_all(_=None):
        for n in range(1, 9):
            for where in ({"n": [n, 0]}, [("n", ">=", n)], pc.field("n") != n):
                index.search([0], 1, where=where)

    search_all()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(search_all, range(12)))
    index.remove(20)
    search_all()
    assert len(calls) == 24 and 20 not in matching(index, {"n": [1, 0]})


def test_long_lists_that_differ_only_in_the_middle_are_different_filters():
    index = on_a_line({"n": range(5)})
    for n in (1, 2):
        assert matching(index, pc.field("n").isin([*range(100, 200), n, *range(200, 300)])) == [n]


@pytest.fixture(scope="module", params=["auto", "graph", "forest"])
def clustered(request):
    rows, queries = np.split(embeddings(20_600, 24), [20_000])
    # Ranks along one axis, so that a range of them is a region, and the queries lie at the other end.
    places = {"region": np.argsort(np.argsort(rows[:, 0])), "random": np.random.default_rng(0).permutation(len(rows))}
    index = Index(rows, "euclidean", metadata=places, recall=0.95, method=request.param)
    return index, rows, queries[np.argsort(-queries[:, 0])[:200]], places


@pytest.mark.parametrize("column", ["region", "random"])
@pytest.mark.parametrize("count", [12, 200, 2000, 10_000, 18_000])
def test_recall_holds_under_a_filter_from_its_first_use_on(clustered, column, count):
    index, rows, queries, places = clustered
    allowed, where = np.flatnonzero(places[column] < count), [(column, "<", count)]
    truth = Truth(queries, rows[allowed], "euclidean")
    for _ in range(2):
        singles = np.array([list(index.search(query, where=where)) for query in queries])
        for ids, distances in (index.search(queries, where=where), singles.transpose(1, 0, 2)):
            assert np.isin(ids, allowed).all()
            assert truth.recall((np.searchsorted(allowed, ids), distances), 10) >= 0.94
        index.search(rows, where=where)  # enough use to repay every preparation
    assert index.search(queries[0], 20, where=where).ids.shape == (min(20, count),)


def test_a_filter_is_exact_before_and_after_it_gets_its_own_codes(monkeypatch):
    from nearbound.methods import subsets

    rows, queries, gathered, gather = embeddings(8000, 48), embeddings(100, 48, seed=1), [], subsets.gathered
    index, truth = Index(rows, metadata={"n": np.arange(8000) % 4}), Truth(queries, rows[::4], "cosine")
    monkeypatch.setattr(subsets, "gathered", lambda *given: gathered.append(turn) or gather(*given))
    for turn in range(12):  # noqa: B007
        ids, distances = index.search(queries, where={"n": 0})
        truth.check_nearest((ids // 4, distances), 10)
        assert not (ids % 4).any()
    assert len(gathered) == 1 and gathered[0] > 0
