"""Reducers that keep fewer rows."""

from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from sklearn.utils import _safe_indexing

from nearbound.index.vectors import whole_number
from nearbound.reduce.base import Reducer
from nearbound.reduce.labels import as_labels
from nearbound.runtime.threads import run_slices
from nearbound.transforms.maps.base import VALUES_AT_ONCE, is_sparse, require_finite
from nearbound.transforms.maps.moments import mean_of

Parts = Callable[[], Iterable[Any]]  # gives the rows from the start, a matrix at a time
Weighted = tuple[np.ndarray, np.ndarray]  # row numbers and their weights


def _picked(rows: Any, picks: np.ndarray) -> Any:
    return rows.take(picks, 0) if type(rows) is np.ndarray else _safe_indexing(rows, picks)


class Sampler(Reducer):
    """A reducer that chooses rows. As in imbalanced-learn it has `fit_resample`, since `transform` cannot drop labels.

    Attributes:
        rows_: The numbers of the chosen rows, rising.
        weights_: How many of the data's rows each stands for. Pass them on as `sample_weight`.
    """

    n_rows: Any

    def _choose(self, parts: Parts, total: int, y: Any, count: int, random: np.random.Generator) -> Weighted:
        raise NotImplementedError

    def fit(self, X: Any, y: Any = None) -> Self:
        """Choose among (n, dim) rows, dense or sparse."""
        with self._unchanged_on_failure():
            rows = self._rows(X, reset=True)
            require_finite(rows, "X", self._workers)
            return self.fit_parts(lambda: [rows], rows.shape[0], y)

    def fit_parts(self, parts: Parts, total: int, y: Any = None) -> Self:
        """Choose among `total` finite rows that need not fit in memory. `parts()` gives them, a matrix at a time."""
        count = self.n_rows
        if isinstance(count, Real) and not isinstance(count, Integral) and 0 < float(count) <= 1:
            count = max(1, round(total * float(count)))
        if (count := whole_number(count, "n_rows", 1)) > total:
            raise ValueError(f"n_rows={count} is more than the data has, with {total:,} sample(s).")
        chosen, weights = self._choose(parts, total, y, count, np.random.default_rng(self._seed()))
        order = chosen.argsort()
        self.rows_, self.weights_ = chosen[order], weights[order]
        return self

    def fit_resample(self, X: Any, y: Any = None) -> tuple[Any, Any]:
        """The chosen rows, and their labels or None."""
        self.fit(X, y)
        if y is not None and len(y) != (total := X.shape[0] if is_sparse(X) else len(X)):
            raise ValueError(f"There are {total:,} rows but {len(y):,} labels.")
        kept = X.tocsr()[self.rows_] if is_sparse(X) else _picked(X, self.rows_)
        return kept, None if y is None else _picked(y, self.rows_)


def _inclusion(shares: np.ndarray, count: int, most: Any) -> np.ndarray:
    """Amounts in proportion to the shares that sum to `count`, but with none above `most`."""
    full = np.zeros(len(shares), bool)
    while True:
        rest = (count - (most * full).sum()) / (shares[~full].sum() or 1)
        amounts = np.where(full, most, shares * rest)
        if not (over := amounts > most).any():
            return amounts
        full |= over


class Sample(Sampler):
    """A uniform sample without repeats, or one in which every class has its share and at least one row.

    Args:
        n_rows: How many rows to keep, or a share such as 0.1.
        stratify: Whether to sample each class of the labels by itself.
        random_state: Seeds the choice.
        threads: How many to use; by default, all that this process may.
    """

    def __init__(
        self, n_rows: Any = 0.1, *, stratify: bool = False, random_state: Any = 0, threads: int | None = None
    ) -> None:
        self.n_rows, self.stratify, self.random_state, self.threads = n_rows, stratify, random_state, threads

    def _choose(self, parts: Parts, total: int, y: Any, count: int, random: np.random.Generator) -> Weighted:
        if not self.stratify:
            return random.choice(total, count, replace=False), np.full(count, total / count)
        classes = as_labels(y, total, "A stratified Sample", classes=True).values
        sizes = np.bincount(classes)
        if count < len(sizes):
            raise ValueError(f"n_rows={count} cannot hold a row of each of the {len(sizes):,} classes.")
        # Small classes are raised to one row at the cost of the others, and the largest remainders round up.
        quotas = -_inclusion(sizes, -count, -1)
        taken = np.floor(quotas + 1e-9).astype(np.int64)
        taken[np.argsort(taken - quotas, kind="stable")[: count - taken.sum()]] += 1
        shuffled = random.permutation(total)
        grouped = shuffled[np.argsort(classes[shuffled], kind="stable")]
        ranks = np.arange(total) - np.repeat(sizes.cumsum() - sizes, sizes)
        return grouped[ranks < np.repeat(taken, sizes)], np.repeat(sizes / taken, taken)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = bool(self.stratify)
        return tags


def _squared_distances(X: Any, centre: Any, threads: int) -> np.ndarray:
    if is_sparse(X):
        own = np.asarray(X.astype(np.float64).power(2).sum(axis=1)).ravel()
        return np.maximum(own - 2 * (X @ centre) + centre @ centre, 0)

    def squares(part: slice) -> np.ndarray:
        centred = X[part] - centre
        return np.einsum("ij,ij->i", centred, centred)

    return np.concatenate(run_slices(squares, len(X), VALUES_AT_ONCE // 8 // X.shape[1], threads))


class Coreset(Sampler):
    """A weighted sample whose k-means cost estimates the whole data's without bias, for any centres.

    Half of a row's chance goes by its squared distance from the mean, so small, far groups are not missed: the
    lightweight coreset of Bachem, Lucic and Krause (2018), here drawn without repeats.

    Args:
        n_rows: How many rows to keep, or a share such as 0.1.
        random_state: Seeds the choice.
        threads: How many to use; by default, all that this process may.
    """

    def __init__(self, n_rows: Any = 0.1, *, random_state: Any = 0, threads: int | None = None) -> None:
        self.n_rows, self.random_state, self.threads = n_rows, random_state, threads

    def _choose(self, parts: Parts, total: int, y: Any, count: int, random: np.random.Generator) -> Weighted:
        mean = sum(mean_of(part, self._workers) * (part.shape[0] / total) for part in parts())
        squares = np.concatenate([_squared_distances(part, mean, self._workers) for part in parts()])
        chances = _inclusion(1 / total + squares / (squares.sum() or 1), count, 1)
        # Evenly spaced marks along the shuffled chances pick exactly `count` rows, each with its own chance.
        order = random.permutation(total)
        marks = np.searchsorted(chances[order].cumsum(), random.uniform(1e-6, 1 - 1e-6) + np.arange(count))
        return order[marks], 1 / chances[order[marks]]
