import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nearbound.files.output import check_destination, write_table

TEXTS = ["서울", 'a "b",\nc\\', "=1+1", "@x", "-2+3", " +1", "\tx", None]
TABLE = pa.table({"id": TEXTS, "distance": [-0.1, 1e-300, 1 / 3, 2, 3, 4, 5, float("inf")]})


@pytest.mark.parametrize(("name", "separator"), [("a.CSV", ","), ("a.tsv", "\t")])
def test_csv_suits_a_spreadsheet(tmp_path, name, separator):
    write_table(TABLE.to_reader(3), tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(b"\xef\xbb\xbfid")
    with open(tmp_path / name, encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, delimiter=separator))
    assert [row["id"] for row in rows] == [*TEXTS[:2], "'=1+1", "'@x", "'-2+3", "' +1", "'\tx", ""]
    assert [float(row["distance"]) for row in rows] == TABLE["distance"].to_pylist()


def test_json_lines_and_parquet_keep_text_as_it_is(tmp_path):
    write_table(TABLE.to_reader(3), tmp_path / "a.parquet")
    assert pq.read_table(tmp_path / "a.parquet") == TABLE
    write_table(TABLE.to_reader(3), tmp_path / "a.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "a.jsonl").read_bytes().splitlines()]
    assert rows == [*TABLE.to_pylist()[:-1], {"id": None, "distance": None}]


def test_json_lines_have_null_for_nan_inside_lists(tmp_path):
    write_table(pa.table({"a": [[1.5, float("nan"), -float("inf")]], "b": [["NaN"]]}).to_reader(), tmp_path / "a.jsonl")
    assert json.loads((tmp_path / "a.jsonl").read_text()) == {"a": [1.5, None, None], "b": ["NaN"]}


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    def batches():
        yield from TABLE.to_batches()
        raise KeyboardInterrupt

    (path := tmp_path / "a.csv").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_table(pa.RecordBatchReader.from_batches(TABLE.schema, batches()), path)
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.xlsx", ".csv, .tsv"), ("no/a.csv", "cannot write"), ("d.csv/../in.csv", "also an input"), ("d.csv", "plain")],
)
def test_bad_destinations(tmp_path, name, message):
    (tmp_path / "in.csv").touch()
    (tmp_path / "d.csv").mkdir()
    with pytest.raises(ValueError, match=message):
        check_destination(tmp_path / name, [tmp_path / "in.csv"])
