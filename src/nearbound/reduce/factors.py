"""Non-negative parts and topics. scikit-learn fits them. Its transforms are slow or depend on the batch."""

from typing import Any

import numpy as np

from nearbound.reduce.base import Transformer, linear_map, sparse_algebra
from nearbound.runtime.jit import frozen
from nearbound.transforms.maps.base import Map, float_type, require_non_negative
from nearbound.transforms.maps.parts import Mixture, Topics


class _NonNegative(Transformer):
    def _amounts(self, X: Any) -> Any:
        require_non_negative(X, "X")
        if not X.max() > 0:
            raise ValueError(f"Every value of X is zero, so {type(self).__name__} has nothing to find.")
        return X.astype(float_type(X.dtype), copy=False)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        return tags


class NMF(_NonNegative):
    """Describe each non-negative row as a sum of non-negative parts, and give the amount of each.

    Args:
        n_components: How many parts to find.
        max_iter: The most rounds of fitting.
        random_state: Seeds the first guess.
        threads: How many to transform with; by default, all that this process may.

    Attributes:
        components_: (n_components, dim) parts.
    """

    def __init__(
        self, n_components: int = 10, *, max_iter: int = 200, random_state: Any = 0, threads: int | None = None
    ) -> None:
        self.n_components, self.max_iter = n_components, max_iter
        self.random_state, self.threads = random_state, threads

    def _fit(self, X: Any, y: Any) -> Map:
        from sklearn.decomposition import non_negative_factorization  # the class would also measure its error

        rows, count = self._amounts(X), self._count(X.shape, by_rows=True)
        with sparse_algebra(X, count):
            _, parts, self.n_iter_ = non_negative_factorization(
                rows, n_components=count, max_iter=self.max_iter, random_state=self._seed()
            )
        parts = parts.astype(np.float64)
        return Mixture(linear_map(X, parts.T), parts @ parts.T)

    def _most_components(self, X: Any) -> int:
        return min(X.shape)

    @property
    def components_(self) -> np.ndarray:
        return frozen(self.map_.products.weights).T  # type: ignore[attr-defined]


class LDA(_NonNegative):
    """Latent Dirichlet allocation: each row of word counts becomes its shares of some topics, which sum to 1.

    Args:
        n_components: How many topics to find.
        max_iter: Passes over the rows.
        random_state: Seeds the first guess.
        threads: How many to transform with; by default, all that this process may.

    Attributes:
        components_: (n_components, dim): how often each topic is expected to have produced each word.
    """

    def __init__(
        self, n_components: int = 10, *, max_iter: int = 10, random_state: Any = 0, threads: int | None = None
    ) -> None:
        self.n_components, self.max_iter = n_components, max_iter
        self.random_state, self.threads = random_state, threads

    def _fit(self, X: Any, y: Any) -> Map:
        from sklearn.decomposition import LatentDirichletAllocation

        rows, count = self._amounts(X), self._count(X.shape)
        model = LatentDirichletAllocation(count, max_iter=self.max_iter, random_state=self._seed()).fit(rows)
        self.components_, self.n_iter_ = model.components_, model.n_iter_
        return Topics(np.ascontiguousarray(model.exp_dirichlet_component_.T, rows.dtype), model.doc_topic_prior_)
