"""Automatic sharding: splits a sequence of nodes so that memory and cycles are balanced across chips."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from kernelrt.device.chip_workload import WorkloadCounter
from kernelrt.device.ipu import chips
from kernelrt.device.ipu.strategy import IpuStrategy
from kernelrt.device.ipu.tile_mapping import ChipSegment, TileMapping, compute_overhead_bytes
from kernelrt.dtypes import FLOAT32
from kernelrt.graph import KernelGraph, Node
from kernelrt.graph.lowering.shape_analysis import ShapeAnalysis
from kernelrt.graph.sizes import TYPICAL_SIZE, estimate_size
from kernelrt.graph.weights import Weight
from kernelrt.locks import compile_lock

OVERFLOW_PENALTY = 4
"""Added to the load of a chip that would overflow.

It exceeds any other load, so fitting takes priority over balance.
"""


def balance_shards(
    graph: KernelGraph,
    nodes: Sequence[Node],
    analysis: ShapeAnalysis,
    strategy: IpuStrategy,
    copy_counts: Mapping[str, int],
) -> dict[Node, int]:
    """Return the chip index of each of `nodes`, minimising the maximum load.

    A chip's load is its fraction of the memory or of the cycles, whichever is larger.
    """
    weights = _count_weight_bytes(graph, nodes, strategy.enable_fp16, copy_counts)
    live_bytes = _count_live_bytes(nodes, analysis, strategy.enable_fp16)
    cycles = np.concatenate([[0], np.cumsum(_estimate_cycles(nodes, analysis, strategy.enable_fp16))])
    total_bytes = (
        sum({weight: nbytes for each in weights for weight, nbytes in each.items()}.values()) + live_bytes.max() + 1
    )
    capacity = chips.CHIP_BYTES - chips.TILE_COUNT * compute_overhead_bytes(len(nodes) // strategy.shard_count)

    # loads[k, n] is the maximum load when k chips take the first n nodes. The last chip starts at starts[k, n].
    loads = np.full((strategy.shard_count + 1, len(nodes) + 1), np.inf)
    loads[0, 0], starts = 0, np.zeros(loads.shape, int)
    weight_bytes, last_reader = np.zeros(len(nodes)), dict[Weight, int]()
    for end, node_weights in enumerate(weights, 1):
        # A weight is counted at its last reader only, so that any range of nodes that ends here counts it once.
        for weight, nbytes in node_weights.items():
            weight_bytes[last_reader.get(weight, end - 1)] -= nbytes * (weight in last_reader)
            weight_bytes[end - 1] += nbytes
            last_reader[weight] = end - 1
        activation_bytes = np.maximum.accumulate((live_bytes[:end] + live_bytes[1 : end + 1])[::-1])
        memory = (np.cumsum(weight_bytes[:end][::-1]) + activation_bytes)[::-1]
        transfer_load = live_bytes[end] / chips.LINK_BYTES / cycles[-1]
        load = np.maximum(memory / total_bytes, (cycles[end] - cycles[:end]) / cycles[-1]) + transfer_load / (
            1 + transfer_load
        )
        choices = np.maximum(loads[:-1, :end], np.where(memory > capacity, OVERFLOW_PENALTY + memory / capacity, load))
        loads[1:, end], starts[1:, end] = choices.min(1), choices.argmin(1)

    chip_indices, end = dict[Node, int](), len(nodes)
    for chip in reversed(range(strategy.shard_count)):
        start = int(starts[chip + 1, end])
        chip_indices |= dict.fromkeys(nodes[start:end], chip)
        end = start
    return chip_indices


def _get_itemsize(dtype: np.dtype, fp16: bool) -> int:
    return 2 if fp16 and dtype == FLOAT32 else dtype.itemsize


def _count_weight_bytes(
    graph: KernelGraph, nodes: Sequence[Node], fp16: bool, copy_counts: Mapping[str, int]
) -> list[dict[Weight, int]]:
    """Return, for each of `nodes`, the bytes of each weight that it contains or reads, also through other nodes."""

    def get_weight_bytes(weight: Weight, copy_count: int = 0) -> dict[Weight, int]:
        return {weight: math.prod(weight.shape) * (copy_count * FLOAT32.itemsize or _get_itemsize(weight.dtype, fp16))}

    weights_by_tensor = {
        name: get_weight_bytes(weight, copy_counts.get(name, 0)) for name, weight in graph.weights.items()
    }
    weights_by_node: dict[Node, dict[Weight, int]] = {node: {} for node in nodes}
    for node in graph.nodes:
        subgraph_weights = [
            weight for body in node.subgraphs for each in body.walk() for weight in each.weights.values()
        ]
        embedded = [
            get_weight_bytes(x) for x in (*node.attributes.values(), *subgraph_weights) if isinstance(x, Weight)
        ]
        reached = {
            x: n
            for each in (*embedded, *(weights_by_tensor.get(name, {}) for name in node.reads))
            for x, n in each.items()
        }
        if node in weights_by_node:
            weights_by_node[node] = reached
        else:
            weights_by_tensor |= dict.fromkeys(node.outputs, reached)
    return list(weights_by_node.values())


def _count_live_bytes(nodes: Sequence[Node], analysis: ShapeAnalysis, fp16: bool) -> np.ndarray:
    """Return the bytes that a shard boundary would transfer, before each of `nodes` and after the last."""
    last_readers = {name: index for index, node in enumerate(nodes) for name in node.reads}
    changes = np.zeros(len(nodes) + 1)
    for index, node in enumerate(nodes):
        for name in node.outputs:
            if name in last_readers and (value := analysis.values.get(name)) is not None:
                changes[index + 1] += (nbytes := estimate_size(value.size) * _get_itemsize(value.dtype, fp16))
                changes[last_readers[name] + 1] -= nbytes
    return changes.cumsum()


def _estimate_cycles(nodes: Sequence[Node], analysis: ShapeAnalysis, fp16: bool) -> np.ndarray:
    """Return the cycles of each of `nodes`. One that `analysis` did not lower costs one sync."""
    cycles = np.full(len(nodes), float(chips.SYNC_CYCLES))
    indices = {node.name: index for index, node in enumerate(nodes)}
    if analysis.segment is not None:
        hints = analysis.segment.scope.assumptions.hints
        with compile_lock:
            mapping = TileMapping(
                ChipSegment.from_lowered_segment(analysis.segment, hints),
                WorkloadCounter([TYPICAL_SIZE] * len(hints)),
                fp16,
            )
        for step in mapping.supersteps:
            if origin_indices := [indices[name] for name in step.origins if name in indices]:
                # The analysis stores every tensor, so it overestimates the exchanges of a fused shard.
                cycles[min(origin_indices)] += step.cycles if step.is_product else step.compute_cycles
    return cycles
