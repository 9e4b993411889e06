"""The time loop of a recurrent layer."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from kernelrt.dtypes import FLOAT32, INT32
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.basic.elementwise import SCALAR_OPS
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Type, Value
from kernelrt.graph.primitives.composite import Composite
from kernelrt.graph.primitives.recurrent_cells import ApplyOp, Cell, PhaseOperands
from kernelrt.graph.shape_constraints import ShapeError

MIN_SCALE = float(np.finfo(FLOAT32).tiny)
"""The lower bound on a quantisation scale, so that a row of zeros is not divided by zero."""


@attrs.frozen(eq=False)
class RecurrenceOperands[T]:
    inputs: T
    """[time, batch, direction, gate * unit]: the projection of the layer's input onto the gates, plus the biases."""
    initial: Sequence[T]
    """[batch, direction, unit] for each carried row of the state."""
    vectors: Sequence[T]
    """[direction, unit] for each of the cell's parameter vectors."""
    weights: Sequence[T]
    """[direction, unit, gate, unit] for each of the cell's phases."""
    factors: Sequence[T]
    """For int8 weights, the three per-column arguments of `rescale_product`, each [direction, gate * unit]."""
    lengths: Sequence[T]
    """One tensor [batch], or none if every sequence has full length. An out-of-range length fails the run."""

    def to_list(self) -> list[T]:
        return [self.inputs, *self.initial, *self.vectors, *self.weights, *self.factors, *self.lengths]


@attrs.frozen(eq=False)
class RowQuantisation:
    """The parameters that quantise one row to 0..255. They may be arrays, values or a kernel's vectors."""

    scale: Any
    zero_point: Any

    @staticmethod
    def from_range(op: ApplyOp, low: Any, high: Any) -> RowQuantisation:
        """Return the parameters for the range from `low` to `high`, which must include zero."""
        scale = op("max", (high - low) / 255, MIN_SCALE)
        return RowQuantisation(scale, op("round", -low / scale))

    def quantise(self, op: ApplyOp, x: Any) -> Any:
        return op("min", op("round", x / self.scale) + self.zero_point, 255).astype(INT32)

    def rescale_product(self, sums: Any, row_total: Any, scales: Any, zero_points: Any, centred_totals: Any) -> Any:
        """Convert `sums`, the integer product of the quantised row and weights, to the float32 product.

        `row_total` is the sum of the quantised row. For each weight column, `scales` and `zero_points` are its
        parameters, and `centred_totals` is its sum after subtracting the zero point.
        """
        exact = sums - row_total * zero_points - self.zero_point.astype(INT32) * centred_totals
        return exact.astype(FLOAT32) * (self.scale * scales)


@attrs.frozen
class Recurrence(Composite):
    """A recurrent layer's loop over time steps.

    The result is [time + carried_row_count, batch, direction, unit]: the output of each time step, and then the final
    state. Past the end of a sequence, the output is zero and the state is unchanged.
    """

    cells: tuple[Cell, ...] = attrs.field(repr=False)
    """The cell of each direction. They differ only in their activations."""
    is_reversed: tuple[bool, ...]
    is_quantised: bool
    """Whether the cell's only phase has int8 weights. If so, each sequence's state is quantised at each time step."""

    def split_operands[T](self, flat: Iterable[T]) -> RecurrenceOperands[T]:
        rest, cell = iter(flat), self.cells[0]
        inputs = next(rest)
        counts = cell.carried_row_count, cell.vector_count, len(cell.phases), 3 * self.is_quantised, None
        return RecurrenceOperands(inputs, *(list(itertools.islice(rest, count)) for count in counts))

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].dtype, (inputs[0].shape[0] + self.cells[0].carried_row_count, *inputs[1].shape)

    def decompose(self, *inputs: Value) -> Value:
        """Unroll all time steps, which compiles a variant for each sequence length."""
        operands = self.split_operands(inputs)
        fixed_inputs = F.require_shape(
            operands.inputs, (get_assumptions().specialise(operands.inputs.shape[0]), *operands.inputs.shape[1:])
        )
        unrolled = (
            self._unroll_direction(attrs.evolve(operands, inputs=fixed_inputs), direction, F.apply_elementwise)
            for direction in range(len(self.cells))
        )
        return F.concat([F.concat([row[None, :, None] for row in rows], 0) for rows in unrolled], 2)

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        operands = self.split_operands(arrays)
        if any(((lengths < 0) | (lengths > len(operands.inputs))).any() for lengths in operands.lengths):
            raise ShapeError(f"has a sequence length outside 0 to {len(operands.inputs)}: got {operands.lengths[0]}")
        return np.stack(
            [self._unroll_direction(operands, direction, _apply_to_arrays) for direction in range(len(self.cells))], 2
        )

    def _unroll_direction(self, operands: RecurrenceOperands[Any], direction: int, op: ApplyOp) -> list[Any]:
        """Return the output of each time step, and then the final state. `operands` may hold arrays or values."""
        cell, time_steps = self.cells[direction], range(operands.inputs.shape[0])
        state = [rows[:, direction] for rows in operands.initial]
        state += state[:1] * (cell.row_count - cell.carried_row_count)
        vectors, outputs = [vector[direction] for vector in operands.vectors], {}
        batch_size, unit_count = state[0].shape
        matrices = [
            weights[direction].reshape(unit_count, weights.shape[2] * unit_count) for weights in operands.weights
        ]

        def multiply_weights(rows: Any, matrix: Any) -> Any:
            if not self.is_quantised:
                return rows @ matrix
            low, high = op("min", rows, 0).min(1, keepdims=True), op("max", rows, 0).max(1, keepdims=True)
            quantised = (quantisation := RowQuantisation.from_range(op, low, high)).quantise(op, rows)
            factors = (factor[direction] for factor in operands.factors)
            return quantisation.rescale_product(
                quantised @ matrix.astype(INT32), quantised.sum(1, keepdims=True), *factors
            )

        def select_if_active(time: int, new: Any, old: Any) -> Any:
            return op("where", (operands.lengths[0] > time)[:, None], new, old) if operands.lengths else new

        for time in reversed(time_steps) if self.is_reversed[direction] else time_steps:
            inputs = operands.inputs[time, :, direction].reshape(batch_size, cell.phases[-1].gates.stop, unit_count)
            for phase, matrix in zip(cell.phases, matrices, strict=True):
                products = multiply_weights(state[phase.source_row], matrix).reshape(
                    batch_size, len(phase.gates), unit_count
                )
                by_gate = [inputs[:, gate] for gate in phase.gates], [products[:, i] for i in range(len(phase.gates))]
                for row, value in phase.update(op, PhaseOperands(*by_gate, state, vectors)).items():
                    state[row] = select_if_active(time, value, state[row])
            outputs[time] = select_if_active(time, state[0], 0)
        return [*map(outputs.get, time_steps), *state[: cell.carried_row_count]]


def _apply_to_arrays(name: str, *operands: Any) -> np.ndarray:
    return SCALAR_OPS[name].numpy(*operands)
