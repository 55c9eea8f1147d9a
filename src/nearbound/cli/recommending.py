"""Carries out the `recommend` command."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

import nearbound
from nearbound.cli import results, saved, where
from nearbound.cli.options import Reading
from nearbound.cli.searched import shown_columns
from nearbound.cli.terminal import note, progress_bars
from nearbound.files.ids import as_kind
from nearbound.files.numerals import exact_integers
from nearbound.files.output import require_apart
from nearbound.files.ratings import Ratings, Roles, read_items, read_ratings
from nearbound.files.source import Source
from nearbound.files.wording import counted
from nearbound.index.neighbors import Neighbors
from nearbound.recommend import Recommender, hold_out

if TYPE_CHECKING:
    from nearbound.cli.recommend import Asked, LogColumns, Training

_SHOWN_COLUMNS = 3
_MOSTLY_POPULAR = {"als": 1, "item2vec": 15}  # weights of popularity
_DIGITS = 6  # of a score


@dataclass(frozen=True)
class Request:
    file: Path
    asked: "Asked"
    training: "Training"
    columns: "LogColumns"
    reading: Reading
    threads: int | None

    def run(self) -> None:
        asked, questions = self.asked, self._check()
        conditions = [where.parse(test) for test in asked.where or ()]
        with progress_bars():
            if asked.evaluate:
                table = self._evaluation()
            else:
                model = self._load() if saved.is_saved(self.file) else self._train()
                if asked.save:
                    model.save(asked.save)
                    note(f"Saved the model to {asked.save}")
                    if not (questions or asked.output):
                        return
                table = self._answers(model, conditions)
        results.deliver_table(table, asked.output)

    def _check(self) -> list[str]:
        """Refuse what would fail after the training. Returns the options that ask a question."""
        asked, inputs = self.asked, [self.file, *filter(None, [self.asked.items])]
        fields = ("item", "user", "history", "all_items", "evaluate")
        questions = [f"--{name.replace('_', '-')}" for name in fields if getattr(asked, name)]
        if len(clash := questions + ["--save"] * bool(asked.evaluate and asked.save)) > 1:
            raise ValueError(f"Give {clash[0]} or {clash[1]}, not both.")
        if asked.explain and not (asked.user or asked.history):
            raise ValueError("--explain needs --user or --history.")
        if asked.evaluate and asked.where:
            raise ValueError("--evaluate ranks all items, so --where does not apply.")
        for path in inputs:
            path.stat()
        if saved.is_saved(self.file):
            given = [
                name for name, value in (asdict(self.training) | asdict(self.columns)).items() if value is not None
            ]
            if given or asked.evaluate:
                option = given[0].replace("_", "-") if given else "evaluate"
                raise ValueError(f"{self.file} is a saved model, and --{option} needs the log to train on.")
        elif (asked.where or asked.show) and not asked.items:
            raise ValueError("--where and --show need --items, a table that describes the items.")
        self._untrained(None)
        results.check(asked.output, inputs)
        if asked.save:
            saved.check_target(asked.save, *inputs, kind="Recommender")
        require_apart({"--save": asked.save, "-o": asked.output})
        return questions

    def _untrained(self, named_kind: str | None) -> Recommender:
        options = {name: value for name, value in asdict(self.training).items() if value is not None}
        if named_kind and "min_rating" not in options and options.get("feedback", "auto") == "auto":
            options["feedback"] = named_kind
        return Recommender(**options, threads=self.threads)

    def _log(self) -> Ratings:
        log = read_ratings(self.reading.source(self.file), Roles(*astuple(self.columns)))
        note(*log.notes)
        return log

    def _catalog(self, in_log: str | None) -> pa.Table | None:
        if not self.asked.items:
            return None
        table, notes = read_items(Source(self.asked.items, self.reading.encoding), self.asked.id_column, in_log)
        note(*notes)
        return table

    def _load(self) -> Recommender:
        model = nearbound.load(self.file, threads=self.threads)
        if not isinstance(model, Recommender):
            raise ValueError(
                f"{self.file} holds no recommender. For the neighbours in an index, use 'nearbound similar'."
            )
        if self.asked.items:
            model.set_item_metadata(self._catalog(None))
        return model

    def _train(self) -> Recommender:
        log = self._log()
        return self._fit(log, self._catalog(log.items_name))

    def _fit(self, log: Ratings, catalog: pa.Table | None = None) -> Recommender:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The weights are taken as")  # the note below says it in our terms
            model = self._untrained(log.kind).fit(log.users, log.items, log.weights, log.times, catalog)
        facts = model.describe()
        if facts["feedback"] == "ratings":
            note(
                f"Ratings of {facts['min_rating']:g} or more are likes. --min-rating or --feedback counts changes that."
            )
        elif log.weights is not None:
            note("The weights are counts: all above 0 are likes. If they are ratings, give --feedback ratings.")
        if self.training.popularity is None and facts["popularity"] >= _MOSTLY_POPULAR[facts["method"]]:
            note("The log shows little of the users' tastes, so popular items lead. --popularity 0 changes that.")
        note(f"Learned from {', '.join(counted(facts[f'{noun}s'], noun) for noun in ('like', 'user', 'item'))}.")
        return model

    def _evaluation(self) -> pa.Table:
        log, k = self._log(), self.asked.k
        held = hold_out(log.users, log.items, log.times, seed=self.training.seed or 0)
        model, test = self._fit(_rows(log, ~held)), _rows(log, held)
        found = model.evaluate(test.users, test.items, test.weights, k)
        part = "a random" if log.times is None else "the latest"
        note(f"Scored {counted(found.users, 'user')} on {part} fifth of their items.")
        return pa.table(
            {
                "model": [model.describe()["method"], "most popular"],
                f"recall@{k}": np.round([found.recall, found.popular_recall], 4),
                f"ndcg@{k}": np.round([found.ndcg, found.popular_ndcg], 4),
            }
        )

    def _answers(self, model: Recommender, conditions: list[where.Condition]) -> pa.Table:
        asked, facts = self.asked, model.describe()
        blank = model.similar([], 1).metadata
        schema = pa.schema([]) if blank is None else blank.schema
        passing, shown = where.as_filter(conditions, schema), shown_columns(asked.show or (), schema)
        shown = shown or schema.names[:_SHOWN_COLUMNS]
        history = None
        if asked.item or asked.all_items:
            items = _ids(asked.item, "item", facts) if asked.item else model.items
            table = _table(model.similar(items, asked.k, passing), items, "item", "similar", "similarity")
        elif asked.history:
            for item in np.setdiff1d(history := _ids(asked.history, "item", facts), model.items).tolist():
                note(f"The item {item!r} has no vector, so it is passed over.")
            found = model.recommend(k=asked.k, where=passing, history=history)
            table = _table(found, np.array(["new"]), "user", "item", "score")
        else:
            users = asked.user and _ids(asked.user, "user", facts)
            table = model.recommend_table(users, asked.k, passing)
        if not len(table):
            note("No item is left to list." if passing is None else "No item that is left passes --where.")
        scores = table.column(3).to_numpy().round(_DIGITS) + 0.0  # turns -0 into 0
        listed = table.select(range(3)).append_column(table.column_names[3], pa.array(scores))
        for name in shown:
            listed = listed.append_column(
                results.free_name(name, listed.column_names), table.column(4 + schema.names.index(name))
            )
        return _explained(listed, model, history, shown[:1]) if asked.explain else listed


def _rows(log: Ratings, kept: np.ndarray) -> Ratings:
    users, items, times = (column and column.filter(kept) for column in (log.users, log.items, log.times))
    return log._replace(
        users=users, items=items, times=times, weights=None if log.weights is None else log.weights[kept]
    )


def _ids(given: Sequence[str], role: str, facts: dict[str, Any]) -> np.ndarray:
    kind = facts[f"{role}_ids"]
    for text in given if kind == "integers" else ():
        if exact_integers(pa.array([text])) is None:
            raise ValueError(f"The {role}s' ids are integers, and {text!r} is not written as one.")
    return as_kind(pa.array(given), kind)


def _table(found: Neighbors, queries: np.ndarray, query: str, neighbor: str, score: str) -> pa.Table:
    """Four columns, as `recommend_table` has, and then the metadata."""
    table = found.to_table()
    table = table.set_column(0, query, pa.array(queries).take(table.column(0))).set_column(2, neighbor, table.column(2))
    return table.set_column(3, score, pa.array(found.similarities.ravel()))


def _explained(table: pa.Table, model: Recommender, history: Any, title: list[str]) -> pa.Table:
    """Adds the like behind each row, by its first shown column if it has one."""
    reasons = []
    for user, item in zip(table.column(0).to_pylist(), table.column(2).to_pylist(), strict=True):
        found = model.explain(user if history is None else None, item, 1, history=history)
        titles = found.metadata[title[0]].drop_null().to_pylist() if title and found.metadata else []
        names = titles or found.ids.tolist()
        reasons.append(str(names[0]) if names else None)
    return table.append_column("because", pa.array(reasons, pa.string()))
