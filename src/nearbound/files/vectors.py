"""Reads a file of any supported format as vectors with ids and metadata."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from nearbound.files.arrays import require_finite
from nearbound.files.choice import Choice, select
from nearbound.files.columns import Column, columns_of, id_column, vector_columns
from nearbound.files.formats import naming, read
from nearbound.files.ids import id_remarks, require_usable
from nearbound.files.metadata import metadata_table, stored_names
from nearbound.files.source import Matrix, Source, Table, listing
from nearbound.files.template import Template
from nearbound.files.wording import counted
from nearbound.runtime.progress import report


@dataclass
class Vectors:
    values: np.ndarray  # (rows, dim), in the file's own type
    ids: pa.Array | None  # None where rows go by their numbers
    template: Template
    metadata: pa.Table | None = None
    notes: list[str] = field(default_factory=list)


def read_vectors(
    source: Source,
    choice: Choice,
    like: Template | None = None,
    *,
    metadata: pa.Schema | None = None,
    storing: bool = False,
) -> Vectors:
    """Read data or, given the data's template as `like`, more rows with the same columns in the same order.

    Args:
        metadata: The metadata columns known so far, which may be none. Without it, no metadata is read.
        storing: Whether the rows go into an index, which needs an id for all of them or none, and no id twice.
    """
    with naming(source):
        content = read(source)
        if isinstance(content, Table):
            vectors = from_table(content, choice, like, metadata, storing)
        elif not isinstance(content.values, np.ndarray):
            vectors = _from_sparse(content.values, choice)
        else:
            vectors = from_matrix(content, choice, like)
        if like and vectors.template.dim != like.dim:
            raise ValueError(
                f"the {'new rows' if storing else 'queries'} have {vectors.template.dim} dimensions but the data has "
                f"{like.dim} (read as {vectors.notes[0]})."
            )
        if storing and vectors.ids is not None:
            require_usable(vectors.ids, content, vectors.template.id_position)
        elif storing and like and like.has_ids:
            raise ValueError("has no ids, but the index was built with its own. Name their column with --id-column.")
    if like and like.headings and len(like.positions) > 1 and not vectors.template.headings:
        vectors.notes.append(f"it has no column names, so its values are taken to be {listing(like.vector_names)}")
    vectors.notes = [f"{source.path.name}: {note}" for note in vectors.notes]
    return vectors


def _from_sparse(rows: Any, choice: Choice) -> Vectors:
    if 0 in rows.shape or rows.dtype.kind not in "biuf":
        raise ValueError(f"holds {rows.dtype} of shape {rows.shape}, but vectors are numbers in rows and columns.")
    if choice != Choice():
        raise ValueError("holds a sparse matrix, which is used whole and has no metadata. Give no column options.")
    for place in np.flatnonzero(~np.isfinite(rows.data))[:1]:
        row = np.searchsorted(rows.indptr, place, side="right") - 1
        raise ValueError(f"row {row} (counting from 0) holds {rows.data[place]}.")
    return Vectors(rows, None, Template(rows.shape[1]), notes=[f"{_shape(rows)}, sparse {rows.dtype}"])


def from_matrix(matrix: Matrix, choice: Choice, like: Template | None) -> Vectors:
    values = matrix.values[None] if matrix.values.ndim == 1 and like else matrix.values
    if values.ndim != 2 or not values.size or values.dtype.kind not in "biuf":
        raise ValueError(f"holds {values.dtype} of shape {values.shape}, but vectors are numbers in rows and columns.")
    if choice.metadata or choice.filtered:
        raise ValueError("holds a bare array, which has no metadata. --metadata and --where need a table.")
    total, ids = values.shape[1], matrix.ids
    names = [str(position + 1) for position in range(total)]
    if like and like.is_array and total == like.total and choice == Choice():
        positions, id_position = like.positions, like.id_position
    else:
        id_position = choice.id_position(names)
        positions = choice.allowed(names, id_position)
    if id_position is not None:
        ids = pa.array(values[:, id_position])
    if positions != list(range(total)):
        values = values[:, positions]
    require_finite(values)
    notes = [f"{_shape(values)}, {values.dtype}", *matrix.notes]
    template = Template(values.shape[1], None, total, positions, id_position, ids is not None, is_array=True)
    return Vectors(values, ids, template, notes=notes)


def from_table(table: Table, choice: Choice, like: Template | None, schema: pa.Schema | None, storing: bool) -> Vectors:
    if not len(table.cells):
        raise ValueError("has no rows of data.")
    names, columns = table.cells.column_names, columns_of(table)
    id_position = choice.id_position(names, table.id_column)
    allowed = [columns[position] for position in choice.allowed(names, id_position)]
    if like and not choice.columns:
        chosen = like.vector_columns(columns, allowed)
    else:
        chosen = allowed if choice.columns else vector_columns(allowed)
    if not chosen:
        raise ValueError(f"has no columns of numbers to use as a vector. Its columns are: {listing(names, 20)}.")

    values = _join(chosen)
    positions = [column.position for column in chosen]
    rest = [columns[position] for position in sorted(set(range(len(names))) - set(positions))]
    declared, excluded = set(select(names, choice.metadata)), set(select(names, choice.exclude))
    candidates = [column for column in rest if column.position not in declared | excluded]
    if id_position is not None:
        ids: Column | None = columns[id_position]
    else:
        ids = like.id_column(table, candidates, storing) if like else id_column(candidates)

    asked = declared | choice.tested(names)
    spare = [c for c in rest if not (c is ids or c.is_index or c.position in excluded or (like and like.leaves_out(c)))]
    kept = [] if schema is None else [column for column in rest if column.position in asked or column in spare]
    if like and not like.lines_up(table) and not table.named:
        kept = [column for column in kept if column.position in asked]  # nothing says what the others are
    stored = stored_names(kept, like)
    metadata, remarks = metadata_table(stored, schema) if stored else (None, [])

    def describe(group: Sequence[Column]) -> str:
        return f"column{'s' * (len(group) > 1)} {listing([column.name for column in group])}"

    summary = f"{_shape(values)} from {describe(chosen)}; "
    numbering = "ids are automatic" if storing and like else "ids are row numbers from 0"
    summary += f"ids from {describe([ids])}" if ids else numbering
    if kept:
        summary += f"; metadata from {describe(kept)}"
    if unused := [column for column in rest if column is not ids and column not in kept]:
        summary += f"; not used: {describe(unused)}"
    notes = [summary, *table.notes, *remarks]
    if storing and schema is not None and (absent := [name for name in schema.names if name not in stored]):
        notes.append(f"it lacks the metadata {listing(absent)}, which its rows leave empty")
    if not (like or choice.columns) and (years := [column for column in chosen if column.is_year]):
        notes.append(f"{describe(years)} is part of the vector; if it only describes the rows, give --metadata")
    notes += id_remarks(ids) if ids else []
    template = Template(
        dim=values.shape[1],
        headings=names if table.named else None,
        total=len(names),
        positions=positions,
        id_position=ids.position if ids else None,
        has_ids=ids is not None,
        metadata={name: column.position for name, column in stored.items()},
    )
    return Vectors(values, ids and ids.as_ids(), template, metadata, notes)


def _shape(values: np.ndarray) -> str:
    return f"{counted(values.shape[0])} of {counted(values.shape[1], 'value')}"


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
