"""Puts columns that are measured in different units on one scale."""

from dataclasses import dataclass

import numpy as np

TABLE_NOTE = "nearbound.table"  # in an index's notes: how the command line read the data, and its "scale"
_SAMPLE_ROWS = 1000


@dataclass(frozen=True)
class Scale:
    """Gives each column of the data mean 0 and deviation 1, and moves later rows by the same amounts."""

    mean: list[float]
    deviation: list[float]

    @classmethod
    def of(cls, data: np.ndarray) -> "Scale":
        if hasattr(data, "tocsr"):
            raise ValueError("--scale would make these sparse vectors dense. Leave it out.")
        data = np.asarray(data, np.float64)
        # Rounding leaves a constant column a tiny deviation, and dividing by that would blow it up.
        constant = data.min(axis=0) == data.max(axis=0)
        unit = np.ldexp(1.0, np.frexp(np.abs(data).max(axis=0))[1] - 1)  # a power of two, so that no square overflows
        reduced = data / unit
        mean, deviation = reduced.mean(axis=0) * unit, reduced.std(axis=0) * unit
        return cls(np.where(constant, data[0], mean).tolist(), np.where(constant, 1, deviation).tolist())

    def apply(self, values: np.ndarray) -> np.ndarray:
        scaled = np.array(values.toarray() if hasattr(values, "toarray") else values, np.float64)
        scaled -= self.mean
        scaled /= self.deviation
        return scaled


def swamping_column(data: np.ndarray) -> int | None:
    """The column that varies more than all the others together and ten times as widely as a typical one."""
    if hasattr(data, "tocsr"):  # the hint is to use --scale, which sparse rows cannot
        return None
    sample = data[:: max(1, len(data) // _SAMPLE_ROWS)].astype(np.float64)
    spread = (sample / (np.abs(sample).max() or 1)).std(axis=0)  # scaled, so that no square overflows
    widest = int(spread.argmax())
    others = np.delete(spread, widest)
    others = others[others > 0]
    if len(others) and spread[widest] > max(np.linalg.norm(others), 10 * np.median(others)):
        return widest
    return None
