"""Builds and searches beyond memory, on synthetic rows. The files stay in the cache of vector sets."""

import json
import math
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from .. import synthetic
from ..measure import US, race, timed
from ..results import Figure, Row

K, RECALL, THREADS = 10, 0.95, 2
SCORED, MANY = 2000, 10_000  # queries with a truth, and in the larger batch
SIZES = {"10M": (10**7, "float32", 2), "100M": (10**8, "int8", 12)}  # rows, their type, and the GB allowed
BUILD = """
import json, sys, time
import nearbound
from benchmarks.measure import resident
nearbound.build(*sys.argv[1:], metric="euclidean", recall=0.95, threads=2)
print(json.dumps([time.process_time(), resident()[1]]))
"""


def hardness(_: str) -> Iterator[Figure]:
    """As many synthetic rows as the real set has, in the first column of figures. Intrinsic dimension is the maximum-likelihood estimate from 100 neighbours. Contrast is the mean distance over that of the 10th neighbour. Rows scanned are those in the fewest of 1,500 k-means lists, by Faiss, that hold 95% of the 10 nearest."""  # noqa: E501
    import faiss

    import nearbound

    def facts(rows: np.ndarray, queries: np.ndarray) -> list[float]:
        ids, distances = nearbound.search(queries, rows, 100, metric="euclidean")
        dimension = np.median(-1 / np.log(distances[:, :-1].clip(1e-9) / distances[:, -1:]).mean(axis=1))
        usual = nearbound.pairwise(queries, rows[::500], metric="euclidean").mean(axis=1)
        (lists := faiss.Kmeans(synthetic.DIM, 1500, niter=8, max_points_per_centroid=64)).train(rows)
        labels, order = lists.assign(rows)[1], lists.index.search(queries, 1500)[1]
        ranks = np.take_along_axis(np.argsort(order), labels[ids[:, :K]], axis=1)
        scanned = np.bincount(labels)[order[:, : int(np.quantile(ranks, RECALL)) + 1]].sum(axis=1).mean()
        spectrum = np.linalg.eigvalsh(np.cov(rows[::4].T))
        top = 100 * spectrum[-10:].sum() / spectrum.sum()
        index = nearbound.Index(rows, "euclidean", recall=RECALL, method="partitions")
        streamed = index._state.segments[0].whole.planner.choose(K, RECALL, 1).work.traffic / 1e3
        return list(map(float, (top, dimension, np.median(usual / distances[:, K - 1].clip(1e-9)), scanned, streamed)))

    real, mixture = synthetic.real(), synthetic.Mixture.cached()
    cases = {"variance in 10 axes": "%", "intrinsic dimension": "", "contrast": "", "scanned by Faiss's lists": "rows"}
    cases["codes read by our partitions at recall 0.95"] = "kB"
    both = facts(mixture.draw(len(real[0]), 1), mixture.queries(SCORED)), facts(*real)
    for (case, unit), ours, theirs in zip(cases.items(), *both, strict=True):
        yield Figure(case, unit, ours, {"the real rows": theirs}, most=math.inf)


def _files(size: str) -> tuple[Path, Path]:
    source = synthetic.on_disk(*SIZES[size][:2])
    return source, source.with_suffix(".nearbound")


def _build(size: str) -> tuple[float, float, float]:
    """Seconds, CPU seconds and peak MB."""
    command = [sys.executable, "-c", BUILD, *map(str, _files(size)), f"{SIZES[size][2]}GB"]
    seconds, printed = timed(partial(subprocess.check_output, command))
    return seconds, *json.loads(printed)


def _build_figures(size: str) -> Iterator[Figure]:
    (_, dtype, memory), (seconds, cpu, peak) = SIZES[size], _build(size)
    if size == "10M":
        yield Figure("time", "s", seconds, most=180)
    yield Figure("CPU time", "s", cpu)
    yield Figure("peak resident memory", "MB", peak, most=1000 * memory)
    yield Figure("file", "MB", _files(size)[1].stat().st_size / 1e6, note=f"{dtype} vectors")


def build(size: str) -> Iterator[Figure]:
    """A new process builds from a .npy file for recall 0.95, on two threads, with its kernels already compiled."""
    return _build_figures(size)


def huge_build(size: str) -> Iterator[Figure]:
    """The same, which takes 35 GB of disk. Other work shared the machine, so only CPU time is given."""
    return _build_figures(size)


def _opened(size: str, scored: int) -> tuple:
    """The index, queries, and the true k-th distances of the first `scored`, by its exact search."""
    import nearbound

    if not (path := _files(size)[1]).exists():
        _build(size)
    index, queries = nearbound.load(path, threads=THREADS), synthetic.Mixture.cached().queries(MANY)
    if not (kept := path.with_suffix(".truth.npy")).exists():
        np.save(kept, index.search(queries[:scored], K, recall=1).distances[:, -1:])
    return index, queries, np.load(kept)


def single(size: str) -> Iterator[Figure]:
    """One query a call on one thread, each a different one, once the pages that they read are in memory."""
    index, queries, truth = _opened(size, SCORED if size == "10M" else SCORED // 2)
    for _ in range(2):
        seconds, found = [], []
        for query in queries[: len(truth)]:
            start = time.perf_counter()
            found.append(index.search(query, K, threads=1).distances)
            seconds.append(time.perf_counter() - start)
    yield Figure("mean", "ms", 1e3 * float(np.mean(seconds)), most=1 if size == "10M" else 5)
    yield Figure("99th percentile", "ms", 1e3 * float(np.quantile(seconds, 0.99)))
    yield Figure("recall", "", float((np.array(found) <= truth).mean()), least=RECALL)
    exact = race({US: lambda: index.search(queries[0], K, recall=1)})[US]
    yield Figure("exact, on two threads", "ms", 1e3 * exact)


def batch(size: str) -> Iterator[Figure]:
    """One call on two threads, against the fastest of Faiss's settings that reach our recall, interpolated to it."""
    import faiss

    from .. import scale_peers

    faiss.omp_set_num_threads(THREADS)
    (index, queries, truth), source = _opened(size, SCORED), _files(size)[0]
    rows, scored = np.load(source, "r"), queries[:SCORED]

    def recall_of(ids: np.ndarray) -> float:
        distances = np.linalg.norm(rows[ids].astype(np.float64) - scored[:, None], axis=2)
        return float((distances <= truth * (1 + 1e-11)).mean())

    wanted, reached = recall_of(index.search(scored, K).ids), []
    for name, search in scale_peers.settings(source, K):
        if ends := scale_peers.around(wanted, lambda probes, search=search: recall_of(search(scored, probes))):
            reached.append((timed(partial(search, scored, ends[0][0]))[0], name, search, ends))
    finalists = sorted(reached, key=lambda setting: setting[0])[:3]
    for some in (scored, queries):
        sides = {f"{name} {n}": partial(search, some, n) for _, name, search, ends in finalists for n, _ in ends}
        times = race({US: partial(index.search, some, K), **sides})
        each = 1e6 / len(some)
        peers = {name: each * sum(times[f"{name} {n}"] * w for n, w in ends) for _, name, _, ends in finalists}
        yield Figure(f"{len(some):,} queries", "µs", each * times[US], peers, least=2, note=f"recall {wanted:.3f}")


ROWS = {
    "hardness": Row("How hard the synthetic rows are", hardness, ("472,876",)),
    "large-build": Row("Building 10 million rows", build, ("10M",)),
    "large-single": Row("One query in 10 million rows", single, ("10M",)),
    "large-batch": Row("A batch in 10 million rows", batch, ("10M",)),
    "huge-build": Row("Building 100 million rows", huge_build, ("100M",)),
    "huge-single": Row("One query in 100 million rows", single, ("100M",)),
}
