"""Serving recommenders, documents, and sparse and reduced vectors."""

import numpy as np
import pytest
from scipy.sparse import csr_array
from serving import ask, at_once

import nearbound


def same(answer, found):
    return answer["ids"] == found.ids.tolist() and answer["similarities"] == found.similarities.tolist()


@pytest.fixture(scope="module")
def model():
    random = np.random.default_rng(0)
    users = random.integers(0, 60, 900)
    items = 10 * (users % 4) + random.integers(0, 14, 900)
    shelves = {item: {"shelf": item % 3} for item in range(44)}
    log = [f"user-{user}" for user in users], items, random.integers(1, 6, 900)
    return nearbound.Recommender(factors=8, iterations=3, feedback="ratings").fit(*log, item_metadata=shelves)


@pytest.mark.parametrize("options", [{}, {"k": 100, "where": {"shelf": 1}}, {"exclude": [1, 2, 3]}])
def test_concurrent_recommendations_are_those_of_the_library(serve, model, options):
    users, histories = [f"user-{n}" for n in range(5)], [[1, 2], [31, 35, 999], [], [12]]
    bodies = [{"user": user} for user in users] + [{"history": history} for history in histories]
    bodies += [{"history": [[1, 5], [31, 1]]}, {"history": [[1, 1], [31, 5]]}]
    expected = [model.recommend(user, **options) for user in users]
    expected += [model.recommend(history=history, **options) for history in histories]
    expected += [model.recommend(history=[1, 31], weights=weights, **options) for weights in ([5, 1], [1, 5])]
    bad = [{"user": "nobody"}, {"history": [999]}, {"histories": [[1], [[1, 5]]]}, {"user": "user-1", "recall": 0.9}]
    client = serve(model)
    replies = at_once(client, [("/recommend", {**body, **options}) for body in bad + bodies])

    assert [reply.status_code for reply in replies[:4]] == [404, 404, 422, 422]
    assert all(same(reply.json(), found) for reply, found in zip(replies[4:], expected, strict=True))
    assert same(answer := ask(client, "/similar", id=1, metadata=True, **options), model.similar(1, **options))
    assert [row["shelf"] for row in answer["metadata"]] == [item % 3 for item in answer["ids"]]


def test_concurrent_texts_get_their_own_hits_however_many(serve):
    texts = ["the cat sat", "a cat and a dog", "번역을 부탁해", "dog days", ""]
    documents = nearbound.DocumentIndex(texts, ids=list("abcde"), metadata={"year": range(5)})
    client, queries = serve(documents), ["cat", "번역", "unknown", "", "cat dog"]
    replies = at_once(client, [("/search", {"text": text, "metadata": True}) for text in queries])

    assert [len(reply.json()["metadata"]) for reply in replies] == [2, 1, 0, 0, 3]
    assert all(same(reply.json(), documents.search(text)) for reply, text in zip(replies, queries, strict=True))
    assert ask(client, "/search", text="cat", where={"year": 1})["ids"] == ["b"]
    assert [answer["ids"] for answer in ask(client, "/similar", ids=["a", "c"])["results"]] == [["b"], []]
    assert "by text or id" in ask(client, "/search", 422, vector=[1])["detail"]


def test_sparse_vectors(serve):
    rows = csr_array(([1.0, 2, 3], [5, 999_999, 5], [0, 2, 3]), (2, 10**6))
    vectors = [([999_999], [2]), ([10**6], [1]), ([5, 6], [1]), ([999_999, 5], [0, 3]), ([], [])]
    bodies = [{"vector": {"indices": indices, "values": values}} for indices, values in vectors]
    replies = at_once(serve(nearbound.Index(rows, "sqeuclidean")), [("/search", body) for body in bodies])

    assert [reply.json().get("distances") for reply in replies] == [[1, 13], None, None, [0, 8], [5, 9]]


def test_a_reduced_index_takes_original_vectors(serve):
    rows = np.random.default_rng(0).normal(size=(50, 12))
    index = nearbound.Index(rows, reduce=nearbound.reduce.PCA(3))
    assert same(ask(serve(index), "/search", vector=rows[7].tolist()), index.search(rows[7]))
