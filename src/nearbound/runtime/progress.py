"""Lets a front end watch long work, or refuse it, without the library knowing why."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, int, int], None]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
_hurried = ContextVar("hurried", default=False)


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


class NoTime(Exception):
    """A call in a hurry has met a long preparation. Nothing is lost, and it can be made again."""


@contextmanager
def in_a_hurry() -> Iterator[None]:
    token = _hurried.set(True)
    try:
        yield
    finally:
        _hurried.reset(token)


def take_time() -> None:
    """Call before a preparation that searches only now and then need."""
    if _hurried.get():
        raise NoTime
