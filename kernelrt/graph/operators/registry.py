"""Finds a node's implementation: a registered function, or a function body from the model or from ONNX."""

import functools
import importlib
import inspect
import pkgutil
from annotationlib import Format
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import attrs

from kernelrt.errors import UnsupportedError
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Value
from kernelrt.graph.model.custom_registry import CUSTOM_OPERATORS, load_plugins
from kernelrt.graph.model.function_bodies import bind_attributes, get_standard_body, has_standard_body, omit_inputs
from kernelrt.graph.model.kernel_graph import KernelGraph, Node
from kernelrt.graph.model.schemas import find_schema
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import Size
from kernelrt.lazy_imports import onnx

NEWEST_OPSETS = {"": 29, "ai.onnx.ml": 5, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1}
"""The newest supported opset of each domain. An operator that a later opset redefines is rejected."""

type OperatorName = tuple[str, str]
"""An operator's (domain, op_type)."""

type HostFunction = Callable[..., Sequence[Any]]
"""A function that runs on the host, and maps a node's input arrays to its outputs."""

type Ints = Value | Sequence[int]
"""Integers that are an attribute in one version of an operator and an input in another."""


@attrs.frozen
class Inline:
    """An operator result that requests lowering `body` in place of the node."""

    body: KernelGraph
    bindings: Mapping[str, Value]
    """The body's inputs and captured values."""


@attrs.frozen(eq=False)
class Body:
    """A subgraph that is compiled separately. Its input shapes are hints, and a run may supply different ones."""

    graph: KernelGraph
    constants: Mapping[str, Value]
    """The captured constants, which the subgraph treats as weights."""


@attrs.frozen(eq=False)
class HostCall:
    """An operator result that requests running `function(*bodies, *inputs)` in Python, between two segments.

    `function` receives an array for each input and, for each body, a function from its inputs to a list of its outputs.
    It returns a sequence with an entry for each of the node's outputs.
    """

    function: HostFunction
    inputs: Sequence[Value | None]
    bodies: Sequence[Body] = ()


@attrs.frozen
class Operator:
    since: int
    function: Callable[..., Any]
    parameters: frozenset[str]
    takes_any_attribute: bool
    on_host: bool
    has_effect: bool

    def apply(
        self, node: Node, inputs: Sequence[Value | None], captured: Mapping[str, Value]
    ) -> Sequence[Value] | Inline | HostCall:
        context = {key: value for key, value in [("node", node), ("captured", captured)] if key in self.parameters}
        result = self.function(*inputs, **node.attributes, **context)
        return [result] if isinstance(result, Value) else result


OPERATORS: dict[OperatorName, list[Operator]] = defaultdict(list)
"""The registered versions of each operator, newest first."""


def onnx_op[Function: Callable[..., Any]](
    *names: str, since: int = 1, domain: str = "", on_host: bool = False, has_effect: bool = False
) -> Callable[[Function], Function]:
    """Return a decorator that registers a function as the operators `names`, by default under its `__name__`.

    The function implements the operator in `domain` from opset `since` onward. It receives inputs by position (None
    where omitted) and attributes by keyword. A parameter named `node` receives the Node, and one named `captured` the
    values that the node's subgraphs read. It returns a Value, a sequence of Values, an Inline or a HostCall.

    Set `on_host` if the operator always runs in NumPy, and `has_effect` if it must run even when its outputs are
    unused.
    """

    def register_function(function: Function) -> Function:
        parameters = inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        operator = Operator(since, function, frozenset(parameters), takes_any, on_host, has_effect)
        for name in names or [function.__name__]:
            OPERATORS[domain, name].append(operator)
            OPERATORS[domain, name].sort(key=lambda entry: -entry.since)
        return function

    return register_function


def host_op[Function: Callable[..., Any]](
    *names: str, since: int = 1, domain: str = ""
) -> Callable[[Function], Function]:
    """Return a decorator that registers an operator that runs in NumPy. The arguments are those of `onnx_op`.

    The decorated function is called once with the node's attributes, and returns a HostFunction.
    """

    def register_function(function: Function) -> Function:
        @functools.wraps(function)
        def create_host_call(*inputs: Value | None, **attributes: Any) -> HostCall:
            return HostCall(function(**attributes), inputs)

        onnx_op(*names, since=since, domain=domain, on_host=True)(create_host_call)
        return function

    return register_function


@functools.cache
def load_operators() -> dict[OperatorName, list[Operator]]:
    """Import the built-in operators and return OPERATORS. A process that only runs cached programs skips this."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")
    return OPERATORS


def find_operator(node: Node) -> Operator | None:
    if node.definition is not None:
        return cast(Operator, node.definition)
    name = node.domain, node.op_type
    if name not in load_operators() and name not in CUSTOM_OPERATORS and node.domain not in NEWEST_OPSETS:
        load_plugins(node.domain)
    versions = OPERATORS.get(name) or cast(list[Operator], CUSTOM_OPERATORS.get(name, []))
    return next((entry for entry in versions if entry.since <= node.version), None)


def _get_unsupported_reason(node: Node) -> str | None:
    """Return why `node` is unsupported, as a suffix for its operator's name, or None if it is supported.

    `node` must not call one of the model's functions.
    """
    schema, operator = find_schema(node.domain, node.op_type, node.version), find_operator(node)
    if node.domain in NEWEST_OPSETS and node.version > (installed := _get_installed_opset(node.domain)):
        return f", newer than the installed onnx's opset {installed}"
    if operator is None:
        if not has_standard_body(node):
            return _describe_similar_operator(node)
        unknown = set(node.attributes) - set(schema.attributes)
    elif schema and schema.since_version > NEWEST_OPSETS.get(node.domain, schema.since_version):
        return f", whose definition changed in opset {schema.since_version}"
    else:
        unknown = set() if operator.takes_any_attribute else set(node.attributes) - operator.parameters
    return f" with the attribute {' and '.join(map(repr, sorted(unknown)))}" if unknown else None


def _describe_similar_operator(node: Node) -> str:
    """Describe a custom operator whose name matches the `op_type` of `node`, or return "" if there is none."""
    for (domain, name), versions in CUSTOM_OPERATORS.items():
        if name.lower() == node.op_type.lower():
            return f", though {name!r} is defined in the domain {domain!r} from version {versions[-1].since}"
    return ""


@functools.cache
def _get_installed_opset(domain: str) -> int:
    return onnx.defs.C.schema_version_map()[domain][1]


def find_missing_operators(graph: KernelGraph) -> dict[str, list[str]]:
    """Map a description of each unsupported operator in `graph` to the names of its nodes."""
    return _group_unsupported_nodes(_walk_operator_nodes(graph, graph.functions, set()))


def _group_unsupported_nodes(nodes: Iterable[Node]) -> dict[str, list[str]]:
    missing: dict[str, list[str]] = defaultdict(list)
    for node in nodes:
        if (reason := _get_unsupported_reason(node)) is not None:
            prefix = f"{node.domain}." if node.domain else ""
            missing[f"{prefix}{node.op_type}-{node.version}{reason}"].append(node.name)
    return missing


def _reject_unsupported_nodes(nodes: Iterable[Node]) -> None:
    """Raise an UnsupportedError that names every unsupported operator among `nodes`, if there is one."""
    if missing := _group_unsupported_nodes(nodes):
        suffixes = {name: f" and {len(nodes) - 1} more" if len(nodes) > 1 else "" for name, nodes in missing.items()}
        entries = (f"{name} (node {nodes[0]!r}{suffixes[name]})" for name, nodes in missing.items())
        description = ", ".join(entries)
        raise UnsupportedError(f"the model has operators that kernelrt lacks: {description}; see kernelrt.custom_op")


def reject_host_nodes(nodes: Sequence[Node]) -> None:
    if nodes:
        description = ", ".join(f"{node.op_type} (node {node.name!r})" for node in nodes)
        raise UnsupportedError(f"host_fallback is off, but only the host can run {description}")


def _walk_operator_nodes(
    body: KernelGraph, functions: Mapping[OperatorName, KernelGraph], seen: set[OperatorName]
) -> Iterator[Node]:
    """Yield the operator nodes of `body`, descending once into each of `functions` that it calls."""
    for node in (node for inner in body.walk() for node in inner.nodes):
        callee = node.domain, node.op_type
        if callee not in functions:
            yield node
        elif callee not in seen:
            seen.add(callee)
            yield from _walk_operator_nodes(functions[callee], functions, seen)


def has_effect(node: Node, functions: Mapping[OperatorName, KernelGraph]) -> bool:
    """Return whether `node`, or a node nested in it, must run even if its outputs are unused."""
    inner_nodes = _walk_operator_nodes(KernelGraph(nodes=[node]), functions, set())
    return any((operator := find_operator(inner_node)) and operator.has_effect for inner_node in inner_nodes)


def check_supported(graph: KernelGraph, host_fallback: bool = True) -> None:
    """Raise an UnsupportedError that names every unsupported operator in `graph`, if there is one.

    If `host_fallback` is false, operators that run only on the host are rejected too.
    """
    nodes = list(_walk_operator_nodes(graph, graph.functions, set()))
    _reject_unsupported_nodes(nodes)
    if not host_fallback:
        reject_host_nodes([node for node in nodes if (operator := find_operator(node)) and operator.on_host])


def apply_operator(
    node: Node,
    inputs: Sequence[Value | None],
    captured: Mapping[str, Value],
    functions: Mapping[OperatorName, KernelGraph],
) -> Sequence[Value] | Inline | HostCall:
    if body := functions.get((node.domain, node.op_type)):
        return _inline_function(bind_attributes(body, {**body.defaults, **node.attributes}), node, inputs, captured)
    _reject_unsupported_nodes([node])
    operator = find_operator(node)
    if operator is None:
        return _inline_function(get_standard_body(node, inputs), node, inputs, captured)
    inputs = list(inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    results = operator.apply(node, inputs, captured)
    if isinstance(results, Sequence) and any(node.outputs[len(results) :]):
        raise ShapeError(f"has {len(node.outputs)} outputs, but the operator produces only {len(results)}")
    return results


def _inline_function(
    body: KernelGraph, node: Node, inputs: Sequence[Value | None], captured: Mapping[str, Value]
) -> Inline:
    if any(node.inputs[len(body.inputs) :]) or any(node.outputs[len(body.outputs) :]):
        raise ShapeError(
            f"has {len(node.inputs)} inputs and {len(node.outputs)} outputs, but calls a function of only "
            f"{len(body.inputs)} inputs and {len(body.outputs)} outputs"
        )
    provided = {spec.name: x for spec, x in zip(body.inputs, inputs, strict=False) if x is not None}
    absent = {spec.name for spec in body.inputs} - set(provided)
    return Inline(omit_inputs(body, absent) if absent else body, {**captured, **provided})


def read_sizes(ints: Ints) -> list[Size]:
    """Return `ints` as sizes that may stay symbolic, as the elements of a shape can."""
    return ints.read_sizes() if isinstance(ints, Value) else list(ints)


def read_literals(ints: Ints) -> list[int]:
    """Return `ints` as literals, for values such as axes that determine the generated code."""
    return [get_assumptions().specialise(size) for size in read_sizes(ints)]


def get_choice[Key, Choice](attribute: str, key: Key, choices: Mapping[Key, Choice]) -> Choice:
    """Return `choices[key]` for an enumerated `attribute`. Raise ShapeError, listing the valid keys, for any other."""
    if key not in choices:
        raise ShapeError(f"requires {attribute} to be one of {', '.join(map(str, choices))}, got {key!r}")
    return choices[key]
