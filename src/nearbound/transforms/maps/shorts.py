"""Products of 16-bit integers, which run at twice the rate of float32 and sum exactly on every processor.

A *word* is an int32 that holds two of them. Every vector is scaled to the norm `NORM` before rounding, so by
Cauchy-Schwarz each value fits 16 bits and each sum fits 32.
"""

from collections.abc import Callable

from llvmlite import ir

from nearbound.runtime import instructions
from nearbound.runtime.lanes import F32, I16, I32, Code, Pointer, Value, Variable, joined
from nearbound.transforms.linear import PANEL

NORM = 32_000.0
TILE = 4  # lines of sums that stay in registers
_ROUNDER = 1.5 * 2.0**23


def tile_lanes() -> int:
    return PANEL if instructions.has_wide_registers() else 16


def rounded(values: Value) -> Value:
    """The nearest integers in the low 16 bits of each lane. The high bits are not zero."""
    return (values.to(F32) + _ROUNDER).view(I32)


def _word_products(a: Value, b: Value) -> Value:
    for feature, name, lanes in (("avx512bw", "avx512.pmaddw.d.512", 16), ("avx2", "avx2.pmadd.wd", 8)):
        if feature in instructions.features():  # LLVM fuses the later addition where the processor can
            pairs = zip(a.split(lanes), b.split(lanes), strict=True)
            kind = ir.VectorType(I32, lanes)
            return joined([a.code.call(f"llvm.x86.{name}", kind, x.view(I16), y.view(I16)) for x, y in pairs])
    low, high = ((a >> shift).to(I16).to(I32) * (b >> shift).to(I16).to(I32) for shift in (0, 16))
    return low + high


def tile_sums(code: Code, word: Callable[[int, Value], Value], panel: Pointer, steps: Value) -> list[Value]:
    """For each n below TILE, the sums over the steps of `word(n, step)` times the panel's words at that step."""
    lanes = tile_lanes()
    sums = [Variable(code.constant(0, I32, lanes)) for _ in range(TILE)]
    with code.loop(0, steps) as step:
        line = (panel + step * PANEL).load(lanes)
        for n, total in enumerate(sums):
            total.value += _word_products(line, word(n, step).spread(lanes))
    return [total.value for total in sums]
