"""The commands on files that scipy.sparse.save_npz wrote."""

import numpy as np
import pytest
from scipy import sparse
from sparse_samples import rows, widened

DATA, QUERIES = rows(80, kind="counts"), rows(5, kind="counts", seed=1)


@pytest.fixture
def command(run_line):
    for name, matrix in (("data", DATA), ("queries", QUERIES)):
        sparse.save_npz(f"{name}.npz", matrix.tocoo() if name == "data" else matrix.tocsc())
        sparse.save_npz(f"wide-{name}.npz", widened(matrix, 2**31 - 1))
        np.save(f"{name}.npy", matrix.toarray())

    def command(line, status=0):
        captured = run_line(line, status)
        return captured.err if status else captured.out

    return command


@pytest.mark.parametrize("line", ["similar {} -k 3", "search {} --id 4", "dedup {}"])
def test_sparse_files_give_what_dense_ones_do(command, line):
    expected = command(line.format("data.npy"))
    assert expected.count("\n") > 5
    assert command(line.format("data.npz")) == command(line.format("wide-data.npz")) == expected


def test_either_file_may_be_dense(command):
    expected = command("search data.npy queries.npy")
    for files in ("data.npz queries.npz", "data.npz queries.npy", "data.npy queries.npz"):
        assert command(f"search {files}") == expected


def test_a_saved_index_is_built_changed_and_searched(command):
    answers = []
    for data, queries in (("data.npy", "queries.npy"), ("wide-data.npz", "wide-queries.npz")):
        command(f"build {data} -o index.nearbound --metric euclidean")
        command(f"add index.nearbound {queries}")
        command("remove index.nearbound --id 3")
        answers.append(command(f"search index.nearbound {queries}"))
    assert answers[0] == answers[1]
    assert "sparse float32" in command("info index.nearbound --verify")


def test_the_cleaned_copy_stays_sparse(command):
    command("dedup data.npy --cleaned cleaned.npy")
    command("dedup data.npz --cleaned cleaned.npz")
    np.testing.assert_array_equal(sparse.load_npz("cleaned.npz").toarray(), np.load("cleaned.npy"))
    assert "must end in .npz" in command("dedup data.npz --cleaned other.npy", status=1)


def test_errors_name_the_file_and_the_cause(command):
    sparse.save_npz("nan.npz", sparse.csr_array([[1, 0], [0, 0], [0, np.nan]]))
    np.savez("outside.npz", format="csc", shape=(2, 2), data=[1.0], indices=[9], indptr=[0, 1, 1])
    for line, parts in {
        "similar nan.npz": ("nan.npz", "row 2"),
        "similar outside.npz": ("outside.npz", "not a sparse matrix"),
        "search data.npz wide-queries.npz": ("wide-queries.npz", "dimensions"),
        "similar data.npz --columns 1": ("data.npz", "used whole"),
        "similar data.npz --scale": ("--scale", "dense"),
    }.items():
        message = " ".join(command(line, status=1).split())
        assert all(part in message for part in parts), message
