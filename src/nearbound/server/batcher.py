"""Searches concurrent requests together.

Nothing waits for a batch to fill. One thread searches, and whatever arrives meanwhile forms the next batches.
A lone request of a kind that has lately been quicker than the handover is searched at once, in the event loop.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from nearbound.runtime.progress import NoTime, in_a_hurry
from nearbound.server.limits import Limits, Refusal

Search = Callable[[list[Any]], list[bytes]]  # gives an answer for each query
_QUICK_SECONDS = 2e-4  # about what the handover and the rest of a request take
_QUICK_RUNS = 2  # in a row; the second lone query of a kind can wait for the compiler
_MOST_KINDS = 1024


class _Job(NamedTuple):
    search: Search
    queries: list[Any]
    size: int
    deadline: float
    reply: asyncio.Future


def _deliver(jobs: list[_Job], outcomes: list[Any]) -> None:
    for job, outcome in zip(jobs, outcomes, strict=True):
        if not job.reply.done():  # or its request was cancelled
            (job.reply.set_exception if isinstance(outcome, Exception) else job.reply.set_result)(outcome)


class Batcher:
    def __init__(self, limits: Limits, count_batch: Callable[[int], None]) -> None:
        self._limits, self._count_batch = limits, count_batch
        self._groups: dict[Hashable, list[_Job]] = {}  # in the order of their turns
        self._changed, self._stopped = threading.Condition(), False
        self._in_hand = 0
        # By the hash of a key, which would keep its file open: its quick searches in a row, and the size that is quick.
        self._quick: dict[int, tuple[int, float]] = {}

    async def answers(self, key: Hashable, search: Search, queries: list[Any], size: int) -> list[bytes]:
        """Of jobs with equal keys, any one's `search` must serve for all, in a time that grows at most with `size`."""
        runs, largest = self._quick.get(hash(key), (0, 0))
        loop, is_alone = asyncio.get_running_loop(), not self._in_hand
        self._in_hand += 1
        try:
            if is_alone and runs >= _QUICK_RUNS and size <= largest:
                with suppress(NoTime), in_a_hurry():
                    return self._timed(key, search, queries, size)
            job = _Job(search, queries, size, time.monotonic() + self._limits.wait, loop.create_future())
            with self._changed:
                self._groups.setdefault(key, []).append(job)
                self._changed.notify()
            return await job.reply
        finally:
            loop.call_soon(self._let_go)  # so that requests which came with this one know that they are not alone

    def _let_go(self) -> None:
        self._in_hand -= 1

    def _timed(self, key: Hashable, search: Search, queries: list[Any], size: int) -> list[bytes]:
        start = time.perf_counter()
        try:
            found = search(queries)
        finally:
            seconds, runs = time.perf_counter() - start, self._quick.pop(kind := hash(key), (0, 0))[0]
        if 0 < seconds < _QUICK_SECONDS:
            if len(self._quick) >= _MOST_KINDS:
                self._quick.clear()
            self._quick[kind] = runs + 1, size * _QUICK_SECONDS / seconds
        self._count_batch(len(queries))
        return found

    @contextmanager
    def running(self) -> Iterator[None]:
        self._stopped = False
        threading.Thread(target=self._run, name="nearbound-search", daemon=True).start()
        try:
            yield
        finally:
            with self._changed:
                self._stopped = True
                self._changed.notify_all()

    def _run(self) -> None:
        while self._search_next():  # a call of its own, so that an idle thread holds on to no replaced file
            pass

    def _search_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._groups or self._stopped)
            if self._stopped:
                return False
            jobs = self._take(key := next(iter(self._groups)))
        now = time.monotonic()
        late, due = [job for job in jobs if job.deadline < now], [job for job in jobs if job.deadline >= now]
        reason = f"The server is overloaded: the search could not start within {self._limits.wait:g} s."
        outcomes = [Refusal(503, reason) for _ in late] + (self._outcomes(key, due) if due else [])
        with suppress(RuntimeError):  # the loop has closed
            jobs[0].reply.get_loop().call_soon_threadsafe(_deliver, late + due, outcomes)
        return True

    def _take(self, key: Hashable) -> list[_Job]:
        """The jobs of a group, up to a full batch. The rest go last, so that no group holds up the others."""
        jobs, size = self._groups.pop(key), 0
        for count, job in enumerate(jobs):
            size += len(job.queries)
            if count and size > self._limits.batch:
                self._groups[key] = jobs[count:]
                return jobs[:count]
        return jobs

    def _outcomes(self, key: Hashable, jobs: list[_Job]) -> list[Any]:
        """Each job's answers or its error. A batch that fails is halved until its bad requests stand alone."""
        queries = [query for job in jobs for query in job.queries]
        try:
            found = iter(self._timed(key, jobs[0].search, queries, sum(job.size for job in jobs)))
            return [[next(found) for _ in job.queries] for job in jobs]
        except Exception as error:
            half = len(jobs) // 2
            return self._outcomes(key, jobs[:half]) + self._outcomes(key, jobs[half:]) if half else [error]
