"""The store of byte codes: encoded rows in groups of 16, laid out for the tile."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nearbound.runtime import instructions
from nearbound.runtime.instructions import GROUP
from nearbound.runtime.jit import aligned_zeros, frozen, kernel
from nearbound.runtime.lanes import I32, Code, Value, emitted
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


def decoded(codes: Codes) -> np.ndarray:
    """(places, padded dim) float64: what the bytes of one level of products stand for."""
    steps = codes.bytes.reshape(codes.groups, -1, GROUP, 4).transpose(0, 2, 1, 3)
    return (steps.reshape(len(codes.rows), -1) - 128.0) * codes.scales[0, :, None]


def _blank(frame: Any, rows: np.ndarray) -> Codes:
    instructions.active()
    scales, slacks = (aligned_zeros((len(frame.edges) - 1, len(rows)), np.float32) for _ in range(2))
    codes = aligned_zeros(len(rows) * (int(frame.edges[-1]) + 3 & -4), np.uint8)
    return Codes(frame, codes, scales, slacks, aligned_zeros(len(rows), np.float32), rows)


def _finished(codes: Codes) -> Codes:
    codes.biases[codes.rows < 0] = np.nan
    return Codes(codes.frame, *map(frozen, codes[1:]))


def _each_part(job: Callable[[int, int], None], codes: Codes, threads: int, stage: str | None = None) -> None:
    size = max(6, _BYTES_AT_ONCE // (int(codes.frame.edges[-1]) + 32) // GROUP) * GROUP
    run_slices(lambda part: job(part.start, part.stop), len(codes.rows), size, threads, stage)


def build_codes(
    frame: Any, values: Values, rows: np.ndarray, threads: int, stage: str | None = "Encoding"
) -> tuple[Codes, np.ndarray]:
    """Encode the rows in the given order, with -1 for an empty place. Also returns each place's norm."""
    codes, norms = _blank(frame, rows), np.empty(len(rows))
    # An empty place borrows the row before it, so that ranges of norms stay narrow.
    picks = rows[np.maximum.accumulate(np.where(rows >= 0, np.arange(len(rows)), 0))]

    def fill(start: int, stop: int) -> None:
        encoded = encode(frame, values, picks[part := slice(start, stop)])
        words = encoded.bytes.view(np.uint32).reshape(-1, GROUP, encoded.bytes.shape[1] // 4)
        for first, last in itertools.pairwise(-(-frame.edges // 4)):
            level = codes.bytes.view(np.uint32)[first * len(rows) : last * len(rows)].reshape(-1, last - first, GROUP)
            level[start // GROUP : stop // GROUP] = words[:, :, first:last].transpose(0, 2, 1)
        codes.scales[:, part], codes.slacks[:, part] = encoded.scales.T, encoded.slacks.T
        codes.biases[part], norms[part] = encoded.biases, encoded.norms

    _each_part(fill, codes, threads, stage)
    return _finished(codes), norms


@emitted()
def _copy_place(code: Code, source: Any, origin: Value, codes: Any, target: Value) -> None:
    edges = codes.frame.edges
    codes.biases[target] = source.biases[origin]
    with code.loop(0, codes.scales.shape[0]) as level:
        codes.scales.row(level)[target] = source.scales.row(level)[origin]
        codes.slacks.row(level)[target] = source.slacks.row(level)[origin]
        steps = (edges[level + 1] - edges[level] + 3) // 4
        old, new = (
            own.bytes.view(I32) + edges[level] // 4 * own.rows.shape[0] + (at & -GROUP) * steps + (at & GROUP - 1)
            for own, at in ((source, origin), (codes, target))
        )
        with code.loop(0, steps * GROUP, GROUP) as word:
            new[word] = old[word]


@kernel
def _copy_places(source: Any, places: Any, codes: Any, start: int, stop: int) -> None:
    for target in range(start, stop):
        row = codes.rows[target]
        if row >= 0 and places[row] >= 0:
            _copy_place(source, np.int64(places[row]), codes, target)


def rearranged(sources: list[Codes], count: int, rows: np.ndarray, threads: int) -> Codes:
    """Codes of the rows in the given order, copied from sources that share a frame and number them below `count`."""
    codes = _blank(sources[0].frame, frozen(rows))
    for source in sources:
        places = np.full(count + 1, -1, np.int32)  # the last takes the empty places
        places[source.rows] = np.arange(len(source.rows), dtype=np.int32)
        _each_part(partial(_copy_places, source, places, codes), codes, threads)
    return _finished(codes)
