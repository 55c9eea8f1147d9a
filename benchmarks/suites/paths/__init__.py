"""Every public path beside its best peer, on generated inputs that nothing was tuned on."""

from collections.abc import Callable, Iterator

from ...results import Figure, Row
from . import commands, estimators, front_ends, library, services, sweeps, tasks
from .harness import Job, at_three_sizes, best_of, mean_of

_SET = ("generated",)


def _sized(title: str, introduction: str, jobs: dict[str, Job], measure: Callable = best_of) -> Row:
    def run(_: str) -> Iterator[Figure]:
        return at_three_sizes(jobs, measure)

    run.__doc__ = introduction
    return Row(title, run, _SET)


ROWS = {
    "functions": _sized(
        "Functions", "The tiny `distance` is of two single vectors. `pairwise` takes 100 queries.", library.FUNCTIONS
    ),
    "searches": _sized(
        "Searches of an index",
        "A filter matches half of the rows, and a radius holds about ten. For `duplicates` the peer only lists pairs, "
        "and for `measure_recall` it only finds the truth.",
        library.SEARCHES,
    ),
    "upkeep": _sized(
        "Changes and files",
        "These are means, since changes share their work. Our `save` waits until the file is on the disk, and Faiss's "
        "only where it says so.",
        library.CHANGES,
        mean_of,
    ),
    "clusters": _sized(
        "Clusters",
        "Ten clusters and at most 20 rounds. Ours start from k-means++, and the peers from random rows, their quickest "
        "way. Sparse rows are the TF-IDF of texts of 15 words.",
        estimators.CLUSTERS,
    ),
    "reducers": _sized(
        "Reducers",
        "A reducer's own line is `fit_transform`. For `transform` it was fitted on 300 rows at most. The hashes take "
        "lists of 15 words, and NMF and LDA their TF-IDF rows.",
        estimators.REDUCERS,
    ),
    "documents": _sized(
        "Documents",
        "A text has 15 words. `bm25s` gets its queries split already, and its files do not hold the texts. Only our "
        "`save` waits until the file is on the disk.",
        tasks.DOCUMENTS,
    ),
    "recommendations": _sized(
        "Recommendations",
        "A log has ten interactions for each row of the size. There are 32 factors, and 5 passes of ALS or one of "
        "Item2Vec. The peers get their matrix or sentences ready made, except in `fit` of ALS.",
        tasks.RECOMMENDATIONS,
    ),
    "front-ends": _sized(
        "The drop-in and the adapters",
        "Annoy has 10 trees. scikit-learn's calls include `fit`. LangChain's peer is its `InMemoryVectorStore`.",
        front_ends.JOBS,
    ),
    "http": Row("HTTP", services.served, _SET),
    "ray": Row("Shards on Ray", services.sharded, _SET),
    "gpu": Row("On a GPU", services.on_a_gpu, _SET),
    "commands": Row("Commands", commands.commands, _SET),
    "dimensions": Row("Dimensions", sweeps.dimensions, _SET),
    "k": Row("Neighbours", sweeps.neighbours, _SET),
    "batches": Row("Batches", sweeps.batches, _SET),
    "types": Row("Input types", sweeps.types, _SET),
    "metrics": Row("Metrics", sweeps.metrics, _SET),
    "matrices": Row("Distance matrices", sweeps.matrices, _SET),
}
