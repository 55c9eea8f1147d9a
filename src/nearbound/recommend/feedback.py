"""Tells ratings from counts, and turns either into how strongly a user likes an item."""

import warnings
from typing import NamedTuple

import numpy as np

from nearbound.files.roles import kind_of_weight
from nearbound.recommend.settings import Settings

_LIKED_SHARE = 0.7  # of the top of the scale: 3.5 stars of 5, 7 of 10
_SCALES = (1, 3, 5, 10, 20, 100)
_STRONGEST = 2.0**32  # times the typical count


class Feedback(NamedTuple):
    """How a model reads weights."""

    kind: str  # "ratings" or "counts"
    level: float  # the least rating that is a like, or the typical count

    @classmethod
    def of(cls, weights: np.ndarray, least: float | None) -> "Feedback":
        """`least` is from `least_liked`, and `weights` has one for each pair of user and item."""
        if least is not None:
            return cls("ratings", least)
        positive = weights if weights.min() > 0 else weights[weights > 0]
        return cls("counts", float(np.median(positive[:: 1 + len(positive) // 2**16])) if len(positive) else 1.0)

    def strengths(self, weights: np.ndarray) -> np.ndarray:
        """0 where the item is not liked, and 1 for a typical like. A count's strength grows with its logarithm."""
        if self.kind == "ratings":
            return (weights >= self.level).astype(np.float32)
        if (weights == self.level).all():
            return np.ones(len(weights), np.float32)
        with np.errstate(over="ignore"):
            strengths = np.divide(weights, self.level, out=np.empty(len(weights), np.float32))
        strengths.clip(1e-6, _STRONGEST, out=strengths)
        strengths += 1
        return np.multiply(np.log2(strengths, out=strengths), weights > 0, out=strengths)


def least_liked(weights: np.ndarray | None, name: object, settings: Settings) -> float | None:
    """The least rating that is a like, or None if the weights are counts. `name` is that of their column, if any."""
    kind = "ratings" if settings.min_rating is not None else settings.feedback
    if weights is None:
        if kind == "ratings":
            raise ValueError("Ratings were asked for, but there are no weights. Pass the ratings as the weights.")
        return None
    if settings.min_rating is not None:
        return settings.min_rating
    if kind == "auto":
        kind = kind_of_weight(name) or ("ratings" if _look_like_ratings(weights) else "counts")
    if kind == "counts":
        return None
    low, top = float(weights.min()), float(weights.max())
    if low < 0 and top <= -2 * low:  # a scale around zero, such as thumbs up and down
        return float(weights[weights > 0].min()) if top > 0 else 1.0
    return round(_LIKED_SHARE * next((scale for scale in _SCALES if top <= scale), top), 6)


def _look_like_ratings(weights: np.ndarray) -> bool:
    """Ratings fill a scale of 5 or 10 up to its top. Counts thin out, and have no top."""
    top = weights.max()
    scale = 5 if top <= 5 else 10
    if weights.min() < 0 or not 0.8 * scale <= top <= scale:
        return False
    tally = np.bincount(np.rint(2 * weights).astype(np.uint8))  # by half points
    high = round(2 * _LIKED_SHARE * scale)
    stepped, mostly_low = bool((np.rint(2 * weights) == 2 * weights).all()), tally.argmax() <= 2
    thins_out = 4 * tally[high:].sum() < len(weights) and tally[-1] <= tally[scale - 1 : high].sum()
    stops_short = tally[-1] >= max(10, len(weights) / 20)
    if thins_out and not stops_short and (mostly_low or scale == 10 or not stepped):
        return False
    if mostly_low or not stepped:
        warnings.warn(
            f"The weights are taken as ratings out of {scale}, so those below {_LIKED_SHARE * scale:g} are not likes. "
            "They could also be counts: say which with feedback='ratings' or feedback='counts'.",
            stacklevel=5,
        )
    return True
