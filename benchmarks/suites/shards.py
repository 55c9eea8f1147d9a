"""The suite for an index in shards on Ray."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

import nearbound
from nearbound.distributed import build
from nearbound.distributed.cluster import connect

from ..approximate_peers import THREADS
from ..measure import US, race, timed
from ..results import Figure, Row
from ..sets import VectorSet

SHARDS, K, LONE_QUERIES = 2, 10, 200


def _ray_megabytes() -> float:
    """Pages that processes share count once."""
    return sum(child.memory_full_info().pss for child in psutil.Process().children(recursive=True)) / 1e6


def _compared(data: VectorSet, recall: float) -> Iterator[Figure]:
    ray, queries, one = connect(), data.queries, "one index"
    with tempfile.TemporaryDirectory() as folder:
        options = {"metric": data.metric, "recall": recall}
        building, sharded = timed(lambda: build(data.base, Path(folder, "shards"), SHARDS, **options))
        own_building, whole = timed(lambda: nearbound.Index(data.base, threads=THREADS, **options))
        found, own = sharded.search(queries, K), whole.search(queries, K)
        sides = {US: lambda: sharded.search(queries, K), one: lambda: whole.search(queries, K)}
        rounds = [race(sides) for _ in range(3)]
        batch = {side: min(seconds[side] for seconds in rounds) / len(queries) * 1e6 for side in sides}
        lone = race(
            {
                side: lambda index=index: [index.search(query, K) for query in queries[:LONE_QUERIES]]
                for side, index in ((US, sharded), (one, whole))
            }
        )
        note = f"recall {data.recall(found.ids, K):.3f} and {data.recall(own.ids, K):.3f}; " * (recall < 1)
        note += f"Ray and its actors hold {_ray_megabytes():,.0f} MB"
    ray.shutdown()
    yield Figure("batch", "µs a query", batch.pop(US), batch, most=1.2, note=note)
    each = {side: seconds / LONE_QUERIES * 1e6 for side, seconds in lone.items()}
    yield Figure("single", "µs a query", each.pop(US), each, most=float("inf"))
    yield Figure("build", "s", building, {one: own_building}, most=float("inf"))
    if recall == 1:
        differing = ((found.ids != own.ids) | (found.distances != own.distances)).any(axis=1)
        yield Figure("answers unlike one index's", "wrong", int(differing.sum()), most=0)


def exact(data: VectorSet) -> Iterator[Figure]:
    """Two shards on a local Ray with a thread each, against one index in this process with two threads. A batch is
    2,000 queries, and k is 10. The sharded build includes starting its workers and writing its files."""
    return _compared(data, 1.0)


def approximate(data: VectorSet) -> Iterator[Figure]:
    """The same, with both sides asked for recall 0.95."""
    return _compared(data, 0.95)


ROWS = {
    "shards": Row("Exact search in two shards", exact, ("sift", "xlmr")),
    "shards-approximate": Row("Approximate search in two shards", approximate, ("wordnet",)),
}
