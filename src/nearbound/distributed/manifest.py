"""The small file that stands for a sharded index. Its shards are ordinary indexes, in a folder beside it."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from nearbound.files.container import Container, write_container
from nearbound.files.errors import BadFile
from nearbound.files.replacing import replacing
from nearbound.files.saved import restored, stored
from nearbound.index.index import Index

KIND = "ShardedIndex"


def new_folder(path: Path) -> Path:
    """Each build has a folder of its own, so that no search can mix the shards of two."""
    return path.with_name(f"{path.name}.shards-{os.urandom(6).hex()}")


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"{number}.nearbound"


class Manifest(NamedTuple):
    folder: Path
    rows: list[int]  # in each shard
    blank: Index  # no rows, but the settings, notes, width and columns of the whole
    facts: dict[str, Any]  # those of `describe` that depend on the rows

    def write(self, path: Path) -> None:
        blank, arrays = stored(self.blank, "blank.")
        manifest = {"kind": KIND, "folder": self.folder.name, "rows": self.rows, "blank": blank, "facts": self.facts}
        with replacing(path) as file:
            write_container(file, manifest, arrays)

    @classmethod
    def read(cls, container: Container) -> "Manifest":
        entry = container.manifest
        if entry.get("kind") != KIND:
            raise BadFile(f"{container.name} has no shards. Open it with nearbound.load.")
        folder = Path(container.name).resolve().with_name(entry["folder"])
        return cls(folder, entry["rows"], restored(Index, container, entry["blank"], None, "blank."), entry["facts"])


def own_folder(path: Path) -> Path | None:
    """The shards that were built for this path. A copy of the file under another name does not own them."""
    try:
        folder = Manifest.read(Container.open(path)).folder
    except (OSError, ValueError):
        return None
    return folder if folder.name.startswith(f"{path.name}.shards-") else None
