"""The `report` command."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from nearbound.cli.options import Columns, Reading, Threads
from nearbound.cli.parsing import Argument, Option
from nearbound.cli.texts import TextInput

_FILE = "A file of vectors, a folder of .npy or Parquet files, a saved index, or texts."
_OUTPUT = "The page to write. Default: FILE's name with -report.html, in the current folder."
_LABELS = "A column of classes or amounts, to tell which metric fits them. It is no part of the vector."
_METRIC = "The distance whose neighbours count. Default: a saved index's own, or the labels' best, or else cosine."


@dataclass(frozen=True)
class Options:
    output: Annotated[Path | None, Option("-o --output", "FILE", _OUTPUT)] = None
    labels: Annotated[str | None, Option("--labels", "COLUMN", _LABELS)] = None
    metric: Annotated[str | None, Option("--metric", "NAME", _METRIC)] = None
    p: Annotated[float | None, Option("--p", "POWER", "The power of the minkowski metric.")] = None
    seed: Annotated[int, Option("--seed", "N", "Seeds the samples.", min=0, max=2**32 - 1)] = 0
    threads: Threads = None


def report(
    file: Annotated[Path, Argument("FILE", _FILE)],
    options: Options,
    text: TextInput,
    columns: Columns,
    reading: Reading,
) -> None:
    """Write an HTML page on what the rows of FILE are like, how far they can shrink, and which metric suits them."""
    from nearbound.cli import reporting

    reporting.run(file, options, text, columns, reading)
