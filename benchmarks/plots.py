"""Stored figures as the images in docs/images. Each function returns the Markdown that shows what it drew."""

import numpy as np
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from . import tables
from .approximate import frontier
from .approximate_peers import CONTENDERS
from .measure import US
from .sets import SETS

COLOURS = ("#d1495b", "#00798c", "#66b2bd", "#30638e", "#edae49", "#6a994e", "#8455b5", "#8d8d8d")
COLOUR = dict(zip((contender.label for contender in CONTENDERS.values()), COLOURS, strict=True))


def save(canvas: Canvas, name: str, description: str) -> str:
    path = tables.PAGE.parent / "images" / f"{name}.png"
    path.parent.mkdir(exist_ok=True)
    for axes in canvas.axes:
        axes.spines[["top", "right"]].set_visible(False)
    canvas.savefig(path, dpi=110)
    return f"![{description}](images/{path.name})"


def exact_speed(sections: dict[str, dict]) -> str:
    section = sections.get("exact/batch", {})
    found = {name: figure for name, figure in tables.figures(section) if figure.case == "2 threads"}
    if not found:
        return ""
    canvas = Canvas((8, 3.6), layout="constrained")
    axes, places, figures = canvas.subplots(), np.arange(len(found)), list(found.values())
    axes.bar(places - 0.2, [1e6 / f.best_peer[1] for f in figures], 0.4, color=COLOURS[-1], label="Faiss IndexFlat")
    bars = axes.bar(places + 0.2, [1e6 / f.ours for f in figures], 0.4, color=COLOUR[US], label=US)
    axes.bar_label(bars, [f"{f.measured:.1f}x" for f in figures])
    processor = section[next(iter(found))]["machine"]["processor"]
    axes.set(xticks=places, xticklabels=list(found), ylabel="queries a second")
    axes.set_title(f"Exact search: 2,000 queries, k=10, two threads\n{processor}", fontsize=10)
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.legend(frameon=False)
    return save(canvas, "exact-speed", "Exact search beside Faiss IndexFlat")


def recall_speed(sections: dict[str, dict], name: str) -> str:
    panels = {"batch": "a batch, two threads", "single": "one query a call, one thread"}
    curves = {row: sections.get(f"curves/{row}", {}).get(name, {}) for row in panels}
    if not any(curves.values()):
        return ""
    canvas = Canvas((10, 4), layout="constrained")
    for axes, (row, title) in zip(canvas.subplots(1, 2), panels.items(), strict=True):
        for label, curve in curves[row].items():
            recalls, seconds = np.array(frontier(curve)).T
            axes.plot(recalls.clip(max=0.9999), 1 / seconds, ".-", color=COLOUR[label], label=label)
        ticks = (0.8, 0.9, 0.95, 0.98, 0.99, 0.995)
        axes.set(xscale="logit", yscale="log", title=f"{name}: {title}", xlabel="recall at 10", xlim=(0.75, 0.996))
        axes.set_xticks(ticks, map(str, ticks))
        axes.set_xticks([], minor=True)
        axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.grid(alpha=0.3)
    canvas.supylabel("queries a second", fontsize=10)
    entries = {line.get_label(): line for axes in canvas.axes for line in axes.lines}
    canvas.legend(entries.values(), entries, loc="outside right center", frameon=False)
    return save(canvas, f"recall-{name}", f"Recall against speed on {name}")


def regions(stored: dict[str, dict]) -> dict[str, str]:
    """Draw the first stored instruction set, which is AVX-512 where there is one."""
    sections = next(iter(stored.values()), {})
    curves = filter(None, (recall_speed(sections, name) for name in SETS))
    return {"exact-plot": exact_speed(sections), "approximate-plots": "\n\n".join(curves)}
