"""Custom operators, each of which the user defines as one function of arrays."""

import contextlib
import inspect
import traceback
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import DTypeLike

from kernelrt.dtypes import OBJECT, to_dtype
from kernelrt.errors import Error, InputError, ModelError, UnsupportedError
from kernelrt.graph.core.value import NotYetKnown, Value
from kernelrt.graph.custom.symbolic_size import SymbolicSize
from kernelrt.graph.custom.traced_array import Array, to_value
from kernelrt.graph.model.custom_registry import CUSTOM_OPERATORS
from kernelrt.graph.model.function_bodies import has_standard_body, rewrite_nodes
from kernelrt.graph.model.kernel_graph import KernelGraph, Node
from kernelrt.graph.operators.registry import (
    NEWEST_OPSETS,
    HostCall,
    Operator,
    find_operator,
    load_operators,
)
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.weights import Weight


def custom_op[Function: Callable[..., Any]](
    domain: str,
    name: str | None = None,
    *,
    on_host: bool = False,
    dtypes: DTypeLike | list[DTypeLike | None] | None = None,
    since: int = 1,
) -> Callable[[Function], Function]:
    """Return a decorator that registers a function of NumPy arrays as an operator, and returns it unchanged.

    A node's inputs are passed by position and its attributes by keyword. A returned tuple is several outputs.
    Redefining an operator affects only sessions loaded afterwards.

    Args:
        domain: The operator's ONNX domain.
        name: The operator's type. The default is the function's name.
        on_host: Call the function in NumPy at each run. By default it is traced to primitives, which are compiled,
            fused and differentiated.
        dtypes: The dtype of all outputs, or a list with one for each. None means the first input's dtype.
        since: The first version of the domain that this definition implements.

    Raises:
        InputError: If `domain` is not a string, the function has no name and `name` is None, or kernelrt already has
            the operator.

    >>> @kernelrt.custom_op("com.example")
    ... def Snake(x, *, alpha=1.0):
    ...     return x + np.sin(alpha * x) ** 2 / alpha
    """
    if not isinstance(domain, str):
        raise InputError(
            f'custom_op needs the operator\'s domain, as in @custom_op("com.example"), got domain={domain!r}'
        )
    domain = "" if domain == "ai.onnx" else domain
    declared = tuple(map(_normalise_dtype, dtypes)) if isinstance(dtypes, list | tuple) else _normalise_dtype(dtypes)

    def register(function: Function) -> Function:
        op_type = name or getattr(function, "__name__", "")
        if not op_type or op_type == "<lambda>":
            raise InputError(f'{function!r} has no name; give one, as in custom_op({domain!r}, "Name")')
        newest = Node(op_type, (), (), {}, op_type, domain, NEWEST_OPSETS.get(domain, since))
        if (domain, op_type) in load_operators() or has_standard_body(newest):
            raise InputError(f"kernelrt already has the operator {_format_qualified_name(domain, op_type)}")
        parameters = inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
        has_var_keyword = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        operator = CustomOperator(
            since, function, frozenset(parameters), has_var_keyword, on_host, False, domain, op_type, declared
        )
        others = [each for each in CUSTOM_OPERATORS.get((domain, op_type), ()) if each.since != since]
        CUSTOM_OPERATORS[domain, op_type] = sorted([operator, *others], key=lambda each: -each.since)
        return function

    return register


def _normalise_dtype(dtype: DTypeLike | None) -> np.dtype | None:
    return None if dtype is None else OBJECT if to_dtype(dtype).kind in "UT" else to_dtype(dtype)


def _format_qualified_name(domain: str, name: str) -> str:
    return f"{domain}.{name}" if domain else name


@attrs.frozen
class CustomOperator(Operator):
    domain: str
    name: str
    dtypes: np.dtype | tuple[np.dtype | None, ...] | None

    def __str__(self) -> str:
        return _format_qualified_name(self.domain, self.name)

    def resolve_output_dtypes(self, node: Node, first_dtype: np.dtype | None) -> list[np.dtype | None]:
        """Return the dtype of each output of `node`. An undeclared one is `first_dtype`, the first input's, or None."""
        declared = self.dtypes if isinstance(self.dtypes, tuple) else (self.dtypes,) * len(node.outputs)
        if any(node.outputs[len(declared) :]):
            raise ModelError(
                f"{self._describe_node(node)} has {len(node.outputs)} outputs, "
                f"but custom_op declares {len(declared)} dtypes"
            )
        return [first_dtype if dtype is None else dtype for dtype in declared]

    def infer_output_dtypes(self, node: Node, inputs: Mapping[str, np.dtype]) -> dict[str, np.dtype]:
        """Check the arguments of `node`, which is being added to a graph, and return its output dtypes by name."""
        self._check_arguments(node)
        dtypes = zip(node.outputs, self.resolve_output_dtypes(node, inputs.get("".join(node.inputs[:1]))), strict=False)
        known = {name: dtype for name, dtype in dtypes if dtype is not None}
        if len(known) < len(node.outputs):
            raise ModelError(
                f"{self._describe_node(node)} has no first input, so custom_op requires dtypes= for its outputs"
            )
        return known

    def _check_arguments(self, node: Node) -> None:
        signature = inspect.signature(self.function, annotation_format=Format.FORWARDREF)
        try:
            signature.bind(*node.inputs, **node.attributes)
        except TypeError as error:
            raise ModelError(
                f"{self._describe_node(node)} does not match the signature {self.name}{signature}: {error}"
            ) from None

    def apply(
        self, node: Node, inputs: Sequence[Value | None], captured: Mapping[str, Value]
    ) -> Sequence[Value] | HostCall:
        if node.subgraphs:
            raise UnsupportedError(f"{self._describe_node(node)} has a subgraph, which a custom operator cannot take")
        self._check_arguments(attrs.evolve(node, inputs=node.inputs[: len(inputs)]))
        attributes = {key: _convert_attribute(value) for key, value in node.attributes.items()}
        dtypes = self.resolve_output_dtypes(node, inputs[0].dtype if inputs and inputs[0] is not None else None)

        def run_on_host(*arrays: Any) -> list[np.ndarray]:
            with self._wrap_errors(node, InputError):
                returned = self.function(*map(_to_read_only, arrays), **attributes)
            # The results are copied, since the function may retain them and overwrite them in its next call.
            return [np.array(result, dtype, order="C") for result, dtype in self._check_results(node, returned, dtypes)]

        if self.on_host:
            return HostCall(run_on_host, inputs)
        with self._wrap_errors(node, ModelError):
            returned = self.function(*(None if value is None else Array(value) for value in inputs), **attributes)
        return [to_value(result, dtype) for result, dtype in self._check_results(node, returned, dtypes)]

    def _check_results(
        self, node: Node, returned: Any, dtypes: Sequence[np.dtype | None]
    ) -> list[tuple[Any, np.dtype]]:
        """Return the result in `returned` and its dtype for each output of `node`, checked against `dtypes`."""
        is_multiple = isinstance(returned, tuple) or (
            isinstance(returned, list) and returned and all(isinstance(x, Array | np.ndarray) for x in returned)
        )
        results = list(returned) if is_multiple else [returned]
        if any(node.outputs[len(results) :]):
            raise ModelError(
                f"{self._describe_node(node)} has {len(node.outputs)} outputs, but its function returned {len(results)}"
            )
        checked = []
        for index, (result, dtype) in enumerate(zip(results[: len(node.outputs)], dtypes, strict=False)):
            if (actual_dtype := _infer_result_dtype(result, dtype)) is None:
                raise ModelError(
                    f"{self._describe_node(node)} returned {result!r:.60} for output {index}, not an array"
                )
            if dtype is not None and actual_dtype != dtype:
                raise ModelError(
                    f"{self._describe_node(node)} returned {actual_dtype} for output {index}, "
                    f"where {dtype} is expected; cast it with astype, or pass dtypes= to custom_op"
                )
            checked.append((result, actual_dtype))
        return checked

    def _describe_node(self, node: Node) -> str:
        return f"node {node.name!r} ({self})"

    @contextlib.contextmanager
    def _wrap_errors(self, node: Node, error_type: type[Error]) -> Iterator[None]:
        """Re-raise an exception from the user's function as `error_type`, naming `node` and the source line."""
        try:
            yield
        except ShapeError, NotYetKnown, MemoryError:
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            user_frame = next((frame for frame in frames if frame.filename != __file__), None)
            location = f" at {user_frame.filename}:{user_frame.lineno}" if user_frame else ""
            raise error_type(f"{self._describe_node(node)} raised {type(error).__name__}{location}: {error}") from error


def _infer_result_dtype(result: Any, expected: np.dtype | None) -> np.dtype | None:
    """Return the dtype of `result`, or None if it is not a tensor.

    A Python scalar takes the dtype `expected` if that is of the same kind.
    """
    if isinstance(result, Array):
        return result.dtype
    try:
        array = np.asarray(0 if isinstance(result, SymbolicSize) else result)
    except TypeError, ValueError:
        return None
    if array.dtype == OBJECT and not all(isinstance(element, str) for element in array.flat):
        return None
    if expected is not None and array.dtype.kind in "if" and not hasattr(result, "dtype"):
        scalar = array.dtype.type(0).item()
        if not array.size or (expected != OBJECT and np.result_type(expected, scalar) == expected):
            return expected
    return _normalise_dtype(array.dtype if array.dtype.isnative else array.dtype.newbyteorder())


def _to_read_only(content: Any) -> Any:
    """Return a read-only view of `content`, since an input may be the caller's feed or be read by another node."""
    if isinstance(content, list):
        return [*map(_to_read_only, content)]
    if isinstance(content, np.ndarray):
        content = content.view()
        content.flags.writeable = False
    return content


def _convert_attribute(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_convert_attribute, value))
    return _to_read_only(np.array(value.read())) if isinstance(value, Weight) else value


def bind_definitions(graph: KernelGraph) -> KernelGraph:
    """Return `graph` with the current definition of each custom operator stored in its nodes.

    A session compiles more variants as it runs, and must not mix two definitions. They are also pickled with it.
    """

    def bind_definition(node: Node) -> Node:
        operator = None if (node.domain, node.op_type) in graph.functions else find_operator(node)
        return attrs.evolve(node, definition=operator) if isinstance(operator, CustomOperator) else node

    if not has_custom_operators(graph):
        return graph
    functions = {name: rewrite_nodes(body, bind_definition) for name, body in graph.functions.items()}
    return attrs.evolve(rewrite_nodes(graph, bind_definition), functions=functions)


def has_custom_operators(graph: KernelGraph) -> bool:
    graphs = (inner for outer in (graph, *graph.functions.values()) for inner in outer.walk())
    nodes = (node for inner in graphs for node in inner.nodes if (node.domain, node.op_type) not in graph.functions)
    return any(map(_is_user_defined, filter(None, map(find_operator, nodes))))


def _is_user_defined(operator: Operator) -> bool:
    """Return whether `operator` comes from `custom_op`, or from a call of `onnx_op` outside kernelrt."""
    is_external = inspect.isfunction(operator.function) and not operator.function.__module__.startswith("kernelrt.")
    return is_external or isinstance(operator, CustomOperator)
