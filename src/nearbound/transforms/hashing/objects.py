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
def _hash_items(code: Code, lists: Value, starts: Pointer, keys: Pointer) -> Value:
    """`keys` first takes the strings' addresses, so that they can be fetched ahead."""
    state, count, size = code.call("PyGILState_Ensure", I32), keys.shape[0], code.scratch(I64, 1)
    sound = Variable(count >= 0)
    with code.loop(0, starts.shape[0] - 1) as row:
        items, first = _python(code, "PyList_GetItem", _ADDRESS, lists, row), starts[row] - starts[0]
        with code.loop(0, starts[row + 1] - starts[row]) as place:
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
def _hash_lists(lists: int, starts: Any, keys: Any) -> bool:
    return _hash_items(lists, starts, keys)


def hash_strings(lists: list[list], starts: np.ndarray, keys: np.ndarray) -> bool:
    """Fill `keys` from lists whose sizes `starts` gives. Returns False if any item is not a valid string."""
    return len(lists) == len(starts) - 1 and _hash_lists(id(lists), starts, keys)
