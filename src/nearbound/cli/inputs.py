"""Reads a command's data files as an index needs them, and tells the user how they were read."""

from dataclasses import asdict, dataclass

import pyarrow as pa

import nearbound
from nearbound.cli.options import Measure
from nearbound.cli.terminal import note
from nearbound.files.choice import Choice
from nearbound.files.scaling import TABLE_NOTE, Scale, swamping_column
from nearbound.files.source import Source, listing
from nearbound.files.template import Template
from nearbound.files.vectors import Vectors, read_vectors

NO_COLUMNS = pa.schema([])
_DISCRETE = ("hamming", "jaccard")


def empty_index(measure: Measure) -> nearbound.Index:
    """Making it checks the options, before any long read."""
    metric, recall = measure.metric or "cosine", 1.0 if measure.recall is None else measure.recall
    if measure.scale and metric.lower() in _DISCRETE:
        raise ValueError(f"--scale does not suit {metric}, which compares values as they are.")
    if recall == 1 and measure.method in ("partitions", "graph", "forest"):
        raise ValueError(f"--method {measure.method} is approximate, so it needs a --recall below 1, such as 0.95.")
    method, trees, split = measure.method or "auto", measure.trees, measure.split
    return nearbound.Index(
        metric=metric, p=measure.p, recall=recall, method=method, threads=measure.threads, trees=trees, split=split
    )


def metadata_schema(index: nearbound.Index) -> pa.Schema:
    table = index.get([]).metadata
    return NO_COLUMNS if table is None else table.schema


def _read(source: Source, choice: Choice, like: Template | None, schema: pa.Schema | None, storing: bool) -> Vectors:
    vectors = read_vectors(source, choice, like, metadata=schema, storing=storing)
    note(*vectors.notes)
    return vectors


@dataclass(frozen=True)
class Recipe:
    """How the first file became vectors. A saved index keeps it in its notes."""

    template: Template | None
    scale: Scale | None = None

    @classmethod
    def of(cls, index: nearbound.Index) -> "Recipe":
        if (kept := index.notes.get(TABLE_NOTE)) is None:
            names = metadata_schema(index).names
            return cls(Template(index.dim, metadata=dict.fromkeys(names)) if index.dim else None)
        try:
            template, scale = Template(**kept["template"]), kept["scale"] and Scale(**kept["scale"])
        except (KeyError, TypeError):
            raise ValueError(f"this release cannot read the index's note {TABLE_NOTE!r}. Upgrade nearbound.") from None
        for name in metadata_schema(index).names:  # later rows may have brought more
            template.metadata.setdefault(name, None)
        return cls(template, scale)

    def keep_in(self, index: nearbound.Index) -> None:
        index.notes[TABLE_NOTE] = asdict(self)

    def read(self, source: Source, choice: Choice, joining: pa.Schema | None = None) -> Vectors:
        """Queries or, given the metadata that they are `joining`, new rows."""
        if choice.columns and self.template and len(names := self.template.vector_names) > 1:
            raise ValueError(f"--columns does not apply: the index finds its own columns by name ({listing(names)}).")
        vectors = _read(source, choice, self.template, joining, storing=joining is not None)
        if self.scale:
            vectors.values = self.scale.apply(vectors.values)
        return vectors


def read_first(
    source: Source, choice: Choice, measure: Measure, metadata: bool, storing: bool = False
) -> tuple[Vectors, Recipe]:
    data = _read(source, choice, None, NO_COLUMNS if metadata else None, storing)
    scale = Scale.of(data.values) if measure.scale else None
    if scale:
        data.values = scale.apply(data.values)
    elif (measure.metric or "").lower() not in _DISCRETE and (widest := swamping_column(data.values)) is not None:
        name = data.template.dimension_name(widest)
        note(f"Hint: {name} varies far more than the rest and will swamp them. --scale weighs all columns alike.")
    return data, Recipe(data.template, scale)
