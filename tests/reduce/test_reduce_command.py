import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nearbound
from nearbound import reduce
from nearbound.cli.reduce import METHODS

RANDOM = np.random.default_rng(0)
ROWS = np.exp(RANDOM.normal(size=(400, 3)) @ RANDOM.normal(size=(3, 24)) / 10).astype(np.float32)
TABLE = pd.DataFrame(ROWS, columns=[f"c{n}" for n in range(24)])
TABLE = TABLE.assign(id=[f"r{n}" for n in range(400)], kind=(ROWS[:, 5] > 1).astype(int))


@pytest.fixture
def cli(run_line):
    """Run a command among the sample files. Returns its CSV, or with `fails` its message."""
    np.save("rows.npy", ROWS)
    TABLE.to_parquet("rows.parquet")
    Path("parts/more").mkdir(parents=True)
    for name, part in (("0", TABLE[:2]), ("1", TABLE[2:150]), ("more/2", TABLE[150:])):
        part.to_parquet(f"parts/{name}.parquet", index=False)

    def call(line, fails=False):
        out, call.notes = run_line(line, fails)
        return call.notes if fails else pd.read_csv(io.StringIO(out)) if out else None

    return call


def test_fit_save_and_apply(cli):
    wanted = reduce.PCA(3, whiten=True).fit_transform(ROWS)
    assert_allclose(cli("reduce rows.npy -n 3 --set whiten=true"), wanted, rtol=1e-6)
    cli("reduce rows.parquet -n 3 --set whiten=True --labels kind --save pca.nearbound -o small.npy")
    assert_array_equal(np.load("small.npy"), wanted, strict=True)
    TABLE.iloc[:9, ::-1].to_csv("later.csv", index=False)  # columns are found by name
    later = cli("reduce later.csv --using pca.nearbound")
    assert list(later) == ["id", "pca0", "pca1", "pca2", "kind"]
    assert_allclose(later.iloc[:, 1:4], wanted[:9], atol=1e-5)
    cli("reduce parts --using pca.nearbound -o small.parquet")
    written = pd.read_parquet("small.parquet")
    assert_array_equal(np.stack(written.vector), wanted)
    assert written.id.tolist() == TABLE.id.tolist() and written.kind.tolist() == TABLE.kind.tolist()


def test_dtype_rounds_what_is_written(cli):
    cli("reduce rows.npy --dtype float16 -o half.npy")
    assert_array_equal(np.load("half.npy"), ROWS.astype(np.float16), strict=True)
    cli("reduce rows.npy -n 3 --dtype float16 -o half.parquet")
    wanted = reduce.PCA(3).fit_transform(ROWS).astype(np.float16)
    assert_array_equal(np.stack(pd.read_parquet("half.parquet").vector), wanted, strict=True)
    cli("reduce rows.npy -n 3 --dtype float16 -o half.nearbound")
    assert_array_equal(nearbound.load("half.nearbound").get(range(400)).vectors, wanted, strict=True)
    np.save("large.npy", ROWS * 1e5)
    assert "beyond 65,504" in cli("reduce large.npy --dtype float16 -o half.npy", fails=True)
    assert "rounds floats" in cli("reduce rows.npy -m bits -n 8 --dtype float16 -o half.npy", fails=True)
    assert "--dtype needs -o" in cli("reduce rows.npy --dtype float16", fails=True)


@pytest.mark.parametrize("method", METHODS)
def test_each_method_streams_to_the_same_result(cli, method):
    options = f"-m {method} --labels kind" + " -n 3" * (method != "classes")
    options += " --set max_iter=2" * (method in ("lda", "nmf", "hidden")) + " --set model=linear" * ("model" in method)
    whole, streamed = (cli(f"reduce {source} {options}") for source in ("rows.parquet", "parts"))
    pd.testing.assert_frame_equal(whole, streamed, atol=1e-5)
    assert len(whole) == (3 if method in ("sample", "coreset") else 400)
    assert_array_equal(whole.kind, TABLE.set_index("id").kind[whole.id])


def test_keep_and_evaluate(cli):
    tried = cli("reduce rows.parquet --keep 0.9 --metric euclidean --labels kind --save best.nearbound")
    assert "Under 10% of the size keeps" in cli.notes
    (best,) = tried[tried.chosen].itertuples()
    assert best.recall >= 0.9 and best.bytes_per_row == tried[tried.recall >= 0.9].bytes_per_row.min() < 30
    scored = cli("reduce parts --using best.nearbound --evaluate --metric euclidean --labels kind")
    assert (scored.recall[0], scored.accuracy[0]) == (best.recall, best.accuracy)


def test_from_an_index_to_an_index(cli):
    cli("build rows.parquet --metadata kind --metric euclidean -o full.nearbound")
    cli("reduce full.nearbound -n 4 -o small.nearbound")
    index = nearbound.load("small.nearbound")
    assert index.describe()["metric"] == "euclidean" and index.get("r3").vectors.shape == (4,)
    for queries in ("rows.parquet", "--id r7"):
        found = cli(f"search small.nearbound {queries} -k 1 --show kind")
        assert found["query"].tolist() == found.neighbor.tolist()


def test_texts(cli):
    Path("lines.txt").write_text("red apple\nred cherry\nblue sea\nblue sky\n", "utf-8")
    reduced = cli("reduce lines.txt --lines -m svd -n 2")[["truncatedsvd0", "truncatedsvd1"]].to_numpy()
    assert nearbound.Index(reduced).similar(k=1).ids.ravel().tolist() == [1, 0, 3, 2]
    assert_allclose(cli("reduce lines.txt --lines -m lda -n 2")[["lda0", "lda1"]].sum(axis=1), 1, rtol=1e-6)


@pytest.mark.parametrize("method", ["svd", "lda", "prefix"])
def test_a_reducer_of_texts_keeps_their_words_and_weights(cli, method):
    Path("lines.txt").write_text("red apple apple\nred cherry\nblue sea\nred 하늘\n", "utf-8")
    Path("later.txt").write_text("red 하늘 unheard\nunheard\nred apple apple\n", "utf-8")
    size = 6 if method == "prefix" else 2
    cli(f"reduce lines.txt --lines -m {method} -n {size} --save words.nearbound -o first.parquet")
    later = cli("reduce later.txt --lines --using words.nearbound").iloc[:, -size:]
    assert_allclose(later.iloc[[2, 0]], np.stack(pd.read_parquet("first.parquet").vector)[[0, 3]], atol=1e-7)
    assert_allclose(later.iloc[1], 0.5 * (method == "lda"))
    assert method != "prefix" or {"red", "하늘"} < set(later)
    assert "fitted on texts" in cli("reduce rows.npy --using words.nearbound", fails=True)
    assert not hasattr(nearbound.load("words.nearbound").fit(ROWS), "terms_")


def test_a_saved_reducer_of_texts_opens(cli):
    Path("later.txt").write_text("apple unheard apple\n", "utf-8")
    shutil.copy(Path(__file__).parent / "version1/words.nearbound", ".")  # a Prefix of "red apple", "red sea"
    found = cli("reduce later.txt --lines --using words.nearbound")
    assert found[["red", "apple", "sea"]].to_numpy().tolist() == [[0, 1, 0]]


def test_a_reducer_of_a_scaled_index_scales_later_rows(cli):
    cli("build rows.parquet --metadata kind --scale --recall 0.9 -o full.nearbound")
    cli("reduce full.nearbound -n 2 --save pca.nearbound -o small.nearbound")
    wanted = reduce.PCA(2).fit_transform((ROWS - ROWS.mean(axis=0)) / ROWS.std(axis=0))
    for source in ("rows.parquet", "parts", "full.nearbound"):
        for using in ("pca", "small"):
            found = cli(f"reduce {source} --using {using}.nearbound")
            assert_allclose(found[["pca0", "pca1"]], wanted, atol=1e-3)
    cli("reduce parts --using pca.nearbound --metric euclidean -o again.nearbound")
    found = cli("search again.nearbound rows.parquet -k 1")
    assert found["query"].tolist() == found.neighbor.tolist()
    assert nearbound.load("small.nearbound").describe()["recall"] == 0.9
    cli("build parts/1.parquet --metadata kind --scale -o other.nearbound")
    assert "scaled differently" in cli("reduce other.nearbound --using pca.nearbound", fails=True)
    assert "reduced already" in cli("reduce small.nearbound -n 1 -o less.nearbound", fails=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("rows.npy", "say how small"),
        ("rows.npy -n 25 -o kept.npy", "n_components=25 is more than the data has"),
        ("rows.npy -n 2 -m umap", "Choose one of: pca"),
        ("rows.npy -n 2 --set whiten=no", "true or false"),
        ("rows.npy -n 2 -m hidden", "--labels"),
        ("rows.npy --keep 90", "at most 1"),
        ("rows.npy -n 2 -o rows.npy", "also an input"),
        ("parts -n 2 -o parts/0.parquet", "folder that is being read"),
        ("parts -n 2 -o parts/more/2.parquet", "folder that is being read"),
        ("rows.npy -n 2 --save rows.parquet", "is not a reducer"),
        ("rows.npy -n 2 -o narrow.nearbound", "is not an index"),
        ("rows.npy -n 2 -m coreset -o kept.npy", "weights"),
        ("rows.npy --using narrow.nearbound -o kept.npy", "24 values, but narrow.nearbound takes rows of 5"),
        ("narrow.nearbound -n 2", "--using"),
    ],
)
def test_errors_leave_every_file_as_it_was(cli, options, message):
    reduce.PCA(2).fit(ROWS[:, :5]).save("narrow.nearbound")
    np.save("kept.npy", [1])
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    assert message in cli(f"reduce {options}", fails=True)
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before
