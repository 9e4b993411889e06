"""Reductions, cumulative operators, arg-extremes, TopK and matrix products."""

import functools
import math
from collections.abc import Callable

from kernelrt.dtypes import FLOAT64, INT64, is_float
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.casts import narrow_result, widen_tensor
from kernelrt.graph.core.value import Value
from kernelrt.graph.operators.registry import Ints, onnx_op, read_literals
from kernelrt.graph.primitives import get_reduction_identity
from kernelrt.graph.primitives.determinant import Determinant
from kernelrt.graph.primitives.scan_sort import argsort, find_extreme_index, scan
from kernelrt.graph.sizes import prod

type ReduceFunction = Callable[[Value, list[int], bool], Value]


def register_reduction(name: str, reduce: ReduceFunction) -> None:
    """Register `reduce(x, axes, keepdims)` as operator `name`, with the arguments that all Reduce operators share."""

    @onnx_op(name)
    def apply_reduction(x: Value, axes: Ints = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
        reduced_axes = read_literals(axes)
        reduced_axes = reduced_axes if reduced_axes or noop_with_empty_axes else [*range(x.ndim)]
        return narrow_result(reduce(widen_tensor(x), reduced_axes, bool(keepdims)), x.dtype)


def _to_float(x: Value) -> Value:
    return x if is_float(x.dtype) else x.astype(FLOAT64)


def _compute_mean(x: Value, axes: list[int], keepdims: bool) -> Value:
    """Return the mean over `axes`. Integers are summed in 64 bits, and their mean is rounded toward zero."""
    return (x if is_float(x.dtype) or x.dtype.itemsize == 8 else x.astype(INT64)).mean(axes, keepdims)


def _sum_squares(x: Value, axes: list[int], keepdims: bool) -> Value:
    return (x * x).sum(axes, keepdims)


def _compute_log_sum_exp(x: Value, axes: list[int], keepdims: bool) -> Value:
    largest = _to_float(x).max(axes, keepdims=True)
    shift = F.where(abs(largest) < math.inf, largest, 0)
    total = F.exp(_to_float(x) - shift).sum(axes, keepdims)
    return F.log(total) + shift.reshape(*total.shape)


register_reduction("ReduceSum", Value.sum)
register_reduction("ReduceMax", Value.max)
register_reduction("ReduceMin", Value.min)
register_reduction("ReduceMean", _compute_mean)
register_reduction("ReduceProd", functools.partial(F.reduce, "mul"))
register_reduction("ReduceSumSquare", _sum_squares)
register_reduction("ReduceL1", lambda x, axes, keepdims: abs(x).sum(axes, keepdims))
register_reduction("ReduceL2", lambda x, axes, keepdims: F.sqrt(_sum_squares(_to_float(x), axes, keepdims)))
register_reduction("ReduceLogSum", lambda x, axes, keepdims: F.log(_to_float(x).sum(axes, keepdims)))
register_reduction("ReduceLogSumExp", _compute_log_sum_exp)


def _find_extreme_index(name: str, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    position = find_extreme_index(name, x, axis, bool(select_last_index))
    return position if keepdims else position[(*[slice(None)] * x.normalise_axis(axis), 0)]


onnx_op("ArgMax")(functools.partial(_find_extreme_index, "max"))
onnx_op("ArgMin")(functools.partial(_find_extreme_index, "min"))


@onnx_op(since=13)
def Hardmax(x: Value, *, axis: int = -1) -> Value:
    positions = F.align_to_axis(F.arange(x.shape[x.normalise_axis(axis)]), x.normalise_axis(axis), x.ndim)
    return F.equal(positions, find_extreme_index("max", x, axis)).astype(x.dtype)


@onnx_op("Hardmax")
def apply_flattened_hardmax(x: Value, *, axis: int = 1) -> Value:
    return Hardmax(x.reshape(prod(x.shape[: x.normalise_axis(axis)]), prod(x.shape[axis:]))).reshape(*x.shape)


@onnx_op()
def TopK(x: Value, k: Value | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Value, Value]:
    (count,) = F.to_tensor(k).read_sizes()
    order = argsort(x, axis, count, descending=bool(largest))
    return F.gather(x, {x.normalise_axis(axis): order}), order


def _accumulate_axis(name: str, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    (scan_axis,) = map(x.normalise_axis, read_literals(axis))
    direction = -1 if reverse else 1
    totals = scan(name, F.slice_axis(x, scan_axis, None, None, direction), scan_axis)
    if exclusive:
        shifted = F.pad_axis(totals, scan_axis, 1, 0, get_reduction_identity(name, x.dtype))
        totals = F.narrow(shifted, scan_axis, 0, x.shape[scan_axis])
    return F.slice_axis(totals, scan_axis, None, None, direction)


onnx_op("CumSum")(functools.partial(_accumulate_axis, "add"))
onnx_op("CumProd")(functools.partial(_accumulate_axis, "mul"))
onnx_op("MatMul")(F.matmul)


@onnx_op()
def Gemm(
    a: Value, b: Value, c: Value | None = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Value:
    y = (a.T if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    # A fractional alpha or beta requires floating-point arithmetic, even for integer operands.
    widen_operand = widen_tensor if alpha % 1 == beta % 1 == 0 else lambda x: _to_float(widen_tensor(x))
    y = alpha * widen_operand(y)
    return narrow_result(y if c is None or beta == 0 else y + F.broadcast_to(beta * widen_operand(c), y.shape), a.dtype)


@onnx_op()
def Det(x: Value) -> Value:
    *batch, size, _ = x.shape
    matrices = F.require_shape(_to_float(widen_tensor(x)), (*batch, size, size)).reshape(prod(batch), size, size)
    return Determinant()(matrices).astype(x.dtype).reshape(*batch)
