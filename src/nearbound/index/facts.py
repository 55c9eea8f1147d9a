"""What an index tells about itself."""

from typing import Any

from nearbound.index.snapshot import Snapshot


def what_was_built(state: Snapshot) -> tuple[list[str], list[str]]:
    """The methods, and the types that hold the vectors."""
    form, segments = "sparse " * state.is_sparse, state.segments
    types = {"bits" if segment.values.packed else form + segment.values.array.dtype.name for segment in segments}
    return list(dict.fromkeys(name for segment in segments for name in segment.whole.planner.names)), sorted(types)


def described(state: Snapshot, dim: int | None, built: list[str], stored_as: list[str], size: int) -> dict[str, Any]:
    metric, recall, method, _, seed, forest = state.settings
    columns = state.blank_metadata().schema if state.has_metadata else ()
    return {
        "rows": state.count,
        "dim": dim,
        "metric": metric.name,
        "p": getattr(metric, "p", None),
        "recall": recall,
        "method": method,
        "built": built,
        "stored_as": stored_as,
        "ids": state.id_kind,
        "columns": {field.name: str(field.type) for field in columns},
        "seed": seed,
        **(forest._asdict() if method == "forest" else {}),
        "bytes": size,
    }


def summary(state: Snapshot, facts: dict[str, Any]) -> str:
    shape = f"{facts['rows']:,} x {facts['dim']}" if facts["dim"] else "empty"
    promise = "exact" if facts["recall"] == 1 else f"recall {facts['recall']:g}"
    built = " + ".join(facts["built"]) or "nothing built"
    built += "" if all(segment.built for segment in state.segments) else " until the next search"
    return f"{shape}, {facts['metric']}, {promise}, {built}, {facts['bytes'] / 1e6:,.1f} MB"
