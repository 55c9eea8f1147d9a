"""A hash table that numbers columns from 1, so that no array needs to be as wide as the rows.

Each slot is two int32: a column plus one, and its number. An empty slot is all zeros.
"""

from typing import Any

from numba import types

from nearbound.runtime.jit import inner
from nearbound.runtime.lanes import I32, I64, Code, Pointer, Value, Variable, emitted

_GOLDEN = 0x9E3779B9 - 2**32  # spreads a run of columns evenly


def emit_slot(code: Code, slots: Pointer, size: Value, column: Value) -> Value:
    """The slot that holds the column, or the empty one where it belongs."""
    key = column.to(I32) + 1
    slot = Variable(((key * _GOLDEN).to(I64, signed=False) * size) >> 32)

    def holds_another() -> Value:
        held = slots[2 * slot.value]
        return held.apply("umin", held ^ key).differs(0)  # one branch, since a hit and a miss are equally likely

    with code.as_long_as(holds_another, likely=False):
        slot.value = (slot.value + 1).equals(size).choose(0, slot.value + 1)
    return slot.value


@emitted(types.int64)
def slot_of(code: Code, slots: Pointer, size: Value, column: Value) -> Value:
    return emit_slot(code, slots, size, column)


@inner
def number_of(slots: Any, column: int) -> int:
    """0 for a column that is not in the table."""
    return slots[slot_of(slots, len(slots), column), 1]
