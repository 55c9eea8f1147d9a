"""Reads text tables: CSV with any usual separator, and columns set apart by spaces, such as word2vec and GloVe."""

import csv
import io
import re
from itertools import islice, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.csv

from nearbound.files.layout import SAMPLE_ROWS, Row, find_layout, usual_width
from nearbound.files.numerals import complaint, decimal_mark, is_number
from nearbound.files.source import Source, Table
from nearbound.files.wording import counted

_SEPARATORS = "\t;|, "  # the earlier wins a tie
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_SAMPLE_BYTES = 1 << 20
_BLOCK_BYTES = 1 << 25


def read_delimited(source: Source) -> Table:
    data = source.text()
    head = data[: data.find(b"\n", _SAMPLE_BYTES) + 1 or None].decode()
    csv.field_size_limit(max(csv.field_size_limit(), len(head)))
    possible = _SEPARATORS if source.spaces else _SEPARATORS.replace(" ", "")
    samples = {separator: _sample(head, separator) for separator in possible if separator in head or separator == ","}
    fit = _evenness if source.prose else _fit
    spacious = (mark for mark in samples if mark == "\t" or (mark != " " and f"{mark} " in head))
    if any(_parts_cells(samples[mark]) for mark in spacious):
        samples.pop(" ", None)
    separator = max(samples, key=lambda separator: fit(samples[separator])) if len(samples) > 1 else ","
    rows, spaced = samples[separator], separator == " "

    promised = _word2vec_count(rows) if spaced else None
    if promised is not None:
        rows[0] = []
    layout = find_layout(rows, False if promised else source.header, separator)
    body = rows[layout.start :]
    width = usual_width(body) or len(layout.names or ())
    if layout.names and (len(layout.names) < width or any(map(str.strip, layout.names[width:]))):
        width = len(layout.names)  # the header has the last word, so the rows that differ from it are reported

    cells = [cell.strip() for row in body for cell in row]
    decimal = source.decimal or decimal_mark(cells)
    # Semicolons are the habit where a point groups thousands.
    if decimal is None and separator == ";" and (unclear := next(filter(_THOUSANDS.fullmatch, cells), None)):
        raise ValueError(f"{complaint(unclear, None)}.")
    if spaced:
        data, separator = _spaces_to_tabs(data, width), "\t"
    columns, lines = _parse(data, separator, not spaced, layout.start, width)
    table = layout.table(columns, lines, decimal)
    table.separator = None if spaced else separator
    if promised is not None:
        table.id_column = 0
        if promised != len(table.cells):
            table.notes.append(f"its first line promises {promised:,} words but it holds {len(table.cells):,}")
    return table


def _sample(head: str, separator: str) -> list[Row]:
    lines = io.StringIO(head)
    # Only ASCII spaces part words, and a quotation mark is a word like any other.
    rows = (re.findall(r"\S+", line, re.ASCII) for line in lines)
    return list(islice(rows if separator == " " else csv.reader(lines, delimiter=separator), SAMPLE_ROWS))


def _fit(rows: list[Row]) -> tuple[float, int]:
    """The right separator splits the rows, and leaves the most digits in cells that are numbers."""
    digits = sum(len(re.findall(r"\d", cell)) for row in rows[-8:] for cell in row if is_number(cell))
    return usual_width(rows[-8:]) > 1, digits


def _parts_cells(rows: list[Row]) -> bool:
    """Whether a separator leaves no run of numbers in a cell. Spaces then lie within names, such as "Room 12"."""
    pairs = (pair for row in rows[-8:] for cell in row if not is_number(cell) for pair in pairwise(cell.split()))
    return usual_width(rows[-8:]) > 1 and not any(all(map(is_number, pair)) for pair in pairs)


def _evenness(rows: list[Row]) -> tuple[float, int]:
    """The right separator gives the header and the other rows one width. Without such a one, there is one column."""
    widths = [len(row) for row in rows if any(row)] or [0]
    usual = max(widths, key=widths.count)
    return widths.count(usual) / len(widths) * (1 if usual > 1 else 0.7), usual


def _word2vec_count(rows: list[Row]) -> int | None:
    """The number of words, if the first line is word2vec's "words dimensions"."""
    if len(rows) > 1 and len(rows[0]) == 2 and all(map(str.isdecimal, rows[0])):
        count, dim = map(int, rows[0])
        if dim > 1 and usual_width(rows[1:]) == dim + 1:
            return count
    return None


def _spaces_to_tabs(data: bytearray, width: int) -> bytearray:
    tabbed = bytearray()
    for line in map(bytes.strip, io.BytesIO(data)):
        if line.count(b" ") == width - 1 and b"  " not in line and b"\t" not in line:
            tabbed += line.replace(b" ", b"\t")
        else:
            cells = line.split()
            extra = len(cells) - width
            if extra > 0 and not any(is_number(cell.decode()) for cell in cells[1 : extra + 1]):
                cells[: extra + 1] = [b" ".join(cells[: extra + 1])]  # a few of GloVe's words hold spaces
            tabbed += b"\t".join(cells)
        tabbed += b"\n"
    return tabbed


def _parse(
    data: bytearray, separator: str, quoted: bool, start: int, width: int
) -> tuple[list[pa.ChunkedArray], np.ndarray]:
    """Every cell as text, so that the id 007 survives, and each row's line number."""
    names = [str(i) for i in range(width)]
    misfits = []

    def set_aside(row: pa.csv.InvalidRow) -> str:
        misfits.append(row)
        return "skip"

    def read(careful: bool) -> pa.Table:
        # Only a single thread knows the line numbers.
        return pa.csv.read_csv(
            pa.BufferReader(data),
            pa.csv.ReadOptions(
                column_names=names, skip_rows_after_names=start, block_size=_BLOCK_BYTES, use_threads=not careful
            ),
            pa.csv.ParseOptions(
                delimiter=separator,
                quote_char='"' if quoted else False,
                newlines_in_values=quoted and b'"' in data,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside if careful else None,
            ),
            pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )

    try:
        table = read(careful=False)
    except pa.ArrowInvalid:
        table = read(careful=True)
    for row in misfits:
        if row.text.strip(f"{separator} \t") and not (row.text.startswith("#") and row.actual_columns == 1):
            cells = counted(row.actual_columns, "cell")
            raise ValueError(f"line {row.number} has {cells} where {width} are expected: {row.text[:60]!r}.")
    lines = np.arange(len(table) + len(misfits)) + start + 1
    lines = lines[~np.isin(lines, [row.number for row in misfits])]
    # Arrow lets an open quotation swallow the rest of the file, and with it the last line feed.
    if len(table) and table.columns[-1][-1].as_py().endswith("\n") and not data.endswith(b'\n"\n'):
        raise ValueError(f"line {lines[-1]} opens a quotation mark that is never closed.")
    return table.columns, lines
