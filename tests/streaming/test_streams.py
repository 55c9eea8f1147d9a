import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from nearbound.files.choice import Choice
from nearbound.files.source import Source
from nearbound.files.streams import Stream
from nearbound.files.vectors import read_vectors

VALUES = np.random.default_rng(0).integers(0, 200, (250, 6)).astype(np.float32)


def write_vecs(path, values):
    lengths = np.full((len(values), 1), values.shape[1], "<i4")
    np.hstack([lengths.view(np.uint8), values.view(np.uint8)]).tofile(path)


def table(rows=slice(None)):
    numbers = np.arange(len(VALUES))[rows]
    names = [f"item {number}" for number in numbers]
    return pa.table({"id": names, "year": 2000 + numbers % 7, "embedding": list(VALUES[rows])})


WRITERS = {
    "c.npy": lambda path: np.save(path, VALUES),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(VALUES)),
    "big-endian.npy": lambda path: np.save(path, VALUES.astype(">f4")),
    "v.fvecs": lambda path: write_vecs(path, VALUES),
    "v.bvecs": lambda path: write_vecs(path, VALUES.astype(np.uint8)),
    "lists.parquet": lambda path: pq.write_table(table(), path, row_group_size=60),
    "range.parquet": lambda path: pd.DataFrame(VALUES, range(7, 757, 3), list("abcdef")).to_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(("size", "start", "stop"), [(None, 0, 250), (37, 0, 250), (37, 65, 181)])
def test_batches_are_what_a_whole_read_gives(tmp_path, name, size, start, stop):
    WRITERS[name](tmp_path / name)
    whole = read_vectors(Source(tmp_path / name), Choice(), metadata=pa.schema([]), storing=True)

    stream = pickle.loads(pickle.dumps(Stream(Source(tmp_path / name))))
    batches = list(stream.batches(size, start, stop))

    assert (stream.rows, stream.dim, stream.template) == (250, 6, whole.template)
    assert max(len(batch.values) for batch in batches) <= (size or 250)
    assert_array_equal(np.concatenate([batch.values for batch in batches]), VALUES[start:stop])
    if whole.ids is not None:
        assert pa.concat_arrays([batch.ids for batch in batches]) == whole.ids[start:stop]
    if whole.metadata is not None:
        assert pa.concat_tables([batch.metadata for batch in batches]) == whole.metadata[start:stop]


def test_a_folder_joins_its_files_and_the_columns_in_its_folders_names(tmp_path):
    for folder in ("lang=ja", "lang=ko", "_temporary"):
        (tmp_path / folder).mkdir()
    pq.write_table(table(slice(100)), tmp_path / "lang=ja/0.parquet")
    pq.write_table(table(slice(0)), tmp_path / "lang=ja/1.parquet")
    pq.write_table(table(slice(100, None)).select(["embedding", "id"]), tmp_path / "lang=ko/0.parquet")
    pq.write_table(table(), tmp_path / "_temporary/0.parquet")
    (tmp_path / "README.md").write_text("not data")

    stream = Stream(Source(tmp_path))
    batches = list(stream.batches(64))

    assert_array_equal(np.concatenate([batch.values for batch in batches]), VALUES)
    metadata = pa.concat_tables([batch.metadata for batch in batches]).to_pydict()
    assert metadata["lang"] == ["ja"] * 100 + ["ko"] * 150
    assert metadata["year"][99:101] == [2001, None]
    assert stream.place(103) == f"row 3 (counting from 0) of {tmp_path / 'lang=ko/0.parquet'}"
    assert "250 rows of 6 values" in stream.notes[0]
    assert_array_equal(stream.take(np.array([0, 99, 100, 249])), VALUES[[0, 99, 100, 249]])


@pytest.mark.parametrize("name", ["b.npy", "b.parquet"])
def test_a_bad_value_is_named_by_its_file_and_row(tmp_path, name):
    bad = VALUES.copy()
    bad[131, 2] = np.nan
    for path, values in ((tmp_path / name.replace("b", "a"), VALUES), (tmp_path / name, bad)):
        np.save(path, values) if name.endswith("npy") else pq.write_table(pa.table({"vector": list(values)}), path)

    with pytest.raises(ValueError, match=rf"{name}: row 131 \(counting from 0\)"):
        list(Stream(Source(tmp_path)).batches(50))


def test_files_that_cannot_be_streamed_are_refused_at_once(tmp_path):
    def refusal(*names):
        with pytest.raises(ValueError) as caught:
            Stream([Source(tmp_path / name) for name in names])
        return str(caught.value)

    assert "holds no file" in refusal("")
    np.save(tmp_path / "a.npy", VALUES)
    np.save(tmp_path / "narrow.npy", VALUES[:, :4])
    pq.write_table(table(), tmp_path / "t.parquet")
    write_vecs(tmp_path / "cut.fvecs", VALUES)
    (tmp_path / "cut.fvecs").write_bytes((tmp_path / "cut.fvecs").read_bytes()[:-3])
    (tmp_path / "t.csv").write_text("1,2\n")

    assert "has 4 values in a row, but a.npy has 6" in refusal("a.npy", "narrow.npy")
    assert "another kind" in refusal("a.npy", "t.parquet")
    assert "middle of row 249" in refusal("cut.fvecs")
    assert "cannot be read in pieces" in refusal("t.csv")
    assert "No such file" in refusal("absent.npy")
