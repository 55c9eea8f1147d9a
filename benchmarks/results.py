"""Measured figures, and their store: one JSON file for each instruction set and suite."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent / "results"


@dataclass
class Figure:
    """One line of a table. With peers, values are costs and the target is on a ratio; without, on our value."""

    case: str
    unit: str
    ours: float
    peers: dict[str, float] | None = None
    least: float | None = None  # target for the best peer's cost over ours
    most: float | None = None  # target for our cost over the best peer's; infinite to show that ratio with no target
    note: str = ""

    @property
    def best_peer(self) -> tuple[str, float]:
        reached = [(name, value) for name, value in (self.peers or {}).items() if math.isfinite(value)]
        return min(reached, key=lambda peer: peer[1], default=("", math.nan))

    @property
    def measured(self) -> float:
        if self.peers is None:
            return self.ours
        over, under = (self.best_peer[1], self.ours) if self.most is None else (self.ours, self.best_peer[1])
        return over / under if under else math.nan

    @property
    def met(self) -> bool | None:
        if math.isnan(self.measured) or (self.least is None and self.most is None):
            return None
        return self.measured >= self.least if self.least is not None else self.measured <= self.most


@dataclass
class Row:
    """One benchmark: a table in the docs, and a name for --only."""

    title: str
    run: Callable[[Any], Iterator[Figure]]  # takes its suite's Bench; its docstring introduces the table
    sets: tuple[str, ...] = ()  # its own data, in place of the chosen sets


def _entries(path: Path) -> dict:
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def read() -> dict[str, dict]:
    """Everything stored, as {instruction set: {section: {set: entry}}}."""
    return {
        folder.name: {key: entry for path in sorted(folder.glob("*.json")) for key, entry in _entries(path).items()}
        for folder in sorted(filter(Path.is_dir, FOLDER.iterdir()), reverse=True)
    }


def store(instructions: str, section: str, name: str, entry: dict) -> None:
    """Merge the entry's keys into what is stored for one section and set."""
    path = FOLDER / instructions / f"{section.partition('/')[0]}.json"
    stored = _entries(path)
    stored.setdefault(section, {}).setdefault(name, {}).update(entry)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(stored, indent=1, ensure_ascii=False) + "\n", "utf-8")
