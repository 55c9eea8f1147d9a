"""Reruns the purity table of the TS-SS paper (Heidarian and Dinneen, 2016), and prints ours beside it."""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from sklearn.preprocessing import normalize

import nearbound
from nearbound.cluster import nmi, purity
from nearbound.text.terms.weights import term_matrix

METRICS = ("cosine", "euclidean", "ts-ss")
PAPER = {
    "20newsgroups": (0.46, 0.47, 0.86),
    "7sectors": (0.63, 0.69, 0.75),
    "webkb": (0.83, 0.74, 0.85),
    "classic4": (0.92, 0.80, 0.95),
}
HEADER = ("corpus", "metric", "rows", "paper", "purity", "range", "unweighted", "NMI", "largest cluster")


def with_plain_means(rows, k, seed):
    """TS-SS with each centre at its members' mean, as in Euclidean k-means. This collapses."""
    centres = rows[np.random.default_rng(seed).choice(rows.shape[0], k, replace=False)].toarray()
    for _ in range(8):
        labels = nearbound.search(rows, centres, 1, "ts-ss").ids[:, 0]
        for cluster in np.unique(labels):
            centres[cluster] = rows[labels == cluster].mean(axis=0)
    return labels


def report(names, classes, runs):
    purities = [purity(classes, labels) for labels in runs]
    cells = (
        *names,
        f"{np.mean(purities):.2f}",
        f"{min(purities):.2f}-{max(purities):.2f}",
        f"{np.mean([purity(classes, labels, weighted=False) for labels in runs]):.2f}",
        f"{np.mean([nmi(classes, labels) for labels in runs]):.2f}",
        f"{np.mean([np.bincount(labels).max() / len(labels) for labels in runs]):.0%}",
    )
    print("|", " | ".join(cells), "|", flush=True)


def study(path, seeds):
    table = pq.read_table(path, columns=["label", "text"])
    classes = np.unique(table["label"].to_numpy(), return_inverse=True)[1]
    (full, terms), k = term_matrix(table["text"], metric="euclidean"), int(classes.max()) + 1
    full = full[:, np.flatnonzero((np.bincount(full.indices) > 1) & [term not in ENGLISH_STOP_WORDS for term in terms])]
    scalings = {"unit": normalize(full), "full": full}
    for metric, published in zip(METRICS, PAPER[path.stem], strict=True):
        for scaling in ["unit"] if metric == "cosine" else scalings:  # cosine does not see length
            with warnings.catch_warnings(record=True, action="always") as caught:
                runs = [nearbound.KMeans(k, metric, random_state=seed).fit_predict(scalings[scaling]) for seed in seeds]
            guarded = sum("mean norm" in str(warning.message) for warning in caught)
            name = f"{metric}, one norm in {guarded} of {len(runs)}" if guarded else metric
            report((path.stem, name, scaling, f"{published:.2f}"), classes, runs)
    runs = [with_plain_means(scalings["unit"], k, seed) for seed in seeds]
    report((path.stem, "ts-ss, plain means", "unit", ""), classes, runs)


if __name__ == "__main__":
    files = ", ".join(f"{name}.parquet" for name in PAPER)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help=f"holds any of {files}, with the columns label and text")
    parser.add_argument("--seeds", type=int, default=5, help="runs to average (default: 5)")
    options = parser.parse_args()
    if not (paths := [path for name in PAPER if (path := options.folder / f"{name}.parquet").exists()]):
        parser.error(f"{options.folder} has none of {files}")
    print("|", " | ".join(HEADER), "|\n" + "|---" * len(HEADER) + "|")
    for path in paths:
        study(path, range(max(1, options.seeds)))
