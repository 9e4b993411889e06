"""The NPU's layouts, and the pass that keeps tensors in them until some operator needs another."""

import attrs
import numpy as np

from kernelrt.device.npu.chips import CUBE_SIDE
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Type, Value
from kernelrt.graph.layouts import Layout, evaluate_on_array
from kernelrt.graph.passes import Pass, rule
from kernelrt.graph.sizes import Shape
from kernelrt.graph.views import View


def create_nc1hwc0_layout(rank: int) -> Layout:
    """Return the layout that stores `x[n, c, h, w]` at `[n, c//16, h, w, c%16]`."""
    return Layout("NC1HWC0", CUBE_SIDE, (1,), (0, 1, *range(3, rank + 1), 2))


def create_fractal_z_layout(rank: int) -> Layout:
    """Return the layout that stores `w[n, c, h, v]` at `[((c//16)*H + h)*W + v, n//16, n%16, c%16]`."""
    return Layout("FRACTAL_Z", CUBE_SIDE, (0, 1), (2, *range(4, rank + 2), 0, 1, 3), merged_axis_count=rank - 1)


def create_fractal_nz_layout(rank: int) -> Layout:
    """Return the layout that stores `x[..., m, n]` at `[..., n//16, m//16, m%16, n%16]`."""
    return Layout("FRACTAL_NZ", CUBE_SIDE, (rank - 2, rank - 1), (*range(rank - 2), rank, rank - 2, rank - 1, rank + 1))


@attrs.frozen
class Conversion(P.Remap):
    """A layout conversion. It is expanded into views only after inverse pairs have been cancelled."""

    layout: Layout
    shape: Shape = attrs.field(repr=False)
    """The tensor's logical shape, without the layout's padding."""

    def expand(self, x: Value) -> Value:
        raise NotImplementedError

    def remap(self, view: View) -> None:
        return None

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return evaluate_on_array(self.expand, arrays[0])

    def __str__(self) -> str:
        return f"{type(self).__name__} {self.layout.name}"


@attrs.frozen
class ToFormat(Conversion):
    def infer(self, *inputs: Value) -> Type:
        return inputs[0].dtype, self.layout.get_stored_shape(self.shape)

    def expand(self, x: Value) -> Value:
        return self.layout.arrange(x)


@attrs.frozen
class FromFormat(Conversion):
    def infer(self, *inputs: Value) -> Type:
        return inputs[0].dtype, self.shape

    def expand(self, x: Value) -> Value:
        return self.layout.restore(x, self.shape)


def to_format(x: Value, layout: Layout) -> Value:
    """Convert `x` to `layout`. If `x` is a conversion from that layout, the two conversions cancel."""
    if x.op != FromFormat(layout, x.shape):
        return layout.arrange(x) if x.is_constant else ToFormat(layout, x.shape)(x)
    stored, is_element = x.inputs[0], layout.create_element_mask(x.shape)
    if is_element is None:
        return stored
    # Elementwise operations may have overwritten the zero padding.
    return P.ClearPadding()(*F.broadcast_together(is_element, stored, F.to_tensor(0, stored.dtype)))


def _get_source_conversion(x: Value) -> FromFormat | None:
    op = x.inputs[0].op if isinstance(x.op, P.Reshape) else x.op
    return op if isinstance(op, FromFormat) else None


def _match_layout(x: Value, source: FromFormat) -> Value:
    """Return `x` in the layout of `source`, without materialising the broadcast of a scalar or a last-axis vector."""
    x, layout = x.reshape(*source.shape), source.layout
    if x.op == source:
        return x.inputs[0]
    view = P.get_view(x)
    broadcast_axes = [axis for axis, size in enumerate(x.shape) if view and view.get_stride(axis) == 0 and size != 1]
    base = P.get_base(x)
    if base.size == 1 and view:
        return F.broadcast_to(base.reshape(), layout.get_stored_shape(source.shape))
    if (
        view
        and base.size == x.shape[-1]
        and view.offset == 0
        and view.get_stride(-1) == 1
        and len(broadcast_axes) + x.shape.count(1) == x.ndim - 1
    ):
        vector = F.align_to_axis(base, x.ndim - 1, x.ndim)
        return F.broadcast_to(layout.arrange(vector, range(x.ndim - 1)), layout.get_stored_shape(source.shape))
    return layout.arrange(x)


@rule(P.Elementwise, P.Cast, may_repeat_work=True)
def compute_in_format(value: Value) -> Value | None:
    """Apply an elementwise operation before its operand's FromFormat, since the vector unit accepts any layout."""
    source = next(filter(None, map(_get_source_conversion, value.inputs)), None)
    if source is None or value.op in (P.COPY, P.STORE):
        return None
    operands = [_match_layout(x, source) for x in value.inputs]
    if isinstance(value.op, P.Require) and (is_element := source.layout.create_element_mask(source.shape)) is not None:
        operands[0] = operands[0] | ~is_element
    return source(value.op(*operands)).reshape(*value.shape)


@rule(Conversion, may_repeat_work=True)
def expand_conversion(value: Value) -> Value:
    assert isinstance(value.op, Conversion)
    return value.op.expand(value.inputs[0])


EXPAND_CONVERSIONS = Pass("expanding format conversions", [expand_conversion])
