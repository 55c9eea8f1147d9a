"""What only the forest has. tests/approximate and tests/index run it beside the other methods."""

import pickle

import numpy as np
import pytest
from matplotlib.path import Path
from oracle import Truth, assert_identical
from samples import embeddings, sample

from nearbound import Index, build, load
from nearbound.methods.forest.cells import cells


def forest_of(index):
    return index._state.segments[0].whole.planner.approximate[-1]


def leaves_of(forest, number):
    layout, rows, _, words = forest.trees
    if number < rows:
        return [[number]]
    count, links = words[(number - rows) * layout.stride], words[(number - rows) * layout.stride + layout.children :]
    return (
        [links[:count].tolist()] if count <= layout.leaf else leaves_of(forest, links[0]) + leaves_of(forest, links[1])
    )


@pytest.mark.parametrize("shape", ["embeddings", "few values", "float64 huge", "wild norms"])
@pytest.mark.parametrize("split", ["two-means", "random"])
def test_each_tree_holds_every_row_once_in_small_leaves(shape, split):
    rows, queries = sample(shape, 3000, 7, 200)
    index = Index(rows, "euclidean", recall=0.9, method="forest", trees=3, split=split)
    assert len(forest_of(index).trees.roots) == 3
    for root in forest_of(index).trees.roots:
        leaves = leaves_of(forest_of(index), root)
        assert sorted(row for leaf in leaves for row in leaf) == list(range(3000)) and max(map(len, leaves)) <= 32
    assert Truth(queries, rows, "euclidean").recall(index.search(queries), 10) > 0.87


def test_refined_splits_need_fewer_rows_for_a_recall():
    efforts = [
        Index(embeddings(6000, 48), recall=0.9, method="forest", trees=6, split=split)
        ._state.segments[0]
        .whole.planner.choose(10, 0.9, 1)
        .effort
        for split in ("two-means", "random")
    ]
    assert efforts[0] < 0.9 * efforts[1]


def test_its_settings_outlast_saving_and_changes(tmp_path):
    rows = embeddings(9000, 8)
    index = Index(rows[:6000], recall=0.9, method="forest", trees=5, split="random")
    index.save(tmp_path / "a")
    for other in (load(tmp_path / "a"), pickle.loads(pickle.dumps(index))):
        assert_identical(other.search(rows[-50:]), index.search(rows[-50:]))
        for change in (lambda other=other: other.add(rows[6000:8000]), other.compact):
            change(), other.search(rows[0])
            trees = forest_of(other).trees
            assert (trees.rows, len(trees.roots), other.describe()["split"]) == (8000, 5, "random")


def test_a_build_into_a_file_takes_its_settings(tmp_path):
    index = build(embeddings(900, 8), tmp_path / "a", recall=0.9, method="forest", trees=3, split="random")
    assert len(forest_of(index).trees.roots) == 3 and index.describe()["split"] == "random"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trees": 5}, 'only to method="forest"'),
        ({"method": "graph", "split": "random"}, 'only to method="forest"'),
        ({"method": "forest", "split": "best"}, "two-means, random"),
        *(({"method": "forest", "trees": trees}, "whole number from 1") for trees in (0, 2.5, True, 10**6)),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Index(**options)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_the_plot_shows_true_cells_and_those_visited(metric, tmp_path):
    rows, query = embeddings(1500, 2) * 50 + 30, np.array([35.0, 20])
    index = Index(rows, metric, recall=0.9, method="forest")
    forest, frame = forest_of(index), np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * 1e3
    root = int(forest.trees.roots[0])
    inside = [np.flatnonzero(Path(corners).contains_points(rows)).tolist() for corners in cells(forest, root, frame)]
    assert sorted(inside) == sorted(map(sorted, leaves_of(forest, root)))
    figure = index.plot_cells(query)
    figure.savefig(tmp_path / "cells.png", dpi=30)
    shaded, _, nearest, _ = figure.axes[-1].collections
    np.testing.assert_allclose(nearest.get_offsets(), rows[index.search(query).ids])
    covered = np.array([cell.contains_points([query, *nearest.get_offsets()]) for cell in shaded.get_paths()])
    assert covered.any(axis=0).all() and len(covered) < 20 and len(index.plot_cells().axes) == 4


def test_a_plot_needs_a_forest_in_two_dimensions():
    with pytest.raises(ValueError, match="no forest"):
        Index(embeddings(500, 2), method="forest").plot_cells()
    with pytest.raises(ValueError, match="have 3 dimensions"):
        Index(embeddings(500, 3), recall=0.9, method="forest").plot_cells()
    figure = Index(embeddings(500, 2), recall=0.9, method="forest").plot_cells([0, 0], recall=1)
    assert "skips the forest" in figure.get_suptitle()
