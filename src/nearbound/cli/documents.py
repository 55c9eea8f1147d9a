"""Texts in `search`, `similar`, `build` and `add`."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import nearbound
from nearbound.cli import inputs, saved, where
from nearbound.cli.options import Columns, Listing, Measure, Reading
from nearbound.cli.results import free_name
from nearbound.cli.searched import Searched, shown_columns
from nearbound.cli.texts import Handling, TextInput, Weighing
from nearbound.files.choice import named
from nearbound.files.ids import as_kind
from nearbound.files.source import Source
from nearbound.files.texts import Texts
from nearbound.text.documents import search_hits, similar_hits, stored_texts
from nearbound.text.results import Hits

_NOTE = "nearbound.texts"
_TITLE_NAMES = ("title", "subject", "headline", "제목", "タイトル", "題名")
_TITLE_LENGTH, _SNIPPET_LENGTH, _CHARACTERS_READ = 80, 160, 2000


@dataclass(frozen=True)
class Origin:
    """How the first input was read. A saved index keeps it in its notes."""

    text_column: str | None = None
    id_column: str | None = None
    folder: bool = False
    numbered: bool = False  # whether the ids are only row numbers

    @classmethod
    def of(cls, index: Any) -> "Origin":
        return cls(**{name: value for name, value in index.notes.get(_NOTE, {}).items() if name in asdict(cls())})


def empty_index(measure: Measure, weighing: Weighing) -> Any:
    """Making it checks the options, before any long read."""
    require_plain(measure)
    if weighing.model and weighing.weighting:
        raise ValueError("--model embeds the texts, so --weighting does not apply.")
    options: dict[str, Any] = {"metric": measure.metric, "p": measure.p, "threads": measure.threads}
    return nearbound.DocumentIndex(weighting=weighing.weighting or "tfidf", model=weighing.model, **options)


def require_plain(measure: Measure) -> None:
    if replace(measure, metric=None, p=None, threads=None) not in (Measure(), Measure(recall=1)):
        raise ValueError(
            "--scale, --recall, --method, --trees and --split are for vectors. Texts are always searched exactly."
        )


def agree(index: Any, path: Path, measure: Measure, weighing: Weighing) -> None:
    """--model can say where a saved index's model is now."""
    require_plain(measure)
    saved.require_agreement(index, path, measure)
    if weighing.weighting and weighing.weighting != index.describe()["weighting"]:
        raise ValueError(f"{path} was not built with {weighing.weighting}. For that, give it to 'nearbound build'.")
    if weighing.model:
        index.model = weighing.model


def read(path: Path, text: TextInput, columns: Columns, reading: Reading, **options: Any) -> tuple[Texts, Origin]:
    """The texts of a data file, a folder or a saved index."""
    if not saved.is_saved(path):
        found = text.read(path, columns, reading, **options)
        return found, Origin(found.text_name, found.id_name, path.is_dir(), found.ids is None)
    index = saved.open_data(path, columns, text)
    if not saved.holds_documents(index):
        raise ValueError(f"{path} is an index of vectors, where texts are needed.")
    (texts, metadata), origin = stored_texts(index, index.ids), Origin.of(index)
    return Texts(texts, saved.id_column(index.ids), metadata), origin


def build(path: Path, how: Handling) -> Any:
    weighing, measure = how.weighing, how.measure
    if saved.is_saved(path) and saved.holds_documents(old := saved.open_index(path)) and weighing == Weighing():
        facts = old.describe()  # its settings are the defaults
        if facts["tokenizer"]:
            raise ValueError(f"{path} has its own tokenizer. To use the default one instead, give --weighting.")
        weighing = Weighing(facts["weighting"], facts["model"])
        measure = measure if measure.metric else replace(measure, metric=facts["metric"], p=facts["p"])
    index = empty_index(measure, weighing)
    found, origin = read(path, how.text, how.columns, how.reading, metadata=inputs.NO_COLUMNS, storing=True)
    index.add(found.texts, None if found.ids is None else as_kind(found.ids, None), found.metadata)
    index.notes[_NOTE] = asdict(origin)
    return index


def new_rows(index: Any, path: Path, text: TextInput, columns: Columns, reading: Reading) -> tuple[Any, Any, Any]:
    """Texts, ids and metadata. To an index of a folder, a plain file is one more document."""
    own = Origin.of(index)
    options = {"usual": (own.text_column, own.id_column), "whole": own.folder, "storing": True}
    found, origin = read(path, text, columns, reading, metadata=inputs.metadata_schema(index), **options)
    if origin.numbered and own.id_column:
        raise ValueError(
            f"{path} has no ids, but the index was built with its own. Name their column with --id-column."
        )
    return found.texts, None if origin.numbered else found.ids, found.metadata


def _tidy(texts: pa.Array, length: int) -> pa.Array:
    texts = pc.utf8_trim_whitespace(pc.replace_substring_regex(texts, r"[\s\pZ]+", " "))
    cut = pc.utf8_replace_slice(texts, length - 1, 2**31, "…")
    return pc.if_else(pc.greater(pc.utf8_length(texts), length), cut, texts)


def _without_front_matter(texts: pa.Array) -> pa.Array:
    """Markdown notes often open with fields between two rules. Of those, only a title stays, as the first line."""
    fields = r"(?:[\w\s-][^\n]*\n)*?"
    titled = rf"""^---\n{fields}title: *["']?([^\n]*?)["']? *\n{fields}---\n"""
    texts = pc.replace_substring_regex(pc.utf8_ltrim_whitespace(texts), titled, "\\1\n")
    return pc.utf8_ltrim_whitespace(pc.replace_substring_regex(texts, rf"^---\n\w+:[^\n]*\n{fields}---\n", ""))


def _below_heading(texts: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(texts, rf"^[^\n]{{0,{_TITLE_LENGTH}}}\n\s*(\S)", r"\1")


def opening(texts: pa.Array) -> pa.Array:
    return _tidy(pc.utf8_slice_codeunits(texts, 0, 4 * _SNIPPET_LENGTH), _SNIPPET_LENGTH)


class SearchedTexts(Searched):
    def __init__(self, path: Path, listing: Listing, how: Handling) -> None:
        conditions = [where.parse(test) for test in listing.where or ()]
        self._path, self._columns, self._k, self._text = path, how.columns, listing.k, how.text
        self._data = None
        if saved.is_saved(path):
            self._index = saved.open_index(path, how.measure.threads)
            if not saved.holds_documents(self._index):
                raise ValueError(f"{path} is an index of vectors, so it cannot be searched by text.")
            agree(self._index, path, how.measure, how.weighing)
            origin, schema = Origin.of(self._index), inputs.metadata_schema(self._index)
            self._usual = origin.text_column, origin.id_column
        else:
            self._index = empty_index(how.measure, how.weighing)
            tested = (condition.column for condition in conditions)
            self._data = found = how.text.read(path, how.columns, how.reading, *tested, metadata=inputs.NO_COLUMNS)
            self._usual, self._size = (found.text_name, found.id_name), len(found.texts)
            schema = inputs.NO_COLUMNS if found.metadata is None else found.metadata.schema
        self._where, self._shown = where.as_filter(conditions, schema), shown_columns(listing.show or (), schema)
        titled = (named(schema.names, name) for name in _TITLE_NAMES)
        self._title = next((schema.names[place] for place in titled if place is not None), None)

    @cached_property
    def index(self) -> Any:
        if self._data:
            self._index.add(self._data.texts, metadata=self._data.metadata)
        return self._index

    def read_queries(self, source: Source) -> tuple[Any, pa.Array | None]:
        text, columns = (TextInput(), Columns()) if self._data else (self._text, self._columns)
        reading = Reading(source.encoding, None, source.header, source.dataset)
        asked, _ = read(source.path, text, columns, reading, usual=self._usual)
        return asked.texts, asked.ids

    def rows(self, keys: np.ndarray) -> pa.Array:
        return stored_texts(self.index, keys)[0]

    def search(self, queries: Any, stored: bool = False) -> Hits:
        return search_hits(self.index, queries, self._k, self._where)

    def similar(self, keys: np.ndarray) -> Hits:
        return similar_hits(self.index, keys, self._k, self._where)

    @cached_property
    def _has_headings(self) -> bool:
        """Whether texts have a first line to show as their title, going by a sample."""
        ids = self.index.ids
        sample = pc.utf8_trim_whitespace(self.rows(ids[:: max(1, len(ids) // 200)]))
        return bool(pc.any(pc.match_substring(sample, "\n")).as_py())

    def describe(self, keys: np.ndarray) -> tuple[pa.Array, dict[str, pa.Array]]:
        """The documents' ids, titles and openings, and the metadata that was asked for."""
        distinct, places = np.unique(keys, return_inverse=True)
        texts, table = stored_texts(self.index, distinct)
        texts, cells = _without_front_matter(pc.utf8_slice_codeunits(texts, 0, _CHARACTERS_READ)), {}
        if self._title:
            cells["title"] = table[self._title].combine_chunks()
        elif self._has_headings:
            cells["title"] = _tidy(pc.replace_substring_regex(texts, r"(?s)^#+ +|\n.*", ""), _TITLE_LENGTH)
            texts = _below_heading(texts)
        cells["snippet"] = opening(texts)
        for name in self._shown:
            if name != self._title:
                cells[free_name(name, cells)] = table[name].combine_chunks()
        return self.labels(keys), {name: column.take(places) for name, column in cells.items()}

    def describing(self, queries: Sequence[str], hits: Hits) -> Callable:
        """Like `describe`, for all hits in their order, but each snippet is the passage that fits its query."""
        asked = iter(np.nonzero(hits.keep)[0].tolist())

        def describe(keys: np.ndarray) -> tuple[pa.Array, dict[str, pa.Array]]:
            labels, cells = self.describe(keys)
            matches = [self.index.explain(queries[next(asked)], key) for key in keys.tolist()]
            passages = pa.array([match.passage for match in matches], pa.large_string())
            if self._has_headings and not self._title:  # which has a column of its own
                opens = pa.array([match.start == 0 for match in matches], pa.bool_())
                passages = pc.if_else(opens, _below_heading(_without_front_matter(passages)), passages)
            return labels, cells | {"snippet": _tidy(passages, _SNIPPET_LENGTH + 40)}

        return describe
