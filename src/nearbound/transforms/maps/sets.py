"""Maps that hash each non-zero column's number, and so store no weights and take rows of any width."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from nearbound.runtime.threads import run_jobs
from nearbound.transforms.hashing.minhash import even_cuts, signatures
from nearbound.transforms.maps.base import Map, as_csr, is_sparse, require_finite, rows_in

_KEYS_AT_ONCE = 2**16


def column_hashes(columns: np.ndarray, seed: int) -> np.ndarray:
    """SplitMix64's outputs at these places of a stream that the seed picks, as uint64."""
    bits = columns.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.random.PCG64(seed).random_raw(1)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> shift)) * np.uint64(factor)
    return bits ^ (bits >> 31)


def _below(hashes: np.ndarray, limit: int) -> np.ndarray:
    return (((hashes >> 32) * np.uint64(limit)) >> 32).view(np.int64)


def buckets_and_signs(columns: np.ndarray, count: int, seed: int, signed: bool) -> tuple[np.ndarray, np.ndarray]:
    hashes = column_hashes(columns, seed)
    return _below(hashes, count), 1 - 2 * (hashes.astype(np.int8) & signed)


@dataclass(frozen=True, eq=False)
class _Hashed(Map):
    inputs: int | None  # None for sets of tokens, whose keys are their columns
    outputs: int
    seed: int

    @property
    def shape(self) -> tuple[int | None, int]:
        return self.inputs, self.outputs

    @staticmethod
    def _members(rows: Any, name: str, threads: int) -> tuple[np.ndarray, np.ndarray]:
        """Where each row starts, and the columns that are not zero."""
        if is_sparse(rows) and rows.data.min(initial=1) > 0 and rows.data.max(initial=1) < np.inf:
            return rows.indptr, rows.indices
        require_finite(rows, name, threads)
        if not is_sparse(rows):
            return np.append(0, np.count_nonzero(rows, axis=1).cumsum()), np.nonzero(rows)[1]
        return np.append(0, np.cumsum(rows.data != 0))[rows.indptr], rows.indices[rows.data != 0]


@dataclass(frozen=True, eq=False)
class Signatures(_Hashed):
    """The MinHash signature of the row's non-zero columns."""

    even: bool = False

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint32)

    def apply(self, rows: Any, threads: int, name: str = "X") -> np.ndarray:
        starts, columns = self._members(rows, name, threads)
        return signatures(columns, starts, self.outputs, self.seed, threads, self.even)


@dataclass(frozen=True, eq=False)
class Bloom(_Hashed):
    """Each non-zero column sets `hashes` bits."""

    hashes: int
    keeps_jaccard: ClassVar[bool] = True

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(bool)

    def apply(self, rows: Any, threads: int, name: str = "X") -> np.ndarray:
        (starts, columns), out = self._members(rows, name, threads), np.zeros((rows.shape[0], self.outputs), bool)
        cuts = even_cuts(starts, _KEYS_AT_ONCE)

        def fill(job: int) -> None:
            first, last = cuts[job : job + 2]
            hashes = column_hashes(columns[starts[first] : starts[last]], self.seed)
            lines = np.repeat(np.arange(first, last) * self.outputs, np.diff(starts[first : last + 1]))
            for _ in range(self.hashes):
                out.ravel()[lines + _below(hashes, self.outputs)] = True
                hashes *= np.uint64(0xD1342543DE82EF95)  # its high bits are as good as a fresh hash

        run_jobs(fill, len(cuts) - 1, threads, "Reducing")
        return out


@dataclass(frozen=True, eq=False)
class Buckets(_Hashed):
    """Each value is added to the bucket that its column hashes to, perhaps with a hashed sign. The output is sparse."""

    signed: bool
    output: str  # the name of a float type

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.output)

    def apply(self, rows: Any, threads: int, name: str = "X") -> Any:
        from scipy.sparse import csr_array, vstack

        rows = rows if is_sparse(rows) else as_csr(rows)
        require_finite(rows, name, threads)
        cuts = even_cuts(rows.indptr, _KEYS_AT_ONCE)

        def part(job: int) -> Any:
            values, columns, starts, (count, _) = rows_in(rows, slice(*cuts[job : job + 2]))
            buckets, signs = buckets_and_signs(columns, self.outputs, self.seed, self.signed)
            entries = values.astype(self.dtype) * signs, buckets.astype(np.int32), starts.astype(np.int32)
            summed = csr_array(entries, (count, self.outputs))
            summed.sum_duplicates()
            summed.eliminate_zeros()
            return summed

        return vstack(run_jobs(part, len(cuts) - 1, threads, "Reducing"), "csr")
