"""Reads a model's inputs from .npz, .npy, ONNX .pb and raw files, and writes its outputs. Nothing is unpickled."""

import codecs
import math
import os
import re
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from kernelrt.atomic_write import open_atomic_writer
from kernelrt.debug.inputs.shape_solver import Dims, Shapes, resolve_partial_shapes
from kernelrt.dtypes import OBJECT, get_compute_dtype, is_float
from kernelrt.errors import InputError
from kernelrt.graph import KernelGraph, TensorSpec
from kernelrt.runtime.feed_validation import get_required_inputs

type Source = str | os.PathLike[str]

RAW_SUFFIXES = ("", ".bin", ".raw", ".dat")
"""The suffixes read as raw elements. Any other file is probably text or an image, and would be misread."""

TEXT_PROBE_BYTES = 4096
"""The length of the prefix that tells numeric text from raw elements."""

CONTROL_BYTE = re.compile(rb"[\0-\x08\x0e-\x1f]")
FIELD = re.compile(rb"""[^\s,;|"'()\[\]]+""")
NUMBER = re.compile(rb"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|nan|inf|true|false)", re.IGNORECASE)

OUTPUT_SUFFIXES = (".npz", ".npy", ".pb")

_PARSE_ERRORS = ValueError, TypeError, KeyError, EOFError, RuntimeError, SyntaxError, tokenize.TokenError
_CONTAINER_ERRORS = zipfile.BadZipFile, zlib.error, DecodeError


def resolve_input_files(graph: KernelGraph, sources: Sequence[Source]) -> list[tuple[str | None, Path]]:
    """Return (input name or None, path) for each "FILE" or "NAME=FILE" in `sources`.

    A directory expands to its input_N.pb files.
    """
    input_files: list[tuple[str | None, Path]] = []
    for source in map(str, sources):
        # Names and paths may both hold "=".
        name = max((spec.name for spec in graph.inputs if source.startswith(f"{spec.name}=")), key=len, default=None)
        path = Path(source if name is None else source[len(name) + 1 :]).expanduser()
        if name is None and "=" in source and not path.exists():
            raise _create_unknown_input_error(graph, [source.partition("=")[0]])
        if name is None and path.is_dir():
            if not (files := sorted(path.glob("input_*.pb"))):
                raise InputError(f"input directory {path} contains no input_0.pb")
            input_files += [(None, file) for file in files]
        else:
            input_files.append((name, path))
    return input_files


def read_inputs(
    graph: KernelGraph, sources: Sequence[Source], shapes: Shapes | None = None, dims: Dims | None = None
) -> dict[str, Any]:
    """Read inputs of `graph` from files, and return them by name.

    Each of `sources` is "FILE" or "NAME=FILE". `shapes` and `dims` complete the shape of a raw file. An array is
    converted to its input's dtype if that is exact or only rounds a float.

    Raises InputError if a file is unreadable, matches no input, repeats an input, or cannot be converted.
    """
    specs, feeds, unknown = {spec.name: spec for spec in graph.inputs}, {}, []
    for name, path in resolve_input_files(graph, sources):
        try:
            tensors = _read_file(graph, specs[name] if name else None, path, shapes or {}, dims or {})
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror or error}") from None
        except (*_PARSE_ERRORS, *_CONTAINER_ERRORS) as error:
            cause = "it holds pickled objects, which are never loaded" if "pickle" in str(error) else error
            raise InputError(f"cannot read {path}: {cause}") from None
        for key, content in tensors.items():
            if key in feeds:
                raise InputError(f"input {key!r} is given twice, the second time by {path}")
            if key in specs:
                feeds[key] = _convert_dtype(content, specs[key], path)
            else:
                unknown.append(key)
    if unknown and len(feeds) < len(specs):  # with every input present, extra arrays are labels, not typos
        raise _create_unknown_input_error(graph, unknown)
    return feeds


def _create_unknown_input_error(graph: KernelGraph, names: Sequence[str]) -> InputError:
    known = ", ".join(repr(spec.name) for spec in get_required_inputs(graph)) or "none"
    return InputError(f"the model has no input {', '.join(map(repr, names))}; its inputs are {known}")


def _read_file(graph: KernelGraph, spec: TensorSpec | None, path: Path, shapes: Shapes, dims: Dims) -> dict[str, Any]:
    with path.open("rb") as file:
        prefix, suffix = file.read(len(np.lib.format.MAGIC_PREFIX)), path.suffix.lower()
    is_zip = suffix in (".npz", ".npy") and prefix.startswith(b"PK")
    if is_zip:
        return _read_npz(graph, spec, path)
    if suffix == ".pb":
        return _read_protobuf(graph, spec, path)
    if prefix == np.lib.format.MAGIC_PREFIX:
        return {(spec or _infer_target_input(graph, path)).name: np.load(path)}
    if suffix in (".npz", ".npy"):
        raise InputError(f"{path} is {'not a NumPy file' if prefix else 'empty'}")
    if suffix not in RAW_SUFFIXES:
        raise InputError(f"{path} is not .npz, .npy or .pb; if it holds raw elements, rename it to end in .bin")
    spec = spec or _infer_target_input(graph, path)
    return {spec.name: _read_raw(spec, resolve_partial_shapes(graph, dims, shapes)[spec.name], path)}


def _infer_target_input(graph: KernelGraph, path: Path) -> TensorSpec:
    """Return the input for a file passed without NAME=: the one named like `path`, or else the only required one."""
    required = get_required_inputs(graph)
    matches = [spec for spec in graph.inputs if spec.name == path.stem] or required
    if len(matches) != 1:
        names = ", ".join(repr(spec.name) for spec in required) or "none"
        raise InputError(f"cannot infer the input for {path}; pass it as NAME={path}, where the inputs are {names}")
    return matches[0]


def _read_npz(graph: KernelGraph, spec: TensorSpec | None, path: Path) -> dict[str, Any]:
    with np.load(path) as archive:
        arrays: dict[str, Any] = {key: array for key in archive.files if isinstance(array := archive[key], np.ndarray)}
    if not arrays:
        raise InputError(f"{path} holds no arrays")
    for sequence in (each.name for each in graph.inputs if each.container is not None):
        items: list[np.ndarray] = []
        while (key := f"{sequence}[{len(items)}]") in arrays:
            items.append(arrays.pop(key))
        arrays |= {sequence: items} if items else {}
    if spec is not None:
        if spec.name not in arrays and len(arrays) > 1:
            raise InputError(f"{path} has no array {spec.name!r}, only {', '.join(map(repr, arrays))}")
        return {spec.name: arrays.get(spec.name, next(iter(arrays.values())))}
    names = [each.name for each in get_required_inputs(graph)]
    is_positional = list(arrays) == [f"arr_{index}" for index in range(len(names))] and not arrays.keys() & names
    return dict(zip(names, arrays.values(), strict=True)) if is_positional else arrays


def _read_protobuf(graph: KernelGraph, spec: TensorSpec | None, path: Path) -> dict[str, Any]:
    """Read an ONNX .pb file for `spec`, or else for the input that the tensor's name matches.

    Failing both, input_N.pb belongs to the Nth required input, as in ONNX's test data.
    """
    data, required = path.read_bytes(), get_required_inputs(graph)
    index_match = re.fullmatch(r"input_(\d+)", path.stem)
    by_index = required[int(index_match[1])] if index_match and int(index_match[1]) < len(required) else None
    if (target := spec or by_index) and target.container is not None:
        if target.container.HasField("sequence_type"):
            return {target.name: numpy_helper.to_list(onnx.SequenceProto.FromString(data))}
        if target.container.HasField("map_type"):
            return {target.name: numpy_helper.to_dict(onnx.MapProto.FromString(data))}
        return {target.name: numpy_helper.to_optional(onnx.OptionalProto.FromString(data))}
    tensor = onnx.TensorProto.FromString(data)
    if not tensor.data_type:
        raise InputError(f"{path} is not an ONNX tensor")
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise InputError(f"{path} stores its elements in another file; an input tensor must not use external data")
    by_name = next((each for each in graph.inputs if each.name == tensor.name), None)
    return {(spec or by_name or by_index or _infer_target_input(graph, path)).name: numpy_helper.to_array(tensor)}


def _read_raw(spec: TensorSpec, partial_shape: Sequence[int | str | None] | None, path: Path) -> np.ndarray:
    shape = [size for size in partial_shape or () if isinstance(size, int)]
    if spec.dtype is None or spec.dtype == OBJECT:
        raise InputError(f"input {spec.name!r} ({spec.type_text}) cannot come from a raw file")
    if partial_shape is None or len(shape) < len(partial_shape):
        raise InputError(f"{path} is raw, so input {spec.name!r} ({spec.type_text}) needs --shape or --dim")
    _check_not_text(spec.dtype, path)
    expected_bytes, actual_bytes = math.prod(shape) * spec.dtype.itemsize, path.stat().st_size
    if expected_bytes != actual_bytes:
        raise InputError(
            f"{path} has {actual_bytes} bytes, but input {spec.name!r} as {spec.dtype}{shape} takes {expected_bytes}"
        )
    return np.fromfile(path, spec.dtype).reshape(shape)


def _check_not_text(dtype: np.dtype, path: Path) -> None:
    """Reject numbers written as text, whose byte count can equal that of the raw tensor by chance."""
    with path.open("rb") as file:
        prefix = file.read(TEXT_PROBE_BYTES)
    if CONTROL_BYTE.search(prefix):
        return
    fields = FIELD.findall(prefix.removeprefix(codecs.BOM_UTF8))
    number_count = sum(NUMBER.fullmatch(field) is not None for field in fields)
    # A uniform 8-bit image can consist of one run of digits. Headers may take up to half of the fields.
    if number_count >= (2 if dtype.itemsize == 1 else 1) and 2 * number_count >= len(fields):
        raise InputError(f"{path} contains numbers as text, not raw {dtype} elements; convert it to .npy")


def _convert_dtype(content: Any, spec: TensorSpec, path: Path) -> Any:
    """Convert `content` to the dtype of `spec`, raising InputError if a value would be lost.

    This is needed because NumPy defaults to float64 and int64, and saves the dtypes that it lacks as raw bytes.
    """
    dtype = spec.dtype
    if not isinstance(content, np.ndarray) or dtype is None or content.dtype == dtype:
        return content
    if content.dtype.kind == "S":
        return np.strings.decode(content, "utf-8")
    if content.dtype == np.dtype((np.void, dtype.itemsize)) and dtype.isbuiltin == 2:
        return content.view(dtype)
    if dtype == OBJECT or not (content.dtype.kind in "biuf" or is_float(content.dtype)):
        return content
    if is_float(dtype) and content.dtype.kind in "iu" and content.dtype.itemsize == 1:
        return content  # pixels or quantised values need a scale that only the user knows; the run rejects them
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        converted = content.astype(dtype)
        is_rounding = is_float(dtype) and is_float(content.dtype)
        lost = np.isfinite(content) & ~np.isfinite(converted) if is_rounding else converted != content
    if lost.any():
        raise InputError(f"input {spec.name!r} is {dtype}, which cannot hold the {content[lost][0]} in {path}")
    return converted


def flatten_tensors(tensors: Mapping[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield (name, array) for `tensors`, expanding containers.

    A sequence y becomes "y[0]", "y[1]" and so on. Maps with identical keys become "y.keys" and "y.values".
    """
    for name, content in tensors.items():
        maps = content if isinstance(content, list) else [content]
        if maps and all(isinstance(each, Mapping) and list(each) == list(maps[0]) for each in maps):
            values = np.array([list(each.values()) for each in maps])
            yield f"{name}.keys", np.array(list(maps[0]))
            yield f"{name}.values", values if maps is content else values[0]
        elif isinstance(content, list):
            yield from flatten_tensors({f"{name}[{index}]": item for index, item in enumerate(content)})
        elif content is not None:
            yield name, np.asarray(content)


def check_writable(path: Path, count: int) -> None:
    """Raise InputError unless the suffix of `path` is a supported format that can hold `count` tensors."""
    if path.suffix.lower() not in OUTPUT_SUFFIXES:
        raise InputError(f"{path} should end in {', '.join(OUTPUT_SUFFIXES[:-1])} or {OUTPUT_SUFFIXES[-1]}")
    if path.suffix.lower() != ".npz" and count != 1:
        raise InputError(f"{path} can hold one tensor, but there are {count}; write to .npz")


def write_tensors(path: Source, tensors: Mapping[str, Any]) -> None:
    """Write `tensors` to `path`, which ends in .npz, or in .npy or .pb for a single tensor.

    In .npz and .npy files, a dtype that NumPy lacks is widened exactly. Raises InputError if the format cannot hold the
    tensors, or if two of them flatten to the same name.
    """
    path, arrays = Path(path), list(flatten_tensors(tensors))
    check_writable(path, len(arrays))
    if len(dict(arrays)) < len(arrays):
        raise InputError(f"tensor names in {path} must be unique, got {[name for name, _ in arrays]}")
    with open_atomic_writer(path) as file:
        if path.suffix.lower() == ".pb":
            file.write(numpy_helper.from_array(arrays[0][1], arrays[0][0]).SerializeToString())
        elif path.suffix.lower() == ".npy":
            np.save(file, _to_numpy_dtype(arrays[0][1]), allow_pickle=False)
        else:
            # np.savez takes names as keywords, and so cannot write a tensor named "file".
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in arrays:
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, _to_numpy_dtype(array), allow_pickle=False)


def _to_numpy_dtype(array: np.ndarray) -> np.ndarray:
    if array.dtype == OBJECT:
        return array.astype(str)
    return array.astype(get_compute_dtype(array.dtype)) if array.dtype.isbuiltin == 2 else array
