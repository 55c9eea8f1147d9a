"""Runs the application in this process, and holds its search thread so that requests pile up as under load."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from nearbound.server import batcher
from nearbound.server.app import create_app
from nearbound.server.served import Served


def client_of(path, caller="127.0.0.1", **options):
    return TestClient(create_app(path, **options), base_url="http://localhost:8000", client=(caller, 50000))


def strict(reply):
    """The body, read as by a parser that knows no NaN or Infinity."""

    def refuse(name):
        raise AssertionError(f"{name} is not JSON")

    return json.loads(reply.content.decode("utf-8"), parse_constant=refuse)


def ask(client, path, status=200, **body):
    reply = client.post(path, content=json.dumps(body))
    assert reply.status_code == status, reply.text
    return strict(reply)


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return sum(s.value for f in families for s in f.samples if s.name == f"nearbound_{name}" and s.labels == labels)


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def piled_up(client, requests):
    """Sends the first (path, body), and all others while that is being searched. It ends when the block does."""
    entered, released, search = threading.Event(), threading.Event(), Served.search

    def held(*arguments):
        if not entered.is_set():
            entered.set()
            released.wait()
        return search(*arguments)

    def send(path, body):
        return pool.submit(client.post, path, content=json.dumps(body))

    Served.search = held
    with ThreadPoolExecutor(len(requests)) as pool, mock.patch.object(batcher, "_QUICK_RUNS", float("inf")):
        try:
            replies = [send(*requests[0])]
            until(entered.is_set)
            replies += [send(*request) for request in requests[1:]]
            until(lambda: metric(client, "pending_requests") + sum(r.done() for r in replies) == len(requests))
            yield replies
        finally:
            Served.search = search
            released.set()


def at_once(client, requests):
    with piled_up(client, [requests[0], *requests]) as replies:
        pass
    return [reply.result() for reply in replies[1:]]
