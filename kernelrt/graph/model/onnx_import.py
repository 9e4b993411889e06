"""Converts ONNX messages to a KernelGraph. `value_info` is ignored, since real files often have it wrong."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from kernelrt.dtypes import OBJECT
from kernelrt.errors import Error, ModelError, OutOfMemoryError, UnsupportedError
from kernelrt.graph.float_keys import widen_float32
from kernelrt.graph.model.inline_limit import check_expansion
from kernelrt.graph.model.kernel_graph import Header, KernelGraph, ModelSource, Node, Reference, TensorSpec
from kernelrt.graph.model.onnx_file import ByteRange, OpenFile, find_data_file, parse_file, parse_model
from kernelrt.graph.model.torch_metadata import Provenance
from kernelrt.graph.weights import Weight
from kernelrt.lazy_imports import helper, numpy_helper, onnx
from kernelrt.limits import MAX_ELEMENTS, MAX_SUBGRAPH_DEPTH, check_axes

PACKED_SUFFIXES = ("int4", "int2", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn")
"""The name suffixes of the dtypes that a file stores in less than one byte per element."""


def import_model(source: ModelSource) -> KernelGraph:
    reader = _Reader()
    if isinstance(source, onnx.ModelProto):
        model = source
    elif isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
        model, reader.weight_ranges = parse_model(data, "the model")
        reader.read_range = lambda byte_range: np.frombuffer(data, np.uint8)[byte_range.start : byte_range.stop]
    elif isinstance(source, str | os.PathLike):
        file = reader.data_files[""] = OpenFile(Path(source).absolute())
        model, reader.weight_ranges = parse_file(file)
        reader.read_range, reader.model_path = file.read, file.path
    else:
        raise ModelError(f"model must be a path, bytes, a ModelProto or a KernelGraph, got {type(source).__name__}")
    try:
        return reader.read_model(model)
    except Error:
        raise
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
        raise ModelError(f"the model is corrupt: {error}") from error


def import_function(function: onnx.FunctionProto, opsets: Mapping[str, int]) -> KernelGraph:
    """Return the body of `function` as a graph. `opsets` are those of the enclosing model."""
    return _Reader().read_function(function, opsets)


def import_node(node: onnx.NodeProto, opsets: dict[str, int]) -> Node:
    return _Reader().read_node(node, opsets)


def to_numpy_dtype(element_type: int) -> np.dtype:
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(element_type))
    except KeyError:
        raise ModelError(f"{element_type} is not an ONNX element type") from None


def _normalise_domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _import_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {_normalise_domain(_check_utf8(entry.domain)): entry.version for entry in imports}
    for domain, version in opsets.items():
        if not 0 <= version < 1 << 31:
            raise ModelError(
                f"{version} cannot be the version of the opset {domain or 'ai.onnx'!r}; expected 0 <= version < 2**31"
            )
    return opsets


def _check_utf8(name: str | bytes) -> str:
    """Return `name`, or raise ModelError if it is bytes, which protobuf returns for a string that is not UTF-8."""
    if not isinstance(name, str):
        raise ModelError(f"the model is corrupt: the name {name!r} is not UTF-8")
    return name


def _check_shape(dims: Sequence[int], description: str) -> tuple[int, ...]:
    check_axes(len(dims), description)
    if min(dims, default=0) < 0:
        raise ModelError(f"{description} has a negative size: {list(dims)}")
    if math.prod(filter(None, dims)) > MAX_ELEMENTS:
        raise ModelError(f"{description} has sizes too large to address: {list(dims)}")
    return tuple(dims)


def _import_value_info(info: onnx.ValueInfoProto) -> TensorSpec:
    return import_type(_check_utf8(info.name), info.type)


def import_type(name: str, declared: onnx.TypeProto) -> TensorSpec:
    kind, tensor = declared.WhichOneof("value"), declared.tensor_type
    if kind not in (None, "tensor_type"):
        return TensorSpec(name, OBJECT, None, onnx.TypeProto.FromString(declared.SerializeToString()))
    check_axes(len(tensor.shape.dim), f"tensor {name!r}")
    sizes = (
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else _check_utf8(d.dim_param) or None
        for d in tensor.shape.dim
    )
    dtype = to_numpy_dtype(tensor.elem_type) if tensor.elem_type else None
    denotations = tuple(d.denotation for d in tensor.shape.dim)
    return TensorSpec(name, dtype, tuple(sizes) if tensor.HasField("shape") else None, denotations=denotations)


@attrs.define
class _Reader:
    model_path: Path | None = None
    weight_ranges: dict[int, ByteRange] = attrs.Factory(dict)
    read_range: Callable[[ByteRange], np.ndarray] | None = None
    data_files: dict[str, OpenFile] = attrs.Factory(dict)
    depth: int = 0
    """The number of graphs that enclose the one being read."""

    def read_model(self, model: onnx.ModelProto) -> KernelGraph:
        if not model.HasField("graph"):
            raise ModelError("the model has no graph")
        opsets = _import_opsets(model.opset_import)
        graph = self.read_graph(model.graph, opsets, self.weight_ranges)
        declared: dict[str, TensorSpec] = {}
        for spec in graph.inputs:
            if declared.setdefault(spec.name, spec) != spec:
                raise ModelError(f"input {spec.name!r} is declared twice, with different types")
        if missing := graph.list_free_names():
            raise ModelError(f"nothing in the model produces {', '.join(map(repr, missing))}")
        graph.functions = {
            (_normalise_domain(f.domain), _format_overload_name(f.name, f)): self.read_function(f, opsets)
            for f in model.functions
        }
        check_expansion(graph)
        graph.files = [file.path for file in self.data_files.values()]
        graph.metadata = {entry.key: entry.value for entry in model.metadata_props}
        version = model.model_version if model.HasField("model_version") else None
        descriptions = model.doc_string, model.graph.doc_string
        producer = model.producer_name, model.producer_version
        graph.header = Header(
            model.ir_version, *producer, model.domain, version, *descriptions, Provenance.from_model(model)
        )
        return graph

    def read_graph(
        self, graph: onnx.GraphProto, opsets: dict[str, int], weight_ranges: Mapping[int, ByteRange]
    ) -> KernelGraph:
        if not all(info.name for info in graph.output):
            raise ModelError(f"graph {graph.name!r} has an output without a name")
        weights = {
            _check_utf8(tensor.name): self.read_weight(tensor, weight_ranges.get(i))
            for i, tensor in enumerate(graph.initializer)
        }
        weights |= {sparse.values.name: self.read_sparse_weight(sparse) for sparse in graph.sparse_initializer}
        nodes = _sort_topologically([self.read_node(node, opsets) for node in graph.node])
        return KernelGraph(
            graph.name,
            [*map(_import_value_info, graph.input)],
            [*map(_import_value_info, graph.output)],
            nodes,
            weights,
            opsets,
        )

    def read_function(self, function: onnx.FunctionProto, opsets: Mapping[str, int]) -> KernelGraph:
        opsets = {**opsets, **_import_opsets(function.opset_import)}
        nodes = _sort_topologically([self.read_node(node, opsets) for node in function.node])
        defaults = {attribute.name: self.read_attribute(attribute, opsets) for attribute in function.attribute_proto}
        inputs, outputs = [*map(TensorSpec, function.input)], [*map(TensorSpec, function.output)]
        return KernelGraph(function.name, inputs, outputs, nodes, opsets=opsets, defaults=defaults)

    def read_node(self, node: onnx.NodeProto, opsets: dict[str, int]) -> Node:
        name, domain = node.name or f"{node.op_type}:{next(iter(node.output), '')}", _normalise_domain(node.domain)
        names = name, domain, node.op_type, *node.input, *node.output, *(a.name for a in node.attribute)
        if not all(isinstance(text, str) for text in names):
            raise ModelError(f"the model is corrupt: node {name!r} has a name that is not UTF-8")
        if domain == "" and domain not in opsets:
            raise ModelError(f"node {name!r} needs an opset version, but the model imports no ai.onnx opset")
        # ONNX reserves attribute names that begin with two underscores for tools' internal use.
        attributes = {a.name: self.read_attribute(a, opsets) for a in node.attribute if not a.name.startswith("__")}
        op_type, inputs, outputs = _format_overload_name(node.op_type, node), tuple(node.input), tuple(node.output)
        result = Node(op_type, inputs, outputs, attributes, name, domain, opsets.get(domain, 1))
        return attrs.evolve(result, captures=result.captured_names) if result.subgraphs else result

    def read_attribute(self, attribute: onnx.AttributeProto, opsets: dict[str, int]) -> Any:
        if attribute.ref_attr_name:
            return Reference(attribute.ref_attr_name)
        if attribute.type == onnx.AttributeProto.FLOATS:
            # Protobuf's own conversion would lose denormals if this thread flushes them.
            return tuple(widen_float32(np.asarray(attribute.floats, np.float32)).tolist())
        return self._convert_attribute_value(helper.get_attribute_value(attribute), opsets)

    def _convert_attribute_value(self, value: Any, opsets: dict[str, int]) -> Any:
        match value:
            case list():
                return tuple(self._convert_attribute_value(item, opsets) for item in value)
            case bytes():
                return value.decode(errors="surrogateescape")
            case onnx.TensorProto():
                return self.read_weight(value)
            case onnx.SparseTensorProto():
                return self.read_sparse_weight(value)
            case onnx.GraphProto():
                if self.depth == MAX_SUBGRAPH_DEPTH:
                    raise UnsupportedError(f"the model nests subgraphs over {MAX_SUBGRAPH_DEPTH} deep")
                return attrs.evolve(self, depth=self.depth + 1).read_graph(value, opsets, {})
        return value

    def read_weight(self, tensor: onnx.TensorProto, byte_range: ByteRange | None = None) -> Weight:
        dtype, shape = to_numpy_dtype(tensor.data_type), _check_shape(tensor.dims, f"weight {tensor.name!r}")
        read_range, description = self.read_range, f"weight {tensor.name!r}, of {dtype}{list(shape)},"
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            file, byte_range = self._locate_external_data(tensor, dtype)
            read_range = file.read
        if byte_range is None or read_range is None or dtype.name.endswith(PACKED_SUFFIXES) or dtype == OBJECT:
            if byte_range and read_range:
                tensor = onnx.TensorProto(
                    data_type=tensor.data_type, dims=shape, raw_data=read_range(byte_range).tobytes()
                )
            try:
                return Weight.from_array(numpy_helper.to_array(tensor))
            except ValueError as error:
                raise ModelError(f"{description} does not hold that many elements ({error})") from None
        if byte_range.stop - byte_range.start != (expected_bytes := math.prod(shape) * dtype.itemsize):
            raise ModelError(
                f"{description} holds {byte_range.stop - byte_range.start} bytes, expected {expected_bytes}"
            )
        return Weight(dtype, shape, lambda: read_range(byte_range).view(dtype).reshape(shape), in_file=True)

    def read_sparse_weight(self, sparse: onnx.SparseTensorProto) -> Weight:
        description = f"sparse weight {sparse.values.name!r}"
        values, indices = self.read_weight(sparse.values).read(), self.read_weight(sparse.indices).read()
        shape = _check_shape(sparse.dims, description)
        try:
            flat_indices = np.ravel_multi_index(
                *((indices.T, shape) if indices.ndim == 2 else ([indices], math.prod(shape)))
            )
        except ValueError, TypeError:
            raise ModelError(f"{description} has indices that are not within {list(shape)}") from None
        if values.shape != np.shape(flat_indices):
            raise ModelError(f"{description} has {values.size} values for {np.size(flat_indices)} indices")

        def densify() -> np.ndarray:
            try:
                dense = np.full(shape, "", OBJECT) if values.dtype == OBJECT else np.zeros(shape, values.dtype)
            except MemoryError as error:
                raise OutOfMemoryError(f"{description} is too large: {error}") from None
            dense.flat[flat_indices] = values
            return dense

        return Weight(values.dtype, shape, densify)

    def _locate_external_data(self, tensor: onnx.TensorProto, dtype: np.dtype) -> tuple[OpenFile, ByteRange]:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if self.model_path is None:
            raise ModelError(f"weight {tensor.name!r} is in the file {location!r}; load the model by its path")
        if not location or location not in self.data_files:
            if (path := find_data_file(self.model_path, location)) is None:
                raise ModelError(
                    f"weight {tensor.name!r} is at {location!r}, which leads outside the model's directory"
                )
            self.data_files[location] = OpenFile(path)
        file, start = self.data_files[location], int(entries.get("offset", 0))
        default_length = min(file.size - start, math.prod(tensor.dims) * dtype.itemsize)
        byte_range = ByteRange(start, start + int(entries.get("length", default_length)))
        if not 0 <= byte_range.start <= byte_range.stop <= file.size:
            raise ModelError(
                f"{file.path} is truncated: weight {tensor.name!r} "
                f"is at bytes [{byte_range.start}, {byte_range.stop}), but the file has {file.size}"
            )
        return file, byte_range


def _format_overload_name(name: str, message: onnx.NodeProto | onnx.FunctionProto) -> str:
    return f"{name}:{message.overload}" if message.overload else name


def _sort_topologically(nodes: list[Node]) -> list[Node]:
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if producers.setdefault(name, position) != position:
                raise ModelError(f"both {nodes[producers[name]].name!r} and {node.name!r} produce {name!r}")
    edges = [(producers[name], position) for position, n in enumerate(nodes) for name in n.reads if name in producers]
    if all(source < reader for source, reader in edges):
        return nodes
    # This import costs 15 MB, and a model that is already sorted does not need it.
    import networkx as nx

    dependencies = nx.DiGraph(edges)
    dependencies.add_nodes_from(range(len(nodes)))
    try:
        return [nodes[position] for position in nx.lexicographical_topological_sort(dependencies)]
    except nx.NetworkXUnfeasible:
        cycle = " -> ".join(repr(nodes[source].name) for source, _ in nx.find_cycle(dependencies))
        raise ModelError(f"the graph has a cycle: {cycle}") from None
