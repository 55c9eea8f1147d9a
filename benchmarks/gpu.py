"""Exact top 10 on a GPU beside PyTorch's product and topk: `python -m benchmarks.gpu > benchmarks/results/gpu.txt`."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import triton
from torch.nn.functional import normalize

import nearbound
from nearbound.methods.gpu.scan import GpuScan
from nearbound.metrics import find_metric

ROWS, DIM, QUERIES, K = 1_000_000, 384, 10_000, 10
Search = Callable[[torch.Tensor], torch.Tensor]


def unit_rows(count: int) -> torch.Tensor:
    """Gaussian rows whose spread falls with the dimension, as an embedding's does."""
    return normalize(torch.randn(count, DIM, device="cuda") * torch.arange(1, DIM + 1, device="cuda") ** -0.4)


def decaying() -> torch.Tensor:
    return unit_rows(QUERIES + ROWS)


def clustered() -> torch.Tensor:
    """1,000 clusters with a cosine of 0.99 inside each, and the rows stored cluster by cluster."""
    labels = torch.randint(1000, (QUERIES + ROWS,), device="cuda")
    labels[QUERIES:] = labels[QUERIES:].sort().values
    return normalize(unit_rows(1000)[labels] + 0.1 * decaying())


def product_and_topk(vectors: torch.Tensor, queries: torch.Tensor) -> torch.Tensor:
    """The rows have unit length, so the largest products are the nearest by cosine."""
    return torch.cat([(part @ vectors.T).topk(K).indices for part in queries.to(vectors.dtype).split(1000)])


def milliseconds(search: Search, queries: torch.Tensor) -> float:
    """The median wall time of a call and the wait for its result, once warm."""
    times = []
    for _ in range(12):
        torch.cuda.synchronize()
        start = time.perf_counter()
        search(queries)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1000


def compare(queries: torch.Tensor, vectors: torch.Tensor) -> None:
    truth = product_and_topk(normalize(vectors.double()), queries)
    scan = GpuScan(vectors, find_metric("cosine"), "cuda")
    searches: dict[str, Search] = {
        "nearbound, rows already coded": lambda some: scan.nearest(some, K)[0],
        "nearbound.search": lambda some: nearbound.search(some, vectors, K, device="cuda").ids,
        "PyTorch float32": partial(product_and_topk, vectors),
        "PyTorch float16": partial(product_and_topk, vectors.half()),
    }
    print("| | 10,000 queries, ms | 100, ms | 1, ms | answers equal to float64's | recall | working memory, MB |")
    print("|---|---|---|---|---|---|---|")
    for name, search in searches.items():
        times = " | ".join(f"{milliseconds(search, queries[:count]):.2f}" for count in (QUERIES, 100, 1))
        torch.cuda.reset_peak_memory_stats()
        before, found = torch.cuda.memory_allocated(), search(queries)
        memory = (torch.cuda.max_memory_allocated() - before) / 1e6
        equal, recall = (found == truth).all(dim=1).sum(), (found[:, :, None] == truth[:, None]).sum() / truth.numel()
        print(f"| {name} | {times} | {equal:,} | {recall:.5f} | {memory:,.0f} |", flush=True)


def main() -> None:
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Triton {triton.__version__}")
    for make in (decaying, clustered):
        print(f"\n{make.__name__}: top {K} by cosine among {ROWS:,} x {DIM} float32 rows\n")
        compare(*make().split([QUERIES, ROWS]))


if __name__ == "__main__":
    main()
