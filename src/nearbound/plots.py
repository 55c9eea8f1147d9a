"""Figures in which any label is readable and stays text. Nothing here touches pyplot or the user's settings."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from nearbound.files.replacing import replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = (".png", ".svg", ".pdf")
_UNPRINTABLE = re.compile(r"[\s\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]+")


def _families() -> list[str]:
    """Matplotlib's own font, and behind it one that we depend on for Korean, Japanese and Chinese."""
    from matplotlib.font_manager import fontManager
    from noto_cjk_sans_jp_regular import FONT_PATH

    if all(font.fname != str(FONT_PATH) for font in fontManager.ttflist):
        fontManager.addfont(str(FONT_PATH))
    return ["DejaVu Sans", "Noto Sans CJK JP"]


@contextmanager
def figure(width: float = 8, height: float = 6) -> Iterator["Figure"]:
    """A figure of this size in inches. Draw it and save it inside the block."""
    import matplotlib
    from matplotlib.figure import Figure

    settings: Any = {
        "font.family": _families(),
        "font.size": 9,
        "text.parse_math": False,  # a label such as "$5 to $9" is not a formula
        "text.usetex": False,
        "axes.formatter.use_mathtext": False,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "svg.fonttype": "path",  # the reader needs no font either
        "svg.hashsalt": "nearbound",
        "savefig.dpi": 130,
    }
    with matplotlib.rc_context(settings):
        yield Figure((width, height), layout="constrained")


def label(text: object, longest: int = 40) -> str:
    """Users' text as one short line."""
    line = _UNPRINTABLE.sub(" ", str(text)).strip()
    return line if len(line) <= longest else line[: longest - 1] + "…"


def colours(count: int) -> list[Any]:
    """One for each group; they differ up to twenty."""
    from matplotlib import colormaps

    palette = [colormaps["tab20"](number) for number in (*range(0, 20, 2), *range(1, 20, 2))]
    return [palette[number % len(palette)] for number in range(count)]


def require_format(path: str | os.PathLike) -> str:
    if (suffix := Path(path).suffix.lower()) not in FORMATS:
        raise ValueError(f"cannot write {path}: a plot's name must end in one of {', '.join(FORMATS)}.")
    return suffix[1:]


def write(drawn: "Figure", file: BinaryIO, format: str) -> None:
    """The same figure gives the same bytes. Characters that neither font has bring one warning in all."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(format)
        drawn.savefig(file, format=format, metadata=undated)
    for message in dict.fromkeys(
        "Some characters of the plot's labels are in none of its fonts, and show as boxes."
        if "missing from" in str(warning.message)
        else str(warning.message)
        for warning in caught
    ):
        warnings.warn(message, stacklevel=3)


def save(drawn: "Figure", path: str | os.PathLike) -> None:
    """Write in the format that the extension names. The path holds the old file or the whole new one."""
    format = require_format(path)
    with replacing(Path(path)) as file:
        write(drawn, file, format)
