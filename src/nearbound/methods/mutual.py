"""Improves every row's approximate neighbours from the others': a row that found this one is often near it too."""

from typing import Any

import numpy as np

from nearbound.runtime.jit import kernel
from nearbound.runtime.threads import run_slices

_PAIRS_IN_A_CALL = 2**20


@kernel
def _offer_back(first: int, last: int, rows: Any, distances: Any, worst: Any) -> None:
    k = rows.shape[1]
    for row in range(first, last):
        for rank in range(k):
            other, distance = rows[row, rank], distances[row, rank]
            if distance >= worst[other]:
                continue
            line, known, place = rows[other], False, k - 1
            for entry in range(k):
                known |= line[entry] == row
            if known:
                continue
            while place and (distances[other, place - 1], line[place - 1]) > (distance, row):
                line[place], distances[other, place] = line[place - 1], distances[other, place - 1]
                place -= 1
            line[place], distances[other, place] = row, distance
            worst[other] = distances[other, k - 1]


def offer_back(rows: np.ndarray, distances: np.ndarray) -> None:
    """Line n of both holds row n's neighbours in order, without itself. Every metric is symmetric to the last bit."""
    worst, step = distances[:, -1].copy(), _PAIRS_IN_A_CALL // rows.shape[1]
    run_slices(lambda part: _offer_back(part.start, part.stop, rows, distances, worst), len(rows), step, 1)
