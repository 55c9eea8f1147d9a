"""Finds the smallest reducer that keeps a given share of the neighbours."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from sklearn.base import clone

from nearbound.reduce.axes import PCA, TruncatedSVD
from nearbound.reduce.base import MOST_WEIGHTS, Transformer
from nearbound.reduce.hashing import BloomFilter, MinHash
from nearbound.reduce.projections import HyperplaneBits, SparseRandomProjection
from nearbound.reduce.scoring import Score, Trial
from nearbound.reduce.selection import Prefix
from nearbound.runtime.progress import report, reporting
from nearbound.transforms.maps.base import is_sparse

_SIZES = 48  # at least this many are told apart, up to the largest that could win


@dataclass(frozen=True)
class Choice:
    """The smallest reducer that was found to keep enough, and the best under a tenth of the size."""

    score: Score
    tenth: Score | None  # None if nothing is that small
    tried: tuple[Score, ...]
    keep: float
    rerank: bool
    rows: int  # that were searched
    total: int  # in the data

    @property
    def reducer(self) -> Any:
        """Fitted. If nothing smaller keeps enough, it is a `Prefix` of all the columns."""
        return self.score.reducer

    def transform(self, X: Any) -> Any:
        return self.reducer.transform(X)

    def _kept(self, score: Score) -> float:
        return score.reranked_recall if self.rerank else score.recall

    @property
    def tenth_is_enough(self) -> bool:
        """Whether under 10% of the size keeps at least 80% of the neighbours."""
        return self.tenth is not None and self._kept(self.tenth) >= 0.8

    def __str__(self) -> str:
        best, tenth = self.score, self.tenth
        goal = f"of the {best.k} nearest neighbours" + (f" after re-ranking {best.candidates}" if self.rerank else "")
        lines = [
            f"{best.reducer!r} keeps {self._kept(best):.1%} {goal} in {best.bytes_per_row:,.0f} bytes a row, "
            f"{best.size:.1%} of the size."
            if best.size < 1
            else f"No reducer that makes these rows smaller keeps {self.keep:.0%} {goal}."
        ]
        if tenth is None:
            lines.append("These rows are too short for a reducer under 10% of their size.")
        else:
            kept = self._kept(tenth)
            verdict = "over 90%" if kept >= 0.9 else "80 to 90%" if kept >= 0.8 else "less than 80%"
            lines.append(f"Under 10% of the size keeps {verdict} of them: {tenth.reducer!r} keeps {kept:.1%}")
            lines[-1] += (
                "." if self.rerank else f", or {tenth.reranked_recall:.1%} after re-ranking {tenth.candidates}."
            )
            if tenth.accuracy is not None:
                lines.append(f"Its downstream score is {tenth.accuracy:.3f}, against {tenth.full_accuracy:.3f}.")
        if self.rows < 0.75 * self.total:
            lines.append(f"This was measured among {self.rows:,} of {self.total:,} rows; among all, fewer are kept.")
        return "\n".join(lines)


def usual_methods(trial: Trial) -> list[Transformer]:
    """The reducers that suit the trial's metric and layout, likeliest winner first."""
    by_angle, seed = trial.metric in ("cosine", "angular"), trial.seed % 2**32
    prefix = [] if is_sparse(trial.stored) else [Prefix()]
    if trial.metric in ("hamming", "jaccard"):
        sets = [MinHash(random_state=seed), BloomFilter(n_hashes=1, random_state=seed)]
        return [*sets, *prefix] if trial.metric == "jaccard" else [*prefix]
    by_offset = trial.metric in ("euclidean", "sqeuclidean", "manhattan", "chebyshev", "minkowski")
    axes = PCA(random_state=seed) if by_offset else TruncatedSVD(normalize=by_angle, random_state=seed)
    bits = [HyperplaneBits(center=by_offset, random_state=seed)] if by_angle or by_offset else []
    return [axes, *bits, *prefix, *([] if prefix else [SparseRandomProjection(random_state=seed)])]


class Sizes:
    """One method at any size, scored once for each."""

    def __init__(self, trial: Trial, method: Transformer) -> None:
        if not isinstance(method, Transformer) or "n_components" not in method.get_params():
            raise TypeError(f"methods must be reducers that have n_components, such as PCA(), not {method!r}.")
        self.trial, self.method, self.each = trial, method, method._bytes_each(trial.stored.dtype)
        self.scores: dict[int, Score] = {}
        self._most = min(method._most_components(trial.stored), MOST_WEIGHTS // 4 // trial.stored.shape[1])
        self._largest: Any = None

    def below(self, size: float) -> int:
        """The most components that take fewer bytes than this. Bits come in whole bytes."""
        unit = max(1, round(1 / self.each))
        return min(math.ceil(size / self.each) - 1, self._most) // unit * unit

    def score(self, count: int) -> Score:
        if count not in self.scores:
            report(f"Trying {type(self.method).__name__}({count})", 0, 0)
            with reporting(None):
                self.scores[count] = self.trial.score(self._fitted(count), refit=False)
        return self.scores[count]

    def _fitted(self, count: int) -> Any:
        if not hasattr(self.method, "truncated"):
            return self.trial.fitted(clone(self.method).set_params(n_components=count))
        if self._largest is None or self._largest.n_components < count:
            most = count if is_sparse(self.trial.stored) else self.below(self.trial.bytes_per_row)
            self._largest = self.trial.fitted(clone(self.method).set_params(n_components=most))
        return self._largest.truncated(count)

    def smallest(self, keep: float, measure: str, under: float, likely: bool) -> Score | None:
        """Narrow the range between a size that fails and one that passes. Only a `likely` method starts inside it."""
        most = self.below(under)
        if most < 1:
            return None
        step = max(round(1 / self.each), 2 ** int(math.log2(max(1, most / _SIZES))))
        if not likely:
            self.score(most)
        while True:
            kept = {count: getattr(score, measure) for count, score in self.scores.items() if count <= most}
            high = min((count for count in kept if kept[count] >= keep), default=most + 1)
            low = max((count for count in kept if count < high), default=0)
            if not (between := [count for count in (*range(step, most, step), most) if low < count < high]):
                return self.scores.get(high) if high <= most else None
            # The share that is lost falls about exponentially with the size. Aim where that curve meets the goal.
            ends = (low, high) if high in kept else (0, low)
            first, last, goal = (math.log(1.001 - share) for share in (*(kept.get(end, 0) for end in ends), keep))
            aim = ends[0] + (ends[1] - ends[0]) * (goal - first) / (last - first) if last < first else most
            aim = min(max(aim, low + (high - low) / 16), high - (high - low) / 16 * (high in kept))
            self.score(min(between, key=lambda count: abs(count - aim)))


def choose(
    vectors: Any,
    keep: float = 0.9,
    labels: Any = None,
    *,
    rerank: bool = False,
    methods: Sequence[Transformer] | None = None,
    **options: Any,
) -> Choice:
    """Find the reducer with the fewest bytes a row that keeps this share of held-out queries' nearest neighbours.

    Args:
        vectors: (n, dim) rows, dense or sparse, or a `Trial`.
        keep: The recall to reach.
        labels: With these, each score also has the accuracy of a downstream model.
        rerank: Whether the recall that counts is the one after re-ranking candidates by the original vectors.
        methods: Reducers to try at each size; by default, those that suit the metric.
        options: `metric`, `k` and the others that `Trial` takes.

    Returns:
        A `Choice`. Its `reducer` is fitted, and printing it gives the findings.
    """
    if isinstance(keep, bool) or not isinstance(keep, Real) or not 0 < float(keep) <= 1:
        raise ValueError(f"keep must be above 0 and at most 1, such as 0.9, not {keep!r}.")
    if isinstance(vectors, Trial) and (options or labels is not None):
        raise ValueError("A Trial has its own labels and options. Give them when you make it.")
    trial = vectors if isinstance(vectors, Trial) else Trial(vectors, labels, **options)
    families = [Sizes(trial, method) for method in (usual_methods(trial) if methods is None else methods)]
    choice = choose_among(families, trial, float(keep), rerank)
    if trial.names:
        choice.reducer.feature_names_in_ = np.array(trial.names, object)  # as if it had been fitted on the data frame
    return choice


def choose_among(families: list[Sizes], trial: Trial, keep: float, rerank: bool) -> Choice:
    measure, full = "reranked_recall" if rerank else "recall", trial.bytes_per_row
    for family in families:
        if (count := family.below(full / 10)) > 0:
            family.score(count)
    best = None
    for family in families:
        best = family.smallest(keep, measure, best.bytes_per_row if best else full, family is families[0]) or best
    tried = tuple(score for family in families for _, score in sorted(family.scores.items()))
    tenth = max((score for score in tried if score.size < 0.1), key=lambda s: getattr(s, measure), default=None)
    best = best or trial.score(Prefix(trial.stored.shape[1]))
    return Choice(best, tenth, tried, keep, rerank, trial.stored.shape[0], trial.total)
