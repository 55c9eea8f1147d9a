"""Searches a model's indexes: for similar items, and for each user's best items among those not in their own list."""

from collections.abc import Iterator
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from nearbound.collectors import Nearest
from nearbound.index.index import Index, state_of
from nearbound.index.lazy import lazy
from nearbound.index.neighbors import Neighbors, drop_own
from nearbound.index.searchers import restricted
from nearbound.index.snapshot import Snapshot
from nearbound.index.vectors import whole_number
from nearbound.methods.batches import Found, prepare_one, require_room
from nearbound.methods.plain import PlainScan
from nearbound.methods.scan import Scan
from nearbound.recommend.interactions import Lists
from nearbound.recommend.kernels.unseen import keep_unhidden, mark_hidden, scan_unhidden
from nearbound.runtime.jit import frozen
from nearbound.runtime.progress import reporting
from nearbound.runtime.threads import run_slices, thread_count
from nearbound.stores.values import Values

_MASKS_AT_ONCE = 2**20
_SCORES_AT_ONCE = 2**16
_MOST_PREPARED = 16  # values of k


class Allowed(NamedTuple):
    """The filters of `Index.search`."""

    where: Any = None
    only: Any = None
    exclude: Any = None

    def is_all(self) -> bool:
        return self.where is None and self.only is None and self.exclude is None


class Alike:
    """Finds similar items, among the `preferred` ones while the filters leave more than k of those."""

    def __init__(self, index: Index, preferred: np.ndarray | None) -> None:
        self._index, self._state, self._preferred = index, state_of(index), preferred
        self._whole = self._state.segments[0].whole
        self._searcher = self._whole if preferred is None else restricted(self._whole, preferred)

    @lazy
    def _vectors(self) -> np.ndarray:
        return self._state.segments[0].values[:].array

    def similar(self, rows: np.ndarray | int, k: int, allowed: Allowed, threads: int | None) -> Neighbors:
        state, k, searcher = self._state, whole_number(k, "k", 1), self._searcher
        if not allowed.is_all():
            allowed = Allowed(*(list(given) if isinstance(given, Iterator) else given for given in allowed))
            searcher = self._preferred is not None and restricted(
                self._whole, state.allowed(*allowed) & self._preferred
            )
        is_enough = searcher and searcher.count > k
        if is_enough and isinstance(rows, int) and (found := searcher.one(self._vectors[rows], k + 1, 1.0, threads)):
            others = slice(1, None) if found[0][0] == rows else np.flatnonzero(found[0] != rows)[:k]
            return state.neighbors(found[0][others], found[1][others])
        own, line = (np.array([rows]), 0) if isinstance(rows, int) else (rows, slice(None))
        if not is_enough or self._preferred is None:
            return self._index.similar(state.ids_at(own)[line], k, *allowed)
        nearest, distances = searcher.nearest(state.values_at(own), k + 1, 1.0, thread_count(threads))
        nearest, distances = drop_own(nearest, distances, own, k)
        return state.neighbors(nearest[line], distances[line])


class _LoneSearch:
    """A prepared scan with its own copy of the rows' biases, where a NaN hides a row. One thread uses it at a time."""

    def __init__(self, scan: Scan, places: np.ndarray, k: int, threads: int) -> None:
        self._places, self._usual, self._biases = places, scan.codes.biases, scan.codes.biases.copy()
        own = Scan(scan.plain, scan.codes._replace(biases=frozen(self._biases)), scan.bound, scan.lists)
        self._search: Any = prepare_one(own, scan.values, k, threads)

    def __call__(self, taste: np.ndarray, seen: np.ndarray) -> Found | None:
        """None where the usual search must answer, as when fewer than k rows are left."""
        hidden = self._places.take(seen)
        self._biases[hidden] = np.nan
        found = self._search(taste)
        self._biases[hidden] = self._usual.take(hidden)
        return found


class Ranker:
    def __init__(self, index: Index) -> None:
        """The index measures dot products, and never changes."""
        self.index = index
        self._idle: dict[int, list[_LoneSearch]] = {}

    @lazy
    def state(self) -> Snapshot:
        return state_of(self.index)

    @lazy
    def _scan(self) -> Scan | None:
        whole = self.state.segments[0].whole
        whole.guard("codes")
        return whole.planner.exact if isinstance(whole.planner.exact, Scan) else None

    @lazy
    def _places(self) -> np.ndarray:
        """Where the codes keep each row."""
        assert self._scan
        rows = self._scan.codes.rows
        return frozen(np.argsort(rows)[len(rows) - self.state.count :])

    def one(self, taste: np.ndarray, seen: np.ndarray, k: int, allowed: Allowed, threads: int) -> Neighbors:
        k = whole_number(k, "k", 1)
        if self._scan and self._scan.prunes(k) and allowed.is_all():
            try:
                search = self._idle[k].pop()
            except (KeyError, IndexError):
                search = _LoneSearch(self._scan, self._places, k, threads)
            found = search(taste, seen)
            if len(self._idle) >= _MOST_PREPARED:
                self._idle = {}
            self._idle.setdefault(k, []).append(search)
            if found:
                return self.state.neighbors(*found)
        view = self.state.view(*allowed)
        # Powers of two, since the index prepares a call for each width.
        wide = min(view.count, 1 << (k + len(seen) - 1).bit_length())
        found = view.one(taste, wide, 1.0, threads) if wide else None
        rows, distances = found or (line[0] for line in view.nearest(Values(taste[None]), wide, 1.0, threads))
        kept = np.flatnonzero(seen.take(seen.searchsorted(rows), mode="clip") != rows)[:k] if len(seen) else slice(k)
        return self.state.neighbors(rows[kept], distances[kept])

    def best(self, tastes: np.ndarray, seen: Lists, k: int, allowed: Allowed, threads: int) -> Nearest:
        """A line for each user, best first. Its count is under k where fewer items are left."""
        k = min(whole_number(k, "k", 1), self.state.count)
        require_room(len(tastes) * k)
        found = Nearest(
            np.zeros((len(tastes), k)), np.zeros((len(tastes), k), np.int64), np.zeros(len(tastes), np.int64)
        )
        mask = self.state.allowed(*allowed)
        if self._scan and self._scan.prunes(k):
            self._scan_batches(self._scan if mask is None else self._scan.only(mask), tastes, seen, found, threads)
        else:
            self._measure_batches(mask, tastes, seen, found, threads)
        return found

    def _scan_batches(self, scan: Scan, tastes: np.ndarray, seen: Lists, found: Nearest, threads: int) -> None:
        groups, places, spans = scan.codes.groups, self._places, scan.share(0, 1)
        starts, items = frozen(seen.starts), frozen(seen.items)

        def search(batch: slice) -> None:
            count, collector = batch.stop - batch.start, Nearest(*(array[batch] for array in found))
            mark_hidden(starts[batch.start : batch.stop + 1], items, places, hidden := np.zeros((groups, count), "u2"))
            scanning = scan.start(Values(tastes[batch]), collector)
            scan_unhidden(scanning, np.arange(count, dtype=np.int32), spans, hidden, collector)

        size = max(24, min(scan.batch_size(found.k), _MASKS_AT_ONCE // groups, -(-len(tastes) // threads)))
        run_slices(search, len(tastes), size, threads, "Recommending")
        scan.values.require_unbroken()

    def _measure_batches(self, mask: Any, tastes: np.ndarray, seen: Lists, found: Nearest, threads: int) -> None:
        """Where codes do not pay."""
        plain = PlainScan(self.state.segments[0].values, self.state.settings.metric)
        numbers, starts, items = plain.row_numbers(), frozen(seen.starts), frozen(seen.items)

        def search(batch: slice) -> None:
            with reporting(None):
                distances = plain.matrix(Values(np.ascontiguousarray(tastes[batch])), 1)
            if mask is not None:
                distances[:, ~mask] = np.nan
            collector = Nearest(*(array[batch] for array in found))
            keep_unhidden(distances, numbers, starts[batch.start : batch.stop + 1], items, collector)

        run_slices(search, len(tastes), max(8, _SCORES_AT_ONCE // plain.count), threads, "Recommending")
        plain.values.require_unbroken()

    def listed(self, found: Nearest) -> list[Neighbors]:
        state = self.state
        ids, metric = state.ids_at(found.rows).copy(), repeat(state.settings.metric)
        joined = (repeat(state), found.rows) if state.has_metadata else ()
        lines = list(map(Neighbors, ids, found.distances, metric, *joined))
        for user in np.flatnonzero(found.counts < found.k).tolist():
            count = found.counts[user]
            lines[user] = state.neighbors(found.rows[user, :count], found.distances[user, :count])
        return lines

    def table(self, found: Nearest, users: np.ndarray) -> Any:
        import pyarrow as pa

        lines, ranks = np.nonzero(np.arange(found.k) < found.counts[:, None])
        rows = found.rows[lines, ranks]
        columns = {
            "user": pa.array(users).take(lines),
            "rank": ranks + 1,
            "item": pa.array(self.index.ids).take(rows),
            "score": 0 - found.distances[lines, ranks],
        }
        metadata = self.state.metadata_at(rows)
        for name in () if metadata is None else metadata.column_names:
            columns[f"metadata.{name}" if name in columns else name] = metadata[name]
        return pa.table(columns)
