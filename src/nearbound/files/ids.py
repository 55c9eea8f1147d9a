"""Ids on their way from a file or a command line into an index."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nearbound.files.choice import find, named
from nearbound.files.columns import Column
from nearbound.files.formats import naming, read
from nearbound.files.numerals import exact_integers, whole_numbers
from nearbound.files.source import Matrix, Source, Table, fold, is_text, listing

_TOTALS = ("total", "totals", "grand total", "sum", "average", "mean", "합계", "총계", "평균", "合計", "平均")


def id_remarks(ids: Column) -> list[str]:
    remarks = ["some ids are repeated or missing; --id-column chooses another column"] * (ids.distinct < 1)
    if fold(str(last := ids.cells[-1].as_py())).rstrip(":") in _TOTALS:
        remarks.append(f"the last row, {last!r}, is read as data; if it sums up the others, delete it")
    return remarks


def first_empty(ids: pa.Array) -> int:
    """-1 if there is none."""
    return pc.index(pc.equal(ids, "").fill_null(True) if is_text(ids.type) else ids.is_null(), True).as_py()


def require_usable(ids: pa.Array, content: Matrix | Table, position: int | None) -> None:
    """Refuse an id that is empty or repeated, by its place in the file."""
    place = content.line if isinstance(content, Table) else "row {} (counting from 0)".format
    way_out = "Correct it"
    if isinstance(content, Table) and position is not None:
        name = content.cells.column_names[position] or position + 1
        way_out += f", choose another --id-column, or give --metadata {name!r} if that column is not the ids"
    if (row := first_empty(ids)) >= 0:
        raise ValueError(f"{place(row)} has no id. {way_out}.")
    firsts = pc.index_in(ids, ids).to_numpy()
    if len(repeats := np.flatnonzero(firsts != np.arange(len(ids)))):
        row = repeats[0]
        raise ValueError(f"{place(row)} repeats the id {ids[row].as_py()!r} of {place(firsts[row])}. {way_out}.")


def as_kind(ids: pa.Array, kind: str | None) -> np.ndarray:
    """Ids as an index's "integers" or "strings", since a small file may by chance hold only text that is digits."""
    if kind != "strings" and ids.type == pa.int64():
        return ids.to_numpy()
    text = ids.cast(pa.large_string())
    numeric = kind == "integers" or (kind is None and not is_text(ids.type))
    if numeric and (numbers := whole_numbers(text)) is not None:
        return numbers.to_numpy()
    if kind == "integers":
        odd = next(cell for row, cell in enumerate(text) if exact_integers(text[row : row + 1]) is None)
        raise ValueError(f"The index's ids are integers, and {odd.as_py()!r} is not written as one.")
    return text.to_numpy(zero_copy_only=False)


def as_stored(ids: pa.Array, stored: pa.Array) -> pa.Array:
    """Text ids in the stored ones' Unicode composition. macOS decomposes Korean file names, and keyboards do not."""
    ids, stored = ids.cast(pa.large_string()), stored.cast(pa.large_string())
    if pc.all(known := pc.is_in(ids, stored)).as_py():
        return ids
    alike = stored.take(pc.index_in(pc.utf8_normalize(ids, "NFD"), pc.utf8_normalize(stored, "NFD")))
    return pc.if_else(known, ids, pc.coalesce(alike, ids))


def read_ids(source: Source, column: str | None, usual: str | None) -> pa.Array:
    """The lines of a plain text file, or a table's `column`: by default the one named `usual` or "id"."""
    with naming(source):
        if source.path.suffix.lower() in ("", ".txt") and not column:
            lines = (line.strip() for line in source.text().decode().split("\n"))
            return pa.array([line for line in lines if line], pa.string())
        table = read(replace(source, spaces=False, header=source.header is not False))
        if isinstance(table, Matrix):
            if table.values.ndim != 1:
                raise ValueError(f"holds an array of shape {table.values.shape}, not a list of ids.")
            return pa.array(table.values)
        names = table.cells.column_names
        found = [find(names, column)] if column else [named(names, name) for name in (usual, "id") if name is not None]
        if not table.named and len(names) == 1:
            found.append(0)
        if (position := next((position for position in found if position is not None), None)) is None:
            raise ValueError(
                f"has no column {usual or 'id'!r}. Give --no-header if its first row is an id, or choose with "
                f"--id-column: {listing(names, 20)}."
            )
        ids = Column(table, position).as_ids().drop_null()
        return ids.filter(pc.not_equal(ids, "")) if is_text(ids.type) else ids
