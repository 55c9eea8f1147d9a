import numpy as np
import pytest


@pytest.fixture(scope="session")
def sentences():
    """Words of very unequal frequency, in three scripts, with one blank text and one copy."""
    random = np.random.default_rng(0)
    words = [*(f"w{n}" for n in range(150)), "급식을", "학교", "猫が好き", "Café"]
    shares = 1 / random.permutation(np.arange(2, len(words) + 2))
    texts = [" ".join(random.choice(words, random.integers(1, 25), p=shares / shares.sum())) for _ in range(120)]
    return [*texts, "", texts[5], "alone"]
