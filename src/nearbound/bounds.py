"""What parts of two vectors prove about their cosine, and how few dimensions a random projection needs."""

import math
from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

__all__ = ["Interval", "Subspace", "jl_dimension", "jl_epsilon", "prefix", "subspace"]

_VALUES_AT_ONCE = 2**16


class Interval(NamedTuple):
    """`lower <= cosine <= upper`, up to float64 rounding. Arrays for rows, and floats for one pair."""

    lower: Any
    upper: Any


class Subspace(NamedTuple):
    """`lower <= cosine <= upper`, up to float64 rounding. Arrays for rows, and floats for one pair."""

    lower: Any  # gamma * smallest
    upper: Any  # gamma * largest
    gamma: Any  # the cosine between the two vectors of part norms
    cosine: Any  # of the whole vectors
    smallest: Any  # t, of the parts' cosines
    largest: Any  # s
    cosines: np.ndarray  # (..., parts); 0 where either part is zero


def _numbers(data: ArrayLike, name: str) -> np.ndarray:
    if hasattr(data, "toarray"):
        raise TypeError(f"{name} is sparse, and the bounds take dense rows. Pass {name}.toarray().")
    array = np.asarray(data)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}.")
    if not (finite := np.isfinite(array)).all():
        place = tuple(np.argwhere(~finite)[0])
        raise ValueError(f"{f'Row {place[0]} of ' if array.ndim == 2 else ''}{name} has {array[place]}.")
    return array


def _paired(a: ArrayLike, b: ArrayLike, names: tuple[str, str]) -> tuple[np.ndarray, np.ndarray, bool]:
    """Two matrices of one shape, and whether they were two single vectors."""
    first, second = _numbers(a, names[0]), _numbers(b, names[1])
    for name, array in zip(names, (first, second), strict=True):
        if array.ndim not in (1, 2) or not array.shape[-1]:
            raise ValueError(f"{name} must be one vector or a matrix with one in each row, not shape {array.shape}.")
    left, right = np.atleast_2d(first, second)
    if left.shape[1] != right.shape[1] or (len(left) != len(right) and 1 not in (len(left), len(right))):
        raise ValueError(
            f"{names[0]} has shape {first.shape} and {names[1]} has {second.shape}. "
            "They are compared row by row, so they need the same shape, or one must be a single vector."
        )
    left, right = np.broadcast_arrays(left, right)
    return left, right, first.ndim == second.ndim == 1


def _directions(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Unit rows and their norms, in float64. Dividing by the peak first keeps every square in range."""
    rows = rows.astype(np.float64)
    peaks = np.abs(rows).max(axis=1)
    rows /= np.where(peaks > 0, peaks, 1)[:, None]
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    rows /= np.where(peaks > 0, lengths, 1)[:, None]
    return rows, peaks * lengths


def _parts(a: np.ndarray, b: np.ndarray, edges: Sequence[int]) -> np.ndarray:
    """(3, rows, parts): each part's cosine, its norm in a, and its norm in b."""
    found, step = np.empty((3, len(a), len(edges) - 1)), max(1, _VALUES_AT_ONCE // a.shape[1])
    for first in range(0, len(a), step):
        rows = slice(first, first + step)
        for part, (start, stop) in enumerate(pairwise(edges)):
            (left, left_norms), (right, right_norms) = (_directions(side[rows, start:stop]) for side in (a, b))
            found[:, rows, part] = np.einsum("ij,ij->i", left, right).clip(-1, 1), left_norms, right_norms
    return found


def _weights(a_norms: np.ndarray, b_norms: np.ndarray) -> np.ndarray:
    """|a_i||b_i| / |a||b|. The whole cosine is the sum of the parts' cosines with these weights."""
    return _directions(a_norms)[0] * _directions(b_norms)[0]


def subspace(a: ArrayLike, b: ArrayLike, split: int | Sequence[int]) -> Subspace:
    """Bound the cosine of each row of `a` and the same row of `b` by the cosines of their parts.

    With s and t the largest and smallest of the parts' cosines, γt ≤ cos(a, b) ≤ γs. A part that is zero in
    either vector adds nothing to the cosine, and is left out of s and t. If all parts are, everything is 0.

    Args:
        a: (n, dim) rows, or one vector, which is compared with every row of the other side.
        b: Likewise.
        split: Where the second part begins, or where each part after the first does, as for `numpy.split`.

    >>> found = subspace([1, 2], [-2, -1], split=1)
    >>> round(found.upper, 6), found.largest
    (-0.8, -1.0)
    """
    left, right, single = _paired(a, b, ("a", "b"))
    cuts, dim = np.atleast_1d(split), left.shape[1]
    if cuts.ndim != 1 or cuts.dtype.kind not in "iu" or any(x >= y for x, y in pairwise([0, *cuts.tolist(), dim])):
        raise ValueError(f"split must be one or more rising whole numbers between 0 and {dim}, not {split!r}.")
    cosines, a_norms, b_norms = _parts(left, right, [0, *cuts.tolist(), dim])
    weights, counted = _weights(a_norms, b_norms), (a_norms > 0) & (b_norms > 0)
    gamma, any_counted = weights.sum(axis=1).clip(0, 1), counted.any(axis=1)
    smallest = np.where(any_counted, cosines.min(axis=1, where=counted, initial=1), 0)
    largest = np.where(any_counted, cosines.max(axis=1, where=counted, initial=-1), 0)
    lower, upper = gamma * smallest, gamma * largest
    fields = lower, upper, gamma, (weights * cosines).sum(axis=1).clip(lower, upper), smallest, largest
    return Subspace._make([*(float(field[0]) for field in fields), cosines[0]] if single else [*fields, cosines])


def prefix(a_head: ArrayLike, b_head: ArrayLike, a_tail_norm: ArrayLike, b_tail_norm: ArrayLike) -> Interval:
    """Bound the whole cosine when only the first dimensions, and the norms of the rest, are known.

    It is (a_head·b_head ± |a_tail||b_tail|) / |a||b|, and tails that are parallel or opposite reach its ends.
    This is the bound by which exact search skips rows.

    Args:
        a_head: (n, m) first dimensions, or one vector's.
        b_head: Likewise.
        a_tail_norm: The Euclidean norm of each row's other dimensions, or one number for all.
        b_tail_norm: Likewise.

    >>> tuple(round(end, 6) for end in prefix([4, 0], [4, 0], 3, 3))
    (0.28, 1.0)
    """
    left, right, single = _paired(a_head, b_head, ("a_head", "b_head"))
    cosines, *heads = _parts(left, right, [0, left.shape[1]])
    norms = []
    for name, given, head in zip(("a_tail_norm", "b_tail_norm"), (a_tail_norm, b_tail_norm), heads, strict=True):
        tail = _numbers(given, name)
        if tail.shape not in ((), (1,), (len(left),)) or (tail < 0).any():
            raise ValueError(f"{name} must be one number, or one for each of the {len(left)} rows, and not negative.")
        norms.append(np.column_stack([head, np.broadcast_to(tail, len(left))]))
    head_weight, doubt = _weights(*norms).T
    known = head_weight * cosines[:, 0]
    ends = (known - doubt).clip(-1, 1), (known + doubt).clip(-1, 1)
    return Interval._make(float(end[0]) if single else end for end in ends)


def _count(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not (isinstance(value, Real) and float(value).is_integer() and float(value) >= least):
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(float(value))


def jl_dimension(n: int, epsilon: float) -> int:
    """Dimensions that are enough for a random projection to keep all squared distances of n points within 1 ± ε.

    It is 4 ln n / (ε²/2 - ε³/3), rounded up: the Johnson-Lindenstrauss lemma as Dasgupta and Gupta state it.

    >>> jl_dimension(1_000_000, 0.5)
    664
    """
    if isinstance(epsilon, Integral) or not isinstance(epsilon, Real) or not 0 < float(epsilon) < 1:
        raise ValueError(f"epsilon must be between 0 and 1, such as 0.1, not {epsilon!r}.")
    needed = 24 * math.log(_count(n, "n", 2)) / (3 - 2 * epsilon) / epsilon / epsilon
    return math.ceil(needed * (1 - 1e-14))  # so that rounding cannot add one to `jl_epsilon`'s own dimension


def jl_epsilon(n: int, dimension: int) -> float:
    """The smallest ε that the lemma promises for n points in this many dimensions; infinite if none below 1.

    >>> round(jl_epsilon(1_000_000, 664), 3)
    0.5
    """
    share = 24 * math.log(_count(n, "n", 2)) / _count(dimension, "dimension", 1)
    if share >= 1:
        return math.inf
    angle = math.asin(math.sqrt(share)) / 3  # 3ε² - 2ε³ = share, solved in a form that does not cancel
    return 2 * math.sin(angle) * math.cos(angle - math.pi / 6)
