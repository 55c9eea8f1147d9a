import errno
import os
import shutil
import sys
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from oracle import Truth, assert_identical, options
from samples import embeddings, sample

import nearbound
from nearbound.index import ids as stored_ids
from nearbound.methods import subsets
from nearbound.runtime.progress import reporting
from nearbound.streaming import budget, centres

pytestmark = pytest.mark.usefixtures("tiny_memory")
ROWS, QUERIES = sample("embeddings", 12_000, 24, queries=150)
MEMORY = "2MB"  # an ordinary build of these rows would take ten times as much


@pytest.fixture
def build(tmp_path):
    def build(source=ROWS, memory=MEMORY, **more):
        nearbound.build(source, tmp_path / "index", memory, **{"metric": "euclidean", **more})
        return nearbound.load(tmp_path / "index", verify=True)

    return build


def write_parts(folder, table, parts=3):
    folder.mkdir()
    for number, rows in enumerate(np.array_split(np.arange(len(table)), parts)):
        pq.write_table(table.take(rows), folder / f"part-{number}.parquet", row_group_size=1500)
    return folder


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "dot", "manhattan", "ts-ss", "minkowski"])
def test_every_kind_of_metric_is_exact_and_reaches_a_recall(build, metric):
    index, truth = build(recall=0.9, method="partitions", **options(metric)), Truth(QUERIES, ROWS, metric)

    assert index.describe()["built"] == ["partitions"]
    truth.check_nearest(index.search(QUERIES, recall=1), 10)
    assert truth.recall(index.search(QUERIES), 10) >= 0.9
    assert truth.recall(index.search(QUERIES, k=100), 100) >= 0.9
    assert truth.recall(index.search(QUERIES, recall=0.6), 10) < 1  # so it is no exact search in disguise


@pytest.mark.parametrize("shape", ["embeddings", "duplicates", "all equal", "sorted", "outlier"])
@pytest.mark.parametrize("recall", [1, 0.9])
def test_awkward_rows_with_codes_of_several_levels(build, shape, recall):
    rows, queries = sample(shape, 9000, 97)
    index = build(rows, "5MB", recall=recall)

    Truth(queries, rows, "euclidean").check_nearest(index.search(queries, recall=1), 10)
    assert_array_equal(index.get(np.arange(len(rows))).vectors, rows)
    if shape == "embeddings" and recall == 1:
        assert len(index._state.segments[0].whole.planner.exact.codes.scales) > 1


def test_bits_and_small_inputs(build):
    bits = ROWS > 0
    assert_identical(build(bits, metric="hamming").search(bits[:9]), nearbound.search(bits[:9], bits, metric="hamming"))
    assert_identical(build(ROWS[:3]).search(QUERIES), nearbound.search(QUERIES, ROWS[:3], metric="euclidean"))


def test_hubs_cost_little_recall_and_threads_change_nothing(build, tmp_path, monkeypatch):
    monkeypatch.setattr(centres, "_FEWEST_AROUND", 96)
    monkeypatch.setattr(centres, "_AROUND_FOR_A_ROOT", 1)
    files = []
    for threads in (1, 3):
        build(memory="8MB", recall=0.9, method="partitions", threads=threads)  # Windows cannot replace a mapped file
        files.append((tmp_path / "index").read_bytes())

    index = nearbound.load(tmp_path / "index")
    assert files[0] == files[1]
    assert Truth(QUERIES, ROWS, "euclidean").recall(index.search(QUERIES), 10) >= 0.9


@pytest.mark.parametrize(
    ("last", "stored_as"), [(7, "uint8"), (-7, "float16"), (0.1, "float64"), (np.float32(0.1), "float32")]
)
def test_a_late_row_widens_the_stored_type(build, last, stored_as):
    rows = np.random.default_rng(0).integers(0, 256, (9000, 5)).astype(np.float64)
    rows[-1, 0] = last
    index = build(rows)

    assert index.describe()["stored_as"] == [stored_as]
    assert_array_equal(index.get(index.ids).vectors, rows, strict=True)


@pytest.mark.parametrize("kind", ["strings", "shuffled", "counting"])
def test_ids_metadata_filters_and_changes(build, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(stored_ids, "_MOST_DECODED", 100)
    numbers = np.arange(len(ROWS))
    ids = {
        "strings": np.array([f"문서 {n}" for n in numbers]),
        "shuffled": numbers * 7919 % 65537,
        "counting": numbers + 5,
    }
    ids, metadata = ids[kind], {"year": numbers % 10, "tag": [f"tag {n % 7}" for n in numbers]}
    index = build(write_parts(tmp_path / "parts", pa.table({"id": ids, **metadata, "vector": list(ROWS)})))
    usual = nearbound.Index(ROWS, "euclidean", ids, metadata, method="plain")

    def agree(found):
        assert_array_equal(found.ids, usual.ids)
        for where in (None, {"year": 3}, [("tag", "!=", "tag 2")]):
            assert found.search(QUERIES, where=where).to_table() == usual.search(QUERIES, where=where).to_table()
        assert found.get(ids[[11_999, 1, 7001]]).metadata == usual.get(ids[[11_999, 1, 7001]]).metadata

    agree(index)
    for each in (index, usual):
        each.remove(where={"year": 0})
        each.upsert(QUERIES[:2], ids[2:4], {"year": [3, 3], "new": [True, None]})
    stages = set()
    with reporting(lambda stage, *_: stages.add(stage)):
        index.save(tmp_path / "changed")
    assert "Ordering codes" in stages  # it was built again on disk
    agree(nearbound.load(tmp_path / "changed", verify=True))
    assert {path.name for path in tmp_path.iterdir()} == {"parts", "index", "changed"}


def test_given_ids_and_metadata_join_a_bare_array(build, tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    index = build(tmp_path / "rows.npy", ids=range(100, 12_100), metadata={"odd": np.arange(12_000) % 2}, recall=0.9)

    assert (index.search(QUERIES, where={"odd": 1}).ids % 2 == 1).all()
    assert index.add(QUERIES[0]).tolist() == [12_100]


@pytest.mark.parametrize("recall", [1, 0.9])
def test_a_filter_too_large_to_copy_is_searched_in_the_file(build, monkeypatch, recall):
    monkeypatch.setattr(subsets, "_MOST_COPIED", 1000)
    index = build(metadata={"third": np.arange(12_000) % 3}, recall=recall, method="partitions")
    found = index.search(QUERIES, where={"third": 0})

    assert not (found.ids % 3).any()
    assert Truth(QUERIES, ROWS[::3], "euclidean").recall((found.ids // 3, found.distances), 10) >= recall
    segment = index._state.segments[0]
    narrowed = segment._filters.newest_first()[0][1][1]._searcher.planner
    assert narrowed.exact.codes.bytes is segment.whole.planner.exact.codes.bytes
    assert bool(narrowed.curves) == (recall < 1)


def test_calibration_on_users_queries_outlasts_a_refit(build):
    index, unlike = build(recall=0.9, method="partitions"), (QUERIES + QUERIES[::-1]) / 2
    index.calibrate(unlike)
    index.remove(np.arange(7000))

    assert len(index._state.segments[0].ids) == 5000
    assert 0.9 <= index.measure_recall(unlike) < 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda ids: ids.__setitem__(11_000, ids[5]),
            r"'5' is given twice, for row 5 .*part-0.* and row 3000 .*part-2",
        ),
        (lambda ids: ids.__setitem__(9000, None), r"no id in row 1000 .*part-2"),
    ],
)
def test_bad_ids_are_named_by_their_place(build, tmp_path, change, message):
    change(ids := list(map(str, range(len(ROWS)))))
    with pytest.raises(ValueError, match=message):
        build(write_parts(tmp_path / "parts", pa.table({"id": ids, "vector": list(ROWS)})))


def test_bad_input_and_too_little_room_are_refused(build, tmp_path, monkeypatch):
    bad = ROWS.copy()
    bad[9731, 2] = np.inf
    np.save(tmp_path / "rows.npy", ROWS)
    for arguments, message in [
        ({"source": bad}, "Row 9731 of vectors has inf"),
        ({"source": abs(ROWS) + np.arange(12_000)[:, None] / 40, "dtype": "uint8"}, r"Row 10\d\d\d .* does not fit"),
        ({"ids": np.arange(12_000) % 11_999}, "0 is given twice, for row 0 and row 11999"),
        ({"ids": [1, 2]}, "12000 vectors but 2 ids"),
        ({"memory": "lots"}, "a size such as 2GB"),
        ({"memory": "100kB"}, "needs 2 MB of memory"),
        ({"recall": 0.9, "method": "graph"}, "A graph of 12,000 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            build(**arguments)
    with pytest.raises(ValueError, match="also an input"):
        nearbound.build(tmp_path / "rows.npy", tmp_path / "rows.npy")
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10**6))
    with pytest.raises(OSError, match="about 3 MB of disk, but only 1 MB is free") as caught:
        build()
    assert caught.value.errno == errno.ENOSPC and os.listdir(tmp_path) == ["rows.npy"]


def test_sizes():
    assert list(map(budget.memory_size, ["2GB", "1.5 GiB", "600m", 10**9, 2e9])) == [2e9, 1.5 * 2**30, 6e8, 1e9, 2e9]


STAGES = ["Reading rows", "Finding centres", "Encoding", "Ordering codes", "Finishing the file"]


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("ending", ["ctrl-c", "kill"])
def test_an_interrupted_build_leaves_the_old_file_and_nothing_else(build, tmp_path, stage, ending):
    def interrupt(reached, *_):
        if reached == stage and ending == "kill":
            os.kill(os.getpid(), 9)
            time.sleep(60)
        if reached == stage:
            raise KeyboardInterrupt

    build(ROWS[:5])
    if ending == "ctrl-c":
        with pytest.raises(KeyboardInterrupt), reporting(interrupt):
            build(threads=1)
    elif sys.platform != "linux":
        pytest.skip("elsewhere the next save removes a killed one's draft")
    elif child := os.fork():
        assert os.waitpid(child, 0)[1] == 9
    else:
        try:
            with reporting(interrupt):
                build(threads=1)
        finally:
            os._exit(1)
    assert os.listdir(tmp_path) == ["index"] and len(nearbound.load(tmp_path / "index", verify=True)) == 5


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_process_stays_within_its_memory(python, tmp_path):
    np.save(
        tmp_path / "rows.npy", np.tile(embeddings(50_000, 96), (8, 1)) + np.arange(400_000, dtype="f4")[:, None] % 8
    )
    script = """
        import re, numpy as np, nearbound
        from nearbound.streaming import budget
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
        budget._PROGRAM = budget._LEAST_WORKING = 0
        nearbound.build(np.load("rows.npy", "r")[:9000].copy(), "warm", "5MB", recall=0.9)
        open("/proc/self/clear_refs", "w").write("5")
        before = peak()
        nearbound.build("rows.npy", "index", "60MB", recall=0.9)
        print(peak() - before)
    """
    assert int(python(script).stdout) < 60e6 < (tmp_path / "index").stat().st_size / 3
