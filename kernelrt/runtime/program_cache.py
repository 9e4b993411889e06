"""Caches a model's plan in the user's `cache_dir`, so that the next process maps its weights and compiles nothing.

An entry is a header, two lines of JSON and the arrays that they refer to. The first line has the digests of the model's
files, and the second the plan and the graph. An entry holds machine code, so it is read only from a directory that no
other user can write to. An invalid entry is treated as a cache miss.
"""

import contextlib
import hashlib
import itertools
import json
import mmap
import os
import struct
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np
import xxhash

from kernelrt import disk_cache
from kernelrt.plan.segments import Plan
from kernelrt.plan.serialisation import Decoder, Encoder, align_offset

HEADER = struct.Struct("<32sQQQ")
"""An entry's header: the digest and length of the JSON, the file's length, and its modification time."""

COARSEST_CLOCK_SECONDS = 2

CPU_FIELDS = "flags", "model name", "Features", "CPU part"
"""The fields of /proc/cpuinfo that determine the instructions of native code, on x86 and on Arm."""


class CacheEntry(NamedTuple):
    plan: Plan
    graph: Any
    """What `plan_export.import_graph` takes."""
    files: list[Path]


@attrs.define
class ProgramCache:
    """The cache entry of one model. A changed model, or another version of kernelrt, replaces it."""

    path: Path
    _digests: dict[str, str] = attrs.Factory(dict)
    """The digests of the model's files before their weights were read. A write through mmap changes no timestamp."""

    @staticmethod
    def from_model_path(model_path: Path, cache_dir: str | os.PathLike[str], settings: object) -> ProgramCache:
        """Return the entry for `model_path` on this processor. The repr of `settings` is part of its key."""
        key = repr((model_path, settings, _describe_processor(), os.environ.get("KERNELRT_TARGET", "")))
        cache = ProgramCache(Path(cache_dir, "programs", hashlib.sha256(key.encode()).hexdigest()))
        cache.hash_sources([model_path])
        return cache

    def hash_sources(self, paths: Iterable[Path]) -> None:
        """Record the digests of those `paths` that have none yet. Call it before their contents are used."""
        with contextlib.suppress(OSError):
            self._digests |= {str(x): _hash_file(x) for x in paths if str(x) not in self._digests and x.is_file()}

    def read(self) -> CacheEntry | None:
        with contextlib.suppress(OSError, ValueError, struct.error), disk_cache.open_trusted(self.path) as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            digest, length, file_size, timestamp = HEADER.unpack_from(mapping)
            text = mapping[HEADER.size : HEADER.size + length]
            is_unmodified = (file_size, timestamp) == (len(mapping), os.fstat(file.fileno()).st_mtime)
            if not is_unmodified or digest != self._compute_digest(text):
                return None
            sources, content = text.split(b"\n")
            expected_digests = json.loads(sources)
            self.hash_sources(files := [*map(Path, expected_digests)])
            if expected_digests.items() <= self._digests.items():
                arrays = np.frombuffer(mapping, np.uint8)[align_offset(HEADER.size + length) :]
                plan, graph = Decoder(arrays).from_json(content)
                return CacheEntry(plan, graph, files)
        return None

    def write(self, entry: CacheEntry) -> None:
        """Write `entry`, unless its files have changed since they were hashed. Raises OSError or NotStorableError."""
        encoder = Encoder()
        content = encoder.to_json([entry.plan, entry.graph])
        digests = {str(path): _hash_file(path) for path in entry.files}
        if not digests.items() <= self._digests.items():
            return
        text = b"\n".join([json.dumps(digests).encode(), content])
        start = align_offset(HEADER.size + len(text))
        # The timestamp is in the past, and a file system with a coarse clock can store it exactly.
        timestamp = (int(time.time()) // COARSEST_CLOCK_SECONDS - 1) * COARSEST_CLOCK_SECONDS
        header = HEADER.pack(self._compute_digest(text), len(text), start + encoder.array_bytes, timestamp)
        chunks = itertools.chain([(header + text).ljust(start, b"\0")], encoder.iterate_array_chunks())
        disk_cache.write_atomically(self.path, chunks, timestamp)

    def _compute_digest(self, text: bytes) -> bytes:
        return hashlib.sha256(f"{disk_cache.compute_library_digest()}{self.path.name}".encode() + text).digest()


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _describe_processor() -> list[str]:
    """Return text that differs between processors with different instructions. Without Linux, it names the machine."""
    try:
        with Path("/proc/cpuinfo").open(encoding="utf-8") as file:
            return [line for line in itertools.takewhile(str.strip, file) if line.startswith(CPU_FIELDS)]
    except OSError:
        return [os.uname().machine, os.uname().nodename]
