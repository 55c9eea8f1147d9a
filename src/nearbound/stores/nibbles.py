"""Four-bit codes, row by row, for methods that jump between rows and so wait on memory.

They give estimates, not bounds. Each 64 bytes hold 128 dimensions: the first 64 in the low halves.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearbound.runtime import instructions
from nearbound.runtime.instructions import GROUP
from nearbound.runtime.jit import aligned_zeros, frozen, kernel
from nearbound.runtime.lanes import F32, I8, I32, I64, Code, Pointer, Value, Variable, emitted, lane_totals
from nearbound.runtime.threads import run_slices
from nearbound.stores.encoded import encode
from nearbound.stores.product_frame import ProductFrame
from nearbound.stores.values import Values

AT_ONCE = 8  # rows scored together
_MIDDLE = 7.5  # the code that stands for zero


class Nibbles(NamedTuple):
    frame: ProductFrame
    codes: np.ndarray  # (places, bytes) uint8
    terms: np.ndarray  # (places, 2) float32: scale and bias; a bias of NaN hides the row
    error: float  # the usual error of an estimate of q·x, for a q of length 1


def query_width(dim: int) -> int:
    return dim + 127 & -128


@emitted(types.UniTuple(types.float32, 2))
def _round_row(code: Code, values: Pointer, dim: Value, out: Pointer) -> tuple[Value, Value]:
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
        scale, error = _round_row(padded, dim, codes[row])
        terms[row, 0], terms[row, 1] = scale * encoded.scales[row, 0], encoded.biases[row]
        errors[row] = np.sqrt(error / dim) * encoded.scales[row, 0]


def build_nibbles(frame: ProductFrame, parts: list[tuple[Values, np.ndarray]], threads: int) -> Nibbles:
    """Codes for the chosen rows of each matrix, one after another."""
    count, dim = sum(len(rows) for _, rows in parts), parts[0][0].dim
    codes, terms = aligned_zeros((count, query_width(dim) // 2), np.uint8), aligned_zeros((count, 2), np.float32)
    errors, first = np.empty(count, np.float32), 0

    def fill(values: Values, rows: np.ndarray, first: int, part: slice) -> None:
        out = (array[first:][part] for array in (codes, terms, errors))
        _round_rows(encode(frame, values, rows[part]), dim, np.zeros(query_width(dim), np.uint8), *out)

    for values, rows in parts:
        run_slices(partial(fill, values, rows, first), len(rows), 2**19 // query_width(dim), threads)
        first += len(rows)
    return Nibbles(frame, frozen(codes), frozen(terms), float(np.median(errors)))


@emitted(types.float32)
def query_shift(code: Code, query: Pointer) -> Value:
    """What to add to a sum of products so that codes count from their middle."""
    total = Variable(code.constant(0, I32, 64))
    with code.loop(0, query.shape[0], 64) as at:
        total.value += (query + at).view(I8).load(64).to(I32)
    return total.value.fold().to(F32) * (instructions.active().byte_offset - _MIDDLE)


def _products(code: Code, codes: Pointer, places: list[Value], query: Pointer) -> Value:
    path = instructions.active()
    zero = code.constant(0, I32)
    totals = [Variable(zero.spread(GROUP)) for _ in places]
    with code.loop(0, codes.shape[1], 64) as at:
        low, high = ((query + 2 * at + half).load(64) for half in (0, 64))
        for total, place in zip(totals, places, strict=True):
            both = (codes.row(place) + at).load(64)
            sums = path.start(code, zero) if path.narrow_sums else total.value
            sums = path.add(path.add(sums, both & 15, low), (both.view(I32) >> 4).view(I8) & 15, high)
            total.value = total.value + path.finish(sums) if path.narrow_sums else sums
    return lane_totals([total.value for total in totals])


@emitted()
def estimate(
    code: Code, nibbles: Any, query: Pointer, scale: Value, shift: Value, places: Pointer, count: Value, out: Pointer
) -> None:
    """Estimate the query's cost for places[:count]. `out` needs room for whole multiples of AT_ONCE."""
    with code.loop(0, count, AT_ONCE) as first:
        picked = [places[(first + n).at_most(count - 1)].to(I64) for n in range(AT_ONCE)]
        sums = _products(code, nibbles.codes, picked, query).to(F32) + shift
        terms = code.vector([nibbles.terms.view(I64)[place] for place in picked]).view(F32)
        scales, biases = (terms.pick(range(start, 2 * AT_ONCE, 2)) for start in (0, 1))
        (out + first).store((sums * scales).times_plus(-scale, biases))
