"""Picks the reader for a file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pyarrow as pa

from nearbound.files import ann_vectors, arrays, delimited, tables
from nearbound.files.source import Matrix, Source, Table
from nearbound.runtime.progress import report

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_TABLE_READERS: dict[str, Callable[[Source], Table]] = {
    **dict.fromkeys([".csv", ".tsv", ".txt", ".vec", ".tab", ".dat"], delimited.read_delimited),
    **dict.fromkeys(WORKBOOKS, tables.read_excel),
    **dict.fromkeys([".parquet", ".pq"], tables.read_parquet),
    **dict.fromkeys([".arrow", ".feather", ".ipc"], tables.read_arrow),
    **dict.fromkeys([".jsonl", ".ndjson"], tables.read_json_lines),
}
READERS: dict[str, Callable[[Source], Matrix | Table]] = {
    **_TABLE_READERS,
    ".npy": arrays.read_npy,
    ".npz": arrays.read_npz,
    **dict.fromkeys(arrays.VECS_TYPES, arrays.read_vecs),
    **dict.fromkeys([".hdf5", ".h5"], arrays.read_hdf5),
    ".ann": ann_vectors.read_ann,
}


def is_table(source: Source) -> bool:
    """Whether the file's format is one of tables, and not of arrays."""
    return source.path.suffix.lower() in _TABLE_READERS and not source.path.is_dir()


def read(source: Source) -> Matrix | Table:
    reader = READERS.get(source.path.suffix.lower())
    if source.path.is_dir():
        raise ValueError("is a folder, not a file.")
    size = source.path.stat().st_size
    if reader is None:
        raise ValueError(f"is not of a known format. The extensions read are {', '.join(READERS)}.")
    if not size:
        raise ValueError("is empty.")
    report(f"Reading {source.path.name}", 0, size)
    content = reader(source)
    report(f"Reading {source.path.name}", size, size)
    return content


@contextmanager
def naming(source: Source) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"{source.path}: {error.strerror or error}.") from error
    except (ValueError, pa.ArrowException) as error:
        raise ValueError(f"{source.path}: {error}") from error
