"""What a person wants to know about fitted clusters: their sizes, what stands for each, and how far apart they are."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from nearbound.cluster.kmeans import KMeans
from nearbound.index.functions import pairwise, search

_SCRIPT_RUN = re.compile("[가-힣]+|[ァ-ヺー]+|[々一-鿿]+")  # Hangul, Katakana or Han
_TEXTS_READ, _CHARACTERS_READ, _LONGEST_WORD = 400, 2000, 10
_USUAL = 0.3  # the share of a term's occurrences that one word must have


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

    def members(self) -> list[np.ndarray]:
        """Each cluster's rows, nearest first."""
        return np.split(np.lexsort((self.distances, self.labels)), np.cumsum(self.sizes)[:-1])

    def nearest_clusters(self) -> np.ndarray:
        """For each cluster, the other one whose centre is nearest. A lone cluster gets itself."""
        return np.where(np.eye(len(self.gaps), dtype=bool), np.inf, self.gaps).argmin(axis=1)


def top_terms(clusters: list[np.ndarray], weights: Any, terms: np.ndarray, texts: Any, count: int) -> list[list[str]]:
    """For each cluster's rows, the words whose mean weight is farthest above that in all rows, so not the common ones.

    `weights` is the sparse (rows, terms) matrix of the `texts`, which are an Arrow array.
    """
    from sklearn.preprocessing import normalize

    units, found = normalize(weights), []
    usual = np.asarray(units.mean(axis=0)).ravel() * (len(clusters) > 1)
    for members in clusters:
        excess = np.asarray(units[members].mean(axis=0)).ravel() - usual
        above = np.flatnonzero(excess > 0)
        best = list(terms[above[np.argsort(-excess[above], kind="stable")[: 40 * count]]])
        if any(map(_SCRIPT_RUN.match, best)):
            some = texts.take(members[:: -(-len(members) // _TEXTS_READ)]).to_pylist()
            best = _as_words(best, " ".join(text[:_CHARACTERS_READ] for text in some), count) or best
        found.append(best[:count])
    return found


def _as_words(terms: list[str], text: str, count: int) -> list[str]:
    """Korean, Japanese and Chinese terms are one or two characters. Each becomes the word that it is mostly part of."""
    runs = Counter(_SCRIPT_RUN.findall(unicodedata.normalize("NFKC", text))).most_common()
    words: list[str] = []
    for term in terms:
        if len(term) <= 2 and unicodedata.east_asian_width(term[0]) == "W":
            holders = [(run, times) for run, times in runs if term in run]
            if not holders or any(term in word for word in words):
                continue  # one that spans two scripts, or is in Hiragana, is mostly grammar
            if holders[0][1] >= _USUAL * sum(times for _, times in holders) and len(holders[0][0]) <= _LONGEST_WORD:
                term = holders[0][0]
            elif len(term) == 1:
                continue
        if len(words := [*words, term]) == count:
            break
    return words
