"""Annoy's .ann files: equal-sized nodes. The items come first, then the trees, then a copy of each root.

No header records the dimension or the metric, so a file is tested against what the user says they are.
"""

import contextlib
import mmap
import os
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nearbound.files.errors import BadFile

# Annoy's metrics, and the library's that rank rows alike.
METRICS = {"angular": "cosine", "euclidean": "euclidean", "manhattan": "manhattan", "dot": "dot", "hamming": "hamming"}
_TESTED_ITEMS, _TESTED_TREES, _DEEPEST = 8, 3, 10_000


class BadAnnFile(BadFile, OSError):
    """Annoy raises OSError for the faults that it notices, so its users catch that."""


@dataclass(frozen=True)
class AnnFormat:
    """Where a node keeps its fields, in 32-bit words. Word 0 is the count of items below it."""

    dim: int
    metric: str

    @cached_property
    def width(self) -> int:
        return -(-self.dim // 64) * 2 if self.metric == "hamming" else self.dim

    @cached_property
    def vector(self) -> int:
        return 3 if self.metric == "angular" else 4

    @cached_property
    def stride(self) -> int:
        return self.vector + self.width

    @property
    def children(self) -> int:
        return 2 if self.metric in ("euclidean", "manhattan") else 1

    @property
    def offset(self) -> int:
        """Of a split's plane; 0 where there is none."""
        return {"euclidean": 1, "manhattan": 1, "dot": 3}.get(self.metric, 0)

    @property
    def leaf(self) -> int:
        return self.stride - self.children

    def values(self, items: np.ndarray) -> np.ndarray:
        """The vectors in item nodes, as float32 or, under hamming, as booleans."""
        words = items[..., self.vector :]
        if self.metric != "hamming":
            return words.view(np.float32)
        return np.unpackbits(words.view(np.uint8), axis=-1, count=self.dim, bitorder="little").view(bool)


@dataclass(frozen=True)
class AnnFile:
    format: AnnFormat
    name: str
    nodes: np.ndarray  # (nodes, stride) int32, mapped
    facts: os.stat_result

    @classmethod
    def open(cls, path: str | os.PathLike, format: AnnFormat, prefault: bool = False) -> "AnnFile":
        """Map a file, and test a few nodes of each kind. A search tests the others as it meets them."""
        with open(path, "rb") as file:
            facts = os.fstat(file.fileno())
            if not (size := facts.st_size):
                raise BadAnnFile(f"{path} is empty.")
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if prefault:
            with contextlib.suppress(AttributeError, OSError):
                mapped.madvise(mmap.MADV_WILLNEED)
            np.frombuffer(mapped, np.uint8)[:: mmap.PAGESIZE].max()
        whole = size // (4 * format.stride)
        nodes = np.frombuffer(mapped, np.int32, whole * format.stride).reshape(whole, format.stride)
        opened = cls(format, os.fspath(path), nodes, facts)
        if size % (4 * format.stride):
            raise opened.mismatch(f"its {size:,} bytes are not a multiple of the node size, {4 * format.stride:,}")
        opened._test_ends()
        opened._test_items()
        for root in opened.roots[:_TESTED_TREES].tolist():
            opened._test_path(root)
        return opened

    def mismatch(self, cause: str) -> BadAnnFile:
        return BadAnnFile(
            f"{self.name} is not an Annoy index of {self.format.dim} dimensions under the {self.format.metric} metric: "
            f"{cause}. Either it was built with another dimension or metric, or it is damaged or unfinished."
        )

    @cached_property
    def count(self) -> int:
        """Of items, gaps included."""
        return int(self.nodes[-1, 0])

    @property
    def items(self) -> np.ndarray:
        return self.nodes[: self.count]

    @cached_property
    def _trailing(self) -> int:
        """How many nodes at the end count every item."""
        counts, reach = self.nodes[::-1, 0], 16
        while reach < len(counts) and (counts[:reach] == self.count).all():
            reach *= 2
        others = np.flatnonzero(counts[:reach] != self.count)
        return int(others[0]) if len(others) else len(counts)

    @cached_property
    def roots(self) -> np.ndarray:
        """As Annoy finds them, which is a few too many where the roots are leaves."""
        roots = np.arange(len(self.nodes) - 1, len(self.nodes) - 1 - self._trailing, -1, dtype=np.int32)
        first_children = self.nodes[roots[[0, -1]], self.format.children]
        return roots[:-1] if first_children[0] == first_children[1] else roots

    def _test_ends(self) -> None:
        if not 0 <= self.count < len(self.nodes) or self._trailing < 2:
            raise self.mismatch("it does not end with the roots of trees")
        if self.count < 2:
            trees = self.nodes[self.count :]
            sound = len(trees) > 1 and self._trailing == len(self.nodes) and (trees[:1000] == trees[-1]).all()
        else:
            sound = self.nodes[self.count - 1, 0] == 1 and self.nodes[self.count, 0] > 1
        if not sound:
            raise self.mismatch(f"it does not begin with the {self.count:,} items that its trees count")

    def _test_items(self) -> None:
        format, items = self.format, self.items[:: max(1, self.count // _TESTED_ITEMS)]
        links = items[:, format.children : format.children + 2]
        if not {*items[:, 0].tolist()} <= {0, 1} or links[:, int(format.metric == "angular") :].any():
            raise self.mismatch("its first nodes are not items")
        if len(items) and not self._has_own_values(items):
            raise self.mismatch("its items are not laid out for those")

    def _has_own_values(self, items: np.ndarray) -> bool:
        """Several formats can share a node size, and then only the items' spare fields tell them apart."""
        format = self.format
        if format.metric == "hamming":
            bits = np.unpackbits(items[:, format.vector :].view(np.uint8), axis=1, bitorder="little")
            return 2 * int(np.count_nonzero(items[:, 3])) <= len(items) and not bits[:, format.dim :].any()
        with np.errstate(all="ignore"):
            squares = np.square(format.values(items), dtype=np.float64).sum(axis=1)
            stated = items[:, format.offset or 1].view(np.float32).astype(np.float64)
            if 0 < squares.max() < 1e-76:  # a few low bits, read as floats
                return False
            if format.metric == "angular":
                squares, stated = squares[stated != 0], stated[stated != 0]  # old files state none
            elif format.metric == "dot":
                squares += stated**2
                stated = np.full_like(squares, squares.max())
            else:
                return True
            return not ((abs(squares - stated) > 0.01 * squares + 1e-30) & (stated < 1e37)).any()

    def _test_path(self, root: int) -> None:
        """Down to one leaf, each split must count the items of its two children."""
        words, number = self.nodes.reshape(-1).data, root  # NumPy is slow on a few numbers at a time
        stride, children, leaf = self.format.stride, self.format.children, self.format.leaf
        for depth in range(_DEEPEST):
            count, first = words[number * stride], number * stride + children
            links = words[first : first + (2 if count > leaf else max(count, 0))].tolist()
            if links and (min(links) < 0 or max(links) >= (len(self.nodes) if count > leaf else self.count)):
                raise self.mismatch("a tree refers to nodes that do not exist")
            if count <= leaf:
                return
            below = [words[link * stride] for link in links]
            if min(below) < 0 or max(below) >= count or sum(below) > count or (depth and sum(below) < count):
                raise self.mismatch("a split does not count the items of its children")
            if (number := links[below[1] > below[0]]) < self.count:
                return

    def vectors(self) -> tuple[np.ndarray, np.ndarray]:
        """The ids that are not gaps, and their vectors."""
        counts = self.items[:, 0]
        ids = np.flatnonzero(counts == 1)
        if len(ids) != np.count_nonzero(counts):
            raise self.mismatch("its first nodes are not items")
        return ids, self.format.values(self.items if len(ids) == self.count else self.items[ids])
