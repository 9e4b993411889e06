"""Instantiates the bodies of a model's functions and of ONNX's standard functions with a caller's attributes."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import attrs

from kernelrt.graph.core.value import Value
from kernelrt.graph.model.kernel_graph import KernelGraph, Node, Reference, TensorSpec
from kernelrt.graph.model.onnx_export import export_node, export_type
from kernelrt.graph.model.onnx_import import import_function, import_node
from kernelrt.graph.model.schemas import find_schema
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.lazy_imports import onnx

MAX_CACHED_BODIES = 512
"""A model repeats a few kinds of node many times, so the cache holds the bodies of several models."""


def has_standard_body(node: Node) -> bool:
    schema = find_schema(node.domain, node.op_type, node.version)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def get_standard_body(node: Node, inputs: Sequence[Value | None]) -> KernelGraph:
    """Return ONNX's decomposition of `node` into other operators, which may depend on the types of `inputs`."""

    def number_names(prefix: str, names: Sequence[str]) -> tuple[str, ...]:
        return tuple(name and f"{prefix}{position}" for position, name in enumerate(names))

    def serialise_type(x: Value | None) -> bytes:
        if x is None:
            return b""
        shape = tuple(size if isinstance(size, int) else None for size in x.shape)
        return export_type(TensorSpec("", x.dtype, shape)).SerializeToString()

    for key, declared in find_schema(node.domain, node.op_type, node.version).attributes.items():
        if isinstance(node.attributes.get(key), tuple) and not declared.type.name.endswith("S"):
            raise ShapeError(f"has a list for the attribute {key!r}, which takes one {declared.type.name.lower()}")
    anonymous_node = attrs.evolve(
        node, name="", inputs=number_names("in", node.inputs), outputs=number_names("out", node.outputs)
    )
    return _expand_schema_function(
        export_node(anonymous_node).SerializeToString(), node.version, tuple(map(serialise_type, inputs))
    )


@functools.lru_cache(MAX_CACHED_BODIES)
def _expand_schema_function(message: bytes, version: int, types: tuple[bytes, ...]) -> KernelGraph:
    call = onnx.NodeProto.FromString(message)
    schema = find_schema(call.domain, call.op_type, version)
    provided_names = {attribute.name for attribute in call.attribute}
    if missing := [name for name, entry in schema.attributes.items() if entry.required and name not in provided_names]:
        raise ShapeError(f"needs the attribute {missing[0]!r}")
    defaults = (entry.default_value for name, entry in schema.attributes.items() if name not in provided_names)
    call.attribute.extend(default for default in defaults if default.name)

    # Some operators have a body only at opsets later than the one that introduced them.
    body_versions = sorted(schema.function_opset_versions + schema.context_dependent_function_opset_versions)
    body_version = max((candidate for candidate in body_versions if candidate <= version), default=body_versions[0])
    if body_version in schema.function_opset_versions:
        body = schema.get_function_with_opset_version(body_version)
    else:
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                body_version, call.SerializeToString(), types
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError) as error:
            raise ShapeError(f"is not valid: {error}") from None
    if not body:
        raise ShapeError(f"has inputs or attributes for which ONNX defines no body at opset {body_version}")
    opsets = {"": onnx.defs.onnx_opset_version(), call.domain: body_version}
    function = import_function(onnx.FunctionProto.FromString(body), opsets)
    return bind_attributes(function, import_node(call, opsets | {call.domain: version}).attributes)


def rewrite_nodes(graph: KernelGraph, transform: Callable[[Node], Node]) -> KernelGraph:
    """Return a copy of `graph` with `transform` applied to every node, including those of its subgraphs."""

    def rewrite_node(node: Node) -> Node:
        subgraphs = {
            key: rewrite_nodes(v, transform) for key, v in node.attributes.items() if isinstance(v, KernelGraph)
        }
        node = transform(attrs.evolve(node, attributes={**node.attributes, **subgraphs}) if subgraphs else node)
        return attrs.evolve(node, captures=node.captured_names) if node.subgraphs else node

    return attrs.evolve(graph, nodes=[*map(rewrite_node, graph.nodes)])


def bind_attributes(body: KernelGraph, caller_attributes: Mapping[str, Any]) -> KernelGraph:
    """Return `body` with each attribute reference replaced from `caller_attributes`, or removed if it is absent."""

    def bind_node(node: Node) -> Node:
        values = (
            (key, caller_attributes.get(v.name) if isinstance(v, Reference) else v)
            for key, v in node.attributes.items()
        )
        return attrs.evolve(node, attributes={key: value for key, value in values if value is not None})

    return rewrite_nodes(body, bind_node)


def omit_inputs(body: KernelGraph, omitted_names: Collection[str]) -> KernelGraph:
    """Return `body` with each node input that is in `omitted_names` marked as omitted."""

    def omit_node_inputs(node: Node) -> Node:
        if not any(name in omitted_names for name in node.inputs):
            return node
        return attrs.evolve(node, inputs=tuple("" if name in omitted_names else name for name in node.inputs))

    return rewrite_nodes(body, omit_node_inputs)
