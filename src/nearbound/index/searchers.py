"""Searches of one segment: all of its rows, all but a few, or those that a filter matches."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np

from nearbound.index.lazy import lazy
from nearbound.methods import batches
from nearbound.methods.base import Method
from nearbound.methods.batches import Found
from nearbound.methods.matches import Matches
from nearbound.methods.plain import WORK_IN_A_CALL, PlainScan
from nearbound.methods.planner import Planner
from nearbound.methods.tree.rent import MOST_DIMENSIONS, TreeOption
from nearbound.runtime.progress import take_time
from nearbound.runtime.threads import thread_count
from nearbound.stores.values import Values

Guard = Callable[[str], None]  # raises if the named part of a mapped file is damaged
_CALL_OVERHEAD = 6e4  # work in Python for a search that has no prepared call
_MOST_PREPARED = 32  # combinations of k, recall and threads
_MOST_ONE_BY_ONE = 8  # queries
_SMALL_BATCH = 1 / 8  # of a lone query, in what a prepared call would have saved it
_MOST_READ = 2**30  # bytes of values in a file; a larger one may not be in memory, and codes are less to read
_MOST_HIDDEN = 0.13  # the share of rows up to which it is cheaper to find them and drop them
_steady = ContextVar("steady", default=False)
is_steady = _steady.get


@contextmanager
def steady() -> Iterator[None]:
    """Within it, a query's `nearest` rows depend neither on its batch nor on earlier searches.

    Every batch takes the method that a lone query would, and `SomeRows` stays exact.
    """
    token = _steady.set(True)
    try:
        yield
    finally:
        _steady.reset(token)


def trusting(part: str) -> None:
    """The guard of a segment that was built in memory."""


class Searcher:
    """Searches all of a planner's rows. In every searcher, k may not exceed `count`."""

    copied_rows = 0  # whose codes it may hold apart from the segment's

    def __init__(
        self, planner: Planner, guard: Guard = trusting, samples: Values | None = None, patience: float = 1
    ) -> None:
        """`patience` is how many lone queries go without a prepared call.

        Preparing takes as long as ten searches, and compiles more, so a first query should not wait for it.
        """
        self.samples = samples  # the user's calibration queries, for filters to calibrate on too
        self.planner, self.guard, self.values = planner, guard, planner.exact.values
        self.count = planner.exact.count
        self.is_plain = type(planner.exact) is PlainScan and not planner.approximate
        self._patience = patience
        self._tree = None if planner.forced or planner.exact.values.dim > MOST_DIMENSIONS else TreeOption(planner.exact)
        self._idle: dict[tuple, list[Callable]] = {}

    def _checked(self, method: Method) -> Method:
        self.guard(method.name if method.name in ("graph", "forest") else "codes")
        return method

    def _best(self, method: Method, queries: int, k: int, threads: int) -> Method:
        """The planner's choice, or a tree in place of its exact scan."""
        if self._tree and method is self.planner.exact:
            method = self._tree.instead_of(method, max(queries, 1), k, threads)
        return self._checked(method)

    def some(self, rows: np.ndarray, once: bool = False) -> Any:
        """A searcher of just these rows, which may be used only `once`."""
        return self.plain(rows) if self.is_plain else SomeRows(self, rows, once)

    def plain(self, rows: np.ndarray) -> "Searcher":
        """A searcher of just these rows that reads no codes."""
        return Searcher(Planner(PlainScan(self.values, self.planner.exact.metric, rows)))

    def nearest(self, queries: Values, k: int, recall: float, threads: int) -> Found:
        method = self.planner.choose(k, recall, 1 if _steady.get() else len(queries))
        rows, distances = batches.nearest(self._best(method, len(queries), k, threads), queries, k, threads)
        if method is not self.planner.exact and len(short := np.flatnonzero(rows[:, :1] < 0)):
            rows[short], distances[short] = self.nearest(queries[short], k, 1.0, threads)
        self.values.require_unbroken()
        return rows, distances

    def within(self, queries: Values, radius: float, recall: float, threads: int) -> Matches:
        """The rows within a radius are the k nearest for some k, so try ever larger ones while that is cheaper."""
        pending, exact, parts = np.arange(len(queries)), self.planner.exact, []
        for k in (10, 100, 1000) if self.planner.approximate else ():
            if not len(pending) or k > self.count or self.planner.choose(k, recall, len(pending)) is exact:
                break
            rows, distances = self.nearest(queries[pending], k, recall, threads)
            full = distances[:, -1] <= radius
            near = (distances <= radius) & ~full[:, None]
            parts.append((pending[near.nonzero()[0]], rows[near], distances[near]))
            pending = pending[full]
        if len(pending):
            rest = queries[pending] if parts else queries
            found = batches.matches(self._best(exact, len(rest), 0, threads), rest, radius, threads)
            self.values.require_unbroken()
            if not parts:
                return found
            parts.append((pending[found.owners()], found.rows, found.distances))
        return Matches.gathered(len(queries), parts)

    def few(self, queries: Any, k: int, recall: float, threads: int | None) -> Found | None:
        """The quick ways for a small batch of unchecked queries. None means that it must take the usual way."""
        if type(queries) is not np.ndarray or queries.shape[1:] != (self.values.dim,):
            return None
        if self.is_plain and (found := self._at_once(queries, k, threads)):
            return found
        if not 0 < (count := len(queries)) <= _MOST_ONE_BY_ONE:
            return None
        if self._waits(_SMALL_BATCH):
            return None
        method = self.planner.choose(k, recall, 1)
        # A batch shares what it reads, and can use more threads.
        if count * (method.time_for(1) - method.time_for(count) / 2) > 2 * _CALL_OVERHEAD:
            return None
        rows, distances = np.empty((count, k), np.int64), np.empty((count, k))
        for number, query in enumerate(queries):
            if not (found := self.one(query, k, recall, threads)):
                return None
            rows[number], distances[number] = found
        return rows, distances

    def _waits(self, queries: float) -> bool:
        """Whether these queries, too, should go without a prepared call."""
        before, self._patience = self._patience, self._patience - queries
        return before > 0

    def _at_once(self, queries: np.ndarray, k: int, threads: int | None) -> Found | None:
        """One kernel call that also checks the queries. A segment that may get a tree must count its searches."""
        if not queries.dtype.isnative or queries.itemsize > 8 or (self._tree and self._tree.may_come(k)):
            return None
        if threads is not None:
            thread_count(threads)
        return self.planner.exact.at_once(Values(np.ascontiguousarray(queries)), k)

    def one(self, query: np.ndarray, k: int, recall: float, threads: int | None) -> Found | None:
        """The quick way for one unchecked query. None means that it must take the usual way."""
        try:
            idle = self._idle[k, recall, threads]
            prepared = idle.pop()
        except (KeyError, IndexError):
            if self._waits(1) or (made := self._prepare(k, recall, threads)) is None:
                found = self._at_once(query.reshape(1, -1), k, threads) if self.is_plain else None
                return found and (found[0][0], found[1][0])
            if len(self._idle) >= _MOST_PREPARED:
                self._idle = {}
            prepared, idle = made, self._idle.setdefault((k, recall, threads), [])
        found = prepared(query)
        idle.append(prepared)
        return found

    def _prepare(self, k: int, recall: float, threads: int | None) -> Callable | None:
        method = self.planner.choose(k, recall, 1)
        if self.planner.exact.metric.counts_matches and not (self.values.packed and method is self.planner.exact):
            return None
        if self._tree and method is self.planner.exact and self._tree.may_come(k):
            return None  # the usual way counts towards it
        method = self._best(method, 1, k, thread_count(threads))
        if method.time_for(1) > WORK_IN_A_CALL / 3:
            return None
        return batches.prepare_one(method, self.values, k, thread_count(threads))


class MostRows:
    """Finds a few more than k and drops the hidden ones, so it needs no preparation and keeps the calibrated recall."""

    def __init__(
        self,
        whole: Any,
        shown: Callable[[np.ndarray], np.ndarray],
        hidden: int,
        spare: int = 0,
        rescue: Callable[[], Any] | None = None,
    ) -> None:
        """`shown` tells which of some rows may be returned; `hidden` of the rows that `whole` searches may not.

        `spare` more are found at first where hidden rows tend to lie near the queries. `rescue` gives a
        searcher of just the shown rows, for queries among hidden ones.
        """
        self._whole, self._shown, self._hidden, self._spare = whole, shown, hidden, spare
        self.count, self._rescue, self.copied_rows = whole.count - hidden, rescue, 0

    def _widened(self, k: int) -> int:
        expected = k * self._hidden / max(self.count, 1)
        return k + min(self._hidden, math.ceil(expected + 2 * math.sqrt(expected)) + self._spare)

    def nearest(self, queries: Values, k: int, recall: float, threads: int, wide: int = 0) -> Found:
        wide = wide or self._widened(k)
        parts = []
        for start in range(0, max(len(queries), 1), step := max(1, 2**22 // max(wide, 1))):
            some = queries[start : start + step]
            rows, distances = self._whole.nearest(some, wide, recall, threads)
            shown = self._shown(rows)
            first = np.argsort(~shown, axis=1, kind="stable")[:, :k]
            rows, distances = np.take_along_axis(rows, first, 1), np.take_along_axis(distances, first, 1)
            short = np.flatnonzero(shown.sum(axis=1) < k)
            if len(short):
                rows[short], distances[short] = self._again(some[short], k, recall, threads, wide)
            parts.append((rows, distances))
        return np.concatenate([rows for rows, _ in parts]), np.concatenate([distances for _, distances in parts])

    def _again(self, queries: Values, k: int, recall: float, threads: int, wide: int) -> Found:
        """For queries that found too few. Past one more try they lie among hidden rows, so those are all passed."""
        if wide == self._widened(k):
            return self.nearest(queries, k, recall, threads, min(3 * wide, k + self._hidden))
        if self._rescue:
            self.copied_rows = self.count
            return self._rescue().nearest(queries, k, recall, threads)
        return self.nearest(queries, k, 1.0, threads, k + self._hidden)

    def within(self, queries: Values, radius: float, recall: float, threads: int) -> Matches:
        found = self._whole.within(queries, radius, recall, threads)
        return found.keeping(self._shown(found.rows))

    def few(self, queries: Any, k: int, recall: float, threads: int | None) -> None:
        return None

    def one(self, query: np.ndarray, k: int, recall: float, threads: int | None) -> Found | None:
        found = self._whole.one(query, self._widened(k), recall, threads)
        if found is None:
            return None
        places = self._shown(found[0]).nonzero()[0][:k]
        return (found[0][places], found[1][places]) if len(places) == k else None


class SomeRows:
    """Starts with an exact search of the rows where they lie, and prepares more once searches have cost as much.

    Buying when the rent paid equals the price is never worse than twice the best choice in hindsight.
    """

    def __init__(self, whole: Searcher, rows: np.ndarray, once: bool = False) -> None:
        """A chosen method is prepared at once, so that its answers do not change with use, unless used only `once`."""
        from nearbound.methods import subsets

        self._whole, self._rows, self.count = whole, rows, len(rows)
        self.copied_rows = self.count
        self._eager = whole.planner.forced and bool(whole.planner.approximate) and not once
        self._price, self._rent = subsets.gathering_work(whole.planner, len(rows)), 0.0

    @lazy
    def _searcher(self) -> Searcher:
        from nearbound.methods import subsets

        return Searcher(subsets.in_place(self._whole.planner, self._rows), self._whole.guard)

    def _sieved(self, queries: int, k: int, recall: float) -> Searcher | None:
        """An exact batch is often quickest on the rows' own values. Its rent is what their own codes would save."""
        whole = self._whole
        if self._price == math.inf or self._eager or (recall < 1 and whole.planner.approximate):
            return None
        if whole.values.damage and whole.values.array.nbytes > _MOST_READ:
            return None
        searcher = whole.plain(self._rows)
        if (plain := searcher.planner.exact).suited_to(queries, k) is plain:
            return None
        work, with_codes = queries * plain.time_for(queries), queries * whole.planner.exact.time_for(queries)
        if work > with_codes + 2e5 + 10 * whole.count:  # with that of hiding the other rows' codes
            return None
        self._rent += _CALL_OVERHEAD + max(0, work - with_codes * self.count / whole.count)
        return searcher if self._rent < self._price else None

    def _charge(self, queries: int, k: int, recall: float) -> None:
        method = self._searcher.planner.choose(k, recall, queries)
        self._rent += _CALL_OVERHEAD + queries * method.time_for(max(queries, 1))

    def _ready(self, queries: int, k: int, recall: float, threads: int | None) -> Searcher:
        from nearbound.methods import subsets

        planner, forced = self._searcher.planner, self._eager
        self._charge(queries, k, recall)
        if self._price < math.inf and (forced or self._rent >= self._price):
            take_time()
            self._whole.guard("codes")  # which it may go on using
            planner = subsets.gathered(self._whole.planner, self._rows, thread_count(threads))
            self._searcher, self._price, self._rent = Searcher(planner), math.inf, 0.0
            self._charge(queries, k, recall)
        if recall < 1 and (forced or self._rent >= planner.calibrating_work(k)) and planner.lacks(k):
            planner = planner.calibrated_for(k, self._whole.samples, thread_count(threads))
            self._searcher, self._rent = Searcher(planner), 0.0
        return self._searcher

    def nearest(self, queries: Values, k: int, recall: float, threads: int) -> Found:
        recall = 1.0 if _steady.get() else recall
        if sieved := self._sieved(len(queries), k, recall):
            return sieved.nearest(queries, k, recall, threads)
        if self._rent < self._price < math.inf and (wider := self._among_all(k, recall, len(queries))):
            self._charge(len(queries), k, recall)
            return wider.nearest(queries, k, recall, threads)
        searcher = self._ready(len(queries), k, recall, threads)
        return (self._among_all(k, recall, len(queries)) or searcher).nearest(queries, k, recall, threads)

    @lazy
    def _wider(self) -> MostRows | None:
        """A search of all rows that drops the others, if ours are many and lie evenly among them."""
        whole, order = self._whole, self._whole.planner.locality()
        if order is None or self._eager or 3 * self.count < whole.count:
            return None
        allowed = np.zeros(len(whole.values), bool)
        allowed[self._rows] = True
        shares = allowed[order[: len(order) & -64]].reshape(-1, 64).mean(axis=1)
        if not len(shares) or shares.var() > 1.5 / 64 * shares.mean() * (1 - shares.mean()):  # beyond chance
            return None
        searcher = self._searcher  # a closure over `self` would be a cycle, and delay freeing the codes
        return MostRows(whole, allowed.take, whole.count - self.count, rescue=lambda: searcher)

    def _among_all(self, k: int, recall: float, queries: int) -> MostRows | None:
        """Until the rows have their own calibration, finding more among all rows can beat an exact search of them."""
        planner = self._searcher.planner
        if recall == 1 or queries < 32 or planner.choose(k, recall, queries) is not planner.exact or not self._wider:
            return None
        method = self._whole.planner.choose(self._wider._widened(k), recall, queries)
        return self._wider if 1.5 * method.time_for(queries) < planner.exact.time_for(queries) else None

    def within(self, queries: Values, radius: float, recall: float, threads: int) -> Matches:
        searcher = self._sieved(len(queries), 0, recall) or self._ready(
            len(queries), min(10, self.count), recall, threads
        )
        return searcher.within(queries, radius, recall, threads)

    def few(self, queries: Any, k: int, recall: float, threads: int | None) -> None:
        return None

    def one(self, query: np.ndarray, k: int, recall: float, threads: int | None) -> Found | None:
        recall = 1.0 if _steady.get() else recall
        if self._price < math.inf or (recall < 1 and self._searcher.planner.lacks(k)):
            return None
        return self._searcher.one(query, k, recall, threads)


def restricted(whole: Searcher, allowed: np.ndarray) -> Any:
    """The searcher that suits a mask over the rows."""
    hidden = len(allowed) - int(np.count_nonzero(allowed))
    if not hidden:
        return whole

    def shown() -> Any:
        return whole.some(allowed.nonzero()[0].astype(np.int32))

    return (
        shown() if hidden > _MOST_HIDDEN * len(allowed) else MostRows(whole, allowed.take, hidden, rescue=cache(shown))
    )
