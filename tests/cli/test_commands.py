import csv
import io
import subprocess
import sys
from pathlib import Path
from unicodedata import normalize
from unittest.mock import Mock

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest

import nearbound
from nearbound.cli import results
from nearbound.cli.terminal import progress_bars
from nearbound.runtime.progress import report

EXAMPLES = Path(__file__).parents[2] / "examples"
EXAMPLE = [str(EXAMPLES / "fertility.csv"), str(EXAMPLES / "fertility-queries.csv")]


def rows(text):
    header, *rows = csv.reader(io.StringIO(text))
    assert header == ["query", "rank", "neighbor", "distance"]
    return [(query, int(rank), neighbor, float(distance)) for query, rank, neighbor, distance in rows]


def test_search_pipes_csv_and_keeps_notes_apart(command):
    out, err = command("search data.csv queries.csv --metric minkowski --p 1 --threads 1")
    assert rows(out) == [("q", 1, "b", 1), ("q", 2, "서울", 5), ("q", 3, "a", 8)]
    assert "data.csv: 3 rows of 2 values from columns x, y; ids from column name" in err


@pytest.mark.parametrize("recall", [1, 0.9])
def test_similar_leaves_each_row_itself_out(command, monkeypatch, recall):
    monkeypatch.setattr(results, "_BATCH_ROWS", 2)
    out, _ = command(f"similar data.csv -k 1 --metric euclidean --recall {recall}")
    assert rows(out) == [("a", 1, "서울", 3), ("b", 1, "서울", 4), ("서울", 1, "a", 3)]


@pytest.mark.parametrize("method", ["partitions", "forest"])
def test_a_named_method_is_the_one_that_meets_the_recall(command, method):
    """Left to itself, a job this small is done exactly."""
    data, queries = np.split(np.random.default_rng(0).normal(size=(5200, 32)).astype(np.float32), [5000])
    np.save("data.npy", data)
    np.save("queries.npy", queries)

    def found(line):
        return np.array([int(row[2]) for row in rows(command(line).out)]).reshape(-1, 10)

    options = f"--method {method} --recall 0.6"
    wanted = nearbound.Index(data, recall=0.6, method=method).search(queries).ids
    assert (found(f"search data.npy queries.npy {options}") == wanted).all()
    command(f"build data.npy -o data.nearbound {options}")
    assert (found("search data.nearbound queries.npy") == wanted).all()
    for line in ("search data.npy queries.npy", "similar data.npy"):
        recall = (found(f"{line} {options}")[:, :, None] == found(line)[:, None]).any(axis=2).mean()
        assert 0.58 < recall < 0.95
    assert "needs a --recall below 1" in command(f"similar data.npy --method {method}", status=1).err


def test_a_wrong_command_line_and_ctrl_c_have_statuses_of_their_own(command, monkeypatch):
    assert "-k" in command("similar data.csv -k 0", status=2).err
    monkeypatch.setattr(results, "deliver", Mock(side_effect=KeyboardInterrupt))
    command("similar data.csv", status=130)


def test_a_saved_file_is_replaced_only_by_its_own_kind(command):
    Path("log.csv").write_text("user,item\n1,1\n1,2\n2,1\n")
    command("recommend log.csv --save model.nearbound")
    command("reduce data.csv -n 1 -o index.nearbound")
    assert "reduced to  1, by PCA" in command("info index.nearbound").out
    assert "is not an index" in command("build data.csv -o model.nearbound", status=1).err
    assert "is not a recommender" in command("recommend log.csv --save index.nearbound", status=1).err


def test_a_typed_id_finds_its_decomposed_form(command):
    Path("data.csv").write_text(f"name,x\na,1\n{(stored := normalize('NFD', '서울'))},2\n", "utf-8")
    command("build data.csv -o data.nearbound")
    for file in ("data.csv", "data.nearbound"):
        assert rows(command(f"similar {file} --id 서울").out) == [(stored, 1, "a", 0)]
    command("remove data.nearbound --id 서울")
    assert nearbound.load("data.nearbound").ids.tolist() == ["a"]


def test_a_lone_row_has_no_neighbours(command):
    assert rows(command("similar queries.csv").out) == []


def test_an_ann_benchmarks_file_brings_its_queries(command):
    with h5py.File("set.hdf5", "w") as file:
        file.update(train=np.float32([[0, 0], [3, 4]]), test=np.float32([[3, 3], [0, 2]]), neighbors=[[1], [0]])
    out, _ = command("search set.hdf5 -k 1 --metric euclidean --recall 0.9 -o found.parquet")
    assert out == ""
    found = pq.read_table("found.parquet").to_pydict()
    assert found == {"query": [0, 1], "rank": [1, 1], "neighbor": [1, 0], "distance": [1, 2]}


def test_scale_is_suggested_and_uses_the_statistics_of_the_data(command):
    Path("data.csv").write_text("name,x,y\na,0,0\nb,2,2000\n")
    Path("queries.csv").write_text("x,y\n2,500\n")
    line = "search data.csv queries.csv -k 1 --metric euclidean"
    out, err = command(line)
    assert rows(out)[0][2] == "a"
    assert "column 'y' varies far more" in err
    out, err = command(f"{line} --scale")
    assert rows(out) == [("0", 1, "b", 1.5)]
    assert "Hint" not in err


def test_a_terminal_gets_a_table_in_which_text_stays_text(command, monkeypatch):
    Path("data.csv").write_text("name,x\x07\n[bold]a:smile:,1\n\x1b[2Jb,3\nc,9\n")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr(results, "_TERMINAL_ROWS", 1)
    monkeypatch.setenv("TERM", "dumb")
    out, err = command("similar data.csv -k 1 --metric euclidean")
    assert out.splitlines()[-1].split() == ["[bold]a:smile:", "1", r"\x1b[2Jb", "2.00000"]
    assert r"x\x07" in err
    assert "first 1 of 3 rows" in err


def test_a_terminal_is_told_the_stage(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with progress_bars():
        report("Compiling [once]", 0, 0)
        report("Searching", 1, 2)
    err = capsys.readouterr().err
    assert "Compiling [once]" in err
    assert "50%" in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("similar gone.csv", "gone.csv: No such file"),
        ("similar .", "is a folder"),
        ("similar data.csv --metric closest", "euclidean"),
        ("similar data.csv --columns z", "Its columns are: name, x, y"),
        ("similar data.csv --columns name", "line 2, column 'name' holds 'a'"),
        ("similar data.csv --encoding klingon", "--encoding"),
        ("similar data.csv --scale --metric jaccard", "--scale does not suit jaccard"),
        ("search data.csv", "needs a file of queries"),
        ("search data.csv queries.csv -o ./queries.csv", "also an input"),
        ("similar gone.csv -o nowhere/out.csv", "cannot write"),
    ],
)
def test_bad_input_gets_a_message(command, line, message):
    out, err = command(line, status=1)
    assert out == ""
    assert err.splitlines()[-1].startswith("Error: ")
    assert message in err


def spawn(*arguments):
    """The output of a real process, and the modules that it had loaded at its end."""
    code = "import atexit, runpy, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr)); "
    code += "runpy.run_module('nearbound', run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, encoding="utf-8", check=True)
    return done.stdout, set(done.stderr.split())


def test_help_loads_nothing_slow():
    out, modules = spawn("search", "--help")
    assert "--metric" in out
    assert not modules & {"numpy", "pyarrow", "numba", "rich.console"}


def test_arrays_need_no_library_for_tables_or_terminals(tmp_path):
    np.save(path := tmp_path / "rows.npy", np.eye(3))
    assert not spawn("similar", path)[1] & {"pyarrow._compute", "scipy.sparse", "sklearn", "rich.console"}
    out, modules = spawn("reduce", path, "-m", "prefix", "-n", "1")
    assert out.split() == ["x0", "1", "0", "0"] and "scipy.stats.distributions" not in modules


def test_the_example_matches_brute_force_and_loads_no_pandas():
    out, modules = spawn("search", *EXAMPLE, "-k", "1")
    data, queries = (
        np.loadtxt(path, delimiter=",", quotechar='"', skiprows=1, usecols=range(1, 53)) for path in EXAMPLE
    )
    cosines = queries @ data.T / np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(data, axis=1))
    assert [row[2] for row in rows(out)] == ["Finland", "Hong Kong SAR, China", "Lithuania"]
    assert [row[3] for row in rows(out)] == pytest.approx(1 - cosines.max(axis=1), rel=1e-9)
    assert "pandas" not in modules
