"""Runs numbered jobs on a shared pool, with progress reports and prompt cancelling."""

import contextlib
import ctypes
import itertools
import math
import operator
import os
import threading
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from nearbound.runtime.progress import report

Result = TypeVar("Result")
MAX_THREADS = 1024
_local = threading.local()
_current_cpu = getattr(ctypes.PyDLL(None), "sched_getcpu", None) if hasattr(os, "sched_setaffinity") else None


class _Cancelled(Exception):
    """Unwinds a job whose caller has already failed or been interrupted."""


class _Helper:
    """A thread of the pool.

    Where no CPU looks idle, as while BLAS's threads spin for a tenth of a second after each product, Linux wakes a
    thread on its caller's own CPU and the two take turns. So a helper is barred from that CPU until it has started.
    """

    def __init__(self) -> None:
        self._tasks: SimpleQueue = SimpleQueue()
        thread = threading.Thread(target=self._serve, name="nearbound", daemon=True)
        thread.start()
        # Under gevent it is a greenlet in the caller's own thread, whose CPUs must stay as they are.
        self._id = thread.native_id if thread.native_id != threading.get_native_id() else None

    def _allow(self, cpus: set[int]) -> None:
        if cpus and self._id:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(self._id, cpus)

    def _serve(self) -> None:
        while True:
            task, cpus = self._tasks.get()
            self._allow(cpus)
            task()
            del task  # which holds the job's arrays

    def give(self, task: Callable[[], None]) -> None:
        cpus: set[int] = set()
        if self._id and _current_cpu:
            cpus = os.sched_getaffinity(0)
            self._allow(cpus - {_current_cpu()})
        self._tasks.put((task, cpus))


_idle: list[_Helper] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)  # a child inherits the pool but not its threads


def _take_helper() -> _Helper:
    try:
        return _idle.pop()
    except IndexError:
        return _Helper()


@cache
def cpu_quota(root: Path = Path("/")) -> float:
    """The tightest container limit on this process, in CPUs; infinite where there is none."""
    groups = {Path("/")}
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            own = Path(line.split(":", 2)[-1])
            groups |= {own, *own.parents}
    limits = [math.inf]
    layouts = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}  # cgroup v2 and v1
    for group, (controller, names) in itertools.product(groups, layouts.items()):
        folder = root.joinpath("sys/fs/cgroup", controller, *group.parts[1:])
        with contextlib.suppress(OSError, ValueError):  # no such file, or a quota of "max"
            quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
            limits.append(quota / period if quota > 0 else math.inf)
    return min(limits)


def thread_count(threads: int | None) -> int:
    """Check the user's choice, or follow the affinity mask and the container's quota."""
    if threads is None:
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return math.ceil(min(allowed, cpu_quota(), MAX_THREADS))
    if not hasattr(threads, "__index__") or not 1 <= threads <= MAX_THREADS:
        raise ValueError(f"threads must be a whole number from 1 to {MAX_THREADS}, or None for all, not {threads!r}.")
    return operator.index(threads)


def checkpoint() -> None:
    """A job that makes many kernel calls calls this between them, so that Ctrl-C stops it."""
    if getattr(_local, "failures", None):
        raise _Cancelled


def run_jobs(job: Callable[[int], Result], count: int, threads: int, stage: str | None = None) -> list[Result]:
    """Return [job(0), ..., job(count - 1)], computed by this thread and up to `threads - 1` others."""
    if count == 1:
        return [job(0)]
    results: list[Any] = [None] * count
    numbers, finished = iter(range(count)), itertools.count(1)
    failures: list[BaseException] = []
    # A helper works while it holds its turn. One that comes too late finds it taken, so nobody waits for it to wake.
    turns: dict[_Helper, Any] = {}

    def work() -> None:
        for number in numbers:
            if failures:
                return
            results[number] = job(number)
            if stage:
                report(stage, next(finished), count)  # only the calling thread has a listener

    def assist(turn: Any) -> None:
        if turn.acquire(blocking=False):
            _local.failures = failures
            try:
                work()
            except BaseException as error:
                failures.append(error)
            _local.failures = None
            turn.release()

    def dismiss() -> None:
        for helper in list(turns):
            while not turns[helper].acquire(timeout=0.1):  # an endless wait would not see Ctrl-C on Windows
                pass
            del turns[helper]
            _idle.append(helper)

    try:
        with contextlib.suppress(RuntimeError):  # no thread can start, as at shutdown, so this one works alone
            for _ in range(min(threads, count) - 1):
                helper, turn = _take_helper(), threading.RLock()  # which this thread may take twice, if interrupted
                turns[helper] = turn
                helper.give(partial(assist, turn))
        work()
        dismiss()
    except BaseException:
        failures.append(_Cancelled())
        dismiss()
        raise
    if failures:
        raise failures[0]
    if stage:
        report(stage, count, count)
    return results


def run_slices(
    job: Callable[[slice], Result], length: int, size: int, threads: int, stage: str | None = None
) -> list[Result]:
    """Run `job` on consecutive slices of range(length), each `size` long but the last."""
    size = max(1, size)
    count = -(-length // size)
    return run_jobs(lambda n: job(slice(n * size, min(length, (n + 1) * size))), count, threads, stage)
