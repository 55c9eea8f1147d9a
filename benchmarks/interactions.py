"""Logs of interactions: MovieLens, and generated ones, since no real log of ten million rows is at hand."""

from typing import NamedTuple

import numpy as np

from nearbound.recommend import hold_out

from . import CORPORA
from .sources import CACHE

MOVIELENS = CORPORA / "movielens_small_ratings.parquet"
ROWS = 10_000_000
# Users and items. "films" has the shape of MovieLens 10M, and "shop" is far sparser.
SHAPES = {"films": (70_000, 10_000), "shop": (500_000, 100_000)}
_TESTED_USERS = 5000
_TASTES = 4  # of each user


class Split(NamedTuple):
    """Rows as (users, items), with ratings and times where the log has them."""

    train: tuple[np.ndarray, ...]
    test: tuple[np.ndarray, ...]


def movielens(seed: int) -> Split:
    import pyarrow.parquet

    columns = [column.to_numpy() for column in pyarrow.parquet.read_table(MOVIELENS).columns]
    held = hold_out(*columns[:2], seed=seed)
    return Split(tuple(column[~held] for column in columns), tuple(column[held] for column in columns[:3]))


def _generate(users: int, items: int) -> np.ndarray:
    """Distinct pairs in a random order. Activity is log-normal and popularity follows Zipf's law.

    Each item has a genre, and a niche within it. A user has a few niches of unequal weight, and takes each item
    from one of them, from its genre, or from the whole catalogue.
    """
    random, draws = np.random.default_rng(0), 2 * ROWS
    niches = np.sort(random.integers(items // 50, size=items))
    popularity = np.concatenate([[0], random.permutation(1 / (np.arange(items) + 30)).cumsum()])
    activity = random.lognormal(0, 1, users)
    owners = np.repeat(np.arange(users, dtype=np.int32), np.ceil(activity * draws / activity.sum()).astype(int))
    tastes = niches[popularity.searchsorted(random.random((users, _TASTES)) * popularity[-1]) - 1]
    niche = tastes[owners, (random.geometric(0.5, len(owners)) - 1) % _TASTES]
    span = random.choice([1, 10, items], len(owners), p=[0.4, 0.4, 0.2])
    edges = popularity[niches.searchsorted(np.arange(items + 1))]
    first = niche // span * span
    chosen = popularity.searchsorted(random.uniform(edges[first], edges[first + span]), "right") - 1
    pairs = np.sort(owners * np.int64(items) + random.permutation(items)[chosen.clip(max=items - 1)])
    return random.permutation(pairs[np.diff(pairs, prepend=-1) > 0])


def generated(name: str) -> Split:
    """Ten million rows to train on, in no order, and a fifth of some users' items to test on."""
    path, (_, items) = CACHE / f"log-{name}.npz", SHAPES[name]
    if not path.exists():
        pairs = _generate(*SHAPES[name])
        tested = np.flatnonzero(pairs[: ROWS + ROWS // 40] // items < _TESTED_USERS)
        held = tested[hold_out(*np.divmod(pairs[tested], items))]
        train = np.delete(pairs, held)[:ROWS]
        assert len(train) == ROWS, len(train)
        CACHE.mkdir(parents=True, exist_ok=True)
        np.savez(path, train=train, test=pairs[held])
    with np.load(path) as stored:
        return Split(*(np.divmod(stored[part], items) for part in Split._fields))
