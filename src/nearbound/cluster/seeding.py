"""Greedy k-means++: each next centre is the best of a few rows, drawn with chances that follow their costs."""

import math

import numpy as np

from nearbound.cluster.rows import Rows
from nearbound.runtime.progress import report

_SMALLEST_POOL, _POOL_FOR_A_CENTRE = 4096, 4
_STALE = 4  # a pool is drawn again once its total cost has fallen this many times
_COSTS_AT_ONCE = 2**20


def _draw(chances: np.ndarray, count: int, random: np.random.RandomState) -> np.ndarray:
    ends = np.cumsum(chances)
    return np.searchsorted(ends, random.random_sample(count) * np.nextafter(ends[-1], 0), side="right")


def _extend(
    pool: Rows, weights: np.ndarray, costs: np.ndarray, have: int, k: int, fall: float, random: np.random.RandomState
) -> list[int]:
    """Pick rows until there are k centres, or the total cost has fallen to `fall` of what it was."""
    trials, total = 2 + int(math.log(k)), float(np.einsum("i,i", weights, costs))
    picked: list[int] = []
    enough = total * fall
    while have + len(picked) < k and total > enough:
        # One call measures the candidates for many steps. Each is then kept with the share of its cost that remains,
        # which gives it the chance that a fresh draw would.
        steps = min(k - have - len(picked), 1 + (have + len(picked)) // 2, 1 + _COSTS_AT_ONCE // trials // pool.count)
        drawn = _draw(weights * costs, steps * trials, random)
        needed, options = costs[drawn] * random.random_sample(len(drawn)), pool.costs_from(drawn, costs)
        waiting = np.arange(len(drawn))
        while len(waiting) >= trials and total > enough:
            outcomes = np.fmin(options[waiting[:trials]], costs)
            totals = np.einsum("ij,j->i", outcomes, weights)
            best = np.argmax(totals <= totals.min() * (1 + 1e-12))  # rounding does not decide between equals
            picked.append(drawn[waiting[best]])
            costs, waiting = outcomes[best], waiting[trials:]
            total, waiting = totals[best], waiting[costs[drawn[waiting]] > needed[waiting]]
        report("Choosing first centres", have + len(picked), k)
    return picked


def _live_costs(rows: Rows, weights: np.ndarray, picks: np.ndarray) -> np.ndarray:
    """Each row's cost from the nearest of the picked ones. A row without weight gets 0, as its own may be infinite."""
    return np.where(weights > 0, rows.nearest(rows.take(picks))[1], 0)


def spread_rows(rows: Rows, weights: np.ndarray, k: int, random: np.random.RandomState) -> np.ndarray:
    """k row numbers, which repeat only if fewer rows are distinct."""
    size = max(_SMALLEST_POOL, _POOL_FOR_A_CENTRE * k)
    if rows.count <= 2 * size:
        # In an order that follows their values, shuffled rows, and copies in place of weights, get the same centres.
        order = np.argsort(rows.products(np.sin(np.arange(1.0, rows.dim + 1) ** 2)), kind="stable")
        rows, weights = rows.subset(order), weights[order]
        first = _draw(weights, 1, random)
        return np.resize(
            order[[*first, *_extend(rows, weights, _live_costs(rows, weights, first), 1, k, 0, random)]], k
        )
    # A pool drawn by cost, and weighted against that, stands for all rows. It misses no far group, however small.
    picks, measured = _draw(weights, 1, random), 0
    costs, guide = np.full(rows.count, np.inf), np.where(weights > 0, rows.rough_costs(picks[0]), 0)
    while (chances := weights * guide).any():
        drawn, times = np.unique(_draw(chances, size, random), return_counts=True)
        pool, shares = rows.subset(drawn), times * (guide[drawn].min() / guide[drawn])
        own = costs[drawn] if measured else pool.nearest(rows.take(picks))[1]
        picks = np.append(picks, drawn[_extend(pool, shares, own, len(picks), k, 1 / _STALE, random)])
        if len(picks) in (k, measured):
            break
        guide = costs = np.minimum(costs, _live_costs(rows, weights, picks[measured:]))
        measured = len(picks)
    return np.resize(picks, k)


def random_rows(rows: Rows, weights: np.ndarray, k: int, random: np.random.RandomState) -> np.ndarray:
    count = min(k, int(np.count_nonzero(weights)))
    return np.resize(random.choice(rows.count, count, replace=False, p=weights / weights.sum()), k)
