"""Near-duplicates among texts that need no index."""

from typing import Any

import numpy as np

from nearbound.index.duplicates import Duplicates, checked_similarity
from nearbound.index.vectors import whole_number
from nearbound.metrics import find_metric
from nearbound.runtime.threads import thread_count
from nearbound.text.strings import as_strings
from nearbound.text.terms.copies import LEAST_SIMILARITY, find_copies


def find_duplicates(
    texts: Any, min_similarity: float | None = None, *, shingle: int = 3, threads: int | None = None
) -> Duplicates:
    """Group the texts whose sets of shingles have at least this Jaccard similarity, 0.9 by default.

    A shingle is a run of `shingle` words or, in scripts without spaces, characters. The ids are positions in `texts`.

    >>> find_duplicates(["cat", "dog", "Cat!"]).groups
    [array([0, 2])]
    """
    return duplicates_among(as_strings(texts), None, min_similarity, shingle, thread_count(threads))


def duplicates_among(texts: Any, ids: np.ndarray | None, min_similarity: Any, shingle: int, threads: int) -> Duplicates:
    least, width = checked_similarity(min_similarity, LEAST_SIMILARITY), whole_number(shingle, "shingle", 1)
    originals, similarities = find_copies(texts, least, min(width, 2**31), threads)
    ids = np.arange(len(texts)) if ids is None else ids
    return Duplicates(ids, originals, 1 - similarities, find_metric("jaccard"), similarities)
