"""The `search` and `similar` commands."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from nearbound.cli.options import Listing
from nearbound.cli.parsing import Argument, Option
from nearbound.cli.terminal import note, progress_bars
from nearbound.cli.texts import AnyData, Handling

_Queries = Annotated[
    Path | None,
    Argument(
        "QUERIES",
        "The rows to search for, in any of these formats. Default: the rows named by --id, or the "
        '"test" array of an HDF5 or .npz FILE.',
    ),
]
_QueryHeader = Annotated[bool | None, Option("--query-header/--no-query-header", None, "--header, for QUERIES.")]
_QueryDataset = Annotated[str | None, Option("--query-dataset --query-sheet", "NAME", "--dataset, for QUERIES.")]
_Texts = Annotated[list[str] | None, Option("--text", "TEXT", "A text to search for. Repeat it for more.")]


def _opened(file: Path, listing: Listing, how: Handling, by_text: bool = False) -> Any:
    def vectors() -> Any:
        from nearbound.cli.searched import Searched

        return Searched(file, listing, how)

    def texts() -> Any:
        from nearbound.cli.documents import SearchedTexts

        return SearchedTexts(file, listing, how)

    return texts() if by_text else how.either(file, vectors, texts)


def _deliver(listing: Listing, found: Any, keep: Any, labels: Any, describe: Any) -> None:
    from nearbound.cli import results

    table, length = results.neighbor_table(found, labels, describe, keep)
    if not length and listing.where:
        note("No neighbour passes --where.")
    elif not length and keep is not None:
        note("No document matches.")
    results.deliver(table, length, listing.output)


def search(
    file: AnyData,
    queries: _Queries = None,
    *,
    texts: _Texts = None,
    listing: Listing,
    how: Handling,
    query_header: _QueryHeader = None,
    query_dataset: _QueryDataset = None,
) -> None:
    """Find the rows of FILE that are nearest to each row of QUERIES, or to a text."""
    import pyarrow as pa

    from nearbound.cli import results, saved

    if listing.ids and (queries or query_dataset):
        raise ValueError("search takes a file of queries or --id, not both.")
    if texts and (listing.ids or queries or query_dataset):
        raise ValueError("search takes --text, a file of queries or --id, but only one of them.")
    if not (listing.ids or queries or query_dataset or texts):
        if file.suffix.lower() not in (".hdf5", ".h5", ".npz"):
            raise ValueError(
                "search needs a file of queries too, or --id, or --text. "
                "To compare one file's rows, use 'nearbound similar'."
            )
        query_dataset = "test"
    if saved.is_saved(file):  # which leaves only the queries for these options to be about
        query_header = how.reading.header if query_header is None else query_header
        query_dataset = query_dataset or how.reading.dataset
    source = replace(how.reading.source(queries or file), header=query_header, dataset=query_dataset, queries=True)
    if queries and not (queries.suffix or queries.exists()):
        raise ValueError(f"{queries}: No such file. To search for these words, put --text before them.")
    source.path.stat()  # a mistyped name should not wait for the data to be read
    results.check(listing.output, [file, source.path])
    with progress_bars():
        searched = _opened(file, listing, how, bool(texts))
        describe, keys = searched.describe, searched.keys(listing.ids) if listing.ids else None
        if texts:
            found, keep = hits = searched.search(texts)
            labels, describe = pa.array(texts), searched.describing(texts, hits)
        else:
            asked, labels = (
                searched.read_queries(source) if keys is None else (searched.rows(keys), searched.labels(keys))
            )
            found, keep = searched.search(asked, stored=keys is not None)
    _deliver(listing, found, keep, labels, describe)


def similar(file: AnyData, listing: Listing, how: Handling) -> None:
    """List the nearest other rows of every row in FILE, or of those named by --id."""
    from nearbound.cli import results

    results.check(listing.output, [file])
    with progress_bars():
        searched = _opened(file, listing, how)
        keys = searched.keys(listing.ids)
        found, keep = searched.similar(keys)
    _deliver(listing, found, keep, searched.labels(keys), searched.describe)
