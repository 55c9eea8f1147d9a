import csv
import io
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import nearbound

POINTS = "name,x,y,kind\na,0,0,low\nb,0,2,low\nc,0,4,high\n서울,30,1,high\n=e,30,3,high\n"
HEADLINES = ["대통령 국회 연설", "대통령 국회 방문", "대통령 국회 회담", "サッカー 試合 $5", "サッカー 試合 $9"]


def table(text):
    return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"))))


@pytest.fixture
def points(command):
    Path("points.csv").write_text(POINTS, "utf-8")


def test_a_pipe_gets_each_rows_cluster_and_the_files_get_the_rest(command, points):
    out, err = command("cluster points.csv -k 2 --labels kind --top 1 --summary s.jsonl --distances d.csv")

    rows = [(row["id"], int(row["cluster"]), float(row["distance"])) for row in table(out)]
    assert rows == [("a", 0, 2), ("b", 0, 0), ("c", 0, 2), ("서울", 1, 1), ("'=e", 1, 1)]
    assert "2 clusters by euclidean; inertia 10" in err and "Purity 0.800 and NMI 0.433" in err
    assert json.loads(Path("s.jsonl").read_text().splitlines()[0]) == {
        **{"cluster": 0, "size": 3, "nearest_rows": "b", "commonest_class": "low", "share": 0.667},
        **{"nearest_cluster": 1, "distance": 30},
    }
    assert table(Path("d.csv").read_text("utf-8"))[0] == {"cluster": "0", "0": "0", "1": "30"}


def test_a_terminal_gets_the_clusters(command, points, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    out, err = command("cluster points.csv -k 3 --metric manhattan -o labels.parquet")
    assert "nearest_rows" in out and "서울; =e" in out and "Distances between the centres" in err
    assert pq.read_table("labels.parquet").num_rows == 5


def test_prose_is_clustered_rather_than_the_number_beside_it(command):
    Path("reviews.csv").write_text("text,stars\nred cat,1\nred cat too,5\nblue dog,1\nblue dog too,5\n")
    for options, partner in (("", 1), ("--columns stars", 2), ("--scale", 2)):
        labels = [row["cluster"] for row in table(command(f"cluster reviews.csv -k 2 {options}")[0])]
        assert [n for n, label in enumerate(labels) if label == labels[0]] == [0, partner]


def test_a_saved_index_brings_its_metric_and_metadata(command):
    vectors = np.array([[1, 0], [9, 0], [0, 1], [0, 9], [0, 5]])
    nearbound.Index(vectors, "cosine", list("abcde"), {"side": [1, 1, 2, 2, None]}).save("saved.nearbound")
    out, err = command("cluster saved.nearbound -k 2 --labels side")
    assert [row["cluster"] for row in table(out)] == list("11000")
    assert "by cosine" in err and "Purity 1.000 and NMI 1.000, over the 4 rows" in err
    assert_allclose([float(row["distance"]) for row in table(out)], 0)


@pytest.mark.parametrize("saved", [False, True])
def test_texts_get_whole_words_as_top_terms_and_a_plot_that_shows_them(command, saved):
    Path("news.txt").write_text("\n".join(HEADLINES), "utf-8")
    if saved:
        nearbound.DocumentIndex(HEADLINES).save("news.nearbound")
    _, err = command(f"cluster news.{'nearbound' if saved else 'txt'} -k 2 --top 2 --summary s.csv --plot p.png")
    terms = [sorted(row["top_terms"].split(", ")) for row in table(Path("s.csv").read_text("utf-8"))]
    assert terms == [["국회", "대통령"], ["サッカー", "試合"]]
    assert "boxes" not in err and Path("p.png").read_bytes().startswith(b"\x89PNG")


def test_too_few_distinct_rows_are_noted(command):
    np.save("same.npy", np.ones((5, 1)))
    out, err = command("cluster same.npy -k 3 --plot p.svg")
    assert "Only 1 of the 3 clusters exist" in err and {row["cluster"] for row in table(out)} == {"0"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-k 6", "more clusters than there are rows (5)"),
        ("--metric dot", "no centres for the metric 'dot'"),
        ("--labels sort", "no column 'sort'"),
        ("--plot p.bmp", ".png, .svg, .pdf"),
        ("--summary points.csv", "also an input"),
        ("-o a.csv --distances ./a.csv", "name the same file"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(command, points, options, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in command(f"cluster points.csv {options}", 1).err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
