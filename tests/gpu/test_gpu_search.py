"""The GPU scan returns the rows of a float64 brute force."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nearbound

METRICS = ["cosine", "angular", "dot", "euclidean", "sqeuclidean"]
GEOMETRIES = ["cosine", "dot", "euclidean"]


@pytest.fixture(autouse=True)
def short_spans(device, monkeypatch):
    """Otherwise inputs this small would fit in the first span, where nothing is ruled out."""
    monkeypatch.setattr("nearbound.methods.gpu.scan._SPARE_PAIRS", 0)


def brute_force(queries, vectors, metric):
    return np.array([to_each(q, np.asarray(vectors, np.float64), metric) for q in np.asarray(queries, np.float64)])


def to_each(q, x, metric):
    if metric.endswith("euclidean"):
        squares = ((q - x) ** 2).sum(axis=1)
        return np.sqrt(squares) if metric == "euclidean" else squares
    products = (q * x).sum(axis=1)
    if metric == "dot":
        return -products
    lengths = np.sqrt((q * q).sum() * (x * x).sum(axis=1))
    cos = (products / np.where(lengths > 0, lengths, 1)).clip(-1, 1)
    return 1 - cos if metric == "cosine" else np.arccos(cos) / np.pi


def assert_nearest(found, queries, vectors, k, metric):
    (rows, distances), truth = found, brute_force(queries, vectors, metric)
    tolerance = {"rtol": 1e-12, "atol": 1e-14 if metric in ("cosine", "angular") else 0}
    assert all(len(set(line)) == k for line in rows)
    assert_allclose(distances, np.sort(truth)[:, :k], **tolerance)  # no closer row was missed
    assert_allclose(distances, np.take_along_axis(truth, rows, axis=1), **tolerance)


def normal(count, dim, seed=0):
    return np.random.default_rng(seed).normal(size=(count, dim))


def changed(array, where, factor):
    array[where] *= factor
    return array


# Each maps rows to harder ones. The first six are the queries.
HAZARDS = {
    "offset": lambda x: (x + 1e4).astype(np.float32),
    "float64 offset": lambda x: x + 1e9,
    "outliers": lambda x: changed(changed(x, np.s_[::97], 1e50), np.s_[1::97], 1e5),
    "zero rows": lambda x: changed(x, np.s_[::5], 0),
    "all zero": lambda x: x * 0,
    "tiny": lambda x: x * 1e-55,
    "huge": lambda x: x * 1e55,
    "every size": lambda x: x * 10.0 ** np.random.default_rng(1).integers(-30, 30, (len(x), 1)),
    "tight clusters": lambda x: x[np.arange(len(x)) % 3] + x * 1e-5,
    "far queries": lambda x: changed(x, np.s_[:6], 1e12),
    "short queries": lambda x: changed(x, np.s_[:6], 1e-40),
}


@pytest.mark.parametrize("metric", METRICS)
def test_matches_float64(search, metric):
    queries, vectors = normal(6, 24, seed=1), normal(1500, 24)
    assert_nearest(search(queries, vectors, 10, metric), queries, vectors, 10, metric)


@pytest.mark.parametrize("engine", [False, True])
def test_either_way_to_load_tiles(search, monkeypatch, engine):
    monkeypatch.setattr("nearbound.methods.gpu.sift._has_copy_engine", lambda device: engine)
    monkeypatch.setattr("nearbound.methods.gpu.sift._ENOUGH_PROGRAMS", 1)  # several tiles for a program
    queries, vectors = normal(130, 70, seed=1), normal(1500, 70)
    assert_nearest(search(queries, vectors, 5, "dot"), queries, vectors, 5, "dot")


@pytest.mark.parametrize(("dim", "metric"), [(1, "dot"), (3, "cosine"), (97, "euclidean"), (4096, "cosine")])
def test_any_width(search, device, dim, metric):
    if dim > 1000 and device.type == "cpu":
        pytest.skip("slow in the interpreter")
    queries, vectors = normal(140, dim, seed=1), normal(300, dim)
    assert_nearest(search(queries, vectors, 5, metric), queries, vectors, 5, metric)


@pytest.mark.parametrize("metric", GEOMETRIES)
@pytest.mark.parametrize("hazard", HAZARDS)
def test_hazards(search, hazard, metric):
    queries, vectors = np.split(HAZARDS[hazard](normal(506, 8)), [6])
    assert_nearest(search(queries, vectors, 4, metric), queries, vectors, 4, metric)


@pytest.mark.parametrize("metric", GEOMETRIES)
@pytest.mark.parametrize("hazard", HAZARDS)
def test_a_pair_survives_a_limit_of_its_own_distance(build, torch, hazard, metric):
    """The bound itself, at its tightest: row n against the limit that is query n's distance to it."""
    queries, vectors = np.split(HAZARDS[hazard](normal(120, 24)), 2)
    assert survives(build(vectors, metric), torch, queries, vectors).all()


@pytest.mark.parametrize("dim", [24, 4096])
def test_the_bound_covers_errors_that_all_point_one_way(build, torch, dim):
    """Equal positive terms make a tensor core's truncation add up, and equal values round alike."""
    sizes = np.linspace(1, 2, 30)[:, None]
    vectors = np.vstack([sizes, -sizes]) * np.ones(dim)
    assert survives(build(vectors, "dot"), torch, abs(vectors), vectors).all()


def survives(scan, torch, queries, vectors):
    from nearbound.methods.gpu.measure import FORMULAS
    from nearbound.methods.gpu.sift import marked_rows, sift

    places = torch.arange(len(vectors), device=scan.device)
    paired = vectors[scan._order.cpu().numpy()]
    limits = torch.tensor(nearbound.distance(queries, paired, scan.metric.name), device=scan.device)
    coded = scan._frame.encode(torch.tensor(queries, device=scan.device), places, as_queries=True)
    marks, _ = sift(coded, FORMULAS[scan.metric.name].cost(limits), scan._codes, 0, len(vectors))
    return (marked_rows(marks, places, places.int(), len(places)) == places[:, None]).any(dim=1)


@pytest.mark.parametrize("metric", ["cosine", "dot", "euclidean", "sqeuclidean"])
def test_distances_have_the_bits_of_the_cpus(search, metric):
    queries, vectors = normal(5, 97, seed=1), normal(20, 97)
    vectors = np.vstack([vectors * factor for factor in (1, 3, 0.1, 7)])  # under cosine, only rounding parts these
    for found, expected in zip(
        search(queries, vectors, 30, metric), nearbound.search(queries, vectors, 30, metric), strict=True
    ):
        assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("k", [1, 600])
def test_ties_go_to_the_earlier_row_in_little_memory(search, monkeypatch, k):
    for name, most in {"MOST_PAIRS": 1024, "MOST_MARKS": 2048, "MOST_QUERIES": 4}.items():
        monkeypatch.setattr(f"nearbound.methods.gpu.scan.{name}", most)
    vectors = np.random.default_rng(0).integers(0, 2, (700, 3)) * (np.arange(700) % 3 == 0)[:, None]
    truth = brute_force(vectors[:5], vectors, "euclidean")
    assert_array_equal(search(vectors[:5].copy(), vectors, k, "euclidean").ids, truth.argsort(stable=True)[:, :k])


@pytest.mark.parametrize("hazard", ["offset", "outliers"])
def test_most_rows_are_ruled_out_even_when_sorted_farthest_first(build, monkeypatch, hazard):
    from nearbound.methods.gpu import scan

    measured, measure = [], scan.measure
    monkeypatch.setattr(scan, "measure", lambda *given: measured.append(given[-1].shape[1]) or measure(*given))
    query, vectors = np.split(HAZARDS[hazard](normal(4003, 24))[2:], [1])
    build(vectors[np.argsort(-brute_force(query, vectors, "euclidean")[0])], "euclidean").nearest(query, 5)
    assert sum(measured) < 500


@pytest.mark.parametrize("count", [0, 3, 200])
def test_a_filter_applies_before_the_cut(build, count):
    queries, vectors = normal(4, 24, seed=1), changed(normal(600, 24), 2, 1e50)
    kept = np.arange(count) * 3
    rows, _ = build(vectors, "euclidean").nearest(queries, 10, np.isin(np.arange(600), kept))
    assert_array_equal(rows.cpu(), kept[brute_force(queries, vectors[kept], "euclidean").argsort()[:, :10]])


def test_results_are_never_padded(search):
    assert search([[1, 0]], [[1, 1], [1, 0]], 10).ids.tolist() == [[1, 0]]
    assert search([1, 0], [[1, 1], [1, 0]], 1).ids.tolist() == [1]
    assert search([[1, 0]], np.empty((0, 2)), 10).ids.shape == (1, 0)
    assert search(np.empty((0, 2)), [[1, 0]], 10).ids.shape == (0, 1)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "uint16", "float16", "bfloat16", "float8_e4m3fn"])
def test_tensors_in_give_tensors_out(search, torch, device, dtype):
    vectors = torch.tensor(normal(24, 60).clip(0) * 60, device=device).to(getattr(torch, dtype)).T
    found = search(vectors[:3], vectors, 5, "euclidean")
    assert found.ids.device == found.distances.device == vectors.device
    values = vectors.double().cpu().numpy()
    assert_nearest([part.cpu().numpy() for part in found], values[:3], values, 5, "euclidean")


def test_any_numpy_layout(search):
    vectors = normal(60, 24)[::-2, ::-1]
    vectors.flags.writeable = False
    assert_nearest(search(vectors[:1], vectors, 5, "dot"), vectors[:1], vectors, 5, "dot")


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("count", [1, 3000])
def test_a_large_search_agrees_with_the_cpu(gpu, search, monkeypatch, count, metric):
    monkeypatch.undo()  # spans of the usual length
    vectors = (normal(300_000, 97) * np.arange(1, 98) ** -0.5 + 0.3).astype(np.float32)
    vectors[::7], vectors[5], vectors[11] = vectors[0], 0, 1e30
    arguments = vectors[1 : 1 + count], vectors, 20, metric
    assert_array_equal(search(*arguments).ids, nearbound.search(*arguments).ids)


def test_memory_is_bounded_when_every_row_ties(gpu, build, torch):
    scan = build(torch.ones((500_000, 24), device="cuda"), "euclidean")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    rows, _ = scan.nearest(scan.matrix[:5000], 10)
    assert rows.tolist() == [list(range(10))] * 5000
    assert torch.cuda.max_memory_allocated() - before < 2**30  # the float32 matrix would take ten times this
