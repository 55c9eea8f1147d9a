"""Reads a log of ratings or other interactions, and a table that describes its items."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nearbound.files import numerals
from nearbound.files.choice import find
from nearbound.files.columns import Column, columns_of
from nearbound.files.delimited import read_delimited
from nearbound.files.formats import READERS, naming, read
from nearbound.files.ids import first_empty, require_usable
from nearbound.files.metadata import metadata_table, stored_names
from nearbound.files.roles import ROLES, is_named, item_columns, kind_of_weight
from nearbound.files.source import Source, Table, is_text, listing
from nearbound.files.tables import read_excel

_TEXT = (".data", ".item", ".base", ".test", ".inter")  # as MovieLens and RecBole name their tables
_SAMPLE_BYTES = 1 << 18
_EARLIEST_TIME = 10**7  # a number above it is a date or a time, not a weight
NONE = "none"


class Roles(NamedTuple):
    """The columns that the user named. NONE says that there is no such column."""

    user: str | None = None
    item: str | None = None
    weight: str | None = None
    time: str | None = None


class Ratings(NamedTuple):
    users: pa.Array
    items: pa.Array
    weights: np.ndarray | None
    times: pa.ChunkedArray | None
    kind: str | None  # "ratings" or "counts", where the name of the weights' column tells
    items_name: str
    notes: list[str]


@dataclass(frozen=True)
class _Text(Source):
    """Also reads MovieLens's "::" as a separator."""

    sampled: bool = False

    def text(self) -> bytearray:
        data = super().text()
        first = bytes(data[: data.find(b"\n")])
        colons = rb"[\w.]+(::[\w.]+)+" if self.path.suffix.lower() in (".csv", ".tsv") else rb"\w+::.+"
        data = data[: data.find(b"\n", _SAMPLE_BYTES) + 1 or None] if self.sampled else data
        return data.replace(b"::", b"\t") if re.fullmatch(colons, first) else data


def _read_table(source: Source, sampled: bool = False) -> Table:
    suffix = source.path.suffix.lower()
    text = _Text(**asdict(replace(source, spaces=False)), sampled=sampled)
    reader = read_delimited if suffix in _TEXT else read
    is_delimited = suffix in _TEXT or READERS.get(suffix) is read_delimited
    table = reader(text if is_delimited else source)
    # Titles hold spaces, so those part columns only where nothing else does.
    if is_delimited and isinstance(table, Table) and table.cells.num_columns < 2:
        table = reader(replace(text, spaces=True))
    if not isinstance(table, Table):
        raise ValueError("holds an array, where a table is needed.")
    if not len(table.cells):
        raise ValueError("has no rows.")
    return table


def _has_header(source: Source, roles: Roles) -> bool | None:
    """A log's first row is data unless it looks like names. A table of vectors has other habits."""
    if any(name and name != NONE and not name.isdecimal() for name in roles):
        return True
    if READERS.get(source.path.suffix.lower(), read_delimited) not in (read_delimited, read_excel):
        return None
    try:
        table = _read_table(replace(source, header=False), sampled=True)
    except (ValueError, pa.ArrowException):
        return None
    columns = [[cell.strip() for cell in cells[:2000].to_pylist()] for cells in table.cells.columns]
    if sum(any(is_named(cells[0], role) for role in ROLES) for cells in columns) > 1:
        return True
    for first, *rest in columns:
        if first and not numerals.is_number(first) and rest and all(map(numerals.is_number, rest[:50])):
            return not any(numerals.is_number(cells[0]) and cells[0] != "0" for cells in columns)
    named = any(is_named(first, role) and first not in rest for first, *rest in columns for role in ("user", "item"))
    return named and not any(numerals.is_number(cells[0]) for cells in columns)


def _is_time(column: Column) -> bool:
    sample = Column(replace(column.table, cells=column.table.cells[:1000]), column.position)
    if sample.kind == "number":
        return (pc.min(sample.numbers).as_py() or 0) > _EARLIEST_TIME
    return pa.types.is_temporal(metadata_table({"": sample}, pa.schema([]))[0].schema.types[0])


def _assign(table: Table, roles: Roles) -> dict[str, Column]:
    """By the user's word, then by name, and then by position and content."""
    names = table.cells.column_names
    asked = {role: name for role, name in roles._asdict().items() if name}
    found = {role: find(names, name) for role, name in asked.items() if name != NONE or role in ("user", "item")}
    if len(set(found.values())) < len(found):
        raise ValueError("one column cannot play two parts. Check the --...-column options.")
    columns = columns_of(table)

    def choose(role: str, suits: Callable[..., object]) -> None:
        if role not in found and role not in asked:
            free = (column for column in columns if column.position not in found.values())
            with suppress(StopIteration):
                found[role] = next(filter(suits, free)).position

    for role in ("user", "item"):
        choose(role, lambda column, role=role: is_named(column.name, role) and column.is_named_id)
        choose(role, lambda column, role=role: is_named(column.name, role))
    for word in ("ratings", "counts", "weight"):
        choose("weight", lambda c, word=word: is_named(c.name, word) and (word == "ratings" or c.kind != "text"))
    choose("time", lambda column: is_named(column.name, "time"))
    for role in ("user", "item"):
        choose(
            role, lambda c: not (table.named and len(names) > 2 and (c.is_index or c.is_named_id) and c.distinct == 1)
        )
        if role not in found:
            raise ValueError(f"has no column of {role}s. Choose with --{role}-column: {listing(names, 20)}.")
    choose("time", lambda column: not column.is_named_id and _is_time(column))
    # Passing over a column of ratings because of its name would make every low one a like.
    choose("weight", lambda c: c.kind == "number" and not (c.is_named_id or c.is_index or c.is_year or _is_time(c)))
    return {role: columns[found[role]] for role in Roles._fields if role in found}


def _as_ids(column: Column) -> pa.Array:
    ids = column.as_ids()
    is_pointed = is_text(ids.type) and pc.any(pc.ends_with(ids[:1], ".0")).as_py()
    return (is_pointed and numerals.whole_numbers(ids)) or ids


def _ids(column: Column) -> pa.Array:
    if (row := first_empty(ids := _as_ids(column))) >= 0:
        raise ValueError(f"{column.table.place(row, column.position)} has no id. Fill it in, or remove the row.")
    return ids.cast(pa.large_string()) if ids.type == pa.uint64() and pc.max(ids).as_py() >= 2**63 else ids


def _weights(column: Column) -> np.ndarray:
    weights = column.numbers.cast(pa.float64(), safe=False).to_numpy()
    if column.kind == "list" or not np.isfinite(weights).all():
        row = 0 if column.kind == "list" else int(np.isfinite(weights).argmin())
        problem = numerals.complaint(column.cells[row].as_py(), column.table.decimal)
        raise ValueError(f"{column.table.place(row, column.position)} {problem}, or give --weight-column {NONE}.")
    return weights


def _times(column: Column) -> pa.ChunkedArray | None:
    times = column.numbers if column.kind == "number" else metadata_table({"": column}, pa.schema([]))[0].column(0)
    return times if (column.kind == "number" or pa.types.is_temporal(times.type)) and not times.null_count else None


def read_ratings(source: Source, roles: Roles) -> Ratings:
    with naming(source):
        header = _has_header(source, roles) if source.header is None else source.header
        table = _read_table(replace(source, header=header))
        columns, notes = _assign(table, roles), list(table.notes)
        weight, time = columns.get("weight"), columns.get("time")
        if (times := time and _times(time)) is None and time:
            problem = f"column {time.name!r} does not give every row a number or a date such as 2020-01-31"
            if roles.time:
                raise ValueError(f"{problem}.")
            notes.append(f"{problem}, so it is not used")
            del columns["time"]
        parts = (f"{role} = {repr(c.name) if table.named else f'column {c.name}'}" for role, c in columns.items())
        notes.insert(0, f"{len(table.cells):,} rows; {', '.join(parts)}")
        return Ratings(
            _ids(columns["user"]),
            _ids(columns["item"]),
            _weights(weight) if weight else None,
            times,
            kind_of_weight(weight.name) if weight else None,
            columns["item"].name if table.named else "",
            [f"{source.path}: {line}." for line in notes],
        )


def read_items(source: Source, id_column: str | None, in_log: str | None) -> tuple[pa.Table, list[str]]:
    """The items' ids as a first column "id" and then their metadata, and notes. `in_log` is the log's name for them."""
    with naming(source):
        table = _read_table(source)
        names = table.cells.column_names
        columns = columns_of(table)
        likely = [*item_columns(names, in_log or None), int(columns[0].is_index and len(names) > 2)]
        position = find(names, id_column) if id_column else likely[0]
        require_usable(ids := _as_ids(columns.pop(position)), table, None)
        others = stored_names([column for column in columns if not column.is_index], None)
        metadata, notes = metadata_table(others, pa.schema([]))
        renamed = {"id": "metadata.id"}
        if not table.named:  # as in MovieLens's older files
            renamed = dict.fromkeys([name for name, column in others.items() if column.kind == "text"][:1], "title")
        described = {renamed.get(name, name): metadata[name] for name in others}
        return pa.table({"id": ids, **described}), [f"{source.path}: {line}." for line in (*table.notes, *notes)]
