"""Reads a Python list of floats straight from CPython's objects, which is most of the cost of `add_item`.

`struct.pack`, the fastest way that Python offers, takes several times as long. It remains the way for any other
sequence or element, and for an interpreter whose objects are laid out otherwise, as a free-threaded one's are.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numba import types

from nearbound.files.ann import AnnFormat
from nearbound.runtime.jit import kernel
from nearbound.runtime.lanes import I64, Code, Pointer, Value, emitted

_TYPE, _LENGTH, _VALUE, _ITEMS = 8, 16, 16, 24  # byte offsets in an object, a list, a float and a list
_LAID_OUT_SO = (sys.byteorder, list.__basicsize__, float.__basicsize__) == ("little", 40, 24)


@emitted(types.int64)
def _word_at(code: Code, address: Value) -> Value:
    return Pointer(code, code.builder.inttoptr(address.ir, I64.as_pointer()), I64)[0]


@kernel
def _read(plan: Any, address: int, out: Any, start: int) -> bool:
    dim, as_bits, float_type = plan[0], plan[1], plan[2]
    zero, false, one, true = plan[3], plan[4], plan[5], plan[6]
    if _word_at(address + _LENGTH) != dim:
        return False
    items, bits = _word_at(address + _ITEMS), 0
    for place in range(dim):
        item = _word_at(items + 8 * place)
        is_bit = (item == zero) | (item == false) | (item == one) | (item == true)
        if _word_at(item + _TYPE) != float_type and not is_bit:
            return False
    for place in range(dim):
        item = _word_at(items + 8 * place)
        if _word_at(item + _TYPE) == float_type:
            value = np.float32(np.int64(_word_at(item + _VALUE)).view(np.float64))
        else:
            value = np.float32((item == one) | (item == true))
        if as_bits:
            bits = (bits if place & 7 else 0) | int(value > 0.5) << (place & 7)
            out[np.uint64(start + place // 8)] = bits
        else:
            for byte in range(4):
                out[np.uint64(start + 4 * place + byte)] = np.float32(value).view(np.int32) >> 8 * byte
    return True


@cache
def _entry_point() -> Callable[..., bool]:
    _read.targetoptions["nogil"] = False  # with the GIL, no other thread can change the list or free its items
    return _read.compile((types.int64[::1], types.int64, types.Buffer(types.uint8, 1, "C"), types.int64))


def list_reader(format: AnnFormat) -> Callable[[int, Any, int], bool]:
    """`read(id(a_list), out, start)` writes a node's vector at out[start], or nothing if it returns False."""
    if not _LAID_OUT_SO:
        return lambda *_: False
    # Lists of bits hold these four integers, of which CPython has one object each.
    plan = np.array([format.dim, format.metric == "hamming", *map(id, (float, 0, False, 1, True))])
    return partial(_entry_point(), plan)
