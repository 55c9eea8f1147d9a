"""Writes tables as CSV, JSON Lines or Parquet, a batch at a time."""

import codecs
import csv
import io
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from nearbound.files.replacing import replacing, require_not_among
from nearbound.files.source import is_text

# These suit both Python and Arrow.
_FORMULA = r"^(\s*[-=+@]|[\t\r])"
_NEGATIVE = r"^-[0-9]+([.,][0-9]+)?(e[-+]?[0-9]+)?$"  # as a sheet's cells are read


def write_csv(batches: pa.RecordBatchReader, file: BinaryIO, separator: str = ",", excel: bool = False) -> None:
    if excel:
        file.write(codecs.BOM_UTF8)  # without it, Excel reads the file in the system's legacy encoding
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=separator, batch_size=1 << 14)
    header = io.StringIO()  # Arrow would quote every name
    names = [name if re.match(_NEGATIVE, name) else re.sub(_FORMULA, r"'\1", name) for name in batches.schema.names]
    csv.writer(header, delimiter=separator).writerow(names)
    file.write(header.getvalue().removesuffix("\r\n").encode() + b"\n")
    for batch in batches:
        pyarrow.csv.write_csv(pa.record_batch(list(map(_for_csv, batch.columns)), batch.schema.names), file, options)


def _for_csv(cells: pa.Array) -> pa.Array:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if not _is_simple(cells.type):
        return _dumped(cells)
    if not is_text(cells.type):
        return cells
    is_number = pc.match_substring_regex(cells, _NEGATIVE)
    return pc.if_else(is_number, cells, pc.replace_substring_regex(cells, _FORMULA, r"'\1"))


def _is_simple(kind: pa.DataType) -> bool:
    tests = is_text, pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_temporal
    return any(test(kind) for test in (*tests, pa.types.is_decimal))


def _dumped(cells: pa.Array) -> pa.Array:
    """Lists, records and the like, as JSON."""
    return pa.array([None if cell is None else _dumps(cell) for cell in cells.to_pylist()], pa.string())


def _dumps(cell: object) -> str:
    text = json.dumps(cell, ensure_ascii=False, default=str)
    if "NaN" in text or "Infinity" in text:  # JSON has neither, so they become null
        return json.dumps(json.loads(text, parse_constant=lambda _: None), ensure_ascii=False)
    return text


def write_json_lines(batches: pa.RecordBatchReader, file: BinaryIO) -> None:
    for batch in batches:
        parts: list[str | pa.Array] = []
        for name, cells in zip(batch.schema.names, batch.columns, strict=True):
            parts += [f"{',' if parts else '{'}{json.dumps(name)}:", _as_json(cells).fill_null("null")]
        lines = pc.binary_join_element_wise(*parts, "}\n", "")
        file.write(pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_buffer())


def _as_json(cells: pa.Array) -> pa.Array:
    if not _is_simple(cells.type):
        return _dumped(cells)
    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_finite(cells), cells, None)  # JSON has no infinity
    text = cells.cast(pa.string())
    if not (is_text(cells.type) or pa.types.is_temporal(cells.type)):
        return text
    quoted = pc.binary_join_element_wise('"', text, '"', "")
    special = pc.match_substring_regex(text, r'["\\\x00-\x1f]').fill_null(False)
    escaped = [json.dumps(cell, ensure_ascii=False) for cell in text.filter(special).to_pylist()]
    return pc.replace_with_mask(quoted, special, pa.array(escaped, pa.string()))


def write_parquet(batches: pa.RecordBatchReader, file: BinaryIO) -> None:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetWriter(file, batches.schema) as writer:
        for batch in batches:
            writer.write_batch(batch)


WRITERS: dict[str, Callable[[pa.RecordBatchReader, BinaryIO], None]] = {
    ".csv": partial(write_csv, excel=True),
    ".tsv": partial(write_csv, separator="\t", excel=True),
    ".jsonl": write_json_lines,
    ".ndjson": write_json_lines,
    ".parquet": write_parquet,
}


def check_destination(path: Path, inputs: Iterable[Path]) -> None:
    """Refuse now what `write_table` would refuse after the work is done, and any path that is also an input."""
    if path.suffix.lower() not in WRITERS:
        raise ValueError(f"cannot write {path}: the name must end in one of {', '.join(WRITERS)}.")
    check_writable(path, inputs)


def require_apart(paths: dict[str, Path | None]) -> None:
    """Refuse two options that name one file to write."""
    options: dict[Path, str] = {}
    for option, path in paths.items():
        if path and (other := options.setdefault(path.resolve(), option)) != option:
            raise ValueError(f"{other} and {option} name the same file, but each needs a file of its own.")


def check_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    require_not_among(path, inputs)
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        raise ValueError(f"cannot write {path}: it is read-only or not a plain file.")
    with writing(path):
        tempfile.TemporaryFile(dir=path.resolve().parent).close()


def write_table(batches: pa.RecordBatchReader, path: Path) -> None:
    """Write in the format that the extension names. The path holds the old file or the whole new one, never a part."""
    with writing(path), replacing(path) as file:
        WRITERS[path.suffix.lower()](batches, file)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror or error}.") from error
