"""Each format, as its own library writes it, gives back its values in their own type."""

import datetime
from decimal import Decimal

import h5py
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nearbound.files.choice import Choice
from nearbound.files.formats import READERS
from nearbound.files.source import Source
from nearbound.files.vectors import read_vectors

VALUES = np.array([[0.1, 2], [3, 4], [5, 6]], np.float32)


def read(path, choice=None, like=None, **options):
    return read_vectors(Source(path, **options), choice or Choice(), like and like.template)


def check(vectors, values=VALUES, ids=None):
    np.testing.assert_array_equal(vectors.values, values, strict=True)
    assert (None if vectors.ids is None else vectors.ids.to_pylist()) == ids


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "u1", "i8", "?"])
def test_npy_is_mapped(tmp_path, dtype):
    np.save(tmp_path / "벡터 1.npy", VALUES.astype(dtype))
    vectors = read(tmp_path / "벡터 1.npy")
    check(vectors, VALUES.astype(dtype))
    assert isinstance(vectors.values, np.memmap)


def test_array_columns_go_by_number_in_data_and_queries(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[7, 1, 2], [8, 3, 4]]))
    np.save(tmp_path / "q.npy", np.array([5, 6]))
    data = read(tmp_path / "a.npy", Choice(id_column="1"))
    check(data, np.array([[1, 2], [3, 4]]), [7, 8])
    check(read(tmp_path / "a.npy", like=data), data.values, [7, 8])
    check(read(tmp_path / "q.npy", like=data), np.array([[5, 6]]))


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([[1, 2], [np.inf, 4]]), "row 1 .* holds inf"),
        (np.zeros((2, 3, 4)), r"shape \(2, 3, 4\)"),
        (np.zeros((0, 3)), r"shape \(0, 3\)"),
        (np.zeros((2, 2), complex), "complex128"),
        (np.array([[{}]]), "not a whole .npy file of numbers"),
    ],
)
def test_bad_arrays(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "a.npy")


def test_npz(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, anything=VALUES, ids=["a", "b", "c"])
    check(read(path), ids=["a", "b", "c"])
    np.savez(path, one=VALUES + 1, two=VALUES)
    check(read(path, dataset="two"))
    with pytest.raises(ValueError, match="--dataset: one, two"):
        read(path)


@pytest.mark.parametrize(("suffix", "dtype"), [(".fvecs", "<f4"), (".bvecs", "u1"), (".ivecs", "<i4")])
def test_vecs(tmp_path, suffix, dtype):
    path, values = tmp_path / f"a{suffix}", VALUES.astype(dtype)
    data = b"".join(b"\2\0\0\0" + row.tobytes() for row in values)
    path.write_bytes(data)
    check(read(path), values)
    (cut := path.with_stem("cut")).write_bytes(data[:-1])
    with pytest.raises(ValueError, match="middle of row 2"):
        read(cut)


def test_ann_benchmarks_hdf5(tmp_path):
    with h5py.File(path := tmp_path / "a.hdf5", "w") as file:
        file.update(train=VALUES, test=VALUES[:1], neighbors=[[0, 1, 2]], distances=[[0.0, 1, 2]])
    check(data := read(path))
    check(read(path, like=data, queries=True), VALUES[:1])


@pytest.mark.parametrize("writer", ["write_parquet", "write_ipc", "write_ipc_stream"])
@pytest.mark.parametrize("kind", [pl.List(pl.Float32), pl.Array(pl.Float32, 2)])
def test_a_list_column_is_the_vector(tmp_path, writer, kind):
    path = tmp_path / ("a.parquet" if writer == "write_parquet" else "a.arrow")
    columns = {"doc": ["007", "8", "9"], "year": [1, 5, 5], "v": pl.Series(VALUES.tolist(), dtype=kind)}
    getattr(pl.DataFrame(columns), writer)(path)
    check(read(path), ids=["007", "8", "9"])


@pytest.mark.parametrize("index", [pd.Index([9, 4, 7]), pd.Index([9, 4, 7], name="shop"), pd.RangeIndex(5, 8)])
def test_a_pandas_index_names_the_rows(tmp_path, index):
    pd.DataFrame(VALUES, index, ["a", "b"]).to_parquet(tmp_path / "a.parquet")
    check(read(tmp_path / "a.parquet"), ids=list(index))


def test_typed_columns(tmp_path):
    columns = {
        "name": pa.array(["a", "b"]).dictionary_encode(),
        "zip": ["02134", "02134"],
        "day": [datetime.date(2024, 1, 1)] * 2,
        "tags": [[1], [2, 3]],
        "price": [Decimal("0.10"), Decimal("2.35")],
        "new": [True, False],
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    check(read(tmp_path / "a.parquet"), np.array([[0.1, 1], [2.35, 0]]), ["a", "b"])


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ('{"id": "2024-01-01", "v": [0.1, 2]}\n\n{"v": [3, 4], "id": "2024-01-02"}', ["2024-01-01", "2024-01-02"]),
        ('\ufeff{"id": 5, "a": 0.1, "b": 2}\r\n{"b": 4, "a": 3, "id": 6}\r\n', [5, 6]),
        ('{"id": "5", "a": "0.1", "b": "2"}\n{"id": "6", "a": "3", "b": "4"}', [5, 6]),
        ("[0.1, 2]\n[3, 4]\n", None),
    ],
)
def test_json_lines(tmp_path, text, ids):
    (tmp_path / "a.jsonl").write_bytes(text.encode())
    check(read(tmp_path / "a.jsonl"), np.array([[0.1, 2], [3, 4]]), ids)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"v": [1, 2]}\n\n{"v": [1]}\n{"v": [1, 2]}', "line 3, column 'v' has 1 values where other rows have 2"),
        ('{"v": [1, 2]}\n{}', "line 2, column 'v' has 0 values"),
        ('{"v": [1, 2]}\n{"v": [1, null]}', "line 2, column 'v' is empty"),
        ('{"v": [1, 2]}\n{"v": [1, NaN]}', "line 2.* holds .?(NaN|nan)"),
        ('{"v": [1, 2]}\n{"v": [1,', "line 2 is not valid JSON"),
        ('{"a": 1}\n{"a": "n/a"}', "line 2, column 'a' mixes types"),
        ('{"a": [1], "b": [2]}', "--columns: a, b"),
    ],
)
def test_bad_json_lines(tmp_path, text, message):
    (tmp_path / "a.jsonl").write_text(text)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "a.jsonl")


def test_excel(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    for row in [["보고서"], [], [None, "ID", "a", "b"], [None, 7, 0.1, "2,0"], [], [None, 8, 3, 4]]:
        book.active.append(row)
    other = book.create_sheet("Other", 0)
    other.append(["Only notes here"])
    book.save(path)
    check(read(path), np.array([[0.1, 2], [3, 4]]), [7, 8])
    for row in [["a", "b"], [1, 2], [3, "#DIV/0!"]]:
        other.append(row)
    book.save(path)
    with pytest.raises(ValueError, match="--sheet: Other, Sheet"):
        read(path)
    with pytest.raises(ValueError, match="line 4, column 'b'"):
        read(path, dataset="other")


@pytest.mark.parametrize("suffix", [*READERS, ".pdf"])
@pytest.mark.parametrize("content", [None, b"", b"not vectors at all\n", b"\x93\0\xff"])
def test_a_missing_empty_or_foreign_file_is_named(tmp_path, suffix, content):
    if content is not None:
        (tmp_path / f"a{suffix}").write_bytes(content)
    with pytest.raises(ValueError, match=f"a{suffix}: "):
        read(tmp_path / f"a{suffix}")
