"""The `build`, `add`, `remove` and `info` commands."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import nearbound
from nearbound.cli.large import Memory, Sharding, build_within
from nearbound.cli.options import Columns, IdColumn, Ids, Measure, Reading, Saved, Threads, Where
from nearbound.cli.parsing import Option
from nearbound.cli.terminal import note, printable, progress_bars
from nearbound.cli.texts import AnyData, Handling, TextInput, Weighing
from nearbound.files.wording import counted

_Target = Annotated[Path, Option("-o --output", "INDEX", "The file to write, such as items.nearbound.")]
_Replace = Annotated[bool, Option("--replace", None, "Let a row take the place of a stored one with the same id.")]
_IdFile = Annotated[
    Path | None, Option("--ids-from", "FILE", "A .txt file with an id on each line, or a table of ids.")
]
_Model = Annotated[str | None, Option("--model", "NAME", "Where the index's model is now, if it has moved.")]
_Verify = Annotated[bool, Option("--verify", None, "Read the whole file, and check every checksum.")]
_Json = Annotated[bool, Option("--json", None, "Print JSON.")]


def _vector_index(file: Path, how: Handling) -> Any:
    from nearbound.cli import inputs, reused, saved
    from nearbound.files.ids import as_kind

    if saved.is_saved(file):
        data, recipe, measure, notes = reused.first_rows(file, how.columns, how.measure)
        index = inputs.empty_index(measure)
        index.notes.update(notes)
    else:
        index, source = inputs.empty_index(how.measure), how.reading.source(file)
        data, recipe = inputs.read_first(source, how.columns.choice(), how.measure, metadata=True, storing=True)
    index.add(data.values, None if data.ids is None else as_kind(data.ids, None), data.metadata)
    recipe.keep_in(index)
    return index


def build(file: AnyData, output: _Target, how: Handling, sharding: Sharding, memory: Memory = None) -> None:
    """Build an index of FILE's rows or texts, and save it."""
    from nearbound.cli import saved

    def texts() -> Any:
        from nearbound.cli import documents

        return documents.build(file, how)

    streamed = memory is not None or sharding != Sharding()
    if streamed and (how.asks_for_texts or saved.is_saved(file)):
        raise ValueError("--memory and --shards apply only to files of vectors.")
    if streamed or (file.is_dir() and not (how.asks_for_texts or how.text.applies(file, how.columns, how.reading))):
        return build_within(memory, sharding, file, output, how)
    saved.check_target(output, file)
    with progress_bars():
        index = how.either(file, partial(_vector_index, file, how), texts)
        with saved.taking_over(output):
            done = saved.written(len(index), output)
            saved.save(index, output)
    note(done)


def _new_vectors(index: Any, file: Path, columns: Columns, reading: Reading) -> tuple[Any, Any, Any]:
    from nearbound.cli import inputs, reused, saved

    recipe = inputs.Recipe.of(index)
    if saved.is_saved(file):
        data = reused.later_rows(file, columns, recipe, storing=True)
    else:
        data = recipe.read(reading.source(file), columns.choice(), joining=inputs.metadata_schema(index))
    if recipe.template is None:
        inputs.Recipe(data.template).keep_in(index)
    return data.values, data.ids, data.metadata


def add(
    path: Saved,
    file: AnyData,
    replace: _Replace = False,
    *,
    text: TextInput,
    model: _Model = None,
    columns: Columns,
    reading: Reading,
    threads: Threads = None,
) -> None:
    """Add FILE's rows or texts to a saved index."""
    from nearbound.cli import saved
    from nearbound.files.ids import as_kind
    from nearbound.index.ids import TakenId

    if saved.is_saved(file) and file.samefile(path):
        raise ValueError(f"{file} is a saved index, and cannot be added to itself.")
    with progress_bars(), saved.changing(path, threads) as index:
        if saved.holds_documents(index):
            from nearbound.cli import documents

            documents.agree(index, path, Measure(), Weighing(model=model))
            rows, ids, metadata = documents.new_rows(index, file, text, columns, reading)
        elif model or text != TextInput():
            raise ValueError(f"{path} is an index of vectors, so texts cannot be added to it.")
        else:
            rows, ids, metadata = _new_vectors(index, file, columns, reading)
        before, ids = len(index), None if ids is None else as_kind(ids, index.describe()["ids"])
        if replace and ids is None:
            raise ValueError(f"--replace needs ids, and {file} has none. Name their column with --id-column.")
        try:
            stored = (index.upsert if replace else index.add)(rows, ids, metadata)
        except TakenId as taken:
            raise ValueError(
                f"{path} already has the id {taken.args[0]!r}. Give --replace to replace such rows."
            ) from None
        saved.save(index, path)
    done = f"Added {counted(len(index) - before)}"
    if replace:
        done += f" and replaced {len(stored) - len(index) + before:,}"
    elif ids is None and len(stored):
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
    from nearbound.files.ids import read_ids

    if not (ids or ids_from or where):
        raise ValueError("remove needs --id, --ids-from or --where.")
    conditions, listed = [parse(test) for test in where or ()], list(ids or ())
    with progress_bars(), saved.changing(path, threads) as index:
        if ids_from:
            found = read_ids(reading.source(ids_from), id_column, _origin(index)["id_column"])
            listed += found.cast(pa.string()).to_pylist()
        keys = saved.keys_of(index, list(dict.fromkeys(listed))) if ids or ids_from else None
        if gone := index.remove(keys, as_filter(conditions, inputs.metadata_schema(index))):
            saved.save(index, path)
    note(f"Removed {counted(gone)}; {path} now has {counted(len(index))}")


def _origin(index: Any) -> dict[str, Any]:
    """How the command line read an index's first file."""
    from nearbound.cli import saved

    if saved.holds_documents(index):
        from nearbound.cli.documents import Origin

        return {"text_column": (origin := Origin.of(index)).text_column, "id_column": origin.id_column}
    from nearbound.cli.inputs import Recipe

    recipe = Recipe.of(index)
    names, id_name = (recipe.template.vector_names, recipe.template.id_name) if recipe.template else ([], None)
    return {"vector_columns": names, "id_column": id_name, "scaled": bool(recipe.scale)}


def _index_lines(facts: dict[str, Any]) -> dict[str, Any]:
    from nearbound.files.source import listing

    return {
        "rows": f"{facts['rows']:,}",
        "terms" if facts.get("weighting") else "dimensions": facts["dim"] and f"{facts['dim']:,}",
        **{name: facts.get(name) for name in ("weighting", "tokenizer", "model", "passages")},
        "reduced to": facts.get("reduce") and f"{facts['reduced_dim']}, by {facts['reduce']}",
        "texts": facts.get("text_column") and f"from column {facts['text_column']}",
        "vector": listing(facts.get("vector_columns", [])) + (" (scaled)" if facts.get("scaled") else ""),
        "ids": facts["ids"] and facts["ids"] + (f", from column {facts['id_column']}" if facts["id_column"] else ""),
        "metadata": ", ".join(f"{name} ({kind.replace('large_', '')})" for name, kind in facts["columns"].items()),
        "metric": facts["metric"] + (f", p={facts['p']:g}" if facts["p"] else ""),
        "recall": "1 (exact)" if facts["recall"] == 1 else f"{facts['recall']:g}",
        "methods": ", ".join(facts.get("built", ())),
        "shards": len(facts.get("shards", ())),
        "stored as": ", ".join(facts.get("stored_as", ())),
    }


def info(path: Saved, verify: _Verify = False, as_json: _Json = False) -> None:
    """Describe a saved index, recommender or reducer."""
    from nearbound.cli import saved

    held = nearbound.load(path, verify=verify)
    if saved.kind_of(path) in ("Index", "ReducedIndex", "DocumentIndex", "ShardedIndex"):
        lines = _index_lines(facts := held.describe() | _origin(held))
    else:
        facts = {"kind": type(held).__name__} | (held.describe() if hasattr(held, "describe") else held.get_params())
        lines = {name.replace("_", " "): str(value) for name, value in facts.items() if value not in (None, {})}
    if as_json:
        print(json.dumps(facts | {"verified": verify}, indent=2, default=str))
        return
    lines["file size"] = counted(path.stat().st_size, "byte")
    lines["checksums"] = "all match" if verify else "not all checked; --verify does that"
    width = max(12, 2 + max(map(len, lines)))
    for name, value in lines.items():
        if value:
            print(printable(f"{name:<{width}}{str(value).strip()}"))
