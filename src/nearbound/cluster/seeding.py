"""Greedy k-means++: each next centre is the best of a few rows, drawn with chances that follow their costs."""

import math
from typing import Any

import numpy as np
from numba import types

from nearbound.cluster.rows import Rows
from nearbound.metrics.pairs import LANES, each_vector
from nearbound.runtime.jit import kernel
from nearbound.runtime.lanes import F64, Code, Pointer, Value, Variable, emitted
from nearbound.runtime.progress import report

_SMALLEST_POOL, _POOL_FOR_A_CENTRE = 4096, 4
_STALE = 4  # a pool is drawn again once its total cost has fallen this many times
_COSTS_AT_ONCE = 2**20


def _draw(chances: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """A row for each mark from 0 to 1."""
    ends = chances.cumsum()
    return ends.searchsorted(marks * math.nextafter(ends[-1], 0), side="right")


def _trials(k: int) -> int:
    return 2 + int(math.log(k))


@emitted(types.float64)
def _total_with(code: Code, option: Pointer, costs: Pointer, weights: Pointer) -> Value:
    """The weighted sum of the costs, were each lowered to the option's."""
    total = Variable(code.constant(0, F64, LANES))

    def add(at: Value, some: Value | None) -> None:
        own, other, weight = ((array + at).load(LANES, some) for array in (costs, option, weights))
        total.value += own.at_most(other) * weight

    each_vector(code, costs.shape[0], add)
    return total.value.fold()


@kernel
def _pick_best(
    drawn: Any, needed: Any, options: Any, weights: Any, costs: Any, trials: int, enough: float, picked: Any
) -> tuple[int, float]:
    """Pick the best of every few candidates, and lower the costs. Returns how many, and the total cost after them."""
    count, tried, best, least, total = 0, 0, 0, np.inf, np.inf
    for n in range(len(drawn)):
        if count and not costs[drawn[n]] > needed[n]:
            continue
        outcome = _total_with(options[n], costs, weights)
        if not tried or outcome < least * (1 - 1e-12):  # rounding does not decide between equals
            best, least = n, outcome
        tried += 1
        if tried == trials:
            picked[count], count, tried, total, option = drawn[best], count + 1, 0, least, options[best]
            for row in range(len(costs)):
                costs[row] = option[row] if option[row] < costs[row] else costs[row]
            if not total > enough:
                break
    return count, total


def _extend(
    pool: Rows, weights: np.ndarray, costs: np.ndarray, have: int, k: int, fall: float, random: np.random.RandomState
) -> np.ndarray:
    """Pick rows until there are k centres, or the total cost has fallen to `fall` of what it was. Lowers `costs`."""
    trials, total, picks, first = _trials(k), float(np.einsum("i,i", weights, costs)), np.empty(k, np.int64), have
    enough = total * fall
    while have < k and total > enough:
        # One call measures the candidates for many steps. Each is then kept with the share of its cost that remains,
        # which gives it the chance that a fresh draw would.
        steps = min(k - have, 1 + have // 2, 1 + _COSTS_AT_ONCE // trials // pool.count)
        drawn = _draw(weights * costs, random.random_sample(steps * trials))
        needed, options = costs[drawn] * random.random_sample(len(drawn)), pool.costs_from(drawn, costs)
        count, total = _pick_best(drawn, needed, options, weights, costs, trials, enough, picks[have:])
        report("Choosing first centres", have := have + count, k)
    return picks[first:have]


def _live_costs(rows: Rows, weights: np.ndarray, picks: np.ndarray) -> np.ndarray:
    """Each row's cost from the nearest of the picked ones. A row without weight gets 0, as its own may be infinite."""
    return np.where(weights > 0, rows.nearest(rows.take(picks))[1], 0)


def _repeated(picks: np.ndarray, k: int) -> np.ndarray:
    return picks if len(picks) == k else np.resize(picks, k)


def spread_rows(rows: Rows, weights: np.ndarray, k: int, random: np.random.RandomState) -> np.ndarray:
    """k row numbers, which repeat only if fewer rows are distinct."""
    size, costs_each = max(_SMALLEST_POOL, _POOL_FOR_A_CENTRE * k), k * _trials(k)
    if rows.count <= 2 * size:
        # In an order that follows their values, shuffled rows, and copies in place of weights, get the same centres.
        order = np.argsort(rows.products(np.sin(np.arange(1.0, rows.dim + 1) ** 2)), kind="stable")
        rows, weights = rows.subset(order, costs_each), weights[order]
        first = _draw(weights, random.random_sample(1))
        costs = np.where(weights > 0, rows.costs_from(first, np.full(rows.count, np.inf))[0], 0)
        return _repeated(order[np.concatenate([first, _extend(rows, weights, costs, 1, k, 0, random)])], k)
    # A pool drawn by cost, and weighted against that, stands for all rows. It misses no far group, however small.
    picks, measured = _draw(weights, random.random_sample(1)), 0
    costs, guide = np.full(rows.count, np.inf), np.where(weights > 0, rows.rough_costs(picks[0]), 0)
    while (chances := weights * guide).any():
        drawn, times = np.unique(_draw(chances, np.sort(random.random_sample(size))), return_counts=True)
        pool, shares = rows.subset(drawn, costs_each), times * (guide[drawn].min() / guide[drawn])
        own = costs[drawn] if measured else pool.nearest(rows.take(picks))[1]
        picks = np.append(picks, drawn[_extend(pool, shares, own, len(picks), k, 1 / _STALE, random)])
        if len(picks) in (k, measured):
            break
        guide = costs = np.minimum(costs, _live_costs(rows, weights, picks[measured:]))
        measured = len(picks)
    return _repeated(picks, k)


def random_rows(rows: Rows, weights: np.ndarray, k: int, random: np.random.RandomState) -> np.ndarray:
    count = min(k, int(np.count_nonzero(weights)))
    return _repeated(random.choice(rows.count, count, replace=False, p=weights / weights.sum()), k)
