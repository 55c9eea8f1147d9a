"""Searches every shard, and merges their answers into that of one index."""

import os
import pickle
import threading
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

from nearbound.distributed.cluster import connect, import_ray, results, working_nodes
from nearbound.distributed.manifest import Manifest, shard_path
from nearbound.distributed.shard import Shard, open_shard
from nearbound.files.container import Container
from nearbound.index.arrays import as_array
from nearbound.index.ids import as_ids, is_one_id, missing_ids
from nearbound.index.index import state_of
from nearbound.index.lazy import lazy
from nearbound.index.neighbors import Items, Neighbors, drop_own, lines_of
from nearbound.index.searchers import Found, is_steady
from nearbound.index.similar import VALUES_AT_ONCE, recall_of_stored
from nearbound.index.snapshot import merged
from nearbound.index.vectors import checked_recall, whole_number
from nearbound.methods.batches import require_room
from nearbound.methods.matches import Matches
from nearbound.runtime.progress import report
from nearbound.runtime.threads import thread_count

_RETRIES = 3  # of a call whose actor died; a call that kills it every time must end
_PIECE, _MOST_COPIED = 100_000, 2**20  # bytes


def _pieces(call: tuple, copies: int) -> list[Any]:
    """A pickle as arguments. Ray sends those up to _PIECE within the call, which beats storing one for all shards."""
    ray = import_ray()
    whole = ray.cloudpickle.dumps(call, pickle.HIGHEST_PROTOCOL)
    if len(whole) > max(_PIECE, _MOST_COPIED // copies):
        return [ray.put(whole)]
    return [whole[start : start + _PIECE] for start in range(0, len(whole), _PIECE)]


class _MetadataSource(NamedTuple):
    """Lets a result fetch its metadata when that is asked for. Its rows are ids."""

    sharded: "ShardedIndex"

    def metadata_at(self, ids: np.ndarray) -> Any:
        return self.sharded._items(ids, vectors=False).metadata


class ShardedIndex:
    """A read-only index whose shards are served by Ray actors. They start with the first search.

    Its methods are those of `Index`, and so are its exact answers. Every shard answers, or the call raises.

    Args:
        path: The file that `build` wrote. `nearbound.load` opens it too.
        address: A cluster to join. By default RAY_ADDRESS, or else a Ray that is started on this machine.
        threads: For each shard. By default, its share of its node's CPUs.
        timeout: The seconds that a call may wait for the shards, restarts included. By default it waits.
    """

    def __init__(
        self,
        path: str | os.PathLike,
        *,
        address: str | None = None,
        threads: int | None = None,
        timeout: float | None = None,
    ) -> None:
        self._open(Container.open(Path(path)), threads, address, timeout)

    def _open(self, container: Container, threads: int | None, address: str | None, timeout: float | None) -> Self:
        thread_count(threads)
        self._folder, self._rows, self._blank, self._facts = Manifest.read(container)
        self._threads, self._address, self.timeout = threads, address, timeout
        self._actors: list[Any] = []
        self._starting = threading.Lock()
        return self

    @classmethod
    def _read(cls, container: Container, manifest: dict, threads: int | None, prefix: str) -> Self:
        return object.__new__(cls)._open(container, threads, None, None)

    def verify(self) -> None:
        """Read every shard here, and check its checksums."""
        for number, rows in enumerate(self._rows):
            open_shard(shard_path(self._folder, number), rows, verify=True)

    def _start(self) -> list[Any]:
        ray = connect(self._address)
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        nodes = working_nodes() or [(ray.get_runtime_context().get_node_id(), 1)]
        homes = [nodes[number % len(nodes)] for number in range(len(self._rows))]
        # They reserve no CPU: an idle index should not keep another from being opened or built.
        # But Ray puts an actor that reserves nothing at all on a random node, whichever was asked for.
        actor = ray.remote(num_cpus=0, memory=2**20, max_restarts=-1, max_task_retries=_RETRIES)(Shard)
        sharing, blank = Counter(homes), self._blank.get([])
        return [
            actor.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=True)).remote(
                shard_path(self._folder, number), rows, self._threads or max(1, cpus // sharing[node, cpus]), blank
            )
            for number, (rows, (node, cpus)) in enumerate(zip(self._rows, homes, strict=True))
        ]

    def _send(self, call: tuple, shards: Iterable[int] | None) -> list[Any]:
        """Apart from the waiting, whose error would otherwise hold the actors and keep `close` from stopping them."""
        with self._starting:
            actors = self._actors = self._actors or self._start()
        asked = actors if shards is None else [actors[number] for number in shards]
        pieces = _pieces(call, len(asked))
        return [actor.answer.remote(*pieces) for actor in asked]

    def _ask(self, *call: Any, shards: Iterable[int] | None = None) -> list[Any]:
        """Each shard's answer to a call, which is the name of a method of `Shard` and then its arguments."""
        return [*map(pickle.loads, results(self._send(call, shards), self.timeout))]

    def close(self) -> None:
        """Stop the actors, as dropping the index also does. Another search would start them again."""
        with self._starting:
            self._actors = []  # Ray stops an actor once nothing refers to it and its calls have ended

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Searching

    def _options(self, where: Any, only: Any, exclude: Any, recall: float | None, threads: int | None) -> dict:
        only, exclude = (None if ids is None else as_ids(ids, n) for n, ids in (("only", only), ("exclude", exclude)))
        return {"where": where, "only": only, "exclude": exclude, "recall": recall, "threads": threads}

    def _neighbors(self, ids: np.ndarray, distances: np.ndarray) -> Neighbors:
        state = state_of(self._blank)
        source = (_MetadataSource(self), ids.copy()) if state.has_metadata else ()
        return Neighbors(ids, distances, state.settings.metric, *source)

    def _nearest(self, queries: np.ndarray, k: int, options: dict) -> Found:
        """Shards hold consecutive runs of rows, so a tie that goes to the earlier shard goes to the earlier row."""
        return merged([(0, *each) for each in self._ask("search", queries, k, options, is_steady())], k)

    def search(
        self,
        queries: ArrayLike,
        k: int = 10,
        where: Any = None,
        only: Any = None,
        exclude: Any = None,
        recall: float | None = None,
        threads: int | None = None,
    ) -> Neighbors:
        """Find the k closest rows to each query. See `Index.search`."""
        options = self._options(where, only, exclude, recall, threads)
        return self._neighbors(*self._nearest(as_array(queries, "queries"), whole_number(k, "k", 1), options))

    def similar(
        self,
        ids: Any = None,
        k: int = 10,
        where: Any = None,
        only: Any = None,
        exclude: Any = None,
        recall: float | None = None,
        threads: int | None = None,
    ) -> Neighbors:
        """Find the k closest other rows to stored ones, or to all. See `Index.similar`."""
        k = whole_number(k, "k", 1)
        require_room(len(self) * min(k, len(self)) if ids is None else 0)
        recall = state_of(self._blank).settings.recall if recall is None else checked_recall(recall)
        options = self._options(where, only, exclude, recall_of_stored(recall), threads)
        own, step, parts = self.ids if ids is None else as_ids(ids), VALUES_AT_ONCE // self.dim, []
        for start in range(0, max(len(own), 1), step):
            parts.append(self._nearest(self.get(own[start : start + step]).vectors, k + 1, options))
            report("Searching", min(start + step, len(own)), len(own))
        found, distances = drop_own(
            np.concatenate([p[0] for p in parts]), np.concatenate([p[1] for p in parts]), own, k
        )
        return self._neighbors(found[0], distances[0]) if is_one_id(ids) else self._neighbors(found, distances)

    def within(
        self,
        queries: ArrayLike,
        radius: float,
        where: Any = None,
        only: Any = None,
        exclude: Any = None,
        recall: float | None = None,
        threads: int | None = None,
    ) -> Any:
        """Find the rows whose distance is at most `radius`. See `Index.within`."""
        given, options = as_array(queries, "queries"), self._options(where, only, exclude, recall, threads)
        answers = self._ask("within", np.atleast_2d(given), radius, options) if len(given) else []
        parts = [(each.owners(), each.rows, each.distances) for each in answers]
        starts, ids, distances = Matches.gathered(len(np.atleast_2d(given)), parts)
        found = self._neighbors(ids, distances)
        return lines_of(found, starts.tolist()) if given.ndim == 2 else found

    # Looking inside

    @lazy
    def _id_ranges(self) -> list[tuple[int, int]]:
        return self._ask("id_range")

    def _holders(self, ids: np.ndarray) -> list[int] | None:
        """The shards whose range of ids overlaps that of these, if there are any."""
        if ids.dtype.hasobject or self._facts["ids"] != "integers":
            return None
        least, most = int(ids.min()), int(ids.max())
        return [n for n, (first, last) in enumerate(self._id_ranges) if first <= most and least <= last] or None

    def _items(self, ids: np.ndarray, vectors: bool) -> Items:
        if not len(ids):
            return self._blank.get([])
        places, values, tables = zip(*self._ask("get", ids, vectors, shards=self._holders(ids)), strict=True)
        if len(held := np.concatenate(places)) < len(ids):
            raise missing_ids(np.delete(ids, held))
        order, table = np.argsort(held), None
        if tables[0] is not None:
            import pyarrow

            table = pyarrow.concat_tables(tables).take(order)
        return Items(np.concatenate(values)[order] if vectors else np.empty(0), table)

    def get(self, ids: Any) -> Items:
        """The vectors and metadata of these ids, in their order. One id gives a 1-d vector."""
        items = self._items(as_ids(ids), vectors=True)
        return items._replace(vectors=items.vectors[0]) if is_one_id(ids) else items

    @property
    def ids(self) -> np.ndarray:
        """Every id, in stored order."""
        return np.concatenate(self._ask("ids"))

    def __len__(self) -> int:
        return sum(self._rows)

    def __contains__(self, id: Any) -> bool:
        try:
            return is_one_id(id) and bool(self._items(as_ids(id), vectors=False))
        except (KeyError, TypeError):
            return False

    @property
    def dim(self) -> int:
        return self._blank.dim or 0

    @property
    def notes(self) -> dict[str, Any]:
        return self._blank.notes

    def describe(self) -> dict[str, Any]:
        """As `Index.describe`, with the rows in each shard."""
        return {**self._blank.describe(), **self._facts, "rows": len(self), "shards": list(self._rows)}

    def __repr__(self) -> str:
        metric = state_of(self._blank).settings.metric.name
        return f"<nearbound.distributed.ShardedIndex: {len(self):,} x {self.dim}, {metric}, {len(self._rows)} shards>"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("An index in shards is read-only. To change it, build it again.")

    add = upsert = remove = save = _refuse

    def duplicates(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("An index in shards cannot group duplicates. `within` finds those of given rows.")
