"""Puts columns that are measured in different units on one scale."""

import numpy as np

_SAMPLE_ROWS = 1000


def standardize(data: np.ndarray, *others: np.ndarray) -> list[np.ndarray]:
    """Give each column of the data mean 0 and deviation 1, and move the other arrays by the same amounts."""
    scaled = [np.array(values, np.float64) for values in (data, *others)]
    # Rounding leaves a constant column a tiny deviation, and dividing by that would blow it up.
    constant = scaled[0].min(axis=0) == scaled[0].max(axis=0)
    mean = np.where(constant, scaled[0][0], scaled[0].mean(axis=0))
    deviation = np.where(constant, 1, scaled[0].std(axis=0))
    for values in scaled:
        values -= mean
        values /= deviation
    return scaled


def swamping_column(data: np.ndarray) -> int | None:
    """The column that varies more than all the others together and ten times as widely as a typical one."""
    sample = data[:: max(1, len(data) // _SAMPLE_ROWS)].astype(np.float64)
    spread = (sample / (np.abs(sample).max() or 1)).std(axis=0)  # scaled, so that no square overflows
    widest = int(spread.argmax())
    others = np.delete(spread, widest)
    others = others[others > 0]
    if len(others) and spread[widest] > max(np.linalg.norm(others), 10 * np.median(others)):
        return widest
    return None
