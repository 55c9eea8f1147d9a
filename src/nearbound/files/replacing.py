"""Replaces a file so that its path holds the whole old one or the whole new one, whatever happens."""

import contextlib
import errno
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_DRAFTS = ".nearbound-*.tmp"
_OPEN_FILES = Path("/proc/self/fd")
_ABANDONED_AFTER_SECONDS = 24 * 3600


@contextlib.contextmanager
def replacing(path: Path, renaming: contextlib.AbstractContextManager | None = None) -> Iterator[BinaryIO]:
    """A new file that takes the path's place, durably, if the block ends well. Readers of the old one keep it.

    `renaming` surrounds only the moment at which it does.
    """
    target = Path(os.path.realpath(path))
    draft = target.parent / _DRAFTS.replace("*", os.urandom(6).hex())
    try:
        if target.exists() and not target.is_file():  # renaming would put a file in the place of a pipe or device
            raise OSError(*((errno.EISDIR, "Is a folder") if target.is_dir() else (errno.EINVAL, "Not a regular file")))
        _remove_abandoned_drafts(target.parent)
        with contextlib.ExitStack() as until_renamed:
            with _unnamed(target.parent) or draft.open("x+b") as file:
                alias = draft if draft.exists() else _OPEN_FILES / str(file.fileno())
                until_renamed.enter_context(_claim(alias))
                with contextlib.suppress(FileNotFoundError, PermissionError):  # some file systems have no modes
                    shutil.copymode(target, alias)
                yield file
                file.flush()
                os.fsync(file.fileno())
                until_renamed.enter_context(renaming or contextlib.nullcontext())
                if alias != draft:
                    os.link(alias, draft, src_dir_fd=file.fileno())  # given any descriptor, Python follows the alias
            draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    with contextlib.suppress(OSError):  # Windows and some file systems cannot sync a folder
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _unnamed(folder: Path) -> BinaryIO | None:
    """A file that vanishes however the process ends, until it is given a name. Only Linux has them."""
    with contextlib.suppress(OSError):
        if sys.platform == "linux" and _OPEN_FILES.is_dir():
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "r+b")
    return None


@contextlib.contextmanager
def _claim(draft: Path) -> Iterator[bool]:
    """Lock a draft, and tell whether that worked. The system frees the lock however its holder ends."""
    with contextlib.ExitStack() as held:
        claimed = False
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                fcntl.flock(held.enter_context(draft.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                claimed = True
        yield claimed


def _remove_abandoned_drafts(folder: Path) -> None:
    """A process that is killed while writing cannot remove its own, and a few of them can fill a disk."""
    for draft in folder.glob(_DRAFTS):
        with contextlib.suppress(OSError):
            facts = draft.stat()
            # An empty one may be new, with its writer about to claim it.
            with _claim(draft) if facts.st_size else contextlib.nullcontext(False) as abandoned:
                if abandoned or time.time() - facts.st_mtime > _ABANDONED_AFTER_SECONDS:
                    draft.unlink()
