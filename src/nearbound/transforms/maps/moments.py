"""The mean and the scatter matrix of rows, in one pass and in constant memory."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from nearbound.runtime.jit import aligned_zeros, frozen, kernel
from nearbound.runtime.lanes import F32, Code, Pointer, Value, emitted
from nearbound.runtime.progress import report
from nearbound.runtime.threads import checkpoint, run_jobs, run_slices
from nearbound.transforms.linear import PANEL
from nearbound.transforms.maps.ahead import Ahead
from nearbound.transforms.maps.base import VALUES_AT_ONCE, as_floats, float_type, is_sparse, require_finite, zero_padded
from nearbound.transforms.maps.shorts import NORM, TILE, VECTOR, tile_sums, tile_vectors

_BLOCK = 256  # rows that share a scale for each column; a value is then rounded to 1/2000 of its column's spread
_SHARE = 32 * _BLOCK  # the most rows of one job, which sums them in float32
_SAFE = 1e-12, 1e12  # spreads whose squares and sums stay far inside float32
_WIDEST_SHARED = 1024  # columns; wider products are left to BLAS's own threads

Sums = tuple[np.ndarray, np.ndarray]  # of the centred rows, and of their outer products


@emitted()
def _round_block(code: Code, rows: Pointer, centre: Pointer, space: Pointer, panels: Pointer, sums: Pointer) -> None:
    """Round the centred rows into panels, two rows to a word, and leave each column's step in space[0]."""
    count, dim = rows.shape
    steps, scales = space.row(0), space.row(1)

    def centred(row: Value, at: Value) -> Value:
        return (rows.row(row) + at).load(PANEL, dim - at) - (centre + at).load(PANEL)

    with code.loop(0, dim, PANEL) as at:
        (steps + at).store(code.constant(0, F32, PANEL))
        (scales + at).store(code.constant(0, F32, PANEL))
    with code.loop(0, count) as row, code.loop(0, dim, PANEL) as at:
        value = centred(row, at)
        (steps + at).store((steps + at).load(PANEL) + value * value)
        (scales + at).store((scales + at).load(PANEL) + value)
    with code.loop(0, dim, PANEL) as at:
        (sums + at).store((sums + at).load(PANEL) + (scales + at).load(PANEL))
        step = (steps + at).load(PANEL).sqrt() / NORM
        (steps + at).store(step)
        (scales + at).store((step > 0).choose(1 / step, 0))
    with code.loop(0, count, 2) as row, code.loop(0, dim, PANEL) as at:
        scale, paired = (scales + at).load(PANEL), (row + 1 < count).to(F32)
        low, high = centred(row, at) * scale, centred((row + 1).at_most(count - 1), at) * scale * paired
        (panels + at * panels.shape[1] + row * (PANEL // 2)).store(
            (low.nearest_bits() & 0xFFFF) | (high.nearest_bits() << 16)
        )


@emitted()
def _add_products(code: Code, panels: Pointer, count: Value, upcoming: Pointer, steps: Pointer, out: Pointer) -> None:
    """Add to the upper triangle of the scatter matrix, which `out` holds as panels."""
    lanes, dim, ahead = tile_vectors() * VECTOR, upcoming.shape[1], Ahead(upcoming, 24)

    def start(array: Pointer, column: Value) -> Pointer:
        return array + (column & -PANEL) * array.shape[1] + (column & (PANEL - 1))

    with code.loop(0, dim, lanes) as edge, code.loop(0, (edge + lanes).at_most(dim), TILE) as first:
        column, left = (first & -VECTOR).at_least(edge), start(panels, first)
        needed = ((edge + lanes).at_most(dim) - column + (VECTOR - 1)) // VECTOR  # fewer by the diagonal and the end
        for vectors in range(1, tile_vectors() + 1):
            with code.when(needed.equals(vectors)):
                right, pairs = start(panels, column), (count + 1) // 2
                tile = tile_sums(lambda n, step: left[step * PANEL + n], right, pairs, vectors, ahead)
                for (n, at), sums in tile.items():
                    place = start(out, column) + (first + n) * PANEL + at
                    scale = (steps + column + at).load(VECTOR) * steps[first + n]
                    place.store(place.load(VECTOR) + sums.to(F32) * scale)


@kernel
def _accumulate(rows: Any, centre: Any, space: Any, panels: Any, sums: Any, out: Any) -> None:
    for first in range(0, len(rows), _BLOCK):
        block = rows[first : first + _BLOCK]
        _round_block(block, centre, space, panels, sums)
        _add_products(panels, len(block), rows[first + len(block) : first + 2 * _BLOCK], space[0], out)


def _unit_rows(rows: Any) -> np.ndarray:
    rows = as_floats(rows)
    with np.errstate(all="ignore"):  # this may be another thread than the caller's
        norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        for odd in np.flatnonzero(~((norms > _SAFE[0]) & (norms < _SAFE[1]))):
            norms[odd] = math.hypot(*rows[odd].tolist()) or 1
        return frozen(rows / norms[:, None])


def _in_order(job: Callable[[int, int], Sums], shape: tuple[int, int], threads: int) -> Iterator[Sums]:
    """The sums of each share of the rows. The shares are fixed, so the number of threads changes nothing."""
    count, dim = shape
    share = min(_SHARE, max(_SHARE // 4, -(-count // (4 * _BLOCK)) * _BLOCK))
    firsts, wave = range(0, count, share), max(threads, 2**23 // (dim + PANEL) ** 2)
    for done in range(0, len(firsts), wave):
        report("Fitting", done, len(firsts))
        some = firsts[done : done + wave]
        yield from run_jobs(lambda n: job(some[n], min(count, some[n] + share)), len(some), threads)  # noqa: B023


def _sums_by_kernel(rows: Any, read: Callable, centre: np.ndarray, threads: int) -> Sums:
    dim, wide = len(centre), len(centre) + PANEL - 1 & -PANEL
    padded, step = zero_padded(centre.astype(np.float32), PANEL), _BLOCK * max(1, 2**24 // dim**2)

    def job(first: int, stop: int) -> Sums:
        space, sums = aligned_zeros((2, wide), np.float32), aligned_zeros(wide, np.float32)
        panels = aligned_zeros((wide // PANEL, _BLOCK // 2, PANEL), np.int32)
        out = aligned_zeros((wide // PANEL, wide, PANEL), np.float32)
        for start in range(first, stop, step):
            checkpoint()
            _accumulate(read(rows[start : min(stop, start + step)]), padded, space, panels, sums, out)
        return sums, out

    total, products = np.zeros(wide), np.zeros((wide // PANEL, wide, PANEL))
    for sums, out in _in_order(job, rows.shape, threads):
        total += sums
        for panel in range(len(out)):
            products[panel, : (panel + 1) * PANEL] += out[panel, : (panel + 1) * PANEL]
    upper = np.triu(np.hstack(list(products))[:dim, :dim])
    return total[:dim], upper + np.triu(upper, 1).T


def _sums_in_float64(rows: Any, read: Callable, centre: np.ndarray, threads: int) -> Sums:
    dim, step = len(centre), max(2048, 2**16 // len(centre))

    def job(first: int, stop: int) -> Sums:
        sums, out = np.zeros(dim), np.zeros((dim, dim))
        for start in range(first, stop, step):
            checkpoint()
            with np.errstate(all="ignore"):  # bad values show in the result
                centred = read(rows[start : min(stop, start + step)]) - centre
                sums += np.ones(len(centred)) @ centred
                out += centred.T @ centred
        return sums, out

    total, products = np.zeros(dim), np.zeros((dim, dim))
    for sums, out in _in_order(job, rows.shape, threads):
        total += sums
        products += out
    return total, products


def mean_of(rows: Any, threads: int = 1) -> np.ndarray:
    """The float64 mean row. A constant column of dense rows gives exactly its value."""
    if is_sparse(rows):
        return np.bincount(rows.indices, rows.data, rows.shape[1]) / rows.shape[0]
    first = rows[0].astype(np.float64)
    if float_type(rows.dtype) == np.float32:  # such values sum in float64 without rounding a constant
        first[:] = 0

    def total(part: slice) -> np.ndarray:
        return (rows[part] - first if first.any() else rows[part]).sum(axis=0, dtype=np.float64)

    return first + sum(run_slices(total, len(rows), VALUES_AT_ONCE // rows.shape[1], threads)) / len(rows)


@dataclass(frozen=True)
class Moments:
    count: int
    mean: np.ndarray  # (dim,) float64
    scatter: np.ndarray  # (dim, dim) float64: the sum of the centred rows' outer products
    rounded: bool = False  # which adds some 2e-8 of each column's variance to the variance along any axis

    @classmethod
    def of(cls, rows: Any, threads: int, unit: bool = False, most_exact: float = math.inf) -> "Moments":
        """Over `most_exact` rows of float32 or narrower values are multiplied as 16-bit integers, others in float64.

        With `unit`, each row is first scaled to length 1.
        """
        count, dim = rows.shape
        with np.errstate(all="ignore"):  # bad values show in the result
            read = _unit_rows if unit else as_floats
            centre, sums = mean_of(read(rows[:: -(-count // 256)])), None
            if float_type(rows.dtype) == np.float32 and count > most_exact:
                centre = centre.astype(np.float32).astype(np.float64)
                sums = _sums_by_kernel(rows, read, centre, threads)
                spreads = np.sqrt(sums[1].diagonal() / count)
                if not _SAFE[0] < spreads.max() < _SAFE[1]:
                    sums = None
            rounded = sums is not None
            if sums is None:
                sums = _sums_in_float64(rows, read, centre, threads if dim <= _WIDEST_SHARED else 1)
            shift = sums[0] / count
            scatter = sums[1] - count * np.outer(shift, shift)
        if not np.isfinite(scatter).all():
            require_finite(rows, "X")
            raise ValueError("The values of X are so large that their squares overflow. Scale them down.")
        return cls(count, centre + shift, scatter, rounded)

    def __add__(self, other: "Moments") -> "Moments":
        count, gap = self.count + other.count, other.mean - self.mean
        between = np.outer(gap, gap) * (self.count * other.count / count)
        mean, scatter = self.mean + gap * (other.count / count), self.scatter + other.scatter + between
        return Moments(count, mean, scatter, self.rounded or other.rounded)
