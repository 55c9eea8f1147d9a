import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from oracle import CODED, METRICS, Truth, assert_identical, options
from samples import SHAPES, sample

import nearbound

FLOATS = st.floats(width=32, allow_nan=False, allow_infinity=False)
VALUES = st.sampled_from([FLOATS, st.floats(-2, 2, width=32), st.integers(-2, 2), st.floats(1000, 1001, width=32)])


@st.composite
def problems(draw):
    """Rows and queries, which need not be alike."""
    dim = draw(st.integers(1, 20))
    return [draw(arrays(np.float32, (draw(st.integers(1, most)), dim), elements=draw(VALUES))) for most in (70, 7)]


@given(problems(), st.sampled_from(METRICS), st.integers(1, 5))
def test_any_float32_values(problem, metric, k):
    rows, queries = problem
    index, truth = nearbound.Index(rows, method="scan", **options(metric)), Truth(queries, rows, metric)
    ids, distances = index.search(queries, k)
    truth.check_nearest((ids, distances), min(k, len(rows)))
    truth.check_within(index.within(queries, distances[0, -1]), distances[0, -1])
    assert_identical(index.search(queries[-1], k), (ids[-1], distances[-1]))


@given(
    st.lists(st.sampled_from(list(SHAPES)), min_size=3, max_size=3),
    st.sampled_from(CODED),
    st.integers(1, 70),
    st.integers(1, 200),
    st.integers(0, 1000),
)
def test_the_scan_equals_a_stable_sort_on_any_mixture(shapes, metric, dim, minority, seed):
    many, few, queries = (sample(s, n, dim, seed=seed)[0] for s, n in zip(shapes, (400, minority, 9), strict=True))
    rows = np.random.default_rng(seed).permutation(np.concatenate([many, few]))
    queries = np.concatenate([queries, many[:3], few[:3]])
    matrix = nearbound.pairwise(queries, rows, metric)
    order = matrix.argsort(axis=1, kind="stable")[:, :10]
    found = nearbound.Index(rows, metric, method="scan").search(queries)
    assert_identical(found, (order, np.take_along_axis(matrix, order, axis=1)))
