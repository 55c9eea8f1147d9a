"""Draws clusters: a map of the rows, beside the distances between the centres."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.preprocessing import normalize

from nearbound import plots
from nearbound.cluster.summary import Summary

_MOST_SHOWN, _MOST_POINTS, _MOST_PRINTED = 20, 5000, 10


def _flattened(summary: Summary, picks: np.ndarray, shown: int) -> np.ndarray:
    """The picked rows, in the plane in which the shown centres spread most."""
    rows, centres = summary.rows[picks].astype(np.float64), summary.centres[:shown]
    if centres.shape[1] <= 2:
        return rows @ np.eye(centres.shape[1], 2)
    rows = normalize(rows) if summary.metric == "cosine" else rows
    some = rows[:: -(-len(picks) // 32)]
    # Two centres span only a line, so a few rows get a small say.
    middle = centres.mean(axis=0)
    spread = np.vstack([centres - middle, ((some.toarray() if scipy.sparse.issparse(some) else some) - middle) / 1000])
    axes = normalize(np.linalg.eigh(spread @ spread.T)[1][:, :-3:-1].T @ spread).T
    return rows @ axes


def _draw_map(axes: Any, summary: Summary, shown: int, axis_names: Sequence[str]) -> None:
    members = np.random.default_rng(0).permutation(np.flatnonzero(summary.labels < shown))
    one_of_each = np.unique(summary.labels[members], return_index=True)[1]
    picks = members[np.union1d(np.arange(min(len(members), _MOST_POINTS)), one_of_each)]
    points, labels, colours = _flattened(summary, picks, shown), summary.labels[picks], plots.colours(shown)
    size = np.clip(8000 / len(picks), 3, 24)
    axes.scatter(*points.T, s=size, c=np.array(colours)[labels], lw=0, alpha=0.7, rasterized=True)
    for number, colour in enumerate(colours):
        centre = points[labels == number].mean(axis=0)  # a centre that is a direction can lie far from its rows
        ring = {"boxstyle": "circle,pad=0.2", "facecolor": "white", "edgecolor": colour, "linewidth": 2, "alpha": 0.9}
        axes.text(*centre, str(number), ha="center", va="center", bbox=ring)
    if summary.centres.shape[1] <= 2:
        axes.set(**dict(zip(("xlabel", "ylabel"), map(plots.label, axis_names), strict=False)), title="Rows")
    else:
        axes.set(xticks=[], yticks=[], title="Rows, in the plane in which the centres spread most")


def _draw_gaps(axes: Any, summary: Summary, shown: int, names: Sequence[str]) -> None:
    gaps = np.ma.masked_array(summary.gaps[:shown, :shown], np.eye(shown, dtype=bool) & (shown > 1))
    image = axes.imshow(gaps, cmap="Blues_r", aspect="auto")
    axes.set_xticks(range(shown))
    axes.set_yticks(range(shown), [f"{n}  {plots.label(names[n], 40)}  ({summary.sizes[n]:,})" for n in range(shown)])
    axes.yaxis.tick_right()
    axes.set_title(f"Distances between centres ({summary.metric})")
    if shown > _MOST_PRINTED:
        axes.figure.colorbar(image, ax=axes, location="bottom", shrink=0.6, aspect=40, pad=0.02)
        return
    for (row, column), gap in np.ma.ndenumerate(gaps):
        colour = "white" if image.norm(gap) < 0.4 else "black"
        axes.text(column, row, f"{gap:.3g}", ha="center", va="center", color=colour, size=8 if shown < 8 else 6.5)


def draw(figure: Any, summary: Summary, names: Sequence[str], axis_names: Sequence[str] = ()) -> None:
    """Fill a figure from `plots.figure`. `names` describes each cluster, and `axis_names` one or two dimensions."""
    count, shown = len(summary.sizes), min(len(summary.sizes), _MOST_SHOWN)
    left, right = figure.subplots(1, 2, width_ratios=(5, 4))
    _draw_map(left, summary, shown, axis_names)
    _draw_gaps(right, summary, shown, names)
    if shown < count:
        figure.suptitle(f"The {shown} largest of {count:,} clusters")
