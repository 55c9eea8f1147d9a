"""On a real Ray of two nodes, shards answer as one index does. They are in one file so that they share that Ray."""

import gc
import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
import pytest
from fastapi.testclient import TestClient
from numpy.testing import assert_array_equal

import nearbound
from nearbound.cli.app import run
from nearbound.distributed import ShardedIndex, build, repeats
from nearbound.distributed.cluster import working_nodes
from nearbound.distributed.manifest import shard_path
from nearbound.files.errors import BadFile
from nearbound.server.app import create_app

pytestmark = pytest.mark.usefixtures("cluster")

RANDOM = np.random.default_rng(0)
VECTORS = RANDOM.integers(-1, 2, (301, 4)).astype(np.float32)  # few values, so ties cross the shards
QUERIES = RANDOM.integers(-1, 2, (20, 4)).astype(np.float32)
IDS = [f"item-{n}" for n in RANDOM.permutation(301)]
METADATA = {"year": 2000 + np.arange(301) % 25, "lang": [None] * 200 + ["ko"] * 101}


def assert_same(ours, theirs):
    assert ours.ids.dtype == theirs.ids.dtype
    assert_array_equal(ours.ids, theirs.ids, strict=True)
    assert_array_equal(ours.distances, theirs.distances, strict=True)
    assert ours.to_table().equals(theirs.to_table())


@pytest.fixture(scope="module")
def whole():
    return nearbound.Index(VECTORS, "euclidean", IDS, METADATA)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("shards") / "items.nearbound"


@pytest.fixture(scope="module")
def sharded(cluster, path):
    with build(VECTORS, path, metric="euclidean", ids=IDS, metadata=METADATA) as sharded:
        yield sharded


def on_actor(actor, function):
    import ray

    return ray.get(actor.__ray_call__.remote(lambda _: function()))


def node_of(actor):
    import ray

    return on_actor(actor, lambda: ray.get_runtime_context().get_node_id())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"where": {"lang": "ko"}},  # no row of the first shard
        {"where": [("year", ">=", 2020)], "exclude": IDS[::2]},
        {"where": pc.field("year") < 2002},
        {"where": {"year": 1900}},
        {"only": [IDS[0], IDS[150], IDS[300], "unknown"]},
    ],
)
def test_searches_equal_those_of_one_index(sharded, whole, options):
    def answers(index):
        yield from (index.search(QUERIES, k, **options) for k in (1, 10, 200, 1000))
        yield from (index.search(queries, **options) for queries in (QUERIES[0], QUERIES[:0]))
        yield from (index.similar(ids, 5, **options) for ids in (None, IDS[150], IDS[1:4], []))
        yield from index.within(QUERIES, 1, **options)

    expected = list(answers(whole))  # first, or both actors would compile the same kernels at once
    for ours, theirs in zip(answers(sharded), expected, strict=True):
        assert_same(ours, theirs)


def test_the_shards_are_ordinary_indexes_on_both_nodes(sharded, whole, path):
    wanted = [IDS[300], IDS[0], IDS[300]]
    assert_array_equal(sharded.ids, whole.ids)
    assert_array_equal(sharded.get(wanted).vectors, whole.get(wanted).vectors, strict=True)
    assert sharded.get(wanted).metadata.equals(whole.get(wanted).metadata)
    assert IDS[200] in sharded and "unknown" not in sharded and 5 not in sharded
    assert_same(pickle.loads(pickle.dumps(sharded.search(QUERIES))), whole.search(QUERIES))

    assert {**sharded.describe(), "bytes": 0} == {**whole.describe(), "bytes": 0, "shards": [150, 151]}
    assert nearbound.load(next(path.parent.glob("*.shards-*/1.nearbound"))).ids.tolist() == IDS[150:]
    assert [node_of(actor) for actor in sharded._actors] == [node for node, _ in working_nodes()]


@pytest.mark.parametrize(
    "call",
    [
        lambda index: index.search([1, 2]),
        lambda index: index.search([[0] * 4, [0, 0, 0, np.nan]]),
        lambda index: index.search(QUERIES, 0),
        lambda index: index.search(QUERIES, recall=2),
        lambda index: index.search(QUERIES, where={"colour": "red"}),
        lambda index: index.search(QUERIES, only=[1]),
        lambda index: index.similar([IDS[0], "a", "b"]),
        lambda index: index.get(7),
    ],
)
def test_errors_are_those_of_one_index(sharded, whole, call):
    with pytest.raises((ValueError, TypeError)) as theirs:
        call(whole)
    with pytest.raises(theirs.type) as ours:
        call(sharded)
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize("count", [10_000, 40_000], ids=["in pieces", "stored"])
def test_large_batches_arrive_whole(sharded, whole, count):
    queries = np.random.default_rng(1).integers(-9, 9, (count, 4)).astype(np.float32)
    assert_same(found := sharded.search(queries, 1), whole.search(queries, 1))
    assert found.ids.flags.writeable and found.distances.flags.writeable


def test_integer_ids_are_sought_in_every_shard_that_could_hold_them(tmp_path):
    ids = np.array([5, -7, 20, 10, 11, 12])  # the second shard's lie among the first's
    index = build(VECTORS[:6], tmp_path / "items", 2, ids=ids)
    for rows in ([0], [1], [2], [3], [5, 0], [4, 2, 1]):
        assert_array_equal(index.get(ids[rows]).vectors, VECTORS[rows])
    assert index._holders(ids[:2]) == [0] and not any(id in index for id in (-8, 6, 21, "5"))


def files_beside(path):
    return sorted(file for file in path.parent.rglob("*") if not file.name.endswith(".lock"))


def test_a_failed_build_leaves_the_old_index_and_no_litter(sharded, path):
    before, bad = (files_beside(path), path.read_bytes()), VECTORS.copy()
    bad[290, 1] = np.inf
    with pytest.raises(ValueError, match="Row 290 of vectors has inf"):
        build(bad, path)
    assert (files_beside(path), path.read_bytes()) == before


def test_building_again_removes_only_its_own_earlier_shards(tmp_path):
    path, copy = tmp_path / "a", tmp_path / "b"
    build(VECTORS[:1], path, 2)
    first = nearbound.load(path)
    copy.write_bytes(path.read_bytes())
    build(VECTORS[:2], copy, 1)
    first.verify()

    build(VECTORS[:3], path, 1)
    assert len(list(tmp_path.glob("a.shards-*"))) == 1
    with pytest.raises(BadFile, match="open it again"):
        first.verify()
    shard = next(tmp_path.glob("a.shards-*/0.nearbound"))
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(BadFile, match="cut short"):
        nearbound.load(path, verify=True)


def test_the_commands_build_from_a_folder_and_search_the_shards(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    table = pa.table({"vector": VECTORS.tolist(), **METADATA})
    for number, first in enumerate(range(0, 301, 110)):  # a shard ends in the middle of a file
        pyarrow.parquet.write_table(table[first : first + 110], f"data/{number}.parquet", row_group_size=30)

    def output(*arguments, status=0):
        with pytest.raises(SystemExit, match=f"^{status}$"):
            run(arguments)
        return capsys.readouterr()

    output("build", "data", "-o", "one", "--scale")
    output("build", "data", "-o", "many", "--scale", "--shards", "2")
    one, many = (output("similar", name, "--where", "year>2010", "--show", "all").out for name in ("one", "many"))

    assert many == one and "\n300,1," in many  # automatic ids count on through the shards
    assert "read-only" in output("remove", "many", "--id", "1", status=1).err


def test_a_dataset_gives_its_columns_and_an_id_in_two_shards_is_refused(tmp_path):
    import ray.data

    def dataset(ids):
        rows = pa.table({"v": VECTORS.tolist(), "name": ids, "year": METADATA["year"], "unwanted": ids})
        return ray.data.from_arrow([rows[:100], rows[100:]])

    options = {"columns": "v", "id_column": "name", "exclude": "unwanted"}
    with pytest.raises(ValueError, match=f"The id '{IDS[7]}' is given twice, for row 7 and row 299"):
        build(dataset([*IDS[:299], IDS[7], IDS[3]]), tmp_path / "items", **options)
    assert not files_beside(tmp_path / "items")

    whole = nearbound.Index(VECTORS, ids=IDS, metadata={"year": METADATA["year"]})
    assert_same(build(dataset(IDS), tmp_path / "items", **options).search(QUERIES), whole.search(QUERIES))


def test_ids_that_only_share_a_hash_are_no_repeat(sharded):
    shares = [np.array([[5, 6], [1, 2]], np.uint64), np.array([[5], [160]], np.uint64)]
    assert repeats.first_repeat(sharded._folder, [0, 150, 301], *shares) is None


def test_the_server_serves_shards(sharded, whole, path):
    with TestClient(create_app(path), base_url="http://localhost", client=("127.0.0.1", 0)) as client:
        answer = client.post("/similar", json={"id": IDS[0], "where": {"lang": "ko"}, "metadata": True}).json()
    found = whole.similar(IDS[0], where={"lang": "ko"})
    assert (answer["ids"], answer["metadata"]) == (found.ids.tolist(), found.metadata.to_pylist())


def during_a_search(sharded, actor, marker, disturb):
    """Search, and call `disturb` with the actor's process id once its shard has the queries and has not answered."""

    def stall(shard):
        def search(*_, **__):
            marker.touch()
            time.sleep(600)

        shard._index.search = search  # in this process only: a restarted actor searches as usual

    actor.__ray_call__.remote(stall)
    pid = on_actor(actor, os.getpid)
    with ThreadPoolExecutor(1) as pool:
        searching = pool.submit(sharded.search, QUERIES)
        while not (marker.exists() or searching.done()):
            time.sleep(0.02)
        marker.unlink()
        disturb(pid)
        return searching.result()


def kill(pid):
    psutil.Process(pid).kill()


def test_a_worker_that_is_killed_in_a_search_is_restarted_from_its_file(sharded, whole, tmp_path):
    sharded.search(QUERIES)
    actor, shard = sharded._actors[1], shard_path(sharded._folder, 1)
    before = on_actor(actor, os.getpid)

    assert_same(during_a_search(sharded, actor, tmp_path / "begun", kill), whole.search(QUERIES))
    assert on_actor(actor, os.getpid) != before

    shard.rename(tmp_path / "away")
    with pytest.raises(BadFile, match=r"1\.nearbound is missing"):  # and not the other shard's half of the answer
        during_a_search(sharded, actor, tmp_path / "begun", kill)
    (tmp_path / "away").rename(shard)
    assert_same(sharded.search(QUERIES), whole.search(QUERIES))
    assert node_of(actor) == working_nodes()[1][0]


def test_a_stalled_shard_is_an_error_after_the_timeout(sharded, monkeypatch):
    sharded.search(QUERIES)
    sharded._actors[0].__ray_call__.remote(lambda _: time.sleep(1))
    monkeypatch.setattr(sharded, "timeout", 0.01)
    with pytest.raises(TimeoutError, match="Not every shard"):
        sharded.search(QUERIES)


def test_a_shard_moves_when_its_node_is_lost_in_a_search(cluster, sharded, whole, tmp_path):
    """It comes last, as it leaves one node."""
    sharded.search(QUERIES)
    (node,) = cluster.worker_nodes
    (actor,) = (actor for actor in sharded._actors if node_of(actor) == node.node_id)

    found = during_a_search(sharded, actor, tmp_path / "begun", lambda _: cluster.remove_node(node, False))

    assert_same(found, whole.search(QUERIES))
    pid = on_actor(actor, os.getpid)
    assert node_of(actor) == cluster.head_node.node_id

    with pytest.raises(ValueError) as _kept:
        sharded.search([1, 2])
    del actor
    gc.collect()  # errors in earlier tests hold those tests' own handles
    sharded.close()
    assert not psutil.wait_procs([psutil.Process(pid)] if psutil.pid_exists(pid) else [], timeout=120)[1]


def test_an_ordinary_index_is_not_taken_for_shards(whole, tmp_path):
    whole.save(tmp_path / "one")
    with pytest.raises(BadFile, match="has no shards"):
        ShardedIndex(tmp_path / "one")
