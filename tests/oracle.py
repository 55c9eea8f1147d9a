"""Plain float64 distances that share no code with the library, and checks of answers against them."""

import numpy as np

PRODUCTS = ["cosine", "angular", "dot", "euclidean", "sqeuclidean", "ts", "ss", "ts-ss"]
CODED = [*PRODUCTS, "manhattan", "chebyshev"]  # those that byte codes can bound
METRICS = [*CODED, "minkowski", "hamming", "jaccard"]
ROUNDING = 1e-12  # how far two orders of float64 summation can differ, relative to the terms


def options(metric):
    return {"metric": metric, "p": 3 if metric == "minkowski" else None}


def _over_gaps(queries, rows, reduce):
    return np.array([reduce(abs(rows - query)) for query in queries]).reshape(len(queries), len(rows))


def _lengths(rows):
    return np.sqrt(np.einsum("ij,ij->i", rows, rows))


def _minkowski(gaps, p):
    widest = gaps.max(axis=1)
    return widest * ((gaps / np.where(widest > 0, widest, 1)[:, None]) ** p).sum(axis=1) ** (1 / p)


def distances(queries, rows, metric, p=3, nudge=0.0):
    """The (queries, rows) matrix. `nudge` is added to each cosine, to show what its rounding can do."""
    queries, rows = np.atleast_2d(queries, rows)
    if metric == "hamming":
        return np.array([(rows != query).mean(axis=1) for query in queries])
    queries, rows = queries.astype(np.float64), rows.astype(np.float64)
    if metric == "jaccard":
        queries, rows = (queries != 0) * 1.0, (rows != 0) * 1.0
        both = queries @ rows.T
        either = queries.sum(axis=1)[:, None] + rows.sum(axis=1) - both
        return (either - both) / np.maximum(either, 1)
    by_gaps = {
        "euclidean": _lengths,
        "sqeuclidean": lambda gaps: np.einsum("ij,ij->i", gaps, gaps),
        "manhattan": lambda gaps: gaps.sum(axis=1),
        "chebyshev": lambda gaps: gaps.max(axis=1),
        "minkowski": lambda gaps: _minkowski(gaps, p),
    }
    if metric in by_gaps:
        return _over_gaps(queries, rows, by_gaps[metric])
    a, b, products = _lengths(queries)[:, None], _lengths(rows), queries @ rows.T
    if metric == "dot":
        return -(products + nudge * (abs(queries) @ abs(rows).T))
    cosines = np.clip(products / np.where(a * b > 0, a * b, 1) + nudge, -1, 1)
    if metric == "cosine":
        return 1 - cosines
    degrees = np.degrees(np.arccos(cosines))
    if metric == "angular":
        return degrees / 180
    area = np.ones_like(degrees)
    if metric in ("ss", "ts-ss"):
        area *= np.pi * (_over_gaps(queries, rows, _lengths) + abs(a - b)) ** 2 * (degrees + 10) / 360
    if metric in ("ts", "ts-ss"):
        area = np.where(a * b > 0, area * a * b * np.sin(np.radians(np.minimum(degrees, 90) + 10)) / 2, np.inf)
    return area


class Truth:
    """The least and the most that each distance can be in float64. Rows whose ranges overlap count as tied."""

    def __init__(self, queries, rows, metric, p=3):
        angled = metric in PRODUCTS and "euclidean" not in metric
        doubt = 2.0**-52 * (np.shape(rows)[1] + 8)
        ends = [distances(queries, rows, metric, p, nudge) for nudge in ((-doubt, doubt) if angled else (0,))]
        low, high = np.minimum(ends[0], ends[-1]), np.maximum(ends[0], ends[-1])
        # |a| - |b| cancels, so the sector's radius keeps fewer digits.
        share = 1e-8 if metric in ("ss", "ts-ss") else ROUNDING
        self.low, self.high = low * (1 - share * np.sign(low)), high * (1 + share * np.sign(high))

    def without_self(self):
        np.fill_diagonal(self.low, np.nan)
        np.fill_diagonal(self.high, np.nan)
        return self

    def check_matrix(self, found):
        assert found.dtype == np.float64 and found.shape == self.low.shape
        assert ((self.low <= found) & (found <= self.high)).all(), "a distance is wrong"

    def check_line(self, query, ids, found):
        """Distinct rows with their true distances, in order, and ties in stored order."""
        assert len(set(ids.tolist())) == len(ids) and (ids >= 0).all(), "a row is repeated or made up"
        assert ((self.low[query, ids] <= found) & (found <= self.high[query, ids])).all(), "a distance is wrong"
        assert np.array_equal(np.lexsort((ids, found)), np.arange(len(ids))), "the order is wrong"

    def recall(self, neighbors, k):
        ids, found = np.atleast_2d(*neighbors)
        assert ids.shape == found.shape == (len(self.low), k)
        for query in range(len(ids)):
            self.check_line(query, ids[query], found[query])
        return (found <= np.partition(self.high, k - 1, axis=1)[:, k - 1 : k]).mean()

    def check_nearest(self, neighbors, k):
        self.recall(neighbors, k)
        ids, found = np.atleast_2d(*neighbors)
        closer = self.high < found[:, -1:]
        np.put_along_axis(closer, ids, False, axis=1)
        assert not closer.any(), f"a closer row was missed: (query, row) {np.argwhere(closer)[:3].tolist()}"

    def recall_within(self, answers, radius):
        assert len(answers) == len(self.low)
        inside, met = self.high <= radius, 0
        for query, (ids, found) in enumerate(answers):
            self.check_line(query, ids, found)
            assert (found <= radius).all(), "a row is outside the radius"
            met += inside[query, ids].sum()
        return met / inside.sum() if inside.any() else 1.0

    def check_within(self, answers, radius):
        assert self.recall_within(answers, radius) == 1, "a closer row was missed"


def assert_identical(found, expected):
    for mine, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(mine, theirs, strict=True)
