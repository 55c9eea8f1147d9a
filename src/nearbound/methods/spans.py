"""Cuts the codes into ranges of groups that stay in cache while a batch of queries passes over them."""

import itertools
import math

import numpy as np

from nearbound.methods.lists import Lists
from nearbound.metrics.base import Metric
from nearbound.runtime.jit import frozen
from nearbound.stores.codes import Codes

_SPAN_BYTES = 3 * 2**17


def _scattered(groups: int, size: int, rising: bool) -> np.ndarray:
    """Small ones first, to find a limit, and then scattered, for sorted data, or else `rising`."""
    count = -(-groups // size)
    turns = np.arange(count) if rising else (np.arange(count) - count // 2) * (math.sqrt(5) - 1) / 2 % 1
    starts = size * np.argsort(turns)
    first = int(starts[0])
    cuts = sorted({min(first + cut, first + size, groups) for cut in (0, 4, 16, 64, size)})
    spans = np.zeros((len(cuts) + count - 2, 3), np.int64)
    spans[: len(cuts) - 1, :2] = list(itertools.pairwise(cuts))
    spans[len(cuts) - 1 :, 0], spans[len(cuts) - 1 :, 1] = starts[1:], np.minimum(starts[1:] + size, groups)
    return spans


def _by_list(starts: np.ndarray, size: int) -> np.ndarray:
    pieces = -(-np.diff(starts) // size)
    lists = np.repeat(np.arange(len(pieces)), pieces)
    firsts = starts[lists] + size * (np.arange(len(lists)) - np.searchsorted(lists, lists))
    return np.stack([firsts, np.minimum(firsts + size, starts[lists + 1]), lists], axis=1)


def beginnings(starts: np.ndarray, most: int) -> np.ndarray:
    """A span for each list, of at `most` so many groups."""
    spans = np.empty((len(starts) - 1, 3), np.int64)
    spans[:, 0], spans[:, 1] = starts[:-1], np.minimum(starts[1:], starts[:-1] + most)
    spans[:, 2] = np.arange(len(spans))
    return frozen(spans)


def spans_of(codes: Codes, lists: Lists | None, metric: Metric) -> np.ndarray:
    """Ranges of groups in the order to visit: the first, the one past the last, and their list if it has walls."""
    most = max(codes.groups // 64, 16) if metric.uses_norms else codes.groups
    size = max(4, min(most, _SPAN_BYTES * codes.groups // len(codes.bytes)) & -4)
    if lists and lists.walls:
        return frozen(_by_list(lists.starts, size))
    return frozen(_scattered(codes.groups, size, rising=not metric.is_local))  # the shortest rows may be nearest
