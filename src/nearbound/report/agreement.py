"""How far the metrics agree on neighbours, and which fits the labels best."""

import math

import numpy as np

from nearbound.report.section import Section, Table, share
from nearbound.report.study import FEWEST_ROWS, K, Study

_USUAL, _FOR_BITS = ("cosine", "dot", "euclidean", "manhattan", "ts-ss"), ("cosine", "hamming", "jaccard")


def section(study: Study) -> Section:
    """`figures["best_metric"]` is the study's own, unless another fits the labels clearly better."""
    few, own = study.few, study.metric
    labelled = np.zeros(0, int) if few.labels is None else np.flatnonzero(few.labels != None)  # noqa: E711
    scored = len(labelled) >= FEWEST_ROWS and len(set(few.labels[labelled])) > 1  # type: ignore[index]
    few = few[labelled] if scored else few
    names = list(dict.fromkeys([own, *(_FOR_BITS if few.rows.dtype == bool else _USUAL)]))
    if study.terms is not None and own != "dot":
        names.remove("dot")  # for which documents get length 1, so that it is cosine
    trials = {name: study.trial_of(few.rows, name, few.labels if scored else None) for name in names}
    overlaps = np.array([[a.right(b.truth.ids[:, :K]).mean() for b in trials.values()] for a in trials.values()])
    overlaps, queries = np.minimum(overlaps, overlaps.T), trials[own].queries.shape[0]
    found = Section(
        "Which metric",
        f"{queries:,} held-out rows search among {study.among(len(few))}.",
        figures={"best_metric": own, "overlaps": dict(zip(names, overlaps[0].tolist(), strict=True))},
    )
    lines = [(name, *(f"{part:.0%}" for part in line)) for name, line in zip(names, overlaps, strict=True)]
    found.tables.append(
        Table(f"The share of the {K} nearest that two metrics have in common", ("", *names), lines, 1, overlaps)
    )
    rival = int(overlaps[0].argmin())
    if overlaps[0, rival] > 0.98:
        found.findings.append(f"The choice of metric hardly matters: {', '.join(names)} find the same neighbours.")
    else:
        alike = [name for name, part in zip(names[1:], overlaps[0, 1:], strict=True) if part > 0.98]
        sentence = f"Under {names[rival]}, a row keeps {share(overlaps[0, rival])} of its {own} neighbours"
        sentence += f"; {', '.join(alike)} find{'s' * (len(alike) == 1)} the same ones." if alike else "."
        (found.details if scored else found.findings).append(sentence)
    if not scored:
        needs = "Give labels" if study.few.labels is None else f"Give {FEWEST_ROWS} or more rows labels that differ"
        found.details.append(f"{needs} to see which metric fits them best.")
        return found
    scores = found.figures["label_scores"] = {name: trial.full_accuracy or 0.0 for name, trial in trials.items()}
    best, amounts = max(scores, key=scores.__getitem__), trials[own].labels.classes is None  # type: ignore[union-attr]
    noise = (2 if amounts else 1) * math.sqrt(max(scores[best] * (1 - scores[best]), 0.01) / queries)
    shown = {name: f"R² {score:.2f}" if amounts else f"{score:.1%}" for name, score in scores.items()}
    best = found.figures["best_metric"] = best if scores[best] - scores[own] > 2 * noise else own
    result = f"a row's label with {shown[best]}" if amounts else f"{shown[best]} of the labels"
    predict = f"the {K} nearest rows predict {result}"
    found.findings.append(
        f"No metric fits the labels clearly better than {own}, under which {predict}."
        if best == own
        else f"The labels are fitted best by {best}: {predict}, against {shown[own]} under {own}."
    )
    found.method += (
        f" Gaps in R² under {2 * noise:.2f} are noise."
        if amounts
        else f" A score is the accuracy of a vote, and gaps under {200 * noise:.1f} points are noise."
    )
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)
    found.tables.append(Table("Predicting the labels", ("metric", "score"), [(name, shown[name]) for name in ranked]))
    return found
