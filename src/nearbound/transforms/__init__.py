"""Fitted maps between vector spaces, as plain arrays."""
