"""Validates the arguments of a run, and converts them to the form that kernels read."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from kernelrt.dtypes import OBJECT
from kernelrt.errors import InputError
from kernelrt.memory import DeviceAddress
from kernelrt.memory.external_tensors import to_numpy_array
from kernelrt.plan.tensor_spec import TensorSpec


class Signature(Protocol):
    """The inputs of a KernelGraph or a Plan."""

    @property
    def inputs(self) -> Sequence[TensorSpec]: ...

    @property
    def optional_inputs(self) -> Collection[str]: ...


def format_names(names: Iterable[Any]) -> str:
    return ", ".join(map(repr, names))


def get_required_inputs(signature: Signature) -> list[TensorSpec]:
    return [spec for spec in signature.inputs if spec.name not in signature.optional_inputs]


def check_mapping(argument: str, value: Any) -> None:
    if not isinstance(value, Mapping):
        role = "input" if argument == "feeds" else "output"
        raise InputError(f"{argument} must map {role} names to arrays, got {type(value).__name__}")


def copy_content(content: Any) -> Any:
    """Return a copy of the tensor, sequence or map `content` that shares no array with it."""
    if isinstance(content, list):
        return [item.copy() if isinstance(item, np.ndarray) else item for item in content]
    return content.copy() if isinstance(content, np.ndarray | dict) else content


def to_contiguous(content: Any) -> Any:
    """Return a tensor or NumPy scalar as a contiguous array, and any other `content` unchanged."""
    return np.asarray(content, order="C") if isinstance(content, np.ndarray | np.generic) else content


def normalise_fetch(fetch: Sequence[str]) -> tuple[str, ...]:
    return (fetch,) if isinstance(fetch, str) else tuple(fetch)


def validate_host_feeds(signature: Signature, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """Wait for each DeviceAddress in `feeds`, and then do as `validate_feeds`."""
    return validate_feeds(signature, resolve_device_addresses(feeds))


def validate_feeds(signature: Signature, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """Validate `feeds` against `signature`, and return them in input order, with each tensor as a contiguous array."""
    check_mapping("feeds", feeds)
    validated = {spec.name: _validate_feed(spec, feeds[spec.name]) for spec in signature.inputs if spec.name in feeds}
    if len(validated) < len(feeds):
        unknown = [name for name in feeds if name not in validated]
        known = [spec.name for spec in get_required_inputs(signature)]
        raise InputError(f"the model has no input {format_names(unknown)}; its inputs are {format_names(known)}")
    if len(validated) < len(signature.inputs):
        absent = [spec for spec in get_required_inputs(signature) if spec.name not in validated]
        if missing := [spec for spec in absent if not (spec.container and spec.container.HasField("optional_type"))]:
            types = [f" ({spec.type_text})" * (spec.dtype is not None) for spec in missing]
            raise InputError(
                "missing " + ", ".join(f"input {x.name!r}{t}" for x, t in zip(missing, types, strict=True))
            )
        return validate_feeds(signature, {**feeds, **{spec.name: None for spec in absent}}) if absent else validated
    return validated


def get_expected_shape(spec: TensorSpec, rank: int) -> tuple[int | str | None, ...]:
    """Return the shape that a feed of `rank` axes must have.

    As in ONNX Runtime, a scalar may be fed with axes of size 1, and the model then computes with those axes.
    """
    return (None,) * rank if spec.shape is None else spec.shape or (1,) * rank


def _validate_feed(spec: TensorSpec, feed: Any) -> Any:
    if spec.container is not None:
        from kernelrt.runtime.container_feeds import validate_container

        return validate_container(spec.name, spec.container, feed, _validate_feed)
    if feed is None:
        raise InputError(f"input {spec.name!r} should be {spec.type_text}, but is None")
    array = feed if type(feed) is np.ndarray else _to_array(spec, feed)
    if array.dtype.kind in "UST" or (array.dtype.kind == "O" and spec.dtype in (None, OBJECT)):
        array = _to_strings(spec, array)
    elif not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    shape = get_expected_shape(spec, array.ndim)
    has_expected_shape = len(shape) == array.ndim and all(
        expected == size for expected, size in zip(shape, array.shape, strict=True) if isinstance(expected, int)
    )
    if not has_expected_shape or (spec.dtype is not None and array.dtype != spec.dtype):
        raise InputError(f"input {spec.name!r} should be {spec.type_text}, but is {array.dtype}{list(array.shape)}")
    return np.asarray(array, order="C")


def _to_array(spec: TensorSpec, feed: Any) -> np.ndarray:
    """Convert `feed` to an array. Python scalars and lists take the dtype of `spec` if that loses only rounding."""
    try:
        array = to_numpy_array(feed)
        if not isinstance(feed, list | tuple | int | float) or spec.dtype is None or spec.dtype.kind not in "iuf":
            return array
        convertible = "iuf" if spec.dtype.kind == "f" or not array.size else "iu"
        if array.dtype.kind not in convertible:
            return array
        converted = array.astype(spec.dtype, copy=False)
        if spec.dtype.kind != "f" and converted is not array and (out_of_range := array[converted != array]).size:
            raise OverflowError(f"{out_of_range[0]} is out of bounds for {spec.dtype}")
        return converted
    except (ValueError, TypeError, OverflowError, RuntimeError, BufferError) as error:
        raise InputError(f"input {spec.name!r} should be {spec.type_text}, but cannot be converted: {error}") from None


def _to_strings(spec: TensorSpec, array: np.ndarray) -> np.ndarray:
    try:
        if array.dtype.kind == "O" and not set(map(type, array.flat)) <= {str}:
            return np.fromiter(map(_convert_to_string, array.flat), OBJECT, array.size).reshape(array.shape)
        return np.asarray(np.strings.decode(array, "utf-8") if array.dtype.kind == "S" else array, OBJECT)
    except UnicodeDecodeError as error:
        raise InputError(f"input {spec.name!r} holds bytes that are not UTF-8: {error}") from None


def _convert_to_string(element: object) -> str:
    """Convert `element` to str. A missing pandas string (NaN or None) becomes "nan" or "None", as in ONNX Runtime."""
    return element.decode() if isinstance(element, bytes) else str(element)


def check_destination(name: str, array: Any, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    """Return `array`. Raises InputError unless it is a writeable array of `dtype` and `shape`."""
    if not isinstance(array, np.ndarray) or (array.dtype, array.shape) != (dtype, shape):
        actual = f"{array.dtype}{list(array.shape)}" if isinstance(array, np.ndarray) else f"a {type(array).__name__}"
        raise InputError(f"out[{name!r}] should be {dtype}{list(shape)}, but is {actual}")
    if not array.flags.writeable:
        raise InputError(f"out[{name!r}] is read-only")
    return array


def check_copy_destination(name: str, array: Any, result: Any) -> np.ndarray:
    """Return `array`. Raises InputError unless `result` is a tensor that can be copied into it."""
    if not isinstance(result, np.ndarray):
        raise InputError(f"out has {name!r}, but that output is not a tensor")
    return check_destination(name, array, result.dtype, result.shape)


def resolve_device_addresses(feeds: Mapping[str, Any], only_types: bool = False) -> Mapping[str, Any]:
    """Return `feeds` with each DeviceAddress replaced by its array, after waiting for its writer.

    The arrays may alias device memory. With `only_types`, nothing is waited for, and only the dtypes and shapes of the
    arrays are valid.
    """
    if not isinstance(feeds, Mapping) or not any(isinstance(feed, DeviceAddress) for feed in feeds.values()):
        return feeds
    read = _create_placeholder if only_types else _read_address
    return {name: read(feed) if isinstance(feed, DeviceAddress) else feed for name, feed in feeds.items()}


def _create_placeholder(address: DeviceAddress) -> np.ndarray:
    return np.empty(address.shape, address.dtype)


def _read_address(address: DeviceAddress) -> np.ndarray:
    storage = address.storage
    if address.ready_event is not None:
        address.ready_event.synchronize()
    return storage
