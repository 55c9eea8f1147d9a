"""Reads `--where` tests, and turns them into the library's filters."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from nearbound.files.choice import named
from nearbound.files.source import is_text, listing

_QUOTED = r""""[^"]*"|'[^']*'"""
_NAME = rf"""\s*({_QUOTED}|[^<>=!"'\s][^<>=!"]*?)"""
_VALUE = rf"""{_QUOTED}|[^<>=!,"'\s][^<>=,]*?"""  # a bare comma may mean a list, or a decimal mark
_ITEM = rf"""{_QUOTED}|[^<>=,"'\s()\[\]](?:[^<>=,]*[^<>=,\s])?"""
_COMPARISON = re.compile(rf"{_NAME}\s*(<=|>=|==|!=|<|>|=)\s*({_VALUE})\s*")
_MEMBERSHIP = re.compile(rf"{_NAME}\s+(not in|in)\s+((?:{_ITEM})(?:\s*,\s*(?:{_ITEM}))*)\s*", re.IGNORECASE)
_EMPTINESS = re.compile(rf"{_NAME}\s+is (not )?empty\s*", re.IGNORECASE)


class Condition(NamedTuple):
    column: str
    operator: str
    value: str | list[str] | None
    quoted: bool = False


def _bare(text: str) -> str:
    return text[1:-1] if text[0] in "\"'" else text


def parse(test: str) -> Condition:
    if match := _COMPARISON.fullmatch(test):
        return Condition(_bare(match[1]), match[2], _bare(match[3]), quoted=_bare(match[3]) != match[3])
    if match := _EMPTINESS.fullmatch(test):
        return Condition(_bare(match[1]), "!=" if match[2] else "=", None)
    if (match := _MEMBERSHIP.fullmatch(test)) and not re.search(r"\s(and|or)\s", match[1], re.IGNORECASE):
        return Condition(_bare(match[1]), match[2].lower(), list(map(_bare, re.findall(_ITEM, match[3]))))
    raise ValueError(
        f"cannot read --where {test!r}. Write one test, in quotes so that the shell leaves > and < alone: "
        "'year>=2020', 'lang!=en', 'lang in ko,ja' or 'note is empty'. Repeat --where for more. "
        """A value with a comma, <, > or = needs quotes of its own: 'name="Korea, Rep."'."""
    )


def column_name(schema: pa.Schema, name: str, option: str, hint: bool = False) -> str:
    """The `hint` is for commands that have --metadata."""
    if (position := named(schema.names, name)) is None:
        known = f"The metadata columns are: {listing(schema.names, 20)}" if schema.names else "There is no metadata"
        raise ValueError(
            f"{option} names {name!r}, which is not metadata. {known}."
            + " When a table is read, --metadata keeps a column out of the vector." * hint
        )
    return schema.names[position]


def labels(metadata: pa.Table | None, name: str) -> pa.ChunkedArray:
    """The column that --labels names."""
    table = pa.table({}) if metadata is None else metadata
    return table[column_name(table.schema, name, "--labels")]


def as_filter(conditions: Sequence[Condition], schema: pa.Schema, hint: bool = False) -> list[tuple] | None:
    tests = []
    for column, operator, value, quoted in conditions:
        name = column_name(schema, column, "--where", hint)
        # As text, "999" comes after "2020", and 01/02/2024 before 31/12/1999.
        if operator[0] in "<>" and is_text(schema.field(name).type) and not quoted:
            raise ValueError(
                f"the column {name!r} holds text, not only numbers or dates such as 2020-01-31, so {operator} would "
                f"""compare it letter by letter. If that is meant, quote the value: '{name}{operator}"{value}"'."""
            )
        tests.append((name, operator, value))
    return tests or None
