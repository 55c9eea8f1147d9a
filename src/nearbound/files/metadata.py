"""Turns the columns beside the vector into typed metadata."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from nearbound.files import numerals
from nearbound.files.columns import Column
from nearbound.files.source import is_text
from nearbound.files.template import Template

# Postcodes, telephone numbers and long serial numbers, which a number would spell differently.
_CODE = r"^(0\d+|\+\d{7,}|-?\d{19,})$"
_TIMES = pa.date32(), pa.timestamp("us"), pa.timestamp("us", "UTC")


def stored_names(columns: Sequence[Column], like: Template | None) -> dict[str, Column]:
    stored: dict[str, Column] = {}
    for column in columns:
        name = (like and like.stored_name(column)) or column.name
        stored[f"{name} ({column.position + 1})" if name in stored else name] = column
    return stored


def metadata_table(columns: Mapping[str, Column], known: pa.Schema) -> tuple[pa.Table, list[str]]:
    """The typed columns, and notes on them. One that is `known` keeps its kind of value."""
    typed, notes = {}, []
    for name, column in columns.items():
        kind = known.field(name).type if name in known.names else pa.null()
        typed[name] = _inferred(column) if pa.types.is_null(kind) else _continued(column, kind)
        if pa.types.is_null(kind) and is_text(typed[name].type) and not column.table.typed:
            if column.kind == "number":
                notes.append(f"{_first_misfit(column, _numbers(column))}, so that metadata is text, not numbers")
            elif pc.all(pc.match_substring_regex(typed[name][:100], numerals.YEAR_LAST)).as_py():
                notes.append(f"column {name!r} is text, not dates, which must begin with the year as in 2020-01-31")
    return pa.table(typed), notes


def _text(column: Column) -> pa.ChunkedArray:
    cells = pc.utf8_trim_whitespace(column.cells)
    return pc.if_else(pc.equal(cells, ""), None, cells)


def _values(column: Column) -> pa.ChunkedArray:
    """With null for "n/a" and its like, which among words may be words: NA is also Namibia."""
    cells = numerals.tidy(column.cells)
    infinite = pc.match_substring(cells, "inf", ignore_case=True)
    return pc.if_else(pc.and_not(pc.match_substring_regex(cells, numerals.MISSING), infinite), None, cells)


def _iso(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """2020/1/31 and 2020. 1. 31., as Japanese and Korean spreadsheets write dates, become 2020-01-31."""
    cells = pc.replace_substring_regex(cells, numerals.YEAR_FIRST, r"\1-0\2-0\3\4")
    return pc.replace_substring_regex(cells, r"^(\d{4})-0?(\d\d)-0?(\d\d)( |T|$)", r"\1-\2-\3\4")


def _numbers(column: Column) -> pa.ChunkedArray:
    cells = _values(column)
    return numerals.parse(pc.if_else(pc.match_substring_regex(cells, _CODE), None, cells), column.table.decimal)


def _inferred(column: Column) -> pa.ChunkedArray:
    if column.table.typed or not is_text(column.cells.type):
        return column.cells
    text, values = _text(column), _values(column)
    if text.null_count == len(text):
        return pa.chunked_array([pa.nulls(len(text))])
    if column.kind in ("number", "flag"):
        parsed = _numbers(column) if column.kind == "number" else column.numbers
        return parsed if parsed.null_count == values.null_count else text
    for kind in _TIMES if values.null_count < len(values) else ():
        with suppress(pa.ArrowInvalid):
            _iso(values.drop_null()[:16]).cast(kind)  # a cast that fails is slow, so most fail here
            return _iso(values).cast(kind)
    return text


def _continued(column: Column, kind: pa.DataType) -> pa.ChunkedArray:
    cells = column.cells
    if not is_text(cells.type):
        return cells.cast(kind) if is_text(kind) and not pa.types.is_nested(cells.type) else cells
    if is_text(kind):
        return cells if column.table.typed else _text(column)
    values = _values(column)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        parsed = _numbers(column)
        if parsed.null_count == values.null_count:
            with suppress(pa.ArrowInvalid):  # 2020.0 stays an integer, and 2020.5 widens the column
                return parsed.cast(kind, safe=pa.types.is_integer(kind))
            return parsed
    else:
        values = _iso(values)
        with suppress(pa.ArrowException):
            return values.cast(kind) if values.null_count < len(values) else pa.chunked_array([pa.nulls(len(values))])
        parsed = pa.chunked_array([[_casts(cell, kind) or None for cell in values]], pa.bool_())
    raise ValueError(f"{_first_misfit(column, parsed)}, but the index holds {kind} there.")


def _casts(cell: pa.Scalar, kind: pa.DataType) -> bool:
    with suppress(pa.ArrowException):
        return cell.cast(kind).is_valid
    return False


def _first_misfit(column: Column, parsed: pa.ChunkedArray) -> str:
    row = pc.index(pc.and_(parsed.is_null(), _values(column).is_valid()), True).as_py()
    return f"{column.table.place(row, column.position)} holds {column.cells[row].as_py()[:40]!r}"
