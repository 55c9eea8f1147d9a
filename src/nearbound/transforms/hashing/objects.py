"""The keys of Python's own strings, read where they lie. Any copy of them takes longer than MinHash does.

The kernel holds the GIL and calls only functions of CPython's stable ABI, which check types and bounds themselves.
"""

from typing import Any

import numpy as np
from numba import types

from nearbound.runtime.jit import kernel
from nearbound.runtime.lanes import I8, I32, I64, VOID, Code, Pointer, Value, Variable, emitted
from nearbound.transforms.hashing.keys import chained

_ADDRESS = I8.as_pointer()
_AHEAD = 48  # strings; they lie all over the heap


def _python(code: Code, function: str, returns: Any, address: Value, *others: Any) -> Value:
    """Call a function on the object at an address. An address that it returns comes back as an integer too."""
    result = code.call(function, returns, code.builder.inttoptr(address.ir, _ADDRESS), *others)
    return Value(code, code.builder.ptrtoint(result.ir, I64)) if returns == _ADDRESS else result


def _bytes_at(address: Value) -> Pointer:
    return Pointer(address.code, address.code.builder.inttoptr(address.ir, _ADDRESS), I8)


def _key(data: Pointer, size: Value) -> Value:
    """As `hash_spans` gives it, but nothing past the string's end is touched."""
    words = data.load(16, size.at_most(16)).view(I64)
    short = chained(size, words[0])
    key = Variable((size > 8).choose(chained(short, words[1]), short))  # a branch would often be mispredicted
    with data.code.loop(16, size, 8) as at:
        key.value = chained(key.value, (data + at).load(8, (size - at).at_most(8)).view(I64)[0])
    return key.value


@emitted(types.boolean)
def _hash_items(code: Code, lists: Value, at: Value, starts: Pointer, keys: Pointer) -> Value:
    """`keys` first takes the strings' addresses, so that they can be fetched ahead."""
    state, count, size = code.call("PyGILState_Ensure", I32), keys.shape[0], code.scratch(I64, 1)
    sound = Variable(count >= 0)
    # A loop this short has many lists on their way from memory at once, which takes a third off the whole.
    with code.loop(0, starts.shape[0] - 1) as row, code.when(starts[row + 1] > starts[row]):
        items = _python(code, "PyList_GetItem", _ADDRESS, lists, at + row)
        with code.when(items.differs(0), likely=True):
            _python(code, "PyList_GetItem", _ADDRESS, items, code.constant(0))
    with code.loop(0, starts.shape[0] - 1) as row:
        items, first = _python(code, "PyList_GetItem", _ADDRESS, lists, at + row), starts[row] - starts[0]
        sound.value &= items.differs(0)
        with code.when(sound.value, likely=True), code.loop(0, starts[row + 1] - starts[row]) as place:
            keys[first + place] = item = _python(code, "PyList_GetItem", _ADDRESS, items, place)
            sound.value &= item.differs(0)
    with code.loop(0, count) as place, code.when(sound.value, likely=True):
        upcoming = _bytes_at(keys[(place + _AHEAD).at_most(count - 1)])
        upcoming.prefetch()
        (upcoming + 56).prefetch()
        text = _python(code, "PyUnicode_AsUTF8AndSize", _ADDRESS, keys[place], size)
        sound.value = text.differs(0)
        with code.when(sound.value, likely=True):
            keys[place] = _key(_bytes_at(text), size[0])
    code.call("PyErr_Clear", VOID)
    code.call("PyGILState_Release", VOID, state)
    return sound.value


@kernel
def _hash_lists(lists: int, at: int, starts: Any, keys: Any) -> bool:
    return _hash_items(lists, at, starts, keys)


def hash_strings(lists: list[list], at: int, starts: np.ndarray, keys: np.ndarray) -> bool:
    """Fill `keys` from the lists from `at` on, whose sizes `starts` gives. False if any item is not a valid string."""
    return _hash_lists(id(lists), at, starts, keys)


@emitted(types.boolean)
def _add_sizes(code: Code, lists: Value, starts: Pointer) -> Value:
    state = code.call("PyGILState_Ensure", I32)
    sound = Variable(starts[0].equals(0))
    with code.loop(0, starts.shape[0] - 1) as row, code.when(sound.value, likely=True):
        items = _python(code, "PyList_GetItem", _ADDRESS, lists, row)
        sound.value = items.differs(0)
        with code.when(sound.value, likely=True):
            starts[row + 1] = starts[row] + (size := _python(code, "PyList_Size", I64, items))
            sound.value = size >= 0
    code.call("PyErr_Clear", VOID)
    code.call("PyGILState_Release", VOID, state)
    return sound.value


@kernel
def _measure_lists(lists: int, starts: Any) -> bool:
    return _add_sizes(lists, starts)


def list_starts(lists: list) -> np.ndarray | None:
    """Where each list would start if all were joined, or None if any item is not a list."""
    starts = np.zeros(len(lists) + 1, np.int64)
    return starts if _measure_lists(id(lists), starts) else None
