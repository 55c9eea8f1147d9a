"""Adding, replacing and removing rows: errors, interruptions, threads, processes and recall."""

import copy
import inspect
import multiprocessing
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime

import numpy as np
import pandas as pd
import pytest
from oracle import Truth, assert_identical
from samples import embeddings

import nearbound
from nearbound import Index
from nearbound.index.ids import StringIds

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")

ROWS = embeddings(3000, 8)
TWO = ROWS[:2] + 1
NOON = datetime(2020, 1, 1, 12)


def described(count=3000, **settings):
    ids = [f"r{n}" for n in range(count)]
    return Index(ROWS[:count], "euclidean", ids, {"n": np.arange(count), "text": ids}, **settings)


def contents(index):
    vectors, metadata = index.get(index.ids)
    return index.ids.tolist(), vectors.dtype, vectors.tobytes(), metadata, index.search(TWO).ids.tolist()


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda index: index.add(TWO, ["new", "r7"]), "'r7' is already"),
        (lambda index: index.upsert(TWO, ["r7", "r7"]), "'r7' is given twice"),
        (lambda index: index.add(TWO, ["a"]), "2 vectors but 1 ids"),
        (lambda index: index.add(TWO, {"a", "b"}), "not a set"),
        (lambda index: index.add(TWO, pd.Series([1, None], dtype="Int64")), "Item 1 of ids is missing"),
        (lambda index: index.add(TWO, ["a", "b"], {"t": [date(2020, 1, 1), NOON]}), "'t'.*dates are mixed"),
        (lambda index: index.add(TWO, ["a", "b"], {"t": [NOON, NOON.replace(tzinfo=UTC)]}), "'t'.*with a zone"),
        (lambda index: index.add(TWO, ["a", "b"], {"t": ["a", b"b"]}), "'t'.*mixed with bytes"),
        (lambda index: index.add(TWO), "need ids"),
        (lambda index: index.add(TWO, [1, 2]), "are strings"),
        (lambda index: index.add(TWO, ["a", None]), "item 1 is None"),
        (lambda index: index.add(TWO[:, :7], ["a", "b"]), "7 dimensions.*8"),
        (lambda index: index.upsert(TWO * [[1], [np.nan]], ["r1", "r2"], {"new": [1, 2]}), "Row 1 .*nan"),
        (lambda index: index.upsert(TWO, ["r1", "r2"], {"n": [1]}), "2 vectors but 1 values.*'n'"),
        (lambda index: index.upsert(TWO, ["r1", "r2"], [{"n": 1}]), "2 vectors but 1 rows"),
        (lambda index: index.upsert(TWO, ["r1", "r2"], {"n": {1, 2}}), "'n' must list"),
        (lambda index: index.upsert(TWO, ["r1", "r2"], {"n": [1, "a"]}), "'n' must hold values of one type"),
        (lambda index: index.upsert(TWO, ["r1", "r2"], {"n": ["a", "b"]}), "'n' holds int64"),
        (lambda index: index.upsert(TWO, ["r1", "r2"], {"text": [b"a", b"b"]}), "'text' holds large_string"),
        (lambda index: index.remove(["r1", "gone"]), "'gone' is not in"),
        (lambda index: index.remove(where={"m": 1}), "'m'.*n, text"),
        (lambda index: index.remove(), "needs ids or where"),
        (lambda index: index.get("gone"), "'gone' is not in"),
    ],
)
def test_a_refused_change_names_the_cause_and_leaves_no_trace(change, message):
    index = described(50)
    before = contents(index)
    with pytest.raises((TypeError, ValueError), match=message):
        change(index)
    assert contents(index) == before


def test_a_refused_first_row_fixes_nothing():
    index = Index(metric="euclidean")
    with pytest.raises(ValueError):
        index.add([np.inf, 1], "a", {"x": 1})
    assert index.add([1, 2, 3]).tolist() == [0] and index.get(0).metadata is None


@pytest.mark.parametrize(
    "change",
    [
        lambda index: index.upsert(ROWS[:500] + 1, index.ids[:500], {"new": range(500)}),
        lambda index: index.remove(where=[("n", "<", 500)]),
    ],
    ids=["upsert", "remove"],
)
def test_ctrl_c_in_any_function_of_a_change_leaves_the_old_or_the_new(change):
    index, done, seen = described(), described(), set()
    change(done)
    before, after = contents(index), contents(done)

    def interrupt(frame, event, argument):
        closable = frame.f_code.co_flags & inspect.CO_GENERATOR  # Python ignores errors while it discards one
        if frame.f_globals["__name__"].startswith("nearbound") and frame.f_code not in seen and not closable:
            seen.add(frame.f_code)
            raise KeyboardInterrupt

    while (now := contents(index)) == before:
        tracer = sys.gettrace()
        sys.settrace(interrupt)
        try:
            change(index)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
    assert now == after and len(seen) > 30


def test_automatic_ids_only_count_up(tmp_path):
    index = Index(TWO, "euclidean", ids=[40, -7])
    index.remove([40, -7])
    index.compact()
    index.save(tmp_path / "a")
    index = nearbound.load(tmp_path / "a")
    assert index.add(TWO).tolist() == [41, 42] and 41 in index and 40 not in index and "41" not in index
    index.add(TWO, [2**63 - 1, -(2**63)])
    with pytest.raises(ValueError, match="Automatic ids would pass"):
        index.add(TWO)


def test_types_widen_exactly():
    index, rows = Index(metric="euclidean"), []
    for count, value in ((20_000, 255), (2000, -128), (1, 0.5), (1, 1 + 2**-20), (1, 0.1)):
        index.add(np.full((count, 2), value))
        rows += [[value, value]] * count
    for _ in range(2):
        assert index.get(index.ids).vectors.tolist() == rows
        assert index.similar([0, 20_000], 1).ids.tolist() == [[1], [20_001]]
        index.compact()


def test_a_copy_is_dropped_by_id_and_not_by_position():
    index = Index(np.zeros((20, 2)), "euclidean")
    assert index.similar([1, 19], 3).ids.tolist() == [[0, 2, 3], [0, 1, 2]]


def test_adding_and_removing_over_and_over_stays_bounded(tmp_path):
    index = Index(ROWS, "euclidean")
    fresh = index.nbytes
    for _ in range(100):
        ids = index.add(ROWS[:300] + 100)
        assert index.search(ROWS[5] + 100, 1).ids == ids[5] and index.nbytes < 1.5 * fresh
        index.remove(ids)
    assert index.search(ROWS[5] + 100, 1).ids < len(ROWS)


def test_the_rows_left_when_the_oldest_all_go_are_built_like_fresh_ones():
    rows, settings = embeddings(2200, 8), {"metric": "euclidean", "recall": 0.9, "method": "partitions"}
    index = Index(rows[:2000], **settings)
    index.add(rows[2000:])
    index.search(rows[0])
    index.remove(range(2000))
    assert index.describe()["built"] == Index(rows[2000:], **settings).describe()["built"]


def recall_of(index, queries):
    ids = index.ids
    truth = Truth(queries, index.get(ids).vectors, "euclidean")
    singles = np.array([list(index.search(query)) for query in queries]).transpose(1, 0, 2)
    return min(truth.recall((np.searchsorted(ids, i), d), 10) for i, d in (index.search(queries), singles))


@pytest.mark.parametrize("method", ["partitions", "graph", "forest"])
def test_recall_holds_through_churn(method):
    queries, first, *rounds = np.split(embeddings(20_300, 24), [300, *range(10_300, 20_300, 500)])
    index, random = Index(first, "euclidean", recall=0.9, method=method), np.random.default_rng(0)
    for number, rows in enumerate(rounds):
        index.remove(gone := random.choice(index.ids, len(rows), replace=False))
        index.add(rows)
        assert not np.isin(index.search(queries).ids, gone).any()
        assert number % 5 or recall_of(index, queries) >= 0.89
    assert (index.search(index.get(index.ids).vectors, 1).ids[:, 0] == index.ids).mean() > 0.995


@pytest.mark.parametrize("method", ["partitions", "graph", "forest"])
def test_recall_holds_after_growing_from_other_clusters(method):
    index = Index(embeddings(150, 24, seed=1) + 5, "euclidean", recall=0.9, method=method)
    queries, rows = np.split(embeddings(15_300, 24), [300])
    for part in np.split(rows, 20):
        index.add(part)
    assert recall_of(index, queries) >= 0.89 and method in index.describe()["built"]


def test_readers_see_each_change_whole_or_not_at_all():
    index, stop = Index(ROWS + 1000, "euclidean", metadata={"round": np.full(len(ROWS), -1)}), threading.Event()

    def write(number):
        index.upsert(np.full((40, 8), number % 50 + 0.5), range(40), {"round": [number] * 40})

    def read(query, where):
        latest = 0
        while not stop.is_set():
            found = index.search(query, 40, where=where)
            (number,) = set(found.metadata["round"].to_pylist())
            assert number >= latest and (found.ids == np.arange(40)).all()
            np.testing.assert_allclose(found.distances, (number % 50 + 0.5) * 8**0.5)
            latest = number

    write(0)
    with ThreadPoolExecutor(6) as pool:
        choices = [(shape, where) for shape in (8, (2, 8)) for where in (None, [("round", ">=", 0)])]
        readers = [pool.submit(read, np.zeros(shape), where) for shape, where in choices]
        try:
            adder = pool.submit(lambda: [index.add(ROWS[n] + 1000, 5000 + n) for n in range(30)])
            for number in range(1, 30):
                write(number)
            adder.result()
        finally:
            stop.set()
        for reader in readers:
            reader.result()
    assert len(index) == len(ROWS) + 30


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda index: pickle.loads(pickle.dumps(index))])
def test_copies_are_independent(duplicate, tmp_path):
    described().save(tmp_path / "a")
    for index in (described(), nearbound.load(tmp_path / "a")):
        index.remove("r0")
        twin = duplicate(index)
        assert contents(twin) == contents(index)
        twin.remove("r1")
        twin.notes["mine"] = 1
        assert "r1" in index and not index.notes


def search_and_change(index, expected):
    assert_identical(index.search(ROWS, where=[("n", ">", 1000)], threads=2), expected)
    index.remove("r5")
    assert "r5" not in index


def succeeds_in_a_child(way, *arguments):
    if way not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this system cannot {way}")
    child = multiprocessing.get_context(way).Process(target=search_and_change, args=arguments)
    child.start()
    child.join(200)
    child.kill()
    return child.exitcode == 0


@pytest.mark.parametrize("way", [pytest.param("fork", marks=needs_fork), "spawn"])
def test_child_processes(way):
    index = described()
    assert succeeds_in_a_child(way, index, index.search(ROWS, where=[("n", ">", 1000)], threads=2))


@needs_fork
def test_a_fork_in_the_middle_of_another_threads_change(monkeypatch):
    index, inside, resume, every_id = described(), threading.Event(), threading.Event(), StringIds._all
    expected = index.search(ROWS, where=[("n", ">", 1000)])

    def stalled(ids):
        if threading.current_thread() is writer:
            inside.set()
            resume.wait()
        return every_id(ids)

    monkeypatch.setattr(StringIds, "_all", stalled)
    (writer := threading.Thread(target=index.remove, args=["r9"])).start()
    try:
        assert inside.wait(60) and succeeds_in_a_child("fork", index, expected)
    finally:
        resume.set()
        writer.join()


@pytest.mark.parametrize("finish", ["search", "similar", "save"])
def test_filling_without_searching_builds_once(finish, monkeypatch, tmp_path):
    from nearbound.methods import planner

    rows, built, build = np.random.default_rng(0).normal(size=(6000, 8)), [], planner.build

    def counting(values, metric, recall, method, *rest, **options):
        built.extend([len(values)] * (method != "plain"))
        return build(values, metric, recall, method, *rest, **options)

    monkeypatch.setattr(planner, "build", counting)
    index = Index(rows[:100], "euclidean", recall=0.9)
    for part in np.array_split(rows[100:], 50):
        index.add(part)
    assert built == [100]

    {
        "search": lambda: index.search(rows[0]),
        "similar": lambda: index.similar(0),
        "save": lambda: index.save(tmp_path / "i"),
    }[finish]()

    assert built == [100, 6000] and index.describe()["built"][0] == "partitions"
    assert index.search(rows[::50], 1).ids.ravel().tolist() == list(range(0, 6000, 50))
    index.add(rows[:1000] + 9)  # now that it is in use, the change pays
    assert built == [100, 6000, 7000]


def test_an_index_without_memory_for_its_build_still_answers(monkeypatch):
    rows = np.random.default_rng(0).normal(size=(600, 8))
    index = Index(rows[:100], "euclidean")
    index.add(rows[100:])

    def no_memory(*arguments):
        raise MemoryError

    monkeypatch.setattr("nearbound.index.changes.caught_up", no_memory)
    assert index.search(rows[::100], 1).ids.ravel().tolist() == list(range(0, 600, 100))


def test_queries_inside_a_removed_cluster_do_not_search_for_all_of_it(monkeypatch):
    from nearbound.methods import batches

    rows = np.random.default_rng(0).normal(size=(20_000, 8))
    rows[:500] += 50
    index, asked, nearest = Index(rows, "euclidean"), [], batches.nearest
    index.remove(range(500))
    monkeypatch.setattr(batches, "nearest", lambda *given: asked.append(given[2]) or nearest(*given))

    ids, distances = index.search(rows[:5])

    Truth(rows[:5], rows[500:], "euclidean").check_nearest((ids - 500, distances), 10)
    assert len(asked) == 3 and max(asked) < 100


def test_integers_that_would_be_rounded_are_refused():
    with pytest.raises(ValueError, match="Row 1 of vectors has 9007199254740993"):
        Index(np.array([[1], [2**53 + 1]]), "euclidean")
