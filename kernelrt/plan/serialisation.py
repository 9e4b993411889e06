"""Converts a plan to JSON and back. Arrays are stored separately, so that they can be mapped.

JSON objects stand for everything but lists and scalars. Each has one key, which names a type.
"""

import base64
import json
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from kernelrt.dtypes import to_dtype
from kernelrt.plan import loops
from kernelrt.plan.code import Code, CodeImage
from kernelrt.plan.segments import BranchPlan, HostTask, Plan, SegmentPlan, ValueQuery
from kernelrt.plan.task_table import ALIGNMENT, KernelTask, Output, TaskTable
from kernelrt.plan.tensor_spec import TensorSpec

RECORD_TYPES: dict[str, Any] = {
    record_type.__name__: record_type
    for record_type in (
        *(Plan, BranchPlan, SegmentPlan, ValueQuery, HostTask, TensorSpec, TaskTable, KernelTask, Output, CodeImage),
        *(loops.LoopDriver, loops.ScanDriver, loops.BatchScanDriver),
    )
}
"""The classes that are stored as their fields. An instance of a subclass is stored as its base class."""


class NotStorableError(Exception):
    """A plan refers to something that is not data, such as the function of a host operator."""


def align_offset(offset: int) -> int:
    return offset + -offset % ALIGNMENT


class Encoder:
    """Encodes objects, and collects the arrays that they refer to. A shared array or routine is stored once."""

    def __init__(self) -> None:
        self.array_bytes = 0
        self._arrays: dict[int, tuple[int, np.ndarray]] = {}
        self._code_indices: dict[Code, int] = {}

    def to_json(self, item: Any) -> bytes:
        """Return `item` as one line of JSON. Raises NotStorableError if it is not data."""
        return json.dumps(self._encode(item), separators=(",", ":")).encode()

    def iterate_array_chunks(self) -> Iterator[bytes | np.ndarray]:
        """Yield the `array_bytes` bytes that a Decoder needs."""
        for _, array in self._arrays.values():
            yield np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            yield bytes(-array.nbytes % ALIGNMENT)

    def _encode(self, item: Any) -> Any:
        match item:
            case None | int() | str():
                return item
            case np.integer():
                return int(item)
            case list():
                return [*map(self._encode, item)]
            case tuple() | set():
                return {"set" if isinstance(item, set) else "tuple": [*map(self._encode, item)]}
            case dict():
                return {"dict": [[self._encode(key), self._encode(value)] for key, value in item.items()]}
            case bytes():
                return {"bytes": base64.b64encode(item).decode()}
            case np.dtype():
                return {"dtype": item.name}
            case np.ndarray() if not item.dtype.hasobject:
                if id(item) not in self._arrays:
                    self._arrays[id(item)] = self.array_bytes, item
                    self.array_bytes = align_offset(self.array_bytes + item.nbytes)
                return {"array": [self._arrays[id(item)][0], item.shape, item.dtype.name]}
            case Code() if item in self._code_indices:
                return {"code_index": self._code_indices[item]}
            case Code():
                fields = self._encode([item.image, item.callees, item.callbacks])
                self._code_indices[item] = len(self._code_indices)  # A parser finishes the callees first, too.
                return {"code": fields}
        for base in type(item).__mro__:
            if RECORD_TYPES.get(base.__name__) is base:
                return {base.__name__: [self._encode(getattr(item, field.name)) for field in attrs.fields(base)]}
        raise NotStorableError(f"a plan cannot store a {type(item).__name__}")


class Decoder:
    """Decodes what one Encoder produced, in the same order. The arrays are views of `array_bytes`."""

    def __init__(self, array_bytes: np.ndarray) -> None:
        self._array_bytes = array_bytes
        self._codes: list[Code] = []

    def from_json(self, text: bytes) -> Any:
        return json.loads(text, object_pairs_hook=self._decode)

    def _decode(self, pairs: list[tuple[str, Any]]) -> Any:
        ((kind, content),) = pairs
        match kind:
            case "tuple":
                return tuple(content)
            case "set":
                return set(content)
            case "dict":
                return dict(content)
            case "bytes":
                return base64.b64decode(content)
            case "dtype":
                return to_dtype(content)
            case "array":
                offset, shape, dtype = content
                return np.ndarray(shape, to_dtype(dtype), self._array_bytes, offset)
            case "code_index":
                return self._codes[content]
            case "code":
                self._codes.append(Code(*content))
                return self._codes[-1]
        record_type = RECORD_TYPES[kind]
        return record_type(**{field.alias: x for field, x in zip(attrs.fields(record_type), content, strict=True)})
