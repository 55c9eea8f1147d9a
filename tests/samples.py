"""Seeded vectors in shapes that tend to break bounds and indexes."""

import numpy as np


def embeddings(count, dim, seed=0):
    """Overlapping clusters whose variance falls off along hidden axes, as a model's output does."""
    random = np.random.default_rng(seed)
    points = random.normal(size=(40, dim))[random.integers(0, 40, count)] + random.normal(size=(count, dim))
    waves = np.fft.fft(points / np.arange(1, dim + 1) ** 0.8, norm="ortho")  # a rotation, and cheap at any width
    return (waves.real + waves.imag).astype(np.float32)


def _with_rows(rows, picks, values):
    rows[picks] = values
    return rows


SHAPES = {
    "embeddings": lambda x, random: x,
    "noise": lambda x, random: random.normal(size=x.shape).astype(np.float32),
    "duplicates": lambda x, random: x[random.integers(0, 25, len(x))],
    "near duplicates": lambda x, random: x[random.integers(0, 25, len(x))] * (1 + 1e-6 * x),
    "all equal": lambda x, random: np.tile(x[0], (len(x), 1)),
    "few values": lambda x, random: random.integers(-1, 2, x.shape).astype(np.float32),
    "outlier": lambda x, random: _with_rows(x, [0, -1], x[:2] * 1e18),
    "offset": lambda x, random: x + 1e4,
    "tiny": lambda x, random: x * 1e-25,
    "huge": lambda x, random: x * 1e30,
    "float64 tiny": lambda x, random: x * np.float64(1e-50),
    "float64 huge": lambda x, random: x * np.float64(1e50),
    "zero rows": lambda x, random: _with_rows(x, random.random(len(x)) < 0.2, 0),
    "uneven norms": lambda x, random: x * (10 ** random.uniform(-2, 2, (len(x), 1))).astype(np.float32),
    "wild norms": lambda x, random: x * (10 ** random.uniform(-20, 20, (len(x), 1))).astype(np.float32),
    "one wide column": lambda x, random: x * np.float32([1e6] + [1] * (x.shape[1] - 1)),
    "sparse": lambda x, random: abs(x) * (random.random(x.shape) < 0.08),
    "far clusters": lambda x, random: x + 1e3 * x[random.integers(0, 6, len(x))],
    "sorted": lambda x, random: x[np.argsort(x[:, 0])],
}


def sample(shape, count, dim, queries=24, seed=0):
    """Rows, and queries drawn like them."""
    random = np.random.default_rng(seed)
    both = SHAPES[shape](embeddings(count + queries, dim, seed), random)
    asked = np.zeros(len(both), bool)
    asked[np.linspace(1, len(both) - 1, queries).astype(int)] = True
    return both[~asked], both[asked]


def with_strangers(queries, rows):
    """Add stored rows, and queries unlike the data: zero, opposite, along one axis, noise, far off and minute."""
    some = rows[:: -(-len(rows) // 3)].astype(np.float64)
    noise = np.random.default_rng(1).normal(size=some.shape) * abs(some).max()
    axis = np.eye(1, rows.shape[1]) * abs(some).max()
    return np.concatenate([queries, some, 0 * axis, axis, -some, noise, some * 1e6 + noise, some * 1e-6])
