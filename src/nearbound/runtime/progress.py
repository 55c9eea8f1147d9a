"""Lets a front end watch long work without the library knowing how it is shown."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, int, int], None]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def reporting(listener: Listener | None, unless: bool = False) -> Iterator[None]:
    """Call `listener(stage, done, total)`, on this thread, as work started inside the block advances."""
    token = _listener.set(_listener.get() if unless else listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report(stage: str, done: int, total: int) -> None:
    listener = _listener.get()
    if listener is not None:
        listener(stage, done, total)
