"""Users' metadata as Arrow tables. Imported only when there is some."""

import contextlib
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime
from typing import Any

import numpy as np
import pyarrow as pa

_ARROW_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)
_SURROGATE = re.compile("[\ud800-\udfff]")  # which UTF-8 cannot hold
_VALUE_TESTS: dict[str, Callable[[Any], bool]] = {
    "large_string": lambda value: type(value) is str and (value.isascii() or not _SURROGATE.search(value)),
    "int64": lambda value: type(value) is int and -(2**63) <= value < 2**63,
    "double": lambda value: type(value) is float,
    "bool": lambda value: type(value) is bool,
}
_PLAIN_IDS = {pa.type_for_alias(name).id for name in _VALUE_TESTS}


def _plain_type(kind: pa.DataType) -> pa.DataType:
    """One Arrow type for each kind of value, whichever library it came from.

    Dictionaries and views must go at every depth: they would keep the values of removed rows.
    """
    if kind.id in _PLAIN_IDS:
        return kind
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return _plain_type(kind.value_type)
    if kind in (pa.string(), pa.string_view()):
        return pa.large_string()
    if kind in (pa.binary(), pa.binary_view()):
        return pa.large_binary()
    if pa.types.is_map(kind):
        return pa.map_(_plain_type(kind.key_type), _plain_type(kind.item_type))
    if hasattr(kind, "value_field"):  # any kind of list
        return pa.large_list(_plain_type(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _plain_type(field.type)) for field in kind])
    return pa.float32() if kind == pa.float16() else kind


def as_arrow(cells: Any) -> pa.Array:
    """`pa.array`, less its silent conversions between kinds of value."""
    if isinstance(cells, np.ndarray) and (cells.ndim > 1 or cells.dtype == object):
        cells = cells.tolist()
    if not isinstance(cells, list | tuple):
        return pa.array(cells)
    kinds = set(map(type, cells))
    if kinds == {str}:
        return pa.array(cells, pa.large_string())
    if kinds == {np.datetime64}:
        return pa.array(np.array(cells))
    text, times = (any(issubclass(kind, base) for kind in kinds) for base in (str, datetime))
    if text and bytes in kinds:
        raise TypeError("text is mixed with bytes")
    if times and date in kinds:
        raise TypeError("dates are mixed with times")
    if times and len({cell.tzinfo is None for cell in cells if isinstance(cell, datetime) and cell == cell}) > 1:
        raise TypeError("times with a zone are mixed with times without")
    return pa.array(cells, from_pandas=text or times)  # pandas leaves NaN and NaT in their gaps


def _plain(cells: Any) -> Any:
    if (kind := _plain_type(cells.type)) == cells.type and not kind.num_fields:
        return cells
    if "list_view" not in str(cells.type) and "run_end" not in str(cells.type):  # Arrow's casts of these are unsound
        with contextlib.suppress(pa.ArrowNotImplementedError):
            return cells.cast(kind)
    return pa.array(cells.to_pylist(), kind)


def _column(name: Any, cells: Any) -> pa.Array:
    if not isinstance(name, str):
        raise TypeError(f"Metadata columns need text names, not {name!r}.")
    if isinstance(cells, str | bytes | Mapping | set | frozenset) or not hasattr(cells, "__len__"):
        raise TypeError(f"Metadata column {name!r} must list a value for each row, but is {reprlib.repr(cells)}.")
    try:
        if hasattr(cells, "to_arrow"):
            cells = cells.to_arrow()
        if type(cells) is list and not isinstance(made := _plain(as_arrow(cells)), pa.ChunkedArray):
            return made
        if not isinstance(cells, pa.Array | pa.ChunkedArray):
            cells = as_arrow(cells)
        # Joining pieces copies them, so that later edits to a NumPy array behind them change nothing.
        pieces = getattr(cells := _plain(cells), "chunks", [cells])
        return pa.concat_arrays([*pieces, pa.nulls(0, cells.type)])
    except _ARROW_ERRORS as error:
        raise TypeError(f"Metadata column {name!r} must hold values of one type: {error}") from None


def _columns(given: Any) -> list[tuple[Any, Any]]:
    if hasattr(given, "to_arrow"):  # Polars
        given = given.to_arrow()
    if hasattr(given, "column_names"):
        return list(zip(given.column_names, given.columns, strict=True))
    if hasattr(given, "items") and (isinstance(given, Mapping) or hasattr(given, "columns")):
        return list(given.items())
    if isinstance(given, Sequence) and all(issubclass(kind, Mapping) for kind in set(map(type, given))):
        return [(name, [row.get(name) for row in given]) for name in dict.fromkeys(n for row in given for n in row)]
    raise TypeError("metadata must be a dict of columns, a list of dicts, or a pandas, Polars or Arrow table.")


def as_table(given: Any, rows: int, one_row: bool) -> pa.Table | None:
    """A checked copy, or None if it has no columns. For `one_row`, a dict holds that row's values."""
    columns: dict[str, pa.Array] = {}
    if isinstance(given, Sequence) and not isinstance(given, str) and len(given) != rows:
        raise ValueError(f"There are {rows} vectors but {len(given)} rows of metadata.")
    for name, cells in _columns([given] if one_row and isinstance(given, Mapping) else given):
        if name in columns:
            raise ValueError(f"The metadata has two columns named {name!r}.")
        columns[name] = _column(name, cells)
        if len(columns[name]) != rows:
            raise ValueError(f"There are {rows} vectors but {len(columns[name])} values in metadata column {name!r}.")
    return pa.table(columns) if columns else None


def joint_schema(old: pa.Schema | None, new: pa.Schema) -> pa.Schema:
    """The columns of both, each in a type that holds the values of both."""
    if old is None or old == new:
        return new
    for name in set(old.names) & set(new.names):
        try:
            sides = [pa.schema([side.field(name)]) for side in (old, new)]
            joint = pa.unify_schemas(sides, promote_options="permissive")
            for kept in ("string", "decimal"):  # Arrow would turn them into bytes and floats
                if str(joint.types).count(kept) < max(str(side.types).count(kept) for side in sides):
                    raise TypeError
        except _ARROW_ERRORS:
            raise TypeError(
                f"Metadata column {name!r} holds {old.field(name).type}, so {new.field(name).type} cannot be added."
            ) from None
    return pa.unify_schemas([old, new], promote_options="permissive")


def conform(table: pa.Table | None, rows: int, schema: pa.Schema) -> pa.Table:
    """The table with just these columns and types; a column that it lacks is null."""
    if table is not None and table.schema == schema:
        return table
    columns = []
    for field in schema:
        try:
            known = table is not None and field.name in table.column_names
            columns.append(table[field.name].cast(field.type) if known else pa.nulls(rows, field.type))  # type: ignore[index]
        except _ARROW_ERRORS as error:
            raise TypeError(f"Metadata column {field.name!r} cannot become {field.type}: {error}") from None
    return pa.Table.from_arrays(columns, schema=schema)


def _value_test(kind: pa.DataType) -> Callable[[Any], bool]:
    """Whether a value is plain, and of just the Python type that stands for this one."""
    if pa.types.is_large_list(kind) and (test := _VALUE_TESTS.get(str(kind.value_type))):
        return lambda value: type(value) is list and all(map(test, value))
    return _VALUE_TESTS.get(str(kind), lambda value: False)


def record_copier(schema: pa.Schema) -> Callable[[Any], dict | None]:
    """It copies a row's metadata if that is a dict which is sure to need no other columns or types."""
    tests = {field.name: _value_test(field.type) for field in schema}

    def copy(record: Any) -> dict | None:
        if type(record) is not dict:
            return None
        own = {}
        for name, value in record.items():
            if name not in tests or not (value is None or tests[name](value)):
                return None
            own[name] = value.copy() if type(value) is list else value
        return own

    return copy


def take_rows(pieces: Sequence[pa.RecordBatch], rows: np.ndarray, blank: pa.Table) -> pa.Table:
    """Rows of the pieces, counted through all. A table's own `take` would first copy its pieces into one."""
    if len(pieces) == 1:
        return pa.Table.from_batches([pieces[0].take(rows)])
    firsts = np.cumsum([0, *map(len, pieces)])
    order = np.argsort(rows)
    shares = np.split(ordered := rows[order], np.searchsorted(ordered, firsts[1:-1]))
    taken = [pieces[n].take(own - firsts[n]) for n, own in enumerate(shares) if len(own)]
    return pa.Table.from_batches(taken).take(np.argsort(order)) if taken else blank


def to_bytes(table: pa.Table) -> np.ndarray:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def from_bytes(data: np.ndarray) -> pa.Table:
    return pa.ipc.open_stream(pa.py_buffer(data)).read_all()
