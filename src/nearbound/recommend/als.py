"""Implicit-feedback matrix factorisation (Hu, Koren and Volinsky, 2008).

It minimises Σ c (p - x·y)² + λ (Σ |x|² + Σ |y|²) over all pairs of user and item. For a liked pair p = 1 and
c = 1 + alpha * strength; for any other p = 0 and c = 1.
"""

import math

import numpy as np

from nearbound.recommend.interactions import Lists
from nearbound.recommend.kernels.factors import padded, parts_of
from nearbound.recommend.kernels.least_squares import Equations, add_gram, solve_rows
from nearbound.recommend.settings import Learned, Settings
from nearbound.runtime.jit import aligned_zeros, frozen
from nearbound.runtime.progress import report
from nearbound.runtime.threads import run_jobs, run_slices

_STEPS = 3  # of conjugate gradients; each row starts from its last answer
_WORK_IN_A_JOB = 2**23  # links times factors times steps
_GRAM_ROWS = 4096
POPULARITY = (0.0, 0.03, 0.1, 0.3, 1.0, 3.0)  # the usual weight, and those to try


def settled(settings: Settings, likes: Lists) -> Settings:
    """Regularisation drops patterns weaker than itself, so by default it follows the strongest that chance makes."""
    count = len(likes.items)
    chance = math.sqrt(count / np.count_nonzero(likes.lengths)) + math.sqrt(count / likes.width)
    return settings._replace(
        iterations=settings.iterations or 15,
        regularization=settings.regularization or 0.6 * (1 + settings.alpha) * chance,
    )


def gram_of(vectors: np.ndarray, regularization: float, threads: int) -> np.ndarray:
    width = vectors.shape[1]

    def share(rows: slice) -> np.ndarray:
        add_gram(parts_of(vectors), frozen(vectors[rows]), total := np.zeros((width, width), np.float32))
        return total

    shares = run_slices(share, len(vectors), max(_GRAM_ROWS, width**2 // 4), threads)
    return frozen(padded(np.sum(shares, axis=0, dtype=np.float64) + regularization * np.eye(width)))


def _solve(lists: Lists, others: np.ndarray, gram: np.ndarray, steps: int, solved: np.ndarray, threads: int) -> None:
    """The strengths in `lists` are extra confidences."""
    system = Equations(parts_of(others), gram, *map(frozen, (others, lists.starts, lists.items, lists.strengths)))
    width = len(gram)
    if len(lists) == 1:
        return solve_rows(system, 0, 1, steps, solved)
    work = (lists.starts + np.arange(len(lists.starts)) * width) * (width * min(steps, 16))
    cuts = [0, *(np.flatnonzero(np.diff(work[:-1] // _WORK_IN_A_JOB)) + 1).tolist(), len(lists)]
    run_jobs(lambda job: solve_rows(system, cuts[job], cuts[job + 1], steps, solved), len(cuts) - 1, threads)


def _confident(likes: Lists, settings: Settings) -> Lists:
    return Lists(likes.starts, likes.items, likes.strengths * np.float32(settings.alpha), likes.width)


def train(likes: Lists, times: np.ndarray | None, settings: Settings, threads: int) -> Learned:
    """The times play no part."""
    random, by_user = np.random.default_rng(settings.seed), _confident(likes, settings)
    by_item = by_user.transposed()
    users = padded(random.standard_normal((len(likes), settings.factors), np.float32) * np.float32(0.1))
    items = aligned_zeros((likes.width, users.shape[1]), np.float32)
    for done in range(settings.iterations):
        report("Training", done, settings.iterations)
        _solve(by_item, users, gram_of(users, settings.regularization, threads), _STEPS, items, threads)
        _solve(by_user, items, gram_of(items, settings.regularization, threads), _STEPS, users, threads)
    report("Training", 1, 1)
    items = items[:, : settings.factors]
    return Learned(items, items, users[:, : settings.factors])


class Tastes:
    """Finds the vector of a user from their likes, with the items held still."""

    def __init__(self, item_vectors: np.ndarray, settings: Settings, threads: int) -> None:
        self._items, self._settings, self._threads = padded(item_vectors), settings, threads
        self._gram = gram_of(self._items, settings.regularization, threads)

    def of(self, likes: Lists) -> np.ndarray:
        solved, steps = np.zeros((len(likes), len(self._gram)), np.float32), 2 * len(self._gram)
        _solve(_confident(likes, self._settings), self._items, self._gram, steps, solved, self._threads)
        return solved[:, : self._settings.factors]

    def shares(self, likes: Lists, target: np.ndarray) -> np.ndarray:
        """What each of one user's likes adds to the score of the item whose scoring vector is `target`."""
        factors, extras = len(target), self._settings.alpha * likes.strengths.astype(np.float64)
        liked = self._items[likes.items, :factors].astype(np.float64)
        matrix = self._gram[:factors, :factors] + (liked.T * extras) @ liked
        return (1 + extras) * (liked @ np.linalg.solve(matrix, target))
