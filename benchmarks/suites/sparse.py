"""The suite for sparse rows, made from text corpora. Each function's docstring introduces its table."""

import math
import re
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow.parquet

import nearbound
from nearbound.stores.sparse import SparseVector

from .. import CORPORA
from ..measure import US, cost, race
from ..results import Figure, Row

ENGLISH = ("20newsgroups", "webkb", "7sectors", "classic4")
K, THREADS, QUERIES, PHRASE = 10, 2, 1000, 8
words_of = re.compile(r"\w\w+").findall


@cache
def documents(name: str) -> list[list[str]]:
    """A corpus as lists of words. "phrases-N" is N runs of eight words, drawn from all the English corpora."""
    if not name.startswith("phrases-"):
        texts = pyarrow.parquet.read_table(CORPORA / f"{name}.parquet")["text"].to_pylist()
        return [words_of(text.lower()) for text in texts]
    words = [word for corpus in ENGLISH for document in documents(corpus) for word in document]
    chosen = np.random.default_rng(0).permutation(len(words) // PHRASE)[: int(name.partition("-")[2])]
    return [words[PHRASE * n : PHRASE * (n + 1)] for n in chosen.tolist()]


@cache
def tfidf(name: str, norm: str | None = "l2") -> Any:
    from sklearn.feature_extraction.text import TfidfVectorizer

    return TfidfVectorizer(analyzer=iter, norm=norm, dtype=np.float32).fit_transform(documents(name)).sorted_indices()


def wrong_lines(found: np.ndarray, scores: Any) -> int:
    """How many lines of similarities are not the largest of the same line of `scores`."""
    best = -np.sort(np.partition(-scores.toarray(), K, axis=1)[:, :K])
    return int((~np.isclose(found, best, rtol=1e-9, atol=1e-12)).any(axis=1).sum())


def top(name: str) -> Iterator[Figure]:
    """Every row's ten nearest by cosine, on two threads, from scikit-learn's TF-IDF rows in float32 with stop words
    kept. Our time includes building the index; the peer gets its transposed matrix free."""
    from sklearn.preprocessing import normalize
    from sparse_dot_topn import sp_matmul_topn

    rows = tfidf(name)
    ours = lambda: nearbound.Index(rows, threads=THREADS).similar(k=K)  # noqa: E731
    theirs = partial(sp_matmul_topn, rows, rows.T.tocsr(), top_n=K + 1, sort=True, n_threads=THREADS)
    ours()
    (our_cost, found), (their_cost, _) = cost(ours), cost(theirs)
    seconds = race({US: ours, "peer": theirs} if their_cost.seconds < 1.5 else {US: ours})
    peer = {"sparse_dot_topn": min(their_cost.seconds, seconds.get("peer", math.inf))}
    note = f"peak {our_cost.peak:.0f} MB against {their_cost.peak:.0f} MB"
    yield Figure(
        f"{rows.shape[0]:,} rows, {rows.nnz / rows.shape[0]:.0f} terms each", "s", seconds[US], peer, 2, note=note
    )
    exact = normalize(rows.astype(np.float64))
    scores = (exact[:200] @ exact.T).tocoo()
    scores.data[scores.row == scores.col] = 0
    yield Figure("200 answers against float64", "wrong", wrong_lines(found.similarities[:200], scores), most=0)


def bm25(name: str) -> Iterator[Figure]:
    """One query of term numbers at a time, on one thread, against the BM25 weights that bm25s computed. A query is a
    run of words from a document. The peer is bm25s on Numba at its best, which is all 1,000 queries in one call."""
    import bm25s
    from scipy.sparse import csc_array, csr_array

    texts, random = documents(name), np.random.default_rng(0)
    peer = bm25s.BM25(backend="numba")
    peer.index(texts, show_progress=False)
    rows = csc_array(tuple(peer.scores[part] for part in ("data", "indices", "indptr"))).tocsr()
    index, dim = nearbound.Index(rows, "dot", threads=1), rows.shape[1]
    for length, skipped in ((3, bm25s.stopwords.STOPWORDS_EN), (6, ())):
        kept = ([word for word in texts[n] if word not in skipped] for n in random.integers(0, len(texts), 9 * QUERIES))
        runs = (words[random.integers(len(words) - length + 1) :][:length] for words in kept if len(words) >= length)
        queries, ones = [[peer.vocab_dict[word] for word in next(runs)] for _ in range(QUERIES)], [1.0] * length

        def ours(queries: list = queries, ones: list = ones) -> list:
            return [index.search(SparseVector(terms, ones, dim), K) for terms in queries]

        retrieve = partial(peer.retrieve, k=K, show_progress=False, n_threads=1)
        sides = {
            US: ours,
            "bm25s": lambda: [retrieve([terms]) for terms in queries],  # noqa: B023
            "bm25s in one batch": partial(retrieve, queries),
        }
        each = {side: race({side: call})[side] * 1e6 / QUERIES for side, call in sides.items()}
        case, mine = f"{length} words, {'no' if skipped else 'with'} stop words", each.pop(US)
        yield Figure(case, "µs", mine, each, 2, note=f"{each['bm25s'] / mine:.1f}x bm25s called once for each query")
    asked = csr_array((np.ones(100 * length), np.ravel(queries[:100]), np.arange(101) * length), shape=(100, dim))
    found = np.array([hits.similarities for hits in ours(queries[:100])])
    yield Figure("100 answers against float64", "wrong", wrong_lines(found, asked @ rows.T), most=0)


def scaling(name: str) -> Iterator[Figure]:
    """A million phrases of eight words against the first 100,000 of them, as TF-IDF rows under cosine."""
    large, measured = tfidf(name), []
    for rows in (large[: large.shape[0] // 10], large):
        build = partial(nearbound.Index, rows, threads=THREADS)
        build()
        spent, index = cost(build)
        seconds = race({"build": build})["build"], race({US: partial(index.search, large[: 4 * QUERIES], K)})[US]
        measured.append((seconds[0] * 1e3, spent.peak, index.nbytes / 1e6, seconds[1] * 1e3))
    cases = (("build", "ms"), ("peak memory of the build", "MB"), ("index", "MB"), ("4,000 queries", "ms"))
    for (case, unit), small, ours in zip(cases, *measured, strict=True):
        yield Figure(case, unit, ours, {"a tenth of the rows": small}, most=12)


def metrics(name: str) -> Iterator[Figure]:
    """The ten nearest to 256 rows in one call on two threads, on TF-IDF rows that keep their length. The index is
    compared with scikit-learn's brute force where that has the metric, and otherwise with `method="plain"`."""
    from sklearn.neighbors import NearestNeighbors

    rows = tfidf(name, None)
    queries = rows[:: rows.shape[0] // 256][:256]
    for metric in ("cosine", "euclidean", "manhattan", "dot", "ts-ss", "jaccard", "hamming", "chebyshev"):
        sides = {US: partial(nearbound.Index(rows, metric, threads=THREADS).search, queries, K)}
        if metric in ("cosine", "euclidean", "manhattan"):
            peer = NearestNeighbors(n_neighbors=K, metric=metric, algorithm="brute", n_jobs=THREADS).fit(rows)
            sides["scikit-learn"] = partial(peer.kneighbors, queries)
        elif metric != "chebyshev":
            sides["plain"] = partial(nearbound.Index(rows, metric, method="plain", threads=THREADS).search, queries, K)
        each = {side: 1e6 * seconds / queries.shape[0] for side, seconds in race(sides).items()}
        yield Figure(metric, "µs", each.pop(US), each or None)


ROWS = {
    "top": Row("Every document's top 10", top, ("20newsgroups", "classic4", "ko_ynat", "phrases-100000")),
    "bm25": Row("One BM25 query", bm25, ("20newsgroups", "classic4", "ko_ynat", "phrases-100000")),
    "scaling": Row("A million short documents", scaling, ("phrases-1000000",)),
    "metrics": Row("Each metric", metrics, ("20newsgroups",)),
}
