"""A drop-in for Annoy: `from nearbound.annoy import AnnoyIndex`."""

from nearbound.annoy.index import AnnoyIndex, read_index

__all__ = ["AnnoyIndex", "read_index"]
