"""What a user may say about a forest. This imports no kernels, so that every `Index` can check its options."""

import operator
from typing import Any, NamedTuple

SPLITS = ("two-means", "random")
MOST_TREES = 1024


class ForestSettings(NamedTuple):
    trees: int | None = None  # None follows the dimension
    split: str = SPLITS[0]

    @classmethod
    def checked(cls, method: str, trees: Any, split: Any) -> "ForestSettings":
        if method != "forest" and (trees is not None or split is not None):
            raise ValueError(f'trees and split apply only to method="forest", not to {method!r}.')
        if split not in (None, *SPLITS):
            raise ValueError(f"Unknown split {split!r}. Choose one of: {', '.join(SPLITS)}.")
        if trees is not None and (
            isinstance(trees, bool) or not hasattr(trees, "__index__") or not 1 <= trees <= MOST_TREES
        ):
            raise ValueError(f"trees must be a whole number from 1 to {MOST_TREES}, not {trees!r}.")
        return cls(None if trees is None else operator.index(trees), split or SPLITS[0])


DEFAULT_FOREST = ForestSettings()
