"""Clocks and memory gauges."""

import contextlib
import ctypes
import gc
import math
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

US = "nearbound"
ROUNDS = 3
LONG_ROUND = 2.0  # seconds: rounds this long are steady enough after two
PAUSE = 0.04  # seconds, for the last side's idle threads to stop spinning

Sides = dict[str, Callable[[], Any]]


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    time.sleep(PAUSE)
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def race(sides: Sides) -> dict[str, float]:
    """Each side's best seconds over alternating rounds, so a first round that compiles does not count."""
    best = dict.fromkeys(sides, math.inf)
    for done in range(ROUNDS):
        if done >= 2 and sum(best.values()) > LONG_ROUND:
            break
        for name, call in sides.items():
            # Only the fastest peer is compared, so one far behind it is not run again.
            leader = min((seconds for other, seconds in best.items() if other != US), default=math.inf)
            if name == US or not 2 * leader < best[name] < math.inf:
                best[name] = min(best[name], timed(call)[0])
    return best


def spread(call: Callable[[np.ndarray], Any], queries: np.ndarray, threads: int) -> list:
    """Give a peer threads from outside, by splitting the queries."""
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(call, np.array_split(queries, threads)))


class Cost(NamedTuple):
    seconds: float
    kept: float  # MB still resident afterwards
    peak: float  # MB, above the level before


def resident() -> tuple[float, float]:
    """This process's present and peak MB, once freed memory is handed back. Only Linux tells; elsewhere NaN."""
    gc.collect()
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        sizes = dict(re.findall(r"(Vm\w+):\s*(\d+)", Path("/proc/self/status").read_text()))
    except OSError:
        return math.nan, math.nan
    return int(sizes["VmRSS"]) * 1024 / 1e6, int(sizes["VmHWM"]) * 1024 / 1e6


def cost(call: Callable[[], Any]) -> tuple[Cost, Any]:
    before, _ = resident()
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # forget the earlier peak
    seconds, result = timed(call)
    present, peak = resident()
    return Cost(seconds, present - before, peak - before), result
