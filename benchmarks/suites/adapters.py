"""The adapters for scikit-learn and LangChain. Each function's docstring introduces its table."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ..measure import US, race
from ..results import Figure, Row
from ..sets import VectorSet


def _sides(call, **options) -> dict:
    from sklearn import neighbors

    from nearbound.integrations import sklearn

    return {
        US: lambda: call(sklearn.NearestNeighbors(**options)),
        "scikit-learn": lambda: call(neighbors.NearestNeighbors(n_jobs=-1, **options)),
    }


def wide(data: VectorSet) -> Iterator[Figure]:
    """`fit` and `kneighbors` with k=10, on all cores. Under cosine, scikit-learn gets unit rows and Euclid's metric,
    which is its fastest way."""
    base, queries = data.for_peers
    cases = {
        "2,000 queries": lambda search: search.fit(base[:100_000]).kneighbors(queries, 10),
        "the graph of 20,000 rows": lambda search: search.fit(base[:20_000]).kneighbors_graph(n_neighbors=10),
    }
    for case, call in cases.items():
        each = race(_sides(call))
        yield Figure(case, "s", each.pop(US), each, least=4)


def narrow(name: str) -> Iterator[Figure]:
    """`fit` and 5,000 queries on normal noise, where scikit-learn uses a tree; the last rows lie in a plane. The radius
    holds about ten rows."""
    from nearbound.integrations.sklearn import NearestNeighbors

    for dim, spread in ((2, 2), (5, 5), (10, 10), (10, 2)):
        for count in (2000, 100_000):
            random = np.random.default_rng(0)
            axes = np.linalg.qr(random.normal(size=(dim, spread)))[0].T
            rows, queries = np.split(random.normal(size=(count + 5000, spread)) @ axes, [count])
            radius = np.median(NearestNeighbors().fit(rows).kneighbors(queries[:100], 10)[0][:, -1])
            for method in ("kneighbors", "radius_neighbors"):

                def call(search, method=method, rows=rows, queries=queries):
                    return getattr(search.fit(rows), method)(queries)

                each = race(_sides(call, n_neighbors=10, radius=radius))
                yield Figure(f"{count:,} x {dim} ({spread}), {method}", "s", each.pop(US), each, least=1)


def langchain(data: VectorSet) -> Iterator[Figure]:
    """10,000 documents whose embeddings are looked up, beside LangChain's own `InMemoryVectorStore`."""
    from langchain_core.embeddings import Embeddings
    from langchain_core.vectorstores import InMemoryVectorStore

    from nearbound.integrations.langchain import NearboundVectorStore

    rows = data.base[:10_000].tolist()

    class LookUp(Embeddings):
        def embed_documents(self, texts):
            return [rows[int(text)] for text in texts]

        def embed_query(self, text):
            return rows[int(text)]

    texts, kinds = list(map(str, range(len(rows)))), {US: NearboundVectorStore, "in memory": InMemoryVectorStore}
    fills = {
        label: partial(kind.from_texts, texts, LookUp(), [{"year": n % 30} for n in range(len(rows))])
        for label, kind in kinds.items()
    }
    stores = {label: fill() for label, fill in fills.items()}
    each = race(fills)
    yield Figure("filling", "s", each.pop(US), each, note="the peer only keeps references to the lists")
    for method in ("similarity_search", "max_marginal_relevance_search"):
        each = race({label: partial(getattr(store, method), "7") for label, store in stores.items()})
        yield Figure(method, "s", each.pop(US), each, least=1)


ROWS = {
    "wide": Row("scikit-learn, from 100 dimensions", wide),
    "narrow": Row("scikit-learn, up to 10 dimensions", narrow, ("noise, generated",)),
    "langchain": Row("LangChain", langchain, ("wordnet",)),
}
