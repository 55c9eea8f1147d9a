"""One side of alternating least squares, by conjugate gradients (Takács, Pilászy and Tikk, 2011).

Each row x solves (G + Σ e y yᵀ) x = Σ (1 + e) y. The sums run over the rows y of the other side that x is linked
to, e is a link's extra confidence, and G is the other side's Gram matrix plus the regularisation.
"""

from typing import Any, NamedTuple

import numpy as np

from nearbound.recommend.kernels.factors import Row, RowVariable, load, plus, prefetch, products, store
from nearbound.runtime.jit import kernel
from nearbound.runtime.lanes import F32, Code, Pointer, Value, Variable, emitted

_AHEAD = 12  # links between a prefetch and its use
_GRAM_LINES, _GRAM_ROWS = 4, 64


class Equations(NamedTuple):
    parts: tuple
    gram: np.ndarray  # (width, width) float32
    others: np.ndarray  # (other rows, width) float32
    starts: np.ndarray  # (rows + 1,) int64
    links: np.ndarray  # (links,) int32: rows of `others`
    extras: np.ndarray  # (links,) float32


def _times_matrix(code: Code, system: Any, row: Value, vector: Row, target: Value) -> Row:
    """The row's matrix times `vector`, less `target` times its right-hand side."""
    parts, spilled = system.parts, code.scratch(F32, 16 * len(vector))
    store(spilled, vector)
    even, odd = (RowVariable([part * 0 for part in vector]) for _ in range(2))
    with code.loop(0, system.gram.shape[0], 2) as line:
        for offset, total in enumerate((even, odd)):
            total.value = plus(total.value, spilled[line + offset], load(system.gram.row(line + offset), parts))
    even.value = [a + b for a, b in zip(even.value, odd.value, strict=True)]
    last = system.links.shape[0] - 1
    with code.loop(system.starts[row], system.starts[row + 1]) as link:
        prefetch(system.others.row(system.links[(link + _AHEAD).at_most(last)]), parts)
        other, extra = load(system.others.row(system.links[link]), parts), system.extras[link]
        even.value = plus(even.value, (products(other, vector).fold() - target).times_plus(extra, -target), other)
    return even.value


@emitted()
def _solve_row(code: Code, system: Any, row: Value, steps: Value, solved: Pointer) -> None:
    zero, one = (code.constant(number, F32) for number in (0, 1))
    answer = RowVariable(load(solved.row(row), system.parts))
    residual = RowVariable([-part for part in _times_matrix(code, system, row, answer.value, one)])
    direction, size = RowVariable(residual.value), Variable(products(residual.value, residual.value).fold())
    enough = (size.value * 1e-12).at_least(1e-24)  # float32 can do no better
    with code.loop(0, steps), code.when(size.value > enough):
        image = _times_matrix(code, system, row, direction.value, zero)
        stride = size.value / products(direction.value, image).fold()
        answer.value = plus(answer.value, stride, direction.value)
        residual.value = plus(residual.value, -stride, image)
        before, size.value = size.value, products(residual.value, residual.value).fold()
        direction.value = plus(residual.value, size.value / before, direction.value)
    store(solved.row(row), answer.value)


@kernel
def solve_rows(system: Any, first: int, last: int, steps: int, solved: Any) -> None:
    """Improve rows first..last-1 of `solved` by up to `steps` steps each."""
    for row in range(first, last):
        _solve_row(system, row, steps, solved)


@emitted()
def _add_products(code: Code, parts: Any, rows: Pointer, gram: Pointer) -> None:
    with code.loop(0, gram.shape[0], _GRAM_LINES) as line:
        totals = [RowVariable(load(gram.row(line + offset), parts)) for offset in range(_GRAM_LINES)]
        with code.loop(0, rows.shape[0]) as row:
            values = load(rows.row(row), parts)
            for offset, total in enumerate(totals):
                total.value = plus(total.value, rows.row(row)[line + offset], values)
        for offset, total in enumerate(totals):
            store(gram.row(line + offset), total.value)


@kernel
def add_gram(parts: Any, rows: Any, gram: Any) -> None:
    """gram += rowsᵀ rows. BLAS would sum in an order that depends on its thread count."""
    for start in range(0, len(rows), _GRAM_ROWS):
        _add_products(parts, rows[start : start + _GRAM_ROWS], gram)
