"""Metrics over the gaps |a - b| in each dimension."""

from dataclasses import dataclass

from nearbound.metrics.base import Geometry, Metric
from nearbound.metrics.pairs import Pairs
from nearbound.runtime.elementary import power
from nearbound.runtime.lanes import F64, I32, I64, Value


def _larger(a: Value, b: Value) -> Value:
    """Comparing the bits as integers orders non-negative floats and, unlike a float maximum, keeps NaN."""
    bits = I64 if a.element == F64 else I32
    return a.view(bits).at_least(b.view(bits)).view(a.element)


def _widest_gap(pairs: Pairs) -> Value:
    return pairs.total(lambda q, x: abs(q - x), combine=_larger)


class Manhattan(Metric):
    name, geometry = "manhattan", Geometry.GAP_SUM

    def emit(self, pairs: Pairs) -> Value:
        return pairs.total(lambda q, x: abs(q - x))


class Chebyshev(Metric):
    name, geometry = "chebyshev", Geometry.GAP_MAX

    def emit(self, pairs: Pairs) -> Value:
        return _widest_gap(pairs)


@dataclass(frozen=True)
class Minkowski(Metric):
    name = "minkowski"
    p: float

    @property
    def work(self) -> float:  # type: ignore[override]
        return 20.0 if self.p % 0.5 else 6.0 if self.p % 1 or self.p > 4 else 2.0

    def emit(self, pairs: Pairs) -> Value:
        if self.p <= 4:
            return power(pairs.total(lambda q, x: power(abs(q - x), self.p)), 1 / self.p)
        # High powers can leave float64's range. Where they would, divide by a power of two near the widest gap.
        widest, safe = _widest_gap(pairs), 2 ** (900 / self.p)
        size = (widest.at_least(1e-300).view(I64) & (0x7FF << 52)).view(F64)
        size = ((widest < safe) & (widest > 1 / safe)).choose(1, size)
        return power(pairs.total(lambda q, x, shrink: power(abs(q - x) * shrink, self.p), 1 / size), 1 / self.p) * size
