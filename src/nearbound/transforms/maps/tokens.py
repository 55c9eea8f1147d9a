"""Reads sets of tokens as sparse rows, in which a token's key is its column."""

from collections.abc import Mapping, Set
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from nearbound.transforms.hashing.keys import keys_of

COLUMNS = 2**63 - 1
_FORMS = "a list of sets, each a list or set of strings, a set of integers, or a dict of their counts"


def _as_arrow(data: Any) -> Any:
    data = data.to_arrow() if hasattr(data, "to_arrow") and not hasattr(data, "columns") else data  # Polars
    return data.combine_chunks() if isinstance(data, pa.ChunkedArray) else data


def holds_tokens(data: Any) -> bool:
    """Lists of numbers are a matrix. Sets, dicts, and lists that hold strings are tokens."""
    if isinstance(data := _as_arrow(data), pa.Array):
        kind = getattr(data.type, "value_type", pa.null())
        return kind in (pa.string(), pa.large_string(), pa.string_view())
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


def _lists(data: Any, name: str) -> tuple[Any, np.ndarray | None]:
    """The sets as an Arrow list array, and the counts if some set is a dict."""
    if isinstance(data := _as_arrow(data), pa.Array):
        return data, None
    if isinstance(data, str | bytes) or getattr(data, "ndim", 1) != 1 or not hasattr(data, "__iter__"):
        raise TypeError(f"The reducer was fitted on tokens, so {name} must be {_FORMS}, not a {type(data).__name__}.")
    rows, counts = list(data), None
    kinds = set(map(type, rows))
    if any(issubclass(kind, str | bytes) for kind in kinds):
        raise TypeError(f"{name} holds whole texts, but must be {_FORMS}. Split each first, as with text.split().")
    try:
        if any(issubclass(kind, Mapping) for kind in kinds):
            amounts = (row.values() if isinstance(row, Mapping) else [1] * len(row) for row in rows)
            counts = np.fromiter(chain.from_iterable(amounts), np.float64)
        rows = rows if kinds <= {list, tuple, set} else list(map(list, rows))
        textual = isinstance(next(chain.from_iterable(rows), ""), str | bytes)
        return pa.array(rows, pa.large_list(pa.large_string()) if textual else None), counts
    except (TypeError, ValueError, OverflowError, pa.ArrowException) as error:
        raise TypeError(f"{name} must be {_FORMS}: {error}.") from None


def as_token_rows(data: Any, name: str) -> csr_array:
    """A token may come more than once in a row, and the columns are in no order."""
    lists, counts = _lists(data, name)
    if not len(lists):
        return csr_array((0, COLUMNS))
    if not hasattr(lists, "offsets") or lists.null_count or (tokens := lists.flatten()).null_count:
        raise TypeError(f"{name} must be {_FORMS}, with nothing missing.")
    starts = lists.offsets.to_numpy().astype(np.int64)
    if pa.types.is_integer(tokens.type):
        keys = tokens.to_numpy().astype(np.int64) % COLUMNS
    elif tokens.type in (pa.string(), pa.large_string(), pa.string_view()):
        keys = keys_of(tokens.cast(pa.large_string())).view(np.int64)
        keys &= COLUMNS - 1
    else:
        raise TypeError(f"{name} must be {_FORMS}, but its tokens are of type {tokens.type}.")
    values = np.ones(len(keys), bool) if counts is None else counts
    return csr_array((values, keys, starts - starts[0]), (len(lists), COLUMNS))
