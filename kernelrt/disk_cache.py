"""The disk cache of object code and plans. A failure to read or write it only causes recompilation."""

import contextlib
import functools
import hashlib
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any

import platformdirs

from kernelrt.atomic_write import open_atomic_writer
from kernelrt.limits import MAX_KERNEL_CACHE_BYTES

EVICTION_INTERVAL_BYTES = 4 << 20
"""Listing a full cache takes as long as compiling about ten kernels, and this many bytes is a thousand kernels."""

ENTRY_NAME_PATTERN = re.compile(r"[0-9a-f]{64}")
"""Only files with such names are evicted, because the cache directory may also contain the user's files."""

DIGEST_BYTES = hashlib.sha256().digest_size


def get_cache_directory(base_directory: str | os.PathLike[str] | None = None) -> Path:
    return (
        Path(base_directory or os.environ.get("KERNELRT_CACHE_DIR") or platformdirs.user_cache_dir("kernelrt"))
        / "kernels"
    )


@functools.cache
def compute_library_digest() -> str:
    """Hash kernelrt's source, so that no entry outlives a change to it."""
    sources = sorted(Path(__file__).parent.rglob("*.py"), key=str)
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


@contextlib.contextmanager
def open_trusted(path: Path) -> Iterator[BufferedReader]:
    """Open `path` for reading. The cache holds code, so raise PermissionError if another user could have written it."""
    _check_trusted(path.parent.stat(), path.parent)  # Check first, because opening a FIFO would block.
    with path.open("rb") as file:
        _check_trusted(os.fstat(file.fileno()), path)
        yield file


def _check_trusted(status: os.stat_result, path: Path) -> None:
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"others can write to {path}")


def write_atomically(path: Path, chunks: Iterable[Any], timestamp: int | None = None) -> None:
    """Write `chunks` to `path` atomically, in a directory that no other user can write.

    `timestamp` is for a file that is too large to checksum on each read. Such a file is synced to disk before it is
    renamed, and gets `timestamp` as its modification time, which any later write changes.
    """
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    _check_trusted(path.parent.stat(), path.parent)
    with open_atomic_writer(path, is_private=True) as file:
        file.writelines(chunks)
        if timestamp is not None:
            file.flush()
            os.utime(file.fileno(), (time.time(), timestamp))
            os.fsync(file.fileno())


def _compute_digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read_entry(directory: Path, key: str) -> bytes | None:
    with contextlib.suppress(OSError), open_trusted(directory / key) as file:
        digest, code = file.read(DIGEST_BYTES), file.read()
        return code if digest == _compute_digest(key, code) else None
    return None


_bytes_since_eviction: dict[Path, int] = {}


def write_entry(directory: Path, key: str, code: bytes) -> None:
    written_bytes = _bytes_since_eviction.get(directory, EVICTION_INTERVAL_BYTES) + len(code)
    _bytes_since_eviction[directory] = written_bytes if written_bytes < EVICTION_INTERVAL_BYTES else 0
    if not _bytes_since_eviction[directory]:
        evict_entries(directory, MAX_KERNEL_CACHE_BYTES)
    with contextlib.suppress(OSError):
        write_atomically(directory / key, [_compute_digest(key, code), code])


def evict_entries(directory: Path, max_bytes: int) -> None:
    """If the entries in `directory` exceed `max_bytes`, remove the least recently read until they take half of it."""
    entries = []
    with contextlib.suppress(OSError):
        _check_trusted(directory.stat(), directory)
        for path in (path for path in directory.iterdir() if ENTRY_NAME_PATTERN.fullmatch(path.name)):
            with contextlib.suppress(FileNotFoundError):  # Another process may be evicting too.
                entries.append(((status := path.stat()).st_atime_ns, status.st_size, path))
        total = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries) if total > max_bytes else ():
            if total > max_bytes // 2:
                path.unlink(missing_ok=True)
                total -= size
