"""Which side of each of some hyperplanes a dense row is on."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numba import types

from nearbound.runtime.jit import aligned_zeros, kernel
from nearbound.runtime.lanes import F32, F64, I8, I16, I32, Code, Pointer, Value, Variable, emitted
from nearbound.transforms.linear import PANEL, as_panels
from nearbound.transforms.maps.ahead import Ahead
from nearbound.transforms.maps.base import Map, as_floats, zero_padded
from nearbound.transforms.maps.shorts import NORM, TILE, VECTOR, tile_sums, tile_vectors

_BLOCK, _LANES = 16, 32


@emitted(types.boolean)
def _round_row(code: Code, row: Pointer, centre: Pointer, moved: Pointer, out: Pointer) -> Value:
    """Centre a row, scale it to NORM and round it. Returns whether its norm is finite."""
    total, dim = Variable(code.constant(0, F64, _LANES)), row.shape[0]

    def move(at: Value, count: Value | None) -> None:
        value = (row + at).load(_LANES, count).to(F64) - (centre + at).load(_LANES)
        (moved + at).store(value)
        total.value += value * value  # not fused, so every processor agrees

    with code.loop(0, dim & -_LANES, _LANES) as at:
        move(at, None)
    with code.when((dim & -_LANES) < dim):
        move(dim & -_LANES, dim & (_LANES - 1))
    square = total.value.fold()
    scale = NORM / square.at_least(1e-300).sqrt()
    with code.loop(0, dim, _LANES) as at:
        (out + at).store(((moved + at).load(_LANES) * scale).to(F32).nearest_bits().to(I16))
    return square < np.inf


@emitted()
def _block_signs(code: Code, shorts: Pointer, count: Value, panels: Pointer, upcoming: Pointer, out: Pointer) -> None:
    steps, ahead = panels.shape[1], Ahead(upcoming)
    with code.loop(0, panels.shape[0] * PANEL, tile_vectors() * VECTOR) as column, code.loop(0, count, TILE) as first:
        panel = panels + (column & -PANEL) * steps + (column & (PANEL - 1))
        tile = tile_sums(lambda n, step: shorts.row(first + n).view(I32)[step], panel, steps, tile_vectors(), ahead)
        for (n, at), sums in tile.items():
            (out.row(first + n) + column + at).store((sums > 0).to(I8))


@kernel
def _signs(rows: Any, centre: Any, panels: Any, moved: Any, shorts: Any, bits: Any, out: Any) -> bool:
    finite = True
    for first in range(0, len(rows), _BLOCK):
        count = min(_BLOCK, len(rows) - first)
        for n in range(count):
            finite &= _round_row(rows[first + n], centre, moved, shorts[n])
        _block_signs(shorts, count, panels, rows[first + count : first + count + _BLOCK], bits)
        for n in range(count):
            line, target = bits[n], out[first + n]
            for j in range(len(target)):
                target[j] = line[j]
    return finite


@dataclass(frozen=True, eq=False)
class Signs(Map):
    """(row - centre) @ normals > 0, with the row scaled to the norm 32,000 and rounded, so the sums are exact."""

    normals: np.ndarray  # (inputs, outputs) int16, each column of about that norm
    centre: np.ndarray  # (inputs,) float64

    @classmethod
    def of(cls, unit_normals: np.ndarray, centre: np.ndarray) -> "Signs":
        return cls(np.rint(unit_normals * NORM).astype(np.int16, order="C"), centre)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.centre), self.normals.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(bool)

    @cached_property
    def _operands(self) -> tuple[np.ndarray, np.ndarray]:
        inputs = len(self.centre)
        pairs = np.ascontiguousarray(np.pad(self.normals, ((0, inputs % 2), (0, 0))).T)
        return zero_padded(self.centre, _LANES), as_panels(pairs.view(np.int32).T, np.int32)

    def fill(self, rows: Any, out: np.ndarray) -> bool:
        centre, panels = self._operands
        moved, shorts = aligned_zeros(len(centre), np.float64), aligned_zeros((_BLOCK, len(centre)), np.int16)
        bits = np.empty((_BLOCK, len(panels) * PANEL), np.uint8)
        return _signs(as_floats(rows), centre, panels, moved, shorts, bits, out.view(np.uint8))
