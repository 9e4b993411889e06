"""Finds every problem that prevents a model from running on a device, without stopping at the first."""

import collections
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import attrs

from kernelrt.debug.inputs.input_generator import format_types, make_inputs
from kernelrt.errors import Error, InputError, OutOfMemoryError, UnsupportedError
from kernelrt.formatting import format_byte_count
from kernelrt.graph import KernelGraph, Node, TensorSpec
from kernelrt.graph.lowering.driver import Lowering
from kernelrt.graph.model.kernel_graph import ModelSource
from kernelrt.graph.operators.registry import find_missing_operators
from kernelrt.graph.weights import Weight
from kernelrt.runtime import KernelRuntime, get_device, load
from kernelrt.runtime.device_api.device_names import DEFAULT_DEVICE
from kernelrt.runtime.device_api.device_selection import Devices, resolve_devices
from kernelrt.runtime.device_api.dtype_inference import infer_node_dtypes
from kernelrt.runtime.device_api.node_assignment import NodeAssignment, assign_nodes, is_host_node
from kernelrt.runtime.execution.runner import Feeds
from kernelrt.runtime.feed_validation import validate_feeds
from kernelrt.runtime.partitioning.placement import HOST
from kernelrt.runtime.session import assign_options

BlockerKind = Literal["operator", "dtype", "placement", "node", "memory", "run"]


@attrs.frozen
class Blocker:
    """A problem that prevents a run.

    Kind "node" means that a node rejects its operands, and "run" that the run fails on these inputs, as by overflow.
    """

    kind: BlockerKind
    message: str
    nodes: tuple[str, ...] = ()


@attrs.frozen
class DeviceUsage:
    """The number of nodes assigned to one device, and its memory use."""

    device: str
    nodes: int
    memory_used: int | None = None
    """The bytes that remain allocated on the device after a run, or None if there was no run."""
    memory: int | None = None


@attrs.frozen
class Verdict:
    """The result of `check`: the problems that prevent a run, and the assignment of nodes to devices."""

    obstacles: tuple[Blocker, ...]
    shares: tuple[DeviceUsage, ...]
    fallbacks: Mapping[str, tuple[str, ...]]
    """The nodes that fall back to a later device in the list, keyed by the reason that earlier devices declined them.
    """
    inputs: Mapping[str, str]
    """The type of each input that the check used."""
    unchecked: tuple[str, ...]
    """The checks that were skipped, each with its reason."""

    @property
    def ok(self) -> bool:
        """Whether `obstacles` is empty."""
        return not self.obstacles


def check(
    model: ModelSource | KernelGraph,
    feeds: Feeds | None = None,
    device: Devices = None,
    threads: int | None = None,
    options: Any = None,
    seed: int | None = None,
) -> Verdict:
    """Report every problem with running `model` on `device`: operators, dtypes, placement and memory.

    Data can determine sizes, so the runnable part of the model is run once, on `feeds` or on generated inputs.
    `threads`, `options` and `seed` are as for `kernelrt.load`. Only an unreadable model, an unknown device, or invalid
    `options` or `feeds` raise `kernelrt.Error`.
    """
    graph: KernelGraph = model if isinstance(model, KernelGraph) else KernelGraph.from_onnx(model)
    devices, unchecked = assign_options(resolve_devices(device), options), []
    for each, device_options in devices.items():
        each.check_options(graph, device_options)
    is_generated = feeds is None
    try:
        feeds = make_inputs(graph, seed=seed or 0) if feeds is None else feeds
    except InputError as error:
        unchecked.append(f"the sizes and a run, since {error}")
    feeds = None if feeds is None else validate_feeds(graph, feeds)

    missing = find_missing_operators(graph)
    blockers = [Blocker("operator", f"kernelrt lacks {name}", tuple(nodes)) for name, nodes in missing.items()]
    unsupported = {
        node for node in graph.nodes if missing and find_missing_operators(attrs.evolve(graph, nodes=[node]))
    }
    assignment = assign_nodes(graph, devices)
    blockers += _create_placement_blockers(
        {node: reason for node, reason in assignment.unassigned.items() if node not in unsupported}, devices
    )
    lowering_blockers = {} if feeds is None else _collect_lowering_blockers(graph, feeds)
    known = {node.name for node in unsupported} | {name for nodes in missing.values() for name in nodes}
    blockers += [blocker for name, blocker in lowering_blockers.items() if name not in known]

    runnable, dependent_count = _remove_nodes(
        graph, {node for node in graph.nodes if node in unsupported or node.name in lowering_blockers}
    )
    # The CPU runs the unassigned nodes, so that the memory of the other devices is still measured.
    run_devices = [*devices, *[get_device(DEFAULT_DEVICE)] * bool(assignment.unassigned)]
    free, used = {each: each.memory_info()[0] for each in devices}, {}
    try:
        with load(runnable, run_devices, threads, options=options, seed=seed) as session:
            if feeds is not None:
                session.run(feeds)
                used = {each: max(free[each] - each.memory_info()[0], 0) for each in devices if runnable is graph}
    except Error as error:
        if is_generated and isinstance(error, InputError):
            unchecked.append(f"a complete run, which needs real inputs. With generated ones, {str(error).rstrip('.')}")
        else:
            blockers.append(_create_run_blocker(error, runnable))
    if dependent_count:
        unchecked.append(f"the sizes and memory of the nodes that depend on one of those ({dependent_count})")
        blockers += [] if any(each.kind == "memory" for each in blockers) else _check_weight_memory(graph, assignment)
    fallbacks = _group_by_reason(
        {node: reason for node, reason in assignment.decline_reasons.items() if node in assignment.assigned_devices}
    )
    return Verdict(
        tuple(blockers),
        _compute_device_usage(assignment, unsupported, used),
        fallbacks,
        format_types(feeds),
        tuple(unchecked),
    )


def _create_run_blocker(error: Error, graph: KernelGraph) -> Blocker:
    if not isinstance(error, UnsupportedError):
        return Blocker("memory" if isinstance(error, OutOfMemoryError) else "run", str(error))
    # A kernel's dtype error names no nodes, so find those whose dtypes occur in the message.
    words, typed = set(str(error).split()), (each for outer in infer_node_dtypes(graph) for each in outer.walk())
    nodes = tuple(each.node.name for each in typed if words & {*map(str, each.dtypes.values())})
    return Blocker("dtype" if nodes else "operator", str(error), nodes)


def _group_by_reason(reasons: Mapping[Node, Any]) -> dict[Any, tuple[str, ...]]:
    nodes = collections.defaultdict(list)
    for node, reason in reasons.items():
        nodes[reason].append(node.name)
    return {reason: tuple(names) for reason, names in nodes.items()}


def _create_placement_blockers(unassigned: Mapping[Node, str], devices: Mapping[KernelRuntime, Any]) -> list[Blocker]:
    def classify_node(node: Node) -> BlockerKind:
        accepts_other_dtypes = any(device.declines(node, {}, options) is None for device, options in devices.items())
        return "dtype" if accepts_other_dtypes and not node.subgraphs and not is_host_node(node) else "placement"

    grouped = _group_by_reason({node: (classify_node(node), reason) for node, reason in unassigned.items()})
    return [Blocker(blocker_kind, reason, nodes) for (blocker_kind, reason), nodes in grouped.items()]


@attrs.define
class _ErrorCollectingLowering(Lowering):
    """A lowering that records each failing node, and continues with the nodes that do not depend on it."""

    blockers: dict[str, Blocker] = attrs.Factory(dict)

    def _lower_node(self, node: Node) -> Any:
        try:
            return super()._lower_node(node)
        except Error as error:
            kind: BlockerKind = "operator" if isinstance(error, UnsupportedError) else "node"
            self.blockers[node.name] = Blocker(kind, str(error), (node.name,))
            return []


def _collect_lowering_blockers(graph: KernelGraph, feeds: Feeds) -> dict[str, Blocker]:
    input_specs = [spec for spec in graph.inputs if spec.name in feeds]
    fetch = tuple(spec.name for spec in graph.outputs)
    lowering = _ErrorCollectingLowering(**attrs.asdict(Lowering.from_graph(graph, input_specs, fetch), recurse=False))
    with suppress(Error):  # a failed node leaves an output missing; the run raises any other error again
        lowering.lower_next_segment({slot: feeds[spec.name] for slot, spec in enumerate(input_specs)})
    return lowering.blockers


def _remove_nodes(graph: KernelGraph, faulty: Collection[Node]) -> tuple[KernelGraph, int]:
    """Return `graph` without the `faulty` nodes and their dependents, and the number of dependents removed."""
    if not faulty:
        return graph, 0
    unavailable: set[str] = set()
    retained, dropped = [], []
    for node in graph.nodes:
        if node in faulty or not unavailable.isdisjoint(node.reads):
            unavailable.update(node.outputs)
            dropped.append(node)
        else:
            retained.append(node)
    required = {*(spec.name for spec in graph.outputs), *(name for node in dropped for name in node.reads)}
    results = [name for node in retained for name in node.outputs if name in required]
    # A device's options may name a dropped node, so an unused Constant preserves each name.
    retained += [Node("Constant", (), (f"idle {n}",), {"value_int": 0}, node.name) for n, node in enumerate(dropped)]
    return attrs.evolve(graph, nodes=retained, outputs=[*map(TensorSpec, results)]), len(dropped) - len(faulty)


def _check_weight_memory(graph: KernelGraph, assignment: NodeAssignment) -> Sequence[Blocker]:
    """Report each device whose weights exceed its capacity, the only memory check possible without compiling."""
    weights_by_device: dict[KernelRuntime, set[Weight]] = collections.defaultdict(set)
    for node, device in assignment.assigned_devices.items():
        weights_by_device[device].update(graph.weights[name] for name in node.reads if name in graph.weights)
    stored = {
        device: sum(math.prod(x.shape) * x.dtype.itemsize for x in weights)
        for device, weights in weights_by_device.items()
    }
    return [
        Blocker(
            "memory",
            f"{device.name} has {format_byte_count(device.capacity())}, "
            f"and its weights take {format_byte_count(nbytes)}",
        )
        for device, nbytes in stored.items()
        if nbytes > device.capacity()
    ]


def _compute_device_usage(
    assignment: NodeAssignment, unsupported: Collection[Node], used: Mapping[KernelRuntime, int]
) -> tuple[DeviceUsage, ...]:
    node_devices = (
        None if is_host_node(node) else device
        for node, device in assignment.assigned_devices.items()
        if node not in unsupported
    )
    return tuple(
        DeviceUsage(HOST, count)
        if device is None
        else DeviceUsage(device.name, count, used.get(device), device.capacity())
        for device, count in collections.Counter(node_devices).items()
    )
