"""The `recommend` command's options."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument

from nearbound.cli.options import Reading, Threads, Where, option

_FILE = "A saved model, or a table of user, item, and optionally rating or count, and time."
_FEEDBACK = "What the weights are: ratings, of which only high ones are likes, or counts. Default: detect."
_MIN_RATING = "The least rating that is a like. Default: 70% of the top of the scale."
_POPULARITY = "How much an item's popularity adds to its score. Default: by a trial on the log."
_SHOW = "The columns of --items to list, or all. Default: the first three."


@dataclass(frozen=True)
class Asked:
    item: Annotated[list[str] | None, option("--item", "ID", "List the items like this one. Repeatable.")] = None
    user: Annotated[list[str] | None, option("--user", "ID", "Recommend for this user. Repeatable.")] = None
    history: Annotated[list[str] | None, option("--history", "ID", "An item that a new user likes. Repeatable.")] = None
    all_items: Annotated[bool, option("--all-items", None, "List the items like every item.")] = False
    evaluate: Annotated[
        bool, option("--evaluate", None, "Hold out a fifth of each user's items, and score on them.")
    ] = False
    k: Annotated[int, option("-k", "N", "How many items to list for each.", min=1)] = 10
    where: Where = None
    show: Annotated[list[str] | None, option("--show", "LIST", _SHOW)] = None
    explain: Annotated[bool, option("--explain", None, "Name the liked item that counts most towards each.")] = False
    output: Annotated[Path | None, option("-o --output", "FILE", "Write a .csv, .tsv, .jsonl or .parquet file.")] = None
    save: Annotated[Path | None, option("--save", "MODEL", "Save the model, to give as FILE later.")] = None
    items: Annotated[Path | None, option("--items", "FILE", "A table that describes the items, as with titles.")] = None
    id_column: Annotated[str | None, option("--id-column", "COLUMN", "The column of ids in --items.")] = None


@dataclass(frozen=True)
class Training:
    method: Annotated[str | None, option("--method", "NAME", "als (the default) or item2vec.")] = None
    factors: Annotated[int | None, option("--factors", "N", "The length of the vectors. Default: 64.")] = None
    iterations: Annotated[int | None, option("--iterations", "N", "Passes over the log.")] = None
    regularization: Annotated[float | None, option("--regularization", "X", "For ALS. Default: by the log.")] = None
    alpha: Annotated[float | None, option("--alpha", "X", "For ALS, the extra weight of a like. Default: 3.")] = None
    popularity: Annotated[float | None, option("--popularity", "X", _POPULARITY)] = None
    feedback: Annotated[str | None, option("--feedback", "KIND", _FEEDBACK)] = None
    min_rating: Annotated[float | None, option("--min-rating", "X", _MIN_RATING)] = None
    seed: Annotated[int | None, option("--seed", "N", "The same log and seed give the same model.")] = None


@dataclass(frozen=True)
class LogColumns:
    user_column: Annotated[str | None, option("--user-column", "COLUMN", "By name or number. Default: detect.")] = None
    item_column: Annotated[str | None, option("--item-column", "COLUMN", "Likewise.")] = None
    weight_column: Annotated[str | None, option("--weight-column", "COLUMN", "Likewise, or none.")] = None
    time_column: Annotated[str | None, option("--time-column", "COLUMN", "Likewise, or none.")] = None


def recommend(
    file: Annotated[Path, Argument(metavar="FILE", help=_FILE)],
    asked: Asked,
    training: Training,
    columns: LogColumns,
    reading: Reading,
    threads: Threads = None,
) -> None:
    """Recommend items from a log of ratings or other interactions: by default, for every user."""
    from nearbound.cli.recommending import Request

    Request(file, asked, training, columns, reading, threads).run()
