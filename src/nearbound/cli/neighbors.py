"""The `search` and `similar` commands."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from nearbound.cli.options import Columns, DataOrIndex, Listing, Measure, Reading
from nearbound.cli.terminal import note, progress_bars

_Queries = Annotated[
    Path | None,
    typer.Argument(
        metavar="[QUERIES]",
        help="The rows to search for, in any of these formats. Default: the rows named by --id, or the "
        '"test" array of an HDF5 or .npz FILE.',
    ),
]
_QueryHeader = Annotated[bool | None, typer.Option("--query-header/--no-query-header", help="--header, for QUERIES.")]
_QueryDataset = Annotated[
    str | None, typer.Option("--query-dataset", "--query-sheet", metavar="NAME", help="--dataset, for QUERIES.")
]
_NO_MATCH = "No neighbour passes --where."


def search(
    file: DataOrIndex,
    queries: _Queries = None,
    *,
    listing: Listing,
    measure: Measure,
    columns: Columns,
    reading: Reading,
    query_header: _QueryHeader = None,
    query_dataset: _QueryDataset = None,
) -> None:
    """Find the rows of FILE that are nearest to each row of QUERIES."""
    from nearbound.cli import results, saved
    from nearbound.cli.searched import Searched

    if listing.ids and (queries or query_dataset):
        raise ValueError("search takes a file of queries or --id, not both.")
    if not (listing.ids or queries or query_dataset):
        if file.suffix.lower() not in (".hdf5", ".h5", ".npz"):
            raise ValueError(
                "search needs a file of queries too, or --id. To compare one file's rows, use 'nearbound similar'."
            )
        query_dataset = "test"
    if saved.is_saved(file):  # which leaves only the queries for these options to be about
        query_header = reading.header if query_header is None else query_header
        query_dataset = query_dataset or reading.dataset
    source = replace(reading.source(queries or file), header=query_header, dataset=query_dataset, queries=True)
    source.path.stat()  # a mistyped name should not wait for the data to be read
    results.check(listing.output, [file, source.path])
    with progress_bars():
        searched = Searched(file, listing, measure, columns, reading)
        if listing.ids:
            keys = searched.keys(listing.ids)
            values, labels = searched.vectors(keys), searched.labels(keys)
        else:
            asked = searched.read_queries(source)
            values, labels = asked.values, asked.ids
        found = searched.search(values)
    if listing.where and not found.ids.size:
        note(_NO_MATCH)
    results.deliver(*results.neighbor_table(found, labels, searched.describe), listing.output)


def similar(file: DataOrIndex, listing: Listing, measure: Measure, columns: Columns, reading: Reading) -> None:
    """List the nearest other rows of every row in FILE, or of those named by --id."""
    from nearbound.cli import results
    from nearbound.cli.searched import Searched

    results.check(listing.output, [file])
    with progress_bars():
        searched = Searched(file, listing, measure, columns, reading)
        keys = searched.keys(listing.ids)
        found, keep = searched.similar(keys)
    if listing.where and not found.ids.size:
        note(_NO_MATCH)
    results.deliver(*results.neighbor_table(found, searched.labels(keys), searched.describe, keep), listing.output)
