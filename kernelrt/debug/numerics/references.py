"""Builds the reference of a comparison from the NumPy interpreter, another device's run, or a dump."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from kernelrt.debug.numerics.error_metrics import compute_difference
from kernelrt.debug.numerics.reference_interpreter import INITIAL_RNG_STATE, ReferenceInterpreter
from kernelrt.errors import DeviceError, InputError
from kernelrt.graph import KernelGraph, Node
from kernelrt.graph.core.rewrite_log import NodeOutput
from kernelrt.graph.operators.registry import find_operator
from kernelrt.runtime import KernelRuntime, Session
from kernelrt.runtime.device_api.device_selection import resolve_devices
from kernelrt.runtime.dump.file_format import Dump, DumpEntry
from kernelrt.runtime.dump.tensor_observer import TensorKey, TensorObserver, map_results_to_nodes
from kernelrt.runtime.execution.rng_state import replay_rng_states
from kernelrt.runtime.feed_validation import validate_feeds


@attrs.frozen(eq=False)
class Reference:
    name: str
    tensors: Mapping[TensorKey, np.ndarray]
    """The reference tensors, in topological order."""
    devices: Sequence[KernelRuntime] = ()
    """The devices that computed the reference, whose rounding errors it includes."""
    rng_states: Sequence[np.ndarray] = (INITIAL_RNG_STATE,)


def is_random(node: Node) -> bool:
    return (operator := find_operator(node)) is not None and "seed" in operator.parameters


def assign_seeds(graph: KernelGraph, seeds: Iterator[int]) -> KernelGraph:
    """Return a copy of `graph` in which every random node has a seed, so that compilation cannot change its values."""

    def seed_node(node: Node) -> Node:
        attributes = {
            k: assign_seeds(v, seeds) if isinstance(v, KernelGraph) else v for k, v in node.attributes.items()
        }
        if is_random(node) and "seed" not in attributes:
            attributes["seed"] = next(seeds)
        return attrs.evolve(node, attributes=attributes)

    functions = {name: assign_seeds(body, seeds) for name, body in graph.functions.items()}
    return attrs.evolve(graph, nodes=[*map(seed_node, graph.nodes)], functions=functions)


def from_numpy(graph: KernelGraph, feeds: Mapping[str, Any], progress: Callable[[float], None]) -> Reference:
    done = itertools.count()
    interpreter = ReferenceInterpreter(graph, on_node_finished=lambda: progress(min(1, next(done) / len(graph.nodes))))
    interpreter.run(graph, feeds)
    return Reference("the NumPy meaning", interpreter.tensors)


def from_device(
    graph: KernelGraph, feeds: Mapping[str, Any], devices: Sequence[KernelRuntime], threads: int | None
) -> Reference:
    """Build a reference from an unfused run of `graph` on `devices`, with their default options."""
    tensors: dict[TensorKey, np.ndarray] = {}
    observer = TensorObserver(graph, lambda observed: tensors.update({observed.key: observed.read()}), unfused=True)
    with observer.activate(), replay_rng_states([INITIAL_RNG_STATE]), Session(graph, devices, threads) as session:
        session.run(feeds)
    return Reference(" and ".join(device.name for device in devices), _sort_tensors(tensors, graph), devices)


def from_dump(dump: Dump, iteration: int | None, graph: KernelGraph) -> Reference:
    entries, nodes = _select_entries(dump, iteration), map_results_to_nodes(graph)
    results = {TensorKey(x.node, x.tensor, x.turn): x for x in entries if x.kind == "result"}
    if any(entry.format != "host" for entry in results.values()):
        raise InputError(f"the dump {dump.folder} has format 'raw', but a comparison requires format 'host'")
    if not (tensors := {key: dump.load(entry) for key, entry in results.items() if key.result in nodes}):
        raise InputError(f"the dump {dump.folder} has no tensor of this model")
    devices: list[KernelRuntime] = []
    for name in {entry.device for entry in results.values()}:
        with contextlib.suppress(DeviceError):  # the dump may come from a host with other devices
            devices += resolve_devices(name)
    rng_states = [state for entry in entries if entry.kind == "draws" for state in dump.load(entry)]
    return Reference(
        f"the dump {dump.folder}", _sort_tensors(tensors, graph), devices, rng_states or [INITIAL_RNG_STATE]
    )


def _select_entries(dump: Dump, iteration: int | None) -> list[DumpEntry]:
    """Return the entries of `dump` for `iteration`, or for its first iteration if that is None."""
    present = sorted({entry.iteration for entry in dump.entries})
    if not present or (iteration is not None and iteration not in present):
        available = f"; its first is {present[0]} and its last {present[-1]}" if present else ""
        raise InputError(f"the dump {dump.folder} has no iteration {iteration or 0}{available}")
    return [entry for entry in dump.entries if entry.iteration == (present[0] if iteration is None else iteration)]


def load_dump_feeds(
    dump: Dump, iteration: int | None, graph: KernelGraph, feeds: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Return the inputs of the dumped run. Raise InputError if `feeds` differ, since every node would then differ."""
    dumped = {entry.tensor: dump.load(entry) for entry in _select_entries(dump, iteration) if entry.kind == "input"}
    checked = validate_feeds(graph, dumped | dict(feeds or {}))
    if mismatched := [name for name, array in dumped.items() if compute_difference(checked[name], array).error]:
        raise InputError(
            f"the dump {dump.folder} has a different input {mismatched[0]!r}; omit the feeds to use the dump's"
        )
    return checked


def _sort_tensors(tensors: Mapping[TensorKey, np.ndarray], graph: KernelGraph) -> dict[TensorKey, np.ndarray]:
    """Sort `tensors` into model order, with the tensors of a subgraph just before those of its parent node."""
    positions: dict[NodeOutput, tuple[int, int]] = {}
    for position, node in enumerate(graph.nodes):
        positions |= {result: (position, 0) for inner in node.subgraphs for result in map_results_to_nodes(inner)}
        positions |= {
            result: (position, 1)
            for result in map_results_to_nodes(KernelGraph(nodes=[node]))
            if result not in positions
        }
    return dict(sorted(tensors.items(), key=lambda item: positions[item[0].result]))
