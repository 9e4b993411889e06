"""Assigns each node of a graph to the first device that accepts it."""

import collections
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kernelrt.dtypes import OBJECT
from kernelrt.errors import UnsupportedError
from kernelrt.graph import KernelGraph, Node
from kernelrt.graph.operators.registry import find_operator
from kernelrt.lazy_imports import onnx
from kernelrt.runtime.device_api.device_names import get_short_name
from kernelrt.runtime.device_api.dtype_inference import TypedNode, infer_node_dtypes

if TYPE_CHECKING:
    from kernelrt.runtime.device_api.kernel_runtime import KernelRuntime

RANDOM_OPERATOR_PREFIXES = ("Random", "Bernoulli", "Multinomial", "Dropout")
"""The name prefixes of operators whose results change from run to run, even on constant inputs."""

MAX_LISTED_NODES = 8
"""The maximum number of nodes that an error lists per reason: enough to find them, and few enough to read."""


class NodeAssignment(NamedTuple):
    assigned_devices: dict[Node, KernelRuntime]
    """The first device that accepts each node, if any does."""
    decline_reasons: dict[Node, str]
    """For each node, why the devices before the assigned one declined it."""
    constants: set[Node]
    """The constant nodes, which are assigned to no device."""

    @property
    def unassigned(self) -> dict[Node, str]:
        return {node: reason for node, reason in self.decline_reasons.items() if node not in self.assigned_devices}


def assign_nodes(graph: KernelGraph, devices: Mapping[KernelRuntime, Any]) -> NodeAssignment:
    """Assign each node of `graph` to the first device that accepts it. `devices` maps each to its options."""
    typed = infer_node_dtypes(graph)
    constants = _find_constant_nodes(graph, typed)
    assigned: dict[Node, KernelRuntime] = {}
    reasons: dict[Node, str] = {}
    for typed_node in typed:
        if typed_node.node in constants:
            continue
        node_reasons = []
        for device, options in devices.items():
            if (reason := _get_decline_reason(typed_node, device, options)) is None:
                assigned[typed_node.node] = device
                break
            node_reasons.append(f"{device.name}: {reason}")
        if node_reasons:
            reasons[typed_node.node] = "; ".join(node_reasons)
    return NodeAssignment(assigned, reasons, constants)


def assign_all_nodes(graph: KernelGraph, devices: Mapping[KernelRuntime, Any]) -> NodeAssignment:
    """Do as `assign_nodes`, but raise UnsupportedError if all `devices` decline some node."""
    if (assignment := assign_nodes(graph, devices)).unassigned:
        raise _create_unsupported_error(assignment.unassigned, list(devices))
    return assignment


def is_host_node(node: Node) -> bool:
    return (operator := find_operator(node)) is not None and operator.on_host


def _get_decline_reason(typed: TypedNode, device: KernelRuntime, options: Any) -> str | None:
    for typed_node in typed.walk():
        reason = device.declines(typed_node.node, typed_node.dtypes, options)
        if (
            reason is None
            and not device.runs_host_operators
            and (is_host_node(typed_node.node) or OBJECT in typed_node.dtypes.values())
        ):
            reason = "it has no kernel, and only the host can run it"
        if reason is not None:
            return reason if typed_node is typed else f"it holds a {typed_node.node.op_type}, and {reason}"
    return None


def _create_unsupported_error(unassigned: Mapping[Node, str], devices: Sequence[KernelRuntime]) -> UnsupportedError:
    by_reason = collections.defaultdict(list)
    for node, reason in unassigned.items():
        by_reason[reason].append(f"{node.name!r} ({node.op_type})")
    lines = [f"{len(unassigned)} of the model's nodes cannot run on {' or '.join(device.name for device in devices)}:"]
    for reason, nodes in by_reason.items():
        more = f" and {len(nodes) - MAX_LISTED_NODES} more" if len(nodes) > MAX_LISTED_NODES else ""
        lines.append(f"  {', '.join(nodes[:MAX_LISTED_NODES])}{more}, declined by {reason}.")
    names = ", ".join(f'"{get_short_name(device.kind, device.device_id)}"' for device in devices)
    return UnsupportedError("\n".join([*lines, f'To run them on the CPU, load with device=[{names}, "cpu"].']))


def _find_constant_nodes(graph: KernelGraph, typed: Sequence[TypedNode]) -> set[Node]:
    """Return the nodes that the compiler evaluates from the weights, so that no device runs them."""
    known = graph.weights.keys() - {spec.name for spec in graph.inputs}
    constants = set()
    for typed_node in typed:
        node = typed_node.node
        is_pure = (
            onnx.defs.has(node.op_type, node.domain)
            and not node.op_type.startswith(RANDOM_OPERATOR_PREFIXES)
            and not typed_node.inner
        )
        is_numeric = node.op_type == "Constant" or not (is_host_node(node) or OBJECT in typed_node.dtypes.values())
        is_result = any(spec.name in node.outputs for spec in graph.outputs)
        if is_pure and is_numeric and not is_result and known.issuperset(node.reads):
            constants.add(node)
            known.update(node.outputs)
    return constants
