import re
import unicodedata

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nearbound.text import strings
from nearbound.text.strings import as_strings
from nearbound.text.terms.tokens import keys_in, split, tokenize
from nearbound.text.terms.weights import term_matrix
from nearbound.transforms.hashing.keys import keys_of
from nearbound.transforms.hashing.minhash import EMPTY, signatures

SYLLABLES = "가각급식猫好テスガの\U00020bb7"
OTHERS = "aZ9_ .,\n\0@[`{éÉßİǰΣςȺﬁＡ①…\xa0’ｶﾞ\u1100\u1161\u11a8\u0301\u3099हिन्😀㈱"


def plain_tokens(text):
    """The documented rule, for characters of the alphabet above."""
    text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    tokens, word, previous = [], "", ""
    for character in text + " ":
        category, name = unicodedata.category(character)[0], unicodedata.name(character, "")
        if re.match("HANGUL|CJK|HIRAGANA|KATAKANA", name):
            tokens += [word, previous and previous + character, character]
            word, previous = "", character
        elif category in "LN" or character == "_" or (category == "M" and word):
            word, previous = word + character, ""
        elif category != "M":
            tokens, word, previous = [*tokens, word], "", ""
    return [token for token in tokens if token]


@pytest.mark.every_path
@given(st.lists(st.text(SYLLABLES + OTHERS, max_size=12) | st.text("aB -", min_size=28, max_size=90), max_size=6))
def test_tokens_follow_the_rule_alone_and_side_by_side(texts):
    tokens = split(as_strings(texts))
    spelled = tokens.strings(np.arange(len(tokens.keys)))
    assert (tokens.keys == keys_of(spelled)).all()
    for text, start, stop in zip(texts, tokens.starts, tokens.starts[1:], strict=False):
        assert spelled[start:stop].to_pylist() == plain_tokens(text)
        assert (keys_in(text, None) == tokens.keys[start:stop]).all()


@pytest.mark.parametrize("length", [31, 32, 33, 64, 2000])
def test_long_words_and_gaps(length):
    text, words = "Q" * length + " " * length + "é" + "z" * length, ["q" * length, "é" + "z" * length]
    assert tokenize(text) == words and (keys_in(text, None) == keys_of(as_strings(words))).all()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("ｶﾞｲﾄﾞ", "ガイド"),
        ("ＡＢＣ", "abc"),
        (unicodedata.normalize("NFD", "번역"), "번역"),
        ("STRASSE", "Straße"),
        ("co\xadoperate", "cooperate"),
        ("葛\U000e0100城", "葛城"),
    ],
)
def test_spellings_of_one_text_have_the_same_tokens(first, second):
    assert tokenize(first) == tokenize(second) != []


def test_marks_stay_in_their_word():
    assert tokenize("हिन्दी भाषा") == ["हिन्दी", "भाषा"]
    assert "าษ" in tokenize("ภาษาไทย")


def test_keys_never_change():
    assert keys_of(as_strings(["a", "b"])).tolist() == [5718913436695043505, 17360999193197444373]
    assert len(set(keys_of(as_strings(["", "\0", "a\0", "a", "12345678", "123456789"])))) == 6


@pytest.mark.parametrize("metric", ["cosine", "ts-ss"])
def test_tfidf_equals_scikit_learn(sentences, metric):
    from sklearn.feature_extraction.text import TfidfVectorizer

    matrix, terms = term_matrix(sentences, metric=metric)
    theirs = TfidfVectorizer(analyzer=plain_tokens, norm="l2" if metric == "cosine" else None).fit(sentences)
    assert sorted(terms) == sorted(theirs.vocabulary_)
    expected = theirs.transform(sentences).toarray()[:, [theirs.vocabulary_[term] for term in terms]]
    np.testing.assert_allclose(matrix.toarray(), expected, rtol=1e-7)


def test_the_matrix_does_not_depend_on_runs_or_threads(sentences, monkeypatch):
    whole = term_matrix(sentences, threads=1)
    monkeypatch.setattr(strings, "_BYTES_IN_A_JOB", 300)
    pieces = term_matrix(pa.chunked_array([["x"], sentences])[1:], threads=3)
    assert (whole.terms == pieces.terms).all() and (whole.matrix != pieces.matrix).nnz == 0
    assert pieces.matrix.has_canonical_format


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["a", None], "Item 1 of texts is None"),
        (["a", float("nan")], "Item 1 of texts is nan"),
        (["a", b"\xff"], "Item 1 of texts is bytes"),
        (["a", "caf\udce9"], "Item 1 of texts is not valid Unicode"),
        (pa.array([b"\xf0"]).view(pa.string()), "must be UTF-8"),
        ({"a": "b"}, "not a dict"),
    ],
)
def test_what_is_not_text_is_named(texts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        as_strings(texts)


@pytest.mark.every_path
def test_signatures_estimate_jaccard_even_for_consecutive_keys():
    keys, starts = np.r_[0:3000, 1500:4500, 2999:-1:-1], [0, 3000, 6000, 9000, 9000]
    first, second, reordered, empty = signatures(keys, starts, 2000, seed=3)
    assert abs((first == second).mean() - 1 / 3) < 0.035
    assert (first == reordered).all() and (empty == EMPTY).all()
    assert (signatures(keys, starts, 5, seed=3)[0] == first[:5]).all()
