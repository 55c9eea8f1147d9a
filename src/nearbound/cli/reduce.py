"""The `reduce` command."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from nearbound.cli.options import Columns, Reading, Threads
from nearbound.cli.parsing import Argument, Option
from nearbound.cli.texts import TextInput

# Each method, and its class in `nearbound.reduce`.
METHODS = {
    "pca": "PCA",
    "svd": "TruncatedSVD",
    "prefix": "Prefix",
    "nmf": "NMF",
    "lda": "LDA",
    "gaussian": "GaussianRandomProjection",
    "sign": "SignRandomProjection",
    "sparse": "SparseRandomProjection",
    "select-model": "SelectByModel",
    "select-target": "SelectByTarget",
    "clusters": "Clusters",
    "classes": "Classes",
    "hidden": "HiddenLayer",
    "bits": "HyperplaneBits",
    "minhash": "MinHash",
    "hashing": "HashingTrick",
    "bloom": "BloomFilter",
    "sample": "Sample",
    "coreset": "Coreset",
}
_FILE = "A file of vectors, a folder of .npy or Parquet files, a saved index, or texts."
_METHOD = f"{', '.join(METHODS)}. Default: pca, or with --keep all that suit the metric."
_SIZE = "How many dimensions or bits to keep; for sample and coreset, how many rows."
_KEEP = "Find the smallest reducer that keeps this share of the nearest neighbours, such as 0.9."
_DTYPE = "Round the rows that -o writes. Without a method or a size, all dimensions stay."
_SET = "A setting of the method's class, as in whiten=true or output=one_hot. Repeat it for more."
_LABELS = "A column of classes or amounts, for supervised methods and scores. It is no part of the vector."
_FIT_ROWS = "Fit, or score, on a sample of this many rows. Default: all, unless they are too many for memory."
_METRIC = "The distance whose neighbours count. Default: a saved index's own, or else cosine."
_OUTPUT = "Write the reduced rows: .npy, .parquet, .csv, .tsv or .jsonl; or .nearbound for an index that reduces."


@dataclass(frozen=True)
class Plan:
    method: Annotated[str | None, Option("-m --method", "NAME", _METHOD)] = None
    size: Annotated[int | None, Option("-n --size", "N", _SIZE, min=1)] = None
    keep: Annotated[float | None, Option("--keep", "SHARE", _KEEP)] = None
    using: Annotated[Path | None, Option("--using", "REDUCER", "Apply a reducer that --save wrote.")] = None
    dtype: Annotated[Literal["float32", "float16"] | None, Option("--dtype", None, _DTYPE)] = None
    settings: Annotated[list[str] | None, Option("--set", "NAME=VALUE", _SET)] = None
    labels: Annotated[str | None, Option("--labels", "COLUMN", _LABELS)] = None
    fit_rows: Annotated[int | None, Option("--fit-rows", "N", _FIT_ROWS, min=2)] = None
    seed: Annotated[int, Option("--seed", "N", "Seeds every random choice.", min=0, max=2**32 - 1)] = 0
    threads: Threads = None


@dataclass(frozen=True)
class Scoring:
    evaluate: Annotated[bool, Option("--evaluate", None, "Score the reducer on held-out rows.")] = False
    metric: Annotated[str | None, Option("--metric", "NAME", _METRIC)] = None
    p: Annotated[float | None, Option("--p", "POWER", "The power of the minkowski metric.")] = None
    k: Annotated[int, Option("-k", "N", "How many neighbours count.", min=1)] = 10
    rerank: Annotated[bool, Option("--rerank", None, "Let --keep count on re-ranking 10 k candidates.")] = False


@dataclass(frozen=True)
class Outputs:
    output: Annotated[Path | None, Option("-o --output", "FILE", _OUTPUT)] = None
    save: Annotated[Path | None, Option("--save", "REDUCER", "Write the fitted reducer, for --using.")] = None


def reduce(
    file: Annotated[Path, Argument("FILE", _FILE)],
    plan: Plan,
    outputs: Outputs,
    scoring: Scoring,
    text: TextInput,
    columns: Columns,
    reading: Reading,
) -> None:
    """Shrink the rows of FILE, or find how far they can shrink.

    Without -o or --save it prints the reduced rows or, given --keep or --evaluate, the scores.
    """
    from nearbound.cli import reducing

    reducing.run(file, plan, outputs, scoring, text, columns, reading)
