"""Decides when a tree is grown: once scans have cost as much as growing it would."""

import math
from typing import Any

from nearbound.methods.base import MOST_RANKED, Method
from nearbound.methods.plain import PlainScan
from nearbound.metrics.base import Geometry
from nearbound.runtime.progress import take_time

SURE_DIMENSIONS = 6  # up to which a tree beats a scan on any large data
MOST_DIMENSIONS = 16
_MOST_MAPPED = 2**22  # values of a file, which may be far larger than memory, to copy into a tree
_CALL_OVERHEAD = 2e4  # work in Python for a search that has no prepared call


def tree_price(plain: Any) -> float:
    """The work of growing a tree for this scan's rows, raised where it may well not pay. Infinite where it cannot."""
    values, geometry = plain.values, plain.metric.geometry
    if type(plain) is not PlainScan or values.dim > MOST_DIMENSIONS or plain.count < 256:
        return math.inf
    if geometry in (None, Geometry.PRODUCTS) or plain.metric.uses_norms:
        return math.inf
    if values.damage and plain.count * values.dim > _MOST_MAPPED:
        return math.inf
    return (2e5 + plain.count * (3 * math.log2(plain.count) + 2 * values.dim)) * max(1, values.dim / 8) ** 2


def tree_is_sure(plain: PlainScan, may_be_saved: bool) -> bool:
    """Whether a tree will come and win, also after a save and a load, so that nothing else need be built."""
    values = plain.values
    if values.dim > SURE_DIMENSIONS or tree_price(plain) == math.inf:
        return False
    if may_be_saved and plain.count * values.dim > _MOST_MAPPED:
        return False
    return plain.metric.geometry is not Geometry.DIRECTIONS or bool(values.array.any(axis=1).all())


class TreeOption:
    """A tree gives the same answers as the scan, so nothing but speed depends on when it comes."""

    def __init__(self, exact: Any) -> None:
        self._plain = getattr(exact, "plain", exact)
        self._due = tree_price(self._plain)
        self._tree: Any = None

    def _serves(self, k: int) -> bool:
        return k <= min(MOST_RANKED, self._plain.count // 8)

    def may_come(self, k: int) -> bool:
        """Whether more searches for k rows may still lead to a tree."""
        return self._due < math.inf and self._serves(k)

    def instead_of(self, scan: Method, queries: int, k: int, threads: int) -> Method:
        """Note a search, and give the method that serves it best."""
        if not self._serves(k):
            return scan
        self._due -= _CALL_OVERHEAD + queries * scan.time_for(queries)
        if self._due <= 0:
            take_time()
            from nearbound.methods.tree.method import Tree

            self._due = math.inf  # other threads go on scanning meanwhile
            try:
                grown = Tree.build(self._plain, threads)
            except MemoryError:  # the scan needs none
                return scan
            except BaseException:
                self._due = 0
                raise
            if grown and grown.time_for(1) < scan.time_for(1):
                self._tree = grown
        return self._tree if self._tree and self._tree.time_for(queries) < scan.time_for(queries) else scan
