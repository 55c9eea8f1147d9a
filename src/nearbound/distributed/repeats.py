"""Finds an id that two shards both hold, without any one process holding all of the ids.

A *key* is an integer id, or the hash of a string. Each shard deals its keys into as many buckets as there are
shards, so equal ids meet in one bucket, which one task checks.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from nearbound.distributed.manifest import shard_path
from nearbound.index.index import state_of
from nearbound.loading import load
from nearbound.streaming.intake import bucket_of


def keys_of(ids: np.ndarray) -> np.ndarray:
    if ids.dtype != object:
        return ids.view(np.uint64)
    return np.fromiter((xxh3_64_intdigest(id.encode(errors="surrogatepass")) for id in ids), np.uint64, len(ids))


def dealt(keys: np.ndarray, first: int, buckets: int) -> list[np.ndarray]:
    """For each bucket, a line of keys and a line of their rows in the whole."""
    places = bucket_of(keys, buckets).astype(np.uint16)
    order = np.argsort(places, kind="stable")
    both = np.stack([keys[order], (order + first).astype(np.uint64)])
    return [part.copy() for part in np.split(both, np.cumsum(np.bincount(places, minlength=buckets))[:-1], axis=1)]


def first_repeat(folder: Path, firsts: list[int], *shares: np.ndarray) -> tuple[int, int, Any] | None:
    """The first row in a bucket that repeats an id, the earlier row, and the id."""
    keys, rows = np.concatenate(shares, axis=1)
    ordered = np.sort(keys)
    suspects = rows[np.isin(keys, ordered[1:][ordered[1:] == ordered[:-1]])].astype(np.int64)
    ids_at: Callable = cache(lambda shard: state_of(load(shard_path(folder, shard))).ids_at)
    seen: dict[Any, int] = {}
    for row in map(int, suspects):  # two strings can share a hash, so the ids themselves decide
        shard = int(np.searchsorted(firsts, row, "right")) - 1
        (id,) = ids_at(shard)(np.array([row - firsts[shard]])).tolist()
        if seen.setdefault(id, row) != row:
            return row, seen[id], id
    return None
