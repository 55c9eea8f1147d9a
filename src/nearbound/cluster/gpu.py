"""Rows on a GPU. They stay there, and the host steers from the centres and from each row's label and cost."""

from functools import cached_property
from typing import Any

import numpy as np
import torch

from nearbound.cluster.rows import Rows
from nearbound.index.device import is_cuda
from nearbound.methods.gpu.measure import FORMULAS, measure
from nearbound.methods.gpu.scan import MOST_PAIRS, GpuScan, on_device
from nearbound.metrics.base import Metric

_VALUES_AT_ONCE = 2**24  # widened to float64


def _every_pair(metric: Metric, queries: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """(queries, rows) true distances."""
    members, numbers = (torch.arange(len(side), device=rows.device) for side in (queries, rows))
    out, step = rows.new_empty((len(queries), len(rows)), dtype=torch.float64), max(1, MOST_PAIRS // len(rows))
    with torch.cuda.device_of(rows):
        for first in range(0, len(queries), step):
            some = members[first : first + step]
            out[first : first + step] = measure(metric, queries, some, rows, numbers.int().repeat(len(some), 1))
    return out


def distances(matrix: Any, centres: np.ndarray, metric: Metric, device: torch.device) -> Any:
    """(rows, centres) distances, as a tensor beside a CUDA tensor and otherwise as an array."""
    found = _every_pair(metric, GpuRows.of(matrix, metric, device).matrix, on_device(centres, device))
    return found.to(matrix.device) if is_cuda(matrix) else found.cpu().numpy()


class GpuRows(Rows):
    @classmethod
    def of(cls, matrix: Any, metric: Metric, device: torch.device) -> "GpuRows":
        if metric.name not in FORMULAS:
            raise ValueError(
                f"{metric.name} k-means runs only on the CPU. Leave device out, or use euclidean or cosine."
            )
        if hasattr(matrix, "toarray"):
            raise TypeError("X is sparse, and sparse k-means runs only on the CPU. Leave device out.")
        return cls(on_device(matrix, device), metric, 1)

    def _sent(self, array: np.ndarray) -> torch.Tensor:
        return on_device(array, self.matrix.device)

    def subset(self, picks: np.ndarray, costs_each: int = 0) -> "GpuRows":
        return GpuRows(self.matrix[self._sent(picks)], self.metric, 1)

    def take(self, picks: np.ndarray) -> np.ndarray:
        return self.subset(picks).matrix.double().cpu().numpy()

    def _for_each_row(self, reduce: Any) -> np.ndarray:
        parts = self.matrix.split(max(1, _VALUES_AT_ONCE // self.dim))
        return torch.cat([reduce(part.double()) for part in parts]).cpu().numpy()

    @cached_property
    def norms(self) -> np.ndarray:
        return self._for_each_row(lambda part: part.norm(dim=1))

    def products(self, vector: np.ndarray) -> np.ndarray:
        return self._for_each_row(lambda part: part @ self._sent(vector))

    def add_to(self, sums: np.ndarray, picks: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        total = self.matrix.new_zeros(sums.shape, dtype=torch.float64)
        for first in range(0, len(picks), step := max(1, _VALUES_AT_ONCE // self.dim)):
            rows, owners, factors = (self._sent(array[first : first + step]) for array in (picks, labels, weights))
            # Unlike index_add_, this sorts by label on a GPU, so every run adds in the same order.
            total.index_put_((owners.long(),), self.matrix[rows].double() * factors[:, None], accumulate=True)
        sums += total.cpu().numpy()

    def nearest(self, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        labels, costs = GpuScan(centres, self.metric, self.matrix.device).nearest(self.matrix, 1)
        return labels[:, 0].int().cpu().numpy(), costs[:, 0].cpu().numpy()

    def costs_from(self, picks: np.ndarray, ceilings: np.ndarray) -> np.ndarray:
        return _every_pair(self.metric, self.subset(picks).matrix, self.matrix).cpu().numpy()
