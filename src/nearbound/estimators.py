"""What `KMeans` and the reducers share as scikit-learn estimators."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.utils.validation import validate_data

from nearbound.index.arrays import as_matrix


def as_input(estimator: Any, X: Any, reset: bool) -> Any:
    """X as an array or CSR matrix, with its width and names noted or compared. Its values are not checked."""
    is_plain = type(X) is np.ndarray or (issparse(X) and X.format == "csr")
    # scikit-learn's checks take longer than reducing or labelling a hundred rows.
    if is_plain and X.ndim == 2 and X.dtype.kind in "biuf" and all(X.shape):
        if reset:
            vars(estimator).pop("feature_names_in_", None)
            estimator.n_features_in_ = X.shape[1]
        if X.shape[1] == estimator.n_features_in_ and not hasattr(estimator, "feature_names_in_"):
            return X
    elif type(X).__module__.partition(".")[0] in ("torch", "pyarrow"):
        X = as_matrix(X, "X")
    return validate_data(estimator, X, reset=reset, accept_sparse="csr", ensure_all_finite=False)


@contextmanager
def unchanged_on_failure(estimator: Any) -> Iterator[None]:
    """Checking X already notes its width, so a fit that fails later must take that back."""
    before = dict(vars(estimator))
    try:
        yield
    except BaseException:
        estimator.__dict__ = before
        raise
