"""Holds an index's latest state, and decides when its changes are built into one segment, as fast as a fresh build.

A change only sets rows aside, and each search then does extra work, its *rent*. The segments are joined
once that rent has come to the price of joining them, so no pattern of changes and searches costs more
than about twice the best in hindsight. A *bulk* change has paid for the joining by its own size.
"""

import os
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nearbound.index import changes
from nearbound.index.arrays import MAX_ROWS
from nearbound.index.journal import Journal
from nearbound.index.snapshot import Snapshot
from nearbound.methods.planner import FEWEST_ENCODED_ROWS
from nearbound.runtime.threads import thread_count

_BULK = 32  # changes to one row in this many, with no search between them
_MOST_NOTED = 2**20  # values in a journal
_EAGER_BUILDS = 2  # after a search; removing and then adding takes two


class Upkeep:
    """`latest` is set only under the lock. The counts are only advice, so searches update them without it."""

    def __init__(self, state: Snapshot, threads: int | None) -> None:
        self.latest: Snapshot | Journal = state
        self.idle: Snapshot | None = None  # a search of this state has nothing to do here
        self._threads, self._seen, self._rent, self._eager_builds = threads, 0, 0.0, 0
        # Whether the last use changed rows. The next is then likely to as well, and earlier journals have been merged.
        self._may_note = False
        self._locks: dict[int, Any] = {}  # by process: a forked child must not inherit a held lock

    def _lock(self) -> Any:
        return self._locks.get(os.getpid()) or self._locks.setdefault(os.getpid(), threading.RLock())

    def _update_if_free(self, update: Callable[[], Snapshot]) -> Snapshot | None:
        """A reader never waits for another thread's change."""
        lock = self._lock()
        try:
            if not lock.acquire(blocking=False):
                return None
            self.latest = state = update()
            return state
        finally:
            try:  # noqa: SIM105, since Ctrl-C can come in any Python call before the release
                lock.release()
            except RuntimeError:  # not acquired
                pass

    def _applied(self) -> Snapshot:
        latest = self.latest
        return latest.applied(thread_count(self._threads)) if isinstance(latest, Journal) else latest

    def state(self) -> Snapshot:
        if type(latest := self.latest) is Snapshot:
            return latest
        self._may_note = False
        return self._update_if_free(self._applied) or self._applied()

    # Changes

    def change(self, change: Callable[[Snapshot, int], Snapshot]) -> Snapshot:
        with self._lock():
            threads, self._may_note = thread_count(self._threads), False
            self.latest = before = self._applied()
            self.latest = state = self._after_change(change(before, threads), threads)
            self._may_note = state.changed > before.changed
            return state

    def note(self, write: Callable[..., Any], *arguments: Any) -> Any:
        """Offer a change to a method of `Journal`. None means that it must go through `change`."""
        if not self._may_note:
            return None
        with self._lock():
            journal = self.latest
            if type(journal) is Snapshot:
                if not journal.segments:
                    return None
                journal = Journal(journal, self._room(journal))
            if (result := write(journal, *arguments)) is not None:
                self.latest = journal
            return result

    def _room(self, state: Snapshot) -> int:
        """Too few rows to need codes and, in an index that is being searched, to leave a search with a bulk change."""
        until_bulk = state.count // _BULK - (state.changed - self._seen) - 1 if self._eager_builds else MAX_ROWS
        return min(FEWEST_ENCODED_ROWS - 1, _MOST_NOTED // state.row_length, MAX_ROWS - state.firsts[-1], until_bulk)

    def _is_bulk(self, state: Snapshot) -> bool:
        return (state.changed - self._seen) * _BULK >= max(state.count, 1)

    def _after_change(self, state: Snapshot, threads: int) -> Snapshot:
        """While nobody searches, as when an index is being filled, building is left to the next search."""
        self.idle = None
        if state.overdue and self._eager_builds:
            self._eager_builds -= self._is_bulk(state)
            state = changes.caught_up(state, threads, self._is_bulk(state))
        if not state.changed:
            self._seen, self._rent = 0, 0.0
        return state

    # Searches

    def searchable(self, queries: int = 1) -> Snapshot:
        """The state to search, after any building that is due."""
        state = self.state()
        if self._is_due(state, queries):
            return self._update_if_free(lambda: self._caught_up(self._applied(), queries)) or state
        return state

    def _is_due(self, state: Snapshot, queries: int) -> bool:
        """Note a search, and tell whether building should come first."""
        self._eager_builds, self._may_note = _EAGER_BUILDS, False
        if state.overdue:
            return True
        self._seen = state.changed
        if not (state.changed and state.settings.adapts):
            self.idle = state
            return False
        self._rent += queries * state.rent
        return self._rent >= state.price

    def _caught_up(self, state: Snapshot, queries: int) -> Snapshot:
        threads = thread_count(self._threads)
        try:
            state = changes.caught_up(state, threads, self._is_bulk(state))
            if self._is_due(state, queries):
                self._rent = 0.0
                state = changes.caught_up(state, threads, True)
            return self._after_change(state, threads)
        except (MemoryError, OSError):  # the rows can be searched as they are, and the next change tries again
            return replace(state, overdue=False, changed=0)
