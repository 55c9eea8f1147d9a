"""Reducers as scikit-learn transformers, and the means to measure and choose them. docs/reducing.md is the guide.

A reducer here only fits. What it learns is a map from `transforms/maps`, which does the transforming and is what an
index or a file holds.
"""

from nearbound.reduce.axes import PCA, TruncatedSVD
from nearbound.reduce.base import Reducer, Transformer
from nearbound.reduce.choosing import Choice, choose
from nearbound.reduce.factors import LDA, NMF
from nearbound.reduce.hashing import BloomFilter, HashingTrick, MinHash
from nearbound.reduce.models import Classes, Clusters, HiddenLayer
from nearbound.reduce.projections import (
    GaussianRandomProjection,
    HyperplaneBits,
    SignRandomProjection,
    SparseRandomProjection,
)
from nearbound.reduce.sampling import Coreset, Sample, Sampler
from nearbound.reduce.scoring import Score, Trial, evaluate
from nearbound.reduce.selection import Prefix, SelectByModel, SelectByTarget

__all__ = [
    "LDA",
    "NMF",
    "PCA",
    "BloomFilter",
    "Choice",
    "Classes",
    "Clusters",
    "Coreset",
    "GaussianRandomProjection",
    "HashingTrick",
    "HiddenLayer",
    "HyperplaneBits",
    "MinHash",
    "Prefix",
    "Reducer",
    "Sample",
    "Sampler",
    "Score",
    "SelectByModel",
    "SelectByTarget",
    "SignRandomProjection",
    "SparseRandomProjection",
    "Transformer",
    "Trial",
    "TruncatedSVD",
    "choose",
    "evaluate",
]
