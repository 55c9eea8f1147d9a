"""Opens, changes and writes saved indexes."""

import copy
import gc
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import nearbound
from nearbound.cli.options import Columns, Measure
from nearbound.cli.terminal import note
from nearbound.cli.texts import TextInput
from nearbound.files.container import Container, is_container
from nearbound.files.output import check_writable
from nearbound.metrics import find_metric
from nearbound.runtime.progress import report

SUFFIX = ".nearbound"
_OTHER_KINDS = {
    "Recommender": "a recommender, not an index. Use 'nearbound recommend'",
    "Reducer": "a reducer, which holds no rows. Use 'nearbound reduce'",
}


def _begins_as_index(path: Path) -> bool:
    with path.open("rb") as file:
        return is_container(file.read(64))


def is_saved(path: Path) -> bool:
    """The usual extension counts too, so that the loader gets to say what is wrong with a damaged index."""
    return path.is_file() and (path.suffix.lower() == SUFFIX or _begins_as_index(path))


def kind_of(path: Path) -> str | None:
    return Container.open(path).manifest.get("kind")


def open_index(path: Path, threads: int | None = None, verify: bool = False) -> Any:
    """A saved `Index` or `DocumentIndex`."""
    if other := _OTHER_KINDS.get(kind_of(path) or ""):
        raise ValueError(f"{path} is {other}.")
    return nearbound.load(path, threads=threads, verify=verify)


def refuse_columns(path: Path, columns: Columns, text: TextInput | None = None) -> None:
    if columns != Columns() or text not in (None, TextInput()):
        raise ValueError(f"{path} is a saved index, whose columns were chosen when it was built.")


def open_data(path: Path, columns: Columns, text: TextInput | None = None, threads: int | None = None) -> Any:
    """A saved index all of whose rows are to be read."""
    refuse_columns(path, columns, text)
    return open_index(path, threads, verify=True)


def holds_documents(index: Any) -> bool:
    return hasattr(index, "terms")


def id_column(ids: np.ndarray) -> pa.Array:
    return pa.array(ids, pa.large_string() if ids.dtype == object else pa.int64())


def require_agreement(index: nearbound.Index, path: Path, measure: Measure) -> None:
    facts = index.describe()
    for option in ("method", "trees", "split"):
        if getattr(measure, option) not in (None, facts.get(option)):
            raise ValueError(f"{path} was built with another --{option}. To change it, build a new one from the data.")
    name = (measure.metric or facts["metric"]).lower()
    asked = find_metric(name, facts["p"] if measure.p is None and name == facts["metric"] else measure.p)
    if (asked.name, getattr(asked, "p", None)) != (facts["metric"], facts["p"]):
        built = facts["metric"] + (f" with p={facts['p']:g}" if facts["p"] else "")
        raise ValueError(f"{path} was built for the metric {built}. For another, build a new index from the data.")


def check_target(path: Path, *inputs: Path) -> None:
    check_writable(path, inputs)
    if path.exists() and path.stat().st_size and not _begins_as_index(path):
        raise ValueError(f"cannot write {path}: it exists and is not an index. Choose another name, or delete it.")


def turn(path: Path) -> AbstractContextManager[None]:
    from nearbound.files.locking import locked

    return locked(path, lambda: note(f"Waiting for another command to finish changing {path}"))


def save(index: nearbound.Index, path: Path) -> None:
    report(f"Saving {path.name}", 0, 0)
    index.save(path)


@contextmanager
def changing(path: Path, threads: int | None) -> Iterator[Any]:
    """The index as the last command left it. No other command changes the file until the block ends."""
    if not _begins_as_index(path):
        nearbound.load(path)  # which says what the file is instead
    if kind_of(path) == "ShardedIndex":
        raise ValueError(f"{path} is in shards, which are read-only. To change it, build it again.")
    check_writable(path)
    with turn(path):
        # Saving would give damaged parts fresh checksums.
        index = open_index(path, threads, verify=True)
        if os.name == "nt":  # Windows cannot replace a file that is mapped
            index = copy.deepcopy(index)
            gc.collect()
        yield index
