"""Writes a whole index file from batches of rows."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from nearbound.files.container import Draft
from nearbound.index import changes
from nearbound.index.arrays import MAX_ROWS
from nearbound.index.saving import stored_snapshot
from nearbound.index.searchers import Searcher
from nearbound.index.segment import Segment
from nearbound.index.snapshot import Snapshot
from nearbound.runtime.progress import report, reporting
from nearbound.streaming.budget import Budget, Scratch
from nearbound.streaming.intake import IdWriter, MetadataWriter, ValueWriter
from nearbound.streaming.searching import planned, require_room


class Batch(NamedTuple):
    values: np.ndarray  # (rows, dim)
    ids: np.ndarray | None = None  # int64, or Python strings; without any, rows go by their numbers
    metadata: Any = None  # an Arrow table, whose types must hold those of later batches


def _require_room(state: Snapshot, batch: Batch, count: int, budget: Budget, row_bytes: int, written: int) -> None:
    """Ids and metadata are taken to be like this batch's, and lie on the disk twice for a while."""
    extras = 0 if batch.metadata is None else batch.metadata.nbytes
    if batch.ids is not None and batch.ids.dtype == object:
        extras += sum(len(text.encode(errors="surrogatepass")) + 8 for text in batch.ids)
    extras = count * (8 + extras / len(batch.values))
    searching = require_room(state.settings, count, batch.values.shape[1], row_bytes, budget)
    budget.require_disk(count * (row_bytes + 12) + extras + max(extras, searching) - written)


def write_index(
    file: BinaryIO,
    state: Snapshot,
    batches: Iterable[Batch],
    count: int,
    budget: Budget,
    threads: int,
    place: Callable[[int], str] = "row {}".format,
) -> None:
    """Write `count` rows, with the settings, notes and columns of `state`, which has no rows.

    The file must be empty, and open for reading too. `place` names a row for a message.
    """
    if not 0 < count <= MAX_ROWS:
        raise ValueError(f"A build needs from 1 to {MAX_ROWS:,} rows, and there are {count:,}.")
    with Scratch(budget.folder) as scratch:
        draft, first = Draft(file, state.notes), 0
        writer, ids, metadata = ValueWriter(draft, count, state.settings, threads), IdWriter(scratch, count), None
        for batch in batches:
            report("Reading rows", first, count)
            if first + (size := len(batch.values)) > count:
                raise ValueError(f"The source has more than its {count:,} rows. It may have changed during the build.")
            if not size:
                continue
            with reporting(None):
                state, table = changes.fitted_to(state, batch.values, batch.metadata)
                assert state.blank is not None
                writer.write(first, batch.values, state.blank, partial(_require_room, state, batch, count, budget))
            ids.write(first, np.arange(first, first + size) if batch.ids is None else batch.ids)
            if table is not None:
                metadata = metadata or MetadataWriter(scratch, table.schema)
                metadata.write(table)
            first += size
        if first < count:
            raise ValueError(f"The source has {first:,} of its {count:,} rows. It may have changed during the build.")
        del batch, table
        ids.require_distinct(budget, place)
        values, stored_ids = writer.finish(), ids.finish(draft)
        table_bytes = metadata.finish(draft) if metadata else None

        planner = planned(values, state.settings, state.samples, draft, scratch, budget, threads)
        searcher = Searcher(planner)
        searcher.values = values  # a small index was built on a copy
        segment = Segment(searcher, stored_ids, state.blank_metadata)
        next_id = max(state.next_id, ids.largest + 1)
        state = replace(state, segments=(segment,), id_kind=ids.kind, next_id=next_id, memory=budget.memory)
        manifest, arrays = stored_snapshot(state, "")
        if table_bytes is not None:
            arrays[manifest["segments"][0]["metadata"]] = table_bytes
        report("Finishing the file", 0, 0)
        draft.finish(manifest, arrays)
