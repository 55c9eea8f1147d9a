"""Any number of rows like those of a real set: SIFT descriptors, on their 100 principal axes.

The real rows are cut into small clusters. A synthetic row is drawn around one cluster's mean with that cluster's
own covariance, which keeps both the spectrum of the whole and the directions in which near rows differ.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from . import sets, sources

DIM, CLUSTERS = 100, 4096
_ROWS_AT_ONCE = 2**20


def real() -> tuple[np.ndarray, np.ndarray]:
    """The real rows and queries. A rotation spreads their variance, and a scale lets int8 hold them."""
    data = sets.load("sift")
    mean = data.base.mean(axis=0)
    axes = np.linalg.eigh(np.cov(data.base[::4].T))[1][:, -DIM:]
    axes = (axes @ np.linalg.qr(np.random.default_rng(0).normal(size=(DIM, DIM)))[0] * 0.7).astype(np.float32)
    return (data.base - mean) @ axes, (data.queries - mean) @ axes


@dataclass
class Mixture:
    shares: np.ndarray  # (clusters,)
    means: np.ndarray  # (clusters, DIM)
    factors: np.ndarray  # (clusters, DIM, DIM): noise of variance 1, times this, has the cluster's covariance

    @classmethod
    def fit(cls, rows: np.ndarray, clusters: int = CLUSTERS) -> "Mixture":
        from nearbound.methods.lists import Clustering
        from nearbound.metrics import find_metric
        from nearbound.stores.values import Values

        order = np.random.default_rng(0).permutation(len(rows))
        labels = Clustering.fit(Values(rows), find_metric("euclidean", None), order, clusters, 8, 2).assigned.labels
        groups = np.split(rows[np.argsort(labels, kind="stable")], np.cumsum(np.bincount(labels))[:-1])
        groups = [group for group in groups if len(group) > 8]
        factors = np.empty((len(groups), DIM, DIM), np.float32)
        for factor, group in zip(factors, groups, strict=True):
            spreads, axes = np.linalg.eigh(np.cov(group.T, bias=True))
            factor[:] = axes * np.sqrt(spreads.clip(0)) @ axes.T
        sizes = np.array([len(group) for group in groups])
        return cls(sizes / sizes.sum(), np.array([group.mean(axis=0) for group in groups]), factors)

    @classmethod
    def cached(cls) -> "Mixture":
        if not (path := sources.CACHE / f"mixture-{CLUSTERS}.npz").exists():
            np.savez(path, **vars(cls.fit(real()[0])))
        with np.load(path) as stored:
            return cls(**stored)

    def draw(self, count: int, seed: int, dtype: str = "float32") -> np.ndarray:
        """Rows in random order. Each factor mixes 100 uniform numbers, which makes them nearly normal."""
        random, rows, first = np.random.default_rng(seed), np.empty((count, DIM), dtype), 0
        places, noise = random.permutation(count), random.bit_generator.random_raw(-(-count * DIM // 8)).view(np.int8)
        noise, spread = noise[: count * DIM].reshape(count, DIM), np.float32(np.sqrt((256**2 - 1) / 12))
        for size, mean, factor in zip(random.multinomial(count, self.shares), self.means, self.factors, strict=True):
            part = slice(first, first := first + size)
            drawn = ((noise[part] + np.float32(0.5)) / spread) @ factor + mean
            rows[places[part]] = np.rint(drawn).clip(-128, 127) if dtype == "int8" else drawn
        return rows

    def pieces(self, count: int, dtype: str) -> Iterator[np.ndarray]:
        for number, first in enumerate(range(0, count, _ROWS_AT_ONCE), 1):
            yield self.draw(min(_ROWS_AT_ONCE, count - first), number, dtype)

    def queries(self, count: int) -> np.ndarray:
        return self.draw(count, 0)


def on_disk(count: int, dtype: str) -> Path:
    """A .npy file in the cache, made on first use."""
    if not (path := sources.CACHE / f"synthetic-{count}-{dtype}.npy").exists():
        with (partial := path.with_suffix(".partial")).open("wb") as file:
            header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": (count, DIM)}
            np.lib.format.write_array_header_1_0(file, header)
            for piece in Mixture.cached().pieces(count, dtype):
                file.write(piece.data)
        partial.replace(path)
    return path
