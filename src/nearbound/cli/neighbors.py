"""The `search` and `similar` commands."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

import nearbound
from nearbound.cli import options
from nearbound.cli.terminal import progress_bars

_Queries = Annotated[
    Path | None,
    typer.Argument(
        metavar="[QUERIES]",
        help='The rows to search for, in any of these formats. Default: the "test" array of an HDF5 or .npz FILE.',
    ),
]
_QueryHeader = Annotated[bool | None, typer.Option("--query-header/--no-query-header", help="The same for QUERIES.")]
_QueryDataset = Annotated[
    str | None, typer.Option("--query-dataset", "--query-sheet", metavar="NAME", help="The same for QUERIES.")
]


def search(
    file: options.Data,
    queries: _Queries = None,
    k: options.K = 10,
    output: options.Output = None,
    metric: options.Metric = "cosine",
    p: options.P = None,
    recall: options.Recall = 1.0,
    threads: options.Threads = None,
    columns: options.Columns = None,
    exclude: options.Exclude = None,
    id_column: options.IdColumn = None,
    scale: options.Scale = False,
    encoding: options.Encoding = "utf-8",
    decimal: options.Decimal = None,
    header: options.Header = None,
    query_header: _QueryHeader = None,
    dataset: options.Dataset = None,
    query_dataset: _QueryDataset = None,
) -> None:
    """Find the rows of FILE that are nearest to each row of QUERIES."""
    from nearbound.cli import inputs, results
    from nearbound.files.source import Source
    from nearbound.files.vectors import Choice

    if queries is None and not query_dataset:
        if file.suffix.lower() not in (".hdf5", ".h5", ".npz"):
            raise ValueError("search needs a file of queries too. To compare one file's rows, use 'nearbound similar'.")
        query_dataset = "test"
    source = Source(file, encoding, header, decimal and decimal.value, dataset)
    query_source = replace(source, path=queries or file, header=query_header, dataset=query_dataset, queries=True)
    results.check(output, [file, query_source.path])
    with progress_bars():
        choice = Choice(columns or (), exclude or (), id_column)
        data, asked = inputs.load([source, query_source], choice, scale, metric)
        if recall == 1:
            found = nearbound.search(asked.values, data.values, k, metric=metric, p=p, threads=threads)
        else:
            index = nearbound.Index(data.values, metric=metric, p=p, recall=recall, threads=threads)
            found = index.search(asked.values, k)
    results.deliver(results.neighbor_table(found.ids, found.distances, asked.ids, data.ids), found.ids.size, output)


def similar(
    file: options.Data,
    k: options.K = 10,
    output: options.Output = None,
    metric: options.Metric = "cosine",
    p: options.P = None,
    recall: options.Recall = 1.0,
    threads: options.Threads = None,
    columns: options.Columns = None,
    exclude: options.Exclude = None,
    id_column: options.IdColumn = None,
    scale: options.Scale = False,
    encoding: options.Encoding = "utf-8",
    decimal: options.Decimal = None,
    header: options.Header = None,
    dataset: options.Dataset = None,
) -> None:
    """List the nearest other rows of every row in FILE."""
    from nearbound.cli import inputs, results
    from nearbound.files.source import Source
    from nearbound.files.vectors import Choice

    results.check(output, [file])
    with progress_bars():
        source = Source(file, encoding, header, decimal and decimal.value, dataset)
        (data,) = inputs.load([source], Choice(columns or (), exclude or (), id_column), scale, metric)
        found = nearbound.Index(data.values, metric=metric, p=p, recall=recall, threads=threads).similar(k=k)
    results.deliver(results.neighbor_table(found.ids, found.distances, data.ids, data.ids), found.ids.size, output)
