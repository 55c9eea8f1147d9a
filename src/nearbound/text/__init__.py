"""Texts: their terms and weights, their embeddings, their near-duplicates, and the index that holds them."""
