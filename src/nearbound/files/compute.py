"""`pyarrow.compute`, imported at its first use. That takes longer than a small search, and arrays never need it."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    globals()[name] = getattr(import_module("pyarrow.compute"), name)
    return globals()[name]
