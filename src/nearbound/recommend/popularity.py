"""Adds popularity to the scores, with a weight that a trial on the log itself decides.

What a thin log teaches about tastes is largely noise, and the most liked items are then the better guess. How thin is
too thin depends on how distinct the tastes are, which no count shows.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nearbound.recommend.interactions import Lists
from nearbound.recommend.settings import Learned
from nearbound.runtime.jit import kernel
from nearbound.runtime.threads import checkpoint, run_slices
from nearbound.transforms.maps.affine import Affine

_FEWEST_LIKES = 1000  # a trial on fewer would show nothing
_MANY_LIKES, _DENSE = 200_000, 10  # in all, and for each user and item; such a log is not worth training twice
_HELD_SHARE, _MOST_USERS, _DEPTH = 0.2, 5000, 20
_USERS_AT_ONCE, _ITEMS_AT_ONCE = 192, 1024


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


@kernel
def _count_better(scores: Any, first: int, popularity: Any, seen: Any, wanted: Any, targets: Any, ranks: Any) -> None:
    """Add to each wanted item's rank, under each weight, the unseen items from `first` on that come before it."""
    (weights, logs), width = popularity, scores.shape[1]
    for user in range(len(scores)):
        line, others = scores[user], logs[first:]
        for item in seen[1][seen[0][user] : seen[0][user + 1]]:
            if 0 <= item - first < width:
                line[item - first] = np.nan
        for entry in range(wanted[0][user], wanted[0][user + 1]):
            own, log, target = np.int32(wanted[1][entry] - first), logs[wanted[1][entry]], targets[entry]
            for n in range(len(weights)):
                weight, better = weights[n], np.int32(0)
                for item in range(width if ranks[entry, n] < _DEPTH else 0):
                    # As a difference, so that a heavy weight does not round the tastes away among equals.
                    score, place = line[item] + weight * (others[item] - log), np.int32(item)
                    better = np.int32(better + ((score > target) & (place > own) | (score >= target) & (place < own)))
                ranks[entry, n] += better


def _ranks(
    tastes: np.ndarray, items: np.ndarray, logs: np.ndarray, weights: Any, seen: Lists, wanted: Lists, threads: int
) -> np.ndarray:
    """(wanted entries, weights): how many unseen items come first, though counting stops soon after _DEPTH.

    One pass over the products serves all weights, where a search would take a pass for each.
    """
    popularity = np.array(weights, np.float32), logs.astype(np.float32)
    targets = np.einsum("ij,ij->i", tastes[wanted.owners], items[wanted.items])
    ranks, blocks = np.zeros((len(targets), len(weights)), np.int64), {}
    for first in range(0, len(items), _ITEMS_AT_ONCE):
        part = items[first : first + _ITEMS_AT_ONCE]
        blocks[first] = Affine(part.T, np.zeros(part.shape[1]), np.zeros(len(part), np.float32))

    def count(users: slice) -> None:
        lists = [(side.starts[users.start : users.stop + 1], side.items) for side in (seen, wanted)]
        for first, block in blocks.items():
            checkpoint()
            block.fill(tastes[users], scores := np.empty((users.stop - users.start, block.shape[1]), np.float32))
            _count_better(scores, first, popularity, *lists, targets, ranks)

    run_slices(count, len(tastes), _USERS_AT_ONCE, threads)
    return ranks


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
    users = np.flatnonzero(wanted.lengths)
    seen, wanted = rest.take(users), wanted.take(users)
    ranks = _ranks(learned.users[users], learned.scoring, np.log(rest.popularity), weights, seen, wanted, threads)
    discounts = np.append(1 / np.log2(2 + np.arange(_DEPTH)), 0)
    ideal = discounts.cumsum()[np.minimum(wanted.lengths, _DEPTH) - 1]
    scores = np.add.reduceat(discounts[ranks.clip(max=_DEPTH).T], wanted.starts[:-1], axis=1) / ideal  # NDCG
    # The last weight stands for most-popular. A lighter one counts for its gain over that, less a standard error.
    gains = scores - scores[-1]
    return weights[int(np.argmax(gains.mean(axis=1) - gains.std(axis=1) / np.sqrt(len(users))))]
