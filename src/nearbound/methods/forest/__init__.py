"""A forest of random-hyperplane trees. `method` serves an index with it, and `items` the drop-in for Annoy."""
