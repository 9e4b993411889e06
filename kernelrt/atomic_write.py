"""Atomic file writes: a file appears complete or not at all."""

import contextlib
import fcntl
import functools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

TEMPORARY_PATTERN = f".{'[0-9a-f]' * 16}.partial"


@contextlib.contextmanager
def open_atomic_writer(path: str | os.PathLike[str], is_private: bool = False) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` when the block ends without an error.

    The file keeps the permissions of the one that it replaces, or if `is_private` is accessible to its owner alone.
    As with `open`, a symbolic link is followed, and a pipe or a device is written to directly.
    """
    if (requested_path := Path(path)).exists() and not requested_path.is_file():
        with requested_path.open("wb") as file:
            yield file
        return
    target = Path(os.path.realpath(path))
    _remove_abandoned_files(target.parent)
    try:
        temporary, descriptor = _create_locked_file(target.parent, 0o600 if is_private else 0o666)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        if target.exists() and not is_private:
            shutil.copymode(target, temporary)
        # Closing a duplicate reports delayed write errors, while the original keeps the lock until the rename.
        with os.fdopen(os.dup(descriptor), "wb") as file:
            yield file
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
        os.close(descriptor)


def _create_locked_file(directory: Path, mode: int) -> tuple[Path, int]:
    """Return a new file's path and descriptor. Its lock shows other processes that the writer is alive."""
    while True:
        path = directory / f".{os.urandom(8).hex()}.partial"
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with contextlib.suppress(OSError):  # On a file system without locks, no process removes the file either.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if path.exists():
            return path, descriptor
        os.close(descriptor)  # Another process removed the file before it was locked.


@functools.lru_cache
def _remove_abandoned_files(directory: Path) -> None:
    """Remove the temporary files of killed writers. It is cached, so that n writes do not list a directory n times."""
    for path in directory.glob(TEMPORARY_PATTERN):
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
            finally:
                os.close(descriptor)
