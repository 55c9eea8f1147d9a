"""Scores tiles of codes on tensor cores and applies the bound there. Only a bit for each pair reaches memory."""

import torch
import triton
import triton.language as tl

from nearbound.methods.gpu.codes import STEP, Codes
from nearbound.methods.gpu.measure import INTERPRETED, NO_ROW

TILE = 256  # spans of rows start at a multiple of this


def sift(queries: Codes, limits: torch.Tensor, rows: Codes, start: int, stop: int) -> torch.Tensor:
    """(queries, words) int32: a bit for each of the places start..stop-1, set unless its cost is past the limit."""
    floors = queries.bases.addcmul(queries.gains, limits, value=-1).float()
    count, tiles = len(floors), triton.cdiv(stop - start, TILE)
    marks = floors.new_empty((count, tiles * TILE // 32), dtype=torch.int32)
    height, width = (128, 128) if count > 64 else (64, 128)
    _sift[(triton.cdiv(count, height) * tiles * TILE // width,)](
        *queries[:3], floors, count, *rows[:3], start, stop, marks, marks.shape[1],
        rows.halves.shape[1], height, width, STEP, num_warps=4, num_stages=3, enable_fp_fusion=True,
    )  # fmt: skip
    return marks


def count_marks(marks: torch.Tensor, members: torch.Tensor) -> torch.Tensor:
    """How many bits are set on each member's line."""
    return _walk(marks, members, None, None)


def marked_rows(marks: torch.Tensor, members: torch.Tensor, order: torch.Tensor, width: int) -> torch.Tensor:
    """(members, width) int32: the entries of `order` that each member marks, in any order, and then empty places."""
    rows = marks.new_full((len(members), width), NO_ROW)
    _walk(marks, members, order, rows)
    return rows


def _walk(
    marks: torch.Tensor, members: torch.Tensor, order: torch.Tensor | None, rows: torch.Tensor | None
) -> torch.Tensor:
    counts, words = marks.new_zeros(len(members)), marks.shape[1]
    lines, block = (64, 64) if INTERPRETED else (1, 256)
    grid = triton.cdiv(len(members), lines), triton.cdiv(words, block)
    width = 0 if rows is None else rows.shape[1]
    _list[grid](
        marks,
        words,
        members,
        len(members),
        counts,
        order,
        rows,
        width,
        lines,
        block,
        num_warps=1,
        enable_fp_fusion=False,
    )
    return counts


@triton.jit(do_not_specialize=["count", "start", "stop", "words"])
def _sift(
    query_halves: tl.tensor,
    query_slacks: tl.tensor,
    query_biases: tl.tensor,
    floors: tl.tensor,
    count: tl.tensor,
    row_halves: tl.tensor,
    row_slacks: tl.tensor,
    row_biases: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    marks: tl.tensor,
    words: tl.tensor,
    DIM: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    # Neighbouring programs share their rows, so the rows stream from memory once and the queries stay in cache.
    blocks = tl.cdiv(count, HEIGHT)
    tile, lines = tl.program_id(0) // blocks, tl.program_id(0) % blocks * HEIGHT + tl.arange(0, HEIGHT)
    places = start + tile * WIDTH + tl.arange(0, WIDTH)
    query, row = tl.minimum(lines, count - 1), tl.minimum(places, stop - 1).to(tl.int64)
    scores = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for first in range(0, DIM, STEP):
        at = first + tl.arange(0, STEP)
        q = tl.load(query_halves + query[:, None] * DIM + at[None, :])
        x = tl.load(row_halves + row[None, :] * DIM + at[:, None])
        scores = tl.dot(q, x, scores)
    scores += tl.load(query_slacks + query)[:, None] * tl.load(row_slacks + row)[None, :]
    # A bias of NaN fails every comparison, even with an infinite limit.
    scores -= tl.load(query_biases + query)[:, None] * tl.load(row_biases + row, places < stop, float("nan"))[None, :]
    bits = tl.where(scores >= tl.load(floors + query)[:, None], 1 << tl.arange(0, WIDTH)[None, :] % 32, 0)
    packed = tl.sum(tl.reshape(bits, (HEIGHT, WIDTH // 32, 32)), 2)
    word = tile * (WIDTH // 32) + tl.arange(0, WIDTH // 32)
    tl.store(marks + lines[:, None] * words + word[None, :], packed, lines[:, None] < count)


@triton.jit
def _ones(word: tl.tensor) -> tl.tensor:
    """How many bits of a uint32 are set. The compiler knows this idiom, and the interpreter has no instruction."""
    word -= word >> 1 & 0x55555555
    word = (word & 0x33333333) + (word >> 2 & 0x33333333)
    return ((word + (word >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit(do_not_specialize=["words", "count", "width"])
def _list(
    marks: tl.tensor,
    words: tl.tensor,
    members: tl.tensor,
    count: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    LINES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    lines = tl.program_id(0) * LINES + tl.arange(0, LINES)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    query = tl.load(members + lines, lines < count, other=0)
    word = tl.load(marks + query[:, None] * words + at, (lines < count)[:, None] & (at < words), other=0).to(tl.uint32)
    ones = _ones(word)
    found = tl.sum(ones, 1)
    earlier = tl.atomic_add(counts + lines, found, found > 0, sem="relaxed")
    if rows is not None:
        slots = (lines * width + earlier)[:, None] + tl.cumsum(ones, 1) - ones
        while tl.max(word) > 0:
            rest = word & word - 1
            tl.store(rows + slots, tl.load(order + (at * 32 + _ones(word - rest - 1)), word > 0), word > 0)
            word, slots = rest, slots + 1
