import os
import shlex
import subprocess
import sys
import textwrap

import pytest
from hypothesis import HealthCheck, settings

# Test processes share the cores, and idle BLAS threads spin. This must come before NumPy is imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

pytest.register_assert_rewrite("oracle")

# A first example can wait seconds for the compiler, so there are no deadlines.
settings.register_profile("seeded", deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
settings.register_profile("explore", settings.get_profile("seeded"), derandomize=False, max_examples=5000)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One process takes each folder. Two would compile the same kernels side by side, and start Ray twice."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(item.path.parent.name))


@pytest.fixture
def run_line(tmp_path, monkeypatch, capfd):
    """Work in an empty folder. Runs a command line that must end with this status, and returns its out and err."""
    from nearbound.cli.app import run

    monkeypatch.chdir(tmp_path)

    def run_line(line, status=0):
        with pytest.raises(SystemExit) as stop:
            run(shlex.split(line))
        captured = capfd.readouterr()
        assert stop.value.code == status, captured.err
        return captured

    return run_line


@pytest.fixture
def python(tmp_path):
    """Run a script in a new process, and return the finished process. It must succeed."""

    def run(script, **environment):
        command = [sys.executable, "-c", textwrap.dedent(script)]
        environment = {name: str(value) for name, value in (os.environ | environment).items() if value is not None}
        done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=240)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    return run
