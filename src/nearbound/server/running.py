"""Runs the application under Uvicorn."""

import contextlib
import gc
import logging
import os
import socket
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_SECONDS_TO_FINISH = 10
_MOST_HEADER_BYTES = 2**20


class _BoundedHeaders(HttpToolsProtocol):
    """Uvicorn's fast protocol keeps headers of any size in memory, before a token or any limit is checked."""

    _held = 0  # bytes since the parser last handed anything on

    def data_received(self, data: Any) -> None:
        self._held += len(data)
        super().data_received(data)
        if self._held > _MOST_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response("The headers are too large.")

    def on_headers_complete(self) -> None:
        self._held = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._held = 0
        super().on_body(body)


def bound(host: str, port: int) -> socket.socket:
    """A socket that holds the address, and refuses callers until the server is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise ValueError(f"cannot listen on {host}, port {port}: {error.strerror}.") from None
    return listener


def run(app: FastAPI, listener: socket.socket, name: str) -> None:
    """Serve until SIGINT or SIGTERM, and then finish the requests in hand."""
    config = uvicorn.Config(
        app,
        http=_BoundedHeaders,
        ws="none",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        log_level="warning",
        timeout_graceful_shutdown=_SECONDS_TO_FINISH,
    )
    log = logging.getLogger("nearbound.server")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    gc.freeze()  # or each full collection would pause every request to look through Numba's objects
    listener.listen(config.backlog)
    host, port = listener.getsockname()[:2]
    log.info("Serving %s at http://%s:%d", name, f"[{host}]" if ":" in host else host, port)
    with contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])
