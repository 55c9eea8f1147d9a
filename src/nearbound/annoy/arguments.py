"""Takes arguments as Annoy's extension module does, with its types of error."""

import operator
import os
import struct
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np

from nearbound.annoy.lists import list_reader
from nearbound.files.ann import AnnFormat

_FLOAT32 = np.dtype(np.float32)


def as_int32(number: Any) -> int:
    number = operator.index(number)
    if not -(2**31) <= number < 2**31:
        raise OverflowError(f"{number} does not fit a signed 32-bit integer.")
    return number


def as_id(number: Any, count: int | None = None) -> int:
    """With a `count` of items, the id must be one of them."""
    number = as_int32(number)
    if number < 0:
        raise IndexError("Item index can not be negative")
    if count is not None and number >= count:
        raise IndexError("Item index larger than the largest item index")
    return number


def as_path(name: Any) -> str:
    path = os.fspath(name)
    if not isinstance(path, str):
        raise TypeError(f"fn must be a str or a Path, not {type(name).__name__}.")
    return path


def vector_packer(format: AnnFormat) -> Callable[[Any], bytes | bytearray]:
    """A function from a user's vector to its bytes in a node."""
    dim, shape, pack = format.dim, (format.dim,), struct.Struct(f"{format.dim}f").pack
    read, size, as_bits = list_reader(format), 4 * format.width, format.metric == "hamming"

    def floats(vector: Any) -> bytes:
        kind = type(vector)
        if kind is list or kind is tuple:
            try:
                return pack(*vector)  # several times faster than NumPy reads a list
            except (struct.error, OverflowError):
                pass
        elif isinstance(vector, np.ndarray) and vector.shape == shape:
            if vector.dtype is _FLOAT32:
                return vector.tobytes()
            if vector.dtype.kind in "fiub":
                return vector.astype(np.float32).tobytes()
        if len(vector) != dim:
            raise IndexError(f"Vector has wrong length (expected {dim}, got {len(vector)})")
        return array("f", [vector[place] for place in range(dim)]).tobytes()

    def packed(vector: Any) -> bytes | bytearray:
        if type(vector) is list and read(id(vector), data := bytearray(size), 0):
            return data
        if not as_bits:
            return floats(vector)
        ones = np.frombuffer(floats(vector), _FLOAT32) > 0.5
        return np.packbits(ones, bitorder="little").tobytes().ljust(size, b"\0")

    return packed
