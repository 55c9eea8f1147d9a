"""What each Unicode character is to the tokenizer. The table is filled as characters are met."""

import unicodedata
from collections.abc import Iterable

import numpy as np

# An entry holds the folded character, its kind times 2**24, and perhaps the flag. Zero means "not met yet".
BREAK, LETTER, MARK, SYLLABLE, IGNORED = range(1, 6)
TANGLED = 2**23  # it folds into several characters or may merge with a neighbour, so its text needs `normalize`
TABLE = np.zeros(0x110000, np.uint32)

# Scripts that put no space between words or, as Korean does, none before a particle.
_UNSPACED = (
    (0x0E00, 0x0EFF),  # Thai and Lao
    (0x1000, 0x109F),  # Myanmar
    (0x1100, 0x11FF),  # Hangul letters
    (0x1780, 0x17FF),  # Khmer
    (0x3005, 0x3007),  # 々, 〆 and 〇
    (0x3021, 0x3098),  # Hiragana, up to the voicing marks
    (0x309D, 0x9FFF),  # Katakana, Bopomofo and Han
    (0xA960, 0xA97F),  # more Hangul letters
    (0xAC00, 0xD7FF),  # Hangul syllables
    (0xF900, 0xFAFF),  # Han
    (0x1AFF0, 0x1B16F),  # old Kana
    (0x20000, 0x3FFFF),  # rare Han
)


def normalize(text: str) -> str:
    """NFKC and case folding. Folding can undo a composition, so NFKC comes both before and after it."""
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())


def _kind(character: str) -> int:
    category, point = unicodedata.category(character), ord(character)
    if (category == "Cf" and character != "\u200b") or "VARIATION SELECTOR" in unicodedata.name(character, ""):
        return IGNORED  # such as a soft hyphen or a joiner; a zero-width space does part words
    if category[0] not in "LNM" and character != "_":
        return BREAK
    if any(first <= point <= last for first, last in _UNSPACED):
        return SYLLABLE
    return MARK if category[0] == "M" else LETTER


def _entry(point: int) -> int:
    folded, kind = normalize(chr(point)), _kind(chr(point))
    if kind == IGNORED:
        return IGNORED << 24
    if all(_kind(character) == BREAK for character in folded):
        return BREAK << 24
    if len(folded) > 1 or unicodedata.category(folded)[0] == "M" or "\u1160" <= folded <= "\u11ff":
        return kind << 24 | TANGLED | point
    return _kind(folded) << 24 | ord(folded)


def learn(points: Iterable[int]) -> None:
    for point in points:
        TABLE[point] = _entry(point)
