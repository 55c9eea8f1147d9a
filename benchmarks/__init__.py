"""nearbound beside its peers. `python -m benchmarks --help` runs it, and docs/benchmarks.md gives the method."""

import os
from pathlib import Path

# Outside corpora, whose licences keep them out of the project.
CORPORA = Path(os.environ.get("NEARBOUND_CORPORA") or Path(__file__).parents[2] / "shared" / "corpora")
