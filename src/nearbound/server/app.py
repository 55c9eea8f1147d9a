"""The routes, and the threads behind them."""

import asyncio
import json
import logging
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.types import ASGIApp, Receive, Scope, Send

import nearbound
from nearbound.files.errors import BadFile
from nearbound.index.filters import filter_key
from nearbound.server import schema
from nearbound.server.batcher import Batcher
from nearbound.server.gate import Gate, own_path, require_usable
from nearbound.server.limits import Limits, Refusal
from nearbound.server.metrics import Metrics
from nearbound.server.reloading import Reloader

_log = logging.getLogger("nearbound.server")
_MOST_TESTS = 64  # in a filter; each one reads a whole column
_QUESTIONS: dict[str, tuple[type[schema.Question], str]] = {
    "search": (schema.Search, "Find the nearest rows to vectors or texts"),
    "similar": (schema.Similar, "Find the nearest other rows to stored ones"),
    "recommend": (schema.Recommend, "Recommend items for users or histories"),
}
_PROBLEMS = {
    400: "The body is not JSON.",
    401: "The token is missing or wrong.",
    403: "The server has no token, and the caller or its web page is not on this machine.",
    404: "An id or user is unknown.",
    408: "The body came too slowly.",
    413: "The body is too large.",
    422: "A field is wrong, or past a limit.",
    503: "The server is overloaded.",
}


async def _body(request: Request, limits: Limits) -> bytearray:
    body, more = bytearray(), True
    size = int(dict(request.scope["headers"]).get(b"content-length", 0))
    try:
        async with asyncio.timeout(limits.wait):
            while more and size <= limits.body:
                if (message := await request.receive())["type"] != "http.request":  # the caller has gone
                    raise TimeoutError
                body += message.get("body", b"")
                size, more = max(size, len(body)), message.get("more_body", False)
    except TimeoutError:
        raise Refusal(408, f"The body did not arrive within {limits.wait:g} s.") from None
    if size > limits.body:
        raise Refusal(413, f"The body has {size:,} bytes or more, and the limit is {limits.body:,}.")
    return body


def _parsed(model: type[schema.Question], body: bytearray) -> schema.Question:
    """Pydantic reads the bytes itself, several times as fast as FastAPI's way through Python's JSON parser."""
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        faults = error.errors(include_input=False, include_url=False)[:6]
        lines = (f"{f['loc'][0] if f['loc'] else 'body'}: {f['msg'].removeprefix('Value error, ')}" for f in faults)
        raise Refusal(400 if faults[0]["type"] == "json_invalid" else 422, "; ".join(dict.fromkeys(lines))) from None


def _require_within(question: schema.Question, queries: int, limits: Limits) -> None:
    alternatives: Any = () if question.where is None else filter_key(question.where)
    for name, count, most in (
        ("k", question.k, limits.k),
        ("The number of queries", queries, limits.batch),
        ("The number of tests in the filter", sum(len(tests) or 1 for tests in alternatives), _MOST_TESTS),
    ):
        if count > most:
            raise Refusal(422, f"{name} is {count:,}, and the limit is {most:,}.")


def _route(model: type[schema.Question], file: Reloader, batcher: Batcher, limits: Limits) -> Callable:
    async def answer(request: Request) -> Response:
        question = _parsed(model, body := await _body(request, limits))
        form, queries, is_batch = question.queries()
        try:
            _require_within(question, len(queries), limits)
            found = await batcher.answers(*file.current.job(form, queries, question), len(body)) if queries else []
        except BadFile as error:
            _log.error("%s", error)
            raise Refusal(500, "The file being served is damaged.") from None
        except KeyError as error:
            raise Refusal(404, str(error)) from None
        except (ValueError, TypeError) as error:  # the library's own checks
            raise Refusal(422, str(error)) from None
        except (ConnectionError, TimeoutError) as error:
            _log.error("%s", error)
            raise Refusal(503, "A shard did not answer.") from None
        except MemoryError:
            raise Refusal(503, "The server is out of memory.") from None
        return Response(b'{"results":[%b]}' % b",".join(found) if is_batch else found[0], media_type="application/json")

    return answer


def _direct(app: ASGIApp, routes: dict[tuple[str, str], Callable]) -> ASGIApp:
    """Middleware that calls these routes itself. They need none of FastAPI's steps, which take longer than a search."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (route := routes.get((scope["method"], own_path(scope)))):
            return await (await route(Request(scope, receive)))(scope, receive, send)
        await app(scope, receive, send)

    return call


async def _health(_: Request) -> Response:
    return Response(b'{"status":"ok"}', media_type="application/json")


def _describe_api(app: FastAPI, needs_token: bool) -> None:
    """Add what FastAPI cannot see: the bodies, which the routes read themselves, and the token."""
    usual = app.openapi

    @cache
    def openapi() -> dict[str, Any]:
        document = usual()
        for name, (model, _) in _QUESTIONS.items():
            body = model.model_json_schema(ref_template="#/components/schemas/{model}")
            document["components"]["schemas"] |= body.pop("$defs", {})
            content = {"application/json": {"schema": body}}
            document["paths"][f"/{name}"]["post"]["requestBody"] = {"required": True, "content": content}
        if needs_token:
            document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
            document["security"], document["paths"]["/health"]["get"]["security"] = [{"token": []}], []
        return document

    app.openapi = openapi  # type: ignore[method-assign]


def create_app(
    path: str | os.PathLike,
    *,
    token: str | None = None,
    limits: Limits | None = None,
    threads: int | None = None,
    copy: bool = True,
) -> FastAPI:
    """An ASGI application that serves a saved `Index`, `DocumentIndex` or `Recommender`, and follows its file.

    Args:
        token: What callers must send as a bearer token. Without one, only this machine is answered.
        threads: How many a search may use; by default, all that this process may.
        copy: Serve a private copy. Without it, the file may be replaced by renaming but never written into.
    """
    if token is not None:
        require_usable(token)
    limits, metrics = limits or Limits(), Metrics()
    file, batcher = Reloader(Path(path), threads, copy, metrics), Batcher(limits, metrics.batches.observe)

    @asynccontextmanager
    async def running(_: FastAPI) -> AsyncIterator[None]:
        with batcher.running(), file.following():
            yield

    # FastAPI's pages of documentation are off: they would run scripts from another site beside the data.
    app = FastAPI(title="nearbound", version=nearbound.__version__, lifespan=running, docs_url=None, redoc_url=None)
    problems: dict = {status: {"model": schema.Problem, "description": text} for status, text in _PROBLEMS.items()}
    routes: dict[tuple[str, str], Callable] = {("GET", "/health"): _health}
    for name, (model, summary) in _QUESTIONS.items():
        routes["POST", f"/{name}"] = app.post(
            f"/{name}",
            operation_id=name,
            summary=summary,
            response_model=schema.Answer | schema.Answers,
            responses=problems,
        )(_route(model, file, batcher, limits))

    summary = "Whether the server is up. It needs no token"
    app.get("/health", operation_id="health", summary=summary, response_model=dict[str, str])(_health)

    @app.get("/info", operation_id="info", summary="What is being served, and the limits")
    async def info() -> Response:
        facts = {**file.current.facts, "limits": asdict(limits), "reload_problem": file.problem}
        return Response(json.dumps(facts, default=str), media_type="application/json")

    @app.get("/metrics", operation_id="metrics", summary="Metrics for Prometheus", response_class=Response)
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    _describe_api(app, token is not None)
    paths = {f"/{name}" for name in (*_QUESTIONS, "health", "info", "metrics", "openapi.json")}
    app.add_middleware(_direct, routes=routes)
    app.add_middleware(Gate, token=token, limits=limits, metrics=metrics, paths=paths)
    return app
