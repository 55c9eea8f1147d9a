"""Shares a search among threads, by queries or by rows, and puts the answers in order."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from nearbound.collectors import Nearest, Within, deal_matches, merge_nearest, sort_lines, sort_nearest
from nearbound.methods.base import Method
from nearbound.methods.matches import Matches
from nearbound.methods.plain import WORK_FOR_A_THREAD
from nearbound.runtime.threads import run_jobs, run_slices
from nearbound.stores.values import Values

Found = tuple[np.ndarray, np.ndarray]  # rows and distances
MAX_RESULTS = 2**29  # neighbours in one answer, which take 16 bytes each


def useful_threads(method: Method, count: int, threads: int) -> int:
    if count == 1 and not method.shares_rows:
        return 1
    return max(1, min(threads, int(count * method.time_for(max(count, 1)) / WORK_FOR_A_THREAD)))


def _plan(method: Method, count: int, k: int, threads: int) -> tuple[int, int, int]:
    """The batch size, the threads that share the batches, and the threads that share each batch's rows."""
    threads, most = useful_threads(method, count, threads), method.batch_size(k)
    if method.shares_rows and count < method.few_queries * threads and count <= most:
        return count, 1, threads
    batches = max(1, -(-count // (most * threads)) * threads)
    return -(-count // batches), threads, 1


def require_room(results: int) -> None:
    if results > MAX_RESULTS:
        raise ValueError(
            f"The answer would hold {results:,} neighbours or more, and the limit is {MAX_RESULTS:,}. "
            "Ask for fewer, or pass fewer queries at a time."
        )


def nearest(method: Method, queries: Values, k: int, threads: int) -> tuple[np.ndarray, np.ndarray]:
    """(queries, k) rows and distances, closest first. The method must hold k rows or more."""
    require_room(len(queries) * k)
    if found := method.at_once(queries, k):
        return found
    method, answer = method.suited_to(len(queries), k), Nearest.empty(len(queries), k)
    size, threads, parts = _plan(method, len(queries), k, threads)

    def search(batch: slice) -> None:
        some, collector = queries[batch], Nearest(*(array[batch] for array in answer))
        shares = [collector, *(Nearest.empty(len(some), k) for _ in range(parts - 1))]
        run_jobs(lambda part: method.collect(some, shares[part], part, parts), parts, parts)
        for share in shares[1:]:
            merge_nearest(collector, share)
        sort_nearest(collector)

    if k:
        run_slices(search, len(queries), size, threads, "Searching")
    return answer.rows, answer.distances


def prepare_one(method: Method, like: Values, k: int, threads: int) -> Callable[[np.ndarray], Found | None] | None:
    """A quick search for one unchecked query at a time, which gives None where `nearest` must answer instead."""
    query = np.zeros((1, like.array.shape[1]), np.uint64 if like.packed else np.float64)
    parts, asked = useful_threads(method, 1, threads), Values(query, like.dim, like.packed)
    collectors = [Nearest.empty(1, k) for _ in range(parts)]
    calls: list[Any] = [method.prepare_one(asked, own, part, parts) for part, own in enumerate(collectors)]
    place, call, rows, distances = query[0], calls[0], collectors[0].rows[0], collectors[0].distances[0]

    def alone(values: np.ndarray) -> Found | None:
        place[...] = values
        return (rows.copy(), distances.copy()) if call() == k else None

    def together(values: np.ndarray) -> Found | None:
        place[...] = values
        counts = run_jobs(lambda part: calls[part](), parts, parts)
        if min(counts) < 0 or sum(counts) < k:
            return None
        found = np.concatenate([own.rows[0, :count] for own, count in zip(collectors, counts, strict=True)])
        lengths = np.concatenate([own.distances[0, :count] for own, count in zip(collectors, counts, strict=True)])
        best = np.lexsort((found, lengths))[:k]
        return found[best], lengths[best]

    search = alone if parts == 1 else together

    def packing(values: np.ndarray) -> Found | None:
        return search(np.packbits(values, bitorder="little")) if values.dtype == bool else None

    if like.packed:
        place = place.view(np.uint8)[: -(-like.dim // 8)]
    return None if call is None else packing if like.packed else search


def matches(method: Method, queries: Values, radius: float, threads: int) -> Matches:
    """The rows within a radius of each query, closest first."""
    if found := method.at_once(queries, 0, radius):
        return Matches(*found)
    method = method.suited_to(len(queries), 0)
    size, threads, parts = _plan(method, len(queries), 0, threads)
    total, lock = 0, threading.Lock()

    def collect(some: Values, part: int) -> Within:
        nonlocal total
        collector = Within.empty(radius, min(2**16 + 8192 * len(some), 2**23))  # pages cost nothing until written
        method.collect(some, collector, part, parts)
        with lock:
            total += int(collector.found[0])
        require_room(total)
        if collector.found[0] > len(collector.rows):
            collector = Within.empty(radius, int(collector.found[0]))
            method.collect(some, collector, part, parts)
        return collector

    def search(batch: slice) -> Matches:
        some = queries[batch]
        shares = run_jobs(lambda part: collect(some, part), parts, parts)
        starts = np.zeros(len(some) + 1, np.int64)
        np.cumsum(sum(np.bincount(s.queries[: s.found[0]], minlength=len(some)) for s in shares), out=starts[1:])
        distances, rows, ends = np.empty(starts[-1]), np.empty(starts[-1], np.int64), starts.copy()
        for share in shares:
            deal_matches(share, ends, distances, rows)
        sort_lines(starts, distances, rows)
        return Matches(starts, rows, distances)

    found = run_slices(search, len(queries), size, threads, "Searching")
    if len(found) == 1:
        return found[0]
    found.insert(0, Matches(np.zeros(2, np.int64), np.empty(0, np.int64), np.empty(0)))  # for the first start
    starts, rows, distances = zip(*found, strict=True)
    return Matches(np.cumsum(np.concatenate([*map(np.diff, starts)])), np.concatenate(rows), np.concatenate(distances))
