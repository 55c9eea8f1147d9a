"""Carries centres, codes, edges and calibration over to changed rows, for a fraction of the cost of a build."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from nearbound.methods.batches import nearest
from nearbound.methods.calibration import attempt, read_curves
from nearbound.methods.kmeans import assign, assign_encoded, encode_centres, fit_centres, means
from nearbound.methods.lists import Clustering, Lists, fit_frame, routing_geometry
from nearbound.methods.partitions import Partitions
from nearbound.methods.plain import PlainScan
from nearbound.methods.planner import MOST_SAMPLES, Planner, hold_out, linked, without_hubs
from nearbound.methods.scan import Scan, row_norms
from nearbound.methods.walls import with_rows
from nearbound.metrics.base import Metric
from nearbound.runtime.instructions import GROUP
from nearbound.runtime.jit import frozen
from nearbound.runtime.progress import reporting
from nearbound.stores.codes import Codes, build_codes, decoded, padded_to_groups, rearranged
from nearbound.stores.encoded import encode
from nearbound.stores.values import Values

_CHECKED, _FEWEST_CHECKED, _K = 600, 48, 10  # queries, and their neighbours
_MOST_CAUTION, _MOST_SLOWING = 2.0, 1.3  # past these, a fresh build is worth its cost
_MOST_MISFIT = 0.01  # by how much new rows may raise the mean cost of all rows from their centres
_FEWEST_ROWS = 4096
_DRAINED = 0.5  # of a usual list's rows


def _centres(
    old: Lists, values: Values, metric: Metric, renumbered: np.ndarray, trains: np.ndarray, threads: int
) -> np.ndarray:
    """The means of the old lists as they now are, and new centres wherever a list's worth of new rows has landed.

    A list that removals have drained loses its centre, and its rows count as new.
    """
    frame = fit_frame(values, routing_geometry(metric))._replace(products=False)
    rows, labels = renumbered[old.packed[1]], np.repeat(np.arange(len(old.sizes)), old.sizes)
    left = np.bincount(labels[rows >= 0], minlength=len(old.sizes))
    drained = (left < old.sizes) & (left < _DRAINED * np.median(left[left > 0]))
    kept = (rows >= 0) & trains[rows]
    strays, kept = rows[kept & drained[labels]], kept & ~drained[labels]
    rows, (_, labels, sizes) = rows[kept], np.unique(labels[kept], return_inverse=True, return_counts=True)
    weights = np.ones(len(rows))
    if frame.directions:
        norms = row_norms(values, threads)[rows]
        weights /= np.where(norms > 0, norms, 1)
    centres = means(values, rows, labels, weights, sizes, threads)
    new = np.flatnonzero(trains)
    new = np.concatenate([strays, new[new > renumbered.max()]])
    if len(new) <= sizes.mean():
        return centres
    labels = assign_encoded(encode_centres(frame, centres), encode(frame, values, new, as_queries=True)).labels
    crowd = np.random.default_rng(0).permutation(new[np.bincount(labels)[labels] > sizes.mean()])
    if not len(crowd):
        return centres
    return np.concatenate([centres, fit_centres(frame, values, crowd, int(len(crowd) / sizes.mean()), 6, threads)])


def can_extend(old: Planner, count: int, changed: int) -> bool:
    """Whether the clusters of a planner may be carried over to `count` rows, `changed` rows after their fit."""
    if not old.approximate:  # rough clusters serve a scan as well, but those cut by norm cannot take new rows
        return not old.exact.metric.uses_norms and count >= max(_FEWEST_ROWS, 1.5 * changed)
    return all(10 in curves for curves in old.curves.values()) and count >= max(_FEWEST_ROWS, 3 * changed)


def _changed(old: Planner, kept: np.ndarray, count: int) -> int:
    return old.changed + old.exact.count + count - 2 * len(kept)


def _renumbered(old: Planner, kept: np.ndarray) -> np.ndarray:
    """Each old row's new number, or -1."""
    numbers = np.full(old.exact.count, -1, np.int32)
    numbers[kept] = np.arange(len(kept))
    return numbers


def _euclidean(centres: Codes) -> Codes:
    """Under `dot` the stored centres lack their squared lengths, which their bytes tell."""
    if not centres.frame.products:
        return centres
    biases = (centres.biases + (decoded(centres) ** 2).sum(axis=1) / 2).astype(np.float32)
    return centres._replace(frame=centres.frame._replace(products=False), biases=frozen(biases))


def _relisted(old: Lists, values: Values, rows: np.ndarray, new: np.ndarray, threads: int) -> Lists | None:
    """The old places now hold `rows`, which keep their lists and their order. None if the `new` ones fit far worse."""
    groups, settled = np.diff(old.starts), rows >= 0
    settled.reshape(-1, GROUP)[old.starts[1:] - 1] = False  # a list's last group also holds rows of the next
    labels, loose = np.repeat(np.arange(len(groups)), groups * GROUP)[settled], rows[(rows >= 0) & ~settled]
    if not len(loose):  # they are the sample that tells how well the old rows fit
        return None
    found = assign(_euclidean(old.centres), values, threads, moved := np.concatenate([loose, new]))
    usual = found.costs[: len(loose)].mean(dtype=np.float64)
    if not found.costs[len(loose) :].sum(dtype=np.float64) <= usual * (len(new) + _MOST_MISFIT * len(values)):
        return None
    by_second = np.argsort(found.runners_up, kind="stable")
    walls = old.walls and with_rows(old.walls, old.centres, values, moved, found.labels, threads)
    rows = np.concatenate([rows[settled], moved[by_second]])
    labels = np.concatenate([labels, found.labels[by_second]])
    lists = Lists.of(old.centres, old.usual_contrast, labels, rows[np.argsort(labels, kind="stable")], bool(walls))
    return replace(lists, walls=walls)


def extended_scan(old: Planner, kept: np.ndarray, values: Values, threads: int) -> Planner | None:
    """Like `extended`, for an exact scan. The kept rows' codes are copied, and only the new rows are encoded."""
    scan, count, changed = old.exact, len(values), _changed(old, kept, len(values))
    assert isinstance(scan, Scan) and scan.lists
    if not can_extend(old, count, changed):
        return None
    rows = frozen(np.where(scan.codes.rows >= 0, _renumbered(old, kept)[scan.codes.rows], np.int32(-1)))
    new = np.arange(len(kept), count, dtype=np.int32)
    if not (lists := _relisted(scan.lists, values, rows, new, threads)):
        return None
    added = build_codes(scan.codes.frame, values, padded_to_groups(new), threads)[0]
    codes = rearranged([scan.codes._replace(rows=rows), added], count, lists.rows, threads)
    return replace(old, exact=Scan(PlainScan(values, scan.metric), codes, scan.bound, lists), changed=changed)


def _caution(planner: Planner, queries: Values, recall: float, usual: bool, threads: int) -> float:
    """How many times more these queries miss than calibration promised; infinite if `usual` ones also got slow."""
    with reporting(None):
        truth = nearest(planner.exact, queries, _K, threads)[1]
    caution = 1.0
    for method in planner.approximate:
        curves = planner.curves[method.name]
        wanted = min(max(recall, 0.9), 0.99, curves[_K].recalls[-1])
        effort, work = read_curves(curves, _K, wanted) or (math.inf, method.work)
        found, counted = attempt(method.at(effort, work), queries, truth, threads)
        caution = max(caution, (1 - found.mean() + found.std() / math.sqrt(len(found))) / (1 - wanted))
        if usual and counted.in_batch(1, math.inf) > _MOST_SLOWING * work.in_batch(1, math.inf):
            return math.inf
    return float(caution)


def extended(
    old: Planner, kept: np.ndarray, values: Values, recall: float, samples: Values | None, threads: int, seed: int
) -> Planner | None:
    """A planner for `values`: the `kept` rows of the old one, and then new rows. None where it takes a fresh build.

    Some rows of all, and some of the latest, then stand for queries to check that the calibration still holds.
    """
    count, metric, changed = len(values), old.exact.metric, _changed(old, kept, len(values))
    if not can_extend(old, count, changed):
        return None
    renumbered = _renumbered(old, kept)
    random, latest = np.random.default_rng(seed), max(count - len(kept), old.changed // 2)
    spare = random.permutation(count)[: min(2 * MOST_SAMPLES, count // 8)]
    recent = count - 1 - random.permutation(latest)[: min(_CHECKED, latest // 8)]
    trains = np.ones(count, bool)
    trains[spare] = trains[recent] = False
    centres = _centres(old.approximate[0].lists, values, metric, renumbered, trains, threads)
    clustering = Clustering.around(values, metric, centres, threads)
    held = [
        hold_out(without_hubs(rows, values, metric), clustering.assigned.fingerprints)
        for rows in (spare[:_CHECKED], recent)
        if len(rows) >= _FEWEST_CHECKED
    ]
    rest = np.logical_and.reduce([mask for _, mask in held])
    partitions = Partitions.build(values, metric, clustering.lists(aligned=True), threads)
    methods: list[Any] = [partitions]
    for method in old.approximate[1:]:
        if method.name == "forest":
            methods.append(method.build(values, metric, clustering.frame, rest, method.settings, threads, seed))
        else:
            methods.append(linked(partitions, old.curves, clustering, rest, threads, method.renumbered(renumbered)))
    planner = replace(old, exact=partitions.exact, approximate=tuple(methods), spare_rows=spare, changed=changed)
    if samples is not None:
        caution = _caution(planner, samples[:_CHECKED], recall, False, threads)
    elif len(held[0][0]) < _FEWEST_CHECKED:
        return None
    else:
        hidden = [method.only(rest) for method in methods]
        without_them = replace(planner, exact=hidden[0].exact, approximate=tuple(hidden))
        checked = [(values[rows], not n) for n, (rows, _) in enumerate(held) if len(rows) >= _FEWEST_CHECKED]
        caution = max(_caution(without_them, queries, recall, usual, threads) for queries, usual in checked)
    return replace(planner, caution=caution) if caution <= _MOST_CAUTION else None
