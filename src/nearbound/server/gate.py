"""Decides whether a request may enter, before its body is read, and counts what became of it."""

import hashlib
import hmac
import ipaddress
import json
import re
import time
from collections.abc import Collection
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nearbound.server.limits import Limits, Refusal
from nearbound.server.metrics import Metrics

_SHORTEST_TOKEN, _LONGEST_REASON = 16, 1000
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 503: {"Retry-After": "1"}}


@lru_cache(256)
def is_loopback(host: str) -> bool:
    """No name is looked up: whoever owns one can point it here."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@lru_cache(16)
def _is_loopback_url(url: bytes) -> bool:
    try:
        return is_loopback(urlsplit(url.decode("latin-1")).hostname or "")
    except ValueError:
        return False


def own_path(scope: Scope) -> str:
    """Without the prefix under which the application is mounted."""
    return scope["path"].removeprefix(scope.get("root_path", ""))


def require_usable(token: str) -> None:
    if len(token) < _SHORTEST_TOKEN or not re.fullmatch("[!-~]+", token):
        raise ValueError(
            f"The token must have {_SHORTEST_TOKEN} or more ASCII characters and no spaces. "
            "This makes one: python -c 'import secrets; print(secrets.token_urlsafe())'"
        )


def refusal_response(refusal: Refusal) -> Response:
    body = json.dumps({"detail": str(refusal)[:_LONGEST_REASON]})
    return Response(body, refusal.status, _HEADERS.get(refusal.status), "application/json")


class Gate:
    """ASGI middleware. Only the known `paths` label metrics, so that callers cannot invent series."""

    def __init__(
        self, app: ASGIApp, token: str | None, limits: Limits, metrics: Metrics, paths: Collection[str]
    ) -> None:
        self._app, self._limits, self._metrics, self._paths, self._pending = app, limits, metrics, paths, 0
        self._digest = None if token is None else hashlib.sha256(token.encode()).digest()
        metrics.pending.set_function(lambda: self._pending)

    def _check_caller(self, scope: Scope, path: str) -> None:
        headers = dict(scope["headers"])
        if self._digest is not None:
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            # Digests have one length, so the time taken tells nothing of the token's either.
            right = hmac.compare_digest(hashlib.sha256(given.strip()).digest(), self._digest)
            if not (right and scheme.lower() == b"bearer") and path != "/health":
                raise Refusal(401, "Send the server's token in the header 'Authorization: Bearer TOKEN'.")
            return
        # A web page can make its browser call this machine, but cannot hide its own name in Host or Origin.
        urls = b"//" + headers.get(b"host", b"localhost"), headers.get(b"origin", b"//localhost")
        if not all(map(_is_loopback_url, urls)) or not is_loopback((scope.get("client") or ["localhost"])[0]):
            raise Refusal(403, "Without a token, the server answers only this machine, at localhost or 127.0.0.1.")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path = own_path(scope)
        start, status, searches = time.perf_counter(), 500, scope["method"] == "POST"

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        self._pending += searches
        try:
            self._check_caller(scope, path)
            if searches and self._pending > self._limits.pending:
                raise Refusal(503, f"The server is overloaded: it has {self._limits.pending} requests in hand.")
            await self._app(scope, receive, noting_status)
        except Refusal as refusal:
            await refusal_response(refusal)(scope, receive, noting_status)
        finally:
            self._pending -= searches
            self._metrics.count_request(path if path in self._paths else "other", status, time.perf_counter() - start)
