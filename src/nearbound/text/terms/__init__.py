"""From texts to a sparse matrix: `tokens` splits them, `counts` counts their terms, and `weights` weighs those."""
