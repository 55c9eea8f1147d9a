"""Reducers that hash: they take matrices of any width, or sets of tokens with no vocabulary."""

from typing import Any

import numpy as np

from nearbound.index.vectors import whole_number
from nearbound.reduce.base import Unlearned, linear_map
from nearbound.transforms.maps.base import Map, float_type, is_sparse
from nearbound.transforms.maps.sets import Bloom, Buckets, Signatures, buckets_and_signs
from nearbound.transforms.maps.sparse import Scattered
from nearbound.transforms.maps.tokens import as_token_rows, holds_tokens

_MOST_OUTPUTS = 2**30
_MOST_DENSE_WEIGHTS = 2**24


class _Hashing(Unlearned):
    def _rows(self, X: Any, reset: bool) -> Any:
        tokens = holds_tokens(X)
        if reset and tokens:
            for name in ("n_features_in_", "feature_names_in_"):
                self.__dict__.pop(name, None)
        elif reset or hasattr(self, "n_features_in_"):
            if tokens:
                raise TypeError(f"This {type(self).__name__} was fitted on a matrix, so it cannot take tokens.")
            return super()._rows(X, reset)
        return as_token_rows(X, "X")

    def _settings(self) -> tuple[int | None, int, int]:
        if (count := whole_number(self.n_components, "n_components", 1)) > _MOST_OUTPUTS:
            raise ValueError(f"n_components must be at most {_MOST_OUTPUTS:,}, not {count:,}.")
        return getattr(self, "n_features_in_", None), count, self._seed()


class MinHash(_Hashing):
    """A signature of uint32 values for each set. Two agree in a share of places that estimates the sets' Jaccard.

    A set is a row's non-zero columns, or a collection of tokens. Empty sets all get the same signature.

    Args:
        n_components: The signature's length. The estimate's standard error is under 0.5 / sqrt(n_components).
        random_state: Seeds the hashes.
        threads: How many to use; by default, all that this process may.

    >>> a, b = MinHash(1024).fit_transform([{"a", "b", "c"}, {"b", "c", "d"}])
    >>> round(float((a == b).mean()), 1)
    0.5
    """

    def __init__(self, n_components: int = 128, *, random_state: Any = 0, threads: int | None = None) -> None:
        self.n_components, self.random_state, self.threads = n_components, random_state, threads

    def _fit(self, X: Any, y: Any) -> Map:
        return Signatures(*self._settings(), even=True)

    def _bytes_each(self, dtype: np.dtype) -> float:
        return 4

    def _gives_floats(self) -> bool:
        return False


class BloomFilter(_Hashing):
    """A Bloom filter for each set: every member sets a few bits, so a subset's bits are a subset of the bits.

    A set is a row's non-zero columns, or a collection of tokens.

    Args:
        n_components: How many bits. Give several for each member of a typical set.
        n_hashes: The bits that one member sets.
        random_state: Seeds the hashes.
        threads: How many to use; by default, all that this process may.
    """

    def __init__(
        self, n_components: int = 1024, *, n_hashes: int = 2, random_state: Any = 0, threads: int | None = None
    ) -> None:
        self.n_components, self.n_hashes = n_components, n_hashes
        self.random_state, self.threads = random_state, threads

    def _fit(self, X: Any, y: Any) -> Map:
        return Bloom(*self._settings(), whole_number(self.n_hashes, "n_hashes", 1))

    def _bytes_each(self, dtype: np.dtype) -> float:
        return 1 / 8

    def _gives_floats(self) -> bool:
        return False


class HashingTrick(_Hashing):
    """Add each column's value, or each token's count, to the bucket that it hashes to (Weinberger et al., 2009).

    The output is dense if it was fitted on dense rows, and otherwise sparse.

    Args:
        n_components: How many buckets.
        signed: Whether half of the columns count negatively, so that collisions cancel and products stay unbiased.
        random_state: Seeds the hashes.
        threads: How many to use; by default, all that this process may.
    """

    def __init__(
        self, n_components: int = 1024, *, signed: bool = True, random_state: Any = 0, threads: int | None = None
    ) -> None:
        self.n_components, self.signed, self.random_state, self.threads = n_components, signed, random_state, threads

    def _fit(self, X: Any, y: Any) -> Map:
        (inputs, count, seed), signed = self._settings(), bool(self.signed)
        if inputs is None:
            return Buckets(None, count, seed, signed, "float32")
        self._count(X.shape)
        if is_sparse(X):
            return Buckets(inputs, count, seed, signed, float_type(X.dtype).name)
        buckets, signs = buckets_and_signs(np.arange(inputs), count, seed, signed)
        if inputs * count > _MOST_DENSE_WEIGHTS:
            return Scattered(np.arange(inputs + 1), buckets.astype(np.int32), signs.astype(float_type(X.dtype)), count)
        weights = np.zeros((inputs, count), np.int8)
        weights[np.arange(inputs), buckets] = signs
        return linear_map(X, weights)
