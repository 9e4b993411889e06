"""Translations of the operators that create or rearrange tensors."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from kernelrt.dtypes import FLOAT64, INT64, is_float
from kernelrt.graph.model.kernel_graph import Tensor
from kernelrt.torch.aten.registry import (
    MAX_INDEX,
    AtenCall,
    Operand,
    Size,
    TracedTensor,
    get_example_dtype,
    register_translation,
    reject_if,
    to_literal,
)


@register_translation("alias", "clone", "detach", "lift_fresh", "lift_fresh_copy", "_to_copy")
def alias(call: AtenCall, x: Tensor, non_blocking: bool = False) -> Tensor:
    return x


@register_translation("prims.convert_element_type")
def convert_element_type(call: AtenCall, x: Tensor, dtype: torch.dtype) -> Tensor:
    return x


@register_translation("_local_scalar_dense")
def item(call: AtenCall, x: Tensor) -> Tensor:
    return x.reshape()


@register_translation()
def copy(call: AtenCall, x: TracedTensor, source: Tensor, non_blocking: bool) -> Tensor:
    return call.reshape(call.expand(call.cast(source), x.shape), x.shape)


@register_translation()
def sym_size(call: AtenCall, x: TracedTensor, axis: int) -> Size:
    return x.size(axis)


@register_translation()
def sym_numel(call: AtenCall, x: TracedTensor) -> Tensor:
    return call.op("Size", x)


@register_translation()
def full(call: AtenCall, shape: Sequence[Size], fill: Operand) -> Tensor:
    return call.expand(call.cast(fill), call.substitute_batch(shape))


@register_translation()
def full_like(call: AtenCall, x: TracedTensor, fill: Operand) -> Tensor:
    return full(call, x.shape, fill)


@register_translation("empty", "empty_strided", "empty_permuted")
def empty(call: AtenCall, shape: Sequence[Size], layout: Any = None) -> Tensor:
    return full(call, shape, 0)


@register_translation()
def scalar_tensor(call: AtenCall, scalar: Operand) -> Tensor:
    return call.cast(scalar)


@register_translation()
def arange(call: AtenCall, *bounds: Operand, step: Operand = 1) -> Tensor:
    start, stop, step = (0, *bounds, step) if len(bounds) == 1 else (*bounds, step)[:3]
    if call.batch_size is not None and (start, stop, step) == (0, 1, 1):
        return call.iota(call.batch_size)
    are_integers = not any(is_float(get_example_dtype(getattr(x, "example", x))) for x in (start, stop, step))
    reject_if(not are_integers and not is_float(call.dtype), "an integer arange with floating-point bounds or step")
    return call.op("Range", *(call.cast(x, INT64 if are_integers else FLOAT64) for x in (start, stop, step)))


@register_translation("prims.iota")
def iota(call: AtenCall, length: Size, start: Size, step: Size, requires_grad: bool) -> Tensor:
    return call.iota(length) * step + start


@register_translation("view.default", "_unsafe_view")
def view(call: AtenCall, x: TracedTensor, shape: Sequence[Size]) -> Tensor:
    # Tracing has often resolved a -1 to a static size.
    pairs = zip(shape, call.result.shape, strict=True)
    sizes = [traced if isinstance(traced, int) else size for size, traced in pairs]
    if call.batch_size is None or -1 in sizes or not sizes or not statically_known_true(call.result.numel() > 0):
        return call.reshape(x, call.substitute_batch(sizes))
    sizes[sizes.index(1) if 1 in sizes else 0] = -1  # This axis absorbs the batch size, if the tensor has one.
    return call.reshape(x, sizes)


@register_translation()
def expand(call: AtenCall, x: TracedTensor, shape: Sequence[Size], implicit: bool) -> Tensor:
    return call.expand(
        x, [1 if isinstance(size, int) and size == -1 else size for size in call.substitute_batch(shape)]
    )


@register_translation("prims.broadcast_in_dim")
def broadcast_in_dim(call: AtenCall, x: TracedTensor, shape: Sequence[Size], source_axes: Sequence[int]) -> Tensor:
    return call.expand(call.unsqueeze(x, [axis for axis in range(len(shape)) if axis not in source_axes]), shape)


@register_translation()
def as_strided(
    call: AtenCall, x: TracedTensor, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None
) -> Tensor:
    """Translate an as_strided that moves no element, as when global pooling marks its result as channels-last."""
    old, new = x.example, call.result
    axes = zip(old.shape, new.shape, old.stride(), new.stride(), strict=False)
    is_identity = all(statically_known_true((a == b) & ((a == 1) | (step == stride))) for a, b, step, stride in axes)
    reject_if(not is_identity or old.ndim != new.ndim or offset is not None, "as_strided that moves elements")
    return x


@register_translation()
def permute(call: AtenCall, x: TracedTensor, order: Sequence[int]) -> Tensor:
    return x.transpose(*(axis % x.ndim for axis in order))


@register_translation()
def unsqueeze(call: AtenCall, x: Tensor, axis: int) -> Tensor:
    return call.unsqueeze(x, [axis])


@register_translation("squeeze.dims")
def squeeze(call: AtenCall, x: TracedTensor, axes: Sequence[int]) -> Tensor:
    unit_axes = [axis for axis in axes if x.ndim > call.result.ndim and x.example.shape[axis] == 1]
    return call.op("Squeeze", x, call.to_int_vector(unit_axes)) if unit_axes else x


@register_translation("slice.Tensor")
def slice_(
    call: AtenCall, x: Tensor, axis: int, start: Size | None, stop: Size | None = None, step: Size = 1
) -> Tensor:
    bounds = 0 if start is None else start, MAX_INDEX if stop is None else stop, axis, to_literal(step)
    return call.op("Slice", x, *(call.to_int_vector([bound]) for bound in bounds))


@register_translation("select.int")
def select(call: AtenCall, x: Tensor, axis: int, index: Size) -> Tensor:
    return call.op("Gather", x, call.cast(index, INT64), axis=axis)


@register_translation()
def flip(call: AtenCall, x: TracedTensor, axes: Sequence[int]) -> Tensor:
    if not x.ndim or not axes:
        return x
    starts, stops, steps = (call.to_int_vector([bound] * len(axes)) for bound in (-1, -MAX_INDEX, -1))
    return call.op("Slice", x, starts, stops, call.to_int_vector(axes), steps)


@register_translation()
def split_with_sizes(call: AtenCall, x: Tensor, sizes: Sequence[Size], axis: int) -> list[Tensor]:
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [slice_(call, x, axis, start, stop) for start, stop in bounds]


@register_translation()
def cat(call: AtenCall, parts: Sequence[TracedTensor], axis: int) -> Tensor:
    """Concatenate `parts` along `axis`. As in PyTorch, an empty vector among tensors of any rank is skipped."""
    return call.op("Concat", *(call.cast(x) for x in parts if x.ndim == call.result.ndim), axis=axis)


@register_translation()
def repeat(call: AtenCall, x: TracedTensor, counts: Sequence[Size]) -> Tensor:
    return call.op("Tile", call.unsqueeze(x, range(len(counts) - x.ndim)), call.to_int_vector(counts)) if counts else x


def _translate_pad(call: AtenCall, x: Tensor, widths: Sequence[Size], fill: Operand = 0, *, mode: str) -> Tensor:
    axes = [-1 - axis for axis in range(len(widths) // 2)]
    return call.op(
        "Pad",
        x,
        call.to_int_vector([*widths[::2], *widths[1::2]]),
        call.cast(fill),
        call.to_int_vector(axes),
        mode=mode,
    )


def _translate_reflect_or_edge_pad(call: AtenCall, x: Tensor, widths: Sequence[Size], *, mode: str) -> Tensor:
    """Pad `x`. Negative `widths` are rejected, since PyTorch crops after padding and ONNX crops before."""
    reject_if(any(getattr(width, "example", width) < 0 for width in widths), f"negative padding in {mode} mode")
    return _translate_pad(call, x, widths, mode=mode)


register_translation("constant_pad_nd")(functools.partial(_translate_pad, mode="constant"))
for _name, _mode in ("reflection", "reflect"), ("replication", "edge"):
    register_translation(*(f"{_name}_pad{rank}d" for rank in (1, 2, 3)))(
        functools.partial(_translate_reflect_or_edge_pad, mode=_mode)
    )


@register_translation()
def unfold(call: AtenCall, x: TracedTensor, axis: int, size: Size, step: Size) -> Tensor:
    reject_if(not x.ndim, "unfold of a scalar")
    axis %= x.ndim
    starts = call.iota((call.cast(x.size(axis), INT64) - size) / step + 1) * step
    windows = call.op("Gather", x, call.unsqueeze(starts, [1]) + call.iota(size), axis=axis)
    return windows.transpose(*range(axis + 1), *range(axis + 2, x.ndim + 1), axis + 1)


@register_translation()
def diagonal(call: AtenCall, x: TracedTensor, offset: int, first: int, second: int) -> Tensor:
    axes, offset = [first % x.ndim, second % x.ndim], to_literal(offset)
    for axis, start in zip(axes, (max(-offset, 0), max(offset, 0)), strict=True):
        x = TracedTensor(x.graph, slice_(call, x, axis, start).name, x.dtype, x.example)
    count = call.op("Min", *(call.op("Gather", call.op("Shape", x), call.cast(axis, INT64)) for axis in axes))
    other_axes = [axis for axis in range(x.ndim) if axis not in axes]
    coordinates = call.expand(call.unsqueeze(call.iota(count), [1]), [count, 2])
    return call.op("GatherND", x.transpose(*axes, *other_axes), coordinates).transpose(*range(1, x.ndim - 1), 0)


def count_elements(sizes: Sequence[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)
