"""The store of byte codes: encoded rows in groups of 16, laid out for the tile."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from nearbound.runtime import instructions
from nearbound.runtime.instructions import GROUP
from nearbound.runtime.jit import aligned_zeros, frozen
from nearbound.runtime.threads import run_slices
from nearbound.stores.encoded import encode
from nearbound.stores.values import Values

_BYTES_AT_ONCE = 2**19  # codes that one job encodes, so that they are laid out while still in cache


class Codes(NamedTuple):
    """A *place* is a position in stored order. A place that holds no row has a bias of NaN, which no limit admits."""

    frame: Any
    bytes: np.ndarray  # uint8: level by level, (groups, steps, GROUP, 4), where a step is 4 dimensions
    scales: np.ndarray  # (levels, places) float32
    slacks: np.ndarray  # (levels, places) float32
    biases: np.ndarray  # (places,) float32
    rows: np.ndarray  # (places,) int32: the row at each place, or -1

    @property
    def groups(self) -> int:
        return len(self.rows) // GROUP


def padded_to_groups(rows: np.ndarray) -> np.ndarray:
    return np.concatenate([rows.astype(np.int32), np.full(-len(rows) % GROUP, -1, np.int32)])


def build_codes(
    frame: Any, values: Values, rows: np.ndarray, threads: int, stage: str | None = "Encoding"
) -> tuple[Codes, np.ndarray]:
    """Encode the rows in the given order, with -1 for an empty place. Also returns each place's norm."""
    instructions.active()
    places, steps = len(rows), -(-frame.edges // 4)
    codes = aligned_zeros(places * int(steps[-1]) * 4, np.uint8)
    scales, slacks = (aligned_zeros((len(steps) - 1, places), np.float32) for _ in range(2))
    biases, norms = aligned_zeros(places, np.float32), np.empty(places)
    # An empty place borrows the row before it, so that ranges of norms stay narrow.
    picks = rows[np.maximum.accumulate(np.where(rows >= 0, np.arange(places), 0))]

    def fill(part: slice) -> None:
        encoded = encode(frame, values, picks[part])
        words = encoded.bytes.view(np.uint32).reshape(-1, GROUP, encoded.bytes.shape[1] // 4)
        for start, stop in itertools.pairwise(steps):
            level = codes.view(np.uint32)[start * places : stop * places].reshape(-1, stop - start, GROUP)
            level[part.start // GROUP : part.stop // GROUP] = words[:, :, start:stop].transpose(0, 2, 1)
        scales[:, part], slacks[:, part] = encoded.scales.T, encoded.slacks.T
        biases[part], norms[part] = np.where(rows[part] >= 0, encoded.biases, np.nan), encoded.norms

    run_slices(fill, places, max(6, _BYTES_AT_ONCE // (values.dim + 32) // GROUP) * GROUP, threads, stage)
    return Codes(frame, *map(frozen, (codes, scales, slacks, biases, rows))), norms
