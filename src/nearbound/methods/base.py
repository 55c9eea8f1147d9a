"""What every method provides."""

from collections.abc import Callable
from typing import Any, NamedTuple

from nearbound.collectors import Nearest
from nearbound.metrics.base import Metric
from nearbound.stores.values import Values

NANOSECONDS_FOR_A_BYTE = 1 / 30  # read from main memory by one core
MOST_RANKED = 4096  # the largest k for which a shortlist, which ranks its upper ends, pays


class Work(NamedTuple):
    """Counted work for one query, weighted so that it reads as nanoseconds on a current processor.

    No clock is involved, so every choice made from it is the same on each run.
    """

    arithmetic: float
    traffic: float = 0  # bytes of codes or rows that the query streams, which a batch can share

    def in_batch(self, queries: int, all_bytes: float) -> float:
        return self.arithmetic + min(self.traffic, all_bytes / queries) * NANOSECONDS_FOR_A_BYTE


UNCALIBRATED = Work(1e4)


def pair_work(values: Values, metric: Metric) -> float:
    """The work in one true distance, for a row in cache."""
    return (values.array.shape[1] + (8 if values.is_short_bits else 24)) * metric.work / 20


def rerank_work(values: Values, metric: Metric, rows: float) -> float:
    """The work in true distances to scattered rows."""
    return rows * (30 + pair_work(values, metric) + values.row_bytes * NANOSECONDS_FOR_A_BYTE)


class Method:
    """A way to find the rows that a collector wants."""

    name: str
    work: Work  # for a usual query
    streamed_bytes = 0  # the most that a whole batch can stream
    shares_rows = False  # whether threads can split the rows for one query
    few_queries = 24  # a thread with fewer would mostly wait for memory, so threads share the rows instead

    def suited_to(self, queries: int, k: int) -> "Method":
        """The form of this method that serves such a batch best. A k of 0 stands for a radius."""
        return self

    def batch_size(self, k: int) -> int:
        """The most queries that one thread should take at a time."""
        raise NotImplementedError

    def collect(self, queries: Values, collector: Any, part: int = 0, parts: int = 1) -> Work | None:
        """Offer the collector the rows that it may want, from one of `parts` shares of them.

        An approximate method returns the mean work that it counted.
        """
        raise NotImplementedError

    def prepare_one(self, query: Values, collector: Nearest, part: int, parts: int) -> Callable[[], int] | None:
        """A fast call that fills the collector, in order, for whatever one float64 `query` holds at the time.

        It returns how many rows it found, or -1 where it cannot vouch for them, as for a query that is not finite.
        """
        return None

    def at_once(self, queries: Values, k: int, radius: float | None = None) -> Any:
        """The answer of `batches.nearest` or `batches.matches`, if the method has a shorter way for a job so small."""
        return None

    def time_for(self, queries: int) -> float:
        """Work for each query in a batch of this size."""
        return self.work.in_batch(queries, self.streamed_bytes)
