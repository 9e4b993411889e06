"""Converts a KernelGraph to ONNX protobuf messages."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import attrs
import numpy as np

from kernelrt.atomic_write import open_atomic_writer
from kernelrt.dtypes import OBJECT, UINT8
from kernelrt.errors import ModelError, UnsupportedError
from kernelrt.graph.model.kernel_graph import KernelGraph, Node, Reference, TensorSpec
from kernelrt.graph.model.onnx_import import PACKED_SUFFIXES, to_numpy_dtype
from kernelrt.graph.model.torch_metadata import METADATA_PREFIX
from kernelrt.graph.weights import Weight
from kernelrt.lazy_imports import helper, numpy_helper, onnx

FUNCTIONS_IR_VERSION = 10
"""The first IR version that has functions with overloads and default attributes."""

INITIALISERS_IR_VERSION = 4
"""The first IR version in which an initialiser need not be an input of the graph."""

MAX_INLINE_BYTES = 2**31 - 2**26
"""The limit on the weight bytes in one message. Protobuf allows 2 GiB, and the nodes need part of that."""

MIN_EXTERNAL_BYTES = 4096
"""Smaller weights stay in the model, where shape inference can read them."""


def _count_bytes(weight: Weight) -> int:
    return math.prod(weight.shape) * weight.dtype.itemsize


def _can_fit_one_message(graph: KernelGraph) -> bool:
    return sum(_count_bytes(weight) for inner in graph.walk() for weight in inner.weights.values()) <= MAX_INLINE_BYTES


def export_model(graph: KernelGraph, external: Sequence[onnx.TensorProto] = ()) -> onnx.ModelProto:
    """Return `graph` as a ModelProto. The tensors in `external` replace the weights already written to a file."""
    external_names = {tensor.name for tensor in external}
    graph = attrs.evolve(
        graph, weights={name: weight for name, weight in graph.weights.items() if name not in external_names}
    )
    if not _can_fit_one_message(graph):
        raise UnsupportedError(
            f"the weights exceed the {MAX_INLINE_BYTES:,} bytes that fit in one ONNX message; "
            "`save` writes the main graph's weights to a separate file"
        )
    model = helper.make_model(_export_graph(graph), opset_imports=_export_opsets(graph))
    model.graph.initializer.extend(external)
    model.functions.extend(_export_function(domain, name, body) for (domain, name), body in graph.functions.items())
    _write_header(model, graph)
    if any(spec.shape is None and spec.container is None for spec in graph.outputs):
        # onnx.checker requires the rank of every output.
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        del model.graph.value_info[:]
    return model


def _write_header(model: onnx.ModelProto, graph: KernelGraph) -> None:
    header = graph.header
    # An older IR version is retained, since the runtimes that read the original may not read a newer one.
    ir_version = FUNCTIONS_IR_VERSION if graph.functions else header.ir_version or FUNCTIONS_IR_VERSION
    required_version = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = max(min(ir_version, FUNCTIONS_IR_VERSION), INITIALISERS_IR_VERSION, required_version)
    model.producer_name, model.producer_version = header.producer or "kernelrt", header.producer_version
    model.domain, model.doc_string, model.graph.doc_string = header.domain, header.description, header.graph_description
    if header.version is not None:
        model.model_version = header.version
    metadata = {key: text for key, text in graph.metadata.items() if not key.startswith(METADATA_PREFIX)}
    helper.set_model_props(model, metadata | header.provenance.to_metadata())


def _write_weights(graph: KernelGraph, file: BinaryIO, location: str) -> Iterator[onnx.TensorProto]:
    for name, weight in graph.weights.items():
        if weight.dtype != OBJECT and _count_bytes(weight) >= MIN_EXTERNAL_BYTES:
            elements, start = weight.read(), file.tell()
            is_packed = weight.dtype.name.endswith(PACKED_SUFFIXES)
            file.write(numpy_helper.from_array(elements).raw_data if is_packed else elements.ravel().view(UINT8).data)
            element_type = helper.np_dtype_to_tensor_dtype(weight.dtype)
            tensor = onnx.TensorProto(name=name, dims=weight.shape, data_type=element_type, data_location="EXTERNAL")
            for key, value in ("location", location), ("offset", start), ("length", file.tell() - start):
                tensor.external_data.add(key=key, value=str(value))
            yield tensor


def save_model(graph: KernelGraph, path: str | os.PathLike[str]) -> None:
    """Write `graph` to `path`. Weights that exceed MAX_INLINE_BYTES go to `path` with ".data" appended."""
    data_path = Path(f"{os.fspath(path)}.data")
    with open_atomic_writer(path) as file:
        if _can_fit_one_message(graph):
            file.write(export_model(graph).SerializeToString())
        else:
            with open_atomic_writer(data_path) as weights:
                file.write(export_model(graph, [*_write_weights(graph, weights, data_path.name)]).SerializeToString())


def infer_dtypes(node: Node, inputs: Mapping[str, np.dtype], opsets: Mapping[str, int]) -> dict[str, np.dtype]:
    """Check `node` against its operator's schema, and return its output dtypes by name, for the dtypes `inputs`."""
    schema = onnx.defs.get_schema(node.op_type, node.version)
    types = {name: export_type(TensorSpec(name, dtype)) for name, dtype in {"": None, **inputs}.items()}
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    try:
        outputs = onnx.shape_inference.infer_node_outputs(schema, export_node(node), types, opset_imports=imports)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ModelError(f"{node.op_type} of {', '.join(map(str, inputs.values()))}: {error}") from None
    return {name: to_numpy_dtype(outputs[name].tensor_type.elem_type) for name in node.outputs}


def export_node(node: Node) -> onnx.NodeProto:
    op_type, _, overload = node.op_type.partition(":")
    message = helper.make_node(
        op_type, node.inputs, node.outputs, node.name, domain=node.domain, overload=overload or None
    )
    message.attribute.extend(
        _export_attribute(key, value, _find_attribute_type(node, key)) for key, value in node.attributes.items()
    )
    return message


def _find_attribute_type(node: Node, key: str) -> Any:
    """Return the type that the schema of `node` declares for the attribute `key`, or None.

    The value may not determine the type: it may be an empty list, a reference, or an integer for a float attribute.
    """
    if not onnx.defs.has(node.op_type, node.version, node.domain):
        return None
    declared: Any = onnx.defs.get_schema(node.op_type, node.version, node.domain).attributes.get(key)
    return declared and int(declared.type)


def _export_attribute(key: str, value: Any, declared_type: Any = None) -> onnx.AttributeProto:
    def convert_item(item: Any) -> Any:
        match item:
            case tuple() | list():
                return [*map(convert_item, item)]
            case str():
                return item.encode(errors="surrogateescape")
            case Weight():
                return numpy_helper.from_array(item.read())
            case KernelGraph():
                return _export_graph(item)
        return float(item) if declared_type in (onnx.AttributeProto.FLOAT, onnx.AttributeProto.FLOATS) else item

    if isinstance(value, Reference):
        return onnx.AttributeProto(name=key, ref_attr_name=value.name, type=declared_type)
    key = "value" if key == "sparse_value" else key
    return helper.make_attribute(
        key, convert_item(value), attr_type=(declared_type or onnx.AttributeProto.INTS) if value == () else None
    )


def _export_opsets(graph: KernelGraph) -> list[onnx.OperatorSetIdProto]:
    return [helper.make_opsetid(domain, version) for domain, version in graph.opsets.items()]


def export_type(spec: TensorSpec) -> onnx.TypeProto:
    if spec.container is not None or spec.dtype is None:
        return spec.container or onnx.TypeProto()
    declared = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(spec.dtype), spec.shape)
    for dimension, denotation in zip(declared.tensor_type.shape.dim, spec.denotations, strict=False):
        if denotation:
            dimension.denotation = denotation
    return declared


def _export_graph(graph: KernelGraph) -> onnx.GraphProto:
    inputs, outputs = (
        [helper.make_value_info(s.name, export_type(s)) for s in specs] for specs in (graph.inputs, graph.outputs)
    )
    weights = [numpy_helper.from_array(weight.read(), name) for name, weight in graph.weights.items()]
    return helper.make_graph([*map(export_node, graph.nodes)], graph.name, inputs, outputs, weights)


def _export_function(domain: str, name: str, body: KernelGraph) -> onnx.FunctionProto:
    name, _, overload = name.partition(":")
    values = (value for graph in body.walk() for node in graph.nodes for value in node.attributes.values())
    required = sorted({value.name for value in values if isinstance(value, Reference)} - set(body.defaults))
    defaults = [_export_attribute(key, value) for key, value in body.defaults.items()]
    inputs, outputs = ([spec.name for spec in specs] for specs in (body.inputs, body.outputs))
    nodes = [*map(export_node, body.nodes)]
    return helper.make_function(
        domain, name, inputs, outputs, nodes, _export_opsets(body), required, defaults, overload=overload
    )
