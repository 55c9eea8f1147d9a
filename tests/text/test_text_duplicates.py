import numpy as np
import pytest
import scipy.sparse

from nearbound import DocumentIndex, Index
from nearbound.text.duplicates import find_duplicates


def originals(closeness, least):
    """The documented rule, on all pairs."""
    found = {}
    for row in range(len(closeness)):
        near = [other for other in range(row) if other not in found and closeness[row][other] >= least]
        found |= {row: near[0]} if near else {}
    return found


@pytest.mark.parametrize("least", [0.3, 0.6, 0.9, 1.0])
def test_text_groups_match_a_comparison_of_all_pairs(least):
    random = np.random.default_rng(0)
    rows = random.integers(0, 500, (25, 60))[random.integers(0, 25, 200)]
    rows[random.random(rows.shape) < random.random((200, 1)) ** 3 / 5] = 500
    sets = [set(zip(row, row[1:], row[2:], strict=False)) for row in rows.tolist()]
    jaccard = [[len(a & b) / len(a | b) for b in sets] for a in sets]
    found = find_duplicates([" ".join(map(str, row)) for row in rows], least)
    pairs, truth = set(zip(found.dropped, found.originals, strict=True)), originals(jaccard, least).items()
    assert (
        len(truth) > 20 and len(pairs ^ truth) <= 1 and found.similarities.min() >= least
    )  # a candidate can be missed
    assert found.similarities.tolist() == [jaccard[a][b] for a, b in zip(found.dropped, found.originals, strict=True)]
    assert sorted([*found.kept, *found.dropped]) == list(range(200))
    assert [group[0] for group in found] == sorted(set(found.originals)) and sum(map(len, found)) == len(found) + len(
        found.dropped
    )


@pytest.mark.parametrize(("least", "size", "shift"), [(0.9, 57, 3), (0.8, 45, 5), (0.3, 26, 14)])
def test_pairs_just_at_the_threshold_are_seldom_missed(least, size, shift):
    texts = [" ".join(f"{pair}w{start + n}" for n in range(size)) for pair in range(1500) for start in (0, shift)]
    assert len(find_duplicates(texts, least, shingle=1)) > 0.993 * 1500


def test_short_and_wordless_texts_pair_only_with_their_like():
    found = find_duplicates(["cat", "dog", "cat", "😀", "😡", "", "😀", "cat cat", "", " ", " "])
    assert [group.tolist() for group in found] == [[0, 2], [3, 6]]
    assert len(find_duplicates([])) == 0


def test_candidates_are_verified_and_nothing_is_dropped_for_a_dropped_row():
    def words(start, stop):
        return " ".join(f"w{n}" for n in range(start, stop))

    assert not find_duplicates([words(0, 79), words(21, 100)], 0.6, shingle=1).groups  # 58 of 100
    assert find_duplicates([words(0, 80), words(20, 100)], 0.6, shingle=1).similarities.tolist() == [0.6]
    assert find_duplicates([words(0, 100), words(8, 108), words(16, 116)], 0.8).kept.tolist() == [0, 2]


def test_many_copies_take_no_pairs():
    assert len(find_duplicates(["the same old line"] * 60_000)[0]) == 60_000
    assert Index(np.ones((20_000, 3))).duplicates().kept.tolist() == [0]


def test_groups_do_not_depend_on_the_hash_seed(python):
    script = """
        from nearbound.text.strings import as_strings
        from nearbound.text.terms.copies import shingles, signatures
        print(signatures(*shingles(as_strings(["one two three four", "猫が好き"]), 3), 8).tolist())
    """
    assert python(script, PYTHONHASHSEED=1).stdout == python(script, PYTHONHASHSEED=2).stdout


def test_documents_give_their_own_ids():
    documents = DocumentIndex(
        ["gone", "오늘은 비가 온다", "b a", "오늘은 비가 온다!", "a b", "", "?"], ids=list("zabcdef")
    )
    documents.remove("z")
    assert documents.duplicates().to_table().to_pydict() == {
        "group": [1, 1],
        "id": ["a", "c"],
        "kept": [True, False],
        "similarity": [None, 1],
    }
    assert documents.duplicates(max_distance=0.01).dropped.tolist() == ["c", "d"]
    assert DocumentIndex(["", "?", "a", "a"], metric="euclidean").duplicates(max_distance=5).dropped.tolist() == [3]


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_vector_groups_match_a_comparison_of_all_pairs(form):
    rows = np.random.default_rng(0).normal(size=(260, 3))
    index = Index(form(rows), ids=np.arange(260) * 2)
    index.remove([0, 2])
    units = rows[2:] / np.linalg.norm(rows[2:], axis=1, keepdims=True)
    found = index.duplicates(0.97)
    assert dict(zip(found.dropped // 2 - 2, found.originals // 2 - 2, strict=True)) == originals(units @ units.T, 0.97)
    assert Index(form([[1.0, 2], [0, 0], [0, 0], [1, 2]])).duplicates(1.0).dropped.tolist() == [3]


def test_other_metrics_need_a_distance():
    index = Index([[0], [1], [2], [9]], metric="euclidean")
    assert index.duplicates(max_distance=1).to_table().to_pydict()["distance"] == [None, 1]
    for options, message in [({}, "need max_distance"), ({"min_similarity": 1, "max_distance": 1}, "not both")]:
        with pytest.raises(ValueError, match=message):
            index.duplicates(**options)
    with pytest.raises(ValueError, match=r"at most 1, such as 0.9, not 90"):
        find_duplicates(["a"], 90)
