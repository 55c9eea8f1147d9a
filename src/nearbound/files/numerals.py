"""Numbers and dates as people write them in text cells."""

import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc


def _grammar(point: str, groups: str) -> str:
    whole = rf"(?:[1-9]\d{{0,2}}(?:[{groups}'’ ]\d{{3}})+|\d+)"
    return rf"[-+]?(?:{whole}(?:[{point}]\d*)?|[{point}]\d+)(?:[eE][-+]?\d+)?"


# The patterns suit both Python and Arrow. They apply to tidied text.
_WITH = {".": _grammar(".", ","), ",": _grammar(",", ".")}
_ANY = f"(?:{_WITH['.']}|{_WITH[',']})"
# Wider than what is read, so that a column of prices stops the run instead of passing for text.
NUMBER_LIKE = rf"^[-+(']?(?:[$€£¥₩\\] ?)?{_ANY} ?[-%$€£¥₩원円)]?$"
MISSING = r"(?i)^(?:|[-–—?.]|n/?a|nan|null|none|[-+]?inf(?:inity)?|#[a-z/0]+[!?]|#n/a)$"
VECTOR_LIKE = r"^\[\s*[-+.\d][-+.,\deE\s]*\]$"
YEAR_FIRST = r"^(\d{4})[-/.] ?(\d\d?)[-/.] ?(\d\d?)\.?( |T|$)"
YEAR_LAST = r"^\d\d?[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]\d{4}\b|^\d\d?/\d\d?/\d\d\b"


def tidy(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Without padding, full-width digits, special spaces or the typographic minus."""
    return pc.utf8_trim_whitespace(pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "−", "-"))


def is_number(cell: str) -> bool:
    """Whether one cell holds a number or a bracketed list of them."""
    cell = cell.strip().replace("−", "-").replace("\u00a0", " ").replace("\u202f", " ")
    return bool(re.match(NUMBER_LIKE, cell) or re.match(VECTOR_LIKE, cell))


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark, if the cells prove it: "1,5" does, "1,500" does not."""
    point, comma = (re.compile(_WITH[mark]).fullmatch for mark in ".,")
    fits = {(bool(point(cell)), bool(comma(cell))) for cell in map(str.strip, cells)}
    proved = [mark for mark, proof in {".": (True, False), ",": (False, True)}.items() if proof in fits]
    return proved[0] if len(proved) == 1 else None


def parse_plain(cells: pa.ChunkedArray, decimal: str | None) -> pa.ChunkedArray | None:
    """The cells as numbers, if all are written as a program writes them. Integers stay exact."""
    if decimal == ",":
        if pc.any(pc.match_substring(cells, ".")).as_py():
            return None
        cells = pc.replace_substring(cells, ",", ".")
    for kind in pa.int64(), pa.uint64(), pa.float64():
        try:
            cells[:16].cast(kind)  # a cast that fails is slow, so most fail here
            return cells.cast(kind)
        except pa.ArrowInvalid:
            continue
    return None


def exact_integers(cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Text as int64, if that spells every cell as it is written: "7" but not "007"."""
    try:
        numbers = cells.cast(pa.int64())
    except pa.ArrowInvalid:
        return None
    return numbers if numbers.cast(cells.type).equals(cells) else None


def whole_numbers(cells: pa.Array) -> pa.Array | None:
    """As `exact_integers`, but 7.0 will do too: pandas writes that once a column has had a gap."""
    is_pointed = pc.all(pc.ends_with(cells, ".0")).as_py()
    return exact_integers(pc.utf8_slice_codeunits(cells, 0, -2) if is_pointed else cells)


def parse(cells: pa.ChunkedArray, decimal: str | None) -> pa.ChunkedArray:
    """The cells as numbers, with null for each that is not certainly one."""
    if (numbers := parse_plain(cells, decimal)) is not None:
        return numbers
    cells = tidy(cells)
    valid = pc.match_substring_regex(cells, f"^{_WITH[decimal] if decimal else _grammar('.', '')}$")
    cells = pc.replace_substring_regex(cells, "^\\+|['’ .]" if decimal == "," else "^\\+|['’ ,]", "")
    return parse_plain(pc.if_else(valid, cells, None), decimal)


def split_lists(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cells such as "[0.1, 0.2]", which pandas writes for a list or an array, as lists of text."""
    return pc.ascii_split_whitespace(pc.ascii_trim(pc.replace_substring(cells, ",", " "), "[] \n"))


def complaint(cell: object, decimal: str | None) -> str:
    """Why a cell cannot go into a vector."""
    if cell is None or not str(cell).strip():
        return "is empty. Fill it in"
    if isinstance(cell, str) and re.fullmatch(_ANY, cell.strip()) and re.search("[.,]", cell) and "e" not in cell:
        if decimal is None:
            return f"holds {cell!r}, and the decimal mark is unclear. Give --decimal '.' or --decimal ','"
        return f"holds {cell!r}, but the decimal mark is {decimal!r}. Correct it"
    return f"holds {str(cell)[:40]!r}, which is not a plain, finite number. Correct it"
