"""`where=` filters: reading them, recognising a repeated one, and finding the rows that they match."""

import contextlib
import math
import pickle
from collections.abc import Hashable, Mapping
from decimal import Decimal
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nearbound.index.metadata import as_arrow

_COMPARISONS = {"<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}  # in NumPy and in Arrow
_MEMBERSHIPS = {"=": True, "==": True, "in": True, "!=": False, "not in": False}
_SHAPES = 'a dict, a list of (column, operator, value) such as [("year", ">=", 2020)], or a PyArrow expression'

Condition = tuple[str, str, Any]


def _frozen_value(value: Any) -> Any:
    if isinstance(value, str | int | float):
        return value
    if hasattr(value, "to_pylist") or hasattr(value, "as_py"):
        value = value.to_pylist() if hasattr(value, "to_pylist") else value.as_py()
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "mM":
        value = value.tolist()
    if isinstance(value, Mapping):
        raise TypeError(f"A filter's value cannot be a dict such as {value!r}. where must be {_SHAPES}.")
    many = hasattr(value, "__iter__") and not isinstance(value, str | bytes)
    return tuple(map(_frozen_value, value)) if many else value


def _condition(given: Any) -> Condition:
    if not (isinstance(given, tuple | list) and len(given) == 3 and isinstance(given[0], str)):
        raise TypeError(f"where must be {_SHAPES}, but holds {given!r}.")
    if not isinstance(given[1], str) or (given[1] not in _COMPARISONS and given[1] not in _MEMBERSHIPS):
        raise ValueError(f"Unknown operator {given[1]!r}. Choose one of: {', '.join([*_MEMBERSHIPS, *_COMPARISONS])}.")
    return given[0], given[1], _frozen_value(given[2])


def filter_key(where: Any) -> Hashable:
    """Equal for equal filters. Except for an expression, it lists alternatives, each of conditions that all hold."""
    if type(where) is dict or isinstance(where, Mapping):
        return (tuple([(name, "in", _frozen_value(value)) for name, value in where.items()]),)
    if isinstance(where, pc.Expression):
        try:
            return pickle.dumps(where)  # never loaded; its text would leave out the middle of a long list
        except pa.ArrowException:
            return object()  # as for a field given by position: equal to no other, so evaluated each time
    if not isinstance(where, list | tuple):
        raise TypeError(f"where must be {_SHAPES}, not {where!r}.")
    if where and isinstance(where[0], str):
        return ((_condition(where),),)
    nested = all(isinstance(part, list | tuple) and not (part and isinstance(part[0], str)) for part in where)
    return tuple(tuple(map(_condition, part)) for part in (where if where and nested else [where]))


def _number(value: Any) -> Any:
    """Text is read as a number, so that "2020" works from a command line."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return int(value)
        return float(value)
    if not isinstance(value, int | float | Decimal):
        raise TypeError("give a number")
    return value


def _bound(number: Any, operator: str, dtype: np.dtype) -> Any:
    """What NumPy compares a column with exactly. Arrow would go through floats, which cannot hold every integer."""
    if dtype.kind == "f":  # 0.1 means the float32 that it was stored as, but 1e300 does not mean infinity
        with np.errstate(over="ignore"):
            rounded = dtype.type(float(number))
        return np.float64(number) if math.isinf(rounded) else rounded
    if not (isinstance(number, int) or math.isfinite(number)):
        return float(number)
    if operator not in _COMPARISONS:
        return int(number) if number == int(number) else math.nan
    return math.ceil(number) if operator in ("<", ">=") else math.floor(number)


def _compared(cells: Any, operator: str, number: Any) -> np.ndarray:
    """A numeric column against one number."""
    if cells.null_count:
        return _compared(cells.fill_null(0), operator, number) & _true(cells.is_valid())
    compare = getattr(np, _COMPARISONS.get(operator, "equal"))
    arrays = [chunk.to_numpy() for chunk in getattr(cells, "chunks", [cells])]
    masks = [compare(array, _bound(number, operator, array.dtype)) for array in arrays]
    return masks[0] if len(masks) == 1 else np.concatenate([np.zeros(0, bool), *masks])


def _in_column_terms(values: list, kind: pa.DataType) -> pa.Array:
    if pa.types.is_integer(kind):
        limits, numbers = np.iinfo(str(kind)), map(_number, values)
        return pa.array([int(n) for n in numbers if limits.min <= n <= limits.max and n == int(n)], kind)
    if pa.types.is_floating(kind):  # Arrow's sets go by bits, so NaN would equal itself and -0 differ from 0
        dtype = np.dtype(kind.to_pandas_dtype())
        floats = [float(_bound(_number(value), "in", dtype)) for value in values]
        return pa.array([n for n in floats if not math.isnan(n)] + [0.0, -0.0] * (0 in floats), pa.float64())
    array = as_arrow(values)
    is_text = pa.types.is_large_string(array.type) or pa.types.is_string(array.type)
    if pa.types.is_large_string(kind) and values and not is_text:
        raise TypeError("put it in quotes")
    if getattr(kind, "tz", None) and is_text:
        with contextlib.suppress(pa.ArrowInvalid):  # text that names no zone is in the column's
            return pc.assume_timezone(array.cast(pa.timestamp(kind.unit)), kind.tz)
    is_flags = pa.types.is_boolean(kind) and all(value in (0, 1) for value in values)
    return array.cast(kind) if (is_flags or is_text or not values) and array.type != kind else array


def _test(cells: pa.ChunkedArray, operator: str, values: tuple) -> np.ndarray:
    """Which cells meet a comparison, or are among the values."""
    kind = cells.type
    if len(values) == 1 and values[0] is not None and (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        return _compared(cells, operator, _number(values[0]))
    if pa.types.is_null(kind):
        return np.full(len(cells), None in values)
    wanted = _in_column_terms([value for value in values if value is not None], kind)
    if operator in _COMPARISONS:
        return _true(getattr(pc, _COMPARISONS[operator])(cells, wanted[0]))
    if len(wanted) > 1 and wanted.type != cells.type:  # a set would round where == tells values apart, or refuses
        converted = wanted.cast(cells.type, safe=False)
        wanted = converted.filter(pc.equal(converted, wanted))
    found = _true(pc.equal(cells, wanted[0]) if len(wanted) == 1 else pc.is_in(cells, value_set=wanted))
    return found | _true(cells.is_null()) if None in values else found


def _true(flags: Any) -> np.ndarray:
    return np.asarray(flags.fill_null(False) if flags.null_count else flags) if len(flags) else np.zeros(0, bool)


def _meets(table: pa.Table, condition: Condition) -> np.ndarray:
    name, operator, value = condition
    if name not in table.column_names:
        raise _unknown(f"column {name!r}", table)
    cells, values = table[name], value if isinstance(value, tuple) else (value,)
    if operator in _COMPARISONS and (isinstance(value, tuple) or value is None):
        raise ValueError(f"{name} {operator} needs one value, not {value!r}.")
    try:
        if pa.types.is_large_list(cells.type):  # a row matches if any of its items does
            whole, found = cells.combine_chunks(), _true(cells.is_null()) & (None in values)
            found[np.asarray(pc.list_parent_indices(whole))[_test(whole.flatten(), operator, values)]] = True
        else:
            found = _test(cells, operator, values)
    except (pa.ArrowException, ArithmeticError, TypeError, ValueError) as error:
        raise ValueError(
            f"Column {name!r} holds {cells.type}, which cannot be compared with {value!r}: {error}"
        ) from None
    return found if _MEMBERSHIPS.get(operator, True) else ~found & _true(cells.is_valid())


def _unknown(what: str, table: pa.Table) -> ValueError:
    known = f"The columns are: {', '.join(table.column_names)}." if table.column_names else "The index has no metadata."
    return ValueError(f"The filter names an unknown {what}. {known}")


def matches(table: pa.Table | None, rows: int, where: Any, key: Any) -> np.ndarray:
    """A mask over the rows. A null matches nothing but None."""
    table = pa.table({}) if table is None else table
    if not isinstance(where, pc.Expression):
        found: Any = None
        for conditions in key:
            masks = [_meets(table, condition) for condition in conditions]
            mask = reduce(np.logical_and, masks) if masks else np.ones(rows, bool)
            found = mask if found is None else found | mask
        return found
    found = np.zeros(rows, bool)
    numbered = (table if table.num_columns else pa.table({"\0": pa.nulls(rows)})).append_column(
        "\0row", [np.arange(rows)]
    )
    try:
        found[np.asarray(numbered.filter(where)["\0row"])] = True
    except pa.ArrowException as error:
        if "No match for FieldRef" in str(error):
            raise _unknown(f"column in {where}", table) from None
        raise ValueError(f"Cannot evaluate the filter {where}: {error}") from None
    return found
