"""What a user would write in place of our shards: Ray actors that each hold a flat Faiss index."""

from typing import Any

import faiss
import numpy as np

from .harness import K


class FaissActors:
    """Ids are row numbers, so a row's shard is known without asking. Distances are Faiss's: squared."""

    def __init__(self, rows: np.ndarray, shards: int) -> None:
        import ray

        @ray.remote(num_cpus=0)
        class Shard:  # local, so that it travels by value and its worker imports nothing of ours
            def __init__(self, rows: np.ndarray, first: int) -> None:
                faiss.cvar.distance_compute_blas_threshold = 20 * rows.shape[1]  # BLAS from 20 queries on
                faiss.omp_set_num_threads(1)
                self.index, self.first = faiss.IndexFlatL2(rows.shape[1]), first
                self.index.add(rows)

            def search(self, queries: np.ndarray, k: int) -> tuple:
                distances, rows = self.index.search(queries, k)
                return rows + self.first, distances

            def within(self, queries: np.ndarray, square: float) -> tuple:
                starts, distances, rows = self.index.range_search(queries, square)
                return np.diff(starts.astype(np.int64)), rows + self.first, distances

            def get(self, ids: np.ndarray) -> np.ndarray:
                return self.index.reconstruct_batch(ids - self.first)

        self._ray, self._dim = ray, rows.shape[1]
        self._firsts = np.arange(shards) * len(rows) // shards
        runs = zip(np.split(rows, self._firsts[1:]), self._firsts.tolist(), strict=True)
        self._actors = [Shard.remote(*run) for run in runs]

    def _ask_all(self, method: str, queries: np.ndarray, argument: Any) -> Any:
        shared = self._ray.put(queries) if queries.nbytes > 100_000 else queries
        return zip(*self._ray.get([getattr(a, method).remote(shared, argument) for a in self._actors]), strict=True)

    def search(self, queries: np.ndarray, k: int = K) -> tuple[np.ndarray, np.ndarray]:
        ids, distances = map(np.hstack, self._ask_all("search", np.atleast_2d(queries), k))
        order = distances.argsort(axis=1)[:, :k]
        return np.take_along_axis(ids, order, 1), np.take_along_axis(distances, order, 1)

    def similar(self, ids: Any) -> tuple[np.ndarray, np.ndarray]:
        found, distances = self.search(self.get(ids), K + 1)
        return found[:, 1:], distances[:, 1:]

    def within(self, queries: np.ndarray, radius: float) -> list[tuple[np.ndarray, np.ndarray]]:
        counts, ids, distances = map(np.concatenate, self._ask_all("within", queries, radius**2))
        owners = np.tile(np.arange(len(queries)), len(self._actors)).repeat(counts)
        order, ends = np.lexsort((distances, owners)), counts.reshape(-1, len(queries)).sum(axis=0).cumsum().tolist()
        ids, distances = ids[order], distances[order]
        return [(ids[a:b], distances[a:b]) for a, b in zip([0, *ends], ends, strict=False)]

    def get(self, ids: Any) -> np.ndarray:
        ids = np.asarray(ids)
        homes, vectors = self._firsts.searchsorted(ids, "right") - 1, np.empty((len(ids), self._dim), np.float32)
        asked = {shard: homes == shard for shard in np.unique(homes).tolist()}
        answers = self._ray.get([self._actors[shard].get.remote(ids[own]) for shard, own in asked.items()])
        for own, answer in zip(asked.values(), answers, strict=True):
            vectors[own] = answer
        return vectors
