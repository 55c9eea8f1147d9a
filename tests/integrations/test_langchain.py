import datetime
import enum

import pytest
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_tests.integration_tests import VectorStoreIntegrationTests

import nearbound
from nearbound.integrations.langchain import NearboundVectorStore

MODEL = DeterministicFakeEmbedding(size=8)
METADATA = {
    "a": {"page": 1, "tags": ["x", "y"], "user": 2**60, "source": {"site": "wiki"}},
    "b": {"page": "iv", "tags": [], "user": 2**60 + 1, "text": None},
    "c": {"page": 2.5, "tags": ["y"], "draft": True, "source.site": "blog", "source": [{"site": "news"}]},
    "d": {},
}


class TestStandardSuite(VectorStoreIntegrationTests):
    @pytest.fixture
    def vectorstore(self):
        return NearboundVectorStore(self.get_embeddings())


@pytest.fixture(params=["at once", "one by one", "saved"])
def store(request, tmp_path):
    if request.param == "at once":
        return NearboundVectorStore.from_texts(list(METADATA), MODEL, list(METADATA.values()), ids=list(METADATA))
    store = NearboundVectorStore(MODEL)
    for id, metadata in METADATA.items():
        store.add_texts([id], [metadata], ids=[id])
    store.save(tmp_path / "store")
    return NearboundVectorStore.load(tmp_path / "store", MODEL) if request.param == "saved" else store


def test_metadata_comes_back_as_given(store):
    assert {found.id: found.metadata for found in store.similarity_search("a")} == METADATA


@pytest.mark.parametrize(
    ("filter", "expected"),
    [
        ({}, "abcd"),
        ({"page": 1}, "a"),
        ({"page": "1"}, ""),
        ({"page": ["iv", 2.5]}, "bc"),
        ({"page": {"$gte": 1, "$lt": 3}}, "ac"),
        ({"page": {"$ne": 1}}, "bcd"),
        ({"tags": "y"}, "ac"),
        ({"tags": {"$nin": ["x"]}}, "bcd"),
        ({"user": 2**60 + 1}, "b"),
        ({"source.site": "wiki"}, "a"),
        ({"source.site": {"$nin": frozenset(["blog"])}}, "abd"),
        ({"source.site": enum.StrEnum("Site", "news").news}, "c"),
        ({"draft": 1}, ""),
        ({"unknown": 1}, ""),
        ({"$or": [{"draft": True}, {"$and": [{"tags": "x"}, {"page": 1}]}]}, "ac"),
    ],
    ids=str,
)
def test_filters_choose_for_searching_and_deleting(store, filter, expected):
    assert sorted(found.id for found in store.similarity_search("a", filter=filter)) == list(expected)
    assert sorted(found.id for found in store.max_marginal_relevance_search("a", filter=filter)) == list(expected)
    if filter:
        store.delete(filter=filter)
        assert set(store.index.ids) == set(METADATA) - set(expected)


def test_searches_agree_with_langchains_own_store():
    texts = [f"text {n}" for n in range(200)]
    ours, theirs = (kind.from_texts(texts, MODEL, ids=texts) for kind in (NearboundVectorStore, InMemoryVectorStore))
    for kind in ("similarity", "mmr"):
        assert ours.as_retriever(search_type=kind).invoke("q") == theirs.as_retriever(search_type=kind).invoke("q")
    scores = [score for _, score in ours.similarity_search_with_relevance_scores("q")]
    assert scores == pytest.approx([score for _, score in theirs.similarity_search_with_score("q")])


def test_refusals_lose_nothing(store, tmp_path):
    with pytest.raises(TypeError, match="only what JSON can"):
        store.add_texts(["a", "z"], [{}, {"when": datetime.date.today()}], ids=["a", "z"])
    for empty in (None, {}, {"$and": []}, {"$or": [{"page": 1}, {}]}):
        with pytest.raises(ValueError, match="needs ids or a filter"):
            store.delete(filter=empty)
    with pytest.raises(ValueError, match="Unknown filter operator"):
        store.delete(filter={"page": {"$near": 1}})
    assert [found.metadata for found in store.get_by_ids(list("abcdz"))] == list(METADATA.values())
    nearbound.Index([[1.0]]).save(tmp_path / "plain")
    with pytest.raises(ValueError, match="was not saved by"):
        NearboundVectorStore.load(tmp_path / "plain", MODEL)


def test_a_filter_hides_a_document_that_arrives_during_the_search(store, monkeypatch):
    search = store.index.search

    def interrupted(*arguments, **options):
        store.add_texts(["secret"], [{"private": True}], ids=["secret"])
        return search(*arguments, **options)

    monkeypatch.setattr(store.index, "search", interrupted)
    assert {found.id for found in store.similarity_search("secret", filter={"private": {"$ne": True}})} == set("abcd")


def test_blank_ids_do_not_replace_each_other():
    assert len(NearboundVectorStore.from_texts(["a", "b", "c"], MODEL, ids=["a", "", ""]).index) == 3
