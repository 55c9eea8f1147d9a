"""Searches that prepare only what one job repays must still keep the promised recall."""

import numpy as np
import pytest
from oracle import Truth
from samples import embeddings

import nearbound
from nearbound.index.searchers import MostRows
from nearbound.methods import planner
from nearbound.methods.calibration import recalls

ROWS, QUERIES = np.split(embeddings(31_000, 32), [30_000])


@pytest.fixture
def built(monkeypatch):
    """The planners that get built."""
    made, build = [], planner.build
    monkeypatch.setattr(planner, "build", lambda *given: made.append(build(*given)) or made[-1])
    return made


def test_similar_calibrates_for_its_own_k_alone(built):
    found = nearbound.similar(ROWS, 15, recall=0.9)
    assert {name: list(curves) for name, curves in built[0].curves.items()} == {"partitions": [16]}
    truth = nearbound.similar(ROWS, 15)
    assert not (truth.ids == np.arange(len(ROWS))[:, None]).any()
    assert 0.9 <= recalls(found.distances, truth.distances).mean() < 1


def test_similar_gains_from_the_rows_that_found_each_row(monkeypatch):
    found = nearbound.similar(ROWS, 8, recall=0.8)
    monkeypatch.setattr("nearbound.methods.mutual.offer_back", lambda *_: None)
    alone = nearbound.similar(ROWS, 8, recall=0.8)
    assert (found.distances <= alone.distances).all() and (found.distances < alone.distances).any(axis=1).mean() > 0.1
    Truth(ROWS[:100], ROWS, "cosine").recall((found.ids[:100], found.distances[:100]), 8)  # in order, and none twice
    np.testing.assert_array_equal(found.distances[:, -1], nearbound.distance(ROWS, ROWS[found.ids[:, -1]]))
    assert not (found.ids == np.arange(len(ROWS))[:, None]).any()


def test_a_search_is_approximate_only_where_that_pays(built):
    np.testing.assert_equal(*(tuple(nearbound.search(QUERIES, ROWS, recall=recall)) for recall in (0.9, 1)))
    assert not built
    queries = ROWS[:20_000] + 0.3 * ROWS[-20_000:]
    found, truth = (nearbound.search(queries, ROWS, recall=recall).distances for recall in (0.9, 1))
    assert 0.9 <= recalls(found, truth).mean() < 1


def test_a_wide_even_filter_is_first_searched_among_all_rows(monkeypatch):
    index = nearbound.Index(ROWS, recall=0.9, metadata={"odd": np.arange(len(ROWS)) % 3 > 0, "up": ROWS[:, 0] > 0})
    used, nearest = [], MostRows.nearest
    monkeypatch.setattr(MostRows, "nearest", lambda *given: used.append(1) or nearest(*given))
    for column, is_even in (("up", False), ("odd", True)):
        found, truth = (index.search(QUERIES, where={column: True}, recall=recall) for recall in (0.9, 1))
        assert bool(used) == is_even
        assert all(found.metadata[column].to_pylist())
        assert recalls(found.distances, truth.distances).mean() >= 0.9
