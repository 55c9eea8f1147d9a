"""Spares a search the copies of a row. No bound tells them apart, and ties go to the first, so only k can be wanted."""

from typing import Any

import numpy as np
from numba import types

from nearbound.methods.plain import numbers
from nearbound.metrics.pairs import each_vector
from nearbound.runtime.jit import frozen, kernel
from nearbound.runtime.lanes import I8, I64, Code, Pointer, Value, Variable, emitted
from nearbound.runtime.threads import run_slices
from nearbound.stores.values import Values

_SLOT_BITS = 12
_BYTES_IN_A_CALL = 2**26
_MIXER = 0x9E3779B97F4A7C15


@emitted(types.int64)
def _slot_of(code: Code, row: Pointer) -> Value:
    state = Variable(code.counting(I64, 8))

    def mix(at: Value, some: Value | None) -> None:
        state.value = (state.value ^ (state.value >> 29) ^ (row + at).load(64, some).view(I64)) * _MIXER

    each_vector(code, row.shape[0], mix, 64)
    return (state.value * (code.counting(I64, 8) * 2 + 1)).fold() >> 64 - _SLOT_BITS


@emitted(types.boolean)
def _are_equal(code: Code, first: Pointer, second: Pointer) -> Value:
    changes = Variable(code.constant(0, I8, 64))

    def compare(at: Value, some: Value | None) -> None:
        changes.value |= (first + at).load(64, some) ^ (second + at).load(64, some)

    each_vector(code, first.shape[0], compare, 64)
    return changes.value.differs(0).mask().equals(0)


@kernel
def _mark_wanted(data: Any, rows: Any, k: int, latest: Any, counts: Any, wanted: Any) -> None:
    """A slot remembers the latest row that hashed to it, and how many copies of that came in a rising run."""
    for place in range(len(rows)):
        row = rows[place]
        slot = _slot_of(data[row])
        is_copy = counts[slot] > 0 and latest[slot] < row and _are_equal(data[row], data[latest[slot]])
        latest[slot], counts[slot] = row, counts[slot] + 1 if is_copy else 1
        wanted[place] = counts[slot] <= k


def without_spare_copies(values: Values, rows: range | np.ndarray, k: int) -> np.ndarray:
    """The rows, less most of those that have k earlier copies among them."""
    rows, data, wanted = numbers(rows), values.array.view(np.uint8), np.empty(len(rows), bool)
    values.require_intact(rows)
    table = np.zeros((2, 2**_SLOT_BITS), np.int64)
    size = _BYTES_IN_A_CALL // values.row_bytes
    run_slices(lambda part: _mark_wanted(data, rows[part], k, *table, wanted[part]), len(rows), size, 1)
    return frozen(rows[wanted])
