"""Searches concurrent requests together.

Nothing waits for a batch to fill. One thread searches, and whatever arrives meanwhile forms the next batches.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from nearbound.server.limits import Limits, Refusal

Search = Callable[[list[Any]], list[bytes]]  # gives an answer for each query


class _Job(NamedTuple):
    search: Search
    queries: list[Any]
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

    def submit(self, key: Hashable, search: Search, queries: list[Any]) -> asyncio.Future:
        """Of jobs with equal keys, any one's `search` must serve for all."""
        reply = asyncio.get_running_loop().create_future()
        with self._changed:
            self._groups.setdefault(key, []).append(_Job(search, queries, time.monotonic() + self._limits.wait, reply))
            self._changed.notify()
        return reply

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
            jobs = self._take()
        now = time.monotonic()
        late, due = [job for job in jobs if job.deadline < now], [job for job in jobs if job.deadline >= now]
        reason = f"The server is overloaded: the search could not start within {self._limits.wait:g} s."
        outcomes = [Refusal(503, reason) for _ in late] + (self._outcomes(due) if due else [])
        with suppress(RuntimeError):  # the loop has closed
            jobs[0].reply.get_loop().call_soon_threadsafe(_deliver, late + due, outcomes)
        return True

    def _take(self) -> list[_Job]:
        """The jobs of the first group, up to a full batch. The rest go last, so that no group holds up the others."""
        jobs, size = self._groups.pop(key := next(iter(self._groups))), 0
        for count, job in enumerate(jobs):
            size += len(job.queries)
            if count and size > self._limits.batch:
                self._groups[key] = jobs[count:]
                return jobs[:count]
        return jobs

    def _outcomes(self, jobs: list[_Job]) -> list[Any]:
        """Each job's answers or its error. A batch that fails is halved until its bad requests stand alone."""
        queries = [query for job in jobs for query in job.queries]
        try:
            found = iter(jobs[0].search(queries))
            outcomes = [[next(found) for _ in job.queries] for job in jobs]
        except Exception as error:
            half = len(jobs) // 2
            return self._outcomes(jobs[:half]) + self._outcomes(jobs[half:]) if half else [error]
        self._count_batch(len(queries))
        return outcomes
