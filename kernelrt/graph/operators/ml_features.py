"""ai.onnx.ml: preparing features, and mapping labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelrt.dtypes import FLOAT32, FLOAT64, INT32, INT64, OBJECT, is_float
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.basic.text import CastText, FindText
from kernelrt.graph.core.value import Value
from kernelrt.graph.float_keys import narrow_float64
from kernelrt.graph.operators.registry import HostFunction, get_choice, host_op, onnx_op
from kernelrt.graph.primitives.containers import Map
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import prod
from kernelrt.graph.weights import Weight

ML = "ai.onnx.ml"


def to_rows(x: Value) -> Value:
    """Reshape `x` to [example, feature]. A vector is one example."""
    return x.reshape(1, x.size) if x.ndim < 2 else x.reshape(x.shape[0], prod(x.shape[1:]))


def read_table(
    strings: Sequence[str] = (), ints: Sequence[int] = (), floats: Sequence[float] = (), tensor: Weight | None = None
) -> np.ndarray:
    """Return whichever of `tensor`, `strings`, `ints` and `floats` is provided, as a 1-D array."""
    if tensor is not None:
        return tensor.read().ravel()
    if strings or ints:
        return np.array(strings, OBJECT) if strings else np.array(ints, INT64)
    return narrow_float64(np.array(floats, float))


def _find_key_indices(x: Value, keys: np.ndarray) -> Value:
    """Return the last index in `keys` of each element of `x`, or `len(keys)` if it is absent. NaN matches NaN."""
    if len(keys) and (x.dtype == OBJECT) != (keys.dtype == OBJECT):
        raise ShapeError(f"cannot look up an input of {x.dtype} among keys of {keys.dtype}")
    positions = {key: position for position, key in enumerate(keys.tolist()) if key == key}
    if x.dtype == OBJECT:
        return FindText(positions, len(keys))(x)
    result = F.full(x.shape, len(keys), INT64)
    if positions:
        ordered, x = sorted(positions), x.astype(keys.dtype)
        table, low, count = F.to_tensor(ordered, keys.dtype), F.full(x.shape, 0, INT32), len(ordered)
        # This is a binary search, unrolled into the graph.
        while count > 1:
            middle, count = low + count // 2, count - count // 2
            low = F.where(F.take(table, middle, 0) <= x, middle, low)
        found = F.take(F.to_tensor([positions[key] for key in ordered], INT64), low, 0)
        result = F.where(F.equal(F.take(table, low, 0), x), found, result)
    for position in np.flatnonzero(keys != keys)[-1:]:
        result = F.where(F.equal(x, x), result, int(position))
    return result


def _map_keys(x: Value, keys: np.ndarray, values: np.ndarray, default: Any) -> Value:
    if len(keys) != len(values):
        raise ShapeError(f"requires as many keys as values, got {len(keys)} keys and {len(values)} values")
    return F.take(F.to_tensor(np.append(values, np.array(default, values.dtype))), _find_key_indices(x, keys), 0)


@onnx_op(domain=ML)
def CategoryMapper(
    x: Value,
    *,
    cats_strings: Sequence[str],
    cats_int64s: Sequence[int],
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Value:
    strings, ints = np.array(cats_strings, OBJECT), np.array(cats_int64s, INT64)
    return (
        _map_keys(x, strings, ints, default_int64) if x.dtype == OBJECT else _map_keys(x, ints, strings, default_string)
    )


@onnx_op("LabelEncoder", domain=ML)
def encode_classes(
    x: Value, *, classes_strings: Sequence[str], default_int64: int = -1, default_string: str = "_Unused"
) -> Value:
    defaults: dict[str, Any] = {"default_int64": default_int64, "default_string": default_string}
    return CategoryMapper(x, cats_strings=classes_strings, cats_int64s=range(len(classes_strings)), **defaults)


@onnx_op(domain=ML, since=2)
def LabelEncoder(
    x: Value,
    *,
    keys_strings: Sequence[str] = (),
    keys_int64s: Sequence[int] = (),
    keys_floats: Sequence[float] = (),
    keys_tensor: Weight | None = None,
    values_strings: Sequence[str] = (),
    values_int64s: Sequence[int] = (),
    values_floats: Sequence[float] = (),
    values_tensor: Weight | None = None,
    default_string: str = "_Unused",
    default_int64: int = -1,
    default_float: float = -0.0,
    default_tensor: Weight | None = None,
) -> Value:
    keys = read_table(keys_strings, keys_int64s, keys_floats, keys_tensor)
    values = read_table(values_strings, values_int64s, values_floats, values_tensor)
    default = default_string if values.dtype == OBJECT else default_float if is_float(values.dtype) else default_int64
    return _map_keys(x, keys, values, default if default_tensor is None else default_tensor.read().item())


@onnx_op(domain=ML)
def OneHotEncoder(
    x: Value, *, cats_strings: Sequence[str] = (), cats_int64s: Sequence[int] = (), zeros: int = 1
) -> Value:
    categories = read_table(cats_strings, cats_int64s)
    position, category_indices = _find_key_indices(x, categories), F.to_tensor(np.arange(len(categories)))
    if not zeros:
        # The bounds check of this lookup fails the run on an unknown category.
        position = F.take(category_indices, position, 0)
    return F.equal(position[..., None], category_indices).astype(FLOAT32)


@onnx_op(domain=ML)
def ArrayFeatureExtractor(x: Value, indices: Value) -> Value:
    return F.take(x[None] if x.ndim == 1 else x, indices.reshape(indices.size), -1)


@onnx_op(domain=ML)
def Binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    return (x.astype(x.dtype if is_float(x.dtype) else FLOAT64) > threshold).astype(x.dtype)


@onnx_op(domain=ML)
def Scaler(x: Value, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)) -> Value:
    x = x if x.dtype == FLOAT64 else x.astype(FLOAT32)
    return ((x - F.to_tensor(offset, x.dtype)) * F.to_tensor(scale, x.dtype)).astype(FLOAT32)


@onnx_op(domain=ML)
def Normalizer(x: Value, *, norm: str = "MAX") -> Value:
    x = x.astype(FLOAT32)
    norms = {"MAX": x.max(-1, True), "L1": abs(x).sum(-1, True), "L2": F.sqrt((x * x).sum(-1, True))}
    divisor = get_choice("norm", norm, norms)
    return x / F.where(F.equal(divisor, 0), 1, divisor)


@onnx_op(domain=ML)
def Imputer(
    x: Value,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    replaced = replaced_value_float if imputed_value_floats else replaced_value_int64
    is_missing = ~F.equal(x, x) if np.isnan(replaced) else F.equal(x, replaced)
    return F.where(is_missing, F.to_tensor(imputed_value_floats or imputed_value_int64s, x.dtype), x)


@onnx_op(domain=ML)
def FeatureVectorizer(*parts: Value, inputdimensions: Sequence[int]) -> Value:
    cropped = [to_rows(x).astype(FLOAT32)[:, :width] for x, width in zip(parts, inputdimensions, strict=True)]
    return F.concat([F.pad_axis(x, 1, 0, n - x.shape[1]) for x, n in zip(cropped, inputdimensions, strict=True)], 1)


@host_op(domain=ML)
def ZipMap(*, classlabels_strings: Sequence[str] = (), classlabels_int64s: Sequence[int] = ()) -> HostFunction:
    labels: Sequence[Any] = classlabels_strings or classlabels_int64s
    return lambda x: [[dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()]]


@host_op(domain=ML)
def DictVectorizer(*, string_vocabulary: Sequence[str] = (), int64_vocabulary: Sequence[int] = ()) -> HostFunction:
    vocabulary: Sequence[Any] = string_vocabulary or int64_vocabulary

    def vectorise_map(entries: Map) -> list[np.ndarray]:
        default = "" if entries.dtype == OBJECT else 0
        return [np.array([[entries.get(key, default) for key in vocabulary]], entries.dtype)]

    return vectorise_map


@host_op(domain=ML)
def CastMap(*, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> HostFunction:
    dtype = get_choice("cast_to", cast_to, {"TO_FLOAT": FLOAT32, "TO_INT64": INT64, "TO_STRING": OBJECT})

    def cast_map(entries: Map) -> list[np.ndarray]:
        keys = sorted(entries) if map_form == "DENSE" else range(max_map)
        values = np.array([[entries.get(key, 0) for key in keys]], entries.dtype)
        converts_text = (values.dtype == OBJECT) != (dtype == OBJECT)
        values = CastText(dtype).evaluate(values) if converts_text else values.astype(dtype)
        return [np.where([key in entries for key in keys], values, "0") if dtype == OBJECT else values]

    return cast_map
