"""Learns vectors for items and users from a log, and recommends with them."""

from collections.abc import Mapping
from itertools import chain
from typing import Any, Self

import numpy as np

from nearbound.files.saved import Saved, Stored
from nearbound.index.ids import MissingId, is_one_id
from nearbound.index.index import Index, state_of
from nearbound.index.neighbors import Neighbors
from nearbound.index.vectors import whole_number
from nearbound.recommend.evaluation import Evaluation, recall_and_ndcg
from nearbound.recommend.interactions import Lists, Log, as_weights, coded
from nearbound.recommend.model import Model, read_settings, vectors_of
from nearbound.recommend.ranking import Allowed, Ranker
from nearbound.recommend.settings import Settings
from nearbound.runtime.threads import thread_count


class Recommender(Saved):
    """Finds items like an item, and items for a user. Once fitted, it is safe to use from many threads.

    Args:
        method: "als" for implicit-feedback matrix factorisation, or "item2vec".
        factors: The length of the vectors.
        iterations: Passes over the log. By default 15 for ALS, and from 5 to 200 for Item2Vec, by the log's size.
        feedback: Whether weights are "ratings", of which only high ones are likes, or "counts", of which all above
            zero are. "auto" goes by the name of their column, or else by their values.
        min_rating: The least rating that is a like. By default 70% of the top of the scale.
        regularization: For ALS. By default it follows the size of the log.
        alpha: For ALS, how much more a typical like counts than an unseen pair.
        window: For Item2Vec, how far apart two of a user's items may be to make a pair.
        negatives: For Item2Vec, how many random items each pair is told apart from.
        popularity: A score adds this times the logarithm of the item's likes. By default a trial on the log decides.
        threads: How many to use; by default, all that this process may.
        seed: The same log and seed give the same model, for any number of threads.

    >>> users = ["ann", "ann", "bob", "bob", "bob", "cy", "cy"]
    >>> items = ["tea", "scone", "tea", "scone", "jam", "beer", "nuts"]
    >>> Recommender().fit(users, items).recommend("ann", k=1).ids.tolist()
    ['jam']
    """

    def __init__(
        self,
        method: str = "als",
        factors: int = 64,
        iterations: int | None = None,
        *,
        feedback: str = "auto",
        min_rating: float | None = None,
        regularization: float | None = None,
        alpha: float = 3.0,
        window: int = 5,
        negatives: int = 5,
        popularity: float | None = None,
        threads: int | None = None,
        seed: int = 0,
    ) -> None:
        thread_count(threads)
        self._settings = Settings(
            method,
            factors,
            iterations,
            feedback,
            min_rating,
            regularization,
            alpha,
            window,
            negatives,
            seed,
            popularity,
        ).checked()
        self._threads = threads
        self._fitted: Model | None = None

    def fit(self, users: Any, items: Any, weights: Any = None, times: Any = None, item_metadata: Any = None) -> Self:
        """Learn from a log, given as columns of equal length, in place of anything learned before.

        Args:
            users: Integers or strings, as are `items`.
            weights: Ratings or counts. Of repeated rows the latest rating stands, while counts add up.
            times: Numbers, dates or ISO 8601 text. Item2Vec pairs items that are close in this order.
            item_metadata: A table with a column of item ids, or a dict from each id to a dict.
        """
        self._fitted = Model.fit(Log.of(users, items, weights, times), item_metadata, self._settings, self._threads)
        return self

    def set_item_metadata(self, item_metadata: Any) -> None:
        """Replace the items' metadata, as when prices or stock change, without learning again."""
        self._fitted = self._model.described(item_metadata)

    @property
    def _model(self) -> Model:
        if self._fitted is None:
            raise ValueError("This Recommender has learned nothing yet. Call fit first.")
        return self._fitted

    # Recommending

    def similar(
        self, item: Any = None, k: int = 10, where: Any = None, only: Any = None, exclude: Any = None
    ) -> Neighbors:
        """The k items most like one item, each of a list, or each of `items`, by cosine. See `Index.similar`.

        Item2Vec lists no item with fewer than 5 likes, provided that 200 have more and over k of those are allowed.
        """
        model = self._model
        find = model.row_of if is_one_id(item) else model.require
        rows = np.arange(len(model.items)) if item is None else find("item", item)
        return model.alike.similar(rows, k, Allowed(where, only, exclude), self._threads)

    def recommend(
        self,
        user: Any = None,
        k: int = 10,
        where: Any = None,
        only: Any = None,
        exclude: Any = None,
        *,
        history: Any = None,
        weights: Any = None,
    ) -> Any:
        """The k best items that a user has not seen, or fewer if fewer are left. `similarities` holds their scores.

        Args:
            user: One id, a list of them, or by default all of `users`.
            where: A filter on the items' metadata. It, `only` and `exclude` are those of `Index.search`.
            history: In place of `user`: a new user's items, or a list of such lists. Unknown items are passed over.
            weights: The ratings or counts of `history`, in its shape. A history may also be a dict of item to weight.

        Returns:
            `Neighbors` for one user or history, and a list of them for a batch.
        """
        model, allowed, threads = self._model, Allowed(where, only, exclude), thread_count(self._threads)
        if history is None:
            if weights is not None:
                raise ValueError("weights belong to a history. Give one, or leave them out.")
            if is_one_id(user):
                row = model.row_of("user", user)
                own = model.seen.items[model.seen.starts[row] : model.seen.starts[row + 1]]
                return model.ranker.one(vectors_of(model.users, slice(row, row + 1))[0], own, k, allowed, threads)
            _, tastes, seen = _known(model, user)
        elif user is not None:
            raise ValueError("Give a user or a history, not both.")
        elif weights is None and (likes := model.plain_likes(history)):
            return model.ranker.one(model.tastes_of(likes)[0], likes.items, k, allowed, threads)
        else:
            tastes, seen, alone = _newcomers(model, history, weights)
            if alone:
                return model.ranker.one(tastes[0], seen.items, k, allowed, threads)
        return model.ranker.listed(model.ranker.best(tastes, seen, k, allowed, threads))

    def recommend_table(
        self, users: Any = None, k: int = 10, where: Any = None, only: Any = None, exclude: Any = None
    ) -> Any:
        """`recommend` as one Arrow table: the user, the rank from 1, the item, its score and its metadata."""
        model = self._model
        ids, tastes, seen = _known(model, users)
        found = model.ranker.best(tastes, seen, k, Allowed(where, only, exclude), thread_count(self._threads))
        return model.ranker.table(found, ids)

    def explain(self, user: Any, item: Any, k: int = 3, *, history: Any = None, weights: Any = None) -> Neighbors:
        """The k of a user's likes that add most to an item's score. `similarities` holds what each adds.

        For a new user, give None and their `history`.
        """
        model = self._model
        if not is_one_id(item) or not (is_one_id(user) if history is None else user is None):
            raise ValueError("explain takes one item, and one user or one history.")
        seen = _known(model, user)[2] if history is None else _newcomers(model, history, weights)[1]
        if len(seen) != 1:
            raise ValueError("explain takes one history, not a list of them.")
        likes, target = seen.likes(), vectors_of(model.scoring, model.require("item", item))[0]
        shares = model.tastes.shares(likes, target[: model.settings.factors])
        most = np.argsort(-shares, kind="stable")[: whole_number(k, "k", 1)]
        return model.ranker.state.neighbors(likes.items[most].astype(np.int64), -shares[most])

    def evaluate(self, users: Any, items: Any, weights: Any = None, k: int = 10) -> Evaluation:
        """Recall@k and NDCG@k on rows that `fit` did not see, beside those of the most popular items.

        A user is scored if the model knows them and they like something new here. An item that the model does not
        know counts as a miss.
        """
        model, log, threads = self._model, Log.of(users, items, weights, None), thread_count(self._threads)
        rows = model.find("user", log.users.ids)
        wanted = model.read(log.users.codes, len(rows), log.items, log.weights).likes().take(np.flatnonzero(rows >= 0))
        rows = rows[rows >= 0]
        old = (wanted.items < len(model.items)) & model.seen.holds(rows[wanted.owners], wanted.items)
        wanted = wanted.where(~old)
        if not len(scored := np.flatnonzero(wanted.lengths)):
            raise ValueError(
                "No user that the model knows likes a new item in these rows, so there is nothing to score."
            )
        wanted, seen, tastes = wanted.take(scored), model.seen.take(rows[scored]), vectors_of(model.users, rows[scored])
        popular = Ranker(Index(model.popularity[:, None].astype(np.float64), "dot", threads=threads))
        ours = recall_and_ndcg(model.ranker.best(tastes, seen, k, Allowed(), threads), wanted, k)
        theirs = recall_and_ndcg(popular.best(np.ones((len(seen), 1)), seen, k, Allowed(), threads), wanted, k)
        return Evaluation._make([*np.concatenate([ours, theirs]).mean(axis=1).tolist(), k, len(scored)])

    # Looking inside

    @property
    def items(self) -> np.ndarray:
        """The ids of the items that somebody liked, in order. Only these have vectors and can be recommended."""
        return self._model.items.ids

    @property
    def users(self) -> np.ndarray:
        """Every user's id, in order."""
        return self._model.users.ids

    @property
    def item_vectors(self) -> np.ndarray:
        """(items, factors) float32, in the order of `items`. Read-only."""
        return vectors_of(self._model.items)

    @property
    def user_vectors(self) -> np.ndarray:
        """(users, factors) float32, in the order of `users`. Read-only."""
        model = self._model
        return vectors_of(model.users)[:, : model.settings.factors]

    def describe(self) -> dict[str, Any]:
        """The settings, with the choices that the data made, and the sizes."""
        model = self._model
        facts, rated = model.items.describe(), model.feedback.kind == "ratings"
        return {
            **model.settings._asdict(),
            "feedback": model.feedback.kind,
            "min_rating": model.feedback.level if rated else None,
            "users": len(model.users),
            "items": len(model.items),
            "likes": int(np.count_nonzero(model.seen.strengths)),
            "user_ids": state_of(model.users).id_kind,
            "item_ids": facts["ids"],
            "columns": facts["columns"],
        }

    def __repr__(self) -> str:
        if self._fitted is None:
            return f"<nearbound.Recommender: {self._settings.method}, not fitted>"
        facts = self.describe()
        rated = "" if facts["min_rating"] is None else f" (ratings of {facts['min_rating']:g} or more)"
        sizes = f"{facts['users']:,} users, {facts['items']:,} items, {facts['likes']:,} likes{rated}"
        return f"<nearbound.Recommender: {facts['method']}, {facts['factors']} factors, {sizes}>"

    # Saving

    def _stored(self, prefix: str = "") -> Stored:
        model, arrays = (None, {}) if self._fitted is None else self._fitted.stored(prefix)
        return {"kind": "Recommender", "settings": self._settings._asdict(), "model": model}, arrays

    def _restore(self, container: Any, manifest: dict, threads: int | None, prefix: str = "") -> Self:
        thread_count(threads)
        self._settings, self._threads = read_settings(container, manifest["settings"]), threads
        self._fitted = manifest["model"] and Model.restore(container, manifest["model"], threads, prefix)
        return self


def _known(model: Model, users: Any) -> tuple[np.ndarray, np.ndarray, Lists]:
    """The ids, tastes and lists of some users, or of all."""
    if users is None:
        return model.users.ids, vectors_of(model.users), model.seen
    rows = model.require("user", users)
    return state_of(model.users).ids_at(rows), vectors_of(model.users, rows), model.seen.take(rows)


def _newcomers(model: Model, history: Any, weights: Any) -> tuple[np.ndarray, Lists, bool]:
    """The tastes and lists of one history or several, and whether it was one."""
    history = [history] if is_one_id(history) else history if hasattr(history, "__len__") else list(history)
    first = next(iter(history), 0)
    alone = is_one_id(first) or not hasattr(first, "__len__") or hasattr(first, "as_py")
    histories, ratings = ([history], None if weights is None else [weights]) if alone else (history, weights)
    if rated := [isinstance(one, Mapping) for one in histories].count(True):
        if ratings is not None or rated < len(histories):
            raise ValueError(
                "Where a history is a dict of item to weight, all must be, and weights cannot be given too."
            )
        ratings = [list(one.values()) for one in histories]
    lengths = np.fromiter(map(len, histories), np.int64, len(histories))
    if ratings is not None and [np.size(one) for one in ratings] != lengths.tolist():
        raise ValueError("weights must have the shape of history, with a number for each item.")
    items = coded(history if alone else list(chain(*histories)), "history")
    flat = as_weights(None if ratings is None else np.concatenate([[], *map(np.ravel, ratings)]), int(lengths.sum()))
    read = model.read(np.repeat(np.arange(len(lengths)), lengths), len(lengths), items, flat)
    known = read.where(read.items < len(model.items))
    if len(lost := np.flatnonzero((known.lengths == 0) & (lengths > 0))):
        first = next(iter(histories[lost[0]]))
        raise MissingId(
            f"No item of {'the history' if alone else f'history {lost[0]}'}, such as {first!r}, has a vector. "
            "An empty history gives the average user's recommendations."
        )
    seen = Lists(known.starts, known.items, known.strengths, len(model.items))
    return model.tastes_of(seen.likes()), seen, alone
