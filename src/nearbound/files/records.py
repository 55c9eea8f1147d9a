"""Tables whose rows are records, such as orders or contacts, and which of their rows are equal."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nearbound.files.choice import Choice, select
from nearbound.files.columns import Column, columns_of, vector_columns
from nearbound.files.formats import is_table, naming, read
from nearbound.files.source import Source, Table, is_text, listing
from nearbound.files.texts import FEW_NUMBERS, is_plain, is_prose, text_table


@dataclass
class Records:
    table: Table
    compared: list[Column]
    ids: pa.Array | None  # None where rows go by their numbers
    notes: list[str]

    def originals(self) -> np.ndarray:
        """For each row, the first that equals it."""
        groups = np.zeros(len(self.table.cells), np.int64)
        for column in self.compared:
            groups = _codes(pa.chunked_array([groups * len(groups) + _codes(_cells(column))]))
        return np.unique(groups, return_index=True)[1][groups]

    def unique_id(self) -> str | None:
        """The name of a compared column that numbers the rows, and so sets every one apart."""
        return next((column.name for column in self.compared if column.is_named_id and column.distinct == 1), None)

    def as_texts(self, rows: np.ndarray) -> pa.Array:
        cells = zip(*(_cells(column).take(rows).to_pylist() for column in self.compared), strict=True)
        return pa.array([", ".join(str(cell) for cell in row if cell is not None) for row in cells], pa.large_string())


def _cells(column: Column) -> pa.ChunkedArray:
    stored = column.table.cells.column(column.position)
    return stored if pa.types.is_decimal(stored.type) else column.cells  # which rounds decimals


def _codes(cells: pa.ChunkedArray) -> np.ndarray:
    """Equal cells get equal numbers, which are below the number of cells. Differences that nobody sees do not count."""
    if is_text(cells.type):
        spaced = pc.replace_substring_regex(pc.utf8_normalize(cells, "NFD"), r"[\s\pZ]+", " ")
        cells = pc.utf8_trim_whitespace(spaced)
    try:
        return pc.index_in(cells, cells.unique()).to_numpy().astype(np.int64)
    except pa.ArrowNotImplementedError:  # Arrow hashes no lists and the like
        return _codes(pa.chunked_array([list(map(repr, cells.to_pylist()))], pa.large_string()))


def differing(columns: list[Column], rows: np.ndarray, partners: np.ndarray) -> list[str]:
    """The names of the columns in which any row differs from its partner."""
    both = np.concatenate([rows, partners])
    pairs = ((column.name, _codes(_cells(column).take(both)).reshape(2, -1)) for column in columns)
    return [name for name, codes in pairs if (codes[0] != codes[1]).any()]


def _holds_vectors(table: Table, columns: list[Column]) -> bool:
    """A vector is one column of lists, or many whose names differ only in a number."""
    if table.id_column is not None or any(column.is_vector for column in columns):
        return True
    numbers = vector_columns([column for column in columns if column.kind != "list"])
    stems = [re.sub(r"\d+", "", column.name) for column in numbers]
    return max(map(stems.count, set(stems)), default=0) >= FEW_NUMBERS


def read_records(source: Source, choice: Choice, has_texts: bool, insist: bool) -> Records | None:
    """None for anything but a table without vectors and without prose. If you `insist`, any table will do.

    `has_texts` is what `holds_texts` says.
    """
    table = None
    with naming(source):
        if is_table(source) and (insist or not (has_texts and is_plain(source))):
            table = text_table(source) if has_texts else read(source)
        if not (isinstance(table, Table) and len(table.cells)):
            if insist:
                raise ValueError("is not a table with rows, so --whole-rows does not apply.")
            return None
        names, columns = table.cells.column_names, columns_of(table)
        is_texts = has_texts and (len(columns) == 1 or any(map(is_prose, columns)))
        if not insist and (is_texts or _holds_vectors(table, columns)):
            return None
        id_position = choice.id_position(names)
        wanted = select(names, choice.columns) or [column.position for column in columns if not column.is_index]
        unwanted = {*select(names, [*choice.exclude, *choice.metadata]), id_position}
        if not (compared := [columns[position] for position in dict.fromkeys(wanted) if position not in unwanted]):
            raise ValueError("no column is left to compare.")
    ids = None if id_position is None else columns[id_position]
    summary = f"whole rows are compared, by {listing([column.name for column in compared])}; "
    summary += f"ids from column {ids.name}" if ids else "ids are row numbers from 0"
    notes = [f"{source.path.name}: {note}" for note in (summary, *table.notes)]
    return Records(table, compared, ids.as_ids() if ids else None, notes)
