"""The public call that builds an index file from files."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from nearbound.files.choice import Choice
from nearbound.files.container import Container
from nearbound.files.ids import as_kind
from nearbound.files.replacing import replacing, require_not_among
from nearbound.files.saved import restored
from nearbound.files.source import Source, is_text
from nearbound.files.streams import Stream
from nearbound.index.arrays import as_matrix
from nearbound.index.ids import as_ids
from nearbound.index.index import Index, state_of, threads_of
from nearbound.index.metadata import as_table
from nearbound.runtime.threads import thread_count
from nearbound.streaming.budget import DEFAULT_MEMORY, Budget, memory_size
from nearbound.streaming.writing import Batch, write_index


def _batch_size(memory: Any, row_bytes: int) -> int:
    return Budget(memory_size(memory), Path()).batch_size(row_bytes)


def batches_of(stream: Stream, memory: Any, start: int = 0, stop: int | None = None) -> Iterator[Batch]:
    """Rows start..stop-1, with ids of one kind throughout."""
    first, kind = max(start, 0), None
    for vectors in stream.batches(_batch_size(memory, stream.row_bytes), start, stop):
        if (given := vectors.ids) is None:
            yield Batch(vectors.values, None, vectors.metadata)
            continue
        empty = pc.equal(given, "").fill_null(True) if is_text(given.type) else given.is_null()
        if (row := pc.index(empty, True).as_py()) >= 0:
            raise ValueError(f"There is no id in {stream.place(first + row)}. Correct it, or choose another id column.")
        ids = as_kind(given.cast(pa.int64()) if pa.types.is_signed_integer(given.type) else given, kind)
        first, kind = first + len(ids), "strings" if ids.dtype == object else "integers"
        yield Batch(vectors.values, ids, vectors.metadata)


def build_batches(
    empty: Index,
    batches: Iterable[Batch],
    count: int,
    path: Path,
    memory: Any = DEFAULT_MEMORY,
    place: Callable[[int], str] = "row {}".format,
    renaming: AbstractContextManager | None = None,
) -> None:
    """Write an index of `count` rows with the settings and notes of `empty`. `renaming` surrounds the last step."""
    budget = Budget(memory_size(memory), Path(os.path.realpath(path)).parent)
    with replacing(path, renaming) as file:
        write_index(file, state_of(empty), batches, count, budget, thread_count(threads_of(empty)), place)


def _with_given(batches: Iterable[Batch], count: int, ids: Any, metadata: Any) -> Iterator[Batch]:
    if isinstance(ids, set | frozenset | dict | str):
        raise TypeError(f"ids must be a list in the order of the vectors, not a {type(ids).__name__}.")
    if ids is not None and len(ids) != count:
        raise ValueError(f"There are {count} vectors but {len(ids)} ids.")
    table, first = None if metadata is None else as_table(metadata, count, one_row=False), 0
    for batch in batches:
        part = slice(first, first := first + len(batch.values))
        batch = batch if ids is None else batch._replace(ids=as_ids(getattr(ids, "iloc", ids)[part]))
        yield batch if table is None else batch._replace(metadata=table[part])


def chosen(columns: str | Sequence[str], id_column: str | None, exclude: str | Sequence[str]) -> Choice:
    vector, left_out = ([names] if isinstance(names, str) else names for names in (columns, exclude))
    return Choice(vector, left_out, id_column)


def opened(source: Any, output: Path, choice: Choice, metadata: bool = True, absolute: bool = False) -> Any:
    """A `Stream` of the files that `source` names, or else its matrix. Other machines need `absolute` paths."""
    listed = source if isinstance(source, list | tuple) and source else [source]
    if all(isinstance(item, str | os.PathLike) for item in listed):
        paths = (Path(item).absolute() if absolute else Path(item) for item in listed)
        stream = Stream(list(map(Source, paths)), choice, metadata=metadata)
        require_not_among(output, stream.paths)
        return stream
    if choice != Choice():
        raise ValueError("columns, id_column and exclude choose among columns, but the source is a matrix.")
    return as_matrix(source, "vectors")


def build(
    source: Any,
    path: str | os.PathLike,
    memory: int | str = DEFAULT_MEMORY,
    *,
    metric: str = "cosine",
    ids: Any = None,
    metadata: Any = None,
    recall: float = 1.0,
    method: str = "auto",
    dtype: DTypeLike | None = None,
    threads: int | None = None,
    seed: int = 0,
    p: float | None = None,
    trees: int | None = None,
    split: str | None = None,
    columns: str | Sequence[str] = (),
    id_column: str | None = None,
    exclude: str | Sequence[str] = (),
) -> Index:
    """Build an index of more rows than memory holds, straight into a file, and open it.

    Args:
        source: A .npy, .fvecs, .bvecs or Parquet file, a folder or list of them, or a matrix such as a memory map.
        path: The file to write. It holds its old contents until the new ones are whole.
        memory: The most that the build takes, Python and the libraries included: bytes, or text such as "2GB".
        ids: One for each row, in place of those in the files.
        metadata: A table with a row for each, in place of the files' other columns.
        columns: The columns of a table that make the vector; by default, its list column or else its numbers.
        id_column: The column that names the rows; by default, one that looks like ids.
        exclude: Columns to leave out. All other columns become metadata.

    The other arguments are those of `Index`.
    """
    empty = Index(None, metric, None, None, recall, method, dtype, threads, seed, p=p, trees=trees, split=split)
    path, memory = Path(path), memory_size(memory)
    place: Callable[[int], str] = "row {}".format
    if isinstance(rows := opened(source, path, chosen(columns, id_column, exclude), metadata is None), Stream):
        batches, count, place = batches_of(rows, memory), rows.rows, rows.place
    else:
        count, step = len(rows), _batch_size(memory, rows.shape[1] * rows.itemsize)
        batches = (Batch(rows[first : first + step]) for first in range(0, count, step))
    build_batches(empty, _with_given(batches, count, ids, metadata), count, path, memory, place)
    container = Container.open(path)
    return restored(Index, container, container.manifest, threads)
