import math
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from oracle import assert_identical
from samples import sample

import nearbound
from nearbound.runtime import threads

V1, V2 = "sys/fs/cgroup/cpu", "sys/fs/cgroup"


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({}, math.inf),
        ({f"{V2}/cpu.max": "max 100000\n"}, math.inf),
        ({f"{V2}/cpu.max": "200000 100000\n"}, 2),
        ({f"{V1}/cpu.cfs_quota_us": "-1\n", f"{V1}/cpu.cfs_period_us": "100000\n"}, math.inf),
        ({f"{V1}/cpu.cfs_quota_us": "50000\n", f"{V1}/cpu.cfs_period_us": "100000\n"}, 0.5),
        (
            {"proc/self/cgroup": "0::/pod/app\n", f"{V2}/pod/cpu.max": "150 100", f"{V2}/pod/app/cpu.max": "400 100"},
            1.5,
        ),
        ({"proc/self/cgroup": "0::/mine\n", f"{V2}/other/cpu.max": "100 100"}, math.inf),
    ],
)
def test_container_quotas(files, quota, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert threads.cpu_quota(tmp_path) == quota


@pytest.mark.parametrize(("allowed", "quota", "expected"), [(64, 2, 2), (64, 0.5, 1), (3, 8, 3), (3, math.inf, 3)])
def test_the_default_follows_the_quota_and_the_affinity_mask(allowed, quota, expected, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed), raising=False)
    monkeypatch.setattr(threads, "cpu_quota", lambda: quota)
    assert threads.thread_count(None) == expected
    assert threads.thread_count(5) == 5


def test_systems_without_affinity_masks(monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 6)
    monkeypatch.setattr(threads, "cpu_quota", lambda: math.inf)
    assert threads.thread_count(None) == 6


def test_jobs_run_side_by_side_and_keep_their_order():
    meeting = threading.Barrier(3, timeout=30)
    assert threads.run_jobs(lambda number: (meeting.wait(), number)[1], 9, 3) == list(range(9))


def test_a_failed_job_stops_the_others_and_reaches_the_caller():
    meeting, caller = threading.Barrier(3, timeout=30), threading.current_thread()

    def job(number):
        meeting.wait()
        if threading.current_thread() is caller:
            raise KeyError("from a job")
        while True:
            threads.checkpoint()

    with pytest.raises(KeyError, match="from a job"):
        threads.run_jobs(job, 100, 3)


def test_a_helpers_failure_reaches_the_caller_and_its_thread_serves_again():
    meeting, caller = threading.Barrier(2, timeout=30), threading.current_thread()

    def job(number):
        meeting.wait()
        if threading.current_thread() is not caller:
            raise KeyError("from a helper")

    for _ in range(20):
        with pytest.raises(KeyError, match="from a helper"):
            threads.run_jobs(job, 2, 2)
    running = threading.active_count()
    assert all(threads.run_jobs(abs, 2, 2) == [0, 1] for _ in range(1000))
    assert threading.active_count() <= running


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs affinity masks")
def test_helpers_may_run_wherever_their_caller_may():
    meeting = threading.Barrier(3, timeout=30)
    masks = threads.run_jobs(lambda _: (meeting.wait(), os.sched_getaffinity(0))[1], 3, 3)
    assert masks == [os.sched_getaffinity(0)] * 3


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs affinity masks")
def test_a_helper_in_its_callers_own_thread_changes_no_mask(monkeypatch):
    """As a greenlet is."""
    changes = []
    monkeypatch.setattr(threads, "_idle", [])
    monkeypatch.setattr(threading, "get_native_id", lambda: 7)
    monkeypatch.setattr(threading.Thread, "native_id", 7)
    monkeypatch.setattr(os, "sched_setaffinity", lambda *given: changes.append(given))
    assert threads.run_jobs(abs, 3, 3) == [0, 1, 2] and not changes


@pytest.mark.parametrize("method", ["plain", "scan", "partitions", "graph"])
def test_many_threads_search_one_index(method):
    rows, queries = sample("noise", 3000, 24, queries=2000)
    index = nearbound.Index(rows, recall=0.9, method=method)
    with ThreadPoolExecutor(8) as pool:
        assert_identical(map(list, zip(*pool.map(index.search, queries), strict=True)), index.search(queries))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_search(python):
    python("""
        import os, signal, numpy as np, nearbound
        rows = np.random.default_rng(0).normal(size=(9000, 32)).astype("float32")
        index = nearbound.Index(rows, threads=3)
        expected = index.search(rows).ids
        if not os.fork():
            signal.alarm(60)
            os._exit(int((index.search(rows).ids != expected).any()))
        assert os.wait()[1] == 0
    """)


def test_a_blas_that_is_loaded_late_is_held_to_one_thread_too(python):
    python("""
        import numpy, threadpoolctl
        from nearbound.runtime.blas import one_blas_thread
        with one_blas_thread():
            import scipy.linalg
        threadpoolctl.threadpool_limits(2)
        with one_blas_thread():
            pools = threadpoolctl.threadpool_info()
        assert all(pool["num_threads"] == 1 for pool in pools if pool["user_api"] == "blas")
    """)


def test_a_search_works_while_the_interpreter_shuts_down(python):
    done = python("""
        import threading, numpy as np, nearbound
        rows = np.random.default_rng(0).normal(size=(2000, 32)).astype("float32")
        index = nearbound.Index(rows, method="plain", threads=2)
        index.search(rows)
        def late():
            threading.main_thread().join()
            print(index.search(rows).ids[-1, 0])
        threading.Thread(target=late).start()
    """)
    assert done.stdout == "1999\n", done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs interval timers")
def test_ctrl_c_stops_work_that_would_take_many_minutes(python):
    python("""
        import signal, time, numpy as np, nearbound
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        rows = np.random.default_rng(0).random((400_000, 64), "float32")
        slow = nearbound.Index(rows, "minkowski", p=3, threads=2)
        coded, small = nearbound.Index(rows[:100_000], threads=2), nearbound.Index(rows[:9], recall=0.9, threads=2)
        before = [index.search(rows[:2]).ids.tolist() for index in (slow, coded, small)]
        slow.within(rows[:2], 0), nearbound.Index(rows[:5000], recall=0.9)  # leaves nothing to compile
        for work in (slow.similar, lambda: slow.within(rows, 0), lambda: coded.search(rows), lambda: small.add(rows)):
            start = time.monotonic()
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.1)
                work()
                raise SystemExit("The work was not interrupted.")
            except KeyboardInterrupt:
                assert time.monotonic() - start < 20
        assert before == [index.search(rows[:2]).ids.tolist() for index in (slow, coded, small)] and len(small) == 9
    """)
