"""nearbound beside its peers. `python -m benchmarks --help` runs it, and docs/benchmarks.md gives the method."""
