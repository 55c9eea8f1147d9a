"""A safetensors file of named arrays and a manifest, with checksums, opened by mapping it.

The safetensors package can neither align arrays for vector loads nor map them for NumPy, so the
container, which is a JSON header and the raw bytes, is written and read here. docs/file-format.md describes it.
"""

import json
import mmap
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from xxhash import xxh3_64_hexdigest

from nearbound.files.errors import BadFile
from nearbound.runtime.threads import run_slices, thread_count

FORMAT, VERSION = "nearbound", 1
_ALIGNMENT, _CHUNK, _LONGEST_HEADER = 64, 2**24, 10**8
_TYPES = {f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "ui" for size in (1, 2, 4, 8)}
_TYPES |= {"F16": np.dtype("<f2"), "F32": np.dtype("<f4"), "F64": np.dtype("<f8"), "BOOL": np.dtype(bool)}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _checksum(data: np.ndarray) -> str:
    digests = run_slices(lambda part: xxh3_64_hexdigest(data[part].data), len(data), _CHUNK, thread_count(None))
    return xxh3_64_hexdigest("".join(digests).encode())


def _header_checksum(header: dict) -> str:
    rest = {**header, "__metadata__": {**header["__metadata__"], "checksum": ""}}
    return xxh3_64_hexdigest(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode())


def write_container(file: BinaryIO, manifest: dict, arrays: dict[str, np.ndarray]) -> None:
    blocks, tensors, end = {}, {}, 0
    for name, array in arrays.items():
        blocks[name] = array
        if array.nbytes % _ALIGNMENT:
            blocks[f"{name}.padding"] = np.zeros(-array.nbytes % _ALIGNMENT, np.uint8)
    for name, array in blocks.items():
        tensors[name] = {"dtype": _NAMES[array.dtype], "shape": array.shape, "data_offsets": [end, end + array.nbytes]}
        end += array.nbytes
    checksums = {name: _checksum(_bytes_of(array)) for name, array in blocks.items()}
    notes = {
        "format": FORMAT,
        "version": str(VERSION),
        "manifest": json.dumps(manifest),
        "blocks": json.dumps(checksums),
    }
    header = {"__metadata__": notes, **tensors}
    notes["checksum"] = _header_checksum(header)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % _ALIGNMENT)
    if len(text) > _LONGEST_HEADER:
        raise ValueError(f"The notes and settings take {len(text):,} bytes, but a file holds {_LONGEST_HEADER:,}.")
    file.write(len(text).to_bytes(8, "little") + text)
    for array in blocks.values():
        data = _bytes_of(array)
        for start in range(0, len(data), _CHUNK):  # in pieces, so that Ctrl-C is prompt
            file.write(data[start : start + _CHUNK].data)


class Container:
    """The header is checked on opening. An array is checked when `verify` is first asked to."""

    def __init__(self, data: np.ndarray, name: str) -> None:
        self.name = name
        header, start = self._read_header(data)
        notes = header.pop("__metadata__")
        self.manifest: dict = json.loads(notes["manifest"])
        self._unverified: dict[str, str] = json.loads(notes["blocks"])
        size = start + max((entry["data_offsets"][1] for entry in header.values()), default=0)
        if len(data) != size:
            state = "cut short" if len(data) < size else "damaged"
            raise BadFile(f"{name} is {state}: it should have {size:,} bytes, but has {len(data):,}.")
        self.arrays: dict[str, np.ndarray] = {
            block: data[start:][slice(*entry["data_offsets"])].view(_TYPES[entry["dtype"]]).reshape(entry["shape"])
            for block, entry in header.items()
        }

    @classmethod
    def open(cls, path: Path) -> "Container":
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.read(1) else b""
        return cls(np.frombuffer(mapped, np.uint8), str(path))

    def _read_header(self, data: np.ndarray) -> tuple[dict[str, Any], int]:
        opening = data[:64].tobytes()
        length = int.from_bytes(opening[:8], "little")
        if not opening:
            raise BadFile(f"{self.name} is empty.")
        if opening.startswith(b"version https://git-lfs"):
            raise BadFile(f"{self.name} is a Git LFS pointer, not the file itself. Run 'git lfs pull'.")
        if not is_container(opening):
            raise BadFile(f"{self.name} is not a nearbound file, or its first bytes are damaged or missing.")
        if length > min(len(data) - 8, _LONGEST_HEADER):
            raise BadFile(f"{self.name} is cut short or damaged: its header runs past its end.")
        try:
            header = json.loads(data[8 : 8 + length].tobytes())
            version, intact = (
                int(header["__metadata__"]["version"]),
                header["__metadata__"]["checksum"] == _header_checksum(header),
            )
        except (ValueError, KeyError, TypeError):
            raise self.damaged("header") from None
        if version > VERSION:
            raise BadFile(
                f"{self.name} has format version {version}, and this release reads up to {VERSION}. Upgrade nearbound."
            )
        if not intact:
            raise self.damaged("header")
        return header, 8 + length

    def damaged(self, part: str) -> BadFile:
        return BadFile(
            f"{self.name} is damaged: the checksum of its {part} does not match. Restore it or build it again."
        )

    def verify(self, blocks: Any = None) -> None:
        """Check the named arrays, or all."""
        for block in list(self._unverified if blocks is None else blocks):
            expected = self._unverified.get(block)
            if expected and _checksum(_bytes_of(self.arrays[block])) != expected:
                raise self.damaged(f"block {block}")
            self._unverified.pop(block, None)


def is_container(opening: bytes) -> bool:
    """Whether a file that begins with these 64 bytes is one of ours."""
    return opening[8:].startswith(b'{"__metadata__":{"format":"%s"' % FORMAT.encode())
