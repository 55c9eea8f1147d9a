"""The report. The function's docstring introduces its table."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..measure import timed
from ..results import Figure, Row
from ..sets import VectorSet


def whole_command(data: VectorSet) -> Iterator[Figure]:
    """`nearbound report` on a .npy file, as a whole process with its kernels cached. To reach a million, each row is a
    blend of two from the set."""
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        rows, page = Path(folder, "rows.npy"), Path(folder, "page.html")
        for count, most in ((100_000, 30), (10**6, 60)):
            stored = np.lib.format.open_memmap(rows, "w+", np.float32, (count, data.base.shape[1]))
            for part in np.array_split(stored, count // 100_000):
                part[:] = data.base[: len(part)] + (count > len(part)) * 0.5 * random.choice(data.base, len(part))
            stored.flush()
            command = [sys.executable, "-m", "nearbound", "report", rows, "-o", page]
            seconds = timed(lambda command=command: subprocess.run(command, check=True, capture_output=True))[0]
            yield Figure(f"{count:,} rows", "s", seconds, most=most)
            yield Figure(f"{count:,} rows: the page", "MB", page.stat().st_size / 1e6, most=3)


ROWS = {"command": Row("The report", whole_command, ("wordnet",))}
