"""Converts a Program to a Plan, and its graph to data from which the compiler can start again."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from kernelrt.compiler.constant_packing import PackedWeight
from kernelrt.dtypes import OBJECT
from kernelrt.graph import KernelGraph, TensorSpec
from kernelrt.graph import primitives as P
from kernelrt.graph.custom.definition import has_custom_operators
from kernelrt.graph.model.onnx_export import MIN_EXTERNAL_BYTES
from kernelrt.graph.weights import Weight
from kernelrt.kernel.library.matmul.panel_packing import Unpacked
from kernelrt.plan.segments import Plan
from kernelrt.plan.serialisation import NotStorableError
from kernelrt.plan.task_table import RNG_STATE_SLOT
from kernelrt.runtime.compilation.program import Program

UNPACKING_STEPS = {step.__name__: step for step in (P.Reshape, P.Transpose, P.Slice, Unpacked)}

type StoredWeight = tuple[np.dtype, tuple[int, ...], np.ndarray, Sequence[tuple[str, tuple[Any, ...]]]]
"""A weight's dtype and shape, an array that contains it, and the name and fields of each step that unpacks it."""

type StoredGraph = tuple[np.ndarray, Sequence[str], Mapping[str, StoredWeight]]
"""An ONNX model with inputs in place of its large weights, the names of those added inputs, and the weights."""


def export_plan(program: Program) -> Plan:
    """Return the plan of the variants that `program` has compiled. Raises NotStorableError if it must not be stored."""
    if has_custom_operators(program.graph):
        raise NotStorableError("a change to a custom operator's function could not be detected")
    bodies = (body for variant in program.list_variants() for body in variant.bodies)
    if any(RNG_STATE_SLOT in variant.tasks.input_slots for body in bodies for variant in body.walk()):
        raise NotStorableError("a run that is repeated for a missing variant would skip a loop's random numbers")
    roots = {key: branch for key, branch in program.context.roots.items() if key[-1] is None}
    graph = program.graph
    return Plan(graph.inputs, [x.name for x in graph.inputs if x.name in graph.weights], program.outputs, roots)


def export_graph(graph: KernelGraph) -> StoredGraph:
    """Return `graph` as data. A weight that a packed constant contains is not stored again."""
    large = {
        name: weight
        for name, weight in graph.weights.items()
        if weight.dtype != OBJECT and math.prod(weight.shape) * weight.dtype.itemsize >= MIN_EXTERNAL_BYTES
    }
    declared = {spec.name for spec in graph.inputs}
    added = [TensorSpec(name, weight.dtype, weight.shape) for name, weight in large.items() if name not in declared]
    small = {name: weight for name, weight in graph.weights.items() if name not in large}
    model = attrs.evolve(graph, inputs=graph.inputs + added, weights=small).to_onnx().SerializeToString()
    weights = {name: _export_weight(weight) for name, weight in large.items()}
    return np.frombuffer(model, np.uint8), [spec.name for spec in added], weights


def _export_weight(weight: Weight) -> StoredWeight:
    packed = weight.read
    if isinstance(packed, PackedWeight) and all(type(step) in UNPACKING_STEPS.values() for step in packed.steps):
        steps = [(type(step).__name__, attrs.astuple(step, recurse=False)) for step in packed.steps]
        return weight.dtype, weight.shape, packed.array, steps
    return weight.dtype, weight.shape, weight.read(), []


def import_graph(stored: StoredGraph, files: Sequence[Path]) -> KernelGraph:
    """Return the graph that `export_graph` stored, which was read from `files`."""
    model, added_names, weights = stored
    graph = KernelGraph.from_onnx(model.tobytes())
    graph.inputs, graph.files = graph.inputs[: len(graph.inputs) - len(added_names)], list(files)
    for name, (dtype, shape, array, steps) in weights.items():
        graph.weights[name] = Weight(dtype, shape, PackedWeight(array, [UNPACKING_STEPS[x](*y) for x, y in steps]))
    return graph
