"""Lists the commands, and turns their failures and warnings into messages."""

import gc
import io
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import click

from nearbound.cli.imports import Frugal
from nearbound.cli.options import share_ann_metric
from nearbound.cli.parsing import as_command
from nearbound.cli.terminal import note

# Each command, and the module that holds a function of its name.
_COMMANDS = {
    **dict.fromkeys(("search", "similar"), "neighbors"),
    **dict.fromkeys(("build", "add", "remove", "info"), "indexes"),
    **{name: name for name in ("recommend", "dedup", "cluster", "reduce", "report", "serve")},
}


class _Commands(click.Group):
    """Imports only the command that runs."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, commands=[click.Command(name) for name in _COMMANDS])  # for "Did you mean"

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        return as_command(getattr(import_module(f"nearbound.cli.{_COMMANDS[cmd_name]}"), cmd_name), share_ann_metric)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="nearbound", message="%(prog)s %(version)s")
def app() -> None:
    """Find what is similar among vectors, documents and items."""


def run(arguments: Sequence[str] | None = None) -> None:
    """Run one command, and exit with its status."""
    told: set[str] = set()

    def tell(message: Warning | str, *_: object, **__: object) -> None:
        if (line := str(message).partition("\n")[0]) not in told:
            told.add(line)
            note(line)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = tell
            app(arguments, prog_name="nearbound")
    except (ValueError, TypeError, OSError, MemoryError) as error:
        named = isinstance(error, OSError) and error.filename and f"{error.filename}: {error.strerror}."
        note(f"Error: {named or str(error) or 'out of memory.'}")
        sys.exit(1)


def main() -> None:
    sys.meta_path.insert(0, Frugal())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an id that the terminal cannot show is no failure
    # Importing Numba makes many lasting objects. Looking through them for garbage, then and at exit, is wasted time.
    gc.set_threshold(200_000)
    try:
        run()
    finally:
        gc.freeze()
