"""Similarity search that is exact by default."""
