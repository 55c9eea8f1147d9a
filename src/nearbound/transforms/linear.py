"""Principal axes, and a matrix product whose result for a row does not depend on its batch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nearbound.runtime import instructions
from nearbound.runtime.jit import aligned_zeros, frozen
from nearbound.runtime.lanes import F32, Code, Pointer, Value, Variable, emitted

PANEL = 64  # output columns stored together


def spectrum(scatter: np.ndarray, count: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The `count` largest eigenvalues of a scatter matrix, or all, falling, and their axes as float64 columns."""
    scatter, dim = scatter.astype(np.float64, copy=False), len(scatter)
    if count is not None and dim >= 256 and count <= dim // 8:  # where solving for a few is quicker than for all
        from scipy.linalg import eigh

        values, axes = eigh(scatter, subset_by_index=(dim - count, dim - 1), check_finite=False)
    else:
        values, axes = np.linalg.eigh(scatter)
    return values[::-1][:count], axes[:, ::-1][:, :count]


def random_rotation(dim: int, random: np.random.Generator) -> np.ndarray:
    return np.linalg.qr(random.standard_normal((dim, dim)))[0]


def as_panels(matrix: np.ndarray, dtype: Any = np.float32) -> np.ndarray:
    """Lay a matrix out for `multiply`: (panels, inputs, PANEL), zero-padded."""
    inputs, outputs = matrix.shape
    panels = aligned_zeros((-(-outputs // PANEL), inputs, PANEL), dtype)
    for number, panel in enumerate(panels):
        columns = matrix[:, number * PANEL : (number + 1) * PANEL]
        panel[:, : columns.shape[1]] = columns
    return frozen(panels)


def multiply_columns(
    rows: Pointer, count: Value, panels: Pointer, out: Pointer, column: Value, places: range, many: int, each: Callable
) -> None:
    """The vectors of outputs at these places after `column`, for `many` rows at a time and then singly.

    `each` is emitted once for each input.
    """
    code, lanes, inputs, done = rows.code, places.step, panels.shape[1], rows.code.constant(0)
    weights = panels + (column & -PANEL) * inputs + (column & (PANEL - 1))
    for at_once in (many, 1):
        stop = count // at_once * at_once
        with code.loop(done, stop, at_once) as first:
            sums = {(n, at): Variable(code.constant(0, panels.element, lanes)) for n in range(at_once) for at in places}
            with code.loop(0, inputs) as place:
                each()
                line = {at: (weights + place * PANEL + at).load(lanes) for at in places}
                for (n, at), total in sums.items():
                    total.value = line[at].times_plus(rows.row(first + n)[place], total.value)
            for (n, at), total in sums.items():
                (out.row(first + n) + column + at).store(total.value)
        done = stop


@emitted()
def multiply(code: Code, rows: Pointer, count: Value, panels: Pointer, out: Pointer) -> None:
    """out[:count] = rows[:count] @ matrix. Each output is summed in order of input, in the panels' type."""
    lanes = (64 if instructions.has_wide_registers() else 16) // (1 if panels.element == F32 else 2)
    with code.loop(0, panels.shape[0] * PANEL, lanes) as column:
        multiply_columns(rows, count, panels, out, column, range(0, lanes, lanes), 6, lambda: None)
