"""The jobs of the command line."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.csv

import nearbound

from ...measure import US, Sides
from ...results import Figure
from ...sources import CACHE
from . import peers
from .harness import TINY, Input, Job, at_three_sizes

_BYTECODE = CACHE / "bytecode"
# Each command, and a short script that does its job with a peer.
_FAISS = "import faiss, numpy as np; rows = np.load('rows.npy'); faiss.normalize_L2(rows); "
_CHANGE = "import faiss, numpy as np; index = faiss.read_index('faiss'); {}; faiss.write_index(index, 'out')"
_COMMANDS = {
    "search rows.npy queries.npy -o out.csv": (
        "Faiss",
        _FAISS + "np.savetxt('out', np.hstack(faiss.knn(np.load('queries.npy'), rows, 10, 0)))",
    ),
    "similar rows.npy -o out.csv": ("Faiss", _FAISS + "np.savetxt('out', np.hstack(faiss.knn(rows, rows, 11, 0)))"),
    "build rows.npy -o out.nearbound": (
        "Faiss",
        _FAISS + "index = faiss.IndexFlatIP(rows.shape[1]); index.add(rows); faiss.write_index(index, 'out')",
    ),
    "add changed.nearbound queries.npy": ("Faiss", _CHANGE.format("index.add(np.load('queries.npy'))")),
    "remove changed.nearbound --id 7": ("Faiss", _CHANGE.format("index.remove_ids(np.array([7]))")),
    "info saved.nearbound": ("Faiss", "import faiss; print(faiss.read_index('faiss').ntotal)"),
    "cluster rows.npy -k 10 -o out.csv": (
        "scikit-learn",
        "import numpy as np, sklearn.cluster as c; np.savetxt('out', c.KMeans(10).fit_predict(np.load('rows.npy')))",
    ),
    "reduce rows.npy -n 16 -o out.npy": (
        "scikit-learn",
        "import numpy as np, sklearn.decomposition as d; np.save('out', d.PCA(16).fit_transform(np.load('rows.npy')))",
    ),
    "dedup texts.csv -o out.csv": (
        "rensa",
        "import rensa as r; sets = [line.lower().split() for line in open('texts.csv')]; "
        "sets = [list(map(' '.join, zip(s, s[1:], s[2:]))) for s in sets]; "
        "digests = r.RMinHash.digest_matrix_from_token_sets_rho(sets, 128, 0); "
        "print(r.RMinHashLSH(0.9, 128, 8).query_duplicate_flags_matrix_one_shot(digests))",
    ),
    "recommend log.csv -o out.csv": (
        "implicit",
        "import implicit, numpy as np, scipy.sparse as s; "
        "users, items = np.loadtxt('log.csv', int, delimiter=',', skiprows=1).T; "
        "likes = s.csr_matrix((np.ones(len(users)), (users, items))); "
        "model = implicit.als.AlternatingLeastSquares(64); model.fit(likes); "
        "np.savetxt('out', np.hstack(model.recommend(np.arange(likes.shape[0]), likes)))",
    ),
    "report rows.npy -o out.html": None,
}


@cache
def _write_files(folder: Path, count: int) -> None:
    data = Input(count)
    np.save(folder / "rows.npy", data.rows)
    np.save(folder / "queries.npy", data.queries)
    nearbound.Index(data.rows).save(folder / "saved.nearbound")
    faiss.write_index(peers.flat(data.rows, "cosine"), str(folder / "faiss"))
    pyarrow.csv.write_csv(pa.table({"text": data.texts}), folder / "texts.csv")
    pyarrow.csv.write_csv(pa.table(data.log, ["user", "item"]), folder / "log.csv")


def _command(line: str, data: Input) -> Sides:
    _write_files(data.folder, data.count)

    def run(*arguments: str, **variables: str) -> tuple[float, float]:
        # As after an ordinary install, both sides get Python's bytecode from a cache.
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(_BYTECODE), **variables}
        shutil.copy(data.folder / "saved.nearbound", data.folder / "changed.nearbound")
        (data.folder / "out.nearbound").unlink(missing_ok=True)
        quiet, start = subprocess.DEVNULL, time.perf_counter()
        # A child's own peak would start from this process's, so GNU time stands between them.
        command = ["time", "-f", "%M", "-o", "peak", sys.executable, *arguments]
        subprocess.run(command, cwd=data.folder, stdout=quiet, stderr=quiet, env=environment, check=True)
        return time.perf_counter() - start, int((data.folder / "peak").read_text()) * 1024 / 1e6

    sides: dict[str, Callable] = {US: partial(run, "-m", "nearbound", *line.split())}
    if peer := _COMMANDS[line]:
        alone = {"OPENBLAS_NUM_THREADS": "1"} if peer[0] == "implicit" else {}  # as its docs ask
        sides[peer[0]] = partial(run, "-c", peer[1], **alone)
    for side in sides.values() if data.count == TINY else ():
        side()  # fills the caches
    return sides


def commands(_: str) -> Iterator[Figure]:
    """Whole processes, each run once with kernels and bytecode cached, beside a short script that does the job with a \
peer. Memory is the whole process's, from GNU `time`."""
    jobs = {
        f"`{line.split()[0]}`": Job(partial(_command, line), 2 if "similar" in line else 1, 4000) for line in _COMMANDS
    }
    return at_three_sizes(jobs, lambda run, _: run())
