"""Converts a graph at any compiler stage to display nodes joined by named tensors, and exports those as DOT or ONNX."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import onnx
from onnx import helper

from kernelrt.compiler.task_list import TaskList
from kernelrt.graph import KernelGraph, TensorSpec
from kernelrt.graph import primitives as P
from kernelrt.graph.core.value import Value, sort_topologically
from kernelrt.graph.fusion.fused_step import Buffer
from kernelrt.graph.model.kernel_graph import BUILDER_OPSET, KERNELRT_DOMAIN
from kernelrt.graph.model.onnx_export import FUNCTIONS_IR_VERSION, export_type
from kernelrt.graph.sizes import Shape

INPUT, OUTPUT, CONSTANT = "Input", "Output", "Constant"

MAX_LABEL_LENGTH = 60
"""The maximum length of a line in a DOT label, which keeps nodes compact. The tooltip has the full text."""


@attrs.frozen
class DisplayNode:
    op: str
    detail: str
    inputs: tuple[str, ...]
    outputs: tuple[TensorSpec, ...]
    nodes: tuple[str, ...] = ()
    """The names of the model nodes that this node originates from."""


def _create_spec(name: str, dtype: np.dtype, shape: Shape) -> TensorSpec:
    return TensorSpec(name, dtype, tuple(size if isinstance(size, int) else str(size) for size in shape))


def convert_model(graph: KernelGraph) -> Iterator[DisplayNode]:
    for spec in graph.inputs:
        if spec.name not in graph.weights:
            yield DisplayNode(INPUT, spec.name, (), (spec,))
    for name, weight in graph.weights.items():
        yield DisplayNode(CONSTANT, name, (), (TensorSpec(name, weight.dtype, weight.shape),))
    for node in graph.nodes:
        yield DisplayNode(
            node.op_type, "", tuple(node.reads), tuple(TensorSpec(x) for x in node.outputs if x), (node.name,)
        )
    yield from (DisplayNode(OUTPUT, spec.name, (spec.name,), ()) for spec in graph.outputs)


def convert_values(results: Mapping[int, Value], slot_names: Mapping[int, str], prefix: str) -> Iterator[DisplayNode]:
    """Yield a display node for each value that `results` depend on, numbered as `format_graph` numbers them."""
    order = sort_topologically(results.values(), lambda value: value.is_constant)
    names = {value: f"{prefix}%{index}" for index, value in enumerate(order)}
    for value in order:
        outputs = (_create_spec(names[value], value.dtype, value.shape),)
        op, _, detail = str(value.op).partition(" ")
        if isinstance(value.op, P.Input):
            yield DisplayNode(INPUT, slot_names.get(value.op.slot, f"slot{value.op.slot}"), (), outputs)
        elif value.is_constant:
            yield DisplayNode(CONSTANT, detail if isinstance(value.op, P.Literal) else "", (), outputs, value.origins)
        else:
            op, detail = (value.op.name, "") if isinstance(value.op, P.Elementwise) else (op, detail)
            yield DisplayNode(op, detail, tuple(names[operand] for operand in value.inputs), outputs, value.origins)
    for slot, value in results.items():
        yield DisplayNode(OUTPUT, slot_names.get(slot, f"slot{slot}"), (names[value],), ())


def convert_tasks(
    tasks: TaskList, slot_names: Mapping[int, str], prefix: str, first_task_index: int
) -> Iterator[DisplayNode]:
    """Yield a display node for each of `tasks`. The reader of a buffer is connected to every task that writes to it."""
    parts: dict[Buffer, list[str]] = {}
    for index, task in enumerate(tasks.tasks):
        (result, _), *operands = task.step.addresses
        for buffer in dict.fromkeys(buffer for buffer, _ in operands if buffer not in parts):
            parts[buffer] = [f"{prefix}given{len(parts)}"]
            outputs = (_create_spec(parts[buffer][0], buffer.value.dtype, buffer.value.shape),)
            if buffer.slot is None:
                yield DisplayNode(CONSTANT, "", (), outputs, buffer.value.origins)
            else:
                yield DisplayNode(INPUT, slot_names.get(buffer.slot, f"slot{buffer.slot}"), (), outputs)
        operands_read = tuple(dict.fromkeys(name for buffer, _ in operands for name in parts[buffer]))
        parts.setdefault(result, []).append(name := f"task{first_task_index + index}")
        op, _, rest = task.summary.partition(" ")
        detail = f"{rest} (task {first_task_index + index}, stream {tasks.schedule.streams[index]})".lstrip()
        yield DisplayNode(
            op, detail, operands_read, (_create_spec(name, result.value.dtype, result.value.shape),), task.step.origins
        )
    written = {output.slot for output in tasks.outputs}
    for buffer, names in parts.items():
        if buffer.slot is not None and buffer.slot in written:
            yield DisplayNode(OUTPUT, slot_names.get(buffer.slot, f"slot{buffer.slot}"), tuple(names), ())


def _quote_label(lines: Sequence[str]) -> str:
    """Join `lines` into a quoted DOT string. DOT interprets backslashes and HTML entities, even within quotes."""
    escaped = ("".join(x if x.isprintable() else ascii(x)[1:-1] for x in line) for line in lines if line)
    return '"' + r"\n".join(x.replace("\\", r"\\").replace('"', r"\"").replace("&", "&amp;") for x in escaped) + '"'


def to_dot(display_nodes: Sequence[DisplayNode]) -> str:
    """Return `display_nodes` as DOT. To reduce clutter, constants appear only in the labels of their readers."""
    producers = {
        spec.name: (index, spec) for index, display_node in enumerate(display_nodes) for spec in display_node.outputs
    }
    lines = ["digraph kernelrt {", '  node [shape=box, style=rounded, fontname="Helvetica", fontsize=11];']
    lines.append('  edge [fontname="Helvetica", fontsize=9, fontcolor="gray40"];')
    for index, display_node in enumerate(display_nodes):
        if display_node.op == CONSTANT:
            continue
        operands_read = [producers[name] for name in display_node.inputs if name in producers]
        constants = [
            spec.type_text for producer, spec in operands_read if display_nodes[producer].op == CONSTANT and spec.shape
        ]
        more = f" and {len(display_node.nodes) - 1} more" if len(display_node.nodes) > 1 else ""
        label = [
            f"{display_node.op} {display_node.detail}".strip(),
            ", ".join(constants),
            "".join(display_node.nodes[:1]) + more,
        ]
        label = [
            line if len(line) <= MAX_LABEL_LENGTH else f"{line[:25]}…{line[26 - MAX_LABEL_LENGTH :]}" for line in label
        ]
        shape = ", shape=ellipse" if display_node.op in (INPUT, OUTPUT) else ""
        tooltip = _quote_label([display_node.detail, *display_node.nodes[:99]])
        lines.append(f"  n{index} [label={_quote_label(label)}, tooltip={tooltip}{shape}];")
        for producer, spec in operands_read:
            if display_nodes[producer].op != CONSTANT:
                lines.append(
                    f"  n{producer} -> n{index} [label={_quote_label([spec.type_text * (spec.dtype is not None)])}];"
                )
    return "\n".join([*lines, "}"])


def to_onnx(display_nodes: Sequence[DisplayNode]) -> onnx.ModelProto:
    """Return `display_nodes` as an ONNX model for Netron. It cannot run: it has kernelrt's operators and no weights."""
    graph = helper.make_graph([], "kernelrt", [], [])
    for index, display_node in enumerate(display_nodes):
        infos = [helper.make_value_info(spec.name, export_type(spec)) for spec in display_node.outputs]
        if display_node.op == INPUT:
            infos[0].doc_string = display_node.detail
            graph.input.extend(infos)
            continue
        detail = (
            "" if display_node.op == CONSTANT else display_node.detail
        )  # Even a scalar constant may be a learned weight.
        name = f"{display_node.nodes[0] if display_node.nodes else detail or display_node.op} #{index}"
        attributes: dict[str, Any] = {
            key: text for key, text in [("detail", detail), ("nodes", display_node.nodes)] if text
        }
        outputs = [spec.name for spec in display_node.outputs] or [name]
        graph.node.append(
            helper.make_node(display_node.op, display_node.inputs, outputs, name, domain=KERNELRT_DOMAIN, **attributes)
        )
        graph.value_info.extend(infos)
    types = {info.name: info.type for info in (*graph.input, *graph.value_info)}
    for node in graph.node:
        if node.op_type == OUTPUT:
            graph.output.append(helper.make_value_info(node.output[0], types[node.input[0]]))
    opsets = [helper.make_opsetid("", BUILDER_OPSET), helper.make_opsetid(KERNELRT_DOMAIN, 1)]
    return helper.make_model(graph, producer_name="kernelrt", opset_imports=opsets, ir_version=FUNCTIONS_IR_VERSION)
