"""Saved files: what they hold, what damage does, and what a failed save leaves."""

import errno
import json
import os
import platform
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from oracle import Truth, assert_identical
from samples import embeddings

import nearbound
from nearbound import Index
from nearbound.files import container
from nearbound.files.container import Container, write_container
from nearbound.files.errors import BadFile
from nearbound.files.replacing import replacing
from nearbound.runtime import instructions

KEPT = Path(__file__).parent / "version1"
ANSWERS = json.loads((KEPT / "answers.json").read_text())
ROWS = embeddings(3000, 8)
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


def kept(name):
    return KEPT / f"{name}.nearbound"


@pytest.mark.parametrize("name", ANSWERS)
def test_version_1_files_open(name, tmp_path):
    index, expected = nearbound.load(kept(name), verify=True), ANSWERS[name]
    queries, rows = np.array(expected["queries"]), index.get(index.ids).vectors
    found = index.search(queries, 3, where={"third": [0, 1]}, recall=1.0)
    assert found.ids.tolist() == expected["ids"] and index.notes == {"name": name}
    np.testing.assert_allclose(found.distances, expected["distances"], rtol=1e-12)
    facts, queries = index.describe(), rows[:100] if name == "bits" else rows[:100] + np.roll(rows[:100], 1, 0) / 2
    places = np.vectorize({id: n for n, id in enumerate(index.ids.tolist())}.get)
    ids, distances = index.search(queries)
    assert Truth(queries, rows, facts["metric"]).recall((places(ids), distances), 10) >= facts["recall"]
    index.save(tmp_path / "again")
    assert_identical(nearbound.load(tmp_path / "again").search(queries), (ids, distances))


def test_the_kept_files_hold_every_kind_of_record():
    from nearbound.index.saving import RECORDS

    paths = [*map(kept, ANSWERS), KEPT.parents[1] / "sparse" / "version1" / "sparse.nearbound"]
    held = set(re.findall(r'"record": "(\w+)"', json.dumps([Container.open(path).manifest for path in paths])))
    assert set(RECORDS) - held <= {"GapMaxGrid", "SparseScan"}  # each has another's fields
    assert len(Container.open(kept("levels")).arrays["segment0.search.exact.codes.scales"]) > 1
    assert len(Container.open(kept("heads")).arrays["segment0.search.approximate.1.links.nibbles.axes"])
    assert "segment0.search.exact.lists.starts" in Container.open(kept("scan")).arrays


@pytest.mark.parametrize(
    "ids", [["007", "", "\0", "\ud800", "색인"], [2**63 - 1, -(2**63), 0, 5, 1]], ids=["text", "ints"]
)
def test_odd_ids_paths_and_empty_indexes(ids, tmp_path):
    (path := tmp_path / "색인" / "ベクター 1.idx").parent.mkdir()
    Index(metric="euclidean", dtype="float16", seed=3).save(str(path))
    index = nearbound.load(str(path))
    assert index.search([1, 2]).ids.shape == (0,) and index.dim is None and index.describe()["seed"] == 3
    index.add(ROWS[:5], ids, {"n": range(5)})
    index.remove(ids[4])
    index.save(path.with_name("b"))
    index = nearbound.load(path.with_name("b"))
    assert index.search(ROWS[:4], 1).ids[:, 0].tolist() == ids[:4] and index.get(ids[0]).vectors.dtype == np.float16
    index.remove(index.ids)
    index.save(path)
    assert nearbound.load(path).describe() == index.describe()


@pytest.mark.parametrize("method", ["plain", "scan", "graph", "forest"])
def test_removed_rows_leave_no_trace(method, tmp_path):
    names, rows = [f"a long name, number {n}." for n in range(1600)], ROWS[:1600]
    table = pl.DataFrame({"text": names, "tags": [[name] for name in names]})
    table = table.with_columns(nested=pl.struct("text", kind=pl.col("text").cast(pl.Categorical)))
    index = Index(rows[:1500], "euclidean", names[:1500], table[:1500], 0.9, method)
    index.add(rows[1500:], names[1500:], table[1500:])
    for gone in (1555, 77):
        index.remove(names[gone])
        index.save(tmp_path / "a")
        data = (tmp_path / "a").read_bytes()
        for row, present in ((gone, False), (gone + 1, True)):
            assert (names[row].encode() in data) == (rows[row].tobytes() in data) == present


def test_a_file_of_many_pieces_equals_its_pickle_and_has_no_spare_bytes(tmp_path):
    index = Index(np.tile(ROWS, (5, 9)), "euclidean", method="plain")
    index.save(tmp_path / "a")
    assert len(data := (tmp_path / "a").read_bytes()) > 2**22 and data == index.__getstate__()[0]
    np.testing.assert_array_equal(nearbound.load(tmp_path / "a", verify=True).get(14_999).vectors, np.tile(ROWS[-1], 9))


def test_safetensors_opens_our_files():
    from safetensors.numpy import load_file

    index = nearbound.load(kept("graph"))
    np.testing.assert_array_equal(load_file(kept("graph"))["segment0.values"][:9], index.get(range(9)).vectors)


def rewritten(path, **changes):
    old = Container.open(kept("plain"))
    with path.open("wb") as file:
        write_container(file, {**old.manifest, **changes}, {k: v for k, v in old.arrays.items() if "padding" not in k})


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda path: path.write_bytes(b"\x93NUMPY" + bytes(200)), "not a nearbound file"),
        (lambda path: path.write_bytes(b"\xff" * 8 + kept("plain").read_bytes()[8:]), "runs past its end"),
        (lambda path: path.write_bytes(kept("plain").read_bytes() + b"\n"), "is damaged"),
        (lambda path: rewritten(path, kind="Novelty"), "Novelty.*Upgrade"),
        (lambda path: rewritten(path, metric="novel"), "novel.*Upgrade"),
    ],
)
def test_foreign_files_are_named(make, message, tmp_path):
    make(tmp_path / "odd.bin")
    with pytest.raises(BadFile, match=f"odd.bin.*{message}"):
        nearbound.load(tmp_path / "odd.bin")


def test_a_newer_version_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", 2)
        rewritten(tmp_path / "a")
    with pytest.raises(BadFile, match=r"version 2.*Upgrade"):
        nearbound.load(tmp_path / "a")


def test_every_cut_and_every_change_to_the_header_is_refused():
    data = np.fromfile(kept("plain"), np.uint8)
    for size in range(len(data)):
        with pytest.raises(BadFile):
            Container(data[:size], "cut")
    for place in range(8 + int.from_bytes(data[:8], "little")):
        for bit in (1, 2 << place % 7):
            data[place] ^= bit
            with pytest.raises(BadFile):
                Container(data, "flipped")
            data[place] ^= bit


def uses(ids, queries, folder):
    """Each way to read an index, as a function that gives something to compare."""

    def resaved(index):
        index.save(folder / "resaved")
        return list(nearbound.load(folder / "resaved", verify=True).get(ids))

    def changed(change):
        return lambda index: (change(index), list(index.search(queries, recall=1.0)), list(index.get(ids[1:])))

    def repeated(index, **choice):
        return [list(index.search(query, **choice)) for query in queries[:12]]

    return [
        lambda index: list(index.search(queries)),
        lambda index: index.search(queries, recall=1.0).to_table(),
        repeated,
        lambda index: repeated(index, recall=1.0, exclude=ids[:3]),
        lambda index: [list(index.search(queries, where={"third": 1})), repeated(index, where={"third": 1})],
        lambda index: list(index.search(queries, only=ids[::2])),
        lambda index: [list(found) for found in index.within(queries[:9], index.search(queries[0]).distances[-1])],
        lambda index: list(index.get(ids)),
        lambda index: list(index.similar(ids[::7], 3)),
        changed(lambda index: (index.remove(ids[0]), index.compact())),
        changed(lambda index: index.calibrate(queries)),
        resaved,
    ]


def same(found, expected):
    if isinstance(found, list | tuple):
        return len(found) == len(expected) and all(map(same, found, expected))
    return np.array_equal(found, expected) if isinstance(found, np.ndarray) else found == expected


@pytest.mark.parametrize("name", ["plain", "grid", "levels", "partitions", "graph", "forest"])
def test_damage_to_any_block_gives_an_error_or_the_right_answer(name, tmp_path):
    data, random = np.fromfile(kept(name), np.uint8), np.random.default_rng(0)
    index = nearbound.load(kept(name))
    ways = uses(index.ids, index.get(index.ids[:40]).vectors + 0.25, tmp_path)
    expected = [use(nearbound.load(kept(name))) for use in ways]
    for number, block in enumerate(block for block in Container(data, "").arrays.values() if block.size):
        start = block.ctypes.data - data.ctypes.data
        # One bit among the rows that the queries are near, then one in every few bytes.
        for places in (random.integers(min(block.nbytes, 300), size=1), np.arange(0, block.nbytes, 3)):
            damaged = data.copy()
            damaged[start + places] ^= (1 << random.integers(8, size=len(places))).astype(np.uint8)
            damaged.tofile(path := tmp_path / f"{number}-{len(places)}")
            with pytest.raises(BadFile, match=r"^(?!.*Upgrade).*damaged"):
                nearbound.load(path, verify=True)
            for use, right in zip(ways, expected, strict=True):
                try:
                    index = nearbound.load(path)
                except BadFile:
                    break
                for _ in range(2):  # an error must not make the next try trusting
                    try:
                        assert same(use(index), right)
                        break
                    except (BadFile, KeyError):  # the second try at removing an id finds it gone
                        pass


@posix
def test_saving_over_a_mapped_file_keeps_its_readers_mode_and_links(tmp_path):
    Index(ROWS, "euclidean").save(path := tmp_path / "a")
    (link := tmp_path / "link").symlink_to(path)
    path.chmod(0o640)
    reader, writer = nearbound.load(path), nearbound.load(link)
    writer.save(link)
    writer.remove(range(1, 3000))
    writer.save(link)
    np.testing.assert_array_equal(reader.get(reader.ids).vectors, ROWS)
    assert len(nearbound.load(path)) == 1 and path.stat().st_mode & 0o777 == 0o640 and link.is_symlink()


@posix
def test_a_bad_destination_is_named_and_left_alone(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "pipe", tmp_path / "file" / "a", tmp_path / "missing" / "a"):
        with pytest.raises(OSError) as caught:
            Index().save(path)
        assert caught.value.filename == str(path)
    assert (tmp_path / "pipe").is_fifo() and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("failure", ["write", "fsync", "ctrl-c", "notes", "long notes"])
def test_a_failed_save_keeps_the_old_file(failure, tmp_path, monkeypatch):
    Index(ROWS[:5], "euclidean").save(path := tmp_path / "a")
    index, error = Index(ROWS, "euclidean"), KeyboardInterrupt() if failure == "ctrl-c" else OSError(errno.ENOSPC, "")

    def fail(_):
        raise error

    if failure == "write":
        resource = pytest.importorskip("resource")
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    elif "notes" in failure:
        index.notes["x"], error = (object(), TypeError()) if failure == "notes" else ("x" * 9000, ValueError())
        monkeypatch.setattr(container, "LONGEST_HEADER", 9000)
    else:
        monkeypatch.setattr(os, "fsync", fail)
    try:
        with pytest.raises(type(error), match="notes" if "notes" in failure else None):
            index.save(path)
    finally:
        if failure == "write":
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(nearbound.load(path, verify=True)) == 5 and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("failure", [None, errno.ENOTSUP, errno.EIO])
def test_a_save_flushes_the_drive_where_that_takes_its_own_call(failure, tmp_path, monkeypatch):
    fcntl, path, saved_before = pytest.importorskip("fcntl"), tmp_path / "a", []

    def flush(_, command):
        assert command == fcntl.F_FULLFSYNC
        saved_before.append(path.exists())
        if failure:
            raise OSError(failure, "")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", flush)
    if failure == errno.EIO:
        with pytest.raises(OSError):
            Index(ROWS).save(path)
        assert not list(tmp_path.iterdir())
    else:
        Index(ROWS).save(path)
        assert saved_before == [False, True]  # the file, and then its folder


@posix
def test_racing_saves_leave_one_whole_index(tmp_path):
    indexes, path = [Index(ROWS[:count], "euclidean") for count in (1000, 2000, 3000)], tmp_path / "a"
    with replacing(tmp_path / "slow") as file, ThreadPoolExecutor(3) as pool:
        file.write(bytes(100_000))  # a draft in use must survive the others' tidying
        list(pool.map(lambda index: index.save(path), indexes * 8))
    assert len(nearbound.load(path, verify=True)) in (1000, 2000, 3000) and len(list(tmp_path.iterdir())) == 2


@posix
def test_kills_during_saves_leave_a_whole_index_and_no_heap_of_drafts(tmp_path):
    indexes, path = [Index(np.tile(ROWS, (n, 8)), "euclidean", method="plain") for n in (4, 5)], tmp_path / "a"
    indexes[0].save(path)
    for delay in np.linspace(0.002, 0.06, 20):
        if not (child := os.fork()):
            try:
                for index in indexes * 1000:
                    index.save(path)
            finally:
                os._exit(1)
        time.sleep(delay)
        os.kill(child, 9)
        assert os.waitpid(child, 0)[1] == 9 and len(nearbound.load(path, verify=True)) in (12_000, 15_000)
    indexes[0].save(path)
    assert [file for file in tmp_path.iterdir() if file.stat().st_size] == [path]


ELSEWHERE = """
import sys, numpy as np, nearbound
folder, kept = sys.argv[1:]
rows = np.load(folder + "/rows.npy")
nearbound.Index(rows, "euclidean").save(folder + "/theirs")
np.save(folder + "/exact.npy", list(nearbound.load(folder + "/ours").search(rows[:50] + 0.1)))
graph = nearbound.load(kept)
np.save(folder + "/walked.npy", graph.search(graph.get(graph.ids[:100]).vectors + 0.5).distances)
"""


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="names an x86 instruction set")
def test_files_move_between_instruction_sets(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    (index := Index(ROWS, "euclidean")).save(tmp_path / "ours")
    older = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    environment = os.environ | (older if instructions.has_wide_registers() else {"NUMBA_CPU_NAME": "generic"})
    subprocess.run([sys.executable, "-c", ELSEWHERE, tmp_path, kept("graph")], env=environment, check=True)
    expected = index.search(ROWS[:50] + 0.1)
    assert_identical(nearbound.load(tmp_path / "theirs").search(ROWS[:50] + 0.1), expected)
    np.testing.assert_allclose(np.load(tmp_path / "exact.npy"), list(expected), rtol=1e-14)
    graph = nearbound.load(kept("graph"))
    truth = graph.search(graph.get(graph.ids[:100]).vectors + 0.5, recall=1.0).distances
    assert (np.load(tmp_path / "walked.npy") <= truth[:, -1:] + 1e-12).mean() >= 0.9
