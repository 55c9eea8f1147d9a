"""Makes the next snapshot from a change. Nothing here touches the old one, so a failed change leaves no trace.

New rows form a new segment, which holds only their values, and removed rows are hidden. A later segment is merged
with those after it once they hold as many rows, so there are few. That leaves the snapshot *overdue*:
`caught_up` then gives the new segments codes, or joins them all into the first. `upkeep` decides which, and when.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from nearbound.index.arrays import MAX_ROWS, as_rows, as_vectors
from nearbound.index.ids import LARGEST_ID, IntegerIds, TakenId, as_ids, ids_of, require_distinct
from nearbound.index.searchers import Searcher
from nearbound.index.segment import Segment
from nearbound.index.snapshot import Snapshot
from nearbound.index.vectors import in_form_of, is_packed, joined, owned, require_comparable
from nearbound.methods import planner
from nearbound.stores.sparse import SparseValues
from nearbound.stores.values import Values

_RATIO = 8
_PATIENCE = 16  # lone queries; a segment that the next change replaces would not repay a prepared call
_SMALL = 2**15  # values; copying a segment this small costs less than searching one more


def _gathered(state: Snapshot, parts: list[Any], threads: int) -> tuple[Values, Any, Any]:
    """The values, ids and metadata of the live rows of segments, or of new rows given as (values, rows, ids, table)."""
    if len(parts) == 1 and isinstance(only := parts[0], Segment) and only.live is None:
        only.values.require_intact(slice(None))
        parts = [_live_parts(only)]  # nothing to copy
    pieces = [_live_parts(part) if isinstance(part, Segment) else part for part in parts]
    if len(pieces) == 1 and not isinstance(parts[0], Segment):
        return pieces[0][0], pieces[0][2], pieces[0][3]
    ids = ids_of(np.concatenate([ids.take(rows) for _, rows, ids, _ in pieces]))
    table = None
    if state.has_metadata:
        import pyarrow

        tables = [table if len(rows) == len(table) else table.take(rows) for _, rows, _, table in pieces]
        table = pyarrow.concat_tables(tables).combine_chunks()
    return joined([piece[:2] for piece in pieces], state.settings.metric, threads), ids, table


def _live_parts(segment: Segment) -> tuple:
    return segment.values, segment.live_rows(), segment.ids, segment.metadata


def _sparse_searcher(state: Snapshot, values: Any) -> Any:
    from nearbound.index.sparse import SparseSearcher, sparse_method

    return SparseSearcher(sparse_method(values, state.settings.metric, state.settings.method))


def _unbuilt(state: Snapshot, parts: list[Any], threads: int) -> Segment:
    values, ids, table = _gathered(state, parts, threads)
    if state.is_sparse:
        return Segment(_sparse_searcher(state, values), ids, lambda: table, built=False)
    bare = planner.build(values, state.settings.metric, 1.0, "plain", 1, 0)
    return Segment(Searcher(bare, patience=_PATIENCE), ids, lambda: table, built=False)


def _on_disk(state: Snapshot, parts: list[Any], threads: int) -> Segment | None:
    """The parts built in a temporary file, if the index was given less memory than joining them takes."""
    if state.memory is None or not isinstance(head := parts[0], Segment):
        return None
    from nearbound.streaming import refitting

    count = sum(part.count if isinstance(part, Segment) else len(part[1]) for part in parts)
    if refitting.fits_in_memory(state, count, head.values.row_bytes):
        return None
    segments = [part if isinstance(part, Segment) else _unbuilt(state, [part], threads) for part in parts]
    return refitting.refitted(state, segments, threads)


def _built(state: Snapshot, parts: list[Any], threads: int, first: bool, afresh: bool = False) -> Segment:
    """Only the `first` segment is large enough to repay the slowest preparations, or to carry its own over."""
    if large := _on_disk(state, parts, threads):
        return large
    (values, ids, table), settings, head, built = _gathered(state, parts, threads), state.settings, parts[0], None
    if state.is_sparse:
        return Segment(_sparse_searcher(state, values).ready(threads), ids, lambda: table)
    if first and isinstance(head, Segment) and head.is_clustered:
        from nearbound.methods.extending import extended, extended_scan

        if not (old := head.whole.planner).approximate:
            head.whole.guard("codes")
            built = extended_scan(old, head.live_rows(), values, threads)
        elif not afresh:
            head.whole.guard("graph")
            built = extended(old, head.live_rows(), values, settings.recall, state.samples, threads, settings.seed)
    if built is None:
        metric, recall, method, _, seed, forest = settings
        built = planner.build(values, metric, recall, method, threads, seed, first, forest)
        if state.samples is not None:
            built = built.calibrated(state.samples, threads)
    return Segment(Searcher(built, samples=state.samples), ids, lambda: table)


def _first_due(segments: list[Segment], new_rows: int, dim: int) -> int:
    """The place of the first segment to merge, together with all after it. What the first has built is kept."""
    start, later = len(segments), new_rows
    for place, segment in reversed(list(enumerate(segments))):
        stored, count = len(segment.ids), segment.count
        stale = stored - count + later
        if (stale if place or not segment.built else stored - count) >= count or (
            stale and stored * (dim + 24) < _SMALL
        ):
            start = place
        later += count
    return start


def _settled(state: Snapshot, segments: list[Segment], new: tuple | None, threads: int, merging: bool) -> Snapshot:
    """Add the new rows and merge what is due. The first rows of an index are built at once."""
    parts: list[Any] = [segment for segment in segments if segment.count]
    if not parts:
        return _as_one(state, [_built(state, [new], threads, first=True)] if new else [])
    new_rows = len(new[1]) if new else 0
    changed = state.changed + new_rows + state.count - sum(segment.count for segment in parts)
    if not segments[0].count:
        parts[0] = replace(parts[0], built=False)  # it takes the first place, and was not prepared for it
    start = _first_due(parts, new_rows, state.row_length) if merging else len(parts)
    due = parts[start:] + ([new] if new else [])
    merged = [(None if start else _on_disk(state, due, threads)) or _unbuilt(state, due, threads)] if due else []
    if start and merged and merged[0].count < planner.FEWEST_ENCODED_ROWS and not state.is_sparse:
        merged = [replace(merged[0], built=True)]  # too few rows for anything but their values
    return replace(state, segments=(*parts[:start], *merged), overdue=True, changed=changed)


def _as_one(state: Snapshot, segments: list[Segment]) -> Snapshot:
    return replace(state, segments=tuple(segments), overdue=False, changed=0)


def _is_outgrown(state: Snapshot) -> bool:
    head = state.segments[0]
    return (len(head.ids) - 2 * head.count + state.count) * _RATIO >= head.count


def caught_up(state: Snapshot, threads: int, join: bool = False) -> Snapshot:
    """Do the building that changes left. With `join`, or where it is due anyway, one segment remains."""
    if not state.segments or not (join or state.overdue):
        return state
    head, *later = state.segments
    hides_many = (len(head.ids) - head.count) * _RATIO >= head.count
    if join or not head.built or hides_many or (not state.settings.adapts and _is_outgrown(state)):
        whole = head.built and head.live is None and not later
        return _as_one(state, [head if whole else _built(state, list(state.segments), threads, first=True)])
    later = [segment if segment.built else _built(state, [segment], threads, first=False) for segment in later]
    return replace(state, segments=(head, *later), overdue=False)


def new_ids(state: Snapshot, given: Any, count: int) -> Any:
    if isinstance(given, set | frozenset | dict):
        raise TypeError(f"ids must be a list in the order of the vectors, not a {type(given).__name__}.")
    if given is not None:
        ids = as_ids(given)
        if len(ids) != count:
            raise ValueError(f"There are {count} vectors but {len(ids)} ids.")
        require_distinct(ids)
        return ids
    if state.id_kind == "strings" and count:
        raise ValueError("This index's ids are strings, so new rows need ids.")
    if state.next_id + count - 1 > LARGEST_ID:
        raise ValueError(f"Automatic ids would pass {LARGEST_ID}. Give the new rows ids.")
    return np.arange(count) + (state.next_id if count else 0)


def _with_columns(state: Snapshot, table: Any, count: int) -> tuple[Snapshot, Any]:
    """Bring the stored metadata and the new to the same columns."""
    from nearbound.index.metadata import conform, joint_schema

    old = state.blank_metadata().schema if state.has_metadata else None
    schema = old if table is None else joint_schema(old, table.schema)
    if old is None or schema != old:
        segments = tuple(s.with_metadata(conform(s.metadata, len(s.ids), schema)) for s in state.segments)
        blank = conform(None, 0, schema)
        state = replace(state, segments=segments, has_metadata=True, blank_metadata=lambda: blank)
    return state, conform(table, count, schema)


def _with_type(state: Snapshot, matrix: Any) -> Snapshot:
    metric, old = state.settings.metric, state.blank
    if old is None and is_packed(matrix, metric) and not isinstance(matrix, SparseValues):
        return replace(state, blank=Values.of_bits(matrix[:0]))
    if old is not None:
        require_comparable(matrix, old, metric, "vectors")
        if old.packed or (matrix.dtype == old.array.dtype and state.settings.dtype is None):
            return state
    widest = np.result_type(matrix.dtype, matrix.dtype if old is None else old.array.dtype)
    if isinstance(matrix, SparseValues):
        kind = bool if metric.name == "jaccard" else state.settings.dtype or widest
        return replace(state, blank=SparseValues.empty(matrix.dim, kind))
    if metric.counts_matches and old is not None and widest.kind == "f":
        for dtype in (matrix.dtype, old.array.dtype):
            if dtype.kind in "iu" and dtype.itemsize == 8:
                raise TypeError(
                    f"Signatures of type {matrix.dtype} cannot join ones of {old.array.dtype} exactly. "
                    "Convert them first."
                )
    return replace(state, blank=Values(np.empty((0, matrix.shape[1]), state.settings.dtype or widest)))


def fitted_to(state: Snapshot, matrix: Any, metadata: Any, one_row: bool = False) -> tuple[Snapshot, Any]:
    """The state with a type and columns that hold these rows too, and their metadata in those columns."""
    state, table = _with_type(state, matrix), None
    if metadata is not None:
        from nearbound.index.metadata import as_table

        table = as_table(metadata, len(matrix), one_row)
    return _with_columns(state, table, len(matrix)) if table is not None or state.has_metadata else (state, None)


def added(
    state: Snapshot, vectors: Any, given_ids: Any, metadata: Any, replacing: bool, threads: int, merging: bool = True
) -> tuple[Snapshot, np.ndarray]:
    """The next snapshot, and the new rows' ids."""
    array = as_vectors(vectors, "vectors")
    matrix = in_form_of(state.blank, as_rows(array))
    (state, table), ids = fitted_to(state, matrix, metadata, array.ndim == 1), new_ids(state, given_ids, len(matrix))
    if state.firsts[-1] + len(matrix) > MAX_ROWS:
        raise ValueError(f"An index holds at most {MAX_ROWS:,} rows.")
    old_rows = state.find(ids) if given_ids is not None else ids[:0]
    if not replacing and (old_rows >= 0).any():
        raise TakenId(ids[old_rows >= 0].tolist()[0])
    if not len(matrix):
        return state, ids
    assert state.blank is not None
    values = owned(matrix, state.settings.metric, state.settings.dtype, state.blank.packed, threads)
    stored = ids_of(ids.copy())
    next_id = max(state.next_id, int(ids.max()) + 1) if isinstance(stored, IntegerIds) else 0
    segments = _hiding(state, old_rows[old_rows >= 0]) if replacing else list(state.segments)
    state = replace(state, id_kind=stored.kind, next_id=next_id)
    return _settled(state, segments, (values, np.arange(len(ids)), stored, table), threads, merging), ids


def _hiding(state: Snapshot, rows: np.ndarray) -> list[Segment]:
    return [segment.without(own) for segment, own in zip(state.segments, state.split(rows), strict=True)]


def without(state: Snapshot, rows: np.ndarray, threads: int, merging: bool = True) -> Snapshot:
    return _settled(state, _hiding(state, rows), None, threads, merging) if len(rows) else state


def removed(state: Snapshot, ids: Any, where: Any, threads: int) -> Snapshot:
    """Given both ids and a filter, a row goes only if it meets both."""
    if ids is None and where is None:
        raise ValueError("remove needs ids or where=. To remove everything, pass index.ids.")
    rows: Any = None if ids is None else state.require(ids)
    if where is not None:
        if isinstance(key := state.filter_key(where), tuple) and not all(key):
            raise ValueError(
                "The filter, or one of its alternatives, is empty and would remove every row. "
                "To do that, pass index.ids."
            )
        matching = state.matching(where, key)  # hiding a removed row again does no harm
        rows = np.flatnonzero(matching) if rows is None else rows[matching[rows]]
    return without(state, rows, threads)


def purged(state: Snapshot, threads: int) -> Snapshot:
    """The same rows, with no trace of removed ones, and with few outside the first segment."""
    if not state.segments or state.segments[0].live is not None or _is_outgrown(state):
        return caught_up(state, threads, join=True)
    segments = tuple(s if s.live is None else replace(s, built=False) for s in state.segments)
    if segments != state.segments:
        state = replace(state, segments=segments, overdue=True)
    return caught_up(state, threads)


def _is_fresh(segment: Segment) -> bool:
    plan = segment.whole.planner
    return segment.built and segment.live is None and not (plan.changed and plan.approximate)


def compacted(state: Snapshot, threads: int) -> Snapshot:
    if len(state.segments) < 2 and all(map(_is_fresh, state.segments)):
        return state
    return _as_one(state, [_built(state, list(state.segments), threads, first=True, afresh=True)])


def calibrated(state: Snapshot, samples: Values, threads: int) -> Snapshot:
    state, segments = caught_up(state, threads), []
    for segment in state.segments:
        segment.whole.guard("all")
        whole = Searcher(segment.whole.planner.calibrated(samples, threads), samples=samples)
        segment.values.require_unbroken()
        segments.append(replace(segment, whole=whole))
    return replace(state, segments=tuple(segments), samples=samples)
