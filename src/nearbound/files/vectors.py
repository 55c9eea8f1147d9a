"""Reads a file of any supported format as vectors with ids."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from nearbound.files import arrays, delimited, tables
from nearbound.files.columns import Column, id_column, vector_columns
from nearbound.files.source import Matrix, Source, Table, fold, listing
from nearbound.runtime.progress import report

READERS: dict[str, Callable[[Source], Matrix | Table]] = {
    **dict.fromkeys([".csv", ".tsv", ".txt", ".vec", ".tab", ".dat"], delimited.read_delimited),
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], tables.read_excel),
    **dict.fromkeys([".parquet", ".pq"], tables.read_parquet),
    **dict.fromkeys([".arrow", ".feather", ".ipc"], tables.read_arrow),
    **dict.fromkeys([".jsonl", ".ndjson"], tables.read_json_lines),
    ".npy": arrays.read_npy,
    ".npz": arrays.read_npz,
    **dict.fromkeys(arrays.VECS_TYPES, arrays.read_vecs),
    **dict.fromkeys([".hdf5", ".h5"], arrays.read_hdf5),
}
_TOTALS = ("total", "totals", "grand total", "sum", "average", "mean", "합계", "총계", "평균", "合計", "平均")
_CHUNK_VALUES = 1 << 20


@dataclass(frozen=True)
class Choice:
    """The columns that the user asked for: names, numbers from 1 or ranges `first:last`, joined by commas."""

    columns: Sequence[str] = ()
    exclude: Sequence[str] = ()
    id_column: str | None = None


@dataclass
class Vectors:
    values: np.ndarray  # (rows, dim), in the file's own type
    ids: pa.Array | None  # None where rows go by their numbers
    headings: list[str] | None  # of all the file's columns, if it has a header
    total: int  # how many columns the file has
    positions: list[int]  # the columns that make the vector
    id_position: int | None = None
    notes: list[str] = field(default_factory=list)
    is_array: bool = False

    def dimension_name(self, dimension: int) -> str:
        if len(self.positions) != self.values.shape[1]:
            return f"dimension {dimension + 1}"
        position = self.positions[dimension]
        return f"column {repr(self.headings[position]) if self.headings else position + 1}"


def read_vectors(source: Source, choice: Choice = Choice(), like: Vectors | None = None) -> Vectors:
    """Read data or, given the data as `like`, queries with the same columns in the same order."""
    with _naming(source):
        reader = READERS.get(source.path.suffix.lower())
        if source.path.is_dir():
            raise ValueError("is a folder, not a file.")
        size = source.path.stat().st_size
        if reader is None:
            raise ValueError(f"is not of a known format. The extensions read are {', '.join(READERS)}.")
        if not size:
            raise ValueError("is empty.")
        report(f"Reading {source.path.name}", 0, size)
        content = reader(source)
        report(f"Reading {source.path.name}", size, size)
        vectors = (
            _from_table(content, choice, like) if isinstance(content, Table) else _from_matrix(content, choice, like)
        )
        if like and vectors.values.shape[1] != like.values.shape[1]:
            raise ValueError(
                f"the queries have {vectors.values.shape[1]} dimensions but the data has {like.values.shape[1]} "
                f"(read as {vectors.notes[0]})."
            )
    vectors.notes = [f"{source.path.name}: {note}" for note in vectors.notes]
    return vectors


@contextmanager
def _naming(source: Source) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"{source.path}: {error.strerror or error}.") from error
    except (ValueError, pa.ArrowException) as error:
        raise ValueError(f"{source.path}: {error}") from error


def _from_matrix(matrix: Matrix, choice: Choice, like: Vectors | None) -> Vectors:
    values = matrix.values[None] if matrix.values.ndim == 1 and like else matrix.values
    if values.ndim != 2 or not values.size or values.dtype.kind not in "biuf":
        raise ValueError(f"holds {values.dtype} of shape {values.shape}, but vectors are numbers in rows and columns.")
    total, ids = values.shape[1], matrix.ids
    names = [str(position + 1) for position in range(total)]
    if like:
        same = like.is_array and total == like.total
        positions, id_position = (like.positions, like.id_position) if same else (list(range(total)), None)
    else:
        id_position = _find(names, choice.id_column) if choice.id_column else None
        positions = _allowed(names, choice, id_position)
    if id_position is not None:
        ids = pa.array(values[:, id_position])
    if positions != list(range(total)):
        values = values[:, positions]
    step = max(1, _CHUNK_VALUES // total)
    for start in range(0, len(values) if values.dtype.kind == "f" else 0, step):
        if not (finite := np.isfinite(values[start : start + step])).all():
            row, column = np.argwhere(~finite)[0]
            raise ValueError(f"row {start + row} (counting from 0) holds {values[start + row, column]}.")
    notes = [f"{_shape(values)}, {values.dtype}", *matrix.notes]
    return Vectors(values, ids, None, total, positions, id_position, notes, is_array=True)


def _from_table(table: Table, choice: Choice, like: Vectors | None) -> Vectors:
    if not len(table.cells):
        raise ValueError("has no rows of data.")
    names = table.cells.column_names
    columns = [Column(table, position) for position in range(len(names))]
    id_position = table.id_column
    if like:
        chosen, id_position = _matching(table, columns, like)
    else:
        id_position = _find(names, choice.id_column) if choice.id_column else id_position
        chosen = [columns[position] for position in _allowed(names, choice, id_position)]
        chosen = chosen if choice.columns else vector_columns(chosen)
    if not chosen:
        raise ValueError(f"has no columns of numbers to use as a vector. Its columns are: {listing(names, 20)}.")

    values = _join(chosen)
    positions = [column.position for column in chosen]
    rest = [columns[position] for position in sorted(set(range(len(names))) - set(positions))]
    ids = id_column(rest) if id_position is None else columns[id_position]

    def describe(group: Sequence[Column]) -> str:
        return f"column{'s' * (len(group) > 1)} {listing([column.name for column in group])}"

    summary = f"{_shape(values)} from {describe(chosen)}; "
    summary += f"ids from {describe([ids])}" if ids else "ids are row numbers from 0"
    if unused := [column for column in rest if column is not ids]:
        summary += f"; not used: {describe(unused)}"
    notes = [summary, *table.notes]
    if ids and ids.distinct < 1:
        notes.append("some ids are repeated or missing; --id-column chooses another column")
    if ids and fold(str(ids.cells[-1].as_py())).rstrip(":") in _TOTALS:
        notes.append(f"the last row, {ids.cells[-1].as_py()!r}, is read as data; if it sums up the others, delete it")
    headings = names if table.named else None
    return Vectors(values, ids and ids.as_ids(), headings, len(names), positions, ids.position if ids else None, notes)


def _shape(values: np.ndarray) -> str:
    rows, dim = values.shape
    return f"{rows:,} row{'s' * (rows > 1)} of {dim:,} value{'s' * (dim > 1)}"


def _join(columns: Sequence[Column]) -> np.ndarray:
    parts = []
    for column in columns:
        parts.append(column.values())
        report("Reading numbers", len(parts), len(columns))
    if len(parts) == 1:
        return parts[0]
    dtype = np.result_type(*{part.dtype for part in parts})
    if dtype.kind == "f" and all(part.dtype.kind in "iu" and part.min() >= 0 for part in parts):
        dtype = np.dtype(np.uint64)  # NumPy would round 64-bit signatures to floats
    values = np.empty((len(parts[0]), sum(part.shape[1] for part in parts)), dtype)
    for start in range(0, len(values), 4096):  # a block stays in the cache while its columns are filled in
        block = slice(start, start + 4096)
        np.concatenate([part[block] for part in parts], axis=1, out=values[block], casting="unsafe")
    return values


def _matching(table: Table, columns: list[Column], like: Vectors) -> tuple[list[Column], int | None]:
    """The columns of a query file that stand for the data's vector, and for its ids if that is known."""
    names, dim = table.cells.column_names, like.values.shape[1]
    if table.named and like.headings:
        wanted = [like.headings[position] for position in like.positions]
        same = names == like.headings  # which settles repeated names too
        found = like.positions if same else [_named(names, name) for name in wanted]
        id_name = None if like.id_position is None else like.headings[like.id_position]
        if missing := [name for name, position in zip(wanted, found, strict=True) if position is None]:
            # A list holds its own order, so on either side its name need not match.
            if len(wanted) == dim and not any(column.kind == "list" for column in columns):
                raise ValueError(f"lacks these columns of the data: {listing(missing)}. It has: {listing(names, 20)}.")
        else:
            id_position = like.id_position if same else _named(names, id_name) if id_name else None
            return [columns[position] for position in found if position is not None], id_position
    elif not table.named and len(names) == like.total:
        chosen = [columns[position] for position in like.positions]
        named_by = None if like.id_position is None else columns[like.id_position]
        # Fractions where the data has its ids mean that the queries are wider, not that they have ids.
        wider = named_by and named_by.kind == "number" and named_by.integers is None
        if not wider and all(column.kind != "text" for column in chosen):
            return chosen, like.id_position
    return vector_columns([column for column in columns if column.position != table.id_column], dim), table.id_column


def _allowed(names: Sequence[str], choice: Choice, id_position: int | None) -> list[int]:
    wanted = _select(names, choice.columns) if choice.columns else range(len(names))
    unwanted = {*_select(names, choice.exclude), id_position}
    if not (allowed := [position for position in dict.fromkeys(wanted) if position not in unwanted]):
        raise ValueError("no column is left for the vector.")
    return allowed


def _select(names: Sequence[str], requests: Sequence[str]) -> list[int]:
    positions: list[int] = []
    for request in requests:
        # A name may itself hold a comma or a colon.
        for part in [request] if _named(names, request) is not None else filter(str.strip, request.split(",")):
            if ":" in part and _named(names, part) is None:
                first, last = sorted(_find(names, end) for end in part.split(":", 1))
                positions += range(first, last + 1)
            else:
                positions.append(_find(names, part))
    return positions


def _named(names: Sequence[str], name: str) -> int | None:
    found = [i for i, other in enumerate(names) if other == name]
    found = found or [i for i, other in enumerate(names) if fold(other) == fold(name)]
    if len(found) > 1:
        raise ValueError(f"has {len(found)} columns named {name!r}. Rename them, or choose by number.")
    return found[0] if found else None


def _find(names: Sequence[str], name: str) -> int:
    if (position := _named(names, name)) is not None:
        return position
    if re.fullmatch(r"\s*\d+\s*", name) and 1 <= int(name) <= len(names):
        return int(name) - 1
    raise ValueError(f"has no column {name.strip()!r}. Its columns are: {listing(names, 20)}.")
