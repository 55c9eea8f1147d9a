"""A sequence of rows that grows and shrinks without being copied each time. A change makes a new one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nearbound.index.lazy import lazy


@dataclass(frozen=True, eq=False)
class Shelf:
    """Runs of rows, each less than half as long as the one before, so a row is copied a few times in all."""

    select: Callable[[Any, np.ndarray], Any]  # some rows of a run
    join: Callable[[list[Any], int], Any]  # runs end to end, on so many threads
    runs: tuple[tuple[Any, np.ndarray | None], ...]  # never empty; each with its remaining rows, or None for all

    @lazy
    def firsts(self) -> np.ndarray:
        return np.cumsum([0, *(len(run if kept is None else kept) for run, kept in self.runs)])

    def _joined_from(self, start: int, threads: int) -> "Shelf":
        parts = [run if kept is None else self.select(run, kept) for run, kept in self.runs[start:]]
        parts = [part for part in parts if len(part)] or parts[:1]
        return replace(
            self, runs=(*self.runs[:start], (parts[0] if len(parts) == 1 else self.join(parts, threads), None))
        )

    def whole(self, threads: int) -> "Shelf":
        """The same rows in one run, which is `rows`."""
        return self if len(self.runs) == 1 and self.runs[0][1] is None else self._joined_from(0, threads)

    def in_two(self, threads: int) -> "Shelf":
        return self if len(self.runs) < 3 else self._joined_from(1, threads)

    @property
    def rows(self) -> Any:
        ((run, kept),) = self.runs
        assert kept is None
        return run

    def added(self, run: Any, threads: int) -> "Shelf":
        longer, start = replace(self, runs=(*self.runs, (run, None))), len(self.runs)
        firsts = longer.firsts.tolist()
        while start and firsts[start] - firsts[start - 1] <= 2 * (firsts[-1] - firsts[start]):
            start -= 1
        return longer._joined_from(start, threads)

    def without(self, positions: np.ndarray) -> "Shelf":
        """`positions` are distinct."""
        runs = list(self.runs)
        for number, _, rows in self._each(positions):
            run, kept = runs[number]
            kept = np.delete(np.arange(len(run)) if kept is None else kept, rows)
            runs[number] = (run, kept) if 2 * len(kept) > len(run) else (self.select(run, kept), None)
        return replace(self, runs=tuple(runs))

    def _each(self, positions: np.ndarray) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """The runs that hold some of the positions: each one's number, which those are, and its own for them."""
        numbers = np.searchsorted(self.firsts, positions, "right") - 1
        inside = [(number, np.flatnonzero(numbers == number)) for number in np.unique(numbers).tolist()]
        return [(number, which, positions[which] - self.firsts[number]) for number, which in inside]

    def take(self, positions: np.ndarray) -> Any:
        parts, order = [], []
        for number, which, rows in self._each(positions):
            run, kept = self.runs[number]
            parts.append(self.select(run, rows if kept is None else kept[rows]))
            order.append(which)
        if len(parts) < 2:
            return parts[0] if parts else self.select(self.runs[0][0], positions)
        return self.select(self.join(parts, 1), np.argsort(np.concatenate(order)))
