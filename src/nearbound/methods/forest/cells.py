"""Draws the cells of a forest over 2-d rows."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from nearbound.methods.forest.method import Forest
from nearbound.plots import figure
from nearbound.stores.values import Values

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TREES_DRAWN, _MOST_DOTS = 3, 20_000
_VISITED, _NEAREST = "#f2a93b", "#0b5cad"


def _clipped(corners: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """The part of a convex polygon where a linear function, given at its corners, is not negative."""
    kept = []
    for here in range(len(corners)):
        before, now = margins[here - 1], margins[here]
        if (before < 0) != (now < 0):
            kept.append(corners[here - 1] + (corners[here] - corners[here - 1]) * before / (before - now))
        if now >= 0:
            kept.append(corners[here])
    return np.array(kept).reshape(-1, 2)


def cells(forest: Forest, root: int, frame: np.ndarray, leaves: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """The corners, within a frame, of each cell of one tree, or of just those with the numbers in `leaves`."""
    (layout, rows, _, words), space, pending = forest.trees, forest.space, [(root, frame)]
    wanted = None if leaves is None else set(leaves.tolist())
    while pending:
        number, corners = pending.pop()
        if not len(corners):
            continue
        node = words[max(number - rows, 0) * layout.stride :]
        if number < rows or node[0] <= layout.leaf:
            if wanted is None or number in wanted:
                yield corners
            continue
        plane = node[: layout.normal + 2].view(np.float32)
        margins = (corners - space.origin[:2]) * space.scale @ plane[layout.normal :] + plane[layout.offset]
        for side, sign in enumerate((-1, 1)):
            pending.append((int(node[layout.children + side]), _clipped(corners, sign * margins)))


def plot_cells(
    forest: Forest, live: np.ndarray, query: Values | None, k: int, nearest: np.ndarray | None, remark: str
) -> "Figure":
    """A panel for each of the first trees and, given a query, one with the cells that it visits in all of them.

    `live` are the rows to draw, and `nearest` the vectors that the query found.
    """
    from matplotlib.collections import PolyCollection

    dots = forest.values[live[:: -(-len(live) // _MOST_DOTS)]].unpacked().astype(np.float64)
    asked = np.empty((0, 2)) if query is None else query.unpacked().astype(np.float64)
    everything = np.concatenate([dots, asked])
    spans = np.ptp(everything, axis=0)
    room = 0.04 * np.where(spans > 0, spans, 1)
    (left, bottom), (right, top) = everything.min(axis=0) - room, everything.max(axis=0) + room
    frame = np.array([[left, bottom], [right, bottom], [right, top], [left, top]])
    leaves = np.empty(0, np.int32) if query is None else forest.visited(query, k)
    roots = forest.trees.roots.tolist()
    visited = [list(cells(forest, root, frame, leaves)) for root in roots] if len(leaves) else []

    def draw(axes: Any, title: str, shaded: list[np.ndarray], alpha: float) -> None:
        axes.add_collection(
            PolyCollection(shaded, facecolors=_VISITED, edgecolors="#9c6410", alpha=alpha, label="visited")
        )
        axes.scatter(*dots.T, s=min(6, 4000 / len(dots) + 0.5), c="0.35", linewidths=0)
        if nearest is not None:
            axes.scatter(*nearest.T, s=12, c=_NEAREST, linewidths=0, label=f"{len(nearest)} nearest", zorder=3)
            axes.scatter(*asked.T, s=70, c="crimson", marker="x", label="query", zorder=4)
        axes.set(xlim=(left, right), ylim=(bottom, top), title=title)
        axes.set_aspect("equal" if 0.2 < (right - left) / (top - bottom) < 5 else "auto")

    shown = min(len(roots), _TREES_DRAWN + (query is None))
    count = shown + (query is not None)
    with figure(4.5 * min(count, 2), 4.4 * -(-count // 2)) as drawn:
        panels = [drawn.add_subplot(-(-count // 2), min(count, 2), place + 1) for place in range(count)]
        for tree, axes in enumerate(panels[:shown]):
            outlines = list(cells(forest, roots[tree], frame))
            own = visited[tree] if visited else []
            title = f"tree {tree + 1}: {len(outlines):,} cells"
            draw(axes, f"{title}, {len(own)} visited" if visited else title, own, 0.6)
            axes.add_collection(PolyCollection(outlines, facecolors="none", edgecolors="0.15", linewidths=0.5))
        if visited:
            shaded = [corners for own in visited for corners in own]
            draw(panels[-1], f"all {len(roots)} trees, closer: {len(shaded):,} cells visited", shaded, 0.25)
            close = np.concatenate([*shaded, asked, *([] if nearest is None else [nearest])])
            middle, reach = (close.min(axis=0) + close.max(axis=0)) / 2, 0.7 * np.ptp(close, axis=0) + room / 100
            panels[-1].set(xlim=middle[0] + reach[0] * np.array([-1, 1]), ylim=middle[1] + reach[1] * np.array([-1, 1]))
            drawn.legend(*panels[-1].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
        drawn.suptitle(remark)
        return drawn
