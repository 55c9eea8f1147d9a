"""Annoy's nodes as a forest: grows the trees over a set of items, and answers one query at a time."""

import os
import struct
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nearbound.annoy.arguments import as_id, as_int32
from nearbound.annoy.storage import InMemory, OnDisk
from nearbound.files.ann import METRICS, AnnFile, AnnFormat
from nearbound.methods.forest import space as spaces
from nearbound.methods.forest.growing import Nursery, lifts_for
from nearbound.methods.forest.items import BLOCK, ItemSearch, Ruler, measure_pair, search_items
from nearbound.methods.forest.nodes import LANES, Layout, Trees
from nearbound.methods.forest.search import FOUND, Search
from nearbound.methods.forest.space import ByteRows, Points, Space
from nearbound.metrics import find_metric
from nearbound.runtime.jit import aligned_zeros, frozen
from nearbound.runtime.prepared import prepared
from nearbound.stores.values import Rows, Values

_GEOMETRIES = {
    "angular": spaces.DIRECTIONS,
    "euclidean": spaces.EUCLIDEAN,
    "manhattan": spaces.MANHATTAN,
    "dot": spaces.PRODUCTS,
    "hamming": spaces.BITS,
}
_FREE_SEARCHES, _ENCODED_FOR_ONE_FOUND = 10, 32
_put_request = struct.Struct("iii").pack_into


def _layout(format: AnnFormat) -> Layout:
    fields = format.stride, format.children, format.offset, format.vector, format.width, format.leaf
    return Layout(*fields, squares_offset=format.metric == "dot", bits=format.metric == "hamming")


def _space(format: AnnFormat) -> Space:
    return Space.plain(_GEOMETRIES[format.metric], format.dim)


def _rows(format: AnnFormat, items: np.ndarray) -> Rows:
    """Each row runs from an item's vector on into the next node's first fields, which nothing reads."""
    start = items.reshape(-1).view(np.uint8)[4 * format.vector :]
    data = np.lib.stride_tricks.as_strided(
        start, (len(items), 4 * format.stride), (4 * format.stride, 1), writeable=False
    )
    return Values(np.empty((0, format.dim), np.float32)).rows()._replace(data=data)


def _ruler(format: AnnFormat, items: np.ndarray) -> Ruler:
    query = aligned_zeros(format.width + LANES, np.int32)[: format.width]
    block = aligned_zeros((BLOCK + LANES, format.width), np.int32)
    # With a dimension of 1, the share of bits that differ is their count.
    stored, asked = (
        Values(words.view(np.uint64), 1, packed=True) if format.metric == "hamming" else Values(words.view(np.float32))
        for words in (block, query[None])
    )
    measure = stored.measure(find_metric(METRICS[format.metric]), asked, 1, BLOCK)
    words, places = frozen(items.reshape(-1)), np.arange(BLOCK, dtype=np.int32)
    return Ruler(_GEOMETRIES[format.metric], _layout(format), words, measure, query, block, places)


def pair_measurer(format: AnnFormat, items: np.ndarray) -> tuple[memoryview, Callable[[], float]]:
    """For one thread at a time: the place to write two ids, and a call that gives their distance."""
    pair = np.zeros(2, np.int32)
    return pair.data, prepared(measure_pair, (_ruler(format, items), pair))


class _Caller(NamedTuple):
    """One thread's prepared search, and the memory that it reads and writes."""

    call: Callable[[], int]
    request: memoryview
    query: memoryview
    ids: memoryview
    distances: memoryview
    counters: np.ndarray


class ItemForest:
    """Items and their trees, which no longer change. Any number of threads may search them."""

    def __init__(
        self,
        format: AnnFormat,
        items: np.ndarray,
        words: np.ndarray,
        roots: np.ndarray,
        codes: ByteRows | None,
        file: AnnFile | None = None,
    ) -> None:
        """Without `codes`, the first searches make them."""
        self.format, self.items, self.words, self.roots = format, frozen(items), frozen(words), frozen(roots)
        self.codes, self._file, self._space, self._count = codes, file, _space(format), len(items)
        self._idle: list[_Caller] = []
        self._draft: ByteRows | None = None
        self._searches = self._encoded = 0
        self._encoding = {os.getpid(): threading.Lock()}  # a forked child must not inherit a held lock

    @staticmethod
    def _no_codes(format: AnnFormat, count: int, code_bytes: int) -> ByteRows | None:
        """Empty codes where real ones would not help, or would take more than `code_bytes`."""
        if format.metric == "hamming" or not count or count * (spaces.padded(format.dim) + 8) > code_bytes:
            return ByteRows.none(_space(format))
        return None

    @classmethod
    def of_file(cls, file: AnnFile, code_bytes: int, codes: ByteRows | None = None) -> "ItemForest":
        codes = codes or cls._no_codes(file.format, file.count, code_bytes)
        return cls(file.format, file.items, file.nodes[file.count :].reshape(-1), file.roots, codes, file)

    @classmethod
    def grow(
        cls,
        format: AnnFormat,
        items: np.ndarray,
        storage: InMemory | OnDisk,
        wanted: int | None,
        seed: int,
        threads: int,
        code_bytes: int,
    ) -> "ItemForest":
        """With no number of trees `wanted`, there are enough once they have as many nodes as there are items."""
        space, rows = _space(format), _rows(format, items)
        members, lifts = np.flatnonzero(items[:, 0]), np.empty(0, np.float32)
        if format.metric == "angular":
            with np.errstate(over="ignore"):
                items.view(np.float32)[:, 1] = spaces.squared_lengths(space, rows, threads)
        if format.metric == "dot":
            items.view(np.float32)[:, format.offset] = lifts = lifts_for(spaces.squared_lengths(space, rows, threads))
        codes = cls._no_codes(format, len(items), code_bytes) or spaces.encoded(space, rows, members, threads)
        nursery, copies = Nursery(_layout(format), space, rows, members, codes, seed, lifts=lifts), []
        trees = storage.trees_after(items, wanted or 1)

        def keep(words: np.ndarray) -> None:
            trees.append(words)
            copies.append(words[-format.stride :].copy())

        roots = nursery.grow(wanted, threads, keep)
        for root in copies:
            trees.append(root)
        return cls(format, items, trees.finished(), roots, codes)

    def _caller(self) -> _Caller:
        ruler, request = _ruler(self.format, self.items), np.zeros(3, np.int32)
        trees = Trees(ruler.layout, len(self.items), self.roots, self.words)
        queries = Points.of(self._space, ruler.measure.queries)
        search = Search.empty(trees, self.codes or ByteRows.none(self._space), queries, len(self.items) + 1)
        call = prepared(search_items, ItemSearch(search, ruler, request, np.zeros(BLOCK, np.int32)))
        best = search.best.rows[0].data, search.best.distances[0].data
        return _Caller(call, request.data, ruler.query.data.cast("B"), *best, search.counters)

    def nearest(self, item: Any, vector: Any, n: int, search_k: int, with_distances: Any) -> Any:
        """The query is the bytes of a node's `vector` or, if that is None, the item with the user's id `item`."""
        if vector is None and (type(item) is not int or not 0 <= item < self._count):
            item = as_id(item, self._count)
        idle = self._idle
        try:
            caller = idle.pop()
        except IndexError:
            caller = self._caller()
        call, request, query, ids, distances, counters = caller
        try:
            _put_request(request, 0, n, search_k, item)
        except struct.error:
            _put_request(request, 0, as_int32(n), as_int32(search_k), item)
        if vector is not None:
            query[:] = vector
        count = call()
        if count < 0:
            assert self._file is not None
            raise self._file.mismatch("a tree refers to nodes or items that do not exist, or to itself")
        found = (ids[:count].tolist(), distances[:count].tolist()) if with_distances else ids[:count].tolist()
        if self.codes is None:
            self._pay_for_codes(int(counters[FOUND]))
            counters[FOUND] = 0
        idle.append(caller)
        return found

    def _pay_for_codes(self, found: int) -> None:
        """A few searches never pay for codes. Later ones each pay in step with their own work, so that none stalls."""
        self._searches += 1
        if self._searches > _FREE_SEARCHES:
            self.encode(_ENCODED_FOR_ONE_FOUND * found, 1)

    def encode(self, more: int, threads: int) -> None:
        """Make the codes of this many more items, unless another thread is at it."""
        lock, count = self._encoding.setdefault(os.getpid(), threading.Lock()), len(self.items)
        if self.codes is not None or lock.locked():
            return
        with lock:
            rows, stop = _rows(self.format, self.items), min(self._encoded + more, count)
            self._draft = self._draft or spaces.blank_codes(self._space, rows, np.arange(0, count, -(-count // 256)))
            spaces.fill_codes(self._space, rows, self._draft, self._encoded, stop, threads)
            self._encoded = stop
            if stop == count:
                self.codes, self._idle = self._draft.finished(), []
