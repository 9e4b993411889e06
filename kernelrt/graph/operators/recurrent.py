"""LSTM, GRU and RNN: one matrix product over the entire input, followed by one Recurrence."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from kernelrt.dtypes import INT8, INT32, is_float, is_integer
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.casts import widen_tensor
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Value
from kernelrt.graph.operators.registry import get_choice, onnx_op
from kernelrt.graph.primitives.recurrence import Recurrence, RecurrenceOperands
from kernelrt.graph.primitives.recurrent_cells import ACTIVATIONS, Activation, Cell, GruCell, LstmCell, RnnCell
from kernelrt.graph.quantisation import compute_dynamic_matmul, convert_signedness
from kernelrt.graph.shape_constraints import ShapeError

REVERSE_FLAGS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def _create_recurrence(
    make_cell: Callable[[tuple[Activation, ...], float], Cell],
    default_activations: Sequence[str],
    is_quantised: bool = False,
    *,
    direction: str = "forward",
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float = math.inf,
    hidden_size: int = 0,
    output_sequence: int = 0,
) -> Recurrence:
    """Build a Recurrence from the attributes that RNN, GRU and LSTM share. The weights determine the hidden size."""
    reverse_flags = get_choice("direction", direction, REVERSE_FLAGS)
    activation_count, direction_count = len(default_activations), len(reverse_flags)
    names = [name.lower() for name in activations or [*default_activations] * direction_count]
    if len(names) < activation_count * direction_count or not set(names) <= set(ACTIVATIONS):
        raise ShapeError(
            f"requires {activation_count * direction_count} activations among {', '.join(ACTIVATIONS)}, "
            f"got {list(activations)}"
        )
    # Each alpha or beta is consumed by the next activation that takes one.
    parameter_iterators = iter(activation_alpha), iter(activation_beta)
    functions = [
        Activation(name, tuple(map(next, parameter_iterators, ACTIVATIONS[name][1], strict=False))) for name in names
    ]
    cells = (
        make_cell(tuple(functions[i * activation_count : (i + 1) * activation_count]), clip)
        for i in range(direction_count)
    )
    return Recurrence(tuple(cells), reverse_flags, is_quantised)


def _apply_layer(
    recurrence: Recurrence,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    initial: Sequence[Value | None],
    layout: int,
    peepholes: Value | None = None,
    quantisation: Sequence[Value] = (),
) -> list[Value]:
    """Apply `recurrence` to the sequence `x`, and return the outputs and the final states.

    For 8-bit weights, `quantisation` holds the scale and zero point of `w`, and then those of `r`.
    """
    float_operands = bias, peepholes, *initial, *(quantisation[::2] or (w, r))
    if not is_float(x.dtype) or any(v is not None and v.dtype != x.dtype for v in float_operands):
        raise ShapeError(
            "requires its input, weights and state in one floating-point dtype, got "
            f"{', '.join(str(v.dtype) for v in (x, *float_operands) if v is not None)}"
        )
    if x.ndim != 3:
        raise ShapeError(f"requires an input of rank 3, got rank {x.ndim}")
    if lengths is not None and not is_integer(lengths.dtype):
        raise ShapeError(f"requires sequence_lens of integers, got {lengths.dtype}")
    cell = recurrence.cells[0]
    direction_count = len(recurrence.cells)
    hidden_size = get_assumptions().specialise(r.shape[-1])
    gate_count, wide = cell.phases[-1].gates.stop, widen_tensor(x.transpose(1, 0, 2) if layout else x)
    sequence_length, batch, features = wide.shape

    def prepare_operand(operand: Value | None, *shape: Any) -> Value:
        return F.full(shape, 0, wide.dtype) if operand is None else F.require_shape(widen_tensor(operand), shape)

    columns = direction_count * gate_count * hidden_size
    w = prepare_operand(w, direction_count, gate_count * hidden_size, features).reshape(columns, features).T
    r, factors = prepare_operand(r, direction_count, gate_count * hidden_size, hidden_size), []
    if quantisation:
        by_column = (F.broadcast_to(parameter.reshape(direction_count, -1), r.shape[:2]) for parameter in quantisation)
        w_scale, w_zero, r_scale, r_zero = by_column
        inputs = compute_dynamic_matmul(wide, w, w_scale.reshape(columns), w_zero.reshape(columns))
        r, r_zero = convert_signedness(INT8, r, r_zero)
        factors = [r_scale, r_zero.astype(INT32), r.astype(INT32).sum(2) - hidden_size * r_zero.astype(INT32)]
    else:
        inputs = wide @ w
    r = r.reshape(direction_count, gate_count, hidden_size, hidden_size).transpose(0, 3, 1, 2)
    biases = prepare_operand(bias, direction_count, 2 * gate_count * hidden_size).reshape(
        direction_count, 2, gate_count, hidden_size
    )
    input_bias, recurrent_bias, vectors = biases[:, 0], biases[:, 1], []
    if isinstance(cell, GruCell) and cell.linear_before_reset:
        recurrent_bias, vectors = F.pad_axis(recurrent_bias[:, :2], 1, 0, 1), [recurrent_bias[:, 2]]
    elif peepholes is not None:
        vectors = [
            prepare_operand(peepholes, direction_count, 3 * hidden_size)[:, i * hidden_size : (i + 1) * hidden_size]
            for i in range(3)
        ]
    operands = RecurrenceOperands(
        (inputs + (input_bias + recurrent_bias).reshape(columns)).reshape(
            sequence_length, batch, direction_count, gate_count * hidden_size
        ),
        [
            prepare_operand(state, batch, direction_count, hidden_size)
            if layout
            else prepare_operand(state, direction_count, batch, hidden_size).transpose(1, 0, 2)
            for state in initial
        ],
        vectors,
        [r[:, :, phase.gates.start : phase.gates.stop] for phase in cell.phases],
        factors,
        [] if lengths is None else [F.require_shape(lengths, (batch,))],
    )
    result = recurrence(*operands.to_list())
    outputs = F.narrow(result, 0, 0, sequence_length)
    final_states = [result[sequence_length + row] for row in range(cell.carried_row_count)]
    if lengths is not None:
        # The standard does not define the final state of an empty sequence. ONNX Runtime returns zero.
        final_states = [F.where(lengths.reshape(batch, 1, 1) > 0, state, 0) for state in final_states]
    if layout:
        return [value.astype(x.dtype) for value in (outputs.transpose(1, 0, 2, 3), *final_states)]
    return [F.move_axis(value, -2, -3).astype(x.dtype) for value in (outputs, *final_states)]


@onnx_op()
def RNN(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    layout: int = 0,
    **attributes: Any,
) -> list[Value]:
    return _apply_layer(_create_recurrence(RnnCell, ["tanh"], **attributes), x, w, r, bias, lengths, [hidden], layout)


@onnx_op()
def GRU(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    layout: int = 0,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Value]:
    cell = functools.partial(GruCell, linear_before_reset=bool(linear_before_reset))
    return _apply_layer(
        _create_recurrence(cell, ["sigmoid", "tanh"], **attributes), x, w, r, bias, lengths, [hidden], layout
    )


@onnx_op()
def LSTM(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    cell_state: Value | None = None,
    peepholes: Value | None = None,
    *quantisation: Value,
    layout: int = 0,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Value]:
    cell = functools.partial(LstmCell, peepholes=peepholes is not None, input_forget=bool(input_forget))
    recurrence = _create_recurrence(cell, ["sigmoid", "tanh", "tanh"], bool(quantisation), **attributes)
    return _apply_layer(recurrence, x, w, r, bias, lengths, [hidden, cell_state], layout, peepholes, quantisation)
