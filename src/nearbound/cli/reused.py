"""A saved index of vectors as a command's data."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from nearbound.cli import saved
from nearbound.cli.inputs import Recipe
from nearbound.cli.options import Columns, Measure
from nearbound.files.scaling import Scale
from nearbound.files.source import listing
from nearbound.files.template import Template
from nearbound.files.vectors import Vectors


def _opened(path: Path, columns: Columns) -> tuple[Any, Vectors, Recipe]:
    index = saved.open_rows(path, columns)
    if saved.holds_documents(index):
        raise ValueError(f"{path} is an index of texts, where vectors are needed.")
    recipe, (values, metadata) = Recipe.of(index), index.get(index.ids)
    template = recipe.template or Template(index.dim)
    if hasattr(index, "reduced"):  # the columns that it was built from are gone
        recipe = Recipe(template := Template(values.shape[1], metadata=dict.fromkeys(template.metadata)))
    return index, Vectors(values, saved.id_column(index.ids), template, metadata), recipe


def first_rows(path: Path, columns: Columns, measure: Measure) -> tuple[Vectors, Recipe, Measure, dict]:
    """For a new index: the rows, how they were read, the settings, which default to the old ones, and the notes."""
    index, data, recipe = _opened(path, columns)
    facts = index.describe()
    if measure.scale and not recipe.scale:
        recipe = replace(recipe, scale=(scale := Scale.of(data.values)))
        data.values = scale.apply(data.values)
    if measure.metric is None:
        measure = replace(measure, metric=facts["metric"], p=facts["p"] if measure.p is None else measure.p)
    recall = facts["recall"] if measure.recall is None else measure.recall
    return data, recipe, replace(measure, recall=recall), index.notes


def later_rows(path: Path, columns: Columns, like: Recipe, storing: bool = False) -> Vectors:
    """Queries or new rows, in the columns and on the scale of an earlier file."""
    _, data, recipe = _opened(path, columns)
    if recipe.scale and recipe.scale != like.scale:
        raise ValueError(f"{path} was built with --scale, on other data. Give the file that it was built from.")
    wanted, held = like.template.vector_names if like.template else [], data.template.vector_names
    if len(wanted) > 1 and len(held) > 1 and wanted != held:
        if sorted(set(wanted)) != sorted(held):
            raise ValueError(f"{path} has the columns {listing(held)}, where {listing(wanted)} are needed.")
        data.values = data.values[:, [held.index(name) for name in wanted]]
    if like.template and like.template.dim != data.values.shape[1]:
        raise ValueError(f"{path} has {data.values.shape[1]} dimensions but the data has {like.template.dim}.")
    if like.scale and not recipe.scale:
        data.values = like.scale.apply(data.values)
    if storing and data.template.total and not data.template.has_ids:  # its ids are only its file's row numbers
        if like.template and like.template.has_ids:
            raise ValueError(f"{path} was built without ids, but the index was built with its own.")
        data.ids = None
    return data
