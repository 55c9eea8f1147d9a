"""K-means with tens of thousands of centres, in which a row is compared with only a few thousand.

A row goes first to the nearest of some hundred *hubs*, and then to the nearest of the centres around that hub.
"""

import math

import numpy as np

from nearbound.methods.kmeans import assign, assign_encoded, encode_centres, fit_centres, lloyd, means, reseed
from nearbound.runtime.progress import reporting
from nearbound.runtime.threads import checkpoint, run_jobs
from nearbound.stores.codes import Codes
from nearbound.stores.encoded import encode
from nearbound.stores.product_frame import ProductFrame
from nearbound.stores.values import Values
from nearbound.streaming.budget import Budget

LABELLED = np.dtype([("label", np.int32), ("runner_up", np.int32)])
_ROUNDS = 8
_MOST_HUBS = 512
_FEWEST_AROUND, _AROUND_FOR_A_ROOT = 2048, 12  # centres around a hub: at least, and for the root of their number
_HUBS_AT_ONCE, _ROWS_IN_A_JOB = 32, 2048


class Labeller:
    """Gives rows their nearest centre, or now and then one that is almost as near."""

    def __init__(self, frame: ProductFrame, hubs: np.ndarray, centres: np.ndarray, around: int, threads: int) -> None:
        self._hubs, self._threads = encode_centres(frame, hubs), threads
        placed, hubs = frame.place(centres), frame.place(hubs)
        # Less a centre's cost from its own hub, the cost from another tells how far it lies outside that one's cell.
        own = np.einsum("ij,ij->i", placed, placed) / 2 - assign(self._hubs, Values(centres), threads).costs
        self._near: list[np.ndarray] = []
        for some in np.array_split(hubs, -(-len(hubs) // _HUBS_AT_ONCE)):
            costs = own - some @ placed.T
            self._near.extend(
                np.sort(np.argpartition(costs, min(around, len(centres)) - 1)[:, :around]).astype(np.int32)
            )
        self._codes: list[Codes] = run_jobs(lambda n: encode_centres(frame, centres[self._near[n]]), len(hubs), threads)

    def hubs_of(self, values: Values) -> np.ndarray:
        with reporting(None):
            return assign(self._hubs, values, self._threads).labels.astype(np.uint16)

    def label(self, values: Values, hubs: np.ndarray | None = None) -> np.ndarray:
        hubs = self.hubs_of(values) if hubs is None else hubs
        labelled = np.empty(len(values), LABELLED)
        members = np.split(np.argsort(hubs, kind="stable"), np.cumsum(np.bincount(hubs))[:-1])

        def label_members(hub: int) -> None:
            codes, near = self._codes[hub], self._near[hub]
            for start in range(0, len(members[hub]), _ROWS_IN_A_JOB):
                checkpoint()
                rows = members[hub][start : start + _ROWS_IN_A_JOB]
                found = assign_encoded(codes, encode(codes.frame, values, rows, as_queries=True))
                labelled["label"][rows], labelled["runner_up"][rows] = near[found.labels], near[found.runners_up]

        run_jobs(label_members, len(members), self._threads)
        return labelled


def fit_many(
    frame: ProductFrame, sample: Values, training: np.ndarray, count: int, budget: Budget, threads: int
) -> tuple[np.ndarray, Labeller]:
    """Up to `count` centres of the `training` rows, which must be in random order, and a labeller for them."""
    around = min(count, max(_FEWEST_AROUND, _AROUND_FOR_A_ROOT * math.isqrt(count)))
    hub_count = 1 if around == count else budget.rows(0.12, around * (sample.dim + 24), min(_MOST_HUBS, count // 16))
    if hub_count < 4 * count // around:  # too few for their centres to cover their rows
        hub_count, around = 1, count
    with reporting(None):
        hubs = fit_centres(frame, sample, training[: 64 * hub_count], hub_count, 4, threads)
        start = sample[training[:count]].unpacked().astype(np.float64)
        rows, hub_of = np.sort(training), Labeller(frame, hubs, hubs, 1, threads).hubs_of(sample)
    weights, sizes = np.ones(len(rows)), np.ones(count, np.int64)
    if frame.directions:
        parts = np.array_split(rows, -(-len(rows) // _ROWS_IN_A_JOB))
        norms = np.concatenate([encode(frame, sample, part).norms for part in parts])
        weights /= np.where(norms > 0, norms, 1)

    def labeller(centres: np.ndarray) -> Labeller:
        with reporting(None):
            return Labeller(frame, hubs, centres, around, threads)

    def move(_: np.ndarray, labels: np.ndarray, left: int) -> tuple[np.ndarray, bool]:
        sizes[:] = np.bincount(labels, minlength=count)
        moved = means(sample, rows, labels, weights, sizes, threads)
        if left > 1:
            reseed(moved, sizes)
        return moved, False

    centres = lloyd(lambda now: labeller(now).label(sample, hub_of)["label"][rows], move, start, _ROUNDS)[0][sizes > 0]
    return centres, labeller(centres)
