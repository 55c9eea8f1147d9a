import pickle
import warnings

import numpy as np
import oracle
import pyarrow as pa
import pytest
import scipy.sparse
import sklearn.cluster
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from samples import SHAPES, embeddings, sample
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import normalize
from sklearn.utils.estimator_checks import check_estimator

from nearbound import KMeans
from nearbound.cluster import nmi, purity
from nearbound.runtime.progress import reporting

METRICS = ["euclidean", "cosine", "manhattan", "ts-ss"]
WAYS = ["plain", "coded", "banded", "sparse"]
CASES = [(way, metric) for way in WAYS for metric in METRICS if metric != "ts-ss" or way != "banded"]


def centre_of(members, metric):
    members = members.astype(np.float64)
    if metric in ("euclidean", "manhattan"):
        return members.mean(axis=0) if metric == "euclidean" else np.median(members, axis=0)
    direction = normalize(normalize(members).sum(axis=0, keepdims=True))[0]
    return direction * (np.linalg.norm(members, axis=1).mean() if metric == "ts-ss" else 1)


def assert_labels_are_nearest(model, rows):
    truth = oracle.Truth(rows, model.cluster_centers_, model.metric)
    assert (truth.low[np.arange(len(rows)), model.labels_] <= truth.high.min(axis=1)).all()
    assert np.isfinite(model.cluster_centers_).all() and np.isfinite(model.inertia_)
    assert set(model.labels_) == set(range(len(model.cluster_centers_)))


@pytest.mark.every_path
@pytest.mark.parametrize(("way", "metric"), CASES)
@pytest.mark.parametrize(("dim", "k"), [(3, 70), (97, 37)])
def test_each_round_is_lloyds(through, way, metric, dim, k):
    rows = embeddings(1000, dim)
    centres = rows[:k].astype(np.float64)
    for _ in range(6):
        labels = oracle.distances(rows, centres, metric).argmin(axis=1)
        centres = np.array([centre_of(rows[labels == cluster], metric) for cluster in range(k)])
    truth = oracle.distances(rows, centres, metric)

    model = KMeans(k, metric, init=rows[:k], max_iter=6, tol=0).fit(given := through(way, rows))

    assert_allclose(model.cluster_centers_, centres, rtol=1e-9, atol=1e-12)
    assert_array_equal(model.labels_, truth.argmin(axis=1))
    assert_array_equal(model.predict(given), model.labels_)
    assert_allclose(model.transform(given), truth, rtol=1e-6, atol=1e-9)
    assert_allclose([model.inertia_, -model.score(given)], (truth.min(axis=1) ** (1 + (metric == "euclidean"))).sum())


@pytest.mark.every_path
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("shape", SHAPES)
def test_labels_are_exactly_nearest_on_awkward_data(through, shape):
    rows = sample(shape, 400, 40)[0]
    for way, metric in CASES:
        assert_labels_are_nearest(KMeans(36, metric, max_iter=4).fit(through(way, rows)), rows)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(
    "shape", [pytest.param(shape, marks=[pytest.mark.every_path] * (n < 2)) for n, shape in enumerate(SHAPES)]
)
def test_predicting_through_float32_gives_the_exact_labels(through, metric, shape):
    rows = sample(shape, 400, 40)[0].astype(np.float64)
    model = KMeans(9 if metric == "cosine" else 37, metric, max_iter=2).fit(rows)
    centres, shares = model.cluster_centers_, 0.5 + np.geomspace(1e-16, 1e-3, 50)[:, None] * [[[1]], [[-1]]]
    between = (shares * centres[0] + (1 - shares) * centres[-1]).reshape(-1, 40)  # ties, and all but ties
    usual = np.vstack([rows, between, 0 * rows[:1]])
    for asked in (usual, usual.clip(-1e38, 1e38).astype("f4"), between * 1e-45, np.vstack([rows, 1e45 + rows[:1]])):
        expected = model.predict(through("plain", asked)), model.score(asked)
        assert_array_equal(model.predict(through("floats", asked)), expected[0])
        assert model.score(asked) == expected[1]


@pytest.mark.parametrize(("metric", "dtype"), [("euclidean", "u1"), ("cosine", "f4")])
def test_a_fit_through_float32_is_the_plain_one(through, metric, dtype):
    rows = (embeddings(9000, 5) * 20 + 50).clip(0, 255).astype(dtype)
    plain, quick = (KMeans(20, metric, max_iter=8).fit(through(way, rows)) for way in ("plain", "floats"))
    assert_array_equal(quick.labels_, plain.labels_)
    assert_array_equal(quick.cluster_centers_, plain.cluster_centers_)


@pytest.mark.parametrize(("way", "metric"), CASES)
def test_a_run_to_the_end_leaves_each_centre_at_its_members(through, way, metric):
    rows = embeddings(900, 150)
    model = KMeans(34, metric, tol=0).fit(through(way, rows))
    assert model.n_iter_ < 300
    expected = [centre_of(rows[model.labels_ == cluster], metric) for cluster in range(34)]
    assert_allclose(model.cluster_centers_, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("tol", [0, 1e-4, 0.1])
def test_it_stops_where_scikit_learn_does(tol):
    rows = embeddings(1500, 12).astype(np.float64)
    ours, theirs = (kind(9, init=rows[:9], tol=tol).fit(rows) for kind in (KMeans, sklearn.cluster.KMeans))
    assert ours.n_iter_ == theirs.n_iter_
    assert_array_equal(ours.labels_, theirs.labels_)
    assert_allclose(ours.inertia_, theirs.inertia_)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("metric", METRICS)
def test_scikit_learns_estimator_checks(metric):
    check_estimator(KMeans(metric=metric))


@pytest.mark.parametrize(("way", "metric"), CASES)
def test_weights_count_as_copies_in_any_order(through, way, metric):
    rows, random = embeddings(300, 8), np.random.default_rng(0)
    weights = random.integers(0, 4, 300)
    weighted = KMeans(7, metric).fit(through(way, rows), sample_weight=weights)
    copied = KMeans(7, metric).fit(through(way, random.permutation(rows.repeat(weights, axis=0))))
    assert_allclose(weighted.cluster_centers_, copied.cluster_centers_, rtol=1e-9)
    assert_allclose(weighted.inertia_, copied.inertia_)


@pytest.mark.parametrize("way", WAYS)
def test_threads_change_nothing(through, way):
    rows = through(way, embeddings(9000, 64))
    first, *others = (KMeans(40, max_iter=4, random_state=3, threads=threads).fit(rows) for threads in (1, 2, 8))
    for other in others:
        assert_array_equal(other.cluster_centers_, first.cluster_centers_)
        assert other.inertia_ == first.inertia_
    assert KMeans(40, max_iter=4, random_state=4).fit(rows).inertia_ != first.inertia_


@pytest.mark.parametrize("way", WAYS)
def test_seeding_finds_every_small_far_group_among_many_rows(through, way):
    random = np.random.default_rng(0)
    groups = np.concatenate([random.integers(0, 5, 30_000), np.arange(5, 25).repeat(2)])
    rows = random.normal(size=(25, 10))[groups] + random.normal(size=(len(groups), 10)) * 1e-4
    assert nmi(groups, KMeans(25, max_iter=1).fit_predict(through(way, rows))) == pytest.approx(1)


@pytest.mark.parametrize(("way", "metric"), CASES)
@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_too_few_distinct_rows_are_reported(through, way, metric, init):
    rows = embeddings(9, 5)[np.arange(17) % 9]
    with pytest.warns(ConvergenceWarning, match="Only 9 of the 10 clusters exist"):
        model = KMeans(10, metric, init=init, n_init=1).fit(through(way, rows))
    assert model.cluster_centers_.shape == (9, 5) and model.n_iter_ <= 2
    assert_labels_are_nearest(model, rows)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("rounds", [1, 300])
def test_a_cluster_that_empties_is_reseeded(through, way, rounds):
    rows = np.array([[3.4], [3.6], [6.4], [6.6]])
    for start in ([[2], [5], [8]], [[5], [90], [90]]):  # in the first, 5 gets two rows and then loses both
        model = KMeans(3, init=start, max_iter=rounds).fit(through(way, rows))
        assert len(model.cluster_centers_) == 3
        assert_labels_are_nearest(model, rows)


@settings(max_examples=40)
@given(arrays(np.int8, st.tuples(st.integers(4, 20), st.integers(1, 3)), elements=st.integers(-2, 2)), st.data())
def test_there_is_a_cluster_for_each_distinct_row_up_to_k(rows, data):
    k, metric = data.draw(st.integers(1, len(rows))), data.draw(st.sampled_from(["euclidean", "manhattan"]))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = KMeans(k, metric).fit(scipy.sparse.csr_array(rows) if data.draw(st.booleans()) else rows)
    assert len(model.cluster_centers_) == min(k, len(np.unique(rows, axis=0)))
    assert_array_equal(model.labels_, oracle.distances(rows, model.cluster_centers_, metric).argmin(axis=1))


def test_an_outlier_that_leaves_a_cluster_leaves_no_trace_in_its_mean():
    rows = np.append(np.arange(1, 21) / 7, [1e18, 1.5e18])[:, None]
    model = KMeans(2, init=[[0], [2.5e18]], tol=0).fit(rows)
    assert_allclose(model.cluster_centers_[:, 0], [1.5, 1.25e18], rtol=1e-14)


def topics(count=600):
    """Word counts of documents on four topics, of which the first is the most varied."""
    random = np.random.default_rng(0)
    classes = np.arange(count) % 4
    words = classes[:, None] * 300 + random.integers(0, np.where(classes, 40, 300)[:, None], (count, 20))
    words[:, :8] = 1200 + random.integers(0, 60, (count, 8))
    return scipy.sparse.csr_array((np.ones(words.size), (np.arange(count).repeat(20), words.ravel()))), classes


def test_ts_ss_does_not_collapse_into_the_most_varied_cluster():
    rows, classes = topics()
    assert purity(classes, KMeans(4, "ts-ss", n_init=3).fit_predict(normalize(rows))) > 0.95


@pytest.mark.parametrize("way", ["plain", "sparse"])
def test_ts_ss_does_not_collapse_into_the_shortest_cluster(through, way):
    rows, classes = topics(200)
    rows = rows.toarray() * np.random.default_rng(0).lognormal(size=(200, 1))
    with pytest.warns(UserWarning, match="every centre was given the rows' mean norm"):
        model = KMeans(4, "ts-ss", n_init=3).fit(through(way, rows))
    assert purity(classes, model.labels_) > 0.95
    assert_allclose(np.linalg.norm(model.cluster_centers_, axis=1), np.linalg.norm(rows, axis=1).mean())
    assert_labels_are_nearest(model, rows)


def test_ts_ss_tells_lengths_apart_in_tight_clusters_of_any_size():
    groups = np.repeat([0, 1, 2], [180, 10, 10])
    rows = np.array([[1, 1], [5, 5], [5, 0]])[groups] + np.random.default_rng(0).normal(size=(200, 2)) / 10
    assert nmi(groups, KMeans(3, "ts-ss").fit_predict(rows)) == pytest.approx(1)


def test_wide_sparse_rows_keep_their_columns():
    rows, _ = topics(80)
    wide = scipy.sparse.csr_array((rows.data, rows.indices * 200, rows.indptr), (80, 2**18))
    narrow, model = (KMeans(4, "cosine", init=matrix[:4]).fit(matrix) for matrix in (rows, wide))
    assert_allclose(model.cluster_centers_[:, ::200][:, : rows.shape[1]], narrow.cluster_centers_)
    assert_array_equal(model.predict(wide.tocsc()), narrow.labels_)
    assert model.transform(wide).shape == (80, 4)
    with pytest.raises(ValueError, match="past the limit"):
        KMeans(4).fit(scipy.sparse.csr_array((rows.data, rows.indices, rows.indptr), (80, 2**30)))


def test_unsorted_and_repeated_columns_count_as_in_scipy_and_the_matrix_is_left_alone():
    for columns in ([1, 0, 0, 1, 1, 0], [1, 1, 0, 1, 0, 0]):
        rows = scipy.sparse.csr_array((np.arange(1.0, 7), np.int32(columns), np.int32([0, 2, 4, 6])))
        assert_allclose(KMeans(2).fit(rows).inertia_, KMeans(2).fit(rows.toarray()).inertia_)
        assert_array_equal(rows.indices, columns)
    rows.indices[0] = 9
    with pytest.raises(ValueError, match="column 9"):
        KMeans(2).fit(rows)


@pytest.mark.parametrize("metric", ["cosine", "ts-ss"])
def test_zero_rows_place_no_centre(metric):
    rows = np.array([[0, 0], [2, 0], [0, 0], [0, 3.0]])
    model = KMeans(2, metric).fit(rows)
    assert_array_equal(model.labels_[[0, 2]], 0)
    assert model.inertia_ == 0 and model.labels_[1] != model.labels_[3]
    with pytest.raises(ValueError, match="no direction"):
        KMeans(2, metric).fit(rows * 0)


def test_directions_that_cancel_keep_their_centre():
    assert_array_equal(abs(KMeans(1, "cosine").fit([[2.0, 0], [-1, 0]]).cluster_centers_), [[1, 0]])


def test_any_container_and_layout_gives_the_same_clusters():
    rows = np.random.default_rng(0).integers(0, 256, (60, 4)).astype(np.uint8)
    expected = KMeans(5).fit(rows.astype(np.float64))
    column = pa.table({"vector": rows.tolist()})
    for same in (rows, rows.tolist(), rows.astype(np.float16), np.asfortranarray(rows), column):
        assert_allclose(KMeans(5).fit(same).cluster_centers_, expected.cluster_centers_)
    assert_array_equal(pickle.loads(pickle.dumps(expected)).predict(rows), expected.labels_)


def test_an_interrupted_fit_leaves_the_last_result():
    def interrupt(stage, done, total):
        raise KeyboardInterrupt

    model = KMeans(3).fit(rows := embeddings(50, 4))
    labels = model.labels_.copy()
    with pytest.raises(KeyboardInterrupt), reporting(interrupt):
        model.fit(embeddings(50, 6))
    assert_array_equal(model.predict(rows), labels)


@pytest.mark.parametrize(
    ("options", "weights", "message"),
    [
        ({"metric": "dot"}, None, "no centres for the metric 'dot'"),
        ({"n_clusters": 7}, None, "n_samples=6"),
        ({"n_clusters": 0}, None, "at least 1"),
        ({"init": "best"}, None, "Unknown init"),
        ({"init": np.ones((2, 2))}, None, r"need \(2, 3\)"),
        ({"init": np.full((2, 3), np.nan)}, None, "Row 0 of init"),
        ({"tol": -1}, None, "tol must be"),
        ({}, [1, 1, -1, 1, 1, 1], "-1.0 in row 2"),
        ({}, [1, 1], "X has 6 rows"),
    ],
)
def test_bad_options_are_named(options, weights, message):
    with pytest.raises(ValueError, match=message):
        KMeans(**{"n_clusters": 2, **options}).fit(embeddings(6, 3), sample_weight=weights)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_a_bad_value_is_named_by_its_row(form):
    rows = embeddings(1000, 3)
    rows[731, 1] = np.nan
    with pytest.raises(ValueError, match="Row 731 of X"):
        KMeans().fit(form(rows))


@pytest.mark.parametrize(("value", "metric"), [(np.nan, "euclidean"), (1e70, "euclidean"), (1e-70, "cosine")])
def test_predicting_through_float32_names_a_bad_row(through, value, metric):
    model = KMeans(3, metric).fit(rows := embeddings(1000, 3).astype(np.float64))
    rows[731] = value
    with pytest.raises(ValueError, match="Row 731 of X"):
        model.predict(through("floats", rows))


def test_scores_match_a_worked_example():
    classes, clusters = list("xxxxxo" + "xooood" + "xxddd"), [0] * 6 + [1] * 6 + [2] * 5
    assert purity(classes, clusters) == 12 / 17
    assert purity(classes, clusters, weighted=False) == pytest.approx((5 / 6 + 4 / 6 + 3 / 5) / 3)
    assert nmi(classes, clusters) == pytest.approx(0.3646, abs=1e-4)
    for score in (purity, nmi):
        with pytest.raises(ValueError, match=r"\(17,\) and \(3,\)"):
            score(classes, [0, 1, 2])
        with pytest.raises(ValueError, match="Row 1 of classes has no label"):
            score(["a", None], [0, 1])
