"""The approximate suite. Each function measures one table, which its docstring introduces in the docs."""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

import nearbound

from .approximate_peers import CONTENDERS, THREADS
from .measure import ROUNDS, US, Cost, race, timed
from .results import Figure, Row
from .sets import VectorSet, without_self
from .worker import Worker

SLOW = 1e-3  # seconds a query: a curve ends here, and a point a quarter as slow is timed only once
ALL_ROWS = 120_000
# PyNNDescent's n_neighbors and n_iters (None is its default), by rising effort
DESCENTS = ((16, 1), (16, 3), (16, None), (22, None), (30, None), (44, None), (64, None))

Curve = list[tuple[float, float]]  # (recall, seconds a query), by rising effort


@dataclass
class Bench:
    """One set, with each side's index built once, on first use."""

    data: VectorSet
    peers: list[str]
    pythons: dict[str, str]  # for the peers that live in another environment
    workers: dict[str, Worker] = field(default_factory=dict)
    costs: dict[str, Cost] = field(default_factory=dict)  # by label
    curves: dict[str, dict[str, Curve]] = field(default_factory=dict)  # by row and label, for the plots

    def start(self, names: list[str]) -> list[str]:
        """Build those of the named indexes that are not yet built, and return those that are installed."""
        for name in names:
            if name in self.workers:
                continue
            worker, label = Worker(self.pythons.get(name, sys.executable)), CONTENDERS[name].label
            if worker("installed", name):
                rows = (self.data.base, self.data.queries) if name == US else self.data.for_peers
                self.workers[name], self.costs[label] = worker, worker("build", name, *rows, self.data.metric)
            else:
                print(f"skipping {label}: the module {CONTENDERS[name].module} is not installed")
                self.peers.remove(name)
                worker.close()
        return [name for name in names if name in self.workers]

    def sweep(self, k: int, single: bool, goal: float) -> dict[str, Curve]:
        """Raise each side's effort until it reaches the goal, then time the points again, the sides in turn."""
        points: dict[str, dict[float, tuple[float, float]]] = {name: {} for name in self.start([US, *self.peers])}
        for name, curve in points.items():
            self.workers[name]("run", k, CONTENDERS[name].efforts[0], single)  # compiles
            for effort in CONTENDERS[name].efforts:
                seconds, ids = self.workers[name]("run", k, effort, single)
                curve[effort] = self.data.recall(ids, k), seconds
                if curve[effort][0] >= goal or (seconds > SLOW and name != US):
                    break
        for _ in range(ROUNDS - 1):
            for name, curve in points.items():
                for effort, (recall, seconds) in curve.items():
                    if seconds < SLOW / 4 or name == US:
                        curve[effort] = recall, min(seconds, self.workers[name]("run", k, effort, single)[0])
        return {CONTENDERS[name].label: list(curve.values()) for name, curve in points.items()}

    def close(self) -> None:
        for worker in self.workers.values():
            worker.close()


def frontier(curve: Curve) -> Curve:
    """The points that no other beats on both recall and time."""
    return sorted({(r, s) for r, s in curve if not any(r2 >= r and s2 < s for r2, s2 in curve)})


def seconds_at(curve: Curve, recall: float) -> float:
    """Interpolate log time against the log of the share missed, where curves are nearly straight."""
    recalls, seconds = np.array(frontier(curve)).T
    if recalls[-1] < recall:
        return math.inf
    return math.exp(np.interp(-math.log(1 - recall), -np.log(np.maximum(1 - recalls, 1e-4)), np.log(seconds)))


def speeds(bench: Bench, row: str, k: int, recalls: tuple[float, ...], least: float) -> Iterator[Figure]:
    curves = bench.curves[row] = bench.sweep(k, row == "single", max(recalls))
    for recall in recalls:
        each = {label: seconds_at(curve, recall) * 1e6 for label, curve in curves.items()}
        yield Figure(f"recall {recall:.2f}", "µs a query", each.pop(US), each, least=least)


def batch(bench: Bench) -> Iterator[Figure]:
    """All the queries in one call on two threads, against the fastest peer at each measured recall."""
    return speeds(bench, "batch", 10, (0.9, 0.95, 0.99), 2)


def single(bench: Bench) -> Iterator[Figure]:
    """1,000 queries on one thread."""
    return speeds(bench, "single", 10, (0.95, 0.99), 1.5)


def k100(bench: Bench) -> Iterator[Figure]:
    """All the queries in one call on two threads."""
    return speeds(bench, "k100", 100, (0.95,), 2)


def build(bench: Bench) -> Iterator[Figure]:
    """One build on two threads. Ours includes calibration, and follows an untimed build that compiles."""
    bench.start([US, *bench.peers])
    ours = bench.costs[US]
    for label, theirs in bench.costs.items():
        if label != US:
            least = 4 if label.startswith("SymphonyQG") else 2 if label == "Faiss HNSW" else None
            note = f"peak {ours.peak:,.0f} MB against {theirs.peak:,.0f} MB"
            yield Figure(label, "s", ours.seconds, {label: theirs.seconds}, least=least, note=note)
    if len(bench.costs) == 1:
        yield Figure("alone", "s", ours.seconds, note=f"peak {ours.peak:,.0f} MB")


def memory(bench: Bench) -> Iterator[Figure]:
    """Resident memory that the build leaves, with the index's copy of the vectors. 8-bit SymphonyQG keeps none."""
    bench.start([US, *bench.peers])
    base, ours = bench.data.base, bench.costs[US].kept
    most = 1.6 if base.shape[1] >= 384 else math.inf
    yield Figure("vectors", "MB", ours, {"float32 vectors": base.nbytes / 1e6}, most=most)
    for label, theirs in bench.costs.items():
        if label.startswith("SymphonyQG"):
            yield Figure(label, "MB", ours, {label: theirs.kept}, most=1)


def delivered(bench: Bench) -> Iterator[Figure]:
    """The least of delivered minus asked recall, on queries that the build never saw."""
    bench.start([US])
    for k in (1, 10, 100):
        for mode in ("batch", "single"):
            run = partial(bench.workers[US], "run", k)
            got = {asked: bench.data.recall(run(asked, mode == "single")[1], k) for asked in (0.8, 0.9, 0.95, 0.99)}
            note = ", ".join(f"{asked} → {recall:.3f}" for asked, recall in got.items())
            margin = round(min(recall - asked for asked, recall in got.items()), 6)
            yield Figure(f"k={k}, {mode}", "", margin, least=-0.01, note=note)


def all_rows(bench: Bench) -> Iterator[Figure]:
    """15 neighbours of each row (the first 120,000 of a larger set) at recall 0.95, by `nearbound.similar`,
    build included, both warm."""
    from pynndescent import NNDescent

    own = bench.data.own_rows(ALL_ROWS, 1000)

    def ours(asked: float) -> np.ndarray:
        return nearbound.similar(own.base, 15, own.metric, recall=asked, threads=THREADS).ids

    def descent(effort: tuple[int, int | None], rows: int = ALL_ROWS) -> np.ndarray:
        index = NNDescent(own.base[:rows], own.metric, n_neighbors=effort[0], n_iters=effort[1], n_jobs=THREADS)
        return without_self(index.neighbor_graph[0])

    def seconds(side: Callable, efforts: tuple) -> float:
        curve = []
        for effort in efforts:
            spent, ids = timed(partial(side, effort))
            curve.append((own.recall(ids[: len(own.truth)], 15), spent))
            if curve[-1][0] >= 0.95:
                break
        return seconds_at(curve, 0.95)

    ours(0.9)  # these two compile
    descent(DESCENTS[0], 5000)
    theirs = seconds(descent, DESCENTS)
    yield Figure("", "s", seconds(ours, (0.8, 0.85, 0.9, 0.93, 0.95, 0.97, 1.0)), {"PyNNDescent": theirs}, least=3)


def growth(bench: Bench) -> Iterator[Figure]:
    """Our build of the whole set, against that of its first tenth."""
    base = bench.data.base
    index = partial(nearbound.Index, metric=bench.data.metric, recall=0.95, threads=THREADS)
    each = race({US: partial(index, base), "a tenth of the rows": partial(index, base[: len(base) // 10])})
    yield Figure("", "s", each.pop(US), each, most=15)


ROWS = {
    "batch": Row("A batch", batch),
    "single": Row("One query a call", single),
    "k100": Row("100 neighbours", k100),
    "build": Row("Build time and peak memory", build),
    "memory": Row("Memory", memory),
    "delivered": Row("Recall delivered", delivered),
    "all-rows": Row("Every row's neighbours", all_rows),
    "growth": Row("Ten times the rows", growth),
}
