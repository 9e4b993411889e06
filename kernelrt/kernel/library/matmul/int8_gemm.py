"""The exact 8-bit matrix product. With K grouped into 32-bit words, it is an ordinary product with a DotTile."""

from functools import cached_property

import attrs
import numpy as np

from kernelrt.dtypes import INT16, INT32
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Primitive, Type, Value
from kernelrt.graph.fusion.fused_step import Access
from kernelrt.graph.primitives.quantised import ByteMatMul
from kernelrt.graph.sizes import Size, divide_exactly, estimate_size, prod, round_up
from kernelrt.graph.views import Mode, View, coalesce_modes
from kernelrt.kernel.layout_rules import register_layout_rule
from kernelrt.kernel.library.matmul.gemm import MatMulKernel
from kernelrt.kernel.library.matmul.integer_microkernel import (
    DotForm,
    DotTile,
    count_elements_per_word,
    pack_word_panels,
    unpack_word_panels,
)
from kernelrt.kernel.library.matmul.microkernel import Tile
from kernelrt.kernel.routine import kernel_for
from kernelrt.kernel.target import Target


@attrs.frozen
class PanelDot(Primitive):
    """Multiplies [batch, rows, K] by [batch, panel, word of K, width × elements per word]."""

    takes_epilogue = True
    columns: Size
    form: DotForm

    def infer(self, *inputs: Value) -> Type:
        return INT32, (*inputs[0].shape[:2], self.columns)

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        rows, panels = arrays
        return (rows.astype(INT32) @ unpack_word_panels(panels).astype(INT32))[..., : self.columns]


def _to_word_view(view: View | None, elements_per_word: int) -> View | None:
    """Return `view` in units of words, or None unless its last axis and every stride are multiples of a word."""
    if view is None or not view.axes[-1] or view.axes[-1][-1].stride != 1:
        return None
    *outer, inner = view.axes[-1]
    axes = [*view.axes[:-1], (*outer, Mode(inner.extent // elements_per_word, elements_per_word))]
    if any(
        divide_exactly(size, elements_per_word) is None
        for size in (inner.extent, *(m.stride for axis in axes for m in axis))
    ):
        return None
    return View(
        tuple(coalesce_modes(Mode(mode.extent, mode.stride // elements_per_word) for mode in axis) for axis in axes)
    )


def _widen_to_int16(x: Value) -> Value:
    """Cast `x` to int16 before any remaps, so that a convolution's windows remain a view."""
    return x.op(_widen_to_int16(x.inputs[0])) if isinstance(x.op, P.Remap) and not x.is_constant else x.astype(INT16)


@register_layout_rule(ByteMatMul)
def multiply_words(value: Value, target: Target) -> Value:
    a, b = value.inputs
    *batch, reduction_size, column_count = b.shape
    if reduction_size == 0 or 0 in value.shape:
        return F.full(value.shape, 0, INT32)
    form = DotForm.choose(target, b.numpy if b.is_constant else None)
    if form is DotForm.PAIRS:
        a, b = _widen_to_int16(a), b.astype(INT16)
    elements_per_word, batch_size = count_elements_per_word(b.dtype), prod(batch)
    padding = round_up(reduction_size, elements_per_word) - reduction_size
    rows = a.reshape(batch_size, *a.shape[-2:])
    if padding != 0 or _to_word_view(P.get_view(rows), elements_per_word) is None:
        rows = P.COPY(F.pad_axis(rows, 2, 0, padding))
    panels = pack_word_panels(
        b.reshape(batch_size, reduction_size, column_count), Tile.choose_for_columns(target, INT32, column_count).width
    )
    return PanelDot(column_count, form)(rows, panels).reshape(*value.shape)


def _to_word_access(operand: Access) -> Access:
    view = _to_word_view(operand.view, count_elements_per_word(operand.dtype))
    assert view is not None, f"{operand.view} must be word-aligned after layout"
    return Access(operand.address, INT32, view)


@kernel_for(PanelDot)
@attrs.frozen
class DotKernel(MatMulKernel):
    def __attrs_post_init__(self) -> None:
        object.__setattr__(
            self, "work", attrs.evolve(self.work, operands=tuple(map(_to_word_access, self.work.operands)))
        )

    @cached_property
    def tile(self) -> Tile:
        assert isinstance(self.work.anchor, PanelDot)
        width = estimate_size(self.work.operands[1].view.shape[-1])
        return DotTile(self.target, INT32, width // self.target.count_lanes(INT32), self.work.anchor.form)
