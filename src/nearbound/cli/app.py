"""Lists the commands, and turns their failures into messages."""

import gc
import io
import sys
from collections.abc import Sequence
from importlib import import_module

import typer

from nearbound.cli.options import with_groups
from nearbound.cli.terminal import note

# Plain help, because loading Rich for it would double the time that --help takes.
app = typer.Typer(
    help="Find what is similar among vectors, documents and items.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
# Each command, and the module that holds a function of its name.
_COMMANDS = {
    **dict.fromkeys(("search", "similar"), "neighbors"),
    **dict.fromkeys(("build", "add", "remove", "info"), "indexes"),
    **{name: name for name in ("recommend", "dedup", "cluster", "reduce", "report", "serve")},
}
for _name, _module in _COMMANDS.items():
    app.command(no_args_is_help=True)(with_groups(getattr(import_module(f"nearbound.cli.{_module}"), _name)))


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"nearbound {version('nearbound')}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_show_version, help="Show the version."),
) -> None:
    pass


def run(arguments: Sequence[str] | None = None) -> None:
    """Run one command, and exit with its status."""
    try:
        app(arguments, prog_name="nearbound")
    except (ValueError, TypeError, OSError, MemoryError) as error:
        named = isinstance(error, OSError) and error.filename and f"{error.filename}: {error.strerror}."
        note(f"Error: {named or str(error) or 'out of memory.'}")
        sys.exit(1)


class _WithoutPandas:
    """PyArrow imports pandas wherever it is installed, which takes longer than a small search. No command uses it."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("the nearbound command does not load pandas", name=name)


def main() -> None:
    sys.meta_path.insert(0, _WithoutPandas)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an id that the terminal cannot show is no failure
    # Importing Numba makes many lasting objects. Looking through them for garbage, then and at exit, is wasted time.
    gc.set_threshold(200_000)
    try:
        run()
    finally:
        gc.freeze()
