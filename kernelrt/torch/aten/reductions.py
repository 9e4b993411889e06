"""Translations of reductions, cumulative sums, sorting and softmax."""

import functools
from collections.abc import Sequence

import numpy as np

from kernelrt.dtypes import BOOL, INT64
from kernelrt.graph.model.kernel_graph import Tensor
from kernelrt.torch.aten.registry import AtenCall, Size, TracedTensor, register_translation
from kernelrt.torch.aten.shapes import count_elements

type Axes = int | Sequence[int] | None


def _normalise_axes(x: TracedTensor, axes: Axes) -> list[int]:
    """Return `axes` as a list. In ATen, no axes means all axes of `x`, and a scalar accepts axis 0."""
    return [axes] * bool(x.ndim) if isinstance(axes, int) else list(axes if axes and x.ndim else range(x.ndim))


def _translate_reduction(
    op_type: str, call: AtenCall, x: TracedTensor, axes: Axes = None, keepdim: bool = False
) -> Tensor:
    return call.op(
        op_type, call.widen(call.cast(x)), call.to_int_vector(_normalise_axes(x, axes)), keepdims=int(keepdim)
    )


for _names, _op_type in {"sum": "Sum", "mean": "Mean", "prod": "Prod", "amax max.default": "Max"}.items():
    register_translation(*_names.split())(functools.partial(_translate_reduction, f"Reduce{_op_type}"))
register_translation("amin", "min.default")(functools.partial(_translate_reduction, "ReduceMin"))


@register_translation()
def any_(call: AtenCall, x: TracedTensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    booleans = call.cast(x, BOOL)
    return (
        booleans
        if axes == []
        else call.op("ReduceMax", booleans, call.to_int_vector(_normalise_axes(x, axes)), keepdims=int(keepdim))
    )


@register_translation("var_mean.correction")
def var_mean(
    call: AtenCall, x: TracedTensor, axes: Axes, correction: float | None, keepdim: bool
) -> tuple[Tensor, Tensor]:
    axis_list, widened = _normalise_axes(x, axes), call.widen(x)
    centred = widened - widened.mean(*axis_list, keepdims=True)
    squares, mean = centred * centred, widened.mean(*axis_list, keepdims=keepdim)
    if correction == 0:
        return squares.mean(*axis_list, keepdims=keepdim), mean
    degrees_of_freedom = call.widen(count_elements([*map(x.size, axis_list)])) - call.widen(
        1 if correction is None else correction
    )
    return squares.sum(*axis_list, keepdims=keepdim) / call.op("Relu", degrees_of_freedom), mean


@register_translation("var.correction")
def var(call: AtenCall, x: TracedTensor, axes: Axes, correction: float | None, keepdim: bool) -> Tensor:
    return var_mean(call, x, axes, correction, keepdim)[0]


def _translate_arg_extremum(op_type: str, call: AtenCall, x: TracedTensor, axis: int | None, keepdim: bool) -> Tensor:
    if axis is None or not x.ndim:
        return call.op(op_type, call.widen(x, x.dtype).reshape(-1)).reshape(*[1] * call.first_result.ndim)
    return call.op(op_type, call.widen(x, x.dtype), axis=axis, keepdims=int(keepdim))


def _translate_extremum(kind: str, call: AtenCall, x: TracedTensor, axis: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return _translate_reduction(f"Reduce{kind}", call, x, axis, keepdim), _translate_arg_extremum(
        f"Arg{kind}", call, x, axis, keepdim
    )


for _kind in "Max", "Min":
    register_translation(f"arg{_kind.lower()}")(functools.partial(_translate_arg_extremum, f"Arg{_kind}"))
    register_translation(f"{_kind.lower()}.dim")(functools.partial(_translate_extremum, _kind))


@register_translation()
def cumsum(call: AtenCall, x: TracedTensor, axis: int) -> Tensor:
    return call.op("CumSum", call.widen(call.cast(x)), np.int64(axis)) if x.ndim else x


@register_translation()
def topk(call: AtenCall, x: TracedTensor, k: Size, axis: int, largest: bool, sorted: bool) -> list[Tensor]:
    if not x.ndim:
        return [x, call.cast(0, INT64)]
    return call.op("TopK", call.widen(x), call.to_int_vector([k]), axis=axis, largest=int(largest), outputs=2)


@register_translation("sort.default", "sort.stable")
def sort(call: AtenCall, x: TracedTensor, dim: int, descending: bool, stable: bool = False) -> list[Tensor]:
    return topk(call, x, x.size(dim) if x.ndim else 1, dim, descending, sorted=True)


def _translate_softmax(op_type: str, call: AtenCall, x: TracedTensor, axis: int, half_to_float: bool) -> Tensor:
    return (
        call.op(op_type, call.widen(x), axis=axis) if x.ndim else call.op(op_type, call.widen(x).reshape(1)).reshape()
    )


register_translation("_softmax")(functools.partial(_translate_softmax, "Softmax"))
register_translation("_log_softmax")(functools.partial(_translate_softmax, "LogSoftmax"))
