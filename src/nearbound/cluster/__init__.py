"""k-means under four metrics, and scores for its results.

`kmeans` is the estimator. `fitting` runs Lloyd's loop from the rows that `seeding` picks, with the rules in
`centres`. They reach the data only through `Rows`, of which `rows`, `floats`, `coded`, `banded`, `sparse` and `gpu`
each hold one kind.
"""

from nearbound.cluster.scores import nmi, purity

__all__ = ["nmi", "purity"]
