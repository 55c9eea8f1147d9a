"""The certified scan: byte codes prove that most rows cannot be wanted, and the rest get their true distance."""

import math
from typing import Any

import numpy as np

from nearbound.collectors import Nearest
from nearbound.methods.plain import PlainScan, pair_work
from nearbound.methods.shortlist import MOST_RANKED, Scanning, Shortlist, settle, sift
from nearbound.metrics.base import Geometry, Metric
from nearbound.runtime import instructions
from nearbound.runtime.instructions import GROUP
from nearbound.runtime.jit import frozen, kernel
from nearbound.runtime.threads import checkpoint, run_slices
from nearbound.stores.codes import Codes, build_codes, padded_to_groups
from nearbound.stores.encoded import encode
from nearbound.stores.grid_frame import fit_grid
from nearbound.stores.levels import choose_levels
from nearbound.stores.product_frame import ProductFrame
from nearbound.stores.tile import MOST_GROUPS, Hits
from nearbound.stores.values import Values

BYTE_WORK = 1 / 16  # a dimension of byte codes, in dimensions of a true distance
_SPAN_BYTES = 3 * 2**17  # codes that stay in cache while a batch of queries passes over them
_WORK_IN_A_CALL = 2e9  # dimensions of pairs, were none ruled out
_HOPELESS = 0.3  # when the codes leave this share of the rows, the plain scan is faster


def fit_frame(values: Values, geometry: Geometry) -> Any:
    """A frame of one level, from rows spread evenly over the data."""
    if geometry in (Geometry.GAP_SUM, Geometry.GAP_MAX):
        return fit_grid(values.array[:: -(-len(values) * values.dim // 2**20)], geometry)
    return ProductFrame.fit(values.array[:: -(-len(values) // 512)], geometry)


def row_norms(values: Values, threads: int) -> np.ndarray:
    def norms(part: slice) -> np.ndarray:
        return np.sqrt(np.einsum("ij,ij->i", values.array[part], values.array[part], dtype=np.float64))

    return np.concatenate(run_slices(norms, len(values), 2**20 // values.dim, threads))


def _spans(codes: Codes) -> np.ndarray:
    """Ranges of groups in the order to visit: small ones first, to find a limit, then scattered, for sorted data."""
    size = max(4, min(MOST_GROUPS, _SPAN_BYTES * codes.groups // len(codes.bytes) & -4))
    count = -(-codes.groups // size)
    starts = size * np.argsort((np.arange(count) - count // 2) * (math.sqrt(5) - 1) / 2 % 1)
    spans = np.stack([starts, np.minimum(starts + size, codes.groups)], axis=1)
    cuts = np.unique(np.minimum(spans[0, 0] + np.array([0, 4, 16, 64, size]), spans[0, 1]))
    return frozen(np.concatenate([np.stack([cuts[:-1], cuts[1:]], axis=1), spans[1:]]))


@kernel
def _sift_spans(scan: Any, members: Any, spans: Any, finish: bool, collector: Any) -> None:
    for span in range(len(spans)):
        sift(scan, members, spans[span, 0], spans[span, 1], collector)
    if finish:
        for query in members:
            settle(scan.shortlist, np.int64(query), scan.measure, collector)


class Scan:
    name = "scan"

    def __init__(self, values: Values, metric: Metric, codes: Codes, norms: np.ndarray) -> None:
        self.values, self.metric, self.codes = values, metric, codes
        self.bound = metric.bound(norms, codes.frame.unit)
        self.plain = PlainScan(values, metric)
        self._spans = _spans(codes)
        self._span_rows = GROUP * int(np.ptp(self._spans, axis=1).max())

    @classmethod
    def build(cls, values: Values, metric: Metric, threads: int, seed: int, queries: float = math.inf) -> "Scan":
        """Encode the rows with as much care as the expected number of `queries` repays."""
        assert metric.geometry is not None
        frame = fit_frame(values, metric.geometry)
        if isinstance(frame, ProductFrame):
            frame = choose_levels(frame, values, queries, np.random.default_rng(seed))
        order = np.argsort(row_norms(values, threads)) if metric.uses_norms else np.arange(len(values))
        return cls(values, metric, *build_codes(frame, values, padded_to_groups(order), threads))

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + sum(part.nbytes for part in self.bound if isinstance(part, np.ndarray))

    def _prunes(self, k: int) -> bool:
        return k <= min(MOST_RANKED, len(self.values) // 8)

    def batch_size(self, k: int) -> int:
        if not self._prunes(k):
            return self.plain.batch_size(k)
        return max(24, min(1024, 2**19 // (self.values.dim + 16 * k)))

    def query_work(self) -> float:
        return len(self.values) * (int(self.codes.frame.edges[1]) + 24) * BYTE_WORK

    def start(self, queries: Values, collector: Any) -> Scanning:
        instructions.active()
        frame = self.codes.frame
        encoded = encode(frame, queries, as_queries=True)
        shortlist = Shortlist.empty(collector, self.metric, self.bound, encoded, frame.unit)
        measure = self.values.measure(self.metric, queries, 1, shortlist.rows.shape[1])
        return Scanning(self.codes, self.bound, encoded, shortlist, Hits.empty(len(queries)), measure)

    def collect(self, queries: Values, collector: Any, part: int = 0, parts: int = 1) -> None:
        if isinstance(collector, Nearest) and not self._prunes(collector.rows.shape[1]):
            return self.plain.collect(queries, collector, part, parts)
        scan, members = self.start(queries, collector), np.arange(len(queries), dtype=np.int32)
        spans = self._spans if parts == 1 else frozen(self._spans[part::parts].copy())
        span_work = len(queries) * pair_work(self.values, self.metric) * self._span_rows
        step = max(1, int(_WORK_IN_A_CALL / span_work))
        for start in range(0, len(spans), step):
            checkpoint()
            done = start + step
            _sift_spans(scan, members, spans[start:done], done >= len(spans), collector)
            measured = scan.shortlist.measured[0] / len(queries)
            if measured and done < len(spans) and measured > _HOPELESS * GROUP * np.ptp(spans[:done], axis=1).sum():
                _sift_spans(scan, members, spans[:0], True, collector)
                rows = np.concatenate([self.codes.rows[first * GROUP : last * GROUP] for first, last in spans[done:]])
                return self.plain.offer(queries, rows[rows >= 0], collector)
