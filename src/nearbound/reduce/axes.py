"""Projections on the axes that hold most of the data: PCA and truncated SVD."""

import copy
import math
from collections.abc import Iterable
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from nearbound.index.vectors import whole_number
from nearbound.reduce.base import Transformer, linear_map, small_algebra, sparse_algebra
from nearbound.runtime.jit import frozen
from nearbound.runtime.progress import reporting
from nearbound.transforms.linear import spectrum
from nearbound.transforms.maps.base import Map, as_floats, chunks, float_type, is_sparse, require_finite
from nearbound.transforms.maps.moments import Moments, mean_of

WIDEST_SCATTER = 4096  # columns; past this, solving takes many seconds that Ctrl-C cannot cut short
_WIDEST_SPARSE_SCATTER = _MOST_GRAM_ROWS = 1024
_ROUNDING_PAYS = 2**27  # multiply-adds, past which rows are rounded to 16 bits
_MOST_EXACT = 4096  # rows; where a fit can be done again in float64, more are rounded at any width
_FAINT = 1e-3  # of its columns' variance: along an axis with less, that rounding would show
_TRUSTED_GROWTH = 16  # of the total variance, after which batches are searched for faint axes again


def _with_fixed_signs(axes: np.ndarray) -> np.ndarray:
    """Each column's largest entry is made positive, as scikit-learn does."""
    peaks = axes[np.abs(axes).argmax(axis=0), np.arange(axes.shape[1])]
    return axes * np.copysign(axes.dtype.type(1), peaks)


def _has_faint_axis(moments: Moments, solved: tuple[np.ndarray, ...]) -> bool:
    squares, axes, _ = solved
    return bool((squares < _FAINT * np.einsum("i,ij,ij->j", moments.scatter.diagonal(), axes, axes)).any())


def _exact_svd(rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The singular values and right vectors, through the rows' products with each other where the rows are few."""
    if len(rows) > _MOST_GRAM_ROWS:
        return np.linalg.svd(rows, full_matrices=False)[1:]
    blocks = (rows[:, part].astype(np.float64) for part in chunks(rows.T))
    squares, mixes = spectrum(sum((block @ block.T for block in blocks), np.zeros(())), count)
    axes = np.vstack([rows[:, part].T @ mixes for part in chunks(rows.T)])
    return np.sqrt(np.maximum(squares, 0)), np.linalg.qr(axes)[0].T  # which also gives flat directions an axis


def _leading_svd(rows: Any, centre: np.ndarray | None, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The same by iterating. Taking a `centre` off sparse rows would fill them in, so each product does that."""
    from scipy.sparse.linalg import LinearOperator, svds
    from sklearn.utils.extmath import randomized_svd

    if centre is None:
        return randomized_svd(rows, count, n_iter=5, flip_sign=False, random_state=seed)[1:]
    shift, turned = centre.astype(rows.dtype), rows.T

    def forward(v: np.ndarray) -> np.ndarray:
        return rows @ v - shift @ v

    def back(u: np.ndarray) -> np.ndarray:
        return turned @ u - np.multiply.outer(shift, u.sum(axis=0))

    centred = LinearOperator(rows.shape, forward, rmatvec=back, matmat=forward, rmatmat=back, dtype=rows.dtype)
    start = np.random.default_rng(seed).uniform(-1, 1, min(rows.shape))
    return svds(centred, count, v0=start, return_singular_vectors="vh")[1:]


class _Axes(Transformer):
    """Tall data goes through its scatter matrix in one pass. Data that is both wide and long needs an iterative SVD."""

    _checks_values = True
    _centres: ClassVar[bool]
    whiten = normalize = False

    def _fit(self, X: Any, y: Any) -> Map:
        (rows, columns), count = X.shape, self._wanted(X.shape)
        self.__dict__.pop("_moments", None)
        widest = _WIDEST_SPARSE_SCATTER if is_sparse(X) else WIDEST_SCATTER
        if columns <= min(widest, max(256, 4 * rows)):
            moments = self._moments_of(X, min(_MOST_EXACT, _ROUNDING_PAYS / columns**2))
            solved = self._solved(moments)
            if moments.rounded and _has_faint_axis(moments, solved):
                solved = self._solved(moments := self._moments_of(X, math.inf))
            return self._from_moments(X, moments, *solved)
        require_finite(X, "X", self._workers)
        self._require_room(columns, count)
        return self._from_wide(X, count)

    def _most_components(self, X: Any) -> int:
        return min(X.shape)

    def fit_batches(self, batches: Iterable[Any]) -> Self:
        """Fit on all the rows of some matrices, with only one of them in memory at a time."""
        with self._unchanged_on_failure():
            self._add(batches, None)
        return self

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Add rows to those seen so far, and solve again. The first batch needs at least n_components rows."""
        if self.__sklearn_is_fitted__() and not hasattr(self, "_moments"):
            raise ValueError(f"This {type(self).__name__} was loaded, cut or fitted on wide data, so it cannot go on.")
        with self._unchanged_on_failure():
            self._add([X], getattr(self, "_moments", None))
        return self

    def _add(self, batches: Iterable[Any], seen: Moments | None) -> None:
        """A batch cannot be read again later, so faint axes are looked for while it is at hand."""
        may_round, trusted_up_to, solved = True, 0.0, None
        for batch in batches:
            rows = self._rows(batch, reset=seen is None)
            if rows.shape[1] > WIDEST_SCATTER:
                raise ValueError(
                    f"Batches may have at most {WIDEST_SCATTER:,} columns, not {rows.shape[1]:,}. Use fit."
                )
            is_tall = rows.shape[0] + (seen.count if seen else 0) > rows.shape[1]  # enough to solve
            most_exact = _ROUNDING_PAYS / max(rows.shape[1], 64) ** 2 if may_round and is_tall else math.inf
            with reporting(None):
                own = self._moments_of(rows, most_exact)
                both, solved = seen + own if seen else own, None
                if own.rounded and both.scatter.trace() > trusted_up_to:
                    solved, trusted_up_to = self._solved(both), _TRUSTED_GROWTH * both.scatter.trace()
                    if _has_faint_axis(both, solved):
                        own, may_round, solved = self._moments_of(rows, math.inf), False, None
                        both = seen + own if seen else own
            seen = both
        if seen is None:
            raise ValueError("There are no batches to fit on.")
        self.map_ = self._from_moments(rows, seen, *(solved or self._solved(seen)))

    def _moments_of(self, X: Any, most_exact: float) -> Moments:
        with small_algebra(*X.shape):
            return Moments.of(X, self._workers, self.normalize, most_exact)

    def _share(self) -> float | None:
        """n_components, if it is a share of the variance."""
        given = self.n_components
        return float(given) if isinstance(given, Real) and 0 < float(given) < 1 else None

    def _wanted(self, shape: tuple[int, int]) -> int:
        """How many axes to solve for."""
        if self._centres and shape[0] < 2:
            raise ValueError("PCA needs at least 2 rows, and X has 1 sample.")
        return min(shape) if self.n_components is None or self._share() else self._count(shape, by_rows=True)

    def _kept(self, squares: np.ndarray, axes: np.ndarray, spread: np.ndarray) -> tuple[np.ndarray, ...]:
        """`squares` and `spread` are the sums of squares along each axis and along each column."""
        self._require_spread(spread)
        squares, share = np.maximum(squares, 0), self._share()
        kept = int(np.searchsorted(squares.cumsum(), share * spread.sum())) + 1 if share else None
        return squares[:kept], axes[:, :kept], spread

    def _solved(self, moments: Moments) -> tuple[np.ndarray, ...]:
        count, mean, scatter = moments.count, moments.mean, moments.scatter
        scatter = scatter if self._centres else scatter + count * np.outer(mean, mean)
        with small_algebra(len(mean), len(mean)):
            return self._kept(*spectrum(scatter, self._wanted((count, len(mean)))), scatter.diagonal())

    def _from_moments(self, X: Any, moments: Moments, *solved: np.ndarray) -> Map:
        with small_algebra(len(moments.mean), len(moments.mean)):
            found = self._from_axes(X, moments.count, moments.mean, *solved)
        self._moments = moments
        return found

    def _from_wide(self, X: Any, count: int) -> Map:
        from sklearn.preprocessing import normalize

        exact = count > 0.8 * min(X.shape) or (X.shape[0] <= _MOST_GRAM_ROWS and not is_sparse(X))
        if exact and is_sparse(X):
            self._require_room(*X.shape)
        rows: Any = X.astype(float_type(X.dtype), copy=False) if is_sparse(X) and not exact else as_floats(X)
        rows = normalize(rows) if self.normalize else rows
        mean, sparse = mean_of(rows), is_sparse(rows)
        centre = mean if self._centres else np.zeros_like(mean)
        if sparse:
            spread = np.bincount(rows.indices, np.square(rows.data, dtype=np.float64), len(mean))
            spread = np.maximum(spread - X.shape[0] * centre**2, 0)
        else:
            rows = np.subtract(rows, centre, out=np.empty_like(rows), casting="same_kind") if self._centres else rows
            spread = np.einsum("ij,ij->j", rows, rows, dtype=np.float64)
        self._require_spread(spread)
        if exact:
            values, axes = _exact_svd(rows, count)
        else:
            with sparse_algebra(rows, count):
                values, axes = _leading_svd(rows, centre if sparse and self._centres else None, count, self._seed())
        order = np.argsort(-values, kind="stable")[:count]
        solved = self._kept(values[order].astype(np.float64) ** 2, axes[order].T, spread)
        return self._from_axes(X, X.shape[0], mean, *solved)

    def _require_spread(self, spread: np.ndarray) -> None:
        if not spread.sum() > 0:
            state = "constant" if self._centres else "zero"
            raise ValueError(f"Every column of X is {state}, so {type(self).__name__} has no axes to find.")

    def _from_axes(
        self, X: Any, count: int, mean: np.ndarray, squares: np.ndarray, axes: np.ndarray, spread: np.ndarray
    ) -> Map:
        if self.whiten:
            noise = 1e-7 if float_type(X.dtype) == np.float32 else 1e-13
            if (flat := squares <= noise * (spread @ axes**2) + 1e-15 * squares[0]).any():
                raise ValueError(
                    f"X varies in only {flat.argmax()} directions, as it has constant or dependent columns or few "
                    f"rows, so {len(squares)} components cannot be whitened. Ask for at most {flat.argmax()}."
                )
        self.n_samples_, self.mean_ = count, mean if self._centres else np.zeros_like(mean)
        self.explained_variance_ = squares / (count - self._centres)
        self.explained_variance_ratio_ = squares / spread.sum()
        weights = _with_fixed_signs(axes) / self._scales() if self.whiten else _with_fixed_signs(axes)
        return linear_map(X, weights, self.mean_ if self._centres else None)

    def _scales(self) -> Any:
        return np.sqrt(self.explained_variance_) if self.whiten else np.float32(1)

    @property
    def components_(self) -> np.ndarray:
        """(n_components, dim) orthonormal axes, by falling variance."""
        weights = self.map_.weights  # type: ignore[attr-defined]
        return frozen((weights * self._scales()).astype(weights.dtype) if self.whiten else weights).T

    @property
    def singular_values_(self) -> np.ndarray:
        return np.sqrt(self.explained_variance_ * (self.n_samples_ - self._centres))

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The rows in the original space that these reduced rows stand for."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        if (reduced := np.asarray(X)).shape[-1:] != (self.n_components_,):
            raise ValueError(f"X has shape {reduced.shape}, but reduced rows have {self.n_components_} columns.")
        back = linear_map(np.empty(0, self.map_.dtype), (self.components_.T * self._scales()).T, bias=self.mean_)
        return back.apply(reduced.reshape(-1, self.n_components_), self._workers).reshape(
            *reduced.shape[:-1], len(self.mean_)
        )

    def truncated(self, n_components: int) -> Self:
        """A fitted copy with only the first axes, without fitting again."""
        check_is_fitted(self)
        if whole_number(n_components, "n_components", 1) > self.n_components_:
            raise ValueError(f"n_components={n_components} is more than the {self.n_components_} that were fitted.")
        short = copy.copy(self).set_params(n_components=n_components)
        vars(short).pop("_moments", None)
        short.explained_variance_ = self.explained_variance_[:n_components]
        short.explained_variance_ratio_ = self.explained_variance_ratio_[:n_components]
        parts = self.map_.__getstate__()
        cut = {name: parts[name][..., :n_components].copy() for name in ("weights", "bias")}
        short.map_ = type(self.map_)(**parts | cut)
        return short


class PCA(_Axes):
    """Centre the rows and keep the axes of most variance. It is the best linear map for Euclidean distance.

    Args:
        n_components: How many axes to keep, a share of the variance such as 0.95, or None for all.
        whiten: Whether to scale each output to variance 1.
        random_state: Seeds the solver that wide data needs.
        threads: How many to use; by default, all that this process may.

    Attributes:
        components_, mean_, explained_variance_, explained_variance_ratio_, singular_values_: As in scikit-learn.

    >>> PCA(1).fit_transform([[0, 0], [3, 4], [6, 8]]).round(6).tolist()
    [[-5.0], [0.0], [5.0]]
    """

    _centres = True

    def __init__(
        self, n_components: Any = None, *, whiten: bool = False, random_state: Any = 0, threads: int | None = None
    ) -> None:
        self.n_components, self.whiten, self.random_state, self.threads = n_components, whiten, random_state, threads


class TruncatedSVD(_Axes):
    """Like `PCA` without centring, so that it keeps cosines and dot products. On TF-IDF rows this is LSA.

    Args:
        n_components: How many axes to keep, a share of the sum of squares such as 0.95, or None for all.
        normalize: Whether to fit on unit rows, so that each counts alike, as under the cosine.
        random_state: Seeds the solver that wide data needs.
        threads: How many to use; by default, all that this process may.

    Attributes:
        components_, singular_values_: As in scikit-learn.
        explained_variance_, explained_variance_ratio_: Each output's mean square, and its share of the rows'.
    """

    _centres = False

    def __init__(
        self, n_components: Any = 2, *, normalize: bool = False, random_state: Any = 0, threads: int | None = None
    ) -> None:
        self.n_components, self.normalize = n_components, normalize
        self.random_state, self.threads = random_state, threads
