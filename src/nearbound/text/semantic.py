"""Documents as a sentence model's vectors, one for each passage."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from nearbound.files.saved import Stored
from nearbound.index import changes
from nearbound.index.functions import distance
from nearbound.index.ids import as_ids
from nearbound.index.index import Index, state_of
from nearbound.index.lazy import lazy
from nearbound.index.saving import read_snapshot, stored_snapshot
from nearbound.index.snapshot import Snapshot, View
from nearbound.index.vectors import as_queries
from nearbound.text.models.sentences import SentenceModel, pooled
from nearbound.text.results import Match


@dataclass(eq=False)
class ModelRecord:
    """What a saved index keeps of its model, which is loaded only when a text is to be embedded."""

    name: str
    revision: str | None
    fingerprint: str
    prefixes: tuple[str, str]
    loaded: SentenceModel | None = None

    @classmethod
    def load(cls, name: str, prefixes: Any, revision: str | None = None) -> "ModelRecord":
        if prefixes is not None and (isinstance(prefixes, str) or [type(prefix) for prefix in prefixes] != [str, str]):
            raise TypeError(f"prefixes must be two strings, for queries and for passages, not {prefixes!r}.")
        model = SentenceModel(name, revision, prefixes)
        return cls(model.folder.name, model.folder.revision, model.folder.fingerprint(), model.prefixes, model)

    def found_at(self, name: str, revision: str | None = None) -> "ModelRecord":
        found = ModelRecord.load(name, self.prefixes, revision)
        if found.fingerprint != self.fingerprint:
            raise ValueError(
                f"The model now at {name} is not the one that this index was built with ({self.name}): their files "
                "differ. Point to the right one with documents.model = ... or --model, or build a new index."
            )
        return found

    def model(self) -> SentenceModel:
        self.loaded = model = self.loaded or self.found_at(self.name, self.revision).model()
        return model


@dataclass(frozen=True, eq=False)
class Passages:
    """The passages lie in their documents' order, each with a copy of its document's metadata for filters."""

    record: ModelRecord
    state: Snapshot
    sizes: np.ndarray  # (documents,) each one's number of passages
    spans: np.ndarray  # (passages, 2) in characters

    unrelated = math.inf

    @classmethod
    def empty(cls, record: ModelRecord, blank: Index) -> "Passages":
        return cls(record, state_of(blank), np.empty(0, np.int64), np.empty((0, 2), np.int64))

    @lazy
    def _firsts(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self.sizes)])

    @lazy
    def _rows(self) -> np.ndarray:
        return self.state.live_rows()

    @lazy
    def blank(self) -> np.ndarray:
        return self.sizes == 0

    def _places(self, positions: np.ndarray) -> np.ndarray:
        """Those of these documents' passages."""
        sizes = self.sizes[positions]
        return np.arange(sizes.sum()) + np.repeat(self._firsts[positions] - np.cumsum(sizes) + sizes, sizes)

    def _ids(self, positions: np.ndarray) -> np.ndarray:
        return self.state.ids_at(self._rows[self._places(positions)])

    def added(self, texts: pa.LargeStringArray, labels: Snapshot, threads: int) -> "Passages":
        """The new documents are the last rows of `labels`."""
        vectors, sizes, spans = self.record.model().embed(texts.to_pylist(), threads)
        metadata = labels.metadata_at(np.repeat(np.arange(labels.firsts[-1] - len(texts), labels.firsts[-1]), sizes))
        state = changes.caught_up(changes.added(self.state, vectors, None, metadata, False, threads)[0], threads)
        return Passages(self.record, state, np.concatenate([self.sizes, sizes]), np.concatenate([self.spans, spans]))

    def without(self, positions: np.ndarray, threads: int) -> "Passages":
        state = changes.caught_up(changes.removed(self.state, self._ids(positions), None, threads), threads)
        return Passages(
            self.record, state, np.delete(self.sizes, positions), np.delete(self.spans, self._places(positions), 0)
        )

    def settled(self, threads: int) -> "Passages":
        return self

    def vectors(self, threads: int) -> np.ndarray:
        if self.state.blank is None:
            return np.empty((0, 0), np.float32)
        return pooled(self.state.values_at(self._rows, np.float32).array, self.sizes)

    def queries_at(self, positions: np.ndarray, threads: int) -> None:
        return None

    def _embedded(self, texts: list[str], threads: int) -> tuple[np.ndarray, np.ndarray]:
        """Each query's vector, and which queries are not blank."""
        vectors, sizes, _ = self.record.model().embed(texts, threads, as_queries=True)
        return pooled(vectors, sizes), sizes > 0

    def view(self, labels: Snapshot, live: np.ndarray, where: Any, only: Any, exclude: Any) -> View:
        """`live` has the documents' rows in `labels`."""

        def passages_of(ids: Any, name: str) -> np.ndarray | None:
            rows = None if ids is None else labels.find(as_ids(ids, name), name)
            return None if rows is None else self._ids(np.searchsorted(live, rows[rows >= 0]))

        return self.state.view(where, passages_of(only, "only"), passages_of(exclude, "exclude"))

    def nearest(self, texts: list[str], k: int, view: View, threads: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """(queries, k) positions of documents, their nearest passages' distances, and which places are filled."""
        positions, distances = np.zeros((len(texts), k), np.int64), np.zeros((len(texts), k))
        keep, wide = np.zeros((len(texts), k), bool), k if len(self.spans) <= len(self.sizes) else 3 * k
        vectors, asked = self._embedded(texts, threads)
        pending = np.flatnonzero(asked) if k else np.empty(0, np.int64)
        while len(pending):  # one document's passages can crowd out the others'
            assert self.state.blank is not None
            queries = as_queries(vectors[pending], self.state.blank, self.state.settings.metric, threads)
            rows, gaps = view.nearest(queries, min(wide, view.count), 1.0, threads)
            owners = np.searchsorted(self._firsts, np.searchsorted(self._rows, rows), "right") - 1
            for query, own, own_gaps in zip(pending, owners, gaps, strict=True):
                best = np.sort(np.unique(own, return_index=True)[1])[:k]
                filled = query, slice(len(best))
                positions[filled], distances[filled], keep[filled] = own[best], own_gaps[best], True
            pending, wide = pending[~keep[pending, -1] & (wide < view.count)], 4 * wide
        return positions, distances, keep

    def explain(self, query: str, position: int, text: str, threads: int) -> Match:
        places, metric = self._places(np.array([position])), self.state.settings.metric
        if not len(places):
            return Match({}, "", 0, 0)
        own = self.state.values_at(self._rows[places], np.float32).array
        gaps = distance(self._embedded([query], threads)[0], own, metric.name, p=getattr(metric, "p", None))
        start, end = self.spans[places[np.argmin(gaps)]].tolist()
        return Match({}, text[start:end], start, end)

    def with_model(self, name: str) -> "Passages":
        return replace(self, record=self.record.found_at(name))

    def describe(self) -> dict[str, Any]:
        dim = None if self.state.blank is None else self.state.blank.dim
        return {
            "weighting": None,
            "tokenizer": None,
            "model": self.record.name,
            "dim": dim,
            "passages": len(self.spans),
        }

    def stored(self, prefix: str, threads: int) -> Stored:
        passages, arrays = stored_snapshot(changes.purged(self.state, threads), f"{prefix}passages.")
        model = {field: getattr(self.record, field) for field in ("name", "revision", "fingerprint", "prefixes")}
        return {"model": model, "passages": passages}, arrays | {
            f"{prefix}sizes": self.sizes,
            f"{prefix}spans": self.spans,
        }

    @classmethod
    def read(cls, container: Any, manifest: dict, prefix: str) -> "Passages":
        state = read_snapshot(container, manifest["passages"], f"{prefix}passages.")
        sizes, spans = container.arrays[f"{prefix}sizes"], container.arrays[f"{prefix}spans"]
        return cls(ModelRecord(**manifest["model"]), state, sizes, spans)
