"""What every transformer promises."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import check_estimator

import nearbound
from nearbound import reduce

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
TRANSFORMERS = [
    reduce.Prefix(2),
    reduce.PCA(2),
    reduce.TruncatedSVD(2, normalize=True),
    reduce.NMF(2, max_iter=20),
    reduce.LDA(2, max_iter=1),
    reduce.GaussianRandomProjection(2),
    reduce.SignRandomProjection(2),
    reduce.SparseRandomProjection(2, density=0.09),
    reduce.SelectByModel(2, model="linear"),
    reduce.SelectByTarget(2),
    reduce.Clusters(2),
    reduce.Clusters(2, output="one_hot"),
    reduce.Classes(),
    reduce.Classes(output="one_hot"),
    reduce.HiddenLayer(2, max_iter=5),
    reduce.HyperplaneBits(70, center=True),
    reduce.MinHash(5),
    reduce.HashingTrick(2),
    reduce.BloomFilter(70),
]
each = pytest.mark.parametrize("reducer", TRANSFORMERS, ids=repr)
RANDOM = np.random.default_rng(0)
ROWS = (RANDOM.random((150, 37)) * (RANDOM.random((150, 37)) < 0.4)).astype(np.float32)
LABELS = np.array(["low", "mid", "high"])[ROWS[:, :3].argmax(axis=1)]


def dense(rows):
    return rows.toarray() if sparse.issparse(rows) else rows


def test_every_transformer_is_listed():
    public = [getattr(reduce, name) for name in reduce.__all__ if name != "Transformer"]
    assert {type(reducer) for reducer in TRANSFORMERS} == {
        kind for kind in public if isinstance(kind, type) and issubclass(kind, reduce.Transformer)
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("reducer", [*TRANSFORMERS, reduce.Sample(0.5), reduce.Coreset(0.5)], ids=repr)
def test_scikit_learns_checks(reducer):
    results = check_estimator(reducer, on_fail=None)
    assert {r["check_name"]: repr(r["exception"])[:300] for r in results if r["status"] == "failed"} == {}


@each
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_a_row_always_gives_the_same_bits(reducer, layout, tmp_path):
    fitted = clone(reducer)
    whole = dense(fitted.fit_transform(layout(ROWS), LABELS))
    assert len(np.unique(whole, axis=0)) > 1
    fitted.save(tmp_path / "reducer.nearbound")
    loaded = nearbound.load(tmp_path / "reducer.nearbound")
    assert type(loaded) is type(fitted) and loaded.get_params() == fitted.get_params()
    refitted = clone(reducer).set_params(threads=1).fit(layout(ROWS), LABELS)
    for other in (fitted, loaded, refitted, pickle.loads(pickle.dumps(fitted)), copy.deepcopy(loaded)):
        assert_array_equal(dense(other.transform(layout(ROWS))), whole, strict=True)
    for size in (1, 7, 49):
        parts = [dense(fitted.transform(layout(ROWS[start : start + size]))) for start in range(0, 98, size)]
        assert_array_equal(np.vstack(parts), whole[:98])
    for form in (ROWS, np.asfortranarray(ROWS), ROWS.astype(np.float64), ROWS.tolist(), sparse.coo_matrix(ROWS)):
        assert_array_equal(dense(fitted.transform(form)), whole)


def test_another_process_gives_the_same_bits(python, tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    for number, reducer in enumerate(TRANSFORMERS):
        clone(reducer).fit(ROWS, LABELS).save(tmp_path / f"{number}.nearbound")
    python(
        f"""
        import numpy as np, nearbound
        found = [nearbound.load(f"{{n}}.nearbound").transform(np.load("rows.npy")) for n in range({len(TRANSFORMERS)})]
        np.savez("outputs.npz", *found)
        """,
        PYTHONHASHSEED=7,
    )
    with np.load(tmp_path / "outputs.npz") as outputs:
        for number, output in enumerate(outputs.values()):
            assert_array_equal(nearbound.load(tmp_path / f"{number}.nearbound").transform(ROWS), output)


@each
def test_bad_input_is_named(reducer, tmp_path):
    with pytest.raises(NotFittedError):
        clone(reducer).save(tmp_path / "nothing.nearbound")
    assert not list(tmp_path.iterdir())
    fitted, spoiled = clone(reducer).fit(ROWS, LABELS), ROWS.copy()
    before, spoiled[131, 36] = fitted.transform(ROWS), np.inf
    for layout in (np.asarray, sparse.csr_array):
        for call in (fitted.transform, lambda rows: fitted.fit(rows[:, 1:], LABELS)):
            with pytest.raises(ValueError, match=r"Row 131 of X has inf in column 3[56]"):
                call(layout(spoiled))
    with pytest.raises(ValueError, match=r"X has 36 features, but \w+ is expecting 37"):
        fitted.transform(ROWS[:, 1:])
    assert_array_equal(fitted.transform(ROWS), before)  # the failed fits changed nothing


@each
def test_too_many_components_or_too_few(reducer):
    if "n_components" not in reducer.get_params():
        return
    with pytest.raises(ValueError, match="n_components must be at least 1"):
        clone(reducer).set_params(n_components=0).fit(ROWS, LABELS)
    if not isinstance(reducer, reduce.HyperplaneBits | reduce.MinHash | reduce.BloomFilter):
        with pytest.raises(ValueError, match="n_components=151 is more than the data has"):
            clone(reducer).set_params(n_components=151).fit(ROWS, LABELS)


@pytest.mark.parametrize("reducer", [r for r in TRANSFORMERS if r._needs_labels], ids=repr)
def test_missing_labels(reducer):
    with pytest.raises(ValueError, match="Give it a label for each row"):
        reducer.fit(ROWS)
    with pytest.raises(ValueError, match=r"150 rows.*shape is \(149,\)"):
        reducer.fit(ROWS, LABELS[1:])
    for gap in (None, np.nan, pd.NA):
        with pytest.raises(ValueError, match="label of row 9 is missing"):
            reducer.fit(ROWS, [*LABELS[:9], gap, *LABELS[10:]])
    with pytest.raises(ValueError, match="one class"):
        reducer.fit(ROWS, np.ones(150))
    with pytest.raises(ValueError, match="constant"):
        reducer.fit(np.full((150, 5), 0.1), LABELS)


def test_a_sparse_matrix_that_lies_about_its_shape():
    fitted = reduce.GaussianRandomProjection(2).fit(sparse.csr_array(ROWS))
    for column in (-1, 37):
        with pytest.raises(ValueError, match="not well formed"):
            fitted.transform(sparse.csr_array(([1.0], [column], [0, 1]), (1, 37)))


def test_data_frames_keep_their_names(tmp_path):
    frame = pd.DataFrame(ROWS[:, :4], columns=["a", "b", "급식", "d"])
    reduce.SelectByTarget(3).fit(frame, LABELS).save(tmp_path / "chosen.nearbound")
    loaded = nearbound.load(tmp_path / "chosen.nearbound").set_output(transform="pandas")
    pd.testing.assert_frame_equal(loaded.transform(frame), frame.iloc[:, :3])
    with pytest.raises(ValueError, match="same order"):
        loaded.transform(frame.iloc[:, ::-1])
    assert list(reduce.PCA(2).set_output(transform="pandas").fit_transform(frame)) == ["pca0", "pca1"]
