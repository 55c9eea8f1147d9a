"""The report: takes users' data, runs the sections, and fills the template."""

import html
import os
from collections.abc import Iterable
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any, Self

import jinja2
import numpy as np
import scipy.sparse

from nearbound.files.replacing import replacing
from nearbound.index.arrays import as_matrix
from nearbound.index.index import Index
from nearbound.index.vectors import whole_number
from nearbound.metrics import find_metric
from nearbound.report import agreement, clusters, dimension, health, prefixes, shrinking
from nearbound.report.study import FEWEST_ROWS, Sample, Study, draw, sample_size
from nearbound.runtime.progress import report, reporting
from nearbound.runtime.threads import thread_count

_VALUES_AT_ONCE = 2**22


def as_objects(column: Any, count: int, name: str) -> np.ndarray:
    """Python values, with None for every kind of gap."""
    cells = (
        column.to_pylist() if hasattr(column, "to_pylist") else column.tolist() if hasattr(column, "tolist") else column
    )
    if len(cells) != count:
        raise ValueError(f"There are {count:,} rows but {len(cells):,} {name}.")
    return np.fromiter(
        (None if str(c) in ("", "nan", "<NA>", "NaT") and not (isinstance(c, str) and c) else c for c in cells),
        object,
        count,
    )


def _holds_texts(data: Any) -> bool:
    first = next(iter(data), None) if np.ndim(data[:1] if isinstance(data, list | tuple) else data) == 1 else None
    return isinstance(first.as_py() if hasattr(first, "as_py") else first, str)  # type: ignore[union-attr]


def _terms(texts: Any, threads: int | None, weighting: str = "tfidf", tokenizer: Any = None) -> Any:
    """The rows keep their lengths, as a `DocumentIndex` gives them to the metrics that use lengths."""
    from nearbound.text.terms.weights import term_matrix

    return term_matrix(texts, weighting, "euclidean", tokenizer, threads)


class Report:
    """Measures vectors or documents, and writes the findings as one self-contained HTML page.

    In a notebook, it shows itself.

    Args:
        data: (n, dim) rows, dense or sparse; a list of texts; an `Index`; or a `DocumentIndex`.
        labels: A class or an amount for each row, to tell which metric fits them. For an index, also a column's name.
        metric: The distance whose neighbours count. By default an index's own, or else cosine, unless another
            clearly fits the labels better.
        ids: What to call each row.
        title: What to call the data.
        seed: Seeds the samples.
        threads: How many to use; by default, all that this process may.

    Attributes:
        findings: The sentences that open the page.
        code: The line of code that they call for.
        figures: The numbers behind them, by name.
        html: The page.
    """

    def __init__(
        self,
        data: Any,
        labels: Any = None,
        *,
        metric: str | None = None,
        ids: Any = None,
        title: str | None = None,
        seed: int = 0,
        threads: int | None = None,
    ) -> None:
        terms, is_text, seed = None, False, whole_number(seed, "seed", 0)
        if hasattr(data, "describe") and hasattr(data, "similar"):
            items, is_text, metric = (
                data.get(data.ids),
                not isinstance(data, Index),
                metric or data.describe()["metric"],
            )
            if isinstance(labels, str):
                if labels not in (known := items.metadata.column_names if items.metadata else []):
                    raise ValueError(f"The index has no column {labels!r}. It has: {', '.join(known) or 'none'}.")
                labels = items.metadata[labels]
            ids = ids if ids is not None else items.texts if is_text else data.ids
            if is_text and data.terms is not None:
                data, terms = _terms(items.texts, threads, data.describe()["weighting"], data.tokenizer)
            else:
                data = data.vectors if is_text else items.vectors
        elif not scipy.sparse.issparse(data) and _holds_texts(data):
            ids, is_text, (data, terms) = data if ids is None else ids, True, _terms(data, threads)
        rows = scipy.sparse.csr_array(data) if scipy.sparse.issparse(data) else as_matrix(data, "data")
        (count, dim), is_sparse = rows.shape, scipy.sparse.issparse(rows)
        picks, step = (
            draw(count, sample_size(count, dim, is_sparse), seed),
            count if is_sparse else _VALUES_AT_ONCE // dim,
        )
        names = picks if ids is None else as_objects(ids, count, "ids")[picks]
        sample = Sample(rows[picks], names, None if labels is None else as_objects(labels, count, "labels")[picks])
        batches = (rows[start : start + max(step, 1)] for start in range(0, count, max(step, 1)))
        self._measure(sample, picks, batches, metric, terms, is_text, title, seed, threads)

    @classmethod
    def _of_sample(cls, *arguments: Any) -> Self:
        """For data that is not in memory."""
        made = object.__new__(cls)
        made._measure(*arguments)
        return made

    def _measure(
        self,
        sample: Sample,
        picks: np.ndarray,
        batches: Iterable[Any],
        metric: str | None,
        terms: np.ndarray | None,
        is_text: bool,
        title: str | None,
        seed: int,
        threads: int | None,
    ) -> None:
        """`sample` holds the `picks` of all the rows, which come in `batches`."""
        name = find_metric(metric or "cosine").name
        if len(sample) < FEWEST_ROWS:
            raise ValueError(f"A report needs at least {FEWEST_ROWS} rows, but there are {len(sample)}.")
        census = health.Census.of(batches)
        sample = sample[np.flatnonzero(~np.isnan(census.norms[picks]))]
        if (distinct := len(census.norms) - len(census.copies)) < 3 or len(sample) < FEWEST_ROWS:
            raise ValueError(
                f"There is too little to measure: {len(sample):,} rows are finite, and {distinct:,} are distinct."
            )
        study = Study(sample, len(census.norms), name, terms, seed, thread_count(threads))
        report("Measuring", 0, 6)
        with reporting(None):
            metrics = agreement.section(study)
        if metric is None and metrics.figures["best_metric"] != name:
            study = replace(study, metric=metrics.figures["best_metric"])
        sections = []
        for done, make in enumerate(
            (
                lambda s: health.section(s, census),
                dimension.section,
                shrinking.section,
                prefixes.section,
                clusters.section,
            )
        ):
            report("Measuring", done + 1, 6)
            with reporting(None):
                sections.append(make(study))
        checks, curse, sizes, cut, drawn = sections
        self.figures = {key: value for each in (metrics, *sections) if each for key, value in each.figures.items()}
        self.findings = [line for each in (sizes, cut, metrics, curse, checks) if each for line in each.findings]
        arguments = [
            "texts" if is_text else "vectors",
            f'metric="{study.metric}"',
            self.figures.pop("argument") * (not is_text),
        ]
        self.code = f"index = nearbound.{'Document' * is_text}Index({', '.join(filter(None, arguments))})"
        kind = "terms" if terms is not None else f"dimensions of {'sparse ' * study.is_sparse}{sample.rows.dtype}"
        template = jinja2.Template(
            files(__package__).joinpath("page.html").read_text("utf-8"), autoescape=True, trim_blocks=True
        )
        self.html = template.render(
            title=title or ("Documents" if is_text else "Vectors"),
            shape=f"{study.total:,} {'documents' if is_text else 'rows'}, {study.dim:,} {kind}",
            sampled=f"Searches were measured on {study.among(len(sample))}. Each section says what it used.",
            findings=self.findings,
            code=self.code,
            sections=[each for each in (checks, curse, sizes, cut, metrics, drawn) if each],
        )

    def save(self, path: str | os.PathLike) -> None:
        """Write the page. It needs no network and runs no script."""
        with replacing(Path(path)) as file:
            file.write(self.html.encode(errors="replace"))

    def __str__(self) -> str:
        return "\n".join([*(f"- {line}" for line in self.findings), "", self.code])

    def _repr_html_(self) -> str:
        """In a frame, so that the page's styles and the notebook's stay apart."""
        return f'<iframe sandbox srcdoc="{html.escape(self.html)}" style="width:100%;height:720px;border:0"></iframe>'
