"""Samples what a report is given: a matrix, texts or an index."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse

from nearbound.files.streams import draw
from nearbound.index.arrays import as_matrix
from nearbound.index.index import Index
from nearbound.report.study import Sample, sample_size

_VALUES_AT_ONCE = 2**22


@dataclass(frozen=True)
class Source:
    sample: Sample
    picks: np.ndarray  # which of all the rows the sample holds
    batches: Iterable[Any]  # all the rows
    metric: str | None = None  # None leaves it to the labels
    p: float | None = None
    terms: np.ndarray | None = None  # the columns' names, where they stand for words
    arguments: tuple[str, ...] = ()  # that an index needs to make the same rows
    column_name: Callable[[int], str] = "column {} (from 0)".format


def _plain(cell: Any) -> Any:
    """None for every kind of gap, and text for what is no number."""
    if isinstance(cell, str):
        return cell or None
    if str(cell) in ("None", "nan", "inf", "-inf", "<NA>", "NaT"):
        return None
    if isinstance(cell, float | np.floating):  # a gap turns a column of integers into floats
        return int(number) if (number := float(cell)).is_integer() and abs(number) < 2**53 else number
    return cell if isinstance(cell, int | np.integer) else str(cell)


def as_objects(column: Any) -> np.ndarray:
    cells = column.to_pylist() if hasattr(column, "to_pylist") else getattr(column, "tolist", lambda: column)()
    return np.fromiter(map(_plain, cells), object, len(cells))


def _picked(column: Any, picks: np.ndarray, count: int, name: str) -> np.ndarray | None:
    if column is None:
        return None
    if isinstance(column, str):
        raise TypeError(f"{name} must list a value for each row. Only an index has columns to name, as {column!r}.")
    if len(column) != count:
        raise ValueError(f"There are {count:,} rows but {len(column):,} {name}.")
    if isinstance(column, np.ndarray):
        return as_objects((column[:, 0] if column.shape[1:] == (1,) else column)[picks])
    return as_objects(column.take(picks)) if hasattr(column, "take") else as_objects(column)[picks]


def weighting_metric(metric: str | None) -> str:
    """Term weights keep their lengths, which cosine ignores and other metrics need. Only for dot do they not."""
    return "dot" if (metric or "").lower() == "dot" else "euclidean"


def _of_matrix(data: Any, labels: Any, ids: Any, texts: Any, seed: int) -> Source:
    is_sparse = scipy.sparse.issparse(data)
    rows = scipy.sparse.csr_array(data) if is_sparse else as_matrix(data, "data")
    count, dim = rows.shape
    picks, step = draw(count, sample_size(count, dim, is_sparse), seed), max(1, _VALUES_AT_ONCE // dim)
    texts = _picked(texts, picks, count, "texts")
    names = _picked(ids, picks, count, "ids") if ids is not None else picks if texts is None else texts
    sample = Sample(rows[picks], names, _picked(labels, picks, count, "labels"), texts)
    source = Source(sample, picks, [rows] if is_sparse else (rows[n : n + step] for n in range(0, count, step)))
    columns = list(getattr(data, "columns", ()))
    return replace(source, column_name=lambda n: f"column {columns[n]!r}") if len(columns) == dim else source


def _of_texts(texts: Any, labels: Any, ids: Any, metric: str | None, seed: int, **options: Any) -> Source:
    from nearbound.text.terms.weights import term_matrix

    rows, terms = term_matrix(texts, metric=weighting_metric(metric), **options)
    return replace(_of_matrix(rows, labels, ids, texts, seed), terms=terms)


def _column(metadata: Any, name: str) -> Any:
    if name not in (known := [] if metadata is None else metadata.column_names):
        raise ValueError(f"The index has no column {name!r}. It has: {', '.join(known) or 'none'}.")
    return metadata[name]


def _of_documents(index: Any, labels: Any, ids: Any, metric: str, seed: int, threads: int | None) -> Source:
    items, facts = index.get(index.ids), index.describe()
    labels = _column(items.metadata, labels) if isinstance(labels, str) else labels
    # Its own rows may have lost their lengths, so they serve only where its texts cannot be weighed again.
    if facts["model"] or (facts["tokenizer"] and index.tokenizer is None):
        source = replace(_of_matrix(index.vectors, labels, ids, items.texts, seed), terms=index.terms)
    else:
        options = {"weighting": facts["weighting"], "tokenizer": index.tokenizer, "threads": threads}
        source = _of_texts(items.texts, labels, ids, metric, seed, **options)
    arguments = {
        f'weighting="{facts["weighting"]}"': facts["weighting"] not in (None, "tfidf"),
        "tokenizer=tokenizer": facts["tokenizer"],
        f"model={facts['model']!r}": facts["model"],
    }
    return replace(source, arguments=tuple(argument for argument, applies in arguments.items() if applies))


def _of_index(index: Index, labels: Any, ids: Any, seed: int) -> Source:
    """Its rows are read a batch at a time, since they may not fit in memory."""
    own = index.ids
    first = index.get(own[:1]).vectors
    count, dim, is_sparse = len(own), first.shape[1], scipy.sparse.issparse(first)
    picks, step = draw(count, sample_size(count, dim, is_sparse), seed), max(1, _VALUES_AT_ONCE // dim)
    rows, metadata = index.get(own[picks])
    sample = Sample(
        rows,
        as_objects(own[picks]) if ids is None else _picked(ids, picks, count, "ids"),
        as_objects(_column(metadata, labels)) if isinstance(labels, str) else _picked(labels, picks, count, "labels"),
    )
    step = count if is_sparse else step
    return Source(sample, picks, (index.get(own[n : n + step]).vectors for n in range(0, count, step)))


def _holds_texts(data: Any) -> bool:
    if scipy.sparse.issparse(data) or np.ndim(data[:1] if isinstance(data, list | tuple) else data) != 1:
        return False
    first: Any = next(iter(data), None)
    return isinstance(first.as_py() if hasattr(first, "as_py") else first, str)


def source_of(
    data: Any, labels: Any, ids: Any, metric: str | None, p: float | None, seed: int, threads: int | None
) -> Source:
    if hasattr(type(data), "similar"):
        if not len(data):
            raise ValueError("The index holds no rows.")
        if metric is None:
            facts = data.describe()
            metric, p = facts["metric"], facts["p"] if p is None else p
        is_text = hasattr(type(data), "terms")
        source = (
            _of_documents(data, labels, ids, metric, seed, threads) if is_text else _of_index(data, labels, ids, seed)
        )
    elif _holds_texts(data):
        source = _of_texts(data, labels, ids, metric, seed, threads=threads)
    else:
        source = _of_matrix(data, labels, ids, None, seed)
    return replace(source, metric=metric, p=p)
