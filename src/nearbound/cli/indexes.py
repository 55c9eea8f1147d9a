"""The `build`, `add`, `remove` and `info` commands."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

import nearbound
from nearbound.cli.options import Columns, Data, IdColumn, Ids, Measure, Reading, Saved, Threads, Where
from nearbound.cli.terminal import counted, note, printable, progress_bars

_Target = Annotated[Path, Option("-o", "--output", metavar="INDEX", help="The file to write, such as items.nearbound.")]
_Replace = Annotated[bool, Option("--replace", help="Let a row take the place of a stored one with the same id.")]
_IdFile = Annotated[
    Path | None, Option("--ids-from", metavar="FILE", help="A .txt file with an id on each line, or a table of ids.")
]
_Verify = Annotated[bool, Option("--verify", help="Read the whole file, and check every checksum.")]
_Json = Annotated[bool, Option("--json", help="Print JSON.")]


def build(file: Data, output: _Target, measure: Measure, columns: Columns, reading: Reading) -> None:
    """Build an index of FILE's rows, and save it."""
    from nearbound.cli import inputs, saved
    from nearbound.files.ids import as_kind

    index = inputs.empty_index(measure)
    saved.check_target(output, file)
    with progress_bars():
        data, recipe = inputs.read_first(reading.source(file), columns.choice(), measure, metadata=True, storing=True)
        index.add(data.values, None if data.ids is None else as_kind(data.ids, None), data.metadata)
        recipe.keep_in(index)
        with saved.turn(output):
            saved.check_target(output, file)  # again, as a build can take long
            replaced = ", in place of the earlier one" if output.exists() and output.stat().st_size else ""
            saved.save(index, output)
    note(f"Wrote an index of {counted(len(index))} to {output}{replaced}")


def add(
    path: Saved, file: Data, replace: _Replace = False, *, columns: Columns, reading: Reading, threads: Threads = None
) -> None:
    """Add FILE's rows to a saved index."""
    from nearbound.cli import inputs, saved
    from nearbound.files.ids import as_kind, first_taken

    with progress_bars(), saved.changing(path, threads) as index:
        recipe, before = inputs.Recipe.of(index), len(index)
        data = recipe.read(reading.source(file), columns.choice(), joining=inputs.metadata_schema(index))
        ids = None if data.ids is None else as_kind(data.ids, index.describe()["ids"])
        if replace and ids is None:
            raise ValueError(f"--replace needs ids, and {file} has none. Name their column with --id-column.")
        if not replace and ids is not None and before and (taken := first_taken(ids, index.ids)) is not None:
            raise ValueError(f"{path} already has the id {taken!r}. Give --replace to replace such rows.")
        stored = (index.upsert if replace else index.add)(data.values, ids, data.metadata)
        if recipe.template is None:
            inputs.Recipe(data.template).keep_in(index)
        saved.save(index, path)
    done = f"Added {counted(len(index) - before)}"
    if replace:
        done += f" and replaced {len(stored) - len(index) + before:,}"
    elif ids is None:
        done += f", with ids {stored[0]} to {stored[-1]}"
    note(f"{done}; {path} now has {counted(len(index))}")


def remove(
    path: Saved,
    ids: Ids = None,
    ids_from: _IdFile = None,
    where: Where = None,
    id_column: IdColumn = None,
    *,
    reading: Reading,
    threads: Threads = None,
) -> None:
    """Remove rows from a saved index. Given ids and --where, a row goes only if it meets both."""
    import pyarrow as pa

    from nearbound.cli import inputs, saved
    from nearbound.cli.where import as_filter, parse
    from nearbound.files.ids import as_kind, read_ids

    if not (ids or ids_from or where):
        raise ValueError("remove needs --id, --ids-from or --where.")
    conditions, listed = [parse(test) for test in where or ()], list(ids or ())
    with progress_bars(), saved.changing(path, threads) as index:
        if ids_from:
            template = inputs.Recipe.of(index).template
            found = read_ids(reading.source(ids_from), id_column, template.id_name if template else None)
            listed += found.cast(pa.string()).to_pylist()
        keys = as_kind(pa.array(listed, pa.string()).unique(), index.describe()["ids"]) if ids or ids_from else None
        if gone := index.remove(keys, as_filter(conditions, inputs.metadata_schema(index))):
            saved.save(index, path)
    note(f"Removed {counted(gone)}; {path} now has {counted(len(index))}")


def info(path: Saved, verify: _Verify = False, as_json: _Json = False) -> None:
    """Describe a saved index."""
    from nearbound.cli.inputs import Recipe
    from nearbound.files.source import listing

    index = nearbound.load(path, verify=verify)
    facts, recipe = index.describe(), Recipe.of(index)
    names, id_name = (recipe.template.vector_names, recipe.template.id_name) if recipe.template else ([], None)
    if as_json:
        more = {"vector_columns": names, "id_column": id_name, "scaled": bool(recipe.scale), "verified": verify}
        print(json.dumps(facts | more, indent=2))
        return
    lines = {
        "rows": f"{facts['rows']:,}",
        "dimensions": facts["dim"],
        "vector": listing(names) + (" (scaled)" if recipe.scale else ""),
        "ids": facts["ids"] and facts["ids"] + (f", from column {id_name}" if id_name else ""),
        "metadata": ", ".join(f"{name} ({kind.replace('large_', '')})" for name, kind in facts["columns"].items()),
        "metric": facts["metric"] + (f", p={facts['p']:g}" if facts["p"] else ""),
        "recall": "1 (exact)" if facts["recall"] == 1 else f"{facts['recall']:g}",
        "methods": ", ".join(facts["built"]),
        "stored as": ", ".join(facts["stored_as"]),
        "file size": counted(path.stat().st_size, "byte"),
        "checksums": "all match" if verify else "not all checked; --verify does that",
    }
    for name, value in lines.items():
        if value:
            print(printable(f"{name:<12}{str(value).strip()}"))
