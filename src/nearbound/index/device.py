"""Chooses a GPU, and checks users' vectors for it without taking them off it. PyTorch is imported only on demand."""

import re
from importlib.util import find_spec
from typing import Any

import numpy as np

from nearbound.index.arrays import as_array, as_matrix
from nearbound.index.neighbors import Neighbors
from nearbound.index.vectors import LARGEST, SMALLEST, require_all_valid, require_valid, require_width
from nearbound.metrics.base import Geometry, Metric


def find_device(device: Any) -> Any:
    """The `torch.device` that a user named, or None for the CPU."""
    if device is None or str(device) == "cpu":
        return None
    if not re.fullmatch(r"cuda(:(0|[1-9][0-9]*))?", name := str(device)):
        raise ValueError(f"Unknown device {device!r}. Choose 'cpu', 'cuda', or one GPU such as 'cuda:1'.")
    if not (find_spec("torch") and find_spec("triton")):
        raise ImportError(
            f'device={name!r} needs PyTorch and Triton. Leave device out or, in a clone, run: pip install ".[gpu]"'
        )
    import torch

    if not (torch.version.cuda and torch.cuda.is_available()):
        cause = "finds none" if torch.version.cuda else "was built without CUDA"
        raise ValueError(
            f"device={name!r} needs an NVIDIA GPU, but PyTorch {torch.__version__} {cause}. "
            "Leave device out to search on the CPU."
        )
    number, count = int(name[5:] or torch.cuda.current_device()), torch.cuda.device_count()
    if number >= count:
        raise ValueError(f"There is no device {name!r}. The last GPU that PyTorch finds is 'cuda:{count - 1}'.")
    return torch.device("cuda", number)


def is_cuda(data: Any) -> bool:
    return getattr(data, "is_cuda", False) is True


def checked(data: Any, name: str, metric: Metric, threads: int, *, matrix: bool = False) -> Any:
    """Valid vectors: a CUDA tensor as it is, and anything else as a NumPy array. `matrix` refuses a lone vector."""
    convert = as_matrix if matrix else as_array
    if not is_cuda(data):
        array = convert(data, name)
        require_all_valid(np.atleast_2d(array), name, metric, threads)
        return array
    if str(data.layout) != "torch.strided":
        raise TypeError(f"{name} is a sparse tensor. Pass a dense one, as from .to_dense().")
    # A stand-in of no size meets the CPU's checks on shape and type, and only a bad row is ever copied to the host.
    convert(np.broadcast_to(np.complex64() if data.is_complex() else np.float32(), data.shape), name)
    if data.is_floating_point():
        rows = data.detach().reshape(-1, data.shape[-1])
        rows = rows.float() if rows.itemsize == 1 else rows  # PyTorch cannot reduce float8
        least, most = rows.aminmax(dim=1)
        peaks = most.maximum(-least).double()
        bad = ~(peaks <= LARGEST)
        if metric.geometry is Geometry.DIRECTIONS and rows.itemsize == 8:
            bad |= (peaks < SMALLEST) & (peaks > 0)
        if bad.any():
            row = int(bad.byte().argmax())
            require_valid(as_array(rows[row : row + 1], name), name, metric, row)
    return data


def nearest_on_gpu(scan: Any, queries: Any, k: int, threads: int, allowed: Any = None) -> tuple[Any, Any]:
    """Rows and distances from a `GpuScan` for unchecked queries: tensors for a CUDA tensor, else NumPy arrays."""
    given = checked(queries, "queries", scan.metric, threads)
    require_width(given, scan.matrix.shape[1])
    rows, distances = scan.nearest(given.reshape(-1, given.shape[-1]), k, allowed)
    if given.ndim == 1:
        rows, distances = rows[0], distances[0]
    if is_cuda(given):
        return rows.to(given.device), distances.to(given.device)
    return rows.cpu().numpy(), distances.cpu().numpy()


def search_on_gpu(queries: Any, vectors: Any, k: int, metric: Metric, device: Any, threads: int) -> Neighbors:
    from nearbound.methods.gpu.scan import GpuScan

    scan = GpuScan(checked(vectors, "vectors", metric, threads, matrix=True), metric, device)
    return Neighbors(*nearest_on_gpu(scan, queries, k, threads), metric)
