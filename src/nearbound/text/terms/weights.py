"""TF-IDF, as scikit-learn's defaults have it, and BM25, as Lucene has it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nearbound.runtime.jit import frozen, inner, kernel
from nearbound.runtime.threads import run_jobs, thread_count
from nearbound.text.strings import as_strings
from nearbound.text.terms.counts import Counts
from nearbound.text.terms.tokens import Tokenizer
from nearbound.transforms.hashing.minhash import even_cuts

WEIGHTINGS = ("tfidf", "bm25")
K1, B = 1.5, 0.75
PRODUCT_METRICS = ("cosine", "angular", "dot")  # on unit vectors, most others would only rank as cosine does
_COUNTS, _TFIDF, _UNIT_TFIDF, _BM25 = range(4)


@inner
def _weigh_row(columns: Any, counts: Any, idf: Any, formula: int, mean_length: float, out: Any) -> None:
    total = 0.0
    for entry in range(len(columns)):
        total += (counts[entry] * idf[np.uint32(columns[entry])]) ** 2 if formula == _UNIT_TFIDF else counts[entry]
    scale = 1 / np.sqrt(total) if formula == _UNIT_TFIDF else 1.0
    saturation = K1 * (1 - B + B * total / mean_length)
    for entry in range(len(columns)):
        weight = counts[entry] * (1.0 if formula == _COUNTS else idf[np.uint32(columns[entry])])
        out[entry] = weight / (counts[entry] + saturation) if formula == _BM25 else weight * scale


@kernel
def _weigh(starts: Any, columns: Any, counts: Any, idf: Any, formula: int, mean_length: float, out: Any) -> None:
    for row in range(len(starts) - 1):
        entries = slice(starts[row], starts[row + 1])
        _weigh_row(columns[entries], counts[entries], idf, formula, mean_length, out[entries])


@kernel
def _multiply(
    starts: Any, columns: Any, counts: Any, idf: Any, formula: int, mean_length: float, asked: Any, line: Any, out: Any
) -> None:
    for row in range(len(starts) - 1):
        own, related, total = columns[starts[row] : starts[row + 1]], False, 0.0
        for entry in range(len(own)):
            related |= asked[np.uint32(own[entry])] > 0
        if related:
            _weigh_row(own, counts[starts[row] :], idf, formula, mean_length, line)
            for entry in range(len(own)):
                total += line[entry] * asked[np.uint32(own[entry])]
        out[row] = total


@kernel
def _weigh_keys(keys: Any, known: Any, idf: Any, formula: int, mean_length: float, columns: Any, out: Any) -> int:
    """From sorted keys to one row. The counts wait in the second half of `columns`."""
    size, counts = 0, columns[len(keys) :]
    for key in keys:
        low, left = 0, len(known)
        while left > 1:
            low += left // 2 if known[low + left // 2] <= key else 0
            left -= left // 2
        if left and known[low] == key:
            if not size or columns[size - 1] != low:
                columns[size], counts[size] = low, 0
                size += 1
            counts[size - 1] += 1
    _weigh_row(columns[:size], counts, idf, formula, mean_length, out)
    return size


def checked_weighting(weighting: Any) -> str:
    name = weighting.lower().replace("-", "") if isinstance(weighting, str) else weighting
    if name not in WEIGHTINGS:
        raise ValueError(f"Unknown weighting {weighting!r}. Choose one of: {', '.join(WEIGHTINGS)}.")
    return name


class Weights:
    """The weights that suit one collection and metric."""

    def __init__(self, keys: np.ndarray, held: np.ndarray, size: int, tokens: int, weighting: str, metric: str) -> None:
        """`held` counts the documents that hold each key, of `size` that have so many `tokens` in all."""
        self._keys, self.dim, self._mean_length = frozen(keys), max(len(keys), 1), max(tokens, 1) / max(size, 1)
        if weighting == "bm25":
            self._idf = np.log1p((size - held + 0.5) / (held + 0.5))
            self._stored, self._asked = _BM25, _COUNTS if metric == "dot" else _BM25
        else:
            self._idf = np.log((1 + size) / (1 + held)) + 1
            self._stored = self._asked = _UNIT_TFIDF if metric in PRODUCT_METRICS else _TFIDF

    @classmethod
    def of(cls, counts: Counts, weighting: str, metric: str) -> "Weights":
        return cls(counts.keys, counts.frequencies, len(counts), counts.tokens, weighting, metric)

    @property
    def symmetric(self) -> bool:
        """Whether a query is weighted as a document is. A BM25 score is the product of weights and plain counts."""
        return self._stored == self._asked

    def rarity(self, columns: np.ndarray) -> np.ndarray:
        return self._idf[columns]

    def matrix(self, rows: Counts, threads: int, as_queries: bool = False) -> Any:
        """A float32 CSR array of rows that have the collection's columns. Without any, it has one, of zeros."""
        from scipy.sparse import csr_array

        formula, cuts = self._asked if as_queries else self._stored, even_cuts(rows.starts, 2**19)
        starts, columns, counts = map(frozen, (rows.starts, rows.columns, rows.counts))
        out = np.empty(len(columns), np.float32)

        def weigh(job: int) -> None:
            _weigh(starts[cuts[job] : cuts[job + 1] + 1], columns, counts, self._idf, formula, self._mean_length, out)

        run_jobs(weigh, len(cuts) - 1, threads)
        narrow = rows.starts.astype(np.int32) if len(out) < 2**31 else rows.starts  # or SciPy widens the columns
        return csr_array((out, rows.columns, narrow), shape=(len(rows), self.dim))

    def products(self, rows: Counts, asked: np.ndarray, threads: int) -> np.ndarray:
        """Each row's product with a dense query, without a matrix."""
        starts, columns, counts = map(frozen, (rows.starts, rows.columns, rows.counts))
        cuts, out = even_cuts(starts, 2**18), np.empty(len(rows))

        def multiply(job: int) -> None:
            own = starts[cuts[job] : cuts[job + 1] + 1]
            line, settings = np.empty(np.diff(own).max(initial=0), np.float32), (self._stored, self._mean_length)
            _multiply(own, columns, counts, self._idf, *settings, asked, line, out[cuts[job] :])

        run_jobs(multiply, len(cuts) - 1, threads)
        return out

    def query(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The columns and weights of one query's tokens, which it sorts."""
        keys.sort()
        columns, out = np.empty(2 * len(keys), np.int32), np.empty(len(keys), np.float32)
        size = _weigh_keys(keys, self._keys, self._idf, self._asked, self._mean_length, columns, out)
        return columns[:size], out[:size]


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The columns and weights of some texts' rows. Other texts' words count only if they are among these."""

    terms: list[str]
    keys: np.ndarray  # (terms,) uint64, rising
    held: np.ndarray  # (terms,) how many of the texts hold each
    texts: int
    metric: str | None  # that the TF-IDF weights suit; None for plain counts

    @classmethod
    def of(cls, counts: Counts, metric: str | None) -> "Vocabulary":
        if counts.terms is None or not len(counts.keys):
            raise ValueError("The texts hold no words.")
        return cls(counts.terms.to_pylist(), counts.keys, counts.frequencies, len(counts), metric)

    def matrix(self, counts: Counts, threads: int) -> Any:
        from scipy.sparse import csr_array

        own = counts if counts.keys is self.keys else counts.among(self.keys)
        if self.metric is None:
            return csr_array((own.counts, own.columns, own.starts), (len(own), len(self.keys)), np.float32)
        return Weights(self.keys, self.held, self.texts, 0, "tfidf", self.metric).matrix(own, threads)


class TermMatrix(NamedTuple):
    matrix: Any  # (texts, terms) float32 CSR array
    terms: np.ndarray  # (terms,) Python strings, in no meaningful order


def term_matrix(
    texts: Any,
    weighting: str = "tfidf",
    metric: str = "cosine",
    tokenizer: Tokenizer | None = None,
    threads: int | None = None,
) -> TermMatrix:
    """The sparse vectors that a `DocumentIndex` would give these texts, and each column's term.

    TF-IDF rows have length 1 for cosine, angular and dot, and keep their length for other metrics.

    >>> matrix, terms = term_matrix(["a cat", "a dog"])
    >>> matrix.shape, sorted(terms)
    ((2, 3), ['a', 'cat', 'dog'])
    """
    weighting, threads = checked_weighting(weighting), thread_count(threads)
    counts = Counts.of_texts(as_strings(texts), tokenizer, threads)
    if counts.terms is None or not len(counts.terms):
        raise ValueError("The texts hold no words.")
    matrix = Weights.of(counts, weighting, metric.lower()).matrix(counts, threads)
    return TermMatrix(matrix, counts.terms.to_numpy(zero_copy_only=False))
