"""Trees as one array of 32-bit words, in a form of which Annoy's files are a special case.

A node begins with the count of rows below it. A leaf goes on with those rows, and a split with its two
children and its plane. Numbers below `Trees.rows` stand for single rows, and the nodes are numbered from
there on, one number for each `stride` words. In Annoy's files every node fills exactly one stride.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from nearbound.runtime.jit import inner
from nearbound.runtime.lanes import F32, I64, Code, Pointer, Value, Variable, emitted

LANES = 16  # floats in a vector, and words in a cache line


class Layout(NamedTuple):
    """Where a node keeps its fields, in words."""

    stride: int
    children: int  # also where a leaf's rows begin
    offset: int  # of the plane; 0 where planes pass through the origin
    normal: int
    width: int  # words in a normal, or in a row of bits
    leaf: int  # the most rows in one
    squares_offset: bool = False  # as Annoy does under its dot metric
    bits: bool = False  # a split tests one bit, whose position stands in place of the normal

    @classmethod
    def compact(cls, dim: int, leaf: int) -> "Layout":
        return cls(stride=LANES, children=2, offset=1, normal=4, width=dim, leaf=leaf)


class Trees(NamedTuple):
    layout: Layout
    rows: int
    roots: np.ndarray  # int32
    words: np.ndarray  # int32


@inner
def strides_for(layout: Any, count: int) -> int:
    """The size of a node with this many rows below it."""
    words = layout.children + count if count <= layout.leaf else layout.normal + layout.width
    return -(-words // layout.stride)


@emitted(types.float32)
def margin(code: Code, layout: Any, words: Pointer, node: Value, point: Pointer) -> Value:
    """How far the point is on the side of child 1, for the split that begins at words[node].

    Building and searching both ask here, so a row's own vector always leads to its leaf.
    """
    fields = words.view(F32) + node
    normal, whole = fields + layout.normal, layout.width & (-4 * LANES)
    wide = Variable(code.constant(0, F32, 4 * LANES))
    with code.loop(0, whole, 4 * LANES) as at:
        wide.value = (normal + at).load(4 * LANES).times_plus((point + at).load(4 * LANES), wide.value)
    total = Variable(wide.value.fold(lanes=LANES))
    with code.loop(whole, layout.width, LANES) as at:
        total.value = (normal + at).load(LANES, layout.width - at).times_plus((point + at).load(LANES), total.value)
    offset = (layout.offset > 0).choose(fields[layout.offset], 0)
    return total.value.fold() + layout.squares_offset.choose(offset * offset, offset)


@emitted(types.int64)
def bit_at(code: Code, words: Pointer, start: Value, position: Value) -> Value:
    """Splits count the bits of each 64 from the high end, as Annoy's do."""
    position = position.to(I64)
    return ((words + start).view(I64)[position >> 6] >> (63 - (position & 63))) & 1


@emitted()
def prefetch_words(code: Code, words: Pointer, start: Value, count: Value) -> None:
    with code.loop(0, count, LANES) as at:
        (words + (start + at)).prefetch()
    (words + (start + count - 1)).prefetch()  # nodes need not begin on a cache line
