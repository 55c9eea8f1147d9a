"""What a person sees: notes, progress bars and tables. Text from files is shown, never obeyed."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nearbound.runtime.progress import reporting

# Control characters, and those that reorder the text around them.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_LONGEST_CELL = 200


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def note(*lines: str) -> None:
    for line in lines:
        print(printable(line), file=sys.stderr)


@contextmanager
def progress_bars() -> Iterator[None]:
    """Show the stage that the library is in, if a terminal is watching."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    console = Console(stderr=True, soft_wrap=True, markup=False, emoji=False, highlight=False)
    bars = Progress(*columns, console=console, transient=True, redirect_stdout=False)

    def show(stage: str, done: int, total: int) -> None:
        stage = printable(stage)
        if [task.description for task in bars.tasks] != [stage]:
            for task in bars.task_ids:
                bars.remove_task(task)
            bars.add_task(stage, total=total or None)
        bars.update(bars.task_ids[0], completed=done, total=total or None, visible=not 0 < total <= done)

    with bars, reporting(show):
        yield


def _cell(name: str, value: object) -> str:
    if name == "distance":
        return f"{value:#.6g}"
    text = "" if value is None else ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return printable(text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}...")


def print_table(names: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print rows that are grouped by their first cell."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for place, name in enumerate(names):
        numeric = any(isinstance(row[place], int | float) for row in rows)
        table.add_column(printable(name), justify="right" if numeric else "left", overflow="fold", no_wrap=numeric)
    previous = None
    for row in rows:
        cells = [_cell(name, value) for name, value in zip(names, row, strict=True)]
        table.add_row("" if cells[0] == previous else cells[0], *cells[1:])
        previous = cells[0]
    Console(markup=False, emoji=False, highlight=False).print(table)
