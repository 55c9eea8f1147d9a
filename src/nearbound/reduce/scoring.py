"""Measures what a reducer keeps, on rows that it was not fitted on."""

import math
import time
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.base import clone

from nearbound.bounds import jl_epsilon
from nearbound.index.arrays import as_matrix
from nearbound.index.functions import pairwise, search
from nearbound.index.reduced import metric_for
from nearbound.index.vectors import require_width, whole_number
from nearbound.metrics import find_metric
from nearbound.reduce.base import Reducer
from nearbound.reduce.labels import as_labels
from nearbound.reduce.sampling import Sampler
from nearbound.runtime.threads import thread_count
from nearbound.transforms.maps.base import as_csr, is_sparse, require_finite

MOST_VALUES = 2**28  # in the rows of a trial, unless the caller says how many rows
_DISTORTION_ROWS = 300


def _as_rows(data: Any, name: str) -> Any:
    return as_csr(data) if is_sparse(data) else as_matrix(data, name)


def _bytes_per_row(rows: Any) -> float:
    if is_sparse(rows):
        return rows.nnz * (rows.dtype.itemsize + 4) / rows.shape[0]
    return math.ceil(rows.shape[1] / 8) if rows.dtype == bool else rows.shape[1] * rows.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Score:
    """What a reducer keeps and costs. A figure that does not apply is None."""

    reducer: Any  # fitted
    dimensions: int
    bytes_per_row: float  # bits count as packed, as an index holds them
    size: float  # of the reduced rows, as a share of the original ones
    k: int
    recall: float  # the share of the true k nearest that are the k nearest after reducing
    recall_error: float  # its standard error
    candidates: int
    reranked_recall: float  # the same, if that many candidates are ranked again by the original vectors
    distortion: float | None  # the largest relative change of a squared Euclidean distance among some held-out rows
    typical_distortion: float | None  # the median change
    promised_distortion: float | None  # the Johnson-Lindenstrauss ε for as many rows; infinite if there is none
    accuracy: float | None  # of the downstream model on reduced rows; R² where the labels are amounts
    full_accuracy: float | None  # the same on the original rows
    fit_seconds: float
    transform_seconds: float  # for all the trial's rows
    search_seconds: float

    def __str__(self) -> str:
        lines = [
            f"{self.reducer!r}: {self.bytes_per_row:,.0f} bytes a row, {self.size:.1%} of the size",
            f"neighbours kept: {self.recall:.3f} ± {self.recall_error:.3f} of the {self.k} nearest, "
            f"or {self.reranked_recall:.3f} after re-ranking {self.candidates}",
        ]
        if self.distortion is not None:
            promise = f"{self.promised_distortion:.2f}" if self.promised_distortion != math.inf else "nothing"
            lines.append(
                f"distortion: {self.typical_distortion:.2f} typical, {self.distortion:.2f} at worst; "
                f"for a random projection of this size, Johnson-Lindenstrauss promises {promise}"
            )
        if self.accuracy is not None:
            lines.append(f"downstream score: {self.accuracy:.3f}, against {self.full_accuracy:.3f} before reducing")
        times = f"{self.fit_seconds:.2f} to fit, {self.transform_seconds:.2f} to transform"
        return "\n".join([*lines, f"seconds: {times}, {self.search_seconds:.2f} to search"])


class Trial:
    """Data split into stored rows and held-out queries, with their true neighbours, to score many reducers on.

    Args:
        vectors: (n, dim) rows, dense or sparse.
        labels: A class or an amount for each row, for supervised reducers and the downstream model.
        metric: The distance whose neighbours should be kept.
        k: How many neighbours count.
        candidates: How many are re-ranked; by default 10 k.
        queries: How many rows to hold out, though never over a fifth; or your own queries, which have no labels.
        rows: The most rows to store, as a uniform sample; by default as many as hold 2**28 values.
            The more rows there are, the harder it is to keep neighbours.
        model: A scikit-learn estimator as the downstream model; by default the k nearest rows vote.
        p: The power of the "minkowski" metric.
        seed: Seeds the split.
        threads: How many to use; by default, all that this process may.

    Attributes:
        stored, queries: The two parts.
        names: Of the columns, if `vectors` is a data frame.
        stored_rows, query_rows: Their numbers in `vectors`. Your own queries have None.
        truth: The `Neighbors` of the queries in `stored`: k + 1 of them, if there are as many.
    """

    def __init__(
        self,
        vectors: Any,
        labels: Any = None,
        *,
        metric: str = "cosine",
        k: int = 10,
        candidates: int | None = None,
        queries: Any = 1000,
        rows: int | None = None,
        model: Any = None,
        p: float | None = None,
        seed: int = 0,
        threads: int | None = None,
    ) -> None:
        data, self.k, self.threads = _as_rows(vectors, "vectors"), whole_number(k, "k", 1), thread_count(threads)
        self.metric, self.p, self.model, self.total = find_metric(metric, p).name, p, model, data.shape[0]
        self.seed, own = whole_number(seed, "seed", 0), np.ndim(queries) > 0 or is_sparse(queries)
        held = 0 if own else min(whole_number(queries, "queries", 1), max(1, self.total // 5))
        filled = data.nnz // max(1, self.total) + 1 if is_sparse(data) else data.shape[1]
        count = min(self.total - held, MOST_VALUES // filled if rows is None else whole_number(rows, "rows", 1))
        if count <= self.k:
            raise ValueError(
                f"Scoring k={self.k} neighbours needs more rows than that besides the queries, but there are "
                f"{max(count, 0)}. Give more rows, or a smaller k."
            )
        self.candidates = min(count, 10 * self.k if candidates is None else whole_number(candidates, "candidates", k))
        self.labels = None if labels is None else as_labels(labels, self.total, "Scoring")
        if model is not None and (labels is None or own):
            raise ValueError("A downstream model needs labels, and queries that are held out from the labelled rows.")
        drawn = np.random.default_rng(self.seed).choice(self.total, held + count, replace=False)
        self.query_rows, self.stored_rows = None if own else drawn[:held], np.sort(drawn[held:])
        self.stored = data if count == self.total else data[self.stored_rows]
        self.queries = _as_rows(queries, "queries") if own else data[self.query_rows]
        require_width(self.queries, data.shape[1])
        if not self.queries.shape[0]:
            raise ValueError("Scoring needs at least one query.")
        try:
            self.truth = search(self.queries, self.stored, self.k + 1, self.metric, p=p, threads=self.threads)
        except ValueError:
            require_finite(data, "vectors")  # names the row by its own number
            raise
        self.bytes_per_row, names = _bytes_per_row(self.stored), list(getattr(vectors, "columns", ()))
        self.names = names if len(names) == data.shape[1] and all(isinstance(name, str) for name in names) else None

    @cached_property
    def _stored_labels(self) -> np.ndarray | None:
        if self.labels is None:
            return None
        values = self.labels.values[self.stored_rows]
        return values if self.labels.classes is None else self.labels.classes[values]

    def fitted(self, reducer: Any) -> Any:
        """A copy of the reducer, fitted on the stored rows."""
        copy = clone(reducer)
        if isinstance(copy, Reducer) and copy.threads is None and self.threads != thread_count(None):
            copy.set_params(threads=self.threads)
        return copy.fit(self.stored, self._stored_labels)

    def _transformed(self, reducer: Any) -> list[Any]:
        """The parts have no names, so those that a reducer was fitted with are checked here."""
        known = getattr(reducer, "feature_names_in_", None)
        if known is not None and self.names and self.names != list(known):
            raise ValueError("The columns of vectors are not those that the reducer was fitted on, in that order.")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "X does not have valid feature names")
            return [_as_rows(reducer.transform(part), "the output") for part in (self.stored, self.queries)]

    def score(self, reducer: Any, refit: bool = True) -> Score:
        """Score one of our reducers or any scikit-learn transformer. Without `refit`, it must be fitted already."""
        start = time.perf_counter()
        reducer = self.fitted(reducer) if refit or isinstance(reducer, Sampler) else reducer
        fitted, kept = time.perf_counter(), np.arange(self.stored.shape[0])
        if isinstance(reducer, Sampler):
            kept, stored, queries = reducer.rows_, self.stored[reducer.rows_], self.queries
        else:
            stored, queries = self._transformed(reducer)
        transformed = time.perf_counter()
        metric = metric_for(getattr(reducer, "map_", None), self.metric)
        p = self.p if metric == self.metric else None
        found = kept[search(queries, stored, self.candidates, metric, p=p, threads=self.threads).ids]
        searched, right = time.perf_counter(), self.right(found)
        recalls, size = right[:, : self.k].sum(axis=1) / self.k, _bytes_per_row(stored)
        comparable = metric == self.metric and queries.dtype.kind == "f" and not isinstance(reducer, Sampler)
        return Score(
            reducer,
            stored.shape[1],
            size,
            size * len(kept) / (self.bytes_per_row * self.stored.shape[0] or 1),
            self.k,
            float(recalls.mean()),
            float(recalls.std() / math.sqrt(len(recalls))),
            self.candidates,
            float(np.minimum(right.sum(axis=1), self.k).mean() / self.k),
            *(self._distortion(queries) if comparable else (None, None, None)),
            self._accuracy(stored, kept, queries, found),
            self.full_accuracy,
            fitted - start,
            transformed - fitted,
            searched - transformed,
        )

    def right(self, found: np.ndarray) -> np.ndarray:
        """Which of the found rows are among the true k nearest. A tie with the k-th counts."""
        ids, distances = self.truth
        apart = np.arange(len(found))[:, None] * self.stored.shape[0]
        right = np.isin(found + apart, ids[:, : self.k] + apart)
        for query in np.flatnonzero(distances[:, self.k] == distances[:, self.k - 1]):
            own, others = self.queries[query : query + 1], self.stored[found[query]]
            right[query] = pairwise(own, others, self.metric, p=self.p, threads=1)[0] <= distances[query, self.k - 1]
        return right

    def _squares(self, queries: Any) -> np.ndarray:
        some = queries[:_DISTORTION_ROWS]
        return pairwise(some, some, "sqeuclidean", threads=self.threads)[np.triu_indices(some.shape[0], 1)]

    @cached_property
    def _true_squares(self) -> np.ndarray:
        return self._squares(self.queries)

    def _distortion(self, queries: Any) -> tuple[float | None, float | None, float | None]:
        if not (apart := self._true_squares > 0).any():
            return None, None, None
        changes = np.abs(self._squares(queries)[apart] / self._true_squares[apart] - 1)
        promised = jl_epsilon(min(queries.shape[0], _DISTORTION_ROWS), queries.shape[1])
        return float(changes.max()), float(np.median(changes)), promised

    @cached_property
    def full_accuracy(self) -> float | None:
        """The downstream model's score on the original rows, if there are labels."""
        return self._accuracy(self.stored, np.arange(self.stored.shape[0]), self.queries, self.truth.ids)

    def _accuracy(self, stored: Any, kept: np.ndarray, queries: Any, found: np.ndarray) -> float | None:
        if self.labels is None or self.query_rows is None:
            return None
        known, wanted = self.labels.values[self.stored_rows], self.labels.values[self.query_rows]
        if self.model is not None:
            return float(clone(self.model).fit(stored, known[kept]).score(queries, wanted))
        votes = known[found[:, : self.k]]
        if self.labels.classes is None:
            return float(1 - np.mean((votes.mean(axis=1) - wanted) ** 2) / (wanted.var() or 1))
        winners = [line[np.bincount(line)[line].argmax()] for line in votes]  # the nearest row settles a tie
        return float(np.mean(winners == wanted))


def evaluate(reducer: Any, vectors: Any, labels: Any = None, *, refit: bool = True, **options: Any) -> Score:
    """Score a reducer on held-out rows: neighbours kept, distortion, downstream accuracy, size and time.

    Args:
        reducer: One of ours, or any scikit-learn transformer. It is not changed.
        vectors: (n, dim) rows, dense or sparse.
        labels: A class or an amount for each row, for supervised reducers and the downstream model.
        refit: Whether to fit a copy without the held-out rows. False scores a fitted reducer as it is.
        options: `metric`, `k` and the others that `Trial` takes.
    """
    return Trial(vectors, labels, **options).score(reducer, refit)
