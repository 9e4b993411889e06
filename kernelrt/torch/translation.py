"""Translates a functional FX graph of ATen operators to a KernelGraph."""

import math
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import is_concrete_int, optimization_hint, statically_known_true
from torch.utils._pytree import tree_leaves

from kernelrt.errors import ModelError, UnsupportedError
from kernelrt.graph.model.kernel_graph import KernelGraph, Tensor
from kernelrt.torch.aten import find_translation
from kernelrt.torch.aten.registry import AtenCall, TracedTensor, get_example_dtype, invert_permutation, reject_if
from kernelrt.torch.aten.schemas import bind_arguments, check_scalar_ranges
from kernelrt.torch.dynamic_shapes import is_static
from kernelrt.torch.tensor_conversion import to_array

OPSET = 23
"""The first opset that has the Attention operator."""

PLACEMENT_KEYWORDS = {"dtype", "layout", "device", "pin_memory", "memory_format"}
"""Keywords that translations do not receive, since the traced result already shows their effect."""


def get_storage_order(example: torch.Tensor) -> list[int]:
    """Return the axes of `example`, from the outermost in memory to the innermost."""
    if torch._prims_common.is_contiguous_or_false(example):
        return [*range(example.ndim)]
    strides = [optimization_hint(stride) or math.inf for stride in example.stride()]  # A broadcast axis sorts first.
    return sorted(range(example.ndim), key=lambda axis: -strides[axis])


def translate_graph(
    module: fx.GraphModule,
    results: Sequence[fx.Node],
    names: Mapping[fx.Node, str],
    orders: Mapping[fx.Node, list[int]],
    weights: Collection[fx.Node],
) -> KernelGraph:
    """Return a graph whose first outputs are the nodes `results` of `module`, followed by its runtime checks.

    `names` maps each placeholder to its input name, and `weights` are the placeholders of parameters and buffers. An
    input or result in `orders` is passed with its axes in that storage order.
    """
    graph, checks = KernelGraph(opsets={"": OPSET}), list[Tensor]()
    nodes = _find_required_nodes(module.graph, results)
    calls = [node.target for node in nodes if node.op == "call_function" and node.target is not operator.getitem]
    reject_if(
        unsupported := sorted({str(target) for target in calls if not find_translation(target)}), ", ".join(unsupported)
    )
    values: dict[fx.Node, Any] = {}
    size_sources, batch_size = _find_size_sources(module.graph), None
    runtime_inputs = [node for node in nodes if node.op == "placeholder" and node not in weights and not is_static()]
    batches_of_one = [node for node in runtime_inputs if _is_batch_of_one(node.meta["val"])]
    for node in nodes:
        value: Any
        example, start = node.meta.get("val"), len(graph.nodes)
        _check_tensors(example)
        if node.op == "get_attr":
            constant = operator.attrgetter(str(node.target))(module)
            reject_if(not isinstance(constant, torch.Tensor), "subgraphs")
            example, value = constant, graph.constant(to_array(constant))
        elif node.op == "placeholder" and isinstance(example, torch.Tensor):
            value = _add_input(graph, names[node], example, orders.get(node), node in batches_of_one)
        elif isinstance(example, torch.SymInt) and is_concrete_int(example):
            value = int(example)
        elif isinstance(example, torch.SymInt) and (source := size_sources.get(example.node.expr)):
            value = values[source[0]].size(source[1])
        elif node.op == "placeholder":
            value = graph.input(names[node], get_example_dtype(example), ())
        else:
            value = _translate_call(
                AtenCall(graph, example, _find_read_results(node), checks, batch_size), node, values
            )
        values[node] = _attach_example(AtenCall(graph, example), value, example)
        if batches_of_one[:1] == [node]:
            batch_size = values[node].get_symbolic_size(0)
        graph.nodes[start:] = [attrs.evolve(new, name=f"{node.name}/{new.name}") for new in graph.nodes[start:]]
    for node in results:
        value = AtenCall(graph, node.meta["val"]).cast(values[node])
        graph.output(f"{node.name}:out", value.transpose(*orders[node]) if node in orders else value)
    for index, check in enumerate(checks):
        graph.output(f"check:{index}", check)
    return graph


def _find_required_nodes(graph: fx.Graph, results: Collection[fx.Node]) -> list[fx.Node]:
    """Return the nodes that `results` and the assertions depend on. Tensor inputs, which supply sizes, come first."""
    required = {*results, *(node for node in graph.nodes if node.op == "call_function" and node.is_impure())}
    size_sources = _find_size_sources(graph)
    for node in reversed(graph.nodes):
        if node in required:
            example = node.meta.get("val")
            source = isinstance(example, torch.SymInt) and size_sources.get(example.node.expr)
            required.update([source[0]] if source else node.all_input_nodes)
    nodes = [node for node in graph.nodes if node in required]
    return sorted(nodes, key=lambda node: node.op != "placeholder" or not isinstance(node.meta["val"], torch.Tensor))


def _find_size_sources(graph: fx.Graph) -> dict[Any, tuple[fx.Node, int]]:
    """Map each symbolic size of the inputs of `graph` to the first input and axis that has it."""
    inputs = [node for node in graph.find_nodes(op="placeholder") if isinstance(node.meta.get("val"), torch.Tensor)]
    sources = [(size, node, axis) for node in inputs for axis, size in enumerate(node.meta["val"].shape)]
    return {size.node.expr: (node, axis) for size, node, axis in reversed(sources) if isinstance(size, torch.SymInt)}


def _is_batch_of_one(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and example.ndim > 1 and statically_known_true(example.shape[0] == 1)


def _check_tensors(example: Any) -> None:
    for tensor in tree_leaves(example):
        if isinstance(tensor, torch.Tensor):
            reject_if(tensor.device.type != "cpu", f"tensors on {tensor.device}")
            reject_if(tensor.layout != torch.strided, f"{tensor.layout} tensors")
            reject_if(tensor.is_neg(), "lazily negated tensors")


def _add_input(
    graph: KernelGraph, name: str, example: torch.Tensor, order: list[int] | None, has_symbolic_batch: bool
) -> Tensor:
    shape = [int(size) if is_concrete_int(size) else None for size in example.shape]
    if has_symbolic_batch:
        shape[0] = None
    if order is None:
        return graph.input(name, get_example_dtype(example), shape)
    return graph.input(name, get_example_dtype(example), [shape[axis] for axis in order]).transpose(
        *invert_permutation(order)
    )


def _find_read_results(node: fx.Node) -> list[bool]:
    read = {user.args[1] for user in node.users if user.target is operator.getitem and user.users}
    return (
        [index in read for index in range(len(example))]
        if isinstance(example := node.meta.get("val"), list | tuple)
        else []
    )


def _translate_call(call: AtenCall, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    arguments: Any = fx.map_arg(node.args, values.__getitem__)
    keywords: Any = fx.map_arg(node.kwargs, values.__getitem__)
    if node.target is operator.getitem:
        return arguments[0][arguments[1]]
    if isinstance(node.target, torch._ops.OpOverload):
        examples: Any = fx.map_arg((node.args, node.kwargs), lambda operand: operand.meta.get("val"))
        check_scalar_ranges(node.target, *examples)
        arguments, keywords = bind_arguments(node.target, arguments, keywords)
    keywords = {name: value for name, value in keywords.items() if name not in PLACEMENT_KEYWORDS}
    try:
        return find_translation(node.target)(call, *arguments, **keywords)
    except (ModelError, TypeError) as error:
        raise UnsupportedError(f"kernelrt lacks {node.target} with these arguments ({error})") from error


def _attach_example(call: AtenCall, value: Any, example: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_attach_example(call, part, part_example) for part, part_example in zip(value, example, strict=False)]
    if not isinstance(value, Tensor):
        return value
    dtype = get_example_dtype(example)
    return TracedTensor(call.graph, call.cast(value, dtype).name, dtype, example)
