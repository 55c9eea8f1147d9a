"""Holds interactions out of a log, and scores recommendations against them."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from nearbound.collectors import Nearest
from nearbound.recommend.interactions import Lists, Log


class Evaluation(NamedTuple):
    """Means over the users, for the model and for recommending the most liked items that a user has not seen."""

    recall: float
    ndcg: float
    popular_recall: float
    popular_ndcg: float
    k: int
    users: int  # how many were scored


def hold_out(users: Any, items: Any, times: Any = None, share: float = 0.2, seed: int = 0) -> np.ndarray:
    """A mask of the rows to test on: a share of each user's items, the latest if there are times, or else at random.

    The share is rounded to a whole number of items, but every user keeps one. Repeated rows stay together.
    """
    if not isinstance(share, Real) or not 0 < float(share) < 1:
        raise ValueError(f"share must be between 0 and 1, such as 0.2, not {share!r}.")
    (_, owners), (ids, codes), _, times, *_ = Log.of(users, items, None, times)
    if not len(owners):
        return np.zeros(0, bool)
    keys, pairs = np.unique(owners * np.int64(len(ids)) + codes, return_inverse=True)
    first_times = np.zeros(len(keys), np.int8) if times is None else np.full(len(keys), times.max())
    if times is not None:
        np.minimum.at(first_times, pairs, times)
    starts = keys.searchsorted(np.arange(owners.max() + 2) * len(ids))
    numbers = np.arange(len(keys), dtype=np.int32)
    ordered = Lists(starts, numbers, first_times, len(keys)).in_order_of(first_times, np.random.default_rng(seed))
    held = np.zeros(len(keys), bool)
    counts = np.minimum(np.rint(ordered.lengths * share), ordered.lengths - 1)
    held[ordered.items] = numbers >= np.repeat(starts[1:] - counts, ordered.lengths)
    return held[pairs]


def recall_and_ndcg(found: Nearest, wanted: Lists, k: int) -> np.ndarray:
    """(2, users). Every user wants some items: recall is the share of them found, and each gains 1 for NDCG."""
    hits = wanted.holds(np.arange(len(wanted))[:, None], found.rows) & (np.arange(found.k) < found.counts[:, None])
    discounts = 1 / np.log2(2 + np.arange(max(found.k, min(k, wanted.lengths.max()))))
    ideal = discounts.cumsum()[np.minimum(wanted.lengths, len(discounts)) - 1]
    return np.array([hits.sum(axis=1) / wanted.lengths, hits @ discounts[: found.k] / ideal])
