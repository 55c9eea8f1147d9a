"""Opens saved files."""

import os
from pathlib import Path

from nearbound.files.container import Container
from nearbound.index.index import Index
from nearbound.index.saving import read_snapshot


def load(path: str | os.PathLike, *, threads: int | None = None, verify: bool = False) -> Index:
    """Open a saved index by mapping it, so that processes share its pages. Changes stay in memory until `save`.

    Each part is checked against its checksum when first used, or at once with `verify`.
    """
    container = Container.open(Path(path))
    if verify:
        container.verify()
    return object.__new__(Index)._open(read_snapshot(container), threads)
