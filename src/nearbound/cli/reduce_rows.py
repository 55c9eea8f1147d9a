"""The rows that `reduce` reads, whole or a batch at a time, and the files that it writes them to."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

import nearbound
from nearbound.cli import inputs, results, saved, where
from nearbound.cli.options import Columns, Reading
from nearbound.cli.reduce_origin import Origin
from nearbound.cli.terminal import note, progress_bars
from nearbound.cli.texts import TextInput
from nearbound.files.choice import Choice
from nearbound.files.ids import as_kind
from nearbound.files.output import writing
from nearbound.files.replacing import replacing
from nearbound.files.scaling import Scale
from nearbound.files.source import Source
from nearbound.files.streams import STREAMED, Stream, can_stream, draw
from nearbound.files.template import Template
from nearbound.files.vectors import read_vectors
from nearbound.files.wording import counted
from nearbound.runtime.progress import report, reporting
from nearbound.runtime.threads import thread_count
from nearbound.transforms.maps.base import is_sparse

_STREAMED_FROM = 2**27  # bytes in a file
_VALUES_AT_ONCE = 2**24
_SHOWN_COLUMNS, _SHOWN_ROWS = 5, 20


class Batch(NamedTuple):
    values: Any
    ids: pa.Array | None = None
    metadata: pa.Table | None = None

    def take(self, rows: Any) -> "Batch":
        """The rows of a slice, or those with these numbers."""
        others = (p if p is None else p[rows] if isinstance(rows, slice) else p.take(rows) for p in self[1:])
        return Batch(self.values[rows], *others)


@dataclass
class Rows:
    source: Batch | Stream
    origin: Origin = field(default_factory=Origin)
    terms: np.ndarray | None = None  # the columns' names, where the rows stand for texts
    index: Any = None  # the saved index that they came from
    texts: Any = None  # that they stand for

    @property
    def shape(self) -> tuple[int, int]:
        source = self.source
        return (source.rows, source.dim) if isinstance(source, Stream) else source.values.shape

    @property
    def template(self) -> Template | None:
        return self.origin.template

    def scaled(self, scale: Scale) -> "Rows":
        source = self.source  # a stream is scaled as it is read
        source = source._replace(values=scale.apply(source.values)) if isinstance(source, Batch) else source
        return replace(self, source=source, origin=replace(self.origin, scale=scale))

    def batches(self, stage: str, width: int = 1) -> Iterator[tuple[int, Batch]]:
        """Each batch and its first row's number. `width` is that of what will be made from a row."""
        source, first, (count, dim) = self.source, 0, self.shape
        narrow = isinstance(source, Batch) and is_sparse(source.values)
        size = max(1, _VALUES_AT_ONCE // (width if narrow else max(width, dim)))
        if isinstance(source, Stream):
            moved = self.origin.scale.apply if self.origin.scale else lambda values: values
            parts: Iterable[Batch] = (Batch(moved(b.values), b.ids, b.metadata) for b in source.batches(size))
        else:
            parts = (source.take(slice(start, start + size)) for start in range(0, count, size))
        for part in parts:
            report(stage, first, count)
            yield first, part
            first += part.values.shape[0]

    def labels(self, column: str | None) -> np.ndarray | None:
        if column is None:
            return None
        parts = (where.labels(batch.metadata, column) for _, batch in self.batches("Reading labels"))
        return pa.chunked_array([chunk for part in parts for chunk in part.chunks]).to_numpy()

    def sample(self, count: int, labels: np.ndarray | None, seed: int) -> tuple[Any, np.ndarray | None]:
        """The values and labels of up to `count` random rows."""
        source, scale, picks = self.source, self.origin.scale, draw(self.shape[0], count, seed)
        if isinstance(source, Stream):
            values = scale.apply(source.take(picks)) if scale else source.take(picks)
        else:
            values = source.values if count >= self.shape[0] else source.values[picks]
        return values, None if labels is None else labels[picks]

    def chosen(self, picks: np.ndarray, stage: str) -> Iterator[tuple[slice, Batch]]:
        """The rows with these rising numbers, and where among the numbers each batch lies."""
        for first, batch in self.batches(stage, self.shape[1]):
            low, high = np.searchsorted(picks, [first, first + batch.values.shape[0]])
            if low < high:
                yield slice(low, high), batch.take(picks[low:high] - first)


def _of_index(index: Any) -> Rows:
    items, ids = index.get(index.ids), pa.array(index.ids)
    if saved.holds_documents(index):
        return Rows(Batch(index.vectors, ids, items.metadata), terms=index.terms, index=index)
    origin = Origin() if hasattr(index, "reducer") else Origin.of_index(index)
    return Rows(Batch(items.vectors, ids, items.metadata), origin, index=index)


def _is_streamed(path: Path) -> bool:
    if path.is_dir():
        return any(each.suffix.lower() in STREAMED for each in path.rglob("*"))
    return can_stream(path) and path.stat().st_size >= _STREAMED_FROM


def _term_rows(found: Any, known: Any, metric: str | None, threads: int) -> Rows:
    from nearbound.text.strings import as_strings
    from nearbound.text.terms.counts import Counts
    from nearbound.text.terms.weights import Vocabulary

    counts = Counts.of_texts(as_strings(found.texts), None, threads)
    words = known or Vocabulary.of(counts, metric)
    batch = Batch(words.matrix(counts, threads), found.ids, found.metadata)
    return Rows(batch, Origin(vocabulary=words), np.array(words.terms, object), texts=found.texts)


def _stream(source: Source, choice: Choice, like: Template | None) -> Stream:
    stream, names = Stream(source, choice), like.vector_names if like else []
    if choice.columns or not (headings := stream.template.headings) or names == stream.template.vector_names:
        return stream
    # A list holds its own order, so its name need not match.
    by_name = len(names) > 1 or bool(set(names) & set(headings))
    return Stream(source, replace(choice, columns=names)) if by_name else stream


def read(
    path: Path,
    text: TextInput,
    columns: Columns,
    reading: Reading,
    labels: str | None,
    like: Origin | None,
    metric: str | None,
    threads: int | None,
) -> Rows:
    """`like` says how the file that a saved reducer was fitted on was read.

    Texts become TF-IDF rows for the `metric`, or without one, counts.
    """
    if saved.is_saved(path):
        return _of_index(saved.open_rows(path, columns, text, threads))
    known, source, like = [labels] if labels else [], reading.source(path), like or Origin()
    streams = text == TextInput() and _is_streamed(path)  # asked first, as telling texts from vectors reads a table
    if not streams and text.applies(path, columns, reading):
        texts = text.read(path, columns, reading, *known, metadata=inputs.NO_COLUMNS)
        return _term_rows(texts, like.vocabulary, metric, thread_count(threads))
    choice = columns.choice(*known)
    found: Any = (
        _stream(source, choice, like.template)
        if streams
        else read_vectors(source, choice, like.template, metadata=inputs.NO_COLUMNS)
    )
    note(*found.notes)
    return Rows(found if streams else Batch(found.values, found.ids, found.metadata), Origin(found.template))


def _dense(values: Any) -> np.ndarray:
    return values.toarray() if is_sparse(values) else values


def rounded(batch: Batch, dtype: str) -> Batch:
    with np.errstate(over="ignore"):
        values = _dense(batch.values).astype(dtype)
    if not np.isfinite(values).all():
        raise ValueError(f"--dtype {dtype} cannot hold values beyond {np.finfo(dtype).max:,g}.")
    return batch._replace(values=values)


def _record_batch(batch: Batch, names: list[str] | None) -> pa.RecordBatch:
    """Without `names`, the vector is one column of lists."""
    values = _dense(batch.values)
    if names is None:
        cells = {"vector": pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])}
    else:
        values = values.astype({"?": np.uint8, "e": np.float32}.get(values.dtype.char, values.dtype), order="F")
        cells = dict(zip(names, map(pa.array, values.T), strict=True))
    if batch.ids is not None:
        cells = {"row id" if "id" in cells else "id": batch.ids} | cells
    if batch.metadata is not None:
        for name, column in zip(batch.metadata.column_names, batch.metadata.columns, strict=True):
            cells[results.free_name(name, cells)] = column.combine_chunks()
    return pa.record_batch(cells)


def _write_array(batches: Iterator[Batch], count: int, path: Path) -> None:
    first = next(batches)
    dtype, shape = first.values.dtype, (count, first.values.shape[1])
    with progress_bars(), writing(path), replacing(path) as file:
        np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        for batch in itertools.chain([first], batches):
            if not np.can_cast(batch.values.dtype, dtype):
                raise ValueError(f"the first rows are {dtype} and later ones {batch.values.dtype}. Use one type.")
            file.write(np.ascontiguousarray(_dense(batch.values), dtype).data)
    note(f"Wrote {counted(count)} to {path}")
    if first.ids is not None or first.metadata is not None:
        note("It holds the vectors alone. A .parquet file keeps the other columns too")
    if dtype.kind == "b":
        note("It takes a byte for each bit. A .parquet or .nearbound file takes an eighth of that")


def write(batches: Iterator[Batch], count: int, names: list[str], path: Path | None) -> None:
    """To a file by its extension, to a pipe as CSV, or the start of it to a terminal."""
    suffix = path.suffix.lower() if path else ""
    if path and suffix == ".npy":
        return _write_array(batches, count, path)
    if not path and sys.stdout.isatty():
        some = next(batches).take(slice(_SHOWN_ROWS))
        values = _dense(some.values[:, :_SHOWN_COLUMNS])
        values = np.vectorize(lambda value: float(f"{value:.4g}"))(values) if values.dtype.kind == "f" else values
        ids = pa.array(range(len(values))) if some.ids is None else some.ids
        table = pa.table(_record_batch(Batch(values, ids), names[:_SHOWN_COLUMNS]))
        results.deliver_table(table, None)
        if values.shape != (count, len(names)):
            note(
                f"This is the start of {counted(count)} of {len(names):,} values. For all, give -o FILE or use a pipe."
            )
        return None
    made = (_record_batch(batch, None if suffix == ".parquet" else names) for batch in batches)
    first = next(made)
    rest = (each.cast(first.schema) for each in made)
    results.deliver(pa.RecordBatchReader.from_batches(first.schema, itertools.chain([first], rest)), count, path)


def write_index(rows: Rows, index: nearbound.Index, path: Path) -> None:
    for _, batch in rows.batches("Reducing"):
        ids = None if batch.ids is None else as_kind(batch.ids, index.describe()["ids"])
        with reporting(None):
            index.add(batch.values, ids, batch.metadata)
    index.notes.update(getattr(rows.index, "notes", {}))
    if rows.template:
        inputs.Recipe(rows.template, rows.origin.scale).keep_in(index)
    index.compact()
    with saved.taking_over(path):
        saved.save(index, path)
    note(f"Wrote an index of {counted(len(index))} to {path}. It takes original vectors, and reduces them itself")
