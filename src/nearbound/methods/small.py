"""A job so small that Python's share would outweigh it, done in one kernel call that also checks the values.

Where it cannot vouch for them it gives None, and the usual way finds the answer or names the fault.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import types

from nearbound.collectors import Nearest, offer_all, sort_line
from nearbound.metrics.base import Metric
from nearbound.metrics.pairs import LANES, ROWS_AT_ONCE, Element, each_vector, measure_address, widen_address
from nearbound.runtime.jit import frozen, kernel
from nearbound.runtime.lanes import BIT, F64, VOID, Code, Pointer, Value, Variable, emitted
from nearbound.stores.values import Rows, widen

_MOST_ROWS = 2**12
_MOST_TERMS = 4e6  # some 200 µs
_PICKS = frozen(np.arange(_MOST_ROWS, dtype=np.int32))
_BYTE, _INTEGER = np.dtype(np.uint8), np.dtype(np.int64)
_NO_LINES = np.empty((0, 0)), np.empty((0, 0), np.int64), np.empty(0, np.int64)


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
def _measure(code: Code, routine: Value, rows: Pointer, dim: Value, picks: Pointer, queries: Any, out: Pointer) -> None:
    lines = queries, queries.shape[0], queries.shape[1], out, out.shape[1]
    code.call(routine, VOID, rows, dim, dim, picks, rows.shape[0], *lines)


@kernel
def _solve(routines: Any, queries: Any, rows: Any, dim: int, picks: Any, widened: Any, out: Any, best: Any) -> bool:
    reader, routine, wide_rows = routines
    for query in range(len(queries)):
        widen(Rows(queries, dim, reader), query, widened[query])
    _measure(routine, rows, dim, picks, widened, out)
    # In any narrower type, a bad value shows as a distance that is not finite.
    for array, count in ((widened, widened.size), (out, out.size)):
        if not _is_ordinary(array, count):
            return False
    collector = Nearest(*best)
    for query in range(len(collector.counts)):
        offer_all(collector, query, picks, out[query], len(rows))
        sort_line(collector.distances[query], collector.rows[query], collector.rows.shape[1])
    return _is_ordinary(rows, len(rows) * dim * wide_rows)


@cache
def _entry(metric: Metric, query_type: np.dtype, row_type: np.dtype) -> tuple[Callable, tuple, float] | None:
    """The kernel's own entry point, which checks no argument; its routines; and the most terms that it should take."""
    if metric.counts_matches or "b" in (query_type.kind, row_type.kind):
        return None
    routines = widen_address(Element(query_type.str)), measure_address(metric, Element(row_type.str))
    rows, picks = types.Array(types.uint8, 2, "C", readonly=True), types.Array(types.int32, 1, "C", readonly=True)
    floats = types.float64[:, ::1]
    best = types.Tuple((floats, types.int64[:, ::1], types.int64[::1]))
    entry = _solve.compile((types.UniTuple(types.int64, 3), rows, rows, types.int64, picks, floats, floats, best))
    return entry, (*routines, int(row_type == np.float64)), _MOST_TERMS / metric.work


def solve(queries: np.ndarray, rows: np.ndarray, metric: Metric, k: int = 0) -> Any:
    """Each query's k nearest rows and their distances, or without k the matrix of all. Types must be native."""
    (count, dim), (size, width) = queries.shape, rows.shape
    terms = count * size * (dim + 24)
    if not 0 < terms <= _MOST_TERMS or size > _MOST_ROWS or dim != width or dim > _MOST_ROWS:
        return None
    if not (found := _entry(metric, queries.dtype, rows.dtype)) or terms > found[2]:
        return None
    widened, out = (
        np.empty((count, dim + LANES - 1 & -LANES)),
        np.empty((count, size + ROWS_AT_ONCE - 1 & -ROWS_AT_ONCE)),
    )
    best = (np.empty((count, k)), np.empty((count, k), _INTEGER), np.zeros(count, _INTEGER)) if k else _NO_LINES
    queries, rows = np.ascontiguousarray(queries).view(_BYTE), np.ascontiguousarray(rows).view(_BYTE)
    if not found[0](found[1], queries, rows, dim, _PICKS, widened, out, best):
        return None
    if k:
        return best[1], best[0]
    return out[:, :size].copy() if size % ROWS_AT_ONCE else out
