"""The arguments and options that commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


class Mark(StrEnum):
    point = "."
    comma = ","


Data = Annotated[
    Path,
    Argument(
        metavar="FILE",
        help="Vectors: CSV, TSV, Excel, Parquet, Arrow, JSON Lines, .npy, .npz, .fvecs, .bvecs, word2vec or GloVe "
        "text, or HDF5.",
    ),
]
Output = Annotated[
    Path | None, Option("-o", "--output", metavar="FILE", help="Write to a .csv, .tsv, .jsonl or .parquet file.")
]

K = Annotated[int, Option("-k", min=1, metavar="N", help="How many neighbours to list for each row.")]
Metric = Annotated[
    str,
    Option(
        "--metric",
        metavar="NAME",
        help="cosine, angular, dot, euclidean, sqeuclidean, manhattan, chebyshev, minkowski, hamming, jaccard, ts, "
        "ss or ts-ss.",
    ),
]
P = Annotated[float | None, Option("--p", metavar="POWER", help="The power of the minkowski metric.")]
Recall = Annotated[
    float,
    Option(
        "--recall", min=0, max=1, metavar="SHARE", help="The least share of the true neighbours to find. 1 is exact."
    ),
]
Threads = Annotated[int | None, Option("--threads", min=1, metavar="N", help="Threads to search with. Default: all.")]

Columns = Annotated[
    list[str] | None,
    Option("--columns", metavar="LIST", help="The vector's columns: names, numbers from 1 or ranges, as in a,b,e:h."),
]
Exclude = Annotated[list[str] | None, Option("--exclude", metavar="LIST", help="Columns to keep out of the vector.")]
IdColumn = Annotated[str | None, Option("--id-column", metavar="COLUMN", help="The column that names the rows.")]
Scale = Annotated[bool, Option("--scale", help="Standardise each column, so that its unit does not matter.")]
Encoding = Annotated[str, Option("--encoding", metavar="NAME", help="The encoding of text files, such as cp949.")]
Header = Annotated[
    bool | None, Option("--header/--no-header", help="Whether FILE's first row names the columns. Default: detect.")
]
Decimal = Annotated[Mark | None, Option("--decimal", help="The decimal mark. Default: detect.")]
Dataset = Annotated[
    str | None, Option("--dataset", "--sheet", metavar="NAME", help="The array or sheet to read, if FILE has several.")
]
