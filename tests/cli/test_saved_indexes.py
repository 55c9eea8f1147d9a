import csv
import datetime
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import nearbound
from nearbound.cli.where import parse

FILMS = """id,title,year,zip,seen,day,x,y
007,"Dr, No",1962,02134,true,2020-01-31,0,0
12,=Up,2009,10001,false,,3,4
13,기생충,2019,10002,TRUE,2021-06-01,3,0
14,Lost,n/a,,,2019-12-31,10,0
"""
BUILD = "build films.csv -o films.index --metric euclidean --metadata year,zip,seen"


@pytest.fixture
def films(command):
    Path("films.csv").write_text(FILMS, "utf-8")
    command(BUILD)
    return command


def hits(captured, *columns):
    rows = csv.DictReader(io.StringIO(captured.out))
    return [" ".join(row[name] for name in columns or ("neighbor", "distance")) for row in rows]


def stored(id, path="films.index"):
    vectors, metadata = nearbound.load(path).get(id)
    return vectors.tolist(), metadata and metadata.to_pylist()[0]


def test_build_keeps_text_ids_and_types_the_metadata(films):
    row = {"title": "Dr, No", "year": 1962, "zip": "02134", "seen": True, "day": datetime.date(2020, 1, 31)}
    assert stored("007") == ([0, 0], row)
    assert stored("14")[1] == {**dict.fromkeys(row), "title": "Lost", "day": datetime.date(2019, 12, 31)}
    facts = json.loads(films("info films.index --json --verify").out)
    assert (facts["rows"], facts["vector_columns"], facts["id_column"]) == (4, ["x", "y"], "id")
    assert "year (int64)" in films("info films.index").out


@pytest.mark.parametrize("file", ["films.index", "films.csv --metric euclidean --metadata year,zip,seen"])
@pytest.mark.parametrize(
    ("tests", "expected"),
    [
        ("'year>=2009'", ["12 1", "13 4.123105625617661"]),
        ("'Year >= 2009' --where seen=true", ["13 4.123105625617661"]),
        ('\'title in "Dr, No", "=Up"\' -k 1', ["12 1"]),
        ("'day>2021-01-01'", ["13 4.123105625617661"]),
        ("zip=02134", ["007 5.656854249492381"]),
        ("'year is empty'", ["14 7.211102550927978"]),
        ("year=1", []),
    ],
)
def test_where_filters_indexes_and_data_files_alike(films, file, tests, expected):
    path, _, options = file.partition(" ")
    assert hits(films(f"search {path} queries.csv {options} --where {tests}")) == expected


def test_a_tested_column_stays_out_of_the_vector(command):
    Path("data.csv").write_text("name,x,year\na,0,2020\nb,1,1990\nc,5,2021\n")
    found = command("similar data.csv --metric euclidean --where 'YEAR>=2020' --show year")
    assert hits(found, "query", "rank", "neighbor", "distance", "year") == [
        "a 1 c 5 2021",
        "b 1 a 1 2020",
        "b 2 c 4 2021",
        "c 1 a 5 2020",
    ]
    assert "give --metadata" in command("similar data.csv").err


@pytest.mark.parametrize("file", ["films.index", "films.csv --metric euclidean --columns x,y"])
def test_stored_rows_as_queries(films, file):
    assert hits(films(f"search {file} --id 007 -k 2")) == ["007 0", "13 3"]
    assert hits(films(f"similar {file} --id 14 --id 007 -k 1"), "query", "neighbor") == ["14 13", "007 13"]
    assert "'7'" in films(f"similar {file} --id 7", status=1).err


def test_shown_metadata_stays_text_in_every_format(command):
    metadata = {"=a,b": ["=1+1", "b"], "tags": [["x", "y"], []], "rank": [datetime.date(2020, 1, 2), None]}
    nearbound.Index([[0.0], [1.0]], "euclidean", metadata=metadata).save("made.index")
    line = "similar made.index --id 1 --show all"
    assert hits(command(line), "'=a,b", "tags", "metadata.rank") == ['\'=1+1 ["x", "y"] 2020-01-02']
    command(f"{line} -o out.jsonl")
    row = json.loads(Path("out.jsonl").read_text())
    assert (row["=a,b"], row["tags"], row["metadata.rank"]) == ("=1+1", ["x", "y"], "2020-01-02")


def test_add_matches_columns_by_name_and_keeps_their_types(films):
    Path("more.csv").write_text("Y,zip,X,ID,year,stars\n2,10003,1,15,2024,4.5\n")
    assert "lacks the metadata title, seen, day" in films("add films.index more.csv").err
    vector, row = stored("15")
    assert (vector, row["zip"], row["year"], row["stars"]) == ([1, 2], "10003", 2024, 4.5)
    Path("more.csv").write_text("id,x,y\n15,8,9\n16,1,1\n")
    assert "--replace" in films("add films.index more.csv", status=1).err
    assert "Added 1 row and replaced 1;" in films("add films.index more.csv --replace").err
    assert stored("15")[0] == [8, 9]
    Path("bare.csv").write_text("17,New,2001,10004,false,2020-02-02,6,7\n")
    films("add films.index bare.csv")
    assert (stored("17")[0], stored("17")[1]["year"]) == ([6, 7], 2001)


def test_scale_and_exclusions_are_remembered(command):
    Path("data.csv").write_text("name,x,y,secret\na,0,0,1\nb,2,2000,2\n")
    command("build data.csv -o s.index --metric euclidean --scale --exclude secret")
    Path("more.csv").write_text("y,secret,x,name\n500,3,2,c\n")
    assert hits(command("search s.index more.csv -k 1")) == ["b 1.5"]
    command("add s.index more.csv")
    assert stored("c", "s.index") == ([1, -0.5], None)


def test_integer_ids_agree_with_python(command):
    vectors, ids = np.random.default_rng(0).normal(size=(30, 4)).astype(np.float32), np.arange(30) * -7 + 50
    pq.write_table(pa.table({"id": ids.astype(np.int32), "vector": list(vectors)}), "v.parquet")
    command("build v.parquet -o v.index")
    ours, theirs = nearbound.load("v.index").similar(k=3), nearbound.Index(vectors, ids=ids).similar(k=3)
    assert (ours.ids.tolist(), ours.distances.tolist()) == (theirs.ids.tolist(), theirs.distances.tolist())
    assert hits(command("similar v.index --id -6 -k 1"), "neighbor") == [str(theirs.ids[8, 0])]
    assert "not written as one" in command("remove v.index --id 001", status=1).err


def test_an_index_from_python_takes_files(command):
    nearbound.Index([[0, 0]], "euclidean", metadata={"year": [1999]}).save("made.index")
    Path("more.csv").write_text("year,x,y\n2024,1,2\n")
    assert "ids 1 to 1" in command("add made.index more.csv").err
    assert stored(1, "made.index") == ([1, 2], {"year": 2024})
    nearbound.Index().save("empty.index")
    command("add empty.index data.csv")
    assert hits(command("search empty.index queries.csv -k 1"), "neighbor") == ["b"]


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ("--id 007 --id 12 --id 007", ["13", "14"]),
        ("--ids-from ids.txt", ["12", "14"]),
        ("--ids-from ids.csv", ["12", "13"]),
        ("--ids-from empty.txt", ["007", "12", "13", "14"]),
        ("--where 'year<2010'", ["13", "14"]),
        ("--where 'year<2010' --ids-from ids.txt", ["12", "13", "14"]),
        ("--ids-from films.csv", []),
    ],
)
def test_remove(films, options, left):
    Path("ids.txt").write_bytes(b"\xef\xbb\xbf007\r\n\r\n 13 \r\n")
    Path("ids.csv").write_text("why,ID\nold,007\nlost,14\n")
    Path("empty.txt").write_text("")
    films(f"remove films.index {options}")
    assert nearbound.load("films.index").ids.tolist() == left
    assert len(hits(films("search films.index queries.csv --show title"))) == len(left)
    assert len(hits(films("similar films.index"))) == len(left) * (len(left) - 1)


@pytest.mark.parametrize(
    ("line", "other", "message"),
    [
        ("similar films.index --metric dot", "", "built for the metric euclidean"),
        ("similar films.index --scale", "", "built without --scale"),
        ("similar films.index --exclude x", "", "chosen when it was built"),
        ("similar films.index --show x", "", "metadata columns are: title, year"),
        ("similar films.index --where 'zip>5'", "", "letter by letter"),
        ("similar films.csv --columns x,year --where year=1", "", "puts 'year' in the vector"),
        ("search films.index queries.csv --columns y,x", "", "by name"),
        ("search films.index other.csv", "x,z\n1,2\n", "lacks these columns of the data: y"),
        ("build gone.csv -o new.index --metric near", "", "Unknown metric"),
        ("build gone.csv -o new.index --recall 0", "", "recall must be"),
        ("similar gone.csv --where year", "", "cannot read --where"),
        ("build films.csv -o films.csv", "", "also an input"),
        ("build films.csv -o other.csv", "precious", "is not an index"),
        ("build other.csv -o films.index", "id,x\na,1\nb,2\na,3\n", "line 4 repeats the id 'a' of line 2"),
        ("build other.csv -o films.index", "id,x\n1,1\n,2\n", "line 3 has no id"),
        ("add films.index other.csv", "title,x,y\nNew,1,2\n", "lacks the column 'id'"),
        ("add films.index other.csv", "1.5,2.5\n", "has no ids"),
        ("add films.index other.csv", "id,year,x,y\n1,soon,1,2\n", "line 2, column 'year' holds 'soon'"),
        ("add films.index other.csv", "id,day,x,y\n1,1/2/24,1,2\n", "line 2, column 'day' holds '1/2/24'"),
        ("add films.csv films.index", "", "not a nearbound file"),
        ("add films.index films.index", "", "is a saved index"),
        ("remove films.index", "", "needs --id"),
        ("remove films.index --id 12 --id 99", "", "'99'"),
        ("remove films.index --ids-from other.csv", "12\n13\n", "--no-header"),
        ("info gone.index", "", "gone.index: No such file"),
    ],
)
def test_a_refusal_says_why_and_changes_nothing(films, line, other, message):
    Path("other.csv").write_text(other)
    before = {path: path.read_bytes() for path in Path().glob("[!.]*")}
    assert message in films(line, status=1).err.splitlines()[-1]
    assert {path: path.read_bytes() for path in Path().glob("[!.]*")} == before


@pytest.mark.parametrize("test", ["year", "year=", "year=>1", "year<>1", "a=1 and b=2", "=1", "a in (b,c)", "a!=b,c"])
def test_a_doubtful_test_is_refused(test):
    with pytest.raises(ValueError, match="cannot read --where"):
        parse(test)


def test_verify_finds_damage(films):
    data = bytearray(Path("films.index").read_bytes())
    data[-1] ^= 1
    Path("films.index").write_bytes(data)
    for line in "info films.index --verify", "remove films.index --id 12":
        assert "is damaged" in films(line, status=1).err


def test_commands_take_turns_and_a_killed_one_leaves_no_lock(films):
    def start(*arguments):
        pipe = subprocess.PIPE
        return subprocess.Popen([sys.executable, *arguments], stdin=pipe, stderr=pipe, encoding="utf-8")

    hold = "import pathlib, sys; from nearbound.files.locking import locked\n"
    hold += "with locked(pathlib.Path('films.index'), print): print('held', file=sys.stderr); input()"
    Path("more.csv").write_text("id,x,y\nnew,1,1\n")
    with start("-c", hold) as holder:
        assert holder.stderr.readline() == "held\n"
        lines = "add films.index more.csv", "remove films.index --id 12"
        commands = [start("-m", "nearbound", *line.split()) for line in lines]
        assert all("Waiting" in command.stderr.readline() for command in commands)
        holder.kill()
    for command in commands:
        errors = command.communicate(timeout=300)[1]
        assert command.returncode == 0, errors
    assert nearbound.load("films.index").ids.tolist() == ["007", "13", "14", "new"]
