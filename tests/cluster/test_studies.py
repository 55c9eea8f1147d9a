import runpy
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, argument, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [name, str(argument)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


def test_the_iris_page_shows_what_the_study_prints(tmp_path, monkeypatch, capsys):
    printed = run("iris_kmeans.py", tmp_path / "iris.png", monkeypatch, capsys)
    assert printed and printed in (EXAMPLES.parent / "docs" / "iris.md").read_text("utf-8")
    assert (tmp_path / "iris.png").exists()


def test_the_purity_study_prints_ours_beside_the_papers(tmp_path, monkeypatch, capsys):
    random, labels = np.random.default_rng(0), ["cat", "dog"] * 20
    texts = [" ".join(f"{label}{number}" for number in random.integers(0, 8, 20)) for label in labels]
    pq.write_table(pa.table({"label": labels, "text": texts}), tmp_path / "webkb.parquet")
    printed = run("ts_ss_purity.py", tmp_path, monkeypatch, capsys)
    assert "| webkb | cosine | unit | 0.83 | 1.00 |" in printed and "| webkb | ts-ss | full | 0.85 | 1.00 |" in printed
