"""The cosine of the first dimensions against that of all, with its bounds and the neighbours that truncation loses."""

import numpy as np

from nearbound import bounds
from nearbound.index.functions import search
from nearbound.report.section import BLUE, GREY, ORANGE, Section, Table, share
from nearbound.report.study import K, Study

_DRAWN, _BOUNDED, _EXAMPLES = 80, 150, 5  # queries, pairs and queries


def _draw(found: Section, size: int, pairs: bounds.Subspace, prefix: bounds.Interval, kept: np.ndarray) -> None:
    """The pairs are (queries, K neighbours and then K random rows)."""
    short, full, kept = (
        pairs.cosines[:, 0].reshape(-1, 2 * K)[:_DRAWN],
        pairs.cosine.reshape(-1, 2 * K)[:_DRAWN],
        kept[:_DRAWN],
    )
    caption = "On the diagonal, the prefix tells the truth."
    with found.chart(f"The first {size:,} against all", caption, "cosine of the prefix", "full cosine") as axes:
        axes.axline((full.mean(), full.mean()), slope=1, color=GREY, lw=0.8)
        axes.scatter(short[:, K:], full[:, K:], 5, GREY, lw=0, label="random pairs", rasterized=True)
        for chosen, colour, label in ((kept, BLUE, "neighbours kept"), (~kept, ORANGE, "neighbours lost")):
            axes.scatter(short[:, :K][chosen], full[:, :K][chosen], 6, colour, lw=0, label=label, rasterized=True)
        axes.legend(frameon=False, fontsize=8, markerscale=2)
    order = np.argsort(pairs.cosine)[np.linspace(0, len(pairs.cosine) - 1, _BOUNDED).astype(int)]
    caption = (
        "The prefix bound needs only the prefix and the length of the rest; exact search skips rows by it. "
        "The subspace bound, γt to γs, needs both parts' cosines."
    )
    with found.chart("What the parts prove", caption, "pairs, by their full cosine", "cosine") as axes:
        places = np.arange(len(order))
        axes.fill_between(
            places, prefix.lower[order], prefix.upper[order], color=BLUE, alpha=0.18, lw=0, label="prefix bound"
        )
        axes.fill_between(
            places, pairs.lower[order], pairs.upper[order], color=ORANGE, alpha=0.7, lw=0, label="subspace bound"
        )
        axes.plot(places, pairs.cosine[order], "k", lw=1, label="full cosine")
        axes.set_xticks([])


def section(study: Study) -> Section | None:
    sample = study.few if study.is_sparse else study.sample
    rows = study.axes.transform(study.points) if study.is_sparse else sample.rows
    dim, what = rows.shape[1], "principal axes" if study.is_sparse else "dimensions"
    if dim < 4:
        return None
    trial = study.trial if study.by_angle and not study.is_sparse else study.trial_of(rows, "cosine", queries=500)
    truth, random = trial.truth.ids[:, :K], np.random.default_rng(study.seed)
    found = Section(
        "Keeping only the first dimensions",
        f"{len(truth):,} rows search among {study.among(len(sample))}, by cosine. "
        f"Each is paired with its {K} nearest and {K} random rows."
        + f" Sparse columns have no order, so the first {dim} principal axes stand for them."
        * study.is_sparse,
    )
    others = np.hstack([truth, random.integers(trial.stored.shape[0], size=truth.shape)])[:200]
    a, b = (
        side.astype(np.float64)
        for side in (np.repeat(trial.queries[:200], 2 * K, axis=0), trial.stored[others.ravel()])
    )
    sizes, lines = sorted({max(1, dim // part) for part in (8, 4, 3, 2)}), []
    for size in sizes:
        short = search(trial.queries[:, :size], trial.stored[:, :size], K, "cosine", threads=study.threads).ids
        kept, lost = (truth[:, :, None] == short[:, None]).any(axis=2), 1 - trial.right(short).mean()
        pairs = bounds.subspace(a, b, size)
        prefix = bounds.prefix(a[:, :size], b[:, :size], *(np.linalg.norm(side[:, size:], axis=1) for side in (a, b)))
        widths = [np.mean(each.upper - each.lower) for each in (prefix, pairs)]
        error = np.abs(pairs.cosines[:, 0] - pairs.cosine).mean()
        lines.append((f"{size:,}", f"{lost:.1%}", f"{error:.3f}", *(f"{width:.3f}" for width in widths)))
        found.figures.setdefault("lost_by_prefix", {})[size] = float(lost)
    (found.details if study.is_sparse else found.findings).append(
        f"Keeping only the first {size:,} of {dim:,} {what} loses {share(lost)} of the {K} nearest neighbours."
    )
    _draw(found, size, pairs, prefix, kept)
    header = (
        what,
        "neighbours lost",
        "mean error of the cosine",
        "width of the prefix bound",
        "width of the subspace bound",
    )
    found.tables.append(Table("By size of the prefix", header, lines, words=0))
    lines = []
    for query in np.argsort(np.where(kept.all(axis=1), K, kept.argmin(axis=1)), kind="stable")[:_EXAMPLES]:
        if not kept[query].all() and lost:
            rank, intruder = kept[query].argmin(), np.setdiff1d(short[query], truth[query], assume_unique=True)[0]
            named = trial.query_rows[query], *trial.stored_rows[[truth[query, rank], intruder]]  # type: ignore[index]
            lines.append((*map(sample.name, named), str(rank + 1)))
    if lines:
        found.tables.append(
            Table(f"The worst losses at {size:,}", ("row", "loses", "and gets", "true rank of the lost"), lines, 3)
        )
    return found
