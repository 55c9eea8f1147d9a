"""The one place that says how code is compiled and cached.

`kernel` is for functions that Python calls, `inner` for those that only kernels call, and `generic`
for an inner function with one body for each NamedTuple class of its first argument. None of them
allocates: callers pass outputs and scratch space in, which spares all reference counting.
"""

import contextlib
import ctypes
import inspect
import math
import os
import pickle
import shutil
import sys
import time
import warnings
from collections.abc import Callable
from functools import cache, cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import caching, ccallback
from numba.extending import overload

from nearbound.runtime.progress import take_time

_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_INNER_OPTIONS = {**_OPTIONS, "no_cpython_wrapper": True, "forceinline": True}
_WITHOUT_KERNELS = {
    *("__pycache__", "cli", "distributed", "files", "index", "integrations", "report", "server", "streaming"),
    *("__main__.py", "loading.py", "plots.py"),
}
_STALE_SECONDS = 7 * 24 * 3600

# Choices made at run time that change the emitted code, and so belong in the cache key.
code_choices: dict[str, str] = {}


@cache
def _source_digest() -> str:
    """Numba misses edits to a callee in another file, so the cache is keyed by every source that a kernel can reach."""
    digest = sha256(repr((numba.config.BOUNDSCHECK, numba.__version__)).encode())
    for folder, inner_folders, names in os.walk(Path(__file__).parent.parent):
        inner_folders[:] = sorted(set(inner_folders) - _WITHOUT_KERNELS)
        for name in sorted(set(names) - _WITHOUT_KERNELS):
            if name.endswith(".py"):
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    digest.update(file.read())
    return "kernels-" + digest.hexdigest()[:16]


@cache
def _announce_compiling() -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print("nearbound: compiling for this processor. Later runs reuse the result.", file=sys.stderr)


@cache
def _warn_uncached() -> None:
    warnings.warn(
        "nearbound found no writable folder for its compiled code, so every process compiles it again. "
        "Set NUMBA_CACHE_DIR to a writable folder.",
        stacklevel=2,
    )


class _KernelCache(caching.FunctionCache):
    """Gives each signature its own index file, so that concurrent cold starts cannot mix up their code."""

    def _index_key(self, signature: Any, codegen: Any) -> tuple:
        key = (str(signature), codegen.magic_tuple(), tuple(sorted(code_choices.items())))
        name = (
            f"{self._impl.filename_base[:40]}-{sha256(repr((self._impl.filename_base, key)).encode()).hexdigest()[:16]}"
        )
        self._cache_file = caching.IndexDataCacheFile(str(self._folder()), name, self._folder().name)
        return key

    def _folder(self) -> Path:
        return Path(self.cache_path, _source_digest())

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba would first load all its typing registries (0.5 s), which finished code does not need, and compile its
        # memory manager, which code that allocates nothing does not call.
        found = None
        try:
            found = self._load_overload(signature, context)
        except OSError:
            pass
        except (EOFError, pickle.UnpicklingError):  # cut short, as by a power failure
            with contextlib.suppress(OSError):
                self._cache_file.flush()
        if found is None:
            take_time()
            _announce_compiling()
        return found

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk costs only the next start
            if not self._folder().exists():
                self._remove_stale_folders()
                self._folder().mkdir(parents=True, exist_ok=True)
            super().save_overload(signature, compiled)

    def _remove_stale_folders(self) -> None:
        for folder in Path(self.cache_path).glob("kernels-*"):
            if time.time() - os.path.getmtime(folder) > _STALE_SECONDS:
                shutil.rmtree(folder, ignore_errors=True)


class _CacheOnDemand:
    """Opening a cache writes a trial file, and a process calls few of the kernels that it imports."""

    def __init__(self, function: Callable) -> None:
        self._function = function

    @cached_property
    def _opened(self) -> Any:
        try:
            return _KernelCache(self._function)
        except RuntimeError:
            _warn_uncached()
            return caching.NullCache()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._opened, name)


def kernel(function: Callable) -> Any:
    """Compile on first use, for calls from Python. It runs without the GIL."""
    compiled = numba.njit(nogil=True, **_OPTIONS)(function)
    compiled._cache = _CacheOnDemand(function)
    # No kernel uses a Numba extension, so the first call need not search every installed package for some.
    compiled._compilation_chain_init_hook = lambda: None
    return compiled


def inner(function: Callable) -> Any:
    """Compile into each kernel that calls it."""
    return numba.njit(**_INNER_OPTIONS)(function)


def generic(stub: Callable) -> Any:
    """Declare an inner function; `@stub.of(SomeTuple)` then gives its body for one class of first argument."""
    bodies: dict[type, Callable] = {}

    def choose(first: Any, *_: Any) -> Callable | None:
        return bodies.get(first.instance_class)

    def of(*classes: type) -> Callable[[Callable], None]:
        return lambda body: bodies.update(dict.fromkeys(classes, body))

    choose.__signature__ = inspect.signature(stub)  # type: ignore[attr-defined]
    overload(stub, jit_options=_INNER_OPTIONS, strict=False)(choose)
    stub.of = of  # type: ignore[attr-defined]
    return stub


_routines: list[Any] = []  # an address is valid only while its owner lives


def routine_address(name: str, signature: Any, function: Callable) -> int:
    """Compile `function` as a C function and return its address. `name` must identify its code.

    Large kernels call these small routines through their addresses, and so compile once for all
    metrics and element types.
    """
    function.__qualname__ = "".join(letter if letter.isalnum() else "_" for letter in name)
    options = {"_nrt": False, "error_model": "numpy", "no_cpython_wrapper": True}
    routine = ccallback.CFunc(function, (signature.args, signature.return_type), locals={}, options=options)
    routine._cache = _CacheOnDemand(function)
    routine.compile()
    _routines.append(routine)
    return routine.address


def frozen(array: np.ndarray) -> np.ndarray:
    """A read-only view. Inputs always go to kernels this way, since each writability compiles separately."""
    view = array.view()
    view.setflags(write=False)
    return view


def thawed(array: np.ndarray) -> np.ndarray:
    """A writable view of a frozen array that nothing else uses."""
    view = array.view()
    view.flags.writeable = True
    return view


def aligned_zeros(shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector load straddles two."""
    count = shape if isinstance(shape, int) else math.prod(shape)
    raw = np.zeros(count * np.dtype(dtype).itemsize + 64, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % 64
    return np.ndarray(shape, dtype, raw, start)
