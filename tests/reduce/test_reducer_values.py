"""Each reducer's numbers, against float64 oracles, scikit-learn and the theory."""

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.optimize import nnls
from scipy.spatial.distance import cdist, pdist
from sklearn import decomposition
from sklearn.feature_selection import f_classif, f_regression
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import nearbound
from nearbound import bounds, reduce

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def falling(rows, dim, seed=0):
    """Rows whose variance falls from axis to axis, in a random basis."""
    random = np.random.default_rng(seed)
    basis = np.linalg.qr(random.normal(size=(dim, min(dim, 40))))[0].T
    return (random.normal(size=(rows, len(basis))) * 0.8 ** np.arange(len(basis))) @ basis


def assert_like_exact_pca(rows, tolerance, **options):
    plain = rows.toarray() if sparse.issparse(rows) else rows
    ours, exact = reduce.PCA(5, **options), decomposition.PCA(5, svd_solver="full", **options)
    reduced, wanted = ours.fit_transform(rows), exact.fit_transform(plain.astype(np.float64))
    assert reduced.dtype == rows.dtype
    assert_allclose(reduced, wanted, atol=tolerance * np.abs(wanted).max())
    assert_allclose(ours.components_, exact.components_, atol=tolerance)
    for name in ("explained_variance_", "explained_variance_ratio_", "singular_values_"):
        assert_allclose(getattr(ours, name), getattr(exact, name), rtol=tolerance)
    assert_allclose(ours.inverse_transform(reduced), exact.inverse_transform(wanted), rtol=1e-6, atol=10 * tolerance)


@pytest.mark.every_path
@pytest.mark.parametrize("shape", [(300, 9), (16_501, 97), (8200, 128), (60, 700)])
def test_pca_of_float32_far_from_the_origin_with_a_constant_column(shape):
    rows = (falling(*shape) + 1e4).astype(np.float32)
    rows[:, 3] = 1e4 + 0.1
    assert_like_exact_pca(rows, 2e-5)


@pytest.mark.parametrize("scale", [1e-25, 1e20])
def test_pca_of_values_whose_squares_leave_float32(scale):
    rows = (falling(8200, 128) * scale).astype(np.float32)
    wanted = decomposition.PCA(3).fit(rows.astype(np.float64)).components_
    assert_allclose(reduce.PCA(3).fit(rows).components_, wanted, atol=1e-5)
    unit = reduce.TruncatedSVD(3, normalize=True).fit(rows)
    assert_allclose(unit.components_, unit.fit(rows / np.float32(scale)).components_, atol=1e-4)


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("dim", [30, 1100])
def test_pca_of_float64_dense_and_sparse(dim, whiten):
    rows = falling(80, dim) + 0.1
    assert_like_exact_pca(rows, 1e-8, whiten=whiten)
    assert_like_exact_pca(sparse.csr_matrix(rows), 1e-8, whiten=whiten)


def test_pca_is_the_same_on_any_number_of_threads_and_names_a_bad_row():
    rows = falling(30_000, 70).astype(np.float32)
    one, *others = (reduce.PCA(9, threads=threads).fit_transform(rows) for threads in (1, 2, 8))
    assert all((one == other).all() for other in others)
    rows[20_731, 69] = np.nan
    with pytest.raises(ValueError, match="Row 20731 of X has nan in column 69"):
        reduce.PCA(9).fit(rows)


def test_pca_in_batches_by_share_and_cut_short():
    rows = falling(900, 20) + np.arange(900)[:, None] / 900
    whole, batches = reduce.PCA(6).fit(rows), reduce.PCA(6)
    for part in np.split(rows, [10, 11, 500]):
        batches.partial_fit(part)
    assert_allclose(batches.transform(rows), whole.transform(rows), atol=1e-9)
    assert_array_equal(whole.truncated(2).transform(rows), whole.transform(rows)[:, :2])
    assert reduce.PCA(0.95).fit(rows).n_components_ == decomposition.PCA(0.95).fit(rows).n_components_


def test_wide_pca_of_few_rows_and_of_many():
    noise = np.random.default_rng(0).normal(size=(20, 600))
    pca = reduce.PCA().fit(noise)
    assert_allclose(pca.components_ @ pca.components_.T, np.eye(20), atol=1e-12)
    assert_allclose(pdist(pca.transform(noise)), pdist(noise))
    rows = falling(1030, 4130).astype(np.float32)
    wanted = decomposition.PCA(3, random_state=1).fit_transform(rows)
    assert_allclose(reduce.PCA(3).fit_transform(rows + 2), wanted, atol=1e-3)


def test_constant_columns_that_leave_too_little():
    rows = np.column_stack([falling(50, 2), np.full(50, 0.1)])
    assert_allclose(reduce.PCA(3).fit_transform(rows)[:, 2], 0, atol=1e-12)
    with pytest.raises(ValueError, match="only 2 directions, as it has constant"):
        reduce.PCA(3, whiten=True).fit(rows)
    with pytest.raises(ValueError, match="Every column of X is constant"):
        reduce.PCA(1).fit(rows[:, 2:])


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("dim", [30, 1100])
def test_truncated_svd(dim, layout):
    rows = falling(90, dim) + 0.05
    for normalize, fitted_on in ((False, rows), (True, rows / np.linalg.norm(rows, axis=1, keepdims=True))):
        reduced = reduce.TruncatedSVD(4, normalize=normalize).fit_transform(layout(rows))
        assert_allclose(abs(reduced), abs(rows @ np.linalg.svd(fitted_on, full_matrices=False)[2][:4].T), atol=1e-8)


COUNTS = np.random.default_rng(0).poisson(np.kron(np.eye(4), np.ones((20, 10))) * 3 + 0.2).astype(np.float64)


def test_nmf_solves_each_rows_least_squares():
    nmf = reduce.NMF(4).fit(COUNTS)
    wanted = np.array([nnls(nmf.components_.T, row)[0] for row in COUNTS])
    assert_allclose(nmf.transform(COUNTS), wanted, atol=1e-3)
    with pytest.raises(ValueError, match=r"row 0 of X has -1\.0 in column 0"):
        nmf.transform(-np.ones((1, 40)))


def test_lda_infers_as_scikit_learn_does():
    rows = np.vstack([COUNTS, np.zeros(40)])
    wanted = decomposition.LatentDirichletAllocation(4, max_iter=2, random_state=0).fit(rows).transform(rows)
    assert_allclose(reduce.LDA(4, max_iter=2).fit_transform(rows), wanted, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "density"),
    [(reduce.GaussianRandomProjection, 1), (reduce.SignRandomProjection, 1 / 3), (reduce.SparseRandomProjection, 0.02)],
)
def test_random_projections_keep_the_lemmas_promise(kind, density):
    rows = np.random.default_rng(1).normal(size=(40, 2500))
    projection = kind(eps=0.5).fit(rows)
    reduced, matrix = projection.transform(rows), projection.components_
    assert reduced.shape == (40, bounds.jl_dimension(40, 0.5))
    ratios = pdist(reduced, "sqeuclidean") / pdist(rows, "sqeuclidean")
    assert (abs(ratios - 1) > 0.5).mean() < 0.005 and abs(ratios.mean() - 1) < 0.05  # the promise is one of odds
    assert ratios.std() == pytest.approx((2 / len(matrix)) ** 0.5, rel=0.15)
    assert (matrix != 0).mean() == pytest.approx(density, rel=0.05)
    assert_allclose(reduced, rows @ matrix.T, atol=1e-10)
    assert_allclose(kind(eps=0.5).fit_transform(sparse.csr_array(rows)), reduced, atol=1e-10)
    with pytest.raises(ValueError, match="lemma asks for"):
        kind().fit(rows)


@pytest.mark.every_path
@pytest.mark.parametrize("dim", [1, 31, 64, 97])
def test_hyperplane_bits_are_the_signs_of_products(dim):
    rows = (np.random.default_rng(1).normal(size=(103, dim)) * np.logspace(-20, 20, 103)[:, None]).astype(np.float32)
    planes = reduce.HyperplaneBits(203).fit(rows)
    wide, normals = rows.astype(np.float64), planes.map_.normals / 32_000
    cosines = wide @ normals / np.linalg.norm(wide, axis=1, keepdims=True)
    assert ((planes.transform(rows) == (cosines > 0)) | (abs(cosines) < 1e-4)).all()
    assert_allclose(normals[:, :dim].T @ normals[:, :dim], np.eye(dim), atol=1e-3)


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_hyperplane_bits_estimate_angles(layout):
    rows = falling(30, 20) + 5
    for center, seen in ((False, rows), (True, rows - rows.mean(axis=0))):
        bits = reduce.HyperplaneBits(4096, center=center).fit_transform(layout(rows))
        assert_allclose(pdist(bits, "hamming"), np.arccos(1 - pdist(seen, "cosine")) / np.pi, atol=0.035)


@pytest.mark.parametrize("amounts", [False, True])
@pytest.mark.parametrize(
    "selector",
    [reduce.SelectByTarget(2, measure=name) for name in ("f", "mutual_info")]
    + [reduce.SelectByModel(2, model=name) for name in ("forest", "linear")],
    ids=repr,
)
def test_selectors_find_the_columns_that_matter(selector, amounts):
    rows = np.random.default_rng(0).normal(size=(300, 8))
    target = rows[:, 2] - rows[:, 6]
    rows = (rows * np.logspace(0, 2, 8) + 1e4).astype(np.float32)
    rows[:, 0] = 3.3
    assert_array_equal(selector.fit_transform(rows, target if amounts else target > 0), rows[:, [2, 6]])


def test_f_statistics_are_scikit_learns():
    rows = falling(200, 7)
    for labels, oracle in ((rows[:, 0] + rows[:, 1], f_regression), (rows.argmax(axis=1), f_classif)):
        for form in (rows + 1e4, sparse.csr_array(rows)):
            assert_allclose(reduce.SelectByTarget(1).fit(form, labels).scores_, oracle(rows, labels)[0], rtol=1e-6)


def test_chi2_on_sparse_counts_stays_sparse():
    selector = reduce.SelectByTarget(10, measure="chi2")
    assert sparse.issparse(selector.fit_transform(sparse.csr_array(COUNTS), np.arange(80) < 20))
    assert selector.get_support(indices=True).tolist() == list(range(10))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_clusters(metric):
    clusters = reduce.Clusters(4, metric=metric).fit(COUNTS)
    wanted = cdist(COUNTS, clusters.cluster_centers_, metric)
    assert_allclose(clusters.transform(COUNTS), wanted)
    one_hot = reduce.Clusters(4, metric=metric, output="one_hot").fit_transform(COUNTS)
    assert_array_equal(one_hot, np.eye(4, dtype=bool)[wanted.argmin(axis=1)], strict=True)


@pytest.mark.parametrize("names", [["b", "a"], [7, 3, 5]])
def test_classes_are_a_logistic_regressions(names):
    rows = falling(200, 6) * 50 + 1000
    labels = np.array(names)[rows[:, : len(names)].argmax(axis=1)]
    model, classes = make_pipeline(StandardScaler(), LogisticRegression()).fit(rows, labels), reduce.Classes()
    assert_allclose(classes.fit_transform(rows, labels), model.predict_proba(rows), atol=1e-6)
    one_hot = classes.set_params(output="one_hot").fit_transform(rows, labels)
    assert_array_equal(one_hot, model.predict(rows)[:, None] == classes.classes_)


def test_a_hidden_layer_untangles_what_no_line_can():
    rows = np.random.default_rng(0).normal(size=(2000, 12))
    labels = rows[:, 0] * rows[:, 1] > 0
    hidden = reduce.HiddenLayer(12, max_iter=100).fit_transform(rows * 30 + 500, labels)
    assert hidden.min() == 0 and LogisticRegression().fit(hidden, labels).score(hidden, labels) > 0.9


SETS = [[f"낱말{n}" for n in range(start, start + 60)] for start in (0, 10, 30, 100)]


def test_minhash_estimates_jaccard_from_tokens_or_columns():
    columns = np.array([(np.arange(160) >= start) & (np.arange(160) < start + 60) for start in (0, 10, 30, 100)])
    for rows in (SETS, columns):
        signatures = reduce.MinHash(2048).fit_transform(rows)
        assert_allclose(pdist(signatures, "hamming"), pdist(columns, "jaccard"), atol=0.04)
    explicit_zeros = sparse.csr_array((columns.ravel(), np.tile(np.arange(160), 4), np.arange(5) * 160))
    assert_array_equal(reduce.MinHash(2048).fit_transform(explicit_zeros), signatures)
    assert_array_equal(reduce.MinHash(2048).fit_transform([set(np.flatnonzero(row)) for row in columns]), signatures)


@pytest.mark.parametrize(("size", "count"), [(2, 128), (3, 1), (10, 100), (100, 128), (6, 5000)])
def test_minhash_is_unbiased_and_closer_than_independent_hashes(size, count):
    wholes, jaccard = np.arange(600 * size).reshape(600, size), size // 2 / size
    sets = [*map(set, wholes.tolist()), *map(set, wholes[:, : size // 2].tolist())]
    signatures = reduce.MinHash(count).fit_transform(sets)
    errors = ((signatures[:600] == signatures[600:]).mean(axis=1) - jaccard) / np.sqrt(jaccard * (1 - jaccard) / count)
    assert abs(errors.mean()) < 0.15 and errors.std() < (0.88 if count > 1 else 1.1) and abs(errors).max() < 5


@pytest.mark.every_path
def test_python_strings_hash_as_arrow_strings_do():
    class Word(str):
        pass

    rows = [["ab\0cdefg"[:n] * times, "é" * n, "급" * n, "🙂" * n] for n in range(9) for times in range(1, 6)]
    rows = [[], [Word("own")], *rows] * 120  # more than one call's worth
    reducer = reduce.MinHash(70).fit(rows)
    wanted = reducer.transform(pa.array(rows))
    assert len(np.unique(wanted[:47], axis=0)) == 43
    for form in (list, set, lambda row: np.array(row, object)):
        assert_array_equal(reducer.transform(list(map(form, rows))), wanted)
    for bad in ("\ud800", 1.5, None):
        with pytest.raises(TypeError, match="must be a list of sets"):
            reducer.transform([*rows, ["a", bad]])


@pytest.mark.parametrize("reducer", [reduce.MinHash(), reduce.BloomFilter(), reduce.HashingTrick()], ids=repr)
def test_tokens_in_any_container(reducer, tmp_path):
    reducer.fit(SETS).save(tmp_path / "sets.nearbound")
    wanted, loaded = reducer.transform([*SETS, []]), nearbound.load(tmp_path / "sets.nearbound")
    for form in (frozenset, lambda row: tuple(row[::-1]), lambda row: dict.fromkeys(row, 1)):
        assert not (loaded.transform([form(row) for row in [*SETS, []]]) != wanted).sum()
    assert not (loaded.transform(pa.array([["x"], *SETS, []])[1:]) != wanted).sum()
    assert not (loaded.transform([["a\0b", "", "c"], [""]])[[1]] != loaded.transform([[""]])).sum()
    for bad, message in ((["a text"], "whole texts"), ([["a", None]], "missing"), (np.eye(2), "fitted on tokens")):
        with pytest.raises(TypeError, match=message):
            loaded.transform(bad)
    with pytest.raises(TypeError, match="fitted on a matrix"):
        reducer.fit(np.ones((1, 2000))).transform(SETS)


def test_a_bloom_filter_misses_no_member_and_admits_few_others():
    bloom = reduce.BloomFilter(512, n_hashes=3).fit(SETS)
    (bits,) = bloom.transform(SETS[:1])
    inside = (bloom.transform([[f"낱말{n}"] for n in range(20_000)]) <= bits).all(axis=1)
    assert inside[:60].all() and inside[60:].mean() == pytest.approx(bits.mean() ** 3, rel=0.2)


def test_the_hashing_trick_keeps_products_on_average():
    rows = COUNTS[:3]
    hashed = [reduce.HashingTrick(16, random_state=seed).fit_transform(rows) for seed in range(200)]
    assert_allclose(np.mean([each @ each.T for each in hashed], axis=0), rows @ rows.T, rtol=0.1)
    assert_array_equal(reduce.HashingTrick(16).fit_transform(sparse.csr_array(rows)).toarray(), hashed[0])
    counted = reduce.HashingTrick(2**20, signed=False).fit_transform([["a", "b", "a"], {"a": 2, "b": 1}])
    assert sorted(counted.data) == [1, 1, 2, 2] and not (counted[[0]] != counted[[1]]).nnz


def test_samples(tmp_path):
    rows, labels = np.arange(1000.0)[:, None], np.repeat(["a", "b", "c", "d"], [700, 298, 1, 1])
    uniform, no_labels = reduce.Sample(0.3).fit_resample(rows)
    assert len(np.unique(uniform)) == 300 and abs(uniform.mean() - 500) < 50 and no_labels is None
    sample = reduce.Sample(12, stratify=True)
    kept, kept_labels = sample.fit_resample(rows, labels)
    assert np.unique(kept_labels, return_counts=True)[1].tolist() == [7, 3, 1, 1]
    assert_array_equal(labels[kept.ravel().astype(int)], kept_labels)
    assert sample.weights_.sum() == pytest.approx(1000)
    sample.save(tmp_path / "sample.nearbound")
    assert_array_equal(nearbound.load(tmp_path / "sample.nearbound").rows_, sample.rows_)
    with pytest.raises(ValueError, match="each of the 4 classes"):
        reduce.Sample(3, stratify=True).fit(rows, labels)
    with pytest.raises(ValueError, match="Give it a label for each row"):
        sample.fit(rows)
    with pytest.raises(ValueError, match="n_rows=1001 is more than the data has"):
        reduce.Coreset(1001).fit(rows)


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_a_coreset_keeps_a_small_far_group_and_the_cost(layout):
    rows = falling(3000, 5)
    rows[:6] += 300
    costs = cdist(rows, rows[[10, 20, 30]], "sqeuclidean").min(axis=1)
    for seed in range(5):
        coreset = reduce.Coreset(150, random_state=seed).fit(layout(rows))
        assert len(set(coreset.rows_)) == 150 and coreset.rows_[:6].tolist() == list(range(6))
        assert coreset.weights_ @ costs[coreset.rows_] == pytest.approx(costs.sum(), rel=0.01)
        assert coreset.weights_.sum() == pytest.approx(3000, rel=0.02)
    assert_allclose(reduce.Coreset(1.0).fit(layout(rows)).weights_, np.ones(3000))


def test_tokens_in_lists_and_in_other_collections_hash_alike():
    lists = [["a", "b"], [], ["c" * 40, "é"]] * 3000
    hasher, mixed = reduce.MinHash(8), [*lists[:-1], tuple(lists[-1])]
    assert_array_equal(hasher.fit_transform(lists), hasher.transform(mixed))
    with pytest.raises(TypeError, match="must be a list of sets"):
        hasher.transform([*lists, ["a", None]])


@pytest.mark.parametrize(("count", "dim"), [(5000, 30), (2000, 300)])
def test_faint_axes_of_many_float32_rows_are_float64s(count, dim):
    random = np.random.default_rng(0)
    strong = random.normal(size=(count, 3)) @ random.normal(size=(3, dim))
    rows = (strong + 1e-4 * random.normal(size=(count, dim))).astype(np.float32)
    ours, exact = (reduce.PCA(6).fit(given) for given in (rows, rows.astype(np.float64)))
    assert_allclose(ours.explained_variance_, exact.explained_variance_, rtol=1e-5)
    with pytest.raises(ValueError, match="varies in only 3 directions"):
        reduce.PCA(4, whiten=True).fit(strong.astype(np.float32))


@pytest.mark.parametrize("first_strength", [1, 1e-4])
def test_faint_axes_of_batches_are_float64s(first_strength):
    random = np.random.default_rng(0)
    strong = random.normal(size=(3, 2000, 3)) @ random.normal(size=(3, 300))
    strong[0] *= first_strength
    batches = (strong + 1e-4 * random.normal(size=strong.shape)).astype(np.float32)
    exact, by_turns = reduce.PCA(6).fit(np.vstack(batches).astype(np.float64)), reduce.PCA(6)
    for batch in batches:
        by_turns.partial_fit(batch)
    for ours in (reduce.PCA(6).fit_batches(iter(batches)), by_turns):
        assert_allclose(ours.explained_variance_, exact.explained_variance_, rtol=1e-5)
