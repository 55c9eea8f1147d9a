"""MinHash: two sets' signatures agree in a share of their places that estimates the sets' Jaccard similarity."""

from functools import lru_cache
from typing import Any

import numpy as np

from nearbound.runtime.jit import frozen, kernel
from nearbound.runtime.lanes import I32, I64, Code, Pointer, Value, Variable, emitted
from nearbound.runtime.threads import run_jobs
from nearbound.transforms.hashing.keys import mixed

EMPTY = 2**32 - 1  # every place of an empty set's signature
_LANES = 64  # hash functions whose factors, offsets and minima stay in registers
_HASHES_IN_A_CALL = 2**24
_LINES = 16  # of an `even` signature's table: enough that two keys seldom share a window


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
        bits = mixed((keys + at).load(8, size - at) + salt.to(I64))
        (out + at).store(bits if out.element == I64 else (bits >> 32).to(I32))


@kernel
def _sign(keys: Any, starts: Any, salt: int, factors: Any, offsets: Any, halves: Any, out: Any) -> None:
    _mix(keys, len(keys), salt, halves)
    for row in range(len(out)):
        _least_hashes(halves[starts[row] - starts[0] :], starts[row + 1] - starts[row], factors, offsets, out[row])


@emitted()
def _least_of_windows(code: Code, draws: Pointer, size: Value, table: Pointer, mask: Value, out: Pointer) -> None:
    """A draw's low bits choose a window of the table, and its high bits flip that window's."""
    with code.loop(0, out.shape[0], _LANES) as place:
        least = Variable(code.constant(EMPTY, I32, _LANES))
        with code.loop(0, size) as at:
            window = (table + place + (draws[at] & mask)).load(_LANES)
            least.value = least.value.apply("umin", window ^ (draws[at] >> 32).to(I32))
        (out + place).store(least.value)


@kernel
def _sign_evenly(keys: Any, starts: Any, salt: int, table: Any, mask: int, draws: Any, out: Any) -> None:
    _mix(keys, len(keys), salt, draws)
    for row in range(len(out)):
        _least_of_windows(draws[starts[row] - starts[0] :], starts[row + 1] - starts[row], table, mask, out[row])


def _independent(count: int, random: np.random.PCG64) -> tuple[Any, Any]:
    """A factor and an offset for each place."""
    drawn = random.random_raw(count + -count % _LANES)
    return drawn.astype(np.uint32) | 1, (drawn >> 32).astype(np.uint32)


def _shuffled(count: int, random: np.random.PCG64) -> tuple[Any, Any]:
    """Lines with a value in each of `count` or more equal ranges, each line twice, and the mask of windows' starts."""
    bits = max(1, (count - 1).bit_length())
    drawn = random.random_raw((_LINES if bits <= 16 else 1, 1 << bits))
    lines = drawn.argsort(kind="stable").astype(np.uint32) << 32 - bits | drawn.astype(np.uint32) >> bits
    return np.pad(np.tile(lines, 2).ravel(), (0, _LANES)), 2 * lines.size - 1 - (1 << bits)


@lru_cache(4)
def _hash_functions(count: int, seed: int, even: bool) -> tuple:
    random = np.random.PCG64(seed)  # unlike a Generator's methods, its raw stream is the same in every release
    return random.random_raw() >> 1, *(_shuffled if even else _independent)(count, random)


def signatures(
    keys: np.ndarray, starts: np.ndarray, count: int, seed: int = 0, threads: int = 1, even: bool = False
) -> np.ndarray:
    """The (sets, count) uint32 signatures of the sets `keys[starts[n] : starts[n + 1]]`.

    Keys are any integers, in any order, and may repeat. The places are independent, as the odds of bands assume,
    and a longer signature begins with the shorter one. With `even`, each key's hashes are instead spread evenly
    over their range, as in SuperMinHash (Ertl, 2017), so that a set's keys win more equal shares of the places.
    That takes up to three tenths off the error.
    """
    starts, width = frozen(np.ascontiguousarray(starts, np.int64)), count + -count % _LANES
    fill, draw = (_sign_evenly, np.uint64) if even else (_sign, np.uint32)
    hashes = _hash_functions(count, seed, even)
    out, cuts = np.empty((len(starts) - 1, width), np.uint32), even_cuts(starts, _HASHES_IN_A_CALL // width)

    def sign(job: int) -> None:
        first, last = cuts[job : job + 2]
        own = frozen(np.ascontiguousarray(keys[starts[first] : starts[last]], np.uint64))
        fill(own, starts[first : last + 1], *hashes, np.empty(len(own) + 8, draw), out[first:last])

    run_jobs(sign, len(cuts) - 1, threads)
    return np.ascontiguousarray(out[:, :count])


def even_cuts(starts: np.ndarray, size: int) -> list[int]:
    """Where to cut rows of unequal length into one or more runs of about `size` items, a row counting as 8 more."""
    if starts[-1] - starts[0] + 8 * (len(starts) - 1) <= size:
        return [0, len(starts) - 1]
    work = starts - starts[0] + 8 * np.arange(len(starts))
    inner = np.unique(np.searchsorted(work, np.arange(size, work[-1], max(size, 1))))
    return [0, *inner[(inner > 0) & (inner < len(starts) - 1)].tolist(), len(starts) - 1]
