"""Opens, changes and writes saved indexes."""

import copy
import gc
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import nearbound
from nearbound.cli.options import Measure
from nearbound.cli.terminal import note
from nearbound.files.container import is_container
from nearbound.files.output import check_writable
from nearbound.metrics import find_metric
from nearbound.runtime.progress import report

SUFFIX = ".nearbound"


def _begins_as_index(path: Path) -> bool:
    with path.open("rb") as file:
        return is_container(file.read(64))


def is_saved(path: Path) -> bool:
    """The usual extension counts too, so that the loader gets to say what is wrong with a damaged index."""
    return path.is_file() and (path.suffix.lower() == SUFFIX or _begins_as_index(path))


def require_agreement(index: nearbound.Index, path: Path, measure: Measure) -> None:
    facts = index.describe()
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
def changing(path: Path, threads: int | None) -> Iterator[nearbound.Index]:
    """The index as the last command left it. No other command changes the file until the block ends."""
    if not _begins_as_index(path):
        nearbound.load(path)  # which says what the file is instead
    check_writable(path)
    with turn(path):
        # Saving would give damaged parts fresh checksums.
        index = nearbound.load(path, threads=threads, verify=True)
        if os.name == "nt":  # Windows cannot replace a file that is mapped
            index = copy.deepcopy(index)
            gc.collect()
        yield index
