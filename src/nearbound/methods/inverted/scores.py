"""Adds up one query's lists and strips for a block of rows, and turns the scores into keys."""

from typing import Any

import numpy as np
from numba import types

from nearbound.methods.inverted.keys import ANGLE, AREA, GROUP, TILE, KeyOf, each_form
from nearbound.runtime.jit import inner
from nearbound.runtime.lanes import BIT, F32, I16, I32, Code, Pointer, Value, Variable, emitted, joined

_GROUPS = range(0, TILE, GROUP)


@emitted(types.int64)
def add_lists(code: Code, postings: Any, space: Any, lists: Value, first: Value, last: Value) -> Value:
    """Add the lists' entries for rows first..last-1 to the scores, and return how many there were."""
    scores, total, bound = space.scores + -first, Variable(code.constant(0)), last.to(I32)
    with code.loop(0, lists) as n:
        start, stop, weight = space.cursors[2 * n], space.cursors[2 * n + 1], space.list_weights[n]
        at = Variable(start)
        for run in (4, 1):
            more = Variable(at.value + run <= stop)
            with code.as_long_as(lambda: more.value):  # noqa: B023
                more.value = postings.entries.row(at.value + (run - 1))[0] < bound
                with code.when(more.value, likely=True):
                    entries = [postings.entries.row(at.value + step) for step in range(run)]
                    rows = [entry[0] for entry in entries]
                    sums = [entry.view(F32)[1].times_plus(weight, scores[entry[0]]) for entry in entries]
                    for row, score in zip(rows, sums, strict=True):
                        scores[row] = score
                    at.value += run
                    more.value = at.value + run <= stop
        space.cursors[2 * n] = at.value
        total.value += at.value - start
    return total.value


@inner
def gather_touched(postings: Any, allowed: Any, space: Any, lists: int) -> Any:
    """Write the keys of just the allowed rows in the lists side by side, and return how many. The lists are used up."""
    count, scores = np.uint64(0), space.scores
    for first in range(0, 8 * len(allowed), len(scores)):
        for n in range(lists):
            space.marks[n] = space.cursors[n, 0]
        add_lists(postings, space, lists, first, min(first + len(scores), 8 * len(allowed)))
        for n in range(lists):
            for at in range(np.uint64(space.marks[n]), np.uint64(space.cursors[n, 0])):
                row = np.uint32(postings.entries[at, 0])
                score, scores[np.uint64(row - first)] = scores[np.uint64(row - first)], 0  # so a row counts once
                space.keys[count], space.touched[count] = -score, row
                count += np.uint64((score > 0) & allowed[row >> np.uint32(3)] >> (row & np.uint32(7)))
    for at in range(np.int64(count), np.int64(count) + TILE - 1 & -TILE):
        space.keys[at] = np.nan
    return np.int64(count)


def _bound_strips(code: Code, postings: Any, space: Any, strips: Value, first: Value, tiles: Value) -> None:
    """Note in `space.least` the most that the strips can add to a score in each tile."""
    with code.loop(0, tiles, GROUP) as tile:
        most = Variable(code.constant(0, F32, GROUP))
        with code.loop(0, strips) as n:
            peaks = (postings.peaks.row(space.strips[n]) + first // TILE + tile).load(GROUP)
            most.value = peaks.times_plus(space.strip_weights[n].at_least(0), most.value)
        (space.least + tile).store(most.value)


def _with_strips(code: Code, postings: Any, space: Any, strips: Value, row: Value, scores: list[Value]) -> list[Value]:
    sums = [Variable(group) for group in scores]
    with code.loop(0, strips) as n:
        words, weight = (postings.strips.row(space.strips[n]) + row).view(I32), space.strip_weights[n]
        for pair in range(len(sums) // 2):
            (words + pair * GROUP + TILE).prefetch()
            both = (words + pair * GROUP).load(GROUP)
            for total, half in zip(sums[2 * pair :], (both << 16, both & -(2**16)), strict=False):
                total.value = half.view(F32).times_plus(weight, total.value)
    return [total.value for total in sums]


@emitted()
def write_keys(code: Code, search: Any, square: Value, strips: Value, first: Value, tiles: Value, limit: Value) -> None:
    """Write the keys of the rows from `first` on, and each tile's least, and clear the scores.

    A row that is not allowed gets NaN, which is within no limit. So does the least of a tile that the lists
    alone show to be beyond `limit`. Its strips are never read, and its keys are not written.
    """
    postings, rule, allowed, _, space = search
    _bound_strips(code, postings, space, strips * (limit < 0).to(strips.element), first, tiles)

    def convert(key_of: KeyOf, scores: Value, at: Value, least: Variable) -> None:
        shown = allowed.view(I16)[(first + at) // GROUP].spread(1).view(BIT)
        keys = shown.choose(key_of(scores, first + at), np.nan)
        (space.keys + at).store(keys)
        least.value = least.value.at_most(keys)

    def each_tile(key_of: KeyOf, form: int) -> None:
        with code.loop(0, tiles) as tile:
            start, hopeful = tile * TILE, code.constant(0).equals(0)
            scores = [(space.scores + start + group).load(GROUP) for group in _GROUPS]
            (space.scores + start).store(code.constant(0, F32, TILE))
            if form == ANGLE:
                most = joined(scores).fold(Value.at_least, GROUP) + space.least[tile]
                hopeful = (-most <= limit).mask().differs(0)
                space.least[tile] = code.constant(np.nan, F32)
            with code.when(hopeful):
                scores = _with_strips(code, postings, space, strips, first + start, scores)
                least = Variable(code.constant(np.inf, F32, GROUP))
                if form == AREA:  # too long to write out for each group
                    keys: Pointer = space.keys + start
                    keys.store(joined(scores))
                    with code.loop(0, TILE, GROUP) as at:
                        convert(key_of, (keys + at).load(GROUP), start + at, least)
                for group, part in zip(() if form == AREA else _GROUPS, scores, strict=False):
                    convert(key_of, part, start + group, least)
                space.least[tile] = least.value.fold(Value.at_most)

    each_form(code, rule, postings.sizes, square, each_tile)
    (space.least + tiles).store(code.constant(np.nan, F32, 64))
