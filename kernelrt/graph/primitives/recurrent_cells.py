"""The cells of recurrent layers, each written once for NumPy arrays and for a kernel's vectors alike."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs

type ApplyOp = Callable[..., Any]
"""A function `(name, *operands)` that applies `SCALAR_OPS[name]`."""

ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (lambda op, x: op("max", x, 0), ()),
    "tanh": (lambda op, x: op("tanh", x), ()),
    "sigmoid": (lambda op, x: 1 / (1 + op("exp", -x)), ()),
    "affine": (lambda op, x, alpha, beta: alpha * x + beta, (1, 0)),
    "leakyrelu": (lambda op, x, alpha: op("where", x < 0, alpha * x, x), (0.01,)),
    "thresholdedrelu": (lambda op, x, alpha: op("where", x > alpha, x, 0), (1,)),
    "scaledtanh": (lambda op, x, alpha, beta: alpha * op("tanh", beta * x), (1, 1)),
    "hardsigmoid": (lambda op, x, alpha, beta: op("min", op("max", alpha * x + beta, 0), 1), (0.2, 0.5)),
    "elu": (lambda op, x, alpha: op("where", x < 0, alpha * (op("exp", x) - 1), x), (1,)),
    "softsign": (lambda op, x: x / (1 + abs(x)), ()),
    "softplus": (lambda op, x: op("max", x, 0) + op("log", 1 + op("exp", op("where", x > 0, -x, x))), ()),
}
"""Each activation's function, and the defaults of its alpha and beta parameters."""


@attrs.frozen
class Activation:
    name: str
    parameters: tuple[float, ...] = ()

    def __call__(self, op: ApplyOp, x: Any, clip: float = math.inf) -> Any:
        clipped = x if clip == math.inf else op("min", op("max", x, -clip), clip)
        return ACTIVATIONS[self.name][0](op, clipped, *self.parameters)


@attrs.frozen(eq=False)
class PhaseOperands:
    """The operands of one cell phase, for a range of hidden units."""

    inputs: Sequence[Any]
    """For each of the phase's gates, the product of the layer's input and its weights, plus the biases."""
    products: Sequence[Any]
    """For each of the phase's gates, the product of the state and the recurrent weights."""
    state: Sequence[Any]
    vectors: Sequence[Any]


@attrs.frozen
class CellPhase:
    """One row of the state times the recurrent weights of `gates`, followed by an elementwise update."""

    source_row: int
    gates: range
    update: Callable[[ApplyOp, PhaseOperands], dict[int, Any]]
    """A function that returns the changed rows of the state, by row index."""


@attrs.frozen
class Cell:
    """A recurrent cell. Row 0 of its state is the hidden state and the output, which the last phase sets."""

    activations: tuple[Activation, ...]
    clip: float

    @property
    def phases(self) -> Sequence[CellPhase]:
        raise NotImplementedError

    @property
    def carried_row_count(self) -> int:
        """How many rows of the state pass from one time step to the next."""
        return 1

    @property
    def row_count(self) -> int:
        """How many rows the state has: the carried rows, and any that pass between the phases of a time step."""
        return self.carried_row_count

    @property
    def vector_count(self) -> int:
        """How many parameters each hidden unit has besides its weights and biases."""
        return 0


@attrs.frozen
class RnnCell(Cell):
    @property
    def phases(self) -> Sequence[CellPhase]:
        return [CellPhase(0, range(1), self._update_state)]

    def _update_state(self, op: ApplyOp, operands: PhaseOperands) -> dict[int, Any]:
        return {0: self.activations[0](op, operands.inputs[0] + operands.products[0], self.clip)}


@attrs.frozen
class LstmCell(Cell):
    """An LSTM cell, with gates input, output, forget and candidate. Its vectors are the first three's peepholes."""

    peepholes: bool
    input_forget: bool

    @property
    def phases(self) -> Sequence[CellPhase]:
        return [CellPhase(0, range(4), self._update_state)]

    @property
    def carried_row_count(self) -> int:
        return 2

    @property
    def vector_count(self) -> int:
        return 3 * self.peepholes

    def _update_state(self, op: ApplyOp, operands: PhaseOperands) -> dict[int, Any]:
        f, g, h = self.activations
        sums = [x + product for x, product in zip(operands.inputs, operands.products, strict=True)]

        def compute_gate(index: int, cell_state: Any) -> Any:
            return f(
                op, sums[index] + operands.vectors[index] * cell_state if self.peepholes else sums[index], self.clip
            )

        cell_state = operands.state[1]
        input_gate = compute_gate(0, cell_state)
        forget_gate = 1 - input_gate if self.input_forget else compute_gate(2, cell_state)
        cell_state = forget_gate * cell_state + input_gate * g(op, sums[3], self.clip)
        return {0: compute_gate(1, cell_state) * h(op, cell_state), 1: cell_state}


@attrs.frozen
class GruCell(Cell):
    """A GRU cell, with gates update, reset and candidate.

    If the reset gate applies after the candidate's recurrent product, the cell's vector is that product's bias. If it
    applies before, the product is a second phase, which reads the update gate from row 1 and the reset state from row
    2.
    """

    linear_before_reset: bool

    @property
    def phases(self) -> Sequence[CellPhase]:
        if self.linear_before_reset:
            return [CellPhase(0, range(3), self._reset_product)]
        return [CellPhase(0, range(2), self._reset_state), CellPhase(2, range(2, 3), self._update_hidden_state)]

    @property
    def row_count(self) -> int:
        return 1 if self.linear_before_reset else 3

    @property
    def vector_count(self) -> int:
        return int(self.linear_before_reset)

    def _compute_gates(self, op: ApplyOp, operands: PhaseOperands) -> list[Any]:
        return [
            self.activations[0](op, operands.inputs[gate] + operands.products[gate], self.clip) for gate in range(2)
        ]

    def _interpolate_hidden_state(self, op: ApplyOp, update: Any, candidate: Any, hidden: Any) -> dict[int, Any]:
        return {0: (1 - update) * self.activations[1](op, candidate, self.clip) + update * hidden}

    def _reset_product(self, op: ApplyOp, operands: PhaseOperands) -> dict[int, Any]:
        update, reset = self._compute_gates(op, operands)
        return self._interpolate_hidden_state(
            op, update, operands.inputs[2] + reset * (operands.products[2] + operands.vectors[0]), operands.state[0]
        )

    def _reset_state(self, op: ApplyOp, operands: PhaseOperands) -> dict[int, Any]:
        update, reset = self._compute_gates(op, operands)
        return {1: update, 2: reset * operands.state[0]}

    def _update_hidden_state(self, op: ApplyOp, operands: PhaseOperands) -> dict[int, Any]:
        return self._interpolate_hidden_state(
            op, operands.state[1], operands.inputs[0] + operands.products[0], operands.state[0]
        )
