"""Every public path beside its best peer, on generated inputs that nothing was tuned on."""

from collections.abc import Iterator

from ...results import Figure, Row
from . import interfaces, library, sweeps
from .harness import Job, at_three_sizes

_SET = ("generated",)


def _sized(title: str, introduction: str, jobs: dict[str, Job]) -> Row:
    def run(_: str) -> Iterator[Figure]:
        return at_three_sizes(jobs)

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
    "upkeep": _sized("Changes and files", "Only our `save` waits until the file is on the disk.", library.CHANGES),
    "tasks": _sized(
        "Clusters, reducers, documents and recommendations",
        "A text has 15 words, and a log has ten interactions for each row.",
        library.TASKS,
    ),
    "front-ends": _sized(
        "The drop-in and the adapters",
        "Annoy has 10 trees. scikit-learn's calls include `fit`. LangChain's store is filled and searched five times.",
        interfaces.ADAPTERS,
    ),
    "http": Row("HTTP", interfaces.served, _SET),
    "commands": Row("Commands", interfaces.commands, _SET),
    "dimensions": Row("Dimensions", sweeps.dimensions, _SET),
    "k": Row("Neighbours", sweeps.neighbours, _SET),
    "batches": Row("Batches", sweeps.batches, _SET),
    "types": Row("Input types", sweeps.types, _SET),
    "metrics": Row("Metrics", sweeps.metrics, _SET),
    "matrices": Row("Distance matrices", sweeps.matrices, _SET),
}
