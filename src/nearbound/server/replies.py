"""Writes results as JSON that any parser accepts, whatever the ids, distances and metadata hold."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pydantic_core import to_json

from nearbound.index.neighbors import Neighbors


def _readable(kind: pa.DataType) -> pa.DataType:
    """The type with times as text, at every depth. Python's own cannot hold nanoseconds or the year 10000."""
    if pa.types.is_duration(kind):
        return pa.int64()
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_time(kind):
        return pa.large_string()
    if pa.types.is_large_list(kind):
        return pa.large_list(_readable(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _readable(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_readable(kind.key_type), _readable(kind.item_type))
    return kind


def _records(found: Neighbors, columns: bool | list[str]) -> list[dict[str, Any]]:
    table = found.metadata
    known = [] if table is None else table.column_names
    names = list(dict.fromkeys(columns)) if isinstance(columns, list) else known
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"There is no metadata column {unknown[0]!r}. The columns are: {', '.join(known) or 'none'}.")
    if table is None or not names:
        return [{}] * found.ids.size
    cells = [(column := table[name]).cast(_readable(column.type)).to_pylist() for name in names]
    return [dict(zip(names, row, strict=True)) for row in zip(*cells, strict=True)]


def answers(found: Neighbors, columns: bool | list[str]) -> Iterator[bytes]:
    """A `schema.Answer` for each query."""
    lines = [array.tolist() for array in (found.ids, found.distances, found.similarities)]
    lines = lines if found.ids.ndim == 2 else [[line] for line in lines]
    records, width = None if columns is False else _records(found, columns), found.ids.shape[-1]
    for n, (ids, distances, similarities) in enumerate(zip(*lines, strict=True)):
        rest = {"distances": distances, "similarities": similarities}
        if records is not None:
            rest["metadata"] = records[n * width : (n + 1) * width]
        text = to_json(rest, inf_nan_mode="null", bytes_mode="base64", fallback=str)
        # An id can hold a lone surrogate, as file names do, and only the standard library escapes those.
        yield b'{"ids":%b,%b' % (json.dumps(ids).encode() if found.ids.dtype.hasobject else to_json(ids), text[1:])
