"""What each kind of saved object can be asked, and how a batch of queries is put to it."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, ClassVar

import numpy as np
from pydantic_core import to_json

from nearbound.files.scaling import TABLE_NOTE, Scale
from nearbound.index.arrays import MAX_DIMENSIONS, as_array
from nearbound.index.neighbors import Neighbors
from nearbound.index.searchers import steady
from nearbound.index.vectors import require_width
from nearbound.server.batcher import Search
from nearbound.server.replies import answers
from nearbound.server.schema import Question, Sparse

_OPTIONS = ("k", "where", "only", "exclude", "recall")


class Served:
    """A subclass has a method `by_FORM` for each of its `forms`, which gives the results of a batch."""

    forms: ClassVar[tuple[str, ...]]
    takes_recall = False

    def __init__(self, saved: Any) -> None:
        self.saved = saved
        self.facts = {"kind": type(saved).__name__, "queries": self.forms, **saved.describe()}

    def job(self, form: str, queries: list[Any], question: Question) -> tuple[Hashable, Search, list[Any]]:
        """The first arguments of `Batcher.answers`."""
        if form not in self.forms:
            raise ValueError(f"This {self.facts['kind']} is searched by {' or '.join(self.forms)}, not by {form}.")
        if question.recall is not None and not self.takes_recall:
            raise ValueError(f"A {self.facts['kind']} has no recall to set.")
        options = {name: value for name in _OPTIONS if (value := getattr(question, name)) is not None}
        queries, kind = self.prepared(form, queries)
        key = self, form, kind, to_json((options, question.metadata))
        return key, partial(self.search, form, options, question.metadata), queries

    def prepared(self, form: str, queries: list[Any]) -> tuple[list[Any], Hashable]:
        """The queries as a batch holds them, and what must be alike for others to join them."""
        return queries, None

    def search(self, form: str, options: dict[str, Any], columns: bool | list[str], queries: list[Any]) -> list[bytes]:
        with steady():
            results = getattr(self, f"by_{form}")(queries, options)
        return [answer for found in results for answer in answers(found, columns)]

    def by_id(self, ids: list[Any], options: dict[str, Any]) -> list[Neighbors]:
        if len(ids) > 1 and (found := self.saved.similar(ids, **options)).ids.shape[1] == options["k"]:
            return [found]
        # One id is quicker alone. Or so few rows are allowed that an id among them has shortened every line.
        return [self.saved.similar(id, **options) for id in ids]

    def warm(self) -> None:
        """Search in the usual ways, so that no request waits for the compiler."""
        raise NotImplementedError

    def _try(self, form: str, query: Any, ids: list[Any]) -> None:
        for options in ({}, {"only": ids}):
            for count in (1, 1, 2):  # a lone query takes a quicker way from its second time on
                self.search(form, {"k": 10, **options}, True, [query] * count)


class _Vectors(Served):
    forms = ("vector", "id")
    takes_recall = True

    def __init__(self, saved: Any) -> None:
        super().__init__(saved)
        scale = saved.notes.get(TABLE_NOTE, {}).get("scale")
        self._scale = scale and Scale(**scale)

    def prepared(self, form: str, queries: list[Any]) -> tuple[list[Any], Hashable]:
        if form != "vector":
            return queries, None
        if any(isinstance(query, Sparse) for query in queries):
            if self._scale or not all(isinstance(query, Sparse) for query in queries):
                raise ValueError("Sparse vectors can be neither scaled, as by --scale, nor mixed with dense ones.")
            return queries, Sparse
        matrix = as_array(queries, "queries")
        require_width(matrix, self.facts["dim"] or matrix.shape[1])
        if self._scale or self.facts["metric"] != "hamming":
            matrix = self._scale.apply(matrix) if self._scale else matrix.astype(np.float64, copy=False)
        return list(matrix), matrix.dtype

    def by_vector(self, vectors: list[Any], options: dict[str, Any]) -> list[Neighbors]:
        matrix = _sparse_rows(vectors, self.facts["dim"] or 1) if isinstance(vectors[0], Sparse) else np.array(vectors)
        return [self.saved.search(matrix, **options)]

    def warm(self) -> None:
        if not len(self.saved):
            return
        if dim := self.facts["dim"]:
            given = [1] * dim if dim <= MAX_DIMENSIONS else Sparse(indices=[0], values=[1])
            (query,), _ = self.prepared("vector", [given])
            self._try("vector", query, ids := self.by_vector([query], {})[0].ids[0].tolist())
        else:  # its rows were sets of tokens
            ids = self.saved.ids[:10].tolist()
        self._try("id", ids[0], ids)


def _sparse_rows(vectors: list[Sparse], dim: int) -> Any:
    from scipy.sparse import csr_array

    for row, vector in enumerate(vectors):
        if len(vector.indices) != len(vector.values) or not all(0 <= index < dim for index in vector.indices):
            raise ValueError(f"Row {row} of queries needs an index for each value, from 0 to {dim - 1:,}.")
    values = np.array([value for vector in vectors for value in vector.values], np.float64)
    indices = np.array([index for vector in vectors for index in vector.indices], np.int64)
    return csr_array((values, indices, np.cumsum([0, *(len(v.values) for v in vectors)])), (len(vectors), dim))


def _each(search: Callable, queries: list[Any], options: dict[str, Any]) -> list[Neighbors]:
    """A lone query has a quicker way to the same answer."""
    return [search(queries[0], **options)] if len(queries) == 1 else search(queries, **options)


class _Documents(Served):
    forms = ("text", "id")

    def by_text(self, texts: list[str], options: dict[str, Any]) -> list[Neighbors]:
        return _each(self.saved.search, texts, options)

    def by_id(self, ids: list[Any], options: dict[str, Any]) -> list[Neighbors]:
        return self.saved.similar(ids, **options)

    def warm(self) -> None:
        if ids := self.saved.ids[:10].tolist():
            self._try("text", self.saved.get(ids).texts[0], ids)
            self._try("id", ids[0], ids)


class _Recommendations(Served):
    forms = ("user", "history", "id")

    def prepared(self, form: str, queries: list[Any]) -> tuple[list[Any], Hashable]:
        if form != "history":
            return queries, None
        weighted = {isinstance(history[0], tuple) for history in queries if history}
        if len(weighted) > 1:
            raise ValueError("Give weights in all of the histories, or in none.")
        return queries, any(weighted)

    def by_user(self, users: list[Any], options: dict[str, Any]) -> list[Neighbors]:
        return _each(self.saved.recommend, users, options)

    def by_history(self, histories: list[list[Any]], options: dict[str, Any]) -> list[Neighbors]:
        if not any(isinstance(history[0], tuple) for history in histories if history):
            return self.saved.recommend(history=histories, **options)
        items, weights = ([[pair[side] for pair in history] for history in histories] for side in (0, 1))
        return self.saved.recommend(history=items, weights=weights, **options)

    def warm(self) -> None:
        ids = self.saved.items[:10].tolist()
        for form, query in (("user", self.saved.users[:1].tolist()[0]), ("history", ids[:2]), ("id", ids[0])):
            self._try(form, query, ids)


_KINDS: dict[str, type[Served]] = {
    "Index": _Vectors,
    "ReducedIndex": _Vectors,
    "ShardedIndex": _Vectors,
    "DocumentIndex": _Documents,
    "Recommender": _Recommendations,
}


def served(saved: Any) -> Served:
    if (kind := type(saved).__name__) not in _KINDS:
        raise ValueError(f"A saved {kind} cannot be searched. The server takes a saved index or recommender.")
    ready = _KINDS[kind](saved)
    ready.warm()
    return ready
