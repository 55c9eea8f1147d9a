import copy
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.feature_extraction.text import TfidfVectorizer

import nearbound
from nearbound import DocumentIndex
from nearbound.files.errors import BadFile
from nearbound.text.terms.tokens import tokenize

QUERIES = ["w1 w2 w2 unknown", "급식", "CAFÉ w40 w77", "alone"]


def listed(found):
    return [(hits.ids.tolist(), hits.distances.tolist()) for hits in found]


def check(hits, truth, k):
    """`truth` is infinite for what may not be a hit."""
    assert_allclose(hits.distances, np.sort(truth[np.isfinite(truth)])[:k], atol=2e-6, rtol=1e-6)
    assert_allclose(hits.distances, truth[hits.ids], atol=2e-6, rtol=1e-6)
    assert len(set(hits.ids)) == len(hits.ids)


def bm25(texts, query):
    counts = [Counter(tokenize(text)) for text in texts]
    lengths, scores = np.array([own.total() for own in counts]), np.zeros(len(texts))
    for term in tokenize(query):
        often = np.array([own[term] for own in counts])
        held = np.count_nonzero(often)
        rarity = np.log(1 + (len(texts) - held + 0.5) / (held + 0.5))
        scores += rarity * often / (often + 1.5 * (0.25 + 0.75 * lengths / lengths.mean()))
    return np.where(scores > 0, -scores, np.inf)


@pytest.mark.parametrize("metric", ["cosine", "euclidean", "ts-ss"])
def test_tfidf_search_and_similar_match_scikit_learn(sentences, metric):
    documents, theirs = DocumentIndex(sentences, metric=metric), TfidfVectorizer(analyzer=tokenize, norm=None)
    rows = theirs.fit_transform(sentences).toarray()

    def truth(query):
        with np.errstate(invalid="ignore"):
            gaps = (nearbound.pairwise if metric == "ts-ss" else cdist)([query], rows, metric)[0]
        return np.where(rows.any(axis=1) & query.any() & ((rows @ query > 0) | (metric != "cosine")), gaps, np.inf)

    batch = documents.search(QUERIES, k=7)
    for hits, query in zip(batch, theirs.transform(QUERIES).toarray(), strict=True):
        check(hits, truth(query), 7)
    assert listed(documents.search(query, k=7) for query in QUERIES) == listed(batch)
    for own, hits in enumerate(documents.similar(k=4)):
        check(hits, np.where(np.arange(len(rows)) == own, np.inf, truth(rows[own])), 4)


def test_bm25_scores_follow_the_formula(sentences):
    documents = DocumentIndex(sentences, weighting="bm25")
    for query, hits in zip(QUERIES, documents.search(QUERIES, k=500), strict=True):
        check(hits, bm25(sentences, query), 500)
        assert listed([documents.search(query, k=500)]) == listed([hits])
    truth = bm25(sentences, sentences[9])
    truth[9] = np.inf
    check(documents.similar(9, k=5), truth, 5)


@pytest.mark.parametrize(
    ("query", "id"), [("번역", 0), ("テスト", 1), ("비", 2), ("猫", 3), ("ｶﾞｲﾄﾞ", 4), ("abc", 4), ("中文", 5)]
)
def test_korean_japanese_and_chinese_are_found(query, id):
    texts = ["번역을 부탁해", "日本語のテスト", "비가 온다", "猫が好き", "ＡＢＣガイド", "我学习中文"]
    assert DocumentIndex(texts).search(query).ids[0] == id


@pytest.mark.parametrize("options", [{}, {"weighting": "bm25"}, {"metric": "euclidean"}])
def test_blank_documents_and_unknown_words_have_no_hits(options):
    documents = DocumentIndex(["", "cat", "?!", "cat dog"], **options)
    assert [hits.ids.tolist() for hits in documents.search(["", "zebra", "cat"])] == [[], [], [1, 3]]
    assert [hits.ids.tolist() for hits in documents.similar()] == [[], [3], [], [1]]
    for empty in DocumentIndex(**options), DocumentIndex([], **options), DocumentIndex(["", " "], **options):
        assert empty.search("cat").ids.size == 0 and not any(hits.ids.size for hits in empty.similar())
        assert len(pickle.loads(pickle.dumps(empty))) == len(empty) and empty.search([]) == []


def test_filters_and_metadata():
    documents = DocumentIndex(["red cat", "red dog", "red red", "blue"], list("abcd"), {"year": [1, 2, 3, 4]})
    assert documents.search("red", where=("year", "<", 3)).ids.tolist() == ["a", "b"]
    assert documents.search("red", k=1, exclude=["c"]).ids.tolist() == ["a"]
    assert documents.search("red", only=["b", "d"]).to_table().select(["id", "year"]).to_pylist() == [
        {"id": "b", "year": 2}
    ]
    few = documents.similar(["a", "c"], k=2, where={"year": [1, 2]})
    assert [hits.metadata["year"].to_pylist() for hits in few] == [[2], [1, 2]]
    assert documents.get("b").texts == "red dog" and documents.get(["d", "a"]).texts == ["blue", "red cat"]
    assert "a" in documents and "z" not in documents and 1 not in documents


@pytest.mark.parametrize("weighting", ["tfidf", "bm25"])
def test_after_any_changes_results_equal_a_fresh_build(sentences, weighting, tmp_path):
    random, documents, held = np.random.default_rng(1), DocumentIndex(weighting=weighting), {}
    for step in range(90):
        ids = random.choice(80, random.integers(0, 30 if step % 9 == 0 else 4), replace=False).tolist()
        if step % 3 < 2:
            texts = [f"{sentences[random.integers(len(sentences))]} only{step}" for _ in ids]
            documents.upsert(texts, ids, {"step": [step] * len(ids)})
            held = {id: row for id, row in held.items() if id not in ids} | {
                id: (t, step) for id, t in zip(ids, texts, strict=True)
            }
        elif step % 2 and held:
            assert documents.remove(where={"step": step - 1}) == sum(row[1] == step - 1 for row in held.values())
            held = {id: row for id, row in held.items() if row[1] != step - 1}
        else:
            documents.remove([id for id in ids * 2 if id in held])
            held = {id: row for id, row in held.items() if id not in ids}
        assert documents.get(list(held)[::-1]).texts == [text for text, _ in held.values()][::-1]
        if step % 20 == 7:
            documents.save(tmp_path / "changed")
            documents = nearbound.load(tmp_path / "changed")
        if step % 4 == 0:
            fresh = DocumentIndex([text for text, _ in held.values()], list(held), weighting=weighting)
            assert listed(documents.search(query) for query in QUERIES) == listed(fresh.search(QUERIES))
        if step % 8 == 0:
            assert listed(documents.similar(k=3)) == listed(fresh.similar(k=3))
            assert documents.terms.tolist() == fresh.terms.tolist()


@pytest.mark.parametrize("options", [{}, {"weighting": "bm25"}, {"metric": "dot"}, {"metric": "angular"}])
def test_the_first_queries_after_a_change_need_no_rebuild_and_give_the_same(sentences, options, monkeypatch):
    monkeypatch.setattr("nearbound.text.lexical._FEW_ENTRIES", 0)
    documents = DocumentIndex(sentences * 3, metadata={"n": np.arange(3 * len(sentences))}, **options)
    asked = [(query, 5) for query in [*QUERIES, "novel w3", ""]]
    asked += [(sentences[7], 4, ("n", ">", 9)), (sentences[7], 9, None, np.arange(200), [7, 999])]
    for step in range(5):
        documents.add([f"novel w{step}", "alone"][: step % 3], metadata={"n": [500, 501][: step % 3]})
        documents.remove(where={"n": [step, 122, 500 + step]})
        found = [documents.search(*query) for query in asked]
        assert documents._state.index is None
        fresh = DocumentIndex(documents.get(ids := documents.ids).texts, ids, documents.get(ids).metadata, **options)
        assert listed(found) == listed(fresh.search(*query) for query in asked)
    assert all(documents.search("novel") for _ in range(3)) and documents._state.index is not None


def test_bm25_under_cosine_is_right_straight_after_a_change(sentences, monkeypatch):
    monkeypatch.setattr("nearbound.text.lexical._FEW_ENTRIES", 0)
    documents = DocumentIndex(sentences, weighting="bm25", metric="cosine")
    documents.add("w1")
    assert listed([documents.search("급식", 5)]) == listed(documents.search(["급식"], 5))


def test_a_failed_change_leaves_no_trace():
    documents = DocumentIndex(["cat"], ids=["a"], tokenizer=lambda text: text.split() if text != "bad" else None)
    for arguments, message in [
        ((["x"], ["a"]), "'a' is already"),
        ((["x", "y"], ["b"]), "2 texts but 1 ids"),
        ((["x", "bad"], ["b", "c"]), "must return a list of strings"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            documents.add(*arguments)
    assert documents.ids.tolist() == ["a"] and documents.terms.tolist() == ["cat"]
    assert documents.add("one dog", "b", {"year": 3}).tolist() == ["b"]


def test_a_removed_text_leaves_nothing_in_the_file(sentences, tmp_path):
    documents = DocumentIndex([*sentences, "hushhush"])
    documents.remove(len(sentences))
    documents.save(tmp_path / "saved")
    data = (tmp_path / "saved").read_bytes()
    assert b"hushhush" not in data
    (tmp_path / "damaged").write_bytes(data.replace(b"alone", b"along"))
    with pytest.raises(BadFile, match="damaged"):
        nearbound.load(tmp_path / "damaged")


def test_a_saved_index_never_searches_with_another_tokenizer(tmp_path):
    original = DocumentIndex(["C++ rocks", "C rocks"], tokenizer=str.split)
    original.save(tmp_path / "saved")
    documents = nearbound.load(tmp_path / "saved")
    for use in (lambda: documents.search("c++"), lambda: documents.search(["c++"]), lambda: documents.add("c++")):
        with pytest.raises(ValueError, match=r"built with the tokenizer str\.split"):
            use()
    assert documents.similar(0).ids.tolist() == [1] and copy.deepcopy(documents).tokenizer is None
    for other in (None, tokenize):
        with pytest.raises(ValueError, match="splits the stored texts otherwise"):
            documents.tokenizer = other
    documents.tokenizer = str.split
    for each in documents, pickle.loads(pickle.dumps(original)):
        assert each.search("C++").ids.tolist() == [0]


def test_explain_gives_the_terms_and_the_passage():
    text = "Some opening words. " * 30 + "The Ｚebra sat by the river. " + "Some closing words. " * 30
    documents = DocumentIndex([text, "the river", ""], weighting="bm25")
    match, hits = documents.explain("zebra river moon", 0), documents.search("zebra river moon")
    assert list(match.terms) == ["zebra", "river"]
    assert sum(match.terms.values()) == pytest.approx(hits.similarities[hits.ids == 0][0])
    assert "Ｚebra sat by the river" in match.passage == text[match.start : match.end] and len(match.passage) < 200
    assert documents.explain("moon", 1) == ({}, "the river", 0, 9) and documents.explain("river", 2).passage == ""


def test_searches_see_whole_changes(sentences):
    documents = DocumentIndex(sentences)

    def change(_):
        documents.remove(documents.add(["pair one", "pair two"]))

    with ThreadPoolExecutor(3) as pool:
        changes = pool.map(change, range(30))
        assert all(len(documents.search("pair", k=99).ids) % 2 == 0 for _ in range(100))
        list(changes)


def test_files_of_the_first_version_still_open():
    """Made by DocumentIndex(TEXTS, ["ko", "ja", "en"], {"year": [2020, 2021, 2022]}, "bm25").save(...)."""
    texts = ["학교 급식을 먹었다", "猫が好き", "The internationalization of cats"]
    documents = nearbound.load(Path(__file__).parent / "version1.nearbound", verify=True)
    assert documents.get(documents.ids).texts == texts
    for query, id in [("급식", "ko"), ("猫", "ja"), ("Internationalization", "en")]:
        hits = documents.search(query, where=("year", ">", 2000))
        assert hits.ids.tolist() == [id] and hits.distances[0] == pytest.approx(bm25(texts, query).min())
