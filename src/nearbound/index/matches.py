"""The radius that users give."""

import math
from numbers import Real
from typing import Any


def checked_radius(given: Any) -> float:
    if isinstance(given, bool) or not isinstance(given, (float, Real)) or math.isnan(given):
        raise ValueError(f"radius must be a number, not {given!r}.")
    return float(given)
