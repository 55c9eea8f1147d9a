"""How often each term occurs in each text.

Terms are ordered by their keys. So the counts of a collection are the same, bit for bit, however it was cut
into runs and whatever was added and removed on the way.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from nearbound.index.lazy import lazy
from nearbound.runtime.jit import frozen, kernel
from nearbound.runtime.lanes import prefetch
from nearbound.runtime.threads import run_jobs
from nearbound.text.strings import picked, runs_of
from nearbound.text.terms.tokens import Tokenizer, split

_AHEAD = 16  # keys; a large table is far from the core


@kernel
def _number(keys: Any, table: Any, numbers: Any, distinct: Any, firsts: Any) -> int:
    count, mask = 0, np.uint64(len(table) - 1)
    for place in range(len(keys)):
        prefetch(table, keys[min(place + _AHEAD, len(keys) - 1)] & mask)
        key = keys[place]
        slot = key & mask
        while table[slot] and distinct[table[slot] - 1] != key:
            slot = (slot + np.uint64(1)) & mask
        if not table[slot]:
            distinct[count], firsts[count] = key, place
            table[slot] = count = count + 1
        numbers[place] = table[slot] - 1
    return count


def numbered(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A number for each well-mixed key, counting distinct ones from 0, and the place where each first occurs."""
    table = np.zeros(1 << (len(keys) * 3 // 2).bit_length(), np.int32)
    numbers, firsts = np.empty(len(keys), np.int32), np.empty(len(keys), np.int64)
    return numbers, firsts[: _number(frozen(keys), table, numbers, np.empty(len(keys), np.uint64), firsts)]


@kernel
def _tally(starts: Any, numbers: Any, slots: Any, sizes: Any, ends: Any, entries: Any) -> None:
    """List each row's distinct numbers with their counts, and count the rows that hold each number."""
    filled = 0
    for row in range(len(starts) - 1):
        first = filled
        for token in range(starts[row], starts[row + 1]):
            number = numbers[token]
            new = slots[number] < first  # half of the tokens are, so a branch would often be mispredicted
            slot = slots[number] = filled if new else slots[number]
            entries[filled, 0], entries[filled, 1] = number, 0
            entries[slot, 1] += 1
            sizes[number] += new
            filled += new
        ends[row + 1] = filled


@kernel
def _sort_rows(ends: Any, entries: Any, places: Any, order: Any, by_term: Any, columns: Any, counts: Any) -> None:
    """Deal the entries out to their terms, and back to their rows term by term."""
    for row in range(len(ends) - 1):
        for entry in range(ends[row], ends[row + 1]):
            place = places[entries[entry, 0]]
            by_term[place, 0], by_term[place, 1] = row, entries[entry, 1]
            places[entries[entry, 0]] = place + 1
    start = 0
    for column in range(len(order)):
        for place in range(start, places[order[column]]):
            row = by_term[place, 0]
            columns[ends[row]], counts[ends[row]] = column, by_term[place, 1]
            ends[row] += 1
        start = places[order[column]]


@kernel
def _renumber(columns: Any, numbers: Any, out: Any) -> None:
    for entry in range(len(columns)):
        out[entry] = numbers[columns[entry]]


@kernel
def _count_rows(columns: Any, out: Any) -> None:
    for column in columns:
        out[column] += 1


@dataclass(frozen=True)
class Counts:
    """A matrix in CSR form, with a column for each term that occurs in it."""

    keys: np.ndarray  # (terms,) uint64, ascending
    terms: pa.LargeStringArray | None  # their spelling, where it is wanted
    starts: np.ndarray  # (texts + 1,) int64
    columns: np.ndarray  # (entries,) int32, ascending in each row
    counts: np.ndarray  # (entries,) int32

    def __len__(self) -> int:
        return len(self.starts) - 1

    @classmethod
    def of_keys(cls, keys: np.ndarray, starts: np.ndarray, spell: Any = None) -> "Counts":
        """`spell` gives the strings of the keys at some places."""
        numbers, firsts = numbered(keys)
        sizes, ends = np.zeros(len(firsts), np.int64), np.zeros(len(starts), np.int64)
        entries = np.empty((len(keys) + 1, 2), np.int32)
        _tally(frozen(starts), numbers, np.full(len(firsts), -1, np.int32), sizes, ends, entries)
        order, places = keys[firsts].argsort(), np.empty_like(sizes)
        places[order] = np.cumsum(sizes[order]) - sizes[order]
        columns, counts = np.empty(ends[-1], np.int32), np.empty(ends[-1], np.int32)
        _sort_rows(ends.copy(), entries, places, order, np.empty((ends[-1], 2), np.int32), columns, counts)
        return cls(keys[firsts[order]], spell and spell(firsts[order]), ends, columns, counts)

    @classmethod
    def of_texts(cls, texts: pa.LargeStringArray, tokenizer: Tokenizer | None, threads: int) -> "Counts":
        """A user's tokenizer is called from this thread only, as analysers are seldom safe to share."""
        runs = runs_of(texts)

        def count(run: int) -> Counts:
            tokens = split(runs[run], tokenizer)
            return cls.of_keys(tokens.keys, tokens.starts, tokens.strings)

        return cls.joined(run_jobs(count, len(runs), 1 if tokenizer else threads, "Counting terms"), threads)

    @classmethod
    def joined(cls, parts: Sequence["Counts"], threads: int) -> "Counts":
        """One part's rows after another's."""
        if len(parts) == 1:
            return parts[0]
        keys = np.concatenate([part.keys for part in parts])
        numbers, firsts = numbered(keys)
        order, ranks = keys[firsts].argsort(), np.empty(len(firsts), np.int32)
        ranks[order] = np.arange(len(order))
        term_at, entry_at = (np.cumsum([0, *(len(getattr(p, name)) for p in parts)]) for name in ("keys", "columns"))
        columns, counts = np.empty(entry_at[-1], np.int32), np.empty(entry_at[-1], np.int32)

        def copy(n: int) -> None:
            entries = slice(entry_at[n], entry_at[n + 1])
            _renumber(frozen(parts[n].columns), ranks.take(numbers[term_at[n] : term_at[n + 1]]), columns[entries])
            counts[entries] = parts[n].counts

        run_jobs(copy, len(parts), threads if len(columns) > 2**16 else 1)
        starts = np.concatenate([[0], *(part.starts[1:] + at for part, at in zip(parts, entry_at, strict=False))])
        spelled = parts[0].terms is not None
        terms = picked(pa.concat_arrays([part.terms for part in parts]), firsts[order]) if spelled else None
        return cls(keys[firsts[order]], terms, starts, columns, counts)

    def rows(self, rows: np.ndarray) -> "Counts":
        """Some rows, with all of the columns."""
        sizes, starts = self.starts[rows + 1] - self.starts[rows], np.zeros(len(rows) + 1, np.int64)
        np.cumsum(sizes, out=starts[1:])
        entries = np.arange(starts[-1]) + np.repeat(self.starts[rows] - starts[:-1], sizes)
        return Counts(self.keys, self.terms, starts, self.columns.take(entries), self.counts.take(entries))

    @lazy
    def tokens(self) -> int:
        return int(self.counts.sum(dtype=np.int64))

    @lazy
    def frequencies(self) -> np.ndarray:
        """How many rows hold each term."""
        _count_rows(frozen(self.columns), found := np.zeros(len(self.keys), np.int32))
        return found

    def pruned(self) -> "Counts":
        """Without the terms that no row holds."""
        used, columns = self.frequencies > 0, np.empty_like(self.columns)
        _renumber(frozen(self.columns), np.cumsum(used, dtype=np.int32) - 1, columns)
        terms = None if self.terms is None else picked(self.terms, np.flatnonzero(used))
        return Counts(self.keys[used], terms, self.starts, columns, self.counts)

    def among(self, keys: np.ndarray) -> "Counts":
        """The same rows with these terms as their columns, less any others."""
        places = np.searchsorted(keys, self.keys).astype(np.int32)
        known = (keys.take(places, mode="clip") == self.keys) if len(keys) else places < 0
        kept = known[self.columns]
        starts = np.concatenate([[0], np.cumsum(kept)])[self.starts]
        return Counts(keys, None, starts, places[self.columns[kept]], self.counts[kept])
