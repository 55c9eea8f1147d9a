"""The jobs of the functions and of `Index`. Each gives our call and its peers' for one input."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import faiss
import numpy as np
from scipy.spatial import distance as scipy_distance

import nearbound

from ... import exact_peers, living_peers
from ...measure import US, Sides
from . import peers
from .harness import DIM, THREADS, TINY, Input, Job, K, alone

_FEW = 2000  # the usual rows of a job that is quadratic, or slow for a peer


def _index(data: Input, **options: Any) -> nearbound.Index:
    return nearbound.Index(data.rows, "euclidean", **options)


def _radius(data: Input) -> float:
    return float(np.median(nearbound.search(data.queries, data.rows, K, "euclidean").distances[:, -1]))


def _search(data: Input, count: int | None = None) -> Sides:
    queries = data.queries[:count]
    return {US: partial(nearbound.search, queries, data.rows, K, "euclidean"), **peers.one_off(queries, data.rows, K)}


def _distance(data: Input) -> Sides:
    """The tiny input is two single vectors."""
    a, b = (data.rows[0], data.rows[1]) if data.count == TINY else (data.rows, data.rows[::-1].copy())
    scipy = {"SciPy": partial(scipy_distance.euclidean, a, b)} if a.ndim == 1 else {}
    return {
        US: partial(nearbound.distance, a, b, "euclidean"),
        "NumPy": lambda: np.sqrt(np.vecdot(gaps := a - b, gaps)),
        **scipy,
    }


def _pairwise(data: Input) -> Sides:
    a, b = data.queries[:100], data.rows
    return {US: partial(nearbound.pairwise, a, b, "euclidean"), **peers.matrix(a, b, "euclidean")}


def _build_and_search(data: Input) -> Sides:
    return {
        US: lambda: _index(data).search(data.queries),
        "Faiss flat": lambda: peers.flat(data.rows).search(data.queries, K),
    }


def _indexed(data: Input, count: int | None = None) -> Sides:
    queries = data.queries[:count]
    return {US: partial(_index(data).search, queries), **peers.indexed(queries, data.rows, K)}


def _filtered(data: Input, option: str) -> Sides:
    """Half of the rows, under a filter that is new at every call."""
    ranks = np.random.default_rng(0).permutation(data.count)
    index, flat, fresh = _index(data, metadata={"rank": ranks}), peers.flat(data.rows), iter(range(10**9))
    ids = np.flatnonzero(ranks < data.count // 2)

    def ours() -> Any:
        chosen = ("rank", "<", data.count // 2 - 1 / (2 + next(fresh))) if option == "where" else ids
        return index.search(data.queries, **{option: chosen})

    def theirs() -> Any:
        rows = np.flatnonzero(ranks < data.count // 2) if option == "where" else ids
        return rows[faiss.knn(data.queries, flat.reconstruct_batch(rows), K)[1]]

    return {US: ours, "faiss.knn on a copy": theirs}


def _similar(data: Input) -> Sides:
    return {US: _index(data).similar, **peers.indexed(data.rows, data.rows, K + 1)}


def _within(data: Input, queries: np.ndarray) -> Sides:
    radius, search = _radius(data), peers.flat(data.rows).range_search
    rivals = exact_peers.batches("Faiss flat", search, queries, radius**2)(THREADS)
    return {US: partial(_index(data).within, queries, radius), **rivals}


def _duplicates(data: Input) -> Sides:
    radius = _radius(data) * 0.8
    theirs = partial(peers.flat(data.rows).range_search, data.rows, radius**2)
    return {US: partial(_index(data).duplicates, max_distance=radius), "Faiss flat": theirs}


def _with_ids(data: Input) -> faiss.Index:
    index = faiss.IndexIDMap2(faiss.IndexFlatL2(DIM))
    index.add_with_ids(data.rows, np.arange(data.count))
    return index


def _add(data: Input) -> Sides:
    index, flat, row = _index(data), peers.flat(data.rows), data.queries[:1]
    return {US: partial(index.add, row), "Faiss flat": partial(flat.add, row)}


def _upsert(data: Input) -> Sides:
    index, flat, row, ids = _index(data), _with_ids(data), data.queries[:1], np.array([7])
    return {US: partial(index.upsert, row, ids), "Faiss": lambda: (flat.remove_ids(ids), flat.add_with_ids(row, ids))}


def _remove(data: Input) -> Sides:
    """A tenth of the rows go, and come back."""
    index, flat, ids = _index(data), _with_ids(data), np.arange(0, data.count, 10)
    rows = data.rows[ids]
    return {
        US: lambda: (index.remove(ids), index.add(rows, ids)),
        "Faiss": lambda: (flat.remove_ids(ids), flat.add_with_ids(rows, ids)),
    }


def _compact(data: Input) -> Sides:
    """Faiss closes the gaps as it removes."""
    index, sides = _index(data), _remove(data)
    rows = data.rows[ids := np.arange(0, data.count, 10)]
    return {**sides, US: lambda: (index.remove(ids), index.add(rows, ids), index.compact())}


def _get(data: Input) -> Sides:
    ids = np.arange(0, data.count, 10)
    return {US: partial(_index(data).get, ids), "Faiss": partial(_with_ids(data).reconstruct_batch, ids)}


def _synced(index: faiss.Index, path: Path) -> None:
    """What it takes to give Faiss's file our promise: whole, and on the disk."""
    faiss.write_index(index, draft := f"{path}.tmp")
    _sync(draft)
    os.replace(draft, path)
    _sync(path.parent)


def _sync(path: str | Path) -> None:
    os.fsync(opened := os.open(path, os.O_RDONLY))
    os.close(opened)


def _save(data: Input, synced: bool = False) -> Sides:
    flat, path = peers.flat(data.rows), data.folder / "faiss"
    theirs = partial(_synced, flat, path) if synced else partial(faiss.write_index, flat, str(path))
    return {US: partial(_index(data).save, data.folder / "index"), "Faiss, synced" if synced else "Faiss": theirs}


def _load(data: Input) -> Sides:
    for save in _save(data).values():
        save()
    query, path = data.queries[:1], str(data.folder / "faiss")
    return {
        US: lambda: nearbound.load(data.folder / "index").search(query),
        "Faiss, mapped": lambda: faiss.read_index(path, faiss.IO_FLAG_MMAP_IFC).search(query, K),
    }


def _build_from_file(data: Input) -> Sides:
    np.save(source := data.folder / "rows.npy", data.rows)
    return {
        US: partial(nearbound.build, source, data.folder / "built", metric="euclidean"),
        "Faiss": lambda: faiss.write_index(peers.flat(np.load(source)), str(data.folder / "faiss")),
    }


def _approximate(data: Input) -> Sides:
    """hnswlib at its default beam of 10, whatever recall that gives."""

    def theirs() -> Any:
        add = living_peers.hnswlib_adder(DIM, data.count)
        add(data.rows, num_threads=THREADS)
        return add.__self__.knn_query(data.queries, K, THREADS)

    return {US: lambda: _index(data, recall=0.95).search(data.queries), "hnswlib": theirs}


def _all_neighbours(data: Input) -> Sides:
    return {US: partial(nearbound.similar, data.rows, K, "euclidean"), **peers.one_off(data.rows, data.rows, K + 1)}


def _measure_recall(data: Input) -> Sides:
    ours = partial(_index(data, recall=0.95).measure_recall, data.queries)
    return {US: ours, **peers.indexed(data.queries, data.rows, K)}


FUNCTIONS = {
    "`search`": Job(_search),
    "`search`, one query": Job(partial(_search, count=1)),
    "`similar`": Job(_all_neighbours, 2, _FEW),
    "`distance`": Job(_distance),
    "`pairwise`": Job(_pairwise),
    "`build`": Job(_build_from_file),
    "`load` and one query": Job(_load),
}
SEARCHES = {
    "`Index` and a batch": Job(_build_and_search),
    "`search`": Job(_indexed),
    "`search`, one query": Job(partial(_indexed, count=1)),
    "`search`, a new `where`": Job(partial(_filtered, option="where")),
    "`search`, `only`": Job(partial(_filtered, option="only")),
    "`similar`": Job(_similar, 2, _FEW),
    "`within`": Job(lambda data: _within(data, data.queries)),
    "`within`, every row": Job(lambda data: _within(data, data.rows), 2, _FEW),
    "`duplicates`": Job(_duplicates, 2, _FEW),
    "`Neighbors.to_table`": alone(lambda data: _index(data).search(data.rows[::10]).to_table),
    "`Index(recall=0.95)` and a batch": Job(_approximate, 1, 5000),
    "`measure_recall`": Job(_measure_recall, 1, 5000),
    "`calibrate`": alone(lambda data: partial(_index(data, recall=0.95).calibrate, data.queries), 5000),
}
CHANGES = {
    "`add`, one row": Job(_add),
    "`upsert`, one row": Job(_upsert),
    "`remove` and `add`, a tenth": Job(_remove),
    "the same and `compact`": Job(_compact),
    "`get`, a tenth": Job(_get),
    "`describe`": alone(lambda data: _index(data).describe),
    "`save`": Job(_save),
    "`save`, beside a synced file": Job(partial(_save, synced=True)),
}
