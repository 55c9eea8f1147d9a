"""The parts of the page. All text in them is plain, and the template escapes it."""

import base64
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nearbound import plots

BLUE, ORANGE, GREEN, PURPLE, GREY = "#2563a8", "#d9730d", "#2e8b57", "#8455b5", "#9aa3ad"


class Chart(NamedTuple):
    title: str
    caption: str
    source: str  # a data URL


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    words: int = 1  # how many of the first columns hold words, and not numbers
    shades: Any = None  # from 0 to 1, for each number


@dataclass
class Section:
    title: str
    method: str = ""  # which rows were measured, and how
    warnings: list[str] = field(default_factory=list)  # findings that put the others in doubt, and so come first
    findings: list[str] = field(default_factory=list)  # these also open the page
    details: list[str] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)  # the numbers behind the findings

    @contextmanager
    def chart(self, title: str, caption: str, x: str = "", y: str = "", height: float = 3.1) -> Iterator[Any]:
        """Axes to draw on, which become a chart when the block ends."""
        with plots.figure(4.4, height) as drawn:
            axes = drawn.subplots()
            axes.set(xlabel=x, ylabel=y)
            axes.spines[:].set_color(GREY)
            axes.tick_params(color=GREY)
            yield axes
            if axes.get_legend_handles_labels()[0] and not (axes.get_legend() or drawn.legends):
                axes.legend(frameon=False, fontsize=8)
            drawn.set_dpi(200)
            plots.write(drawn, file := io.BytesIO(), "svg")
        self.charts.append(
            Chart(title, caption, f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}")
        )


def doubling(axis: Any) -> None:
    """A logarithmic x axis with plain numbers."""
    axis.set_xscale("log", base=2)
    axis.xaxis.set_major_formatter("{x:,g}")
    axis.xaxis.get_major_locator().set_params(numticks=7)


def as_shares(axis: Any) -> None:
    axis.set_ylim(0, 1.02)
    axis.yaxis.set_major_formatter("{x:.0%}")
    axis.grid(axis="y", alpha=0.25)


def share(part: float) -> str:
    """Never rounded to all or nothing."""
    return "under 0.1%" if 0 < part < 0.001 else "over 99.9%" if 0.999 < part < 1 else f"{part:.1%}".replace(".0%", "%")
