import math
import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose
from sklearn.random_projection import johnson_lindenstrauss_min_dim

from nearbound import bounds


def cosine(a, b):
    lengths = math.hypot(*a) * math.hypot(*b)
    return math.fsum(a * b) / lengths if lengths else 0.0


@settings(max_examples=60)
@given(arrays(np.int8, (2, 7), elements=st.integers(-2, 2)), st.sets(st.integers(1, 6), min_size=1))
def test_the_bounds_hold_with_zero_parts(pair, cuts):
    (a, b), cuts = pair.astype(float), sorted(cuts)
    found, true = bounds.subspace(a, b, cuts), cosine(a, b)
    parts = list(zip(np.split(a, cuts), np.split(b, cuts), strict=True))
    counted = [cosine(x, y) for x, y in parts if x.any() and y.any()] or [0]
    gamma = cosine(*np.array([[math.hypot(*x), math.hypot(*y)] for x, y in parts]).T)
    assert_allclose(found[:4], [gamma * min(counted), gamma * max(counted), gamma, true], atol=1e-12)
    assert found.lower - 1e-12 <= true <= found.upper + 1e-12
    head = cuts[0]
    lower, upper = bounds.prefix(a[:head], b[:head], math.hypot(*a[head:]), math.hypot(*b[head:]))
    assert lower - 1e-12 <= true <= upper + 1e-12


def test_the_largest_cosine_alone_is_no_bound_when_negative():
    found = bounds.subspace([1, 2], [-2, -1], 1)
    assert found.largest == -1 and found.cosine == pytest.approx(-0.8) == found.upper


def test_parallel_and_opposite_tails_reach_the_prefix_bounds():
    a, b = np.random.default_rng(0).normal(size=(2, 9))
    found = bounds.prefix(a[:4], b[:4], math.hypot(*a[4:]), 3 * math.hypot(*a[4:]))
    assert_allclose(found, [cosine(a, np.r_[b[:4], sign * 3 * a[4:]]) for sign in (-1, 1)])


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_rows_against_one_vector_at_any_scale(scale):
    rows = np.random.default_rng(0).normal(size=(3000, 40))
    found = bounds.subspace(rows * scale, rows[0] * scale, [10, 25])
    assert found.cosines.shape == (3000, 3)
    assert_allclose(found.cosine, [cosine(row, rows[0]) for row in rows], atol=1e-12)


def test_the_monte_carlo_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "subspace_bounds.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "cos 0.750" in printed and "s 0.759" in printed and "γt 0.741" in printed


@pytest.mark.parametrize("n", [2, 1000, 10**9])
def test_johnson_lindenstrauss_and_its_inverse(n):
    for epsilon in (0.001, 0.1, 0.9):
        dimension = bounds.jl_dimension(n, epsilon)
        assert dimension == johnson_lindenstrauss_min_dim(n, eps=epsilon) + 1  # which rounds down
        assert bounds.jl_epsilon(n, dimension) <= epsilon < bounds.jl_epsilon(n, dimension - 1)
        assert bounds.jl_dimension(n, bounds.jl_epsilon(n, dimension)) == dimension
    assert bounds.jl_epsilon(n, 16) == math.inf


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *((lambda s=s: bounds.subspace([1, 2, 3], [1, 2, 3], s), "between 0 and 3") for s in (0, 3, [2, 1], [], 1.5)),
        (lambda: bounds.subspace([1, 2], [1, 2, 3], 1), r"\(2,\) and b has \(3,\)"),
        (lambda: bounds.subspace([[1, 2], [1, np.nan]], [1, 2], 1), "Row 1 of a has nan"),
        (lambda: bounds.prefix([1], [1], -1, 1), "a_tail_norm .* not negative"),
        (lambda: bounds.jl_dimension(100, 1.0), "between 0 and 1"),
        (lambda: bounds.jl_epsilon(1, 10), "n must be .* at least 2"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()
