"""Sparse rows whose columns are used as unevenly as words are."""

import numpy as np
from scipy import sparse

KINDS = {
    "positive": lambda random, count: random.lognormal(size=count),
    "signed": lambda random, count: random.normal(size=count).astype(np.float32),
    "counts": lambda random, count: random.integers(1, 3, count),
}


def rows(count, dim=300, length=6, kind="positive", seed=0):
    """Some rows are empty and some are copies. The commonest columns become strips, and the rest lists."""
    random = np.random.default_rng(seed)
    shares = 1 / np.arange(2, dim + 2)
    owners = np.repeat(np.arange(count), random.integers(0, 2 * length, count))
    columns = random.choice(dim, len(owners), p=shares / shares.sum()) * 7 % dim
    matrix = sparse.csr_array((KINDS[kind](random, len(owners)), (owners, columns)), shape=(count, dim))
    return matrix[np.where(random.random(count) < 0.1, random.integers(0, max(count, 1), count), np.arange(count))]


def widened(matrix, dim):
    """The same rows, with their columns spread over a far larger width."""
    columns = matrix.indices.astype(np.int64) * ((dim - 1) // (matrix.shape[1] - 1))
    return sparse.csr_array((matrix.data, columns, matrix.indptr), shape=(matrix.shape[0], dim))
