"""Containers and element types that are taken, and input that is refused."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from oracle import METRICS, Truth, assert_identical, options
from samples import sample

import nearbound

ROWS, QUERIES = sample("noise", 120, 5, queries=4)


def columns(x):
    return {f"c{n}": column for n, column in enumerate(x.T.copy())}


def tensor(x):
    return pytest.importorskip("torch").tensor(x)


def misaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


CONTAINERS = {
    "lists": lambda x: x.tolist(),
    "tuple of arrays": tuple,
    "strided": lambda x: np.repeat(x, 2, axis=0)[::2],
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "fortran": np.asfortranarray,
    "read-only and misaligned": misaligned,
    "big-endian": lambda x: x.astype(">f4"),
    "long double": lambda x: x.astype(np.longdouble),
    "objects": lambda x: x.astype(object),
    "matrix": lambda x: x.view(np.matrix),
    "masked": np.ma.array,
    "pandas": pd.DataFrame,
    "pandas nullable": lambda x: pd.DataFrame(x.astype(float)).astype("Float64"),
    "pandas arrow": lambda x: pa.table(columns(x)).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas series of arrays": lambda x: pd.Series(list(x), index=range(9, 9 + len(x))),
    "pandas column of lists": lambda x: pd.DataFrame({"v": x.tolist()}),
    "pandas arrow lists": lambda x: pd.Series(x.tolist(), dtype=pd.ArrowDtype(pa.list_(pa.float32()))),
    "polars": lambda x: pl.DataFrame(columns(x)),
    "polars array": lambda x: pl.Series(x),
    "polars list": lambda x: pl.DataFrame({"v": x.tolist()}),
    "arrow table": lambda x: pa.table(columns(x)),
    "arrow batch": lambda x: pa.record_batch(columns(x)),
    "arrow slice": lambda x: pa.array([[0.0], *x.tolist()])[1:],
    "arrow chunks": lambda x: pa.chunked_array([x[:2].tolist(), x[2:].tolist()], pa.list_(pa.float32(), 5)),
    "arrow tensor": lambda x: pa.FixedShapeTensorArray.from_numpy_ndarray(x),
    "torch": lambda x: tensor(x).requires_grad_(),
    "torch transposed": lambda x: tensor(x.T.copy()).T,
    "torch rows": lambda x: list(tensor(x)),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_containers(container):
    rows, queries = CONTAINERS[container](ROWS), CONTAINERS[container](QUERIES)
    expected = nearbound.search(QUERIES, ROWS)
    assert_identical(nearbound.search(queries, rows), expected)
    assert_identical(nearbound.Index(rows, method="scan").search(queries), expected)
    assert_identical(nearbound.pairwise(queries, rows), nearbound.pairwise(QUERIES, ROWS))


@pytest.mark.parametrize("container", [list, pd.Series, pl.Series, pa.array, tensor, misaligned, np.ma.array])
def test_containers_of_one_vector(container):
    index = nearbound.Index(ROWS)
    for _ in range(2):
        assert_identical(index.search(container(QUERIES[0])), nearbound.search(QUERIES[0], ROWS))


def test_bfloat16_tensors():
    rows = tensor(ROWS).bfloat16()
    assert_identical(nearbound.search(QUERIES, rows), nearbound.search(QUERIES, rows.float().numpy()))


def test_an_index_copies_a_mapped_file_and_never_writes_it(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    mapped, expected = np.load(tmp_path / "rows.npy", mmap_mode="r+"), nearbound.search(QUERIES, ROWS)
    index = nearbound.Index(mapped, method="scan")
    assert_identical(nearbound.search(QUERIES, mapped), expected)
    assert (mapped == ROWS).all()
    mapped[:] = 0
    assert_identical(index.search(QUERIES), expected)


def full_range(dtype, count):
    random = np.random.default_rng(0)
    if np.dtype(dtype).kind in "iu":
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (count, 21), dtype, endpoint=True)
    return random.random((count, 21)) < 0.4 if dtype == "bool" else random.normal(0, 99, (count, 21)).astype(dtype)


STORED_TYPES = ["uint8", "int8", "float16", "float32", "float64"]


@pytest.mark.parametrize("metric", ["euclidean", "hamming"])
@pytest.mark.parametrize("dtype", [*STORED_TYPES, "bool", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_element_types(dtype, metric):
    rows = full_range(dtype, 300)
    too_long = metric == "euclidean" and "int64" in dtype  # an index rounds these only when told to
    index = nearbound.Index(rows, metric, method="scan", dtype="float64" if too_long else None)
    for queries in (rows[:5], rows[:5].astype(np.float64))[: 1 if rows.itemsize == 8 else 2]:
        Truth(queries, rows, metric).check_nearest(index.search(queries), 10)
        assert_identical(nearbound.search(queries, rows, metric=metric), index.search(queries))


@pytest.mark.parametrize("dtype", STORED_TYPES)
@pytest.mark.parametrize("metric", ["cosine", "manhattan"])
def test_values_are_kept_exactly_in_the_narrowest_type(dtype, metric):
    rows = full_range(dtype, 300).astype(np.float64)
    index = nearbound.Index(rows, metric, method="scan")
    assert index.describe()["stored_as"] == [dtype]
    Truth(rows[:5] + 0.1, rows, metric).check_nearest(index.search(rows[:5] + 0.1), 10)
    rows[-1, -1] = 0.1
    assert (nearbound.Index(rows).get(range(300)).vectors == rows).all()


@pytest.mark.parametrize("dtype", STORED_TYPES)
def test_dtype_rounds_the_rows_but_not_the_queries(dtype):
    rows = abs(ROWS.astype(np.float64)) * 20.1
    rounded = rows.astype(dtype) if "float" in dtype else np.rint(rows)
    Truth(rows, rounded, "euclidean").check_nearest(nearbound.Index(rows, "euclidean", dtype=dtype).search(rows), 10)


def test_hamming_tells_apart_signatures_that_float64_would_merge():
    rows = 2**62 + np.random.default_rng(0).integers(0, 3, (300, 9))
    index = nearbound.Index(rows, "hamming")
    Truth(rows[:9], rows, "hamming").check_nearest(index.search(rows[:9]), 10)
    assert index.search(rows[7].tolist(), 1).distances == 0


def test_hamming_takes_unsigned_signatures_as_lists():
    assert nearbound.distance([2**64 - 1, 4], [2**64 - 2, 4], "hamming") == 0.5


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_named(value, metric):
    good = sample("noise", 1000, 5)[0]
    index, named = nearbound.Index(good, **options(metric)), options(metric)
    index.search(good[0])
    for dtype in (np.float32, np.float64):
        bad = good.astype(dtype)
        bad[731, 3] = bad[900, 0] = value
        for call, *arguments in (
            (nearbound.search, good[0], bad),
            (nearbound.search, 0 * good[0], bad),
            (nearbound.search, bad, good),
            (nearbound.pairwise, bad),
            (nearbound.distance, good, bad),
            (nearbound.Index, bad),
        ):
            with pytest.raises(ValueError, match=r"Row 731 .* column 3"):
                call(*arguments, **named)
        for call in (index.search, index.add, lambda queries: index.within(queries, 1)):
            with pytest.raises(ValueError, match=r"Row 731 .* column 3"):
                call(bad)
        with pytest.raises(ValueError, match=r"Row 0 .* column 3"):
            index.search(bad[731])
    assert len(index) == 1000


WIDE = np.broadcast_to(np.float32(1), (40_000, 1))
REFUSED = {
    "queries have 4 dimensions but the stored vectors have 5": lambda: nearbound.search(ROWS[:, :4], ROWS),
    "queries have 1 dimensions but the stored vectors have 5": lambda: nearbound.Index(ROWS).search(np.ones(1)),
    "in a have 2 dimensions but those in b have 5": lambda: nearbound.pairwise([[1, 2]], ROWS),
    "a has 4 rows and b has 120": lambda: nearbound.distance(QUERIES, ROWS),
    "Row 2 of vectors has 1 values, but row 0 has 2": lambda: nearbound.Index([[1, 2], [3, 4], [5]]),
    "Row 1 of vectors has 0 values": lambda: nearbound.Index(pa.array([[1, 2], None])),
    "Row 1 of vectors has nan in column 0": lambda: nearbound.Index([[1, 2], [None, 4]]),
    "Row 1 of vectors has nan in column 1": lambda: nearbound.Index(pl.DataFrame({"a": [1, 2], "b": [1, None]})),
    "Row 0 of vectors has nan in column 1": lambda: nearbound.Index(np.ma.array([[1, 2]], mask=[[0, 1]])),
    "Row 0 of vectors has nan in column 0": lambda: nearbound.Index(pd.DataFrame([[None], [1]], dtype="Int64")),
    "Column 'name' of vectors must hold": lambda: nearbound.Index(pd.DataFrame({"x": [1], "name": ["a"]})),
    "Column 'v' of vectors holds whole vectors": lambda: nearbound.Index(pa.table({"id": [1], "v": [[1.0]]})),
    "not text": lambda: nearbound.search(["1", "2"], [[1, 2]]),
    "not complex": lambda: nearbound.Index(ROWS * 1j),
    "needs dense vectors": lambda: nearbound.Index(scipy.sparse.eye(3).tocsr(), method="graph"),
    r"not shape \(2, 2, 2\)": lambda: nearbound.Index(ROWS).search(np.ones((2, 2, 2))),
    r"Use \[vector\]": lambda: nearbound.Index([1, 2, 3]),
    r"dimensions, but the shape is \(3, 0\)": lambda: nearbound.Index(np.ones((3, 0))),
    "from 1 to 65,536 dimensions": lambda: nearbound.Index(np.ones((1, 65_537))),
    "has 3,000,000,000 rows": lambda: nearbound.Index(np.broadcast_to(1.0, (3 * 10**9, 1))),
    "40,000 x 40,000 matrix is past the limit": lambda: nearbound.pairwise(WIDE),
    "would hold 1,600,000,000 neighbours": lambda: nearbound.search(WIDE, WIDE, 10**6),
    "would hold 1,200,000,000 neighbours": lambda: nearbound.Index(WIDE, method="plain").similar(k=30_000),
    "at most 1e\\+60": lambda: nearbound.search([1], [[1e61]]),
    "at least 1e-60": lambda: nearbound.search([1], [[1e-200]]),
    "Row 1 .* does not fit dtype=float32": lambda: nearbound.Index([[1], [1e39]], dtype="float32"),
    "Row 0 .* does not fit dtype=uint8": lambda: nearbound.Index([[-1]], dtype="uint8"),
    "only 0 and 1": lambda: nearbound.search([2], [[True]], metric="hamming"),
    "Unknown metric 'l3'. Choose one of: cosine": lambda: nearbound.Index(ROWS, "l3"),
    "Unknown method 'hnsw'. Choose one of: auto": lambda: nearbound.Index(ROWS, method="hnsw"),
    "Unknown dtype 'int3'. Choose one of: uint8": lambda: nearbound.Index(ROWS, dtype="int3"),
    "p applies only": lambda: nearbound.pairwise(ROWS, p=3),
    "p must be .* not 0": lambda: nearbound.pairwise(ROWS, metric="minkowski", p=0),
    "p must be .* not nan": lambda: nearbound.pairwise(ROWS, metric="minkowski", p=np.nan),
    "k must be at least 1": lambda: nearbound.Index(ROWS).search(QUERIES, 0),
    "k must be a whole number, not 2.5": lambda: nearbound.search(QUERIES, ROWS, 2.5),
    "k must be a whole number, not True": lambda: nearbound.Index(ROWS).search(QUERIES, True),
    "radius must be a number": lambda: nearbound.Index(ROWS).within(QUERIES, np.nan),
    "threads must be .* not 0": lambda: nearbound.Index(ROWS).search(QUERIES[0], threads=0),
    "threads must be .* not 1.5": lambda: nearbound.search(QUERIES, ROWS, threads=1.5),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_say_why(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSED[message]()


def test_within_refuses_an_answer_past_the_limit(monkeypatch):
    monkeypatch.setattr("nearbound.methods.small._MOST_TERMS", 0)  # a small job is always within the real limit
    monkeypatch.setattr("nearbound.methods.batches.MAX_RESULTS", 400)
    with pytest.raises(ValueError, match="480 neighbours"):
        nearbound.Index(ROWS).within(QUERIES, 2)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_the_widest_vectors_allowed(metric):
    rows = np.random.default_rng(0).choice(np.int8([-128, 127]), (40, 65_536))
    Truth(rows[:2], rows, metric).check_nearest(nearbound.Index(rows, metric, method="scan").search(rows[:2], 3), 3)


@pytest.mark.parametrize("given", [np.float32, np.float64])
@pytest.mark.parametrize("last", [0, 1 + 2**-11, 2**-25, 3 * 2**-25, 2**-14 + 2**-25, 65536, 1e-40])
def test_many_halves_are_narrowed_only_if_every_one_fits(given, last):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    rows = np.resize(halves[np.isfinite(halves)], (701, 101)).astype(given)
    rows[-1, -1] = np.float32(last)
    index = nearbound.Index(rows, "euclidean", method="plain")
    assert index.get(index.ids).vectors.tobytes() == rows.tobytes()
    assert index._state.segments[0].values.array.dtype == (np.float32 if last else np.float16)
