"""A model's inputs, outputs and metadata, in ONNX Runtime's terms."""

import attrs
import numpy as np

from kernelrt.graph import KernelGraph, TensorSpec
from kernelrt.graph.model.onnx_import import import_type
from kernelrt.lazy_imports import onnx
from kernelrt.runtime import Session
from kernelrt.runtime.device_api.dtype_inference import infer_node_dtypes

NO_VERSION = 2**63 - 1
"""The version that ONNX Runtime reports for a model without one."""

FIRST_IR_WITH_OVERRIDES = 4
"""In earlier IR versions every initialiser had to be listed as an input, so that did not make it overridable."""

NUMPY_USER_DEFINED = 2
ONNX_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}

type Shape = tuple[int | str | None, ...] | None


@attrs.frozen
class NodeArg:
    """An input or output. Its type is a string such as "tensor(float)", and a shape of unknown rank is empty."""

    name: str
    type: str
    _shape: Shape = attrs.field(repr=lambda shape: repr(list(shape or ())))

    @property
    def shape(self) -> list[int | str | None]:
        """The shape, as a new list on each access, because programs write their batch size into it."""
        return list(self._shape or ())

    def __str__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@attrs.define
class ModelMetadata:
    """A model's header fields and custom metadata."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def get_model_metadata(graph: KernelGraph) -> ModelMetadata:
    header = graph.header
    texts = header.producer, graph.name, header.domain, header.description, header.graph_description
    return ModelMetadata(*texts, NO_VERSION if header.version is None else header.version, dict(graph.metadata))


def list_overridable_initializers(graph: KernelGraph) -> list[TensorSpec]:
    if (graph.header.ir_version or FIRST_IR_WITH_OVERRIDES) < FIRST_IR_WITH_OVERRIDES:
        return []
    return [spec for spec in graph.inputs if spec.name in graph.weights]


def list_output_args(session: Session) -> list[NodeArg]:
    outputs = session.outputs
    # The dtype is undeclared, and the model is not compiled until the first run.
    if any(spec.dtype is None for spec in outputs):
        dtypes = {
            name: dtype for typed_node in infer_node_dtypes(session.graph) for name, dtype in typed_node.dtypes.items()
        }
        outputs = [attrs.evolve(spec, dtype=dtypes.get(spec.name)) if spec.dtype is None else spec for spec in outputs]
    return [*map(create_node_arg, session.graph.outputs, outputs, strict=True)]


def create_node_arg(declared: TensorSpec, inferred: TensorSpec | None = None) -> NodeArg:
    """Return the NodeArg of `declared`, completed and corrected by the spec that compilation `inferred`."""
    if (container := declared.container) is not None:
        content = container.optional_type.elem_type if container.HasField("optional_type") else container
        return NodeArg(declared.name, _format_type(container), import_type(declared.name, content).shape)
    inferred = inferred or declared
    return NodeArg(declared.name, format_tensor_type(inferred.dtype), _merge_shapes(declared.shape, inferred.shape))


def _merge_shapes(declared: Shape, inferred: Shape) -> Shape:
    if declared is None or inferred is None or len(declared) != len(inferred):
        return declared if inferred is None else inferred
    pairs = zip(declared, inferred, strict=True)
    return tuple(
        inferred_size if isinstance(inferred_size, int) or declared_size is None else declared_size
        for declared_size, inferred_size in pairs
    )


def to_element_type(dtype: np.dtype | None) -> int:
    return onnx.TensorProto.UNDEFINED if dtype is None else onnx.helper.np_dtype_to_tensor_dtype(dtype)


def format_tensor_type(dtype: np.dtype | None) -> str:
    """Return a type string such as "tensor(float)". NumPy's built-in dtypes are formatted without importing onnx."""
    if dtype is None or dtype.isbuiltin == NUMPY_USER_DEFINED:
        return f"tensor({_format_element_type(to_element_type(dtype))})"
    return f"tensor({ONNX_TYPE_NAMES.get(dtype.name, dtype.name)})"


def _format_element_type(element_type: int) -> str:
    return onnx.TensorProto.DataType.Name(element_type).lower()


def _format_type(declared: onnx.TypeProto) -> str:
    match declared.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_format_type(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_format_type(declared.optional_type.elem_type)})"
        case "map_type":
            return (
                f"map({_format_element_type(declared.map_type.key_type)},{_format_type(declared.map_type.value_type)})"
            )
        case "sparse_tensor_type":
            return f"sparse_tensor({_format_element_type(declared.sparse_tensor_type.elem_type)})"
    return f"tensor({_format_element_type(declared.tensor_type.elem_type)})"
