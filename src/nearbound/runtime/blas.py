"""Holds BLAS to one thread. Its others spin for a tenth of a second after each call, on cores that kernels need."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_limiting = threading.Lock()


@cache
def _pools(with_scipy: bool) -> Any:
    """A controller knows only the libraries that were loaded before it, and SciPy brings a BLAS of its own."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextmanager
def one_blas_thread(wanted: bool = True) -> Iterator[None]:
    # The limit is the whole process's, so two threads that overlapped would restore each other's.
    if wanted and _limiting.acquire(blocking=False):
        try:
            with _pools("scipy.linalg" in sys.modules).limit(limits=1, user_api="blas"):
                yield
        finally:
            _limiting.release()
    else:
        yield
