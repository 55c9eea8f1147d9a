"""Turns a snapshot into a manifest and arrays, and back. docs/file-format.md lists what is stored."""

import json
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np

from nearbound.files.container import Container
from nearbound.files.errors import BadFile
from nearbound.files.saved import Stored
from nearbound.index.ids import IntegerIds, StringIds
from nearbound.index.searchers import Searcher
from nearbound.index.segment import Segment
from nearbound.index.snapshot import Settings, Snapshot
from nearbound.methods.forest.settings import ForestSettings
from nearbound.methods.plain import PlainScan
from nearbound.metrics import find_metric
from nearbound.metrics.base import Metric
from nearbound.stores.seals import Seals
from nearbound.stores.sparse import SparseValues
from nearbound.stores.values import Values

# The records that a file may name, and their modules, each imported only when met. Renaming one needs a new format.
RECORDS = {
    name: f"nearbound.{module}"
    for module, names in {
        "methods.planner": "Planner",
        "methods.calibration": "Curve",
        "methods.plain": "PlainScan",
        "methods.scan": "Scan",
        "methods.lists": "Lists",
        "methods.walls": "Walls",
        "methods.partitions": "Partitions",
        "methods.graph": "Graph",
        "methods.walk": "Links",
        "methods.inverted.plain": "SparseScan",
        "methods.inverted.lists": "InvertedLists",
        "methods.forest.method": "Forest",
        "methods.forest.settings": "ForestSettings",
        "methods.forest.nodes": "Trees Layout",
        "methods.forest.space": "Space ByteRows",
        "metrics.base": "CostBound",
        "metrics.areas": "AreaBound",
        "stores.codes": "Codes",
        "stores.nibbles": "Nibbles",
        "stores.product_frame": "ProductFrame",
        "stores.grid_frame": "GapSumGrid GapMaxGrid",
    }.items()
    for name in names.split()
}
# The stored fields of those that do not store all.
_FIELDS = {
    **dict.fromkeys(("PlainScan", "SparseScan", "InvertedLists"), ("values", "metric")),
    "Scan": ("plain", "codes", "bound", "lists"),
    "Partitions": ("exact", "lists"),
    "Graph": ("values", "metric", "links"),
    "Forest": ("values", "metric", "settings", "trees", "space", "byte_rows", "usual_distance"),
}
# Large arrays are checked when a search first needs them, and all others on loading.
_CHECKED_LATER = {
    "codes": (".codes.bytes", ".codes.scales", ".codes.slacks", ".codes.biases", ".walls.leads", ".walls.gaps"),
    "values": (".values",),
    "graph": (".nibbles.codes", ".nibbles.terms", ".links.edges", ".links.twins", ".links.rows"),
    "forest": (".trees.words", ".byte_rows.bytes", ".byte_rows.terms"),
}
_CHECKED_AT_ONCE = 2**18  # bytes of values without codes, which the first search would read whole
_ALL_CHECKED_LATER = (".metadata", *(ending for endings in _CHECKED_LATER.values() for ending in endings))


@cache
def _record_class(name: str) -> type:
    return getattr(import_module(RECORDS[name]), name)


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
        if (kind := type(item).__name__) in RECORDS or isinstance(item, np.ndarray):
            if id(item) in self._names:
                return {"same": self._names[id(item)]}
            self._names[id(item)] = name
            if isinstance(item, np.ndarray):
                return {"block": self.array(name, item)}
            names = _FIELDS.get(kind) or getattr(item, "_fields", None) or item.__dataclass_fields__
            fields = {field: self.tree(f"{name}.{field}", getattr(item, field)) for field in names}
            return {"record": kind, "name": name, "fields": fields}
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


def _table(container: Container, block: str) -> Any:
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
        kind = _record_class(item["record"])
        known[item["name"]] = kind(**{name: _tree(container, part, known) for name, part in item["fields"].items()})
        return known[item["name"]]
    name = item.get("own") or item.get("same") or item["block"]
    return known[name] if name in known else container.arrays[name]


def _guard(container: Container, prefix: str, passed: set[str], part: str) -> None:
    if part not in passed:
        endings = _CHECKED_LATER.get(part, "")
        container.verify([block for block in container.arrays if block.endswith(endings) and block.startswith(prefix)])
        passed.add(part)


def _table_reader(container: Container, block: str | None) -> Callable[[], Any]:
    return (lambda: None) if block is None else cache(partial(_table, container, block))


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
        from nearbound.index.sparse import SparseSearcher

        whole: Searcher = SparseSearcher(built.exact)
    else:
        if isinstance(built.exact, PlainScan) and values.array.nbytes <= _CHECKED_AT_ONCE:
            container.verify([entry["values"]["block"]])
        else:
            values.seals, values.damage = Seals.of(arrays[entry["seals"]]), container.damage("vectors")
        guard = partial(_guard, container, entry["values"]["block"].removesuffix("values"), set())
        whole = Searcher(built, guard, samples)
        if not isinstance(built.exact, PlainScan):
            container.expect_reads(entry["values"]["block"], scattered=True)
    table = _table_reader(container, entry["metadata"])
    return Segment(whole, stored, table, metadata_block=arrays.get(entry["metadata"]))


def read_snapshot(container: Container, manifest: dict, prefix: str) -> Snapshot:
    container.verify([b for b in container.arrays if b.startswith(prefix) and not b.endswith(_ALL_CHECKED_LATER)])
    try:
        return _snapshot(container, manifest)
    except BadFile:
        raise
    except (KeyError, TypeError, ValueError) as error:  # the checksums hold, so this is as it was written
        raise BadFile(
            f"{container.name} holds something that this release does not know ({error}). Upgrade nearbound."
        ) from error


def _snapshot(container: Container, manifest: dict) -> Snapshot:
    metric, dtype = find_metric(manifest["metric"], manifest["p"]), manifest["dtype"] and np.dtype(manifest["dtype"])
    forest = ForestSettings(**{name: manifest[name] for name in ForestSettings._fields if name in manifest})
    samples, memory = _values(container, manifest["samples"]), manifest.get("memory")
    return Snapshot(
        Settings(metric, manifest["recall"], manifest["method"], dtype, manifest["seed"], forest),
        tuple(_segment(container, entry, metric, samples) for entry in manifest["segments"]),
        _values(container, manifest["blank"]),
        manifest["id_kind"],
        manifest["next_id"],
        manifest["columns"] is not None,
        _table_reader(container, manifest["columns"]),
        manifest["notes"],
        samples,
        memory=memory,
        folder=container.path.resolve().parent if memory and container.path else None,
    )
