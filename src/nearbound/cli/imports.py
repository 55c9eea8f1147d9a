"""Spares the command's own process some slow imports. Programs that use the library are never touched."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Imported far more often than used: by our readers, by scikit-learn, and the last two by SciPy.
_SELDOM_USED = ("pyarrow.compute", "scipy.stats", "numpy.f2py", "numpy.testing")


class _StandIn(ModuleType):
    """Imports the real module once something in it is needed. `LazyLoader` would at the next import statement."""

    def __getattr__(self, name: str) -> Any:
        if sys.modules.get(self.__name__) is self:
            sys.modules.pop(self.__name__, None)
        return getattr(import_module(self.__name__), name)


class Frugal:
    """A finder for `sys.meta_path`."""

    def __init__(self) -> None:
        self._waiting = set(_SELDOM_USED)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name == "pandas":  # PyArrow imports it wherever it is installed, and no command uses it
            raise ModuleNotFoundError("the nearbound command does not load pandas", name=name)
        if name not in self._waiting:
            return None
        self._waiting.discard(name)
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        module.__class__ = _StandIn
