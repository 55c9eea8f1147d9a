"""Loads a command's vectors, and tells the user how they were read."""

from collections.abc import Sequence

from nearbound.cli.terminal import note
from nearbound.files.scaling import standardize, swamping_column
from nearbound.files.source import Source
from nearbound.files.vectors import Choice, Vectors, read_vectors


def load(sources: Sequence[Source], choice: Choice, scale: bool, metric: str) -> list[Vectors]:
    """Read the data, which comes first, and then any queries in the data's columns and scale."""
    discrete = metric.lower() in ("hamming", "jaccard")
    if scale and discrete:
        raise ValueError(f"--scale does not suit {metric}, which compares values as they are.")
    loaded: list[Vectors] = []
    for source in sources:
        loaded.append(read_vectors(source, choice, like=loaded[0] if loaded else None))
        for line in loaded[-1].notes:
            note(line)
    if scale:
        for vectors, values in zip(loaded, standardize(*(vectors.values for vectors in loaded)), strict=True):
            vectors.values = values
    elif not discrete and (widest := swamping_column(loaded[0].values)) is not None:
        name = loaded[0].dimension_name(widest)
        note(f"Hint: {name} varies far more than the rest and will swamp them. --scale weighs all columns alike.")
    return loaded
