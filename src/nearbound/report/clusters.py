"""A 2-d map of the rows, with their k-means clusters and their labels."""

import warnings
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.exceptions import ConvergenceWarning
from sklearn.manifold import TSNE
from sklearn.preprocessing import normalize

from nearbound import plots
from nearbound.cluster import nmi
from nearbound.cluster.kmeans import KMeans
from nearbound.cluster.summary import Summary, top_terms
from nearbound.files.streams import draw
from nearbound.report.section import GREY, Section, Table
from nearbound.report.study import Study

_DRAWN, _CLUSTERS, _MOST_CLUSTERS, _MOST_CLASSES, _AXES = 2000, 8, 20, 10, 50


def _along_axes(study: Study) -> np.ndarray:
    points = study.axes.transform(study.points)[:, :_AXES]
    return normalize(points) if study.is_sparse and study.by_angle else points


def _flat(study: Study, points: np.ndarray) -> np.ndarray:
    points = points / (np.abs(points).max() or 1)
    if points.shape[1] <= 2:
        return np.pad(points, ((0, 0), (0, 2 - points.shape[1])))
    start = points[:, :2] * 1e-4 + np.random.default_rng(study.seed).normal(size=(len(points), 2)) * 1e-6
    return TSNE(perplexity=min(30, len(points) / 4), init=start, max_iter=450, angle=0.7, random_state=0).fit_transform(
        points
    )


def _scatter(axes: Any, points: np.ndarray, total: int, colour: Any, label: str | None = None) -> None:
    axes.scatter(*points.T, np.clip(12000 / total, 5, 24), color=colour, lw=0, alpha=0.8, label=label, rasterized=True)
    axes.set_axis_off()


def _described(study: Study, clusters: list[np.ndarray]) -> tuple[str, list[str]]:
    """What stands for a cluster, and that for each."""
    few = study.few
    if study.terms is None or few.texts is None:
        return "nearest rows", ["; ".join(map(few.name, rows[:3])) for rows in clusters]
    texts = pa.array([text or "" for text in few.texts])
    return "top terms", [", ".join(top) for top in top_terms(clusters, study.points, study.terms, texts, 6)]


def section(study: Study) -> Section:
    few, picks = study.few, draw(len(study.few), _DRAWN, study.seed)
    classes = None if few.labels is None else np.array([None if c is None else str(c) for c in few.labels], object)
    counts = Counter(() if classes is None else classes[classes != None])  # noqa: E711
    if len(counts) > len(few) // 4 or len(counts) < 2:  # amounts, or as good as ids
        classes = None
    count = min(len(counts), _MOST_CLUSTERS) if classes is not None else min(_CLUSTERS, len(few) // 10)
    along = _along_axes(study)
    grouped = along if study.is_sparse else study.points  # few sparse rows share a column, which misleads k-means
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # the table shows how many there are
        model = KMeans(
            count, "cosine" if study.by_angle else "euclidean", n_init=3, random_state=study.seed, threads=study.threads
        )
        summary = Summary.of(model.fit(grouped), grouped)
    found = Section(
        "A map",
        f"k-means ({summary.metric}) groups {study.among(len(few))}{' by their principal axes' * study.is_sparse}. "
        + (f"The map shows {len(picks):,} of them, " if len(picks) < len(few) else "The map shows them ")
        + (
            f"by t-SNE of their first {along.shape[1]} principal axes. "
            "Near points are alike; sizes and gaps mean little."
            if along.shape[1] > 2
            else "along their principal axes."
        ),
    )
    points, own, colours = _flat(study, along[picks]), summary.labels[picks], plots.colours(len(summary.sizes))
    with found.chart("By cluster", "The table names each number.", height=4) as axes:
        for number in np.unique(own):
            _scatter(axes, points[own == number], len(picks), colours[number])
            ring = {"boxstyle": "circle,pad=0.2", "facecolor": "white", "edgecolor": colours[number], "alpha": 0.9}
            axes.text(
                *np.median(points[own == number], axis=0),
                str(number),
                ha="center",
                va="center",
                bbox=ring,
                fontfamily="DejaVu Sans",
                in_layout=False,
            )
    kind, tops = _described(study, summary.members())
    header, lines = ["cluster", kind], [[str(number), top] for number, top in enumerate(tops)]
    if classes is not None:
        shown, drawn = sorted(name for name, _ in counts.most_common(_MOST_CLASSES)), classes[picks]
        caption = (
            f"The {len(shown)} commonest labels; the rest are grey." if len(shown) < len(counts) else "The same map."
        )
        with found.chart("By label", caption, height=4) as axes:
            _scatter(axes, points[[name not in shown for name in drawn]], len(picks), GREY + "55")
            for name, colour in zip(shown, plots.colours(len(shown)), strict=True):
                _scatter(axes, points[drawn == name], len(picks), colour)
            names = [plots.label(name, 18) for name in shown]
            axes.figure.legend(
                axes.collections[1:],
                names,
                loc="outside lower center",
                ncols=3 if max(map(len, names)) <= 10 else 2,
                frameon=False,
                fontsize=8.5,
                markerscale=2,
                columnspacing=0.5,
                handletextpad=0,
            )
        known = classes != None  # noqa: E711
        fit = found.figures["cluster_nmi"] = nmi(classes[known], summary.labels[known])
        found.details.append(
            f"The clusters and the labels have an NMI of {fit:.2f}, where 1 is a perfect match and 0 none."
        )
        header.append("commonest label")
        for number, line in enumerate(lines):
            ((name, times),) = Counter(classes[summary.labels == number]).most_common(1)
            line.append(f"{'none' if name is None else plots.label(name)} ({times / summary.sizes[number]:.0%})")
    rows = [[*line, f"{size / len(few):.0%}"] for line, size in zip(lines, summary.sizes, strict=True)]
    found.tables.append(Table("Clusters", [*header, "rows"], rows, len(header)))
    return found
