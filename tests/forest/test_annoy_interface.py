"""The drop-in behaves as Annoy does, except that it raises where Annoy crashes or corrupts."""

import copy
import mmap
import os
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import annoy
import numpy as np
import pytest
from samples import embeddings

from nearbound.annoy import AnnoyIndex, storage

METRICS = ["angular", "euclidean", "manhattan", "dot", "hamming"]


def filled(kind=AnnoyIndex, metric="euclidean", rows=((0, 0), (3, 4), (1, 0), (5, 5), (9, 1), (2, 7)), trees=None):
    index = kind(len(rows[0]), metric)
    for item, vector in enumerate(rows):
        index.add_item(item, vector)
    if trees is not None:
        index.build(trees)
    return index


class Indexed:
    """Has a length and items, and nothing else."""

    def __len__(self):
        return 2

    def __getitem__(self, place):
        return [1.5, 2][place]


def outcome(index, calls):
    results = []
    for call in calls.split(";"):
        try:
            results.append(eval(call, {"index": index, "np": np, "Indexed": Indexed, "copy": copy, "pickle": pickle}))
        except Exception as error:
            results.append(OSError if isinstance(error, OSError) else type(error))
    return results


SCRIPTS = [
    "index.f; index.get_n_items(); index.get_n_trees(); index.get_distance(0, 1); index.get_item_vector(1); len(index)",
    "index.get_nns_by_item(0, 3); index.get_nns_by_vector([0, 0], 3, include_distances=True); index.save('a.ann')",
    "index.build(3); index.build(3); index.get_n_trees(); index.unbuild(); index.get_n_trees(); index.build(2, 1)",
    "index.unbuild(); index.build(0); index.get_n_trees(); index.get_nns_by_item(0, 3)",
    "index.build(n_trees=4, n_jobs=0); index.get_n_trees()",
    "index.build(3); index.unbuild(); index.add_item(9, [1, 1]); index.build(9); index.get_nns_by_item(9, 20)",
    "index.build(9); index.get_nns_by_item(0, 0); index.get_nns_by_item(0, 3, 0); index.get_nns_by_item(0, -1)",
    "index.build(9); index.get_nns_by_item(i=0, n=2, search_k=-5, include_distances=True); index.get_nns_by_item(6, 1)",
    "index.build(9); index.get_nns_by_vector(vector=(0, 1), n=np.int8(9)); index.get_nns_by_vector(v=[0, 0], n=1)",
    "index.build(9); index.get_nns_by_item(0, 1.0); index.get_nns_by_item(0, 2**31); index.get_nns_by_item(0, 1, None)",
    "index.get_nns_by_item(0, '1'); index.get_nns_by_vector([0], 1); index.get_nns_by_item(-1, 1)",
    "index.build(3); index.save('a.ann'); index.add_item(0, [1, 1]); index.build(1); index.unbuild()",
    "index.build(3); index.save('a.ann', True); index.save(fn='b.ann'); index.load('a.ann', prefault=True)",
    "index.build(3); index.save('a.ann'); index.set_seed(3); index.get_n_trees(); index.get_item_vector(4)",
    "index.build(3); index.unload(); index.get_n_items(); index.get_n_trees(); index.add_item(0, [1, 2]); "
    "index.build(1); index.unbuild(); index.build(1); index.get_nns_by_item(0, 5)",
    "index.load('missing.ann'); index.load(b'a'); index.build(1); index.save('no/folder.ann'); index.save(b'a')",
    "index.add_item(-1, [0, 0]); index.add_item(1.0, [0, 0]); index.add_item('1', [0, 0])",
    "index.add_item(None, [0, 0])",
    "index.add_item(2**31, [0, 0]); index.add_item(np.int64(7), np.array([1, 2])); index.get_item_vector(np.uint8(7))",
    "index.add_item(0, [1]); index.add_item(0, [1, 2, 3]); index.add_item(0, np.ones((1, 2))); index.get_n_items()",
    "index.add_item(0, Indexed()); index.get_item_vector(0); index.add_item(0, range(2)); index.get_item_vector(0)",
    "index.add_item(i=0, vector={0: 0.1, 1: 1e39}); index.get_item_vector(0); index.add_item(0, [None, 1])",
    "index.add_item(0, np.arange(4, dtype='f4')[::2]); index.add_item(1, np.ones(2, '>f4')); index.get_distance(0, 1)",
    "index.add_item(20, [1, 1]); index.get_n_items(); index.get_item_vector(10); index.build(9); "
    "index.get_nns_by_item(10, 50)",
    "index.get_item_vector(6); index.get_item_vector(-1); index.get_item_vector(i=0); index.get_distance(0, 6)",
    "index.set_seed(-5); index.set_seed(2**31); index.set_seed(seed=1); index.verbose(0); index.verbose('yes')",
    "pickle.dumps(index); copy.deepcopy(index)",
    "type(index)(2, 'cosine'); type(index)(2, None); type(index)('2', 'dot'); type(index)(f=3, metric='dot').f",
]


@pytest.mark.parametrize("calls", SCRIPTS)
def test_calls_end_as_in_annoy(calls, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert outcome(filled(), calls) == outcome(filled(annoy.AnnoyIndex), calls)


@pytest.mark.parametrize("vector", [5, {1, 2}, ["a", "b"]])
def test_type_errors_have_annoys_texts(vector):
    errors = []
    for kind in (AnnoyIndex, annoy.AnnoyIndex):
        with pytest.raises(TypeError) as caught:
            kind(2, "dot").add_item(0, vector)
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


@pytest.mark.parametrize(
    ("metric", "a", "b", "distance"),
    [
        ("angular", [1, 0], [0, 2], 1.41421),
        ("angular", [0, 0], [0, 0], 1.41421),
        ("euclidean", [0, 0], [3, 4], 5),
        ("manhattan", [0, 0], [3, 4], 7),
        ("dot", [1, 2], [3, 4], 11),
        ("hamming", [1, 0, 0.5, 0.6], [0, 0, 1, 1], 2),
    ],
)
def test_distances_follow_annoys_conventions(metric, a, b, distance):
    index = filled(AnnoyIndex, metric, [a, b], 2)
    ids, distances = index.get_nns_by_vector(a, 2, include_distances=True)
    assert index.get_distance(0, 1) == distances[ids.index(1)] == pytest.approx(distance, abs=1e-5)
    assert index.get_item_vector(0) == filled(annoy.AnnoyIndex, metric, [a]).get_item_vector(0)


@pytest.mark.every_path
@pytest.mark.parametrize("metric", ["dot", "hamming"])
@pytest.mark.parametrize("odd", [0.5, 0.5 + 1e-9, 0.51, -0.0, 1e39, 1e-50, 0, 1, True, False, 2, np.float64(0.7)])
def test_a_list_is_stored_as_annoy_stores_it(metric, odd):
    vector = np.random.default_rng(0).random(70).tolist()
    vector[3] = vector[69] = odd
    ours, theirs = (filled(kind, metric, [[1.0] * 70, [1.0] * 70]) for kind in (AnnoyIndex, annoy.AnnoyIndex))
    ours.add_item(0, vector), theirs.add_item(0, vector)
    for wrong in ([*[0.0] * 69, "0"], [0.0] * 69, [0.0] * 71):
        with pytest.raises((TypeError, IndexError)):
            ours.add_item(0, wrong)
    assert [ours.get_item_vector(item) for item in (0, 1)] == [theirs.get_item_vector(item) for item in (0, 1)]


def test_the_default_metric_warns_and_subclasses_work():
    class Named(AnnoyIndex):
        def __init__(self, name):
            super().__init__(2)
            self.name = name

    with pytest.warns(FutureWarning, match="angular"):
        index = Named("a")
    index.add_item(0, [1, 0]), index.add_item(1, [-3, 0])
    assert index.get_distance(0, 1) == 2


def test_what_corrupts_annoy_is_refused_and_loses_nothing(tmp_path):
    index = filled(trees=3)
    with pytest.raises(Exception, match="unbuild"):
        index.add_item(6, [1, 1])
    with pytest.raises(Exception, match="before adding"):
        filled().on_disk_build(tmp_path / "late.ann")
    with pytest.raises(OSError, match="no trees"):
        filled(trees=0).save(tmp_path / "bare.ann")
    with pytest.raises(ValueError, match="at least 1"):
        AnnoyIndex(0, "dot")
    with pytest.raises(ValueError, match="-1 or more"):
        filled(trees=-2)
    with pytest.raises(OSError):
        index.load(tmp_path / "missing.ann")
    assert index.get_nns_by_item(0, 9, 99) == [0, 2, 1, 3, 5, 4] and not list(tmp_path.iterdir())


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.filterwarnings("error")
def test_awkward_items_leave_the_others_searchable(metric):
    rows = embeddings(900, 5) + 0.4
    rows[::3], rows[1::50], rows[4], rows[7, 2], rows[10] = rows[0], 0, np.nan, np.inf, 3e38
    index = filled(AnnoyIndex, metric, rows, 4)
    for query in (4, 7, 10, 1):
        assert sorted(index.get_nns_by_item(query, -1)) == list(range(900))
    for query in (0, 1, 2, 5, 11):
        ids, distances = index.get_nns_by_item(query, 900, -2, True)
        assert index.get_nns_by_item(query, 9, -2, True) == (ids[:9], distances[:9])


@pytest.mark.parametrize("metric", ["angular", "euclidean", "manhattan", "hamming"])
@pytest.mark.parametrize("offset", [0, 300])
def test_one_tree_leads_every_item_to_itself(metric, offset):
    rows = embeddings(3000, 70) + (0.5 if metric == "hamming" else offset)
    index = filled(AnnoyIndex, metric, rows, 1)
    assert all(index.get_nns_by_item(item, 1, 1, True)[1] == [0] for item in range(3000))


def test_trees_follow_the_seed_and_not_the_threads(tmp_path):
    def file(seed, jobs, trees):
        index = filled(AnnoyIndex, "angular", embeddings(800, 6))
        index.set_seed(seed), index.build(trees, jobs), index.save(tmp_path / "a.ann")
        return (tmp_path / "a.ann").read_bytes()

    assert file(1, 1, 9) == file(1, 3, 9) != file(2, 1, 9)
    assert file(1, 1, -1) == file(1, 3, -1)
    assert 2 <= len(file(1, 1, -1)) / (800 * 36) < 2.6


def test_on_disk_build_makes_the_same_file(tmp_path):
    rows, path = embeddings(700, 6), str(tmp_path / "disk.ann")
    filled(AnnoyIndex, "dot", rows, 5).save(tmp_path / "memory.ann")
    index, reader = AnnoyIndex(6, "dot"), AnnoyIndex(6, "dot")
    assert index.on_disk_build(path)
    for item, vector in enumerate(rows):
        index.add_item(item, vector)
    assert index.build(5) and index.save(path) and index.save(tmp_path / "copy.ann")
    assert len({(tmp_path / name).read_bytes() for name in ("disk.ann", "memory.ann", "copy.ann")}) == 1
    if os.name != "posix":  # Windows has no modes, and cannot replace a mapped file
        return
    assert os.stat(path).st_mode & 0o777 == 0o600
    reader.load(path)
    before = reader.get_nns_by_item(0, 700)
    index.unbuild(), index.add_item(700, rows[0] * 99), index.build(2)
    assert reader.get_nns_by_item(0, 700) == before  # it keeps the file that it mapped
    assert reader.load(path) and reader.get_nns_by_item(0, 1, -2) == index.get_nns_by_item(0, 1, -2) == [700]


def test_on_disk_build_cuts_no_mapped_file_where_that_is_refused(tmp_path, monkeypatch):
    mappings, rows, cut_to = weakref.WeakSet(), embeddings(70, 6), storage.OnDisk.cut_to

    class Mapping(mmap.mmap):
        def __init__(self, *_):
            mappings.add(self)

    monkeypatch.setattr("nearbound.annoy.index._CAN_CUT_MAPPED_FILES", False)
    monkeypatch.setattr(mmap, "mmap", Mapping)
    monkeypatch.setattr(storage.OnDisk, "cut_to", lambda *given: pytest.fail("mapped") if mappings else cut_to(*given))
    (index := AnnoyIndex(6, "euclidean")).on_disk_build(tmp_path / "disk.ann")
    for item, vector in enumerate(rows):
        index.add_item(item, vector)
    assert index.get_distance(0, 69) == pytest.approx(np.linalg.norm(rows[0].astype(float) - rows[69]))
    assert mappings and index.build(1) and index.get_nns_by_item(69, 1) == [69]


def test_get_distance_follows_the_items():
    index = AnnoyIndex(2, "manhattan")
    for item in (0, 1, 5000, 1):  # which moves them, and then overwrites one
        index.add_item(item, [item, 1 + index.get_n_items()])
        assert index.get_distance(item, np.int64(0)) == item + index.get_item_vector(item)[1] - 1


def test_threads_add_and_search_together(tmp_path):
    rows, index = embeddings(3000, 20), AnnoyIndex(20, "euclidean")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(index.add_item, range(3000), rows))
        index.build(5), index.save(tmp_path / "a.ann")
        expected = [index.get_nns_by_item(item, 5) for item in range(3000)]
        index.load(tmp_path / "a.ann")  # so that codes are made while the threads search
        assert list(pool.map(lambda vector: index.get_nns_by_vector(vector, 5), rows)) == expected
