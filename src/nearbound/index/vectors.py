"""Checks users' vectors and puts them in the form that a metric stores."""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from nearbound.index.arrays import require_shape
from nearbound.metrics.base import Geometry, Metric
from nearbound.runtime.jit import aligned_zeros
from nearbound.runtime.threads import run_slices
from nearbound.stores.sparse import Densified, SparseValues
from nearbound.stores.values import Values

# TS-SS is a fourth power of the values, and within these it stays inside float64.
LARGEST, SMALLEST = 1e60, 1e-60
STORAGE_TYPES = tuple(map(np.dtype, ("uint8", "int8", "float16", "float32", "float64")))
_VALUES_AT_ONCE = 2**18
_FEW_HALVES = 2**16  # values, which NumPy narrows in less time than a kernel takes to load


def _is_ordinary(matrix: np.ndarray, metric: Metric) -> bool:
    """A quick test of float64 rows: it makes no copy, and does not go row by row where it need not."""
    if not matrix.size or not (matrix.min() >= -LARGEST and matrix.max() <= LARGEST):
        return not matrix.size
    return metric.geometry is not Geometry.DIRECTIONS or np.einsum("ij,ij->i", matrix, matrix).min() > 1e-100


def require_valid(matrix: np.ndarray, name: str, metric: Metric, first_row: int = 0) -> None:
    if matrix.dtype.kind != "f":
        return
    if matrix.dtype == np.float32 and math.isfinite(np.einsum("ij->", matrix)):  # the quickest pass that NumPy has
        return
    if matrix.dtype != np.float64:
        bad = ~np.isfinite(matrix).all(axis=1) if not np.isfinite(matrix).all() else np.empty(0, bool)
    elif _is_ordinary(matrix, metric):
        return
    else:
        peaks = np.abs(matrix).max(axis=1)
        bad = ~(peaks <= LARGEST) | ((peaks < SMALLEST) & (peaks > 0) & (metric.geometry is Geometry.DIRECTIONS))
    if bad.any():
        row = int(bad.argmax())
        column = int(np.abs(matrix[row]).argmax())  # NaN counts as the largest
        raise _invalid(name, first_row + row, column, matrix[row, column], metric)


def _invalid(name: str, row: int, column: int, value: Any, metric: Metric) -> ValueError:
    rule = f"Values must be finite, and at most {LARGEST:g} in size."
    if abs(float(value)) < SMALLEST:
        rule = f"Under {metric.name}, a row that is not zero needs a value of at least {SMALLEST:g}."
    return ValueError(f"Row {row} of {name} has {value} in column {column}. {rule}")


def _require_valid_sparse(rows: SparseValues, name: str, metric: Metric) -> None:
    if rows.dtype.kind != "f" or not len(rows.array):
        return
    least, most = float(rows.array.min()), float(rows.array.max())
    may_be_tiny = rows.dtype == np.float64 and metric.geometry is Geometry.DIRECTIONS and least < SMALLEST
    if least >= -LARGEST and most <= LARGEST and not may_be_tiny:
        return
    sizes, starts = np.abs(rows.array, dtype=np.float64), rows.starts[:-1][np.diff(rows.starts) > 0]
    with np.errstate(invalid="ignore"):
        peaks = np.maximum.reduceat(sizes, starts)
    for start in starts[~(peaks <= LARGEST) | ((peaks < SMALLEST) & may_be_tiny)][:1]:
        place = start + sizes[start : rows.starts[rows.locate(start)[0] + 1]].argmax()
        raise _invalid(name, *rows.locate(place), rows.array[place], metric)


def require_all_valid(matrix: Any, name: str, metric: Metric, threads: int, first_row: int = 0) -> None:
    if isinstance(matrix, SparseValues):
        return _require_valid_sparse(matrix, name, metric)

    if matrix.size <= _VALUES_AT_ONCE or matrix.dtype.kind != "f":
        return require_valid(matrix, name, metric, first_row)

    def check(part: slice) -> None:
        require_valid(matrix[part], name, metric, first_row + part.start)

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


def checked_recall(recall: Any) -> float:
    if type(recall) is float and 0 < recall <= 1:
        return recall
    if isinstance(recall, bool) or not isinstance(recall, Real) or not 0 < float(recall) <= 1:
        raise ValueError(f"recall must be above 0 and at most 1, such as 0.95, not {recall!r}.")
    return float(recall)


def checked_radius(given: Any) -> float:
    if isinstance(given, bool) or not isinstance(given, (float, Real)) or math.isnan(given):
        raise ValueError(f"radius must be a number, not {given!r}.")
    return float(given)


def is_packed(matrix: np.ndarray, metric: Metric) -> bool:
    return metric.name == "jaccard" or (metric.counts_matches and matrix.dtype == bool)


def borrowed(matrix: np.ndarray, metric: Metric, packed: bool | None = None) -> Values:
    """The values, copied only where the layout needs it. Nothing is checked."""
    if is_packed(matrix, metric) if packed is None else packed:
        return Values.of_bits(matrix)
    return Values(np.ascontiguousarray(matrix, np.uint8 if matrix.dtype == bool else None))


def as_sparse(matrix: Any, name: str, metric: Metric, dtype: np.dtype | None = None) -> SparseValues:
    """Checked sparse rows in float32 or float64, from sparse or dense ones. They may share the user's memory."""
    rows = matrix if isinstance(matrix, SparseValues) else SparseValues.of_dense(matrix)
    _require_valid_sparse(rows, name, metric)
    if metric.name == "jaccard":
        return rows.with_array(np.ones(len(rows.array), np.float32))
    if dtype is not None:
        rounded = _rounded(rows.array, dtype, rows.locate)
        return rows.with_array(rounded.astype(np.promote_types(dtype, np.float32))).without_zeros()
    if rows.dtype.kind in "iu" and rows.dtype.itemsize == 8:
        _require_exact_integers(rows.array, rows.locate, name)
    narrow = _holds(np.dtype(np.float32), rows.array[:64]) and _holds(np.dtype(np.float32), rows.array)
    return rows.with_array(rows.array.astype(np.float32 if narrow else np.float64, copy=False))


def as_queries(matrix: Any, stored: Values, metric: Metric, threads: int, name: str = "queries") -> Values:
    """Checked queries, which are sparse if the stored rows are."""
    require_comparable(matrix, stored, metric, name)
    if isinstance(stored, SparseValues):
        return as_sparse(matrix, name, metric)
    require_all_valid(matrix, name, metric, threads)
    if isinstance(matrix, SparseValues):
        return Densified(matrix, stored.packed)
    return borrowed(matrix, metric, stored.packed)


def require_comparable(matrix: Any, stored: Values, metric: Metric, name: str) -> None:
    require_width(matrix, stored.dim, (f"The new {name}" if name == "vectors" else name, "the stored vectors"))
    if stored.packed and metric.name == "hamming" and matrix.dtype != bool:
        values, locate = (matrix.array, matrix.locate) if isinstance(matrix, SparseValues) else (matrix, _place_in(0))
        for place in np.argwhere((values != 0) & (values != 1))[:1]:
            row, column = locate(*place)
            raise ValueError(
                f"Row {row} of {name} has {values[*place]} in column {column}, "
                "but the other vectors are boolean, so only 0 and 1 can be compared with them."
            )


def _place_in(first_row: int) -> Callable[..., tuple[int, int]]:
    """Turns a place in part of a dense matrix into the row and column that an error names."""
    return lambda row, column: (first_row + row, column)


def in_form_of(stored: Values | None, matrix: Any) -> Any:
    """New rows, made sparse or dense as the stored ones are. The first rows of an index keep their form."""
    if isinstance(stored, SparseValues):
        return matrix if isinstance(matrix, SparseValues) else SparseValues.of_dense(matrix)
    if isinstance(matrix, SparseValues):
        return matrix.unpacked() if stored is not None and stored.dim == matrix.dim else matrix
    require_shape(matrix.shape, "vectors")
    return matrix


def _holds(dtype: np.dtype, part: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        return np.can_cast(part.dtype, dtype) or bool((part.astype(dtype) == part).all())


def _narrow_types(matrix: np.ndarray, metric: Metric) -> Iterator[np.dtype]:
    """The types that may hold every value exactly, smallest first. The last is sure to."""
    signatures = metric.counts_matches and matrix.dtype.kind in "iu"
    candidates = STORAGE_TYPES[: 2 if signatures else -1]
    if matrix.dtype.kind == "f" and matrix.size and math.frexp(matrix.item(0))[0] * 2**11 % 1:
        candidates = candidates[3:]  # one value with more than float16's 11 bits settles it, as is usual
    yield from (dtype for dtype in candidates if dtype == matrix.dtype or _holds(dtype, matrix[:8]))
    yield matrix.dtype if signatures else STORAGE_TYPES[-1]


class _TooNarrow(Exception):
    """Ends a copy into a type that turns out not to hold some value."""


def _narrowed(rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if np.can_cast(rows.dtype, dtype):
        return rows
    if dtype == np.float16 and rows.size > _FEW_HALVES:
        from nearbound.stores.halves import as_halves

        if (halves := as_halves(_narrowed(rows, np.dtype(np.float32)).astype(np.float32, copy=False))) is None:
            raise _TooNarrow
        return halves
    with np.errstate(all="ignore"):
        if ((narrow := rows.astype(dtype)) != rows).any():
            raise _TooNarrow
    return narrow


def storage_type(dtype: Any) -> np.dtype:
    choices = ", ".join(map(str, STORAGE_TYPES))
    try:
        chosen = np.dtype(dtype)
    except TypeError:
        chosen = None
    if chosen is None or chosen not in STORAGE_TYPES:
        raise ValueError(f"Unknown dtype {dtype!r}. Choose one of: {choices}.")
    return chosen


def owned(
    matrix: Any, metric: Metric, dtype: np.dtype | None, packed: bool, threads: int, first_row: int = 0
) -> Values:
    """A checked copy that holds the values exactly, unless `dtype` rounds them."""
    if isinstance(matrix, SparseValues):
        return SparseValues.stacked([as_sparse(matrix, "vectors", metric, dtype)])
    if packed:
        require_all_valid(matrix, "vectors", metric, threads, first_row)
        return Values.of_bits(matrix)

    def fill(copy: np.ndarray, part: slice) -> None:
        rows, first = matrix[part], first_row + part.start
        require_valid(rows, "vectors", metric, first)
        if dtype is None and rows.dtype.kind in "iu" and rows.itemsize == 8 and copy.dtype.kind == "f":
            _require_exact_integers(rows, _place_in(first))
        copy[part] = _narrowed(rows, copy.dtype) if dtype is None else _rounded(rows, dtype, _place_in(first))

    for kind in _narrow_types(matrix, metric) if dtype is None else (dtype,):
        try:
            _each_part(partial(fill, copy := aligned_zeros(matrix.shape, kind)), matrix, threads)
            break
        except _TooNarrow:
            del copy
    return Values(copy)


def joined(parts: list[tuple[Any, np.ndarray]], metric: Metric, threads: int) -> Values:
    """The chosen rows of each part, one after another, in a type that holds them all."""
    like, dtype = parts[0][0], np.result_type(*(values.array for values, _ in parts))
    if isinstance(like, SparseValues):
        return SparseValues.stacked([values if len(rows) == len(values) else values[rows] for values, rows in parts])
    if dtype not in STORAGE_TYPES and not metric.counts_matches:
        dtype = np.dtype(np.float16)  # holds both kinds of byte
    copy, first = aligned_zeros((sum(len(rows) for _, rows in parts), like.array.shape[1]), dtype), 0
    if copy.size <= _VALUES_AT_ONCE and all(len(rows) == len(values) and not values.damage for values, rows in parts):
        return Values(np.concatenate([values.array for values, _ in parts], out=copy), like.dim, like.packed)
    for values, rows in parts:
        _take(values, rows, copy[first : first + len(rows)], threads)
        first += len(rows)
    return Values(copy, like.dim, like.packed)


def _take(values: Values, rows: np.ndarray, out: np.ndarray, threads: int) -> None:
    def take(part: slice) -> None:
        values.require_intact(rows[part])
        if out.dtype == values.array.dtype:
            values.array.take(rows[part], 0, out[part], "clip")  # any other mode goes through a buffer
        else:
            out[part] = values.array[rows[part]]

    run_slices(take, len(rows), _VALUES_AT_ONCE // out.shape[1], threads)


def _require_exact_integers(rows: np.ndarray, locate: Callable, name: str = "vectors") -> None:
    for place in np.argwhere(np.abs(rows.astype(np.float64)) >= 2**53)[:1]:
        row, column = locate(*place)
        raise ValueError(
            f"Row {row} of {name} has {rows[*place]} in column {column}, and integers from 2**53 up "
            'cannot all be stored exactly. Subtract an offset, or pass dtype="float64" to round them.'
        )


def _rounded(rows: np.ndarray, dtype: np.dtype, locate: Callable) -> np.ndarray:
    with np.errstate(over="ignore"):
        rounded = rows.astype(dtype) if dtype.kind == "f" else np.rint(rows.astype(np.float64))
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    outside = np.argwhere((rounded < limits.min) | (rounded > limits.max))
    if len(outside):
        row, column = locate(*outside[0])
        raise ValueError(
            f"Row {row} of vectors has {rows[*outside[0]]} in column {column}, which does not fit "
            f"dtype={dtype}. Leave dtype out to keep the values exactly."
        )
    return rounded
