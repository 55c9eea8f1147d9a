"""Elementary functions on float64 vectors."""

import math
from collections.abc import Sequence

from nearbound.runtime.lanes import F64, I64, Value


def each_lane(function: str, values: Value) -> Value:
    """Call a C maths function, such as "acos", on every lane."""
    return values.code.vector([values.code.call(function, F64, values[lane]) for lane in range(values.lanes or 0)])


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total.times_plus(x, coefficient)
    return total


def _log2(x: Value) -> Value:
    bits = x.view(I64)
    biased = (bits + (0x3FF0000000000000 - 0x3FE6A09E667F3BCD)) >> 52  # leaves a mantissa in [sqrt(1/2), sqrt(2))
    mantissa = (bits - ((biased - 1023) << 52)).view(F64)
    exponent = (biased | 0x4330000000000000).view(F64) - (2.0**52 + 1023)
    s = (mantissa - 1) / (mantissa + 1)
    return s.times_plus(_polynomial(s * s, [2 / (n * math.log(2)) for n in range(1, 21, 2)]), exponent)


def _exp2(y: Value) -> Value:
    fraction = _polynomial(y - y.rounded(), [math.log(2) ** n / math.factorial(n) for n in range(13)])
    return (y < -1020).choose(0, (fraction.view(I64) + (y.nearest_bits() << 52)).view(F64))


def power(x: Value, exponent: float) -> Value:
    """x ** exponent for x >= 0, where the result does not overflow. NaN and infinity stay not finite."""
    if exponent == 0.5:
        return x.sqrt()
    if exponent == 1:
        return x
    if exponent % 0.5:
        return (x < 1e-300).choose(0, _exp2(_log2(x) * exponent)) + (x - x)
    if exponent % 2:
        odd = 0.5 if exponent % 1 else 1
        return power(x, exponent - odd) * power(x, odd)
    half = power(x, exponent / 2)
    return half * half
