"""One approximate index in a process of its own, so that its memory is its own and its Python can be another."""

import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from .approximate_peers import CONTENDERS, THREADS
from .measure import US, Cost, cost, timed

SINGLES = 1000


class Server:
    """The worker's side: every clock runs here, out of the pipe's way."""

    def installed(self, name: str) -> bool:
        return CONTENDERS[name].installed()

    def build(self, name: str, base: np.ndarray, queries: np.ndarray, metric: str) -> Cost:
        contender, self.queries = CONTENDERS[name], queries
        # Imports and compilation are not build time. A peer is compiled already, and needs only its import.
        if name == US:
            contender.build(base, metric)
        else:
            __import__(contender.module)
        spent, self.search = cost(lambda: contender.build(base, metric))
        return spent

    def run(self, k: int, effort: float, single: bool) -> tuple[float, np.ndarray]:
        """Seconds a query, and the rows found."""
        calls, threads = (list(self.queries[:SINGLES, None]), 1) if single else ([self.queries], THREADS)
        seconds, found = timed(lambda: [self.search(queries, k, effort, threads) for queries in calls])
        # A peer at a low effort can return fewer than k, and those count as misses.
        ids = np.concatenate(
            [np.pad(np.array(f, np.int64), ((0, 0), (0, k - len(f[0]))), constant_values=-1) for f in found]
        )
        return seconds / len(ids), ids


class Worker:
    """The caller's side: worker("run", ...) is Server.run(...)."""

    def __init__(self, python: str) -> None:
        command, root = [python, "-m", __name__], Path(__file__).parent.parent
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=root)

    def __call__(self, method: str, *arguments: Any) -> Any:
        pickle.dump((method, arguments), self.process.stdin, protocol=5)
        self.process.stdin.flush()
        try:
            return pickle.load(self.process.stdout)
        except EOFError:
            raise SystemExit(f"a worker ended during {method}; its error is above") from None

    def close(self) -> None:
        self.process.communicate()


def serve() -> None:
    server, replies = Server(), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not land among the replies
    while sys.stdin.buffer.peek(1):
        method, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(getattr(server, method)(*arguments), replies)
        replies.flush()


if __name__ == "__main__":
    serve()
