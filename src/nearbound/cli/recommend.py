"""The `recommend` command's options."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from nearbound.cli.options import Reading, Threads, Where
from nearbound.cli.parsing import Argument, Option

_FILE = "A saved model, or a table of user, item, and optionally rating or count, and time."
_FEEDBACK = "What the weights are: ratings, of which only high ones are likes, or counts. Default: detect."
_MIN_RATING = "The least rating that is a like. Default: 70% of the top of the scale."
_POPULARITY = "How much an item's popularity adds to its score. Default: by a trial on the log."
_SHOW = "The columns of --items to list, or all. Default: the first three."


@dataclass(frozen=True)
class Asked:
    item: Annotated[list[str] | None, Option("--item", "ID", "List the items like this one. Repeatable.")] = None
    user: Annotated[list[str] | None, Option("--user", "ID", "Recommend for this user. Repeatable.")] = None
    history: Annotated[list[str] | None, Option("--history", "ID", "An item that a new user likes. Repeatable.")] = None
    all_items: Annotated[bool, Option("--all-items", None, "List the items like every item.")] = False
    evaluate: Annotated[
        bool, Option("--evaluate", None, "Hold out a fifth of each user's items, and score on them.")
    ] = False
    k: Annotated[int, Option("-k", "N", "How many items to list for each.", min=1)] = 10
    where: Where = None
    show: Annotated[list[str] | None, Option("--show", "LIST", _SHOW)] = None
    explain: Annotated[bool, Option("--explain", None, "Name the liked item that counts most towards each.")] = False
    output: Annotated[Path | None, Option("-o --output", "FILE", "Write a .csv, .tsv, .jsonl or .parquet file.")] = None
    save: Annotated[Path | None, Option("--save", "MODEL", "Save the model, to give as FILE later.")] = None
    items: Annotated[Path | None, Option("--items", "FILE", "A table that describes the items, as with titles.")] = None
    id_column: Annotated[str | None, Option("--id-column", "COLUMN", "The column of ids in --items.")] = None


@dataclass(frozen=True)
class Training:
    method: Annotated[str | None, Option("--method", "NAME", "als (the default) or item2vec.")] = None
    factors: Annotated[int | None, Option("--factors", "N", "The length of the vectors. Default: 64.")] = None
    iterations: Annotated[int | None, Option("--iterations", "N", "Passes over the log.")] = None
    regularization: Annotated[float | None, Option("--regularization", "X", "For ALS. Default: by the log.")] = None
    alpha: Annotated[float | None, Option("--alpha", "X", "For ALS, the extra weight of a like. Default: 3.")] = None
    popularity: Annotated[float | None, Option("--popularity", "X", _POPULARITY)] = None
    feedback: Annotated[str | None, Option("--feedback", "KIND", _FEEDBACK)] = None
    min_rating: Annotated[float | None, Option("--min-rating", "X", _MIN_RATING)] = None
    seed: Annotated[int | None, Option("--seed", "N", "The same log and seed give the same model.")] = None


@dataclass(frozen=True)
class LogColumns:
    user_column: Annotated[str | None, Option("--user-column", "COLUMN", "By name or number. Default: detect.")] = None
    item_column: Annotated[str | None, Option("--item-column", "COLUMN", "Likewise.")] = None
    weight_column: Annotated[str | None, Option("--weight-column", "COLUMN", "Likewise, or none.")] = None
    time_column: Annotated[str | None, Option("--time-column", "COLUMN", "Likewise, or none.")] = None


def recommend(
    file: Annotated[Path, Argument("FILE", _FILE)],
    asked: Asked,
    training: Training,
    columns: LogColumns,
    reading: Reading,
    threads: Threads = None,
) -> None:
    """Recommend items from a log of ratings or other interactions: by default, for every user."""
    from nearbound.cli.recommending import Request

    Request(file, asked, training, columns, reading, threads).run()
