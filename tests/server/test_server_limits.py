"""Who is let in, what is refused, and what the server says about itself."""

import asyncio
import json
import time

import pytest
from serving import ask, metric, piled_up

from nearbound.server.app import create_app
from nearbound.server.limits import Limits

VECTOR = [0.5] * 8
REQUEST = "/search", {"vector": VECTOR}
TOKEN = "made-up-for-this-test"


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        ("/search", {}, "exactly one of vector, vectors, text, texts"),
        ("/search", {"vector": VECTOR, "vectors": [VECTOR]}, "exactly one of"),
        ("/search", {"vector": VECTOR, "filter": {}}, "filter: Extra inputs"),
        ("/search", {"vector": ["1"] * 8}, "vector: Input should be a valid"),
        ("/search", {"vector": [10**400] * 8}, "must hold numbers"),
        ("/search", {"vector": []}, "dimensions"),
        ("/search", {"vector": [1, 2]}, "2 dimensions but the stored vectors have 8"),
        ("/search", {"vectors": [VECTOR, [1]]}, "Row 1 of queries has 1 values"),
        ("/search", {"vectors": [VECTOR] * 4}, "queries is 4, and the limit is 3"),
        ("/search", {"vector": VECTOR, "k": 0}, "k: Input should be greater"),
        ("/search", {"vector": VECTOR, "k": True}, "k: Input should be a valid integer"),
        ("/search", {"vector": VECTOR, "k": 21}, "k is 21, and the limit is 20"),
        ("/search", {"vector": VECTOR, "recall": 95}, "recall: Input should be less"),
        ("/search", {"vector": VECTOR, "where": {"colour": "red"}}, "The columns are: year, lang"),
        ("/search", {"vector": VECTOR, "where": {"year": {"$gt": 1}}}, "cannot be a dict"),
        ("/search", {"vector": VECTOR, "where": [["year", "~", 1]]}, "Unknown operator"),
        ("/search", {"vector": VECTOR, "where": [["year", ">", 1]] * 65}, "filter is 65, and the limit is 64"),
        ("/search", {"vector": VECTOR, "metadata": ["colour"]}, "no metadata column 'colour'"),
        ("/search", {"text": "hello"}, "searched by vector or id, not by text"),
        ("/recommend", {"user": 1}, "not by user"),
        ("/similar", {"id": 2**70}, "does not fit"),
    ],
)
def test_a_wrong_field_is_named(serve, index, path, body, reason):
    assert reason in ask(serve(index, limits=Limits(batch=3, k=20)), path, 422, **body)["detail"]


@pytest.mark.parametrize("content", [b"", b"{", b"\xff\xfe", b'{"where": ' + b"[" * 5000])
def test_a_body_that_is_not_json(serve, index, content):
    assert serve(index).post("/search", content=content).status_code == 400


def status_of(app, chunks, headers=()):
    """Calls the application with a body that comes in these chunks and then stalls. Also counts those left."""
    sent, chunks = [], list(chunks)

    async def receive():
        return {"type": "http.request", "body": chunks.pop(), "more_body": True} if chunks else await asyncio.Future()

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": "/search", "headers": list(headers), "query_string": b""}
    asyncio.run(app(scope, receive, send))
    return sent[0]["status"], len(chunks)


def test_a_large_or_stalled_body_is_not_read_on(index, path):
    index.save(path)
    app = create_app(path, limits=Limits(body=1000, wait=0.05))

    assert status_of(app, [b" " * 600] * 5, [(b"content-length", b"3000")]) == (413, 5)
    assert status_of(app, [b" " * 600] * 5) == (413, 3)
    assert status_of(app, [b"{"]) == (408, 0)


def test_too_many_requests_get_503_at_once_and_the_rest_are_answered(serve, index):
    client = serve(index, limits=Limits(pending=3))
    with piled_up(client, [REQUEST] * 3) as replies:
        refused = client.post("/search", json=REQUEST[1])
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert client.get("/health").status_code == 200

    assert [reply.result().status_code for reply in replies] == [200] * 3
    ask(client, "/search", vector=VECTOR)
    assert metric(client, "requests_total", path="/search", status="503") == 1


def test_a_request_that_waited_too_long_is_not_searched(serve, index):
    client = serve(index, limits=Limits(wait=0.5))
    with piled_up(client, [REQUEST] * 2) as replies:
        time.sleep(0.7)
    assert [reply.result().status_code for reply in replies] == [200, 503]


def test_a_token_guards_all_but_the_health_check(serve, index):
    client = serve(index, token=TOKEN, caller="192.0.2.1")
    for wrong in ("", "Bearer", f"Bearer {TOKEN}x", f"Bearer {TOKEN[:-1]}", f"Basic {TOKEN}", TOKEN, "Bearer é"):
        reply = client.post("/search", json=REQUEST[1], headers={"authorization": wrong.encode()})
        assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")
    assert {client.get(path).status_code for path in ("/info", "/metrics", "/openapi.json", "/health/")} == {401}
    assert client.get("/health").json() == {"status": "ok"}

    client.headers.update({"authorization": f"Bearer {TOKEN}", "host": "search.example"})
    ask(client, "/search", vector=VECTOR)
    assert client.get("/openapi.json").json()["security"] == [{"token": []}]
    assert not any(TOKEN in client.get(path).text for path in ("/info", "/metrics", "/openapi.json"))


@pytest.mark.parametrize("token", ["", "short", "long enough but spaced"])
def test_a_weak_token_is_refused(path, token):
    with pytest.raises(ValueError, match="16 or more"):
        create_app(path, token=token)


def test_without_a_token_web_pages_and_other_machines_are_refused(serve, index):
    client = serve(index)
    for host in ("localhost", "LOCALHOST:1", "127.0.0.1:8000", "[::1]:8000"):
        assert client.get("/info", headers={"host": host, "origin": "http://localhost:3000"}).status_code == 200
    for host in ("page.example", "localhost.page.example", "127.0.0.1.page.example:8000", "0.0.0.0:8000", "[", ""):
        assert client.get("/info", headers={"host": host}).status_code == 403
    for origin in ("https://page.example", "null"):
        assert client.post("/search", json=REQUEST[1], headers={"origin": origin}).status_code == 403
    assert serve(index, caller="192.0.2.1").get("/info").status_code == 403


def test_unknown_paths_add_no_series_to_the_metrics(serve, index):
    client = serve(index)
    assert {client.get(f"/{n}").status_code for n in range(3)} == {404}
    assert metric(client, "requests_total", path="other", status="404") == 3


def test_openapi_describes_every_body_without_a_dangling_reference(serve, index):
    document = serve(index).get("/openapi.json").json()
    body = document["paths"]["/search"]["post"]["requestBody"]["content"]["application/json"]["schema"]

    assert set(document["paths"]) == {"/search", "/similar", "/recommend", "/health", "/info", "/metrics"}
    assert {"vector", "texts", "k", "where"} <= set(body["properties"])
    references = {part.split('"')[0] for part in json.dumps(document).split('"$ref": "')[1:]}
    assert references == {f"#/components/schemas/{name}" for name in document["components"]["schemas"]}
