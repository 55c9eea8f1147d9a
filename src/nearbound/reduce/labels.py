"""Checks the labels that supervised reducers and the scoring take."""

from typing import Any, NamedTuple

import numpy as np


class Labels(NamedTuple):
    values: np.ndarray  # (n,) places in `classes`, or float64 amounts
    classes: np.ndarray | None  # None for amounts


def _is_missing(label: Any) -> bool:
    try:
        return label is None or bool(label != label)
    except TypeError:  # pandas.NA
        return True


def as_labels(y: Any, count: int, user: str, classes: bool = False) -> Labels:
    """Unless `classes` insists, numbers are amounts if some are fractions, or if over 20 differ and few repeat."""
    if y is None:
        raise ValueError(f"{user} requires y to be passed, but the target y is None. Give it a label for each row.")
    labels = np.asarray(y)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.shape != (count,):
        raise ValueError(
            f"There are {count:,} rows, and each needs one label, but the labels' shape is {labels.shape}."
        )
    if labels.dtype.kind in "US" and isinstance(y, list | tuple):
        labels = np.array(y, object).ravel()  # NumPy would turn a NaN among texts into the text "nan"
    if labels.dtype.kind in "fO":
        missing = ~np.isfinite(labels) if labels.dtype.kind == "f" else np.fromiter(map(_is_missing, labels), bool)
        if missing.any():
            raise ValueError(
                f"The label of row {missing.argmax()} is missing ({labels[missing.argmax()]}), "
                f"with {missing.sum():,} missing in all. Fill them in, or leave those rows out."
            )
    if labels.dtype.kind not in "biufU":
        labels = np.array(labels.tolist())
        labels = labels if labels.dtype.kind in "biuf" else labels.astype(str)
    names, places = np.unique(labels, return_inverse=True)
    fractions = labels.dtype.kind == "f" and bool((names != np.rint(names)).any())
    if classes and fractions:
        raise ValueError(f"{user} needs classes, but the labels are continuous amounts, such as {names[-1]}.")
    if fractions or (not classes and labels.dtype.kind in "iuf" and len(names) > max(20, count // 4)):
        return Labels(labels.astype(np.float64), None)
    return Labels(places, names)


def as_target(y: Any, count: int, user: str, classes: bool = False) -> Labels:
    """Labels that something can be learned from."""
    labels = as_labels(y, count, user, classes)
    if (labels.values == labels.values[0]).all():
        raise ValueError(f"{user} needs labels that differ, but all {count:,} rows are of one class.")
    return labels
