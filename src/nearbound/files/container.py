"""A safetensors file of named arrays and a manifest, with checksums, opened by mapping it.

The safetensors package can neither align arrays for vector loads nor map them for NumPy, so the
container, which is a JSON header and the raw bytes, is written and read here. docs/file-format.md describes it.
"""

import json
import mmap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from xxhash import xxh3_64_hexdigest

from nearbound.files.errors import BadFile
from nearbound.files.regions import Region, bytes_of
from nearbound.runtime.threads import run_slices, thread_count

FORMAT, VERSION = "nearbound", 1
_ALIGNMENT, _CHUNK, LONGEST_HEADER = 64, 2**24, 10**8
_LARGE = 2**30  # a smaller block is soon read whole
_HEADER_ROOM = 2**16  # for a draft's settings and blocks, which take a third of it
_TYPES = {f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "ui" for size in (1, 2, 4, 8)}
_TYPES |= {"F16": np.dtype("<f2"), "F32": np.dtype("<f4"), "F64": np.dtype("<f8"), "BOOL": np.dtype(bool)}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}


def _checksum(size: int, piece: Callable[[slice], np.ndarray]) -> str:
    digests = run_slices(lambda part: xxh3_64_hexdigest(piece(part).data), size, _CHUNK, min(thread_count(None), 4))
    return xxh3_64_hexdigest("".join(digests).encode())


def _block_checksum(block: np.ndarray | Region) -> str:
    if isinstance(block, np.ndarray):
        return _checksum(block.nbytes, bytes_of(block).__getitem__)
    data = block.view((block.nbytes,), np.uint8)
    return _checksum(block.nbytes, lambda part: data.read(part.start, part.stop))


def _header_checksum(header: dict) -> str:
    rest = {**header, "__metadata__": {**header["__metadata__"], "checksum": ""}}
    return xxh3_64_hexdigest(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode())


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


def _write_array(file: BinaryIO, array: np.ndarray) -> None:
    data = bytes_of(array)
    for start in range(0, len(data), _CHUNK):  # in pieces, so that Ctrl-C is prompt
        file.write(data[start : start + _CHUNK].data)


def write_container(file: BinaryIO, manifest: dict, arrays: dict[str, np.ndarray]) -> None:
    file.write(_header(manifest, blocks := _padded(arrays)))
    for array in blocks.values():
        _write_array(file, array)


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
        for array in rest.values():
            _write_array(self._file, array)
        self._file.seek(0)
        self._file.write(header)
        self._file.flush()


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT


class Container:
    """The header is checked on opening. An array is checked when `verify` is first asked to."""

    folder: Path | None = None  # where its file lies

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
        self._pages: tuple[Any, int] = None, data.ctypes.data  # the mapping, if there is one, and its address
        self.arrays: dict[str, np.ndarray] = {
            block: data[start:][slice(*entry["data_offsets"])].view(_TYPES[entry["dtype"]]).reshape(entry["shape"])
            for block, entry in header.items()
        }

    @classmethod
    def open(cls, path: Path) -> "Container":
        with path.open("rb") as file:
            container = cls.map(file, str(path))
        container.folder = path.resolve().parent
        return container

    @classmethod
    def map(cls, file: BinaryIO, name: str) -> "Container":
        """The file, which must stand at its start, may then be closed."""
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.read(1) else b""
        container = cls(np.frombuffer(mapped, np.uint8), name)
        container._pages = mapped, container._pages[1]
        return container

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

    def expect_reads(self, block: str, scattered: bool) -> None:
        """The system reads far around each page that it lacks, which for a few rows would only push others out."""
        (mapped, base), array = self._pages, self.arrays[block]
        if hasattr(mapped, "madvise") and array.nbytes >= _LARGE:
            start = array.ctypes.data - base
            advice = mmap.MADV_RANDOM if scattered else mmap.MADV_NORMAL
            mapped.madvise(advice, start - start % mmap.PAGESIZE, array.nbytes)

    def verify(self, blocks: Any = None) -> None:
        """Check the named arrays, or all."""
        for block in list(self._unverified if blocks is None else blocks):
            expected = self._unverified.get(block)
            self.expect_reads(block, scattered=False)
            if expected and _block_checksum(self.arrays[block]) != expected:
                raise self.damaged(f"block {block}")
            self._unverified.pop(block, None)


def is_container(opening: bytes) -> bool:
    """Whether a file that begins with these 64 bytes is one of ours."""
    return opening[8:].startswith(b'{"__metadata__":{"format":"%s"' % FORMAT.encode())
