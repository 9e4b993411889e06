"""Small operators outside the standard, which converters and older exporters write for ONNX Runtime."""

from collections.abc import Sequence

from kernelrt.graph.core import functions as F
from kernelrt.graph.core.casts import use_compute_dtype
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Value
from kernelrt.graph.operators.activations import Softplus
from kernelrt.graph.operators.microsoft_quantised import MICROSOFT
from kernelrt.graph.operators.registry import onnx_op
from kernelrt.graph.operators.sampling import GridSample
from kernelrt.graph.operators.shapes import Trilu
from kernelrt.graph.shape_constraints import ShapeError


@onnx_op()
def Affine(x: Value, *, alpha: float = 1, beta: float = 0) -> Value:
    return alpha * x + beta


@onnx_op()
def Scale(x: Value, *, scale: float = 1) -> Value:
    return scale * x


@onnx_op()
def ImageScaler(x: Value, *, bias: Sequence[float] = (), scale: float = 1) -> Value:
    if not bias:
        return scale * x
    return scale * x + F.align_to_axis(F.require_shape(F.to_tensor(bias, x.dtype), x.shape[1:2]), 1, x.ndim)


@onnx_op()
def ScaledTanh(x: Value, *, alpha: float, beta: float) -> Value:
    return alpha * F.apply_elementwise("tanh", beta * x)


@onnx_op()
def ParametricSoftplus(x: Value, *, alpha: float, beta: float) -> Value:
    return alpha * Softplus(beta * x)


@onnx_op()
def Crop(x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    """Crop by `border` (left, top, right, bottom). `scale` (height, width) overrides right and bottom."""
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    for axis, start, extent in (2, top, height), (3, left, width):
        for size in start, extent, x.shape[axis] - start - extent:
            get_assumptions().require(
                size, ">=", 0, f"requires a window inside the image, got border={list(border)} and scale={list(scale)}"
            )
        x = F.narrow(x, axis, start, extent)
    return x


@onnx_op(domain=MICROSOFT)
@use_compute_dtype
def CDist(a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    if metric not in ("euclidean", "sqeuclidean"):
        raise ShapeError(f"requires metric to be 'euclidean' or 'sqeuclidean', got {metric!r}")
    differences = a[:, None] - F.require_shape(b, (b.shape[0], a.shape[1]))
    squares = (differences * differences).sum(-1)
    return F.sqrt(squares) if metric == "euclidean" else squares


onnx_op(domain=MICROSOFT)(GridSample)
onnx_op(domain=MICROSOFT)(Trilu)
