"""Runs a graph in NumPy, a node at a time: with no symbolic size, no pass, no fusion and no kernel."""

import contextlib
from collections import ChainMap, Counter
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import attrs
import numpy as np

from kernelrt.dtypes import FLOAT32, OBJECT, UINT64
from kernelrt.errors import Error, InputError, NodeError, UnsupportedError
from kernelrt.graph import KernelGraph, Node
from kernelrt.graph import primitives as P
from kernelrt.graph.core import constant_folding
from kernelrt.graph.core.rewrite_log import NodeOutput
from kernelrt.graph.core.scope import Scope
from kernelrt.graph.core.value import NotYetKnown, Value
from kernelrt.graph.lowering.driver import find_needed_nodes
from kernelrt.graph.operators import HostCall, Inline, apply_operator
from kernelrt.graph.primitives.containers import Container, ContainerInput, EmptyOptional, list_parts
from kernelrt.graph.weights import Weight
from kernelrt.plan.task_table import RNG_STATE_SLOT
from kernelrt.runtime.dump.tensor_observer import TensorKey

INITIAL_RNG_STATE = np.zeros(2, UINT64)
"""The RNG state of every random operator. Seeded operators then generate the same values on any device."""


@attrs.define(eq=False)
class ReferenceInterpreter:
    """One evaluation of a model."""

    model: KernelGraph
    perturb: Callable[[np.ndarray], np.ndarray] = lambda array: array
    """A function applied to each tensor that a model node reads."""
    on_node_finished: Callable[[], None] = lambda: None
    tensors: dict[TensorKey, np.ndarray] = attrs.Factory(dict)
    """The outputs of the model's nodes, in evaluation order."""
    _iteration_counts: Counter[NodeOutput] = attrs.Factory(Counter)

    def run(self, graph: KernelGraph, feeds: Mapping[str, Any], is_user_graph: bool = True) -> list[Any]:
        """Evaluate `graph` on `feeds` and return its outputs. `is_user_graph` is False for a function's body."""
        output_names, contents = [spec.name for spec in graph.outputs], ChainMap({}, dict(feeds), dict(graph.weights))
        self.run_nodes(find_needed_nodes(graph.nodes, output_names, self.model.functions), contents, is_user_graph)
        return [x.read() if isinstance(x := contents[name], Weight) else x for name in output_names]

    def run_nodes(self, nodes: Sequence[Node], contents: MutableMapping[str, Any], is_user_graph: bool = True) -> None:
        """Evaluate `nodes`, reading their operands from `contents` and adding their outputs to it."""
        for node in nodes:
            operands = {name: x.read() if isinstance(x := contents[name], Weight) else x for name in node.reads}
            if is_user_graph:
                operands = {name: self.perturb(x) if isinstance(x, np.ndarray) else x for name, x in operands.items()}
            for name, content in zip(node.outputs, self._evaluate_node(node, operands, is_user_graph), strict=False):
                contents[name] = content = np.asarray(content) if isinstance(content, np.generic) else content
                if is_user_graph and name and isinstance(content, np.ndarray):
                    self.tensors[
                        TensorKey(node.name, name, self._iteration_counts[result := NodeOutput(node.name, name)])
                    ] = content
                    self._iteration_counts[result] += 1
            self.on_node_finished()

    def _evaluate_node(self, node: Node, operands: Mapping[str, Any], is_user_graph: bool) -> Sequence[Any]:
        try:
            with Scope(origins=(node.name,)).activate() as scope:
                input_contents: dict[Value, Any] = {P.Input(RNG_STATE_SLOT, UINT64, (2,))(): INITIAL_RNG_STATE}
                values = {name: _to_value(content, input_contents) for name, content in operands.items()}
                captured = {inner: values[name] for inner, name in zip(node.captured_names, node.captures, strict=True)}
                while True:
                    try:
                        lowered = apply_operator(node, [*map(values.get, node.inputs)], captured, self.model.functions)
                        break
                    except NotYetKnown as request:
                        scope.observed.update(
                            zip(request.values, _evaluate_values(request.values, input_contents), strict=True)
                        )
                if isinstance(lowered, Inline):
                    named = zip(node.outputs, lowered.body.outputs, strict=False)
                    body = attrs.evolve(lowered.body, outputs=[spec for name, spec in named if name])
                    results = iter(
                        self.run(
                            body,
                            _evaluate_named_values(lowered.bindings, input_contents),
                            is_user_graph and bool(node.subgraphs),
                        )
                    )
                    return [next(results) if name else None for name in node.outputs]
                if isinstance(lowered, HostCall):
                    bodies = [
                        _LoopBodyInterpreter(
                            self, body.graph, _evaluate_named_values(body.constants, input_contents), is_user_graph
                        )
                        for body in lowered.bodies
                    ]
                    return lowered.function(*bodies, *_evaluate_values(lowered.inputs, input_contents))
                return _evaluate_values(lowered[: len(node.outputs)], input_contents)
        except NotImplementedError:
            raise UnsupportedError(
                f"node {node.name!r} ({node.op_type}) has no NumPy reference implementation"
            ) from None
        except NodeError as error:
            raise InputError(f"node {node.name!r} ({node.op_type}) {error}.") from None
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            raise InputError(f"node {node.name!r} ({node.op_type}) cannot take its inputs: {error}") from error


def _to_value(content: Any, input_contents: dict[Value, Any]) -> Value:
    if isinstance(content, np.ndarray):
        return P.create_constant(content)
    if content is None:
        return EmptyOptional()()
    input_contents[value := ContainerInput(len(input_contents), OBJECT, ())()] = content
    return value


def _evaluate_values(values: Sequence[Value | None], input_contents: Mapping[Value, Any]) -> list[Any]:
    """Evaluate `values` in one pass, because the outputs of a node share most of their computation."""
    parts = [x for v in values if v is not None for x in (list_parts(v) if isinstance(v.op, Container) else [v])]
    evaluated = dict(zip(parts, constant_folding.evaluate(parts, input_contents), strict=True))
    return [
        None
        if v is None
        else v.op.evaluate(*(evaluated[x] for x in list_parts(v)))
        if isinstance(v.op, Container)
        else evaluated[v]
        for v in values
    ]


def _evaluate_named_values(values: Mapping[str, Value], input_contents: Mapping[Value, Any]) -> dict[str, Any]:
    return dict(zip(values, _evaluate_values([*values.values()], input_contents), strict=True))


@attrs.frozen(eq=False)
class _LoopBodyInterpreter:
    """Evaluates a loop body through the interface that the Loop and Scan operators call."""

    interpreter: ReferenceInterpreter
    graph: KernelGraph
    captured: Mapping[str, Any]
    is_user_graph: bool

    def __call__(self, *feeds: Any) -> list[Any]:
        arrays = (np.asarray(feed) if isinstance(feed, np.generic) else feed for feed in feeds)
        named = {spec.name: feed for spec, feed in zip(self.graph.inputs, arrays, strict=True)}
        return self.interpreter.run(self.graph, {**self.captured, **named}, self.is_user_graph)

    def get_batch_iteration_count(self, feeds: Sequence[Any], carried: range) -> int:
        return 0

    def infer_output_types(self, *feeds: Any) -> list[tuple[np.dtype, tuple[int, ...]]]:
        with contextlib.suppress(Error, AttributeError):  # a body that never runs may reject its inputs
            return [(x.dtype, x.shape) for x in attrs.evolve(self, is_user_graph=False)(*feeds)]
        return [(spec.dtype or FLOAT32, (0,) * len(spec.shape or ())) for spec in self.graph.outputs]
