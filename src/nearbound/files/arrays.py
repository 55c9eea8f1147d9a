"""Readers for files that hold a bare array: NumPy, SciPy, .fvecs and its kin, and HDF5."""

import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from nearbound.files.source import Matrix, Source

VECS_TYPES = {".fvecs": "<f4", ".bvecs": "u1", ".ivecs": "<i4"}
_DATA_NAMES = ("train", "vectors", "embeddings", "data", "x")
_QUERY_NAMES = ("test", "queries")
_ID_NAMES = ("ids", "id", "words", "names")
_CHUNK_VALUES = 1 << 20


def read_npy(source: Source) -> Matrix:
    try:
        return Matrix(np.lib.format.open_memmap(str(source.path), mode="r"))
    except ValueError as error:
        raise ValueError(f"is not a whole .npy file of numbers ({error}).") from error


def read_npz(source: Source) -> Matrix:
    try:
        with source.path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            if {"format", "shape", "data"} <= set(archive):
                return _read_sparse(source)
            return _from_group(source, dict(archive))
    except (zipfile.BadZipFile, EOFError) as error:
        raise ValueError(f"is not a whole .npz file ({error}).") from error


def _read_sparse(source: Source) -> Matrix:
    from scipy import sparse

    if source.dataset:
        raise ValueError(f"holds one sparse matrix, and nothing named {source.dataset!r}.")
    try:
        with source.path.open("rb") as file:
            matrix = sparse.load_npz(file)
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)  # converting trusts the indices
        return Matrix(sparse.csr_array(matrix.reshape(1, -1) if matrix.ndim == 1 else matrix))
    except (KeyError, TypeError, ValueError, NotImplementedError) as error:
        raise ValueError(f"is not a sparse matrix as scipy.sparse.save_npz writes one ({error}).") from error


def read_hdf5(source: Source) -> Matrix:
    import h5py

    with h5py.File(source.path, "r") as file:
        names: list[str] = []
        file.visit(names.append)
        matrix = _from_group(source, {name: file[name] for name in names if isinstance(file[name], h5py.Dataset)})
        if "distance" in file.attrs and not source.queries:
            matrix.notes.append(f"it was made for the {file.attrs['distance']} distance; --metric sets the one used")
        return matrix


def _from_group(source: Source, arrays: Mapping[str, Any]) -> Matrix:
    matrices = [name for name, array in arrays.items() if array.ndim == 2]
    usual = _QUERY_NAMES if source.queries else _DATA_NAMES
    name = source.choose(matrices if matrices and not source.dataset else list(arrays), usual)
    matrix = Matrix(np.asarray(arrays[name]), notes=[f"reading the array {name}"] if len(arrays) > 1 else [])
    # Beside several matrices, a list of ids belongs to the data, even if the queries are as many.
    if len(matrices) == 1 or name in _DATA_NAMES:
        for label in _ID_NAMES:
            if label in arrays and arrays[label].shape == matrix.values.shape[:1]:
                ids = pa.array(np.asarray(arrays[label]).tolist())
                matrix.ids = ids.cast(pa.string()) if pa.types.is_binary(ids.type) else ids
                matrix.notes.append(f"ids from the array {label}")
                break
    return matrix


def map_vecs(source: Source) -> tuple[np.ndarray, np.ndarray]:
    """The values, and the length that each row states as an int32 before them."""
    dtype = np.dtype(VECS_TYPES[source.path.suffix.lower()])
    data = np.memmap(source.path, np.uint8, mode="r")
    row_bytes = 4 + int.from_bytes(data[:4].tobytes(), "little") * dtype.itemsize
    rows = data[: len(data) - len(data) % row_bytes].reshape(-1, row_bytes)
    values, lengths = rows[:, 4:].view(dtype), rows[:, :4].view("<i4")[:, 0]
    if len(data) % row_bytes:
        require_lengths(lengths, values.shape[1])  # the likelier cause
        raise ValueError(f"ends in the middle of row {len(rows)}: it is cut short, or not a {source.path.suffix} file.")
    return values, lengths


def require_lengths(lengths: np.ndarray, dim: int, first: int = 0) -> None:
    for row in np.flatnonzero(lengths != dim)[:1]:
        raise ValueError(f"row {first + row} (counting from 0) has {lengths[row]} values but the first has {dim}.")


def require_finite(values: np.ndarray, first: int = 0) -> None:
    step = max(1, _CHUNK_VALUES // max(values.shape[1], 1))
    for start in range(0, len(values) if values.dtype.kind == "f" else 0, step):
        if not (finite := np.isfinite(values[start : start + step])).all():
            row, column = np.argwhere(~finite)[0]
            raise ValueError(f"row {first + start + row} (counting from 0) holds {values[start + row, column]}.")


def read_vecs(source: Source) -> Matrix:
    values, lengths = map_vecs(source)
    require_lengths(lengths, values.shape[1])
    return Matrix(values)
