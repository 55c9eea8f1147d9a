"""Random sequences of changes, filters and saves, against a plain dictionary."""

import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from oracle import METRICS, Truth, options

import nearbound

DIM = 8
SIZES = st.sampled_from([1, 2, 9, 40, 150])
# Each kind is stored in another type, and few values make many ties.
KINDS = st.sampled_from([(0, 4, 1), (-3, 4, 1), (-9, 9, 0.25), (-9, 9, 1 + 2**-20), (-9, 9, 0.1)])
FILTERS = st.sampled_from(
    [
        (None, lambda row: True),
        ({"n": 3}, lambda row: row.get("n") == 3),
        ({"n": None}, lambda row: row.get("n") is None),
        ([("n", ">=", 1)], lambda row: row.get("n", -1) >= 1),
        ([[("n", "<", 9)], [("tags", "in", ["b"])]], lambda row: row.get("n", 9) < 9 or "b" in row.get("tags", ())),
    ]
)


class Machine(RuleBasedStateMachine):
    """`rows` maps each id to its vector and metadata, in stored order."""

    @initialize(
        strings=st.booleans(),
        metric=st.sampled_from(["euclidean", "cosine"]),
        count=st.sampled_from([0, 30, 1500, 12_000]),
        seed=st.integers(0, 99),
    )
    def start(self, strings, metric, count, seed):
        self.strings, self.metric, self.random = strings, metric, np.random.default_rng(seed)
        self.folder, self.rows, self.next = tempfile.TemporaryDirectory(ignore_cleanup_errors=True), {}, 0
        self.index = nearbound.Index(metric=metric)
        self.store(self.index.add, self.fresh(1), (0, 4, 1), True)
        self.remove(1)
        self.add(count, (-9, 9, 0.25), True, False)

    def teardown(self):
        if hasattr(self, "folder"):
            self.folder.cleanup()

    def fresh(self, count):
        self.next += count
        return [f"{n:03}é" if self.strings else n for n in range(self.next - count, self.next)]

    def some(self, count):
        ids = list(self.rows)
        return [ids[n] for n in self.random.permutation(len(ids))[:count]]

    def store(self, method, ids, kind, described, automatic=False):
        vectors = self.random.integers(*kind[:2], (len(ids), DIM)) * kind[2]
        facts = [
            {"n": n, "tags": ["a", "b"][: n % 3]} if described else {}
            for n in self.random.integers(0, 12, len(ids)).tolist()
        ]
        assert method(vectors, None if automatic else ids, facts if described else None).tolist() == ids
        for id, *row in zip(ids, vectors, facts, strict=True):
            self.rows.pop(id, None)
            self.rows[id] = row

    @rule(count=SIZES, kind=KINDS, described=st.booleans(), automatic=st.booleans())
    def add(self, count, kind, described, automatic):
        self.store(self.index.add, self.fresh(count), kind, described, automatic and not self.strings)

    @rule(count=SIZES, kind=KINDS, described=st.booleans())
    def upsert(self, count, kind, described):
        self.store(self.index.upsert, self.fresh(1) + self.some(count), kind, described)

    @rule(count=SIZES)
    def remove(self, count):
        ids = self.some(count)
        assert self.index.remove(ids) == len([self.rows.pop(id) for id in ids])

    @rule(filter=FILTERS.filter(lambda pair: pair[0]), listed=st.booleans())
    def remove_where(self, filter, listed):
        ids = self.some(50) if listed else None
        gone = [id for id in (ids if listed else self.rows) if filter[1](self.rows[id][1])]
        assert self.index.remove(ids, where=filter[0]) == len([self.rows.pop(id) for id in gone])

    @rule(way=st.sampled_from(["save", "pickle", "compact"]))
    def reopen(self, way):
        if way == "save":
            self.index.save(path := Path(self.folder.name, f"{self.random.integers(2**62)}.nb"))
            self.index = nearbound.load(path)
        elif way == "pickle":
            self.index = pickle.loads(pickle.dumps(self.index))
        else:
            self.index.compact()

    def check(self, k, keep, **choice):
        ids = [id for id, (_, facts) in self.rows.items() if keep(id, facts)]
        queries = self.random.integers(-3, 4, (3, DIM)).astype(np.float32)
        found = self.index.search(queries, k, **choice)
        assert found.ids.shape == (3, min(k, len(ids)))
        if not ids:
            return
        places = np.vectorize({id: n for n, id in enumerate(ids)}.__getitem__, otypes=[int])
        truth = Truth(queries, np.array([self.rows[id][0] for id in ids]), self.metric)
        truth.check_nearest((places(found.ids), found.distances), min(k, len(ids)))
        assert found.metadata["n"].to_pylist() == [self.rows[id][1].get("n") for id in found.ids.ravel().tolist()]
        for query, *line in zip(queries, *found, strict=True):
            np.testing.assert_equal(list(self.index.search(query, k, **choice)), line)
        radius = float(found.distances[0, -1])
        near = self.index.within(queries, radius, **choice)
        truth.check_within([(places(each.ids), each.distances) for each in near], radius)

    @rule(k=st.sampled_from([1, 10, 200]), filter=FILTERS, only=st.none() | SIZES, exclude=st.none() | SIZES)
    def search(self, k, filter, only, exclude):
        only, exclude = (count and set(self.some(count)) for count in (only, exclude))

        def keep(id, facts):
            return filter[1](facts) and (only is None or id in only) and id not in (exclude or ())

        self.check(k, keep, where=filter[0], only=only, exclude=exclude)

    @precondition(lambda self: self.rows)
    @rule(count=SIZES)
    def get_and_similar(self, count):
        ids = self.some(count)
        vectors, metadata = self.index.get(ids)
        np.testing.assert_array_equal(vectors, [self.rows[id][0] for id in ids])
        assert metadata["tags"].to_pylist() == [self.rows[id][1].get("tags") for id in ids]
        expected = self.index.search(vectors[0], 5, exclude=ids[0])
        np.testing.assert_equal(list(self.index.similar(ids[0], 5)), list(expected))

    @invariant()
    def agrees(self):
        assert self.index.ids.tolist() == list(self.rows) and len(self.index) == len(self.rows)
        if len(self.rows) < 3000:
            self.check(4, lambda id, facts: True)


TestAgainstADictionary = Machine.TestCase
TestAgainstADictionary.settings = settings(
    max_examples=40, stateful_step_count=20, deadline=None, derandomize=True, database=None
)


@pytest.mark.parametrize("metric", METRICS)
def test_every_metric_changes_and_saves(metric, tmp_path):
    rows = np.random.default_rng(0).integers(0, 3, (1560, DIM)).astype(np.float32)
    index = nearbound.Index(rows[:1500], metadata={"odd": np.arange(1500) % 2}, method="plain", **options(metric))
    index.add(rows[1500:], metadata={"odd": np.arange(60) % 2})
    index.remove([1, 3])
    truth = Truth(rows[:4], rows[5::2], metric)
    for _ in range(2):
        ids, distances = index.search(rows[:4], where={"odd": 1})
        truth.check_nearest(((ids - 5) // 2, distances), 10)
        index.save(tmp_path / metric)
        facts, index = index.describe(), nearbound.load(tmp_path / metric)
        assert index.describe() == facts
