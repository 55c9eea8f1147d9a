"""The report finds what was planted in the data, and its page is safe to open."""

import base64
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from samples import embeddings
from scipy import sparse
from sklearn.neighbors import NearestNeighbors

import nearbound
from nearbound.report import Report, clusters
from nearbound.report.dimension import intrinsic_dimension

MARKUP = '<script>alert(1)</script>"><img src=x onerror=alert(1)> $x^$ {{ 7 * 7 }}'

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def small_maps(monkeypatch):
    monkeypatch.setattr(clusters, "_DRAWN", 60)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href") or name.startswith("on")]

    def handle_data(self, data):
        self.text += data


def test_it_finds_what_was_planted_and_its_code_runs():
    random = np.random.default_rng(0)
    rows = (random.normal(size=(2000, 5)) @ np.linalg.qr(random.normal(size=(64, 5)))[0].T).astype(np.float32)
    labels = np.where(np.linalg.norm(rows, axis=1) > 2.1, "long", "short")  # which cosine cannot see
    clean = rows.copy()
    rows[10:17], rows[20], rows[30, 3] = rows[0], 0, np.nan

    made = Report(rows, labels)

    figures = made.figures
    assert (figures["duplicates"], figures["zero_rows"], figures["broken_rows"]) == (7, 1, 1)
    assert figures["axes_for_90_percent"] == 5 and 4 < figures["intrinsic_dimension"] < 6
    assert figures["best_metric"] in ("euclidean", "manhattan", "ts-ss") and figures["label_scores"]["cosine"] < 0.6
    assert figures["best"].bytes_per_row <= 24
    names = {"nearbound": nearbound, "vectors": clean}
    exec(made.code, names)
    found = names["index"].search(clean[:200] + 0.01).ids
    truth = nearbound.search(clean[:200] + 0.01, clean, metric=figures["best_metric"]).ids
    assert (found[:, :, None] == truth[:, None]).any(axis=2).mean() > 0.8


def test_the_intrinsic_dimension_of_a_cube():
    points = np.random.default_rng(0).random((20_000, 3))
    assert intrinsic_dimension(NearestNeighbors().fit(points).kneighbors(n_neighbors=20)[0]) == pytest.approx(3, 0.07)


def test_texts_labels_and_titles_stay_text():
    random, words = np.random.default_rng(0), ["급식 학교 학생 선생", "猫が 好き 犬と 散歩", "tea cup milk sugar"]
    texts = [f"{MARKUP[:8]} {' '.join(random.choice(words[n % 3].split(), 3))} w{n % 40}" for n in range(120)]
    labels = [[MARKUP, "_猫", None][n % 3] for n in range(120)]
    made = Report(nearbound.DocumentIndex(texts, metadata={"kind": labels}), "kind", title=MARKUP)

    page = Page(made.html)
    assert MARKUP in page.text and "<script> " in page.text and "script" not in page.tags
    assert len(page.sources) >= 8
    for source in page.sources:
        assert ElementTree.fromstring(base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"))) is not None
    assert Page(made._repr_html_()).tags == {"iframe"}
    assert made.code == 'index = nearbound.DocumentIndex(texts, metric="cosine")'


@pytest.mark.parametrize(
    "rows",
    [
        embeddings(30, 1),
        embeddings(60, 500),
        embeddings(80, 70) > 0,
        np.tile(np.eye(4, dtype=np.int8), (20, 1)),
        sparse.random_array((80, 10**5), density=1e-4, rng=0),
    ],
    ids=["one column", "wide", "bits", "four distinct rows", "nothing in common"],
)
def test_awkward_data(rows):
    made = Report(rows, np.linspace(0, 1, rows.shape[0]))
    assert len(made.findings) >= 4 and "nan" not in Page(made.html).text.replace("dominan", "")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Report(embeddings(29, 4)), "at least 30 rows"),
        (lambda: Report(np.ones((50, 4))), "1 are distinct"),
        (lambda: Report(embeddings(50, 4), [1, 2]), "50 rows but 2 labels"),
        (lambda: Report(nearbound.Index(embeddings(50, 4)), "kind"), "no column 'kind'"),
        (lambda: Report(nearbound.Index()), "no rows"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_command(tmp_path):
    lines = [f"r{n};{'ab'[n % 2]};{a:.3f};{b + n % 2 * 9:.3f}" for n, (a, b) in enumerate(embeddings(60, 2))]
    (tmp_path / "my data.csv").write_text("\n".join(["name;kind;x;y", *lines]))
    command = [sys.executable, "-m", "nearbound", "report", "my data.csv", "--labels", "kind"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "nearbound.Index(vectors" in done.stdout, done.stderr
    assert "60 rows, 2 dimensions" in (tmp_path / "my data-report.html").read_text("utf-8")


def test_the_command_names_the_terms_of_clusters_of_texts(run_line):
    topics = ["goal match team league coach", "bank rate stock market trade", "rain wind storm cloud frost"]
    random = np.random.default_rng(0)
    lines = [f"{' '.join(random.choice(topics[n % 3].split(), 6))},{'abc'[n % 3]}" for n in range(150)]
    Path("news.csv").write_text("\n".join(["title,topic", *lines]))
    run_line("report news.csv --text-column title --labels topic -o news.html")
    page = Path("news.html").read_text("utf-8")
    assert "top terms" in page and "league" in page.partition("top terms")[2]


def test_a_column_in_other_units_is_named_first():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame(embeddings(60, 4) * [1, 1, 1000, 1], columns=["a", "b", "salary", "d"])
    tags = [["x"], ["y", "z"]] * 30
    assert "column 'salary' alone holds over 99.9% of the variance" in Report(table, tags).findings[0]


@pytest.mark.parametrize(
    ("make", "code"),
    [
        (lambda: nearbound.Index(embeddings(40, 2), "minkowski", p=3), 'Index(vectors, metric="minkowski", p=3.0'),
        (
            lambda: nearbound.DocumentIndex([f"a{n % 7} b{n % 5} c{n % 3}" for n in range(40)], weighting="bm25"),
            'DocumentIndex(texts, metric="dot", weighting="bm25")',
        ),
    ],
)
def test_the_code_keeps_an_indexs_own_settings(make, code):
    assert Report(make()).code.startswith(f"index = nearbound.{code}")
