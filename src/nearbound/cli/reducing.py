"""Carries out `reduce`: checks the options, fits or chooses a reducer, and applies it."""

import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import nearbound
from nearbound import reduce
from nearbound.cli import reduce_rows, results, saved
from nearbound.cli.options import Columns, Reading
from nearbound.cli.reduce import METHODS, Outputs, Plan, Scoring
from nearbound.cli.reduce_origin import Origin
from nearbound.cli.reduce_rows import Batch, Rows
from nearbound.cli.terminal import note, progress_bars
from nearbound.cli.texts import TextInput
from nearbound.files.output import WRITERS, check_writable, require_apart
from nearbound.files.streams import Stream
from nearbound.files.wording import counted
from nearbound.metrics import find_metric
from nearbound.reduce.axes import WIDEST_SCATTER
from nearbound.reduce.base import Unlearned
from nearbound.runtime.progress import report, reporting
from nearbound.runtime.threads import thread_count

_SAMPLED_VALUES = 2**27  # of a streamed file, for a method that needs its rows in memory
_TYPED = (".npy", ".parquet", saved.SUFFIX)
_SHORT_NAMES = {"dimensions": "dims", "bytes_per_row": "bytes", "reranked_recall": "reranked"}


def _configured(plan: Plan) -> Any:
    method = (plan.method or "pca").lower()
    if method not in METHODS:
        raise ValueError(f"there is no method {plan.method!r}. Choose one of: {', '.join(METHODS)}.")
    reducer = getattr(reduce, METHODS[method])(threads=plan.threads)
    known = reducer.get_params()
    size = next((name for name in ("n_components", "n_rows") if name in known), None)
    given: dict[str, Any] = {"random_state": plan.seed} if "random_state" in known else {}
    for setting in plan.settings or ():
        name, equals, value = setting.partition("=")
        if not equals or name not in known:
            raise ValueError(f"--set takes NAME=VALUE, and for {method} the names are {', '.join(known)}.")
        try:
            given[name] = json.loads(value.lower())
        except ValueError:
            given[name] = value
        if isinstance(known[name], bool) and not isinstance(given[name], bool):
            raise ValueError(f"--set {name} takes true or false, not {value!r}.")
    if plan.size and size is None:
        raise ValueError(f"{method} gives one column for each class, so -n does not apply.")
    if plan.keep is not None and size != "n_components":
        raise ValueError(f"--keep looks for a number of dimensions, which {method} does not take.")
    if size and not (plan.size or plan.keep is not None or size in given or "eps" in given):
        raise ValueError(
            "say how small with -n or --dtype, find that out with --keep 0.9, or apply a saved reducer with --using."
        )
    reducer.set_params(**given | ({size: plan.size} if size and plan.size else {}))
    if reducer.__sklearn_tags__().target_tags.required and not plan.labels:
        raise ValueError(f"{method} needs a label for each row. Name their column with --labels.")
    return reducer


def _only_rounds(plan: Plan) -> bool:
    return bool(plan.dtype) and not (plan.method or plan.size or plan.keep or plan.settings or plan.using)


def _reducer(plan: Plan, scoring: Scoring) -> tuple[Any, Origin]:
    """The reducer that the options ask for, where None leaves the choice to --keep, and what it was fitted on."""
    if plan.keep is not None and not 0 < plan.keep <= 1:
        raise ValueError(f"--keep must be above 0 and at most 1, such as 0.9, not {plan.keep:g}.")
    if plan.keep is not None and plan.size:
        raise ValueError("--keep finds the size, so -n does not apply.")
    if scoring.rerank and plan.keep is None:
        raise ValueError("--rerank is for --keep. --evaluate always gives both figures.")
    if not plan.using:
        if _only_rounds(plan):
            return reduce.Prefix(threads=plan.threads), Origin()
        chooses = plan.keep is not None and not (plan.method or plan.settings)
        return None if chooses else _configured(plan), Origin()
    if plan.method or plan.size or plan.keep is not None or plan.settings:
        raise ValueError("--using applies a reducer as it was saved, so --method, -n, --keep and --set do not apply.")
    loaded = nearbound.load(plan.using, threads=plan.threads)
    if hasattr(loaded, "reducer"):
        return loaded.reducer, Origin.of_index(loaded)
    if not isinstance(loaded, reduce.Transformer):
        raise ValueError(f"{plan.using} holds a {type(loaded).__name__}, not a reducer that applies to other rows.")
    return loaded, Origin.of_reducer(loaded)


def _is_index(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() == saved.SUFFIX


def _check(outputs: Outputs, read: list[Path], reducer: Any) -> None:
    output, save = outputs.output, outputs.save
    require_apart({"-o": output, "--save": save})
    if output and output.suffix.lower() not in (endings := (".npy", *WRITERS, saved.SUFFIX)):
        raise ValueError(f"cannot write {output}: the name must end in one of {', '.join(endings)}.")
    bare = output and output.suffix.lower() == ".npy" and isinstance(reducer, reduce.Coreset)
    if bare or (_is_index(output) and isinstance(reducer, reduce.Sampler)):
        raise ValueError(f"{output} cannot hold the rows' weights. Write a table, such as .parquet.")
    for path in filter(None, (output, save)):
        check_writable(path, read)
        if any(path.resolve().is_relative_to(folder.resolve()) for folder in read):
            raise ValueError(f"cannot write {path}: it would lie in the folder that is being read.")
        if path == save or _is_index(path):
            saved.check_target(path, kind="Reducer" if path == save else "Index")


def _sample(rows: Rows, labels: Any, plan: Plan, purpose: str) -> tuple[Any, Any]:
    total, dim = rows.shape
    count = plan.fit_rows or (max(2, _SAMPLED_VALUES // dim) if isinstance(rows.source, Stream) else total)
    if count < total:
        note(f"{purpose} on a sample of {count:,} of the {total:,} rows; --fit-rows sets how many")
    return rows.sample(count, labels, plan.seed)


def _fit(reducer: Any, rows: Rows, labels: Any, plan: Plan) -> Any:
    def parts() -> Iterator[Any]:
        return (batch.values for _, batch in rows.batches("Fitting"))

    streamed = isinstance(rows.source, Stream) and not plan.fit_rows
    if isinstance(reducer, reduce.Sampler):
        return reducer.fit_parts(parts, rows.shape[0], labels)
    if streamed and hasattr(reducer, "fit_batches") and rows.shape[1] <= WIDEST_SCATTER:
        return reducer.fit_batches(parts())
    if getattr(reducer, "n_components", None) == "auto":
        reducer.set_params(n_components=nearbound.bounds.jl_dimension(max(2, rows.shape[0]), reducer.eps))
    if isinstance(reducer, Unlearned) and not getattr(reducer, "center", False):
        return reducer.fit(next(parts())[:1])
    sample = _sample(rows, labels, plan, "Fitting")
    report(f"Fitting {type(reducer).__name__}", 0, 0)
    return reducer.fit(*sample)


def _score_table(scores: list[reduce.Score], chosen: reduce.Score | None) -> pa.Table:
    names = ["dimensions", "bytes_per_row", "size", "recall", "reranked_recall", "accuracy"]
    names += (
        [] if chosen else ["full_accuracy", "distortion", "promised_distortion", "fit_seconds", "transform_seconds"]
    )
    methods = {kind: method for method, kind in METHODS.items()}
    columns: dict[str, list] = {"method": [methods[type(score.reducer).__name__] for score in scores]}
    for name in names:
        if any(getattr(score, name) is not None for score in scores):
            columns[name] = [round(getattr(score, name), 4) for score in scores]
    return pa.table(columns | ({"chosen": [score is chosen for score in scores]} if chosen else {}))


def _measure(reducer: Any, rows: Rows, labels: Any, plan: Plan, scoring: Scoring) -> tuple[Any, pa.Table]:
    """Score the reducer or choose one, tell the findings, and return it with a table of the scores."""
    values, labels = _sample(rows, labels, plan, "Scoring")
    options: dict[str, Any] = {"metric": scoring.metric, "p": scoring.p, "k": scoring.k}
    trial = reduce.Trial(values, labels, rows=plan.fit_rows, seed=plan.seed, threads=plan.threads, **options)
    if plan.keep is None:
        found: Any = trial.score(reducer, refit=not plan.using)
        table = _score_table([found], None)
    else:
        found = reduce.choose(trial, plan.keep, rerank=scoring.rerank, methods=reducer and [reducer])
        reducer, found = found.reducer, replace(found, total=rows.shape[0])
        table = _score_table([*found.tried, *[found.score] * (found.score not in found.tried)], found.score)
    note(f"Under {trial.metric}, with {trial.queries.shape[0]:,} held-out queries:")
    note(*str(found).splitlines())
    return reducer, table


def _column_names(rows: Rows) -> list[str]:
    given = rows.template.vector_names if rows.template else [] if rows.terms is None else list(rows.terms)
    return given if len(set(given)) == rows.shape[1] else [f"x{column}" for column in range(rows.shape[1])]


def _reduced(reducer: Any, rows: Rows) -> Iterator[Batch]:
    for _, batch in rows.batches("Reducing", reducer.n_components_):
        with reporting(None):
            values = reducer.map_.apply(batch.values, thread_count(reducer.threads))
        yield batch._replace(values=values)


def _sampled(sampler: Any, rows: Rows) -> Iterator[Batch]:
    for part, batch in rows.chosen(sampler.rows_, "Writing"):
        columns = {} if batch.metadata is None else dict(zip(batch.metadata.column_names, batch.metadata, strict=True))
        table = pa.table(columns | {"sample_weight" if "weight" in columns else "weight": sampler.weights_[part]})
        yield Batch(batch.values, pa.array(sampler.rows_[part]) if batch.ids is None else batch.ids, table)


def _write(reducer: Any, rows: Rows, dtype: str | None, output: Path | None) -> None:
    names = _column_names(rows)
    if isinstance(reducer, reduce.Sampler):
        batches, count = _sampled(reducer, rows), len(reducer.rows_)
    else:
        batches, count = _reduced(reducer, rows), rows.shape[0]
        if hasattr(reducer, "get_support"):
            names = [names[column] for column in reducer.get_support(indices=True)]
        else:
            names = [str(name) for name in getattr(reducer, "classes_", reducer.get_feature_names_out())]
    reduce_rows.write((reduce_rows.rounded(b, dtype) for b in batches) if dtype else batches, count, names, output)


def _require_outputs_suit(rows: Rows, file: Path, outputs: Outputs) -> None:
    if _is_index(outputs.output) and (rows.terms is not None or hasattr(rows.index, "reducer")):
        held = "rows that are reduced already" if rows.terms is None else "texts"
        raise ValueError(f"{file} holds {held}, and an index that reduces takes vectors as they were. Write a table.")
    if outputs.save and rows.terms is not None and rows.origin.vocabulary is None:
        raise ValueError(f"{file} weighs its words in its own way. To save a reducer, fit it on the texts' file.")


def _as_fitted(rows: Rows, file: Path, reducer: Any, like: Origin, using: Path) -> Rows:
    """The rows in the terms and on the scale that a saved reducer was fitted on."""
    if like.vocabulary and rows.origin.vocabulary is None:
        raise ValueError(f"{using} was fitted on texts, so give it a file of texts. --text-column names their column.")
    if rows.terms is not None and like.vocabulary is None:
        raise ValueError(f"{file} holds texts, but {using} was not fitted on a file of texts.")
    if (width := reducer.map_.shape[0]) != rows.shape[1]:
        fitted = "tokens" if width is None else f"rows of {width:,}"
        raise ValueError(f"{file} has rows of {counted(rows.shape[1], 'value')}, but {using} takes {fitted}.")
    if like.scale is None or like.scale == rows.origin.scale:
        return rows
    if rows.origin.scale:
        raise ValueError(f"{file} and {using} were scaled differently. Give the file that {file} was built from.")
    return rows.scaled(like.scale)


def run(
    file: Path, plan: Plan, outputs: Outputs, scoring: Scoring, text: TextInput, columns: Columns, reading: Reading
) -> None:
    (reducer, like), measures, table = _reducer(plan, scoring), plan.keep is not None or scoring.evaluate, None
    metric = find_metric(scoring.metric or "cosine", scoring.p).name
    _check(outputs, [file, *filter(None, [plan.using])], reducer)
    if plan.dtype and (scoring.evaluate or not outputs.output or outputs.output.suffix.lower() not in _TYPED):
        raise ValueError(f"--dtype needs -o with one of {', '.join(_TYPED)}, and --evaluate does not score it.")
    with progress_bars():
        weighted_for = None if isinstance(reducer, reduce.LDA) else metric
        rows = reduce_rows.read(file, text, columns, reading, plan.labels, like, weighted_for, plan.threads)
        _require_outputs_suit(rows, file, outputs)
        rows = _as_fitted(rows, file, reducer, like, plan.using) if plan.using else rows
        own: Any = {"metric": metric, "p": scoring.p} if scoring.metric or rows.index is None else rows.index.describe()
        scoring, labels = replace(scoring, metric=own["metric"], p=own.get("p")), rows.labels(plan.labels)
        if _only_rounds(plan):
            reducer.set_params(n_components=rows.shape[1])
        if measures:
            reducer, table = _measure(reducer, rows, labels, plan, scoring)
        if not (plan.using or plan.keep is not None) and (outputs != Outputs() or not measures):
            reducer = _fit(reducer, rows, labels, plan)
            if isinstance(reducer, reduce.PCA):
                note(f"{reducer!r} holds {np.sum(reducer.explained_variance_ratio_):.1%} of the variance")
    if plan.dtype and not isinstance(reducer, reduce.Sampler) and np.dtype(reducer.map_.dtype).kind != "f":
        raise ValueError(f"--dtype rounds floats, which {type(reducer).__name__} does not give.")
    if outputs.save:
        (like if plan.using else rows.origin).keep_in(reducer)
        reducer.save(outputs.save)
        note(f"Wrote {reducer!r} to {outputs.save}")
    if outputs.output and _is_index(outputs.output):
        recall = 1.0 if rows.index is None else rows.index.describe().get("recall", 1.0)
        index = nearbound.Index(
            metric=own["metric"], p=scoring.p, recall=recall, dtype=plan.dtype, threads=plan.threads, reduce=reducer
        )
        with progress_bars():
            reduce_rows.write_index(rows, index, outputs.output)
    elif table is not None and not outputs.output:
        if not sys.stdout.isatty():
            results.deliver_table(table, None)
        elif plan.keep is not None:  # one score has been told in full already
            short = table.rename_columns([_SHORT_NAMES.get(name, name) for name in table.column_names])
            results.deliver_table(short, None)
    elif outputs.output or not outputs.save:
        _write(reducer, rows, plan.dtype, outputs.output)
