"""Reads an ONNX file without reading its weights.

Parsing a complete model copies every weight twice. This module scans the protobuf for the initialisers' raw bytes,
parses everything else, and records the byte ranges, so that each weight can be read on demand.
"""

import os
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kernelrt.errors import ModelError, UnsupportedError
from kernelrt.lazy_imports import onnx, protobuf
from kernelrt.limits import MAX_SUBGRAPH_DEPTH

MIN_LAZY_BYTES = 4096
"""A smaller tensor costs less to parse than to read separately."""

MAX_FIELD_HEADER_BYTES = 20
"""A tag and a length, each a varint of at most ten bytes."""

VARINT, FIXED64, LENGTH_DELIMITED, FIXED32 = 0, 1, 2, 5

type ByteSource = bytes | OpenFile


class ByteRange(NamedTuple):
    start: int
    stop: int


class OpenFile:
    """A file that can be sliced as bytes can. It is held open, so renaming or deleting it is harmless.

    It is read and never mapped, because touching a mapping of a file that has been truncated kills the process.
    A read raises ModelError if the file has been written to.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if not path.is_file():
                raise ModelError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
            self._descriptor = os.open(path, os.O_RDONLY)
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot open {path}: {error}") from None
        weakref.finalize(self, os.close, self._descriptor)
        status = os.fstat(self._descriptor)
        self.size, self._modified = status.st_size, status.st_mtime_ns
        self._cached_read: tuple[ByteRange, np.ndarray] | None = None

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, byte_range: slice) -> bytes:
        start, stop, _ = byte_range.indices(self.size)
        self._read_into(memoryview(buffer := bytearray(max(stop - start, 0))), start)
        return bytes(buffer)

    def read(self, byte_range: ByteRange) -> np.ndarray:
        """Return `byte_range`'s bytes, read-only. The last result is cached, since constants often share a source."""
        if (cached := self._cached_read) is None or cached[0] != byte_range:
            cached = self._cached_read = None  # This frees the previous array before the next is allocated.
            self._read_into((array := np.empty(byte_range.stop - byte_range.start, np.uint8)).data, byte_range.start)
            array.flags.writeable = False
            cached = self._cached_read = byte_range, array
        return cached[1]

    def _read_into(self, buffer: memoryview, offset: int) -> None:
        try:
            while len(buffer) and (byte_count := os.preadv(self._descriptor, [buffer], offset)):
                buffer, offset = buffer[byte_count:], offset + byte_count
            status = os.fstat(self._descriptor)
        except OSError as error:
            raise ModelError(f"cannot read {self.path}: {error}") from None
        if len(buffer) or (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
            raise ModelError(f"{self.path} has changed since the model was opened")


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[offset] & 127) << shift
        offset += 1
        if data[offset - 1] < 128:
            return value, offset
    raise protobuf.DecodeError("a protobuf varint is longer than 10 bytes")


def _scan_fields(data: ByteSource, byte_range: ByteRange) -> Iterator[tuple[int, int, ByteRange]]:
    """Yield the field number, tag offset and content range of each length-delimited field in `byte_range`."""
    offset = byte_range.start
    while offset < byte_range.stop:
        start, header = offset, data[offset : offset + MAX_FIELD_HEADER_BYTES]
        tag, tag_length = _read_varint(header, 0)
        if tag & 7 == LENGTH_DELIMITED:
            length, header_length = _read_varint(header, tag_length)
            offset += header_length + length
            if offset > byte_range.stop:
                raise protobuf.DecodeError(
                    f"protobuf field {tag >> 3} ends at byte {offset}, past its message's end at byte {byte_range.stop}"
                )
            yield tag >> 3, start, ByteRange(offset - length, offset)
        elif tag & 7 == VARINT:
            offset += _read_varint(header, tag_length)[1]
        elif tag & 7 in (FIXED32, FIXED64):
            offset += tag_length + (4 if tag & 7 == FIXED32 else 8)
        else:
            raise protobuf.DecodeError(f"protobuf field {tag >> 3} has unknown wire type {tag & 7}")


def _parse_except_field(
    message: protobuf.Message,
    data: ByteSource,
    byte_range: ByteRange,
    field: str,
    handle_field: Callable[[ByteRange], None],
) -> None:
    """Parse `byte_range` of `data` into `message`, but pass each occurrence of `field` to `handle_field` instead."""
    field_number, offset = message.DESCRIPTOR.fields_by_name[field].number, byte_range.start
    for found_number, start, content in _scan_fields(data, byte_range):
        if found_number == field_number:
            message.MergeFromString(data[offset:start])
            handle_field(content)
            offset = content.stop
    message.MergeFromString(data[offset : byte_range.stop])


def parse_model(data: ByteSource, source_name: str) -> tuple[onnx.ModelProto, dict[int, ByteRange]]:
    """Parse `data` into a model without the raw bytes of its large initialisers.

    Return the model and the ranges of those bytes, by initialiser index. `source_name` is for error messages.
    """
    if not len(data):
        raise ModelError(f"{source_name} is empty")
    if data[:40].startswith(b"version https://git-lfs"):
        raise ModelError(f"{source_name} is a Git LFS pointer, not the model; fetch it with `git lfs pull`")
    model, weight_ranges = onnx.ModelProto(), {}

    def handle_raw_data(content: ByteRange) -> None:
        if content.stop - content.start < MIN_LAZY_BYTES:
            model.graph.initializer[-1].raw_data = data[content.start : content.stop]
        else:
            weight_ranges[len(model.graph.initializer) - 1] = content

    def handle_initialiser(content: ByteRange) -> None:
        _parse_except_field(model.graph.initializer.add(), data, content, "raw_data", handle_raw_data)

    def handle_graph(content: ByteRange) -> None:
        _parse_except_field(model.graph, data, content, "initializer", handle_initialiser)

    try:
        _parse_except_field(model, data, ByteRange(0, len(data)), "graph", handle_graph)
    except (protobuf.DecodeError, IndexError) as error:
        if "MaxDepth" in str(error):
            raise UnsupportedError(f"{source_name} nests subgraphs or types over {MAX_SUBGRAPH_DEPTH} deep") from None
        raise ModelError(f"{source_name} cannot be parsed as ONNX; it is truncated or corrupt ({error})") from None
    return model, weight_ranges


def parse_file(file: OpenFile) -> tuple[onnx.ModelProto, dict[int, ByteRange]]:
    """Parse `file` as `parse_model` does, falling back to the text format that onnx associates with its extension."""
    try:
        return parse_model(file, str(file.path))
    except ModelError:
        text_format = onnx.serialization.registry.get_format_from_file_extension(file.path.suffix)
        if text_format in (None, "protobuf") or not len(file):
            raise
    try:
        return onnx.load_model_from_string(file[:].decode("utf-8-sig"), text_format), {}
    except Exception as error:  # Each format's parser has its own exception class.
        raise ModelError(
            f"{file.path} cannot be parsed as an ONNX model in the format {text_format}: {error}"
        ) from None


def find_data_file(model_path: Path, location: str) -> Path | None:
    """Return the path of the external data at `location`, or None if it lies outside the model's directory.

    A symbolic link may also lead to the directory of the file that `model_path` links to, or, from a snapshot in the
    Hugging Face cache, to that cache's blobs.
    """
    relative = Path(os.path.normpath(location))
    if relative.is_absolute() or ".." in relative.parts:
        return None
    directory = Path(os.path.realpath(model_path.parent))
    allowed = [directory, Path(os.path.realpath(model_path)).parent]
    for snapshots in (each for each in directory.parents if each.match("models--*/snapshots")):
        allowed += [snapshots.parent / "blobs", snapshots.parent.parent / "blobs"]
    target = Path(os.path.realpath(directory / relative))
    return model_path.parent / relative if any(map(target.is_relative_to, allowed)) else None
