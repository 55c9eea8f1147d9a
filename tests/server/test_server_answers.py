"""A reply holds what the library returns, whatever else the server is doing."""

import asyncio
import datetime
import decimal
import threading
import time
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from samples import embeddings
from serving import ask, at_once, client_of, metric, strict

import nearbound
from nearbound.cli.app import run
from nearbound.index.searchers import steady
from nearbound.methods.tree.method import Tree
from nearbound.server import batcher
from nearbound.server.limits import Limits
from nearbound.server.served import Served

QUERIES = embeddings(30, 8, seed=1).astype(np.float64)


def same(answer, found):
    return answer["ids"] == found.ids.tolist() and answer["distances"] == found.distances.tolist()


def test_a_vector_gets_the_nearest_rows_of_a_brute_force(serve, index):
    answer = ask(serve(index), "/search", vector=QUERIES[0].tolist(), k=3, metadata=["year"])

    distances = np.linalg.norm(embeddings(200, 8) - QUERIES[0], axis=1)
    best = distances.argsort()[:3]
    assert answer["ids"] == [f"item-{n}" for n in best]
    assert answer["distances"] == pytest.approx(distances[best], rel=1e-12)
    assert answer["similarities"] == pytest.approx(1 / (1 + distances[best]), rel=1e-12)
    assert answer["metadata"] == [{"year": 2000 + n % 25} for n in best]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"k": 1000},
        {"where": {"lang": "ko"}},
        {"where": {"lang": None}},
        {"where": [["year", ">=", 2020], ["lang", "in", ["ko", "ja"]]]},
        {"where": [[["year", "<", 2001]], [["lang", "=", "en"]]]},
        {"where": {"year": 1900}},
        {"only": ["item-1", "item-2", "unknown"]},
        {"only": []},
        {"exclude": [f"item-{n}" for n in range(150)]},
    ],
)
def test_batches_and_filters_match_the_library(serve, index, options):
    client, ids = serve(index), ["item-1", "item-7", "item-7"]
    by_vector = ask(client, "/search", vectors=QUERIES.tolist(), metadata=True, **options)["results"]
    by_id = ask(client, "/similar", ids=ids, **options)["results"]

    for answer, query in zip(by_vector, QUERIES, strict=True):
        assert same(answer, found := index.search(query, **options))
        assert answer["metadata"] == found.metadata.to_pylist()
    assert all(same(answer, index.similar(id, **options)) for answer, id in zip(by_id, ids, strict=True))


def test_concurrent_requests_are_searched_as_one_batch(serve, index):
    client = serve(index)
    replies = at_once(client, [("/search", {"vector": query}) for query in QUERIES.tolist()])

    assert all(same(reply.json(), index.search(query)) for reply, query in zip(replies, QUERIES, strict=True))
    assert metric(client, "batch_queries_sum") == 31
    assert metric(client, "batch_queries_count") <= 4


def test_only_requests_like_those_that_were_quick_skip_the_search_thread(serve, index, monkeypatch):
    client, threads, search, clock = serve(index), [], Served.search, [0.0]

    def searched_at_once(microseconds, **body):
        def taking(*arguments):
            clock[0] += microseconds / 1e6
            threads.append(threading.current_thread().name)
            return search(*arguments)

        monkeypatch.setattr(Served, "search", taking)
        answer = ask(client, "/search", **body)
        assert same(answer.get("results", [answer])[0], index.search(QUERIES[0], body.get("k", 10)))
        return threads[-1] != "nearbound-search"

    monkeypatch.setattr(batcher, "time", SimpleNamespace(monotonic=time.monotonic, perf_counter=lambda: clock[0]))
    one = {"vector": QUERIES[0].tolist()}
    assert [searched_at_once(50, **one) for _ in range(4)] == [False, False, True, True]
    assert not searched_at_once(50, k=3, **one) and not searched_at_once(50, vectors=QUERIES.tolist())
    assert [searched_at_once(900, **one) for _ in range(3)] == [True, False, False]
    assert metric(client, "batch_queries_sum") == 38


def test_a_tree_is_grown_by_the_search_thread_however_quick_requests_have_been(serve, monkeypatch):
    growers, build = [], Tree.build
    monkeypatch.setattr(Tree, "build", lambda *given: growers.append(threading.current_thread().name) or build(*given))
    monkeypatch.setattr(batcher, "_QUICK_SECONDS", 1e9)
    rows = np.random.default_rng(0).normal(size=(20_000, 3)).astype(np.float32)
    client = serve(nearbound.Index(rows, "euclidean"))
    assert all(ask(client, "/search", vector=rows[n].tolist(), k=1)["ids"] == [n] for n in range(80))
    assert growers == ["nearbound-search"]


def test_quick_requests_that_come_together_are_still_batched(monkeypatch):
    monkeypatch.setattr(batcher, "_QUICK_SECONDS", 60)
    own = batcher.Batcher(Limits(), lambda size: None)

    def thread_of_each(queries):
        return [threading.current_thread().name] * len(queries)

    async def ask_together(count):
        return [
            name for (name,) in await asyncio.gather(*(own.answers(0, thread_of_each, [0], 1) for _ in range(count)))
        ]

    with own.running():
        threads = [asyncio.run(ask_together(count)) for count in (1, 1, 1, 3)]
    here, there = threading.current_thread().name, "nearbound-search"
    assert threads == [[there], [there], [here], [here, there, there]]


def test_requests_with_other_options_keep_their_own(serve, index):
    options = [{}, {"k": 2}, {"where": {"lang": "ko"}}, {"where": {"lang": "ja"}}, {"only": ["item-3", "item-4"]}] * 2
    asked = [(f"item-{n}", each) for n, each in enumerate(options)]
    replies = at_once(serve(index), [("/similar", {"id": id, **each}) for id, each in asked])

    assert all(same(reply.json(), index.similar(id, **each)) for reply, (id, each) in zip(replies, asked, strict=True))


def test_a_bad_request_fails_alone(serve, index):
    good = QUERIES[0].tolist()
    vectors = [("/search", {"vector": v}) for v in (good, [float("nan")] * 8, good, [1e300] * 8, [1, 2], good)]
    ids = [("/similar", {"id": id}) for id in ("item-1", "nobody", "item-1", 5, "item-1")]
    replies = at_once(serve(index), vectors + ids)

    assert [reply.status_code for reply in replies] == [200, 422, 200, 422, 422, 200, 200, 404, 200, 422, 200]
    assert all(same(replies[n].json(), index.search(good)) for n in (0, 2, 5))
    assert all(same(replies[n].json(), index.similar("item-1")) for n in (6, 8, 10))
    assert replies[1].json()["detail"].startswith("Row 0 of queries has nan")  # its own row, not the batch's


@pytest.fixture(scope="module")
def approximate():
    """The graph is cheaper for one of these queries, and the partitions for a batch."""
    random = np.random.default_rng(0)
    rows = (random.normal(size=(12_256, 24)) @ random.normal(size=(24, 256))).astype(np.float32)
    return nearbound.Index(rows[256:], metadata={"shelf": np.arange(12_000) % 10}, recall=0.8), rows[:256]


@pytest.mark.parametrize("where", [None, [["shelf", "!=", 0]], [["shelf", "<", 8]]], ids=["all", "most", "some"])
def test_an_approximate_answer_depends_neither_on_the_load_nor_on_earlier_requests(serve, approximate, where):
    index, queries = approximate
    client, bodies = serve(index), [{"vector": query, "where": where} for query in queries[:40].tolist()]
    alone = [ask(client, "/search", **body) for body in bodies]
    for _ in range(20):  # enough for the library to prepare all that it would for a filter
        batch = ask(client, "/search", vectors=queries.tolist(), where=where)["results"]

    assert batch[:40] == alone
    assert [reply.json() for reply in at_once(client, [("/search", body) for body in bodies])] == alone
    assert [ask(client, "/search", **body) for body in bodies] == alone


def test_the_library_alone_would_answer_differently(approximate):
    """Or the test above could not fail."""
    index, queries = approximate

    def varies(where):
        alone = [index.search(query, where=where).ids for query in queries[:40]]
        return any((index.search(queries, where=where).ids[:40] != alone).any() for _ in range(20))

    assert varies(None) and varies([("shelf", "<", 8)])
    with steady():
        assert not varies(None) and index.measure_recall(queries) < 1


def test_infinite_distances_and_odd_values_are_valid_json(serve):
    moment = pa.array([1_700_000_000_123_456_789] * 2, pa.timestamp("ns", "UTC"))
    metadata = pa.table(
        {
            "score": [float("nan"), float("-inf")],
            "scores": [[1.5, float("inf")], None],
            "bytes": [b"\xff\x00", b""],
            "price": [decimal.Decimal("1.10"), None],
            "day": [datetime.date(2020, 1, 31), None],
            "moment": moment,
            "nested": pa.StructArray.from_arrays([pa.ListArray.from_arrays([0, 1, 2], moment)], ["at"]),
            "took": pa.array([1, 2], pa.duration("ns")),
            "pairs": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
            '"\n': ["</script>\u2028", "서울"],
        }
    )
    client = serve(nearbound.Index([[1, 2], [0, 0]], "ts-ss", ["a\udc80", '"'], metadata))
    answer = ask(client, "/search", vector=[2, 4], metadata=True)

    assert answer["ids"] == ["a\udc80", '"'] and answer["distances"] == [pytest.approx(1.51536622), None]
    assert answer["metadata"][0] == {
        "score": None,
        "scores": [1.5, None],
        "bytes": "_wA=",
        "price": "1.10",
        "day": "2020-01-31",
        "moment": "2023-11-14 22:13:20.123456789Z",
        "nested": {"at": ["2023-11-14 22:13:20.123456789Z"]},
        "took": 1,
        "pairs": [["a", 1]],
        '"\n': "</script>\u2028",
    }
    assert strict(client.get("/info"))["columns"]["took"] == "duration[ns]"


def test_signatures_of_64_bits_are_not_rounded_by_their_batch(serve):
    rows = np.array([[2**63 + 1, 5], [2**63 + 2, 5]], np.uint64)
    bodies = [{"vector": rows[1].tolist()}, {"vector": [0.5, 5.0]}, {"vector": [-1, 5]}]
    replies = at_once(serve(nearbound.Index(rows, "hamming")), [("/search", body) for body in bodies])

    assert replies[0].json()["ids"] == [1, 0] and replies[0].json()["distances"] == [0, 0.5]


def test_queries_are_scaled_as_the_index_was(tmp_path, path):
    (tmp_path / "data.csv").write_text("name,age,income\na,20,50000\nb,60,50100\nc,21,90000\n")
    with pytest.raises(SystemExit):
        run(["build", str(tmp_path / "data.csv"), "-o", str(path), "--scale", "--metric", "euclidean"])

    with client_of(path) as client:
        answer = ask(client, "/search", vector=[60, 50100], k=1)
    assert (answer["ids"], answer["distances"]) == (["b"], [0])


def test_an_empty_index_and_an_empty_batch(serve):
    client = serve(nearbound.Index())
    assert ask(client, "/search", vector=[1, 2], metadata=True)["ids"] == []
    assert ask(client, "/search", vectors=[]) == {"results": []}
