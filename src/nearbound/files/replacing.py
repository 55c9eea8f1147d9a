"""Replaces a file so that its path holds the whole old one or the whole new one, whatever happens."""

import contextlib
import ctypes
import errno
import io
import os
import stat
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

_DRAFT_START, _DRAFT_END = ".nearbound-", ".tmp"
_OPEN_FILES = "/proc/self/fd"
_PIECE = 2**20  # bytes
_WITHOUT_WAITING = 2  # SYNC_FILE_RANGE_WRITE
_ABANDONED_AFTER_SECONDS = 24 * 3600
_UNSUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL)


@contextlib.contextmanager
def replacing(path: Path, renaming: contextlib.AbstractContextManager | None = None) -> Iterator[BinaryIO]:
    """A new file that takes the path's place, durably, if the block ends well. Readers of the old one keep it.

    `renaming` surrounds only the moment at which it does.
    """
    target = Path(os.path.realpath(path))
    folder = target.parent
    draft = folder / f"{_DRAFT_START}{os.urandom(6).hex()}{_DRAFT_END}"
    try:
        mode = _permissions(target)
        _remove_abandoned_drafts(folder)
        with contextlib.ExitStack() as until_renamed:
            with (unnamed := _unnamed(folder)) or draft.open("x+b") as file:
                alias = f"{_OPEN_FILES}/{file.fileno()}" if unnamed else draft
                until_renamed.enter_context(_claim(alias))
                if mode is not None:
                    with contextlib.suppress(PermissionError):  # some file systems have no modes
                        os.chmod(alias, mode)
                yield file
                file.flush()
                sync(file.fileno())
                until_renamed.enter_context(renaming or contextlib.nullcontext())
                if unnamed:
                    os.link(alias, draft, src_dir_fd=file.fileno())  # given any descriptor, Python follows the alias
            os.replace(draft, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        if isinstance(error, OSError):
            raise OSError(error.errno, error.strerror or str(error), str(path)) from None
        raise
    with contextlib.suppress(OSError):  # Windows and some file systems cannot sync a folder
        opened = os.open(folder, os.O_RDONLY)
        try:
            sync(opened)
        finally:
            os.close(opened)


def sync(descriptor: int) -> None:
    """Wait until what was written would survive a loss of power."""
    os.fsync(descriptor)
    if sys.platform != "win32":
        import fcntl

        if flush := getattr(fcntl, "F_FULLFSYNC", None):  # on macOS, `fsync` only reaches the drive's cache
            try:
                fcntl.fcntl(descriptor, flush)
            except OSError as error:
                if error.errno not in _UNSUPPORTED:  # as on network file systems
                    raise


def require_not_among(path: Path, inputs: Iterable[Path]) -> None:
    if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
        raise ValueError(f"cannot write {path}: it is also an input. Choose another name.")


@cache
def _c_library() -> Any:
    return ctypes.CDLL(None)


def _hint(name: str, file: BinaryIO, *arguments: Any) -> None:
    """A call that only Linux has, and Python lacks. Any error is left for the writes and the sync to report."""
    if sys.platform == "linux" and not isinstance(file, io.BytesIO) and (call := getattr(_c_library(), name, None)):
        call(file.fileno(), *arguments)


def start_syncing(file: BinaryIO, start: int, size: int) -> None:
    """Let the disk take these bytes while other work goes on."""
    _hint("sync_file_range", file, ctypes.c_int64(start), ctypes.c_int64(size), _WITHOUT_WAITING)


def write_through(file: BinaryIO, parts: Sequence[memoryview]) -> None:
    """Write bytes that will be synced, so that the disk takes each piece while the next is being copied."""
    sent = end = file.tell()
    if (size := sum(map(len, parts))) > _PIECE:
        # Not `os.posix_fallocate`, which writes to every block where a file system cannot reserve them.
        _hint("fallocate", file, 0, ctypes.c_int64(end), ctypes.c_int64(size))
    for part in parts:
        for start in range(0, len(part), _PIECE):  # which also keeps Ctrl-C prompt
            end += file.write(part[start : start + _PIECE])
            if (whole := end & -_PIECE) > sent:
                start_syncing(file, sent, whole - sent)
                sent = whole


def _permissions(target: Path) -> int | None:
    try:
        mode = target.stat().st_mode
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(mode):  # renaming would put a file in the place of a pipe or device
        raise OSError(*((errno.EISDIR, "Is a folder") if stat.S_ISDIR(mode) else (errno.EINVAL, "Not a regular file")))
    return stat.S_IMODE(mode)


def _unnamed(folder: Path) -> BinaryIO | None:
    """A file that vanishes however the process ends, until it is given a name. Only Linux has them."""
    with contextlib.suppress(OSError):
        if sys.platform == "linux" and os.path.isdir(_OPEN_FILES):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "r+b")
    return None


@contextlib.contextmanager
def _claim(draft: Path | str) -> Iterator[bool]:
    """Lock a draft, and tell whether that worked. The system frees the lock however its holder ends."""
    with contextlib.ExitStack() as held:
        claimed = False
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                fcntl.flock(held.enter_context(open(draft, "r+b", buffering=0)), fcntl.LOCK_EX | fcntl.LOCK_NB)
                claimed = True
        yield claimed


def _remove_abandoned_drafts(folder: Path) -> None:
    """A process that is killed while writing cannot remove its own, and a few of them can fill a disk."""
    names = []
    with contextlib.suppress(OSError):  # one may be allowed to write in a folder but not to list it
        names = os.listdir(folder)
    for draft in [folder / name for name in names if name.startswith(_DRAFT_START) and name.endswith(_DRAFT_END)]:
        with contextlib.suppress(OSError):
            facts = draft.stat()
            # An empty one may be new, with its writer about to claim it.
            with _claim(draft) if facts.st_size else contextlib.nullcontext(False) as abandoned:
                if abandoned or time.time() - facts.st_mtime > _ABANDONED_AFTER_SECONDS:
                    draft.unlink()
