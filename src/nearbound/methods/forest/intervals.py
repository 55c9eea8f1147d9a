"""Intervals for rows' distances from a query, or their products with a normal, from the byte codes alone.

They take a quarter of the memory traffic. Rows that an interval leaves in doubt are read in full, so no search changes.
"""

import math
from typing import Any

import numpy as np

from nearbound.methods.forest.nodes import LANES
from nearbound.methods.forest.space import DIRECTIONS, EUCLIDEAN, MANHATTAN, PRODUCTS, TINY, mix, product, rounding
from nearbound.runtime.jit import inner
from nearbound.runtime.lanes import F32, I64, Code, Pointer, Value, Variable, emitted, lane_totals

AT_ONCE = 8  # rows that are bounded together
_AHEAD = 16  # rows


def _bounder(geometry: int) -> Any:
    @emitted()
    def bound(code: Code, codes: Any, rows: Pointer, count: Value, vector: Pointer, slack: Any, out: Pointer) -> None:
        """Write each row's least and greatest value to out[0] and out[1]; NaN where nothing is known.

        `slack` holds what the ends are widened by: a multiple of the error, which counts as no more than a
        multiple of the scale; a multiple of the value; and a constant.
        """
        width, terms = codes.bytes.shape[1], codes.terms.view(I64)
        for_error, most_steps, for_value, besides = (part.to(F32) for part in slack)
        with code.loop(-_AHEAD, count, AT_ONCE) as first:
            now, later = (
                [rows[(first + n + lead).at_most(count - 1).at_least(0)].to(I64) for n in range(AT_ONCE)]
                for lead in (0, _AHEAD)
            )
            for row in later:
                (terms + row).prefetch()
                (codes.bytes.row(row) + (width - 1)).prefetch()
            pairs = code.vector([terms[row] for row in now]).view(F32)
            scales, errors = (pairs.pick(range(start, 2 * AT_ONCE, 2)) for start in (0, 1))
            totals = [Variable(code.constant(0, F32, LANES)) for _ in now]
            with code.loop(0, width, 64) as line:
                for row in later:
                    (codes.bytes.row(row) + line).prefetch()
                with code.loop(line, (first < 0).choose(0, (line + 64).at_most(width)), LANES) as at:
                    wanted = (vector + at).load(LANES)
                    for n, total in enumerate(totals):
                        value = (codes.bytes.row(now[n]) + at).load(LANES).to(F32)
                        if geometry == PRODUCTS:
                            total.value = value.times_plus(wanted, total.value)
                        else:
                            gap = value.times_plus(scales[n], -wanted)
                            total.value = (
                                total.value + abs(gap) if geometry == MANHATTAN else gap.times_plus(gap, total.value)
                            )
            sums = lane_totals([total.value for total in totals])
            values = -sums * scales if geometry == PRODUCTS else sums if geometry == MANHATTAN else sums.sqrt()
            doubt = errors.at_most(scales * most_steps) * for_error + abs(values) * for_value + besides
            (out.row(0) + first.at_least(0)).store(values - doubt)
            (out.row(1) + first.at_least(0)).store(values + doubt)

    return bound


bound_products, _bound_lengths, _bound_gaps = map(_bounder, (PRODUCTS, EUCLIDEAN, MANHATTAN))


@inner
def bound_distances(codes: Any, geometry: int, query: Any, rows: Any, count: int, out: Any) -> None:
    """Intervals that order the rows as their distances from the placed query do. The query is overwritten."""
    length, drift = np.float64(math.sqrt(product(query, query))) + TINY, rounding(len(query))
    if geometry == PRODUCTS:
        return bound_products(codes, rows, count, query, (length * (1 + drift), np.inf, drift, 1e-30), out)
    mix(query, 1.0, codes.centre, -1.0, query)
    if geometry == MANHATTAN:
        return _bound_gaps(codes, rows, count, query, (1.0, np.inf, drift, drift * length * math.sqrt(len(query))), out)
    # Every row is equally far from a query with no direction.
    besides = np.inf if geometry == DIRECTIONS and length < 0.5 else drift * length
    _bound_lengths(codes, rows, count, query, (1.0, np.inf, drift, besides), out)
