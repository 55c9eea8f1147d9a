"""What `dedup` looks through: texts or vectors, in a data file or a saved index, behind one face."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from nearbound.cli import documents, inputs, saved
from nearbound.cli.options import Columns, Measure, Reading
from nearbound.cli.terminal import note
from nearbound.cli.texts import TextInput, Weighing
from nearbound.files.cleaned import write_cleaned
from nearbound.index.duplicates import Duplicates

_FEW_DIMENSIONS = 8  # with fewer, unrelated rows often point the same way


class Deduplicated:
    """A data file's ids may repeat, so its rows go by their numbers."""

    def __init__(
        self, path: Path, text: TextInput, weighing: Weighing, measure: Measure, columns: Columns, reading: Reading
    ) -> None:
        self._source, self._measure, self._weighing = reading.source(path), measure, weighing
        self._data: Any = None
        if saved.is_saved(path):
            self._index = saved.open_data(path, columns, text, measure.threads)
            self.are_texts = saved.holds_documents(self._index)
            if self.are_texts:
                documents.agree(self._index, path, measure, weighing)
            else:
                saved.require_agreement(self._index, path, measure)
                if weighing != Weighing() or measure.scale or measure.recall is not None:
                    raise ValueError(
                        f"{path} is a saved index of vectors, whose settings were chosen when it was built."
                    )
        elif weighing != Weighing() or text.applies(path, columns, reading):
            self.are_texts, self._index = True, documents.empty_index(measure, weighing)
            self._data = text.read(path, columns, reading)
        else:
            self.are_texts, self._index = False, inputs.empty_index(measure)
            self._data, _ = inputs.read_first(self._source, columns.choice(), measure, metadata=False)

    def duplicates(self, options: dict[str, Any]) -> Duplicates:
        measure = self._measure
        if self.are_texts and "max_distance" not in options:
            if self._weighing != Weighing() or replace(measure, threads=None) != Measure():
                raise ValueError(
                    "Texts are compared by their shingles. --metric, --weighting and --model need --max-distance."
                )
            if self._data:
                from nearbound.text.duplicates import find_duplicates

                return find_duplicates(self._data.texts, **options, threads=measure.threads)
        if self._data:
            self._index.duplicates(**options)  # checks them before the build
            self._index.add(self._data.texts if self.are_texts else self._data.values)
            by_default = not self.are_texts and measure.metric is None
            if by_default and self._index.dim == 1:
                raise ValueError(
                    f"{self._source.path} has one number in each row, and under cosine all of one sign are duplicates. "
                    "Give --text-column to compare texts, or --metric euclidean and --max-distance."
                )
            if by_default and self._index.dim < _FEW_DIMENSIONS:
                note("Hint: cosine compares only directions. For like values, give --metric euclidean --max-distance.")
        return self._index.duplicates(**options)

    def groups(self, found: Duplicates) -> pa.Table:
        table = found.to_table()
        keys = table["id"].to_numpy()
        if self.are_texts:
            texts = self._data.texts.take(keys) if self._data else self._index._documents(keys)[0]
            table = table.append_column("snippet", documents.opening(texts))
        if self._data and self._data.ids is not None:
            table = table.set_column(table.column_names.index("id"), "id", self._data.ids.take(keys))
        return table.combine_chunks()

    def write_cleaned(self, found: Duplicates, target: Path) -> None:
        if self._data is None:
            self._index.remove(found.dropped)
            with saved.turn(target):
                return saved.save(self._index, target)
        keep = np.ones(len(found.kept) + len(found.dropped), bool)
        keep[found.dropped] = False
        write_cleaned(self._source, self._data if self.are_texts else None, keep, target)
