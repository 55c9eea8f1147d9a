"""Recommendations beside `implicit` and gensim. Each function's docstring introduces its table."""

import itertools
import tempfile
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

from nearbound import Recommender
from nearbound.recommend import item2vec

from ..interactions import SHAPES, Split, generated, movielens
from ..measure import US, cost, race
from ..results import Figure, Row

THREADS, FACTORS, K = 2, 64, 10
ITERATIONS = {"als": 5, "item2vec": 1}
USUAL = {"als": 0.0, "item2vec": item2vec.POPULARITY[0]}  # weights of popularity
SPLITS = 3
_MOST_PAIRS = 10**9  # of user and item, scored in one race


class Judge:
    """Gives the peers their input, and scores every side by the same plain NumPy."""

    def __init__(self, split: Split) -> None:
        users, items, *rest = split.train
        liked = rest[0] >= 3.5 if rest else np.ones(len(users), bool)
        self.users, self.items = np.flatnonzero(np.bincount(users)), np.flatnonzero(np.bincount(items[liked]))
        self.likes = self._matrix(users[liked], items[liked], np.ones(liked.sum(), np.float32))
        self.seen = self._matrix(users, items, np.ones(len(users), np.float32)) if rest else self.likes
        self._times = self._matrix(users[liked], items[liked], rest[1][liked]).data if rest else None
        users, items, *rest = split.test
        self._wanted: dict[int, set[int]] = {}
        for user, item in zip(*(column[rest[0] >= 3.5] if rest else column for column in (users, items)), strict=True):
            self._wanted.setdefault(user, set()).add(item)
        self.tested = np.intersect1d(list(self._wanted), self.users)

    def _matrix(self, users: np.ndarray, items: np.ndarray, values: np.ndarray) -> csr_matrix:
        return csr_matrix((values, (users, items)))[self.users][:, self.items]

    def write_sentences(self, path: Path) -> None:
        """Each user's likes by time, or else in a random order, as ours are."""
        random, starts = np.random.default_rng(0), self.likes.indptr.tolist()
        keys = random.random(self.likes.nnz) + (0 if self._times is None else self._times)
        words = np.arange(len(self.items)).astype(str).astype(object)[self.likes.indices]
        with path.open("w") as file:
            for first, last in itertools.pairwise(starts):
                file.write(" ".join(words[first:last][keys[first:last].argsort()]) + "\n")

    def ndcg(self, lists: Any) -> float:
        """`lists` has item ids for each tested user."""
        gains, wanted = 1 / np.log2(np.arange(K) + 2), map(self._wanted.get, self.tested)
        return mean(
            gains @ [i in want for i in found] / gains[: len(want)].sum()
            for found, want in zip(lists, wanted, strict=True)
        )

    def of_vectors(self, users: np.ndarray, items: np.ndarray) -> float:
        lists = []
        for rows in np.array_split(self.users.searchsorted(self.tested), 1 + len(self.tested) // 100):
            scores = users[rows] @ items.T
            scores[self.seen[rows].nonzero()] = -np.inf
            best = np.argpartition(scores, -K)[:, -K:]
            lists += list(self.items[np.take_along_axis(best, np.take_along_axis(-scores, best, 1).argsort(), 1)])
        return self.ndcg(lists)

    def of_ours(self, model: Recommender) -> float:
        return self.ndcg(found.ids for found in model.recommend(self.tested, K))

    def of_popular(self) -> float:
        return self.of_vectors(np.ones((len(self.users), 1)), self.likes.getnnz(axis=0)[:, None])

    def of_implicit(self, model: Any) -> float:
        return self.of_vectors(model.user_factors, model.item_factors)

    def of_gensim(self, model: Any) -> tuple[float, float]:
        """Scored as ours is, and in the usual way: by cosine with the mean of the user's items."""
        order = [model.wv.key_to_index[str(item)] for item in range(len(self.items))]
        centres, popularity = model.wv.vectors[order], USUAL["item2vec"] * np.log(self.likes.getnnz(axis=0))
        means = (self.likes @ centres) / self.likes.getnnz(axis=1).clip(min=1)[:, None]
        scoring = np.column_stack([model.syn1neg[order], popularity])
        as_ours = self.of_vectors(np.column_stack([means, np.ones(len(means))]), scoring)
        return as_ours, self.of_vectors(means, centres / np.linalg.norm(centres, axis=1, keepdims=True))


@lru_cache(1)
def _prepared(name: str) -> tuple[Split, Judge]:
    return (split := generated(name)), Judge(split)


def _ours(method: str, rows: tuple, iterations: int | None = None) -> Recommender:
    model = Recommender(method, FACTORS, iterations, threads=THREADS).fit(*rows)
    model.recommend(model.users[:1], K)  # an index puts off building until its first search
    return model


def _implicit(judge: Judge, facts: dict, **changes: float) -> Any:
    from implicit.cpu.als import AlternatingLeastSquares

    settings = {"regularization": facts["regularization"], "alpha": 1 + facts["alpha"], **changes}
    with threadpool_limits(1, "blas"):  # as its docs ask
        model = AlternatingLeastSquares(
            FACTORS, iterations=facts["iterations"], num_threads=THREADS, random_state=0, **settings
        )
        model.fit(judge.likes, show_progress=False)
    return model


def _gensim(judge: Judge, facts: dict, sentences: Path) -> Any:
    """From a file, which is its fastest way, and with the counts given."""
    from gensim.models import Word2Vec

    shared = {"window": facts["window"], "negative": facts["negatives"], "epochs": facts["iterations"]}
    model = Word2Vec(vector_size=FACTORS, sg=1, min_count=1, workers=THREADS, **shared)
    model.build_vocab_from_freq({str(item): count for item, count in enumerate(judge.likes.getnnz(axis=0).tolist())})
    with threadpool_limits(1, "blas"):
        model.train(corpus_file=str(sentences), total_words=judge.likes.nnz, epochs=model.epochs)
    return model


def quality(name: str) -> Iterator[Figure]:
    """NDCG@10 on a random fifth of each user's films, as the mean of three splits, with our default settings. Ratings
    of 3.5 or more are likes. `implicit` gets the best of nine settings around ours, chosen on the held-out rows.
    gensim gets our settings, and is scored in our way, with popularity added back."""
    found: dict[Any, list] = {}
    for seed in range(SPLITS):
        judge = Judge(split := movielens(seed))
        models = {method: _ours(method, split.train) for method in ITERATIONS}
        scores: dict[Any, float] = {method: judge.of_ours(model) for method, model in models.items()}
        facts = models["als"].describe()
        for alpha, scale in itertools.product((2, 4, 8), (0.7, 1, 1.4)):
            regularization = facts["regularization"] * scale * alpha / (1 + facts["alpha"])
            scores[alpha, scale] = judge.of_implicit(
                _implicit(judge, facts, alpha=alpha, regularization=regularization)
            )
        scores["defaults"] = judge.of_implicit(_implicit(judge, facts, alpha=1, regularization=0.01))
        with tempfile.TemporaryDirectory() as folder:
            judge.write_sentences(path := Path(folder, "sentences"))
            scores["gensim"], scores["cosine"] = judge.of_gensim(_gensim(judge, models["item2vec"].describe(), path))
        for side, score in {**scores, "popular": judge.of_popular()}.items():
            found.setdefault(side, []).append(score)
    ndcg = {side: mean(scores) for side, scores in found.items()}
    tuned = max(score for side, score in ndcg.items() if isinstance(side, tuple))
    for case, ours, theirs, least, note in (
        ("ALS over `implicit`", "als", tuned, 0.98, f"; {ndcg['defaults']:.3f} with its own alpha and regularization"),
        ("Item2Vec over gensim", "item2vec", ndcg["gensim"], 0.98, f"; {ndcg['cosine']:.3f} by cosine alone"),
        ("ALS over most-popular", "als", ndcg["popular"], 1, ""),
        ("Item2Vec over most-popular", "item2vec", ndcg["popular"], 1, ""),
    ):
        yield Figure(case, "", ndcg[ours] / theirs, least=least, note=f"{ndcg[ours]:.3f} against {theirs:.3f}{note}")


def thin(name: str) -> Iterator[Figure]:
    """NDCG@10 over that of most-popular, when a model learns from a random share of MovieLens's training rows. It is
    scored on the whole held-out fifth, as the mean of three splits."""
    for percent, method in itertools.product((50, 25, 12, 6), ITERATIONS):
        scores = []
        for seed in range(SPLITS):
            train, test = movielens(seed)
            kept = np.random.default_rng(seed).random(len(train[0])) < percent / 100
            models = (Recommender(method, popularity=weight, threads=THREADS) for weight in (None, USUAL[method]))
            tried, fixed = (model.fit(*(column[kept] for column in train)).evaluate(*test) for model in models)
            scores.append((tried.ndcg, fixed.ndcg, tried.popular_ndcg))
        ours, usual, popular = np.mean(scores, axis=0).tolist()
        note = f"{ours:.3f} against {popular:.3f}; {usual:.3f} with popularity={USUAL[method]:g}"
        yield Figure(f"{percent}%, {method}", "", ours / popular, least=1, note=note)


def _training(method: str, name: str) -> Iterator[Figure]:
    split, judge = _prepared(name)
    _ours(method, tuple(column[:50_000] for column in split.train), 1)  # compiles
    ours, model = cost(partial(_ours, method, split.train, ITERATIONS[method]))
    if method == "als":
        peer, (theirs, other) = "implicit", cost(partial(_implicit, judge, model.describe()))
        score = judge.of_implicit(other)
    else:
        with tempfile.TemporaryDirectory() as folder:
            judge.write_sentences(path := Path(folder, "sentences"))
            peer, (theirs, other) = "gensim", cost(partial(_gensim, judge, model.describe(), path))
        score = judge.of_gensim(other)[0]
    note = f"NDCG@10 {judge.of_ours(model):.3f} against {score:.3f}; peak {ours.peak:.0f} MB against {theirs.peak:.0f}"
    yield Figure("fit", "s", ours.seconds, {peer: theirs.seconds}, least=2, note=note)


def als(name: str) -> Iterator[Figure]:
    """Ten million generated rows, 64 factors, 5 iterations and two threads, with the same loss on both sides. Our time
    runs from unsorted id columns to a built index; `implicit` is handed its sparse matrix."""
    return _training("als", name)


def skip_gram(name: str) -> Iterator[Figure]:
    """The same rows, 64 factors, one pass, a window of 5, 5 negatives and two threads. Our time runs from unsorted id
    columns to a built index; gensim is handed its counts and a file of sentences."""
    return _training("item2vec", name)


def everyone(name: str) -> Iterator[Figure]:
    """The top 10 unseen items from the same ALS vectors, on two threads: for all 70,000 users of films, and the first
    10,000 of shop. `implicit` runs with one BLAS thread and with two, and the faster counts."""
    from implicit.cpu.als import AlternatingLeastSquares

    split, judge = _prepared(name)
    model = _ours("als", split.train, ITERATIONS["als"])
    users = model.users[: _MOST_PAIRS // SHAPES[name][1]]
    with threadpool_limits(1, "blas"):
        peer = AlternatingLeastSquares(FACTORS, num_threads=THREADS)
    peer.user_factors, peer.item_factors, seen = (
        model.user_vectors.copy(),
        model.item_vectors.copy(),
        judge.seen[: len(users)],
    )

    def theirs(blas: int) -> Any:
        with threadpool_limits(blas, "blas"):
            return peer.recommend(np.arange(len(users)), seen, K)

    (spent, found), (peers, (_, scores)) = cost(partial(model.recommend, users, K)), cost(partial(theirs, 2))
    np.testing.assert_allclose([line.similarities for line in found], scores, rtol=1e-4, atol=1e-6)
    del found
    sides = {US: partial(model.recommend, users, K), **{f"implicit, {n} BLAS": partial(theirs, n) for n in (1, 2)}}
    seconds, note = race(sides), f"the same scores; peak {spent.peak:.0f} MB against {peers.peak:.0f}"
    yield Figure("one call", "s", seconds.pop(US), {"implicit": min(seconds.values())}, least=3, note=note)

    rows = range(0, len(users), len(users) // 500)
    lists = [seen[row] for row in rows]
    seconds = race(
        {
            US: lambda: [model.recommend(users[row], K) for row in rows],
            "implicit": lambda: [peer.recommend(row, own, K) for row, own in zip(rows, lists, strict=True)],
        }
    )
    ours, theirs_alone = (1e6 * seconds[side] / len(rows) for side in (US, "implicit"))
    yield Figure("one user a call", "µs", ours, {"implicit": theirs_alone})


ROWS = {
    "quality": Row("Quality on MovieLens", quality, ("movielens",)),
    "thin": Row("Thin logs", thin, ("movielens",)),
    "als": Row("Training ALS", als, tuple(SHAPES)),
    "item2vec": Row("Training Item2Vec", skip_gram, tuple(SHAPES)),
    "everyone": Row("Top 10 for all users", everyone, tuple(SHAPES)),
}
