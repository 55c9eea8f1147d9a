import pytest

from nearbound.streaming import budget


@pytest.fixture
def tiny_memory(monkeypatch):
    """Make the memory given all working memory, so that a few megabytes cut a small input into many pieces."""
    monkeypatch.setattr(budget, "_PROGRAM", 0)
    monkeypatch.setattr(budget, "_LEAST_WORKING", 0)
