"""Sends a command's results to a file, a pipe or the terminal."""

import sys
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from nearbound.cli.terminal import note, print_table, progress_bars
from nearbound.files.output import check_destination, write_csv, write_table
from nearbound.files.wording import counted
from nearbound.index.neighbors import Neighbors
from nearbound.runtime.progress import report

_BATCH_ROWS = 1 << 15
_TERMINAL_ROWS = 200


def check(output: Path | None, inputs: Sequence[Path]) -> None:
    if output:
        check_destination(output, inputs)


def free_name(name: str, taken: Container[str]) -> str:
    """What a column of metadata is called beside the results' own."""
    return f"metadata.{name}" if name in taken else name


def neighbor_table(
    found: Neighbors,
    query_ids: pa.Array | np.ndarray | None,
    describe: Callable[[np.ndarray], tuple[pa.Array, dict[str, pa.Array]]],
    keep: np.ndarray | None = None,
) -> tuple[pa.RecordBatchReader, int]:
    """One row for each pair of query and neighbour, and how many that makes. In batches, since text repeats k times.

    `describe` gives the id column and any metadata for some neighbours. `keep` masks the pairs to list.
    """
    # found.ids, found.distances, keep: (queries, k)
    k, ids, distances = max(found.ids.shape[1], 1), found.ids.ravel(), found.distances.ravel()
    kept, ranks = (None, None) if keep is None else (np.flatnonzero(keep), keep.cumsum(axis=1).ravel())
    length = len(ids if kept is None else kept)

    def batch(start: int, stop: int) -> pa.RecordBatch:
        pairs = np.arange(start, stop, dtype=np.int64) if kept is None else kept[start:stop]
        neighbors, metadata = describe(ids[pairs])
        columns = {
            "query": pairs // k if query_ids is None else query_ids.take(pairs // k),
            "rank": pairs % k + 1 if ranks is None else ranks[pairs],
            "neighbor": neighbors,
            "distance": distances[pairs],
        }
        for name, cells in metadata.items():
            columns[free_name(name, columns)] = cells
        return pa.record_batch(columns)

    def batches() -> Iterator[pa.RecordBatch]:
        for start in range(0, length, _BATCH_ROWS):
            report("Writing", start, length)
            yield batch(start, min(start + _BATCH_ROWS, length))

    return pa.RecordBatchReader.from_batches(batch(0, 0).schema, batches()), length


def deliver_table(table: pa.Table, output: Path | None) -> None:
    deliver(table.combine_chunks().to_reader(_BATCH_ROWS), len(table), output)


def deliver(table: pa.RecordBatchReader, length: int, output: Path | None) -> None:
    if output:
        with progress_bars():
            write_table(table, output)
        note(f"Wrote {counted(length)} to {output}")
    elif sys.stdout.isatty():
        shown = next(iter(table))[:_TERMINAL_ROWS].to_pylist() if length else []
        print_table(table.schema.names, [list(row.values()) for row in shown])
        if len(shown) < length:
            note(f"These are the first {len(shown)} of {length:,} rows. For all of them, give -o FILE or use a pipe.")
    else:
        write_csv(table, sys.stdout.buffer)
        sys.stdout.buffer.flush()  # here, a closed pipe or a full disk is still reported properly
