"""Chooses the bit that splits a node under Annoy's hamming metric, and finds each row's side of it."""

from typing import Any

import numpy as np
from numba import types

from nearbound.methods.forest.nodes import bit_at, prefetch_words
from nearbound.methods.forest.splits import draw
from nearbound.runtime.jit import inner
from nearbound.runtime.lanes import BIT, I8, I64, Code, Pointer, Value, Variable, emitted

_TRIES, _SAMPLE = 16, 32  # bits, and rows
_AHEAD = 16  # rows


@emitted(types.int64)
def _count_ones(code: Code, stored: Any, rows: Pointer, step: Any, seeds: Any, word: Value, tally: Pointer) -> Value:
    """Tally one word's bits over a sample in tally[0], and over those of it that are nearer the first seed in tally[1].

    Returns how many those are.
    """
    first, second = (stored.data.row(seed).view(I64) for seed in seeds)
    totals, nearer = [Variable(code.constant(0, I8, 64)) for _ in range(2)], Variable(code.constant(0))
    with code.loop(0, rows.shape[0], step) as n:
        row, lead = stored.data.row(rows[n]).view(I64), Variable(code.constant(0))
        with code.loop(0, (stored.width.to(I64) + 63) >> 6) as at:
            lead.value += (row[at] ^ second[at]).apply("ctpop") - (row[at] ^ first[at]).apply("ctpop")
        side = (lead.value > 0).to(I64)
        for total, bits in zip(totals, (row[word], row[word] * side), strict=True):
            total.value += bits.spread(1).view(BIT).to(I8)
        nearer.value += side
    for line, total in enumerate(totals):
        tally.row(line).store(total.value)
    return nearer.value


@inner
def _telling_bit(splitter: Any, rows: Any, leaf: int) -> int:
    """Of a few bits in one word, the one that best tells which of two drawn rows a row is nearer to.

    A last split instead fills one leaf as far as it can: a short search gets little more than each tree's own leaf.
    """
    stored, random, tally, step = splitter.points.rows, splitter.random, splitter.tally, -(-len(rows) // _SAMPLE)
    first = draw(random, len(rows))
    seeds = rows[first], rows[(first + 1 + draw(random, len(rows) - 1)) % len(rows)]
    word, seen, best, chosen = draw(random, stored.width) // 64, -(-len(rows) // step), -1, 0
    nearer = _count_ones(stored, rows, step, seeds, word, tally)
    for _ in range(_TRIES):
        bit = draw(random, min(64, stored.width - 64 * word))
        ones = np.int64(tally[0, bit])
        merit, larger = abs(seen * tally[1, bit] - nearer * ones), max(ones, seen - ones)
        if larger * len(rows) <= leaf * seen:
            merit = _SAMPLE**2 + larger  # above any covariance
        chosen, best = bit if merit > best else chosen, max(best, merit)
    return 64 * word + chosen


@inner
def _varying_bit(splitter: Any, rows: Any) -> int:
    """Any in which two rows differ, if there is one."""
    data, dim = splitter.points.rows.data, splitter.points.rows.width
    start = draw(splitter.random, dim)
    for attempt in range(dim):
        bit = (start + attempt) % dim
        for row in rows:
            if (data[row, bit // 8] ^ data[rows[0], bit // 8]) >> bit % 8 & 1:
                return bit
    return 0


@inner
def split_by_bit(splitter: Any, layout: Any, node: Any, rows: Any, last_try: bool, sides: Any) -> None:
    """Write a bit's position into the node, and each row's side into `sides`."""
    data = splitter.points.rows.data
    bit = _varying_bit(splitter, rows) if last_try else _telling_bit(splitter, rows, layout.leaf)
    node[layout.normal] = position = bit ^ 63  # see `bit_at`
    for n in range(len(rows)):
        prefetch_words(data, rows[min(n + _AHEAD, len(rows) - 1)] * data.shape[1] + bit // 8, 1)
        sides[n] = bit_at(data, rows[n] * data.shape[1], position)
