"""What a reader is told, and what it returns."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from nearbound.runtime.progress import report


class Undecodable(ValueError):
    """A file that is not text in the encoding given."""


@dataclass(frozen=True)
class Source:
    """A file, and what the user said about how to read it. None leaves a choice to the reader."""

    path: Path
    encoding: str = "utf-8"
    header: bool | None = None
    decimal: str | None = None
    dataset: str | None = None  # the array or sheet, in a file that holds several
    ann_dim: int | None = None  # what an Annoy index was built with
    ann_metric: str | None = None
    queries: bool = False  # which half of a file that holds both data and queries
    spaces: bool = True  # whether spaces may set columns apart
    prose: bool = False  # whether the table is read for its texts, so that numbers say nothing about its separator

    def text(self) -> bytearray:
        """The file as UTF-8, with every line ending in a line feed."""
        data, size = bytearray(), self.path.stat().st_size
        try:
            with self.path.open(encoding=self.encoding) as file:
                while chunk := file.read(1 << 22):
                    data += chunk.encode() if data else chunk.removeprefix("\ufeff").encode()
                    report(f"Reading {self.path.name}", min(len(data), size), size)
        except (UnicodeError, LookupError) as error:
            raise Undecodable(
                f"cannot be read as {self.encoding} text. Name its encoding with --encoding: cp949 (Korean), "
                "cp932 (Japanese Shift JIS), cp1252 (Western European) or utf-16 (Excel's Unicode text)."
            ) from error
        if data.find(b"\0", 0, 1 << 20) >= 0:
            raise Undecodable("is not text, or is UTF-16. If it is UTF-16, give --encoding utf-16-le.")
        if not data.endswith(b"\n"):
            data += b"\n"
        return data

    def choose(self, names: Sequence[str], usual: Sequence[str] = ()) -> str:
        """Which of the file's arrays or sheets to read: the one asked for, the only one, or one with a usual name."""
        folded = {fold(name): name for name in names}
        for name in [self.dataset] if self.dataset else names if len(names) == 1 else usual:
            if fold(name) in folded:
                return name if name in names else folded[fold(name)]
        if not names:
            raise ValueError("holds no vectors.")
        kind = "array" if self.path.suffix.lower() in (".npz", ".hdf5", ".h5") else "sheet"
        option = f"--{'query-' * self.queries}{'dataset' if kind == 'array' else kind}"
        problem = f"has nothing named {self.dataset!r}" if self.dataset else f"holds several {kind}s"
        raise ValueError(f"{problem}. Choose with {option}: {listing(names, 20)}.")


@dataclass
class Matrix:
    values: np.ndarray
    ids: pa.Array | None = None
    notes: list[str] = field(default_factory=list)


@dataclass
class Table:
    cells: pa.Table  # without a header, the columns are named "1", "2", ...
    named: bool = True
    lines: np.ndarray | None = None  # each row's number as an editor or a spreadsheet shows it
    typed: bool = True  # False where the format cannot tell the text "12" from the number
    decimal: str | None = None
    id_column: int | None = None  # set where the format itself says so
    index_columns: Sequence[str] = ()  # written by pandas
    notes: list[str] = field(default_factory=list)
    separator: str | None = None  # of a text table whose cells may be quoted
    sheet: Any = None  # of a workbook, with its cells in their own types

    def place(self, row: int, column: int) -> str:
        name = self.cells.field(column).name
        return f"{self.line(row)}, column {repr(name) if self.named and name else column + 1}"

    def line(self, row: int) -> str:
        return f"row {row} (counting from 0)" if self.lines is None else f"line {self.lines[row]}"


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def fold(name: str) -> str:
    """A name without the differences that people do not see or mean."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").replace("-", " ").split())


def listing(names: Sequence[str], most: int = 8) -> str:
    shown = names if len(names) <= most else [*names[: most - 2], "...", names[-1]]
    return ", ".join(name or "(unnamed)" for name in shown)
