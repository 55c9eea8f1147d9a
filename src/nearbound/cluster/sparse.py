"""Sparse rows against dense centres.

A mean has most columns, so the centres' inverted lists are full: they are one table, with a line for each column. A
row adds up the lines of its own columns, and the metric turns those sums and the norms into distances. The few rows
for which that loses too many digits go to the exact sparse search.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numba import types
from scipy.sparse import csr_array

from nearbound.cluster.rows import VALUES_AT_ONCE, Rows, column_medians
from nearbound.index.arrays import as_vectors
from nearbound.index.functions import search
from nearbound.index.vectors import require_all_valid
from nearbound.metrics import find_metric
from nearbound.metrics.base import Geometry, Metric
from nearbound.metrics.pairs import LANES
from nearbound.metrics.panels import transposed
from nearbound.runtime.jit import aligned_zeros, frozen, kernel
from nearbound.runtime.lanes import F64, I64, Code, Pointer, Value, Variable, emitted
from nearbound.runtime.progress import reporting
from nearbound.runtime.threads import checkpoint, run_jobs, run_slices

MOST_CENTRE_VALUES = 2**28  # a fit holds them four times over, at 8 bytes each
_POWERS = {"cosine": 0, "manhattan": 1, "sqeuclidean": 2, "ts-ss": 4}  # of the rows' scale, in a cost
_WORK_IN_A_JOB = 2**20  # stored values, times vectors of centres
_AHEAD = 64  # values whose lines are being fetched


def narrowed(matrix: csr_array, start: np.ndarray | None, k: int) -> tuple[csr_array, Any, np.ndarray | None]:
    """The rows and first centres without the columns that are zero in all, as most hashed ones are, and those kept."""
    if k * matrix.shape[1] > MOST_CENTRE_VALUES:
        raise ValueError(
            f"{k:,} dense centres of {matrix.shape[1]:,} columns are past the limit of {MOST_CENTRE_VALUES:,} values. "
            "Ask for fewer clusters, or drop rare columns."
        )
    is_used: Any = np.zeros(matrix.shape[1], bool) if start is None else start.any(axis=0)
    is_used[matrix.indices] = True
    if not 0 < len(used := np.flatnonzero(is_used)) < 0.9 * len(is_used):
        return matrix, start, None
    return matrix[:, used], None if start is None else start[:, used], used


class Lines(NamedTuple):
    starts: np.ndarray  # int64
    columns: np.ndarray  # int32
    values: np.ndarray  # float32 or float64

    @classmethod
    def of(cls, matrix: Any) -> "Lines":
        starts, columns = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False)
        return cls(frozen(starts), frozen(columns), frozen(matrix.data))


class Table(NamedTuple):
    lines: np.ndarray  # (columns, centres padded to whole vectors) float32 or float64
    sizes: np.ndarray  # (padded centres,) float64: squared norms, or for Manhattan the sums of magnitudes
    power: int  # which names the metric


class _Sums(NamedTuple):
    """Stands in for `Pairs`, where the sums over the dimensions are known already."""

    product: Value
    sizes: list[Value]
    gap: Value

    def products(self) -> list[Value]:
        return [self.product, *self.sizes]

    def total(self, term: Callable) -> Value:
        return self.gap


@emitted()
def _measure_row(code: Code, rows: Any, row: Value, table: Any, out: Pointer) -> None:
    places, last = table.sizes.shape[0], rows.columns.shape[0] - 1
    size = Variable(code.constant(0, F64))  # summed on the way, so that `predict` needs no pass for the norms
    for is_manhattan in (False, True):
        with code.when(table.power.equals(1) if is_manhattan else table.power.differs(1)):
            done = code.constant(0)
            for vectors in (3, 2, 1):
                stop = done + (places - done) // (vectors * LANES) * (vectors * LANES)
                with code.loop(done, stop, vectors * LANES) as first:
                    sums = [Variable(code.constant(0, F64, LANES)) for _ in range(vectors)]
                    size.value = code.constant(0, F64)
                    with code.loop(rows.starts[row], rows.starts[row + 1]) as at:
                        line, coming = (table.lines.row(rows.columns[n]) for n in (at, (at + _AHEAD).at_most(last)))
                        value = rows.values[at].to(F64)
                        size.value += abs(value) if is_manhattan else value * value
                        for n, total in enumerate(sums):
                            (coming + first + n * LANES).prefetch()
                            centres = (line + first + n * LANES).load(LANES).to(F64)
                            # Under Manhattan, half of what the value takes off the sum of both sizes.
                            shared = (abs(centres) + abs(value) - abs(centres - value)) * 0.5
                            total.value += shared if is_manhattan else centres * value
                    for n, total in enumerate(sums):
                        (out + first + n * LANES).store(total.value)
                done = stop
    for name, power in _POWERS.items():
        with code.when(table.power.equals(power)), code.loop(0, places, LANES) as first:
            product, sizes = (out + first).load(LANES), [size.value.spread(LANES), (table.sizes + first).load(LANES)]
            known: Any = _Sums(product, sizes, (sizes[0] + sizes[1] - product * 2).at_least(0))
            (out + first.to(I64)).store(find_metric(name).emit(known))


@emitted(types.Tuple((types.int64, types.float64, types.float64)))
def _two_least(code: Code, line: Pointer, count: Value) -> tuple[Value, Value, Value]:
    """The first place of the least cost, that cost, and the second least."""
    least, second = (Variable(code.constant(np.inf, F64, LANES)) for _ in range(2))
    places = Variable(code.counting(I64, LANES))
    with code.loop(0, count, LANES) as at:
        own = code.counting(I64, LANES) + at
        costs = (own < count).choose((line + at).load(LANES), np.inf)
        second.value = second.value.at_most(least.value.at_least(costs))
        places.value, least.value = (costs < least.value).choose(own, places.value), least.value.at_most(costs)
    lowest = least.value.fold(Value.at_most)
    best = least.value.equals(lowest).choose(places.value, count - 1).fold(Value.at_most)
    return best, lowest, places.value.equals(best).choose(second.value, least.value).fold(Value.at_most)


@kernel
def _measure(rows: Any, start: int, stop: int, table: Any, line: Any, labels: Any, out: Any) -> None:
    """With `labels`, out[0] and out[1] get each row's two least costs. Without, out[centre] gets every cost."""
    k = line.shape[0] - LANES
    for row in range(start, stop):
        _measure_row(rows, row, table, line)
        if len(labels):
            labels[row], out[0, row], out[1, row] = _two_least(line, k)
        else:
            for centre in range(k):
                out[centre, row] = line[centre]


@emitted()
def _emit_transpose(code: Code, centres: Pointer, start: Value, stop: Value, table: Any, sizes: Pointer) -> None:
    """The table's padding repeats the last centre."""
    with code.loop(start, stop, LANES) as at, code.loop(0, centres.shape[0], LANES) as first:
        lines = [centres.row((first + n).at_most(centres.shape[0] - 1)) for n in range(LANES)]
        total = (sizes + first).load(LANES)
        for n, column in enumerate(transposed([(line + at).load(LANES, stop - at) for line in lines])):
            total += table.power.equals(1).choose(abs(column), column * column)
            with code.when(at + n < stop, likely=True):
                (table.lines.row(at + n) + first).store(column.to(table.lines.element))
        (sizes + first).store(total)


@kernel
def _transpose(centres: Any, start: int, stop: int, table: Any, sizes: Any) -> None:
    _emit_transpose(centres, start, stop, table, sizes)


@kernel
def _add_rows(rows: Any, picks: Any, labels: Any, weights: Any, sums: Any) -> None:
    for n in range(len(picks)):
        total, weight = sums[labels[n]], weights[n]
        for at in range(np.uint64(rows.starts[picks[n]]), np.uint64(rows.starts[picks[n] + 1])):
            total[np.uint32(rows.columns[at])] += weight * rows.values[at]


def _written_out(lines: Lines, picks: np.ndarray, dim: int) -> np.ndarray:
    dense = np.zeros((len(picks), dim))
    _add_rows(lines, picks, np.arange(len(picks), dtype=np.int32), np.ones(len(picks)), dense)
    return dense


@kernel
def _sizes(rows: Any, squared: bool, out: Any) -> None:
    for row in range(len(out)):
        total = 0.0
        for at in range(np.uint64(rows.starts[row]), np.uint64(rows.starts[row + 1])):
            value = np.float64(rows.values[at])
            total += value * value if squared else abs(value)
        out[row] = total


@kernel
def _is_tidy(rows: Any, last_seen: Any) -> bool:
    """Whether the matrix is well formed, with ordinary values and no column twice in a row."""
    (starts, columns, values), is_fine = rows, True
    if starts[0] != 0 or not starts[-1] == len(columns) == len(values):
        return False
    for at in range(len(values)):
        is_fine &= (abs(values[at]) > 1e-37) & (abs(values[at]) < 1e37) & (np.uint32(columns[at]) < len(last_seen))
    for row in range(len(starts) - 1):
        if not (is_fine and starts[row] <= starts[row + 1] <= len(columns)):
            return False
        for at in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            is_fine &= last_seen[np.uint32(columns[at])] != row + 1
            last_seen[np.uint32(columns[at])] = row + 1
    return is_fine


def checked(matrix: Any, metric: Metric, threads: int) -> csr_array:
    """Valid rows as `SparseRows` takes them. Sorting columns, as `as_vectors` does, takes as long as several rounds."""
    is_usual = matrix.shape[1] <= matrix.data.size and matrix.dtype in ("f4", "f8") and matrix.indices.dtype == np.int32
    if is_usual and _is_tidy(Lines.of(matrix), np.zeros(matrix.shape[1], np.int32)):
        return matrix
    require_all_valid(values := as_vectors(matrix, "X"), "X", metric, threads)
    return values.to_scipy().astype(np.float32 if values.dtype == np.float32 else np.float64, copy=False)


class SparseRows(Rows):
    """A CSR matrix of floats, without repeated columns in a row."""

    def __init__(self, matrix: csr_array, metric: Metric, threads: int) -> None:
        super().__init__(matrix, metric, threads)
        self._lines, self._squared = Lines.of(matrix), metric.geometry is not Geometry.GAP_SUM
        self._power, self._table = _POWERS[metric.name], np.empty((0, 0))

    @cached_property
    def _scales(self) -> Any:
        """What a cost's rounding error is relative to."""
        return self.norms**self._power if self._power else 1.0

    @cached_property
    def _fits_float32(self) -> bool:
        return self.norms.max() < 1e20 and self.norms.min(where=self.norms > 0, initial=1) > 1e-20

    def take(self, picks: np.ndarray) -> np.ndarray:
        return _written_out(self._lines, picks, self.dim)

    @cached_property
    def norms(self) -> np.ndarray:
        """Under Manhattan, in its own measure."""
        _sizes(self._lines, self._squared, sizes := np.empty(self.count))
        return np.sqrt(sizes) if self._squared else sizes

    def products(self, vector: np.ndarray) -> np.ndarray:
        return self.matrix @ vector

    def _rows_in_a_job(self, centres: int) -> int:
        return _WORK_IN_A_JOB // (-(-centres // LANES) * (self.matrix.nnz // self.count + 8))

    def add_to(self, sums: np.ndarray, picks: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        step = 8 * max(1, self._rows_in_a_job(1))
        if 256 * len(picks) <= step:
            return _add_rows(self._lines, picks, labels, weights, sums)
        threads = self.threads

        def add(part: int) -> None:
            own = np.flatnonzero(labels % threads == part)
            own = own[np.argsort(labels[own].astype(np.uint16), kind="stable")]  # so that a sum stays in cache
            for first in range(0, len(own), step):
                checkpoint()
                some = own[first : first + step]
                _add_rows(self._lines, picks[some], labels[some], weights[some], sums)

        run_jobs(add, threads, threads)

    def _measure(self, lines: Lines, centres: np.ndarray, labels: np.ndarray, out: np.ndarray, dtype: type) -> None:
        k, dim = centres.shape
        if self._table.shape != (shape := (dim, k + -k % LANES)) or self._table.dtype != dtype:
            self._table = aligned_zeros(shape, dtype)
        table = Table(self._table, np.zeros(shape[1]), self._power)

        def transpose(part: slice) -> np.ndarray:
            _transpose(frozen(centres), part.start, part.stop, table, sizes := np.zeros(shape[1]))
            return sizes

        def measure(part: slice) -> None:
            _measure(lines, part.start, part.stop, table, np.empty(k + LANES), labels, out)

        table.sizes[:] = sum(run_slices(transpose, dim, max(64, VALUES_AT_ONCE // 16 // k), self.threads))
        most = self._rows_in_a_job(k)
        run_slices(measure, self.count, min(most, max(most // 8, -(-self.count // self.threads))), self.threads)

    def _nearest(self, centres: np.ndarray, exact: bool) -> tuple[np.ndarray, np.ndarray]:
        labels, (least, second) = np.empty(self.count, np.int32), (out := np.empty((2, self.count)))
        rough = not exact and self._fits_float32  # half the table is half the wait for memory
        self._measure(self._lines, centres, labels, out, np.float32 if rough else np.float64)
        doubted = second < (1e-3 if rough else 1e-9) * self._scales
        if exact:
            doubted |= (least < 1e-6 * self._scales) | (second <= least * (1 + 1e-6))
        if len(rows := np.flatnonzero(doubted)):
            with reporting(None):
                found = search(self.matrix[rows], centres, 1, self.metric.name, threads=self.threads)
            labels[rows], least[rows] = found.ids[:, 0], found.distances[:, 0]
        return labels, least

    def label(self, centres: np.ndarray) -> np.ndarray:
        return self._nearest(centres, exact=False)[0]

    def nearest(self, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._nearest(centres, exact=True)

    def costs_from(self, picks: np.ndarray, ceilings: np.ndarray) -> np.ndarray:
        """The table has a line for each column of the picked rows, and one of zeros for all other columns."""
        (starts, columns, values), numbers = self._lines, np.zeros(self.dim, np.int32)
        used = np.unique(np.concatenate([columns[starts[row] : starts[row + 1]] for row in picks.tolist()]))
        numbers[used] = np.arange(1, len(used) + 1)
        lines, costs = Lines(starts, frozen(numbers.take(columns)), values), np.empty((len(picks), self.count))
        self._measure(lines, _written_out(lines, picks, len(used) + 1), np.empty(0, np.int32), costs, np.float64)
        return np.where(costs < 1e-13 * self._scales, 0, costs)

    def medians(self, members: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Only a column that half of the weight has can have a median other than 0."""
        rows, medians = self.matrix[members], np.zeros(self.dim)
        shares = np.bincount(rows.indices, np.repeat(weights / weights.sum(), np.diff(rows.indptr)))
        common = np.flatnonzero(shares > 0.499)
        medians[common] = column_medians(rows[:, common].toarray().T, weights)
        return medians
