"""Which rows a search visits. Methods see row numbers, never ids or metadata."""
