"""The packed layout of a product's right operand: [batch, K, columns] as [batch, panel, K, width]."""

import attrs
import numpy as np

from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Primitive, Type, Value
from kernelrt.graph.sizes import Shape, Size, ceildiv, estimate_size
from kernelrt.kernel.layout_rules import ensure_contiguous


def pack_panels(matrices: Value, width: int) -> Value:
    if matrices.is_constant and (packed := Panels(width)(matrices)).is_constant:
        return packed
    batch, reduction_size, column_count = matrices.shape
    full_panel_count = column_count // width

    def split_panels(part: Value, count: Size) -> Value:
        return part.reshape(batch, reduction_size, count, width).transpose(0, 2, 1, 3)

    # Only the last panel is padded, so that the others are copied once.
    remainder = F.narrow(matrices, 2, full_panel_count * width, column_count % width)
    partial_panel_count = ceildiv(column_count, width) - full_panel_count
    padded = F.pad_axis(remainder, 2, 0, partial_panel_count * width - column_count % width)
    return ensure_contiguous(
        F.concat(
            [
                split_panels(F.narrow(matrices, 2, 0, full_panel_count * width), full_panel_count),
                split_panels(padded, partial_panel_count),
            ],
            1,
        )
    )


@attrs.frozen
class Panels(Primitive):
    """Packs a constant one panel at a time, so that no second copy of it is ever made."""

    width: int

    def infer(self, *inputs: Value) -> Type:
        batch, reduction_size, column_count = inputs[0].shape
        return inputs[0].dtype, (batch, ceildiv(column_count, self.width), reduction_size, self.width)

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        batch, reduction_size, column_count = arrays[0].shape
        self.evaluate_into(
            result := np.empty((batch, -(-column_count // self.width), reduction_size, self.width), arrays[0].dtype),
            *arrays,
        )
        return result

    def evaluate_into(self, result: np.ndarray, *arrays: np.ndarray) -> None:
        for index, panel in enumerate(result.swapaxes(0, 1)):
            part = arrays[0][..., index * self.width : (index + 1) * self.width]
            panel[..., : part.shape[-1]] = part
            panel[..., part.shape[-1] :] = 0

    def get_inverse(self, shape: Shape) -> Primitive:
        return Unpacked(estimate_size(shape[-1]))


@attrs.frozen
class Unpacked(Primitive):
    columns: int

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        batch, panel_count, reduction_size, width = arrays[0].shape
        return arrays[0].swapaxes(1, 2).reshape(batch, reduction_size, panel_count * width)[..., : self.columns]
