"""Reads texts: a folder of files, a file with one on each line, or a column of a table."""

import csv
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nearbound.files.choice import Choice, find, named, select
from nearbound.files.columns import Column, columns_of, id_column, vector_columns
from nearbound.files.formats import READERS, is_table, naming, read
from nearbound.files.ids import id_remarks, require_usable
from nearbound.files.layout import SAMPLE_ROWS
from nearbound.files.metadata import metadata_table, stored_names
from nearbound.files.numerals import is_number
from nearbound.files.source import Source, Table, Undecodable, fold, is_text, listing
from nearbound.files.template import Template
from nearbound.files.wording import counted
from nearbound.runtime.progress import report, reporting

PLAIN_SUFFIXES = ("", ".txt", ".text", ".md", ".markdown", ".rst", ".log")
_TEXT_NAMES = (
    *("text", "body", "content", "contents", "document", "passage", "sentence", "review", "comment", "message"),
    *("abstract", "description", "본문", "내용", "텍스트", "本文", "内容", "テキスト"),
)
_PROSE_BYTES = 40  # the mean length from which a column is taken for prose, whatever its name
FEW_NUMBERS = 8  # columns; with more, they are a vector and the prose describes it


@dataclass
class Texts:
    texts: pa.LargeStringArray
    ids: pa.Array | None = None  # None where texts go by their numbers
    metadata: pa.Table | None = None
    notes: list[str] = field(default_factory=list)
    text_name: str | None = None  # in a table with a header, the columns that were used
    id_name: str | None = None
    table: Table | None = None  # the whole table, if it is one
    others: list[Column] = field(default_factory=list)  # its columns beside the texts and any ids


def is_plain(source: Source) -> bool:
    """Whether it is a folder or a file of bare lines, where `holds_texts` can tell from a glance."""
    suffix = source.path.suffix.lower()
    return source.path.is_dir() or (suffix in PLAIN_SUFFIXES and not (suffix in READERS and _is_exported(source)))


def _first_lines(source: Source) -> list[str]:
    with source.path.open(encoding=source.encoding) as file:
        return file.readlines(1 << 16)[:SAMPLE_ROWS]


def _is_exported(source: Source) -> bool:
    """Spreadsheets save tabbed tables as .txt. Their first row has names: of texts, or above numbers."""
    try:
        names, *rows = csv.reader(_first_lines(source), delimiter="\t")
    except (ValueError, OSError, LookupError, csv.Error):  # the reader will say what is wrong
        return False
    rows = rows[:-1] or rows  # the last may be cut short
    if len(names) < 2 or any(map(is_number, names)) or {len(row) for row in rows if row} != {len(names)}:
        return False
    numeric = any(all(map(is_number, cells)) for cells in zip(*filter(None, rows), strict=True))
    return numeric or any(fold(name) in _TEXT_NAMES for name in names)


def holds_texts(source: Source, beside_numbers: bool = True) -> bool:
    """Whether a path holds texts rather than vectors. A table is read to tell.

    With `beside_numbers`, a few numeric columns beside one of prose are taken to describe the texts.
    """
    suffix = source.path.suffix.lower()
    if suffix in PLAIN_SUFFIXES and suffix not in READERS and not source.path.is_dir():
        return True
    try:
        if source.path.is_dir():  # shards of vectors may come with a README
            suffixes = [path.suffix.lower() for path in _files(source.path)]
            shards = sum(suffix in READERS and suffix not in PLAIN_SUFFIXES for suffix in suffixes)
            return not shards or shards < sum(suffix in PLAIN_SUFFIXES[1:] for suffix in suffixes)
        if is_plain(source):
            return _has_lines_of_words(source)
        table = text_table(source) if is_table(source) else None
        if table and table.separator and table.cells.num_columns == 1:  # or spaces set its columns apart
            return _has_lines_of_words(source)
    except (ValueError, OSError, LookupError, pa.ArrowException):  # the reader of vectors will say what is wrong
        return False
    if table is None or not len(table.cells):
        return False
    columns = columns_of(table)
    if any(column.is_vector for column in columns) or not (worded := _worded(columns)):
        return False
    numbers = len(vector_columns([column for column in columns if column.kind != "list"]))
    return not numbers or (beside_numbers and any(map(is_prose, worded)) and numbers < FEW_NUMBERS)


def _has_lines_of_words(source: Source) -> bool:
    """In a file of vectors, numbers are common, and every line below the heading has some."""
    lines = [cells for line in _first_lines(source) if (cells := re.findall(r'[^\s,;|"]+', line))]
    numbers = [sum(map(is_number, cells)) for cells in lines]
    return bool(lines) and not (all(numbers[len(lines) // 2 :]) and 4 * sum(numbers) >= sum(map(len, lines)))


def read_texts(
    source: Source,
    choice: Choice = Choice(),  # noqa: B008
    column: str | None = None,
    *,
    lines: bool = False,
    whole: bool = False,
    usual: tuple[str | None, str | None] = (None, None),
    metadata: pa.Schema | None = None,
    storing: bool = False,
) -> Texts:
    """Read a folder, a plain file or a table.

    Args:
        column: The table's column of texts. By default, one with a name such as "text", or else the longest.
        lines: Take each line for a text, whatever the file's extension.
        whole: Take a plain file for one text, with its name as the id.
        usual: The columns in which an earlier table had its texts and its ids.
        metadata, storing: As for `read_vectors`.
    """
    if source.path.is_dir():
        found = _from_folder(source)
    else:
        with naming(source):
            if whole and source.path.suffix.lower() in PLAIN_SUFFIXES and not (lines or column):
                texts, ids = (pa.array([cell], pa.large_string()) for cell in (source.text()[:-1], source.path.name))
                found = Texts(texts, ids, notes=["one text; its id is the file's name"])
            elif lines or (is_plain(source) and not column):
                found = _from_lines(source)
            else:
                found = _from_table(text_table(source), choice, column, usual, metadata, storing)
    if found.table is None and (column or choice != Choice()):
        raise ValueError(f"{source.path} is not read as a table, so it has no columns to choose or to test.")
    found.notes = [f"{source.path.name or source.path}: {note}" for note in found.notes]
    return found


def _files(folder: Path) -> Iterator[Path]:
    """Hidden files and folders, such as .git, are no documents."""

    def fail(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=fail):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def _from_folder(source: Source) -> Texts:
    names, skipped = [], set()
    for path in _files(source.path):
        # Mail and news folders number their files.
        if (path.suffix.lower() in PLAIN_SUFFIXES or path.suffix[1:].isdecimal()) and path.is_file():
            names.append(path.relative_to(source.path).as_posix())
        else:
            skipped.add(path.suffix.lower())
    others = f"skipped files ending in {listing(sorted(skipped))}"
    if not names:
        known = listing(PLAIN_SUFFIXES[1:])
        raise ValueError(f"{source.path} has no text files ({known} or no extension){f'; {others}' * bool(skipped)}.")
    names.sort()
    texts: list[bytearray] = []
    for name in names:
        report(f"Reading {source.path.name}", len(texts), len(names))
        with naming(file := replace(source, path=source.path / name)), reporting(None):
            name.encode()  # an id must be valid Unicode too
            try:
                texts.append(file.text()[:-1])
            except Undecodable as error:
                raise ValueError(f"{error} If only some files have it, save those as UTF-8.") from error
    notes = [f"{counted(len(names), 'text')}, one a file; ids are their paths", *[others] * bool(skipped)]
    return Texts(pa.array(texts, pa.large_string()), pa.array(names, pa.large_string()), notes=notes)


def _from_lines(source: Source) -> Texts:
    """Empty lines are texts too, so that an id is always the line's number less one."""
    if not source.path.stat().st_size:
        raise ValueError("is empty.")
    data = np.frombuffer(source.text(), np.uint8)
    ends = np.flatnonzero(breaks := data == ord("\n"))
    starts = np.concatenate([[0], ends - np.arange(len(ends))])
    texts = pa.LargeStringArray.from_buffers(len(ends), pa.py_buffer(starts), pa.py_buffer(data[~breaks]))
    return Texts(texts, notes=[f"{counted(len(texts), 'text')}, one a line; ids are line numbers from 0"])


def text_table(source: Source) -> Table:
    """Nothing tells a row of words from a row of names, so there is a header unless the user says otherwise."""
    content = read(replace(source, spaces=False, prose=True, header=source.header is not False))
    if not isinstance(content, Table):
        raise ValueError("holds an array of numbers, where texts are needed.")
    return content


def _worded(columns: list[Column]) -> list[Column]:
    return [column for column in columns if column.kind == "text"]


def _mean_length(column: Column) -> float:
    return pc.mean(pc.binary_length(column.cells)).as_py() or 0


def is_prose(column: Column) -> bool:
    return column.kind == "text" and (fold(column.name) in _TEXT_NAMES or _mean_length(column) >= _PROSE_BYTES)


def _text_column(candidates: list[Column], usual: str | None, names: list[str]) -> Column:
    if found := [column for column in candidates if usual and fold(column.name) == fold(usual)]:
        return found[0]
    worded = [column for column in _worded(candidates) if not column.is_named_id]
    if not worded:
        raise ValueError(f"has no column of texts. Choose with --text-column: {listing(names, 20)}.")
    return max([column for column in worded if fold(column.name) in _TEXT_NAMES] or worded, key=_mean_length)


def _from_table(
    table: Table,
    choice: Choice,
    name: str | None,
    usual: tuple[str | None, str | None],
    schema: pa.Schema | None,
    storing: bool,
) -> Texts:
    if choice.columns:
        raise ValueError("is read as texts, so --columns does not apply. --text-column chooses their column.")
    if not len(table.cells):
        raise ValueError("has no rows of data.")
    names, columns = table.cells.column_names, columns_of(table)
    declared, excluded = set(select(names, choice.metadata)), set(select(names, choice.exclude))
    id_position = choice.id_position(names, None if usual[1] is None else named(names, usual[1]))
    free = [column for column in columns if column.position not in {*declared, *excluded, id_position}]
    chosen = columns[find(names, name)] if name else _text_column(free, usual[0], names)
    is_stand_in = storing and not name and usual[0] and fold(usual[0]) != fold(chosen.name)
    if is_stand_in and schema and named(schema.names, chosen.name) is not None:
        raise ValueError(f"lacks the column {usual[0]!r}, which holds the texts. Name another with --text-column.")
    if not (is_text(chosen.cells.type) or pa.types.is_null(chosen.cells.type)):
        raise ValueError(f"its column {chosen.name!r} holds {chosen.cells.type}, not texts.")
    texts = chosen.cells.cast(pa.large_string()).fill_null("").combine_chunks()
    texts.validate(full=True)  # a writer can put any bytes into a Parquet or Arrow file

    # Titles and other prose would be poor ids, and are better kept as metadata.
    labels = [c for c in free if c is not chosen and (c.is_named_id or c.is_index or c.position == 0)]
    labels = [c for c in labels if c.is_named_id or (c.distinct == 1 and (c.kind != "text" or _mean_length(c) < 60))]
    ids = id_column(labels) if id_position is None else columns[id_position]
    if storing and ids:
        require_usable(ids.as_ids(), table, ids.position)
    asked = declared | choice.tested(names)
    rest = [c for c in columns if not (c is chosen or c is ids or c.is_index or c.position in excluded)]
    kept = [] if schema is None else [column for column in columns if column in rest or column.position in asked]
    known = Template(0, metadata=dict.fromkeys(schema.names)) if schema else None
    metadata, remarks = metadata_table(stored_names(kept, known), schema) if kept else (None, [])

    summary = f"{counted(len(texts), 'text')} from column {chosen.name}; "
    summary += f"ids from column {ids.name}" if ids else "ids are row numbers from 0"
    summary += f"; metadata from {listing([column.name for column in kept])}" * bool(kept)
    text_name, id_name = (chosen.name, ids.name if ids else None) if table.named else (None, None)
    notes = [summary, *table.notes, *remarks, *(id_remarks(ids) if ids else ())]
    others = [column for column in rest if not column.is_named_id]
    return Texts(texts, ids and ids.as_ids(), metadata, notes, text_name, id_name, table, others)
