"""KernelGraph: a model as its author wrote it, in ONNX's operators."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from kernelrt.dtypes import to_dtype
from kernelrt.errors import ModelError
from kernelrt.graph.model.custom_registry import CustomDefinition, find_custom_operator
from kernelrt.graph.model.namespace import NameIndex, create_unique_name, remove_shadowing, rename_in_subgraphs
from kernelrt.graph.model.schemas import find_schema
from kernelrt.graph.model.tensor import Tensor
from kernelrt.graph.model.torch_metadata import Provenance
from kernelrt.graph.weights import Weight
from kernelrt.plan.tensor_spec import TensorSpec as TensorSpec

if TYPE_CHECKING:
    import onnx

type ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto

BUILDER_OPSET = 21
"""The version of the operators in a graph built from Python."""

KERNELRT_DOMAIN = "kernelrt"
COLLECTIVES = {"AllGather", "AllReduce", "Broadcast", "ReduceScatter"}
"""The operators of KERNELRT_DOMAIN. The output of each has its input's dtype."""

TRAINING_DOMAIN = "kernelrt.training"
"""The domain of losses, gradients and optimisers. No device reduces the precision of their operands."""


@attrs.frozen
class Header:
    """A model's descriptive fields. None of them affects what the graph computes."""

    ir_version: int | None = None
    producer: str = ""
    producer_version: str = ""
    domain: str = ""
    version: int | None = None
    description: str = ""
    graph_description: str = ""
    provenance: Provenance = attrs.Factory(Provenance)


@attrs.frozen
class Reference:
    """In a function's body, a reference to the attribute `name` of the calling node."""

    name: str


@attrs.frozen(eq=False)
class Node:
    """One call of an operator.

    An omitted input or output is "". A tensor attribute is a Weight, and a subgraph attribute is a KernelGraph.
    """

    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    name: str
    domain: str = ""
    version: int = BUILDER_OPSET
    captures: tuple[str, ...] = ()
    """The tensors of enclosing graphs that the node's subgraphs read, in the order of `captured_names`."""
    definition: CustomDefinition | None = None
    """In a loaded graph, the definition that the node's custom operator had at load time."""

    @property
    def subgraphs(self) -> list[KernelGraph]:
        """The attributes that are graphs, such as the branches of an If."""
        return [value for value in self.attributes.values() if isinstance(value, KernelGraph)]

    @property
    def captured_names(self) -> tuple[str, ...]:
        """The names by which the subgraphs refer to `captures`."""
        return tuple(dict.fromkeys(name for graph in self.subgraphs for name in graph.list_free_names()))

    @property
    def reads(self) -> list[str]:
        """The names of all tensors that the node reads, including captures."""
        return [name for name in self.inputs + self.captures if name]

    def __str__(self) -> str:
        def format_attribute(value: Any) -> str:
            return f"<graph {value.name}>" if isinstance(value, KernelGraph) else repr(value)

        arguments = [
            *(name or "_" for name in self.inputs),
            *(f"{k}={format_attribute(v)}" for k, v in self.attributes.items()),
        ]
        return f"{', '.join(self.outputs)} = {self.op_type}({', '.join(arguments)})  # {self.name}"


@attrs.define(eq=False)
class KernelGraph:
    """A model's nodes, in topological order. Load a graph with `from_onnx`, or build one:

    >>> graph = KernelGraph()
    >>> x = graph.input("x", "float32", ("batch", 4))
    >>> graph.output("y", graph.op("Relu", x @ np.eye(4) + 1))
    """

    name: str = "main"
    inputs: list[TensorSpec] = attrs.Factory(list)
    """An input that has the name of a weight is optional, and the weight is its default."""
    outputs: list[TensorSpec] = attrs.Factory(list)
    nodes: list[Node] = attrs.Factory(list)
    weights: dict[str, Weight] = attrs.Factory(dict)
    opsets: dict[str, int] = attrs.Factory(lambda: {"": BUILDER_OPSET})
    functions: dict[tuple[str, str], KernelGraph] = attrs.Factory(dict)
    """The bodies of the model's local functions, by domain and name."""
    defaults: dict[str, Any] = attrs.Factory(dict)
    """For a function's body, the default values of the attributes that a caller may omit."""
    metadata: dict[str, str] = attrs.Factory(dict)
    updates: dict[str, str] = attrs.Factory(dict)
    """For each result that a run may write in place, the name of the input of the same type that it overwrites."""
    files: list[Path] = attrs.Factory(list)
    """The model's file and its external data, if it was read from a path."""
    header: Header = Header()
    _name_index: NameIndex = attrs.field(factory=NameIndex, init=False, repr=False)

    @property
    def output_names(self) -> tuple[str, ...]:
        """The names of the outputs in order, without repeats."""
        return tuple(dict.fromkeys(spec.name for spec in self.outputs))

    @property
    def optional_inputs(self) -> Collection[str]:
        """A collection of names that includes those of the inputs with a default."""
        return self.weights

    @staticmethod
    def from_onnx(source: ModelSource) -> KernelGraph:
        """Read a model from `source`: a path, bytes or a ModelProto.

        A file's weights are not read until a device loads them. Raises ModelError if the model cannot be read or is
        invalid, and UnsupportedError if it exceeds a limit in docs/limits.md.
        """
        from kernelrt.graph.model.onnx_import import import_model

        return import_model(source)

    def to_onnx(self) -> onnx.ModelProto:
        """Return the model as one protobuf message. Raises UnsupportedError if the weights exceed its 2 GB limit."""
        from kernelrt.graph.model.onnx_export import export_model

        return export_model(remove_shadowing(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to `path` atomically, as standard ONNX.

        Weights that exceed protobuf's 2 GB limit are written to a second file, named `path` with ".data" appended.
        """
        from kernelrt.graph.model.onnx_export import save_model

        save_model(remove_shadowing(self), path)

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str | None]) -> Tensor:
        """Add an input called `name`, of `dtype` and `shape`, and return it. A variable size is a name or None.

        Raises ModelError if `name` is empty or already in use.
        """
        self._check_new_name(name)
        self.inputs.append(TensorSpec(name, to_dtype(dtype), tuple(shape)))
        return Tensor(self, name, to_dtype(dtype))

    def constant(self, elements: ArrayLike, name: str | None = None) -> Tensor:
        """Add a weight that is a copy of `elements`, and return it. `name` defaults to a generated one.

        Raises ModelError if `name` is already in use.
        """
        array = np.array(elements)
        name = name or create_unique_name(f"constant:{len(self.weights)}", self._has_tensor)
        self._check_new_name(name)
        self.weights[name] = Weight.from_array(array)
        return Tensor(self, name, array.dtype)

    def op(
        self,
        op_type: str | Callable[..., Any],
        /,
        *inputs: Tensor | ArrayLike | None,
        outputs: int = 1,
        **attributes: Any,
    ) -> Any:
        """Add a node, and return its output as a Tensor, or a tuple of them if it has several.

        Args:
            op_type: The name of an ONNX operator or a collective, or the name or function of a custom operator.
            inputs: Tensors of this graph, arrays to add as constants, or None for an omitted input.
            outputs: The number of outputs.
            attributes: The node's attributes.

        Raises:
            UnsupportedError: If no operator `op_type` is defined.
            ModelError: If the inputs or attributes are invalid for the operator, or a tensor is of another graph.
        """
        from kernelrt.graph.model.onnx_export import infer_dtypes

        custom = None
        if not isinstance(op_type, str) or not (op_type in COLLECTIVES or find_schema("", op_type, self.opsets[""])):
            custom = find_custom_operator(op_type)
            op_type = custom.name
        if any(isinstance(x, Tensor) and x.graph is not self for x in inputs):
            raise ModelError(f"{op_type} was given a tensor of another graph")
        opsets = self._merge_opsets(op_type, attributes)
        tensors = [x if x is None or isinstance(x, Tensor) else self.constant(x) for x in inputs]
        name = create_unique_name(f"{op_type}_{len(self.nodes)}", self._has_node)
        results = tuple(create_unique_name(f"{name}:{index}", self._has_tensor) for index in range(outputs))
        attributes = {
            key: Weight.from_array(np.array(v)) if isinstance(v, np.ndarray) else v for key, v in attributes.items()
        }
        operands = tuple("" if x is None else x.name for x in tensors)
        input_dtypes = {x.name: x.dtype for x in tensors if x is not None}
        if custom:
            version = self.opsets.setdefault(custom.domain, custom.since)
            node = Node(op_type, operands, results, attributes, name, custom.domain, version)
            dtypes = custom.infer_output_dtypes(node, input_dtypes)
        elif op_type not in COLLECTIVES:
            node = Node(op_type, operands, results, attributes, name, version=self.opsets[""])
            dtypes = infer_dtypes(rename_in_subgraphs(node, ({*operands, *results},), {}), input_dtypes, opsets)
        elif (len(operands), len(input_dtypes), outputs) == (1, 1, 1):
            node = Node(
                op_type,
                operands,
                results,
                attributes,
                name,
                KERNELRT_DOMAIN,
                self.opsets.setdefault(KERNELRT_DOMAIN, 1),
            )
            dtypes = {results[0]: input_dtypes[operands[0]]}
        else:
            raise ModelError(
                f"{op_type} requires 1 input tensor and outputs=1, got inputs {operands} and outputs={outputs}"
            )
        self.nodes.append(node)
        self.opsets |= opsets
        output_tensors = tuple(Tensor(self, result, dtypes[result]) for result in results)
        return output_tensors[0] if outputs == 1 else output_tensors

    def output(self, name: str, tensor: Tensor) -> None:
        """Add `tensor` as an output called `name`.

        Raises ModelError if `tensor` is not a Tensor of this graph, or if `name` is empty or already in use.
        """
        if not isinstance(tensor, Tensor):
            raise ModelError(f"output {name!r} must be a Tensor, got {type(tensor).__name__}")
        if tensor.graph is not self:
            raise ModelError(f"output {name!r} was given a tensor of another graph")
        self._check_new_name(name)
        node_name = create_unique_name(name, self._has_node)
        self.nodes.append(Node("Identity", (tensor.name,), (name,), {}, node_name, version=self.opsets[""]))
        self.outputs.append(TensorSpec(name, tensor.dtype))

    def _has_tensor(self, name: str) -> bool:
        self._name_index.update(self)
        return name in self.weights or name in self._name_index.tensor_names

    def _has_node(self, name: str) -> bool:
        self._name_index.update(self)
        return name in self._name_index.node_names

    def _check_new_name(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise ModelError(f"a tensor's name must be a non-empty string, got {name!r}")
        if self._has_tensor(name):
            raise ModelError(f"the graph already has a tensor named {name!r}")

    def _merge_opsets(self, op_type: str, attributes: Mapping[str, Any]) -> dict[str, int]:
        """Return this graph's opsets with those of the subgraphs in `attributes`, since ONNX stores only one set."""
        opsets = dict(self.opsets)
        for key, value in attributes.items():
            for subgraph in value.walk() if isinstance(value, KernelGraph) else ():
                if subgraph is self:
                    raise ModelError(f"attribute {key!r} of {op_type} contains the graph that the node is added to")
                for domain, version in subgraph.opsets.items():
                    if opsets.setdefault(domain, version) != version:
                        raise ModelError(
                            f"attribute {key!r} of {op_type} has opset {version} for domain {domain!r}, "
                            f"but the graph has {opsets[domain]}"
                        )
        return opsets

    def collect_defined_names(self) -> set[str]:
        """Return the names of the graph's inputs, weights and node outputs."""
        return {*(spec.name for spec in self.inputs), *self.weights, *(n for node in self.nodes for n in node.outputs)}

    def list_free_names(self) -> list[str]:
        """Return the names that this subgraph reads from its enclosing graphs."""
        defined = self.collect_defined_names()
        read_names = [*(name for node in self.nodes for name in node.reads), *(spec.name for spec in self.outputs)]
        return [name for name in dict.fromkeys(read_names) if name not in defined]

    def walk(self) -> Iterator[KernelGraph]:
        """Yield this graph and every subgraph nested in it."""
        yield self
        for node in self.nodes:
            for graph in node.subgraphs:
                yield from graph.walk()

    def copy_with_private_weights(self) -> KernelGraph:
        """Return a copy with separate Weight objects, whose readers can be replaced without affecting this graph."""

        def copy_subgraphs(node: Node) -> Node:
            subgraphs = {
                k: v.copy_with_private_weights() for k, v in node.attributes.items() if isinstance(v, KernelGraph)
            }
            return attrs.evolve(node, attributes={**node.attributes, **subgraphs}) if subgraphs else node

        weights = {name: weight.copy() for name, weight in self.weights.items()}
        nodes = [copy_subgraphs(node) for node in self.nodes]
        return attrs.evolve(self, inputs=list(self.inputs), outputs=list(self.outputs), nodes=nodes, weights=weights)

    def __str__(self) -> str:
        lines = [*(f"{name} = weight {weight}" for name, weight in self.weights.items()), *map(str, self.nodes)]
        lines.append(f"return {', '.join(map(str, self.outputs))}")
        return "\n    ".join([f"graph {self.name}({', '.join(map(str, self.inputs))}):", *lines])

    def __repr__(self) -> str:
        return f"<KernelGraph {self.name!r}: {len(self.nodes)} nodes>"
