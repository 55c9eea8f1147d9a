"""Makes the files in this folder, which every later release must open. Once released, they are never made again."""

import json
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np

import nearbound

# name: rows, dimensions, and settings
CASES = {
    "plain": (60, 8, {"metric": "minkowski", "p": 3}),
    "bits": (60, 70, {"metric": "jaccard"}),
    "grid": (300, 8, {"metric": "manhattan", "method": "scan"}),
    "areas": (300, 8, {"metric": "ts-ss", "method": "scan"}),
    "scan": (8192, 8, {"metric": "euclidean"}),
    "levels": (600, 48, {"metric": "euclidean"}),
    "partitions": (800, 16, {"metric": "cosine", "method": "partitions", "recall": 0.9}),
    "graph": (600, 16, {"metric": "euclidean", "method": "graph", "recall": 0.9}),
    "heads": (300, 32, {"metric": "euclidean", "method": "graph", "recall": 0.9}),
    "walls": (8192, 8, {"metric": "euclidean", "method": "scan"}),
    "forest": (600, 16, {"metric": "cosine", "method": "forest", "recall": 0.9, "trees": 4}),
}


def with_levels(frame, values, *_):
    """Levels pay only on more rows than a small file holds, so here they are imposed."""
    return frame.with_levels([0, 16, 32, 48], np.linalg.svd(values.array.astype(float))[2].T)


IMPOSED = {"levels": ("choose_levels", with_levels), "walls": ("_CACHED_BYTES", 0)}


def make(name: str, folder: Path) -> dict:
    """Save one index, and return what it must answer."""
    (count, dim, settings), random = CASES[name], np.random.default_rng(0)
    rows = (random.normal(size=(count + 45, dim)) * 30).clip(-127, 127).astype(np.int8)
    rows = rows > 0 if name == "bits" else rows
    if name == "heads":  # a few axes hold most of each row, so the graph keeps them in floats
        rows[:, 4:] //= 12
    if name == "walls":  # which need rows near a surface of few dimensions
        rows[:, 3:] //= 40
    ids = {"plain": [f"{n:03}색" for n in range(count + 40)], "partitions": random.permutation(count + 40)}.get(name)
    index = nearbound.Index(**settings)
    for part in (slice(count), slice(count, count + 40)):
        thirds = (np.arange(count + 40)[part] % 3).astype(np.int8)
        with (
            patch(f"nearbound.methods.scan.{IMPOSED[name][0]}", IMPOSED[name][1]) if name in IMPOSED else nullcontext()
        ):
            index.add(rows[part], None if ids is None else ids[part], {"third": thirds})
    if name == "partitions":
        index.calibrate(rows[::4] + 0.5)
    index.notes["name"] = name
    index.save(folder / f"{name}.nearbound")
    found = index.search(rows[-5:], 3, where={"third": [0, 1]}, recall=1.0)
    return {"queries": rows[-5:].tolist(), "ids": found.ids.tolist(), "distances": found.distances.tolist()}


if __name__ == "__main__":
    here = Path(__file__).parent
    answers = json.loads((here / "answers.json").read_text())
    answers |= {name: make(name, here) for name in CASES if name not in answers}
    (here / "answers.json").write_text(json.dumps(answers) + "\n")
