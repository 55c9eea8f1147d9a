"""What k-means asks of its data, and the answers for dense rows by true distances alone."""

from functools import cached_property
from typing import Any

import numpy as np
from numba import types

from nearbound.index.vectors import borrowed
from nearbound.methods import batches, small
from nearbound.methods.base import pair_work
from nearbound.methods.kmeans import add_rows
from nearbound.methods.plain import WORK_FOR_A_THREAD, PlainScan
from nearbound.metrics.base import Geometry, Metric
from nearbound.metrics.pairs import LANES, each_vector
from nearbound.runtime.jit import kernel
from nearbound.runtime.lanes import F64, Code, Pointer, Value, Variable, emitted
from nearbound.runtime.progress import reporting
from nearbound.runtime.threads import checkpoint, run_slices
from nearbound.stores.values import Values, widen

VALUES_AT_ONCE = 2**21
_FEW_SUMS, _ROWS_FOR_A_SUM = 128, 32
_CODES_PAY_ABOVE = 4e7  # pairs x dimensions, which true distances take 2 ms for


def codes_pay(shape: tuple[int, int], costs_each: int) -> bool:
    """Whether to encode rows that each need so many costs."""
    return costs_each * shape[0] * (shape[1] + 24) > _CODES_PAY_ABOVE


class Rows:
    """Valid rows. A *cost* is a distance under `metric`, which is what k-means sums: Euclid's is squared.

    Centres are (k, dim) float64 on the host, and a *label* is the number of a row's nearest centre.
    """

    def __init__(self, matrix: Any, metric: Metric, threads: int) -> None:
        self.matrix, self.metric, self.threads = matrix, metric, threads
        self.count, self.dim = matrix.shape
        self.directional = metric.geometry is Geometry.DIRECTIONS

    def subset(self, picks: np.ndarray, costs_each: int) -> "Rows":
        """Some rows, in the form that suits so many costs for each."""
        return type(self)(self.matrix[picks], self.metric, self.threads)

    def take(self, picks: np.ndarray) -> np.ndarray:
        """The picked rows as centres."""
        raise NotImplementedError

    @cached_property
    def norms(self) -> np.ndarray:
        raise NotImplementedError

    def products(self, vector: np.ndarray) -> np.ndarray:
        """Each row's product with one vector."""
        raise NotImplementedError

    def add_to(self, sums: np.ndarray, picks: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        """sums[labels] += weights * rows[picks], with the same result for any number of threads."""
        raise NotImplementedError

    def nearest(self, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's int32 label and its cost. Ties go to the first centre."""
        raise NotImplementedError

    def exact_labels(self, centres: np.ndarray) -> np.ndarray:
        return self.nearest(centres)[0]

    def label(self, centres: np.ndarray) -> np.ndarray:
        """The labels for one round, which may be wrong for a rare row that is all but tied."""
        return self.exact_labels(centres)

    def rough_costs(self, pick: int) -> np.ndarray:
        """Numbers that stay in proportion to the rows' costs from one of them, or above it."""
        return self.nearest(self.take(np.array([pick])))[1]

    def costs_from(self, picks: np.ndarray, ceilings: np.ndarray) -> np.ndarray:
        """(picks, rows) costs. One that is above its row's ceiling may be given as infinite."""
        raise NotImplementedError

    def medians(self, members: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Each column's median over the members."""
        raise NotImplementedError


def column_medians(columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The median of each line of (columns, rows), as if each row were repeated by its positive weight."""
    columns = np.array(columns, np.result_type(columns, np.float32), order="C")  # sorted fastest in this form
    if (weights == weights[0]).all():
        columns.sort(axis=1)
        return columns[:, [(len(weights) - 1) // 2, len(weights) // 2]].mean(axis=1, dtype=np.float64)
    order = columns.argsort(axis=1)
    below = weights[order].cumsum(axis=1)
    half = below[:, -1:] / 2
    middle = np.stack([(below < half).sum(axis=1), (below <= half).sum(axis=1)], axis=1)
    return np.take_along_axis(columns, np.take_along_axis(order, middle, 1), 1).mean(axis=1, dtype=np.float64)


@emitted(types.float64)
def product(code: Code, first: Pointer, second: Pointer, count: Value) -> Value:
    """Of float64 vectors. It is not fused, so every processor agrees."""
    total = Variable(code.constant(0, F64, LANES))

    def add(at: Value, some: Value | None) -> None:
        total.value += (first + at).load(LANES, some) * (second + at).load(LANES, some)

    each_vector(code, count, add)
    return total.value.fold()


@kernel
def _products(rows: Any, widened: Any, vector: Any, out: Any) -> None:
    for row in range(len(out)):
        widen(rows, row, widened)
        out[row] = product(widened, vector, rows.width)


class DenseRows(Rows):
    def __init__(self, matrix: np.ndarray, metric: Metric, threads: int) -> None:
        self.values = borrowed(matrix, metric)
        super().__init__(self.values.array, metric, threads)

    def threads_for(self, pairs: int) -> int:
        """As many threads as this number of true distances keeps busy."""
        return max(1, min(self.threads, int(pairs * pair_work(self.values, self.metric) / WORK_FOR_A_THREAD)))

    def take(self, picks: np.ndarray) -> np.ndarray:
        return self.matrix[picks].astype(np.float64)

    @cached_property
    def norms(self) -> np.ndarray:
        return np.sqrt(self.products(None))

    def products(self, vector: np.ndarray | None) -> np.ndarray:
        """Without a vector, each row's with itself."""
        out = np.empty(self.count)

        def fill(part: slice) -> None:
            widened = np.empty(self.dim + LANES)
            _products(self.values[part].rows(), widened, widened if vector is None else vector, out[part])

        run_slices(fill, self.count, VALUES_AT_ONCE // self.dim, self.threads)
        return out

    def add_to(self, sums: np.ndarray, picks: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        threads, size = self.threads_for(2 * len(picks)), max(_ROWS_FOR_A_SUM * len(sums), len(picks) // 32, 2048)
        if len(sums) > _FEW_SUMS or len(picks) <= size:
            return add_rows(self.values, picks, labels, weights, sums, threads)

        def add(part: slice) -> np.ndarray:
            add_rows(self.values, picks[part], labels[part], weights[part], own := np.zeros_like(sums), 1)
            return own

        # With few sums, each run of rows can have its own. A row that moves is then fetched once, and in order.
        sums += sum(run_slices(add, len(picks), size, threads))

    def nearest(self, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not (found := small.solve(self.matrix, centres, self.metric, 1)):
            with reporting(None):
                found = batches.nearest(PlainScan(Values(centres), self.metric), self.values, 1, self.threads)
        return found[0][:, 0].astype(np.int32), found[1][:, 0]

    def own_costs(self, centres: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Each row's cost from the centre that its label names."""
        return PlainScan(Values(centres), self.metric, labels).pairs(self.values, self.threads)

    def costs_from(self, picks: np.ndarray, ceilings: np.ndarray) -> np.ndarray:
        if (costs := small.solve(self.matrix.take(picks, 0), self.matrix, self.metric)) is not None:
            return costs
        with reporting(None):
            return PlainScan(self.values, self.metric).matrix(self.values[picks], self.threads)

    def medians(self, members: np.ndarray, weights: np.ndarray) -> np.ndarray:
        medians = np.empty(self.dim)
        for first in range(0, self.dim, step := max(1, VALUES_AT_ONCE // 8 // len(members))):
            checkpoint()
            medians[first : first + step] = column_medians(self.matrix[members, first : first + step].T, weights)
        return medians
