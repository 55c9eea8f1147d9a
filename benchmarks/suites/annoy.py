"""The drop-in against Annoy, called as Annoy's users call it. Each row's docstring introduces its table."""

import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from nearbound.annoy import AnnoyIndex

from .. import sets
from ..approximate import seconds_at
from ..measure import US, cost, race, timed
from ..results import Figure, Row

TREES, K, QUERIES, THREADS = 50, 10, 1000, 2
RECALLS = (0.8, 0.95)
COMPARED = (K * TREES, 8 * K * TREES)  # values of search_k: the default, and a long search
PEER = "annoy"


def kinds() -> dict[str, Any]:
    import annoy

    return {PEER: annoy.AnnoyIndex, US: AnnoyIndex}


@dataclass
class Case:
    base: np.ndarray
    queries: np.ndarray
    metric: str
    recall: Callable[[list[np.ndarray]], float]

    def __post_init__(self) -> None:
        self.folder = tempfile.TemporaryDirectory()

    def path(self, side: str) -> str:
        return str(Path(self.folder.name, f"{side}.ann"))

    def build(self, kind: Any, rows: np.ndarray, trees: int) -> tuple[Any, float, float]:
        """The index, and the seconds to add and to build. Making and freeing the lists is not timed."""
        index, adding = kind(rows.shape[1], self.metric), 0.0
        for first in range(0, len(rows), 200):
            lists = rows[first : first + 200].tolist()
            start = time.perf_counter()
            for item, vector in enumerate(lists, first):
                index.add_item(item, vector)
            adding += time.perf_counter() - start
        return index, adding, timed(partial(index.build, trees, THREADS))[0]

    @cached_property
    def built(self) -> dict[str, tuple[float, float, float]]:
        """Each side's seconds to add and to build, and its peak MB. Its file is saved."""
        self.build(AnnoyIndex, self.base[:1000], 1)[0].get_nns_by_item(0, K)  # compiles
        found = {}
        for side, kind in kinds().items():
            spent, (index, *seconds) = cost(partial(self.build, kind, self.base, TREES))
            index.save(self.path(side))
            found[side] = (*seconds, spent.peak)
            del index
        return found

    def loaded(self, side: str) -> Any:
        assert side in self.built
        index = kinds()[side](self.base.shape[1], self.metric)
        index.load(self.path(side), True)
        return index


@lru_cache(1)
def _narrow(name: str) -> Case:
    data, (metric, dim) = sets.load("wordnet"), name.split("-")
    axes = np.linalg.eigh(data.base.T @ data.base)[1][:, ::-1][:, : int(dim)]
    if metric == "hamming":
        axes = np.random.default_rng(0).normal(size=axes.shape).astype(np.float32)
    base, queries = data.base @ axes, data.queries[:QUERIES] @ axes
    if metric == "hamming":
        base, queries = (base > 0).astype(np.float32), (queries > 0).astype(np.float32)
    wide = base.astype(np.float64)

    def distances(some: np.ndarray, rows: np.ndarray) -> np.ndarray:
        if metric == "manhattan":
            return cdist(some, rows, "cityblock")
        if metric == "hamming":
            return -(2 * some - 1) @ (2 * rows - 1).T
        return -some @ (sets.unit(rows) if metric == "angular" else rows).T

    @cache
    def kth() -> np.ndarray:
        return np.concatenate([np.partition(distances(some, wide), K - 1)[:, K - 1] for some in np.split(queries, 10)])

    def recall(ids: list[np.ndarray]) -> float:
        found = [distances(query[None], wide[rows])[0] for query, rows in zip(queries, ids, strict=True)]
        return float(np.mean([(own <= limit + 1e-9).sum() for own, limit in zip(found, kth(), strict=True)]) / K)

    return Case(base, queries, metric, recall)


def case_of(data: Any) -> Case:
    """Both rows of one set share its builds."""
    if isinstance(data, str):
        return _narrow(data)
    if "annoy" not in vars(data):
        metric = "angular" if data.metric == "cosine" else data.metric
        data.annoy = Case(data.base, data.queries[:QUERIES], metric, partial(data.recall, k=K))
    return data.annoy


def building(data: Any) -> Iterator[Figure]:
    """`add_item` in a loop with lists, and then `build` with 50 trees on two threads."""
    built = case_of(data).built
    (adding, growing, peak), theirs = built[US], built[PEER]
    note = f"add_item {adding:.2f} s against {theirs[0]:.2f} s; peak {peak:,.0f} MB against {theirs[2]:,.0f} MB"
    yield Figure("add and build", "s", adding + growing, {PEER: theirs[0] + theirs[1]}, least=2, note=note)


def small(data: Any) -> Iterator[Figure]:
    """The same with the first 5,000 items and 10 trees, as the best of five."""
    case = case_of(data)
    builds = {side: partial(case.build, kind, case.base[:5000], 10) for side, kind in kinds().items()}
    seconds = {side: 1000 * min(sum(build()[1:]) for _ in range(5)) for side, build in builds.items()}
    yield Figure("add and build", "ms", seconds.pop(US), seconds, least=2)


def queries(data: Any) -> Iterator[Figure]:
    """One list a call for 10 neighbours, on one thread, each side on the file of 50 trees that it saved and loaded.
    The 1,000 queries run once before the timing, so the drop-in has made its codes. "Just loaded" is their first run
    after a plain `load`, making the codes included, and "no codes" forbids them."""
    case = case_of(data)
    lists, indexes = case.queries.tolist(), {side: case.loaded(side) for side in kinds()}

    def search(index: Any, search_k: int) -> list[list[int]]:
        return [index.get_nns_by_vector(vector, K, search_k) for vector in lists]

    curves: dict[str, dict[int, tuple[float, float]]] = {side: {} for side in indexes}
    for search_k in (COMPARED[0] * 2**power // 4 for power in range(11)):
        due = [
            side for side, curve in curves.items() if search_k <= COMPARED[1] or max(curve.values())[0] < RECALLS[-1]
        ]
        calls = {side: partial(search, indexes[side], search_k) for side in due}
        first = {side: timed(call) for side, call in calls.items()}
        again = race({side: call for side, call in calls.items() if first[side][0] < 1})
        for side, (seconds, found) in first.items():
            recall = case.recall([np.array(ids) for ids in found])
            curves[side][search_k] = recall, min(seconds, again.get(side, seconds)) / len(lists) * 1e6
    for recall in RECALLS:
        ours, theirs = (seconds_at(list(curves[side].values()), recall) for side in (US, PEER))
        yield Figure(f"recall {recall:.2f}", "µs a query", ours, {PEER: theirs}, least=3)
    for search_k in COMPARED:
        (ours, our_time), (theirs, their_time) = curves[US][search_k], curves[PEER][search_k]
        note = f"recall {ours:.3f} against {theirs:.3f}, in {our_time:,.0f} µs against {their_time:,.0f} µs"
        yield Figure(
            f"search_k {search_k:,}", "% missed", 100 * (1 - ours), {PEER: 100 * (1 - theirs)}, most=1, note=note
        )
    fresh = {side: kind(case.base.shape[1], case.metric) for side, kind in kinds().items()}
    for side, index in fresh.items():
        index.load(case.path(side))
    early = {side: timed(partial(search, index, COMPARED[1]))[0] / len(lists) * 1e6 for side, index in fresh.items()}
    yield Figure(f"search_k {COMPARED[1]:,}, just loaded", "µs a query", early.pop(US), early)
    bare = AnnoyIndex(case.base.shape[1], case.metric)
    bare.max_code_bytes = 0
    bare.load(case.path(US))
    seconds = race({US: partial(search, bare, COMPARED[1])})[US] / len(lists) * 1e6
    yield Figure(f"search_k {COMPARED[1]:,}, no codes", "µs a query", seconds, {PEER: curves[PEER][COMPARED[1]][1]})


def narrow(name: str) -> Iterator[Figure]:
    """The same on short vectors, as recommenders have: wordnet's first principal components, or the signs of
    random projections under hamming."""
    yield from building(name)
    yield from queries(name)


ROWS = {
    "dropin-build": Row("Building", building),
    "dropin-small": Row("Small builds", small, ("wordnet", "angular-32", "manhattan-64", "hamming-256")),
    "dropin-query": Row("Queries", queries),
    "dropin-narrow": Row("Short vectors", narrow, ("angular-32", "dot-64", "manhattan-64", "hamming-256")),
}
