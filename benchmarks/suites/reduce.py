"""The suite for reducers: their speed beside their peers', and what they keep."""

import math
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

import nearbound
from nearbound import reduce

from .. import sources
from ..measure import US, Sides, cost, race
from ..results import Figure, Row
from ..sets import VectorSet

K = 10


def _raced(case: str, sides: Sides, least: float | None, quality: Callable[[Any], str] | None = None) -> Figure:
    """The note has our and the best peer's peak memory and, from their results, their quality."""
    best = race(sides)
    ours, peer = best.pop(US), min(best, key=best.__getitem__)
    notes = []
    for name in (US, peer):
        spent, result = cost(sides[name])
        notes.append(f"{max(spent.peak, 0):,.0f} MB" + (f", {quality(result)}" if quality else ""))
        del result
    peers = {name: 1e3 * seconds for name, seconds in best.items()}
    return Figure(case, "ms", 1e3 * ours, peers, least=least, note=" against ".join(notes))


def _unchecked(call: Callable[[], Any]) -> Callable[[], Any]:
    """scikit-learn at its best does not look for NaN. Our side always does."""
    import sklearn

    def run() -> Any:
        with sklearn.config_context(assume_finite=True), warnings.catch_warnings(action="ignore"):
            return call()

    return run


def _trained(transform: Any, rows: np.ndarray) -> Any:
    transform.train(rows)
    return transform


def pca(data: VectorSet) -> Iterator[Figure]:
    """Fit and transform, to an eighth and a third of the width. The note has peak memory and the variance kept."""
    import faiss
    from sklearn.decomposition import PCA

    rows, dim = data.base, data.base.shape[1]
    total = rows[::16].var(axis=0, dtype=np.float64).sum()

    def kept(reduced: np.ndarray) -> str:
        return f"{reduced[::16].var(axis=0, dtype=np.float64).sum() / total:.4f}"

    for count in (dim // 8, dim // 3):
        sides = {
            US: lambda n=count: reduce.PCA(n).fit_transform(rows),
            "scikit-learn": _unchecked(lambda n=count: PCA(n, svd_solver="covariance_eigh").fit_transform(rows)),
            "Faiss": lambda n=count: _trained(faiss.PCAMatrix(dim, n), rows).apply(rows),
        }
        yield _raced(f"{dim} to {count}", sides, 2, kept)


def _distortion(rows: Any) -> Callable[[Any], str]:
    from sklearn.base import clone
    from sklearn.metrics import euclidean_distances

    true = euclidean_distances(rows[:300], squared=True)

    def typical(fitted: Any) -> str:
        """Over 20 seeds, as one matrix's luck says nothing about the method."""
        draws = (clone(fitted).set_params(random_state=seed).fit_transform(rows[:300]) for seed in range(20))
        ratios = [euclidean_distances(reduced, squared=True)[true > 0] / true[true > 0] for reduced in draws]
        return f"{np.median(abs(np.array(ratios) - 1)):.3f}"

    return typical


def _sparse_projections(rows: Any, count: int) -> Sides:
    from sklearn.random_projection import SparseRandomProjection

    def run(projection: Any) -> Any:
        projection.fit_transform(rows)
        return projection

    return {
        US: lambda: run(reduce.SparseRandomProjection(count)),
        "scikit-learn": _unchecked(lambda: run(SparseRandomProjection(count, dense_output=True, random_state=0))),
    }


def projection(data: VectorSet) -> Iterator[Figure]:
    """Very sparse projection to a third of the width, which Faiss lacks. The note has the median distortion."""
    dim = data.base.shape[1]
    yield _raced(f"{dim} to {dim // 3}", _sparse_projections(data.base, dim // 3), 2, _distortion(data.base))


def bits(data: VectorSet) -> Iterator[Figure]:
    """256 hyperplane bits, fit and transform. Ours are booleans and Faiss's packed. The note has the angles' error."""
    import faiss

    rows, dim = data.base, data.base.shape[1]
    angles = nearbound.pairwise(rows[:300], metric="angular")

    def error(codes: np.ndarray) -> str:
        some = codes[:300] if codes.dtype == bool else np.unpackbits(codes[:300], axis=1).astype(bool)
        return f"{np.sqrt(np.mean((nearbound.pairwise(some, metric='hamming') - angles) ** 2)):.3f}"

    sides = {
        US: lambda: reduce.HyperplaneBits(256).fit_transform(rows),
        "Faiss": lambda: faiss.IndexLSH(dim, 256).sa_encode(rows),
    }
    yield _raced(f"{dim} to 256 bits", sides, 2, error)


@cache
def _glosses() -> tuple[list[list[str]], np.ndarray]:
    """The words of WordNet's noun glosses, and the one of 26 subjects that WordNet files each under."""
    lines = (sources.debian("wordnet-base") / "wordnet/data.noun").read_text().splitlines()
    entries = [line for line in lines if "|" in line]
    return [line.split("|", 1)[1].split() for line in entries], np.array([int(line.split()[1]) for line in entries])


def _documents(glosses_each: int) -> list[list[str]]:
    words = _glosses()[0]
    return [
        sorted({word for gloss in words[start : start + glosses_each] for word in gloss})
        for start in range(0, len(words) - glosses_each, max(1, glosses_each // 8))
    ]


def _counts(documents: list[list[str]]) -> Any:
    from sklearn.feature_extraction.text import CountVectorizer

    return CountVectorizer(analyzer=list, dtype=np.float32).fit_transform(documents).sorted_indices()


def sets(_: str) -> Iterator[Figure]:
    """Sets of words, from one or 32 of WordNet's glosses each. For MinHash the note has the error of the Jaccard."""
    from rensa import RMinHash

    for each in (1, 32):
        documents = _documents(each)
        matrix, size = _counts(documents), f"{len(documents):,} sets of {np.mean(list(map(len, documents))):.0f}"
        keys, starts = matrix.indices.astype(np.uint64), matrix.indptr.astype(np.uint64)
        pairs = [(set(a), set(b)) for a, b in pairwise(documents[:2000])]
        true = np.array([len(a & b) / len(a | b) for a, b in pairs])

        def error(found: Any, true: np.ndarray = true) -> str:
            some = np.array((found if isinstance(found, np.ndarray) else found.to_rows())[:2000])
            return f"{np.sqrt(np.mean(((some[1:] == some[:-1]).mean(axis=1) - true) ** 2)):.3f}"

        for form, ours, theirs in (
            ("numbers", matrix, lambda k=keys, s=starts: RMinHash.digest_matrix_from_flat_token_hashes(k, s, 128, 0)),
            ("Python strings", documents, lambda d=documents: RMinHash.digest_matrix_from_token_sets(d, 128, 0)),
        ):
            sides = {US: lambda given=ours: reduce.MinHash(128).fit_transform(given), "rensa": theirs}
            yield _raced(f"MinHash(128), {size} {form}", sides, 2, error)
        yield _raced(f"very sparse projection to 256, {size}", _sparse_projections(matrix, 256), 2, _distortion(matrix))


def wrappers(_: str) -> Iterator[Figure]:
    """Fit and transform, beside the scikit-learn class that each wraps or stands for, with the same settings."""
    from sklearn import decomposition, ensemble, feature_extraction, feature_selection, random_projection
    from sklearn.linear_model import LogisticRegression
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    words, subjects = (part[::10] for part in _glosses())
    counts = _counts(words)
    dense = reduce.TruncatedSVD(128).fit_transform(counts)
    forest = ensemble.ExtraTreesClassifier(n_jobs=-1, random_state=0)
    network = MLPClassifier((32,), max_iter=10, tol=1e-3, random_state=0)
    cases = (
        (reduce.TruncatedSVD(100), decomposition.TruncatedSVD(100), counts),
        (reduce.PCA(20), decomposition.PCA(20), counts),
        (reduce.NMF(10), decomposition.NMF(10, random_state=0), counts),
        (reduce.LDA(10, max_iter=2), decomposition.LatentDirichletAllocation(10, max_iter=2), counts[:2000]),
        (reduce.GaussianRandomProjection(256), random_projection.GaussianRandomProjection(256), counts),
        (reduce.HashingTrick(1024), feature_extraction.FeatureHasher(1024, input_type="string"), words),
        (reduce.SelectByTarget(32), feature_selection.SelectKBest(k=32), dense),
        (reduce.SelectByModel(32), feature_selection.SelectFromModel(forest, max_features=32), dense[:2000]),
        (reduce.Classes(), make_pipeline(StandardScaler(), LogisticRegression(max_iter=200)), dense),
        (reduce.HiddenLayer(32, max_iter=10), make_pipeline(StandardScaler(), network), dense),
    )
    for ours, theirs, rows in cases:
        labels = subjects[: len(rows) if isinstance(rows, list) else rows.shape[0]]

        def run(model: Any, rows: Any = rows, labels: np.ndarray = labels) -> Any:
            with warnings.catch_warnings(action="ignore"):
                if hasattr(model, "transform"):
                    return model.fit_transform(rows, labels)
                return model.fit(rows, labels).predict_proba(rows)

        sides = {US: lambda m=ours, f=run: f(m), "scikit-learn": lambda m=theirs, f=run: f(m)}
        form = "dense" if isinstance(rows, np.ndarray) else "tokens" if isinstance(rows, list) else "sparse"
        yield _raced(f"{type(ours).__name__}, {len(labels):,} rows, {form}", sides, 1)


def choice(data: VectorSet) -> Iterator[Figure]:
    """`choose(keep=0.9)`, and then the recall at 10 of an index with that reducer, for queries that it never saw."""
    spent, chosen = cost(lambda: reduce.choose(data.base, 0.9, metric=data.metric))
    found = nearbound.Index(data.base, data.metric, reduce=chosen).search(data.queries, K).ids
    note = f"{chosen.reducer!r}, {chosen.score.size:.0%} of the size; {spent.seconds:.1f} s, {spent.peak:,.0f} MB"
    yield Figure("recall", "", data.recall(found, K), least=0.88, note=note)


def kept(data: VectorSet) -> Iterator[Figure]:
    """Recall at 10 among 50,000 rows at a twelfth of the bytes. The note has it after re-ranking 100."""
    trial = reduce.Trial(data.base, metric=data.metric, queries=data.queries[:500], rows=50_000)
    count = math.ceil(data.base.shape[1] / 12)
    for reducer in (
        reduce.HyperplaneBits(32 * count, center=data.metric == "euclidean"),
        reduce.PCA(count),
        reduce.TruncatedSVD(count, normalize=data.metric == "cosine"),
        reduce.GaussianRandomProjection(count),
        reduce.SparseRandomProjection(count),
        reduce.Prefix(count),
    ):
        score = trial.score(reducer)
        yield Figure(type(reducer).__name__, "", score.recall, note=f"{score.reranked_recall:.3f}")


ROWS = {
    "kept": Row("What each reducer keeps", kept),
    "choose": Row("Choosing", choice),
    "pca": Row("PCA", pca),
    "projection": Row("Sparse random projection", projection),
    "bits": Row("Hyperplane bits", bits),
    "sets": Row("Sets and sparse rows", sets, ("glosses",)),
    "wrappers": Row("Wrappers", wrappers, ("glosses",)),
}
