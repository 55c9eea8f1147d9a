"""The curse of dimensionality on this data: contrast, intrinsic dimension, hubs and the variance spectrum."""

from typing import Any

import numpy as np

from nearbound.files.streams import draw
from nearbound.index.functions import pairwise, search
from nearbound.index.index import Index
from nearbound.reduce import GaussianRandomProjection
from nearbound.report.section import BLUE, GREY, Section, Table, as_shares, doubling, share
from nearbound.report.study import K, Study

_QUERIES, _COMPARED, _MOST_PROJECTED = 200, 4000, 256


def contrast(points: Any, threads: int) -> float:
    """How much nearer the first rows' nearest other row is than their median one, as a share. Copies do not count."""
    distances = pairwise(points[:_QUERIES], points, "euclidean", threads=threads)
    usual = np.median(distances, axis=1)
    nearest = distances.min(axis=1, where=distances > 1e-6 * usual[:, None], initial=np.inf)
    return float(np.median(1 - nearest[usual > 0] / usual[usual > 0])) if usual.any() else 0.0


def intrinsic_dimension(distances: np.ndarray) -> float | None:
    """Levina and Bickel's estimate, from each row's sorted distances, averaged as MacKay and Ghahramani advise."""
    distances = distances[distances[:, 0] > 1e-6 * distances[:, -1]]
    growth = np.log(distances[:, -1:] / distances[:, :-1]).mean() if len(distances) else 0
    return float(1 / growth) if growth > 1e-6 else None


def _contrasts(found: Section, study: Study) -> None:
    random = np.random.default_rng(study.seed)
    points = study.points[random.permutation(len(study.few))[:_COMPARED]]
    sizes = [2**power for power in range(1, _MOST_PROJECTED.bit_length()) if 2**power < study.dim]
    own = []
    if sizes:
        filled = points[:, np.unique(points.indices)] if study.is_sparse else points
        sizes = [size for size in sizes if size <= filled.shape[1]] or [1]
        projected = GaussianRandomProjection(sizes[-1], random_state=study.seed).fit_transform(filled)
        own = [contrast(projected[:, :size], study.threads) for size in sizes]
    own.append(contrast(points, study.threads))
    noisy = [*sizes, min(study.dim, 2048)]
    noise = [contrast(random.standard_normal((points.shape[0], size), np.float32), study.threads) for size in noisy]
    found.figures["contrast"] = own[-1]
    found.details.append(
        f"A row's nearest neighbour is {own[-1]:.0%} nearer than a typical row. In noise of {noisy[-1]:,} dimensions "
        f"it would be {noise[-1]:.0%}. Near 0%, all rows are about equally far, and 'nearest' means little."
    )
    caption = "The data is projected at random to each size. Noise loses its contrast as dimensions are added."
    with found.chart("Distance contrast", caption, "dimensions", "nearest is this much nearer") as axes:
        axes.plot([*sizes, study.dim], own, "o-", color=BLUE, label="this data", ms=4)
        axes.plot(noisy, noise, "o--", color=GREY, label="normal noise", ms=3)
        doubling(axes)
        as_shares(axes)


def _spectrum(found: Section, study: Study) -> str:
    held = study.axes.explained_variance_ratio_.cumsum()
    needed = found.figures["axes_for_90_percent"] = int(np.argmax(held >= 0.9)) + 1 if held[-1] >= 0.9 else None
    caption = "The sooner the curve rises, the more PCA can drop."
    with found.chart("Variance spectrum", caption, "principal axes", "variance held") as axes:
        axes.plot(np.arange(len(held)) + 1, held, color=BLUE, marker="o" * (len(held) < 20), ms=4)
        if needed:
            axes.plot([needed, needed], [0, held[needed - 1]], ":", color=GREY, label=f"90% at {needed:,}")
        doubling(axes)
        as_shares(axes)
    if needed:
        return f"{needed:,} principal {'axis holds' if needed == 1 else 'axes hold'} 90% of the variance"
    return f"the first {len(held):,} principal axes hold only {held[-1]:.0%} of the variance"


def _hubs(found: Section, study: Study) -> None:
    few = study.few
    listed = np.bincount(
        Index(few.rows, study.metric, p=study.p, threads=study.threads).similar(k=K).ids.ravel(), minlength=len(few)
    )
    top = np.argsort(-listed, kind="stable")
    taken = listed[top[: -(-len(few) // 100)]].sum() / listed.sum()
    skew = float(((listed - K) ** 3).mean() / (listed.std() ** 3 or 1))
    found.figures |= {"hub_skew": skew, "hub_share": float(taken)}
    (found.findings if taken > 0.1 else found.details).append(
        f"{'Hubs dominate: the' if taken > 0.1 else 'The'} 1% of rows that are most often a neighbour fill {taken:.0%} "
        f"of all top-{K} places, and {share((listed == 0).mean())} of the rows are nobody's neighbour."
    )
    caption = f"With no hubs, most rows would be near {K}. The skewness is {skew:.1f}."
    with found.chart("Hubs", caption, f"times among another row's {K} nearest", "rows") as axes:
        axes.hist(
            listed, np.arange(0, listed.max() + 2 + listed.max() // 50, 1 + listed.max() // 50), color=BLUE, log=True
        )
        axes.yaxis.set(major_formatter="{x:,g}", minor_formatter="")
        axes.locator_params("x", integer=True)
    found.tables.append(
        Table("The largest hubs", ("row", "times a neighbour"), [(few.name(n), f"{listed[n]:,}") for n in top[:5]])
    )


def section(study: Study) -> Section:
    found = Section(
        "The curse of dimensionality",
        f"Measured among {study.among(len(study.few))}{', scaled to length 1' * study.by_angle}, and contrast "
        f"among up to {_COMPARED:,}. The intrinsic dimension is Levina and Bickel's estimate from 20 neighbours, "
        "which runs low above about 20.",
    )
    picks = draw(len(study.few), 1000, study.seed)
    nearest = search(study.points[picks], study.points, 21, "euclidean", threads=study.threads).distances[:, 1:]
    local = found.figures["intrinsic_dimension"] = intrinsic_dimension(nearest)
    _contrasts(found, study)
    spectrum = _spectrum(found, study)
    spans = (
        f"Near any one row the data spans about {min(max(local, 1), study.dim):.0f}"
        if local
        else "Too many rows tie to tell how many the data spans"
    )
    found.findings.append(f"{spans} of its {study.dim:,} dimensions, and {spectrum}.")
    _hubs(found, study)
    return found
