"""What every metric provides."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from nearbound.runtime.jit import generic
from nearbound.runtime.lanes import Value

if TYPE_CHECKING:
    from nearbound.metrics.pairs import Pairs


class Geometry(Enum):
    """The quantity, called the *cost*, that byte codes can bound for a metric."""

    OFFSETS = auto()  # |q - x|² / 2
    DIRECTIONS = auto()  # 1 - cos(q, x)
    PRODUCTS = auto()  # -q·x
    GAP_SUM = auto()  # Σ |q - x|
    GAP_MAX = auto()  # max |q - x|


class CostBound(NamedTuple):
    """The bound of a metric that rises with its cost, so that costs themselves can be the keys."""

    unused: int = 0


# A *key* is a float32 that orders one query's rows as their distances do. Codes give an interval of
# costs; a metric's bound turns it into an interval of keys, and a limit on keys into one on costs.


@generic
def key_interval(bound: Any, queries: Any, query: Any, place: Any, low: Any, high: Any) -> Any:
    """The keys that the row at `place` can have, given its lowest and highest cost."""


@generic
def update_cost_limits(bound: Any, queries: Any, members: Any, first: Any, last: Any, shortlist: Any) -> Any:
    """For each member, set the cost above which no row of groups first..last-1 can be within its key limit."""


@key_interval.of(CostBound)
def _same_interval(bound: Any, queries: Any, query: Any, place: Any, low: Any, high: Any) -> Any:
    return low, high


@update_cost_limits.of(CostBound)
def _same_limits(bound: Any, queries: Any, members: Any, first: Any, last: Any, shortlist: Any) -> Any:
    return  # cost_limits is the same array as key_limits


def cost_limits(cost: float, queries: Any, unit: float) -> np.ndarray:
    """The largest estimate, less its slack, of a row within this cost, for each encoded query."""
    with np.errstate(over="ignore", invalid="ignore"):
        return cost * unit + abs(cost * unit) * 1e-9 - queries.offsets + queries.margins


@dataclass(frozen=True)
class Metric:
    """A distance, and how bounds on a cost bound it."""

    name: ClassVar[str]
    geometry: ClassVar[Geometry | None] = None  # None: only the plain scan is exact
    uses_norms: ClassVar[bool] = False  # whether the bound needs each row's norm beside the cost
    counts_matches: ClassVar[bool] = False  # whether values are only compared, so booleans can be packed
    is_local: ClassVar[bool] = True  # whether nearest rows tend to lie near the query, as approximate search needs
    work: ClassVar[float] = 1.0  # time for one dimension of one pair, relative to Euclidean

    def emit(self, pairs: "Pairs") -> Value:
        """Emit the float64 distance of each pair."""
        raise NotImplementedError

    def similarity(self, distances: np.ndarray) -> np.ndarray:
        """Larger is closer."""
        return 1 / (1 + distances)

    def cost_of(self, distance: float) -> float:
        """The largest cost of a row within `distance`."""
        return distance

    def bound(self, norms: np.ndarray, unit: float) -> Any:
        """The bound for rows with these norms, in stored order, whose costs are multiplied by `unit`."""
        return CostBound()

    def key_limits(self, radius: float, bound: Any, queries: Any, unit: float) -> np.ndarray:
        """The largest key of a row within `radius`, for each encoded query."""
        return cost_limits(self.cost_of(radius), queries, unit)
