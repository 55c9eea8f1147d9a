"""Recommendations from a log of who interacted with what."""

from nearbound.recommend.evaluation import Evaluation, hold_out
from nearbound.recommend.recommender import Recommender

__all__ = ["Evaluation", "Recommender", "hold_out"]
