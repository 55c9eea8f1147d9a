"""Files go both ways between the drop-in and the annoy package, and bad ones give errors."""

import itertools

import annoy
import numpy as np
import pytest
from samples import embeddings, sample

import nearbound
from nearbound.annoy import AnnoyIndex, read_index
from nearbound.files.ann import METRICS, AnnFormat

metrics = pytest.mark.parametrize("metric", METRICS)
writers = pytest.mark.parametrize("writer", [annoy.AnnoyIndex, AnnoyIndex], ids=["theirs", "ours"])


def written(writer, path, metric, rows, trees=5, ids=None):
    index = writer(rows.shape[1], metric)
    for item, vector in zip(ids or range(len(rows)), rows.tolist(), strict=True):
        index.add_item(item, vector)
    index.build(trees, 1), index.save(str(path))
    return path


def loaded(reader, path, dim, metric):
    index = reader(dim, metric)
    index.load(str(path))
    return index


def data(metric, count, dim):
    return np.split(embeddings(count + 40, dim) + np.float32(0.5 if metric == "hamming" else 0), [count])


@metrics
@writers
@pytest.mark.parametrize("dim", [3, 65, 130])
def test_both_readers_collect_the_same_items(writer, metric, dim, tmp_path):
    rows, queries = data(metric, 1500, dim)
    path = written(writer, tmp_path / "a.ann", metric, rows, ids=[n + n // 7 + 1 for n in range(1500)])
    theirs, ours = (loaded(reader, path, dim, metric) for reader in (annoy.AnnoyIndex, AnnoyIndex))
    assert (ours.get_n_items(), ours.get_n_trees()) == (theirs.get_n_items(), theirs.get_n_trees()) == (1715, 5)
    assert all(ours.get_item_vector(item) == theirs.get_item_vector(item) for item in (0, 1, 1714))
    assert ours.get_distance(1, 9) == pytest.approx(theirs.get_distance(1, 9), abs=1e-4)
    for query, search_k in itertools.product(queries.tolist(), (1, 150, 900)):
        expected = dict(zip(*theirs.get_nns_by_vector(query, 2000, search_k, True), strict=True))
        ids, distances = ours.get_nns_by_vector(query, 2000, search_k, True)
        assert dict(zip(ids, distances, strict=True)) == pytest.approx(expected, rel=1e-4, abs=2e-3)
        assert distances == pytest.approx(list(expected.values()), rel=1e-4, abs=2e-3)
        assert ours.get_nns_by_vector(query, 7, search_k) == ids[:7]
        assert metric != "hamming" or ids == list(expected)  # ties go to the lower id


@metrics
@writers
@pytest.mark.parametrize("ids", [[0], [1], [30], [0, 1], [0, 3], [2, 30], [0, 1, 2, 3, 4, 5, 6]], ids=str)
def test_tiny_files(writer, metric, ids, tmp_path):
    path = written(writer, tmp_path / "a.ann", metric, data(metric, len(ids), 3)[0], 3, ids)
    theirs, ours = (loaded(reader, path, 3, metric) for reader in (annoy.AnnoyIndex, AnnoyIndex))
    assert ours.get_n_trees() == theirs.get_n_trees()
    assert sorted(ours.get_nns_by_item(0, 50)) == sorted(theirs.get_nns_by_item(0, 50)) == ids


@writers
def test_a_file_of_no_items(writer, tmp_path):
    ours = loaded(AnnoyIndex, written(writer, tmp_path / "a.ann", "angular", np.empty((0, 3))), 3, "angular")
    assert ours.get_n_items() == 0 and ours.get_nns_by_vector([1, 2, 3], 5) == []


@metrics
def test_annoy_finds_as_much_in_our_trees_as_in_its_own(metric, tmp_path):
    rows, queries = np.split(embeddings(4300, 40) + np.float32(0.5 if metric == "hamming" else 0), [4000])
    found = []
    for writer in (annoy.AnnoyIndex, AnnoyIndex):
        index = loaded(annoy.AnnoyIndex, written(writer, tmp_path / f"{len(found)}.ann", metric, rows, 8), 40, metric)
        pairs = [[set(index.get_nns_by_vector(q, 10, search_k)) for search_k in (200, -2)] for q in queries.tolist()]
        found.append(np.mean([len(some & truth) for some, truth in pairs]) / 10)
    assert found[1] > found[0] - 0.02


@pytest.mark.parametrize("dim", [20, 32])
def test_tight_clumps_are_split_by_planes_under_dot(dim, tmp_path):
    random, format = np.random.default_rng(0), AnnFormat(dim, "dot")
    centres = random.normal(size=(8, dim)) * random.uniform(0.3, 1, (8, 1))
    rows = random.choice(centres, 3000) + 1e-3 * random.normal(size=(3000, dim))
    nodes = np.fromfile(written(AnnoyIndex, tmp_path / "a.ann", "dot", rows), np.int32).reshape(-1, format.stride)
    assert nodes[nodes[:, 0] > format.leaf, format.vector :].any(axis=1).mean() > 0.97


@pytest.mark.every_path
@pytest.mark.parametrize("metric", ["angular", "euclidean", "manhattan", "dot"])
@pytest.mark.parametrize("shape", ["near duplicates", "offset", "tiny", "huge", "zero rows", "wild norms", "sparse"])
def test_codes_change_no_search(metric, shape, tmp_path):
    rows, queries = sample(shape, 600, 19)
    path, bare = written(AnnoyIndex, tmp_path / "a.ann", metric, rows), AnnoyIndex(19, metric)
    bare.max_code_bytes, coded = 0, loaded(AnnoyIndex, path, 19, metric)
    bare.load(path)
    assert coded._forest.codes is None
    for query in [*queries, *rows[:9], 0 * rows[0], -rows[1]]:
        assert coded.get_nns_by_vector(query, 5, 900, True) == bare.get_nns_by_vector(query, 5, 900, True)
    assert len(coded._forest.codes.bytes) == 600 and not len(bare._forest.codes.bytes)


def test_codes_come_with_prefault_or_soon_after_a_few_searches(tmp_path):
    index = loaded(AnnoyIndex, path := written(AnnoyIndex, tmp_path / "a.ann", "dot", embeddings(9000, 8)), 8, "dot")
    for item in range(30):
        assert item > 10 or index._forest.codes is None
        index.get_nns_by_item(item, 10)
    assert len(index._forest.codes.bytes) == 9000
    assert index.load(path, prefault=True) and len(index._forest.codes.bytes) == 9000


@metrics
@writers
def test_another_metric_or_dimension_is_refused(writer, metric, tmp_path):
    path = written(writer, tmp_path / "a.ann", metric, data(metric, 400, 12)[0])
    alike = {"euclidean": "manhattan", "manhattan": "euclidean"}.get(metric, metric)  # these share one layout
    for other, dim in itertools.product(METRICS, [*range(1, 30), 64, 65, 384]):
        if other in (metric, alike) and AnnFormat(dim, other).width == AnnFormat(12, metric).width:
            continue
        if (metric, other, dim) == ("dot", "angular", 13):  # byte for byte an old angular file, with one more value
            continue
        with pytest.raises(OSError, match=f"a.ann is not an Annoy index of {dim} dimensions under the {other} metric"):
            AnnoyIndex(dim, other).load(path)


@metrics
def test_a_cut_or_foreign_file_is_refused(metric, tmp_path):
    whole = written(AnnoyIndex, tmp_path / "a.ann", metric, data(metric, 60, 4)[0]).read_bytes()
    size = 4 * AnnFormat(4, metric).stride
    cuts = [whole[:end] for end in (0, 1, len(whole) - 1, *range(size, len(whole) - 4 * size, size))]
    for content in [*cuts, whole[: 30 * size] + bytes(30 * size), b"version https://git-lfs".ljust(size)]:
        (tmp_path / "b.ann").write_bytes(content)
        with pytest.raises(OSError, match=r"b\.ann is"):
            AnnoyIndex(4, metric).load(tmp_path / "b.ann")


@metrics
def test_damaged_trees_give_an_error_or_true_items(metric, tmp_path):
    rows, random, errors = data(metric, 300, 4)[0], np.random.default_rng(0), 0
    words = np.fromfile(written(AnnoyIndex, tmp_path / "a.ann", metric, rows), np.int32)
    stride = AnnFormat(4, metric).stride
    nodes = len(words) // stride
    for attempt in range(150):
        damaged, places = words.copy(), random.integers(300 * stride, len(words), 3)
        damaged[places] = random.choice([-1, -(2**31), 2**31 - 1, nodes, nodes - 1, nodes - 7, 0, 299, 301], 3)
        damaged.tofile(path := tmp_path / f"{attempt}.ann")
        try:
            found = loaded(AnnoyIndex, path, 4, metric).get_nns_by_item(0, -1)
            assert len(set(found)) == len(found) and set(found) <= set(range(300))
        except OSError as error:
            errors += 1
            assert "damaged" in str(error)
    assert errors > 30


@metrics
def test_one_call_from_a_file_to_an_index(metric, tmp_path):
    rows, queries = data(metric, 200, 70)
    path = written(annoy.AnnoyIndex, tmp_path / "a.ann", metric, rows, ids=range(0, 600, 3))
    theirs = loaded(annoy.AnnoyIndex, path, 70, metric)
    for index in (read_index(path, 70, metric, seed=4), loaded(AnnoyIndex, path, 70, metric).to_index(seed=4)):
        assert index.ids.tolist() == list(range(0, 600, 3)) and index.describe()["seed"] == 4
        found = index.search(queries[0] > 0.5 if metric == "hamming" else queries[0], 10).ids
        assert found.tolist() == theirs.get_nns_by_vector(queries[0].tolist(), 10, -2)


def test_the_commands_read_ann_files(tmp_path, run_line):
    def command(line, status=0):
        captured = run_line(line, status)
        return captured.err if status else captured.out

    path = written(annoy.AnnoyIndex, tmp_path / "a.ann", "euclidean", embeddings(900, 8), ids=range(0, 1800, 2))
    theirs = loaded(annoy.AnnoyIndex, path, 8, "euclidean").get_nns_by_item(10, 2, -2, True)
    for option in ("--metric", "--ann-metric"):
        *_, neighbour, distance = command(f"similar a.ann --ann-dim 8 {option} euclidean --id 10 -k 1").split(",")
        assert (int(neighbour), float(distance)) == (theirs[0][1], pytest.approx(theirs[1][1], rel=1e-4))
    command("build a.ann --ann-dim 8 --metric euclidean --method forest --trees 3 --split random --recall .9 -o a.nb")
    facts = nearbound.load("a.nb").describe()
    assert (facts["rows"], facts["trees"], facts["split"], facts["built"][-1]) == (900, 3, "random", "forest")
    assert "--ann-dim" in command("similar a.ann", 1)
    assert "a.ann: is not an Annoy index of 9" in command("similar a.ann --ann-dim 9 --metric angular", 1)
    assert "--recall" in command("similar a.ann --ann-dim 8 --metric euclidean --method forest", 1)
    (tmp_path / "texts.csv").write_text("text\nthe first one\nthe second one\n")
    for option in ("--method forest", "--trees 3", "--split random"):
        assert "are for vectors" in command(f"search texts.csv --text first {option}", 1)
    assert "another --method" in command("similar a.nb --method graph", 1)
