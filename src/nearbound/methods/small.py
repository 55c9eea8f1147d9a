"""A job so small that Python's share would outweigh it, done in one kernel call that also checks the values.

Where it cannot vouch for them it gives None, and the usual way finds the answer or names the fault.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import types

from nearbound.collectors import sort_line
from nearbound.metrics.base import Metric
from nearbound.metrics.pairs import LANES, Element, each_vector, measure_address, widen_address
from nearbound.runtime.jit import aligned_zeros, frozen, inner, kernel
from nearbound.runtime.lanes import BIT, F64, I64, VOID, Code, Pointer, Value, Variable, emitted
from nearbound.stores.values import Rows, widen

_MOST_ROWS, _MOST_NEIGHBOURS = 2**12, 128
_MOST_TERMS = 3e6  # some 150 µs
_ROOM = 8 * _MOST_ROWS  # for widened queries, and again for their distances
_STRANDS = 16
_ALL_ROWS = frozen(np.arange(_MOST_ROWS, dtype=np.int32))
_BYTE, _INTEGER = np.dtype(np.uint8), np.dtype(np.int64)
_NO_ROWS, _NO_STARTS = np.empty((0, 0), np.int64), np.empty(0, np.int64)
_idle_spaces: list[tuple] = []


@emitted(types.boolean)
def _is_ordinary(code: Code, array: Pointer, count: Value) -> Value:
    """Whether the first float64 values are all zero or far inside every limit."""
    fine = Variable(code.constant(1, BIT, LANES))

    def check(offset: Value, some: Value | None) -> None:
        sizes = abs((array.view(F64) + offset).load(LANES, some))
        fine.value &= (sizes < 1e50) & ((sizes > 1e-50) | sizes.equals(0))

    each_vector(code, count, check)
    return fine.value.mask().equals(2**LANES - 1)


@emitted()
def _measure(code: Code, routine: Value, rows: Pointer, dim: Value, picks: Pointer, more: list) -> None:
    code.call(routine, VOID, rows, dim, dim, picks, *more)


@emitted(types.float64)
def _enough(code: Code, line: Pointer, size: Value, k: Value, least: Pointer) -> Value:
    """A distance that k rows or a few more are within: the k-th smallest among the least of interleaved strands."""
    strands, limit = k + (k >> 1) + (_STRANDS - 1) & -_STRANDS, Variable(code.constant(np.inf, F64, _STRANDS))
    with code.when(size >= 2 * strands):
        with code.loop(0, strands, _STRANDS) as first:
            own = Variable(limit.value)
            with code.loop(0, size // strands) as turn:
                own.value = own.value.at_most((line + turn * strands + first).load(_STRANDS))
            (least + first).store(own.value)
        with code.loop(0, strands, _STRANDS) as first:
            values, within = (least + first).load(_STRANDS), Variable(code.constant(0, I64, _STRANDS))
            with code.loop(0, strands) as other:
                within.value += (values >= least[other]).to(I64)
            limit.value = limit.value.at_most((within.value >= k).choose(values, np.inf))
    return limit.value.fold(Value.at_most)


@emitted()
def _copy(code: Code, source: Pointer, target: Pointer, start: Value, count: Value) -> None:
    with code.loop(0, count) as at:
        target[start + at] = source[at]


@inner
def _gather(line: Any, picks: Any, size: int, limit: float, distances: Any, rows: Any) -> int:
    count = 0
    for place in range(size):
        distances[count], rows[count] = line[place], picks[place]
        count += line[place] <= limit
    sort_line(distances, rows, count)
    return count


@kernel
def _solve(job: Any, queries: Any, rows: Any, picks: Any, space: Any, distances: Any, found: Any, starts: Any) -> bool:
    """Write the k nearest rows; or those within the radius, and their `starts`; or, with neither, every distance."""
    reader, routine, dim, size, unchecked, k, radius = job
    widened, lines, kept_distances, kept_rows = space
    padded_dim, padded_size, done = dim + LANES - 1 & -LANES, size + LANES - 1 & -LANES, 0
    at_once = _ROOM // max(padded_dim, padded_size)
    for first in range(0, len(queries), at_once):
        slots = min(at_once, len(queries) - first)
        for slot in range(slots):
            widen(Rows(queries, dim, reader), first + slot, widened[slot * padded_dim :])
        _measure(routine, rows, dim, picks, (size, widened, slots, padded_dim, lines, padded_size))
        for slot in range(slots):
            line, count = lines[slot * padded_size :], size
            # In any narrower type than float64, a bad value shows as a distance that is not finite.
            if not (_is_ordinary(line, size) and _is_ordinary(widened[slot * padded_dim :], dim)):
                return False
            if len(found):
                limit = _enough(line, size, k, kept_distances) if k else radius
                count = min(_gather(line, picks, size, limit, kept_distances, kept_rows), k or size)
                _copy(kept_rows, found, done, count)
            _copy(kept_distances if len(found) else line, distances, done, count)
            done += count
            if len(starts):
                starts[first + slot + 1] = done
    return _is_ordinary(rows, unchecked)


@cache
def _entry(metric: Metric, query_type: np.dtype, row_type: np.dtype) -> tuple[Callable, int, int, bool, float] | None:
    """The kernel's own entry point, which checks no argument; its routines; and what it must check and may take."""
    if metric.counts_matches or "b" in (query_type.kind, row_type.kind):
        return None
    routines = widen_address(Element(query_type.str)), measure_address(metric, Element(row_type.str))
    rows, picks = types.Array(types.uint8, 2, "C", readonly=True), types.Array(types.int32, 1, "C", readonly=True)
    real, whole = types.float64, types.int64
    job, space = types.Tuple((*[whole] * 6, real)), types.Tuple((*[real[::1]] * 3, whole[::1]))
    entry = _solve.compile((job, rows, rows, picks, space, real[:, ::1], whole[:, ::1], whole[::1]))
    return entry, *routines, row_type == np.float64, _MOST_TERMS / metric.work


def solve(
    queries: np.ndarray, rows: np.ndarray, metric: Metric, k: int = 0, radius: Any = None, picks: Any = None
) -> Any:
    """Each query's k nearest rows and their distances; or its matches within a radius; or the matrix of distances.

    `picks` is a range from 0 or an int32 array of rows that are known to be valid. Types must be native.
    """
    (count, dim), (size, width) = queries.shape, rows.shape
    size = size if picks is None else len(picks)
    terms = count * size * (dim + 24)
    if not 0 < terms <= _MOST_TERMS or size > _MOST_ROWS or dim != width or dim > _MOST_ROWS or k > _MOST_NEIGHBOURS:
        return None
    if not (prepared := _entry(metric, queries.dtype, rows.dtype)) or terms > prepared[4]:
        return None
    call, reader, routine, is_wide, _ = prepared
    try:
        space = _idle_spaces.pop()
    except IndexError:
        space = *aligned_zeros((2, _ROOM), np.float64), np.empty(_MOST_ROWS + 1), np.empty(_MOST_ROWS + 1, np.int64)
    shape = count, k or size
    distances, found = np.empty(shape), np.empty(shape, _INTEGER) if k or radius is not None else _NO_ROWS
    starts = _NO_STARTS if radius is None else np.zeros(count + 1, _INTEGER)
    job = reader, routine, dim, size, size * dim if is_wide and picks is None else 0, k, radius or 0.0
    queries, rows = np.ascontiguousarray(queries).view(_BYTE), np.ascontiguousarray(rows).view(_BYTE)
    picks = picks if type(picks) is np.ndarray else _ALL_ROWS
    is_sound = call(job, queries, rows, picks, space, distances, found, starts)
    _idle_spaces.append(space)
    if not is_sound:
        return None
    if radius is None:
        return (found, distances) if k else distances
    return starts, found.ravel()[: starts[-1]].copy(), distances.ravel()[: starts[-1]].copy()
