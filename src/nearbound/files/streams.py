"""Reads files that may not fit in memory, a batch of rows at a time, by the rules of `read_vectors`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from nearbound.files.arrays import VECS_TYPES, map_vecs, read_npy, require_finite, require_lengths
from nearbound.files.choice import Choice
from nearbound.files.formats import naming
from nearbound.files.source import Matrix, Source, Table
from nearbound.files.tables import pandas_index, with_range
from nearbound.files.vectors import Vectors, from_matrix, from_table
from nearbound.files.wording import counted
from nearbound.runtime.progress import report, reporting

_PARQUET = (".parquet", ".pq")
STREAMED = (".npy", *VECS_TYPES, *_PARQUET)
_DECIDING_ROWS, _DECIDING_BYTES = 8192, 2**24  # the first rows, which settle what each column is for
_BATCH_BYTES = 2**25


@dataclass
class _Slice(Table):
    first: int = 0  # its first row's number in the file

    def line(self, row: int) -> str:
        return super().line(self.first + row)


class _ArrayFile:
    """Each batch has a mapping of its own, so its pages leave the process when it is dropped."""

    def __init__(self, source: Source) -> None:
        self.source, values = source, self._mapped(source)[0]
        if values.ndim != 2 or values.dtype.kind not in "biuf":
            raise ValueError(f"holds {values.dtype} of shape {values.shape}, but vectors are rows of numbers.")
        (self.rows, self.width), self.dtype = values.shape, values.dtype
        self.row_bytes = self.width * values.itemsize

    @staticmethod
    def _mapped(source: Source) -> tuple[np.ndarray, np.ndarray | None]:
        """The values, and the length that each row states, if the format has that."""
        return (read_npy(source).values, None) if source.path.suffix.lower() == ".npy" else map_vecs(source)

    def read(self, start: int, stop: int, size: int) -> Iterator[Matrix]:
        for first in range(start, stop, size):
            part, (values, lengths) = slice(first, min(first + size, stop)), self._mapped(self.source)
            if lengths is not None:
                require_lengths(lengths[part], self.width, first)
            require_finite(values[part], first)
            yield Matrix(np.asarray(values[part]))


class _ParquetFile:
    def __init__(self, source: Source, keys: dict[str, Any]) -> None:
        """`keys` are the columns that its folders' names give, as in lang=ko."""
        import pyarrow.parquet

        with source.path.open("rb") as file:
            opened = pyarrow.parquet.ParquetFile(file)
        self.source, self.schema, self.rows = source, opened.schema_arrow, opened.metadata.num_rows
        groups = [opened.metadata.row_group(number) for number in range(opened.num_row_groups)]
        self._starts = np.cumsum([0, *(group.num_rows for group in groups)])
        # A dictionary makes a column look small, so every value counts for at least what its decoding takes.
        columns = (group.column(number) for group in groups for number in range(group.num_columns))
        self.row_bytes = sum(max(c.total_uncompressed_size, 8 * c.num_values) for c in columns) // max(self.rows, 1)
        self._keys = {name: value for name, value in keys.items() if name not in self.schema.names}
        for name, value in self._keys.items():
            self.schema = self.schema.append(pa.field(name, pa.scalar(value).type))
        self._index_columns, self.range = pandas_index(self.schema, self.rows)

    def read(self, start: int, stop: int, size: int) -> Iterator[Table]:
        import pyarrow.parquet

        groups = np.flatnonzero((self._starts[1:] > start) & (self._starts[:-1] < stop)).tolist()
        with pa.OSFile(str(self.source.path)) as file:
            # Without a buffer size, Arrow would read a whole row group, which may be the whole file.
            opened, first = (
                pyarrow.parquet.ParquetFile(file, buffer_size=2**16, pre_buffer=False),
                self._starts[groups[0]],
            )
            for batch in opened.iter_batches(size, groups, use_threads=False):
                low, high, first = max(start, first), min(stop, first + len(batch)), first + len(batch)
                if low < high:
                    yield self._table(batch.slice(low - first + len(batch), high - low), int(low))
                if first >= stop:
                    return

    def _table(self, batch: pa.RecordBatch, first: int) -> Table:
        cells, indexes = pa.Table.from_batches([batch]), list(self._index_columns)
        for name, value in self._keys.items():
            cells = cells.append_column(name, pa.repeat(value, len(cells)))
        if cells.schema != self.schema:
            names = cells.column_names
            columns = [
                cells[f.name].cast(f.type) if f.name in names else pa.nulls(len(cells), f.type) for f in self.schema
            ]
            cells = pa.Table.from_arrays(columns, self.schema.names)
        if self.range:
            name, ids = self.range
            cells, indexes = with_range(cells, name, ids[first : first + len(cells)]), [name]
        return _Slice(cells, index_columns=indexes, first=first)


def draw(count: int, size: int, seed: int) -> np.ndarray:
    """Up to `size` random row numbers below `count`, rising."""
    return np.sort(np.random.default_rng(seed).choice(count, min(size, count), replace=False))


def can_stream(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in STREAMED


def _in_folder(folder: Path) -> list[Path]:
    """In order of their paths. Names that begin with _ or . are the writer's own, as in Spark and Arrow."""
    found = (path for path in folder.rglob("*") if path.suffix.lower() in STREAMED and path.is_file())
    paths = [path for path in found if not any(part.startswith(("_", ".")) for part in path.relative_to(folder).parts)]
    if not paths:
        raise ValueError(f"holds no file with one of the extensions {', '.join(STREAMED)}.")
    return sorted(paths, key=Path.as_posix)


def _folder_keys(folder: Path, paths: list[Path]) -> list[dict[str, Any]]:
    if (
        not any("=" in str(path.parent.relative_to(folder)) for path in paths)
        or paths[0].suffix.lower() not in _PARQUET
    ):
        return [{}] * len(paths)
    import pyarrow.dataset

    names, base = [path.absolute().as_posix() for path in paths], folder.absolute().as_posix()
    fragments = pyarrow.dataset.dataset(names, partitioning="hive", partition_base_dir=base).get_fragments()
    return [pyarrow.dataset.get_partition_keys(fragment.partition_expression) for fragment in fragments]


def _opened(source: Source) -> list[Any]:
    with naming(source):
        source.path.stat()
        if not can_stream(source.path):
            raise ValueError(f"cannot be read in pieces. That needs a folder or a file of {', '.join(STREAMED)}.")
        paths = _in_folder(source.path) if source.path.is_dir() else [source.path]
        keys = _folder_keys(source.path, paths) if source.path.is_dir() else [{}]
    files = []
    for path, own in zip(paths, keys, strict=True):
        with naming(each := replace(source, path=path)):
            if not path.stat().st_size:
                raise ValueError("is empty.")
            files.append(_ParquetFile(each, own) if path.suffix.lower() in _PARQUET else _ArrayFile(each))
    return files


def _bring_into_line(files: list[Any]) -> None:
    """Give all tables the same columns, and refuse files that cannot be rows of one."""
    first = files[0]
    schema = getattr(first, "schema", None)
    for file in files[1:]:
        with naming(file.source):
            if type(file) is not type(first):
                raise ValueError(f"is of another kind than {first.source.path.name}. Keep tables and arrays apart.")
            if schema is None and file.width != first.width:
                raise ValueError(f"has {file.width} values in a row, but {first.source.path.name} has {first.width}.")
            if schema is not None and file.schema != schema:
                schema = pa.unify_schemas([schema, file.schema], promote_options="permissive")
    for file in files if schema is not None and len(files) > 1 else ():
        file.schema, file.range = schema, None  # each file's range may start afresh


class Stream:
    """The rows of files or folders, one after another. It holds no open file, and can be pickled.

    Every batch has the same columns. Values are finite, but ids are not checked, since a repeat can lie in any batch.

    Args:
        sources: Files with an extension in `STREAMED`, or folders of them.
        metadata: Whether to read the columns that are neither the vector nor the ids.
    """

    def __init__(self, sources: Source | Sequence[Source], choice: Choice | None = None, metadata: bool = True) -> None:
        sources = [sources] if isinstance(sources, Source) else sources
        self._files = [file for source in sources for file in _opened(source) if file.rows]
        if not self._files:
            raise ValueError(
                f"{', '.join(str(source.path) for source in sources) or 'The source'}: has no rows of data."
            )
        _bring_into_line(self._files)
        self.paths: list[Path] = [file.source.path for file in self._files]
        self.rows: int = sum(file.rows for file in self._files)
        self.row_bytes: int = max(1, *(file.row_bytes for file in self._files))  # about what a row takes as it is read
        self._choice, self._known = choice or Choice(), pa.schema([]) if metadata else None
        file = self._files[0]
        with naming(file.source), reporting(None):
            size = max(1, min(_DECIDING_ROWS, _DECIDING_BYTES // self.row_bytes))
            content = next(file.read(0, min(size, file.rows), size))
            if isinstance(content, Table):
                first = from_table(content, self._choice, None, self._known, True)
            else:
                first = from_matrix(content, self._choice, None)
        self.template, self.dim = first.template, first.template.dim
        self.dtype = np.result_type(first.values, *(getattr(file, "dtype", first.values) for file in self._files))
        self.schema = None if first.metadata is None else first.metadata.schema
        name = sources[0].path.name if len(sources) == 1 else f"{len(self._files):,} files"
        summary = f"{counted(self.rows)} of {first.notes[0].partition(' of ')[2]}"
        self.notes = [f"{name}: {note}" for note in (summary, *first.notes[1:]) if not note.startswith("the last row")]

    def batches(self, size: int | None = None, start: int = 0, stop: int | None = None) -> Iterator[Vectors]:
        """Rows start..stop-1 in order, at most `size` at a time. Values may be read-only."""
        size, stop = size or max(1, _BATCH_BYTES // self.row_bytes), self.rows if stop is None else stop
        for file in self._files:
            if max(start, 0) < min(stop, file.rows):
                with naming(file.source):
                    yield from map(self._vectors, file.read(max(start, 0), min(stop, file.rows), size))
            start, stop = start - file.rows, stop - file.rows

    def _vectors(self, content: Matrix | Table) -> Vectors:
        like = self.template
        if isinstance(content, Matrix):
            values = content.values
            ids = None if like.id_position is None else pa.array(values[:, like.id_position])
            values = values if like.positions == list(range(like.total)) else values[:, like.positions]
            return Vectors(values.astype(self.dtype, copy=False), ids, like)
        with reporting(None):
            batch = from_table(content, self._choice, like, self._known, True)
        if batch.template.dim != self.dim:
            raise ValueError(f"{content.line(0)} has {batch.template.dim} values where earlier rows have {self.dim}.")
        return Vectors(batch.values, batch.ids, like, batch.metadata)

    def place(self, row: int) -> str:
        """Where a row lies, for a message."""
        for file in self._files:
            if row < file.rows:
                return f"row {row} (counting from 0) of {file.source.path}"
            row -= file.rows
        raise IndexError(row)

    def take(self, picks: np.ndarray) -> np.ndarray:
        """The values of the rows with these rising numbers."""
        parts, first = [], 0
        for batch in self.batches():
            low, high = np.searchsorted(picks, [first, first + len(batch.values)])
            parts.append(batch.values[picks[low:high] - first])
            report("Sampling", first := first + len(batch.values), self.rows)
        return np.concatenate(parts)
