"""Chooses a rotation and levels for the codes, by counting the work that they would cost on a sample."""

import itertools

import numpy as np

from nearbound.runtime.instructions import GROUP
from nearbound.stores.encoded import VECTOR
from nearbound.stores.product_frame import ProductFrame
from nearbound.stores.values import Values
from nearbound.transforms.linear import principal_axes, random_rotation

_MOST_ROTATED_DIMS = 1600  # past this, finding the axes takes seconds that Ctrl-C cannot cut short
_TRIAL_QUERIES = 48
_SHARES = (1 / 16, 1 / 10, 1 / 8, 1 / 6, 1 / 5, 1 / 4, 1 / 3, 2 / 5, 1 / 2, 3 / 5, 2 / 3, 3 / 4, 5 / 6)
# Work on one group for one query, in dimensions scored by a full tile.
_TILE_OVERHEAD, _HIT_OVERHEAD, _HIT_RATE = 24, 120, 3.0
ROTATION_WORK = 4  # a float32 multiply-add, in byte multiply-adds


def _hit_rates(frame: ProductFrame, queries: np.ndarray, rows: np.ndarray, edges: list[int], rank: int) -> dict:
    """For each edge, the share of groups that a level ending there would not rule out."""
    bias = 0 if frame.products else np.einsum("ij,ij->i", rows, rows) / 2
    limits = np.partition(bias - queries @ rows.T, rank, axis=1)[:, rank, None]
    costs, rates = bias - limits, {}
    for start, stop in itertools.pairwise([0, *edges]):
        costs = costs - queries[:, start:stop] @ rows[:, start:stop].T
        a, b = (_slacks(part, stop) for part in (queries, rows))
        rates[stop] = (costs <= np.outer(a, b)).reshape(-1, GROUP).any(axis=1).mean()
    return rates


def _slacks(rows: np.ndarray, edge: int) -> np.ndarray:
    head, rest = rows[:, :edge], rows[:, edge:]
    return np.sqrt(0.02 * np.einsum("ij,ij->i", head, head) + np.einsum("ij,ij->i", rest, rest))


def _work(edges: tuple[int, ...], rates: dict) -> float:
    later = (rates[a] * (_HIT_OVERHEAD + _HIT_RATE * (b - a)) for a, b in itertools.pairwise(edges))
    return edges[0] + _TILE_OVERHEAD + sum(later)


def choose_levels(frame: ProductFrame, values: Values, queries: float, random: np.random.Generator) -> ProductFrame:
    """The frame, with the rotation and levels that make `queries` searches cheapest, if any beat one level."""
    count, dim = len(values), values.dim
    rotates = dim <= _MOST_ROTATED_DIMS and count >= 8 * dim and queries > 2 * ROTATION_WORK * dim
    if dim < 3 * VECTOR or count < 4096 or queries < 8000 and not rotates:
        return frame
    # A row's best of 1/25 of the rows is about as good as its 25th best of all: the limit in the middle of a scan.
    size = min(max(count // 25, 2048), 2**23 // dim) & -GROUP
    picked = values.array[np.sort(random.choice(count, size + _TRIAL_QUERIES, replace=False))]
    is_query = random.permutation(len(picked)) < _TRIAL_QUERIES
    trial, rows, rotation = frame.place(picked[is_query], as_queries=True), frame.place(picked[~is_query]), None
    if rotates:
        fitted = frame.place(values.array[:: max(1, count // min(16 * dim, 2**23 // dim))])
        lengths = np.linalg.norm(fitted, axis=1, keepdims=True)
        rotation = principal_axes(fitted / np.maximum(lengths, 2))  # outliers do not get to choose the axes
        trial, rows = trial @ rotation.astype(np.float32), rows @ rotation.astype(np.float32)
    edges = sorted({round(dim * share / VECTOR) * VECTOR for share in _SHARES} & set(range(VECTOR, dim - VECTOR + 1)))
    rates = _hit_rates(frame, trial, rows, edges, 25 * size // count)
    # Each level costs 8 bytes a row, and all of the codes stay within 30% of float32 rows.
    most_cuts = max(1, min(3, int(0.2 * dim - 16) // 8))
    options = [(*cuts, dim) for n in range(1, most_cuts + 1) for cuts in itertools.combinations(edges, n)]
    best = min(options, key=lambda option: _work(option, rates) * 1.02 ** len(option))
    setup = ROTATION_WORK * dim * dim * (1 / queries + 1 / count) if rotates else 0
    if _work(best, rates) + setup > 0.9 * _work((dim,), rates):
        return frame
    if rotation is not None:
        # The first axes hold far more variance than the others; mixed, they round with less error.
        rotation = np.hstack([rotation[:, : best[0]] @ random_rotation(best[0], random), rotation[:, best[0] :]])
    return frame.with_levels([0, *best], rotation)
