"""Ties go to the row stored first, so a row with k earlier copies is never among the k nearest.

No bound can rule such a row out, so without this each copy would need its true distance.
"""

import numpy as np

from nearbound.runtime.threads import run_slices
from nearbound.stores.values import Values

KEPT_COPIES = 128
_FEWEST_ROWS, _LEAST_SHARE = 4096, 1 / 32
_SAMPLED, _SEEN = 256, 3  # rows, and copies of one among them
_BYTES_AT_ONCE = 2**20


def _are_common(values: Values) -> bool:
    sums = np.sort(values[np.random.default_rng(0).choice(len(values), _SAMPLED, replace=False)].checksums())
    return bool((sums[_SEEN - 1 :] == sums[: 1 - _SEEN]).any())


def needed_rows(values: Values) -> np.ndarray | None:
    """A mask without the rows that have `KEPT_COPIES` earlier copies, or None where those are too few to matter."""
    if type(values) is not Values or values.packed or len(values) < _FEWEST_ROWS or not _are_common(values):
        return None
    order = np.argsort(sums := values.checksums(), kind="stable")
    _, starts, sizes = np.unique(sums[order], return_index=True, return_counts=True)
    is_large = sizes > KEPT_COPIES
    rows, firsts = order[is_large.repeat(sizes)], order[starts[is_large]].repeat(sizes[is_large])
    if len(rows) - KEPT_COPIES * is_large.sum() < _LEAST_SHARE * len(values):
        return None

    def compare(part: slice) -> np.ndarray:
        return (values[rows[part]].array == values[firsts[part]].array).all(axis=1)

    same = np.concatenate(run_slices(compare, len(rows), _BYTES_AT_ONCE // values.row_bytes, 1))
    rows, firsts, needed = rows[same], firsts[same], np.ones(len(values), bool)
    needed[rows[KEPT_COPIES:][firsts[KEPT_COPIES:] == firsts[:-KEPT_COPIES]]] = False
    return needed
