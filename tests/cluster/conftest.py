import numpy as np
import pytest
import scipy.sparse

from nearbound.cluster import kmeans


@pytest.fixture
def through(monkeypatch):
    """Makes KMeans take one way for data of any size, and gives the data as that way needs it."""

    def choose(way, rows):
        monkeypatch.setattr(kmeans, "_CODES_PAY_ABOVE", np.inf if way == "plain" else 0)
        monkeypatch.setattr(kmeans, "_BANDS_PAY_ABOVE", 0 if way == "banded" else np.inf)
        return scipy.sparse.csr_array(rows) if way == "sparse" else rows

    return choose
