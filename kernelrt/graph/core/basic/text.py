"""Primitives on strings. They have no kernels, so their NumPy implementations run on the host."""

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from kernelrt.dtypes import BOOL, FLOAT64, INT64, OBJECT, is_float
from kernelrt.graph.core.value import Primitive, Type, Value


@attrs.frozen
class CastText(Primitive):
    """Parses strings as numbers, or formats numbers as strings with the fewest digits that round-trip."""

    dtype: np.dtype

    def infer(self, *inputs: Value) -> Type:
        return self.dtype, inputs[0].shape

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        (x,) = arrays
        if self.dtype == OBJECT:
            texts = [_format_float(number) if is_float(x.dtype) else str(int(number)) for number in x.flat]
            return np.array(texts, OBJECT).reshape(x.shape)
        if is_float(self.dtype) or self.dtype == BOOL:
            return np.array([*map(float, x.flat)], FLOAT64).astype(self.dtype).reshape(x.shape)
        return (
            np.array([_parse_integer(text) % 2**64 for text in x.flat], np.uint64).astype(self.dtype).reshape(x.shape)
        )


def _format_float(number: Any) -> str:
    text = np.format_float_positional(number if isinstance(number, np.floating) else np.float32(number), trim="-")
    return {"nan": "NaN", "inf": "INF", "-inf": "-INF"}.get(text, text)


def _parse_integer(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        return int(float(text))


@attrs.frozen(eq=False)
class FindText(Primitive):
    """Looks up each string in `positions`, and gives `default_index` for one that is missing."""

    positions: Mapping[str, int] = attrs.field(repr=False)
    default_index: int

    def infer(self, *inputs: Value) -> Type:
        return INT64, inputs[0].shape

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        (x,) = arrays
        return np.array([self.positions.get(text, self.default_index) for text in x.flat], INT64).reshape(x.shape)
