"""A checksum for each row of values in a mapped file, tested when the row is first read.

A search reads a few scattered rows of a file that may be far larger than memory, so it cannot wait
for a checksum of the whole.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearbound.runtime.jit import frozen, kernel
from nearbound.runtime.lanes import I8, I32, Code, Pointer, Value, Variable, emitted

_MULTIPLIER = 0x9E3779B1 - 2**32


class Seals(NamedTuple):
    sums: np.ndarray  # (rows,) int32; empty for values that never left memory
    tested: np.ndarray  # (rows,) uint8
    broken: np.ndarray  # (1,) uint8: set for good once any row fails

    @classmethod
    def of(cls, sums: np.ndarray) -> "Seals":
        return cls(frozen(sums), np.zeros(len(sums), np.uint8), np.zeros(1, np.uint8))


NO_SEALS = Seals.of(np.empty(0, np.int32))


def _checksum(code: Code, data: Pointer, row: Value) -> Value:
    """Each step is one-to-one, so a change within any one 32-bit word always shows."""
    state, start, size = Variable(code.counting(I32, 16) + 1), data.row(row), data.shape[1]

    def mix(chunk: Value) -> None:
        mixed = state.value ^ chunk.view(I32)
        state.value = ((mixed << 13) | (mixed >> 19)) * _MULTIPLIER

    with code.loop(0, size & -64, 64) as at:
        mix((start + at).load(64))
    last = code.scratch(I8, 64)
    last.store(code.constant(0, I8, 64))
    with code.loop(0, size & 63) as at:
        last[at] = start[(size & -64) + at]
    mix(last.load(64))
    return state.value.fold()


def emit_test(code: Code, seals: Any, data: Pointer, picks: Pointer, count: Value) -> None:
    with code.when(seals.sums.shape[0] > 0), code.loop(0, count) as n, code.when(seals.tested[picks[n]].equals(0)):
        intact = _checksum(code, data, picks[n]).equals(seals.sums[picks[n]])
        seals.tested[picks[n]] = intact.to(I8)
        with code.when(intact ^ 1):
            seals.broken[0] = code.constant(1, I8)


@emitted()
def test_seals(code: Code, seals: Any, data: Pointer, picks: Pointer) -> None:
    emit_test(code, seals, data, picks, picks.shape[0])


@emitted(types.int32)
def _sum(code: Code, data: Pointer, row: Value) -> Value:
    return _checksum(code, data, row)


@kernel
def test_rows(seals: Any, data: Any, picks: Any) -> None:
    test_seals(seals, data, picks)


@kernel
def sum_rows(data: Any, sums: Any) -> None:
    for row in range(len(sums)):
        sums[row] = _sum(data, row)
