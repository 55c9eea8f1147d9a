import numpy as np
from numpy.testing import assert_allclose

from nearbound.files.scaling import Scale, swamping_column


def test_queries_are_scaled_by_the_data_and_a_constant_column_stays_small():
    data = np.array([[0, 0.1], [4, 0.1]] * 3)
    scaled, queries = map(Scale.of(data).apply, [data, np.array([[6, 1.1]])])
    assert scaled.tolist() == [[-1, 0], [1, 0]] * 3
    assert_allclose(queries, [[2, 1]])
    assert data[1, 0] == 4


def test_only_a_column_that_swamps_the_rest_is_named():
    data = np.random.default_rng(0).normal(size=(200, 4))
    assert swamping_column(data * [1, 1, 500, 2]) == 2
    assert swamping_column(data * [1, 1, 5, 2]) is None
    assert swamping_column(data * [0, 0, 5, 0]) is None
    assert swamping_column(data * 0) is None
