"""Reads what `cluster` groups, and turns the result into tables and a plot."""

import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import nearbound
from nearbound import plots
from nearbound.cli import inputs, results, saved, where
from nearbound.cli.cluster import Fitting, Outputs
from nearbound.cli.options import Columns, Measure, Reading
from nearbound.cli.terminal import note, progress_bars
from nearbound.cli.texts import TextInput
from nearbound.cluster import nmi, purity
from nearbound.cluster.kmeans import OBJECTIVES, KMeans, objective
from nearbound.cluster.summary import Summary, top_terms
from nearbound.files.output import check_writable, require_apart, writing
from nearbound.files.wording import counted

_FEW_ROWS, _ENOUGH_TEXTS, _MOST_NOTED, _MOST_COLUMNS = 5000, 100, 20, 10
_SHORT = {"commonest_class": "class", "nearest_cluster": "nearest"}  # so that a terminal has room for the terms


@dataclass
class Data:
    rows: Any
    metric: str
    ids: pa.Array | None
    metadata: pa.Table | None
    texts: pa.Array | None = None
    terms: np.ndarray | None = None  # of the columns, unless a model made the rows
    axis_names: tuple[str, ...] = ()


def check(outputs: Outputs, file: Path) -> None:
    tables = {"-o": outputs.output, "--summary": outputs.summary, "--distances": outputs.distances}
    for path in tables.values():
        results.check(path, [file])
    require_apart(tables)
    if outputs.plot:
        plots.require_format(outputs.plot)
        check_writable(outputs.plot, [file])


def _of_texts(texts: Any, rows: Any, terms: np.ndarray | None, metric: str, ids: Any, metadata: Any) -> Data:
    """Rows of terms get length 1, since otherwise every metric but cosine would group the texts by their length."""
    if terms is None:
        return Data(rows, metric, ids, metadata, texts)
    from sklearn.preprocessing import normalize

    if rows.shape[0] >= _ENOUGH_TEXTS and len(shared := np.flatnonzero(np.bincount(rows.indices) > 1)):
        rows, terms = rows[:, shared], terms[shared]  # a term of one text only ties it to its present cluster
    return Data(normalize(rows), metric, ids, metadata, texts, terms)


def _term_matrix(texts: pa.Array, weighting: str | None, threads: int | None) -> tuple[Any, np.ndarray]:
    from nearbound.text.terms.weights import term_matrix

    return term_matrix(texts, weighting or "bm25", threads=threads)


def _read_saved(path: Path, fitting: Fitting, text: TextInput, columns: Columns) -> Data:
    if fitting.scale or fitting.weighting or fitting.model:
        raise ValueError(f"{path} is a saved index, so --scale, --weighting and --model do not apply.")
    index = saved.open_rows(path, columns, text, fitting.threads)
    own, ids, (held, metadata) = index.describe()["metric"], saved.id_column(index.ids), index.get(index.ids)
    metric = fitting.metric or (own if own in OBJECTIVES else "cosine" if own in ("angular", "dot") else "euclidean")
    if saved.holds_documents(index):
        return _of_texts(pa.array(held, pa.large_string()), index.vectors, index.terms, metric, ids, metadata)
    return Data(held, metric, ids, metadata)


def read(path: Path, fitting: Fitting, text: TextInput, columns: Columns, reading: Reading) -> Data:
    objective(fitting.metric or "euclidean")  # before any long read
    if saved.is_saved(path):
        return _read_saved(path, fitting, text, columns)
    if fitting.scale + bool(fitting.weighting) + bool(fitting.model) > 1:
        raise ValueError("Give only one of --scale, which is for numbers, and --weighting or --model, for texts.")
    known = [fitting.labels] if fitting.labels else []

    def vectors() -> Data:
        metric, choice = fitting.metric or "euclidean", columns.choice(*known)
        found = inputs.read_first(reading.source(path), choice, Measure(metric, scale=fitting.scale), bool(known))[0]
        names = tuple(map(found.template.dimension_name, range(min(2, found.template.dim))))
        return Data(found.values, metric, found.ids, found.metadata, axis_names=names)

    def texts() -> Data:
        if fitting.scale:
            raise ValueError("--scale is for columns of numbers, and does not apply to texts.")
        found = text.read(path, columns, reading, *known, metadata=inputs.NO_COLUMNS if known else None)
        if fitting.model:
            index = nearbound.DocumentIndex(found.texts, model=fitting.model, threads=fitting.threads)
            rows, terms = index.vectors, None
        else:
            rows, terms = _term_matrix(found.texts, fitting.weighting, fitting.threads)
        return _of_texts(found.texts, rows, terms, fitting.metric or "cosine", found.ids, found.metadata)

    with progress_bars():
        if fitting.scale:
            return text.either(path, columns, reading, vectors, texts)
        # Reviews are grouped by what they say, and not by their stars.
        return texts() if fitting.weighting or fitting.model or text.applies(path, columns, reading) else vectors()


def _classes(data: Data, column: str) -> np.ndarray:
    """Each row's class as text, or None."""
    cells = where.labels(data.metadata, column).to_pylist()
    if all(cell is None for cell in cells):
        raise ValueError(f"--labels: the column {column!r} is empty.")
    return np.array([None if cell is None else str(cell) for cell in cells], object)


def _cluster_table(summary: Summary, kind: str, names: list[str], classes: np.ndarray | None) -> pa.Table:
    numbers = np.arange(len(names))
    columns = {"cluster": numbers, "size": summary.sizes, kind: names}
    if classes is not None:
        counts: list[Counter] = [Counter() for _ in names]
        for label, name in zip(summary.labels.tolist(), classes, strict=True):
            counts[label][name] += 1
        commonest = [count.most_common(1)[0] for count in counts]
        columns["commonest_class"] = [name for name, _ in commonest]
        columns["share"] = np.round([count for _, count in commonest] / summary.sizes, 3)
    if len(names) > 1:
        others = summary.nearest_clusters()
        columns |= {"nearest_cluster": others, "distance": summary.gaps[numbers, others]}
    return pa.table(columns)


def _gap_table(gaps: np.ndarray) -> pa.Table:
    return pa.table({"cluster": np.arange(len(gaps)), **{str(number): line for number, line in enumerate(gaps)}})


def run(data: Data, fitting: Fitting, outputs: Outputs) -> None:
    count, classes = data.rows.shape[0], _classes(data, fitting.labels) if fitting.labels else None
    if count < fitting.k:
        raise ValueError(f"-k {fitting.k} asks for more clusters than there are rows ({count}).")
    runs = fitting.restarts or (10 if count <= _FEW_ROWS else 1)
    with progress_bars():
        model = KMeans(fitting.k, data.metric, n_init=runs, random_state=fitting.seed, threads=fitting.threads)
        summary = Summary.of(model.fit(data.rows), data.rows)
    ids = pa.array(np.arange(count)) if data.ids is None else data.ids
    if data.texts is None:
        kind, tops = "nearest_rows", [ids.take(rows[: outputs.top]).to_pylist() for rows in summary.members()]
    else:
        weights, terms = (
            _term_matrix(data.texts, None, fitting.threads) if data.terms is None else (data.rows, data.terms)
        )
        kind, tops = "top_terms", top_terms(summary.members(), weights, terms, data.texts, outputs.top)
    names = [("; " if kind == "nearest_rows" else ", ").join(map(str, top)) for top in tops]  # ids often hold commas

    note(f"{counted(len(names), 'cluster')} by {summary.metric}; inertia {model.inertia_:.6g}")
    if classes is not None:
        scored = classes != None  # noqa: E711
        scores = purity(classes[scored], summary.labels[scored]), nmi(classes[scored], summary.labels[scored])
        note(f"Purity {scores[0]:.3f} and NMI {scores[1]:.3f}, over the {counted(int(scored.sum()))} with a label")
    clusters = _cluster_table(summary, kind, names, classes)
    if outputs.summary:
        results.deliver_table(clusters, outputs.summary)
    if outputs.distances:
        results.deliver_table(_gap_table(summary.gaps), outputs.distances)
    if outputs.plot:
        from nearbound.cluster import picture

        with writing(outputs.plot), plots.figure(13, 5.5) as figure:
            picture.draw(figure, summary, names, data.axis_names)
            plots.save(figure, outputs.plot)
        note(f"Drew {outputs.plot}")
    if sys.stdout.isatty():
        results.deliver_table(clusters.rename_columns([_SHORT.get(name, name) for name in clusters.column_names]), None)
        if 2 < len(names) <= _MOST_COLUMNS:
            note("Distances between the centres:")
            results.deliver_table(_gap_table(np.vectorize(lambda gap: float(f"{gap:.3g}"))(summary.gaps)), None)
    else:
        for number, name in enumerate(names[:_MOST_NOTED]):
            note(f"Cluster {number}, {counted(int(summary.sizes[number]))}: {name}")
    if outputs.output or not sys.stdout.isatty():
        results.deliver_table(
            pa.table({"id": ids, "cluster": summary.labels, "distance": summary.distances}), outputs.output
        )
