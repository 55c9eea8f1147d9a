"""Four-bit codes, row by row, for methods that jump between rows and so wait on memory.

They give estimates, not bounds. Each 64 bytes hold 128 dimensions: the first 64 in the low halves.

An estimate's error grows with the lengths of both vectors. Where a few axes hold most of that length, as
brightness does in pictures or the gaps do between far clusters, the *head* on those axes is kept in floats.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearbound.runtime import instructions
from nearbound.runtime.blas import one_blas_thread
from nearbound.runtime.instructions import GROUP
from nearbound.runtime.jit import aligned_zeros, frozen, inner, kernel
from nearbound.runtime.lanes import (
    F32,
    I8,
    I32,
    I64,
    Code,
    Pointer,
    Value,
    Variable,
    emitted,
    lane_totals,
    prefetch_row,
)
from nearbound.runtime.threads import run_slices
from nearbound.stores.encoded import Encoded, EncodingSpace
from nearbound.stores.product_frame import ProductFrame, place_row, round_row
from nearbound.stores.values import Values, widen
from nearbound.transforms.linear import PANEL

AT_ONCE = 8  # rows scored together
_HEAD = 14  # axes; with the scale and the bias they fill a cache line
_HEAD_PAYS = 0.35  # the share of a usual row's squared length that may be left in the tail
_MIDDLE = 7.5  # the code that stands for zero


class Nibbles(NamedTuple):
    frame: ProductFrame
    codes: np.ndarray  # (places, bytes) uint8
    terms: np.ndarray  # (places, 2 or GROUP) float32: scale, bias and any head; a bias of NaN hides the row
    error: float  # the usual error of an estimate of q·x, for a q of length 1
    axes: np.ndarray = frozen(np.empty((0, 0), np.float32))  # (_HEAD or 0, padded dim), orthonormal or zero

    def with_biases(self, places: Any, bias: float) -> "Nibbles":
        terms = aligned_zeros(self.terms.shape, np.float32)
        terms[:] = self.terms
        terms[places, 1] = bias
        return self._replace(terms=frozen(terms))


def query_width(dim: int) -> int:
    return dim + 127 & -128


def _head_axes(frame: ProductFrame, centres: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """The axes along which the centres spread most, by subspace iteration; none if they leave the sample long."""
    centres, sample = frame.place(centres).astype(np.float64), frame.place(sample).astype(np.float64)
    found = np.random.default_rng(0).normal(size=(centres.shape[1], _HEAD))
    with one_blas_thread():
        for _ in range(4):
            found = np.linalg.qr(centres.T @ (centres @ found))[0]
        heads = ((sample @ found) ** 2).sum(axis=1)
    squares = (sample**2).sum(axis=1)
    pays = np.median(squares - heads) < _HEAD_PAYS * np.median(squares)
    axes = aligned_zeros((_HEAD * int(pays), len(found) + PANEL - 1 & -PANEL), np.float32)
    axes[: found.shape[1], : len(found)] = found.T[: len(axes)]
    return frozen(axes)


@emitted()
def _take_head(code: Code, axes: Pointer, placed: Pointer, head: Pointer) -> None:
    """Move the part along the axes from `placed` to head[2:]."""
    totals = [Variable(code.constant(0, F32, GROUP)) for _ in range(GROUP)]
    with code.loop(0, axes.shape[1], GROUP) as at:
        values = (placed + at).load(GROUP)
        for axis, total in enumerate(totals[2:]):
            total.value = (axes.row(axis) + at).load(GROUP).times_plus(values, total.value)
    along = lane_totals([total.value for total in totals])
    head.store(along)
    with code.loop(0, axes.shape[1], GROUP) as at:
        values = (placed + at).load(GROUP)
        for axis in range(_HEAD):
            values = (axes.row(axis) + at).load(GROUP).times_plus(-along[axis + 2], values)
        (placed + at).store(values)


@inner
def encode_apart(
    nibbles: Any, rows: Any, row: int, as_query: bool, space: Any, out: Any, place: int, head: Any
) -> None:
    """Encode one row's tail into a place of `out`, and leave any head in `head`."""
    widen(rows, row, space.widened)
    place_row(nibbles.frame, space.widened, as_query, space.floats[0, 0], out, place)
    if len(nibbles.axes):
        _take_head(nibbles.axes, space.floats[0, 0], head)
    round_row(nibbles.frame, space.floats[0, 0], as_query, out, place)


@kernel
def _encode_tails(nibbles: Any, rows: Any, picks: Any, as_queries: bool, space: Any, out: Any, heads: Any) -> None:
    for n in range(len(picks)):
        prefetch_row(rows.data, picks[min(n + 1, len(picks) - 1)])
        encode_apart(nibbles, rows, picks[n], as_queries, space, out, n, heads[n])


def encode_tails(nibbles: Nibbles, values: Values, picks: np.ndarray, as_queries: bool) -> tuple[Encoded, np.ndarray]:
    """The picked rows' tails as bytes, and their heads as they lie in `terms`."""
    out, heads = Encoded.empty(len(picks), values.dim, 1), np.empty((len(picks), nibbles.terms.shape[1]), np.float32)
    _encode_tails(
        nibbles, values.numbers(), picks.astype(np.int32), as_queries, EncodingSpace.empty(1, values.dim), out, heads
    )
    return out, heads


@emitted(types.UniTuple(types.float32, 2))
def _round_to_nibbles(code: Code, values: Pointer, dim: Value, out: Pointer) -> tuple[Value, Value]:
    """Round signed bytes with the best of a few steps. Returns the scale, and the error's squared length.

    The scale makes the error orthogonal to the row, so estimates are sharpest for queries near it.
    """

    def load(at: Value) -> tuple[Value, Value]:
        return (values + at).view(I8).load(64).to(F32), code.counting(I32, 64) < (dim - at).to(I32)

    def rounded(value: Value, inverse: Value) -> Value:
        return value.times_plus(inverse, 8).at_least(0).at_most(15).to(I32)

    square, peak = (Variable(code.constant(0, F32, 64)) for _ in range(2))
    with code.loop(0, dim, 64) as at:
        value = load(at)[0]
        square.value, peak.value = value.times_plus(value, square.value), abs(value).at_least(peak.value)
    length = square.value.fold()
    best, fit, agreement = (Variable(code.constant(start, F32)) for start in (1, 0, 1))
    inverse = Variable(_MIDDLE / peak.value.fold(Value.at_least).at_least(1))
    with code.loop(0, 6):
        product, own = (Variable(code.constant(0, F32, 64)) for _ in range(2))
        with code.loop(0, dim, 64) as at:
            value, real = load(at)
            level = real.choose(rounded(value, inverse.value).to(F32) - _MIDDLE, 0)
            product.value, own.value = level.times_plus(value, product.value), level.times_plus(level, own.value)
        total = product.value.fold()
        with code.when(total * total / own.value.fold() > fit.value):
            best.value, fit.value, agreement.value = inverse.value, total * total / own.value.fold(), total
        inverse.value *= 1.15
    with code.loop(0, dim, 128) as at:
        low, high = (rounded(load(at + half)[0], best.value) for half in (0, 64))
        (out + at // 2).store((low | (high << 4)).to(I8))
    return length / agreement.value, length * (length / fit.value.at_least(1e-9) - 1).at_least(0)


@kernel
def _round_rows(encoded: Any, dim: int, padded: Any, codes: Any, terms: Any, errors: Any) -> None:
    for row in range(len(codes)):
        for at in range(dim):
            padded[at] = encoded.bytes[row, at] ^ 128
        scale, error = _round_to_nibbles(padded, dim, codes[row])
        terms[row, 0], terms[row, 1] = scale * encoded.scales[row, 0], encoded.biases[row]
        errors[row] = np.sqrt(error / dim) * encoded.scales[row, 0]


def build_nibbles(frame: ProductFrame, parts: list[tuple[Values, np.ndarray]], threads: int) -> Nibbles:
    """Codes for the chosen rows of each matrix, one after another. The second matrix holds centres of the first."""
    count, dim = sum(len(rows) for _, rows in parts), parts[0][0].dim
    axes = _head_axes(frame, parts[1][0].array, parts[0][0][:: -(-len(parts[0][0]) // 512)].unpacked())
    codes = aligned_zeros((count, query_width(dim) // 2), np.uint8)
    terms = aligned_zeros((count, 2 + len(axes)), np.float32)
    nibbles, errors, first = Nibbles(frame, frozen(codes), frozen(terms), 0.0, axes), np.empty(count, np.float32), 0

    def fill(values: Values, rows: np.ndarray, first: int, part: slice) -> None:
        out = (array[first:][part] for array in (codes, terms, errors))
        tails, terms[first:][part] = encode_tails(nibbles, values, rows[part], False)
        _round_rows(tails, dim, np.zeros(query_width(dim), np.uint8), *out)

    for values, rows in parts:
        run_slices(partial(fill, values, rows, first), len(rows), 2**19 // query_width(dim), threads)
        first += len(rows)
    return nibbles._replace(error=float(np.median(errors)))


@emitted(types.float32)
def query_shift(code: Code, query: Pointer) -> Value:
    """What to add to a sum of products so that codes count from their middle."""
    total = Variable(code.constant(0, I32, 64))
    with code.loop(0, query.shape[0], 64) as at:
        total.value += (query + at).view(I8).load(64).to(I32)
    return total.value.fold().to(F32) * (instructions.active().byte_offset - _MIDDLE)


def _products(code: Code, codes: Pointer, places: list[Value], upcoming: list[Value], query: Pointer) -> Value:
    path = instructions.active()
    zero = code.constant(0, I32)
    totals = [Variable(zero.spread(GROUP)) for _ in places]
    with code.loop(0, codes.shape[1], 64) as at:
        low, high = ((query + 2 * at + half).load(64) for half in (0, 64))
        for total, place, later in zip(totals, places, upcoming, strict=True):
            (codes.row(later) + at).prefetch()
            both = (codes.row(place) + at).load(64)
            sums = path.start(code, zero) if path.narrow_sums else total.value
            sums = path.add(path.add(sums, both & 15, low), both >> 4, high)
            total.value = total.value + path.finish(sums) if path.narrow_sums else sums
    return lane_totals([total.value for total in totals])


def _fetch_codes(code: Code, nibbles: Any, places: Pointer, start: Value, stop: Value) -> None:
    with code.loop(start, stop) as n:
        nibbles.terms.row(places[n]).prefetch()
        row = nibbles.codes.row(places[n])
        with code.loop(0, nibbles.codes.shape[1], 64) as at:
            (row + at).prefetch()


fetch_codes = emitted()(_fetch_codes)


@emitted()
def estimate(
    code: Code,
    nibbles: Any,
    query: Pointer,
    scale: Value,
    shift: Value,
    head: Pointer,
    places: Pointer,
    count: Value,
    queued: Value,
    out: Pointer,
) -> None:
    """Estimate the query's cost for places[:count], and meanwhile fetch places[count:queued].

    `out` needs room for whole multiples of AT_ONCE.
    """
    with code.loop(0, count, AT_ONCE) as first:
        picked = [places[(first + n).at_most(count - 1)].to(I64) for n in range(AT_ONCE)]
        upcoming = [places[(count + first + n).at_most(queued - 1)].to(I64) for n in range(AT_ONCE)]
        for place in upcoming:
            nibbles.terms.row(place).prefetch()
        sums = _products(code, nibbles.codes, picked, upcoming, query).to(F32) + shift
        terms = code.vector([nibbles.terms.row(place).view(I64)[0] for place in picked]).view(F32)
        scales, biases = (terms.pick(range(start, 2 * AT_ONCE, 2)) for start in (0, 1))
        costs = Variable((sums * scales).times_plus(-scale, biases))
        with code.when(nibbles.axes.shape[0] > 0):
            own = (code.counting(I32, GROUP) >= 2).choose(head.load(GROUP), 0)
            costs.value -= lane_totals([nibbles.terms.row(place).load(GROUP) * own for place in picked])
        (out + first).store(costs.value)
    _fetch_codes(code, nibbles, places, count + (count + AT_ONCE - 1 & -AT_ONCE), queued)
