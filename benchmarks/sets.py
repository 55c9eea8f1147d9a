"""A vector set, its float64 truth, and how an answer is scored against it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from . import sources

DEPTH = 100  # true neighbours kept for each query
TIE = 1e-11  # relative: far above float64 rounding, far below float32's
SETS = {
    "fashion": (sources.fashion, "euclidean"),
    "wordnet": (sources.wordnet, "cosine"),
    "sift": (sources.sift, "euclidean"),
    "xlmr": (sources.xlmr, "cosine"),
    "patches": (sources.patches, "euclidean"),
    "noise": (sources.noise, "euclidean"),
    "equal": (sources.equal, "euclidean"),
}
STANDARD = ("fashion", "wordnet", "sift", "xlmr")


def unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def true_neighbors(base: np.ndarray, queries: np.ndarray, metric: str) -> np.ndarray:
    base, queries = base.astype(np.float64), queries.astype(np.float64)
    if metric == "cosine":
        base = unit(base)
    offset = np.einsum("ij,ij->i", base, base) / 2 if metric == "euclidean" else 0
    found = []
    for start in range(0, len(queries), 100):
        cost = offset - queries[start : start + 100] @ base.T
        top = np.argpartition(cost, DEPTH, axis=1)[:, :DEPTH]
        found.append(np.take_along_axis(top, np.take_along_axis(cost, top, 1).argsort(1), 1))
    return np.concatenate(found)


@dataclass
class VectorSet:
    base: np.ndarray  # (n, dim) float32
    queries: np.ndarray  # (m, dim) float32
    truth: np.ndarray  # (m, DEPTH) rows of base, closest first
    metric: str

    @classmethod
    def solve(cls, base: np.ndarray, queries: np.ndarray, metric: str) -> "VectorSet":
        return cls(base, queries, true_neighbors(base, queries, metric), metric)

    def own_rows(self, rows: int, scored: int) -> "VectorSet":
        """The first rows, with some of them as the queries and each left out of its own truth."""
        own = self.solve(self.base[:rows], self.base[: min(rows, scored)], self.metric)
        own.truth = without_self(own.truth)
        return own

    @cached_property
    def for_peers(self) -> tuple[np.ndarray, np.ndarray]:
        """Base and queries. Peers get cosine's unit rows free of charge, and then need only L2 or a dot product."""
        return (unit(self.base), unit(self.queries)) if self.metric == "cosine" else (self.base, self.queries)

    def distances(self, ids: np.ndarray) -> np.ndarray:
        """The float64 distance from query i to each row in ids[i]."""

        def one(query: np.ndarray, rows: np.ndarray) -> np.ndarray:
            return 1 - unit(rows) @ unit(query) if self.metric == "cosine" else np.linalg.norm(rows - query, axis=1)

        return np.array([one(self.queries[i].astype(float), self.base[row].astype(float)) for i, row in enumerate(ids)])

    @cached_property
    def true_distances(self) -> np.ndarray:
        return self.distances(self.truth)

    def recall(self, ids: np.ndarray, k: int) -> float:
        """The share of the first queries' true k nearest that ids holds. A tie with the k-th counts."""
        right = self.true_distances <= self.true_distances[:, k - 1 : k] * (1 + TIE)
        hits = [len(set(row[:k].tolist()) & set(self.truth[i, right[i]].tolist())) for i, row in enumerate(ids)]
        return float(np.mean(hits) / k)

    def wrong(self, ids: np.ndarray, reported: np.ndarray) -> int:
        """How many of the first queries got a row twice, a farther row than the truth's, or a false distance."""
        actual, best = self.distances(ids), self.true_distances[: len(ids), : ids.shape[1]]
        close = np.isclose(actual, best, TIE, 1e-14) & np.isclose(reported, actual, TIE, 1e-14)
        return int((~close.all(axis=1) | (np.diff(np.sort(ids)) == 0).any(axis=1)).sum())


def without_self(ids: np.ndarray) -> np.ndarray:
    """Drop i from row i of ids, or else its last entry."""
    order = np.argsort(ids == np.arange(len(ids))[:, None], axis=1, kind="stable")
    return np.take_along_axis(ids, order[:, :-1], axis=1)


def load(name: str, rows: int | None = None) -> VectorSet:
    """A set from the cache, built on first use, or only its first rows."""
    path, (build, metric) = sources.CACHE / f"{name}.npz", SETS[name]
    if not path.exists():
        print(f"building {name}", flush=True)
        base, queries = build()
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial.npz")
        np.savez(partial, base=base, queries=queries, truth=true_neighbors(base, queries, metric))
        partial.replace(path)
    with np.load(path) as stored:
        if rows:
            return VectorSet.solve(stored["base"][:rows].copy(), stored["queries"], metric)
        return VectorSet(stored["base"], stored["queries"], stored["truth"], metric)
