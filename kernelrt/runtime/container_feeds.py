"""Validates feeds that are sequences, maps or optionals, whose types only onnx describes."""

from collections.abc import Callable, Mapping
from typing import Any

from kernelrt.errors import InputError, UnsupportedError
from kernelrt.graph.model.onnx_import import import_type
from kernelrt.graph.primitives.containers import Map
from kernelrt.lazy_imports import onnx
from kernelrt.plan.tensor_spec import TensorSpec


def validate_container(
    name: str, declared: onnx.TypeProto, feed: Any, validate_tensor: Callable[[TensorSpec, Any], Any]
) -> Any:
    kind = declared.WhichOneof("value")
    if kind == "optional_type":
        return (
            None if feed is None else validate_container(name, declared.optional_type.elem_type, feed, validate_tensor)
        )
    if kind == "tensor_type":
        return validate_tensor(import_type(name, declared), feed)
    if kind == "sequence_type" and isinstance(feed, list | tuple):
        element = declared.sequence_type.elem_type
        if not element.HasField("tensor_type"):
            return [
                validate_container(f"{name}[{index}]", element, item, validate_tensor)
                for index, item in enumerate(feed)
            ]
        # Exporters declare the first item's shape for all items, so only the dtype is checked.
        dtype = import_type(name, element).dtype
        return [validate_tensor(TensorSpec(f"{name}[{index}]", dtype), item) for index, item in enumerate(feed)]
    if kind == "map_type" and isinstance(feed, Mapping):
        return Map(feed, import_type(name, declared.map_type.value_type).dtype)
    if kind not in ("sequence_type", "map_type"):
        raise UnsupportedError(f"input {name!r} has type {kind}, but must be a tensor, sequence, map or optional")
    expected_type = "dict" if kind == "map_type" else "list"
    raise InputError(f"input {name!r} should be a {expected_type}, but is a {type(feed).__name__}")
