"""A safetensors file of named arrays and a manifest, with checksums, opened by mapping it.

The safetensors package can neither align arrays for vector loads nor map them for NumPy, so the
container, which is a JSON header and the raw bytes, is written and read here. docs/file-format.md describes it.
"""

import json
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from xxhash import xxh3_64_hexdigest

from nearbound.files.errors import BadFile
from nearbound.files.regions import Region, bytes_of
from nearbound.files.replacing import write_through
from nearbound.runtime.threads import run_slices, thread_count

FORMAT, VERSION = "nearbound", 1
_ALIGNMENT, _CHUNK, LONGEST_HEADER = 64, 2**24, 10**8
_LARGE = 2**30  # a smaller block is soon read whole
_HEADER_ROOM = 2**16  # for a draft's settings and blocks, which take a third of it
_TYPES = {f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "ui" for size in (1, 2, 4, 8)}
_TYPES |= {"F16": np.dtype("<f2"), "F32": np.dtype("<f4"), "F64": np.dtype("<f8"), "BOOL": np.dtype(bool)}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}
_canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode


def _block_checksum(block: np.ndarray | Region) -> str:
    if isinstance(block, np.ndarray) and 0 < block.nbytes <= _CHUNK:
        return xxh3_64_hexdigest(xxh3_64_hexdigest(np.ascontiguousarray(block).data).encode())
    data = bytes_of(block) if isinstance(block, np.ndarray) else block.view((block.nbytes,), np.uint8)

    def digest(part: slice) -> str:
        return xxh3_64_hexdigest(
            (data[part] if isinstance(data, np.ndarray) else data.read(part.start, part.stop)).data
        )

    digests = run_slices(digest, block.nbytes, _CHUNK, min(thread_count(None), 4))
    return xxh3_64_hexdigest("".join(digests).encode())


def _header_checksum(header: dict) -> str:
    rest = {**header, "__metadata__": {**header["__metadata__"], "checksum": ""}}
    return xxh3_64_hexdigest(_canonical_json(rest).encode())


def _padded(arrays: Mapping[str, Any]) -> dict[str, Any]:
    blocks = {}
    for name, array in arrays.items():
        blocks[name] = array
        if array.nbytes % _ALIGNMENT:
            blocks[f"{name}.padding"] = np.zeros(-array.nbytes % _ALIGNMENT, np.uint8)
    return blocks


def _header(manifest: dict, blocks: Mapping[str, Any], least_size: int = 0) -> bytes:
    """All that comes before these blocks."""
    tensors, checksums, end = {}, {}, 0
    for name, array in blocks.items():
        tensors[name] = {"dtype": _NAMES[array.dtype], "shape": array.shape, "data_offsets": [end, end + array.nbytes]}
        checksums[name], end = _block_checksum(array), end + array.nbytes
    notes = {
        "format": FORMAT,
        "version": str(VERSION),
        "manifest": json.dumps(manifest),
        "blocks": json.dumps(checksums),
    }
    header = {"__metadata__": notes, **tensors}
    notes["checksum"] = _header_checksum(header)
    text = json.dumps(header, separators=(",", ":")).encode().ljust(least_size - 8)
    text += b" " * (-(len(text) + 8) % _ALIGNMENT)
    if len(text) > LONGEST_HEADER:
        raise ValueError(f"The notes and settings take {len(text):,} bytes, but a file holds {LONGEST_HEADER:,}.")
    return len(text).to_bytes(8, "little") + text


def write_container(file: BinaryIO, manifest: dict, arrays: dict[str, np.ndarray]) -> None:
    header = _header(manifest, blocks := _padded(arrays))
    write_through(file, [memoryview(header), *(bytes_of(array).data for array in blocks.values())])


class Draft:
    """A container whose large blocks are written in place, in pieces and in any order, before its header is known."""

    def __init__(self, file: BinaryIO, notes: dict) -> None:
        """The file must be empty, and open for reading too. `notes` stands for the manifest's part of unknown size."""
        self._file = file
        self._start = self._end = _aligned(_HEADER_ROOM + len(json.dumps(json.dumps(notes))))
        self._regions: list[Region] = []

    def reserve(self, shape: tuple[int, ...], dtype: Any) -> Region:
        """Room for one more block, which must not be empty."""
        self._regions.append(region := Region(self._file, shape, dtype, self._end))
        self._end = _aligned(self._end + region.nbytes)
        self._file.truncate(self._end)
        return region

    def widen_last(self, dtype: Any) -> Region:
        """The last block, in a type that is no smaller. Its bytes stay as they are."""
        old = self._regions.pop()
        self._end = old.offset
        return self.reserve(old.shape, dtype)

    def finish(self, manifest: dict, arrays: dict[str, np.ndarray]) -> None:
        """Each reserved block must be among the arrays, as its `mapped` view. The others are written now."""
        names = {array.ctypes.data: name for name, array in arrays.items() if array.nbytes}
        written = {names[region.mapped.ctypes.data]: region for region in self._regions}
        rest = _padded({name: array for name, array in arrays.items() if name not in written})
        header = _header(manifest, _padded(written) | rest, self._start)
        assert len(header) == self._start
        self._file.seek(self._end)
        write_through(self._file, [bytes_of(array).data for array in rest.values()])
        self._file.seek(0)
        self._file.write(header)
        self._file.flush()


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT


class Container:
    """The header is checked on opening. An array is checked when `verify` is first asked to."""

    path: Path | None = None

    def __init__(self, data: np.ndarray, name: str, mapping: Any = None) -> None:
        self.name = name
        header, start = self._read_header(data)
        notes = header.pop("__metadata__")
        self.manifest: dict = json.loads(notes["manifest"])
        self._unverified: dict[str, str] = json.loads(notes["blocks"])
        size = start + max((entry["data_offsets"][1] for entry in header.values()), default=0)
        if len(data) != size:
            state = "cut short" if len(data) < size else "damaged"
            raise BadFile(f"{name} is {state}: it should have {size:,} bytes, but has {len(data):,}.")
        self._data, self._mapping = data, mapping
        self.arrays: dict[str, np.ndarray] = {
            block: np.ndarray(entry["shape"], _TYPES[entry["dtype"]], data, start + entry["data_offsets"][0])
            for block, entry in header.items()
        }

    @classmethod
    def open(cls, path: Path) -> "Container":
        with open(path, "rb", buffering=0) as file:
            container = cls.map(file, str(path))
        container.path = path
        return container

    @classmethod
    def map(cls, file: BinaryIO, name: str) -> "Container":
        """The file, which must stand at its start, may then be closed."""
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.read(1) else b""
        return cls(np.frombuffer(mapped, np.uint8), name, mapped)

    def _read_header(self, data: np.ndarray) -> tuple[dict[str, Any], int]:
        opening = data[:64].tobytes()
        length = int.from_bytes(opening[:8], "little")
        if not opening:
            raise BadFile(f"{self.name} is empty.")
        if opening.startswith(b"version https://git-lfs"):
            raise BadFile(f"{self.name} is a Git LFS pointer, not the file itself. Run 'git lfs pull'.")
        if not is_container(opening):
            raise BadFile(f"{self.name} is not a nearbound file, or its first bytes are damaged or missing.")
        if length > min(len(data) - 8, LONGEST_HEADER):
            raise BadFile(f"{self.name} is cut short or damaged: its header runs past its end.")
        try:
            header = json.loads(data[8 : 8 + length].tobytes())
            version, intact = (
                int(header["__metadata__"]["version"]),
                header["__metadata__"]["checksum"] == _header_checksum(header),
            )
        except (ValueError, KeyError, TypeError):
            raise BadFile(self.damage("header")) from None
        if version > VERSION:
            raise BadFile(
                f"{self.name} has format version {version}, and this release reads up to {VERSION}. Upgrade nearbound."
            )
        if not intact:
            raise BadFile(self.damage("header"))
        return header, 8 + length

    def damage(self, part: str) -> str:
        return f"{self.name} is damaged: the checksum of its {part} does not match. Restore it or build it again."

    def expect_reads(self, block: str, scattered: bool) -> None:
        """The system reads far around each page that it lacks, which for a few rows would only push others out."""
        if (array := self.arrays[block]).nbytes >= _LARGE and hasattr(self._mapping, "madvise"):
            start = array.ctypes.data - self._data.ctypes.data
            advice = mmap.MADV_RANDOM if scattered else mmap.MADV_NORMAL
            self._mapping.madvise(advice, start - start % mmap.PAGESIZE, array.nbytes)

    def verify(self, blocks: Any = None) -> None:
        """Check the named arrays, or all."""
        for block in list(self._unverified if blocks is None else blocks):
            expected = self._unverified.get(block)
            self.expect_reads(block, scattered=False)
            if expected and _block_checksum(self.arrays[block]) != expected:
                raise BadFile(self.damage(f"block {block}"))
            self._unverified.pop(block, None)


def is_container(opening: bytes) -> bool:
    """Whether a file that begins with these 64 bytes is one of ours."""
    return opening[8:].startswith(b'{"__metadata__":{"format":"%s"' % FORMAT.encode())
