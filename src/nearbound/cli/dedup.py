"""The `dedup` command."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from nearbound.cli.parsing import Option
from nearbound.cli.terminal import note, progress_bars
from nearbound.cli.texts import AnyData, Handling
from nearbound.files.wording import counted

_SIMILARITY = "How alike duplicates are at least: by Jaccard for texts, and by cosine for vectors. Default: 0.9."
_DISTANCE = "Instead, how far apart they are at most under --metric. Texts are then compared as vectors."
_SHINGLE = "Compare runs of N words. Default: 3, or 1 for whole rows."
_WHOLE_ROWS = (
    "Compare a table's rows in every column: for equality or, with --min-similarity, by their words. "
    "Default for tables without prose or vectors."
)
_Groups = Annotated[
    Path | None,
    Option("-o --output", "FILE", "Write the groups to a .csv, .tsv, .jsonl or .parquet file."),
]
_Cleaned = Annotated[
    Path | None, Option("--cleaned", "PATH", "Write a copy of FILE that has only the first of each group.")
]


@dataclass(frozen=True)
class Likeness:
    min_similarity: Annotated[float | None, Option("--min-similarity", "SHARE", _SIMILARITY)] = None
    max_distance: Annotated[float | None, Option("--max-distance", "DISTANCE", _DISTANCE)] = None
    shingle: Annotated[int | None, Option("--shingle", "N", _SHINGLE, min=1)] = None
    whole_rows: Annotated[bool, Option("--whole-rows", None, _WHOLE_ROWS)] = False

    def options(self, by_shingles: bool) -> dict[str, Any]:
        if self.shingle and not by_shingles:
            raise ValueError("--shingle applies only to texts that are compared by --min-similarity.")
        given = {"min_similarity": self.min_similarity, "max_distance": self.max_distance, "shingle": self.shingle}
        return {name: value for name, value in given.items() if value is not None}


def dedup(
    file: AnyData, likeness: Likeness, output: _Groups = None, cleaned: _Cleaned = None, *, how: Handling
) -> None:
    """Group the near-duplicates in FILE, or write it without them."""
    from nearbound.cli import results, saved
    from nearbound.cli.deduplicated import opened
    from nearbound.files.cleaned import check_cleaned
    from nearbound.files.output import require_apart

    file.stat()
    results.check(output, [file])
    require_apart({"-o": output, "--cleaned": cleaned})
    if cleaned and saved.is_saved(file):
        saved.check_target(cleaned, file)
    elif cleaned:
        check_cleaned(how.reading.source(file), cleaned, how.text.lines)
    with progress_bars():
        rows = opened(file, likeness, how)
        found = rows.duplicates(likeness)
        if cleaned:
            rows.write_cleaned(found, cleaned)
    total = len(found.kept) + len(found.dropped)
    note(f"Found {counted(len(found.dropped), 'duplicate')} in {counted(len(found), 'group')}, among {counted(total)}")
    if remark := rows.remark(found):
        note(remark)
    if cleaned:
        note(f"Wrote the {counted(len(found.kept))} that stay to {cleaned}")
    if output or not cleaned:
        results.deliver_table(rows.groups(found), output)
