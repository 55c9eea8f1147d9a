"""The figures that Prometheus scrapes."""

from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metrics:
    """Each application has a registry of its own, so that a process can hold several."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        own: dict = {"namespace": "nearbound", "registry": self.registry}
        requests = Counter("requests", "Requests answered.", ["path", "status"], **own)
        seconds = Histogram("request_seconds", "Time to answer a request.", ["path"], buckets=_SECONDS, **own)
        self.pending = Gauge("pending_requests", "Requests being read, waiting or being searched.", **own)
        self.batches = Histogram("batch_queries", "Queries searched together.", buckets=[2**n for n in range(9)], **own)
        self.reloads = Counter("reloads", "New files that were loaded or refused.", ["outcome"], **own)
        self.loaded = Gauge("loaded_timestamp_seconds", "When the file being served was loaded.", **own)
        for outcome in ("loaded", "refused"):
            self.reloads.labels(outcome)
        self._series = cache(lambda path, status: (requests.labels(path, status), seconds.labels(path)))

    def count_request(self, path: str, status: int, seconds: float) -> None:
        counter, histogram = self._series(path, status)
        counter.inc()
        histogram.observe(seconds)
