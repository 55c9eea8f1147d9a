"""Runs numbered jobs on a shared pool, with progress reports and prompt cancelling."""

import contextlib
import itertools
import math
import operator
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from nearbound.runtime.progress import report

Result = TypeVar("Result")
MAX_THREADS = 1024
_local = threading.local()


class _Cancelled(Exception):
    """Unwinds a job whose caller has already failed or been interrupted."""


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS, "nearbound")  # threads start only when needed


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child inherits the pool but not its threads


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
    stop = getattr(_local, "stop", None)
    if stop is not None and stop.is_set():
        raise _Cancelled


def run_jobs(job: Callable[[int], Result], count: int, threads: int, stage: str | None = None) -> list[Result]:
    """Return [job(0), ..., job(count - 1)], computed by this thread and up to `threads - 1` others."""
    if count == 1:
        return [job(0)]
    results: list[Any] = [None] * count
    numbers, finished, stop = iter(range(count)), itertools.count(1), threading.Event()

    def work() -> None:
        for number in numbers:
            if stop.is_set():
                return
            results[number] = job(number)
            done = next(finished)
            if stage:
                report(stage, done, count)  # only the calling thread has a listener

    def assist() -> None:
        _local.stop = stop
        try:
            work()
        except _Cancelled:
            pass
        except BaseException:
            stop.set()
            raise

    helpers = []
    try:
        try:
            for _ in range(min(threads, count) - 1):
                helpers.append(_pool().submit(assist))
        except RuntimeError as error:
            if "shutdown" not in str(error):  # once the main thread ends, the pool refuses, and this thread works alone
                raise
        work()
        while wait(helpers, timeout=0.1).not_done:  # an endless wait would not see Ctrl-C on Windows
            pass
    except BaseException:
        stop.set()
        wait(helpers)
        raise
    for helper in helpers:
        helper.result()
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
