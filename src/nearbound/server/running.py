"""Runs the application under Uvicorn."""

import contextlib
import gc
import logging
import os
import socket

import uvicorn
from fastapi import FastAPI

_SECONDS_TO_FINISH = 10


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
