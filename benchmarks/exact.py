"""The exact suite. Each function measures one table, which its docstring introduces in the docs."""

import math
import os
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import faiss
import numpy as np
from threadpoolctl import threadpool_limits

import nearbound

from . import exact_peers as peers
from .measure import US, Sides, cost, race, timed
from .results import Figure, Row
from .sets import TIE, VectorSet

K, THREADS = 10, (1, 2)
FLAT = "Faiss IndexFlat"
SINGLES = 50
SIMILAR_ROWS = 20_000
PRELUDE = "import nearbound, numpy; base, queries = numpy.load('base.npy', 'r'), numpy.load('queries.npy'); "


@dataclass
class Bench:
    """One set, with the indexes that its rows share."""

    data: VectorSet
    instructions: str

    @cached_property
    def index(self) -> "nearbound.Index":
        return nearbound.Index(self.data.base, metric=self.data.metric)

    @cached_property
    def flat(self) -> faiss.Index:
        return peers.flat(self.data.for_peers[0], self.data.metric)

    @cached_property
    def radius(self) -> float:
        # The nudge keeps the radius off any row's distance, where rounding would decide.
        return float(np.median(self.data.true_distances[:, K - 1]) * (1 + 1000 * TIE))


def duel(
    ours: Callable, rivals: Sides | Callable[[int], Sides], count: int, case: str = "", **target: float
) -> Iterator[Figure]:
    """Race ours(threads=) against the rivals at each thread count, where a call answers count queries."""
    for threads in THREADS:
        with threadpool_limits(threads):
            seconds = race({US: partial(ours, threads=threads), **(rivals(threads) if callable(rivals) else rivals)})
        each = {name: total / count * 1e6 for name, total in seconds.items()}
        label = f"{case}{', ' if case else ''}{threads} thread{'s' * (threads > 1)}"
        yield Figure(label, "µs a query", each.pop(US), each, **target)


def one_by_one(search: Callable, queries: np.ndarray, *arguments: Any) -> Callable[..., list]:
    return lambda **options: [search(query, *arguments, **options) for query in queries]


def against_flat(bench: Bench, k: int, case: str = "", **target: float) -> Iterator[Figure]:
    queries, rival = bench.data.queries, peers.batches(FLAT, bench.flat.search, bench.data.for_peers[1], k)
    return duel(partial(bench.index.search, queries, k), rival, len(queries), case, **target)


def correct(bench: Bench) -> Iterator[Figure]:
    """Queries whose rows or distances differ from a float64 brute force, up to ties. Any fails the run."""
    data, index = bench.data, bench.index
    own = data.own_rows(SIMILAR_ROWS, 500)
    similar = nearbound.Index(own.base, metric=own.metric).similar(k=K)
    singles = one_by_one(index.search, data.queries[:200], K)()
    answers = {
        "batch": (data, *index.search(data.queries, K)),
        "k=100": (data, *index.search(data.queries, 100)),
        "one a call": (data, np.array([hit.ids for hit in singles]), np.array([hit.distances for hit in singles])),
        "one-off": (data, *nearbound.search(data.queries, data.base, K, metric=data.metric)),
        "similar": (own, similar.ids[:500], similar.distances[:500]),
    }
    wrong = {case: solved.wrong(ids, distances) for case, (solved, ids, distances) in answers.items()}
    inside = data.true_distances <= bench.radius
    wrong["within"] = sum(
        # Where all the stored truth lies inside the radius, further rows may too.
        not (set(hit.ids) >= set(true) if near.all() else set(hit.ids) == set(true[near]))
        for hit, true, near in zip(index.within(data.queries, bench.radius), data.truth, inside, strict=True)
    )
    note = ", ".join(case for case, count in wrong.items() if count)
    yield Figure(", ".join(wrong), "wrong", sum(wrong.values()), most=0, note=note)


def batch(bench: Bench) -> Iterator[Figure]:
    """All the queries in one call."""
    return against_flat(bench, K, least=5 if bench.instructions == "avx512-vnni" else 3)


def single(bench: Bench) -> Iterator[Figure]:
    """50 queries, against the fastest of `IndexFlat` and three settings of `IndexFlatPanorama` (levels/batch size)."""
    base, queries = bench.data.for_peers
    searches = {**peers.panoramas(base), FLAT: bench.flat.search}
    rivals = {name: one_by_one(search, queries[:SINGLES, None], K) for name, search in searches.items()}
    return duel(one_by_one(bench.index.search, bench.data.queries[:SINGLES], K), rivals, SINGLES, least=4)


def one_off(bench: Bench) -> Iterator[Figure]:
    """`nearbound.search` on all the queries, with its preparation."""
    data, (base, queries) = bench.data, bench.data.for_peers
    rival = peers.batches("faiss.knn", faiss.knn, queries, base, K, peers.FAISS_METRICS[data.metric])
    ours = partial(nearbound.search, data.queries, data.base, K, metric=data.metric)
    return duel(ours, rival, len(queries), least=2)


def one_off_single(bench: Bench) -> Iterator[Figure]:
    """`nearbound.search` on one query. Obvious NumPy calls `linalg.norm`; tuned NumPy makes no temporary matrix."""
    data, queries = bench.data, bench.data.queries[:2]
    ours = one_by_one(partial(nearbound.search, metric=data.metric), queries, data.base, K)
    for name, rival, target in (("obvious", peers.numpy_obvious, {"least": 1}), ("tuned", peers.numpy_tuned, {})):
        yield from duel(ours, {"NumPy": one_by_one(rival, queries, data.base, data.metric, K)}, 2, name, **target)


def k100(bench: Bench) -> Iterator[Figure]:
    """All the queries in one call."""
    return against_flat(bench, 100, least=3)


def similar(bench: Bench) -> Iterator[Figure]:
    """`similar()` on an index of each set's first 20,000 rows."""
    base, metric = bench.data.for_peers[0][:SIMILAR_ROWS], bench.data.metric
    ours = partial(nearbound.Index(bench.data.base[:SIMILAR_ROWS], metric=metric).similar, k=K)
    return duel(ours, peers.batches(FLAT, peers.flat(base, metric).search, base, K + 1), len(base), least=3)


def within(bench: Bench) -> Iterator[Figure]:
    """`within` against `range_search`. The radius is the median distance to the tenth neighbour."""
    data, radius = bench.data, bench.radius
    threshold = 1 - radius if data.metric == "cosine" else radius**2
    rival = peers.batches(FLAT, bench.flat.range_search, data.for_peers[1], threshold)
    return duel(partial(bench.index.within, data.queries, radius), rival, len(data.queries), least=3)


def ts_ss(bench: Bench) -> Iterator[Figure]:
    """A batch under TS-SS, against our own time under cosine."""
    data = bench.data
    ours, cosine = (partial(nearbound.Index(data.base, metric=m).search, data.queries, K) for m in ("ts-ss", "cosine"))
    return duel(ours, lambda threads: {"cosine": partial(cosine, threads=threads)}, len(data.queries), most=1.5)


def lp(data: VectorSet, metric: str, p: int, rows: int, queries: int) -> Iterator[Figure]:
    base, asked = data.base[:rows], data.queries[:queries]
    options = {"metric": metric, "p": p} if metric == "minkowski" else {"metric": metric}
    rivals = {threads: peers.lp_sides(asked, base, metric, p, K, threads) for threads in THREADS}
    calls = {
        "pairwise": partial(nearbound.pairwise, asked, base, **options),
        "search": partial(nearbound.Index(base, **options).search, asked, K),
    }
    for case, ours in calls.items():
        yield from duel(ours, lambda threads, case=case: rivals[threads][case], len(asked), case, least=2)


def manhattan(bench: Bench) -> Iterator[Figure]:
    """64 queries and the first 20,000 rows, against the fastest of SciPy, scikit-learn and Faiss."""
    return lp(bench.data, "manhattan", 1, 20_000, 64)


def minkowski(bench: Bench) -> Iterator[Figure]:
    """p=3, on 16 queries and the first 4,000 rows, against the same three."""
    return lp(bench.data, "minkowski", 3, 4_000, 16)


def unprunable(bench: Bench) -> Iterator[Figure]:
    """500 queries on 50,000 x 256 isotropic noise, and on as many equal rows. The plain scan is `method="plain"`."""
    data = bench.data
    ours = partial(bench.index.search, data.queries, K)
    plain = partial(nearbound.Index(data.base, metric=data.metric, method="plain").search, data.queries, K)
    yield Figure("batch", "wrong", data.wrong(*ours()), most=0)
    yield from against_flat(bench, K, "Faiss")
    yield from duel(ours, lambda n: {"plain scan": partial(plain, threads=n)}, len(data.queries), "plain", least=1)


def memory(bench: Bench) -> Iterator[Figure]:
    """On two threads. A peak is resident memory above the level before the call."""
    data = bench.data
    bench.index.search(data.queries, K)  # compiles
    ours, index = cost(partial(nearbound.Index, data.base, metric=data.metric, threads=2))
    theirs, _ = cost(partial(peers.flat, data.for_peers[0], data.metric))
    search, _ = cost(partial(index.search, data.queries, K, threads=2))
    matrix = {"queries x rows, float32": len(data.queries) * len(data.base) * 4 / 1e6}
    note = f"{ours.kept:,.0f} MB resident"
    yield Figure("index", "MB", index.nbytes / 1e6, {"float32 vectors": data.base.nbytes / 1e6}, most=1.3, note=note)
    yield Figure("build", "s", ours.seconds, {FLAT: theirs.seconds})
    yield Figure("peak in the build", "MB", ours.peak, {FLAT: theirs.peak}, most=math.inf)
    yield Figure("peak in a batch", "MB", search.peak, matrix, most=1)


def startup(bench: Bench) -> Iterator[Figure]:
    """Whole processes. Cold has an empty compilation cache. Small is 10 queries on 1,000 rows; large is all of both."""
    scripts = {
        "import and a small search": ("nearbound.search(queries[:10], base[:1000])", 12, 1.2),
        "import, a large index and a search": ("nearbound.Index(base).search(queries)", None, None),
    }
    run = partial(subprocess.run, check=True, capture_output=True)
    command = [Path(sysconfig.get_path("scripts")) / "nearbound", "--help"]
    yield Figure("`nearbound --help`", "s", race({US: partial(run, command)})[US], most=0.3)
    for case, (call, cold, warm) in scripts.items():
        with tempfile.TemporaryDirectory() as folder:
            np.save(Path(folder) / "base.npy", bench.data.base)
            np.save(Path(folder) / "queries.npy", bench.data.queries)
            script = PRELUDE + call
            start = partial(
                run, [sys.executable, "-c", script], cwd=folder, env=os.environ | {"NUMBA_CACHE_DIR": folder}
            )
            yield Figure(f"{case}, cold", "s", timed(start)[0], most=cold)
            yield Figure(f"{case}, warm", "s", race({US: start})[US], most=warm)


ROWS = {
    "correct": Row("Right answers", correct),
    "batch": Row("A batch", batch),
    "single": Row("One query a call", single),
    "one-off": Row("One-off search of a batch", one_off),
    "one-off-single": Row("One-off search of one query", one_off_single),
    "k100": Row("100 neighbours", k100),
    "similar": Row("Every row's neighbours", similar),
    "within": Row("Within a radius", within),
    "ts-ss": Row("TS-SS", ts_ss),
    "manhattan": Row("Manhattan", manhattan),
    "minkowski": Row("Minkowski", minkowski),
    "memory": Row("Build time and memory", memory),
    "unprunable": Row("Data that cannot be pruned", unprunable, ("noise", "equal")),
    "startup": Row("Start-up", startup, ("noise",)),
}
