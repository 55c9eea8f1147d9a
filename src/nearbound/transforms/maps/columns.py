"""Keeps some of the columns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nearbound.runtime.threads import run_slices
from nearbound.transforms.maps.base import VALUES_AT_ONCE, Map, is_sparse, require_finite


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
            out[part] = rows[part, : len(self.picks)] if leading else rows[part].take(self.picks, axis=1)
            return bool(np.isfinite(rows[part]).all())

        if not all(run_slices(fill, len(rows), VALUES_AT_ONCE // 4 // self.inputs, threads, "Reducing")):
            require_finite(rows, name)
        return out
