import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from samples import sample

import nearbound
from nearbound.methods import plain
from nearbound.runtime import instructions

COUNT_COMPILES = """
    import nearbound
    from numba.core import event
    with event.install_recorder("numba:run_pass") as passes:
        print(nearbound.distance([0, 0], [3, 4], "manhattan"), "compiled" if passes.buffer else "cached")
"""


@pytest.fixture
def package(tmp_path):
    """A copy with no compiled code, which scripts run in `tmp_path` import."""
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(Path(nearbound.__file__).parent, tmp_path / "nearbound", ignore=ignored)


def test_the_cache_serves_a_second_process_until_a_callee_changes(package, python):
    def run():
        return python(COUNT_COMPILES, NUMBA_CACHE_DIR=None).stdout.split()

    assert run() == ["7.0", "compiled"]
    assert run() == ["7.0", "cached"]
    cached = [path.read_bytes() for path in package.rglob("*.nbc")]
    assert cached and not any(b"NRT_" in code for code in cached)  # loading does not set up Numba's memory manager
    for path in package.rglob("*.nb[ic]"):
        path.write_bytes(path.read_bytes()[:40])  # as after a power cut
    assert run() == ["7.0", "compiled"]
    assert run() == ["7.0", "cached"]
    source = package / "metrics" / "gaps.py"
    source.write_text(source.read_text("utf-8").replace("abs(q - x))", "abs(q - x) * 2)"), "utf-8")
    assert run() == ["14.0", "compiled"]


def test_with_no_writable_folder_it_compiles_and_names_the_setting(package, python, tmp_path):
    # Root ignores permissions, so files stand where the folders would have to be.
    for folder in [package, *(path for path in package.rglob("*") if path.is_dir())]:
        (folder / "__pycache__").touch()
    (home := tmp_path / "home").touch()
    done = python(COUNT_COMPILES, HOME=home, XDG_CACHE_HOME=home, NUMBA_CACHE_DIR=None)
    assert done.stdout.split() == ["7.0", "compiled"]
    assert done.stderr.count("Set NUMBA_CACHE_DIR") == 1


def test_importing_loads_no_heavy_library(python):
    python("import sys, nearbound; assert not {'numpy', 'numba', 'pyarrow'} & set(sys.modules)")


def test_types_layouts_and_metrics_share_compiled_kernels():
    rows = sample("noise", 50, 8)[0]
    nearbound.search(rows, rows)
    before = len(plain._offer_rows.signatures)
    locked = rows.copy()
    locked.flags.writeable = False
    for other in (locked, np.asfortranarray(rows), rows[::2], rows.astype(float)):
        nearbound.search(other, other, metric="euclidean")
    assert len(plain._offer_rows.signatures) == before


@pytest.mark.every_path
def test_the_intended_instructions_are_in_use():
    """CI names the path that it means to test. Elsewhere, the fastest one must at least pass its self-check."""
    intended = os.environ.get("NEARBOUND_TEST_PATH") or type(instructions._fastest_supported()).__name__
    assert type(instructions.active()).__name__ == intended


def test_faulty_instructions_fail_the_self_check_and_are_not_used(python, tmp_path):
    if not instructions.active().needs:
        pytest.skip("this processor has only the portable path")
    script = """
        import numpy as np, nearbound, oracle
        from nearbound.runtime import instructions
        fastest = type(instructions._fastest_supported())
        fastest.add = lambda self, sums, rows, query, add=fastest.add: add(self, sums, rows & -2, query)
        rows = np.random.default_rng(0).normal(size=(500, 20))
        oracle.Truth(rows, rows, "dot").check_nearest(nearbound.Index(rows, "dot", method="scan").search(rows), 10)
        print(type(instructions.active()).__name__)
    """
    folders = os.pathsep.join(str(Path(file).parent.parent) for file in (__file__, nearbound.__file__))
    done = python(script, NUMBA_CACHE_DIR=tmp_path, PYTHONPATH=folders)
    assert done.stdout == "Portable\n" and "failed its self-check" in done.stderr
