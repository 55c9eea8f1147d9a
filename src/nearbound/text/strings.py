"""Turns the containers in which users hold texts into one Arrow array."""

import itertools
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from nearbound.transforms.hashing.keys import parts_of
from nearbound.transforms.hashing.minhash import even_cuts

_BYTES_IN_A_JOB = 2**20


def _complaint(items: list, name: str) -> Exception:
    for place, item in enumerate(items):
        if isinstance(item, bytes):
            return TypeError(f"Item {place} of {name} is bytes. Decode it first, with the encoding that it is in.")
        if not isinstance(item, str):
            advice = ' Use "" for an empty text.' if item is None or item != item else ""
            return TypeError(f"Item {place} of {name} is {reprlib.repr(item)}, not a text.{advice}")
        try:
            item.encode()
        except UnicodeEncodeError as error:
            return ValueError(
                f"Item {place} of {name} is not valid Unicode at character {error.start}, as happens when a file "
                "is read with the wrong encoding."
            )
    return TypeError(f"{name} must be a list of texts.")


def as_strings(given: Any, name: str = "texts") -> pa.LargeStringArray:
    """One text, or any sequence or column of them."""
    if isinstance(given, Mapping | set | frozenset) or hasattr(given, "columns") or not hasattr(given, "__iter__"):
        raise TypeError(f"{name} must be a list or one column of texts, not a {type(given).__name__}.")
    if hasattr(given, "to_arrow"):  # Polars
        given = given.to_arrow()
    if isinstance(given, pa.Array | pa.ChunkedArray):
        if given.type in (pa.string(), pa.large_string(), pa.string_view()) and not given.null_count:
            given = given.cast(pa.large_string())
            try:
                given.validate(full=True)  # the kernels count on it
            except pa.ArrowInvalid as error:
                raise ValueError(f"{name} must be UTF-8: {error}") from None
            return given.combine_chunks() if isinstance(given, pa.ChunkedArray) else given
        given = given.to_pylist()
    items: list[Any] = (
        [given] if isinstance(given, str | bytes) else given.tolist() if hasattr(given, "tolist") else list(given)
    )
    if all(issubclass(kind, str) for kind in set(map(type, items))):
        try:
            return strings_of(items)
        except UnicodeEncodeError:
            pass
    raise _complaint(items, name)


def strings_of(items: list[str]) -> pa.LargeStringArray:
    return pa.array(items, pa.large_string())


def from_parts(starts: np.ndarray, data: np.ndarray) -> pa.LargeStringArray:
    return pa.LargeStringArray.from_buffers(len(starts) - 1, pa.py_buffer(starts), pa.py_buffer(data))


def picked(strings: pa.LargeStringArray, rows: np.ndarray) -> pa.LargeStringArray:
    return strings.take(np.asarray(rows, np.int64))


def runs_of(strings: pa.LargeStringArray) -> list[pa.LargeStringArray]:
    """One or more slices, each small enough for its terms to stay in a core's cache."""
    cuts = even_cuts(parts_of(strings)[0], _BYTES_IN_A_JOB)
    return [strings[first:last] for first, last in itertools.pairwise(cuts)]
