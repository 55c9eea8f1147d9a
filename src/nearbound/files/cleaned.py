"""Writes a copy of a data file or folder that has only some of its rows."""

import csv
import io
import re
import shutil
import tempfile
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any

import numpy as np

from nearbound.files.formats import READERS, WORKBOOKS, is_table, naming, read
from nearbound.files.output import check_writable, write_table, writing
from nearbound.files.records import Records
from nearbound.files.replacing import replacing
from nearbound.files.source import Source, Table
from nearbound.files.texts import PLAIN_SUFFIXES, Texts

# These are copied line by line, as they are written.
_COPIED = (".csv", ".tsv", ".tab", ".dat", ".vec", ".jsonl", ".ndjson", *PLAIN_SUFFIXES)
_TIME_FORMATS = {date: "yyyy-mm-dd", datetime: "yyyy-mm-dd hh:mm:ss", time: "hh:mm:ss", timedelta: "[h]:mm:ss"}


def check_cleaned(source: Source, target: Path, lines: bool) -> None:
    """Refuse now what could not be written after the work is done."""
    if source.path.is_dir():
        if target.exists() or target.resolve().is_relative_to(source.path.resolve()):
            raise ValueError(f"cannot write {target}: the cleaned folder must be a new one, outside {source.path}.")
        return check_writable(target)
    suffix = source.path.suffix.lower()
    allowed = [suffix] * (lines or suffix in _COPIED)
    if not lines and suffix in READERS and suffix not in PLAIN_SUFFIXES:
        allowed += [".xlsx"] * (suffix in WORKBOOKS)
        allowed += [".parquet", ".jsonl", ".csv", ".tsv"] if is_table(source) else [".npy", ".npz"]
    if allowed and target.suffix.lower() not in allowed:
        names = " or ".join(suffix or "no extension" for suffix in dict.fromkeys(allowed))
        raise ValueError(f"cannot write {target}: a cleaned copy of {source.path.name} must end in {names}.")
    check_writable(target, [source.path])


def write_cleaned(source: Source, found: Texts | Records | None, keep: np.ndarray, target: Path) -> None:
    """`keep` masks the rows. `found` is what was read, unless that was vectors."""
    if found and source.path.is_dir():
        assert found.ids is not None
        return _copy_files(source.path, found.ids.filter(keep).to_pylist(), target)
    if found and found.table is None:
        return _copy_lines(source, np.flatnonzero(~keep), target)
    with naming(source):
        content = found.table if found else read(source)
    assert content is not None
    if not isinstance(content, Table):
        _write_array(content.values[keep], target)
    elif target.suffix.lower() == ".xlsx":
        assert content.lines is not None
        _copy_sheet(content.sheet, content.lines[~keep] - 1, target)
    elif target.suffix.lower() == source.path.suffix.lower() and target.suffix.lower() in _COPIED:
        # A word2vec file begins with its number of words.
        counted = f"{keep.sum()} {content.cells.num_columns - 1}\n" if content.id_column == 0 else None
        _copy_lines(source, _lines_of(content, ~keep, source), target, counted)
    else:
        write_table(content.cells.filter(keep).to_reader(1 << 15), target)


def _write_array(rows: Any, target: Path) -> None:
    is_zipped = target.suffix.lower() == ".npz"
    if not (is_zipped or isinstance(rows, np.ndarray)):
        raise ValueError(f"cannot write {target}: a cleaned copy of sparse rows must end in .npz.")
    with writing(target), replacing(target) as file:
        if isinstance(rows, np.ndarray):
            (np.savez if is_zipped else np.save)(file, rows)
        else:
            from scipy.sparse import save_npz

            save_npz(file, rows)


def _lines_of(table: Table, rows: np.ndarray, source: Source) -> np.ndarray:
    """The lines, from 0, that these rows take in the file. The table counts a record with line breaks in it as one."""
    if table.lines is None:
        raise ValueError(f"{source.path} does not have one row on each line. Write the cleaned rows as .parquet.")
    numbers = table.lines[rows] - 1
    if not table.separator:
        return numbers
    csv.field_size_limit(2**31 - 1)
    records = csv.reader(io.StringIO(source.text().decode()), delimiter=table.separator)
    ends = np.array([0, *(records.line_num for _ in records)])
    return np.flatnonzero(np.repeat(np.isin(np.arange(len(ends) - 1), numbers), np.diff(ends)))


def _copy_lines(source: Source, dropped: np.ndarray, target: Path, heading: str | None = None) -> None:
    """The others keep their encoding and their line ends."""
    unwanted = set(dropped.tolist())
    with source.path.open(encoding=source.encoding, newline="") as old, writing(target), replacing(target) as file:
        new = io.TextIOWrapper(file, source.encoding, newline="")
        lines = (line for number, line in enumerate(old) if number not in unwanted)
        if heading:
            next(lines)
            new.write(heading)
        new.writelines(lines)
        new.detach()


def _copy_sheet(sheet: Any, dropped: np.ndarray, target: Path) -> None:
    """The other rows' values keep their types, so that Excel shows the postcode 02134 as it did."""
    from xlsxwriter import Workbook

    unwanted = set(dropped.tolist())
    rows = (row for number, row in enumerate(sheet.to_python(skip_empty_area=False)) if number not in unwanted)
    options = {"constant_memory": True, "use_zip64": True, "nan_inf_to_errors": True}
    with writing(target), replacing(target) as file, Workbook(file, options) as book:
        page = book.add_worksheet(re.sub(r"[][:*?/\\']", " ", sheet.name)[:31])
        formats = {kind: book.add_format({"num_format": code}) for kind, code in _TIME_FORMATS.items()}
        for number, row in enumerate(rows):
            for place, cell in enumerate(row):
                if not isinstance(cell, str):
                    page.write(number, place, cell, formats.get(type(cell)))
                elif cell:  # `write` would take some texts for formulas or links
                    page.write_string(number, place, cell)


def _copy_files(folder: Path, names: list[str], target: Path) -> None:
    """The new folder appears only once it is complete."""
    with writing(target), tempfile.TemporaryDirectory(prefix=".nearbound-", dir=target.resolve().parent) as drafts:
        for name in names:
            (path := Path(drafts, "cleaned", name)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(folder / name, path)
        Path(drafts, "cleaned").rename(target)
