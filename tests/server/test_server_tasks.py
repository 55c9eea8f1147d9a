"""Serving a recommender, and documents."""

import numpy as np
import pytest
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
