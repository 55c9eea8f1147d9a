"""The exact scan on a GPU.

Rows are coded in a random order, so the k-th best of those seen so far is a fair limit for a span several times as
long, however the user's rows were sorted. Each span is sifted against that limit, and its survivors tighten it.
"""

import math
import warnings
from collections.abc import Iterator

import numpy as np
import torch

from nearbound.methods.batches import require_room
from nearbound.methods.gpu.codes import Codes, Frame
from nearbound.methods.gpu.measure import FORMULAS, NO_ROW, measure
from nearbound.methods.gpu.sift import marked_rows, sift
from nearbound.metrics.base import Metric

# These bound the working memory, however little can be ruled out.
MOST_MARKS = 2**31  # bits from one sift
MOST_PAIRS = 2**22  # survivors measured and sorted at a time
MOST_QUERIES = 2**14
_GROWTH = 8  # the least ratio of one span's end to its start
_SPARE_PAIRS = 2**18  # measuring this many takes about as long as starting a span
_MOST_SURVIVORS = 3072  # for one query in one span, unless k is large
_FITTED_ON = 255  # rows
_READABLE = {"uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"}


def on_device(array: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """The same values in a type and layout that the kernels read, copied only where that needs it."""
    if isinstance(array, np.ndarray):
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about read-only arrays
            array = torch.from_numpy(array if min(array.strides) > 0 and array.flags.c_contiguous else array.copy())
    tensor = array.detach().to(device)
    if str(tensor.dtype).removeprefix("torch.") not in _READABLE:
        tensor = tensor.to(torch.uint8 if tensor.dtype == torch.bool else torch.float64)
    return tensor.contiguous()


def require_supported(metric: Metric) -> None:
    if metric.name not in FORMULAS:
        choices = ", ".join(FORMULAS)
        raise ValueError(f"{metric.name} runs only on the CPU. Leave device out, or choose one of: {choices}.")


class GpuScan:
    """Valid rows and their codes. A tensor that is already on the device is borrowed, and must not change."""

    def __init__(self, matrix: np.ndarray | torch.Tensor, metric: Metric, device: torch.device | str) -> None:
        require_supported(metric)
        assert metric.geometry
        self.metric, self.matrix = metric, on_device(matrix, torch.device(device))
        self.device = self.matrix.device
        seeded = torch.Generator(self.device).manual_seed(0)
        self._order = torch.randperm(len(matrix), generator=seeded, dtype=torch.int32, device=self.device)
        sample = self.matrix[self._order[:_FITTED_ON]] if len(matrix) else self.matrix.new_zeros((1, matrix.shape[1]))
        self._frame = Frame.fit(sample, metric.geometry)
        with torch.cuda.device_of(self.matrix):
            self._codes = self._frame.encode(self.matrix, self._order, as_queries=False)

    @property
    def nbytes(self) -> int:
        """Device memory held between searches, the rows included."""
        return sum(tensor.nbytes for tensor in (self.matrix, self._order, self._frame.centre, *self._codes))

    def nearest(
        self, queries: np.ndarray | torch.Tensor, k: int, allowed: np.ndarray | torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """(queries, k) int64 rows and float64 distances on the device, closest first.

        `queries` is a valid matrix, and `allowed` a mask over the rows. k shrinks to the number of rows allowed.
        """
        queries, codes, k = on_device(queries, self.device), self._codes, min(k, len(self.matrix))
        if allowed is not None:
            mask = on_device(allowed, self.device).bool()
            codes, k = codes._replace(biases=codes.biases.where(mask[self._order], math.nan)), min(k, int(mask.sum()))
        require_room(len(queries) * k)
        rows = queries.new_full((len(queries), k), NO_ROW, dtype=torch.int32)
        distances = torch.full_like(rows, math.inf, dtype=torch.float64)
        size = max(1, min(MOST_QUERIES, MOST_PAIRS // max(k, queries.shape[1] // 16, 1)))
        with torch.cuda.device_of(self.matrix):
            for first in range(0, len(queries) if k else 0, size):
                batch = slice(first, first + size)
                self._search(queries[batch], codes, rows[batch], distances[batch])
        return rows.long(), distances

    def _search(self, queries: torch.Tensor, codes: Codes, rows: torch.Tensor, distances: torch.Tensor) -> None:
        everyone, k = torch.arange(len(queries), device=self.device), rows.shape[1]
        coded = self._frame.encode(queries, everyone, as_queries=True)
        for start, stop in _spans(len(self.matrix), len(queries), k):
            limits = FORMULAS[self.metric.name].cost(distances[:, -1])
            marks, counts = sift(coded, limits, codes, start, stop)
            for members, width in _groups(counts, everyone):
                found = marked_rows(marks, members, self._order[start:], width)
                measured = measure(self.metric, queries, members, self.matrix, found)
                # Sorting by row, and then stably by distance, gives ties to the earlier row.
                merged, by_row = torch.cat([rows[members], found], dim=1).sort()
                closest, ranks = torch.cat([distances[members], measured], dim=1).gather(1, by_row).sort(stable=True)
                rows[members], distances[members] = merged.gather(1, ranks[:, :k]), closest[:, :k]
            del marks  # before the next are allocated


def _spans(rows: int, queries: int, k: int) -> Iterator[tuple[int, int]]:
    """Spans that each leave a query about the same number of survivors. Few queries can afford more, in fewer spans."""
    survivors = max(_GROWTH * k, min(_SPARE_PAIRS // queries, _MOST_SURVIVORS))
    longest, start = min(MOST_MARKS // queries, MOST_PAIRS), 0
    while start < rows:
        stop = max(start * survivors // k, survivors)
        stop = min(rows if 2 * stop > rows else stop, start + longest)  # a short last span is not worth starting
        yield start, stop
        start = stop


def _groups(counts: torch.Tensor, everyone: torch.Tensor) -> Iterator[tuple[torch.Tensor, int]]:
    """Queries to settle together, and the most survivors among them. One with very many does not widen the rest."""
    first, width = 0, int(counts.max())
    if width * len(counts) > MOST_PAIRS:
        counts, everyone = counts.sort(descending=True)
    while width:
        last = first + max(1, MOST_PAIRS // width)
        yield everyone[first:last], width
        first, width = last, int(counts[last]) if last < len(counts) else 0
