"""Says what each column of a table holds, which one names the rows, and which make the vector."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nearbound.files import numerals
from nearbound.files.source import Table, fold, is_text, listing

_ID = re.compile(r"(.* )?(id|uid|uuid|guid|아이디)|ids|id .*|.*(번호|番号)|순번|연번|(row|user|item|product|doc)id")
_ID_SUFFIX = re.compile(r".*([a-z]Id|[^A-Z]ID)")  # movieId and 顧客ID, but not COVID
# These name measurements too (a musical key, nitric oxide), so they count only over distinct whole numbers.
_MAYBE_ID = re.compile(r"(.* )?(no|nr|code|key|코드|コード)\.?|#|index|idx|row|row num(ber)?|number|serial|sku|isbn|pk")
_INDEX = re.compile(r"|unnamed: \d+(\.\d+)?|(index )?level \d+")
_LABELS = ("label", "class", "target")
_YEARS = ("year", "연도", "년도", "年", "年度")
_VECTOR_NAMES = ("embedding", "embeddings", "vector", "vectors", "emb")
_SAMPLE = 1000


class NoNumber(ValueError):
    """A cell that cannot go into a vector."""


@dataclass(eq=False)
class Column:
    table: Table
    position: int

    @cached_property
    def name(self) -> str:
        return self.table.cells.field(self.position).name

    @cached_property
    def cells(self) -> pa.ChunkedArray:
        cells = self.table.cells.column(self.position)
        if pa.types.is_dictionary(cells.type):
            cells = cells.cast(cells.type.value_type)
        # Few of Arrow's functions take views or decimals; a decimal goes by its digits to round only once.
        if pa.types.is_decimal(cells.type):
            return numerals.parse(cells.cast(pa.string()), ".")
        return cells.cast(pa.large_string()) if pa.types.is_string_view(cells.type) else cells

    @cached_property
    def kind(self) -> str:
        """One of "number", "flag", "list", "text" and "other". A few bad cells do not turn numbers into text."""
        if is_list(self.cells.type):
            return "list" if _is_numeric(self.cells.type.value_type) else "other"
        if not is_text(self.cells.type):
            return "number" if _is_numeric(self.cells.type) else "other"
        sample = self.cells[:_SAMPLE]
        if (numbers := numerals.parse_plain(sample, self.table.decimal)) is not None:
            # Digits that a typed format holds as text are a code.
            return "text" if self.table.typed and pa.types.is_integer(numbers.type) else "number"
        cells = _present(sample)
        cells = cells if len(cells) else _present(self.cells)
        patterns = {"number": numerals.NUMBER_LIKE, "list": r"^\[\s*[-+]?\.?\d[^\]]*\]$", "flag": "(?i)^(true|false)$"}
        for kind, pattern in patterns.items():
            if len(cells) and 2 * pc.sum(pc.match_substring_regex(cells, pattern)).as_py() >= len(cells):
                return kind
        return "text" if len(cells) else "other"

    @cached_property
    def numbers(self) -> pa.ChunkedArray:
        """Every value, lists laid end to end, with null where there is no number."""
        cells = pc.list_flatten(self.lists) if self.kind == "list" else self.cells
        if not is_text(cells.type):
            return cells if _is_numeric(cells.type) else pa.chunked_array([pa.nulls(len(cells), pa.float64())])
        if self.kind == "flag":
            return pc.index_in(pc.utf8_lower(numerals.tidy(cells)), pa.array(["false", "true"])).cast(pa.bool_())
        return numerals.parse(cells, "." if self.kind == "list" else self.table.decimal)

    @cached_property
    def lists(self) -> pa.ChunkedArray:
        return numerals.split_lists(self.cells) if is_text(self.cells.type) else self.cells

    def values(self) -> np.ndarray:
        """(rows, width): this column's part of the vectors."""
        width = self._list_width() if self.kind == "list" else 1
        values = self.numbers.to_numpy()
        if self.numbers.null_count or not np.isfinite(values).all():
            at = int(np.argmin(np.isfinite(values.astype(np.float64))))
            cell = (pc.list_flatten(self.lists) if self.kind == "list" else self.cells)[at].as_py()
            problem = numerals.complaint(cell, self.table.decimal)
            way_out = "" if self.kind == "list" else " or leave the column out with --exclude"
            raise NoNumber(f"{self.table.place(at // width, self.position)} {problem}{way_out}.")
        return values.reshape(len(self.cells), width)

    def _list_width(self) -> int:
        lengths = pc.list_value_length(self.lists).fill_null(0).to_numpy()
        width = int(np.bincount(lengths)[1:].argmax()) + 1 if lengths.any() else 1
        if len(wrong := np.flatnonzero(lengths != width)):
            place = self.table.place(wrong[0], self.position)
            raise ValueError(f"{place} has {lengths[wrong[0]]} values where other rows have {width}.")
        return width

    def as_ids(self) -> pa.Array:
        """The cells as they are written. Text becomes integers only where nothing is lost."""
        cells = self.cells
        if self.table.typed or not is_text(cells.type):
            return (cells if pa.types.is_integer(cells.type) else cells.cast(pa.large_string())).combine_chunks()
        cells = pc.utf8_trim_whitespace(cells).cast(pa.large_string())
        numbers = numerals.exact_integers(cells)
        return (cells if numbers is None else numbers).combine_chunks()

    @cached_property
    def distinct(self) -> float:
        """The share of the rows that a value of this column tells apart."""
        return len(self.cells.unique().drop_null()) / len(self.cells)

    @cached_property
    def integers(self) -> np.ndarray | None:
        if self.kind == "number" and pa.types.is_integer(self.numbers.type) and not self.numbers.null_count:
            return self.numbers.to_numpy()
        return None

    @property
    def is_vector(self) -> bool:
        """A list of tags or token ids, whose length varies, is no vector."""
        if self.kind != "list":
            return False
        return fold(self.name) in _VECTOR_NAMES or pc.count_distinct(pc.list_value_length(self.lists)).as_py() == 1

    @property
    def is_year(self) -> bool:
        return fold(self.name) in _YEARS and self.integers is not None

    @property
    def holds_dates(self) -> bool:
        dates = f"{numerals.YEAR_FIRST}|{numerals.YEAR_LAST}"
        return self.kind == "text" and bool(pc.all(pc.match_substring_regex(self.cells[:100], dates)).as_py())

    @property
    def is_index(self) -> bool:
        return self.name in self.table.index_columns or bool(_INDEX.fullmatch(fold(self.name)))

    @property
    def is_named_id(self) -> bool:
        if self.kind in ("list", "other"):
            return False
        if _MAYBE_ID.fullmatch(fold(self.name)):
            return (self.kind == "text" or self.integers is not None) and self.distinct == 1
        return bool(_ID.fullmatch(fold(self.name)) or _ID_SUFFIX.fullmatch(self.name))


def columns_of(table: Table) -> list[Column]:
    return [Column(table, position) for position in range(table.cells.num_columns)]


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def _present(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    cells = numerals.tidy(cells)
    return cells.filter(pc.invert(pc.match_substring_regex(cells, numerals.MISSING)))


def vector_columns(columns: Sequence[Column], width: int | None = None) -> list[Column]:
    """The list column if there is one, or else the numeric columns that are not ids. Queries know their `width`."""
    if lists := [column for column in columns if column.kind == "list"]:
        usual = [column for column in lists if fold(column.name) in _VECTOR_NAMES]
        if len(usual or lists) > 1:
            names = listing([column.name for column in lists])
            raise ValueError(f"has several columns of lists. Choose with --columns: {names}.")
        if usual or lists[0].is_vector or not _features(columns):
            return usual or lists
    features = _features(columns)
    if len(features) > 1 and len(features) != width and _is_unnamed_id(features[0], features[1:]):
        return features[1:]
    return features


def _features(columns: Sequence[Column]) -> list[Column]:
    numeric = [column for column in columns if column.kind in ("number", "flag")]
    return [c for c in numeric if not (c.is_index or c.is_named_id or fold(c.name) in _LABELS)]


def _is_unnamed_id(column: Column, others: Sequence[Column]) -> bool:
    """Whether the first numeric column is an id, going by its values."""
    values, table = column.integers, column.table
    if values is None or column.distinct < 1:
        return False
    counting = len(values) > 2 and bool((np.diff(values) == 1).all())
    if counting and len(values) >= 10:
        return True
    if column.position > 0:
        return False
    if not table.typed and pc.any(pc.match_substring_regex(column.cells, r"^0\d")).as_py():
        return True
    stems = {re.sub(r"\d+", "", other.name) for other in others}
    apart = not table.named or (len(stems) == 1 and re.sub(r"\d+", "", column.name) not in stems)
    fractions = len(others) > 1 and all(other.integers is None for other in others)
    return fractions and (counting or apart or len(values) >= 20)


def id_column(columns: Sequence[Column]) -> Column | None:
    """Of the columns outside the vector, the one that best names the rows."""

    def rank(column: Column) -> int | None:
        if column.kind in ("list", "flag") or pa.types.is_nested(column.cells.type):
            return None
        if fold(column.name) == "id":
            return 0
        if column.is_named_id and fold(column.name) != "index" and column.distinct == 1:
            return 1
        if column.kind == "text" and column.distinct > 0.5:
            return 2 if column.distinct == 1 or (column.position == 0 and not column.holds_dates) else 4
        if column.is_index or column.is_named_id or (column.position == 0 and column.integers is not None):
            return 3 if column.distinct == 1 and fold(column.name) not in _LABELS else None
        return None

    ranked = [(order, column) for column in columns if (order := rank(column)) is not None]
    return min(ranked, key=lambda pair: pair[0])[1] if ranked else None
