"""Turns documents' metadata into typed columns, and LangChain's usual filters into an index's.

One key can hold values of different types in different documents, so each type gets a column of its own.
"""

import itertools
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any

import numpy as np

_OPERATORS = {
    "$eq": "in",
    "$in": "in",
    "$ne": "not in",
    "$nin": "not in",
    "$gt": ">",
    "$gte": ">=",
    "$lt": "<",
    "$lte": "<=",
}
_COMPARABLE = {"str": ("str",), "bool": ("bool",), "int": ("int", "float"), "float": ("int", "float")}
_MANY = (list, tuple, set, frozenset, range, np.ndarray)
_MOST_ALTERNATIVES = 4096

Alternatives = list[list[tuple]]  # any of these, each of conditions that all hold


def _kind(value: Any) -> str:
    return "huge" if type(value) is int and abs(value) >= 2**63 else type(value).__name__


def _gather(found: dict[str, list], path: str, value: Any) -> None:
    if (kind := _kind(value)) in _COMPARABLE:
        found.setdefault(f"{kind}:{path}", []).append(value)
    elif kind == "dict":
        for key, inner in value.items():
            _gather(found, f"{path}.{key}", inner)
    elif kind == "list":
        for item in value:
            _gather(found, path, item)


def cells(metadata: dict[str, Any]) -> dict[str, Any]:
    """For each column, a list of the values in parsed JSON. Nested keys, also those in lists, are joined with dots."""
    found: dict[str, list] = {}
    for key, value in metadata.items():
        _gather(found, key, value)
    return found


def _all_of(parts: Iterable[Alternatives]) -> Alternatives:
    joint: Alternatives = [[]]
    for part in parts:
        if len(joint) * len(part) > _MOST_ALTERNATIVES:
            raise ValueError(f"The filter has more than {_MOST_ALTERNATIVES:,} alternatives. Use $in in place of $or.")
        joint = [a + b for a, b in itertools.product(joint, part)]
    return joint


def _test(key: str, operator: str, given: Any, columns: set[str]) -> Alternatives:
    if operator not in _OPERATORS:
        raise ValueError(f"Unknown filter operator {operator!r}. Choose one of: {', '.join(_OPERATORS)}, $and, $or.")
    test, by_column = _OPERATORS[operator], dict[str, list]()
    for value in given if "in" in test and isinstance(given, _MANY) else [given]:
        value = value.item() if isinstance(value, np.generic) else value.value if isinstance(value, Enum) else value
        if _kind(value) not in _COMPARABLE:
            raise TypeError(f"A filter compares text, numbers and booleans, but {key!r} is given {value!r}.")
        for kind in _COMPARABLE[_kind(value)]:
            if f"{kind}:{key}" in columns:
                by_column.setdefault(f"{kind}:{key}", []).append(value)
    conditions = [(column, test, values if "in" in test else values[0]) for column, values in by_column.items()]
    if test == "not in":  # also true of a document that lacks the key
        return _all_of([[condition], [(condition[0], "=", None)]] for condition in conditions)
    return [[condition] for condition in conditions]


def alternatives(filter: Mapping[str, Any], columns: set[str]) -> Alternatives:
    """No alternative means that nothing matches, as for a key that no document has."""
    if not isinstance(filter, Mapping):
        raise TypeError(f'filter must be a dict such as {{"year": {{"$gte": 2020}}}}, not {filter!r}.')
    parts = []
    for key, wanted in filter.items():
        if key in ("$and", "$or"):
            inner = [alternatives(part, columns) for part in wanted]
            parts.append(_all_of(inner) if key == "$and" else [option for part in inner for option in part])
        else:
            tests = wanted if isinstance(wanted, Mapping) and wanted else {"$eq": wanted}
            parts += [_test(key, operator, value, columns) for operator, value in tests.items()]
    return _all_of(parts)


def is_empty(filter: Mapping[str, Any]) -> bool:
    """Whether it matches every document without testing a key, as {"$and": []} does."""
    joins = {"$and": all, "$or": any}
    return all(key in joins and joins[key](map(is_empty, parts)) for key, parts in filter.items())
