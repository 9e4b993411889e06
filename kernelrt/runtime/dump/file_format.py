"""The dump format: a directory of .npy files for each iteration, and an index.json that describes them."""

import contextlib
import itertools
import json
import os
import re
import reprlib
import threading
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unicodedata import category

import attrs
import numpy as np

from kernelrt.atomic_write import open_atomic_writer
from kernelrt.dtypes import OBJECT, get_compute_dtype, to_dtype
from kernelrt.errors import InputError

INDEX_FILE_NAME = "index.json"
END_OF_INDEX = b"\n]\n"

ENTRY_KINDS = ("result", "input", "weight", "draws")

MAX_NAME_LENGTH = 100
"""The maximum length of the model-derived part of a file name. Windows limits a path to 260 characters."""


@attrs.frozen(kw_only=True)
class DumpEntry:
    """The index record of one file of a dump."""

    file: str = ""
    """The file's path, relative to the dump directory."""
    iteration: int
    kind: str
    """A node's "result", a model "input", a "weight", or "draws" for the run's random number generator states."""
    tensor: str
    node: str = ""
    op_type: str = ""
    turn: int = 0
    """The zero-based loop iteration that computed the tensor, or 0 outside a loop body."""
    input_of: tuple[str, ...] = ()
    """The selected nodes that read the tensor, if the settings select inputs."""
    dtype: str
    shape: tuple[int, ...]
    """`dtype` and `shape` are those in the model, even if the file stores the tensor differently."""
    format: str = "host"
    device: str = ""
    stored_dtype: str = ""
    """The dtype in which the device stored the tensor."""
    layout: str = ""
    """The layout of a raw file: ND for row-major, NHWC, a device-specific layout, or "other"."""


def sanitise_file_name(name: str) -> str:
    """Return the end of `name` in characters that are safe in any file system or shell. It need not be unique."""
    return re.sub("[^A-Za-z0-9]+", "_", name)[-MAX_NAME_LENGTH:].strip("_") or "unnamed"


def sanitise_directory_name(name: str) -> str:
    """Return a safe form of the user's directory `name`, with its hyphens, inner dots and letters of any script."""
    sanitised = "".join(
        character if character in "-." or category(character)[0] in "LMN" else "_" for character in name
    )
    truncated = sanitised.encode()[-MAX_NAME_LENGTH:].decode(errors="ignore")
    # UTF-8 gives the same directory in any locale.
    return os.fsdecode(truncated.strip("-._").encode()) or "unnamed"


class DumpDirectory:
    """An append-only dump directory. Each file name has a unique index, so sanitised names never collide."""

    def __init__(self, path: Path) -> None:
        self.path, self._file_indices, self._lock, self._is_empty = path, itertools.count(), threading.Lock(), True
        if path.exists() and not path.is_dir():
            raise InputError(f"cannot dump to {path}, which is not a directory")
        path.mkdir(parents=True, exist_ok=True)
        try:
            with (path / INDEX_FILE_NAME).open("xb") as index:
                index.write(b"[" + END_OF_INDEX)
        except FileExistsError:
            raise InputError(
                f"{path} already has an {INDEX_FILE_NAME}; remove the directory, or dump to another"
            ) from None

    @staticmethod
    def create_unique(parent: Path, name: str) -> DumpDirectory:
        """Create the directory `name`.N in `parent`, with the first index N that no other session or process uses."""
        try:
            parent.mkdir(parents=True, exist_ok=True)
            for path in (parent / f"{name}.{index}" for index in itertools.count()):
                with contextlib.suppress(FileExistsError):
                    path.mkdir()
                    break
        except OSError as error:
            raise InputError(
                f"the dump setting 'path' is {parent}, which cannot be created: {error.strerror}"
            ) from None
        return DumpDirectory(path)

    @property
    def exists(self) -> bool:
        return (self.path / INDEX_FILE_NAME).exists()

    def save(self, entry: DumpEntry, array: np.ndarray) -> DumpEntry:
        """Write `array` to a new file, and return `entry` with that file's path."""
        while True:
            file = (
                f"{entry.iteration}/{next(self._file_indices):05}_{sanitise_file_name(entry.node or entry.tensor)}.npy"
            )
            if not (self.path / file).exists():
                break
        (self.path / file).parent.mkdir(exist_ok=True)
        with open_atomic_writer(self.path / file) as stream:
            np.save(stream, _to_npy_dtype(array, raw=entry.format == "raw"), allow_pickle=False)
        return attrs.evolve(entry, file=file)

    def append_to_index(self, entries: Sequence[DumpEntry]) -> None:
        """Append `entries` to the index with one write over its end. Rewriting it each time would be quadratic."""
        lines = ",".join(f"\n{json.dumps(attrs.asdict(entry))}" for entry in entries).encode()
        with self._lock, (self.path / INDEX_FILE_NAME).open("r+b", buffering=0) as index:
            if lines:
                index.seek(-len(END_OF_INDEX), os.SEEK_END)
                index.write((b"" if self._is_empty else b",") + lines + END_OF_INDEX)
                self._is_empty = False


def _to_npy_dtype(array: np.ndarray, raw: bool) -> np.ndarray:
    """Return `array` in a dtype that .npy can store.

    A dtype such as bfloat16 is widened, which is exact, or if `raw` is reinterpreted as unsigned integers.
    """
    if array.dtype == OBJECT:
        return array.astype(str)
    if array.dtype.type.__module__ == "numpy":
        return array
    return array.view(f"u{array.itemsize}") if raw else array.astype(get_compute_dtype(array.dtype))


@attrs.frozen
class Dump:
    """The contents of a dump directory."""

    folder: Path
    entries: tuple[DumpEntry, ...]
    fused_away: tuple[str, ...] = ()
    """The selected tensors that were computed but never stored in a buffer. `read` cannot recover them."""

    @staticmethod
    def read(directory: str | os.PathLike[str]) -> Dump:
        """Read the dump in `directory`, which may also be the path of its index.json.

        Raises InputError if the index is missing or malformed.
        """
        index = Path(directory) if Path(directory).name == INDEX_FILE_NAME else Path(directory) / INDEX_FILE_NAME
        try:
            entries = json.loads(index.read_bytes(), object_hook=_parse_entry)
            if not isinstance(entries, list) or not all(isinstance(entry, DumpEntry) for entry in entries):
                raise TypeError(f"expected a JSON list of objects, got {reprlib.repr(entries)}")
            return Dump(index.parent, tuple(entries))
        except OSError as error:
            suggestion = "".join(
                f"; did you mean {path.parent}?" for path in sorted(index.parent.glob(f"*/{INDEX_FILE_NAME}"))[:1]
            )
            raise InputError(f"{directory} is not a dump ({INDEX_FILE_NAME}: {error.strerror}){suggestion}") from None
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{index} is not the index of a dump: {error}") from None

    def load(self, entry: DumpEntry) -> np.ndarray:
        """Return the array of `entry`. An entry in the "host" format is converted back to the model's dtype.

        Raises InputError if the file cannot be read or is outside the dump directory.
        """
        try:
            if not (path := self.folder / entry.file).resolve().is_relative_to(self.folder.resolve()):
                raise InputError(f"the dump's file {entry.file!r} is outside its directory {self.folder}")
            array = np.load(path, allow_pickle=False)
            return array.astype(to_dtype(entry.dtype), copy=False) if entry.format == "host" else array
        except (OSError, ValueError, TypeError, EOFError) as error:
            raise InputError(f"cannot read {entry.file!r} of the dump {self.folder}: {error}") from None


def _parse_entry(fields: dict[str, Any]) -> DumpEntry:
    lists: dict[str, Any] = {key: tuple(value) for key, value in fields.items() if isinstance(value, list)}
    entry = DumpEntry(**fields | lists)
    for field in attrs.fields(DumpEntry):
        if not _has_type(value := getattr(entry, field.name), expected := field.type):
            type_name = expected.__name__ if isinstance(expected, type) else expected
            raise TypeError(f"{field.name!r} should be of type {type_name}, but is {value!r}")
    if entry.kind not in ENTRY_KINDS:
        raise ValueError(f"'kind' should be one of {ENTRY_KINDS}, but is {entry.kind!r}")
    return entry


def _has_type(value: object, expected: Any) -> bool:
    if typing.get_origin(expected) is tuple:
        return isinstance(value, tuple) and all(type(item) is typing.get_args(expected)[0] for item in value)
    return type(value) is expected
