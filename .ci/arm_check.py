"""The few searches that reach every use of the ARM instructions. Compiling under emulation is too slow for more."""

import warnings

import oracle
from samples import sample, with_strangers

import nearbound
from nearbound.runtime import instructions

warnings.simplefilter("error")
assert type(instructions.active()).__name__ == "NeonDot", instructions.active()
assert instructions._selects_sdot("arm64-apple-darwin", "apple-m1", "")
assert not instructions._selects_sdot("aarch64-linux-gnu", "cortex-a72", "+neon")
print("self-check passed", flush=True)

rows, queries = sample("embeddings", 700, 70, queries=40)
rows = rows.astype("float16")
for name in ("euclidean", "manhattan", "graph"):
    if name == "graph":
        index = nearbound.Index(rows, "euclidean", recall=0.9, method="graph")
        assert index._state.segments[0].whole.planner.choose(10, 0.9, len(queries)).name == "graph"
        assert oracle.Truth(queries, rows, "euclidean").recall(index.search(queries), 10) >= 0.88
    else:
        asked = with_strangers(queries, rows)
        oracle.Truth(asked, rows, name).check_nearest(nearbound.Index(rows, name, method="scan").search(asked), 10)
    print(name, "passed", flush=True)
