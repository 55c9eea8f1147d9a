"""Similarity search that is exact by default."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nearbound.index.functions import distance, pairwise, search
    from nearbound.index.index import Index
    from nearbound.index.neighbors import Items, Neighbors
    from nearbound.loading import load
    from nearbound.streaming.building import build

__all__ = ["Index", "Items", "Neighbors", "build", "distance", "load", "pairwise", "search"]

# Importing NumPy and Numba takes half a second, which `nearbound --help` should not wait for.
_HOMES = {
    "Index": "index.index",
    "DocumentIndex": "text.documents",
    "KMeans": "cluster.kmeans",
    "Recommender": "recommend.recommender",
    "Duplicates": "index.duplicates",
    "Items": "index.neighbors",
    "build": "streaming.building",
    "load": "loading",
    "Neighbors": "index.neighbors",
    "distance": "index.functions",
    "pairwise": "index.functions",
    "search": "index.functions",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("nearbound")
    if name in ("bounds", "reduce"):
        return import_module(f"nearbound.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'nearbound' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"nearbound.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
