"""Searches for a short list of nodes that fix a model's faults when they run in float32."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from kernelrt.debug.numerics.comparison_runner import ComparisonRunner, find_options_owner
from kernelrt.debug.numerics.fault_analysis import FaultAnalysis
from kernelrt.dtypes import FLOAT16, get_finite_range, is_float

LOCAL_CAUSES = "node", "overflow"
"""The fault causes that originate in the node itself."""

MAX_ATTEMPTS = 10
"""The limit on search attempts, each of which compiles the model twice. An overflow takes one or two."""

MAX_SINGLE_ERROR_ATTEMPTS = 2
"""A run reports only its first device error. After this many attempts, all nodes that may overflow are added."""

GROWTH_FACTOR = 4
"""If no node is wrong in isolation, each attempt adds this many times more nodes upstream of the first fault."""

MAX_PRUNING_ATTEMPTS = 32
"""The limit on pruning attempts, each of which compiles the model once."""


@attrs.frozen
class Remedy:
    """A verified fix: with the device option `option` set to `nodes`, a complete comparison found no fault."""

    option: str
    nodes: tuple[str, ...]
    error: float | None
    """The maximum error of the model's outputs with the fix applied."""


def search_fp32_nodes(runner: ComparisonRunner, options: Any, analysis: FaultAnalysis) -> Remedy | None:
    """Return a Remedy for the faults in `analysis`, or None if the device has no precision option or none is found."""
    device, options = find_options_owner(options, runner.devices)
    if (option := device.precision_option) is None:
        return None
    initial_nodes = list(getattr(options, option))

    def create_options(nodes: Sequence[str]) -> Any:
        return attrs.evolve(options, **{option: tuple(nodes)})

    fp32_nodes, guessed, batch_size = list(initial_nodes), [], 1
    for attempt in range(MAX_ATTEMPTS):
        faults, outermost = analysis.faults, runner.dependencies.nodes
        if any(
            fault.cause == "model" or (fault.cause in LOCAL_CAUSES and fault.node in fp32_nodes) for fault in faults
        ):
            return None
        new_nodes = [
            fault.node for fault in faults if fault.cause in (*LOCAL_CAUSES, "alarm") and fault.key in outermost
        ]
        if not (new_nodes := [node for node in dict.fromkeys(new_nodes) if node not in fp32_nodes]):
            new_nodes, batch_size = _find_upstream_nodes(analysis, fp32_nodes)[:batch_size], batch_size * GROWTH_FACTOR
            guessed += new_nodes
        if not new_nodes:
            return None
        fp32_nodes += new_nodes
        if analysis.device_error and attempt == MAX_SINGLE_ERROR_ATTEMPTS:
            guessed += (likely := [node for node in _find_float16_overflow_nodes(analysis) if node not in fp32_nodes])
            fp32_nodes += likely
        if not (analysis := runner.analyse_all_runs(create_options(fp32_nodes))).faults:
            break
    else:
        return None
    pruned = _prune_nodes(
        fp32_nodes, guessed, lambda nodes: not runner.analyse_fused_run(create_options(nodes)).has_fault_in_fused_run
    )
    if pruned != fp32_nodes and not (pruned_analysis := runner.analyse_all_runs(create_options(pruned))).faults:
        fp32_nodes, analysis = pruned, pruned_analysis
    names = set(fp32_nodes)
    in_order = dict.fromkeys(node.name for node in runner.dependencies.graph.nodes if node.name in names)
    return Remedy(option, tuple(in_order), analysis.output_error)


def _find_upstream_nodes(analysis: FaultAnalysis, fp32_nodes: Sequence[str]) -> list[str]:
    """Return the first faulty node and its ancestors, nearest first, except `fp32_nodes` and nodes without a task."""
    keys = analysis.dependencies.find_ancestors(analysis.faults[0].key)
    computed = (
        key
        for key in keys
        if key in analysis.dependencies.nodes and (x := analysis.unfused_corrected.tensors.get(key)) and x.task
    )
    excluded = set(fp32_nodes)
    return [node for node in dict.fromkeys(key.node for key in computed) if node not in excluded]


def _find_float16_overflow_nodes(analysis: FaultAnalysis) -> list[str]:
    """Return the nodes that read or write values outside the float16 range. Even a mask may raise a device error."""
    dependencies, float16_max = analysis.dependencies, get_finite_range(FLOAT16)[1]
    computed = [
        key
        for key, measurement in analysis.unfused_corrected.tensors.items()
        if key in dependencies.nodes and measurement.is_computed
    ]
    overflowing = {
        key
        for key in computed
        if is_float((x := dependencies.reference_tensors[key]).dtype) and (abs(x) > float16_max).any()
    }
    return list(
        dict.fromkeys(key.node for key in computed if not overflowing.isdisjoint([key, *dependencies.get_sources(key)]))
    )


def _prune_nodes(
    fp32_nodes: list[str], guessed: list[str], is_sufficient: Callable[[Sequence[str]], bool]
) -> list[str]:
    """Remove halves of `guessed` from `fp32_nodes`, then quarters and so on, while the rest `is_sufficient`."""
    groups = [guessed] if len(guessed) > 1 else []
    for group in itertools.islice(groups, MAX_PRUNING_ATTEMPTS):
        dropped = set(group)
        if group is not guessed and is_sufficient(rest := [node for node in fp32_nodes if node not in dropped]):
            fp32_nodes = rest
        elif (half := len(group) // 2) > 0:
            groups += [group[half:], group[:half]]
    return fp32_nodes
