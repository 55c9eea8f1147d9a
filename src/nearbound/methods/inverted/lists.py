"""The exact search of sparse rows through inverted lists."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nearbound.collectors import Nearest, finish_one
from nearbound.methods.base import Method, Work
from nearbound.methods.batches import Found
from nearbound.methods.inverted.keys import TILE, rule_of
from nearbound.methods.inverted.plain import as_float64, row_work
from nearbound.methods.inverted.postings import Postings, invert
from nearbound.methods.inverted.visit import VisitSpace, visit
from nearbound.methods.plain import WORK_IN_A_CALL
from nearbound.metrics.base import Metric
from nearbound.runtime.jit import frozen, inner, kernel
from nearbound.runtime.prepared import prepared
from nearbound.runtime.threads import checkpoint, thread_count
from nearbound.stores.sparse.measure import SparseMeasure
from nearbound.stores.sparse.values import SparseValues

_LONGEST_LONE = 1024  # values in a query that takes the quick way


@kernel
def _visit_some(search: Any, query: int, count: int, k: int, collector: Any) -> int:
    """Search from this query on, until Ctrl-C should get its turn. Returns the next query."""
    work = 0.0
    while query < count and work < WORK_IN_A_CALL:
        work += visit(search, query, k, collector)
        query += 1
    return query


@inner
def _tidy(starts: Any, columns: Any, values: Any, dim: int) -> bool:
    """Sort a lone query, add up repeats and drop zeros. Returns whether it is far inside every limit."""
    for place in range(1, starts[1]):
        column, value, at = columns[place], values[place], place
        while at and columns[at - 1] > column:
            columns[at], values[at], at = columns[at - 1], values[at - 1], at - 1
        columns[at], values[at] = column, value
    count, total = 0, 0.0
    for place in range(starts[1]):
        total += values[place]
        if place + 1 == starts[1] or columns[place + 1] != columns[place]:
            if not (0 <= columns[place] < dim and (total == 0 or 1e-50 < abs(total) < 1e50)):
                return False
            columns[count], values[count] = columns[place], total
            count, total = count + (total != 0), 0.0
    starts[1] = count
    return True


@inner
def _visit_one(state: Any) -> int:
    search, starts, columns, values, collector = state
    if not _tidy(starts, columns, values, search[3].dim):
        return -1
    visit(search, np.int64(0), collector.rows.shape[1], collector)
    return finish_one(collector, True)


def _as_bits(allowed: np.ndarray) -> np.ndarray:
    bits = np.zeros(-(-len(allowed) // TILE) * TILE // 8, np.uint8)
    bits[: -(-len(allowed) // 8)] = np.packbits(allowed, bitorder="little")
    return frozen(bits)


class InvertedLists(Method):
    """For metrics that have a `Rule`. The lists are made on first use, so a saved index need not hold them."""

    name = "inverted"

    def __init__(self, values: SparseValues, metric: Metric, rows: np.ndarray | None = None) -> None:
        allowed = np.full(len(values), rows is None)
        allowed[[] if rows is None else rows] = True
        self.values, self.metric, self.count = values, metric, len(values if rows is None else rows)
        self.work = Work(2000 + len(values) * (0.3 + values.mean_length / 150) + 12 * row_work(values, metric))
        self._rule: Any = rule_of(metric, values.dim)
        self._allowed = _as_bits(allowed)
        self._made: dict[str, Postings] = {}  # shared with the searches of subsets

    def postings(self, threads: int | None = 1) -> Postings:
        if not self._made:
            self._made["lists"] = invert(self.values, self._rule, thread_count(threads))
        return self._made["lists"]

    @property
    def nbytes(self) -> int:
        return sum(postings.nbytes for postings in self._made.copy().values())

    def only(self, rows: np.ndarray) -> "InvertedLists":
        narrowed = InvertedLists(self.values, self.metric, rows)
        narrowed._made = self._made
        return narrowed

    def batch_size(self, k: int) -> int:
        return max(16, int(WORK_IN_A_CALL / 4 / self.work.arithmetic))

    def _search(self, queries: SparseValues) -> tuple:
        measure = SparseMeasure.of(self.values, queries, self.metric, 1)
        space = VisitSpace.of(8 * len(self._allowed), len(measure.taken) * self.postings().signs)
        return self.postings(), self._rule, self._allowed, measure, space

    def collect(self, queries: Any, collector: Any, part: int = 0, parts: int = 1) -> None:
        search, done = self._search(as_float64(queries)), 0
        while done < len(queries):
            checkpoint()
            done = _visit_some(search, done, len(queries), collector.k, collector)

    def prepare_lone(self, k: int) -> Callable[[Any], Found | None]:
        """A quick search for one unchecked query at a time, which gives None where the usual way must answer."""
        starts, collector = np.array([0, _LONGEST_LONE], np.int64), Nearest.empty(1, k)
        columns, values = np.zeros(_LONGEST_LONE, np.int32), np.zeros(_LONGEST_LONE)
        search = self._search(SparseValues(starts, columns, values, self.values.dim))
        call = prepared(_visit_one, (search, starts, columns, values, collector))
        rows, distances = collector.rows[0], collector.distances[0]

        def alone(query: Any) -> Found | None:
            if type(query) is np.ndarray:
                query = SparseValues.of_dense(query)
            starts[1] = count = len(query.columns)
            if count > _LONGEST_LONE or count != len(query.array):
                return None
            columns[:count], values[:count] = query.columns, query.array
            return (rows.copy(), distances.copy()) if call() == k else None

        return alone
