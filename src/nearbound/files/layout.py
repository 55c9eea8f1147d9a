"""Finds the table in a grid of text cells: below a title, under a header or not, among empty rows."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nearbound.files.numerals import MISSING, is_number
from nearbound.files.source import Table, fold

Row = Sequence[str]
SAMPLE_ROWS = 40
_ID_HEADINGS = ("", "id", "name", "index")


@dataclass
class Layout:
    start: int  # the first row of data, counting from 0
    names: Row | None
    notes: list[str]

    def table(self, columns: list[pa.ChunkedArray], lines: np.ndarray, decimal: str | None) -> Table:
        """The cells from `start` on, without the rows and the nameless columns that hold nothing."""
        empty = np.arange(len(lines))
        for column in columns:
            empty = empty[_blank(column.take(empty))] if len(empty) else empty
        if len(empty):
            keep = np.delete(np.arange(len(lines)), empty)
            columns, lines = [column.take(keep) for column in columns], lines[keep]
        names = [name.strip() for name in self.names or ()]
        names += [""] * (len(columns) - len(names))
        used = [
            i for i, cells in enumerate(columns) if names[i] or not (_blank(cells[:1]).all() and _blank(cells).all())
        ]
        names = [names[i] if self.names else str(position) for position, i in enumerate(used, 1)]
        cells = pa.table([columns[i] for i in used], names)
        return Table(cells, bool(self.names), lines, typed=False, decimal=decimal, notes=self.notes)


def _blank(cells: pa.ChunkedArray) -> np.ndarray:
    return pc.equal(pc.utf8_trim_whitespace(cells), "").to_numpy()


def filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row)


def usual_width(rows: Sequence[Row]) -> int:
    """How many cells most rows of data have."""
    rows = [row for row in rows if any(map(is_number, row))] or [row for row in rows if filled(row)]
    return Counter(map(len, rows)).most_common(1)[0][0] if rows else 0


def find_layout(rows: Sequence[Row], header: bool | None, separator: str = "") -> Layout:
    """Find the header and the start of the data in the first rows of a grid."""
    used = [number for number, row in enumerate(rows) if filled(row)]
    if not used:
        raise ValueError("is empty.")
    grid = [rows[number] for number in used]
    top = next(i for i in range(len(grid)) if not _is_title(grid[i], grid[i + 1 :]))
    notes = [f"skipped the text above line {used[top] + 1}"] if top else []
    first = grid[top]
    if header is None:
        header = _is_header(first, grid[top + 1 :], words=separator == " ")
        if header is None:
            raise ValueError(f"line {used[top] + 1} could be column names or data. Give --header or --no-header.")
        if header and any(map(is_number, first)) and not _years(first):
            notes.append(f"line {used[top] + 1} is taken as the header; if it is data, give --no-header")
    if header and len(first) == usual_width(grid[top + 1 :]) - 1 and not any(map(is_number, first)):
        if not any(row[-1].strip() for row in grid[top + 1 :]):
            first = [*first, ""]  # a separator ends each row
        elif separator != ",":  # with commas, the extra cell may be half of a number
            first = ["", *first]  # R leaves the row names without a heading
    return Layout(used[top] + header, first if header else None, notes)


def _is_title(row: Row, below: Sequence[Row]) -> bool:
    cells = [cell for cell in row if cell.strip()]
    if not below or is_number(cells[0]) or sum(map(is_number, cells)) > 1:
        return False
    if len(cells) == 1 and row[0].strip():
        return len(cells) < max(map(filled, below))
    if cells[0].startswith("#") and len(row) != usual_width(below):
        return True
    # Anything longer is a title only above a fuller row of names: otherwise it may be data with gaps.
    for later in below:
        if sum(map(is_number, later)) > 1:
            return filled(later) > len(cells) + 1 and (_counts(later) or _years(later))
        if filled(later) > len(cells) and not any(map(is_number, later)):
            return True
    return False


def _distinct_integers(row: Row) -> list[int]:
    """The row's numbers in order, if they are whole and differ, as numbers that name columns do."""
    numbers = [cell.strip() for cell in row if is_number(cell)]
    whole = sorted({int(number) for number in numbers if number.isdecimal()})
    return whole if len(whole) == len(numbers) > 1 else []


def _counts(row: Row) -> bool:
    """Whether the row's numbers are evenly spaced, as pandas' default names are."""
    return len({b - a for a, b in pairwise(_distinct_integers(row))}) == 1


def _years(row: Row) -> bool:
    numbers = _distinct_integers(row)
    return bool(numbers) and numbers[0] >= 1800 and numbers[-1] <= 2100


def _is_header(first: Row, body: Sequence[Row], words: bool) -> bool | None:
    """None when it cannot be told. In a file of `words`, "name" is as good an id as any."""
    numbers = [cell.strip() for cell in first if is_number(cell)]
    below = [[row[i] for row in body[:10] if i < len(row)] for i in range(len(first))]
    # Words that stand above numbers.
    names = sum(
        not is_number(cell) and not re.match(MISSING, cell.strip()) and any(map(is_number, cells))
        for cell, cells in zip(first, below, strict=True)
    )
    if not numbers:
        return bool(names) or not any(is_number(cell) for cells in below for cell in cells)
    if not body:
        return len(numbers) >= 4 and _years(first) and _counts(first)
    labelled = not words and fold(first[0]) in _ID_HEADINGS and bool(filled(below[0]))
    if names > len(numbers) or (labelled and (bool(first[0].strip()) or _counts(first))):
        return True
    if _years(first) and not any(map(_years, body)) and (len(numbers) >= 4 or not is_number(first[0])):
        return True
    fractions = sum(any(re.search(r"[.,]\d*[1-9]", cell) for cell in cells) for cells in below)
    if not _counts(first) or (len(numbers) > 2 and _counts(body[0])):
        return None if len(_distinct_integers(first)) >= 4 and 2 * fractions > len(numbers) else False
    if names or len(numbers) >= 8 or (fractions and len(numbers) >= 4 and "0" in numbers):
        return True
    return None if fractions and (len(numbers) > 2 or numbers == ["0", "1"]) else False
