"""Opens saved files."""

import os
from importlib import import_module
from pathlib import Path
from typing import Any

from nearbound.files.container import Container
from nearbound.files.errors import BadFile
from nearbound.files.saved import restored

# Each kind of manifest, and the module and class that read it.
_KINDS = {
    "Index": ("index.index", "Index"),
    "ReducedIndex": ("index.reduced", "ReducedIndex"),
    "DocumentIndex": ("text.documents", "DocumentIndex"),
    "Recommender": ("recommend.recommender", "Recommender"),
    "ShardedIndex": ("distributed.sharded", "ShardedIndex"),
    "Reducer": ("reduce.base", "Reducer"),
}


def load(path: str | os.PathLike, *, threads: int | None = None, verify: bool = False) -> Any:
    """Open a saved `Index`, `DocumentIndex`, `Recommender` or reducer. Changes stay in memory until `save`.

    The file is mapped, so processes share its pages. Each part is checked against its checksum when first
    used, or at once with `verify`.
    """
    return load_container(Container.open(Path(path)), threads, verify)


def load_container(container: Container, threads: int | None, verify: bool) -> Any:
    if (kind := container.manifest.get("kind")) not in _KINDS:
        raise BadFile(f"{container.name} holds a {kind}, which this release cannot open. Upgrade nearbound.")
    if verify:
        container.verify()
    module, name = _KINDS[kind]
    loaded = restored(getattr(import_module(f"nearbound.{module}"), name), container, container.manifest, threads)
    if verify and hasattr(loaded, "verify"):  # it has parts in other files
        loaded.verify()
    return loaded
