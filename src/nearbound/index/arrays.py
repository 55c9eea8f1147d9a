"""Turns the containers that users hold into NumPy arrays, without importing their libraries."""

import contextlib
import struct
import sys
from typing import Any

import numpy as np

from nearbound.stores.sparse import MAX_COLUMNS, SparseValues, SparseVector
from nearbound.transforms.maps.base import is_sparse

MAX_DIMENSIONS = 65_536
MAX_ROWS = 2**31 - 2**16
_USUAL_TYPES = frozenset(map(np.dtype, (np.float32, np.float64)))


def _library(data: Any) -> set[str]:
    return {kind.__module__.partition(".")[0] for kind in type(data).__mro__}


def _from_arrow_lists(column: Any, name: str) -> np.ndarray:
    import pyarrow.compute as pc

    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    _require_even(lengths, name)
    return np.asarray(pc.list_flatten(column)).reshape(len(lengths), lengths[0] if len(lengths) else 0)


def _from_arrow(data: Any, name: str) -> np.ndarray:
    if hasattr(data, "column_names"):
        return _from_columns(
            {title: _from_arrow(data.column(n), name) for n, title in enumerate(data.column_names)}, name
        )
    if hasattr(data.type, "storage_type"):  # a tensor column
        data = data.cast(data.type.storage_type)
    return _from_arrow_lists(data, name) if hasattr(data.type, "value_field") else np.asarray(data)


def _from_columns(columns: dict[Any, Any], name: str) -> np.ndarray:
    """Numeric columns side by side, or one column of vectors."""
    arrays = [_numeric(column, f"Column {title!r} of {name}") for title, column in columns.items()]
    for title, array in zip(columns, arrays, strict=True):
        if array.ndim > 1 and len(arrays) > 1:
            raise ValueError(f"Column {title!r} of {name} holds whole vectors. Pass that column alone.")
    if len(arrays) == 1 and arrays[0].ndim > 1:
        return arrays[0]
    return np.stack(arrays, axis=1) if arrays else np.empty((0, 0))


def _require_even(lengths: np.ndarray, name: str) -> None:
    uneven = np.flatnonzero(lengths != lengths[:1])
    if len(uneven):
        raise ValueError(f"Row {uneven[0]} of {name} has {lengths[uneven[0]]} values, but row 0 has {lengths[0]}.")


def _packed_floats(rows: list) -> np.ndarray:
    """`struct` reads long lists of floats at over twice NumPy's speed."""
    if set(map(type, rows)) == {list} and len(first := rows[0]) >= 16 and type(first[0]) is float:
        layout, array = struct.Struct(f"{len(first)}d"), np.empty((len(rows), len(first)))
        with contextlib.suppress(struct.error, TypeError):  # NumPy then says what is wrong, or copes
            for line, row in zip(array, rows, strict=True):
                layout.pack_into(line.data, 0, *row)
            return array
    return np.asarray(rows)


def _numeric(data: Any, name: str) -> np.ndarray:
    if isinstance(data, np.ndarray) and data.dtype == object:
        data = data.tolist()
    try:
        array = _packed_floats(data) if type(data) is list else np.asarray(data)
    except ValueError:
        _require_even(np.array([np.size(row) for row in data]), name)
        raise
    if isinstance(data, list | tuple) and array.dtype == np.float64 and array.size and array.max() >= 2**63:
        # NumPy rounds a mix of large and small 64-bit hashes to float64, which would make some of them equal.
        given = np.array(data, object)
        if all(isinstance(value, int) and 0 <= value < 2**64 for value in given.flat):
            return given.astype(np.uint64)
    if array.dtype == object:  # None, decimals, or integers past 64 bits
        try:
            array = array.astype(np.float64)
        except (TypeError, ValueError, OverflowError) as error:
            raise TypeError(f"{name} must hold numbers: {error}.") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {'text' if array.dtype.kind in 'US' else array.dtype}.")
    return array


def _from_pandas_column(column: Any) -> np.ndarray:
    if column.hasnans and column.dtype.kind in "biuf":
        return column.to_numpy(np.float64, na_value=np.nan)
    return column.to_numpy()


def _convert(data: Any, name: str) -> np.ndarray:
    library = _library(data)
    if "torch" in library:
        data = data.detach().cpu()
        return (data.float() if data.dtype == sys.modules["torch"].bfloat16 else data).numpy()
    if "polars" in library:
        return _from_arrow(data.to_arrow(), name)
    if "pyarrow" in library and (hasattr(data, "column_names") or hasattr(data, "null_count")):
        return _from_arrow(data, name)
    if "pandas" in library and hasattr(data, "columns"):
        if all(isinstance(kind, np.dtype) and kind.kind in "iuf" for kind in data.dtypes):
            return data.to_numpy()
        return _from_columns(
            {f"{t}" if data.columns.is_unique else n: _from_pandas_column(c) for n, (t, c) in enumerate(data.items())},
            name,
        )
    if "pandas" in library:
        return _from_pandas_column(data)
    if is_sparse_input(data):
        raise TypeError(f"{name} is a sparse matrix, which does not work here. Pass a dense array, as from .toarray().")
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        return np.where(data.mask, np.nan, data.data)
    return data


def as_numbers(data: Any, name: str) -> np.ndarray:
    """Real numbers of any shape. They may share the user's memory."""
    return _numeric(_convert(data, name), name)


def require_shape(shape: tuple[int, ...], name: str, widest: int = MAX_DIMENSIONS) -> None:
    if len(shape) not in (1, 2):
        raise ValueError(f"{name} must be one vector or a matrix with a vector in each row, not shape {shape}.")
    if not shape[-1]:
        raise ValueError(f"{name} must have 1 or more dimensions, but the shape is {shape}.")
    if shape[-1] > widest:
        advice = " Wider vectors must be in a SciPy sparse matrix." * (widest < shape[-1] <= MAX_COLUMNS)
        raise ValueError(f"{name} must have from 1 to {widest:,} dimensions, but the shape is {shape}.{advice}")
    if len(shape) == 2 and shape[0] > MAX_ROWS:
        raise ValueError(f"{name} has {shape[0]:,} rows, and the limit is {MAX_ROWS:,}.")


def as_array(data: Any, name: str, widest: int = MAX_DIMENSIONS) -> np.ndarray:
    """One vector or a matrix of them, in a native numeric type. It may share the user's memory."""
    array = data if type(data) is np.ndarray and data.dtype.kind in "biuf" else as_numbers(data, name)
    require_shape(array.shape, name, widest)
    return _native(array)


def _native(array: np.ndarray) -> np.ndarray:
    if array.dtype.itemsize > 8:
        with np.errstate(over="ignore"):
            return array.astype(np.float64)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def as_matrix(data: Any, name: str) -> np.ndarray:
    return require_matrix(as_array(data, name), name)


def require_matrix(array: Any, name: str) -> Any:
    if array.ndim == 1:
        raise ValueError(
            f"{name} must be a matrix with a vector in each row, but the shape is {array.shape}. "
            "Use [vector] for a single vector, or reshape(-1, 1) for vectors of one dimension."
        )
    return array


def is_sparse_input(data: Any) -> bool:
    """Searches take sparse forms of their own, beside the matrices that maps take too."""
    return isinstance(data, SparseValues | SparseVector) or is_sparse(data)


def _from_rows(starts: np.ndarray, columns: np.ndarray, array: np.ndarray, shape: tuple, name: str) -> SparseValues:
    """Kernels trust these arrays, and SciPy lets anyone write to them, so its flags are not believed."""
    count, dim, lone = starts[-1], shape[-1], len(starts) == 2
    if starts[0] or count > min(len(columns), len(array)) or (count < 0 if lone else (np.diff(starts) < 0).any()):
        raise ValueError(f"{name} is not a well-formed sparse matrix: its indptr does not fit its values.")
    columns, array = columns[:count], _native(_numeric(array[:count], name))
    rising = columns[1:] > columns[:-1]
    if not lone:
        rising[starts[(starts > 0) & (starts < count)] - 1] = True
    is_tidy = np.count_nonzero(rising) == len(rising)
    if count:
        for column in (columns[0], columns[-1]) if lone and is_tidy else (columns.min(), columns.max()):
            if not 0 <= column < dim:
                raise ValueError(f"{name} has a value in column {column}, but only {dim:,} columns.")
    if not is_tidy:
        from scipy.sparse import csr_array

        tidy = csr_array((array, columns, starts), shape=(len(starts) - 1, dim), copy=True)
        tidy.sum_duplicates()
        starts, columns, array = tidy.indptr, tidy.indices, tidy.data
    starts, columns = np.ascontiguousarray(starts, np.int64), np.ascontiguousarray(columns, np.int32)
    return SparseValues(starts, columns, np.ascontiguousarray(array), dim, len(shape)).without_zeros()


def as_vectors(data: Any, name: str) -> Any:
    """Like `as_array`, but sparse input gives `SparseValues`. Dense input may be as wide, to be compared with those."""
    if type(data) is np.ndarray and data.dtype in _USUAL_TYPES and data.ndim in (1, 2) and 0 < data.size < 2**24:
        return data
    if type(data) is np.ndarray or not is_sparse_input(data):
        return as_array(data, name, MAX_COLUMNS)
    if isinstance(data, SparseValues):
        return data
    require_shape(data.shape, name, MAX_COLUMNS)
    if isinstance(data, SparseVector):
        columns, weights = np.asarray(data.columns, np.int64), np.asarray(data.array, np.float64)
        return _from_rows(np.array([0, max(len(columns), len(weights))]), columns, weights, data.shape, name)
    rows = data if data.format == "csr" else (data.tocoo().reshape(1, -1) if data.ndim == 1 else data).tocsr()
    return _from_rows(rows.indptr, rows.indices, rows.data, data.shape, name)


def as_rows(vectors: Any) -> Any:
    """One row for one vector. `SparseValues` count as rows already."""
    return vectors if isinstance(vectors, SparseValues) or vectors.ndim == 2 else vectors[None]
