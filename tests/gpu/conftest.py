"""The kernels run on a GPU where there is one, and otherwise in Triton's interpreter, with CPU tensors."""

import os

import pytest


@pytest.fixture(scope="session")
def device():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
    pytest.importorskip("triton")
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def torch(device):
    import torch

    return torch


@pytest.fixture
def cuda(device, torch, monkeypatch):
    """Makes device="cuda" work without a GPU too."""
    if device.type == "cpu":
        for module in ("functions", "device"):
            monkeypatch.setattr(f"nearbound.index.{module}.find_device", lambda name: name and device)
        monkeypatch.setattr("nearbound.index.device.is_cuda", torch.is_tensor)


@pytest.fixture
def search(cuda):
    import nearbound

    return lambda *arguments: nearbound.search(*arguments, device="cuda")


@pytest.fixture
def build(device):
    from nearbound.methods.gpu.scan import GpuScan
    from nearbound.metrics import find_metric

    return lambda vectors, metric: GpuScan(vectors, find_metric(metric), device)


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
