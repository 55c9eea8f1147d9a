"""`where=` filters: reading them, recognising a repeated one, and finding the rows that they match."""

import contextlib
import math
import pickle
from collections.abc import Hashable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nearbound.index.metadata import as_arrow, is_list

_COMPARISONS = {"<": pc.less, "<=": pc.less_equal, ">": pc.greater, ">=": pc.greater_equal}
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
    if not isinstance(given[1], str) or given[1] not in _COMPARISONS | _MEMBERSHIPS:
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


def _integers(numbers: list, operator: str, kind: pa.DataType) -> tuple[str, pa.Array]:
    """The same test in the column's own type. Arrow would go through floats, which cannot hold every integer."""
    limits = np.iinfo(str(kind))
    if operator not in _COMPARISONS:
        return operator, pa.array([int(n) for n in numbers if limits.min <= n <= limits.max and n == int(n)], kind)
    (number,) = numbers
    if limits.min <= number <= limits.max:
        return operator, pa.array([math.ceil(number) if operator in ("<", ">=") else math.floor(number)], kind)
    always = number > limits.max if operator in ("<", "<=") else number < limits.min
    return ">=" if always else "<", pa.array([limits.min], kind)


def _in_column_terms(operator: str, values: list, kind: pa.DataType) -> tuple[str, pa.Array]:
    if pa.types.is_integer(kind):
        return _integers(list(map(_number, values)), operator, kind)
    if pa.types.is_floating(kind):
        floats = [float(_number(value)) for value in values]
        if operator not in _COMPARISONS:  # Arrow's sets go by bits, so NaN would equal itself and -0 differ from 0
            floats = [n for n in floats if not math.isnan(n)] + [0.0, -0.0] * (0 in floats)
        # 0.1 means the float32 that it was stored as, but 1e300 does not mean infinity.
        given = pa.array(floats, pa.float64())
        rounded = given.cast(kind, safe=False)
        return operator, pc.if_else(pc.is_inf(rounded), given, rounded) if np.isinf(rounded).any() else rounded
    array = as_arrow(values)
    if pa.types.is_large_string(kind) and values and not pa.types.is_string(array.type):
        raise TypeError("put it in quotes")
    if getattr(kind, "tz", None) and pa.types.is_string(array.type):
        with contextlib.suppress(pa.ArrowInvalid):  # text that names no zone is in the column's
            return operator, pc.assume_timezone(array.cast(pa.timestamp(kind.unit)), kind.tz)
    if pa.types.is_boolean(kind) and all(value in (0, 1) for value in values):
        return operator, array.cast(kind)
    return operator, array.cast(kind) if not values or pa.types.is_string(array.type) else array


def _test(cells: pa.ChunkedArray, operator: str, values: tuple) -> np.ndarray:
    """Which cells meet a comparison, or are among the values."""
    if pa.types.is_null(cells.type):
        return np.full(len(cells), None in values)
    operator, wanted = _in_column_terms(operator, [value for value in values if value is not None], cells.type)
    if operator in _COMPARISONS:
        return _true(_COMPARISONS[operator](cells, wanted[0]))
    if len(wanted) > 1 and wanted.type != cells.type:  # a set would round where == tells values apart, or refuses
        converted = wanted.cast(cells.type, safe=False)
        wanted = converted.filter(pc.equal(converted, wanted))
    found = _true(pc.equal(cells, wanted[0]) if len(wanted) == 1 else pc.is_in(cells, value_set=wanted))
    return found | _true(cells.is_null()) if None in values else found


def _true(flags: Any) -> np.ndarray:
    return np.asarray(flags.fill_null(False)) if len(flags) else np.zeros(0, bool)


def _meets(table: pa.Table, condition: Condition) -> np.ndarray:
    name, operator, value = condition
    if name not in table.column_names:
        raise _unknown(f"column {name!r}", table)
    cells, values = table[name], value if isinstance(value, tuple) else (value,)
    if operator in _COMPARISONS and (isinstance(value, tuple) or value is None):
        raise ValueError(f"{name} {operator} needs one value, not {value!r}.")
    try:
        if is_list(cells.type):  # a row matches if any of its items does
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
    found = np.zeros(rows, bool)
    if not isinstance(where, pc.Expression):
        for conditions in key:
            found |= np.logical_and.reduce([np.ones(rows, bool), *(_meets(table, each) for each in conditions)])
        return found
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
