"""Cuts a source into runs of rows, one for each shard, that a task on any node can read."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from nearbound.files.scaling import Scale
from nearbound.files.source import listing
from nearbound.files.streams import Stream
from nearbound.index.arrays import as_matrix
from nearbound.index.ids import as_ids
from nearbound.index.metadata import as_table
from nearbound.streaming.building import batches_of
from nearbound.streaming.writing import Batch

Part = Callable[[], Iterable[Batch]]
_VECTOR, _ID = "\0vector", "\0id"  # names that no file has
_BYTES_AT_ONCE = 2**25


class Rows(NamedTuple):
    count: int  # type: ignore[assignment]
    parts: Callable[[list[int]], Iterable[Part]]  # takes each shard's first row, and then the count
    place: Callable[[int], str] = "row {}".format


def _in_order(dataset: Any) -> Any:
    context = dataset.context
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    return dataset


def _dataset_batches(dataset: Any, vector: Sequence[str], id: str | None, exclude: Sequence[str]) -> Iterator[Batch]:
    for table in _in_order(dataset).iter_batches(batch_size=None, batch_format="pyarrow"):
        if len(table):
            rest = table.select([name for name in table.column_names if name not in (*vector, id, *exclude)])
            ids = as_ids(table[id]) if id in table.column_names else None
            yield Batch(as_matrix(table.select(vector), "vectors"), ids, as_table(rest, len(table), one_row=False))


def _blocks(stream: Stream, memory: int, scale: Scale | None, start: int, stop: int) -> Iterator[pa.Table]:
    for values, ids, metadata in batches_of(stream, memory, start, stop):
        values = scale.apply(values) if scale else values
        columns = {} if metadata is None else dict(zip(metadata.column_names, metadata.columns, strict=True))
        columns[_VECTOR] = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        yield pa.table(columns if ids is None else {**columns, _ID: ids})


def _file_batches(stream: Stream, memory: int, scale: Scale | None, start: int, stop: int) -> Iterator[Batch]:
    """Ray Data reads ahead while the shard is written. It reads with the library's own rules for columns."""
    import ray.data
    from ray.data.block import BlockMetadata

    size = (stop - start) * stream.row_bytes

    class Files(ray.data.Datasource):
        def estimate_inmemory_data_size(self) -> int:
            return size

        def get_read_tasks(self, *_: Any, **__: Any) -> list[Any]:
            facts = BlockMetadata(num_rows=stop - start, size_bytes=size, input_files=None, exec_stats=None)
            return [ray.data.ReadTask(lambda: _blocks(stream, memory, scale, start, stop), facts)]

    # The reader reserves no CPU, or builders that held them all would wait for it for ever.
    dataset = ray.data.read_datasource(Files(), num_cpus=0, override_num_blocks=1)
    dataset.context.target_max_block_size = _BYTES_AT_ONCE
    return _dataset_batches(dataset, [_VECTOR], _ID, ())


def of_files(stream: Stream, memory: int, scale: Scale | None = None) -> Rows:
    def parts(firsts: list[int]) -> Iterable[Part]:
        return (partial(_file_batches, stream, memory, scale, a, b) for a, b in pairwise(firsts))

    return Rows(stream.rows, parts, stream.place)


def of_dataset(dataset: Any, vector: Sequence[str], id: str | None, exclude: Sequence[str]) -> Rows:
    """A dataset's length is known only once it has run, so Ray holds its rows, on disk if need be."""
    held = _in_order(dataset.copy(dataset, _deep_copy=True)).materialize()
    names = held.columns() or []
    if not vector:
        raise ValueError(f"Name the dataset's vector with columns=. Its columns are: {listing(names, 20)}.")
    if unknown := [name for name in (*vector, id, *exclude) if name is not None and name not in names]:
        raise ValueError(f"The dataset has no column {unknown[0]!r}. Its columns are: {listing(names, 20)}.")

    def parts(firsts: list[int]) -> Iterable[Part]:
        runs = held.split_at_indices(firsts[1:-1]) if len(firsts) > 2 else [held]
        return (partial(_dataset_batches, run, vector, id, exclude) for run in runs)

    return Rows(held.count(), parts)


def _slices(values: np.ndarray, ids: np.ndarray | None, table: Any) -> Iterator[Batch]:
    step = max(1, _BYTES_AT_ONCE // values[0].nbytes)
    for first in range(0, len(values), step):
        run = slice(first, first + step)
        yield Batch(values[run], None if ids is None else ids[run], None if table is None else table[run])


def of_matrix(matrix: np.ndarray, ids: np.ndarray | None, metadata: Any) -> Rows:
    table = None if metadata is None else as_table(metadata, len(matrix), one_row=False)

    def parts(firsts: list[int]) -> Iterator[Part]:
        for a, b in pairwise(firsts):
            # A slice of a table would be pickled with all of its buffers.
            own = None if table is None else table.take(np.arange(a, b))
            yield partial(_slices, np.asarray(matrix[a:b]), None if ids is None else ids[a:b], own)

    return Rows(len(matrix), parts)
