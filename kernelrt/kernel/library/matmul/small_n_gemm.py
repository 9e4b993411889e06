"""Matrix products whose columns would leave half a vector empty.

Each vector instead holds two consecutive positions along K for half as many columns.
"""

import math
from functools import cached_property

import attrs
import numpy as np

from kernelrt.dtypes import FLOAT32, FLOAT64
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Value
from kernelrt.graph.passes import Pass, rule
from kernelrt.graph.sizes import estimate_size, prod
from kernelrt.kernel.language import Pointer, Val
from kernelrt.kernel.library.matmul.gemm import MatMulKernel, PanelMatMul, ensure_dense_rows, is_faster_as_reduction
from kernelrt.kernel.library.matmul.microkernel import Tile
from kernelrt.kernel.routine import kernel_for
from kernelrt.kernel.target import Target


@attrs.frozen
class SmallNMatMul(PanelMatMul):
    """A product with a single panel, in which each pair of consecutive rows is interleaved column by column."""

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        rows, panels = arrays
        _, _, reduction_size, width = panels.shape
        return super().evaluate(
            rows, panels.reshape(reduction_size // 2, width, 2).swapaxes(1, 2).reshape(panels.shape)
        )


@attrs.frozen
class SmallNTile(Tile):
    reduction_unit = 2

    @property
    def width(self) -> int:
        return self.vector_count * self.lanes // 2

    @property
    def computed_width(self) -> int:
        return self.vector_count * self.lanes

    def load_element(self, address: Pointer) -> Val:
        return address.view(FLOAT64).load().splat(self.lanes // 2).view(FLOAT32)

    def reduce_row(self, sums: list[Val]) -> list[Val]:
        interleaved = sums[0].k.join(sums)
        return [
            interleaved.shuffle(range(0, interleaved.lanes, 2)) + interleaved.shuffle(range(1, interleaved.lanes, 2))
        ]


def create_small_n_pass(target: Target) -> Pass:
    @rule(P.MatMul)
    def multiply_interleaved_rows(value: Value) -> Value | None:
        (a, b), lanes = value.inputs, target.count_lanes(FLOAT32)
        if value.dtype != FLOAT32 or not b.is_constant or prod(b.shape[:-2]) != 1 or 0 in (*a.shape, *b.shape):
            return None
        reduction_size, column_count = map(estimate_size, b.shape[-2:])
        vector_count = math.ceil(2 * column_count / lanes)
        is_faster = vector_count % 2 or vector_count == 2  # An ordinary tile that is one vector wide is load-bound.
        if (
            not is_faster
            or vector_count > Tile.create_widest(target, FLOAT32).vector_count
            or is_faster_as_reduction(a, column_count, lanes)
        ):
            return None
        view = P.get_view(rows := ensure_dense_rows(a).reshape(1, prod(a.shape[:-1]), reduction_size))
        if view is None or not view.axes[2] or view.axes[2][-1].stride != 1 or view.axes[2][-1].extent % 2 != 0:
            return None
        width = vector_count * lanes // 2
        padded = F.pad_axis(b.reshape(reduction_size // 2, 2, column_count), 2, 0, width - column_count)
        return SmallNMatMul(column_count)(rows, P.COPY(padded.T.reshape(1, 1, reduction_size, width))).reshape(
            *value.shape
        )

    return Pass("narrowing products", [multiply_interleaved_rows])


@kernel_for(SmallNMatMul)
@attrs.frozen
class SmallNKernel(MatMulKernel):
    @cached_property
    def tile(self) -> Tile:
        width = estimate_size(self.work.operands[1].view.shape[-1])
        return SmallNTile(self.target, FLOAT32, 2 * width // self.target.count_lanes(FLOAT32))
