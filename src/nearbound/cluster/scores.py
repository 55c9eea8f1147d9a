"""How well clusters agree with known classes."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def _counts(classes: ArrayLike, clusters: ArrayLike) -> Any:
    """The sparse (classes, clusters) table of row counts."""
    from sklearn.metrics.cluster import contingency_matrix

    classes, clusters = np.asarray(classes), np.asarray(clusters)
    if classes.ndim != 1 or classes.shape != clusters.shape or not len(classes):
        raise ValueError(
            f"classes and clusters need one label for each row, but their shapes are {classes.shape} and "
            f"{clusters.shape}."
        )
    for name, labels in (("classes", classes), ("clusters", clusters)):
        if len(missing := np.flatnonzero((labels != labels) | (labels == None))):  # noqa: E711
            raise ValueError(f"Row {missing[0]} of {name} has no label. Leave such rows out of both.")
    return contingency_matrix(classes, clusters, sparse=True)


def purity(classes: ArrayLike, clusters: ArrayLike, *, weighted: bool = True) -> float:
    """The share of rows that belong to their cluster's commonest class.

    With `weighted=False` it is the plain mean of the clusters' own shares, which tiny clusters inflate.

    >>> purity(["a", "a", "b", "b"], [0, 0, 0, 1])
    0.75
    """
    counts = _counts(classes, clusters)
    commonest, sizes = counts.max(axis=0).toarray().ravel(), np.asarray(counts.sum(axis=0)).ravel()
    return float(commonest.sum() / sizes.sum() if weighted else (commonest / sizes).mean())


def _entropy(counts: Any) -> float:
    shares = np.sort(np.asarray(counts), axis=None) / counts.sum()  # in order, so that equal groupings give 1 exactly
    return float(-(shares * np.log(shares)).sum())


def nmi(classes: ArrayLike, clusters: ArrayLike) -> float:
    """Mutual information over the mean of the two entropies: 1 for the same grouping, and near 0 for unrelated ones.

    >>> nmi(["a", "a", "b", "b"], [1, 1, 0, 0])
    1.0
    """
    counts = _counts(classes, clusters)
    joint, *sides = (_entropy(part) for part in (counts.data, counts.sum(axis=0), counts.sum(axis=1)))
    return min(max(2 - 2 * joint / sum(sides), 0.0), 1.0) if sum(sides) else 1.0
