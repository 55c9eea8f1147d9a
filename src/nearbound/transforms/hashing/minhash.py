"""MinHash: two sets' signatures agree in a share of their places that estimates the sets' Jaccard similarity."""

from typing import Any

import numpy as np

from nearbound.runtime.jit import frozen, kernel
from nearbound.runtime.lanes import I32, I64, Code, Pointer, Value, Variable, emitted
from nearbound.runtime.threads import run_jobs
from nearbound.transforms.hashing.keys import mixed

EMPTY = 2**32 - 1  # every place of an empty set's signature
_LANES = 64  # hash functions whose factors, offsets and minima stay in registers
_HASHES_IN_A_CALL = 2**24


@emitted()
def _least_hashes(code: Code, halves: Pointer, size: Value, factors: Pointer, offsets: Pointer, out: Pointer) -> None:
    with code.loop(0, out.shape[0], _LANES) as place:
        factor, offset = (factors + place).load(_LANES), (offsets + place).load(_LANES)
        least = Variable(code.constant(EMPTY, I32, _LANES))
        with code.loop(0, size) as at:
            least.value = least.value.apply("umin", factor * halves[at] + offset)
        (out + place).store(least.value)


@emitted()
def _mix(code: Code, keys: Pointer, size: Value, salt: Value, out: Pointer) -> None:
    """Multiplying alone would not shuffle consecutive keys fairly."""
    with code.loop(0, size, 8) as at:
        (out + at).store((mixed((keys + at).load(8, size - at) + salt.to(I64)) >> 32).to(I32))


@kernel
def _sign(keys: Any, starts: Any, salt: int, factors: Any, offsets: Any, halves: Any, out: Any) -> None:
    _mix(keys, len(keys), salt, halves)
    for row in range(len(out)):
        _least_hashes(halves[starts[row] - starts[0] :], starts[row + 1] - starts[row], factors, offsets, out[row])


def signatures(keys: np.ndarray, starts: np.ndarray, count: int, seed: int = 0, threads: int = 1) -> np.ndarray:
    """The (sets, count) uint32 signatures of the sets `keys[starts[n] : starts[n + 1]]`.

    Keys are any integers, in any order, and may repeat. A longer signature begins with the shorter one.
    """
    starts = frozen(np.ascontiguousarray(starts, np.int64))
    width = -(-count // _LANES) * _LANES
    drawn = np.random.PCG64(seed).random_raw(width + 1)  # unlike a Generator's methods, the same in every release
    salt, factors, offsets = int(drawn[0] >> 1), drawn[1:].astype(np.uint32) | 1, (drawn[1:] >> 32).astype(np.uint32)
    out = np.empty((len(starts) - 1, width), np.uint32)
    cuts = even_cuts(starts, _HASHES_IN_A_CALL // width)

    def sign(job: int) -> None:
        first, last = cuts[job : job + 2]
        own = frozen(np.ascontiguousarray(keys[starts[first] : starts[last]], np.uint64))
        _sign(own, starts[first : last + 1], salt, factors, offsets, np.empty(len(own) + 8, np.uint32), out[first:last])

    run_jobs(sign, len(cuts) - 1, threads)
    return np.ascontiguousarray(out[:, :count])


def even_cuts(starts: np.ndarray, size: int) -> list[int]:
    """Where to cut rows of unequal length into one or more runs of about `size` items, a row counting as 8 more."""
    work = starts - starts[0] + 8 * np.arange(len(starts))
    inner = np.unique(np.searchsorted(work, np.arange(size, work[-1], max(size, 1))))
    return [0, *inner[(inner > 0) & (inner < len(starts) - 1)].tolist(), len(starts) - 1]
