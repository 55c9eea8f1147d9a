"""Near-duplicate texts, by the Jaccard similarity of their *shingles*: runs of a few tokens.

MinHash signatures are cut into bands, and texts with an equal band are candidates. Each candidate is then
verified on the shingles themselves. `index/duplicates.py` gives the rule for which text stays.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nearbound.runtime.jit import inner, kernel
from nearbound.runtime.progress import report
from nearbound.runtime.threads import run_jobs, run_slices
from nearbound.text.strings import picked, runs_of
from nearbound.text.terms.counts import Counts
from nearbound.text.terms.tokens import split
from nearbound.transforms.hashing.keys import band_keys, keys_of, parts_of, window_keys
from nearbound.transforms.hashing.minhash import signatures

LEAST_SIMILARITY = 0.05  # below it, even bands of one place miss too many pairs
_PLACES = 128  # of a signature
_MISSED = 0.003  # the share of pairs just at the threshold that may have no band in common
_WORK_IN_A_CALL, _KEYS_IN_A_JOB = 2**23, 2**16


def shingles(texts: pa.LargeStringArray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The keys of all shingles, and where each text's begin. A text without words matches only the very same text."""
    tokens = split(texts, pairs=False)
    keys, starts = window_keys(tokens.keys, tokens.starts, width)
    if len(wordless := np.flatnonzero(np.diff(tokens.starts) == 0)):
        keys[starts[wordless]] = keys_of(picked(texts, wordless))
    return keys, starts


@lru_cache(8)
def _band_width(similarity: float) -> int:
    """Wider bands make fewer candidates."""
    return max(w for w in range(1, _PLACES + 1) if (1 - similarity**w) ** (_PLACES // w) <= _MISSED)


class _Candidates(NamedTuple):
    buckets: np.ndarray  # (texts, bands) int32, numbered through all bands; -1 where a text is alone in its bucket
    sketches: np.ndarray  # (texts, _PLACES) uint8, a byte of each place of the signature
    starts: np.ndarray  # (texts + 1,)
    shingles: np.ndarray  # each text's distinct ones, numbered and ascending
    heads: np.ndarray  # (buckets,) the latest text in each that stays, or -1
    earlier: np.ndarray  # (texts, bands) the one before that
    seen_by: np.ndarray  # (texts,) the latest text that was compared with each


@inner
def _jaccard(first: Any, second: Any) -> float:
    a = b = shared = 0
    while a < len(first) and b < len(second):
        left, right = first[a], second[b]
        a, b, shared = a + (left <= right), b + (right <= left), shared + (left == right)
    return shared / (len(first) + len(second) - shared)


@inner
def _agreement(first: Any, second: Any) -> Any:
    equal = np.uint8(0)
    for place in range(_PLACES):
        equal = np.uint8(equal + (first[place] == second[place]))
    return equal


@kernel
def _choose(texts: Any, start: int, least: float, least_agreement: int, originals: Any, similarities: Any) -> int:
    """Settle texts from `start` on, and return where to go on. Only texts that stay enter the buckets."""
    buckets, sketches, starts, shingles, heads, earlier, seen_by = texts
    work, bands = 0, buckets.shape[1]
    for text in range(start, len(originals)):
        own = shingles[starts[text] : starts[text + 1]]
        for band in range(bands):
            if buckets[text, band] < 0:
                continue
            other = heads[buckets[text, band]]
            while other >= 0:
                if other < originals[text] and seen_by[other] != text:
                    seen_by[other] = text
                    if _agreement(sketches[text], sketches[other]) >= least_agreement:
                        similarity = _jaccard(own, shingles[starts[other] : starts[other + 1]])
                        work += len(own)
                        if similarity >= least:
                            originals[text], similarities[text] = other, similarity
                other = earlier[other, band]
                work += 2
        for band in range(bands):
            if originals[text] == text and buckets[text, band] >= 0:
                earlier[text, band] = heads[buckets[text, band]]
                heads[buckets[text, band]] = text
        work += bands
        if work > _WORK_IN_A_CALL:
            return text + 1
    return len(originals)


def _buckets(texts: pa.LargeStringArray, similarity: float, width: int, threads: int) -> tuple[np.ndarray, np.ndarray]:
    """The texts that share a bucket with another, and their (texts, bands) buckets."""
    runs, places = runs_of(texts), _band_width(similarity)
    keys = run_jobs(
        lambda n: band_keys(signatures(*shingles(runs[n], width), _PLACES), places), len(runs), threads, "Hashing"
    )

    low, every_row = np.uint64(2 ** len(texts).bit_length() - 1), np.arange(len(texts), dtype=np.uint64)

    def crowded(bands: slice) -> tuple[np.ndarray, ...]:
        """The row and band of each member of a bucket of several, and whether it is that bucket's first."""
        # Each key's low bits give way to its row. The rest can only add a rare candidate.
        tagged = np.concatenate([part[bands] for part in keys], axis=1)
        tagged &= ~low
        tagged |= every_row
        tagged.sort()
        repeats = np.zeros((len(tagged), len(texts) + 1), bool)
        np.less_equal(tagged[:, 1:] ^ tagged[:, :-1], low, out=repeats[:, 1:-1])
        members = np.divmod(np.flatnonzero(repeats[:, :-1] | repeats[:, 1:]), len(texts))
        return (tagged[members] & low).astype(np.int64), members[0] + bands.start, ~repeats[members]

    found = run_slices(crowded, _PLACES // places, _KEYS_IN_A_JOB // max(1, len(texts)), threads)
    rows, bands, leads = map(np.concatenate, zip(*found, strict=True))
    chosen = np.zeros(len(texts), bool)
    chosen[rows] = True
    # A table's rows are no duplicates for all lacking a text.
    chosen &= (np.diff(parts_of(texts)[0]) > 0) & ~np.asarray(pc.utf8_is_space(texts))
    buckets, kept = np.full((np.count_nonzero(chosen), _PLACES // places), -1, np.int32), chosen[rows]
    buckets[chosen.cumsum()[rows[kept]] - 1, bands[kept]] = leads.cumsum()[kept] - 1
    return np.flatnonzero(chosen), buckets


def _candidates(texts: pa.LargeStringArray, buckets: np.ndarray, width: int, threads: int) -> _Candidates:
    """Splitting these texts again is cheaper than keeping every text's shingles."""
    runs = runs_of(texts)

    def prepare(run: int) -> tuple[np.ndarray, Counts]:
        keys, starts = shingles(runs[run], width)
        return signatures(keys, starts, _PLACES).astype(np.uint8), Counts.of_keys(keys, starts)

    sketches, parts = zip(*run_jobs(prepare, len(runs), threads, "Comparing"), strict=True)
    sets, heads, unseen = (
        Counts.joined(parts, threads),
        np.full(buckets.max() + 1, -1, np.int32),
        np.full(len(texts), -1),
    )
    return _Candidates(
        buckets, np.concatenate(sketches), sets.starts, sets.columns, heads, np.empty_like(buckets), unseen
    )


def find_copies(texts: pa.LargeStringArray, least: float, width: int, threads: int) -> tuple[np.ndarray, np.ndarray]:
    """Each text's original, which is itself if it stays, and its similarity to that."""
    originals, similarities = np.arange(len(texts)), np.ones(len(texts))
    rows, buckets = _buckets(texts, least, width, threads)
    if len(rows):
        candidates = _candidates(picked(texts, rows), buckets, width, threads)
        # Five standard deviations below what a pair at the threshold shows.
        agreement = math.floor(_PLACES * least - 5 * math.sqrt(_PLACES * least * (1 - least))) - 2
        chosen, closeness, done = np.arange(len(rows)), np.ones(len(rows)), 0
        while done < len(rows):
            done = _choose(candidates, done, least, agreement, chosen, closeness)
            report("Verifying", done, len(rows))
        originals[rows], similarities[rows] = rows[chosen], closeness
    return originals, similarities
