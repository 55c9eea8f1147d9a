from pathlib import Path

import pytest


@pytest.fixture
def command(run_line):
    """Runs a command line in a folder with data.csv and queries.csv, and returns its stdout and stderr."""
    Path("data.csv").write_text("name,x,y\na,0,0\nb,3,4\n서울,3,0\n", "utf-8")
    Path("queries.csv").write_text("Y,X,name\n4,4,q\n")
    return run_line
