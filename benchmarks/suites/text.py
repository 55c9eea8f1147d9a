"""The suite for documents and duplicates. Each function's docstring introduces its table."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import pairwise

import numpy as np
import pyarrow.parquet as pq
import scipy.sparse
from scipy.stats import spearmanr
from sklearn.feature_extraction.text import TfidfVectorizer

import nearbound
from nearbound import DocumentIndex
from nearbound.text.duplicates import find_duplicates
from nearbound.text.terms.tokens import tokenize

from .. import CORPORA
from ..approximate_peers import THREADS
from ..measure import US, cost, race
from ..results import Figure, Row
from ..sources import CACHE

K, QUERIES, LEAST = 10, 1000, 0.8
NEWS = ("20newsgroups",)


@cache
def corpus(name: str) -> dict[str, list]:
    return pq.read_table(CORPORA / f"{name}.parquet").to_pydict()


def built(texts: list[str], **options) -> DocumentIndex:
    """Searched once, so that nothing is left to prepare."""
    documents = DocumentIndex(texts, threads=THREADS, **options)
    documents.search(texts[0])
    return documents


def raced(case: str, sides: dict, least: float | None, note: str = "", unit: str = "s", scale: float = 1) -> Figure:
    seconds = {name: value * scale for name, value in race(sides).items()}
    return Figure(case, unit, seconds.pop(US), seconds, least=least, note=note)


def build(name: str) -> Iterator[Figure]:
    """From a list of strings to an index that has answered a query, on two threads. The peer only makes the matrix."""
    texts = corpus(name)["text"]
    sides = {US: partial(built, texts), "scikit-learn": partial(TfidfVectorizer().fit_transform, texts)}
    built(texts[:2000])
    peaks = ", ".join(f"{cost(side)[0].peak:,.0f} MB" for side in sides.values())
    yield raced("TF-IDF", sides, 3, f"peak memory {peaks}")


def similar(name: str) -> Iterator[Figure]:
    """Every document's ten nearest by cosine, on two threads. The peer gets the same matrix and its transpose free."""
    from sparse_dot_topn import sp_matmul_topn

    documents = built(corpus(name)["text"])
    matrix = scipy.sparse.csr_matrix(documents.vectors)
    sides = {
        US: partial(documents.similar, k=K),
        "sparse_dot_topn": partial(sp_matmul_topn, matrix, matrix.T.tocsr(), K + 1, sort=True, n_threads=THREADS),
    }
    documents.similar(np.arange(200))
    ours, theirs = cost(sides[US]), cost(sides["sparse_dot_topn"])
    wrong = sum(
        not np.allclose(hits.similarities, theirs[1].data[start + 1 : stop], atol=1e-5)
        for hits, (start, stop) in zip(ours[1], pairwise(theirs[1].indptr), strict=True)
    )
    note = f"peak memory {ours[0].peak:,.0f} MB, {theirs[0].peak:,.0f} MB; {wrong} answers differ"
    yield Figure("top 10", "s", ours[0].seconds, {"sparse_dot_topn": theirs[0].seconds}, least=2, note=note)


def query(name: str) -> Iterator[Figure]:
    """One BM25 query a call on one thread, k=10, 1,000 different ones. Both sides index the same tokens, with no
    stop words removed. nearbound gets the query as a string; `bm25s`, on Numba, gets it tokenized already."""
    import bm25s

    texts, peer = corpus(name)["text"], bm25s.BM25(backend="numba")
    documents = built(texts, weighting="bm25")
    peer.index(list(map(tokenize, texts)), show_progress=False)
    picks = [texts[n].removeprefix("Subject:") for n in np.random.default_rng(0).permutation(len(texts))[: 2 * QUERIES]]
    cases = {
        "first lines": [text.partition("\n")[0] for text in picks],
        "30 words": [" ".join(text.split()[:30]) for text in picks],
    }
    for case, lines in cases.items():
        lines = [line for line in lines if tokenize(line)][:QUERIES]
        tokens = [[tokenize(line)] for line in lines]
        sides = {
            US: lambda lines=lines: [documents.search(line, K, threads=1) for line in lines],
            "bm25s": lambda tokens=tokens: [peer.retrieve(one, k=K, show_progress=False) for one in tokens],
        }
        wrong = sum(
            not np.allclose(ours.similarities, theirs.scores[theirs.scores > 0], atol=1e-4)
            for ours, theirs in zip(sides[US](), sides["bm25s"](), strict=True)
        )
        yield raced(case, sides, 2, f"{wrong} answers differ", "µs", 1e6 / len(lines))


def _shingles(text: str, width: int) -> list[str]:
    words = re.findall(r"\w+", text.lower())
    return (
        words
        if width == 1 and words
        else list(map(" ".join, zip(*(words[n:] for n in range(width)), strict=False))) or [" ".join(words)]
    )


def _true_pairs(sets: list[set[str]], least: float) -> dict[tuple[int, int], float]:
    """By prefix filtering, which is exact: such a pair shares one of each set's few rarest shingles."""
    often, holders, pairs = Counter(item for own in sets for item in own), defaultdict(list), {}
    for row, own in enumerate(sets):
        rarest = sorted((often[item], item) for item in own)[: len(own) - math.ceil(least * len(own) - 1e-9) + 1]
        lists = [holders[item] for count, item in rarest if count > 1]
        for other in set().union(*lists):
            if least * len(own) <= len(sets[other]) + 1 and least * len(sets[other]) <= len(own) + 1:
                shared = len(own & sets[other])
                pairs[other, row] = shared / (len(own) + len(sets[other]) - shared)
        for listed in lists:
            listed.append(row)
    return {pair: similarity for pair, similarity in pairs.items() if similarity >= least}


def _truth(name: str, width: int) -> set[tuple[int, int]]:
    if not (path := CACHE / f"{name}-pairs-{width}.npy").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, list(_true_pairs([set(_shingles(text, width)) for text in corpus(name)["text"]], LEAST)))
    return set(map(tuple, np.load(path).tolist()))


def _rensa(texts: list[str], least: float, width: int) -> list[bool]:
    """Its quickest way, with the quickest split that Python has. It flags rows by estimates, and verifies none."""
    from rensa import RMinHash, RMinHashLSH

    tokens = [text.lower().split() for text in texts]
    if width > 1:
        tokens = [list(map(" ".join, zip(*(words[n:] for n in range(width)), strict=False))) for words in tokens]
    digests = RMinHash.digest_matrix_from_token_sets_rho(tokens, 128, 0)
    return RMinHashLSH(least, 128, 8).query_duplicate_flags_matrix_one_shot(digests)


def dedup(name: str) -> Iterator[Figure]:
    """From a list of strings to duplicates at Jaccard 0.8, on two threads. `rensa` runs its fastest pipeline (rho, 128
    places, 8 bands) on `str.split`, and verifies nothing. The true pairs come from an exact join in Python. One counts
    as found if its two texts do not both stay."""
    texts = corpus(name)["text"]
    for width in (3, 1):
        truth = _truth(name, width)
        sides = {
            US: partial(find_duplicates, texts, LEAST, shingle=width, threads=THREADS),
            "rensa": partial(_rensa, texts, LEAST, width),
        }
        sides[US]()
        (spent, found), (theirs, _) = cost(sides[US]), cost(sides["rensa"])
        dropped, case = set(found.dropped.tolist()), f"shingles of {width}"
        yield raced(case, sides, 2, f"peak memory {spent.peak:,.0f} MB, {theirs.peak:,.0f} MB")
        share = np.mean([first in dropped or second in dropped for first, second in truth])
        yield Figure(f"{case}: true pairs found", "%", 100 * share, least=99, note=f"of {len(truth):,}")
        false = sum(pair not in truth for pair in zip(found.originals.tolist(), found.dropped.tolist(), strict=True))
        yield Figure(f"{case}: false pairs", "wrong", false, most=0, note=f"of {len(dropped):,}")


def _analysers(name: str) -> dict[str, Callable]:
    """All morphemes, and only those that carry meaning."""
    if name == "ko_ynat":
        from kiwipiepy import Kiwi

        analyse, tags = cache(Kiwi().tokenize), ("NN", "VV", "VA", "XR", "SL", "SH", "SN")
        return {
            "Kiwi": lambda text: [token.form for token in analyse(text) if token.form.isalnum()],
            "Kiwi, content words": lambda text: [token.form for token in analyse(text) if token.tag.startswith(tags)],
        }
    from sudachipy import Dictionary

    split, minor = Dictionary().create().tokenize, ("助詞", "助動詞", "補助記号", "空白")
    return {
        "Sudachi": lambda text: [word.normalized_form() for word in split(text) if word.surface().isalnum()],
        "Sudachi, content words": lambda text: [
            word.normalized_form() for word in split(text) if word.part_of_speech()[0] not in minor
        ],
    }


def _quality(name: str, vectors: Callable) -> float:
    data = corpus(name)
    if name == "ja_jsts":
        matrix, pairs = vectors(data["sentence1"] + data["sentence2"]), len(data["score"])
        return spearmanr(nearbound.distance(matrix[:pairs], matrix[pairs:]), -np.array(data["score"])).statistic
    matrix, labels = vectors(data["text"]), np.array(data["label"])
    picks = np.random.default_rng(0).permutation(len(labels))[:5000]
    return float((labels[nearbound.Index(matrix).similar(picks, K).ids] == labels[picks, None]).mean())


def languages(name: str) -> Iterator[Figure]:
    """TF-IDF and cosine. `ko_ynat`: the share of a headline's ten nearest that have its topic, over 5,000 headlines.
    `ja_jsts`: Spearman's correlation with people's scores of caption pairs. The first line's target is 0.03 under the
    better analyser."""
    others = {"scikit-learn's defaults": _quality(name, TfidfVectorizer().fit_transform)}
    for label, tokenizer in _analysers(name).items():
        others[label] = _quality(name, lambda texts, own=tokenizer: DocumentIndex(texts, tokenizer=own).vectors)
    yield Figure(
        "default",
        "",
        _quality(name, lambda texts: DocumentIndex(texts).vectors),
        least=round(max(others.values()) - 0.03, 3),
    )
    yield from (Figure(label, "", score) for label, score in others.items())


def short_texts(count: int) -> list[str]:
    """Fifteen words each by Zipf's law, so that the vocabulary keeps growing. One text in fifty is a copy."""
    random = np.random.default_rng(0)
    ranks, words = np.unique(random.zipf(1.2, (count, 15)) % 10**9, return_inverse=True)
    words[random.integers(0, count, count // 50)] = words[random.integers(0, count, count // 50)]
    spelled = np.array([f"w{rank:x}" for rank in ranks.tolist()], object)
    return list(map(" ".join, spelled[words].tolist()))


def million(name: str) -> Iterator[Figure]:
    """A million generated texts of fifteen words, against the first 100,000 of them. Memory is the peak."""
    texts = short_texts(10**6)
    for case, call in {"index": built, "dedup": partial(find_duplicates, threads=THREADS)}.items():
        call(texts[:20_000])
        small, large = (min(cost(partial(call, part))[0] for _ in range(2)) for part in (texts[: 10**5], texts))
        yield Figure(f"{case}: time", "s", large.seconds, {"100,000 texts": small.seconds}, most=12)
        yield Figure(f"{case}: memory", "MB", large.peak, {"100,000 texts": small.peak}, most=12)


def changes(name: str) -> Iterator[Figure]:
    """A document is added, 50 times over, with and without a search after each."""
    texts = corpus(name)["text"]
    for weighting in ("tfidf", "bm25"):
        documents = built(texts, weighting=weighting)
        sides = {
            "add": lambda own=documents: [own.add(text) for text in texts[:50]],
            "add, then search": lambda own=documents: [(own.add(text), own.search(text[:60])) for text in texts[:50]],
        }
        for case, call in sides.items():
            yield Figure(f"{weighting}: {case}", "ms", race({US: call})[US] * 1000 / 50)


ROWS = {
    "documents": Row("Raw text to index", build, NEWS),
    "top10": Row("Every document's neighbours", similar, NEWS),
    "bm25": Row("One BM25 query", query, NEWS),
    "edits": Row("Changes", changes, NEWS),
    "dedup": Row("Duplicates", dedup, NEWS),
    "languages": Row("Korean and Japanese", languages, ("ko_ynat", "ja_jsts")),
    "million": Row("A million short texts", million, ("generated",)),
}
