"""What an index checks before its forest is drawn."""

from typing import Any

from nearbound.index.snapshot import Snapshot
from nearbound.methods.forest import cells
from nearbound.stores.values import Values


def plot_cells(state: Snapshot, query: Values | None, k: int, recall: float) -> Any:
    """The trees are those of the first segment, which holds all but the latest rows."""
    if not state.segments or "forest" not in state.segments[0].whole.planner.names:
        raise ValueError(
            'This index has no forest. Build it with method="forest" and a recall below 1, from at least 64 rows.'
        )
    head, nearest, remark = state.segments[0], None, ""
    if head.values.dim != 2:
        raise ValueError(f"Only cells of 2-d vectors can be drawn, and these have {head.values.dim} dimensions.")
    forest, k = head.whole.planner.approximate[-1], min(k, head.count)
    if query is not None:
        if len(query) != 1:
            raise ValueError(f"plot_cells takes one query, not {len(query)}.")
        if (chosen := head.whole.planner.choose(k, recall, 1)).name != "forest":
            chosen = forest.at(k * len(forest.trees.roots), forest.work)
            remark = f"At recall {recall:g} and k={k}, search skips the forest. This is a walk for {k} rows a tree."
        forest, nearest = chosen, state.values_at(state.everything.nearest(query, k, recall, 1)[0][0]).unpacked()
    head.whole.guard("forest")
    return cells.plot_cells(forest, head.live_rows(), query, k, nearest, remark)
