"""Identifies the files that a model is read from, so that no tool overwrites them."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from kernelrt.errors import InputError
from kernelrt.lazy_imports import onnx, protobuf


def find_external_locations(message: Any) -> Iterator[str]:
    """Yield the external data location of every tensor in an ONNX message, at any depth."""
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, content in message.ListFields():
        if field.message_type is not None:
            for inner in [content] if isinstance(content, protobuf.Message) else content:
                yield from find_external_locations(inner)


def is_source_file(path: str | os.PathLike[str], source_paths: Iterable[Path]) -> bool:
    """Return whether `path` is the same file as one of `source_paths`, even through a link."""
    return Path(path).exists() and any(source.exists() and source.samefile(path) for source in source_paths)


def check_not_overwritten(model_paths: Iterable[Path], output_path: str | os.PathLike[str]) -> None:
    if is_source_file(output_path, model_paths):
        raise InputError(f"writing {output_path} would overwrite the model or its external data; choose another path")
