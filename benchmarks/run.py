"""Which rows run on which sets, and where their figures go."""

import pkgutil
from argparse import Namespace
from contextlib import closing, nullcontext
from dataclasses import asdict
from importlib import import_module

from . import machine, plots, results, sets, suites, tables

SUITES = ["exact", "approximate", "living", *(module.name for module in pkgutil.iter_modules(suites.__path__))]


def module_of(suite: str):
    return import_module(f".{suite}" if suite in SUITES[:3] else f".suites.{suite}", __package__)


def rows_of(suite: str) -> dict[str, results.Row]:
    return module_of(suite).ROWS


def plan(suite: str, options: Namespace) -> dict[str, list[str]]:
    """The rows to run on each set. A row with its own data runs on those that --sets names, or on all with --only."""
    planned: dict[str, list[str]] = {}
    chosen = options.sets or (("wordnet",) if suite == "living" else sets.STANDARD)
    usual = [name for name in chosen if name in sets.SETS]
    for key, row in rows_of(suite).items():
        if options.only and key not in options.only:
            continue
        own = [name for name in row.sets if name in (options.sets or row.sets)] or (row.sets if options.only else ())

        for name in own if row.sets else usual:
            planned.setdefault(name, []).append(key)
    return planned


def report() -> None:
    stored = results.read()
    texts = {suite: tables.suite_text(suite, rows_of(suite), stored) for suite in SUITES}
    tables.write({**texts, **plots.regions(stored), "machines": tables.machines_text(stored)})


def run_set(suite: str, name: str, keys: list[str], options: Namespace, instructions: str) -> int:
    """Print and store each row as it ends, and return the count of wrong answers."""
    data, wrong = sets.load(name, options.rows) if name in sets.SETS else name, 0
    if suite == "exact":
        opened = nullcontext(module_of(suite).Bench(data, instructions))
    elif suite == "living":
        opened = closing(module_of(suite).Bench(data))
    elif suite != "approximate":
        opened = nullcontext(data)
    else:
        pythons = {"scann": options.scann_python} if options.scann_python else {}
        opened = closing(module_of(suite).Bench(data, options.peers, pythons))
    with opened as bench:
        for key in keys:
            figures = []
            for figure in rows_of(suite)[key].run(bench):
                print(f"{suite} {key}", *filter(None, tables.cells(name, figure)), sep=" | ", flush=True)
                figures.append(asdict(figure))
                wrong += figure.ours if figure.unit == "wrong" else 0
            if figures and not options.dry:  # a row that needs a GPU can have none
                results.store(instructions, f"{suite}/{key}", name, {"machine": machine.describe(), "figures": figures})
                if suite == "approximate" and key in bench.curves:
                    results.store(instructions, f"curves/{key}", name, bench.curves[key])
    return wrong


def main(options: Namespace, instructions: str) -> None:
    if options.suite == "data":
        for name in options.sets or sets.STANDARD:
            print(name, sets.load(name).base.shape)
        return
    options.dry = options.dry or bool(options.rows)
    print(instructions, *machine.describe().values(), sep="; ", flush=True)
    wrong = sum(
        run_set(suite, name, keys, options, instructions)
        for suite in SUITES
        if options.suite == suite or not (options.suite or suite == "scale")  # which needs 35 GB of disk
        for name, keys in plan(suite, options).items()
    )
    if options.suite in SUITES[3:] and not options.dry:
        tables.write({options.suite: tables.suite_text(options.suite, rows_of(options.suite), results.read())})
    elif not options.dry:
        report()
    if wrong:
        raise SystemExit(f"{wrong} exact answers differ from the float64 truth, or saved files are not whole")
