"""Control flow. A branch is inlined. A loop's body is compiled separately, and runs between two segments."""

from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from kernelrt.dtypes import INT64
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Value
from kernelrt.graph.model.kernel_graph import KernelGraph, TensorSpec
from kernelrt.graph.operators.registry import Body, HostCall, Inline, onnx_op
from kernelrt.graph.primitives.containers import is_container
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.plan.loops import BatchScanDriver, LoopDriver, ScanDriver, remove_invariants


@onnx_op()
def If(
    condition: Value, *, then_branch: KernelGraph, else_branch: KernelGraph, captured: Mapping[str, Value]
) -> Inline:
    """Inline the branch that `condition` selects. The other branch gets a variant when a run first takes it."""
    get_assumptions().require(condition.size, "==", 1, "requires a condition with exactly one element")
    (condition_value,) = condition.read_sizes()
    branch = then_branch if get_assumptions().decide(condition_value, "!=", 0) else else_branch
    return Inline(branch, {name: captured[name] for name in branch.list_free_names()})


def _get_body_inputs(body: KernelGraph, count: int) -> list[TensorSpec]:
    """Return the `count` inputs of `body`, without the weights that old files also list as inputs."""
    specs = body.inputs if len(body.inputs) == count else [s for s in body.inputs if s.name not in body.weights]
    if len(specs) != count:
        raise ShapeError(f"passes {count} inputs to a body that takes {len(specs)}")
    return specs


def create_body(
    graph: KernelGraph, examples: Sequence[Value | None], captured: Mapping[str, Value]
) -> tuple[Body, list[Value]]:
    """Return `graph` as a self-contained Body, and the `captured` values to feed after its declared inputs.

    Each input takes the dtype and shape of its entry in `examples`, unless that is None. The types that `graph`
    declares are ignored, because they may be wrong.
    """

    def create_spec(name: str, example: Value | None) -> TensorSpec:
        if example is None or is_container(example):
            return TensorSpec(name)
        return TensorSpec(name, example.dtype, tuple(n if isinstance(n, int) else None for n in example.shape))

    names = [spec.name for spec in _get_body_inputs(graph, len(examples))]
    constants = {name: value for name, value in captured.items() if value.is_constant}
    runtime_inputs = {name: value for name, value in captured.items() if name not in constants}
    inputs = [*map(create_spec, [*names, *runtime_inputs], [*examples, *runtime_inputs.values()], strict=True)]
    return Body(attrs.evolve(graph, inputs=inputs), constants), list(runtime_inputs.values())


@attrs.frozen(eq=False)
class _LoopInvariants:
    """Loop-carried values that the body returns unchanged.

    Converters carry even weights this way, and each iteration would copy them.
    """

    indices: list[int]
    body: KernelGraph
    """The body, with the invariants removed from its inputs and outputs."""
    captured: Mapping[str, Value]
    """The body's captured values, including the invariants."""

    @staticmethod
    def from_body(
        body: KernelGraph,
        parameters: Sequence[TensorSpec],
        first_output: int,
        initial: Sequence[Value],
        captured: Mapping[str, Value],
    ) -> _LoopInvariants:
        sources = {spec.name: spec.name for spec in parameters if spec.name not in body.weights}
        for node in body.nodes:
            if (node.domain, node.op_type) == ("", "Identity") and node.inputs[0] in sources:
                sources[node.outputs[0]] = sources[node.inputs[0]]
        results = body.outputs[first_output : first_output + len(initial)]
        invariant_indices = [i for i, spec in enumerate(results) if sources.get(spec.name) == parameters[i].name]
        invariants = {parameters[index].name: initial[index] for index in invariant_indices}
        inputs = [spec for spec in body.inputs if spec.name not in invariants]
        outputs = [spec for i, spec in enumerate(body.outputs) if i - first_output not in invariant_indices]
        return _LoopInvariants(
            invariant_indices, attrs.evolve(body, inputs=inputs, outputs=outputs), {**captured, **invariants}
        )


@onnx_op()
def Loop(
    trip_count: Value | None = None,
    condition: Value | None = None,
    *initial: Value,
    body: KernelGraph,
    captured: Mapping[str, Value],
) -> HostCall:
    carried_count, scan_output_count = len(initial), len(body.outputs) - 1 - len(initial)
    if scan_output_count < 0:
        raise ShapeError(
            f"requires a body with at least {carried_count + 1} outputs (the condition and {carried_count} "
            f"carried values), got {len(body.outputs)}"
        )
    parameters = _get_body_inputs(body, 2 + carried_count)
    counter_shape, condition_shape = ((1,) if spec.shape == (1,) else () for spec in parameters[:2])
    invariants = _LoopInvariants.from_body(body, parameters[2:], 1, initial, captured)
    examples = [
        F.full(counter_shape, 0, INT64),
        F.full(condition_shape, True),
        *remove_invariants(invariants.indices, initial),
    ]
    subgraph, captured_inputs = create_body(invariants.body, examples, invariants.captured)
    driver = LoopDriver(counter_shape, condition_shape, carried_count, invariants.indices, scan_output_count)
    return HostCall(driver, [trip_count, condition, *initial, *captured_inputs], [subgraph])


def _create_example_row(x: Value, leading_axis_count: int = 1) -> Value:
    return F.full(x.shape[leading_axis_count:], np.zeros((), x.dtype))


def _split_inputs(
    inputs: Sequence[Value], scan_input_count: int, body: KernelGraph
) -> tuple[Sequence[Value], Sequence[Value]]:
    if not 1 <= scan_input_count <= len(inputs) <= len(body.outputs) + scan_input_count:
        raise ShapeError(
            f"requires 1 <= num_scan_inputs <= {len(inputs)} and a body output for each state, got "
            f"num_scan_inputs={scan_input_count} and {len(body.outputs)} body outputs"
        )
    return inputs[:-scan_input_count], inputs[-scan_input_count:]


@onnx_op(since=9)
def Scan(
    *inputs: Value,
    body: KernelGraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    captured: Mapping[str, Value],
) -> HostCall:
    states, scanned = _split_inputs(inputs, num_scan_inputs, body)
    state_count, zeros = len(states), [0] * (len(body.outputs) - len(states))
    scanned = [
        F.move_axis(x, axis_index, 0)
        for x, axis_index in zip(scanned, scan_input_axes or [0] * len(scanned), strict=True)
    ]
    for x in scanned:
        get_assumptions().require(x.shape[0], "==", scanned[0].shape[0], "requires scan inputs of equal length")
    invariants = _LoopInvariants.from_body(body, _get_body_inputs(body, len(inputs))[:state_count], 0, states, captured)
    subgraph, captured_inputs = create_body(
        invariants.body,
        [*remove_invariants(invariants.indices, states), *map(_create_example_row, scanned)],
        invariants.captured,
    )
    directions = scan_input_directions or [0] * num_scan_inputs, scan_output_directions or zeros
    driver = ScanDriver(state_count, num_scan_inputs, invariants.indices, scan_output_axes or zeros, *directions)
    return HostCall(driver, [*states, *scanned, *captured_inputs], [subgraph])


@onnx_op("Scan", since=8)
def scan_batch(
    lengths: Value | None,
    *inputs: Value,
    body: KernelGraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    captured: Mapping[str, Value],
) -> HostCall:
    """Apply Scan of opset 8, in which axis 0 of every input is the batch.

    The scan outputs of a sequence that `lengths` ends early are padded with zeros.
    """
    states, scanned = _split_inputs(inputs, num_scan_inputs, body)
    state_count, (batch, max_length) = len(states), scanned[0].shape[:2]
    for x in inputs:
        get_assumptions().require(x.shape[0], "==", batch, "requires inputs of equal batch size")
    for x in scanned:
        get_assumptions().require(x.shape[1], "==", max_length, "requires scan inputs of equal length")
    subgraph, captured_inputs = create_body(
        body, [*map(_create_example_row, states), *(_create_example_row(x, 2) for x in scanned)], captured
    )
    driver = BatchScanDriver(
        state_count, num_scan_inputs, directions or [0] * num_scan_inputs, len(body.outputs) - state_count
    )
    return HostCall(driver, [lengths, *inputs, *captured_inputs], [subgraph])
