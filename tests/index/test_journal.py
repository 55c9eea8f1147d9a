"""Runs of small changes with no read between them, which an index notes down and makes together."""

import contextlib
import threading
from copy import deepcopy

import numpy as np
import pytest
from oracle import assert_identical
from samples import embeddings

from nearbound import Index
from nearbound.index import changes

ROWS = embeddings(1500, 8).astype(np.float32)
RECORDS = [{}, {"n": 1, "text": "é"}, {"x": 0.5, "flag": True, "n": None}, {"x": float("inf"), "n": -(2**63)}]
RECORDS += [{"tags": []}, {"tags": ["a", "b"]}]


def contents(index):
    vectors, metadata = index.get(index.ids)
    return index.ids.tolist(), vectors.dtype, vectors.tobytes(), metadata


def noting(ids=None, metric="cosine"):
    """An index of 52 rows, the last of which is in its journal."""
    index = Index(
        ROWS[:50], metric, ids and ids[:50], [{"n": 1, "text": "a", "x": 1.5, "flag": False, "tags": ["a"]}] * 50
    )
    for row in (50, 51):
        index.add(ROWS[row], ids and ids[row])
    return index


@pytest.mark.parametrize("name", [int, lambda n: -3 * n, str], ids=["counting", "scattered", "strings"])
def test_a_run_of_changes_equals_a_dictionary_and_makes_few_snapshots(name, monkeypatch):
    random, made, added = np.random.default_rng(0), [], changes.added
    index, fresh = noting(list(map(name, range(52)))), iter(range(52, 10**6))
    vectors, table = index.get(index.ids)
    rows = dict(zip(index.ids.tolist(), zip(vectors, table.to_pylist(), strict=True), strict=True))
    monkeypatch.setattr(changes, "added", lambda *given, **more: made.append(1) or added(*given, **more))
    for _ in range(600):
        count, action = random.choice([1, 1, 3]), random.choice(["add", "upsert", "remove"])
        ids = [list(rows)[n] for n in random.permutation(len(rows))[:count]]
        if action == "remove":
            assert index.remove(ids + ids[:1]) == len([rows.pop(id) for id in ids])
            continue
        ids = [name(next(fresh)) for _ in range(count)] if action == "add" else [*ids[1:], name(next(fresh))]
        vectors, records = random.choice(ROWS, len(ids)), list(map(deepcopy, random.choice(RECORDS, len(ids))))
        given = (vectors[0], ids[0], records[0]) if len(ids) == 1 else (vectors, ids, records)
        assert getattr(index, action)(*given).tolist() == ids
        for id, vector, record in zip(ids, vectors.copy(), records, strict=True):
            rows.pop(id, None)
            rows[id] = vector, dict.fromkeys(table.column_names) | deepcopy(record)
            record.setdefault("tags", []).append("later")
        vectors[:] = 0  # the index has its own copy of both

    assert len(made) < 20
    vectors, table = index.get(index.ids)
    assert index.ids.tolist() == list(rows) and table.to_pylist() == [record for _, record in rows.values()]
    np.testing.assert_array_equal(vectors, [vector for vector, _ in rows.values()], strict=True)
    assert_identical(index.search(ROWS[:9]), Index(vectors, ids=list(rows)).search(ROWS[:9]))


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda index: index.add(ROWS[0], 51), "51 is already"),
        (lambda index: index.add(ROWS[:2], [3, 4]), "3 is already"),
        (lambda index: index.add(ROWS[:2], [60, 60]), "60 is given twice"),
        (lambda index: index.add(ROWS[:2], [60]), "2 vectors but 1 ids"),
        (lambda index: index.add(ROWS[0], "a"), "are integers"),
        (lambda index: index.add(ROWS[0], True), "item 0 is True"),
        (lambda index: index.add(ROWS[0], 2**63), "does not fit"),
        (lambda index: index.add(ROWS[0, :7]), "7 dimensions"),
        (lambda index: index.add(ROWS[0] * np.float32("nan")), "Row 0 of vectors has nan"),
        (lambda index: index.add(ROWS[:2] * np.float32([[1], [np.inf]])), "Row 1 of vectors has -?inf"),
        (lambda index: index.add(ROWS[0], None, {"n": 2**64}), "'n' must hold"),
        (lambda index: index.add(ROWS[0], None, {"n": True}), "'n' holds int64"),
        (lambda index: index.add(ROWS[0], None, {"text": "\ud800"}), "'text' must hold"),
        (lambda index: index.add(ROWS[0], None, {"tags": [1]}), "'tags' holds"),
        (lambda index: index.add(ROWS[:2], None, [{}]), "2 vectors but 1 rows"),
        (lambda index: index.remove([51, 52]), "52 is not in"),
        (lambda index: index.remove("a"), "are integers"),
    ],
)
def test_a_refused_change_fails_at_once_and_spares_those_before_it(change, message):
    index = noting()
    with pytest.raises((TypeError, ValueError), match=message):
        change(index)
    assert contents(index) == contents(noting())


@pytest.mark.parametrize("size", [1e-70, 1e70])
def test_float64_rows_keep_their_limits(size):
    index = Index(ROWS[:5].astype(np.float64))
    for rows in (np.zeros(8), ROWS[5], ROWS[6].tolist()):
        index.add(rows)
    for rows in (np.full(8, size), np.full((2, 8), [[1], [size]])):
        with pytest.raises(ValueError, match=f"Row {rows.ndim - 1} of vectors"):
            index.add(rows)
    assert index.get(index.ids).vectors.tolist() == [*ROWS[:5].tolist(), [0] * 8, *ROWS[5:7].tolist()]


def test_wider_rows_and_new_columns_are_kept_exactly():
    index = noting()
    index.add(np.full(8, 0.1), None, {"n": 0.5, "new": "a"})
    vectors, table = index.get([51, 52])
    assert vectors.tolist() == [ROWS[51].tolist(), [0.1] * 8]
    assert table.select(["n", "new"]).to_pydict() == {"n": [None, 0.5], "new": [None, "a"]}


def test_an_id_that_came_and_went_unseen_is_not_given_again():
    index = noting()
    index.add(ROWS[0], 70)
    index.remove(70)
    assert 70 not in index and index.add(ROWS[0]).tolist() == [71]


def test_a_reader_sees_every_finished_change_while_a_writer_holds_the_lock():
    index, seen = noting(), []
    with index._upkeep._lock():
        (reader := threading.Thread(target=lambda: seen.append(index.search(ROWS[51], 1).ids.item()))).start()
        reader.join(200)
    assert seen == [51] and index.add(ROWS[52]).tolist() == [52] and len(index) == 53


@pytest.mark.parametrize("between", [len, lambda index: index.remove([]), lambda index: index.add(ROWS[0], 0)])
def test_reads_and_failures_between_changes_leave_few_segments(between):
    index = Index(ROWS[:1200], "euclidean")
    for row in range(1200, 1500):
        assert index.add(ROWS[row]) == row
        with contextlib.suppress(ValueError):
            between(index)
    assert len(index._state.segments) <= 3
