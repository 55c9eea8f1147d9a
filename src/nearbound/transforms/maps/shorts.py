"""Products of 16-bit integers, which run at twice the rate of float32 and sum exactly on every processor.

A *word* is an int32 that holds two of them. Every vector is scaled to the norm `NORM` before rounding, so by
Cauchy-Schwarz each value fits 16 bits and each sum fits 32.
"""

from collections.abc import Callable

from nearbound.runtime import instructions
from nearbound.runtime.lanes import I32, Pointer, Value, Variable
from nearbound.transforms.linear import PANEL
from nearbound.transforms.maps.ahead import Ahead

NORM = 32_000.0
VECTOR = 16  # sums
TILE = 4  # lines of sums that stay in registers


def tile_vectors() -> int:
    return PANEL // VECTOR if instructions.has_wide_registers() else 1


def tile_sums(
    word: Callable[[int, Value], Value], panel: Pointer, steps: Value, vectors: int, ahead: Ahead
) -> dict[tuple[int, int], Value]:
    """For each n below TILE, the sums over the steps of `word(n, step)` times the panel's words at that step.

    They come as vectors, by n and the first of their columns.
    """
    code, places = panel.code, range(0, vectors * VECTOR, VECTOR)
    sums = {(n, at): Variable(code.constant(0, I32, VECTOR)) for n in range(TILE) for at in places}
    with code.loop(0, steps) as step:
        ahead.fetch()
        line = {at: (panel + step * PANEL + at).load(VECTOR) for at in places}
        for (n, at), total in sums.items():
            total.value += instructions.word_products(line[at], word(n, step).spread(VECTOR))
    return {place: total.value for place, total in sums.items()}
