"""Samples a file for the report, which may be larger than memory, and writes the page."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import scipy.sparse

from nearbound.cli import reduce_rows, saved, where
from nearbound.cli.options import Columns, Reading
from nearbound.cli.report import Options
from nearbound.cli.terminal import note, progress_bars
from nearbound.cli.texts import TextInput
from nearbound.files.output import check_writable, writing
from nearbound.files.streams import draw
from nearbound.metrics import find_metric
from nearbound.report.page import Report
from nearbound.report.sources import Source, as_objects, source_of, weighting_metric
from nearbound.report.study import Sample, sample_size


def _sampled(rows: reduce_rows.Rows, options: Options) -> Source:
    (count, dim), whole = rows.shape, rows.source if isinstance(rows.source, reduce_rows.Batch) else None
    is_sparse = whole is not None and scipy.sparse.issparse(whole.values)
    picks, labels = draw(count, sample_size(count, dim, is_sparse), options.seed), rows.labels(options.labels)
    parts = [whole.take(picks)] if whole else [batch for _, batch in rows.chosen(picks, "Sampling")]
    values = parts[0].values if len(parts) == 1 else np.concatenate([part.values for part in parts])
    texts = None if rows.texts is None else as_objects(rows.texts.take(picks))
    names = picks if parts[0].ids is None else np.concatenate([as_objects(part.ids) for part in parts])
    sample = Sample(
        values, names if texts is None else texts, None if labels is None else as_objects(labels[picks]), texts
    )
    batches = (batch.values for _, batch in rows.batches("Checking"))
    source = Source(sample, picks, batches, options.metric, options.p, rows.terms)
    return replace(source, column_name=rows.template.dimension_name) if rows.template else source


def _source(file: Path, options: Options, text: TextInput, columns: Columns, reading: Reading) -> Source:
    labels, metric, threads = options.labels, options.metric, options.threads
    if not saved.is_saved(file):
        rows = reduce_rows.read(file, text, columns, reading, labels, None, weighting_metric(metric), threads)
        return _sampled(rows, options)
    index = saved.open_data(file, columns, text, threads)
    if labels is not None and (table := index.get([]).metadata) is not None:
        labels = where.column_name(table.schema, labels, "--labels")
    return source_of(index, labels, None, metric, options.p, options.seed, threads)


def run(file: Path, options: Options, text: TextInput, columns: Columns, reading: Reading) -> None:
    output = options.output or Path(f"{file.resolve().stem}-report.html")
    if output.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"cannot write {output}: a report's name must end in .html.")
    check_writable(output, [file])
    find_metric(options.metric or ("minkowski" if options.p else "cosine"), options.p)  # before any long read
    with progress_bars():
        source = _source(file, options, text, columns, reading)
        made = Report(source, title=file.resolve().name, seed=options.seed, threads=options.threads)
    with writing(output):
        made.save(output)
    print(made)
    note(f"Wrote {output}")
