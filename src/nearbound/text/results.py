"""What a `DocumentIndex` returns."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nearbound.index.neighbors import Neighbors, lines_of, part_of

if TYPE_CHECKING:
    import pyarrow


class Documents(NamedTuple):
    """Stored documents. For one id, `texts` is a string. `metadata` is None for an index without any."""

    texts: list[str] | str
    metadata: "pyarrow.Table | None"


class Match(NamedTuple):
    """Why a document was a hit."""

    terms: dict[str, float]  # shared terms and their parts of the product of the two vectors, largest first
    passage: str  # the part of the document that fits best: its text[start:end]
    start: int
    end: int


class Hits(NamedTuple):
    """A batch's answers, which differ in length."""

    found: Neighbors  # (queries, width)
    keep: np.ndarray  # which of those are hits

    def each(self) -> list[Neighbors]:
        found, keep = self
        return lines_of(part_of(found, keep), [0, *keep.sum(axis=1).cumsum().tolist()])
