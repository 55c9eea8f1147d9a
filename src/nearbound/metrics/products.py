"""Metrics that rise with one simple function of a·b and the norms."""

import math

import numpy as np

from nearbound.metrics.base import Geometry, Metric
from nearbound.metrics.pairs import Pairs
from nearbound.runtime.elementary import each_lane
from nearbound.runtime.lanes import Value


def cosine(product: Value, query_square: Value, row_square: Value) -> Value:
    """A zero vector has cosine 0 with everything. Equal vectors get exactly 1."""
    lengths = (query_square * row_square).sqrt()
    return lengths.equals(0).choose(0, product / lengths).at_most(1).at_least(-1)


def squared_gap(pairs: Pairs) -> Value:
    return pairs.total(lambda q, x: (q - x) * (q - x))


class Cosine(Metric):
    name, geometry = "cosine", Geometry.DIRECTIONS

    def emit(self, pairs: Pairs) -> Value:
        return 1 - cosine(*pairs.products())

    def similarity(self, distances: np.ndarray) -> np.ndarray:
        return 1 - distances


class Angular(Cosine):
    name = "angular"

    def emit(self, pairs: Pairs) -> Value:
        return each_lane("acos", cosine(*pairs.products())) / math.pi

    def cost_of(self, distance: float) -> float:
        return 1 - math.cos(math.pi * min(max(distance, 0), 1))


class Dot(Metric):
    name, geometry = "dot", Geometry.PRODUCTS

    def emit(self, pairs: Pairs) -> Value:
        return 0 - pairs.total(Value.__mul__)

    def similarity(self, distances: np.ndarray) -> np.ndarray:
        return 0 - distances


class Euclidean(Metric):
    name, geometry = "euclidean", Geometry.OFFSETS

    def emit(self, pairs: Pairs) -> Value:
        return squared_gap(pairs).sqrt()

    def cost_of(self, distance: float) -> float:
        return distance * distance / 2


class SquaredEuclidean(Metric):
    name, geometry = "sqeuclidean", Geometry.OFFSETS

    def emit(self, pairs: Pairs) -> Value:
        return squared_gap(pairs)

    def cost_of(self, distance: float) -> float:
        return distance / 2
