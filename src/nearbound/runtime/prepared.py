"""Calls with their argument unpacked in advance.

Numba spends microseconds unpacking nested tuples of arrays on every call, which is as long as a
whole approximate search takes. Here the unpacked form is kept in memory and only its address is passed.
"""

from collections.abc import Callable
from functools import partial
from hashlib import sha256
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from nearbound.runtime.jit import kernel

_ROOM = 8192  # bytes for an unpacked argument
_entry_points: dict[tuple[Any, int], Callable[[int], Any]] = {}


@intrinsic
def _store(_: Any, address: Any, state: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        assert context.get_abi_sizeof(arguments[1].type) <= _ROOM
        builder.store(arguments[1], builder.inttoptr(arguments[0], arguments[1].type.as_pointer()))
        return context.get_constant(types.int64, int(sha256(str(state).encode()).hexdigest()[:15], 16))

    return types.int64(address, state), generate


@kernel
def _unpack_into(address: int, state: Any) -> int:
    """Returns a number for the state's type, which the dispatcher finds a hundred times as fast as `numba.typeof`."""
    return _store(address, state)


def _entry_point(function: Any, kind: Any) -> Callable[[int], Any]:
    @intrinsic
    def load(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.load(builder.inttoptr(arguments[0], context.get_value_type(kind).as_pointer()))

        return kind(address), generate

    def call(address: int) -> Any:
        return function(load(address))

    call.__qualname__ = f"{function.__name__}_{sha256(f'{function.__module__} {kind}'.encode()).hexdigest()[:16]}"
    return kernel(call).compile((types.int64,))


def prepared(function: Any, state: tuple) -> Callable[[], Any]:
    """A fast equivalent of `lambda: function(state)`, for an inner function."""
    memory = np.empty(_ROOM // 8, np.int64)
    key = function, _unpack_into(address := memory.ctypes.data, state)
    if key not in _entry_points:
        _entry_points[key] = _entry_point(function, numba.typeof(state))
    call = partial(_entry_points[key], address)
    call.keeps_alive = memory, state  # type: ignore[attr-defined]
    return call
