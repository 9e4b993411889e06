"""Inlines a model's functions, so that training can analyse and rewrite the nodes of each call separately."""

from collections import Counter
from collections.abc import Iterator

import attrs

from kernelrt.graph import KernelGraph, Node
from kernelrt.graph.model.function_bodies import bind_attributes, omit_inputs, rewrite_nodes
from kernelrt.graph.model.schemas import find_schema


def inline_functions(model: KernelGraph) -> KernelGraph:
    """Replace each call by its function's nodes. They take the call's name, which errors and `sharding` refer to."""
    if not model.functions:
        return model
    opsets = {domain: version for body in model.functions.values() for domain, version in body.opsets.items()}
    inliner = _Inliner(attrs.evolve(model, opsets=opsets | model.opsets))
    inlined = inliner.inline_graph(inliner.model)
    callees = {(node.domain, node.op_type) for graph in inlined.walk() for node in graph.nodes}
    return attrs.evolve(inlined, functions={}) if callees.isdisjoint(model.functions) else inlined


def make_node_names_unique(model: KernelGraph) -> KernelGraph:
    """Add a suffix to repeated node names, which ONNX Runtime rejects."""
    used_names = {node.name for graph in model.walk() for node in graph.nodes}
    counts: Counter[str] = Counter()

    def rename_node(node: Node) -> Node:
        counts[node.name] += 1
        if counts[node.name] == 1:
            return node
        return attrs.evolve(node, name=reserve_name(f"{node.name}/{node.op_type}_{counts[node.name]}", used_names))

    return rewrite_nodes(model, rename_node)


def reserve_name(name: str, used_names: set[str]) -> str:
    """Return `name`, extended until it is not in `used_names`, and add it to that set."""
    while name in used_names:
        name += "_"
    used_names.add(name)
    return name


class _Inliner:
    def __init__(self, model: KernelGraph) -> None:
        self.model = model
        self._used_names = {name for graph in model.walk() for name in graph.collect_defined_names()}
        self._call_count = 0

    def inline_graph(self, graph: KernelGraph) -> KernelGraph:
        return attrs.evolve(graph, nodes=[inner for node in graph.nodes for inner in self._inline_node(node)])

    def _inline_node(self, node: Node) -> Iterator[Node]:
        body = self.model.functions.get((node.domain, node.op_type))
        if body and self._can_inline(node, body):
            for inner in self._instantiate_body(node, body):
                yield from self._inline_node(inner)
        else:
            subgraphs = {key: self.inline_graph(x) for key, x in node.attributes.items() if isinstance(x, KernelGraph)}
            node = attrs.evolve(node, attributes={**node.attributes, **subgraphs})
            yield attrs.evolve(node, captures=node.captured_names)

    def _can_inline(self, call: Node, body: KernelGraph) -> bool:
        """Return False if ONNX forbids `call`: it has surplus operands, or the opset of `body` has other schemas."""

        def get_schema_version(node: Node, opset: int) -> int | None:
            schema = find_schema(node.domain, node.op_type, opset)
            return schema and schema.since_version

        if any(call.inputs[len(body.inputs) :]) or any(call.outputs[len(body.outputs) :]):
            return False
        return all(
            get_schema_version(node, node.version) == get_schema_version(node, self.model.opsets.get(node.domain, 1))
            for graph in body.walk()
            for node in graph.nodes
        )

    def _instantiate_body(self, call: Node, body: KernelGraph) -> list[Node]:
        self._call_count += 1
        arguments = {spec.name: name for spec, name in zip(body.inputs, call.inputs, strict=False) if name}
        results = [(spec.name, name) for spec, name in zip(body.outputs, call.outputs, strict=False) if name]
        names = {"": ""} | dict(results) | arguments

        def rename_tensor(name: str) -> str:
            if name not in names:
                names[name] = reserve_name(f"{call.op_type}_{self._call_count}/{name}", self._used_names)
            return names[name]

        def rename_node(node: Node) -> Node:
            subgraphs = {key: rename_graph(x) for key, x in node.attributes.items() if isinstance(x, KernelGraph)}
            inputs, outputs = (tuple(map(rename_tensor, operands)) for operands in (node.inputs, node.outputs))
            attributes = {**node.attributes, **subgraphs}
            return attrs.evolve(node, inputs=inputs, outputs=outputs, attributes=attributes, name=call.name)

        def rename_graph(graph: KernelGraph) -> KernelGraph:
            return attrs.evolve(
                graph,
                inputs=[attrs.evolve(spec, name=rename_tensor(spec.name)) for spec in graph.inputs],
                outputs=[attrs.evolve(spec, name=rename_tensor(spec.name)) for spec in graph.outputs],
                weights={rename_tensor(name): weight for name, weight in graph.weights.items()},
                nodes=[*map(rename_node, graph.nodes)],
            )

        # A graph that the call passes as an attribute reads the caller's names, so it is substituted after renaming.
        defaults = {key: rename_graph(x) if isinstance(x, KernelGraph) else x for key, x in body.defaults.items()}
        renamed = rename_graph(omit_inputs(body, {spec.name for spec in body.inputs} - arguments.keys()))
        nodes = bind_attributes(renamed, {**defaults, **call.attributes}).nodes
        forwarded = [(names[inner], outer) for inner, outer in results if names[inner] != outer]
        version = self.model.opsets.get("", call.version)
        return nodes + [
            Node("Identity", (inner,), (outer,), {}, call.name, version=version) for inner, outer in forwarded
        ]
