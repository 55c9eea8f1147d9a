"""Dense rows as the tile's queries, with bounds kept between rounds. This is the fastest way for many centres."""

from functools import cached_property

import numpy as np

from nearbound.cluster.bands import MOST_BANDS, Block, Bounds, Round, label_rows
from nearbound.cluster.coded import EncodedRows
from nearbound.cluster.rows import DenseRows
from nearbound.methods.lists import fit_frame
from nearbound.methods.plain import WORK_IN_A_CALL, PlainScan
from nearbound.metrics.base import Geometry, Metric
from nearbound.runtime import instructions
from nearbound.runtime.instructions import GROUP
from nearbound.runtime.threads import checkpoint, run_jobs, run_slices
from nearbound.stores.codes import build_codes
from nearbound.stores.encoded import Encoded, encode
from nearbound.stores.values import Values

_BYTES_IN_A_PART = 2**22
_LONG_MOVE = 0.2  # of the rows' spread: after it no bound is of use, and other centres have become alike


def _band_width(k: int) -> int:
    return 2 * GROUP * -(-k // (2 * GROUP * MOST_BANDS))


def _in_bands(centres: np.ndarray, numbers: np.ndarray, width: int) -> np.ndarray:
    """The numbers, ordered so that each run of `width` is alike: by halving along the widest direction."""
    if len(numbers) <= width:
        return numbers
    spread = centres[numbers]
    spread -= spread.mean(axis=0)
    along = np.sin(np.arange(1.0, len(numbers) + 1) ** 2)
    for _ in range(3):
        along = np.einsum("ij,j->i", spread, np.einsum("ij,i->j", spread, along))
        along /= abs(along).max() or 1
    halves = np.split(numbers[along.argsort(kind="stable")], [-(-len(numbers) // (2 * width)) * width])
    return np.concatenate([_in_bands(centres, half, width) for half in halves])


class BandedRows(EncodedRows):
    """For metrics that rise with the cost that codes bound: all but TS-SS."""

    def __init__(self, matrix: np.ndarray, metric: Metric, threads: int) -> None:
        super().__init__(matrix, metric, threads)
        assert metric.geometry
        instructions.active()
        self._frame, self._squared = fit_frame(self.values, metric.geometry), metric.geometry is not Geometry.GAP_SUM
        self._unit = metric.cost_of(1.0) * self._frame.unit
        parts = -(-self.count * (self.dim + 64) // (_BYTES_IN_A_PART * threads)) * threads
        self._size = -(-self.count // parts)

        def part(some: slice) -> tuple[Values, Encoded]:
            return self.values[some], encode(self._frame, self.values[some], as_queries=True)

        self._parts = run_slices(part, self.count, self._size, threads)
        self._centres, self._share = np.empty((0, self.dim)), 0.0  # of the last round

    @cached_property
    def norms(self) -> np.ndarray:
        """Codes on a grid do not hold them."""
        return np.concatenate([encoded.norms for _, encoded in self._parts]) if self._squared else super().norms

    def _arrange(self, order: np.ndarray) -> None:
        """Store the centres in this order from now on, and forget all bounds."""
        width = _band_width(len(order))
        self._order = np.concatenate([order, np.full(-len(order) % width, -1)]).astype(np.int32)
        drifts = np.zeros(len(self._order)), np.zeros(MOST_BANDS, np.float32)
        self._round = Round(*drifts, width, 1.0, self._unit, self._squared)
        self._places, bands = np.zeros(self.count, np.int32), len(self._order) // width
        self._bounds = [
            Bounds(places, np.full(len(places), np.inf), np.zeros(len(places) * bands + MOST_BANDS, np.float32))
            for places in np.split(self._places, range(self._size, self.count, self._size))
        ]

    def _run(self, centres: np.ndarray, round: Round) -> None:
        stored = Values(centres)
        codes = build_codes(self._frame, stored, self._order, 1, stage=None)[0]
        # Sized for the worst case, in which every centre needs its true distance.
        step = max(48, int(3 * WORK_IN_A_CALL / PlainScan(stored, self.metric).work.arithmetic))

        def work(number: int) -> None:
            values, encoded = self._parts[number]
            measure = stored.measure(self.metric, values, 1, len(centres))
            block = Block.empty(len(self._order), round.width, self.dim)
            for start in range(0, len(values), step):
                checkpoint()
                stop = min(start + step, len(values))
                label_rows(codes, encoded, start, stop, measure, self._bounds[number], round, block)

        run_jobs(work, len(self._parts), self.threads_for(self.count * (8 + len(centres)) // 8))

    def _shifts(self, centres: np.ndarray) -> np.ndarray:
        """How far each centre is from where it was, rounded up, as a reach."""
        moves = DenseRows(centres, self.metric, 1).own_costs(self._centres, np.arange(len(centres), dtype=np.int32))
        rounding = 8 * (self.dim + 16) * 2.0**-53
        shifts = (moves * (1 + rounding) + rounding * self.directional) * self._unit
        return np.sqrt(shifts) if self._squared else shifts

    def _label(self, centres: np.ndarray, share: float) -> np.ndarray:
        shifts = self._shifts(centres) if centres.shape == self._centres.shape else None
        if shifts is None or shifts.max() > 1e30 or (self._squared and np.median(shifts) > _LONG_MOVE):
            self._arrange(_in_bands(centres, np.arange(len(centres)), _band_width(len(centres))))
        elif share > self._share:  # likely bounds prove nothing
            self._arrange(self._order[: len(centres)])
        else:
            drifts, band_drifts, width = self._round[:3]
            # In many dimensions a centre hardly ever moves straight at a row, so half of its shift will do.
            moves = np.where(self._order >= 0, shifts[self._order], 0) * min(1, max(0.5, 2 * share))
            drifts += moves
            largest = moves.reshape(-1, width).max(axis=1)
            band_drifts[: len(largest)] = np.nextafter((band_drifts[: len(largest)] + largest).astype("f4"), np.inf)
        self._run(centres, self._round._replace(share=share))
        self._centres, self._share = centres.copy(), share
        return self._order[self._places]

    def rough_costs(self, pick: int) -> np.ndarray:
        """An offset is a row's cost from the middle of the data, which saves a pass over the rows."""
        offsets = np.concatenate([encoded.offsets for _, encoded in self._parts])
        return offsets + offsets[pick] if self._squared else super().rough_costs(pick)
