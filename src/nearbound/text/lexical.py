"""Documents as weighted terms."""

import math
import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from nearbound.files.saved import Stored
from nearbound.index.lazy import lazy
from nearbound.text.results import Match
from nearbound.text.shelf import Shelf
from nearbound.text.strings import as_strings, from_parts, strings_of
from nearbound.text.terms.counts import Counts
from nearbound.text.terms.tokens import Tokenizer, split
from nearbound.text.terms.unsettled import Unsettled
from nearbound.text.terms.weights import PRODUCT_METRICS, Weights
from nearbound.transforms.hashing.keys import parts_of

# The distance of a document that shares no term with the query, where all such are equally far.
_UNRELATED = {"cosine": 1.0, "angular": 0.5, "dot": 0.0, "jaccard": 1.0}
_PIECE = re.compile(r"\S.{0,58}\S(?=\s|$)|\S{1,60}", re.DOTALL)
_PIECES_IN_A_PASSAGE = 3
_CHECKED_DOCUMENTS, _CHECKED_BYTES = 200, 2**17
_FEW_ENTRIES = 2**15
_BLOCKS = ("keys", "starts", "columns", "counts")


def _shelf(counts: Counts) -> Shelf:
    return Shelf(lambda run, rows: run.rows(rows).pruned(), Counts.joined, ((counts, None),))


def _missing(name: str, text: str) -> Any:
    raise ValueError(
        f"This index was built with the tokenizer {name}, and a file cannot hold code. "
        "Set it again in Python after loading: documents.tokenizer = ..."
    )


@dataclass(frozen=True, eq=False)
class Terms:
    """The counts of each document's terms. Weights depend on the whole collection, so they wait for `settled`."""

    weighting: str
    metric: str
    tokenizer: Tokenizer | None
    tokenizer_name: str | None
    shelf: Shelf

    @classmethod
    def empty(cls, weighting: str, metric: str, tokenizer: Tokenizer | None) -> "Terms":
        if tokenizer is not None and not callable(tokenizer):
            raise TypeError(f"tokenizer must be a function from a text to a list of strings, not {tokenizer!r}.")
        name = None if tokenizer is None else getattr(tokenizer, "__qualname__", type(tokenizer).__name__)
        return cls(weighting, metric, tokenizer, name, _shelf(Counts.of_texts(strings_of([]), None, 1)))

    def added(self, texts: pa.LargeStringArray, labels: Any, threads: int) -> "Terms":
        return replace(self, shelf=self.shelf.added(Counts.of_texts(texts, self.tokenizer, threads), threads))

    def without(self, positions: np.ndarray, threads: int) -> "Terms":
        return replace(self, shelf=self.shelf.without(positions))

    def settled(self, threads: int) -> "Terms":
        return self if (whole := self.shelf.whole(threads)) is self.shelf else replace(self, shelf=whole)

    @lazy
    def unsettled(self) -> Unsettled | None:
        """None where a rebuild is as cheap, or is due because much has changed."""
        (head, kept), sizes = self.shelf.runs[0], self.shelf.firsts
        changed = sizes[-1] - sizes[1] + (0 if kept is None else len(head) - len(kept))
        by_product = self.metric in PRODUCT_METRICS and (self.weighting == "tfidf" or self.metric == "dot")
        if not by_product or len(head.columns) < _FEW_ENTRIES or changed * 16 > len(head):
            return None
        return Unsettled(self.shelf.in_two(1).runs, self.weighting, self.metric)

    @property
    def counts(self) -> Counts:
        return self.shelf.rows

    @lazy
    def weights(self) -> Weights:
        return Weights.of(self.counts, self.weighting, self.metric)

    @lazy
    def blank(self) -> np.ndarray:
        return np.diff(self.counts.starts) == 0

    @lazy
    def unrelated(self) -> float:
        """Only what is nearer than this is a hit."""
        return _UNRELATED.get(self.metric, math.inf)

    def vectors(self, threads: int) -> Any:
        return self.weights.matrix(self.counts, threads)

    def queries(self, texts: pa.LargeStringArray, threads: int) -> Any:
        asked = Counts.of_texts(texts, self.tokenizer, threads)
        return self.weights.matrix(asked.among(self.counts.keys), threads, as_queries=True)

    def queries_at(self, positions: np.ndarray, threads: int) -> Any:
        """Stored documents as queries, or None where their vectors serve as they are."""
        return None if self.weights.symmetric else self.weights.matrix(self.counts.rows(positions), threads, True)

    def explain(self, query: str, position: int, text: str, threads: int) -> Match:
        counts, weights = self.counts, self.weights
        columns, asked = weights.query(split(as_strings([query], "the query"), self.tokenizer).keys)
        stored = weights.matrix(counts.rows(np.array([position])), 1)
        shared, ours, theirs = np.intersect1d(columns, stored.indices, assume_unique=True, return_indices=True)
        parts = asked[ours].astype(np.float64) * stored.data[theirs]
        assert counts.terms is not None
        terms = {counts.terms[int(shared[n])].as_py(): float(parts[n]) for n in np.argsort(-parts, kind="stable")}
        start, end = self._best_passage(text, counts.keys[shared], weights.rarity(shared))
        return Match(terms, text[start:end], start, end)

    def _best_passage(self, text: str, keys: np.ndarray, worth: np.ndarray) -> tuple[int, int]:
        """The few lines that hold the most of the shared terms, each counted once and by its rarity."""
        spans = [piece.span() for piece in _PIECE.finditer(text)] or [(0, 0)]
        tokens = split(strings_of([text[start:end] for start, end in spans]), self.tokenizer)
        found = np.flatnonzero(np.isin(tokens.keys, keys))
        pieces, terms = np.searchsorted(tokens.starts, found, "right") - 1, np.searchsorted(keys, tokens.keys[found])
        windows = (pieces[:, None] - np.arange(_PIECES_IN_A_PASSAGE)).clip(min=0)
        pairs = np.unique(windows * len(keys) + terms[:, None])
        scores = np.bincount(pairs // max(len(keys), 1), worth[pairs % max(len(keys), 1)], len(spans))
        scores[np.isin(np.arange(len(spans)), pieces, invert=True)] = 0  # begin where a term is
        first = max(min(int(scores.argmax()), len(spans) - _PIECES_IN_A_PASSAGE), 0)
        return spans[first][0], spans[min(first + _PIECES_IN_A_PASSAGE, len(spans)) - 1][1]

    def with_tokenizer(self, tokenizer: Tokenizer | None, texts: Shelf) -> "Terms":
        """It must split a sample of the stored texts as they were split."""
        replacement, size = Terms.empty(self.weighting, self.metric, tokenizer), int(texts.firsts[-1])
        sample = np.random.default_rng(0).permutation(size)[:_CHECKED_DOCUMENTS]
        sample = sample[parts_of(texts.take(sample))[0][:-1] < _CHECKED_BYTES]
        again, stored = Counts.of_texts(texts.take(sample), tokenizer, 1), self.shelf.take(sample)
        if not all(np.array_equal(getattr(again, block), getattr(stored, block)) for block in _BLOCKS):
            raise ValueError(
                f"This tokenizer splits the stored texts otherwise than {self.tokenizer_name or 'the default'} did. "
                "Use the same one, with the same dictionary, or build a new index."
            )
        return replace(replacement, shelf=self.shelf)

    @property
    def own_tokenizer(self) -> Tokenizer | None:
        return None if getattr(self.tokenizer, "func", None) is _missing else self.tokenizer

    def describe(self) -> dict[str, Any]:
        return {
            "weighting": self.weighting,
            "tokenizer": self.tokenizer_name,
            "model": None,
            "dim": len(self.counts.keys),
        }

    def stored(self, prefix: str, threads: int) -> Stored:
        arrays = {block: getattr(self.counts, block) for block in _BLOCKS}
        arrays["terms.starts"], arrays["terms.text"] = parts_of(self.counts.terms)
        manifest = {"weighting": self.weighting, "tokenizer": self.tokenizer_name}
        return manifest, {prefix + name: array for name, array in arrays.items()}

    @classmethod
    def read(cls, container: Any, manifest: dict, prefix: str) -> "Terms":
        keys, *rest = (container.arrays[prefix + block] for block in (*_BLOCKS, "terms.starts", "terms.text"))
        name, counts = manifest["tokenizer"], Counts(keys, from_parts(*rest[3:]), *rest[:3])
        return cls(manifest["weighting"], manifest["metric"], name and partial(_missing, name), name, _shelf(counts))
