"""The certified scan returns what a float64 brute force does, whatever the data."""

import numpy as np
import pytest
from oracle import CODED, METRICS, Truth, assert_identical, options
from samples import SHAPES, sample, with_strangers

import nearbound
from nearbound.methods import batches, scan, walls
from nearbound.stores.values import Values

GEOMETRIES = ["cosine", "dot", "euclidean", "ts-ss", "manhattan", "chebyshev"]  # one metric for each kind of bound


@pytest.fixture(autouse=True)
def careful(monkeypatch):
    """Cluster and rotate few rows too."""
    monkeypatch.setattr(scan, "_CACHED_BYTES", 0)


def check(rows, queries, metric, ks=(1, 10)):
    """Check the scan against the oracle, and against the plain scan bit for bit, which settles near ties too."""
    index, plain = (nearbound.Index(rows, metric, method=method) for method in ("scan", "plain"))
    truth = Truth(queries, rows, metric)
    for k in ks:
        found = index.search(queries, k)
        truth.check_nearest(found, k)
        assert_identical(found, plain.search(queries, k))
    for query, *expected in zip(queries[-4:], *(side[-4:] for side in found), strict=True):  # prepared calls
        assert_identical(index.search(query, k), expected)
    for radius in np.quantile(found.distances[:, -1], [0.2, 0.6], method="lower"):  # some row lies exactly on it
        answers = index.within(queries, radius)
        truth.check_within(answers, radius)
        for answer, expected in zip(answers, plain.within(queries, radius), strict=True):
            assert_identical(answer, expected)
    return index


def scan_of(index):
    return index._state.segments[0].whole.planner.exact


def cut_into_levels(monkeypatch, *cuts, rotation=None):
    """Impose levels, which the library would choose only for large data that suits them."""
    monkeypatch.setattr(
        scan, "choose_levels", lambda frame, rows, *_: frame.with_levels([0, *cuts, rows.dim], rotation)
    )


@pytest.mark.every_path
@pytest.mark.parametrize("metric", ["cosine", "dot", "euclidean", "ts-ss"])
@pytest.mark.parametrize("shape", SHAPES)
def test_awkward_data_with_rotation_and_levels(shape, metric, monkeypatch):
    cut_into_levels(monkeypatch, 16, 96, rotation=np.linalg.qr(np.random.default_rng(0).normal(size=(101, 101)))[0])
    rows, queries = sample(shape, 500, 101, queries=8)
    check(rows, with_strangers(queries, rows), metric)


@pytest.mark.parametrize("metric", CODED)
@pytest.mark.parametrize("shape", SHAPES)
def test_awkward_data(shape, metric):
    for dim in (3, 37):
        rows, queries = sample(shape, 1000, dim)
        check(rows, with_strangers(queries, rows), metric)


@pytest.mark.every_path
@pytest.mark.parametrize("metric", GEOMETRIES)
def test_every_width(metric):
    for dim in (1, 2, 3, 4, 5, 15, 16, 17, 31, 32, 33, 63, 64, 65, 97, 127, 128, 129, 257, 1025, 4096):
        rows, queries = sample("embeddings", 300, dim, queries=5)
        check(rows, with_strangers(queries, rows), metric)


@pytest.mark.every_path
@pytest.mark.parametrize("metric", GEOMETRIES)
@pytest.mark.parametrize("dim", [64, 4096])
def test_bytes_at_their_limits_do_not_overflow(metric, dim):
    random = np.random.default_rng(0)
    rows = np.where(random.random((100, dim)) < np.linspace(0, 1, 100)[:, None], 0.1, -0.1).astype(np.float32)
    check(np.concatenate([rows, -rows]), rows[::9], metric)


@pytest.mark.parametrize("metric", GEOMETRIES)
def test_every_count_of_rows_and_queries(metric):
    rows, queries = sample("embeddings", 300, 20, queries=140)
    for count in (1, 8, 15, 16, 17, 63, 64, 65, 79, 81, 257):
        check(rows[:count], queries[: count % 13 + 1], metric, ks=(1, min(count, 7)))
    check(rows, queries, metric, ks=(15, 16, 17, 37, 38, 129, 300))


@pytest.mark.parametrize("metric", GEOMETRIES)
@pytest.mark.parametrize("shape", ["noise", "duplicates", "outlier", "offset", "zero rows", "wild norms", "huge"])
def test_awkward_data_in_clustered_order(shape, metric):
    rows, queries = sample(shape, 8200, 64, queries=8)
    assert scan_of(check(rows, with_strangers(queries, rows), metric, ks=(10, 100))).lists


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.parametrize("shape", SHAPES)
def test_awkward_data_behind_walls(shape, metric, monkeypatch):
    """In few dimensions the nearest rows lie right at the walls."""
    monkeypatch.setattr(walls, "_MOST_OPEN", 1)
    rows, queries = sample(shape, 8200, 3, queries=50)
    assert scan_of(check(rows, with_strangers(queries, rows), metric, ks=(1, 30))).lists.walls


@pytest.mark.every_path
def test_walls_shut_most_lists_and_the_checks_notice_one_out_of_place(monkeypatch):
    rows, queries = sample("embeddings", 8200, 2, queries=300)
    assert scan_of(check(rows, queries, "euclidean", ks=(10,))).lists.walls.open_share < 0.1
    leads = walls._leads
    monkeypatch.setattr(walls, "_leads", lambda centres, gaps, *rest: leads(centres, gaps, *rest) + gaps / 20)
    with pytest.raises(AssertionError, match="a closer row was missed"):
        check(rows, queries, "euclidean", ks=(10,))


def test_rows_in_many_dimensions_get_no_walls():
    assert scan_of(nearbound.Index(sample("noise", 8200, 40)[0])).lists.walls is None


def test_walls_move_for_new_rows_and_hold_under_a_filter_and_in_a_file(tmp_path):
    rows, queries = sample("embeddings", 12_000, 3, queries=200)
    index = nearbound.Index(rows[:10_000], "euclidean", method="scan")
    before = scan_of(index).lists.walls
    index.add(rows[10_000:])
    index.compact()
    after = scan_of(index).lists.walls
    assert after.gaps is before.gaps and (after.leads < before.leads).any()
    index.save(tmp_path / "index")
    left = np.flatnonzero(rows[:, 0] < 0)
    for own in (index, nearbound.load(tmp_path / "index")):
        Truth(queries, rows, "euclidean").check_nearest(own.search(queries), 10)
        hidden = scan_of(own).only(rows[:, 0] < 0)
        found, distances = batches.nearest(hidden, Values(queries), 10, 2)
        Truth(queries, rows[left], "euclidean").check_nearest((np.searchsorted(left, found), distances), 10)


@pytest.mark.every_path
@pytest.mark.parametrize("metric", ["cosine", "dot", "euclidean", "ts-ss"])
@pytest.mark.parametrize("dim", [131, 400])
def test_rotated_codes_with_levels(metric, dim):
    rows, queries = sample("embeddings", 8200, dim, queries=8)
    rows[:3] *= np.float32([[0], [1e6], [1e-6]])
    queries = with_strangers(queries, rows[3:])
    index = check(rows, queries, metric, ks=(1, 100))
    frame = scan_of(index).codes.frame
    assert len(frame.rotation) and len(frame.edges) > 2
    for query, *expected in zip(queries, *index.search(queries), strict=True):
        assert_identical(index.search(query, threads=1), expected)


@pytest.mark.parametrize("metric", ["ts", "ts-ss"])
@pytest.mark.parametrize("spread", [0, 1e-3, 0.05])
def test_areas_where_the_sine_turns(metric, spread):
    random = np.random.default_rng(0)
    angles, turns = np.radians(random.uniform(70, 100, 3000)), random.uniform(0, 2 * np.pi, 3000)
    rows = np.stack([np.cos(angles), np.sin(angles) * np.cos(turns), np.sin(angles) * np.sin(turns)], axis=1)
    rows *= 1 + spread * random.random((3000, 1))
    queries = [1, 0, 0] + 0.01 * random.normal(size=(20, 3))
    for lowest in (70, 78, 85):
        check(rows[angles > np.radians(lowest)], queries, metric, ks=(1, 50))


@pytest.mark.parametrize("metric", ["cosine", "dot", "euclidean", "ts-ss", "manhattan"])
def test_the_checks_notice_a_bound_that_is_slightly_too_tight(metric, monkeypatch):
    """The bound is tight where a row's later levels are parallel to the query's, and on a grid of one dimension."""
    cut_into_levels(monkeypatch, 16)
    rows = sample("noise", 200, 1 if metric == "manhattan" else 64)[0]
    rows = np.repeat(rows, 20, axis=0) + 0.02 * sample("noise", 4000, rows.shape[1], seed=1)[0]
    queries = rows[::40]
    check(rows, queries, metric)
    encode = scan.encode

    def too_tight(*arguments, **named):
        encoded = encode(*arguments, **named)
        return encoded._replace(slacks=encoded.slacks * np.float32(0.9), margins=encoded.margins * 0.9)

    monkeypatch.setattr(scan, "encode", too_tight)
    with pytest.raises(AssertionError, match="a closer row was missed"):
        check(rows, queries, metric)


@pytest.mark.parametrize("metric", CODED)
def test_the_codes_rule_out_most_rows(metric, monkeypatch):
    """Otherwise a bound that is far too loose would pass every other test."""
    rows, queries = sample("embeddings", 4000, 40)
    started, start = [], scan.Scan.start
    monkeypatch.setattr(scan.Scan, "start", lambda *arguments: started.append(start(*arguments)) or started[-1])
    nearbound.Index(rows, metric, method="scan").search(queries, threads=1)
    assert 10 <= started[0].shortlist.measured[0] / len(queries) < len(rows) / 20


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("count", [200, 9000])
def test_batches_threads_and_entry_points_agree_bit_for_bit(metric, count):
    rows, queries = sample("few values" if metric in ("hamming", "jaccard") else "embeddings", count, 50, queries=1024)
    rows[count // 2 :: 3] = rows[: len(rows[count // 2 :: 3])]
    queries[2], queries[3] = 0, rows[0]
    index = nearbound.Index(rows, **options(metric))
    ids, distances = index.search(queries, threads=1)
    Truth(queries[:20], rows, metric).check_nearest((ids[:20], distances[:20]), 10)
    for threads in (1, 2, 8):
        for size in (19, 20, 1024):
            assert_identical(index.search(queries[:size], threads=threads), (ids[:size], distances[:size]))
        for n in range(6):  # from the second on, these take a prepared call
            assert_identical(index.search(queries[n], threads=threads), (ids[n], distances[n]))
    for size in (1, 40, 1024):
        assert_identical(nearbound.search(queries[:size], rows, **options(metric)), (ids[:size], distances[:size]))
    assert (
        np.take_along_axis(nearbound.pairwise(queries[:9], rows, **options(metric)), ids[:9], 1) == distances[:9]
    ).all()


@pytest.mark.parametrize("metric", ["euclidean", "ts-ss", "minkowski"])
def test_threads_that_share_the_rows_agree(metric, monkeypatch):
    monkeypatch.setattr("nearbound.methods.batches.WORK_FOR_A_THREAD", 1)
    rows, queries = sample("duplicates", 9000, 48, queries=3)
    index, truth = nearbound.Index(rows, **options(metric)), Truth(queries, rows, metric)
    expected = index.search(queries, 400, threads=1)
    truth.check_nearest(expected, 400)
    for threads in (2, 3, 64):
        assert_identical(index.search(queries, 400, threads=threads), expected)
        truth.check_within(index.within(queries, expected.distances.max(), threads=threads), expected.distances.max())


@pytest.mark.parametrize("metric", [*GEOMETRIES, "angular"])
def test_a_scan_that_gives_up_on_its_codes_is_still_exact(metric, monkeypatch):
    monkeypatch.setattr(scan, "WORK_IN_A_CALL", 1)
    monkeypatch.setattr(scan, "_PATIENCE", -1)
    for shape in ("embeddings", "far clusters", "duplicates", "outlier", "zero rows", "float64 huge"):
        rows, queries = sample(shape, 8200, 20, queries=70 if shape == "far clusters" else 5)
        check(rows, with_strangers(queries, rows), metric, ks=(10,))
