"""Random projections, and the signs of random projections."""

import math
from typing import Any

import numpy as np

from nearbound.bounds import jl_dimension
from nearbound.index.vectors import whole_number
from nearbound.reduce.base import Unlearned, linear_map, small_algebra
from nearbound.runtime.jit import frozen
from nearbound.transforms.maps.affine import Activated
from nearbound.transforms.maps.base import Map, float_type, is_sparse, require_finite
from nearbound.transforms.maps.moments import mean_of
from nearbound.transforms.maps.signs import Signs
from nearbound.transforms.maps.sparse import Scattered

_MOST_BITS_TRIED = 8192


class _RandomProjection(Unlearned):
    eps: float

    def _outputs(self, X: Any) -> int:
        if self.n_components != "auto":
            return self._count(X.shape)
        if (needed := jl_dimension(max(2, X.shape[0]), self.eps)) > X.shape[1]:
            raise ValueError(
                f"The Johnson-Lindenstrauss lemma asks for {needed:,} dimensions for {X.shape[0]:,} rows at "
                f"eps={self.eps}, which is more than the data's {X.shape[1]:,}. Raise eps, or give n_components."
            )
        return needed

    @property
    def components_(self) -> Any:
        """The (n_components, dim) matrix. It is sparse if it has zeros and was fitted on sparse rows."""
        found: Any = self.map_
        if isinstance(found, Scattered):
            from scipy.sparse import csr_array

            return csr_array((found.weights, found.targets, found.firsts), found.shape, copy=True).T
        return frozen(found.weights).T


class GaussianRandomProjection(_RandomProjection):
    """Multiply by a matrix of normal values, which keeps Euclidean distances on average whatever the data.

    Args:
        n_components: The output's width, or "auto" for what the Johnson-Lindenstrauss lemma asks.
        eps: The distortion of squared distances that "auto" allows.
        random_state: Seeds the matrix.
        threads: How many to use; by default, all that this process may.
    """

    def __init__(
        self, n_components: Any = "auto", *, eps: float = 0.1, random_state: Any = 0, threads: int | None = None
    ) -> None:
        self.n_components, self.eps, self.random_state, self.threads = n_components, eps, random_state, threads

    def _fit(self, X: Any, y: Any) -> Map:
        shape = X.shape[1], self._outputs(X)
        self._require_room(*shape)
        weights = np.random.default_rng(self._seed()).standard_normal(shape, np.float32)
        weights /= math.sqrt(shape[1])
        return linear_map(X, weights)


class SparseRandomProjection(_RandomProjection):
    """The very sparse projection of Li, Hastie and Church (2006): few weights are ±1, scaled, and the others 0.

    Args:
        n_components: The output's width, or "auto" for what the Johnson-Lindenstrauss lemma asks.
        density: The share of weights that are not zero; "auto" is 1 / sqrt(dim).
        eps: The distortion of squared distances that "auto" allows.
        random_state: Seeds the matrix.
        threads: How many to use; by default, all that this process may.
    """

    def __init__(
        self,
        n_components: Any = "auto",
        *,
        density: Any = "auto",
        eps: float = 0.1,
        random_state: Any = 0,
        threads: int | None = None,
    ) -> None:
        self.n_components, self.density, self.eps = n_components, density, eps
        self.random_state, self.threads = random_state, threads

    def _fit(self, X: Any, y: Any) -> Map:
        inputs, outputs, random = X.shape[1], self._outputs(X), np.random.default_rng(self._seed())
        density = inputs**-0.5 if self.density == "auto" else self.density
        if not isinstance(density, int | float | np.floating) or not 0 < density <= 1:
            raise ValueError(f'density must be "auto", or above 0 and at most 1, not {self.density!r}.')
        self._require_room(inputs, math.ceil(2 * outputs * density) if is_sparse(X) else outputs)
        # The gaps between non-zeros are geometric, so the zeros are never drawn.
        expected = inputs * outputs * density
        places = random.geometric(density, int(expected + 8 * math.sqrt(expected) + 16)).cumsum() - 1
        places = places[: np.searchsorted(places, inputs * outputs)]
        size = (density * outputs) ** -0.5
        values = np.array([-size, size], float_type(X.dtype))[random.integers(0, 2, len(places), np.uint8)]
        if is_sparse(X) and density < 0.1:
            firsts = np.searchsorted(places, np.arange(inputs + 1) * outputs)
            return Scattered(firsts, (places % outputs).astype(np.int32), values, outputs)
        weights = np.zeros((inputs, outputs), values.dtype)
        weights.ravel()[places] = values
        return linear_map(X, weights)


class SignRandomProjection(SparseRandomProjection):
    """Achlioptas's projection (2003): weights are +1, 0 and -1, scaled, with odds 1:4:1. Density 1 gives ±1 only.

    Unlike a very sparse projection it keeps the lemma's promise for any rows. The arguments are that one's.
    """

    def __init__(
        self,
        n_components: Any = "auto",
        *,
        density: Any = 1 / 3,
        eps: float = 0.1,
        random_state: Any = 0,
        threads: int | None = None,
    ) -> None:
        super().__init__(n_components, density=density, eps=eps, random_state=random_state, threads=threads)


def _orthonormal(columns: np.ndarray) -> np.ndarray:
    """The Q of a QR factoring. Through the Cholesky factor it is several times quicker, and exact enough for bits."""
    return columns @ np.linalg.inv(np.linalg.cholesky(columns.T @ columns + 1e-10 * np.eye(columns.shape[1]))).T


class HyperplaneBits(Unlearned):
    """One bit for each random hyperplane: the row's side of it. Two rows differ in about angle / π of their bits.

    For dense rows the planes are orthogonal, `dim` at a time, which estimates angles better than independent ones.

    Args:
        n_components: How many bits. There may be more than the data has columns.
        center: Whether the planes pass through the mean row, not the origin. That suits Euclidean distance.
        random_state: Seeds the planes.
        threads: How many to use; by default, all that this process may.
    """

    def __init__(
        self, n_components: int = 256, *, center: bool = False, random_state: Any = 0, threads: int | None = None
    ) -> None:
        self.n_components, self.center, self.random_state, self.threads = n_components, center, random_state, threads

    def _fit(self, X: Any, y: Any) -> Map:
        inputs, bits = X.shape[1], whole_number(self.n_components, "n_components", 1)
        self._require_room(inputs, bits)
        centre = np.zeros(inputs)
        if self.center:
            with np.errstate(all="ignore"):
                centre = mean_of(X, self._workers)
            if not np.isfinite(centre).all():
                require_finite(X, "X")
        normals = np.random.default_rng(self._seed()).standard_normal((inputs, bits), np.float32)
        if is_sparse(X):
            return Activated(linear_map(X, normals, centre if self.center else None), "positive")
        groups = np.split(normals.astype(np.float64), range(inputs, bits, inputs), axis=1)
        with small_algebra(bits, inputs):
            return Signs.of(np.hstack([_orthonormal(group) for group in groups]), centre)

    def _most_components(self, X: Any) -> int:
        return min(_MOST_BITS_TRIED, 8 * X.shape[1])

    def _bytes_each(self, dtype: np.dtype) -> float:
        return 1 / 8

    def _gives_floats(self) -> bool:
        return False
