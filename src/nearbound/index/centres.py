"""The map from a row to its distances from some centres. Unlike the other maps, it needs the metrics."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nearbound.index.functions import pairwise, search
from nearbound.transforms.maps.base import VALUES_AT_ONCE, Map, as_csr, as_floats, require_finite


@dataclass(frozen=True, eq=False)
class Centres(Map):
    """The distance to each centre or, as booleans, which is the first of the nearest."""

    centres: np.ndarray  # (outputs, inputs)
    metric: str
    output: str  # the name of a float type, or "bool"
    sparse: bool  # the layout that it computes in

    @property
    def shape(self) -> tuple[int, int]:
        return self.centres.shape[1], len(self.centres)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.output)

    def apply(self, rows: Any, threads: int, name: str = "X") -> np.ndarray:
        require_finite(rows, name, threads)
        out = np.zeros((rows.shape[0], len(self.centres)), self.dtype)
        layout, step = as_csr if self.sparse else as_floats, 16 * VALUES_AT_ONCE // max(self.shape[self.sparse :]) + 1
        for start in range(0, len(out), step):
            some, target = layout(rows[start : start + step]), out[start : start + step]
            if self.output == "bool":
                np.put_along_axis(target, search(some, self.centres, 1, self.metric, threads=threads).ids, True, axis=1)
            else:
                target[:] = pairwise(some, self.centres, self.metric, threads=threads)
        return out
