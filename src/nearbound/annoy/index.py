"""Annoy's interface, and the way from its files to an `Index`."""

import os
import sys
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from nearbound.annoy.arguments import as_id, as_int32, as_path, vector_packer
from nearbound.annoy.forest import ItemForest, pair_measurer
from nearbound.annoy.lists import list_reader
from nearbound.annoy.storage import InMemory, OnDisk, write_words
from nearbound.files.ann import METRICS, AnnFile, AnnFormat
from nearbound.files.replacing import replacing
from nearbound.methods.forest.items import NO_ITEM
from nearbound.runtime.threads import MAX_THREADS, thread_count

if TYPE_CHECKING:
    from nearbound.index.index import Index

_DEFAULT_SEED = 1234567890987654321
_CAN_CUT_MAPPED_FILES = os.name != "nt"
_UNSAID: Any = object()


def _format(f: Any, metric: Any) -> AnnFormat:
    dim = as_int32(f)
    if not isinstance(metric, str):
        raise TypeError(f"metric must be a str, not {type(metric).__name__}.")
    if metric not in METRICS:
        raise ValueError(f"No such metric as {metric!r}. Choose one of: {', '.join(METRICS)}.")
    if dim < 1:
        raise ValueError(f"f is the length of the vectors, so it must be at least 1, not {dim}.")
    return AnnFormat(dim, metric)


def _as_index(format: AnnFormat, ids: np.ndarray, vectors: np.ndarray, options: dict[str, Any]) -> "Index":
    from nearbound.index.index import Index

    return Index(vectors, METRICS[format.metric], ids, **options)


def read_index(path: str | os.PathLike, f: int, metric: str, **options: Any) -> "Index":
    """An `Index` of the items in an .ann file, under their own ids.

    Args:
        f: The dimension that the file was built with.
        metric: Annoy's name for the metric that it was built with. "angular" becomes "cosine".
        options: Those of `Index`, such as `recall` and `metadata`. By default it is exact.
    """
    format = _format(f, metric)
    return _as_index(format, *AnnFile.open(path, format).vectors(), options)


class AnnoyIndex:
    """Replaces `annoy.AnnoyIndex`, and reads and writes its files. docs/annoy.md lists the differences.

    Args:
        f: The length of the vectors.
        metric: "angular", "euclidean", "manhattan", "hamming" or "dot".

    >>> index = AnnoyIndex(2, "euclidean")
    >>> for item, vector in enumerate([[0, 0], [3, 4], [1, 0]]):
    ...     index.add_item(item, vector)
    >>> index.build(10)
    True
    >>> index.get_nns_by_vector([0, 0], 3, include_distances=True)
    ([0, 2, 1], [0.0, 1.0, 5.0])
    """

    max_code_bytes = 2**30
    """The most memory to spend on byte codes, which speed up builds and searches. They change no search."""

    _turn: Any

    def __new__(cls, *arguments: Any, **options: Any) -> "AnnoyIndex":
        index = super().__new__(cls)
        index._turn = threading.RLock()  # Annoy has this from the GIL
        return index

    def __init__(self, f: int, metric: str = _UNSAID) -> None:
        if metric is _UNSAID:
            warnings.warn(
                "The default argument for metric will be removed in future version of Annoy. "
                "Please pass metric='angular' explicitly.",
                FutureWarning,
                stacklevel=2,
            )
        self._format = _format(f, "angular" if metric is _UNSAID else metric)
        self._packed, self._read_list = vector_packer(self._format), list_reader(self._format)
        self._stride = self._format.stride
        self._node_bytes, self._vector_at = 4 * self._stride, 4 * self._format.vector
        self._has_bits = self._format.metric == "hamming"
        self._verbose = self._built = False
        self._clear()

    def _clear(self) -> None:
        self._forest: ItemForest | None = None
        self._storage: InMemory | OnDisk = InMemory(self._format)
        self._seed, self._loaded, self._count = _DEFAULT_SEED, False, 0
        self._hold(np.zeros((0, self._stride), np.int32), 0)

    def _hold(self, nodes: np.ndarray, room: int) -> None:
        """`room` is how many of the nodes `add_item` may write to unchecked."""
        self._nodes, self._room, self._words = nodes, room, nodes.reshape(-1).data
        self._bytes = nodes.reshape(-1).view(np.uint8).data
        self._floats = nodes.view(np.float32)[:, self._format.vector :]
        self._measurers: list[tuple[memoryview, Callable[[], float]]] = []  # of these nodes, and not in use

    def __reduce__(self) -> NoReturn:
        raise TypeError("cannot pickle an AnnoyIndex. Save it and load the file, or pickle to_index().")

    @property
    def f(self) -> int:
        return self._format.dim

    def _tell(self, news: str) -> None:
        if self._verbose:
            print(news, file=sys.stderr)

    # Building

    def add_item(self, i: int, vector: Any) -> None:
        """Store a vector under the id i, in place of any earlier one. Memory is taken for all ids up to i."""
        if type(i) is not int or not 0 <= i < 2**31:
            i = as_id(i)
        start = i * self._node_bytes + self._vector_at
        with self._turn:
            if not (i < self._room and type(vector) is list and self._read_list(id(vector), self._bytes, start)):
                data = self._packed(vector)
                if i >= self._room:
                    self._make_room(i + 1)
                self._bytes[start : start + len(data)] = data
            self._words[i * self._stride] = 1
            if i >= self._count:
                self._count = i + 1

    def _make_room(self, count: int) -> None:
        if self._loaded:
            raise Exception("You can't add an item to a loaded index")
        if self._forest is not None:
            raise Exception("You can't add an item to a built index. Call unbuild() first, and build() again after.")
        self._move_items(count)

    def _move_items(self, room: int) -> None:
        nodes = self._storage.resized(self._nodes[: self._count], room)
        self._hold(nodes, len(nodes))

    def build(self, n_trees: int, n_jobs: int = -1) -> bool:
        """Build `n_trees` trees, or with -1 about as much again as the items. They do not depend on `n_jobs`."""
        trees, jobs = as_int32(n_trees), as_int32(n_jobs)
        if trees < -1 or jobs < -1:
            raise ValueError(f"n_trees and n_jobs must be -1 or more, not {trees} and {jobs}.")
        with self._turn:
            if self._loaded or self._built:
                raise Exception(f"You can't build a {'loaded' if self._loaded else 'built'} index")
            wanted = 0 if not jobs else None if trees == -1 else trees
            threads = thread_count(min(jobs, MAX_THREADS) if jobs > 0 else None)
            if isinstance(self._storage, OnDisk):
                if not _CAN_CUT_MAPPED_FILES:
                    self._hold(self._nodes[:0].copy(), 0)
                self._hold(self._storage.cut_to(self._count), 0)
            self._room, items = 0, self._nodes[: self._count]
            forest = ItemForest.grow(
                self._format, items, self._storage, wanted, self._seed, threads, self.max_code_bytes
            )
            self._forest, self._built = forest, True
            self._tell(f"built {len(forest.roots)} trees; has {len(items) + len(forest.words) // self._stride} nodes")
        return True

    def unbuild(self) -> bool:
        """Drop the trees and keep the items, so that more can be added."""
        with self._turn:
            if self._loaded:
                raise Exception("You can't unbuild a loaded index")
            if self._forest is not None:  # other threads may still be searching the old nodes
                self._move_items(self._count)
            self._forest, self._built = None, False
        return True

    def on_disk_build(self, fn: str | os.PathLike) -> bool:
        """Keep the items and trees in this file, which is an index once `build` returns. Call it before adding."""
        path = as_path(fn)
        with self._turn:
            if self._count or self._forest is not None:
                raise Exception("Call on_disk_build before adding items, building or loading.")
            self._storage, self._room = OnDisk(self._format, path), 0
        return True

    def set_seed(self, seed: int, /) -> None:
        """Seed later builds."""
        self._seed = as_int32(seed) % 2**64

    def verbose(self, flag: int, /) -> bool:
        """Report builds and loads on stderr."""
        self._verbose = bool(as_int32(flag))
        return True

    # Files

    def save(self, fn: str | os.PathLike, prefault: bool = False) -> bool:
        """Write an .ann file, whole or not at all, and then load it."""
        path = as_path(fn)
        with self._turn:
            forest = self._forest
            if forest is None:
                raise OSError("You can't save an index that hasn't been built")
            if not len(forest.roots):
                raise OSError("You can't save an index with no trees, as no reader could open the file.")
            if isinstance(self._storage, OnDisk) and self._storage.is_at(path):
                return True
            with replacing(Path(path)) as file:
                write_words(file, (forest.items, forest.words))
                written = os.fstat(file.fileno())
            if isinstance(self._storage, InMemory):
                saved = AnnFile.open(path, self._format, bool(prefault))
                codes = forest.codes if os.path.samestat(saved.facts, written) else None  # another save may have raced
                self._adopt(ItemForest.of_file(saved, self.max_code_bytes, codes))
        return True

    def load(self, fn: str | os.PathLike, prefault: bool = False) -> bool:
        """Map an .ann file in place of the present contents. `prefault` reads it all and makes its codes now."""
        forest = ItemForest.of_file(AnnFile.open(as_path(fn), self._format, bool(prefault)), self.max_code_bytes)
        if prefault:
            forest.encode(len(forest.items), thread_count(None))
        with self._turn:
            self._adopt(forest)
        return True

    def _adopt(self, forest: ItemForest) -> None:
        self._hold(forest.items, 0)
        self._forest, self._count, self._storage = forest, len(forest.items), InMemory(self._format)
        self._loaded = self._built = True
        self._tell(f"found {len(forest.roots)} roots with degree {self._count}")

    def unload(self) -> bool:
        """Drop the items and the trees. As in Annoy, a new `build` needs an `unbuild` first."""
        with self._turn:
            self._clear()
            self._tell("unloaded")
        return True

    def to_index(self, **options: Any) -> "Index":
        """An `Index` of these items; see `read_index`."""
        with self._turn:
            items = self._nodes[: self._count]
            ids = np.flatnonzero(items[:, 0] == 1)
            return _as_index(self._format, ids, self._format.values(items[ids]), options)

    # Searching

    @staticmethod
    def _nothing(n: Any, search_k: Any, include_distances: Any) -> Any:
        as_int32(n), as_int32(search_k)
        return ([], []) if include_distances else []

    def get_nns_by_vector(self, vector: Any, n: int, search_k: int = -1, include_distances: bool = False) -> Any:
        """Up to n ids, nearest first, among the first `search_k` that the trees give: n for each tree by default.

        With `include_distances`, a tuple of that list and one of distances.
        """
        forest, data = self._forest, self._packed(vector)
        if forest is None:
            return self._nothing(n, search_k, include_distances)
        return forest.nearest(NO_ITEM, data, n, search_k, include_distances)

    def get_nns_by_item(self, i: int, n: int, search_k: int = -1, include_distances: bool = False) -> Any:
        """Like `get_nns_by_vector`, with the vector of item i, which is not left out."""
        if (forest := self._forest) is None:
            as_id(i, self._count)
            return self._nothing(n, search_k, include_distances)
        return forest.nearest(i, None, n, search_k, include_distances)

    def get_item_vector(self, i: int, /) -> list[float]:
        if type(i) is not int or not 0 <= i < self._count:
            i = as_id(i, self._count)
        if not self._has_bits:
            return self._floats[i].tolist()
        return self._format.values(self._nodes[i]).astype(float).tolist()

    def get_distance(self, i: int, j: int, /) -> float:
        count, idle = self._count, self._measurers
        if type(i) is not int or type(j) is not int or not (0 <= i < count and 0 <= j < count):
            i, j = as_id(i, count), as_id(j, count)
        try:
            pair, measure = measurer = idle.pop()
        except IndexError:
            pair, measure = measurer = pair_measurer(self._format, self._nodes)
        pair[0], pair[1] = i, j
        distance = measure()
        idle.append(measurer)
        return distance

    def get_n_items(self) -> int:
        """The largest id plus one."""
        return self._count

    def get_n_trees(self) -> int:
        return 0 if (forest := self._forest) is None else len(forest.roots)
