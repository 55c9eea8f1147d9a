"""Remembers how a file was read, so that queries and new rows are read alike."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nearbound.files.choice import named
from nearbound.files.columns import Column, id_column, vector_columns
from nearbound.files.source import Table, fold, listing


@dataclass(frozen=True)
class Template:
    """Plain values only, as a saved index keeps it as JSON. An index made in Python has only `dim` and `metadata`."""

    dim: int
    headings: list[str] | None = None  # of all the file's columns, if it has a header
    total: int = 0  # how many columns the file has
    positions: list[int] = field(default_factory=list)  # the columns that make the vector
    id_position: int | None = None
    has_ids: bool = False
    metadata: dict[str, int | None] = field(default_factory=dict)  # each column's position, by its stored name
    is_array: bool = False

    @property
    def vector_names(self) -> list[str]:
        return [self.headings[position] for position in self.positions] if self.headings else []

    @property
    def id_name(self) -> str | None:
        return self.headings[self.id_position] if self.headings and self.id_position is not None else None

    def dimension_name(self, dimension: int) -> str:
        if len(self.positions) != self.dim:
            return f"dimension {dimension + 1}"
        return f"column {repr(self.vector_names[dimension]) if self.headings else self.positions[dimension] + 1}"

    def lines_up(self, table: Table) -> bool:
        """Whether the table has the same columns in the same places, which settles repeated and absent names too."""
        names = table.cells.column_names
        if table.named or len(names) != self.total:
            return names == self.headings
        ids = None if self.id_position is None else Column(table, self.id_position)
        # Fractions where the data has its ids mean that these rows are wider, not that they have ids.
        if ids and ids.kind == "number" and ids.integers is None:
            return False
        return all(Column(table, position).kind != "text" for position in self.positions)

    def vector_columns(self, columns: Sequence[Column], allowed: Sequence[Column]) -> list[Column]:
        """Those of a later table's columns that stand for the vector."""
        table = columns[0].table
        names, wanted = table.cells.column_names, self.vector_names
        found: Sequence[int | None] = [None]
        spare = self._spare_names(table)
        others = [column for column in allowed if fold(column.name) not in spare]
        if self.lines_up(table):
            found = self.positions
        elif table.named and wanted:
            if len(set(wanted)) < len(wanted):
                raise ValueError(f"needs the data's very header, in which names repeat: {listing(wanted, 20)}.")
            found = [named(names, name) for name in wanted]
            missing = [name for name, position in zip(wanted, found, strict=True) if position is None]
            # A list holds its own order, so on either side its name need not match.
            if missing and len(wanted) == self.dim and not any(column.is_vector for column in others):
                raise ValueError(f"lacks these columns of the data: {listing(missing)}. It has: {listing(names, 20)}.")
        if None in found:
            return vector_columns(others, self.dim)
        chosen = [columns[position] for position in found if position is not None]
        if barred := set(chosen) - set(allowed):
            raise ValueError(f"the index has {listing(sorted(c.name for c in barred))} in its vector.")
        return chosen

    def id_column(self, table: Table, candidates: Sequence[Column], storing: bool) -> Column | None:
        """The column that stands for the ids. Only queries, whose ids are mere labels, may take another."""
        names = table.cells.column_names
        position = self.id_position if self.lines_up(table) else None
        if position is None and table.named and self.id_name is not None:
            position = named(names, self.id_name)
        if found := [column for column in candidates if column.position == position]:
            return found[0]
        if storing and table.named and self.id_name is not None:
            raise ValueError(
                f"lacks the column {self.id_name!r}, which holds the index's ids. Name another with --id-column: "
                f"{listing(names, 20)}."
            )
        if storing and self.lines_up(table):
            return None
        spare = self._spare_names(table) if storing else ()
        return id_column([column for column in candidates if fold(column.name) not in spare])

    def stored_name(self, column: Column) -> str | None:
        """The metadata column that a later table's column continues."""
        if self.lines_up(column.table):
            return next((name for name, position in self.metadata.items() if position == column.position), None)
        position = named(list(self.metadata), column.name) if column.table.named else None
        return None if position is None else list(self.metadata)[position]

    def leaves_out(self, column: Column) -> bool:
        """Whether the first file had this column too, and it was not kept as metadata."""
        seen = self.lines_up(column.table) or (
            column.table.named and fold(column.name) in map(fold, self.headings or ())
        )
        return seen and self.stored_name(column) is None

    def _spare_names(self, table: Table) -> set[str]:
        """The names that belong to neither the vector nor the ids."""
        own = {*self.positions, self.id_position}
        others = [name for position, name in enumerate(self.headings or ()) if position not in own]
        return set(map(fold, [*others, *self.metadata])) if table.named else set()
