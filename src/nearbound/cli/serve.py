"""The `serve` command."""

import os
from pathlib import Path
from typing import Annotated

from nearbound.cli.options import Threads
from nearbound.cli.parsing import Argument, Option
from nearbound.server.limits import Limits

_TOKEN_VARIABLE = "NEARBOUND_TOKEN"
_SAVED = Argument("INDEX", "A saved index of vectors or documents, or a saved recommender.")
_HOST = Option("--host", "ADDRESS", "The address to listen on. Any but loopback needs a token.")
_PORT = Option("--port", "N", "The port to listen on; 0 takes a free one.", min=0, max=65535)
_TOKEN = Option("--token-file", "FILE", f"Holds the token that callers must send. Or set {_TOKEN_VARIABLE}.")
_COPY = Option("--copy/--no-copy", None, "Serve a private copy, so that writing into INDEX cannot disturb searches.")
_WAIT = Option("--max-wait", "SECONDS", "How long a request may wait for its turn.", min=0.001)


def _most(name: str, what: str) -> object:
    return Option(f"--max-{name}", "N", f"The most {what}.", min=1)


def serve(
    path: Annotated[Path, _SAVED],
    host: Annotated[str, _HOST] = "127.0.0.1",
    port: Annotated[int, _PORT] = 8000,
    token_file: Annotated[Path | None, _TOKEN] = None,
    max_body: Annotated[int, _most("body", "bytes in a request")] = Limits.body,
    max_batch: Annotated[int, _most("batch", "queries in a request")] = Limits.batch,
    max_k: Annotated[int, _most("k", "results for a query")] = Limits.k,
    max_pending: Annotated[int, _most("pending", "requests in hand at once")] = Limits.pending,
    max_wait: Annotated[float, _WAIT] = Limits.wait,
    copy: Annotated[bool, _COPY] = True,
    threads: Threads = None,
) -> None:
    """Answer searches of INDEX over HTTP, and pick up each newly saved version."""
    try:
        from nearbound.server.app import create_app
        from nearbound.server.gate import is_loopback
        from nearbound.server.running import bound, run
    except ModuleNotFoundError as error:
        raise ValueError(f'serve needs {error.name}. In a clone of nearbound, run: pip install ".[serve]"') from None

    # No option takes the token itself, since other users can list a process's arguments.
    token = token_file.read_text("utf-8-sig", "replace").strip() if token_file else os.environ.get(_TOKEN_VARIABLE)
    if token is None and not is_loopback(host):
        raise ValueError(
            f"--host {host} can be reached from other machines, so it needs a token. "
            f"Set {_TOKEN_VARIABLE}, or give --token-file."
        )
    limits = Limits(max_body, max_batch, max_k, max_pending, max_wait)
    with bound(host, port) as listener:  # before a long load, so that a taken port is reported at once
        run(create_app(path, token=token, limits=limits, threads=threads, copy=copy), listener, str(path))
