"""Turns a snapshot into a manifest and arrays, and back. docs/file-format.md lists what is stored."""

import dataclasses
import json
from functools import cache, partial
from typing import Any

import numpy as np

from nearbound.files.container import Container
from nearbound.files.errors import BadFile
from nearbound.files.saved import Stored
from nearbound.index.ids import IntegerIds, StringIds
from nearbound.index.searchers import Searcher
from nearbound.index.segment import Segment
from nearbound.index.snapshot import Settings, Snapshot
from nearbound.index.sparse import SparseSearcher
from nearbound.methods import calibration, graph, lists, partitions, plain, planner, scan, walk
from nearbound.methods.forest.method import FOREST_RECORDS
from nearbound.methods.forest.settings import ForestSettings
from nearbound.methods.inverted.lists import InvertedLists
from nearbound.methods.inverted.plain import SparseScan
from nearbound.metrics import areas, base, find_metric
from nearbound.metrics.base import Metric
from nearbound.stores import codes, grid_frame, nibbles, product_frame
from nearbound.stores.seals import Seals
from nearbound.stores.sparse import SparseValues
from nearbound.stores.values import Values

# The records that a file may name, with their stored fields. Renaming one needs a new format version.
_RECORDS: dict[type, tuple[str, ...]] = {
    plain.PlainScan: ("values", "metric"),
    SparseScan: ("values", "metric"),
    InvertedLists: ("values", "metric"),
    scan.Scan: ("plain", "codes", "bound", "lists"),
    partitions.Partitions: ("exact", "lists"),
    graph.Graph: ("values", "metric", "links"),
    **FOREST_RECORDS,
    **{kind: tuple(field.name for field in dataclasses.fields(kind)) for kind in (planner.Planner, lists.Lists)},
    **{
        kind: kind._fields
        for kind in (
            *(base.CostBound, areas.AreaBound, calibration.Curve, codes.Codes, nibbles.Nibbles, walk.Links),
            *(product_frame.ProductFrame, grid_frame.GapSumGrid, grid_frame.GapMaxGrid),
        )
    },
}
# Large arrays are checked when a search first needs them, and all others on loading.
_CHECKED_LATER = {
    "codes": (".codes.bytes", ".codes.scales", ".codes.slacks", ".codes.biases"),
    "values": (".values",),
    "graph": (".nibbles.codes", ".nibbles.terms", ".links.edges", ".links.twins", ".links.rows"),
    "forest": (".trees.words", ".byte_rows.bytes", ".byte_rows.terms"),
}


class _Writer:
    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._names: dict[int, str] = {}

    def array(self, name: str, array: np.ndarray) -> str:
        self.arrays[name] = array
        return name

    def values(self, name: str, values: Values) -> dict:
        if isinstance(values, SparseValues):
            parts = {"starts": values.starts, "columns": values.columns, "data": values.array}
            return {"sparse": [self.array(f"{name}.{part}", array) for part, array in parts.items()], "dim": values.dim}
        return {"block": self.array(name, values.array), "dim": values.dim, "packed": values.packed}

    def tree(self, name: str, item: Any) -> Any:
        """What was built for searching, as JSON. A record that is met twice is stored once."""
        if isinstance(item, Values | Metric):
            return {"own": "values" if isinstance(item, Values) else "metric"}
        if isinstance(item, np.ndarray) or type(item) in _RECORDS:
            if id(item) in self._names:
                return {"same": self._names[id(item)]}
            self._names[id(item)] = name
            if isinstance(item, np.ndarray):
                return {"block": self.array(name, item)}
            fields = {field: self.tree(f"{name}.{field}", getattr(item, field)) for field in _RECORDS[type(item)]}
            return {"record": type(item).__name__, "name": name, "fields": fields}
        if isinstance(item, dict):
            return {"pairs": [[key, self.tree(f"{name}.{key}", value)] for key, value in item.items()]}
        if isinstance(item, tuple):
            return [self.tree(f"{name}.{n}", part) for n, part in enumerate(item)]
        return item

    def table(self, name: str, table: Any) -> str | None:
        if table is None:
            return None
        from nearbound.index.metadata import to_bytes

        return self.array(name, to_bytes(table))

    def metadata(self, name: str, segment: Segment) -> str | None:
        block = segment.metadata_block
        return self.table(name, segment.metadata) if block is None else self.array(name, block)

    def segment(self, name: str, segment: Segment) -> dict:
        assert segment.live is None
        segment.whole.guard("all")  # or damage would get a fresh checksum
        is_sparse = isinstance(segment.values, SparseValues)  # checked whole on loading, as its lists need every row
        ids: dict[str, Any]
        if isinstance(segment.ids, StringIds):
            starts, text = segment.ids.encoded()
            ids = {"starts": self.array(f"{name}.ids.starts", starts), "text": self.array(f"{name}.ids.text", text)}
        elif isinstance(stored := segment.ids.stored, range):
            ids = {"first": stored.start}
        else:
            ids = {"block": self.array(f"{name}.ids", stored)}
        return {
            "values": self.values(f"{name}.values", segment.values),
            "seals": None if is_sparse else self.array(f"{name}.seals", segment.values.checksums()),
            "ids": ids,
            "metadata": self.metadata(f"{name}.metadata", segment),
            "search": self.tree(f"{name}.search", segment.whole.planner),
        }


def _checked_notes(notes: dict) -> dict:
    try:
        return json.loads(json.dumps(notes))
    except (TypeError, ValueError) as error:
        raise TypeError(f"index.notes must hold only what JSON can: {error}.") from None


def stored_snapshot(state: Snapshot, prefix: str) -> Stored:
    writer, (metric, recall, method, dtype, seed, forest) = _Writer(), state.settings
    manifest = {
        "kind": "Index",
        "metric": metric.name,
        "p": getattr(metric, "p", None),
        "recall": recall,
        "method": method,
        "dtype": None if dtype is None else dtype.name,
        "seed": seed,
        "memory": state.memory,
        **(forest._asdict() if method == "forest" else {}),
        "id_kind": state.id_kind,
        "next_id": state.next_id,
        "notes": _checked_notes(state.notes),
        "blank": None if state.blank is None else writer.values(f"{prefix}blank", state.blank),
        "columns": writer.table(f"{prefix}columns", state.blank_metadata()),
        "samples": None if state.samples is None else writer.values(f"{prefix}samples", state.samples),
        "segments": [writer.segment(f"{prefix}segment{n}", segment) for n, segment in enumerate(state.segments)],
    }
    return manifest, writer.arrays


def stored_bytes(state: Snapshot) -> int:
    writer = _Writer()
    for number, segment in enumerate(state.segments):
        writer.tree(str(number), segment.whole.planner)
    parts = (part for s in state.segments for part in (s.values.array, s.ids, s.metadata, s.live) if part is not None)
    wholes: list[Any] = [segment.whole for segment in state.segments if state.is_sparse]
    return sum(part.nbytes for part in (*parts, *writer.arrays.values())) + sum(whole.extra_bytes for whole in wholes)


def _values(container: Container, entry: dict | None) -> Values | None:
    if entry and "sparse" in entry:
        starts, columns, data = (container.arrays[block] for block in entry["sparse"])
        return SparseValues(starts, columns, data, entry["dim"])
    return Values(container.arrays[entry["block"]], entry["dim"], entry["packed"]) if entry else None


def _table(container: Container, block: str | None) -> Any:
    if block is None:
        return None
    from nearbound.index.metadata import from_bytes

    container.verify([block])
    return from_bytes(container.arrays[block])


def _tree(container: Container, item: Any, known: dict[str, Any]) -> Any:
    if isinstance(item, list):
        return tuple(_tree(container, part, known) for part in item)
    if not isinstance(item, dict):
        return item
    if "pairs" in item:
        return {key: _tree(container, value, known) for key, value in item["pairs"]}
    if "record" in item:
        kind = {kind.__name__: kind for kind in _RECORDS}[item["record"]]
        known[item["name"]] = kind(**{name: _tree(container, part, known) for name, part in item["fields"].items()})
        return known[item["name"]]
    name = item.get("own") or item.get("same") or item["block"]
    return known[name] if name in known else container.arrays[name]


def _guard(container: Container, prefix: str, part: str) -> None:
    container.verify(b for b in container.arrays if b.startswith(prefix) and b.endswith(_CHECKED_LATER.get(part, "")))


def _segment(container: Container, entry: dict, metric: Metric, samples: Values | None) -> Segment:
    arrays, values, ids = container.arrays, _values(container, entry["values"]), entry["ids"]
    assert values is not None
    stored: Any
    if "text" in ids:
        stored = StringIds(None, (arrays[ids["starts"]], arrays[ids["text"]]))
    else:
        stored = IntegerIds(arrays[ids["block"]] if "block" in ids else range(ids["first"], ids["first"] + len(values)))
    built = _tree(container, entry["search"], {"values": values, "metric": metric})
    if isinstance(values, SparseValues):
        whole: Searcher = SparseSearcher(built.exact)
    else:
        values.seals, values.damage = Seals.of(arrays[entry["seals"]]), str(container.damaged("vectors"))
        guard = cache(partial(_guard, container, entry["values"]["block"].removesuffix("values")))
        whole = Searcher(built, guard, samples)
        if isinstance(built.exact, scan.Scan):
            container.expect_reads(entry["values"]["block"], scattered=True)
    table = cache(partial(_table, container, entry["metadata"]))
    return Segment(whole, stored, table, metadata_block=arrays.get(entry["metadata"]))


def read_snapshot(container: Container, manifest: dict, prefix: str) -> Snapshot:
    later = (".metadata", *(ending for endings in _CHECKED_LATER.values() for ending in endings))
    container.verify(block for block in container.arrays if block.startswith(prefix) and not block.endswith(later))
    try:
        return _snapshot(container, manifest)
    except (KeyError, TypeError, ValueError) as error:  # the checksums hold, so this is as it was written
        raise BadFile(
            f"{container.name} holds something that this release does not know ({error}). Upgrade nearbound."
        ) from error


def _snapshot(container: Container, manifest: dict) -> Snapshot:
    metric, dtype = find_metric(manifest["metric"], manifest["p"]), manifest["dtype"] and np.dtype(manifest["dtype"])
    forest = ForestSettings(**{name: manifest[name] for name in ForestSettings._fields if name in manifest})
    return Snapshot(
        Settings(metric, manifest["recall"], manifest["method"], dtype, manifest["seed"], forest),
        tuple(
            _segment(container, entry, metric, _values(container, manifest["samples"]))
            for entry in manifest["segments"]
        ),
        _values(container, manifest["blank"]),
        manifest["id_kind"],
        manifest["next_id"],
        manifest["columns"] is not None,
        cache(partial(_table, container, manifest["columns"])),
        manifest["notes"],
        _values(container, manifest["samples"]),
        memory=manifest.get("memory"),
        folder=container.folder,
    )
