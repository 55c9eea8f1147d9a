"""The `cluster` command."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nearbound.cli.options import Columns, Reading, Threads
from nearbound.cli.texts import FORMATS, TextInput, Weighting

_File = Annotated[Path, Argument(metavar="FILE", help=f"A saved index, a file of vectors, or texts: {FORMATS}.")]
_METRICS = "euclidean, cosine, manhattan or ts-ss. Default: a saved index's own, cosine for texts, or else euclidean."
_RESTARTS = "How many runs to keep the best of. Default: 10 up to 5,000 rows, or else 1."
_WEIGHTING = "How to weigh the terms of texts. Default: bm25."
_MODEL = "Embed texts with a sentence model: its Hugging Face name or its folder."
_LABELS = "A column of known classes, to score the clusters against. It is no part of the vector."


@dataclass(frozen=True)
class Fitting:
    k: Annotated[int, Option("-k", "--clusters", metavar="N", help="How many clusters to make.", min=1)] = 8
    metric: Annotated[str | None, Option("--metric", metavar="NAME", help=_METRICS)] = None
    scale: Annotated[bool, Option("--scale", help="Standardise each column, so that its unit does not matter.")] = False
    restarts: Annotated[int | None, Option("--restarts", metavar="N", help=_RESTARTS, min=1)] = None
    seed: Annotated[int, Option("--seed", metavar="N", help="Picks the first centres.", min=0, max=2**32 - 1)] = 0
    labels: Annotated[str | None, Option("--labels", metavar="COLUMN", help=_LABELS)] = None
    weighting: Annotated[Weighting | None, Option("--weighting", help=_WEIGHTING)] = None
    model: Annotated[str | None, Option("--model", metavar="NAME", help=_MODEL)] = None
    threads: Threads = None


@dataclass(frozen=True)
class Outputs:
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="FILE", help="Write each row's cluster to a .csv, .tsv, .jsonl or .parquet."),
    ] = None
    summary: Annotated[
        Path | None,
        Option("--summary", metavar="FILE", help="Write each cluster's size and top terms or nearest rows."),
    ] = None
    distances: Annotated[
        Path | None, Option("--distances", metavar="FILE", help="Write the distances between the centres.")
    ] = None
    plot: Annotated[Path | None, Option("--plot", metavar="FILE", help="Draw the clusters: .png, .svg or .pdf.")] = None
    top: Annotated[int, Option("--top", metavar="N", help="Terms or rows to list for a cluster.", min=1, max=100)] = 5


def cluster(
    file: _File, fitting: Fitting, outputs: Outputs, text: TextInput, columns: Columns, reading: Reading
) -> None:
    """Group the rows or texts of FILE by k-means. A terminal gets the clusters, and a pipe each row's cluster."""
    from nearbound.cli import clustered

    clustered.check(outputs, file)
    clustered.run(clustered.read(file, fitting, text, columns, reading), fitting, outputs)
