"""The samples that the report measures."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.preprocessing import normalize

from nearbound import plots
from nearbound.files.streams import draw
from nearbound.reduce import PCA, Trial

K = 10
FEWEST_ROWS = 30
_MOST_ROWS, _MOST_VALUES = 100_000, 40_000_000
_FEW_ROWS, _FEW_VALUES = 10_000, 4_000_000
_MOST_AXES, _MOST_SPARSE_AXES = 1024, 128


def sample_size(count: int, dim: int, is_sparse: bool) -> int:
    """How many rows the report can measure in its time."""
    return min(count, _MOST_ROWS // 5 if is_sparse else max(min(_MOST_ROWS, _MOST_VALUES // dim), 1000))


@dataclass(frozen=True)
class Sample:
    rows: Any  # dense or CSR, and finite
    names: Any  # an array with an id or a text for each
    labels: np.ndarray | None  # of objects, with None where one is missing
    texts: np.ndarray | None = None  # that the rows stand for; likewise

    def __len__(self) -> int:
        return self.rows.shape[0]

    def __getitem__(self, picks: np.ndarray) -> "Sample":
        if len(picks) == len(self):
            return self
        return Sample(
            *(None if part is None else part[picks] for part in (self.rows, self.names, self.labels, self.texts))
        )

    def name(self, row: int) -> str:
        return plots.label("(empty)" if self.names[row] is None else self.names[row], 60)


@dataclass(frozen=True)
class Study:
    sample: Sample
    total: int  # rows in the data
    metric: str
    p: float | None
    terms: np.ndarray | None  # the columns' names, where the rows stand for texts
    seed: int
    threads: int

    @property
    def dim(self) -> int:
        return self.sample.rows.shape[1]

    @property
    def is_sparse(self) -> bool:
        return scipy.sparse.issparse(self.sample.rows)

    @property
    def is_text(self) -> bool:
        return self.sample.texts is not None

    @property
    def by_angle(self) -> bool:
        return self.metric in ("cosine", "angular")

    def among(self, count: int) -> str:
        return f"all {count:,} rows" if count == self.total else f"a random {count:,} of the {self.total:,} rows"

    def trial_of(self, rows: Any, metric: str, labels: Any = None, queries: int = 1000) -> Trial:
        p = self.p if metric == self.metric else None
        return Trial(rows, labels, metric=metric, p=p, k=K, queries=queries, seed=self.seed, threads=self.threads)

    @cached_property
    def trial(self) -> Trial:
        return self.trial_of(self.sample.rows, self.metric, queries=500)

    @cached_property
    def few(self) -> Sample:
        """For measurements whose work grows with the square of the rows."""
        size = _FEW_ROWS // 2 if self.is_sparse else max(min(_FEW_ROWS, _FEW_VALUES // self.dim), 1000)
        return self.sample[draw(len(self.sample), size, self.seed)]

    @cached_property
    def points(self) -> Any:
        """The few rows, placed so that Euclid's distance ranks them as an angle would, if the metric is one."""
        rows = self.few.rows.astype(np.float64)
        return normalize(rows) if self.by_angle else rows

    @cached_property
    def axes(self) -> PCA:
        most = min(self.dim, len(self.few) - 1, _MOST_SPARSE_AXES if self.is_sparse or self.dim > 4096 else _MOST_AXES)
        return PCA(most, random_state=self.seed, threads=self.threads).fit(self.points)
