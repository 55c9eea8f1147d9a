"""What `search` and `similar` look through: a saved index or a data file, behind one face."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import nearbound
from nearbound.cli import inputs, reused, saved, where
from nearbound.cli.options import Columns, Listing, Measure
from nearbound.cli.texts import Handling
from nearbound.files.choice import named
from nearbound.files.ids import as_stored
from nearbound.files.source import Source
from nearbound.methods.planner import one_job


class Searched:
    """A data file's ids may repeat, so its index goes by row numbers. Those and a saved index's ids are its keys."""

    def __init__(self, path: Path, listing: Listing, how: Handling) -> None:
        measure, columns = how.measure, how.columns
        conditions = [where.parse(test) for test in listing.where or ()]
        self._path, self._measure, self._columns, self._k = path, measure, columns, listing.k
        self._data: Any = None  # what was read from a data file
        if saved.is_saved(path):
            self._index = saved.open_index(path, measure.threads)
            self._recipe, schema = inputs.Recipe.of(self._index), inputs.metadata_schema(self._index)
            saved.require_agreement(self._index, path, measure)
            if measure.recall is not None:
                inputs.empty_index(Measure(recall=measure.recall))
            if measure.scale and not self._recipe.scale:
                raise ValueError(f"{path} was built without --scale. To scale, build a new index from the data.")
        else:
            self._index = inputs.empty_index(measure)
            choice = columns.choice(*(condition.column for condition in conditions))
            wanted = bool(conditions or listing.show)
            self._data, self._recipe = inputs.read_first(how.reading.source(path), choice, measure, metadata=wanted)
            self._size = self._data.values.shape[0]
            schema = inputs.NO_COLUMNS if self._data.metadata is None else self._data.metadata.schema
        self._where = where.as_filter(conditions, schema, hint=True)
        self._shown = shown_columns(listing.show or (), schema, hint=True)

    @cached_property
    def index(self) -> nearbound.Index:
        if self._data:
            self._index.add(self._data.values, metadata=self._data.metadata)
        return self._index

    def read_queries(self, source: Source) -> tuple[Any, pa.Array | None]:
        """The queries and their ids."""
        columns = Columns() if self._data else self._columns
        if saved.is_saved(source.path):
            asked = reused.later_rows(source.path, columns, self._recipe)
        else:
            asked = self._recipe.read(source, columns.choice())
        return asked.values, asked.ids

    def keys(self, ids: Sequence[str] | None) -> np.ndarray:
        """The keys of the ids given, or of all rows."""
        if not self._data:
            saved.refuse_columns(self._path, self._columns)
        if not ids:
            return np.arange(self._size) if self._data else self.index.ids
        if not self._data:
            return saved.keys_of(self.index, ids)
        labels = pa.array(self.labels(np.arange(self._size))).cast(pa.large_string())
        wanted = as_stored(pa.array(ids), labels)
        ids = wanted.to_pylist()
        rows = np.flatnonzero(pc.is_in(labels, wanted).to_numpy(zero_copy_only=False))
        places: dict[str, list[int]] = {id: [] for id in ids}
        for row, label in zip(rows, labels.take(rows).to_pylist(), strict=True):
            places[label].append(int(row))
        for id, found in places.items():
            if len(found) != 1:
                raise ValueError(f"{self._path} has {len(found) or 'no'} rows with the id {id!r}.")
        return np.array([places[id][0] for id in ids])

    def search(self, queries: Any, stored: bool = False) -> tuple[nearbound.Neighbors, np.ndarray | None]:
        """The neighbours and, where queries have unequal numbers of them, a mask of those to list.

        Queries that are `stored` vectors have been through the index's reducer already.
        """
        measure = self._measure
        is_free = measure.recall in (None, 1) or measure.method in (None, "auto")
        if self._data and self._data.metadata is None and is_free:  # a one-off search prepares only what it repays
            options: dict[str, Any] = {"p": measure.p, "recall": measure.recall or 1.0, "threads": measure.threads}
            return nearbound.search(queries, self._data.values, self._k, measure.metric or "cosine", **options), None
        index = getattr(self.index, "reduced", self.index) if stored else self.index
        return index.search(queries, self._k, self._where, recall=measure.recall), None

    def rows(self, keys: np.ndarray) -> Any:
        return self._data.values[keys] if self._data else self.index.get(keys).vectors

    def similar(self, keys: np.ndarray) -> tuple[nearbound.Neighbors, np.ndarray | None]:
        with nullcontext() if self._where else one_job(len(keys), self._k + 1):
            index = self.index
        found = index.similar(keys, self._k, self._where, recall=self._measure.recall)
        if not self._where or found.ids.shape[1] == self._k or not len(keys):
            return found, None
        # So few rows pass that each of them has one neighbour fewer than the rows that do not.
        found, _ = self.search(self.rows(keys), stored=True)
        return found, found.ids != keys[:, None]

    def labels(self, keys: np.ndarray) -> Any:
        """The rows' ids, as an Arrow array or NumPy's integers."""
        if self._data and self._data.ids is not None:
            return self._data.ids.take(keys)
        return saved.id_column(keys) if keys.dtype == object else keys.astype(np.int64, copy=False)

    def describe(self, keys: np.ndarray) -> tuple[pa.Array, dict[str, pa.Array]]:
        """The rows' ids, and the metadata that was asked for."""
        table = self.index.get(keys).metadata if self._shown else None
        return self.labels(keys), {} if table is None else {name: table[name].combine_chunks() for name in self._shown}


def shown_columns(requests: Sequence[str], schema: pa.Schema, hint: bool = False) -> list[str]:
    names = []
    for request in requests:
        is_name = named(schema.names, request) is not None  # a name may hold a comma, or be "all"
        parts = [request] if is_name else schema.names if request == "all" else filter(str.strip, request.split(","))
        names += [where.column_name(schema, part, "--show", hint) for part in parts]
    return list(dict.fromkeys(names))
