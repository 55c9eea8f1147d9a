"""Makes a Click command of an annotated function. A parameter that is a dataclass stands for all of its fields."""

import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from types import NoneType
from typing import Any, Literal, NamedTuple, get_args, get_origin

import click


class Option(NamedTuple):
    names: str  # parted by spaces
    metavar: str | None
    help: str
    min: float | None = None
    max: float | None = None


class Argument(NamedTuple):
    metavar: str
    help: str


def _parameter(declared: inspect.Parameter) -> click.Parameter:
    """Its annotation is `Annotated[kind, Option(...)]`. A list may be repeated, and a Literal is a choice."""
    kind, spec = get_args(declared.annotation)
    kind = get_args(kind)[0] if NoneType in get_args(kind) else kind
    if required := declared.default is declared.empty:
        settings: dict[str, Any] = {"required": True}
    else:
        settings = {"default": declared.default, "required": False}
    if isinstance(spec, Argument):
        metavar = spec.metavar if required else f"[{spec.metavar}]"
        return click.Argument([declared.name], type=kind, metavar=metavar, **settings)
    if kind is bool:
        settings["is_flag"] = True
    elif get_origin(kind) is list:
        settings = {"multiple": True, "callback": lambda _context, _option, given: list(given) or None}
    elif get_origin(kind) is Literal:
        settings["type"] = click.Choice(get_args(kind))
    elif spec.min is not None:
        settings["type"] = (click.IntRange if kind is int else click.FloatRange)(spec.min, spec.max)
    else:
        settings["type"] = kind
    names = [*spec.names.split(), declared.name]
    return click.Option(names, metavar=spec.metavar, help=spec.help, show_default=True, **settings)


def _is_group(kind: Any) -> bool:
    return is_dataclass(kind)  # called directly, it would narrow the type to one that cannot be called


def _fields(function: Callable) -> Iterator[inspect.Parameter]:
    for declared in inspect.signature(function).parameters.values():
        yield from _fields(declared.annotation) if _is_group(declared.annotation) else [declared]


def _called(function: Callable, given: dict[str, Any]) -> Any:
    kinds = {name: declared.annotation for name, declared in inspect.signature(function).parameters.items()}
    return function(**{name: _called(kind, given) if _is_group(kind) else given[name] for name, kind in kinds.items()})


def as_command(function: Callable[..., None], adjust: Callable[[dict[str, Any]], None]) -> click.Command:
    """`adjust` may change the values of the options, by their fields' names, before the function is called."""
    flat = list(_fields(function))

    def call(**given: Any) -> None:
        adjust(given)
        try:
            _called(function, given)
        except KeyboardInterrupt:
            sys.exit(130)  # Click would make it 1, which stands for bad input

    specs = (get_args(declared.annotation)[1] for declared in flat)
    arguments = [f"{spec.metavar}: {spec.help}" for spec in specs if isinstance(spec, Argument)]
    about = inspect.getdoc(function) or ""
    return click.Command(
        function.__name__,
        callback=call,
        params=list(map(_parameter, flat)),
        help="\n\n".join([about, *arguments]),
        short_help=about.partition("\n")[0],
        no_args_is_help=True,
    )
