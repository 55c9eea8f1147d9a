"""Saving and pickling for every object that lives in one of our files."""

import io
import os
from pathlib import Path
from typing import Any, Self

import numpy as np

Stored = tuple[dict[str, Any], dict[str, np.ndarray]]  # a manifest that JSON can hold, and named arrays


class Saved:
    """A subclass gives `_stored` and `_restore`. One such object holds another by giving its arrays a prefix."""

    _threads: int | None = None

    def _stored(self, prefix: str = "") -> Stored:
        """The manifest's "kind" tells `nearbound.load` the class. Every array's name starts with `prefix`."""
        raise NotImplementedError

    def _restore(self, container: Any, manifest: dict, threads: int | None, prefix: str = "") -> Self:
        """Fill a blank instance, and return it. An array must be verified before it is trusted."""
        raise NotImplementedError

    @classmethod
    def _read(cls, container: Any, manifest: dict, threads: int | None, prefix: str = "") -> Self:
        return object.__new__(cls)._restore(container, manifest, threads, prefix)

    def save(self, path: str | os.PathLike) -> None:
        """Write one file, atomically, for `nearbound.load`. Removed rows are left out."""
        from nearbound.files.container import write_container
        from nearbound.files.replacing import replacing

        with replacing(Path(path)) as file:
            write_container(file, *self._stored())

    def __getstate__(self) -> Any:
        from nearbound.files.container import write_container

        write_container(file := io.BytesIO(), *self._stored())
        return file.getvalue(), self._threads

    def __setstate__(self, saved: Any) -> None:
        from nearbound.files.container import Container
        from nearbound.runtime.jit import aligned_zeros, frozen

        data = aligned_zeros(len(saved[0]), np.uint8)
        data[:] = np.frombuffer(saved[0], np.uint8)
        container = Container(frozen(data), f"The pickled {type(self).__name__}")
        self._restore(container, container.manifest, saved[1])


def stored(saved: Saved, prefix: str) -> Stored:
    """For an object that holds another."""
    return saved._stored(prefix)


def restored(kind: Any, container: Any, manifest: dict, threads: int | None, prefix: str = "") -> Any:
    return kind._read(container, manifest, threads, prefix)
