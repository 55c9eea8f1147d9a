"""Decides when an index builds its changes into one segment, which searches as fast as a fresh build.

A change only sets rows aside, and each search then does extra work, its *rent*. The segments are joined
once that rent has come to the price of joining them, so no pattern of changes and searches costs more
than about twice the best in hindsight. A *bulk* change has paid for the joining by its own size.
"""

from nearbound.index import changes
from nearbound.index.snapshot import Snapshot

_BULK = 32  # changes to one row in this many, with no search between them
_EAGER_BUILDS = 2  # after a search; removing and then adding takes two


class Upkeep:
    """The counts are only advice, so searches update them without a lock."""

    def __init__(self) -> None:
        self.idle: Snapshot | None = None  # a search of this state has nothing to do here
        self._seen, self._rent, self._eager_builds = 0, 0.0, 0

    def _is_bulk(self, state: Snapshot) -> bool:
        return (state.changed - self._seen) * _BULK >= max(state.count, 1)

    def after_change(self, state: Snapshot, threads: int) -> Snapshot:
        """While nobody searches, as when an index is being filled, building is left to the next search."""
        self.idle = None
        if state.overdue and self._eager_builds:
            self._eager_builds -= self._is_bulk(state)
            state = changes.caught_up(state, threads, self._is_bulk(state))
        if not state.changed:
            self._seen, self._rent = 0, 0.0
        return state

    def is_due(self, state: Snapshot, queries: int) -> bool:
        """Note a search, and tell whether `catch_up` should come first."""
        self._eager_builds = _EAGER_BUILDS
        if state.overdue:
            return True
        self._seen = state.changed
        if not (state.changed and state.settings.adapts):
            self.idle = state
            return False
        self._rent += queries * state.rent
        return self._rent >= state.price

    def catch_up(self, state: Snapshot, queries: int, threads: int) -> Snapshot:
        state = changes.caught_up(state, threads, self._is_bulk(state))
        if self.is_due(state, queries):
            self._rent = 0.0
            state = changes.caught_up(state, threads, True)
        return self.after_change(state, threads)
