"""Asking for a GPU fails clearly, and bad CUDA input gets the CPU's messages."""

import re

import numpy as np
import pytest

import nearbound

ROWS = np.ones((9, 3))


def with_value(value, dtype=np.float64):
    rows = ROWS.astype(dtype)
    rows[7], rows[8] = [0, value, 0], np.nan
    return rows


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "mps", 0])
def test_an_unknown_device(name):
    with pytest.raises(ValueError, match=r"Unknown device .* 'cuda:1'"):
        nearbound.search(ROWS, ROWS, device=name)


def test_the_cpu_can_be_named():
    assert nearbound.search(ROWS[0], ROWS, k=1, device="cpu").ids.tolist() == [0]


def test_without_the_extra(monkeypatch):
    monkeypatch.setattr("nearbound.index.device.find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r'pip install "\.\[gpu\]"'):
        nearbound.search(ROWS, ROWS, device="cuda")


def test_without_a_gpu(torch, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        nearbound.search(ROWS, ROWS, device="cuda")


def test_a_gpu_that_is_not_there(gpu):
    with pytest.raises(ValueError, match="no device 'cuda:99'"):
        nearbound.search(ROWS, ROWS, device="cuda:99")


def test_other_metrics_name_the_choices(search):
    with pytest.raises(ValueError, match=r"ts-ss .* cosine, angular, dot, euclidean, sqeuclidean"):
        search(ROWS, ROWS, 1, "ts-ss")


@pytest.mark.parametrize(
    ("queries", "vectors"),
    [
        (ROWS, with_value(np.nan, np.float32)),
        (with_value(-np.inf, np.float16), ROWS),
        (ROWS, with_value(1e61)),
        (ROWS, with_value(1e-61)),
        (ROWS[:, :2], ROWS),
        (ROWS, ROWS[0]),
        (ROWS[None], ROWS),
        (ROWS, ROWS[:, :0]),
        (ROWS, ROWS.astype(np.complex64)),
    ],
)
def test_bad_input_gets_the_cpus_message(search, torch, device, queries, vectors):
    with pytest.raises((TypeError, ValueError)) as expected:
        nearbound.search(queries, vectors)
    for convert in (np.asarray, lambda array: torch.tensor(array, device=device)):
        with pytest.raises(expected.type, match=re.escape(str(expected.value))):
            search(convert(queries), convert(vectors))
