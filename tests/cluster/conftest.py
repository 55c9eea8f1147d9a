import numpy as np
import pytest
import scipy.sparse

from nearbound.cluster import floats, kmeans
from nearbound.cluster import rows as dense


@pytest.fixture
def through(monkeypatch):
    """Makes KMeans take one way for data of any size, and gives the data as that way needs it."""

    def choose(way, rows):
        monkeypatch.setattr(dense, "_CODES_PAY_ABOVE", np.inf if way in ("plain", "floats") else 0)
        monkeypatch.setattr(floats, "_FLOATS_PAY_ABOVE", 0 if way == "floats" else np.inf)
        monkeypatch.setattr(kmeans, "_BANDS_PAY_ABOVE", 0 if way == "banded" else np.inf)
        return scipy.sparse.csr_array(rows) if way == "sparse" else rows

    return choose
