"""A Monte Carlo check of the subspace and prefix bounds, on random pairs of vectors."""

import numpy as np

from nearbound import bounds

PAIRS, DIM, SPLIT = 5000, 1024, 743
ROUNDING = 1e-12

a, b = np.random.default_rng(0).random((2, PAIRS, DIM))
cosine = (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
parts = bounds.subspace(a, b, SPLIT)
tails = np.linalg.norm(a[:, SPLIT:], axis=1), np.linalg.norm(b[:, SPLIT:], axis=1)
head = bounds.prefix(a[:, :SPLIT], b[:, :SPLIT], *tails)

print(f"Means over {PAIRS:,} uniform [0, 1) pairs of {DIM:,} dimensions, split at {SPLIT}:")
means = {"γt": parts.lower, "cos": cosine, "γs": parts.upper, "s": parts.largest}
print("  " + ", ".join(f"{name} {values.mean():.3f}" for name, values in means.items()))
print(f"  from the first part and the tails' norms alone: {head.lower.mean():.3f} to {head.upper.mean():.3f}")
for name, found in (("subspace", parts), ("prefix", head)):
    outside = (cosine < found.lower - ROUNDING) | (cosine > found.upper + ROUNDING)
    print(f"Pairs outside the {name} bounds: {outside.sum()}")

opposed = bounds.subspace([1, 2], [-2, -1], 1)
print(f"(1, 2) and (-2, -1) have the cosine {opposed.cosine:.1f}, above s = {opposed.largest:.0f} but equal to γs.")
