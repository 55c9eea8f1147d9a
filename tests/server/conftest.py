from contextlib import ExitStack

import numpy as np
import pytest
from samples import embeddings
from serving import client_of

import nearbound


@pytest.fixture(scope="session")
def index():
    metadata = {"year": 2000 + np.arange(200) % 25, "lang": ["ko", "en", "ja", None] * 50}
    return nearbound.Index(embeddings(200, 8), "euclidean", [f"item-{n}" for n in range(200)], metadata)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "items.nearbound"


@pytest.fixture
def serve(path):
    """Saves an object at `path`, and returns a client of a server that serves it."""
    with ExitStack() as running:

        def serve(saved, **options):
            saved.save(path)
            return running.enter_context(client_of(path, **options))

        yield serve
