"""Generated inputs, and a race that is short enough to be run some hundreds of times."""

import gc
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

import nearbound

from ...measure import US, Sides, cost
from ...results import Figure
from ...tables import number
from ..text import short_texts

K, DIM, THREADS = 10, 100, 2
TINY, USUAL = 100, 10_000  # rows
_REPEATED_FOR, _SLOW = 0.025, 0.15  # seconds


def vectors(count: int, dim: int = DIM, seed: int = 0) -> np.ndarray:
    """Sixty overlapping clusters with a falling spectrum, in random axes. Every seed draws from the same ones."""
    shape, random = np.random.default_rng(dim), np.random.default_rng(seed)
    rank = min(dim, 256)
    axes = np.linalg.qr(shape.normal(size=(dim, rank)))[0].T / np.arange(1, rank + 1)[:, None] ** 0.4
    centres = shape.standard_normal((60, rank), np.float32)
    return (random.standard_normal((count, rank), np.float32) + random.choice(centres, count)) @ axes.astype("f4")


@dataclass(eq=False)
class Input:
    """One size of every kind of data. Each is made when first used."""

    count: int

    def __post_init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        self.rows, self.queries = vectors(self.count), vectors(5 if self.count == TINY else 500, seed=1)

    @cached_property
    def texts(self) -> list[str]:
        return short_texts(self.count)

    @cached_property
    def tokens(self) -> list[list[str]]:
        return [text.split() for text in self.texts]

    @cached_property
    def sparse(self) -> Any:
        """The texts' TF-IDF rows."""
        return scipy.sparse.csr_matrix(nearbound.DocumentIndex(self.texts).vectors)

    @cached_property
    def labels(self) -> np.ndarray:
        return self.rows[:, :5].argmax(axis=1)

    @cached_property
    def log(self) -> tuple[np.ndarray, np.ndarray]:
        """Ten interactions for each row, as users and items."""
        random = np.random.default_rng(0)
        users, items = random.integers(self.count // 2, size=10 * self.count), random.random(10 * self.count) ** 3
        return users, (items * (20 + self.count // 10)).astype(np.int64)


class Job(NamedTuple):
    sides: Callable[[Input], Sides]
    power: int = 1  # the job's work grows as this power of the rows
    usual: int = USUAL


def alone(call: Callable[[Input], Callable[[], Any]], usual: int = USUAL) -> Job:
    """A job that no peer does."""
    return Job(lambda data: {US: call(data)}, 1, usual)


def best_of(call: Callable[[], Any], ours: bool) -> tuple[float, float]:
    """The best seconds, and the peak MB. A slow peer runs once; we first run untimed, to load the kernels."""
    warming = 0.0
    while ours and warming < _REPEATED_FOR:
        start = time.perf_counter()
        call()
        warming += min(time.perf_counter() - start, 0.6 * _REPEATED_FOR)  # a second call can compile more
    seconds, _, peak = cost(call)[0]
    until = time.perf_counter() + _REPEATED_FOR
    while seconds < _SLOW and (start := time.perf_counter()) < until:
        call()
        seconds = min(seconds, time.perf_counter() - start)
    return seconds, max(peak, 0)


def mean_of(call: Callable[[], Any], ours: bool) -> tuple[float, float]:
    """For changes, of which most are quick because a few do the work of many."""
    peak, calls, start = best_of(call, ours)[1], 0, time.perf_counter()
    while (spent := time.perf_counter() - start) < 2 * _REPEATED_FOR:
        call()
        calls += 1
    return spent / calls, peak


def raced(case: str, sides: Sides, measure: Callable = best_of) -> Figure:
    gc.freeze()  # so that gauging memory does not walk every object of every library
    with warnings.catch_warnings(action="ignore"):
        spent = {name: measure(call, name == US) for name, call in sides.items()}
    gc.unfreeze()
    (ours, peak), peers = spent.pop(US), {name: 1e3 * seconds for name, (seconds, _) in spent.items()}
    peaks = [peak, min(spent.values())[1]] if spent else [peak]
    note = "" if max(peaks) < 1 else " against ".join(f"{size:,.0f}" for size in peaks) + " MB"
    return Figure(case, "ms", 1e3 * ours, peers or None, note=note)


def at_three_sizes(jobs: dict[str, Job], measure: Callable = best_of) -> Iterator[Figure]:
    inputs: dict[int, Input] = {}
    for name, job in jobs.items():
        usual = None
        for count in (TINY, job.usual, 10 * job.usual):
            inputs[count] = inputs.get(count) or Input(count)
            figure = raced(f"{name}, {count:,}", job.sides(inputs[count]), measure)
            if usual:
                grew = f"grew {number(figure.ours / usual.ours)}x (job {10**job.power}x)"
                figure.note = "; ".join(filter(None, (figure.note, grew)))
            usual = figure if count == job.usual else None
            yield figure
