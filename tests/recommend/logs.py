"""Small logs with a known structure."""

import numpy as np


def clubs(users=120, items=60, groups=3, each=8, seed=0):
    """User u takes `each` items, all from those i with i % groups == u % groups."""
    random = np.random.default_rng(seed)
    chosen = [random.choice(items // groups, each, replace=False) * groups + user % groups for user in range(users)]
    return np.repeat(np.arange(users), each), np.concatenate(chosen)


def skewed(users=300, items=900, rows=20_000, seed=0):
    """Popular items and busy users, with repeated rows. It has enough items for the index to use codes."""
    random = np.random.default_rng(seed)
    owners = (users * random.random(rows) ** 2).astype(int)
    return owners, (items / 5 * random.random(rows) ** 2).astype(int) * 5 + (owners + random.geometric(0.8, rows)) % 5
