"""PartitionedProgram: a graph's partitions, each loaded on its device and run in order."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from kernelrt.graph import KernelGraph, TensorSpec
from kernelrt.graph.lowering.driver import find_needed_nodes
from kernelrt.graph.operators import check_supported
from kernelrt.runtime.bounded_cache import copy_with_entry
from kernelrt.runtime.compilation.program import Program
from kernelrt.runtime.compilation.variants import validate_fetch
from kernelrt.runtime.device_api.kernel_runtime import KernelRuntime
from kernelrt.runtime.device_api.node_assignment import is_host_node
from kernelrt.runtime.device_api.pinned_memory import find_pinned_memory
from kernelrt.runtime.execution.destinations import run_into
from kernelrt.runtime.execution.launch import Queue
from kernelrt.runtime.execution.runner import Runner
from kernelrt.runtime.feed_validation import (
    normalise_fetch,
    validate_host_feeds,
)
from kernelrt.runtime.partitioning.partitioner import find_effect_nodes, partition_graph
from kernelrt.runtime.partitioning.placement import Placement, list_host_nodes
from kernelrt.runtime.partitioning.transfers import TensorCopies, get_separate_memory


@attrs.frozen(eq=False)
class LoadedPartition:
    """A partition whose program is loaded on its device."""

    device: KernelRuntime
    program: Program
    runner: Runner
    placement: Placement
    defined_names: frozenset[str]
    """The names of the user's tensors that can be fetched from this partition."""


@attrs.frozen(eq=False)
class PartitionRequest:
    """The tensors that one run fetches from a partition."""

    partition: LoadedPartition
    fetch: tuple[str, ...]
    live_names: frozenset[str]
    """The tensors that later partitions still read after this one has run."""


class PartitionedProgram:
    """Runs partitions in order. A tensor is copied between memories as needed, and freed after its last reader."""

    def __init__(
        self, graph: KernelGraph, devices: Mapping[KernelRuntime, Any], host_fallback: bool, **settings: Any
    ) -> None:
        """Partition and load `graph`. `devices` maps each device to its options, and `settings` go to `gen_task`."""
        check_supported(graph, host_fallback)
        self.partitions: list[LoadedPartition] = []
        for partition in partition_graph(graph, devices):
            device = partition.device
            program = device.gen_task(
                partition.graph, devices[device], host_fallback=host_fallback, is_checked=True, **settings
            )
            device.load_task(program)
            boundary_names = {spec.name for spec in partition.graph.inputs} - {spec.name for spec in graph.inputs}
            placement = Placement(device.name, partition.nodes, partition.declined)
            defined_names = frozenset(partition.graph.collect_defined_names() - boundary_names)
            self.partitions.append(
                LoadedPartition(device, program, Runner(program.context, dict), placement, defined_names)
            )
        self.graph = _share_loaded_weights(graph, [loaded.program for loaded in self.partitions])
        """The user's graph, before any device rewrote it."""
        inferred = {spec.name: spec for loaded in self.partitions for spec in loaded.program.outputs}
        self.outputs: list[TensorSpec] = [inferred.get(spec.name, spec) for spec in graph.outputs]
        self._memories = [memory for device in devices if (memory := get_separate_memory(device))]
        self._requests: dict[tuple[str, ...], list[PartitionRequest]] = {}

    @property
    def placement(self) -> list[Placement]:
        result = []
        for loaded in self.partitions:
            on_host = {name for variant in loaded.program.list_variants() for name in list_host_nodes(variant)}
            on_host |= {node.name for node in loaded.program.graph.nodes if is_host_node(node)}
            result += loaded.placement.split(on_host)
        return result

    def run(
        self,
        feeds: Mapping[str, Any],
        fetch: Sequence[str] | None,
        out: Mapping[str, np.ndarray] | None,
        deadline: float | None,
        queue: Queue | None,
    ) -> dict[str, Any]:
        """Run the partitions that `fetch` needs, and return the fetched tensors. The parameters are `Runner.run`'s."""
        assert queue is None, "a queue belongs to one device"
        for loaded in self.partitions:
            loaded.program.device_context.memory.check_not_released()
        names = tuple(spec.name for spec in self.graph.outputs) if fetch is None else normalise_fetch(fetch)
        validated = validate_host_feeds(self.graph, feeds)
        run = functools.partial(self._run_partitions, feeds, validated, names, deadline)
        return run({}) if out is None else run_into(out, run, validated, names, can_update_feeds=False)

    def _run_partitions(
        self,
        feeds: Mapping[str, Any],
        validated: Mapping[str, Any],
        fetch: tuple[str, ...],
        deadline: float | None,
        out: Mapping[str, np.ndarray],
    ) -> dict[str, Any]:
        tensors = {
            name: TensorCopies.from_feed(name, feeds.get(name), x, self._memories) for name, x in validated.items()
        }
        results: dict[str, TensorCopies] = {}
        for request in self._get_requests(fetch):
            outputs = _run_partition(request, tensors, out, deadline)
            results |= {name: outputs[name] for name in outputs if name in fetch}
            tensors = {name: copies for name, copies in (outputs | tensors).items() if name in request.live_names}
            del outputs  # Otherwise its blocks would stay allocated while the next partition runs.
        return {name: results[name].get_copy(None) for name in fetch}

    def _get_requests(self, fetch: tuple[str, ...]) -> list[PartitionRequest]:
        if (requests := self._requests.get(fetch)) is None:
            requests, pending = [], set(validate_fetch(self.graph, fetch))
            nodes = find_needed_nodes(self.graph.nodes, fetch, self.graph.functions)
            needed = {name for node in nodes for name in node.reads}
            live_names: frozenset[str] = frozenset()
            for loaded in reversed(self.partitions):
                if (provided := pending & loaded.defined_names) or find_effect_nodes(loaded.program.graph):
                    # Fetching in the program's output order selects the variant that was compiled ahead of time.
                    ordered = [name for name in loaded.program.output_names if name in provided]
                    requests.insert(
                        0, PartitionRequest(loaded, (*ordered, *sorted(provided.difference(ordered))), live_names)
                    )
                    input_names = {spec.name for spec in loaded.program.graph.inputs}
                    pending = (pending - provided) | ((input_names - loaded.defined_names) & needed)
                    live_names = live_names | input_names
            self._requests = copy_with_entry(self._requests, fetch, requests)
        return requests


def _run_partition(
    request: PartitionRequest,
    tensors: Mapping[str, TensorCopies],
    out: Mapping[str, np.ndarray],
    deadline: float | None,
) -> dict[str, TensorCopies]:
    program, memory = request.partition.program, get_separate_memory(request.partition.device)
    feeds = {spec.name: tensors[spec.name].get_copy(memory) for spec in program.graph.inputs if spec.name in tensors}
    direct = {name: x for name, x in out.items() if name in request.fetch and memory in (None, find_pinned_memory(x))}
    results = request.partition.runner.run(feeds, request.fetch, direct or None, deadline, None)
    return {
        name: TensorCopies(name, {memory: x, None: x} if name in direct and x is direct[name] else {memory: x})
        for name, x in results.items()
    }


def _share_loaded_weights(graph: KernelGraph, programs: Sequence[Program]) -> KernelGraph:
    """Copy `graph` to read its weights from `programs`, so that it holds neither the model file nor a duplicate."""
    graph = graph.copy_with_private_weights()
    for program in programs:
        graph.weights |= {name: weight for name, weight in program.graph.weights.items() if name in graph.weights}
    for weight in (weight for subgraph in graph.walk() for weight in subgraph.weights.values()):
        if weight.in_file:
            weight.detach()
    return graph
