"""Recovers parameter names in models from PyTorch's TorchScript exporter (`dynamo=False`), which writes no metadata.

Its constant folding replaces a name such as "head.weight" by "onnx::MatMul_12". What remains is the name of the
layer's bias, and the module path in node names such as "/encoder/head/MatMul".
"""

import re
from collections import defaultdict
from collections.abc import Mapping

from kernelrt.graph import KernelGraph, Node

GENERATED_NAME = re.compile(r"onnx::\w+|\d+")
PARAMETER_NAME = re.compile(r"(\w+\.)*[A-Za-z][A-Za-z_]*\d*")
REPEATED_CALL_SUFFIX = re.compile(r"_\d+$")
RECURRENT_PARAMETERS = {1: ("weight_ih",), 2: ("weight_hh",), 3: ("bias_ih", "bias_hh")}
"""By input index, the parameters that the exporter concatenates for an LSTM, GRU or RNN node."""

type Scope = tuple[str, ...]


def is_torchscript_export(model: KernelGraph) -> bool:
    """Whether TorchScript exported `model`. The default exporter also sets "pytorch", but its nodes start "node_"."""
    return model.header.producer == "pytorch" and not any(node.name.startswith("node_") for node in model.nodes)


def find_deduplicated_initialisers(model: KernelGraph) -> dict[str, str]:
    """Map each initialiser that the exporter replaced by an Identity node to the equal one that it retained."""
    nodes = model.nodes if is_torchscript_export(model) else []
    identities = (node for node in nodes if node.op_type == "Identity" and re.fullmatch(r"Identity_\d+", node.name))
    return {node.outputs[0]: node.inputs[0] for node in identities if node.inputs[0] in model.weights}


def find_scalar_parameters(model: KernelGraph) -> set[str]:
    """Return the named initialisers. This exporter stores a formula's literals in Constant nodes instead."""
    return set(filter(PARAMETER_NAME.fullmatch, model.weights)) if is_torchscript_export(model) else set()


def find_layer_biases(model: KernelGraph) -> dict[str, str]:
    """Map the matrix of each MatMul to the named bias that is added to the product."""
    stored = {*model.weights, *find_deduplicated_initialisers(model)}
    matrices = {node.outputs[0]: node.inputs[-1] for node in model.nodes if node.op_type == "MatMul" and node.inputs}
    additions = (node.inputs for node in model.nodes if node.op_type == "Add" and len(node.inputs) == 2)
    pairs = (pair for inputs in additions for pair in (inputs, inputs[::-1]))
    return {matrices[x]: bias for x, bias in pairs if x in matrices and bias in stored and bias.endswith("bias")}


def recover_parameter_names(model: KernelGraph) -> dict[str, frozenset[str]]:
    """Map each renamed initialiser, deduplicated ones included, to the parameters that it was folded from."""
    stored = {*model.weights, *find_deduplicated_initialisers(model)}
    renamed = set(filter(GENERATED_NAME.fullmatch, stored))
    if not renamed:
        return {}
    modules, biases = _map_scopes_to_modules(model.nodes, stored - renamed), find_layer_biases(model)
    parameters: dict[str, set[str]] = defaultdict(set)
    for node in model.nodes:
        for index, name in enumerate(node.inputs):
            if name not in renamed or node.op_type == "Identity":
                continue
            module, bias = modules[_get_scope(node)], biases.get(name)
            if bias and module in ("", bias.rpartition(".")[0]):
                parameters[name].add(f"{bias.removesuffix('bias')}weight")
            elif module:
                parameters[name].update(f"{module}.{role}" for role in _get_parameter_roles(node, index))
    return {name: frozenset(names) for name, names in parameters.items()}


def _get_scope(node: Node) -> Scope:
    return tuple(node.name.split("/")[1:-1]) if node.name.startswith("/") else ()


def _get_parameter_roles(node: Node, index: int) -> list[str]:
    if node.op_type in ("LSTM", "GRU", "RNN"):
        suffix = REPEATED_CALL_SUFFIX.search(node.name)
        return [f"{role}_l{suffix[0][1:] if suffix else 0}" for role in RECURRENT_PARAMETERS.get(index, ())]
    return ["bias" if index == 2 else "weight"]


def _map_scopes_to_modules(nodes: list[Node], named: set[str]) -> Mapping[Scope, str]:
    """Map each node scope to its module path.

    A scope omits containers that are never called, such as a ModuleDict, so those come from the parameters in `named`.
    """
    scopes = {scope[:length] for scope in map(_get_scope, nodes) for length in range(1, len(scope) + 1)}
    modules: dict[Scope, str] = {(): ""}

    def get_attribute_path(scope: Scope) -> str:
        """Return the part that `scope` adds to its parent. In "/layers.0/layers.0.1", the child repeats the parent."""
        base = REPEATED_CALL_SUFFIX.sub("", scope[-1])
        segment = base if (*scope[:-1], base) in scopes else scope[-1]
        return segment.removeprefix(f"{scope[-2]}.") if len(scope) > 1 else segment

    for node in nodes:
        for name in sorted(named.intersection(node.inputs)):
            scope, module = _get_scope(node), name.rpartition(".")[0]
            while scope:
                paths = (path for path in (get_attribute_path(scope), scope[-1]) if f".{module}".endswith(f".{path}"))
                if (path := next(paths, None)) is None:
                    break
                modules.setdefault(scope, module)
                scope, module = scope[:-1], module.removesuffix(path).removesuffix(".")
    for scope in sorted(scopes - modules.keys(), key=len):
        modules[scope] = f"{modules[scope[:-1]]}.{get_attribute_path(scope)}".removeprefix(".")
    return modules
