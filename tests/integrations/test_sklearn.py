"""The adapters give scikit-learn's own results."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from samples import embeddings
from scipy import sparse
from sklearn import neighbors
from sklearn.cluster import DBSCAN
from sklearn.manifold import TSNE
from sklearn.utils.estimator_checks import parametrize_with_checks

from nearbound.integrations.sklearn import KNeighborsTransformer, NearestNeighbors


@parametrize_with_checks([NearestNeighbors(), KNeighborsTransformer(), KNeighborsTransformer(metric="cosine")])
def test_estimator_checks(estimator, check):
    check(estimator)


def problem(dim, count=700):
    return np.split(embeddings(count + 50, dim).astype(np.float64), [count])


METRICS = [{}, {"p": 1}, {"p": 3}, {"metric": "chebyshev"}, {"metric": "cosine"}, {"metric": "canberra"}]


@pytest.mark.parametrize("options", METRICS, ids=str)
@pytest.mark.parametrize("dim", [3, 40])
def test_neighbours_and_radii(dim, options):
    rows, queries = problem(dim)
    ours, theirs = NearestNeighbors(**options).fit(rows), neighbors.NearestNeighbors(**options).fit(rows)
    radius = theirs.kneighbors(queries)[0].mean()
    for asked in (queries, None, queries, None):  # the second round finds the index built
        (distances, found), (true_distances, truth) = ours.kneighbors(asked), theirs.kneighbors(asked)
        assert_array_equal(found, truth)
        assert_allclose(distances, true_distances, atol=1e-7)
        a, b = (side.radius_neighbors_graph(asked, radius, "distance", sort_results=True) for side in (ours, theirs))
        assert_array_equal(a.indptr, b.indptr)
        assert_array_equal(a.indices, b.indices)
        assert_allclose(a.data, b.data, atol=1e-7)
        assert (ours.radius_neighbors_graph(asked, radius) != theirs.radius_neighbors_graph(asked, radius)).nnz == 0


@pytest.mark.parametrize("dim", [2, 40])
def test_copies_are_within_any_radius(dim):
    rows = np.repeat(problem(dim, 5)[0], 3, axis=0)
    found = NearestNeighbors().fit(rows).radius_neighbors(radius=0, return_distance=False)
    assert sorted(found[4]) == [3, 5]


def test_sparse_rows():
    rows = sparse.random_array((300, 50), density=0.3, rng=0).tocsr()
    ours, theirs = (kind(metric="cosine").fit(rows) for kind in (NearestNeighbors, neighbors.NearestNeighbors))
    assert_array_equal(ours.kneighbors()[1], theirs.kneighbors()[1])


@pytest.mark.parametrize(
    "run",
    [
        lambda graph: (
            neighbors.KNeighborsClassifier(metric="precomputed").fit(graph, np.arange(300) % 3).predict(graph)
        ),
        lambda graph: DBSCAN(np.quantile(graph.data, 0.1), metric="precomputed").fit_predict(graph),
        lambda graph: TSNE(
            perplexity=5, metric="precomputed", init="random", max_iter=250, random_state=0
        ).fit_transform(graph),
    ],
    ids=["KNeighborsClassifier", "DBSCAN", "TSNE"],
)
def test_the_graph_feeds(run):
    rows = problem(20, 300)[0]
    ours = KNeighborsTransformer(n_neighbors=20).fit_transform(rows)
    theirs = neighbors.KNeighborsTransformer(n_neighbors=20, algorithm="kd_tree").fit_transform(rows)
    assert_allclose(run(ours), run(theirs), atol=1e-3)


def test_the_neighbours_feed_umap():
    umap = pytest.importorskip("umap")
    rows = problem(20, 300)[0]

    def embedded(search):
        distances, found = search.fit(rows).kneighbors(rows, 15)
        return umap.UMAP(precomputed_knn=(found, distances.astype("f4")), random_state=0, n_epochs=20).fit_transform(
            rows
        )

    assert_allclose(embedded(NearestNeighbors()), embedded(neighbors.NearestNeighbors(algorithm="kd_tree")), atol=1e-3)


def test_recall_makes_it_approximate():
    rows, queries = problem(32, 6000)
    found = NearestNeighbors(recall=0.9).fit(rows).kneighbors(queries, 10)[0]
    assert (found <= NearestNeighbors().fit(rows).kneighbors(queries, 10)[0][:, -1:]).mean() > 0.85


@pytest.mark.parametrize("options", [{"recall": 2}, {"recall": 0}, {"metric": "nearness"}])
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=r"recall|nearness"):
        NearestNeighbors(**options).fit(problem(2)[0])


@pytest.mark.parametrize("fitted", [neighbors.KDTree, neighbors.NearestNeighbors().fit, NearestNeighbors().fit])
def test_what_is_fitted_already_stands_for_its_rows(fitted):
    rows, queries = problem(3)
    found = NearestNeighbors().fit(fitted(rows)).kneighbors(queries)[1]
    assert_array_equal(found, neighbors.NearestNeighbors().fit(rows).kneighbors(queries)[1])


@pytest.mark.parametrize("radius", [np.linspace(0, 2, 50), -1.0], ids=["one for each query", "negative"])
def test_odd_radii(radius):
    rows, queries = problem(3)
    found = NearestNeighbors().fit(rows).radius_neighbors(queries, radius, return_distance=False)
    inside = np.linalg.norm(queries[:, None] - rows, axis=2) <= np.reshape(radius, (-1, 1))
    assert [sorted(line) for line in found] == [np.flatnonzero(line).tolist() for line in inside]
