"""The arguments and options that commands share. A command takes a whole group by naming its dataclass."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from nearbound.cli.parsing import Argument, Option

if TYPE_CHECKING:
    from nearbound.files.choice import Choice
    from nearbound.files.source import Source


VECTOR_FORMATS = (
    "CSV, TSV, Excel, Parquet, Arrow, JSON Lines, .npy, .npz, .fvecs, .bvecs, word2vec or GloVe text, HDF5 or .ann."
)
_METRICS = (
    "cosine (the default), angular, dot, euclidean, sqeuclidean, manhattan, chebyshev, minkowski, hamming, jaccard, "
    "ts, ss or ts-ss."
)
_RECALL = "The least share of the true neighbours to find. Default: a saved index's own, or else 1, which is exact."
_METHODS = "auto (the default), scan or plain; or, with --recall, partitions, graph or forest."
_ANN_METRIC = "The metric that an .ann file was built with. It and --metric are each other's default."
_WHERE = "Only rows whose metadata passes, as in 'year>=2020', 'lang=ko' or 'lang in ko,ja'. Repeat it for more tests."
_COLUMNS = "The vector's columns: names, numbers from 1 or ranges, as in a,b,e:h."
SCALE_HELP = "Standardise each column, so that its unit does not matter."

Saved = Annotated[Path, Argument("INDEX", "A saved index.")]
Threads = Annotated[int | None, Option("--threads", "N", "Threads to work with. Default: all.", min=1)]
Ids = Annotated[list[str] | None, Option("--id", "ID", "A stored row. Repeat it for more.")]
Where = Annotated[list[str] | None, Option("--where", "TEST", _WHERE)]
IdColumn = Annotated[str | None, Option("--id-column", "COLUMN", "The column that names the rows.")]


@dataclass(frozen=True)
class Listing:
    k: Annotated[int, Option("-k", "N", "How many neighbours to list for each row.", min=1)] = 10
    output: Annotated[Path | None, Option("-o --output", "FILE", "Write a .csv, .tsv, .jsonl or .parquet file.")] = None
    ids: Ids = None
    where: Where = None
    show: Annotated[list[str] | None, Option("--show", "LIST", "Metadata columns to add to the results, or all.")] = (
        None
    )


@dataclass(frozen=True)
class Measure:
    metric: Annotated[str | None, Option("--metric", "NAME", _METRICS)] = None
    p: Annotated[float | None, Option("--p", "POWER", "The power of the minkowski metric.")] = None
    recall: Annotated[float | None, Option("--recall", "SHARE", _RECALL)] = None
    method: Annotated[str | None, Option("--method", "NAME", _METHODS)] = None
    trees: Annotated[int | None, Option("--trees", "N", "How many trees the forest has.", min=1)] = None
    split: Annotated[str | None, Option("--split", "NAME", "The forest's splits: two-means or random.")] = None
    scale: Annotated[bool, Option("--scale", None, SCALE_HELP)] = False
    threads: Threads = None


@dataclass(frozen=True)
class Columns:
    vector: Annotated[list[str] | None, Option("--columns", "LIST", _COLUMNS)] = None
    metadata: Annotated[
        list[str] | None, Option("--metadata", "LIST", "Columns that describe the rows and are no part of the vector.")
    ] = None
    exclude: Annotated[list[str] | None, Option("--exclude", "LIST", "Columns to leave out.")] = None
    id_column: IdColumn = None

    def choice(self, *filtered: str) -> "Choice":
        from nearbound.files.choice import Choice

        return Choice(self.vector or (), self.exclude or (), self.id_column, self.metadata or (), filtered)


@dataclass(frozen=True)
class Reading:
    encoding: Annotated[str, Option("--encoding", "NAME", "The encoding of text files, such as cp949.")] = "utf-8"
    decimal: Annotated[Literal[".", ","] | None, Option("--decimal", None, "The decimal mark. Default: detect.")] = None
    header: Annotated[
        bool | None, Option("--header/--no-header", None, "Whether the first row names the columns. Default: detect.")
    ] = None
    dataset: Annotated[
        str | None, Option("--dataset --sheet", "NAME", "The array or sheet to read, if FILE has several.")
    ] = None
    ann_dim: Annotated[int | None, Option("--ann-dim", "N", "The dimension of an .ann file.", min=1)] = None
    ann_metric: Annotated[str | None, Option("--ann-metric", "NAME", _ANN_METRIC)] = None

    def source(self, path: Path) -> "Source":
        from nearbound.files.source import Source

        return Source(path, self.encoding, self.header, self.decimal, self.dataset, self.ann_dim, self.ann_metric)


def share_ann_metric(given: dict[str, Any]) -> None:
    """One name serves both for reading an .ann file and for searching it."""
    if given.get("ann_dim"):
        name = given["ann_metric"] = given["ann_metric"] or given.get("metric")
        if "recall" in given and not given["metric"]:  # the other commands have defaults of their own
            given["metric"] = "cosine" if name == "angular" else name
