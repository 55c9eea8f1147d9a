"""The columns that a user names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from nearbound.files.source import fold, listing


@dataclass(frozen=True)
class Choice:
    """The columns that the user asked for: names, numbers from 1 or ranges `first:last`, joined by commas."""

    columns: Sequence[str] = ()
    exclude: Sequence[str] = ()
    id_column: str | None = None
    metadata: Sequence[str] = ()
    filtered: Sequence[str] = ()  # whole names, which filters test

    def id_position(self, names: Sequence[str], otherwise: int | None = None) -> int | None:
        return find(names, self.id_column) if self.id_column else otherwise

    def tested(self, names: Sequence[str]) -> set[int]:
        return {find(names, name) for name in self.filtered}

    def allowed(self, names: Sequence[str], id_position: int | None) -> list[int]:
        """The columns that may be part of the vector."""
        wanted = select(names, self.columns) if self.columns else range(len(names))
        unwanted, tested = {*select(names, [*self.exclude, *self.metadata]), id_position}, self.tested(names)
        if self.columns and (both := tested.intersection(wanted) - unwanted):
            raise ValueError(f"--columns puts {names[min(both)]!r} in the vector, so --where cannot test it.")
        unwanted |= tested
        if not (allowed := [position for position in dict.fromkeys(wanted) if position not in unwanted]):
            raise ValueError("no column is left for the vector.")
        return allowed


def select(names: Sequence[str], requests: Sequence[str]) -> list[int]:
    positions: list[int] = []
    for request in requests:
        # A name may itself hold a comma or a colon.
        for part in [request] if named(names, request) is not None else filter(str.strip, request.split(",")):
            if ":" in part and named(names, part) is None:
                first, last = sorted(find(names, end) for end in part.split(":", 1))
                positions += range(first, last + 1)
            else:
                positions.append(find(names, part))
    return positions


def named(names: Sequence[str], name: str) -> int | None:
    found = [i for i, other in enumerate(names) if other == name]
    found = found or [i for i, other in enumerate(names) if fold(other) == fold(name)]
    if len(found) > 1:
        raise ValueError(f"has {len(found)} columns named {name!r}. Rename them, or choose by number.")
    return found[0] if found else None


def find(names: Sequence[str], name: str) -> int:
    if (position := named(names, name)) is not None:
        return position
    if re.fullmatch(r"\s*\d+\s*", name) and 1 <= int(name) <= len(names):
        return int(name) - 1
    raise ValueError(f"has no column {name.strip()!r}. Its columns are: {listing(names, 20)}.")
