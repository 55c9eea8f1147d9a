"""Narrows float32 to float16, which NumPy does one value at a time."""

from typing import Any

import numpy as np
from numba import types

from nearbound.metrics.pairs import each_vector
from nearbound.runtime.jit import frozen, kernel
from nearbound.runtime.lanes import BIT, I16, I32, Code, Pointer, Value, Variable, emitted

_LANES = 16
_LEAST, _LEAST_NORMAL, _LARGEST = 2.0**-24, 2.0**-14, 65504.0
_DROPPED_BITS, _EXPONENT_GAP = 13, 127 - 15 << 23


@emitted(types.boolean)
def _narrow(code: Code, singles: Pointer, halves: Pointer) -> Value:
    exact = Variable(code.constant(1, BIT, _LANES))

    def narrow(offset: Value, count: Value | None) -> None:
        values = (singles + offset).load(_LANES, count)
        size = abs(values)
        bits, steps = size.view(I32) - _EXPONENT_GAP, size.at_most(_LEAST_NORMAL) * (1 / _LEAST)
        is_normal, fits = size >= _LEAST_NORMAL, (bits & 2**_DROPPED_BITS - 1).equals(0) & (size <= _LARGEST)
        exact.value &= is_normal.choose(fits, steps.rounded().equals(steps))
        half = is_normal.choose(bits >> _DROPPED_BITS, steps.nearest_bits())
        (halves + offset).store((half | values.view(I32) >> 16 & 0x8000).to(I16))

    each_vector(code, singles.shape[0], narrow, _LANES)
    return exact.value.mask().equals(2**_LANES - 1)


@kernel
def _narrow_all(singles: Any, halves: Any) -> bool:
    return _narrow(singles, halves)


def as_halves(singles: np.ndarray) -> np.ndarray | None:
    """The same values as float16, or None if it cannot hold them all exactly."""
    halves = np.empty(singles.size + _LANES, np.float16)
    exact = _narrow_all(frozen(singles.ravel()), halves.view(np.int16))
    return halves[: singles.size].reshape(singles.shape) if exact else None
