"""The report: takes users' data, runs the sections, and fills the template."""

import html
import os
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from nearbound.files.replacing import replacing
from nearbound.index.vectors import whole_number
from nearbound.metrics import find_metric
from nearbound.report import agreement, clusters, dimension, health, prefixes, shrinking
from nearbound.report.section import Section
from nearbound.report.sources import Source, source_of
from nearbound.report.study import FEWEST_ROWS, Study
from nearbound.runtime.progress import report, reporting
from nearbound.runtime.threads import thread_count

_PAGE_ORDER = ("health", "dimension", "shrinking", "prefixes", "agreement", "clusters")
_FINDINGS_ORDER = ("shrinking", "prefixes", "agreement", "dimension", "health")


def _study(source: Source, census: health.Census, seed: int, threads: int) -> Study:
    sample, metric = source.sample[np.flatnonzero(~np.isnan(census.norms[source.picks]))], source.metric or "cosine"
    if (distinct := len(census.norms) - len(census.copies)) < 3 or len(sample) < FEWEST_ROWS:
        raise ValueError(
            f"There is too little to measure: {len(sample):,} rows are finite, and {distinct:,} are distinct."
        )
    measure = find_metric(metric, source.p)
    return Study(sample, len(census.norms), measure.name, getattr(measure, "p", None), source.terms, seed, threads)


def _measured(source: Source, seed: int, threads: int) -> tuple[Study, dict[str, Section]]:
    """The metrics are compared first, since the labels may choose the one that the other sections use."""
    if len(source.sample) < FEWEST_ROWS:
        raise ValueError(f"A report needs at least {FEWEST_ROWS} rows, but there are {len(source.sample)}.")
    census = health.Census.of(source.batches)
    study, sections = _study(source, census, seed, threads), {}
    for done, (name, make) in enumerate(
        {
            "agreement": agreement.section,
            "health": lambda study: health.section(study, census, source.column_name),
            "dimension": dimension.section,
            "shrinking": shrinking.section,
            "prefixes": prefixes.section,
            "clusters": clusters.section,
        }.items()
    ):
        report("Measuring", done, len(_PAGE_ORDER))
        with reporting(None):
            if section := make(study):
                sections[name] = section
        if source.metric is None and (best := sections["agreement"].figures["best_metric"]) != study.metric:
            study = replace(study, metric=best)
    return study, sections


def _code(study: Study, source: Source, shrinking_argument: str) -> str:
    arguments = [f'metric="{study.metric}"', *([f"p={study.p!r}"] if study.p else []), *source.arguments]
    if study.is_text:
        return f"index = nearbound.DocumentIndex(texts, {', '.join(arguments)})"
    return f"index = nearbound.Index(vectors, {', '.join(filter(None, [*arguments, shrinking_argument]))})"


class Report:
    """Measures vectors or documents, and writes the findings as one self-contained HTML page.

    In a notebook, it shows itself.

    Args:
        data: (n, dim) rows, dense or sparse; a list of texts; an `Index`; or a `DocumentIndex`.
            Of an index with a reducer, the reduced rows are measured.
        labels: A class or an amount for each row, to tell which metric fits them. For an index, also a column's name.
        metric: The distance whose neighbours count. By default an index's own, or else cosine, unless another
            clearly fits the labels better.
        p: The power of the "minkowski" metric.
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
        p: float | None = None,
        ids: Any = None,
        title: str | None = None,
        seed: int = 0,
        threads: int | None = None,
    ) -> None:
        seed = whole_number(seed, "seed", 0)
        source = data if isinstance(data, Source) else source_of(data, labels, ids, metric, p, seed, threads)
        study, sections = _measured(source, seed, thread_count(threads))
        self.figures = {key: value for section in sections.values() for key, value in section.figures.items()}
        self.findings = [line for section in sections.values() for line in section.warnings]
        self.findings += [line for name in _FINDINGS_ORDER if name in sections for line in sections[name].findings]
        self.code = _code(study, source, self.figures.pop("argument"))
        dimensions = f"dimensions of {'sparse ' * study.is_sparse}{study.sample.rows.dtype}"
        template = files(__package__).joinpath("page.html").read_text("utf-8")
        self.html = jinja2.Template(template, autoescape=True, trim_blocks=True).render(
            title=title or ("Documents" if study.is_text else "Vectors"),
            shape=f"{study.total:,} {'documents' if study.is_text else 'rows'}, "
            f"{study.dim:,} {dimensions if study.terms is None else 'terms'}",
            sampled=f"Searches were measured on {study.among(len(study.sample))}. Each section says what it used.",
            findings=self.findings,
            code=self.code,
            sections=[sections[name] for name in _PAGE_ORDER if name in sections],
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
