"""Checks users' vectors and puts them in the form that a metric stores."""

import operator
from typing import Any

import numpy as np

from nearbound.metrics.base import Geometry, Metric
from nearbound.runtime.jit import aligned_zeros
from nearbound.runtime.threads import run_slices
from nearbound.stores.values import Values

# TS-SS is a fourth power of the values, and within these it stays inside float64.
LARGEST, SMALLEST = 1e60, 1e-60
STORAGE_TYPES = tuple(map(np.dtype, ("uint8", "int8", "float16", "float32", "float64")))
_VALUES_AT_ONCE = 2**18


def require_valid(matrix: np.ndarray, name: str, metric: Metric, first_row: int = 0) -> None:
    if matrix.dtype.kind != "f":
        return
    if matrix.dtype != np.float64:
        bad = ~np.isfinite(matrix).all(axis=1) if not np.isfinite(matrix).all() else np.empty(0, bool)
    else:
        peaks = np.abs(matrix).max(axis=1)
        bad = ~(peaks <= LARGEST) | ((peaks < SMALLEST) & (peaks > 0) & (metric.geometry is Geometry.DIRECTIONS))
    if bad.any():
        row = int(bad.argmax())
        column = int(np.abs(matrix[row]).argmax())  # NaN counts as the largest
        value = matrix[row, column]
        rule = f"Values must be finite, and at most {LARGEST:g} in size."
        if abs(float(value)) < SMALLEST:
            rule = f"Under {metric.name}, a row that is not zero needs a value of at least {SMALLEST:g}."
        raise ValueError(f"Row {first_row + row} of {name} has {value} in column {column}. {rule}")


def require_all_valid(matrix: np.ndarray, name: str, metric: Metric, threads: int) -> None:
    def check(part: slice) -> None:
        require_valid(matrix[part], name, metric, part.start)

    _each_part(check, matrix, threads if matrix.size > 4 * _VALUES_AT_ONCE else 1)


def _each_part(job: Any, matrix: np.ndarray, threads: int) -> None:
    size = _VALUES_AT_ONCE // matrix.shape[1]
    try:
        run_slices(job, len(matrix), size, threads)
    except ValueError:
        run_slices(job, len(matrix), size, 1)  # names the first bad row, whichever a thread met first
        raise


def require_width(queries: np.ndarray, dim: int, names: tuple[str, str] = ("queries", "the stored vectors")) -> None:
    if queries.shape[-1] != dim:
        raise ValueError(
            f"{names[0]} have {queries.shape[-1]} dimensions but {names[1]} have {dim}. "
            "Embed both with the same model, and apply the same transform to both."
        )


def whole_number(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return operator.index(value)


def is_packed(matrix: np.ndarray, metric: Metric) -> bool:
    return metric.name == "jaccard" or (metric.counts_matches and matrix.dtype == bool)


def borrowed(matrix: np.ndarray, metric: Metric, packed: bool | None = None) -> Values:
    """The values, copied only where the layout needs it. Nothing is checked."""
    if is_packed(matrix, metric) if packed is None else packed:
        return Values.of_bits(matrix)
    return Values(np.ascontiguousarray(matrix, np.uint8 if matrix.dtype == bool else None))


def as_queries(matrix: np.ndarray, stored: Values, metric: Metric, threads: int, name: str = "queries") -> Values:
    require_comparable(matrix, stored, metric, name)
    require_all_valid(matrix, name, metric, threads)
    return borrowed(matrix, metric, stored.packed)


def require_comparable(matrix: np.ndarray, stored: Values, metric: Metric, name: str) -> None:
    require_width(matrix, stored.dim, (f"The new {name}" if name == "vectors" else name, "the stored vectors"))
    if stored.packed and metric.name == "hamming" and matrix.dtype != bool:
        other = np.argwhere((matrix != 0) & (matrix != 1))
        if len(other):
            row, column = other[0]
            raise ValueError(
                f"Row {row} of {name} has {matrix[row, column]} in column {column}, "
                "but the other vectors are boolean, so only 0 and 1 can be compared with them."
            )


def _holds(dtype: np.dtype, part: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        return np.can_cast(part.dtype, dtype) or bool((part.astype(dtype) == part).all())


def narrowest_type(matrix: np.ndarray, metric: Metric) -> np.dtype:
    """The smallest type that holds every value exactly."""
    step = _VALUES_AT_ONCE // matrix.shape[1]
    signatures = metric.counts_matches and matrix.dtype.kind in "iu"
    for dtype in STORAGE_TYPES[: 2 if signatures else -1]:
        parts = (matrix[start : start + step] for start in range(0, len(matrix), step))
        if _holds(dtype, matrix[:8]) and all(_holds(dtype, part) for part in parts):
            return dtype
    return matrix.dtype if signatures else STORAGE_TYPES[-1]


def storage_type(dtype: Any) -> np.dtype:
    choices = ", ".join(map(str, STORAGE_TYPES))
    try:
        chosen = np.dtype(dtype)
    except TypeError:
        chosen = None
    if chosen is None or chosen not in STORAGE_TYPES:
        raise ValueError(f"Unknown dtype {dtype!r}. Choose one of: {choices}.")
    return chosen


def owned(matrix: np.ndarray, metric: Metric, dtype: np.dtype | None, packed: bool, threads: int) -> Values:
    """A checked copy that holds the values exactly, unless `dtype` rounds them."""
    if packed:
        require_all_valid(matrix, "vectors", metric, threads)
        return Values.of_bits(matrix)
    copy = aligned_zeros(matrix.shape, narrowest_type(matrix, metric) if dtype is None else dtype)

    def fill(part: slice) -> None:
        rows = matrix[part]
        require_valid(rows, "vectors", metric, part.start)
        if dtype is None and rows.dtype.kind in "iu" and rows.itemsize == 8 and copy.dtype.kind == "f":
            _require_exact_integers(rows, part.start)
        copy[part] = rows if dtype is None else _rounded(rows, dtype, part.start)

    _each_part(fill, matrix, threads)
    return Values(copy)


def joined(parts: list[tuple[Values, np.ndarray]], metric: Metric) -> Values:
    """The chosen rows of each part, one after another, in a type that holds them all."""
    like, dtype = parts[0][0], np.result_type(*(values.array for values, _ in parts))
    if dtype not in STORAGE_TYPES and not metric.counts_matches:
        dtype = np.dtype(np.float16)  # holds both kinds of byte
    copy, first = aligned_zeros((sum(len(rows) for _, rows in parts), like.array.shape[1]), dtype), 0
    for values, rows in parts:
        for start in range(0, len(rows), step := 16 * _VALUES_AT_ONCE // copy.shape[1]):
            some = rows[start : start + step]
            copy[first : first + len(some)] = values[
                slice(start, start + step) if len(rows) == len(values) else some
            ].array
            first += len(some)
    return Values(copy, like.dim, like.packed)


def _require_exact_integers(rows: np.ndarray, first_row: int) -> None:
    for row, column in np.argwhere(np.abs(rows.astype(np.float64)) >= 2**53)[:1]:
        raise ValueError(
            f"Row {first_row + row} of vectors has {rows[row, column]} in column {column}, and integers from 2**53 up "
            'cannot all be stored exactly. Subtract an offset, or pass dtype="float64" to round them.'
        )


def _rounded(rows: np.ndarray, dtype: np.dtype, first_row: int) -> np.ndarray:
    with np.errstate(over="ignore"):
        rounded = rows.astype(dtype) if dtype.kind == "f" else np.rint(rows.astype(np.float64))
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    outside = np.argwhere((rounded < limits.min) | (rounded > limits.max))
    if len(outside):
        row, column = outside[0]
        raise ValueError(
            f"Row {first_row + row} of vectors has {rows[row, column]} in column {column}, which does not fit "
            f"dtype={dtype}. Leave dtype out to keep the values exactly."
        )
    return rounded
