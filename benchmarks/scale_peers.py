"""Faiss's IVF-PQ fast scan with re-ranking, on rows in a .npy file. Its builds are slow, so they are cached."""

import bisect
import itertools
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import faiss
import numpy as np
from faiss.contrib.ivf_tools import add_preassigned

LISTS, SUBSPACES = 8192, 50
PROBES = (20, 24, 28, 32, 40, 48, 64, 96)
FINALISTS = (120, 200, 320, 500, 800)
_STEP = 2**18

Search = Callable[[np.ndarray, int], np.ndarray]  # takes queries and the lists to probe


def _built(source: Path) -> list[Path]:
    """Two indexes with the same lists: one codes the rows, and one their offsets from the centres."""
    paths = [source.with_suffix(f".{kind}.faiss") for kind in ("rows", "offsets")]
    if not all(path.exists() for path in paths):
        rows, start = np.load(source, "r"), time.process_time()
        sample, centres = np.array(rows[: 48 * LISTS]), faiss.IndexFlatL2(rows.shape[1])
        indexes = [faiss.IndexIVFPQ(centres, rows.shape[1], LISTS, SUBSPACES, 4) for _ in paths]
        for index, offsets in zip(indexes, (False, True), strict=True):
            index.by_residual = offsets
            index.train(sample)
        for first in range(0, len(rows), _STEP):
            labels = centres.search(part := np.array(np.load(source, "r")[first : first + _STEP]), 1)[1].ravel()
            for index in indexes:
                add_preassigned(index, part, labels)
        for index, path in zip(indexes, paths, strict=True):
            faiss.write_index(faiss.IndexIVFPQFastScan(index), str(path))
        print(f"Faiss built its two indexes in {time.process_time() - start:.0f} CPU seconds", flush=True)
    return paths


def _reranked(rows: np.ndarray, queries: np.ndarray, finalists: np.ndarray, k: int) -> np.ndarray:
    """What IndexRefineFlat does, on mapped rows like ours."""
    distances, pointer = np.empty(finalists.shape, np.float32), faiss.swig_ptr
    faiss.fvec_L2sqr_by_idx(*map(pointer, (distances, queries, rows, finalists)), rows.shape[1], *finalists.shape)
    heap = faiss.ResultHeap(len(queries), k)
    heap.add_result(distances, finalists)
    heap.finalize()
    return heap.I


def settings(source: Path, k: int) -> Iterator[tuple[str, Search]]:
    """Each kind of code, way to find the lists, and number of rows to re-rank."""
    rows, indexes = np.asarray(np.load(source, "r")), [faiss.read_index(str(path)) for path in _built(source)]
    flat = faiss.clone_index(indexes[0].quantizer)
    graph = faiss.IndexHNSWFlat(flat.d, 16)
    graph.add(flat.reconstruct_n())
    for index, (name, router), finalists in itertools.product(
        indexes, {"flat": flat, "HNSW": graph}.items(), FINALISTS
    ):

        def search(queries: np.ndarray, probes: int, index=index, router=router, finalists=finalists) -> np.ndarray:
            index.own_fields, index.quantizer, index.nprobe, graph.hnsw.efSearch = False, router, probes, probes
            return _reranked(rows, queries, index.search(queries, finalists)[1], k)

        yield f"Faiss IVF{LISTS} {name}, PQ{SUBSPACES}x4fs{'r' * index.by_residual}, {finalists} re-ranked", search


def around(wanted: float, recall_at: Callable[[int], float]) -> list[tuple[int, float]]:
    """The numbers of probes on either side of a recall, each with its weight; none if it is out of reach."""
    recall_at = cache(recall_at)
    enough = bisect.bisect_left(PROBES, wanted, key=recall_at)
    if enough in (0, len(PROBES)):
        return [] if enough else [(PROBES[0], 1.0)]
    low, high = PROBES[enough - 1 : enough + 1]
    share = (wanted - recall_at(low)) / (recall_at(high) - recall_at(low))
    return [(high, share), (low, 1 - share)]
