"""Builds an index in shards, with a Ray task for each."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nearbound.distributed import parts, repeats
from nearbound.distributed.cluster import connect, results, working_nodes
from nearbound.distributed.manifest import Manifest, new_folder, own_folder, shard_path
from nearbound.distributed.sharded import ShardedIndex
from nearbound.files.locking import locked
from nearbound.files.output import check_writable
from nearbound.files.streams import Stream
from nearbound.index.changes import new_ids
from nearbound.index.index import Index, index_of, state_of, threads_of
from nearbound.index.vectors import require_valid, whole_number
from nearbound.loading import load
from nearbound.runtime.progress import report, reporting
from nearbound.streaming.budget import DEFAULT_MEMORY, memory_size
from nearbound.streaming.building import build_batches, chosen, opened
from nearbound.streaming.writing import Batch

_USUAL_ROWS, _MOST_SHARDS = 50_000_000, 1024


def _build_shard(
    empty: Index, part: parts.Part, firsts: list[int], number: int, folder: Path, memory: int, place: Callable
) -> list[Any]:
    """What the shard holds, and then its buckets of keys."""

    def require_folder(*_: Any) -> None:
        """A failed build removes it, which stops the other tasks. A forced `ray.cancel` can abort the driver."""
        if not folder.is_dir():
            raise ValueError(f"{folder.parent} is not on storage that every node shares, under that same path.")

    require_folder()
    first, keys, path = firsts[number], [np.empty(0, np.uint64)], shard_path(folder, number)

    def numbered() -> Iterator[Batch]:
        row = first
        for batch in part():
            require_valid(batch.values, "vectors", state_of(empty).settings.metric, row)  # to name its row in the whole
            if batch.ids is not None:
                keys.append(repeats.keys_of(batch.ids))
            yield batch if batch.ids is not None else batch._replace(ids=np.arange(row, row + len(batch.values)))
            row += len(batch.values)

    with reporting(require_folder):
        build_batches(empty, numbered(), firsts[number + 1] - first, path, memory, lambda row: place(first + row))
    index, keyed = load(path), np.concatenate(keys)
    return [(index.describe(), index.get([]), len(keyed)), *repeats.dealt(keyed, first, len(firsts) - 1)]


def _awaited(ray: Any, references: list[Any], stage: str) -> list[Any]:
    """Stops at the first failure, without waiting for the others."""
    waiting = references
    while waiting:
        report(stage, len(references) - len(waiting), len(references))
        done, waiting = ray.wait(waiting, timeout=0.5)
        results(done)
    return results(references)


def _joined(empty: Index, summaries: list[tuple], folder: Path) -> Manifest:
    facts = [facts for facts, *_ in summaries]
    if len({(each["ids"], bool(given)) for each, _, given in summaries}) > 1:
        raise TypeError("ids must be all integers or all strings, and given for all rows or for none.")
    for _, nothing, _ in summaries:  # which refuses another width, and joins the columns
        empty.add(nothing.vectors, metadata=nothing.metadata)
    whole: dict = {
        name: list(dict.fromkeys(n for each in facts for n in each[name])) for name in ("built", "stored_as")
    }
    whole |= {"ids": facts[0]["ids"], "bytes": sum(each["bytes"] for each in facts)}
    return Manifest(folder, [each["rows"] for each in facts], empty, whole)


def _build_all(ray: Any, empty: Index, rows: parts.Rows, shards: int | None, folder: Path, memory: int) -> Manifest:
    nodes = [cpus for _, cpus in working_nodes()] or [1]  # a cluster that scales up may have none yet
    count = min(rows.count, shards or max(len(nodes), -(-rows.count // _USUAL_ROWS)))
    firsts = [rows.count * number // count for number in range(count + 1)]
    threads = threads_of(empty) or max(1, min(nodes) // -(-count // len(nodes)))
    empty = index_of(state_of(empty), threads)
    task = ray.remote(_build_shard).options(
        num_cpus=min(threads, max(nodes)), num_returns=1 + count, scheduling_strategy="SPREAD"
    )
    place, each = ray.put(rows.place), enumerate(rows.parts(firsts))
    outputs = [task.remote(empty, part, firsts, number, folder, memory, place) for number, part in each]
    summaries, *buckets = map(list, zip(*outputs, strict=True))
    manifest = _joined(empty, _awaited(ray, summaries, "Building shards"), folder)
    check = ray.remote(repeats.first_repeat)
    found = _awaited(ray, [check.remote(folder, firsts, *shares) for shares in buckets], "Checking ids")
    if any(found):
        row, earlier, id = min(filter(None, found))
        raise ValueError(f"The id {id!r} is given twice, for {rows.place(earlier)} and {rows.place(row)}.")
    return manifest


def build_shards(
    empty: Index,
    rows: parts.Rows,
    path: Path,
    shards: int | None,
    memory: int,
    address: str | None,
    renaming: AbstractContextManager | None = None,
) -> None:
    """Write `rows` with the settings and notes of `empty`. `renaming` surrounds the last step."""
    if not rows.count:
        raise ValueError("A build needs at least one row.")
    if shards is not None and whole_number(shards, "shards", 1) > _MOST_SHARDS:
        raise ValueError(f"shards must be at most {_MOST_SHARDS:,}, not {shards:,}.")
    path, ray = path.resolve(), connect(address)
    (folder := new_folder(path)).mkdir()
    try:
        manifest = _build_all(ray, empty, rows, shards, folder, memory)
        with renaming or locked(path, lambda: None):
            earlier = own_folder(path)
            manifest.write(path)
    except BaseException:
        if own_folder(path) != folder:
            _remove(folder)
        raise
    if earlier:
        _remove(earlier)


def _remove(folder: Path) -> None:
    """Renaming comes first, so that a task that has not stopped yet can put nothing more in it."""
    with suppress(OSError):
        shutil.rmtree(folder.rename(folder.with_name(f"{folder.name}.removed")))


def build(
    source: Any,
    path: str | os.PathLike,
    shards: int | None = None,
    *,
    address: str | None = None,
    memory: int | str = DEFAULT_MEMORY,
    metric: str = "cosine",
    ids: Any = None,
    metadata: Any = None,
    recall: float = 1.0,
    method: str = "auto",
    dtype: DTypeLike | None = None,
    threads: int | None = None,
    seed: int = 0,
    p: float | None = None,
    trees: int | None = None,
    split: str | None = None,
    columns: str | Sequence[str] = (),
    id_column: str | None = None,
    exclude: str | Sequence[str] = (),
) -> ShardedIndex:
    """Build an index in shards on Ray, and open it. `path` keeps its old contents until all shards are whole.

    Args:
        source: Files or folders as for `nearbound.build`, a Ray Data dataset, or a matrix.
        path: A small file to write. The shards go in a folder beside it, which every node must reach.
        shards: How many. By default one for each node, or more if one would pass 50 million rows.
        address: A cluster to join. By default RAY_ADDRESS, or else a Ray that is started on this machine.
        memory: The most that the build of each shard takes.
        ids: For a matrix, as is `metadata`. Files and datasets have their own.
        columns: Those that make the vector. A dataset needs them, and its ids need `id_column`.
        threads: For each shard. By default, its share of a node's CPUs.

    The other arguments are those of `nearbound.build`.
    """
    empty = Index(None, metric, None, None, recall, method, dtype, threads, seed, p=p, trees=trees, split=split)
    choice, path, memory = chosen(columns, id_column, exclude), Path(path), memory_size(memory)
    check_writable(path)
    given = source if hasattr(source, "split_at_indices") else opened(source, path, choice, absolute=True)
    if isinstance(given, np.ndarray):
        rows = parts.of_matrix(given, None if ids is None else new_ids(state_of(empty), ids, len(given)), metadata)
    elif ids is not None or metadata is not None:
        raise ValueError("ids and metadata go with a matrix. Files and datasets give them as columns.")
    elif isinstance(given, Stream):
        rows = parts.of_files(given, memory)
    else:
        connect(address)
        rows = parts.of_dataset(given, choice.columns, id_column, choice.exclude)
    build_shards(empty, rows, path, shards, memory, address)
    return ShardedIndex(path, address=address, threads=threads)
