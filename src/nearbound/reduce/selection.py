"""Reducers that keep some columns as they are."""

import warnings
from typing import Any

import numpy as np
from scipy.sparse import csc_array
from sklearn.base import OneToOneFeatureMixin
from sklearn.utils.validation import check_is_fitted

from nearbound.reduce.base import Transformer, Unlearned, one_of
from nearbound.reduce.labels import Labels, as_target
from nearbound.reduce.models import narrow_indices, standardised
from nearbound.runtime.threads import run_slices
from nearbound.transforms.maps.base import Map, is_sparse, require_non_negative
from nearbound.transforms.maps.columns import Columns


class _Selector(Transformer):
    map_: Columns

    def get_support(self, indices: bool = False) -> np.ndarray:
        """A mask of the columns that are kept, or their numbers."""
        check_is_fitted(self)
        return self.map_.picks.copy() if indices else np.isin(np.arange(self.n_features_in_), self.map_.picks)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of the columns that are kept."""
        return OneToOneFeatureMixin.get_feature_names_out(self, input_features)[self.get_support()]

    def _bytes_each(self, dtype: np.dtype) -> float:
        return 1 / 8 if dtype.kind == "b" else dtype.itemsize


class Prefix(_Selector, Unlearned):
    """Keep the first `n_components` columns, as embeddings that were trained for it ("Matryoshka") allow.

    >>> Prefix(2).fit_transform([[1, 2, 3]]).tolist()
    [[1, 2]]
    """

    def __init__(self, n_components: int = 256, *, threads: int | None = None) -> None:
        self.n_components, self.threads = n_components, threads

    def _fit(self, X: Any, y: Any) -> Map:
        return Columns(np.arange(self._count(X.shape)), X.shape[1])


class _ByScore(_Selector):
    _needs_labels = True

    def _scores(self, X: Any, labels: Labels) -> np.ndarray:
        raise NotImplementedError

    def _most_components(self, X: Any) -> int:
        return int(_varying(X).sum())

    def _fit(self, X: Any, y: Any) -> Map:
        labels, count = as_target(y, X.shape[0], type(self).__name__), self._count(X.shape)
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.filterwarnings("ignore", "(?s)Features .* are constant")
            scores = np.nan_to_num(np.asarray(self._scores(X, labels), np.float64), posinf=np.inf)
        order = np.argsort(-scores, kind="stable")
        # Nearly always the best columns all vary, and the others need no look.
        if not _varying(X[:: -(-X.shape[0] // 4096)][:, order[:count]]).all():
            order = order[_varying(X)[order]]
        if len(order) < count:
            raise ValueError(
                f"n_components={count} is more than the {len(order)} columns of X that vary; the other "
                f"{X.shape[1] - len(order)} are constant, and say nothing about the labels."
            )
        self.scores_ = scores
        return Columns(np.sort(order[:count]), X.shape[1])


def _varying(X: Any) -> np.ndarray:
    least, most = (ends.toarray().ravel() if is_sparse(X) else ends for ends in (X.min(axis=0), X.max(axis=0)))
    return least != most


def _f_statistics(X: np.ndarray, labels: Labels, threads: int) -> np.ndarray:
    """scikit-learn's copy the rows, and subtract float32 sums of squares, which a column's offset wipes out."""
    count, amounts = len(X), labels.classes is None
    if amounts:
        design, sizes = csc_array((labels.values - labels.values.mean())[None]), np.array([labels.values.var() * count])
    else:
        design, sizes = csc_array((np.ones(count), labels.values, np.arange(count + 1))), np.bincount(labels.values)

    def sums(part: slice) -> np.ndarray:
        rows = np.subtract(X[part], X[0], dtype=np.float64)
        return np.vstack([rows.sum(axis=0), np.einsum("ij,ij->j", rows, rows), design[:, part] @ rows])

    found: Any = sum(run_slices(sums, count, max(2**18 // X.shape[1], 16 * len(sizes)), threads))
    mean, groups = found[0] / count, max(2, len(sizes))
    total, centred = found[1] - found[0] * mean, found[2:] - np.outer(design.sum(axis=1), mean)
    explained = (centred**2 / sizes[:, None]).sum(axis=0)
    return explained / (groups - 1) / (np.maximum(total - explained, 0) / max(1, count - groups))


class SelectByTarget(_ByScore):
    """Keep the columns that each, taken alone, say most about the labels.

    Args:
        n_components: How many columns to keep.
        measure: "f" is the F statistic, which sees linear effects; "mutual_info" sees any, slowly;
            "chi2" suits counts and classes.
        random_state: Seeds "mutual_info".
        threads: How many to use; by default, all that this process may.

    Attributes:
        scores_: Of every column.
    """

    def __init__(
        self, n_components: int = 10, *, measure: str = "f", random_state: Any = 0, threads: int | None = None
    ) -> None:
        self.n_components, self.measure, self.random_state, self.threads = n_components, measure, random_state, threads

    def _scores(self, X: Any, labels: Labels) -> np.ndarray:
        from sklearn import feature_selection as scores

        measure, amounts = one_of(self.measure, "measure", ("f", "mutual_info", "chi2")), labels.classes is None
        if measure == "chi2":
            if amounts:
                raise ValueError('measure="chi2" needs classes, but the labels are amounts. Use "f".')
            require_non_negative(X, "X")
            return scores.chi2(X, labels.values)[0]
        if measure == "mutual_info":
            information = scores.mutual_info_regression if amounts else scores.mutual_info_classif
            return information(X != 0 if is_sparse(X) else X, labels.values, random_state=self._seed())
        if is_sparse(X):
            return (scores.f_regression if amounts else scores.f_classif)(X.astype(np.float64), labels.values)[0]
        return _f_statistics(X, labels, self._workers)


class SelectByModel(_ByScore):
    """Keep the columns that a model of the labels, fitted on all columns together, relies on most.

    Args:
        n_components: How many columns to keep.
        model: "forest" ranks by importance in 100 extremely randomised trees, and "linear" by the
            weights of a ridge model on columns of equal spread.
        random_state: Seeds the model.
        threads: How many to use; by default, all that this process may.

    Attributes:
        scores_: Of every column.
    """

    def __init__(
        self, n_components: int = 10, *, model: str = "forest", random_state: Any = 0, threads: int | None = None
    ) -> None:
        self.n_components, self.model, self.random_state, self.threads = n_components, model, random_state, threads

    def _scores(self, X: Any, labels: Labels) -> np.ndarray:
        from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
        from sklearn.linear_model import Ridge, RidgeClassifier

        amounts, seed = labels.classes is None, self._seed()
        if one_of(self.model, "model", ("forest", "linear")) == "forest":
            forest = ExtraTreesRegressor if amounts else ExtraTreesClassifier
            fitted = forest(n_jobs=self._workers, random_state=seed).fit(narrow_indices(X), labels.values)
            return fitted.feature_importances_
        weights = (
            (Ridge if amounts else RidgeClassifier)(random_state=seed).fit(standardised(X)[0], labels.values).coef_
        )
        return np.abs(np.atleast_2d(weights)).sum(axis=0)
