"""What a recommender is told, and what either method hands back."""

import math
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from nearbound.index.vectors import whole_number

METHODS = ("als", "item2vec")
FEEDBACK = ("auto", "ratings", "counts")
_LIMITS = {"factors": 512, "iterations": 10**6, "window": 1000, "negatives": 31}


class Settings(NamedTuple):
    """The arguments of `Recommender`. None leaves a choice to the data."""

    method: str
    factors: int
    iterations: Any
    feedback: str
    min_rating: float | None
    regularization: Any
    alpha: float
    window: int
    negatives: int
    seed: int
    popularity: Any = None

    def checked(self) -> "Settings":
        for name, known in (("method", METHODS), ("feedback", FEEDBACK)):
            if getattr(self, name) not in known:
                raise ValueError(f"Unknown {name} {getattr(self, name)!r}. Choose one of: {', '.join(known)}.")
        if self.min_rating is not None and self.feedback == "counts":
            raise ValueError("min_rating applies to ratings, but feedback is 'counts'.")
        plain: dict[str, Any] = {"seed": whole_number(self.seed, "seed", 0)}
        for name, most in _LIMITS.items():
            if (value := getattr(self, name)) is not None or name != "iterations":
                plain[name] = whole_number(value, name, 1)
                if value > most:
                    raise ValueError(f"{name} can be at most {most:,}, not {value:,}.")
        plain["alpha"] = _number(self.alpha, "alpha", 0, 1e6)
        if self.regularization is not None:
            plain["regularization"] = _number(self.regularization, "regularization", 1e-6, 1e9)
        if self.popularity is not None:
            plain["popularity"] = _number(self.popularity, "popularity", 0, 1e6)
        if self.min_rating is not None:
            plain["min_rating"] = _number(self.min_rating, "min_rating", -math.inf, math.inf)
        return self._replace(**plain)


def _number(value: Any, name: str, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}.")
    if not least <= float(value) <= most:
        raise ValueError(f"{name} must be from {least:g} to {most:g}, not {value!r}.")
    return float(value)


class Learned(NamedTuple):
    items: np.ndarray  # (items, factors): close by cosine where the items are alike
    scoring: np.ndarray  # (items, factors): a user's taste for an item is the dot product with this
    users: np.ndarray  # (users, factors)
