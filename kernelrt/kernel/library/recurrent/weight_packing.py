"""The packed layout of a recurrent layer's weights, in which all gates of a vector of units are adjacent."""

import attrs
import numpy as np

from kernelrt.dtypes import INT16
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Value
from kernelrt.graph.primitives.recurrence import Recurrence
from kernelrt.graph.sizes import round_up
from kernelrt.kernel.layout_rules import ensure_contiguous, register_layout_rule
from kernelrt.kernel.library.matmul.integer_microkernel import DotForm, pack_word_panels, unpack_word_panels
from kernelrt.kernel.library.matmul.microkernel import Tile
from kernelrt.kernel.target import Target

STREAM_BYTES, MAX_ACCUMULATORS = 256, 8
"""With a single row, each sum has a latency of four cycles, in which L2 can deliver STREAM_BYTES.

So the kernel accumulates that many bytes of sums at once, up to the MAX_ACCUMULATORS that saturate two multipliers.
"""


@attrs.frozen
class PanelRecurrence(Recurrence):
    """A recurrence whose weights are packed as [direction, panel, word of K, width].

    The columns are ordered as [vector of units, gate, lane].
    """

    lanes: int
    form: DotForm | None

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        operands, weights = self.split_operands(arrays), []
        _, direction_count, unit_count = operands.initial[0].shape
        for cell_phase, panels in zip(self.cells[0].phases, operands.weights, strict=True):
            gate_count, pitch = len(cell_phase.gates), -(-unit_count // self.lanes) * self.lanes
            columns = unpack_word_panels(panels)[:, :unit_count, : gate_count * pitch]
            by_gate = columns.reshape(direction_count, unit_count, -1, gate_count, self.lanes).swapaxes(2, 3)
            weights.append(by_gate.reshape(direction_count, unit_count, gate_count, pitch)[..., :unit_count])
        return super().evaluate(*attrs.evolve(operands, weights=weights).to_list())


def count_panels_per_group(tile: Tile) -> int:
    return max(min(STREAM_BYTES // tile.target.vector_bytes, MAX_ACCUMULATORS) // tile.vector_count, 1)


@register_layout_rule(Recurrence)
def pack_recurrent_weights(value: Value, target: Target) -> Value | None:
    if type(recurrence := value.op) is not Recurrence:
        return None
    if 0 in value.shape:
        return F.full(value.shape, 0, value.dtype)
    operands, tile = recurrence.split_operands(value.inputs), Tile.create_widest(target, value.dtype)
    direction_count, unit_count = value.shape[2:]
    pitch = round_up(unit_count, tile.lanes)
    quantised_weights = operands.weights[0].reshape(direction_count, unit_count, -1)
    form = (
        DotForm.choose(target, quantised_weights.numpy if quantised_weights.is_constant else None)
        if recurrence.is_quantised
        else None
    )

    def pack_weights(weights: Value) -> Value:
        gate_count = weights.shape[2]
        by_gate = F.pad_axis(weights, 3, 0, pitch - unit_count).reshape(
            direction_count, unit_count, gate_count, -1, tile.lanes
        )
        matrices = by_gate.transpose(0, 1, 3, 2, 4).reshape(direction_count, unit_count, columns := gate_count * pitch)
        matrices = F.pad_axis(matrices, 2, 0, round_up(columns, tile.width * count_panels_per_group(tile)) - columns)
        return pack_word_panels(matrices.astype(INT16) if form is DotForm.PAIRS else matrices, tile.width)

    packed_operands = attrs.evolve(
        operands,
        inputs=ensure_contiguous(operands.inputs),
        vectors=[*map(ensure_contiguous, operands.vectors)],
        weights=[*map(pack_weights, operands.weights)],
        factors=[*map(ensure_contiguous, operands.factors)],
    )
    return PanelRecurrence(recurrence.cells, recurrence.is_reversed, recurrence.is_quantised, tile.lanes, form)(
        *packed_operands.to_list()
    )
