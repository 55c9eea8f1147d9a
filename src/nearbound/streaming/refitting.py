"""Builds a changed index again within the memory that its first build was given."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from nearbound.files.container import Container
from nearbound.index.saving import read_snapshot
from nearbound.index.segment import Segment
from nearbound.index.snapshot import Snapshot
from nearbound.streaming.budget import Budget
from nearbound.streaming.writing import Batch, write_index


def _budget(state: Snapshot) -> Budget:
    """The usual folder for temporary files is often small, or is itself memory."""
    assert state.memory is not None
    beside = state.folder is not None and os.access(state.folder, os.W_OK)
    return Budget(state.memory, state.folder if state.folder and beside else Path(tempfile.gettempdir()))


def fits_in_memory(state: Snapshot, count: int, row_bytes: int) -> bool:
    assert state.blank is not None
    # An index that has a graph or a forest by name was small once, and can only go on in memory.
    return state.settings.method in ("graph", "forest") or _budget(state).holds(count, state.blank.dim, row_bytes)


def _live_batches(state: Snapshot, segments: Sequence[Segment], size: int) -> Iterator[Batch]:
    assert state.blank is not None
    for segment in segments:
        segment.whole.guard("values")
        for first in range(0, len(segment.ids), size):
            part = slice(first, min(first + size, len(segment.ids)))
            live = np.ones(part.stop - first, bool) if segment.live is None else segment.live[part]
            rows = first + np.flatnonzero(live)
            values = segment.values[rows].unpacked().astype(bool if state.blank.packed else state.blank.array.dtype)
            yield Batch(
                values, segment.ids.take(rows), segment.metadata[part].filter(live) if state.has_metadata else None
            )


def refitted(state: Snapshot, segments: Sequence[Segment], threads: int) -> Segment:
    """Their live rows as one segment, in a file without a name, which lasts as long as the segment does."""
    assert state.blank is not None
    budget = _budget(state)
    row_bytes = state.blank.dim * state.blank.array.itemsize
    if state.has_metadata:
        row_bytes += max(segment.metadata.nbytes // len(segment.ids) for segment in segments)
    batches, count = _live_batches(state, segments, budget.batch_size(row_bytes)), sum(s.count for s in segments)
    with tempfile.TemporaryFile(dir=budget.folder) as file:
        write_index(file, replace(state, segments=(), notes={}), batches, count, budget, threads)
        file.seek(0)
        container = Container.map(file, f"A temporary file in {budget.folder}")
    return read_snapshot(container, container.manifest, "").segments[0]
