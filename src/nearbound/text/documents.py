"""Texts in, similar documents out."""

import os
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np

from nearbound.files.errors import BadFile
from nearbound.files.saved import Saved, Stored
from nearbound.index import changes
from nearbound.index.duplicates import Duplicates, duplicate_radius, originals_within
from nearbound.index.ids import as_ids, is_one_id
from nearbound.index.index import state_of
from nearbound.index.neighbors import part_of
from nearbound.index.vectors import whole_number
from nearbound.metrics import find_metric
from nearbound.runtime.threads import thread_count
from nearbound.stores.sparse import SparseVector
from nearbound.text.collection import Collection, Filters, blank_index, no_labels, text_shelf
from nearbound.text.duplicates import duplicates_among
from nearbound.text.lexical import Terms
from nearbound.text.results import Documents, Hits, Match
from nearbound.text.strings import as_strings, from_parts, strings_of
from nearbound.text.terms.tokens import Tokenizer, keys_in
from nearbound.text.terms.weights import WEIGHTINGS, checked_weighting
from nearbound.transforms.hashing.keys import parts_of

_VERSION = 1  # of the stored fields and of the rules for tokens


class DocumentIndex(Saved):
    """Texts with ids and metadata, ready to be searched. It is safe to use from many threads.

    Args:
        texts: A list or column of strings. They are kept, and saved with the index.
        ids: As for `Index`.
        metadata: As for `Index`.
        weighting: "tfidf" or "bm25".
        tokenizer: A function from a text, after NFKC and case folding, to its terms. The default takes words
            and, in Korean, Japanese and Chinese, single characters and pairs of them.
        model: Embed with this sentence model, a name on Hugging Face or a folder, instead of weighing terms.
        metric: Any distance. By default "cosine", or for BM25 "dot", whose similarities are the BM25 scores.
        p: The power of the "minkowski" metric.
        prefixes: What to put before queries and before passages, in place of what the model asks for.
        threads: How many to use; by default, all that this process may.

    >>> documents = DocumentIndex(["학교 급식을 먹었다", "猫が好き", "The cat sat"])
    >>> documents.search("급식").ids, documents.search("猫").ids
    (array([0]), array([1]))
    """

    def __init__(
        self,
        texts: Any = None,
        ids: Any = None,
        metadata: Any = None,
        weighting: str = "tfidf",
        tokenizer: Tokenizer | None = None,
        model: str | os.PathLike | None = None,
        *,
        metric: str | None = None,
        p: float | None = None,
        prefixes: tuple[str, str] | None = None,
        threads: int | None = None,
    ) -> None:
        weighting, workers = checked_weighting(weighting), thread_count(threads)
        measure = find_metric(("dot" if weighting == "bm25" else "cosine") if metric is None else metric, p)
        if isinstance(texts, str):
            raise TypeError("texts must be a list of texts. For a single one, pass [text].")
        if texts is None and any(given is not None and len(given) for given in (ids, metadata)):
            raise ValueError("ids and metadata need texts to belong to.")
        contents: Any
        if model is None:
            if prefixes is not None:
                raise ValueError("prefixes apply only to a model.")
            contents = Terms.empty(weighting, measure.name, tokenizer)
        else:
            if tokenizer is not None or weighting != "tfidf":
                raise ValueError("A model has its own tokenizer and weighs no terms, so give it without those two.")
            from nearbound.text.semantic import ModelRecord, Passages

            record = ModelRecord.load(os.fspath(model), prefixes)
            contents = Passages.empty(record, blank_index(measure))
        self._open(Collection(measure, no_labels(), text_shelf(strings_of([])), contents), threads)
        if texts is not None:
            self.add(texts, ids, metadata)
            if model is None:
                self._indexed(workers)

    def _open(self, state: Collection, threads: int | None) -> Self:
        thread_count(threads)
        self._state, self._threads = state, threads
        self._locks: dict[int, Any] = {}  # by process: a forked child must not inherit a held lock
        return self

    def _workers(self, threads: int | None = None) -> int:
        return thread_count(self._threads if threads is None else threads)

    def _change(self, change: Callable[[Collection, int], Collection], threads: int | None = None) -> Collection:
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            self._state = change(self._state, self._workers(threads))
            return self._state

    def _indexed(self, threads: int | None = None) -> Collection:
        """Any number of changes costs one rebuild."""
        return state if (state := self._state).index is not None else self._change(Collection.indexed, threads)

    # Searching

    def search(
        self,
        text: Any,
        k: int = 10,
        where: Any = None,
        only: Any = None,
        exclude: Any = None,
        threads: int | None = None,
    ) -> Any:
        """Find the k closest documents: `Neighbors` for one text, and a list of those for a list of texts.

        A blank document is never a hit, nor, under cosine, angular, dot and jaccard, one that shares no term with the
        query. A query with no known term has no hits. The other arguments are those of `Index.search`.
        """
        if not isinstance(text, str):
            return self._hits(text, k, (where, only, exclude), threads).each()
        state = self._state
        if type(contents := state.contents) is Terms and state.index is None:
            keys, k = keys_in(text, contents.tokenizer), whole_number(k, "k", 1)
            if found := state.nearest_unindexed(keys, k, (where, only, exclude), self._workers(threads)):
                return found
        elif state.index is not None and type(contents) is Terms:
            columns, weights = contents.weights.query(keys_in(text, contents.tokenizer))
            if len(columns):
                query: Any = SparseVector(columns, weights, contents.weights.dim)
                found = state.index.search(query, k, where, only, exclude, None, threads)
                if not len(found.ids) or found.distances[-1] < contents.unrelated:
                    return found
                return part_of(found, slice(found.distances.searchsorted(contents.unrelated)))
        return self._hits([text], k, (where, only, exclude), threads).each()[0]

    def _hits(self, texts: Any, k: int, filters: Filters, threads: int | None) -> Hits:
        asked, k, workers = as_strings(texts, "the queries"), whole_number(k, "k", 1), self._workers(threads)
        if type((state := self._state).contents) is Terms:
            state = self._indexed(workers)
            return state.nearest(state.contents.queries(asked, workers), k, filters, workers)
        view = state.contents.view(state.labels, state.live, *filters)
        positions, distances, keep = state.contents.nearest(asked.to_pylist(), min(k, view.count), view, workers)
        return Hits(state.neighbors(state.live[positions], distances), keep)

    def similar(
        self,
        ids: Any = None,
        k: int = 10,
        where: Any = None,
        only: Any = None,
        exclude: Any = None,
        threads: int | None = None,
    ) -> Any:
        """Find the k closest other documents to stored ones: `Neighbors` for one id, and otherwise a list of those.

        Without `ids`, it is for all documents, in the order of `documents.ids`. Hits are as for `search`.
        """
        found = self._similar(ids, k, (where, only, exclude), threads).each()
        return found[0] if is_one_id(ids) else found

    def _similar(self, ids: Any, k: int, filters: Filters, threads: int | None) -> Hits:
        return self._indexed(threads).similar(ids, whole_number(k, "k", 1), filters, self._workers(threads))

    def explain(self, text: str, id: Any) -> Match:
        """The terms that a document shares with a query, and its passage that fits best. A model gives no terms."""
        if not (isinstance(text, str) and is_one_id(id)):
            raise TypeError("explain takes one text and one id.")
        state = self._state
        if type(state.contents) is Terms and state.index is None:
            state = self._change(Collection.settled)
        position = state.positions(id)
        return state.contents.explain(text, int(position[0]), state.texts.take(position)[0].as_py(), self._workers())

    def duplicates(
        self,
        min_similarity: float | None = None,
        *,
        max_distance: float | None = None,
        shingle: int = 3,
        threads: int | None = None,
    ) -> Duplicates:
        """Group near-duplicates. A document is dropped only if it is this close to an earlier one that stays.

        Args:
            min_similarity: The least Jaccard similarity of two documents' sets of shingles; 0.9 by default.
            max_distance: Instead, the largest distance of their vectors under the index's metric.
            shingle: The number of words in a shingle or, in scripts without spaces, of characters.
        """
        workers = self._workers(threads)
        if max_distance is None:
            state = self._state
            ids = state.labels.ids_at(state.live)
            return duplicates_among(state.texts.whole(workers).rows, ids, min_similarity, shingle, workers)
        radius, state = duplicate_radius(self._state.metric, min_similarity, max_distance), self._indexed(workers)
        assert state.index is not None
        found = originals_within(state_of(state.index), radius, 1.0, workers)
        return Duplicates(state.labels.ids_at(state.live), *found, state.metric)

    # Changing

    def add(self, texts: Any, ids: Any = None, metadata: Any = None) -> np.ndarray:
        """Store new documents, or one, and return their ids. An id that is taken is an error."""
        return self._store(texts, ids, metadata, replacing=False)

    def upsert(self, texts: Any, ids: Any, metadata: Any = None) -> np.ndarray:
        """Like `add`, but a document replaces any with the same id, metadata included, and counts as stored last."""
        if ids is None:
            raise ValueError("upsert needs ids, to know which documents to replace.")
        return self._store(texts, ids, metadata, replacing=True)

    def _store(self, texts: Any, ids: Any, metadata: Any, replacing: bool) -> np.ndarray:
        strings, stored = as_strings(texts), np.empty(0, np.int64)

        def change(state: Collection, threads: int) -> Collection:
            nonlocal stored
            state, stored = state.added(strings, isinstance(texts, str), ids, metadata, replacing, threads)
            return state

        self._change(change)
        return stored

    def remove(self, ids: Any = None, where: Any = None) -> int:
        """Remove the documents with these ids, or those that match a filter, and return how many went."""
        gone = 0

        def change(state: Collection, threads: int) -> Collection:
            nonlocal gone
            after = state.removed(ids, where, threads)
            gone = state.labels.count - after.labels.count
            return after

        self._change(change)
        return gone

    def compact(self) -> None:
        """Free what removed documents took, and do now the rebuilding that later searches would."""
        self._change(lambda state, threads: replace(state.indexed(threads), texts=state.texts.whole(threads)))

    # Looking inside

    def get(self, ids: Any) -> Documents:
        """The texts and metadata of these ids, in their order."""
        texts, metadata = self._documents(ids)
        return Documents(texts[0].as_py() if is_one_id(ids) else texts.to_pylist(), metadata)

    def _documents(self, ids: Any) -> tuple[Any, Any]:
        state = self._state
        positions = state.positions(ids)
        return state.texts.take(positions), state.labels.metadata_at(state.live[positions])

    @property
    def ids(self) -> np.ndarray:
        """Every id, in stored order."""
        state = self._state
        return state.labels.ids_at(state.live.copy())

    def __len__(self) -> int:
        return self._state.labels.count

    def __contains__(self, id: Any) -> bool:
        try:
            return is_one_id(id) and bool(self._state.labels.find(as_ids(id))[0] >= 0)
        except (TypeError, ValueError):
            return False

    @property
    def notes(self) -> dict[str, Any]:
        """Yours to fill with what JSON can hold. It is saved with the index."""
        return self._state.labels.notes

    @property
    def vectors(self) -> Any:
        """A new matrix with a row for each of `ids`: a SciPy CSR array or, with a model, a NumPy array."""
        return self._change(Collection.settled).contents.vectors(self._workers()).copy()

    @property
    def terms(self) -> np.ndarray | None:
        """The term of each column of `vectors`, or None with a model."""
        contents = self._change(Collection.settled).contents
        return np.asarray(contents.counts.terms) if type(contents) is Terms else None

    @property
    def tokenizer(self) -> Tokenizer | None:
        """A file cannot hold it, so set it after loading. One that splits the stored texts otherwise is refused."""
        return getattr(self._state.contents, "own_tokenizer", None)

    @tokenizer.setter
    def tokenizer(self, tokenizer: Tokenizer | None) -> None:
        if self.model is not None:
            raise ValueError("This index has a model, which has its own tokenizer.")
        self._change(
            lambda state, _: replace(state, contents=state.contents.with_tokenizer(tokenizer, state.texts), index=None)
        )

    @property
    def model(self) -> str | None:
        """The model's name or folder. Set it if the model has moved. One whose files differ is refused."""
        return None if type(contents := self._state.contents) is Terms else contents.record.name

    @model.setter
    def model(self, name: str | os.PathLike) -> None:
        if self.model is None:
            raise ValueError("This index weighs terms, and has no model. For one, build a new index from the texts.")
        self._change(lambda state, _: replace(state, contents=state.contents.with_model(os.fspath(name))))

    def describe(self) -> dict[str, Any]:
        """The settings and the size. `dim` is the number of terms, or the width of the model's vectors."""
        state = self._change(Collection.settled)
        columns = state.labels.blank_metadata().schema if state.labels.has_metadata else ()
        return {
            "rows": state.labels.count,
            **state.contents.describe(),
            "metric": state.metric.name,
            "p": getattr(state.metric, "p", None),
            "recall": 1.0,
            "ids": state.labels.id_kind,
            "columns": {field.name: str(field.type) for field in columns},
        }

    def __repr__(self) -> str:
        facts = self.describe()
        how = facts["model"] or f"{facts['dim']:,} terms, {facts['weighting']}"
        return f"<nearbound.DocumentIndex: {facts['rows']:,} documents, {how}, {facts['metric']}>"

    # Saving

    def _stored(self, prefix: str = "") -> Stored:
        from nearbound.index.saving import stored_snapshot

        state, threads = self._change(Collection.settled), self._workers()
        labels, arrays = stored_snapshot(changes.purged(state.labels, threads), f"{prefix}labels.")
        arrays[f"{prefix}texts.starts"], arrays[f"{prefix}texts.text"] = parts_of(state.texts.whole(threads).rows)
        fields, more = state.contents.stored(prefix, threads)
        metric = {"metric": state.metric.name, "p": getattr(state.metric, "p", None)}
        return {"kind": "DocumentIndex", "version": _VERSION, **metric, "labels": labels, **fields}, arrays | more

    def _restore(self, container: Any, manifest: dict, threads: int | None, prefix: str = "") -> Self:
        from nearbound.index.saving import read_snapshot

        if manifest["version"] > _VERSION or manifest.get("weighting", WEIGHTINGS[0]) not in WEIGHTINGS:
            raise BadFile(
                f"{container.name} holds documents in a form that this release does not know. Upgrade nearbound."
            )
        nested = f"{prefix}labels.", f"{prefix}passages."
        container.verify(
            block for block in container.arrays if block.startswith(prefix) and not block.startswith(nested)
        )
        kind: Any = Terms
        if "model" in manifest:
            from nearbound.text.semantic import Passages as kind
        labels, contents = (
            read_snapshot(container, manifest["labels"], nested[0]),
            kind.read(container, manifest, prefix),
        )
        texts = text_shelf(
            from_parts(container.arrays[f"{prefix}texts.starts"], container.arrays[f"{prefix}texts.text"])
        )
        return self._open(Collection(find_metric(manifest["metric"], manifest["p"]), labels, texts, contents), threads)

    def __getstate__(self) -> Any:
        return super().__getstate__(), self.tokenizer

    def __setstate__(self, saved: Any) -> None:
        super().__setstate__(saved[0])
        if saved[1] is not None:
            self.tokenizer = saved[1]


# For front ends that write whole batches, and so have no use for a Python object for each document.


def stored_texts(documents: DocumentIndex, ids: Any) -> tuple[Any, Any]:
    """`get`, with the texts as an Arrow array."""
    return documents._documents(ids)


def search_hits(documents: DocumentIndex, texts: Any, k: int, where: Any = None) -> Hits:
    return documents._hits(texts, k, (where, None, None), None)


def similar_hits(documents: DocumentIndex, ids: Any, k: int, where: Any = None) -> Hits:
    return documents._similar(ids, k, (where, None, None), None)
