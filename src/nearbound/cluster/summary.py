"""What a person wants to know about fitted clusters: their sizes, what stands for each, and how far apart they are."""

import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.preprocessing import normalize

from nearbound.cluster.kmeans import KMeans
from nearbound.index.functions import pairwise, search

_TOGETHER = 0.7  # the least share of their rows in which two pieces of one word both occur


@dataclass(frozen=True)
class Summary:
    """Clusters are numbered from the largest down."""

    rows: Any  # dense or sparse
    metric: str
    centres: np.ndarray
    labels: np.ndarray
    distances: np.ndarray  # each row's from its centre
    sizes: np.ndarray
    gaps: np.ndarray  # (clusters, clusters) distances between centres

    @classmethod
    def of(cls, model: KMeans, rows: Any) -> "Summary":
        order = np.argsort(-np.bincount(model.labels_), kind="stable")
        centres, metric, threads = model.cluster_centers_[order], model.metric.lower(), model.threads
        labels = np.argsort(order)[model.labels_]
        distances = search(rows, centres, 1, metric, threads=threads).distances[:, 0]
        as_rows = scipy.sparse.csr_array(centres) if scipy.sparse.issparse(rows) else centres
        gaps = pairwise(as_rows, metric=metric, threads=threads)
        return cls(rows, metric, centres, labels, distances, np.bincount(labels), gaps)

    def _members(self) -> list[np.ndarray]:
        """Each cluster's rows, nearest first."""
        return np.split(np.lexsort((self.distances, self.labels)), np.cumsum(self.sizes)[:-1])

    def nearest_rows(self, count: int) -> list[np.ndarray]:
        return [members[:count] for members in self._members()]

    def nearest_clusters(self) -> np.ndarray:
        """For each cluster, the other one whose centre is nearest. A lone cluster gets itself."""
        return np.where(np.eye(len(self.gaps), dtype=bool), np.inf, self.gaps).argmin(axis=1)

    def top_terms(self, terms: np.ndarray, count: int) -> list[list[str]]:
        """The terms whose mean weight is farthest above that in all rows, which leaves out the common words."""
        units, found = normalize(self.rows), []
        usual = np.asarray(units.mean(axis=0)).ravel() * (len(self.sizes) > 1)
        for members in self._members():
            own = units[members]
            excess = np.asarray(own.mean(axis=0)).ravel() - usual
            above = np.flatnonzero(excess > 0)
            best = above[np.argsort(-excess[above], kind="stable")[: 16 * count]]
            found.append(_as_words(list(terms[best]), own[:, best] != 0)[:count])
        return found


def _is_cjk(term: str) -> bool:
    return unicodedata.east_asian_width(term[0]) == "W"


def _as_words(terms: list[str], present: Any) -> list[str]:
    """Join the character pairs of Korean, Japanese and Chinese that overlap and occur together, as 대통 and 통령 do.

    `present` is (rows, terms), and the terms are in order of merit.
    """
    both = (present.T.astype(np.float64) @ present).toarray()
    together = both >= _TOGETHER * np.maximum.outer(both.diagonal(), both.diagonal())
    pairs = [n for n, term in enumerate(terms) if len(term) == 2 and _is_cjk(term)]
    words: list[str] = []
    for number, word in enumerate(terms):
        if _is_cjk(word) and (any(word in other for other in words) or (len(word) == 1 and pairs)):
            continue  # single characters say little where there are pairs
        others = [terms[n] for n in pairs if n != number and together[number, n]] if number in pairs else []
        while piece := next((other for other in others if word[-1] == other[0] or other[1] == word[0]), None):
            others.remove(piece)
            word = word + piece[1] if word[-1] == piece[0] else piece[0] + word
        words.append(word)
    return words
