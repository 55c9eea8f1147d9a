"""Sends a command's results to a file, a pipe or the terminal."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from nearbound.cli.terminal import note, print_table, progress_bars
from nearbound.files.output import check_destination, write_csv, write_table
from nearbound.runtime.progress import report

_BATCH_ROWS = 1 << 17
_TERMINAL_ROWS = 200


def check(output: Path | None, inputs: Sequence[Path]) -> None:
    if output:
        check_destination(output, inputs)


def neighbor_table(
    rows: np.ndarray, distances: np.ndarray, query_ids: pa.Array | None, ids: pa.Array | None
) -> pa.RecordBatchReader:
    """One row for each pair of query and neighbour. Made in batches, since text ids repeat k times."""
    # rows, distances: (queries, k)
    k, rows, distances = max(rows.shape[1], 1), rows.ravel(), distances.ravel()

    def batch(start: int, stop: int) -> pa.RecordBatch:
        queries, ranks = np.divmod(np.arange(start, stop, dtype=np.int64), k)
        found = rows[start:stop].astype(np.int64)
        return pa.record_batch(
            {
                "query": queries if query_ids is None else query_ids.take(queries),
                "rank": ranks + 1,
                "neighbor": found if ids is None else ids.take(found),
                "distance": distances[start:stop],
            }
        )

    def batches() -> Iterator[pa.RecordBatch]:
        for start in range(0, len(rows), _BATCH_ROWS):
            report("Writing", start, len(rows))
            yield batch(start, min(start + _BATCH_ROWS, len(rows)))

    return pa.RecordBatchReader.from_batches(batch(0, 0).schema, batches())


def deliver(table: pa.RecordBatchReader, length: int, output: Path | None) -> None:
    if output:
        with progress_bars():
            write_table(table, output)
        note(f"Wrote {length:,} rows to {output}")
    elif sys.stdout.isatty():
        shown = next(iter(table))[:_TERMINAL_ROWS].to_pylist() if length else []
        print_table(table.schema.names, [list(row.values()) for row in shown])
        if len(shown) < length:
            note(f"These are the first {len(shown)} of {length:,} rows. For all of them, give -o FILE or use a pipe.")
    else:
        write_csv(table, sys.stdout.buffer)
        sys.stdout.buffer.flush()  # here, a closed pipe or a full disk is still reported properly
