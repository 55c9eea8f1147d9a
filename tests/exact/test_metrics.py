import numpy as np
import pytest
from oracle import METRICS, Truth, distances, options
from samples import SHAPES, sample
from scipy.spatial.distance import cdist

import nearbound

WIDTHS = [1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 127, 129, 1000, 4096]


@pytest.mark.parametrize("metric", ["cosine", "euclidean", "sqeuclidean", "manhattan", "chebyshev", "minkowski"])
def test_the_oracle_agrees_with_scipy(metric):
    rows, queries = sample("noise", 30, 9)
    extra = {"p": 3} if metric == "minkowski" else {}
    expected = cdist(queries, rows, metric.replace("manhattan", "cityblock"), **extra)
    np.testing.assert_allclose(distances(queries, rows, metric), expected, rtol=1e-12)


@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
@pytest.mark.parametrize("dim", [1, 63, 64, 65, 511, 513])
def test_booleans_agree_with_scipy(metric, dim):
    bits = np.random.default_rng(0).random((21, dim)) < np.linspace(0, 1, 21)[:, None]
    np.testing.assert_array_equal(nearbound.pairwise(bits, metric=metric), cdist(bits, bits, metric))


@pytest.mark.parametrize("metric", METRICS)
def test_pairwise_and_distance_at_every_width(metric):
    for dim in WIDTHS:
        rows, queries = sample("few values" if metric in ("hamming", "jaccard") else "noise", 7, dim, queries=7)
        matrix = nearbound.pairwise(queries, rows, **options(metric))
        Truth(queries, rows, metric).check_matrix(matrix)
        assert nearbound.distance(queries, rows, **options(metric)).tolist() == matrix.diagonal().tolist()
        assert nearbound.distance(queries[2], rows, **options(metric)).tolist() == matrix[2].tolist()
        assert nearbound.distance(queries, rows[3], **options(metric)).tolist() == matrix[:, 3].tolist()
        assert nearbound.distance(queries[2], rows[3], **options(metric)) == matrix[2, 3]


@pytest.mark.parametrize("metric", METRICS)
def test_pairwise_on_awkward_values(metric):
    for shape in SHAPES:
        rows = sample(shape, 70, 11)[0]
        matrix = nearbound.pairwise(rows, **options(metric))
        Truth(rows, rows, metric).check_matrix(matrix)
        assert (matrix == matrix.T).all(), shape


@pytest.mark.parametrize(("tall", "wide"), [(3, 9000), (1500, 5), (300, 700)])
def test_pairwise_does_not_depend_on_threads(tall, wide):
    rows, queries = sample("noise", wide, 130, queries=tall)
    matrix = nearbound.pairwise(queries, rows, threads=1)
    Truth(queries, rows, "cosine").check_matrix(matrix)
    assert all((nearbound.pairwise(queries, rows, threads=threads) == matrix).all() for threads in (2, 7))


@pytest.mark.parametrize("p", [0.1, 0.5, 1, 1.5, 2, 2.7, 3, 4, 7, 500])
def test_minkowski_powers(p):
    rows, queries = sample("zero rows", 20, 13)
    for scale in map(np.float64, (1, 1e50, 1e-50)):
        found = nearbound.pairwise(queries * scale, rows * scale, "minkowski", p=p)
        Truth(queries * scale, rows * scale, "minkowski", p).check_matrix(found)


def test_minkowski_at_infinity_is_chebyshev():
    assert nearbound.distance([0, 0], [3, -4], "minkowski", p=np.inf) == 4


@pytest.mark.parametrize(
    ("a", "b", "metric", "expected"),
    [
        ([1, 2], [2, 4], "ts", 0.8682408883),
        ([1, 2], [2, 4], "ss", 1.745329252),
        ([1, 2], [2, 4], "ts-ss", 1.51536622),
        ([1, 0], [0, 1], "ts-ss", 0.8594068895),
        ([3, 4], [4, 3], "ts-ss", 2.534825911),
        ([1, 0], [-1, 0], "ts", np.sin(np.radians(100)) / 2),
        ([0, 0], [1, 1], "ts", np.inf),
        ([0, 0], [0, 0], "ts-ss", np.inf),
        ([0, 0], [0, 0], "cosine", 1),
        ([0, 0], [1, 1], "angular", 0.5),
        ([0, 0], [0, 0], "jaccard", 0),
        (np.float32([10000]), np.float32([10001]), "euclidean", 1),
        ([1e-25, 0], [3e-25, 0], "euclidean", 2e-25),
        ([1e-25, 0], [3e-25, 0], "cosine", 0),
        (np.float16([300, 300]), np.float16([300, 300]), "dot", -180000),
        (np.uint8([0]), np.uint8([255]), "manhattan", 255),
        (np.uint8([255]), np.int8([-1]), "hamming", 1),
        (np.uint64([2**64 - 1, 5]), np.uint64([2**64 - 2, 5]), "hamming", 0.5),
    ],
)
def test_known_values(a, b, metric, expected):
    np.testing.assert_allclose(nearbound.distance(a, b, metric), expected, rtol=1e-9, atol=1e-15 * (expected == 0))
    np.testing.assert_allclose(distances(a, b, metric), expected, rtol=1e-6, atol=1e-15 * (expected == 0))


def test_ts_ss_matches_table_five_of_heidarian_and_dinneen():
    matrix = nearbound.pairwise([[0.307480], [0.109368], [0.138720], [0.268738]], metric="ts-ss")
    published = [4.00e-5, 3.68e-5, 3.76e-6, 3.96e-7, 2.26e-5, 1.91e-5]
    np.testing.assert_allclose(matrix[np.triu_indices(4, 1)], published, rtol=5e-3)


@pytest.mark.every_path
def test_every_finite_float16_widens_exactly():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)]
    np.testing.assert_array_equal(nearbound.pairwise([[-1.0]], halves[:, None], "dot")[0], halves.astype(np.float64))


@pytest.mark.parametrize(("metric", "expected"), [("cosine", 0.6), ("dot", 3), ("manhattan", 1 / 7)])
def test_similarities(metric, expected):
    assert nearbound.search([1, 0], [[3, 4]], metric=metric).similarities == pytest.approx([expected])
