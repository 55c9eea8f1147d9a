"""Rows of factors, held in registers.

A kernel is compiled for each width. It learns the width from `parts`, a tuple whose length is part of its type.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from nearbound.runtime.jit import aligned_zeros
from nearbound.runtime.lanes import Pointer, Value, Variable

LANES = 16
Row = Sequence[Value]


def padded(vectors: np.ndarray) -> np.ndarray:
    """An aligned float32 copy, with zeros up to a whole number of vectors. Training leaves those at zero."""
    wide = aligned_zeros((len(vectors), vectors.shape[1] + LANES - 1 & -LANES), np.float32)
    wide[:, : vectors.shape[1]] = vectors
    return wide


def parts_of(vectors: np.ndarray) -> tuple[int, ...]:
    return (0,) * (vectors.shape[1] // LANES)


def load(place: Pointer, parts: Sequence) -> Row:
    return [(place + LANES * part).load(LANES) for part in range(len(parts))]


def store(place: Pointer, row: Row) -> None:
    for part, value in enumerate(row):
        (place + LANES * part).store(value)


def prefetch(place: Pointer, parts: Sequence) -> None:
    for part in range(len(parts)):
        (place + LANES * part).prefetch()


def products(first: Row, second: Row) -> Value:
    """A vector whose lanes sum to the dot product."""
    pairs = zip(first[1:], second[1:], strict=True)
    return reduce(lambda total, pair: pair[0].times_plus(pair[1], total), pairs, first[0] * second[0])


def plus(row: Row, factor: Value, other: Row) -> Row:
    """row + factor * other"""
    return [added.times_plus(factor, own) for own, added in zip(row, other, strict=True)]


class RowVariable:
    """A row that changes across loops and branches."""

    def __init__(self, start: Row) -> None:
        self._parts = [Variable(part) for part in start]

    @property
    def value(self) -> Row:
        return [part.value for part in self._parts]

    @value.setter
    def value(self, new: Row) -> None:
        for part, value in zip(self._parts, new, strict=True):
            part.value = value
