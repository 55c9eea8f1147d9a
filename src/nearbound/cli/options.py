"""The arguments and options that commands share. A command takes a whole group by naming its dataclass."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass, replace
from enum import StrEnum
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from nearbound.files.choice import Choice
    from nearbound.files.source import Source


class Mark(StrEnum):
    point = "."
    comma = ","


def option(name: str, metavar: str | None, help: str, **more: Any) -> Any:
    return Option(*name.split(), metavar=metavar, help=help, **more)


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

Saved = Annotated[Path, Argument(metavar="INDEX", help="A saved index.")]
Threads = Annotated[int | None, option("--threads", "N", "Threads to work with. Default: all.", min=1)]
Ids = Annotated[list[str] | None, option("--id", "ID", "A stored row. Repeat it for more.")]
Where = Annotated[list[str] | None, option("--where", "TEST", _WHERE)]
IdColumn = Annotated[str | None, option("--id-column", "COLUMN", "The column that names the rows.")]


@dataclass(frozen=True)
class Listing:
    k: Annotated[int, option("-k", "N", "How many neighbours to list for each row.", min=1)] = 10
    output: Annotated[Path | None, option("-o --output", "FILE", "Write a .csv, .tsv, .jsonl or .parquet file.")] = None
    ids: Ids = None
    where: Where = None
    show: Annotated[list[str] | None, option("--show", "LIST", "Metadata columns to add to the results, or all.")] = (
        None
    )


@dataclass(frozen=True)
class Measure:
    metric: Annotated[str | None, option("--metric", "NAME", _METRICS)] = None
    p: Annotated[float | None, option("--p", "POWER", "The power of the minkowski metric.")] = None
    recall: Annotated[float | None, option("--recall", "SHARE", _RECALL)] = None
    method: Annotated[str | None, option("--method", "NAME", _METHODS)] = None
    trees: Annotated[int | None, option("--trees", "N", "How many trees the forest has.", min=1)] = None
    split: Annotated[str | None, option("--split", "NAME", "The forest's splits: two-means or random.")] = None
    scale: Annotated[bool, option("--scale", None, "Standardise each column, so that its unit does not matter.")] = (
        False
    )
    threads: Threads = None


@dataclass(frozen=True)
class Columns:
    vector: Annotated[list[str] | None, option("--columns", "LIST", _COLUMNS)] = None
    metadata: Annotated[
        list[str] | None, option("--metadata", "LIST", "Columns that describe the rows and are no part of the vector.")
    ] = None
    exclude: Annotated[list[str] | None, option("--exclude", "LIST", "Columns to leave out.")] = None
    id_column: IdColumn = None

    def choice(self, *filtered: str) -> "Choice":
        from nearbound.files.choice import Choice

        return Choice(self.vector or (), self.exclude or (), self.id_column, self.metadata or (), filtered)


@dataclass(frozen=True)
class Reading:
    encoding: Annotated[str, option("--encoding", "NAME", "The encoding of text files, such as cp949.")] = "utf-8"
    decimal: Annotated[Mark | None, option("--decimal", None, "The decimal mark. Default: detect.")] = None
    header: Annotated[
        bool | None, option("--header/--no-header", None, "Whether the first row names the columns. Default: detect.")
    ] = None
    dataset: Annotated[
        str | None, option("--dataset --sheet", "NAME", "The array or sheet to read, if FILE has several.")
    ] = None
    ann_dim: Annotated[int | None, option("--ann-dim", "N", "The dimension of an .ann file.", min=1)] = None
    ann_metric: Annotated[str | None, option("--ann-metric", "NAME", _ANN_METRIC)] = None

    def source(self, path: Path) -> "Source":
        from nearbound.files.source import Source

        decimal = self.decimal and self.decimal.value
        return Source(path, self.encoding, self.header, decimal, self.dataset, self.ann_dim, self.ann_metric)


def _share_metric(given: dict[str, Any]) -> None:
    """One name serves both for reading an .ann file and for searching it."""
    reading, measure = given.get("reading"), given.get("measure")
    if reading and reading.ann_dim:
        metric = measure.metric if isinstance(measure, Measure) else given.get("metric")
        given["reading"] = replace(reading, ann_metric=reading.ann_metric or metric)
        if isinstance(measure, Measure) and not metric:
            given["measure"] = replace(
                measure, metric={"angular": "cosine"}.get(reading.ann_metric, reading.ann_metric)
            )


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each dataclass parameter as options, and hand the command the dataclass."""
    own = inspect.signature(command).parameters
    grouped = [name for name in own if is_dataclass(own[name].annotation)]
    groups = {name: inspect.signature(own[name].annotation).parameters for name in grouped}

    @wraps(command)
    def run(**given: Any) -> None:
        for name, fields in groups.items():
            given[name] = own[name].annotation(**{field: given.pop(field) for field in fields})
        _share_metric(given)
        command(**given)

    flat = [p.replace(kind=p.KEYWORD_ONLY) for name in own for p in groups.get(name, {name: own[name]}).values()]
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in flat}
    return run
