"""The jobs of `DocumentIndex` and `Recommender`. The peers that the HTTP row also uses are made here."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import bm25s
import numpy as np
import scipy.sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from threadpoolctl import threadpool_limits

import nearbound
from nearbound.recommend import hold_out

from ...measure import US, Sides
from .. import text
from .harness import THREADS, Input, Job, K, alone

LOGGED = 3000  # the usual size of a log
HISTORY = [1, 2, 3, 5, 8]


@cache
def ranked_texts(data: Input) -> tuple[Any, Any]:
    """Our BM25 index, and that of bm25s."""
    (peer := bm25s.BM25()).index(data.tokens, show_progress=False)
    return text.built(data.texts, weighting="bm25"), peer


def _documents(data: Input) -> Sides:
    return {US: partial(text.built, data.texts), "scikit-learn": partial(TfidfVectorizer().fit_transform, data.texts)}


def _document_search(data: Input, count: int) -> Sides:
    ours, peer = ranked_texts(data)
    return {
        US: partial(ours.search, data.texts[:count] if count > 1 else data.texts[0]),
        "bm25s": partial(peer.retrieve, data.tokens[:count], k=K, show_progress=False),
    }


def _document_similar(data: Input) -> Sides:
    from sparse_dot_topn import sp_matmul_topn

    theirs = partial(sp_matmul_topn, data.sparse, data.sparse.T.tocsr(), K + 1, sort=True, n_threads=THREADS)
    return {US: text.built(data.texts).similar, "sparse_dot_topn": theirs}


def _document_duplicates(data: Input) -> Sides:
    return {US: ranked_texts(data)[0].duplicates, "rensa": partial(text._rensa, data.texts, 0.9, 3)}


def _changed(change: Callable[[Any, str], Any]) -> Job:
    """The peers cannot change an index."""
    return alone(lambda data: partial(change, text.built(data.texts), data.texts[7]))


def _document_save(data: Input) -> Sides:
    ours, peer = ranked_texts(data)
    return {
        US: partial(ours.save, data.folder / "documents"),
        "bm25s": partial(peer.save, data.folder / "bm25s", show_progress=False),
    }


def _document_load(data: Input) -> Sides:
    for save in _document_save(data).values():
        save()
    theirs = partial(bm25s.BM25.load, data.folder / "bm25s", mmap=True, show_progress=False)
    return {
        US: lambda: nearbound.load(data.folder / "documents").search(data.texts[0]),
        "bm25s, mapped": lambda: theirs().retrieve(data.tokens[:1], k=K, show_progress=False),
    }


DOCUMENTS = {
    "`DocumentIndex`": Job(_documents),
    "`search`, 20 texts": Job(partial(_document_search, count=20)),
    "`search`, one text": Job(partial(_document_search, count=1)),
    "`similar`": Job(_document_similar, 2, 1000),
    "`duplicates`": Job(_document_duplicates),
    "`explain`": alone(lambda data: partial(ranked_texts(data)[0].explain, data.texts[0], 7)),
    "`get`, a tenth": alone(lambda data: partial(ranked_texts(data)[0].get, np.arange(0, data.count, 10))),
    "`add` and `remove`, one text": _changed(lambda documents, line: documents.remove(documents.add(line))),
    "`upsert` and `search`": _changed(lambda documents, line: (documents.upsert(line, 7), documents.search(line))),
    "`upsert` and `compact`": _changed(lambda documents, line: (documents.upsert(line, 7), documents.compact())),
    "`save`": Job(_document_save),
    "`load` and one query": Job(_document_load),
}


def _likes(users: np.ndarray, items: np.ndarray, shape: Any = None) -> Any:
    return scipy.sparse.csr_matrix((np.ones(len(users), np.float32), (users, items)), shape)


def _implicit(data: Input) -> tuple[Any, Any]:
    from implicit.cpu.als import AlternatingLeastSquares

    likes = _likes(*data.log)
    with threadpool_limits(1, "blas"):
        (model := AlternatingLeastSquares(32, iterations=5, num_threads=THREADS)).fit(likes, show_progress=False)
    return model, likes


def _als(data: Input) -> Sides:
    return {US: partial(nearbound.Recommender("als", 32, 5).fit, *data.log), "implicit": partial(_implicit, data)}


def _item2vec(data: Input) -> Sides:
    from gensim.models import Word2Vec

    sentences = [list(map(str, row.indices)) for row in _likes(*data.log)]
    theirs = partial(Word2Vec, sentences, vector_size=32, sg=1, min_count=1, epochs=1, workers=THREADS)
    return {US: partial(nearbound.Recommender("item2vec", 32, 1).fit, *data.log), "gensim": theirs}


@cache
def recommenders(data: Input) -> tuple[Any, Any, Any]:
    """Our model, that of implicit, and its matrix of likes."""
    return _als(data)[US](), *_implicit(data)


def _fitted(calls: Callable[[Input, Any, Any, Any], tuple], power: int = 1) -> Job:
    """`calls` takes the input and its `recommenders`, and gives our call and that of implicit."""
    return Job(lambda data: dict(zip((US, "implicit"), calls(data, *recommenders(data)), strict=True)), power, LOGGED)


def _recommend(data: Input, model: Any, peer: Any, likes: Any, method: str = "recommend") -> tuple:
    users = model.users[: len(data.queries)]
    return partial(getattr(model, method), users, K), partial(peer.recommend, users, likes[users], K)


def _one_user(data: Input, model: Any, peer: Any, likes: Any) -> tuple:
    return partial(model.recommend, 1, K), partial(peer.recommend, 1, likes[1], K)


def _history(data: Input, model: Any, peer: Any, likes: Any) -> tuple:
    own = _likes(np.zeros_like(HISTORY), HISTORY, (1, likes.shape[1]))
    return partial(model.recommend, history=HISTORY), partial(peer.recommend, 0, own, K, recalculate_user=True)


def _similar(data: Input, model: Any, peer: Any, likes: Any, item: int | None) -> tuple:
    return partial(model.similar, item, K), partial(peer.similar_items, item or model.items, K + 1)


def _explain(data: Input, model: Any, peer: Any, likes: Any) -> tuple:
    return partial(model.explain, 1, 2), partial(peer.explain, 1, likes, 2, N=3)


def _evaluate(data: Input, model: Any, peer: Any, likes: Any) -> tuple:
    from implicit.evaluation import ranking_metrics_at_k

    users, items = data.log[0][: data.count], data.log[1][-data.count :]
    theirs = partial(ranking_metrics_at_k, peer, likes, _likes(users, items, likes.shape), K, show_progress=False)
    return partial(model.evaluate, users, items), theirs


def _hold_out(data: Input, model: Any, peer: Any, likes: Any) -> tuple:
    from implicit.evaluation import leave_k_out_split

    return partial(hold_out, *data.log), partial(leave_k_out_split, likes, 4)


def _save(data: Input, model: Any, peer: Any, likes: Any) -> tuple:
    """To leave out seen items, implicit needs its likes too."""
    return partial(model.save, data.folder / "model"), lambda: (
        peer.save(data.folder / "implicit"),
        scipy.sparse.save_npz(data.folder / "likes", likes, compressed=False),
    )


def _load(data: Input, model: Any, peer: Any, likes: Any) -> tuple:
    for save in _save(data, model, peer, likes):
        save()
    return (
        lambda: nearbound.load(data.folder / "model").recommend(1, K),
        lambda: (
            type(peer)
            .load(data.folder / "implicit.npz")
            .recommend(1, scipy.sparse.load_npz(data.folder / "likes.npz")[1])
        ),
    )


def _described(data: Input) -> Callable[[], Any]:
    model = _als(data)[US]()
    return partial(model.set_item_metadata, {"item": model.items, "price": model.items % 7})


RECOMMENDATIONS = {
    "`fit`, ALS": Job(_als, 1, LOGGED),
    "`fit`, Item2Vec": Job(_item2vec, 1, LOGGED),
    "`recommend`": _fitted(_recommend),
    "`recommend`, one user": _fitted(_one_user),
    "`recommend`, a history": _fitted(_history),
    "`recommend_table`": _fitted(partial(_recommend, method="recommend_table")),
    "`similar`, one item": _fitted(partial(_similar, item=1)),
    "`similar`, every item": _fitted(partial(_similar, item=None), 2),
    "`explain`": _fitted(_explain),
    "`evaluate`": _fitted(_evaluate, 2),
    "`hold_out`": _fitted(_hold_out),
    "`set_item_metadata`": alone(_described, LOGGED),
    "`save`": _fitted(_save),
    "`load` and one user": _fitted(_load),
}
