"""A k-d tree with 16 children to a node, for exact searches in few dimensions. It is grown on demand, and not saved."""
