"""Splits texts into tokens, and gives each a 64-bit *key*, by which terms are known from then on.

A token is a run of letters, digits, marks and underscores, after NFKC and case folding. In scripts without
spaces it is each character, and each pair of neighbouring ones. Saved indexes rely on these rules.
"""

import reprlib
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numba import types

from nearbound.runtime.jit import inner, kernel
from nearbound.runtime.lanes import BIT, I8, I64, Code, Pointer, Value, emitted
from nearbound.runtime.threads import checkpoint
from nearbound.text.strings import as_strings, from_parts, strings_of
from nearbound.text.terms.characters import BREAK, LETTER, MARK, SYLLABLE, TABLE, TANGLED, learn, normalize
from nearbound.transforms.hashing.keys import PADDING, hash_spans, parts_of, spans_of

Tokenizer = Callable[[str], Iterable[str]]
_QUERY_BYTES = 4096
_idle: list["_Room"] = []  # for short queries, where allocating would take as long as splitting


class Tokens(NamedTuple):
    """The tokens of some texts, in order."""

    starts: np.ndarray  # (texts + 1,) each text's first token
    keys: np.ndarray  # (tokens,) uint64
    spans: np.ndarray  # (tokens or more, 2) where each begins and ends in `spelled`
    spelled: np.ndarray  # UTF-8 bytes, padded

    def strings(self, tokens: np.ndarray) -> pa.LargeStringArray:
        spans, starts = self.spans.take(tokens, axis=0), np.zeros(len(tokens) + 1, np.int64)
        np.cumsum(spans[:, 1] - spans[:, 0], out=starts[1:])
        _gather(self.spelled, spans, data := np.empty(starts[-1], np.uint8))
        return from_parts(starts, data)


@kernel
def _gather(spelled: Any, spans: Any, out: Any) -> None:
    filled = 0
    for token in range(len(spans)):
        for at in range(spans[token, 0], spans[token, 1]):
            out[filled] = spelled[at]
            filled += 1


@emitted(types.UniTuple(types.int64, 2))
def _copy_ascii(code: Code, data: Pointer, at: Value, spelled: Pointer, filled: Value) -> tuple[Value, Value]:
    """Copy the next 32 bytes in lower case. Returns how many begin a word, and how many ASCII others follow those."""
    block = (data + at).load(PADDING)
    lower = block | 32
    letters = (lower >= ord("a")) & (lower <= ord("z"))
    words = (letters | ((block >= ord("0")) & (block <= ord("9"))) | block.equals(ord("_"))).mask()
    (spelled + filled).store(letters.choose(lower, block))
    length = code.call("llvm.cttz.i64", I64, words ^ -1, BIT(1))
    beyond = (words | (block < code.constant(0, I8)).mask() | 1 << PADDING) >> length
    return length, code.call("llvm.cttz.i64", I64, beyond, BIT(1))


@inner
def _decode(data: Any, at: int) -> tuple[Any, Any]:
    """A character beyond ASCII, and its number of bytes."""
    lead = np.int64(data[at])
    size = 2 + (lead >= 0xE0) + (lead >= 0xF0)
    point = lead & (0x7F >> size)
    for more in range(1, size):
        point = point << 6 | (np.int64(data[at + more]) & 63)
    return min(point, 0x10FFFF), size


@inner
def _encode(point: int, spelled: Any, filled: int) -> int:
    size = 1 + (point >= 0x80) + (point >= 0x800) + (point >= 0x10000)
    for more in range(size - 1, 0, -1):
        spelled[filled + more] = 0x80 | (point & 63)
        point >>= 6
    spelled[filled] = point if size == 1 else (0xF00 >> size) & 0xFF | point
    return filled + size


@inner
def _emit(spans: Any, count: int, begin: int, end: int) -> int:
    spans[count, 0], spans[count, 1] = begin, end
    return count + (end > begin)


@kernel
def _split(
    data: Any, bounds: Any, table: Any, pairs: bool, starts: Any, spans: Any, spelled: Any, tangled: Any, new: Any
) -> int:
    """Returns how many characters the table lacks. They are listed in `new`, and the tokens are then of no use."""
    count = filled = unknown = 0
    for text in range(len(bounds) - 1):
        at, stop, starts[text] = bounds[text], bounds[text + 1], count
        word, syllable = filled, -1  # where the open word began, and the syllable just before, if any
        flags = np.int64(0)
        while at < stop:
            if data[at] < 128:
                length, gap = _copy_ascii(data, at, spelled, filled)
                filled += min(length, stop - at)
                at, syllable = at + length + gap, -1
                if gap:
                    count, word = _emit(spans, count, word, filled), filled
                continue
            point, size = _decode(data, at)
            entry = np.int64(table[point])
            at, kind, flags = at + size, entry >> 24, flags | entry
            if kind == LETTER or (kind == MARK and filled > word):
                filled, syllable = _encode(entry & (TANGLED - 1), spelled, filled), -1
            elif kind == SYLLABLE:
                count, begin = _emit(spans, count, word, filled), filled
                word = filled = _encode(entry & (TANGLED - 1), spelled, filled)
                if pairs and syllable >= 0:
                    count = _emit(spans, count, syllable, filled)
                count, syllable = _emit(spans, count, begin, filled), begin
            elif kind == BREAK:
                count, word, syllable = _emit(spans, count, word, filled), filled, -1
            elif not kind:
                new[unknown] = point
                unknown += 1
        count, tangled[text] = _emit(spans, count, word, filled), flags & TANGLED
    starts[len(bounds) - 1] = count
    return unknown


class _Room:
    """Space for splitting. A text has no more tokens than bytes, and folding at most doubles those."""

    def __init__(self, size: int, texts: int) -> None:
        size += PADDING
        self.data, self.bounds = np.empty(size, np.uint8), np.zeros(texts + 1, np.int64)
        self.tangled, self.keys = np.empty(texts, np.bool_), np.empty(size, np.uint64)
        self.out = np.empty(texts + 1, np.int64), np.empty((size, 2), np.int64), np.empty(2 * size, np.uint8)

    def split(self, pairs: bool) -> np.ndarray:
        """Split what is in `data`, and return the keys."""
        starts, spans, spelled = self.out
        while unknown := _split(self.data, self.bounds, TABLE, pairs, starts, spans, spelled, self.tangled, self.keys):
            learn(np.unique(self.keys[:unknown]).tolist())
        hash_spans(spelled, spans, keys := self.keys[: starts[-1]])
        return keys


def _tokens(texts: pa.LargeStringArray, pairs: bool) -> tuple[Tokens, np.ndarray]:
    """With which texts are tangled."""
    bounds, data = parts_of(texts)
    room = _Room(len(data), len(texts))
    room.data[: len(data)], room.bounds[:] = data, bounds
    return Tokens(room.out[0], room.split(pairs), *room.out[1:]), room.tangled


def split(texts: pa.LargeStringArray, tokenizer: Tokenizer | None = None, pairs: bool = True) -> Tokens:
    """Without `pairs`, scripts without spaces give single characters only."""
    if tokenizer is not None:
        return _split_with(tokenizer, texts.to_pylist())
    tokens, tangled = _tokens(texts, pairs)
    if tangled.any():
        listed = zip(texts.to_pylist(), tangled.tolist(), strict=True)
        tokens, _ = _tokens(strings_of([normalize(text) if needed else text for text, needed in listed]), pairs)
    return tokens


def _split_with(tokenizer: Tokenizer, texts: list[str]) -> Tokens:
    lists = []
    for text in texts:
        checkpoint()
        found = tokenizer(normalize(text))
        if isinstance(found, str) or not hasattr(found, "__iter__"):
            raise TypeError(f"The tokenizer must return a list of strings, but returned {reprlib.repr(found)}.")
        lists.append(list(found))
    spans, spelled = spans_of(as_strings(list(chain.from_iterable(lists)), "the tokenizer's output"))
    hash_spans(spelled, spans, keys := np.empty(len(spans), np.uint64))
    return Tokens(np.cumsum([0, *map(len, lists)]), keys, spans, spelled)


def keys_in(text: str, tokenizer: Tokenizer | None) -> np.ndarray:
    """The keys of one text's tokens, in a few microseconds."""
    if tokenizer is not None:
        return _split_with(tokenizer, [text]).keys
    data = normalize(text).encode(errors="replace")
    if len(data) > _QUERY_BYTES:
        return _tokens(strings_of([data.decode()]), True)[0].keys
    try:
        room = _idle.pop()
    except IndexError:
        room = _Room(_QUERY_BYTES, 1)
    room.data.data[: len(data)], room.bounds[1] = data, len(data)
    keys = room.split(True).copy()
    _idle.append(room)
    return keys


def tokenize(text: str) -> list[str]:
    """The default tokens of a text.

    >>> tokenize("Ｎｏ.1 급식을")
    ['no', '1', '급', '급식', '식', '식을', '을']
    """
    tokens = split(as_strings([text]))
    return tokens.strings(np.arange(len(tokens.keys))).to_pylist()
