"""Lloyd's loop, which the public `KMeans` runs too, and the partitions' quick steps for it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearbound.runtime import instructions
from nearbound.runtime.instructions import GROUP
from nearbound.runtime.jit import aligned_zeros, kernel
from nearbound.runtime.lanes import F32, I32, I64, Code, Pointer, Value, Variable, emitted, prefetch_row
from nearbound.runtime.progress import report
from nearbound.runtime.threads import checkpoint, run_jobs, run_slices
from nearbound.stores.codes import Codes, build_codes, padded_to_groups
from nearbound.stores.encoded import Encoded, encode
from nearbound.stores.product_frame import ProductFrame
from nearbound.stores.tile import estimate_all
from nearbound.stores.values import Values, widen

TOGETHER = 48  # rows or queries whose estimates for every centre are held at once
_ROWS_IN_A_JOB = 1536
_VALUES_IN_A_CALL = 2**26


@emitted(types.int64)
def cheapest(code: Code, costs: Pointer) -> Value:
    """The first place of the least cost. NaN never wins, unless no cost is finite; then it is place 0."""
    least, starts = Variable(code.constant(np.inf, F32, GROUP)), Variable(code.constant(0, I32, GROUP))
    with code.loop(0, costs.shape[0], GROUP) as at:
        values = (costs + at).load(GROUP)
        starts.value = (values < least.value).choose(at.to(I32), starts.value)
        least.value = least.value.at_most(values)
    places = starts.value + code.counting(I32, GROUP)
    return least.value.equals(least.value.fold(Value.at_most)).choose(places, 2**30).fold(Value.at_most).to(I64)


class Assignment(NamedTuple):
    labels: np.ndarray  # int32: each row's nearest centre, as far as bytes can tell
    runners_up: np.ndarray  # int32: its second nearest
    costs: np.ndarray  # float32: its cost from the nearest
    fingerprints: np.ndarray  # float64


@kernel
def _assign(centres: Any, rows: Any, numbers: Any, costs: Any, out: Any) -> None:
    for start in range(0, len(numbers), len(costs)):
        members = numbers[start : start + len(costs)]
        estimate_all(centres, rows, members, costs)
        for n in range(len(members)):
            row, nearest = start + n, cheapest(costs[n])
            out.labels[row], out.costs[row] = nearest, costs[n, nearest] + rows.offsets[row]
            costs[n, nearest] = np.inf
            out.runners_up[row] = cheapest(costs[n])


@kernel
def _add_rows(rows: Any, picks: Any, labels: Any, weights: Any, widened: Any, sums: Any) -> None:
    for n in range(len(picks)):
        prefetch_row(rows.data, picks[min(n + 2, len(picks) - 1)])
        widen(rows, picks[n], widened)
        total, weight = sums[labels[n]], weights[n]
        for at in range(len(total)):
            total[at] += weight * widened[at]


def encode_centres(frame: ProductFrame, centres: np.ndarray) -> Codes:
    return build_codes(frame, Values(centres), padded_to_groups(np.arange(len(centres))), 1, stage=None)[0]


def assign_encoded(centres: Codes, rows: Encoded) -> Assignment:
    count = len(rows.norms)
    labels, runners_up = np.empty((2, count), np.int32)
    out = Assignment(labels, runners_up, np.empty(count, np.float32), rows.fingerprints)
    costs = aligned_zeros((TOGETHER, len(centres.rows)), np.float32)
    _assign(centres, rows, np.arange(count, dtype=np.int32), costs, out)
    return out


def assign(centres: Codes, values: Values, threads: int, picks: np.ndarray | None = None) -> Assignment:
    rows = np.arange(len(values), dtype=np.int32) if picks is None else picks

    def label(part: slice) -> Assignment:
        return assign_encoded(centres, encode(centres.frame, values, rows[part], as_queries=True))

    parts = run_slices(label, len(rows), _ROWS_IN_A_JOB, threads, "Grouping rows")
    return Assignment(*map(np.concatenate, zip(*parts, strict=True)))


def lloyd(
    label: Callable[[np.ndarray], np.ndarray],
    move: Callable[[np.ndarray, np.ndarray, int], tuple[np.ndarray, bool]],
    centres: np.ndarray,
    rounds: int,
) -> tuple[np.ndarray, int]:
    """The last centres, and the rounds that ran.

    `move(centres, labels, rounds left)` gives the next centres, and whether they have settled.
    """
    done, settled = 0, False
    while done < rounds and not settled:
        done += 1
        centres, settled = move(centres, label(centres), rounds - done)
        report("Finding centres", rounds if settled else done, rounds)
    return centres, done


def fit_centres(
    frame: ProductFrame, values: Values, picks: np.ndarray, count: int, rounds: int, threads: int
) -> np.ndarray:
    """Up to `count` float64 centres of the picked rows, which must be in random order."""
    instructions.active()
    centres, picks = values[picks[:count]].unpacked().astype(np.float64), np.sort(picks)
    parts = run_slices(lambda s: encode(frame, values, picks[s], True), len(picks), _ROWS_IN_A_JOB, threads)
    norms, sizes = np.concatenate([part.norms for part in parts]), np.ones(count, np.int64)
    weights = 1 / np.where(norms > 0, norms, 1) if frame.directions else np.ones(len(picks))

    def label(centres: np.ndarray) -> np.ndarray:
        codes = encode_centres(frame, centres)
        return np.concatenate(run_jobs(lambda part: assign_encoded(codes, parts[part]).labels, len(parts), threads))

    def move(_: np.ndarray, labels: np.ndarray, left: int) -> tuple[np.ndarray, bool]:
        sizes[:] = np.bincount(labels, minlength=count)
        moved = means(values, picks, labels, weights, sizes, threads)
        if left > 1:
            reseed(moved, sizes)
        return moved, False

    return lloyd(label, move, centres, rounds)[0][sizes > 0]


def add_rows(
    values: Values, picks: np.ndarray, labels: np.ndarray, weights: np.ndarray, sums: np.ndarray, threads: int
) -> None:
    """sums[labels] += weights * values[picks]. A thread takes whole clusters, so any number give the same sums."""

    def add(part: int) -> None:
        own = np.flatnonzero(labels.astype(np.int64) * threads // len(sums) == part) if threads > 1 else slice(None)
        entries, widened = (picks[own], labels[own].astype(np.int32), weights[own]), np.empty(values.dim + 64)
        for start in range(0, len(entries[0]), step := _VALUES_IN_A_CALL // (values.dim + 32)):
            checkpoint()
            _add_rows(values.numbers(), *(part[start : start + step] for part in entries), widened, sums)

    run_jobs(add, threads, threads)


def means(
    values: Values, picks: np.ndarray, labels: np.ndarray, weights: np.ndarray, sizes: np.ndarray, threads: int
) -> np.ndarray:
    sums = np.zeros((len(sizes), values.dim))
    add_rows(values, picks, labels, weights, sums, threads)
    return sums / np.maximum(sizes, 1)[:, None]


def reseed(centres: np.ndarray, sizes: np.ndarray) -> None:
    """Move the centres of nearly empty clusters beside the largest ones, which they then split."""
    by_size = np.argsort(sizes, kind="stable")
    starved = by_size[: min(np.count_nonzero(sizes <= sizes.mean() / 8), len(sizes) // 2)]
    largest = by_size[::-1][: len(starved)]
    step = (centres[by_size[len(sizes) // 2]] - centres[largest]) / 32
    centres[starved], centres[largest] = centres[largest] + step, centres[largest] - step
