"""Run nearbound and its peers side by side, store the figures, and rewrite docs/benchmarks.md and its plots."""

import argparse

from . import machine


def main() -> None:
    # The instruction set comes first: the libraries read it once, when they are imported.
    early = argparse.ArgumentParser(add_help=False)
    early.add_argument("--avx2", action="store_true", help="hold both sides to AVX2; by default runs the exact batch")
    instructions = machine.configure(early.parse_known_args()[0].avx2)

    from . import run
    from .approximate_peers import CONTENDERS
    from .sets import STANDARD

    peers = list(CONTENDERS)[1:]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, parents=[early])
    parser.add_argument("suite", nargs="?", choices=[*run.SUITES, "data", "report"], help="default: all but scale")
    parser.add_argument("--sets", nargs="+", metavar="SET", help=f"default: {' '.join(STANDARD)}, or a row's own")
    parser.add_argument("--only", nargs="+", metavar="ROW", help="rows, as the docs' tables name them")
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers, help="approximate peers; default: all")
    parser.add_argument("--scann-python", metavar="PATH", help="the Python of an environment that has ScaNN")
    parser.add_argument("--dry", action="store_true", help="print the figures and store nothing")
    parser.add_argument("--rows", type=int, metavar="N", help="use only each set's first N rows; implies --dry")
    options = parser.parse_args()
    if options.avx2 and not options.only:
        options.suite, options.only = "exact", ["batch"]
    known = {row for suite in run.SUITES if options.suite in (None, suite) for row in run.rows_of(suite)}
    if unknown := set(options.only or ()) - known:
        parser.error(f"no row is called {', '.join(sorted(unknown))}. The rows are {', '.join(sorted(known))}")
    run.main(options, instructions)


if __name__ == "__main__":
    main()
