"""The suite for an index in use: filters, changes and files. Each function's docstring introduces its table."""

import errno
import math
import os
import signal
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

import nearbound

from . import living_peers
from .approximate import Curve, seconds_at
from .approximate_peers import THREADS
from .living_peers import K
from .measure import US, race, timed
from .results import Figure, Row
from .sets import DEPTH, VectorSet

ASKED, QUERIES = 0.95, 1000
OUR_EFFORTS = (0.8, 0.88, 0.92, 0.95, 0.97, 0.99, 1.0)
USES_TO_SETTLE = 12  # batches, after which a filter has prepared all that it will
KILLS = 200


@dataclass
class Bench:
    data: VectorSet
    scratch: tempfile.TemporaryDirectory = field(default_factory=tempfile.TemporaryDirectory)

    def index(self, rows: np.ndarray | None, recall: float = ASKED, **options: Any) -> nearbound.Index:
        return nearbound.Index(rows, self.data.metric, recall=recall, threads=THREADS, **options)

    @property
    def queries(self) -> np.ndarray:
        return self.data.queries[:QUERIES]

    @cached_property
    def ranks(self) -> dict[str, np.ndarray]:
        """Each row's place in a random order, and in one that goes cluster by cluster."""
        by_cluster = np.argsort(living_peers.clusters(self.data.for_peers[0]), kind="stable")
        return {"random": np.random.default_rng(0).permutation(len(by_cluster)), "cluster": np.argsort(by_cluster)}

    def scorer(self, rows: np.ndarray) -> Callable[[np.ndarray], float]:
        """The recall of an answer, in row numbers of the whole set, where only these rows count."""
        part = VectorSet.solve(self.data.base[rows], self.queries, self.data.metric)
        places = np.full(len(self.data.base) + 1, -1)  # the last is for a peer's -1
        places[rows] = np.arange(len(rows))
        return lambda ids: part.recall(places[ids], K)

    def searches(self, index: nearbound.Index) -> dict[str, Callable]:
        return {
            "batch": partial(index.search, self.queries),
            "single": lambda: [index.search(query, threads=1) for query in self.queries],
        }

    def path(self, name: str) -> Path:
        return Path(self.scratch.name, name)

    def close(self) -> None:
        self.scratch.cleanup()


def seconds_to_reach(search: Callable, queries: np.ndarray, efforts: tuple, score: Callable, rival: float) -> float:
    """Seconds a query at the asked recall; infinite once the side falls behind a `rival` without reaching it."""
    curve: Curve = []
    for effort in efforts:
        seconds, ids = timed(partial(search, queries, effort))
        if not curve or seconds / len(queries) < 2 * rival:
            seconds = min(seconds, timed(partial(search, queries, effort))[0])
        curve.append((score(ids), seconds / len(queries)))
        if curve[-1][0] >= ASKED or curve[-1][1] > rival:
            break
    return seconds_at(curve, ASKED)


def filters(bench: Bench) -> Iterator[Figure]:
    """1,000 queries in one call on two threads, at recall 0.95. A filter's first call includes evaluating it and
    whatever it prepares, and asks for 0.95; the steady state follows twelve calls. Peers get their selector free."""
    (base, their_queries), ranks, queries = bench.data.for_peers, bench.ranks, bench.queries
    index = bench.index(bench.data.base, metadata=ranks)
    peers = [
        *living_peers.faiss_indexes(base, ranks, QUERIES),
        *living_peers.lance_indexes(base, ranks, QUERIES, bench.path("lance")),
    ]

    def ours(where: tuple, queries: np.ndarray, recall: float = ASKED) -> np.ndarray:
        return index.search(queries, K, where=where, recall=recall).ids

    for share in (0.5, 0.1, 0.01, 0.001):
        count = max(int(share * len(base)), DEPTH + 1)
        for _ in range(USES_TO_SETTLE):  # compiles, on a filter that is not measured
            ours(("random", ">=", len(base) - count), queries)
        for column in ranks:
            where, score = (column, "<", count), bench.scorer(np.flatnonzero(ranks[column] < count))
            lone = timed(partial(ours, (column, "<=", count - 1), queries[0]))[0]  # the same rows, under another name
            first, ids = timed(partial(ours, where, queries))
            theirs: dict[str, float] = {}
            for peer in peers:
                search, rival = peer.under(column, count), min(theirs.values(), default=math.inf)
                theirs[peer.label] = seconds_to_reach(search, their_queries[: peer.queries], peer.efforts, score, rival)
            for _ in range(USES_TO_SETTLE):
                settled = ours(where, queries)
            steady = seconds_to_reach(partial(ours, where), queries, OUR_EFFORTS, score, math.inf)
            case, each = f"{share:.1%} {column}", {label: seconds * 1e6 for label, seconds in theirs.items()}
            note = f"recall {score(ids):.3f}; one query alone takes {lone * 1e3:.1f} ms"
            yield Figure(f"{case}, first call", "µs a query", first / QUERIES * 1e6, each, note=note)
            note = f"asked 0.95, got {score(settled):.3f}"
            yield Figure(f"{case}, steady", "µs a query", steady * 1e6, each, least=2, note=note)


def against_fresh(bench: Bench, case: str, index: nearbound.Index) -> Iterator[Figure]:
    """The ids are row numbers of the set."""
    score, ours = bench.scorer(index.ids), bench.searches(index)
    fresh = bench.searches(bench.index(bench.data.base[index.ids], ids=index.ids))
    recall = min(score(ours["batch"]().ids), score(np.array([found.ids for found in ours["single"]()])))
    yield Figure(f"{case}: recall less 0.95", "", round(recall - ASKED, 6), least=-0.01)
    for mode in ours:
        each = race({US: ours[mode], "a fresh build": fresh[mode]})
        each = {label: seconds / QUERIES * 1e6 for label, seconds in each.items()}
        yield Figure(f"{case}: {mode}", "µs a query", each.pop(US), each, most=1.5)


def churn(bench: Bench) -> Iterator[Figure]:
    """Ten rounds that each replace 20% of the rows. Then 5% more, and then 1% more in single rows with a search
    after each, timed after 100,000 further queries, by which the index has joined its segments."""
    base, random = bench.data.base, np.random.default_rng(0)
    count, unused = int(len(base) / 3.07), iter(random.permutation(len(base)))
    rows = np.fromiter(unused, int, count)
    index = bench.index(base[rows], ids=rows)
    for case, shares in (("ten rounds", [0.2] * 10), ("5% more", [0.05])):
        for share in shares:
            rows = np.fromiter(unused, int, int(share * count))
            index.remove(random.choice(index.ids, len(rows), replace=False))
            index.add(base[rows], rows)
            index.search(base[0])
        yield from against_fresh(bench, case, index)
    for old in random.choice(index.ids, count // 100, replace=False):
        index.remove(old)
        index.search(base[index.add(base[new := next(unused)], new)[0]])
    for _ in range(100):
        index.search(bench.queries)
    yield from against_fresh(bench, "1% more, one by one", index)


def drift(bench: Bench) -> Iterator[Figure]:
    """From 1% of the rows to all of them in 20 steps, cluster by cluster, so that new rows are unlike the old."""
    order = np.argsort(bench.ranks["cluster"])
    first, rest = np.split(order, [len(order) // 100])
    for case, searching in (("100x", False), ("100x, searched after each step", True)):
        index = bench.index(None)
        for rows in (first, *np.array_split(rest, 20)):
            index.add(bench.data.base[rows], rows)
            if searching:
                index.search(bench.data.queries[0])
        yield from against_fresh(bench, case, index)


def adding(bench: Bench) -> Iterator[Figure]:
    """Up to 30,000 rows, one a call on one thread, from an empty index. Ours includes a last, full build."""
    base, theirs = bench.data.base[:30_000], bench.data.for_peers[0][:30_000]

    def costs(add: Callable, rows: np.ndarray) -> list[float]:
        return [timed(partial(list, map(add, part)))[0] / len(part) * 1e6 for part in np.array_split(rows, 10)]

    for count in (50, 2000, len(base)):  # compiles the lone search of each method that a growing index passes through
        list(map(bench.index(base[:count]).search, base[:3]))
    index = nearbound.Index(metric=bench.data.metric, recall=ASKED, threads=1)
    ours, peer = costs(index.add, base), costs(living_peers.hnswlib_adder(base.shape[1], len(base)), theirs)
    building = timed(partial(index.search, base[0]))[0] / len(base) * 1e6
    yield Figure("all", "µs a row", float(np.mean(ours)) + building, {"hnswlib": float(np.mean(peer))}, least=1)
    live = nearbound.Index(metric=bench.data.metric, recall=ASKED, threads=1)
    searched = costs(lambda row: live.add(row)[0] % 100 or live.search(row), base)
    yield Figure(
        "with a search after every 100",
        "µs a row",
        float(np.mean(searched)) + timed(live.compact)[0] / len(base) * 1e6,
        {"hnswlib": float(np.mean(peer))},
        least=1,
    )
    earlier = {"the first half": float(np.mean(ours[:5]))}
    yield Figure("the second half", "µs a row", float(np.mean(ours[5:])), earlier, most=math.inf)


def opening(bench: Bench) -> Iterator[Figure]:
    """`load` and one query, with string ids, the kernels loaded and the file in the page cache. To reach a million,
    each row is a blend of two from the set."""
    base, random = bench.data.base, np.random.default_rng(0)
    rows = base[random.integers(len(base), size=min(10**6, 10 * len(base)))]
    for part in np.array_split(rows, 100):
        part += 0.5 * base[random.integers(len(base), size=len(part))]
    ids, path = [f"document-{n}" for n in range(len(rows))], bench.path("million")
    for recall in (1.0, ASKED):
        bench.index(rows, recall, ids=ids).save(path)
        each = race({US: lambda: nearbound.load(path, threads=THREADS).search(bench.queries[0])})
        case, note = f"{len(rows):,} rows, recall {recall:g}", f"a file of {path.stat().st_size / 1e6:,.0f} MB"
        yield Figure(case, "ms", each[US] * 1e3, most=100, note=note)
        path.unlink()


def labels(bench: Bench) -> Iterator[Figure]:
    """Searches of an index with string ids and two columns of metadata, against one with neither."""
    base = bench.data.base
    ids = [f"document-{n}" for n in range(len(base))]
    ours = bench.searches(bench.index(base, ids=ids, metadata={"title": ids, "year": np.arange(len(base)) % 30}))
    bare = bench.searches(bench.index(base))
    for mode in ours:
        rounds = [race({US: ours[mode], "bare": bare[mode]}) for _ in range(4)]
        each = {label: min(seconds[label] for seconds in rounds) / QUERIES * 1e6 for label in (US, "bare")}
        yield Figure(mode, "µs a query", each.pop(US), each, most=1.1)


def opens_as_one_of(path: Path, indexes: list[nearbound.Index]) -> bool:
    try:
        return len(nearbound.load(path, verify=True)) in map(len, indexes)
    except (OSError, ValueError):
        return False


def kill_while_saving(path: Path, indexes: list[nearbound.Index], delay: float) -> None:
    with warnings.catch_warnings(action="ignore"):  # about other libraries' threads, which the child never uses
        child = os.fork()
    if not child:
        try:
            while True:
                for index in indexes:
                    index.save(path)
        finally:
            os._exit(1)
    time.sleep(delay)
    os.kill(child, signal.SIGKILL)
    if os.waitpid(child, 0)[1] != signal.SIGKILL:
        raise SystemExit("a saving process ended before it was killed")


def failures(bench: Bench) -> Iterator[Figure]:
    """Files that do not open whole after SIGKILL at a random moment of a loop of saves, or after a save on a full
    tmpfs, which needs the right to mount one."""
    indexes, path = [bench.index(bench.data.base[:count], 1.0) for count in (2000, 4000)], bench.path("killed")
    seconds = sum(min(timed(partial(index.save, path))[0] for _ in range(2)) for index in indexes)
    broken = 0
    for delay in np.random.default_rng(0).uniform(0.5, 2, KILLS) * seconds:
        kill_while_saving(path, indexes, delay)
        broken += not opens_as_one_of(path, indexes)
    yield Figure(f"{KILLS} kills", "wrong", broken, most=0)

    (disk := bench.path("disk")).mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={path.stat().st_size}", "tmpfs", disk]).returncode:
        print("skipping the full disk: cannot mount a tmpfs")
        return
    try:
        old, refused = bench.index(bench.data.base[:500], 1.0), False
        old.save(disk / "index")
        try:
            indexes[1].save(disk / "index")
        except OSError as error:
            refused = error.errno == errno.ENOSPC
        whole = refused and opens_as_one_of(disk / "index", [old]) and len(list(disk.iterdir())) == 1
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
    yield Figure("a full disk", "wrong", int(not whole), most=0)


ROWS = {
    "filters": Row("Filtered search", filters),
    "churn": Row("Replacing rows", churn),
    "drift": Row("Growing from other clusters", drift),
    "adding": Row("Adding one row at a time", adding),
    "opening": Row("Load and first query", opening),
    "labels": Row("The cost of ids and metadata", labels),
    "failures": Row("Failed saves", failures),
}
