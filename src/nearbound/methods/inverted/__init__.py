"""Exact search of sparse rows: through inverted lists, or by measuring every row."""
