import shlex
from pathlib import Path

import pytest

from nearbound.cli.app import run


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder with data.csv and queries.csv, and returns its stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    Path("data.csv").write_text("name,x,y\na,0,0\nb,3,4\n서울,3,0\n", "utf-8")
    Path("queries.csv").write_text("Y,X,name\n4,4,q\n")

    def command(line, status=0):
        with pytest.raises(SystemExit) as stop:
            run(shlex.split(line))
        captured = capsys.readouterr()
        assert stop.value.code == status, captured.err
        return captured

    return command
