"""A LangChain vector store on an `Index`."""

import json
import os
import threading
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np

try:
    from langchain_core.documents import Document
    from langchain_core.embeddings import Embeddings
    from langchain_core.vectorstores import VectorStore
    from langchain_core.vectorstores.utils import maximal_marginal_relevance
except ImportError as error:
    raise ImportError('This needs the "langchain" extra. In a clone, run: pip install ".[langchain]"') from error

from nearbound.index.ids import MissingId
from nearbound.index.index import Index, state_of
from nearbound.index.neighbors import Neighbors
from nearbound.integrations.langchain_filters import alternatives, cells, is_empty
from nearbound.loading import load

_NOTE = "nearbound.langchain"  # marks the notes of an index that a store filled


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"A document's metadata must hold only what JSON can, but holds {value!r}.")


_to_json = json.JSONEncoder(default=_plain).encode
_parse = json.JSONDecoder().raw_decode  # several times as fast as `json.loads` on short text


def _record(text: str, metadata: dict | None) -> dict[str, Any]:
    """A document's row: its metadata as JSON, to give back, and in typed columns, to filter on."""
    if not metadata:
        return {"text": text, "metadata": "{}"}
    return {"text": text, "metadata": (written := _to_json(metadata)), **cells(_parse(written)[0])}


def _names(ids: Iterable[str]) -> list[str]:
    return [ids] if isinstance(ids, str) else list(dict.fromkeys(map(str, ids)))


def _documents(ids: Iterable[str], table: Any) -> list[Document]:
    rows = zip(ids, table["text"].to_pylist(), table["metadata"].to_pylist(), strict=True)
    return [Document(text, id=id, metadata=_parse(metadata)[0]) for id, text, metadata in rows]


class NearboundVectorStore(VectorStore):
    """Documents and their embeddings, searched exactly unless `recall` says otherwise.

    Args:
        embedding: The model for documents and queries.
        **options: Those of `Index`, such as `metric`, `recall` and `dtype`.

    A search's `filter` is a dict of values, of lists of values, or of $eq, $ne, $in, $nin, $gt, $gte, $lt
    and $lte, which $and and $or combine.
    """

    def __init__(self, embedding: Embeddings, **options: Any) -> None:
        self.embedding, self.index, self._lock = embedding, Index(**options), threading.Lock()
        self.index.notes[_NOTE] = 1

    @property
    def embeddings(self) -> Embeddings:
        return self.embedding

    @classmethod
    def from_texts(
        cls,
        texts: list[str],
        embedding: Embeddings,
        metadatas: list[dict] | None = None,
        *,
        ids: list[str] | None = None,
        **options: Any,
    ) -> Self:
        store = cls(embedding, **options)
        store.add_texts(texts, metadatas, ids=ids)
        return store

    def add_texts(
        self, texts: Iterable[str], metadatas: list[dict] | None = None, *, ids: Sequence[Any] | None = None, **_: Any
    ) -> list[str]:
        """Store texts, replacing any with the same ids. Nothing is stored if any is refused."""
        texts = list(texts)
        metadatas, ids = metadatas or [{}] * len(texts), [None] * len(texts) if ids is None or not len(ids) else ids
        if not len(texts) == len(metadatas) == len(ids):
            raise ValueError(f"There are {len(texts)} texts, {len(metadatas)} metadatas and {len(ids)} ids.")
        names = [str(uuid.uuid4() if id in (None, "") else id) for id in ids]
        last = list({name: place for place, name in enumerate(names)}.values())  # of an id given twice, the later wins
        records = [_record(texts[n], metadatas[n]) for n in last]
        if records:
            vectors = self.embedding.embed_documents([texts[n] for n in last])
            with self._lock:
                self.index.upsert(vectors, [names[n] for n in last], records)
        return names

    def _columns(self) -> set[str]:
        blank = state_of(self.index).blank_metadata()
        return set() if blank is None else set(blank.column_names)

    @staticmethod
    def _where(filter: dict | None, columns: set[str]) -> dict[str, Any]:
        options = alternatives({} if filter is None else filter, columns)
        return {"only": []} if not options else {"where": options} if all(options) else {}

    def delete(self, ids: list[str] | None = None, filter: dict | None = None, **_: Any) -> bool:
        """Delete the documents with these ids, or that match a filter, or both. Unknown ids are ignored."""
        if ids is None and is_empty(filter or {}):
            raise ValueError("delete needs ids or a filter. To delete everything, pass store.index.ids.")
        with self._lock:
            where = {} if filter is None else self._where(filter, self._columns())
            if "only" in where:
                return True
            names: Any = _names(ids) if ids is not None else None if where else self.index.ids
            try:
                self.index.remove(names, **where)
            except MissingId:
                self.index.remove([name for name in names if name in self.index], **where)
        return True

    def get_by_ids(self, ids: Sequence[str], /) -> list[Document]:
        state, names = state_of(self.index), _names(ids)
        rows = state.find(np.array(names, object))
        known = [name for name, row in zip(names, rows.tolist(), strict=True) if row >= 0]
        return _documents(known, state.metadata_at(rows[rows >= 0])) if known else []

    def _search(self, embedding: Any, k: int, filter: dict | None, recall: float | None = None) -> Neighbors:
        """$ne passes all while no document has its key, so search again if another thread has brought a new key."""
        query = np.asarray(embedding, np.float64)
        if filter is None:
            return self.index.search(query, k, recall=recall)
        while True:
            columns = self._columns()
            hits = self.index.search(query, k, recall=recall, **self._where(filter, columns))
            if columns == self._columns():
                return hits

    def similarity_search_with_score_by_vector(
        self, embedding: list[float], k: int = 4, filter: dict | None = None, **options: Any
    ) -> list[tuple[Document, float]]:
        """The score is a distance: smaller is closer."""
        hits = self._search(embedding, k, filter, **options)
        found = _documents(hits.ids, hits.metadata) if len(hits.ids) else []
        return list(zip(found, hits.distances.tolist(), strict=True))

    def similarity_search_with_score(self, query: str, k: int = 4, **options: Any) -> list[tuple[Document, float]]:
        return self.similarity_search_with_score_by_vector(self.embedding.embed_query(query), k, **options)

    def similarity_search_by_vector(self, embedding: list[float], k: int = 4, **options: Any) -> list[Document]:
        return [document for document, _ in self.similarity_search_with_score_by_vector(embedding, k, **options)]

    def similarity_search(self, query: str, k: int = 4, **options: Any) -> list[Document]:
        return self.similarity_search_by_vector(self.embedding.embed_query(query), k, **options)

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        similarity = state_of(self.index).settings.metric.similarity
        return lambda distance: float(np.clip(similarity(np.asarray(distance)), 0, 1))

    def max_marginal_relevance_search_by_vector(
        self,
        embedding: list[float],
        k: int = 4,
        fetch_k: int = 20,
        lambda_mult: float = 0.5,
        filter: dict | None = None,
        **options: Any,
    ) -> list[Document]:
        with self._lock:  # or a document could go between being found and being fetched
            ids = self._search(embedding, max(fetch_k, k), filter, **options).ids
            vectors, table = self.index.get(ids)
        picks = maximal_marginal_relevance(np.asarray(embedding), vectors.tolist(), lambda_mult, k)
        return _documents(ids[picks], table.take(picks)) if picks and table is not None else []

    def max_marginal_relevance_search(
        self, query: str, k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **options: Any
    ) -> list[Document]:
        embedding = self.embedding.embed_query(query)
        return self.max_marginal_relevance_search_by_vector(embedding, k, fetch_k, lambda_mult, **options)

    def save(self, path: str | os.PathLike) -> None:
        """Write one file, atomically. It holds no pickle, and not the model."""
        with self._lock:
            self.index.save(path)

    @classmethod
    def load(cls, path: str | os.PathLike, embedding: Embeddings) -> Self:
        """Open a saved store. `embedding` must be the model that filled it."""
        store = cls(embedding)
        store.index = load(path)
        if not isinstance(store.index, Index) or _NOTE not in store.index.notes:
            raise ValueError(f"{path} was not saved by a {cls.__name__}. Open it with nearbound.load.")
        return store
