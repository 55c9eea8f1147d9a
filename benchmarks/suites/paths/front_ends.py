"""The jobs of the Annoy drop-in and of the adapters. Each is one piece of code, run with our class and the original."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

import nearbound

from ...measure import US, Sides
from .. import adapters, annoy
from .harness import DIM, THREADS, Input, Job, K


def _forest(kind: Any, rows: list) -> Any:
    index = kind(DIM, "angular")
    for item, row in enumerate(rows):
        index.add_item(item, row)
    index.build(10, THREADS)
    return index


def _annoy_build(data: Input) -> Sides:
    rows = data.rows.tolist()
    return {name: partial(_forest, kind, rows) for name, kind in annoy.kinds().items()}


@cache
def _forests(data: Input) -> dict[str, Any]:
    return {name: build() for name, build in _annoy_build(data).items()}


def _annoy_calls(method: str, arguments: Callable[[int, list], tuple]) -> Job:
    """One call for each query, whose arguments follow from its number and its vector."""

    def run(call: Callable, each: list[tuple]) -> list:
        return [call(*one) for one in each]

    def sides(data: Input) -> Sides:
        each = [arguments(*query) for query in enumerate(data.queries.tolist())]
        return {name: partial(run, getattr(index, method), each) for name, index in _forests(data).items()}

    return Job(sides, 1, 5000)


def _annoy_save(data: Input) -> Sides:
    """Annoy cannot save over the file that it has mapped, so two names take turns."""

    def save(index: Any, paths: list[str]) -> None:
        index.save(paths[0])
        paths.reverse()

    return {
        name: partial(save, index, [str(data.folder / f"{name}{n}") for n in (0, 1)])
        for name, index in _forests(data).items()
    }


def _annoy_load(data: Input) -> Sides:
    def load(kind: Any) -> list:
        (index := kind(DIM, "angular")).load(path)
        return index.get_nns_by_item(0, K)

    _forests(data)[US].save(path := str(data.folder / "forest.ann"))
    return {name: partial(load, kind) for name, kind in annoy.kinds().items()}


def _kneighbors(data: Input) -> Sides:
    return adapters._sides(lambda search: search.fit(data.rows).kneighbors(data.queries, K))


def _radius_graph(data: Input) -> Sides:
    radius = np.median(nearbound.search(data.queries, data.rows, K, "euclidean").distances[:, -1])
    return adapters._sides(lambda search: search.fit(data.rows).radius_neighbors_graph(data.queries, radius))


def _transformer(data: Input) -> Sides:
    from sklearn import neighbors

    from nearbound.integrations.sklearn import KNeighborsTransformer

    both = {US: KNeighborsTransformer(), "scikit-learn": neighbors.KNeighborsTransformer(n_jobs=-1)}
    return {name: partial(transformer.fit_transform, data.rows) for name, transformer in both.items()}


def _langchain_fill(data: Input, with_metadata: bool = False) -> Sides:
    from langchain_core.embeddings import Embeddings
    from langchain_core.vectorstores import InMemoryVectorStore

    from nearbound.integrations.langchain import NearboundVectorStore

    rows, texts = data.rows.tolist(), list(map(str, range(data.count)))

    class LookUp(Embeddings):
        def embed_documents(self, texts: list[str]) -> list:
            return [rows[int(text)] for text in texts]

        def embed_query(self, text: str) -> list:
            return rows[int(text)]

    kinds = {US: NearboundVectorStore, "in memory": InMemoryVectorStore}
    facts = [{"source": f"{n % 50}.pdf", "page": n % 30} for n in range(data.count)] if with_metadata else None
    return {name: partial(kind.from_texts, texts, LookUp(), facts, ids=texts) for name, kind in kinds.items()}


@cache
def _stores(data: Input) -> dict[str, Any]:
    return {name: fill() for name, fill in _langchain_fill(data).items()}


def _langchain(use: Callable[[Any, str], Any], usual: int = 2000) -> Job:
    """`use` takes a filled store and a path."""

    def sides(data: Input) -> Sides:
        return {name: partial(use, store, str(data.folder / name)) for name, store in _stores(data).items()}

    return Job(sides, 1, usual)


def _reopened(store: Any, path: str) -> Any:
    (getattr(store, "save", None) or store.dump)(path)
    return type(store).load(path, store.embedding)


JOBS = {
    "Annoy's `add_item` and `build`": Job(_annoy_build, 1, 5000),
    "its `get_nns_by_vector`": _annoy_calls("get_nns_by_vector", lambda _, vector: (vector, K)),
    "its `get_nns_by_item`": _annoy_calls("get_nns_by_item", lambda item, _: (item, K)),
    "its `get_item_vector`": _annoy_calls("get_item_vector", lambda item, _: (item,)),
    "its `get_distance`": _annoy_calls("get_distance", lambda item, _: (item, item + 1)),
    "its `save`": Job(_annoy_save, 1, 5000),
    "its `load` and one query": Job(_annoy_load, 1, 5000),
    "scikit-learn's `kneighbors`": Job(_kneighbors),
    "its `radius_neighbors_graph`": Job(_radius_graph),
    "its `KNeighborsTransformer`": Job(_transformer, 2, 2000),
    "LangChain's `from_texts`": Job(_langchain_fill, 1, 2000),
    "the same with metadata": Job(partial(_langchain_fill, with_metadata=True), 1, 2000),
    "its `similarity_search`": _langchain(lambda store, _: store.similarity_search("7")),
    "its MMR search": _langchain(lambda store, _: store.max_marginal_relevance_search("7")),
    "its `get_by_ids`": _langchain(lambda store, _: store.get_by_ids(["7", "8"])),
    "its `delete` and `add_texts`": _langchain(
        lambda store, _: (store.delete(["7"]), store.add_texts(["7"], ids=["7"]))
    ),
    "its `save` and `load`": _langchain(_reopened, 300),
}
