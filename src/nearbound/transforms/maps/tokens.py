"""Reads sets of tokens as sparse rows, in which a token's key is its column."""

from collections.abc import Callable, Mapping, Set
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from nearbound.transforms.hashing.keys import keys_of
from nearbound.transforms.hashing.minhash import even_cuts
from nearbound.transforms.hashing.objects import hash_strings, list_starts
from nearbound.transforms.maps.base import CsrRows

_LAST_COLUMN = 2**62 - 1
_TOKENS_AT_ONCE = 2**14
_STRINGS = pa.string(), pa.large_string(), pa.string_view()
_FORMS = "a list of sets, each a list or set of strings, a set of integers, or a dict of their counts"


def _as_arrow(data: Any) -> Any:
    data = data.to_arrow() if hasattr(data, "to_arrow") and not hasattr(data, "columns") else data  # Polars
    return data.combine_chunks() if isinstance(data, pa.ChunkedArray) else data


def holds_tokens(data: Any) -> bool:
    """Lists of numbers are a matrix. Sets, dicts, and lists that hold strings are tokens."""
    if isinstance(data := _as_arrow(data), pa.Array):
        kind = getattr(data.type, "value_type", pa.null())
        return kind in _STRINGS
    if not (isinstance(data, list | tuple) or (getattr(data, "ndim", 0) == 1 and data.dtype.kind in "OU")):
        return False
    for row in data:
        if isinstance(row, Set | Mapping | str) or not hasattr(row, "__len__"):
            return isinstance(row, Set | Mapping | str)
        if len(row):
            return isinstance(next(iter(row)), str)
    return False


def is_one_set(data: Any) -> bool:
    if isinstance(data, Set | Mapping):
        return True
    return (
        isinstance(data, list | tuple)
        and bool(data)
        and not isinstance(data[0], Set | Mapping | list | tuple | np.ndarray)
    )


def _string_keys(rows: list, starts: np.ndarray, read: Callable | None = None) -> np.ndarray | None:
    """None unless every token is a string. Rows that are not lists need a `read` that makes them so."""
    keys = np.empty(starts[-1], np.uint64)
    for first, last in pairwise(even_cuts(starts, _TOKENS_AT_ONCE)):
        lists, at = (list(map(read, rows[first:last])), 0) if read else (rows, first)
        if not hash_strings(lists, at, starts[first : last + 1], keys[starts[first] : starts[last]]):
            return None
    return keys


def _arrow_keys(lists: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    if not hasattr(lists, "offsets") or lists.null_count or (tokens := lists.flatten()).null_count:
        raise TypeError(f"{name} must be {_FORMS}, with nothing missing.")
    starts = lists.offsets.to_numpy().astype(np.int64)
    if pa.types.is_integer(tokens.type):
        return starts - starts[0], tokens.to_numpy().astype(np.uint64)
    if tokens.type not in _STRINGS:
        raise TypeError(f"{name} must be {_FORMS}, but its tokens are of type {tokens.type}.")
    return starts - starts[0], keys_of(tokens.cast(pa.large_string()))


def _python_keys(data: Any, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Where each set starts, the keys, and their counts if some set is a dict."""
    if isinstance(data, str | bytes) or getattr(data, "ndim", 1) != 1 or not hasattr(data, "__iter__"):
        raise TypeError(f"The reducer was fitted on tokens, so {name} must be {_FORMS}, not a {type(data).__name__}.")
    rows, counts = data if type(data) is list else list(data), None
    if (starts := list_starts(rows)) is not None and (keys := _string_keys(rows, starts)) is not None:
        return starts, keys, counts
    kinds = set(map(type, rows))
    if any(issubclass(kind, str | bytes) for kind in kinds):
        raise TypeError(f"{name} holds whole texts, but must be {_FORMS}. Split each first, as with text.split().")
    try:
        starts = np.append(0, np.fromiter(map(len, rows), np.int64, len(rows)).cumsum())
        if any(issubclass(kind, Mapping) for kind in kinds):
            amounts = (row.values() if isinstance(row, Mapping) else [1] * len(row) for row in rows)
            counts = np.fromiter(chain.from_iterable(amounts), np.float64)
        if (keys := _string_keys(rows, starts, list)) is not None:
            return starts, keys, counts
        lists = pa.array(list(map(list, rows)))  # Arrow takes the other tokens, or says what is wrong with them
    except (TypeError, ValueError, OverflowError, pa.ArrowException) as error:
        raise TypeError(f"{name} must be {_FORMS}: {error}.") from None
    return *_arrow_keys(lists, name), counts


def as_token_rows(data: Any, name: str) -> CsrRows:
    """A token may come more than once in a row, and the columns are in no order."""
    if isinstance(data := _as_arrow(data), pa.Array):
        (starts, keys), counts = _arrow_keys(data, name), None
    else:
        starts, keys, counts = _python_keys(data, name)
    columns = np.bitwise_and(keys, np.uint64(_LAST_COLUMN), out=keys).view(np.int64)
    values = np.ones(len(keys), bool) if counts is None else counts
    return CsrRows(values, columns, starts, (len(starts) - 1, _LAST_COLUMN + 1))
