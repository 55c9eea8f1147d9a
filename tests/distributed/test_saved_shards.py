"""Shards that an earlier release wrote. Opening and checking them needs no Ray."""

from pathlib import Path

import nearbound


def test_version_1_opens():
    sharded = nearbound.load(Path(__file__).parent / "version1" / "items.nearbound", verify=True)
    facts = sharded.describe()
    assert (len(sharded), sharded.dim, facts["metric"], facts["ids"]) == (3, 2, "euclidean", "strings")
    assert (facts["shards"], facts["columns"]) == ([1, 2], {"year": "int64"})
