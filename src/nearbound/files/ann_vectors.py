"""Reads the items of an .ann file as data."""

import pyarrow as pa

from nearbound.files.ann import METRICS, AnnFile, AnnFormat, BadAnnFile
from nearbound.files.source import Matrix, Source

_ANNOY_NAMES = {**{name: name for name in METRICS}, "cosine": "angular", "sqeuclidean": "euclidean"}


def read_ann(source: Source) -> Matrix:
    metric = _ANNOY_NAMES.get((source.ann_metric or "").lower())
    if metric is None or source.ann_dim is None:
        raise ValueError(
            "is an Annoy index, which does not record how it was built. Give its dimension with --ann-dim, "
            f"and its metric with --ann-metric: {', '.join(METRICS)}."
        )
    try:
        ids, values = AnnFile.open(source.path, AnnFormat(source.ann_dim, metric)).vectors()
    except BadAnnFile as error:
        raise ValueError(str(error).removeprefix(f"{source.path} ")) from error
    has_gaps = bool(len(ids)) and ids[-1] >= len(ids)
    return Matrix(values, pa.array(ids) if has_gaps else None, ["unused ids are left out"] if has_gaps else [])
