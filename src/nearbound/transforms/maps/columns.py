"""Keeps some of the columns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import types

from nearbound.runtime.jit import frozen, kernel
from nearbound.runtime.lanes import Code, Pointer, Value, Variable, emitted
from nearbound.runtime.threads import run_slices
from nearbound.transforms.maps.base import VALUES_AT_ONCE, Map, is_sparse, require_finite

_LANES = 16


@emitted(types.boolean)
def _emit_picking(code: Code, rows: Pointer, picks: Pointer, out: Pointer) -> Value:
    width, zeros = rows.shape[1], Variable(code.constant(0, rows.element, _LANES))
    with code.loop(0, rows.shape[0]) as row:
        own = Variable(code.constant(0, rows.element, _LANES))
        for start, stop, some in ((0, width & -_LANES, None), (width & -_LANES, width, width & _LANES - 1)):
            with code.loop(start, stop, _LANES) as at:
                own.value += (rows.row(row) + at).load(_LANES, some) * 0
        zeros.value += own.value
        with code.loop(0, picks.shape[0]) as n:
            out.row(row)[n] = rows.row(row)[picks[n]]
    return zeros.value.fold().equals(0)


@kernel
def _pick(rows: Any, picks: Any, out: Any) -> bool:
    """Returns whether every value is finite, also those that are not picked."""
    return _emit_picking(rows, picks, out)


@dataclass(frozen=True, eq=False)
class Columns(Map):
    """row[picks], in the row's own type. Sparse rows stay sparse."""

    picks: np.ndarray  # (outputs,) int64, rising
    inputs: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.inputs, len(self.picks)

    @property
    def dtype(self) -> None:
        return None

    def apply(self, rows: Any, threads: int, name: str = "X") -> Any:
        leading = self.picks[-1] == len(self.picks) - 1
        if is_sparse(rows):
            require_finite(rows, name)
            return rows[:, : len(self.picks)] if leading else rows[:, self.picks]
        out = np.empty((len(rows), len(self.picks)), rows.dtype)

        def fill(part: slice) -> bool:
            if rows.dtype in (np.float32, np.float64) and rows.flags.c_contiguous:  # in one pass
                return _pick(frozen(rows[part]), frozen(self.picks), out[part])
            out[part] = rows[part, : len(self.picks)] if leading else rows[part].take(self.picks, axis=1)
            return bool(np.isfinite(rows[part]).all())

        if not all(run_slices(fill, len(rows), VALUES_AT_ONCE // 4 // self.inputs, threads, "Reducing")):
            require_finite(rows, name)
        return out
