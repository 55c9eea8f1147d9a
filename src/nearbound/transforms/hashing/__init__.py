"""Hashes that keep similar rows close."""
