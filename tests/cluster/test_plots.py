import io
import warnings

import matplotlib
import pytest
from matplotlib.font_manager import fontManager

from nearbound import plots


def drawn(text, format="png"):
    with plots.figure(2, 1) as figure:
        figure.text(0, 0.5, plots.label(text))
        plots.write(figure, file := io.BytesIO(), format)
    return file.getvalue()


def test_korean_and_japanese_need_no_system_font(monkeypatch):
    own = [font for font in fontManager.ttflist if font.fname.startswith(matplotlib.get_data_path())]
    monkeypatch.setattr(fontManager, "ttflist", own)
    with warnings.catch_warnings(action="error"):
        assert len({drawn(text) for text in ("급식", "날씨", "猫が", "テス", "学习")}) == 5  # boxes would be alike


def test_characters_without_a_glyph_bring_one_warning():
    with pytest.warns(UserWarning, match="none of its fonts") as caught:
        drawn("हिन्दी")
    assert len(caught) == 1


def test_labels_stay_text():
    assert drawn(r"$\nonsense$") and drawn("$a$") != drawn("a")
    svg = drawn("--><script>\x00\ud800", "svg")
    assert b"<script" not in svg and svg == drawn("--><script>", "svg")
    assert plots.label("a\nb\u202e" + "c" * 50, 8) == "a b ccc…"
    assert matplotlib.rcParams["text.parse_math"]
