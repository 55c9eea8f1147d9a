"""The `cluster` command."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from nearbound.cli.options import SCALE_HELP, Columns, Reading, Threads
from nearbound.cli.parsing import Argument, Option
from nearbound.cli.texts import FORMATS, TextInput, Weighting

_File = Annotated[Path, Argument("FILE", f"A saved index, a file of vectors, or texts: {FORMATS}.")]
_METRICS = "euclidean, cosine, manhattan or ts-ss. Default: a saved index's own, cosine for texts, or else euclidean."
_RESTARTS = "How many runs to keep the best of. Default: 10 up to 5,000 rows, or else 1."
_WEIGHTING = "How to weigh the terms of texts. Default: bm25."
_MODEL = "Embed texts with a sentence model: its Hugging Face name or its folder."
_LABELS = "A column of known classes, to score the clusters against. It is no part of the vector."


@dataclass(frozen=True)
class Fitting:
    k: Annotated[int, Option("-k --clusters", "N", "How many clusters to make.", min=1)] = 8
    metric: Annotated[str | None, Option("--metric", "NAME", _METRICS)] = None
    scale: Annotated[bool, Option("--scale", None, SCALE_HELP)] = False
    restarts: Annotated[int | None, Option("--restarts", "N", _RESTARTS, min=1)] = None
    seed: Annotated[int, Option("--seed", "N", "Picks the first centres.", min=0, max=2**32 - 1)] = 0
    labels: Annotated[str | None, Option("--labels", "COLUMN", _LABELS)] = None
    weighting: Annotated[Weighting | None, Option("--weighting", None, _WEIGHTING)] = None
    model: Annotated[str | None, Option("--model", "NAME", _MODEL)] = None
    threads: Threads = None


@dataclass(frozen=True)
class Outputs:
    output: Annotated[
        Path | None,
        Option("-o --output", "FILE", "Write each row's cluster to a .csv, .tsv, .jsonl or .parquet."),
    ] = None
    summary: Annotated[
        Path | None,
        Option("--summary", "FILE", "Write each cluster's size and top terms or nearest rows."),
    ] = None
    distances: Annotated[Path | None, Option("--distances", "FILE", "Write the distances between the centres.")] = None
    plot: Annotated[Path | None, Option("--plot", "FILE", "Draw the clusters: .png, .svg or .pdf.")] = None
    top: Annotated[int, Option("--top", "N", "Terms or rows to list for a cluster.", min=1, max=100)] = 5


def cluster(
    file: _File, fitting: Fitting, outputs: Outputs, text: TextInput, columns: Columns, reading: Reading
) -> None:
    """Group the rows or texts of FILE by k-means. A terminal gets the clusters, and a pipe each row's cluster."""
    from nearbound.cli import clustered

    clustered.check(outputs, file)
    clustered.run(clustered.read(file, fitting, text, columns, reading), fitting, outputs)
