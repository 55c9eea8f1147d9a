"""Brings rows' codes into list order on disk, in two sequential passes.

The places are cut into *buckets* that fit in memory. Each row's codes are first appended to its bucket's own part of
the final block. Each bucket is then read, put in order and laid out for the tile, and written back where it was.
"""

import itertools
from typing import Any

import numpy as np

from nearbound.files.container import Draft
from nearbound.files.regions import Region
from nearbound.runtime.instructions import GROUP
from nearbound.runtime.threads import checkpoint, run_jobs, run_slices
from nearbound.stores.codes import Codes
from nearbound.stores.encoded import encode
from nearbound.stores.values import Values
from nearbound.streaming.budget import Budget, Scratch
from nearbound.streaming.centres import LABELLED

_MOST_THREADS = 2  # that hold a bucket at once; more would only wait for the disk
_BYTES_IN_A_JOB = 2**20


def _waiting_type(levels: int, with_norms: bool) -> np.dtype:
    """What is kept beside a row's bytes while it waits in its bucket."""
    terms = [("scales", np.float32, (levels,)), ("slacks", np.float32, (levels,)), ("bias", np.float32)]
    return np.dtype([("row", np.int32), *LABELLED.descr, *terms * bool(levels), *[("norm", np.float64)] * with_norms])


class Layout:
    """Without a `frame` there are no codes, and only the rows' numbers are put in order."""

    def __init__(
        self, draft: Draft, scratch: Scratch, budget: Budget, frame: Any, sizes: np.ndarray, with_norms: bool
    ) -> None:
        self.frame, self._sizes = frame, sizes
        self.starts = np.concatenate([[0], np.cumsum(-(-sizes // GROUP))])
        self._next = self.starts[:-1] * GROUP  # each list's first free place
        places, steps = int(self.starts[-1]) * GROUP, [0] if frame is None else (-(-frame.edges // 4)).tolist()
        self._bucket = -(-budget.rows(0.6 / _MOST_THREADS, 3 * 4 * steps[-1] + 200) // GROUP) * GROUP
        self._filled = np.zeros(-(-places // self._bucket), np.int64)
        self._waiting = scratch.region(places, _waiting_type(len(steps) - 1, with_norms))
        self.rows, self.allowed = draft.reserve((places,), np.int32), draft.reserve((places,), bool)
        self.norms = np.empty(places if with_norms else 0)
        self._levels: list[tuple[slice, Region]] = []  # each level's steps, and its bytes as (places, steps) words
        if frame is not None:
            self._bytes, self._biases = draft.reserve((places * steps[-1] * 4,), "u1"), draft.reserve((places,), "f4")
            self._terms = {name: draft.reserve((len(steps) - 1, places), np.float32) for name in ("scales", "slacks")}
            for start, stop in itertools.pairwise(steps):
                words = self._bytes.view((places, stop - start), np.uint32, start * places * 4)
                self._levels.append((slice(start, stop), words))

    def add(self, first: int, values: Values, labelled: np.ndarray, threads: int) -> None:
        """Put the next rows in their buckets."""
        counts = np.bincount(labelled["label"], minlength=len(self._sizes))
        order = np.argsort(labelled["label"].astype(np.min_scalar_type(len(counts))), kind="stable")
        places = np.repeat(self._next - (np.cumsum(counts) - counts), counts) + np.arange(len(order))
        self._next += counts
        waiting = np.empty(len(order), self._waiting.dtype)
        waiting["row"], waiting[["label", "runner_up"]] = order + first, labelled[order]
        words = [np.empty((len(order), region.shape[1]), np.uint32) for _, region in self._levels]

        def fill(part: slice) -> None:
            encoded, own = encode(self.frame, values, order[part]), waiting[part]
            for (steps, _), level in zip(self._levels, words, strict=True):
                level[part] = encoded.bytes.view(np.uint32)[:, steps]
            own["scales"], own["slacks"], own["bias"] = encoded.scales, encoded.slacks, encoded.biases
            if len(self.norms):
                own["norm"] = encoded.norms

        run_slices(fill, len(order) if self._levels else 0, _BYTES_IN_A_JOB // (values.dim + 32), threads)
        cuts = np.searchsorted(places, self._bucket * np.arange(len(self._filled) + 1))
        for bucket in np.flatnonzero(np.diff(cuts)).tolist():
            part, at = slice(cuts[bucket], cuts[bucket + 1]), bucket * self._bucket + int(self._filled[bucket])
            self._waiting.write(at, waiting[part])
            for (_, region), level in zip(self._levels, words, strict=True):
                region.write(at, level[part])
            self._filled[bucket] += part.stop - part.start

    def _settle(self, bucket: int) -> None:
        first, count = bucket * self._bucket, int(self._filled[bucket])
        places = np.arange(first, min(first + self._bucket, len(self.rows)))
        labels = np.repeat(np.searchsorted(self.starts, places[::GROUP] // GROUP, side="right") - 1, GROUP)
        taken, waiting = places < self._next[labels], self._waiting.read(first, first + count)
        # Within a list, rows with the same second choice lie together, since they are alike.
        small = np.min_scalar_type(len(self._sizes))
        order = np.lexsort((waiting["runner_up"].astype(small), waiting["label"].astype(small)))
        # An empty place borrows the row before it, as in `build_codes`. A bucket begins with a group, so with a row.
        picks = order[np.cumsum(taken) - 1]
        waiting = waiting[picks]
        self.rows.write(first, np.where(taken, waiting["row"], -1))
        self.allowed.write(first, taken)
        for level, (_, region) in enumerate(self._levels):
            checkpoint()
            words = region.read(first, first + count).take(picks, axis=0)
            region.write(first, words.reshape(-1, GROUP, region.shape[1]).transpose(0, 2, 1))
            for name, block in self._terms.items():
                line = block.view(block.shape[1:], np.float32, level * block.row_bytes)
                line.write(first, waiting[name][:, level])
        if self._levels:
            self._biases.write(first, np.where(taken, waiting["bias"], np.nan))
        if len(self.norms):
            self.norms[first : first + len(places)] = waiting["norm"]

    def finish(self, threads: int) -> Codes | None:
        run_jobs(self._settle, len(self._filled), min(threads, _MOST_THREADS), "Ordering codes")
        self._waiting.file.truncate(0)
        if self.frame is None:
            return None
        blocks = self._bytes, self._terms["scales"], self._terms["slacks"], self._biases, self.rows
        return Codes(self.frame, *(block.mapped for block in blocks))
