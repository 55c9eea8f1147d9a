"""A sparse index does all that a dense one does. Small whole numbers make their answers agree to the bit."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from oracle import assert_identical
from scipy import sparse
from sparse_samples import rows

import nearbound
from nearbound.stores.sparse import SparseVector

ROWS, QUERIES = rows(600, kind="counts"), rows(20, kind="counts", seed=1)


def assert_agree(mine, dense):
    ids = dense.ids
    assert mine.ids.tolist() == ids.tolist()
    for options in (
        {},
        {"where": {"group": 1}},
        {"where": [("group", "!=", 1)]},
        {"only": ids[::40]},
        {"only": ids[::2], "exclude": ids[:50]},
        {"exclude": ids[:9]},
    ):
        expected = dense.search(QUERIES.toarray(), 7, **options)
        assert_identical(mine.search(QUERIES, 7, **options), expected)
        for n in range(3):
            assert_identical(mine.search(QUERIES[[n]], 7, **options), (part[[n]] for part in expected))
        assert_identical(mine.similar(ids[::-9], 3, **options), dense.similar(ids[::-9], 3, **options))
    for pair in zip(mine.within(QUERIES, 0.9), dense.within(QUERIES.toarray(), 0.9), strict=True):
        assert_identical(*pair)
    got, expected = mine.get(ids[::-7]), dense.get(ids[::-7])
    np.testing.assert_array_equal(got.vectors.toarray(), expected.vectors, strict=True)
    assert got.metadata == expected.metadata


@pytest.mark.parametrize("metric", ["cosine", "euclidean", "jaccard", "chebyshev"])
def test_changes_filters_and_files_agree_with_a_dense_index(metric, tmp_path):
    mine, dense = nearbound.Index(metric=metric), nearbound.Index(metric=metric, method="plain")

    def store(verb, part, first):
        numbers = np.arange(part.shape[0]) + first
        for index, vectors in ((mine, part), (dense, part.toarray())):
            getattr(index, verb)(vectors, [f"row {n}" for n in numbers], {"group": numbers % 10})

    store("add", ROWS[:500], 0)
    assert_agree(mine, dense)
    store("add", ROWS[500:505], 500)
    store("upsert", ROWS[590:592], 3)
    assert mine.remove(["row 7"]) == dense.remove(["row 7"])
    assert_agree(mine, dense)
    store("add", ROWS[505:506], 505)
    mine.save(tmp_path / "index.nearbound")
    assert_agree(nearbound.load(tmp_path / "index.nearbound", verify=True), dense)
    assert mine.remove(where={"group": 4}) == dense.remove(where={"group": 4})
    assert_agree(pickle.loads(pickle.dumps(mine)), dense)
    mine.remove(mine.ids)
    assert mine.search(QUERIES).ids.shape == (20, 0) and mine.get([]).vectors.shape == (0, 300)


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
def test_every_format_is_read(layout, kind):
    index = nearbound.Index(getattr(sparse, f"{layout}_{kind}")(ROWS[:40]))
    assert (index.get(index.ids).vectors != ROWS[:40]).nnz == 0


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32, np.longdouble])
def test_every_type_is_read(dtype):
    assert nearbound.distance(ROWS.astype(dtype), ROWS.toarray().astype(dtype), "euclidean").max() == 0


def test_unsorted_and_repeated_columns_and_stored_zeros_leave_the_input_alone():
    parts = np.array([5.0, 1, 2, 0, 4, -4]), np.array([3, 0, 3, 1, 2, 2]), np.array([0, 4, 6])
    messy = sparse.csr_array(tuple(part.copy() for part in parts), shape=(2, 4))
    messy.has_canonical_format = True  # as after the user has written to its arrays
    index = nearbound.Index(messy, "jaccard")
    assert index.get([0, 1]).vectors.toarray().tolist() == [[1, 0, 0, 1], [0, 0, 0, 0]]
    assert nearbound.distance(messy, [1, 0, 0, 7], "manhattan").tolist() == [0, 8]
    assert_identical((messy.data, messy.indices, messy.indptr), parts)


def test_the_index_keeps_its_own_copy():
    matrix = ROWS.astype(np.float32)
    index = nearbound.Index(matrix)
    matrix.data[:], matrix.indices[:] = 9, 0
    index.get(index.ids).vectors.data[:] = 9
    assert (index.get(index.ids).vectors != ROWS).nnz == 0


def test_one_vector_gives_one_line():
    index, vector = nearbound.Index(ROWS, "dot"), np.zeros(300)
    vector[[0, 7, 21]] = 2, -1, 3
    expected = index.search(vector)
    forms = sparse.coo_array(vector), SparseVector([21, 0, 7, 0, 5], [3, 1, -1, 1, 0], 300)
    for form in forms:
        assert_identical(index.search(form), expected)
        assert_identical(nearbound.search(form, ROWS, metric="dot"), expected)
        assert nearbound.distance(form, form, "dot") == -14
    assert index.add(forms[0], metadata={"tag": "new"}).tolist() == [600]


def test_the_first_rows_decide_the_form():
    mine, dense = nearbound.Index(ROWS[:5]), nearbound.Index(ROWS[:5].toarray())
    mine.add(ROWS[5:9].toarray() / 3)
    dense.add(ROWS[5:9] / 3)
    np.testing.assert_allclose(mine.get(mine.ids).vectors.toarray(), dense.get(dense.ids).vectors, rtol=1e-15)


def test_dtype_rounds_and_drops_what_becomes_zero():
    vectors = nearbound.Index(sparse.csr_array([[0.2, 1.7, 0]]), dtype="uint8").get(0).vectors
    assert (vectors.nnz, vectors.dtype, vectors.toarray().tolist()) == (1, np.uint8, [[0, 2, 0]])


def test_a_lower_recall_stays_exact():
    index = nearbound.Index(ROWS, recall=0.5)
    index.calibrate(QUERIES)
    assert index.measure_recall(QUERIES) == 1
    assert_identical(index.search(QUERIES), nearbound.search(QUERIES, ROWS))


def test_nothing_at_all():
    none, blank = sparse.csr_array((0, 5)), sparse.csr_array((70, 5))
    assert nearbound.search(blank, blank, 2).ids.tolist() == [[0, 1]] * 70
    assert nearbound.search(blank, none).ids.shape == nearbound.pairwise(blank, none).shape == (70, 0)
    assert nearbound.search(none, blank).ids.shape == (0, 10) and nearbound.pairwise(none, blank).shape == (0, 70)
    assert nearbound.distance(none, none).shape == (0,) and nearbound.Index().search(blank).ids.shape == (70, 0)
    assert len(nearbound.Index(none)) == 0


def having(value, dtype=float):
    return sparse.csr_array((np.array([1, value], dtype), ([0, 731], [0, 4])), shape=(1000, 9))


def spoiled(**arrays):
    matrix = sparse.csr_array(np.eye(3))
    vars(matrix).update({name: np.array(values) for name, values in arrays.items()})
    return matrix


def asked_twice(query):
    index = nearbound.Index(ROWS)
    index.search(QUERIES[[0]])
    index.search(query)


REFUSED = {
    "Row 731 of vectors has nan in column 4": lambda: nearbound.Index(having(np.nan)),
    "Row 731 of queries has -inf in column 4": lambda: nearbound.search(having(-np.inf, "f4"), np.ones((2, 9))),
    "Row 731 of b has 1e-70 in column 4": lambda: nearbound.pairwise(having(1), having(1e-70)),
    "Row 731 of vectors has 300.0 in column 4, which does not fit": lambda: nearbound.Index(having(300), dtype="uint8"),
    "integers from 2..53": lambda: nearbound.Index(having(2**60 + 1, int), "hamming"),
    "Row 731 of queries has 2.0 in column 4, but": lambda: nearbound.Index([[True] * 9], "hamming").search(having(2)),
    "not complex": lambda: nearbound.Index(having(1j, complex)),
    "queries have 9 dimensions but the stored vectors have 300": lambda: nearbound.Index(ROWS).search(having(1)),
    "new vectors have 9 dimensions": lambda: nearbound.Index(np.eye(3)).add(having(1)),
    "from 1 to 2,147,483,647 dimensions": lambda: nearbound.Index(sparse.csr_array((1, 2**31))),
    r"Use \[vector\]": lambda: nearbound.Index(sparse.coo_array(np.ones(3))),
    "column 7, but only 3": lambda: nearbound.Index(spoiled(indices=[0, 7, 2])),
    "indptr does not fit": lambda: nearbound.Index(spoiled(indptr=[0, 9, 2, 3])),
    "needs dense vectors": lambda: nearbound.Index(ROWS, recall=0.9, method="partitions"),
    "Row 0 of queries has nan in column 2": lambda: asked_twice(SparseVector([2], [np.nan], 300)),
    "column 300, but only 300": lambda: asked_twice(SparseVector([300], [1], 300)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_named(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSED[message]()


def test_damage_to_any_array_is_found_on_loading(tmp_path):
    nearbound.Index(ROWS).save(path := tmp_path / "index.nearbound")
    intact = path.read_bytes()
    for array in (ROWS.indptr.astype(np.int64), ROWS.indices.astype(np.int32), ROWS.data.astype(np.float32)):
        place = intact.index(array.tobytes()) + 43
        path.write_bytes(intact[:place] + bytes([intact[place] ^ 64]) + intact[place + 1 :])
        with pytest.raises(ValueError, match="is damaged"):
            nearbound.load(path)


def test_a_file_of_the_first_release_opens():
    """It holds [[3, 0, 4], [0, 0.1, 0], [-3, 0, 0]] in columns 0, 5 and 999,999, under Euclidean distance."""
    index = nearbound.load(Path(__file__).parent / "version1" / "sparse.nearbound", verify=True)
    ids, distances = index.search(SparseVector([999_999], [4], 10**6), 3)
    assert ids.tolist() == ["a", "b", "c"] and distances.tolist() == pytest.approx([3, 16.01**0.5, 5])


def test_dense_searches_and_saved_sparse_ones_need_no_scipy_matrix(python):
    python(f"""
        import sys, nearbound
        from nearbound.stores.sparse import SparseVector
        index = nearbound.load({str(Path(__file__).parent / "version1" / "sparse.nearbound")!r})
        assert index.search(SparseVector([5], [1], 10**6), 1).ids.tolist() == ["b"]
        nearbound.Index([[1.0, 2.0]]).search([1.0, 0.0])
        assert "scipy.sparse" not in sys.modules
    """)
