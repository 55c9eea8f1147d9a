"""Readers for Parquet, Arrow, JSON Lines and Excel."""

import io
import json
import re
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from nearbound.files.layout import SAMPLE_ROWS, filled, find_layout
from nearbound.files.numerals import decimal_mark, is_number
from nearbound.files.source import Source, Table


def read_parquet(source: Source) -> Table:
    import pyarrow.parquet

    with source.path.open("rb") as file:
        return _from_arrow(pyarrow.parquet.ParquetFile(file).read())


def read_arrow(source: Source) -> Table:
    file = pa.memory_map(str(source.path))
    # Hugging Face data sets use the stream format under the same extension.
    opener = pa.ipc.open_file if file.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream
    return _from_arrow(opener(file).read_all())


def pandas_index(schema: pa.Schema, rows: int) -> tuple[list[str], tuple[str, range] | None]:
    """The columns that hold a pandas index, and the name and values of one that pandas stored as a range instead."""
    indexes = (schema.pandas_metadata or {}).get("index_columns", [])
    for index in (index for index in indexes if not isinstance(index, str)):
        ids = range(index["start"], index["stop"], index["step"])
        if len(ids) == rows and ids != range(rows):  # a range goes stale when another tool drops rows
            return [], (str(index["name"] or "index"), ids)
    return [index for index in indexes if isinstance(index, str)], None


def with_range(cells: pa.Table, name: str, ids: range) -> pa.Table:
    return cells.append_column(name, pa.array(np.arange(ids.start, ids.stop, ids.step)))


def _from_arrow(cells: pa.Table) -> Table:
    indexes, spaced = pandas_index(cells.schema, len(cells))
    return (
        Table(with_range(cells, *spaced), index_columns=spaced[:1]) if spaced else Table(cells, index_columns=indexes)
    )


def read_json_lines(source: Source) -> Table:
    import pyarrow.json

    data = source.text()
    if re.match(rb"\s*\[", data):
        data = bytearray(re.sub(rb"(?m)^[ \t]*(\[[^{\n]*\])[ \t]*$", rb'{"vector":\1}', data))

    def read(schema: pa.Schema | None = None) -> pa.Table:
        blocks = pyarrow.json.ReadOptions(block_size=1 << 25)
        return pyarrow.json.read_json(pa.BufferReader(data), blocks, pyarrow.json.ParseOptions(schema))

    try:
        cells = read()
    except pa.ArrowInvalid as error:
        raise ValueError(_json_fault(data) or f"{error}.") from error
    # Arrow takes text that looks like a date for one, which would change an id.
    if dates := [(field.name, pa.string()) for field in cells.schema if pa.types.is_timestamp(field.type)]:
        cells = read(pa.schema(dates)).select(cells.column_names)
    lines = np.flatnonzero([not line.isspace() for line in io.BytesIO(data)]) + 1
    quoted = all(pa.types.is_string(kind) or pa.types.is_boolean(kind) for kind in cells.schema.types)  # as from a CSV
    return Table(cells, lines=lines if len(lines) == len(cells) else None, typed=not quoted)


def _json_fault(data: bytearray) -> str | None:
    """Arrow counts rows from the start of a block, so find the line again."""
    odd: list[str] = []
    first: dict[str, object] = {}
    for number, line in enumerate(io.BytesIO(data), 1):
        try:
            record = json.loads(line, parse_int=float, parse_constant=odd.append) if line.strip() else {}
        except json.JSONDecodeError as error:
            return f"line {number} is not valid JSON ({error.msg}). JSON Lines has one object on each line."
        if not isinstance(record, dict):
            return f"line {number} is not a JSON object. JSON Lines has one object on each line."
        if odd:
            return f"line {number} holds {odd[0]}, which is not a finite number."
        for key, value in record.items():
            if value is not None and type(first.setdefault(key, value)) is not type(value):
                return f"line {number}, column {key!r} mixes types: {value!r:.40} follows {first[key]!r:.40}."
    return None


def _sheet(source: Source) -> Any:
    """The workbook's sheet that holds the table."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        with CalamineWorkbook.from_path(source.path) as book:
            shown = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
            names = book.sheet_names if source.dataset else shown
            sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in names}
    except CalamineError as error:
        raise ValueError(f"cannot be read as a workbook ({error}).") from error
    names = [name for name, sheet in sheets.items() if sheet.height]
    if len(names) > 1 and not (source.dataset or source.prose):  # a cover or a page of notes is no candidate
        heads = {name: sheets[name].to_python(nrows=SAMPLE_ROWS) for name in names}
        names = [name for name in names if any(is_number(str(cell)) for row in heads[name] for cell in row)]
    return sheets[source.choose(names)]


def read_excel(source: Source) -> Table:
    sheet = _sheet(source)
    grid = sheet.to_python(skip_empty_area=False)
    texts = (cell for row in grid[:SAMPLE_ROWS] for cell in row if isinstance(cell, str))
    decimal = source.decimal or decimal_mark(texts)

    def as_text(cell: object) -> str:
        return repr(cell).removesuffix(".0").replace(".", decimal or ".") if type(cell) is float else str(cell)

    margin = sheet.start[1] if sheet.start else 0
    rows = [list(map(as_text, row[margin:])) for row in grid]
    top = next((number for number, row in enumerate(rows) if filled(row)), 0)
    layout = find_layout(rows[: top + SAMPLE_ROWS], source.header)
    columns = [pa.chunked_array([cells], pa.string()) for cells in zip(*rows[layout.start :], strict=True)]
    return replace(layout.table(columns, np.arange(layout.start, len(rows)) + 1, decimal), sheet=sheet)
