"""What `dedup` looks through: a table's whole rows, or texts or vectors in a data file or a saved index."""

import shlex
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from nearbound.cli import documents, inputs, saved
from nearbound.cli.dedup import Likeness
from nearbound.cli.options import Measure
from nearbound.cli.terminal import note
from nearbound.cli.texts import Handling, Weighing
from nearbound.files.cleaned import write_cleaned
from nearbound.files.columns import NoNumber
from nearbound.files.records import Records, differing, read_records
from nearbound.files.source import Source, listing
from nearbound.files.texts import holds_texts
from nearbound.index.duplicates import Duplicates
from nearbound.methods.planner import one_job
from nearbound.metrics import find_metric
from nearbound.text.documents import stored_texts
from nearbound.text.duplicates import find_duplicates

_USUAL_COPIES = 10  # the k of the first search for each row
_FEW_DIMENSIONS = 8  # with fewer, unrelated rows often point the same way
_BY_WORDS = "--whole-rows --min-similarity 0.8 compares the words of whole rows."


def _staying(found: Duplicates) -> np.ndarray:
    keep = np.ones(len(found.kept) + len(found.dropped), bool)
    keep[found.dropped] = False
    return keep


def _described(found: Duplicates, ids: pa.Array | None, texts_of: Callable | None) -> pa.Table:
    table = found.to_table()
    keys = table["id"].to_numpy()
    if texts_of:
        table = table.append_column("snippet", documents.opening(texts_of(keys)))
    if ids is not None:
        table = table.set_column(table.column_names.index("id"), "id", ids.take(keys))
    return table


@dataclass
class WholeRows:
    source: Source
    records: Records
    threads: int | None

    def duplicates(self, likeness: Likeness) -> Duplicates:
        rows = np.arange(len(self.records.table.cells))
        if likeness.min_similarity is None:
            likeness.options(by_shingles=False)
            return Duplicates(rows, self.records.originals(), np.zeros(len(rows)), find_metric("hamming"))
        options = {"shingle": 1} | likeness.options(by_shingles=True)
        return find_duplicates(self.records.as_texts(rows), **options, threads=self.threads)

    def remark(self, found: Duplicates) -> str | None:
        if name := self.records.unique_id():
            return f"Hint: {name} differs in every row. To leave it out, give --id-column {shlex.quote(name)}."
        return None if len(found) else f"Hint: --exclude leaves a column out, and {_BY_WORDS}"

    def groups(self, found: Duplicates) -> pa.Table:
        return _described(found, self.records.ids, self.records.as_texts)

    def write_cleaned(self, found: Duplicates, target: Path) -> None:
        write_cleaned(self.source, self.records, _staying(found), target)


class AlikeRows:
    """A data file's ids may repeat, so its rows go by their numbers."""

    def __init__(self, path: Path, has_texts: bool, how: Handling) -> None:
        measure, weighing, columns = how.measure, how.weighing, how.columns
        self._source, self._measure, self._weighing = how.reading.source(path), measure, weighing
        self._data: Any = None
        if saved.is_saved(path):
            self._index = saved.open_data(path, columns, how.text, measure.threads)
            self.are_texts = saved.holds_documents(self._index)
            if self.are_texts:
                documents.agree(self._index, path, measure, weighing)
            else:
                saved.require_agreement(self._index, path, measure)
                if weighing != Weighing() or measure.scale or measure.recall is not None:
                    raise ValueError(
                        f"{path} is a saved index of vectors, whose settings were chosen when it was built."
                    )
        elif has_texts:
            self.are_texts, self._index = True, documents.empty_index(measure, weighing)
            self._data = how.text.read(path, columns, how.reading)
        else:
            self.are_texts, self._index = False, inputs.empty_index(measure)
            try:
                self._data, _ = inputs.read_first(self._source, columns.choice(), measure, metadata=False)
            except ValueError as error:
                if not isinstance(error.__cause__, NoNumber):
                    raise
                raise ValueError(f"{error} To compare cells as they are written, give --whole-rows.") from error

    def duplicates(self, likeness: Likeness) -> Duplicates:
        measure, options = self._measure, likeness.options(self.are_texts and likeness.max_distance is None)
        if self.are_texts and "max_distance" not in options:
            if self._weighing != Weighing() or replace(measure, threads=None) != Measure():
                raise ValueError(
                    "Texts are compared by their shingles. --metric, --weighting and --model need --max-distance."
                )
            if self._data:
                return find_duplicates(self._data.texts, **options, threads=measure.threads)
        if self._data:
            self._index.duplicates(**options)  # checks them before the build
            with nullcontext() if self.are_texts else one_job(self._data.values.shape[0], _USUAL_COPIES):
                self._index.add(self._data.texts if self.are_texts else self._data.values)
            by_default = not self.are_texts and measure.metric is None
            if by_default and self._index.dim == 1:
                raise ValueError(
                    f"{self._source.path} has one number in each row, and under cosine all of one sign are duplicates. "
                    "Give --text-column to compare texts, or --metric euclidean and --max-distance."
                )
            if by_default and self._index.dim < _FEW_DIMENSIONS:
                note("Hint: cosine compares only directions. For like values, give --metric euclidean --max-distance.")
                note(f"Hint: only numbers are compared. In a table, {_BY_WORDS}")
        return self._index.duplicates(**options)

    def remark(self, found: Duplicates) -> str | None:
        """Rows can share a text, such as a product's description, and still be different records."""
        if self.are_texts and self._data and (names := differing(self._data.others, found.dropped, found.originals)):
            return f"Only the texts were compared, and some duplicates differ in {listing(names)}. See --whole-rows."
        return None

    def groups(self, found: Duplicates) -> pa.Table:
        def texts_of(keys: np.ndarray) -> pa.Array:
            return self._data.texts.take(keys) if self._data else stored_texts(self._index, keys)[0]

        return _described(found, self._data.ids if self._data else None, texts_of if self.are_texts else None)

    def write_cleaned(self, found: Duplicates, target: Path) -> None:
        if self._data is None:
            self._index.remove(found.dropped)
            with saved.taking_over(target):
                return saved.save(self._index, target)
        write_cleaned(self._source, self._data if self.are_texts else None, _staying(found), target)


def opened(path: Path, likeness: Likeness, how: Handling) -> WholeRows | AlikeRows:
    """Orders or contacts that share a name, or whose numbers point one way, are no duplicates. So unless the user says
    what is to be alike, a table without prose or vectors is compared by its whole rows."""
    source, is_saved = how.reading.source(path), saved.is_saved(path)
    asks_for_texts, measure, columns = how.asks_for_texts, how.measure, how.columns
    sets_vectors = replace(measure, threads=None) != Measure() or likeness.max_distance is not None
    if likeness.whole_rows and (asks_for_texts or sets_vectors or is_saved):
        raise ValueError("--whole-rows takes no saved index, and no measure of likeness but --min-similarity.")
    says_how = asks_for_texts or sets_vectors or likeness != Likeness()
    has_texts = asks_for_texts or (not is_saved and holds_texts(source))
    may_be_records = likeness.whole_rows or not (says_how or is_saved or columns.vector)
    if may_be_records and (records := read_records(source, columns.choice(), has_texts, insist=likeness.whole_rows)):
        note(*records.notes)
        return WholeRows(source, records, measure.threads)
    return AlikeRows(path, asks_for_texts or (has_texts and not columns.vector), how)
