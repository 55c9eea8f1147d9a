"""Chooses a rotation and levels for the codes, by counting the work that they would cost on a sample."""

import itertools
from typing import Any

import numpy as np

from nearbound.runtime.instructions import GROUP
from nearbound.stores.encoded import VECTOR
from nearbound.stores.product_frame import ProductFrame
from nearbound.stores.values import Values
from nearbound.transforms.linear import principal_axes, random_rotation

_MOST_ROTATED_DIMS = 1600  # past this, finding the axes takes seconds that Ctrl-C cannot cut short
_TRIAL_QUERIES = 48
_SHARES = (1 / 24, 1 / 16, 1 / 10, 1 / 8, 1 / 6, 1 / 5, 1 / 4, 1 / 3, 2 / 5, 1 / 2, 3 / 5, 2 / 3, 3 / 4, 5 / 6)
# Work on one group for one query, in dimensions scored by a full tile.
_TILE_OVERHEAD, _HIT_OVERHEAD, _HIT_RATE = 20, 200, 2.0
ROTATION_WORK = 4  # a float32 multiply-add, in byte multiply-adds


def _squares(rows: np.ndarray) -> np.ndarray:
    return np.vecdot(rows, rows)


def _costs(frame: ProductFrame, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return (0 if frame.products else _squares(rows) / 2) - queries @ rows.T


def _hit_rates(frame: ProductFrame, queries: np.ndarray, rows: np.ndarray, edges: list[int], limits: Any) -> dict:
    """For each edge, the share of groups that a level ending there would not rule out."""
    excess, rates = _costs(frame, queries * 0, rows) - limits[:, None], {}
    wholes, heads = [_squares(part) for part in (queries, rows)], [0, 0]
    for start, stop in itertools.pairwise([0, *edges]):
        excess -= queries[:, start:stop] @ rows[:, start:stop].T
        heads = [head + _squares(part[:, start:stop]) for head, part in zip(heads, (queries, rows), strict=True)]
        slacks = [np.sqrt(whole - 0.98 * head) for whole, head in zip(wholes, heads, strict=True)]
        rates[stop] = (excess <= np.outer(*slacks)).reshape(-1, GROUP).any(axis=1).mean()
    return rates


def _work(edges: tuple[int, ...], rates: dict) -> float:
    later = (rates[a] * (_HIT_OVERHEAD + _HIT_RATE * (b - a)) for a, b in itertools.pairwise(edges))
    return edges[0] + _TILE_OVERHEAD + sum(later)


def choose_levels(
    frame: ProductFrame, values: Values, order: np.ndarray, queries: float, random: np.random.Generator
) -> ProductFrame:
    """The frame, with the rotation and levels that make `queries` searches cheapest, if any beat one level.

    `order` lists the rows as they will be stored.
    """
    count, dim = len(values), values.dim
    rotates = dim <= _MOST_ROTATED_DIMS and count >= 8 * dim and queries > 3 * ROTATION_WORK * dim
    if dim < 3 * VECTOR or (queries < 8000 and not rotates):
        return frame
    groups = random.choice(count // GROUP, min(max(count // 25, 4096), 2**22 // dim) // GROUP, replace=False)
    rows = frame.place(values.array, order[groups[:, None] * GROUP + np.arange(GROUP)].ravel())
    places = random.integers(0, count, _TRIAL_QUERIES)
    trial, rotation = frame.place(values.array, order[places], as_queries=True), None
    # A query's limit is about its third best among the rows stored around it or, in no useful order, a sample's best.
    around = (frame.place(values.array, order[max(0, place - 256) : place + 256]) for place in places)
    nearby = [np.sort(_costs(frame, query[None], window)[0])[3] for query, window in zip(trial, around, strict=True)]
    limits = np.minimum(nearby, np.sort(_costs(frame, trial, rows), axis=1)[:, 1 + 25 * len(rows) // count])
    if rotates:
        fitted = frame.place(values.array, np.arange(0, count, max(1, count // min(16 * dim, 2**23 // dim))))
        fitted /= np.sqrt(_squares(fitted).clip(4))[:, None]  # outliers do not get to choose the axes
        rotation = principal_axes(fitted)
        trial, rows = trial @ rotation.astype(np.float32), rows @ rotation.astype(np.float32)
    edges = sorted({round(dim * share / VECTOR) * VECTOR for share in _SHARES} & set(range(VECTOR, dim - VECTOR + 1)))
    rates = _hit_rates(frame, trial, rows, edges, limits)
    # Each level costs 8 bytes a row, and the codes and values together stay within 130% of float32 rows.
    most_cuts = max(1, min(3, int((4.2 - min(values.array.itemsize, 4)) * dim - 17) // 8))
    options = [(*cuts, dim) for n in range(1, most_cuts + 1) for cuts in itertools.combinations(edges, n)]
    best = min(options, key=lambda option: _work(option, rates) * 1.02 ** len(option))
    setup = ROTATION_WORK * dim * dim * (1 / queries + 1 / count) if rotates else 0
    if _work(best, rates) + setup > 0.9 * _work((dim,), rates):
        return frame
    if rotation is not None:
        # The first axes hold far more variance than the others; mixed, they round with less error.
        rotation = np.hstack([rotation[:, : best[0]] @ random_rotation(best[0], random), rotation[:, best[0] :]])
    return frame.with_levels([0, *best], rotation)
