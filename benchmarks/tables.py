"""Stored figures as Markdown, written between a suite's marks on whichever page of the docs has them."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean

from .results import Figure, Row
from .sets import SETS, STANDARD

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
MEAN_TARGETS = {5: 8, 3: 5}  # the exact batch's target on each set, and for the mean over the sets
HEADER = ("set", "case", "nearbound", "against", "measured", "target", "met", "note")


def number(value: float, unit: str = "") -> str:
    if not math.isfinite(value):
        return "not reached" if value == math.inf else "-"
    return f"{value:,.0f} {unit}".strip() if abs(value) >= 100 else f"{value:.3g} {unit}".strip()


def cells(name: str, figure: Figure) -> tuple[str, ...]:
    """The cells under HEADER."""
    peer, value = figure.best_peer
    against = f"{number(value, figure.unit)}, {peer}" if peer else "none reached it" if figure.peers else ""
    suffix = "" if figure.peers is None else "x"
    measured = ""
    if peer and not math.isnan(figure.measured):
        measured = f"{figure.measured:.2f}x" + (" as much" if figure.most is not None else " as fast")
    bounds = (("≥", figure.least), ("≤", figure.most))
    target = "".join(f"{sign} {bound:g}{suffix}" for sign, bound in bounds if bound not in (None, math.inf))
    met = {True: "yes", False: "**no**", None: ""}[figure.met] if target else ""
    return name, figure.case, number(figure.ours, figure.unit), against, measured, target, met, figure.note


def markdown(lines: Iterable[tuple[str, ...]], header: tuple[str, ...]) -> str:
    """A table, without its empty columns."""
    columns = [(title, "---", *column) for title, *column in zip(header, *lines, strict=True) if any(column)]
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def figures(section: dict[str, dict]) -> list[tuple[str, Figure]]:
    names = [name for name in dict.fromkeys([*SETS, *section]) if name in section]
    return [(name, Figure(**stored)) for name in names for stored in section[name]["figures"]]


def means(found: list[tuple[str, Figure]]) -> Iterable[tuple[str, Figure]]:
    """The geometric mean of each case that all the standard sets have."""
    for case in dict.fromkeys(figure.case for _, figure in found):
        group = [figure for name, figure in found if figure.case == case and name in STANDARD]
        if len(group) == len(STANDARD):
            ours, theirs = geometric_mean(f.ours for f in group), geometric_mean(f.best_peer[1] for f in group)
            peers = {group[0].best_peer[0]: theirs}
            yield "geometric mean", Figure(case, group[0].unit, ours, peers, least=MEAN_TARGETS[group[0].least])


def suite_text(suite: str, rows: dict[str, Row], stored: dict[str, dict]) -> str:
    parts = []
    for key, row in rows.items():
        for instructions, sections in stored.items():
            if section := sections.get(f"{suite}/{key}"):
                found = figures(section)
                if (suite, key) == ("exact", "batch"):
                    found += list(means(found))
                processors = "; ".join(sorted({entry["machine"]["processor"] for entry in section.values()}))
                parts += [
                    f"### {row.title} ({instructions})",
                    f"{' '.join((row.run.__doc__ or '').split())} Row `{key}`, on {processors}.",
                    markdown((cells(*line) for line in found), HEADER),
                ]
    return "\n\n".join(parts)


def machines_text(stored: dict[str, dict]) -> str:
    lines = {
        (instructions, *entry["machine"].values())
        for instructions, sections in stored.items()
        for section in sections.values()
        for entry in section.values()
        if "machine" in entry
    }
    return markdown(sorted(lines), ("instructions", "processor", "kernels", "versions", "date"))


def write(regions: dict[str, str]) -> None:
    for path in PAGE.parent.glob("*.md"):
        page = path.read_text("utf-8")
        for name, text in regions.items():
            if f"<!-- {name} -->" in page:
                before, _, after = re.split(f"<!-- /?{name} -->", page)
                page = f"{before}<!-- {name} -->\n{text}\n<!-- /{name} -->{after}"
        path.write_text(page, "utf-8")
