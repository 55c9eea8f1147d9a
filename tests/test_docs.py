"""Runs the examples: docstrings, and blocks fenced as `python` or `bash`. Those fenced as `py` or `sh` are not run."""

import doctest
import os
import re
import shutil
import subprocess
import sys
import textwrap
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^ *```(python|bash)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text("utf-8"))
]
SOURCES = [path for path in sorted(ROOT.glob("src/**/*.py")) if ">>> " in path.read_text("utf-8")]


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)
def test_docstrings(source):
    module = import_module(".".join(source.relative_to(ROOT / "src").with_suffix("").parts))
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_pages(page, tmp_path, monkeypatch):
    """A page's blocks run in order, in one folder, and its Python blocks share their variables."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    text, variables = page.read_text("utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        language, code = block[1], textwrap.dedent(block[2])
        if language == "python":
            exec(compile("\n" * text.count("\n", 0, block.start(2)) + code, page, "exec"), variables)
        elif not (bash := shutil.which("bash")):
            pytest.skip("needs bash")
        else:
            done = subprocess.run([bash, "-ec", code], capture_output=True, text=True, stdin=subprocess.DEVNULL)
            assert done.returncode == 0, code + done.stderr
