"""What a build may take of memory and disk, and the sizes that follow."""

import errno
import re
import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from nearbound.files.regions import Region

DEFAULT_MEMORY = "2GB"
FEWEST_SAMPLED = 4096  # rows
_PROGRAM = 480 * 10**6  # Python, the libraries, the compiler, and steps whose size is fixed
_LEAST_WORKING = 120 * 10**6
_MOST_AT_ONCE = 2**19  # rows; larger pieces are no faster
_BATCH_BYTES = 2**25
_SIZE = re.compile(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def memory_size(given: Any) -> int:
    """Bytes, from a number of them or from text such as "2GB" or "1.5 GiB"."""
    if not (match := _SIZE.fullmatch(str(given))):
        raise ValueError(f"memory must be a size such as 2GB or 800MiB, or a number of bytes, not {given!r}.")
    size = int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index((match[2] or " ").lower()))
    if size < _PROGRAM + _LEAST_WORKING:
        raise ValueError(f"memory must be at least {spelled(_PROGRAM + _LEAST_WORKING)}, not {spelled(size)}.")
    return size


def spelled(size: float) -> str:
    unit, name = next(pair for pair in ((1e9, "GB"), (1e6, "MB"), (1, "bytes")) if size >= pair[0] or pair[0] == 1)
    return f"{size / unit:,.{1 if unit == 1e9 else 0}f} {name}"


@dataclass(frozen=True)
class Budget:
    memory: int
    folder: Path  # where the index and all temporary files go

    @property
    def working(self) -> int:
        return self.memory - _PROGRAM

    def rows(self, share: float, row_bytes: float, most: int = _MOST_AT_ONCE) -> int:
        """How many rows fit in a share of the memory."""
        return max(1, min(most, int(share * self.working / row_bytes)))

    def batch_size(self, row_bytes: int) -> int:
        """Decoding and checking a batch takes several times its size."""
        return self.rows(0.08, row_bytes + 100, _BATCH_BYTES // row_bytes)

    def holds(self, count: int, dim: int, row_bytes: int) -> bool:
        """Whether an ordinary build fits, with its graph."""
        return count * (2 * row_bytes + 6 * dim + 1500) <= self.working

    def require_memory(self, needed: int, reason: str) -> None:
        if needed > self.working:
            enough = spelled((needed + _PROGRAM) * 1.05)
            raise ValueError(f"{reason} needs {enough} of memory, but {spelled(self.memory)} is allowed.")

    def require_disk(self, needed: float) -> None:
        if needed > (free := shutil.disk_usage(self.folder).free):
            problem = f"The build needs about {spelled(needed)} of disk, but only {spelled(free)} is free there"
            raise OSError(errno.ENOSPC, problem, str(self.folder))


class Scratch(ExitStack):
    """Temporary files without names, which the system removes however the process ends."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder

    def file(self) -> BinaryIO:
        return self.enter_context(tempfile.TemporaryFile(dir=self._folder))

    def region(self, count: int, dtype: Any) -> Region:
        return Region(self.file(), (count,), dtype)
