"""Quality against size for the reducers that suit the metric."""

from collections.abc import Iterator

import numpy as np
from sklearn.preprocessing import FunctionTransformer

from nearbound.reduce import Score
from nearbound.reduce.choosing import Sizes, choose_among, usual_methods
from nearbound.report.section import BLUE, GREEN, GREY, ORANGE, PURPLE, Section, Table, as_shares, doubling, share
from nearbound.report.study import K, Study

KEEP = 0.9
_SHARES = (1 / 2, 1 / 4, 1 / 10, 1 / 32)


def _name(score: Score) -> str:
    """As it would be typed."""
    if isinstance(score.reducer, FunctionTransformer):
        return 'dtype="float16"'
    settings, usual = score.reducer.get_params(), type(score.reducer)().get_params()
    count, _ = settings.pop("n_components"), settings.pop("threads")
    others = [f"{key}={value!r}" for key, value in settings.items() if value != usual[key]]
    return f"{type(score.reducer).__name__}({', '.join([str(count), *others])})"


def _halved(study: Study) -> Iterator[Score]:
    rows = study.sample.rows
    if not study.is_sparse and rows.itemsize > 2 and rows.min() > -6e4 and rows.max() < 6e4:
        yield study.trial.score(FunctionTransformer(lambda part: part.astype(np.float16)))


def _draw(found: Section, families: list[Sizes], rounded: list[Score], measure: str, title: str, caption: str) -> None:
    with found.chart(title, caption, "bytes a row", f"of the {K} nearest kept") as axes:
        for family, colour in zip(families, (BLUE, ORANGE, GREEN, PURPLE), strict=False):
            points = [(score.bytes_per_row, getattr(score, measure)) for _, score in sorted(family.scores.items())]
            if points:
                axes.plot(*zip(*points, strict=True), "o-", color=colour, ms=3.5, label=type(family.method).__name__)
        for score in rounded:
            axes.plot(score.bytes_per_row, getattr(score, measure), "k*", label="float16", clip_on=False)
        axes.axhline(KEEP, color=GREY, ls=":")
        doubling(axes)
        as_shares(axes)


def _front(scores: list[Score], best: Score | None) -> list[Score]:
    """Those that no smaller one beats, thinned to one for each step in size."""
    front: list[Score] = []
    for score in sorted(scores, key=lambda score: (score.bytes_per_row, -score.recall)):
        is_step = not front or score.bytes_per_row > 1.4 * front[-1].bytes_per_row
        beaten = any(other.bytes_per_row <= score.bytes_per_row and other.recall > score.recall for other in scores)
        if score is best or (is_step and not beaten):
            front.append(score)
    return front


def _findings(study: Study, best: Score | None, scores: list[Score]) -> Iterator[str]:
    full, count = study.trial.bytes_per_row, len(study.sample)
    if best is None:
        yield f"Nothing smaller than these {full:,.0f} bytes a row keeps {KEEP:.0%} of the {K} nearest neighbours."
    else:
        yield (
            f"`{_name(best)}` is the smallest found to keep {KEEP:.0%} of the {K} nearest neighbours. It shrinks a row "
            f"from {full:,.0f} to {best.bytes_per_row:,.0f} bytes ({share(best.size)}), and keeps {share(best.recall)}"
            + f" among {count:,} rows; among all {study.total:,} it keeps fewer" * (count < 0.75 * study.total)
            + "."
            + " To use it, index the documents' `vectors` with an `Index`." * study.is_text
        )
    tenth = max((score for score in scores if score.size < 0.1), key=lambda score: score.recall, default=None)
    if tenth and not (best and best.size < 0.1):
        yield (
            f"Under 10% of the size {'is' if tenth.recall >= 0.8 else 'is not'} enough to keep 80% of the neighbours: "
            f"`{_name(tenth)}` keeps {share(tenth.recall)}, or {share(tenth.reranked_recall)} if the full vectors then "
            f"re-rank its {tenth.candidates} best."
        )


def section(study: Study) -> Section:
    trial, full = study.trial, study.trial.bytes_per_row
    found = Section(
        "Quality against size",
        f"{trial.queries.shape[0]:,} held-out rows search among {study.among(len(study.sample))}, by {study.metric}. "
        "Reducers are fitted without them. Among more rows, fewer neighbours are kept.",
    )
    families, rounded = [Sizes(trial, method) for method in usual_methods(trial)], list(_halved(study))
    choose_among(families, trial, KEEP, rerank=False)  # scores each family around the size that keeps enough
    for family in families:
        for count in {family.below(full * part + 1e-6) for part in _SHARES} - {0}:
            if not any(0.7 < known / count < 1.4 for known in family.scores):
                family.score(count)
    scores = [*(score for family in families for score in family.scores.values()), *rounded]
    enough = [score for score in scores if score.recall >= KEEP and score.size < 1]
    best = min(enough, key=lambda score: (score.bytes_per_row, -score.recall), default=None)
    found.figures = {"best": best, "scores": scores, "argument": ""}
    found.findings += _findings(study, best, scores)
    if best:
        found.figures["argument"] = _name(best) if best in rounded else f"reduce=nearbound.reduce.{_name(best)}"
        found.method += f" The standard error of the recommended one's share is {100 * best.recall_error:.1f} points."
    if scores:
        _draw(found, families, rounded, "recall", "Searching the reduced rows", f"A full row takes {full:,.0f} bytes.")
        caption = f"The full vectors, which can stay on disk, rank the {trial.candidates} best again."
        _draw(found, families, rounded, "reranked_recall", "With re-ranking", caption)
        lines = [
            (_name(s), f"{s.bytes_per_row:,.0f}", f"{s.size:.1%}", f"{s.recall:.1%}", f"{s.reranked_recall:.1%}")
            for s in _front(scores, best)
        ]
        found.tables.append(Table("The best at each size", ("reducer", "bytes", "size", "kept", "re-ranked"), lines))
    return found
