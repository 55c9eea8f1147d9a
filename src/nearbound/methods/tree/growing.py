"""Orders points so that every aligned run of 16, 256, 4,096 and so on is a cell of a k-d tree, and boxes the cells."""

from typing import Any, NamedTuple

import numpy as np

from nearbound.runtime.jit import aligned_zeros, frozen, inner, kernel
from nearbound.runtime.threads import run_slices

FAN = 16
_CELL_FOR_A_JOB = 2**13  # points, which stay in cache while they are split down to leaves
_SAMPLED = 12  # points that choose the dimension to split


class Cells(NamedTuple):
    """Child c of a level's node n is node FAN * n + c of the next. An empty place holds NaN, which no limit admits."""

    boxes: np.ndarray  # (nodes, 2 * dim, FAN) float64: the children's least values, and then their greatest
    firsts: np.ndarray  # (levels,) int64: each level's first node, from the root down
    leaves: np.ndarray  # (leaves, dim, FAN) float64
    rows: np.ndarray  # (leaves * FAN,) int32


@inner
def _widest(points: Any, order: Any) -> int:
    best, widest, step = 0, -1.0, max(1, len(order) // _SAMPLED)
    for axis in range(points.shape[1]):
        low = high = points[order[0], axis]
        for place in range(step, len(order), step):
            low, high = min(low, points[order[place], axis]), max(high, points[order[place], axis])
        if high - low > widest:
            best, widest = axis, high - low
    return best


@inner
def _move_forward(keys: Any, order: Any, start: Any, stop: Any, pivot: float) -> Any:
    """Put the keys below the pivot first, with no branch to mispredict, and return where they end."""
    end = np.uint64(start)
    for place in range(np.uint64(start), np.uint64(stop)):
        key, point = keys[place], order[place]
        keys[place], order[place] = keys[end], order[end]
        keys[end], order[end] = key, point
        end += np.uint64(key < pivot)
    return np.int64(end)


@inner
def _select(keys: Any, order: Any, count: int) -> None:
    """Put the `count` smallest keys first."""
    start, stop, dice = np.int64(0), len(keys), 12345
    while start < count < stop:
        dice = dice * 48271 & 0x7FFFFFFF  # no order of the rows should be a bad one
        size = stop - start
        a, b, c = keys[start + (dice * size >> 31)], keys[start + size // 2], keys[stop - 1]
        pivot = max(min(a, b), min(max(a, b), c))
        middle = _move_forward(keys, order, start, stop, pivot)
        if middle == start:  # it is the least, so set all its equals aside
            start = _move_forward(keys, order, start, stop, np.nextafter(pivot, np.inf))
        elif middle <= count:
            start = middle
        else:
            stop = middle


@kernel
def _halve(points: Any, order: Any, keys: Any, size: int, least: int) -> None:
    """Halve each run of `size` places along its widest dimension, and so on until the runs have `least`."""
    while size > least:
        for start in range(0, len(order) - size // 2, size):
            cell, own = order[start : start + size], keys[start : start + size]
            axis = _widest(points, cell)
            for place in range(len(cell)):
                own[place] = points[np.uint32(cell[place]), axis]
            _select(own, cell, size // 2)
        size //= 2


@kernel
def _fill_leaves(points: Any, order: Any, leaves: Any, corners: Any) -> None:
    dim = points.shape[1]
    for leaf in range(len(leaves)):
        count = min(FAN, len(order) - leaf * FAN)
        for axis in range(dim):
            low, high = np.inf, -np.inf
            for lane in range(count):
                value = leaves[leaf, axis, lane] = points[np.uint32(order[leaf * FAN + lane]), axis]
                low, high = min(low, value), max(high, value)
            corners[leaf, axis], corners[leaf, dim + axis] = low, high


def _nodes(corners: np.ndarray) -> np.ndarray:
    padded = np.concatenate([corners, np.full((-len(corners) % FAN, corners.shape[1]), np.nan)])
    return padded.reshape(-1, FAN, corners.shape[1]).transpose(0, 2, 1)


def grow(points: np.ndarray, rows: np.ndarray, threads: int) -> Cells:
    """`points` is (count, dim) float64 and finite, and `rows` names each."""
    count, dim = points.shape
    order, keys, size = np.arange(count, dtype=np.int32), np.empty(count), 1 << (count - 1).bit_length()
    leaves, corners = aligned_zeros((-(-count // FAN), dim, FAN), np.float64), np.empty((-(-count // FAN), 2 * dim))
    leaves[-1], points = np.nan, frozen(points)

    def halve_once(part: slice) -> None:
        _halve(points, order[part], keys[part], size, size // 2)

    def finish(part: slice) -> None:
        own = slice(part.start // FAN, -(-part.stop // FAN))
        _halve(points, order[part], keys[part], size, FAN)
        _fill_leaves(points, order[part], leaves[own], corners[own])

    while size > _CELL_FOR_A_JOB:
        run_slices(halve_once, count, size, threads)
        size //= 2
    run_slices(finish, count, size, threads)
    levels = [_nodes(corners)]
    while len(top := levels[0]) > 1:
        levels.insert(0, _nodes(np.hstack([np.fmin.reduce(top[:, :dim], 2), np.fmax.reduce(top[:, dim:], 2)])))
    firsts = np.cumsum([0, *map(len, levels)])
    boxes = np.concatenate(levels, out=aligned_zeros((firsts[-1], 2 * dim, FAN), np.float64))
    return Cells(*map(frozen, (boxes, firsts[:-1], leaves, rows.take(order))))
