"""A fitted recommender's state, which never changes: how it is made from a log, stored and read."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nearbound.files.errors import BadFile
from nearbound.files.saved import Stored, restored, stored
from nearbound.index.ids import MissingId, as_ids
from nearbound.index.index import Index, state_of
from nearbound.index.lazy import lazy
from nearbound.recommend import als, item2vec
from nearbound.recommend.feedback import Feedback, least_liked
from nearbound.recommend.interactions import Coded, Lists, Log, merged
from nearbound.recommend.popularity import best_weight, with_ones, with_popularity
from nearbound.recommend.ranking import Alike, Ranker
from nearbound.recommend.settings import Learned, Settings
from nearbound.runtime.jit import frozen
from nearbound.runtime.threads import thread_count

_METHODS: dict[str, Any] = {"als": als, "item2vec": item2vec}
_INDEXES = ("items", "scoring", "users")
_FEWEST_LIKES, _FEWEST_ESTABLISHED = 5, 200  # 5 is the least count that word2vec keeps
_SEEN = ("starts", "items", "strengths")
_UNKNOWN = {
    "user": "is not in the log that the model learned from. For a new user, give their history",
    "item": "has no vector: it is not in the log that the model learned from, or nobody there liked it",
}


@dataclass(frozen=True, eq=False)
class Model:
    """Items that nobody liked have nothing to learn from, and are left out."""

    settings: Settings  # with every choice made
    feedback: Feedback
    items: Index  # by cosine, for similar items
    scoring: Index  # the same items by dot product, for users' tastes
    users: Index  # their tastes; it is never searched
    average: np.ndarray  # the taste of a user of whom no like is known
    read_seen: Any  # gives each user's `Lists`; a file's are checked on first use
    threads: int | None

    @classmethod
    def fit(cls, log: Log, metadata: Any, settings: Settings, threads: int | None) -> "Model":
        if not len(log.users.codes):
            raise ValueError("The log is empty, so there is nothing to learn from.")
        least = least_liked(log.weights, log.weights_name, settings)
        shape, times = (len(log.users.ids), len(log.items.ids)), log.times
        pairs = merged(log.users.codes, log.items.codes, log.weights, times, shape, latest=least is not None)
        feedback = Feedback.of(pairs.weights, least)
        seen = Lists(pairs.starts, pairs.items, feedback.strengths(pairs.weights), shape[1])
        likes, ids = seen.likes(), log.items.ids
        if not len(likes.items):
            bar = "above 0" if least is None else f"{least:g} or more. Lower the minimum rating"
            raise ValueError(f"Nobody likes anything in this log: no weight is {bar}.")
        times = pairs.times[seen.strengths > 0] if pairs.times is not None and settings.method == "item2vec" else None
        del pairs
        if not (liked := likes.popularity > 0).all():
            rows, ids = np.where(liked, liked.cumsum() - 1, -1), ids[liked]
            seen, likes = seen.renumbered(rows, len(ids)), likes.renumbered(rows, len(ids))
        metadata = _lined_up(metadata, ids, log.items_name)

        settings, learned = _trained(likes, times, settings, thread_count(threads))
        average = (learned.users.sum(axis=0, dtype=np.float64) / np.count_nonzero(likes.lengths)).astype(np.float32)
        learned.users[likes.lengths == 0] = average
        scoring, tastes = learned.scoring, learned.users
        if settings.popularity:
            scoring, tastes = with_popularity(scoring, likes, settings.popularity), with_ones(tastes)
            average = with_ones(average[None])[0]
        indexes = _item_indexes(learned.items, scoring, ids, metadata, threads)
        del learned
        users = Index(tastes, "dot", log.users.ids, method="plain", threads=threads)
        return cls(settings, feedback, *indexes, users, frozen(average), lambda: seen, threads)

    def described(self, metadata: Any) -> "Model":
        ids, vectors = self.items.ids, (vectors_of(self.items), vectors_of(self.scoring))
        items, scoring = _item_indexes(*vectors, ids, _lined_up(metadata, ids, None), self.threads)
        return replace(self, items=items, scoring=scoring)

    @lazy
    def seen(self) -> Lists:
        return self.read_seen()

    @lazy
    def popularity(self) -> np.ndarray:
        return self.seen.likes().popularity

    @lazy
    def alike(self) -> Alike:
        """Skip-gram scatters rarely liked items at random, and where they are many some land beside any item."""
        if self.settings.method == "item2vec":
            established = self.popularity >= _FEWEST_LIKES
            if _FEWEST_ESTABLISHED <= np.count_nonzero(established) < len(established):
                return Alike(self.items, established)
        return Alike(self.items, None)

    @lazy
    def ranker(self) -> Ranker:
        return Ranker(self.scoring)

    @lazy
    def tastes(self) -> als.Tastes | item2vec.Tastes:
        return _METHODS[self.settings.method].Tastes(vectors_of(self.items), self.settings, thread_count(self.threads))

    def tastes_of(self, likes: Lists) -> np.ndarray:
        """What to search `scoring` with, for users outside the log."""
        tastes = np.ones((len(likes), len(self.average)), np.float32)  # a last 1 meets each item's popularity
        tastes[:, : self.settings.factors] = self.tastes.of(likes)
        if not likes.lengths.all():
            tastes[likes.lengths == 0] = self.average
        return tastes

    def find(self, role: str, ids: np.ndarray) -> np.ndarray:
        """The row of each "user" or "item", or -1."""
        state = state_of(self.users if role == "user" else self.items)
        if len(ids) and (ids.dtype == object) != (state.id_kind == "strings"):
            raise TypeError(f"This model's {role}s are {state.id_kind}, but {ids[:1].tolist()[0]!r} was given.")
        return state.find(ids)

    def require(self, role: str, given: Any) -> np.ndarray:
        rows = self.find(role, ids := as_ids(given, f"{role}s"))
        if (rows < 0).any():
            raise MissingId(f"The {role} {ids[rows < 0].tolist()[0]!r} {_UNKNOWN[role]}.")
        return rows

    @lazy
    def _ids(self) -> dict[str, np.ndarray]:
        return {"user": self.users.ids, "item": self.items.ids}

    def row_of(self, role: str, id: Any) -> int:
        """`require` for one id, without its overhead. The ids ascend."""
        ids = self._ids[role]
        if isinstance(id, str if ids.dtype == object else int | np.integer) and not isinstance(id, bool):
            row = bisect_left(ids, id)
            if row < len(ids) and ids[row] == id:
                return row
        return int(self.require(role, id)[0])

    def plain_likes(self, history: Any) -> Lists | None:
        """What `read` gives for a list of distinct, known items, at a tenth of its cost. None for any other history."""
        if type(history) is not list or not history or type(history[0]) not in (int, str):
            return None
        rows = np.sort(self.find("item", as_ids(history, "history"))).astype(np.int32)
        if rows[0] < 0 or len(set(rows.tolist())) < len(rows):
            return None
        return Lists(np.array([0, len(rows)]), rows, np.ones(len(rows), np.float32), len(self.items))

    def read(self, owners: np.ndarray, count: int, items: Coded, weights: Any, times: Any = None) -> Lists:
        """Rows outside the log, for `count` users, as lists. Unknown items get rows past the model's."""
        rows = self.find("item", items.ids)
        rows[rows < 0] = len(self.items) + np.arange(unknown := np.count_nonzero(rows < 0))
        width, rated = len(self.items) + int(unknown), self.feedback.kind == "ratings"
        weights = np.full(len(owners), self.feedback.level) if weights is None else weights  # each is a usual like
        pairs = merged(owners, rows[items.codes], weights, times, (count, width), latest=rated)
        return Lists(pairs.starts, pairs.items, self.feedback.strengths(pairs.weights), width)

    def stored(self, prefix: str) -> Stored:
        manifest = {"settings": self.settings._asdict(), "feedback": self.feedback._asdict()}
        arrays = {f"{prefix}seen.{name}": getattr(self.seen, name) for name in _SEEN} | {
            f"{prefix}average": self.average
        }
        for name in _INDEXES:
            manifest[name], own = stored(getattr(self, name), f"{prefix}{name}.")
            arrays |= own
        return manifest, arrays

    @classmethod
    def restore(cls, container: Any, manifest: dict, threads: int | None, prefix: str) -> "Model":
        def checked(name: str) -> np.ndarray:
            container.verify([prefix + name])
            return container.arrays[prefix + name]

        def read_seen() -> Lists:
            starts, rows, strengths = (checked(f"seen.{name}") for name in _SEEN)
            return Lists(starts, rows, strengths, len(items))

        settings, feedback = read_settings(container, manifest["settings"]), Feedback(**manifest["feedback"])
        items, scoring, users = (
            restored(Index, container, manifest[name], threads, f"{prefix}{name}.") for name in _INDEXES
        )
        return cls(settings, feedback, items, scoring, users, checked("average"), read_seen, threads)


def _trained(likes: Lists, times: np.ndarray | None, given: Settings, threads: int) -> tuple[Settings, Learned]:
    method = _METHODS[given.method]

    def learn(kept: np.ndarray) -> Learned:
        some = likes.where(kept)
        return method.train(some, None if times is None else times[kept], method.settled(given, some), threads)

    settings = method.settled(given, likes)
    if settings.popularity is None:
        settings = settings._replace(popularity=best_weight(method.POPULARITY, likes, learn, given.seed, threads))
    return settings, method.train(likes, times, settings, threads)


def _lined_up(metadata: Any, ids: np.ndarray, log_column: object) -> Any:
    if metadata is None:
        return None
    from nearbound.recommend.catalog import lined_up  # it imports PyArrow

    return lined_up(metadata, ids, log_column)


def _item_indexes(items: Any, scoring: Any, ids: np.ndarray, metadata: Any, threads: int | None) -> tuple[Index, Index]:
    return Index(items, "cosine", ids, metadata, threads=threads), Index(scoring, "dot", ids, metadata, threads=threads)


def read_settings(container: Any, fields: dict) -> Settings:
    try:
        return Settings(**fields).checked()
    except (TypeError, ValueError) as error:
        raise BadFile(
            f"{container.name} has settings that this release does not know ({error}). Upgrade nearbound."
        ) from None


def vectors_of(index: Index, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Read-only, and not copied for a slice."""
    return state_of(index).segments[0].values[rows].array
