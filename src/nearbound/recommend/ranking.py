"""Finds each user's best items in an index, leaving out the ones in that user's own list."""

from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from nearbound.collectors import Nearest
from nearbound.index.ids import as_ids
from nearbound.index.index import Index, drop_own
from nearbound.index.lazy import lazy
from nearbound.index.neighbors import Neighbors
from nearbound.index.searchers import restricted
from nearbound.index.snapshot import Snapshot
from nearbound.index.vectors import whole_number
from nearbound.methods.batches import Found, require_room
from nearbound.methods.scan import Scan
from nearbound.recommend.interactions import Lists
from nearbound.recommend.kernels.unseen import mark_hidden, scan_unhidden
from nearbound.runtime.jit import frozen
from nearbound.runtime.threads import run_slices
from nearbound.stores.values import Values

_MASKS_AT_ONCE = 2**20
_FOUND_AT_ONCE = 2**22


class Allowed(NamedTuple):
    """The filters of `Index.search`."""

    where: Any = None
    only: Any = None
    exclude: Any = None

    def mask(self, state: Snapshot) -> np.ndarray | None:
        if all(given is None for given in self):
            return None
        allowed = np.ones(state.count, bool) if self.where is None else state.matching(self.where)[0][0]
        for name, given in (("only", self.only), ("exclude", self.exclude)):
            if given is not None:
                listed = np.isin(np.arange(state.count), state.find(as_ids(given, name), name))
                allowed = allowed & (listed if name == "only" else ~listed)
        return allowed


class Established:
    """Finds similar items among those in a mask only."""

    def __init__(self, index: Index, mask: np.ndarray) -> None:
        self._state, self._mask = index._searchable(), mask
        self._searcher = restricted(self._state.segments[0].whole, mask)

    def similar(self, rows: np.ndarray, k: int, allowed: Allowed, threads: int) -> Found | None:
        """None where the filters leave too few of them."""
        mask, state = allowed.mask(self._state), self._state
        searcher = self._searcher if mask is None else restricted(state.segments[0].whole, mask & self._mask)
        if searcher.count <= whole_number(k, "k", 1):
            return None
        return drop_own(*searcher.nearest(state.values_at(rows), k + 1, 1.0, threads), rows, k)


class Ranker:
    def __init__(self, index: Index) -> None:
        """The index measures dot products, and never changes."""
        self.index = index

    @lazy
    def state(self) -> Snapshot:
        return self.index._searchable()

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
        return frozen(np.argsort(rows)[len(rows) - self.state.count :].astype(np.int32))

    def one(self, taste: np.ndarray, seen: np.ndarray, k: int, allowed: Allowed, threads: int) -> Neighbors:
        view, k = self.state.view(*allowed), whole_number(k, "k", 1)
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
        if self._scan and self._scan._prunes(k):
            mask = allowed.mask(self.state)
            self._scan_batches(self._scan if mask is None else self._scan.only(mask), tastes, seen, found, threads)
        else:
            self._search_wider(self.state.view(*allowed), tastes, seen, found, threads)
        return found

    def _scan_batches(self, scan: Scan, tastes: np.ndarray, seen: Lists, found: Nearest, threads: int) -> None:
        groups, places, spans = scan.codes.groups, self._places, scan._share(0, 1)
        starts, items = frozen(seen.starts), frozen(seen.items)

        def search(batch: slice) -> None:
            count, collector = batch.stop - batch.start, Nearest(*(array[batch] for array in found))
            mark_hidden(starts[batch.start : batch.stop + 1], items, places, hidden := np.zeros((groups, count), "u2"))
            scanning = scan.start(Values(tastes[batch]), collector)
            scan_unhidden(scanning, np.arange(count, dtype=np.int32), spans, hidden, collector)

        size = max(24, min(scan.batch_size(found.k), _MASKS_AT_ONCE // groups, -(-len(tastes) // threads)))
        run_slices(search, len(tastes), size, threads, "Recommending")
        scan.values.require_unbroken()

    @staticmethod
    def _search_wider(view: Any, tastes: np.ndarray, seen: Lists, found: Nearest, threads: int) -> None:
        """Where codes do not pay, find as many more as the user has seen, and drop those."""
        widths = np.minimum(view.count, 2 ** np.ceil(np.log2(found.k + seen.lengths)).astype(np.int64))
        for wide in np.unique(widths[widths > 0]).tolist():
            alike = np.flatnonzero(widths == wide)
            for users in np.array_split(alike, min(len(alike), 1 + len(alike) * wide // _FOUND_AT_ONCE)):
                rows, distances = view.nearest(Values(tastes[users]), wide, 1.0, threads)
                hidden = seen.take(users).holds(np.arange(len(users))[:, None], rows)
                first = np.argsort(hidden, axis=1, kind="stable")[:, : found.k]
                found.rows[users, :wide] = np.take_along_axis(rows, first, 1)
                found.distances[users, :wide] = np.take_along_axis(distances, first, 1)
                found.counts[users] = np.minimum(found.k, wide - hidden.sum(axis=1))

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
