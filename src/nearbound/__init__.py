"""Similarity search that is exact by default."""

import gc
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nearbound import bounds, reduce
    from nearbound.cluster.kmeans import KMeans
    from nearbound.index.duplicates import Duplicates
    from nearbound.index.functions import distance, pairwise, search, similar
    from nearbound.index.index import Index
    from nearbound.index.neighbors import Items, Neighbors
    from nearbound.loading import load
    from nearbound.recommend.recommender import Recommender
    from nearbound.streaming.building import build
    from nearbound.text.documents import DocumentIndex

__all__ = [
    "DocumentIndex",
    "Duplicates",
    "Index",
    "Items",
    "KMeans",
    "Neighbors",
    "Recommender",
    "bounds",
    "build",
    "distance",
    "load",
    "pairwise",
    "reduce",
    "search",
    "similar",
]

# Importing NumPy and Numba takes time, which `nearbound --help` should not wait for.
_HOMES = {
    "DocumentIndex": "text.documents",
    "Duplicates": "index.duplicates",
    "Index": "index.index",
    "Items": "index.neighbors",
    "KMeans": "cluster.kmeans",
    "Neighbors": "index.neighbors",
    "Recommender": "recommend.recommender",
    "build": "streaming.building",
    "distance": "index.functions",
    "load": "loading",
    "pairwise": "index.functions",
    "search": "index.functions",
    "similar": "index.functions",
}


def _imported(home: str) -> Any:
    """Importing Numba makes many lasting objects, and looking through them for garbage meanwhile is wasted time."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return import_module(f"nearbound.{home}")
    finally:
        if collecting:
            gc.enable()


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("nearbound")
    if name in ("bounds", "reduce"):
        return _imported(name)
    if name not in _HOMES:
        raise AttributeError(f"module 'nearbound' has no attribute {name!r}")
    globals()[name] = getattr(_imported(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
