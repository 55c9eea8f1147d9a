"""Well-mixed 64-bit *keys* of strings, and of sequences of keys. Saved files hold keys, so they must never change."""

from typing import Any

import numpy as np
from numba import types

from nearbound.runtime.jit import kernel
from nearbound.runtime.lanes import I64, Code, Pointer, Value, emitted

PADDING = 32  # bytes that a kernel may touch past the end of a string
_GOLDEN = 0x9E3779B97F4A7C15


def mixed(bits: Value) -> Value:
    """SplitMix64's finaliser: one to one, and each bit depends on all."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> shift)) * factor
    return bits ^ (bits >> 31)


def chained(key: Value, more: Value) -> Value:
    return mixed(key * _GOLDEN + more)


@emitted(types.uint64)
def _chained(code: Code, key: Value, more: Value) -> Value:
    return chained(key, more)


@emitted(types.uint64)
def _eight_bytes(code: Code, data: Pointer, at: Value, left: Value) -> Value:
    """Those past the `left` that remain are zero."""
    kept = (left >= 8).choose(code.constant(-1), (code.constant(1) << left * 8) - 1)
    return (data + at).view(I64).load() & kept


@kernel
def hash_spans(data: Any, spans: Any, keys: Any) -> None:
    """Fill `keys`, each from the bytes between the two ends of its span. `data` must be padded."""
    for place in range(len(keys)):
        begin, end = spans[place, 0], spans[place, 1]
        key = _chained(end - begin, _eight_bytes(data, begin, end - begin))
        for at in range(begin + 8, end, 8):
            key = _chained(key, _eight_bytes(data, at, end - at))
        keys[place] = key


def parts_of(strings: Any) -> tuple[np.ndarray, np.ndarray]:
    """Where each of an Arrow array's large strings starts, with the end of the last, and a view of their bytes."""
    if not len(strings):
        return np.zeros(1, np.int64), np.empty(0, np.uint8)
    _, offsets, data = strings.buffers()
    starts = np.frombuffer(offsets, np.int64, len(strings) + 1, 8 * strings.offset)
    return starts - starts[0], np.frombuffer(data or b"", np.uint8)[starts[0] : starts[-1]]


def padded(data: np.ndarray) -> np.ndarray:
    return np.concatenate([data, np.zeros(PADDING, np.uint8)])


def spans_of(strings: Any) -> tuple[np.ndarray, np.ndarray]:
    """The (strings, 2) ends of an Arrow array's large strings, and their padded bytes."""
    bounds, data = parts_of(strings)
    return np.stack([bounds[:-1], bounds[1:]], axis=1), padded(data)


def keys_of(strings: Any) -> np.ndarray:
    """The key of each of an Arrow array's large strings."""
    spans, data = spans_of(strings)
    hash_spans(data, spans, keys := np.empty(len(spans), np.uint64))
    return keys


@kernel
def _hash_windows(keys: Any, starts: Any, width: int, firsts: Any, out: Any) -> None:
    for row in range(len(starts) - 1):
        own, found = keys[starts[row] : starts[row + 1]], out[firsts[row] : firsts[row + 1]]
        size = min(width, len(own))
        found[:] = 0
        for shift in range(size):
            shifted = own[shift:]
            for place in range(len(found)):
                found[place] = _chained(found[place], shifted[place])


def window_keys(keys: np.ndarray, starts: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The key of every `width` consecutive keys in each row, and where each row's begin.

    A shorter row has one window, and an empty row's is zero.
    """
    firsts = np.zeros(len(starts), np.int64)
    np.cumsum(np.maximum(np.diff(starts) - width + 1, 1), out=firsts[1:])
    _hash_windows(keys, starts, width, firsts, out := np.empty(firsts[-1], np.uint64))
    return out, firsts


@kernel
def _hash_bands(signatures: Any, width: int, out: Any) -> None:
    for first in range(0, len(signatures), 64):  # rows side by side, or each multiplication would wait for the last
        rows = signatures[first : first + 64]
        for band in range(len(out)):
            keys = out[band, first : first + 64]
            keys[:] = 0
            for place in range(band * width, band * width + width):
                for row in range(len(rows)):
                    keys[row] = keys[row] * np.uint64(_GOLDEN) + np.uint64(rows[row, place])
            for row in range(len(rows)):
                keys[row] = _chained(keys[row], width)


def band_keys(signatures: np.ndarray, width: int) -> np.ndarray:
    """(bands, rows): the key of each whole run of `width` places in each signature."""
    _hash_bands(signatures, width, out := np.empty((signatures.shape[1] // width, len(signatures)), np.uint64))
    return out
