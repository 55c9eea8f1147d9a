"""Rows that keep only their non-zero values. Nothing here takes space or time in proportion to the width."""

from nearbound.stores.sparse.values import MAX_COLUMNS, Densified, SparseValues, SparseVector

__all__ = ["MAX_COLUMNS", "Densified", "SparseValues", "SparseVector"]
