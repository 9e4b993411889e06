"""Constant folding, and the evaluation of a graph with the primitives' NumPy reference implementations.

Small results are folded as they are created, symbolic sizes included. A large constant stays an expression, marked
`is_constant`, and is evaluated only when a device loads it.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from kernelrt.dtypes import OBJECT
from kernelrt.errors import UnsupportedError
from kernelrt.graph.core import basic as P
from kernelrt.graph.core import value as values
from kernelrt.graph.core.scope import get_current_scope
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import Expr, Size, estimate_size, get_complexity, is_literal, map_sizes
from kernelrt.limits import MAX_AXES, MAX_ELEMENTS, MAX_FOLDED_ELEMENTS, MAX_SIZE_COMPLEXITY, check_axes

if TYPE_CHECKING:
    from kernelrt.graph.core.value import Value

MAX_SMALL_ELEMENTS = 64
"""The size of the largest tensor that is folded immediately. It is ample for shapes, pads and axes."""

MAX_GROWTH_FACTOR = 64
"""How many times larger than its source weights a constant may be. Unpacking and padding need far less."""


def is_small(value: Value) -> bool:
    return is_literal(value.shape) and estimate_size(value.size) <= MAX_SMALL_ELEMENTS


def fold_value(value: Value) -> Value:
    """Return a leaf with the elements of `value` if it is small and known, or else `value` with `is_constant` set."""
    _check_limits(value)
    if not value.inputs:
        is_huge_range = isinstance(value.op, P.Iota) and estimate_size(value.size) > MAX_FOLDED_ELEMENTS
        value.is_constant = not isinstance(value.op, P.Input) and _has_no_symbols(value) and not is_huge_range
        return value
    if isinstance(value.op, P.Alias) or value.op.has_effect:
        return value
    if is_small(value) and _has_no_symbols(value):
        if value.size == 0:
            return P.create_constant(np.empty(values.to_literal_shape(value.shape), value.dtype))
        if all(map(is_small, value.inputs)) and (folded := _fold_small(value)) is not None:
            return folded
    if all(operand.is_constant for operand in value.inputs) and _has_no_symbols(value):
        value.is_constant = isinstance(value.op, P.Remap) or not _is_far_larger_than_sources(value)
    return value


def _check_limits(value: Value) -> None:
    element_count = math.prod([size for size in value.shape if isinstance(size, int) and size])
    if value.ndim > MAX_AXES or element_count > MAX_ELEMENTS:
        description = f"a tensor of node {', '.join(map(repr, value.origins))}" if value.origins else "an input"
        check_axes(value.ndim, description)
        raise UnsupportedError(f"{description} is too large: {value!r} has over {MAX_ELEMENTS:,} elements")


def _has_no_symbols(value: Value) -> bool:
    return is_literal(value.shape) and map_sizes(value.op, lambda _: 0) is value.op


def _is_far_larger_than_sources(value: Value) -> bool:
    size = estimate_size(value.size)
    source_size = sum(estimate_size(P.get_base(operand).size) for operand in value.inputs)
    return size > max(MAX_FOLDED_ELEMENTS, 2 * source_size) or any(
        map(_is_far_larger_than_weights, (value, *value.inputs))
    )


def _is_far_larger_than_weights(constant: Value) -> bool:
    """Return whether evaluating `constant` would process far more elements than its source weights have."""
    if (size := estimate_size(constant.size)) <= MAX_FOLDED_ELEMENTS:
        return False
    return size > MAX_GROWTH_FACTOR * sum(
        estimate_size(leaf.size) for leaf in values.sort_topologically([constant]) if not leaf.inputs
    )


def _fold_small(value: Value) -> Value | None:
    arrays = []
    for operand in value.inputs:
        if (array := get_known_elements(operand)) is None:
            return None
        arrays.append(array)
    if all(array.dtype == operand.dtype for array, operand in zip(arrays, value.inputs, strict=True)):
        return P.create_constant(_evaluate_primitive(value.op, value.dtype, arrays))
    sizes = value.op.evaluate_sizes(value.inputs, *arrays)
    if sizes is None or any(get_complexity(size) > MAX_SIZE_COMPLEXITY for size in np.asarray(sizes, OBJECT).flat):
        return None
    return P.create_sizes_tensor(np.asarray(sizes, OBJECT), value.dtype)


def get_known_elements(value: Value) -> np.ndarray | None:
    """Return the elements of `value`, as numbers or an object array of sizes, or None if lowering lacks them."""
    if isinstance(value.op, P.Literal):
        return value.op.evaluate()
    if isinstance(value.op, P.Sizes):
        return value.op.to_object_array()
    if value.is_constant:
        if _is_far_larger_than_weights(value):
            raise ShapeError(f"needs the elements of {value!r} at load, but the limit is {MAX_FOLDED_ELEMENTS:,}")
        return evaluate([value])[0]
    return get_current_scope().observed.get(value)


def _evaluate_primitive(op: values.Primitive, dtype: np.dtype, arrays: Sequence[np.ndarray]) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(op.evaluate(*arrays), dtype)


def evaluate(
    roots: Sequence[Value],
    feeds: Mapping[Value, np.ndarray] | None = None,
    evaluate_size: Callable[[Expr], Size] | None = None,
) -> list[np.ndarray]:
    """Evaluate `roots` with the primitives' NumPy reference implementations.

    `feeds` supplies the elements of some values, and `evaluate_size` maps each symbolic size to an integer.
    """
    arrays = dict(feeds or {})
    order = [value for value in values.sort_topologically(roots, arrays.__contains__) if value not in arrays]
    reader_counts = Counter([*roots, *(operand for value in order for operand in value.inputs)])
    for value in order:
        op = map_sizes(value.op, evaluate_size) if evaluate_size else value.op
        arrays[value] = _evaluate_primitive(op, value.dtype, [arrays[operand] for operand in value.inputs])
        for operand in value.inputs:
            reader_counts[operand] -= 1
            if not reader_counts[operand]:
                del arrays[operand]
    return [arrays[root] for root in roots]
