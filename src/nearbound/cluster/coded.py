"""Dense rows as byte codes, with the centres as the tile's queries. This is the fastest way for few centres.

The codes give each pair an interval of costs. Where one centre's lies below all the others, that settles a row's
label, and otherwise the few centres in doubt get their true distance. Each lane holds a row, so no step but that
last one works on a single row.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearbound.cluster.rows import DenseRows, codes_pay
from nearbound.methods.lists import fit_frame
from nearbound.methods.plain import WORK_IN_A_CALL, PlainScan
from nearbound.metrics.areas import AreaBound, area_key
from nearbound.metrics.base import Geometry, Metric
from nearbound.runtime.instructions import GROUP
from nearbound.runtime.jit import aligned_zeros, kernel
from nearbound.runtime.lanes import F32, F64, I32, Code, Pointer, Value, Variable, emitted, lowest_bit, prefetch_row
from nearbound.runtime.threads import run_slices
from nearbound.stores.codes import build_codes
from nearbound.stores.encoded import encode
from nearbound.stores.product_frame import BIAS_ROUNDING
from nearbound.stores.tile import Level
from nearbound.stores.values import Values, measure_rows, widen

_COLUMN = 4 * GROUP  # rows that are scored together
_WORD = 32  # centres in one word of marks


def likely_share(metric: Metric, dim: int) -> float:
    """The share of the slack that rounding errors all but never exceed, since they point in random directions."""
    return 1.0 if metric.geometry is Geometry.GAP_SUM else min(1.0, 3 / math.sqrt(dim))


class Centres(NamedTuple):
    encoded: Any
    bound: Any  # the metric's, for the rows
    numbers: np.ndarray  # int32: 0, 1, 2, ...
    slacks: np.ndarray  # float32
    floors: np.ndarray  # float32: the least that the centre adds to an estimate
    tops: np.ndarray  # float32: the most


class Space(NamedTuple):
    estimates: np.ndarray  # (centres, _COLUMN) float32
    marks: np.ndarray  # (words, rows of one call) uint32: a bit for each centre that is not ruled out
    only: np.ndarray  # (rows of one call,) int32: that centre, where there is only one
    waiting: np.ndarray  # (rows of one call + 1,) int32: the rows that need true distances
    picks: np.ndarray  # (centres,) int32


@emitted()
def _score_column(code: Code, codes: Any, centres: Any, first: Value, out: Pointer) -> None:
    level = Level(code, codes, centres.encoded, 0)
    wide = level.pairing.tile[1]
    with code.loop(0, _COLUMN // GROUP, wide) as offset:
        groups = [first // GROUP + offset + n for n in range(wide)]
        level.fetch_after(groups, centres.numbers.shape[0])
        for centre, costs in level.first_costs(centres.numbers, groups):
            for n, cost in enumerate(costs):
                (out.row(centre) + (offset + n) * GROUP).store(cost)


def _key(codes: Any, centres: Any, centre: Value, first: Value, estimates: Pointer, upper: bool) -> Value:
    """A bound on each row's cost or, under TS-SS, on the area that follows from it."""
    slack, line = centres.slacks[centre], estimates.row(centre).load(_COLUMN)
    cost = (codes.slacks + first).load(_COLUMN).times_plus(slack if upper else -slack, line)
    if upper:
        cost = (codes.biases + first).load(_COLUMN).times_plus(3 * BIAS_ROUNDING, cost)
    cost += (centres.tops if upper else centres.floors)[centre]
    if centres.bound.kind is not AreaBound:
        return cost
    a, b = centres.encoded.norms[centre] * centres.bound.shrink, (centres.bound.norms + first).load(_COLUMN)
    return area_key(centres.bound, b, a, cost.to(F64), upper)


@emitted(types.int64)
def _mark_column(code: Code, codes: Any, centres: Any, first: Value, ceilings: Pointer, space: Any, at: Value) -> Value:
    """Mark the centres that may be nearest, or else within the ceilings. Returns a bit for each row still in doubt."""
    count, has_ceilings = centres.numbers.shape[0], ceilings.shape[0] > 0
    limits = Variable(code.constant(np.inf, F32, _COLUMN))
    with code.when(has_ceilings):
        limits.value = (ceilings + first).load(_COLUMN)
    with code.when(ceilings.shape[0].equals(0)), code.loop(0, count) as centre:
        limits.value = limits.value.at_most(_key(codes, centres, centre, first, space.estimates, upper=True))
    found, only = (Variable(code.constant(0, I32, _COLUMN)) for _ in range(2))
    with code.loop(0, count, _WORD) as start:
        marks = Variable(code.constant(0, I32, _COLUMN))
        with code.loop(start, (start + _WORD).at_most(count)) as centre:
            lower = _key(codes, centres, centre, first, space.estimates, upper=False)
            bit = code.constant(1, I32) << (centre - start).to(I32)
            marks.value = (lower > limits.value).choose(marks.value, marks.value | bit)
        (space.marks.row(start // _WORD) + at).store(marks.value)
        found.value += marks.value.apply("ctpop")
        sole = (marks.value - 1).apply("ctpop") + start.to(I32)
        only.value = marks.value.equals(0).choose(only.value, sole)
    (space.only + at).store(only.value)
    return (found.value > has_ceilings.choose(code.constant(0, I32), 1)).mask()


@kernel
def _compare(
    codes: Any, centres: Any, start: int, ceilings: Any, measure: Any, space: Any, labels: Any, costs: Any
) -> None:
    """Fill `labels` for the rows from `start` on or, given `ceilings`, their columns of `costs`."""
    marks, count, waiting = space.marks, len(labels), 0
    for at in range(0, count, _COLUMN):
        _score_column(codes, centres, start + at, space.estimates)
        doubts = _mark_column(codes, centres, start + at, ceilings, space, at)
        while doubts:
            space.waiting[waiting] = row = at + lowest_bit(doubts)
            waiting, doubts = waiting + (row < count), doubts & doubts - 1
    for row in range(count):
        labels[row] = space.only[row]
    distances = measure.distances[0]
    for n in range(waiting):
        prefetch_row(measure.queries.data, start + space.waiting[min(n + 2, waiting - 1)])
        row, listed, best = np.int64(space.waiting[n]), 0, 0
        for word in range(len(marks)):
            bits = np.int64(marks[word, row])
            while bits:
                space.picks[listed] = word * _WORD + lowest_bit(bits)
                listed, bits = listed + 1, bits & bits - 1
        widen(measure.queries, start + row, measure.widened)
        measure_rows(measure, 1, space.picks, listed)
        for entry in range(listed):
            best = entry if distances[entry] < distances[best] else best
            if len(ceilings):
                costs[space.picks[entry], start + row] = distances[entry]
        labels[row] = space.picks[best]


class EncodedRows(DenseRows):
    """Rows whose labels come from byte codes, within a `share` of their slack that is a proof at 1."""

    def _label(self, centres: np.ndarray, share: float) -> np.ndarray:
        raise NotImplementedError

    def subset(self, picks: np.ndarray, costs_each: int) -> DenseRows:
        kind = CodedRows if codes_pay((len(picks), self.dim), costs_each) else DenseRows
        return kind(self.matrix.take(picks, 0), self.metric, self.threads)

    def label(self, centres: np.ndarray) -> np.ndarray:
        return self._label(centres, likely_share(self.metric, self.dim))

    def exact_labels(self, centres: np.ndarray) -> np.ndarray:
        return self._label(centres, 1.0) if len(centres) > 1 else np.zeros(self.count, np.int32)

    def nearest(self, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (labels := self.exact_labels(centres)), self.own_costs(centres, labels)


class CodedRows(EncodedRows):
    def __init__(self, matrix: np.ndarray, metric: Metric, threads: int) -> None:
        super().__init__(matrix, metric, threads)
        assert metric.geometry
        places = np.arange(self.count + -self.count % _COLUMN, dtype=np.int32)
        places[self.count :] = -1
        frame, self._likely = fit_frame(self.values, metric.geometry), likely_share(metric, self.dim)
        self._codes, self._norms = build_codes(frame, self.values, places, threads, stage=None)
        self._bound = metric.bound(self._norms, frame.unit)
        self._key_unit = self._bound.shrink**4 if metric.uses_norms else metric.cost_of(frame.unit)

    @cached_property
    def norms(self) -> np.ndarray:
        """Codes on a grid do not hold them."""
        return super().norms if self.metric.geometry is Geometry.GAP_SUM else self._norms[: self.count]

    def _compare(self, centres: np.ndarray, share: float, ceilings: np.ndarray, costs: np.ndarray) -> np.ndarray:
        stored, k, labels = Values(centres), len(centres), np.empty(self.count, np.int32)
        encoded = encode(self._codes.frame, stored, as_queries=True)
        doubt = encoded.margins + BIAS_ROUNDING * abs(encoded.offsets)
        with np.errstate(over="ignore"):
            terms = np.array([encoded.slacks[:, 0] * share, encoded.offsets - doubt, encoded.offsets + doubt], "f4")
        queries = Centres(encoded, self._bound, np.arange(k, dtype=np.int32), *terms)

        def compare(part: slice) -> None:
            room, measure = part.stop - part.start + _COLUMN, stored.measure(self.metric, self.values, 1, k)
            marks, (only, waiting) = np.empty((-(-k // _WORD), room), np.uint32), np.empty((2, room), np.int32)
            space = Space(aligned_zeros((k, _COLUMN), np.float32), marks, only, waiting, np.empty(k, np.int32))
            _compare(self._codes, queries, part.start, ceilings, measure, space, labels[part], costs)

        # Sized for the worst case, in which every centre needs its true distance.
        threads = self.threads_for(self.count * (4 + k) // 16)
        work = self.count * PlainScan(stored, self.metric).work.arithmetic
        parts = math.ceil(work / WORK_IN_A_CALL / threads) * threads
        run_slices(compare, self.count, -(-self.count // (parts * _COLUMN)) * _COLUMN, threads)
        return labels

    def _label(self, centres: np.ndarray, share: float) -> np.ndarray:
        return self._compare(centres, share, np.empty(0, np.float32), np.empty((0, 0)))

    def rough_costs(self, pick: int) -> np.ndarray:
        """A bias is a row's cost from the middle of the data, which saves a pass over the rows."""
        biases, is_wild = self._codes.biases[: self.count], np.isinf(self._codes.slacks).any()
        if is_wild or self.metric.uses_norms or self.metric.geometry is Geometry.GAP_SUM:
            return super().rough_costs(pick)
        return biases + np.float64(biases[pick])

    def costs_from(self, picks: np.ndarray, ceilings: np.ndarray) -> np.ndarray:
        costs, limits = np.full((len(picks), self.count), np.inf), np.zeros(len(self._codes.rows), np.float32)
        with np.errstate(over="ignore"):
            limits[: self.count] = ceilings * (self._key_unit * (1 + BIAS_ROUNDING))
        self._compare(self.take(picks), self._likely, limits, costs)
        return costs
