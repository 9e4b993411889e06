"""Compares every tensor of a run with a reference, and identifies the first faulty node."""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs

from kernelrt.debug.numerics import references
from kernelrt.debug.numerics.comparison_runner import ComparisonRunner, get_device_tolerances
from kernelrt.debug.numerics.dependency_analysis import DependencyAnalysis
from kernelrt.debug.numerics.fault_analysis import Fault, FaultAnalysis
from kernelrt.debug.numerics.fp32_node_search import Remedy, search_fp32_nodes
from kernelrt.debug.numerics.rewrite_bisection import WrongRewrite
from kernelrt.debug.numerics.rewrite_bisection import find_wrong_rewrite as find_rewrite
from kernelrt.errors import InputError
from kernelrt.graph import KernelGraph
from kernelrt.graph.core.rewrite_log import NodeOutput
from kernelrt.graph.model.kernel_graph import ModelSource
from kernelrt.graph.operators import check_supported
from kernelrt.runtime.device_api.device_selection import Devices, resolve_devices
from kernelrt.runtime.dump.file_format import Dump
from kernelrt.runtime.dump.tensor_observer import TensorKey
from kernelrt.runtime.feed_validation import validate_feeds

MIN_TOLERANCE = 1e-4
"""The tolerance of one node in float32. Winograd convolutions and long sums reach a tenth of it."""

DEVICE_TOLERANCE_FACTOR = 2.5
"""Scales a device's stated tolerance, which is a typical error that the worst node of a large model exceeds."""

RUN_COUNT = 5
"""The total for the progress callback: one reference run and four device runs."""


@attrs.frozen
class TensorErrors:
    """The relative L2 errors of one node output. In a loop body, they are the maximum over all iterations."""

    node: str
    op_type: str
    tensor: str
    device: str
    dtype: str
    shape: tuple[int, ...]
    accumulated: float | None
    """The error in a normal run, including the error inherited from earlier nodes."""
    own: float | None
    """The error when the node reads the reference's inputs."""
    largest_difference: float | None
    """The maximum absolute difference in a normal run."""
    problem: str
    """A description of the fault, or "" if the node has none."""


@attrs.frozen
class Comparison:
    """The result of `compare`: the errors of each node, and the first fault."""

    device: str
    reference: str
    tolerance: float
    """The maximum relative L2 error that one node may add."""
    tensors: tuple[TensorErrors, ...]
    """The errors in model order. Constants and shape tensors are listed only if they are wrong."""
    output_error: float | None
    """The maximum error of the model's outputs, or None if the reference or the run lacks them."""
    notes: tuple[str, ...]
    rewrite: WrongRewrite | None
    remedy: Remedy | None
    culprit: Fault | None
    """The first node that is out of tolerance or not finite."""


def compare(
    model: ModelSource | KernelGraph,
    feeds: Mapping[str, Any] | None = None,
    device: Devices = None,
    *,
    against: Devices | Dump | os.PathLike[str] = None,
    options: Any = None,
    threads: int | None = None,
    tolerance: float | None = None,
    iteration: int | None = None,
    bisect: bool = False,
    remedy: bool = True,
    seed: int = 0,
    progress: Callable[[float, float], None] = lambda done, total: None,
) -> Comparison:
    """Compare each node of `model` on `device`, loaded with `options` and `threads`, with a reference.

    `against` is another device, or a dump as a Dump or a Path; the default is the unoptimised NumPy reference. Without
    `feeds`, the inputs of the dump's `iteration` are used. `tolerance` is the relative L2 error that one node may add,
    and defaults to a value derived from the device. If a node is faulty, `bisect` searches for a rewrite that causes
    the fault, and `remedy` for nodes that fix it when run in float32. `seed` seeds random operators, and `progress` is
    called with (done, total).

    Raises InputError if `tolerance`, `iteration` or `feeds` is invalid or no tensor can be compared, and
    UnsupportedError if the model has an unsupported operator.
    """
    graph = model if isinstance(model, KernelGraph) else KernelGraph.from_onnx(model)
    check_supported(graph)
    devices, other = resolve_devices(device), Dump.read(against) if isinstance(against, os.PathLike) else against
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"tolerance must be finite and at least 0, got {tolerance}")
    if isinstance(other, Dump):
        reference = references.from_dump(other, iteration, graph)
        checked_feeds = references.load_dump_feeds(other, iteration, graph, feeds)
    elif iteration is not None:
        raise InputError(f"iteration={iteration} requires against to be a dump, got against={against!r}")
    else:
        graph, checked_feeds = (
            references.assign_seeds(graph, itertools.count(seed << 16)),
            validate_feeds(graph, feeds or {}),
        )
        if other is None:
            reference = references.from_numpy(graph, checked_feeds, lambda fraction: progress(fraction, RUN_COUNT))
        else:
            reference = references.from_device(graph, checked_feeds, resolve_devices(other), threads)
    if tolerance is None:
        device_tolerances = [
            *get_device_tolerances(options, devices).values(),
            *(each.tolerance for each in reference.devices),
        ]
        tolerance = max(MIN_TOLERANCE, DEVICE_TOLERANCE_FACTOR * max(device_tolerances))

    runs = itertools.count(2)
    dependencies = DependencyAnalysis(graph, checked_feeds, reference.tensors)
    runner = ComparisonRunner(
        dependencies, reference, devices, threads, tolerance, lambda: progress(next(runs), RUN_COUNT)
    )
    analysis = runner.analyse_all_runs(options)
    culprit, rewrite = next(iter(analysis.faults), None), None
    rows = tuple(_collect_tensor_errors(analysis))
    if culprit is None and not rows and analysis.output_error is None:
        raise InputError(f"nothing was compared: {reference.name} has no tensor that the run computes or outputs")
    if culprit and bisect and culprit.cause != "model":
        with runner.load_session(runner.disable_device_errors(options)) as session:
            rewrite = find_rewrite(session, checked_feeds, reference, {culprit.node, *culprit.fused_with}, tolerance)
    return Comparison(
        " and ".join(each.name for each in devices),
        reference.name,
        tolerance,
        rows,
        analysis.output_error,
        tuple(analysis.notes),
        rewrite,
        search_fp32_nodes(runner, options, analysis) if culprit and remedy else None,
        culprit,
    )


def _collect_tensor_errors(analysis: FaultAnalysis) -> Iterator[TensorErrors]:
    keys_by_output: dict[NodeOutput, list[TensorKey]] = {}
    for key in analysis.reference.tensors:
        keys_by_output.setdefault(key.result, []).append(key)
    problems = {fault.key.result: fault.problem for fault in reversed(analysis.faults)}
    for result, keys in keys_by_output.items():
        accumulated = [*filter(None, map(analysis.get_accumulated, keys))]
        local = [*filter(None, map(analysis.unfused_corrected.tensors.get, keys))]
        if result in problems or any(measurement.is_computed for measurement in accumulated + local):
            expected = analysis.reference.tensors[keys[0]]
            yield TensorErrors(
                result.node,
                analysis.nodes[result].op_type,
                result.tensor,
                next((measurement.device for measurement in accumulated + local), ""),
                expected.dtype.name,
                expected.shape,
                max((measurement.difference.error for measurement in accumulated), default=None),
                max((measurement.difference.error for measurement in local), default=None),
                max((measurement.difference.max_absolute for measurement in accumulated), default=None),
                problems.get(result, ""),
            )
