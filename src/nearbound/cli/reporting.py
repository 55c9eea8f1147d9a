"""Samples a file for the report, which may be larger than memory, and writes the page."""

from pathlib import Path

import numpy as np
import scipy.sparse

from nearbound.cli import reduce_rows
from nearbound.cli.options import Columns, Reading
from nearbound.cli.report import Options
from nearbound.cli.terminal import note, progress_bars
from nearbound.cli.texts import TextInput
from nearbound.files.output import check_writable, writing
from nearbound.metrics import find_metric
from nearbound.report.page import Report, as_objects
from nearbound.report.study import Sample, draw, sample_size


def _measured(rows: reduce_rows.Rows, options: Options, title: str) -> Report:
    labels, source = rows.labels(options.labels), rows.source
    if rows.index is not None:
        return Report(
            rows.index, labels, metric=options.metric, title=title, seed=options.seed, threads=options.threads
        )
    (count, dim), is_text = rows.shape, rows.terms is not None
    is_sparse = isinstance(source, reduce_rows.Batch) and scipy.sparse.issparse(source.values)
    picks = draw(count, sample_size(count, dim, is_sparse), options.seed)
    parts = [batch for _, batch in rows.chosen(picks, "Sampling")] if not is_sparse else [source.take(picks)]  # type: ignore[union-attr]
    values = parts[0].values if len(parts) == 1 else np.concatenate([part.values for part in parts])
    names = picks if parts[0].ids is None else np.concatenate([as_objects(p.ids, len(p.ids), "ids") for p in parts])  # type: ignore[arg-type]
    if rows.texts is not None:
        names = as_objects(rows.texts.take(picks), len(picks), "texts")
    sample = Sample(values, names, None if labels is None else as_objects(labels[picks], len(picks), "labels"))
    batches = (batch.values for _, batch in rows.batches("Checking"))
    return Report._of_sample(
        sample, picks, batches, options.metric, rows.terms, is_text, title, options.seed, options.threads
    )


def run(file: Path, options: Options, text: TextInput, columns: Columns, reading: Reading) -> None:
    output = options.output or Path(f"{file.resolve().stem}-report.html")
    if output.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"cannot write {output}: a report's name must end in .html.")
    check_writable(output, [file])
    find_metric(options.metric or "cosine")  # before any long read
    with progress_bars():
        # Texts keep their lengths, which cosine ignores and the other metrics need.
        rows = reduce_rows.read(file, text, columns, reading, options.labels, None, "euclidean", options.threads)
        made = _measured(rows, options, file.resolve().name)
    with writing(output):
        made.save(output)
    print(made)
    note(f"Wrote {output}")
