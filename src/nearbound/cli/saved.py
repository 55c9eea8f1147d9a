"""Opens, changes and writes saved indexes."""

import copy
import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import nearbound
from nearbound.cli.options import Columns, Measure
from nearbound.cli.terminal import note
from nearbound.cli.texts import TextInput
from nearbound.files.container import Container, is_container
from nearbound.files.errors import BadFile
from nearbound.files.ids import as_kind, as_stored
from nearbound.files.output import check_writable
from nearbound.files.wording import counted
from nearbound.metrics import find_metric
from nearbound.runtime.progress import report

SUFFIX = ".nearbound"
_AN_INDEX = "an index"
_KINDS: dict[str | None, str] = {"Recommender": "a recommender", "Reducer": "a reducer"}  # all others are indexes
_ADVICE = {
    "Recommender": "not an index. Use 'nearbound recommend'",
    "Reducer": "which holds no rows. Apply it with 'nearbound reduce FILE --using'",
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
    if (kind := kind_of(path)) in _ADVICE:
        raise ValueError(f"{path} is {_KINDS[kind]}, {_ADVICE[kind]}.")
    return nearbound.load(path, threads=threads, verify=verify)


def refuse_columns(path: Path, columns: Columns, text: TextInput | None = None) -> None:
    if columns != Columns() or text not in (None, TextInput()):
        raise ValueError(f"{path} is a saved index, whose columns were chosen when it was built.")


def open_data(path: Path, columns: Columns, text: TextInput | None = None, threads: int | None = None) -> Any:
    """A saved index all of whose rows are to be read."""
    refuse_columns(path, columns, text)
    return open_index(path, threads, verify=True)


def open_rows(path: Path, columns: Columns, text: TextInput | None = None, threads: int | None = None) -> Any:
    """The same, for work that needs some rows."""
    if not len(index := open_data(path, columns, text, threads)):
        raise ValueError(f"{path} has no rows.")
    return index


def holds_documents(index: Any) -> bool:
    return hasattr(index, "terms")


def id_column(ids: np.ndarray) -> pa.Array:
    return pa.array(ids, pa.large_string() if ids.dtype == object else pa.int64())


def keys_of(index: Any, typed: Sequence[str]) -> np.ndarray:
    """The index's ids that a user means by these."""
    ids, kind = pa.array(typed, pa.large_string()), index.describe()["ids"]
    if kind == "strings" and not all(map(str.isascii, typed)):
        ids = as_stored(ids, id_column(index.ids))
    return as_kind(ids, kind)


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


def check_target(path: Path, *inputs: Path, kind: str = "Index") -> None:
    """Only a file of the same `kind` is replaced, or one that is empty or a damaged one of ours."""
    check_writable(path, inputs)
    if not (path.exists() and path.stat().st_size):
        return
    what = _KINDS.get(kind, _AN_INDEX)
    with suppress(BadFile):
        if not _begins_as_index(path) or _KINDS.get(kind_of(path), _AN_INDEX) != what:
            raise ValueError(f"cannot write {path}: it exists and is not {what}. Choose another name, or delete it.")


def turn(path: Path) -> AbstractContextManager[None]:
    from nearbound.files.locking import locked

    return locked(path, lambda: note(f"Waiting for another command to finish changing {path}"))


@contextmanager
def taking_over(path: Path) -> Iterator[None]:
    """The turn to put a new index at a path, which is checked again because a build can take long."""
    with turn(path):
        check_target(path)
        yield


def save(index: nearbound.Index, path: Path) -> None:
    report(f"Saving {path.name}", 0, 0)
    index.save(path)


def written(rows: int, path: Path) -> str:
    """What to say once a new index is saved. Ask before."""
    replaced = ", in place of the earlier one" if path.exists() and path.stat().st_size else ""
    return f"Wrote an index of {counted(rows)} to {path}{replaced}"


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
