"""Scores tiles of codes on tensor cores and applies the bound there. Only a bit for each pair reaches memory.

A query has four words of marks for each tile of rows. Word w holds the columns 8i + 2w + j, at bit 2i + j: these are
the scores that a tensor core leaves in one thread, so packing them moves nothing between threads.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from nearbound.methods.gpu.codes import STEP, Codes
from nearbound.methods.gpu.measure import INTERPRETED, NO_ROW

_TILE = tl.constexpr(128)  # queries, and rows
_RUN = 16  # tiles for one program, which loads the next while it packs the last
_ENOUGH_PROGRAMS = 1024  # to keep a large GPU busy


@cache
def _has_copy_engine(device: torch.device) -> bool:
    """From Hopper on, hardware fetches whole tiles. Triton's stand-in for it on older GPUs is not pipelined."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def sift(queries: Codes, limits: torch.Tensor, rows: Codes, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Mark each of the places start..stop-1 unless its cost is past the limit. Returns marks and counts by query."""
    floors = queries.bases.addcmul(queries.gains, limits, value=-1).float()
    blocks, tiles = triton.cdiv(len(floors), _TILE.value), triton.cdiv(stop - start, _TILE.value)
    q, x, run = queries.halves, rows.halves, 1
    if _has_copy_engine(q.device):
        q, x = (TensorDescriptor.from_tensor(halves, [_TILE.value, STEP]) for halves in (q, x))
        run = _RUN if blocks * tiles >= _RUN * _ENOUGH_PROGRAMS else 1
    runs = triton.cdiv(tiles, run)
    counts = torch.zeros_like(floors, dtype=torch.int32)
    marks = counts.new_empty((len(floors), runs * run * 4))
    _sift[(blocks * runs,)](
        q, queries.slacks, queries.biases, floors, len(floors), x, rows.slacks, rows.biases, start, stop,
        marks, marks.shape[1], counts, rows.halves.shape[1], STEP, run,
        num_warps=4, num_stages=3, enable_fp_fusion=True,
    )  # fmt: skip
    return marks, counts


def marked_rows(marks: torch.Tensor, members: torch.Tensor, order: torch.Tensor, width: int) -> torch.Tensor:
    """(members, width) int32: the entries of `order` that each member marks, in any order, and then empty places."""
    rows, filled = marks.new_full((len(members), width), NO_ROW), marks.new_zeros(len(members))
    words, (lines, block) = marks.shape[1], (64, 64) if INTERPRETED else (1, 256)
    _list[triton.cdiv(len(members), lines), triton.cdiv(words, block)](
        marks, words, members, len(members), order, rows, width, filled, lines, block,
        num_warps=1, enable_fp_fusion=False,
    )  # fmt: skip
    return rows


@triton.jit
def _ones(word: tl.tensor) -> tl.tensor:
    """How many bits are set. The compiler knows this idiom, and the interpreter has no instruction for it."""
    word = word.to(tl.uint32)
    word -= word >> 1 & 0x55555555
    word = (word & 0x33333333) + (word >> 2 & 0x33333333)
    return ((word + (word >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def _load_tile(
    halves: tl.core.base_value,  # a pointer, or a descriptor for the copy engine
    first: tl.tensor,
    stop: tl.tensor,
    at: tl.tensor,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    if isinstance(halves, tl.tensor):
        lines = tl.minimum(first + tl.arange(0, _TILE), stop - 1).to(tl.int64)
        tile = tl.load(halves + lines[:, None] * DIM + (at + tl.arange(0, STEP))[None, :])
    else:
        tile = halves.load([first, at])
    return tile


@triton.jit(do_not_specialize=["count", "start", "stop", "words"])
def _sift(
    query_halves: tl.core.base_value,
    query_slacks: tl.tensor,
    query_biases: tl.tensor,
    floors: tl.tensor,
    count: tl.tensor,
    row_halves: tl.core.base_value,
    row_slacks: tl.tensor,
    row_biases: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    marks: tl.tensor,
    words: tl.tensor,
    counts: tl.tensor,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    # Neighbouring programs share their rows, so the rows stream from memory once and the queries stay in cache.
    blocks, across = tl.cdiv(count, _TILE), tl.arange(0, _TILE)
    first_query, first_tile = tl.program_id(0) % blocks * _TILE, tl.program_id(0) // blocks * RUN
    query = first_query + across
    live = query < count
    slack, bias = tl.load(query_slacks + query, live, 1.0), tl.load(query_biases + query, live)
    floor, found = tl.load(floors + query, live), tl.zeros((_TILE, 4), tl.int32)
    for turn in tl.range(RUN, flatten=RUN > 1):
        tile = first_tile + turn
        first_row, scores = start + tile * _TILE, tl.zeros((_TILE, _TILE), tl.float32)
        for at in range(0, DIM, STEP):
            q = _load_tile(query_halves, first_query, count, at, DIM, STEP)
            scores = tl.dot(q, _load_tile(row_halves, first_row, stop, at, DIM, STEP).T, scores)
        row = first_row + across
        scores += slack[:, None] * tl.load(row_slacks + row, row < stop, 0.0)[None, :]
        # A bias of NaN fails every comparison, even with an infinite limit.
        scores -= bias[:, None] * tl.load(row_biases + row, row < stop, float("nan"))[None, :]
        bits = tl.where(scores >= floor[:, None], 1 << (across // 8 * 2 + across % 2)[None, :], 0)
        packed = tl.sum(tl.sum(tl.reshape(bits, (_TILE, 16, 4, 2)), 3), 1)
        tl.store(marks + (query[:, None] * words + tile * 4 + tl.arange(0, 4)[None, :]), packed, live[:, None])
        found += _ones(packed)
    tl.atomic_add(counts + query, tl.sum(found, 1), live, sem="relaxed")


@triton.jit(do_not_specialize=["words", "count", "width"], do_not_specialize_on_alignment=["members", "order"])
def _list(
    marks: tl.tensor,
    words: tl.tensor,
    members: tl.tensor,
    count: tl.tensor,
    order: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    filled: tl.tensor,
    LINES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    lines = tl.program_id(0) * LINES + tl.arange(0, LINES)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    query = tl.load(members + lines, lines < count, other=0)
    word = tl.load(marks + query[:, None] * words + at, (lines < count)[:, None] & (at < words), other=0).to(tl.uint32)
    if tl.max(word) > 0:
        ones = _ones(word)
        earlier = tl.atomic_add(filled + lines, tl.sum(ones, 1), lines < count, sem="relaxed")
        slots = (lines * width + earlier)[:, None] + tl.cumsum(ones, 1) - ones
        while tl.max(word) > 0:
            rest = word & word - 1
            bit = _ones(word - rest - 1)
            place = at // 4 * _TILE + bit // 2 * 8 + at % 4 * 2 + bit % 2
            tl.store(rows + slots, tl.load(order + place, word > 0), word > 0)
            word, slots = rest, slots + 1
