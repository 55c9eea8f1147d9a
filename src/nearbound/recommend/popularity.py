"""Adds popularity to the scores, with a weight that a trial on the log itself decides.

What a thin log teaches about tastes is largely noise, and the most liked items are then the better guess. How thin is
too thin depends on how distinct the tastes are, which no count shows.
"""

from collections.abc import Callable, Sequence

import numpy as np

from nearbound.index.index import Index
from nearbound.recommend.evaluation import recall_and_ndcg
from nearbound.recommend.interactions import Lists
from nearbound.recommend.ranking import Allowed, Ranker
from nearbound.recommend.settings import Learned

_FEWEST_LIKES = 1000  # a trial on fewer would show nothing
_MANY_LIKES, _DENSE = 200_000, 10  # in all, and for each user and item; such a log is not worth training twice
_HELD_SHARE, _MOST_USERS, _DEPTH = 0.2, 5000, 20


def with_ones(tastes: np.ndarray) -> np.ndarray:
    """The last 1 meets each item's popularity."""
    return np.column_stack([tastes, np.ones(len(tastes), np.float32)])


def with_popularity(scoring: np.ndarray, likes: Lists, weight: float) -> np.ndarray:
    return np.column_stack([scoring, (weight * np.log(likes.popularity)).astype(np.float32)])


def _held_out(likes: Lists, random: np.random.Generator) -> np.ndarray:
    """A mask of some users' likes. Every item and every user keeps one."""
    tried = random.random(len(likes)) * np.count_nonzero(likes.lengths > 1) < _MOST_USERS
    held = (random.random(len(likes.items)) < _HELD_SHARE) & tried[owners := likes.owners]
    rest = likes.where(~held)
    return held & (rest.popularity > 0)[likes.items] & (rest.lengths > 0)[owners]


def best_weight(
    weights: Sequence[float], likes: Lists, learn: Callable[[np.ndarray], Learned], seed: int, threads: int
) -> float:
    """The one that ranks held-out likes best, or with no trial the first. `learn` trains on a mask of the likes."""
    count = len(likes.items)
    if count < _FEWEST_LIKES or count > max(_MANY_LIKES, _DENSE * (len(likes) + likes.width)):
        return weights[0]
    held = _held_out(likes, np.random.default_rng(seed))
    if not held.any():
        return weights[0]
    learned, rest, wanted = learn(~held), likes.where(~held), likes.where(held)
    ranker = Ranker(Index(with_popularity(learned.scoring, rest, 1), "dot", threads=threads))
    users = np.flatnonzero(wanted.lengths)
    tastes, seen, wanted = with_ones(learned.users[users]), rest.take(users), wanted.take(users)

    def ndcg(weight: float) -> np.ndarray:
        tastes[:, -1] = weight
        return recall_and_ndcg(ranker.best(tastes, seen, _DEPTH, Allowed(), threads), wanted, _DEPTH)[1]

    # The last weight stands for most-popular. A lighter one counts for its gain over that, less a standard error.
    scores = np.array([ndcg(weight) for weight in weights])
    gains = scores - scores[-1]
    return weights[int(np.argmax(gains.mean(axis=1) - gains.std(axis=1) / np.sqrt(len(users))))]
