"""Duplicates, zero rows, norms and idle columns, counted over all rows."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from xxhash import xxh3_64_intdigest

from nearbound import plots
from nearbound.index.functions import search
from nearbound.report.section import BLUE, Section, Table, share
from nearbound.report.study import Study

_NEAR = 0.99  # cosine
_SINGULARS = ("has NaN or infinity", "repeats an earlier row", "is all zeros")


class Census(NamedTuple):
    norms: np.ndarray  # NaN for a row with a value that is not finite
    copies: np.ndarray  # the rows that equal an earlier one
    constant_columns: int

    @classmethod
    def of(cls, batches: Iterable[Any]) -> "Census":
        norms, digests, ranges = zip(*map(_count, batches), strict=True)
        repeats = np.ones(sum(map(len, norms)), bool)
        repeats[np.unique(np.concatenate(digests), return_index=True)[1]] = False
        low, high = np.fmin.reduce([low for low, _ in ranges]), np.fmax.reduce([high for _, high in ranges])
        return cls(np.concatenate(norms), np.flatnonzero(repeats), int((low == high).sum()))


def _count(rows: Any) -> tuple[np.ndarray, np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """Each row's norm and digest, and each column's least and greatest value."""
    lines: Any
    with np.errstate(all="ignore"):
        if scipy.sparse.issparse(rows):
            rows = scipy.sparse.csr_array(rows, dtype=np.float64, copy=True)
            rows.sum_duplicates()
            rows.eliminate_zeros()
            squares, cells = rows.power(2).sum(axis=1), np.column_stack([rows.indices, rows.data])
            lines = (cells[start:stop].tobytes() for start, stop in pairwise(rows.indptr.tolist()))
            ends = rows.min(axis=0).toarray(), rows.max(axis=0).toarray()
        else:
            lines = np.add(rows, 0, order="C")  # makes -0 into 0
            squares, ends = (
                np.einsum("ij,ij->i", lines, lines, dtype=np.float64),
                (np.fmin.reduce(rows), np.fmax.reduce(rows)),
            )
    digests = np.fromiter(map(xxh3_64_intdigest, lines), np.uint64, len(squares))
    return np.where(np.isfinite(squares), np.sqrt(squares), np.nan), digests, ends


def _rounded(length: float) -> str:
    return f"{float(f'{length:.3g}'):,g}"


def _lopsided(study: Study, column_name: Callable[[int], str]) -> list[str]:
    """A table's columns often have different units, and then one of them decides every distance."""
    if study.is_sparse or study.dim < 3:
        return []
    variances = study.few.rows.var(axis=0, dtype=np.float64)
    if (part := variances.max() / (variances.sum() or 1)) < 2 / 3:
        return []
    name = plots.label(column_name(int(variances.argmax())), 60)
    return [
        f"Of the {study.dim:,} dimensions, {name} alone holds {share(part)} of the variance, so it all but decides "
        "which rows are near. If the columns have different units, scale them first and run the report again."
    ]


def section(study: Study, census: Census, column_name: Callable[[int], str]) -> Section:
    total, trial, broken = study.total, study.trial, np.flatnonzero(np.isnan(census.norms))
    zeros, norms = np.flatnonzero(census.norms == 0), census.norms[census.norms > 0]
    low, middle, high = np.quantile(norms, [0.01, 0.5, 0.99])
    nearest = search(trial.queries, trial.stored, 1, "cosine", threads=study.threads).similarities
    near, is_even = float((nearest >= _NEAR).mean()), norms.max() < 1.01 * norms.min()
    found = Section(
        "Health",
        f"Counts are over all {total:,} rows, numbered from 0. Near-duplicates are estimated from "
        f"{len(nearest):,} rows, searched among {study.among(len(study.sample))}.",
        figures={
            "duplicates": len(census.copies),
            "zero_rows": len(zeros),
            "broken_rows": len(broken),
            "near_duplicates": near,
        },
    )
    kinds = {"have NaN or infinity": broken, "repeat an earlier row": census.copies, "are all zeros": zeros}
    faults = [
        f"{len(rows):,} ({share(len(rows) / total)}) {singular if len(rows) == 1 else kind}"
        for (kind, rows), singular in zip(kinds.items(), _SINGULARS, strict=True)
        if len(rows)
    ]
    found.findings.append(f"Of the rows, {' and '.join(faults)}." if faults else "No row is a duplicate or all zeros.")
    if len(broken):
        found.findings[-1] += " An index refuses NaN and infinity, so the other sections leave those rows out."
    found.warnings += _lopsided(study, column_name)
    if len(census.copies) or 0.01 < near < 0.5:  # where most rows are that near, it is how they all point
        found.details.append(
            "Duplicates crowd other rows out of search results. `nearbound dedup` lists or removes them."
        )
    found.details.append(
        f"Every {'nonzero ' * bool(len(zeros))}row has a length of about {_rounded(middle)}, "
        "so cosine, dot and Euclidean rank alike."
        if is_even
        else f"98% of the lengths lie between {_rounded(low)} and {_rounded(high)}. Only cosine ignores length."
    )
    lines = [
        *(
            (f"Rows that {kind}", ", ".join(map(str, rows[:4])) + ", …" * (len(rows) > 4), f"{len(rows):,}")
            for kind, rows in kinds.items()
        ),
        (
            f"Rows with another at cosine {_NEAR} or more",
            "",
            f"about {share(near)}" if near else f"under {share(1 / len(nearest))}",
        ),
        ("Columns that never vary", "", f"{census.constant_columns:,} of {study.dim:,}"),
    ]
    found.tables.append(Table("Checks", ("check", "first rows" * bool(faults), "result"), lines, words=2))
    if not is_even:
        with found.chart(
            "Lengths of the rows", "Zero rows and the longest 0.1% are left out.", "length", "rows"
        ) as axes:
            axes.hist(norms, 50, range=(norms.min(), max(np.quantile(norms, 0.999), 1.01 * norms.min())), color=BLUE)
    return found
