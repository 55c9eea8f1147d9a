import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist

import nearbound
from nearbound import Index, reduce
from nearbound.files.container import Container

ROWS, QUERIES = np.split(np.random.default_rng(0).normal(size=(320, 24)).astype(np.float32), [300])
FIXTURES = Path(__file__).parent / "version1"


def assert_same(a, b):
    assert_array_equal(a.ids, b.ids)
    assert_array_equal(a.distances, b.distances)


def test_every_call_reduces_its_vectors():
    pca = reduce.PCA(5).fit(ROWS)
    index, plain = Index(ROWS[:200], "euclidean", reduce=pca), Index(pca.transform(ROWS[:200]), "euclidean")
    for target, rows in ((index, ROWS), (plain, pca.transform(ROWS))):
        target.add(rows[200:250])
        target.add(rows[250])
        target.upsert(rows[290:], ids=range(10))
        target.remove([20])
        target.calibrate(rows[:20])
    small = pca.transform(QUERIES)
    assert_same(index.search(QUERIES), plain.search(small))
    assert_same(index.search(QUERIES[3].tolist(), exclude=[1]), plain.search(small[3], exclude=[1]))
    assert_same(index.search(sparse.csr_array(QUERIES)), index.reduced.search(small))
    assert_same(index.within(QUERIES[0], 2.0), plain.within(small[0], 2.0))
    assert_same(index.similar(), plain.similar())
    assert_array_equal(index.get(30).vectors, pca.transform(ROWS)[30])
    assert index.measure_recall(QUERIES) == 1
    assert (index.dim, index.describe()["reduced_dim"]) == (24, 5) and "after PCA" in repr(index)
    with pytest.raises(ValueError, match="queries have 5 dimensions but those that the reducer was fitted on have 24"):
        index.search(small)
    with pytest.raises(ValueError, match="Row 1 of vectors has nan in column 0"):
        index.add([ROWS[0], ROWS[0] * np.nan])
    assert len(index) == 250


def test_the_callers_reducer_is_neither_changed_nor_shared():
    pca = reduce.PCA(5)
    index = Index(ROWS, reduce=pca)
    assert not hasattr(pca, "map_")
    fitted, before = Index(ROWS, reduce=pca.fit(ROWS)), index.search(QUERIES)
    pca.map_.centre[:] = pca.map_.weights[:] = 1
    fitted.reducer.map_.centre[:] = 1
    assert_same(fitted.search(QUERIES), before)


@pytest.mark.parametrize("reducer", [reduce.HyperplaneBits(100), reduce.MinHash(16), reduce.BloomFilter(40)], ids=repr)
def test_bits_and_signatures_search_under_hamming(reducer):
    rows = ROWS.clip(0)
    index = Index(rows, reduce=reducer)
    codes = index.reducer.transform(rows)
    assert index.describe()["metric"] == "hamming"
    assert_allclose(index.search(rows[:9]).distances, np.sort(cdist(codes[:9], codes, "hamming"))[:, :10])
    asked = Index(rows, "jaccard", reduce=reducer).describe()["metric"]
    assert asked == ("jaccard" if isinstance(reducer, reduce.BloomFilter) else "hamming")


def test_sets_of_tokens():
    sets = [{f"w{n}" for n in range(start, start + 20)} for start in range(0, 200, 10)]
    index = pickle.loads(pickle.dumps(Index(sets, reduce=reduce.MinHash())))
    assert index.search(sorted(sets[7])[1:], k=1).ids.tolist() == [7]
    assert index.search(sets[2:4], k=1).ids.tolist() == [[2], [3]]


def test_sparse_outputs_stay_sparse():
    index = Index([["a", "b"], ["b", "c"], ["d"]], reduce=reduce.HashingTrick(2**24))
    index.add({"d": 2, "e": 1})
    assert index.search(["d", "e"], k=2).ids.tolist() == [3, 2] and index.nbytes < 2**20


def test_saving_and_searching_without_scikit_learn(tmp_path, python):
    index = Index(reduce=reduce.PCA(5).fit(ROWS))
    index.add(ROWS, metadata={"n": range(300)})
    index.save(path := tmp_path / "small.nearbound")
    assert Container.open(path).manifest["kind"] != "Index"  # a release without reducers must refuse it
    for other in (nearbound.load(path, verify=True), copy.deepcopy(index)):
        assert_same(other.search(QUERIES), index.search(QUERIES))
        assert_array_equal(other.reducer.components_, index.reducer.components_)
    script = f"import nearbound, sys; print(nearbound.load('{path.name}').search({ROWS[7].tolist()}, 1).ids[0])"
    assert python(script + "; assert 'sklearn' not in sys.modules").stdout.split() == ["7"]
    data = bytearray(path.read_bytes())
    data[data.index(index.reducer.map_.weights.tobytes())] ^= 1
    path.with_name("damaged.nearbound").write_bytes(data)
    with pytest.raises(ValueError, match="damaged"):
        nearbound.load(path.with_name("damaged.nearbound"))


def test_what_an_index_refuses():
    with pytest.raises(ValueError, match="not fitted"):
        Index(reduce=reduce.PCA(2))
    with pytest.raises(TypeError, match="fewer rows"):
        Index(ROWS, reduce=reduce.Sample())
    with pytest.raises(TypeError, match="such as PCA"):
        Index(ROWS, reduce="pca")


def test_files_of_the_first_format_still_open():
    answers = json.loads((FIXTURES / "answers.json").read_text("utf-8"))
    rows = np.array(answers.pop("rows"))
    assert nearbound.load(FIXTURES / "index.nearbound").search(rows, 3).ids.tolist() == answers.pop("index")
    for name, wanted in answers.items():
        found = nearbound.load(FIXTURES / f"{name}.nearbound").transform([["a", "급식"]] if name == "tokens" else rows)
        found = found.toarray() if sparse.issparse(found) else found
        assert_allclose(found, wanted, rtol=1e-11 if found.dtype.kind == "u" else 1e-5, atol=1e-6, err_msg=name)
