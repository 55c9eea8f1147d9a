"""Follows a saved file. A new one takes over only once it is checked whole and has answered a search."""

import logging
import math
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from nearbound.files.container import LONGEST_HEADER, Container
from nearbound.loading import load_container
from nearbound.server.metrics import Metrics
from nearbound.server.served import Served, served

_log = logging.getLogger("nearbound.server")
_SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_TRIES = 0.25, 10


def _mapped(copy: BinaryIO, path: Path) -> Container:
    copy.seek(0)
    return Container.map(copy, str(path))


def _private_copy(path: Path) -> Container:
    """Writing into a mapped file, as `cp` and `scp` do, would change it under a search or end the process.

    The copy has no name, so it goes when its last search does, or with the process however that ends.
    """
    with path.open("rb") as file, tempfile.TemporaryFile() as copy:
        size, folder = os.fstat(file.fileno()).st_size, tempfile.gettempdir()
        if size > (free := shutil.disk_usage(folder).free):
            raise OSError(
                f"A private copy of {path} needs {size:,} bytes, and {folder} has {free:,} free. "
                "Set TMPDIR to a larger folder, or give --no-copy."
            )
        # The header and the size refuse a wrong or half-written file before the rest is copied.
        copy.write(length := file.read(8))
        copy.write(file.read(min(int.from_bytes(length, "little"), LONGEST_HEADER) + 64))
        copy.truncate(size)
        _mapped(copy, path)
        copy.seek(file.tell())
        shutil.copyfileobj(file, copy, 2**22)
        return _mapped(copy, path)


class Reloader:
    """`current` is swapped in one step. A request keeps the one that it started with."""

    def __init__(self, path: Path, threads: int | None, copy: bool, metrics: Metrics) -> None:
        self._path, self._threads, self._copy, self._metrics = path, threads, copy, metrics
        self.problem: str | None = None  # why the file now at the path is not the one being served
        self._seen, self._next_try = self._look(), math.inf
        self.current = self._load()

    def _look(self) -> tuple[int, ...] | None:
        """Polling, unlike notifications, also sees a swapped link and a network file system."""
        try:
            facts = self._path.stat()
        except OSError:
            return None
        return facts.st_dev, facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns

    def _load(self) -> Served:
        container = _private_copy(self._path) if self._copy else Container.open(self._path)
        loaded = served(load_container(container, self._threads, verify=True))
        self._metrics.loaded.set_to_current_time()
        return loaded

    def refresh(self) -> None:
        """Load the file if it has changed. One that changes while it is read is read again on the next call."""
        if (now := self._look()) == self._seen and time.monotonic() < self._next_try:
            return
        self._seen, self._next_try = now, math.inf
        try:
            loaded = self._load()
            self.problem, self.current = None, loaded  # in this order, as dropping the old file takes a while
            _log.info("Loaded the new %s", self._path)
        except Exception as error:
            self.problem = str(error) or type(error).__name__
            _log.warning("Still serving the earlier file: %s", self.problem)
            if now and isinstance(error, OSError | MemoryError):  # the file may be sound, and room may come free
                self._next_try = time.monotonic() + _SECONDS_BETWEEN_TRIES
        self._metrics.reloads.labels("refused" if self.problem else "loaded").inc()

    @contextmanager
    def following(self) -> Iterator[None]:
        stopped = threading.Event()

        def follow() -> None:
            while not stopped.wait(_SECONDS_BETWEEN_LOOKS):
                self.refresh()

        threading.Thread(target=follow, name="nearbound-reload", daemon=True).start()
        try:
            yield
        finally:
            stopped.set()
