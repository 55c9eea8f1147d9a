"""Chooses a rotation and levels for the codes, by counting the work that they would cost on a sample."""

import itertools
from typing import Any

import numpy as np

from nearbound.runtime.blas import one_blas_thread
from nearbound.runtime.instructions import GROUP
from nearbound.runtime.threads import run_jobs, run_slices
from nearbound.stores.encoded import VECTOR
from nearbound.stores.product_frame import ProductFrame
from nearbound.stores.values import Values
from nearbound.transforms.linear import random_rotation, spectrum

_MOST_ROTATED_DIMS = 1600  # past this, finding the axes takes seconds that Ctrl-C cannot cut short
_TRIAL_QUERIES = 48
_ROWS_IN_A_JOB = 1024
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
    excess, rates = _costs(frame, np.zeros_like(queries[0]), rows) - limits[:, None], {}
    wholes, heads = [_squares(part) for part in (queries, rows)], [0, 0]
    for start, stop in itertools.pairwise([0, *edges]):
        excess -= queries[:, start:stop] @ rows[:, start:stop].T
        heads = [head + _squares(part[:, start:stop]) for head, part in zip(heads, (queries, rows), strict=True)]
        slacks = [np.sqrt(whole - 0.98 * head) for whole, head in zip(wholes, heads, strict=True)]
        rates[stop] = np.packbits(excess <= np.outer(*slacks)).view(np.uint16).astype(bool).mean()  # 16 to a group
    return rates


def _work(edges: tuple[int, ...], rates: dict) -> float:
    later = (rates[a] * (_HIT_OVERHEAD + _HIT_RATE * (b - a)) for a, b in itertools.pairwise(edges))
    return edges[0] + _TILE_OVERHEAD + sum(later)


def _principal_axes(frame: ProductFrame, values: Values, threads: int) -> np.ndarray:
    """(dim, dim) float64 orthonormal columns, by falling variance."""
    picks = np.arange(0, len(values), max(1, len(values) // min(16 * values.dim, 2**23 // values.dim)))

    def scatter(part: slice) -> np.ndarray:
        rows = frame.place(values.array, picks[part])
        rows /= np.sqrt(_squares(rows).clip(4))[:, None]  # outliers do not get to choose the axes
        return rows.T @ rows

    first, *others = run_slices(scatter, len(picks), max(_ROWS_IN_A_JOB, 2 * values.dim), threads)
    return spectrum(sum(others, first))[1]


def _trial(
    frame: ProductFrame, values: Values, order: np.ndarray, rotation: Any, random: np.random.Generator, threads: int
) -> dict:
    """The hit rate of each likely edge, for some stored rows as queries of some groups."""
    count, dim = len(values), values.dim
    groups = random.choice(count // GROUP, min(max(count // 25, 4096), 2**22 // dim) // GROUP, replace=False)
    rows = frame.place(values.array, order[groups[:, None] * GROUP + np.arange(GROUP)].ravel())
    places = random.integers(0, count, _TRIAL_QUERIES)
    queries = frame.place(values.array, order[places], as_queries=True)

    def nearby(n: int) -> float:
        around = frame.place(values.array, order[max(0, places[n] - 256) : places[n] + 256])
        return np.partition(_costs(frame, queries[n], around), 3)[3]

    # A query's limit is about its third best among the rows stored around it or, in no useful order, a sample's best.
    sampled = np.sort(_costs(frame, queries, rows), axis=1)[:, 1 + 25 * len(rows) // count]
    limits = np.minimum(run_jobs(nearby, len(places), threads), sampled)
    if rotation is not None:
        axes = rotation.astype(np.float32)
        queries = queries @ axes
        run_slices(lambda part: np.copyto(rows[part], rows[part] @ axes), len(rows), _ROWS_IN_A_JOB, threads)
    edges = sorted({round(dim * share / VECTOR) * VECTOR for share in _SHARES} & set(range(VECTOR, dim - VECTOR + 1)))
    return _hit_rates(frame, queries, rows, edges, limits)


def _cheapest_edges(rates: dict, values: Values, queries: float, rotates: bool) -> tuple[int, ...]:
    """Where the levels end, or nothing if one level is about as good."""
    dim = values.dim
    # Each level costs 8 bytes a row, and the codes and values together stay within 130% of float32 rows.
    most_cuts = max(1, min(3, int((4.2 - min(values.array.itemsize, 4)) * dim - 17) // 8))
    options = [(*cuts, dim) for n in range(1, most_cuts + 1) for cuts in itertools.combinations(rates, n)]
    best = min(options, key=lambda option: _work(option, rates) * 1.02 ** len(option))
    setup = ROTATION_WORK * dim * dim * (1 / queries + 1 / len(values)) if rotates else 0
    return () if _work(best, rates) + setup > 0.9 * _work((dim,), rates) else best


def choose_levels(
    frame: ProductFrame, values: Values, order: np.ndarray, queries: float, random: np.random.Generator, threads: int
) -> ProductFrame:
    """The frame, with the rotation and levels that make `queries` searches cheapest, if any beat one level.

    `order` lists the rows as they will be stored.
    """
    count, dim = len(values), values.dim
    rotates = dim <= _MOST_ROTATED_DIMS and count >= 8 * dim and queries > 3 * ROTATION_WORK * dim
    if dim < 3 * VECTOR or (queries < 8000 and not rotates):
        return frame
    with one_blas_thread():
        rotation = _principal_axes(frame, values, threads) if rotates else None
        edges = _cheapest_edges(_trial(frame, values, order, rotation, random, threads), values, queries, rotates)
        if edges and rotation is not None:
            # The first axes hold far more variance than the others; mixed, they round with less error.
            rotation = np.hstack([rotation[:, : edges[0]] @ random_rotation(edges[0], random), rotation[:, edges[0] :]])
    return frame.with_levels([0, *edges], rotation) if edges else frame
