"""Exporters store equal tensors once. This gives each parameter that was deduplicated its own initialiser again."""

from collections.abc import Collection, Mapping

import attrs
import numpy as np

from kernelrt.dtypes import is_float
from kernelrt.graph import KernelGraph, Node
from kernelrt.training.inlining import reserve_name
from kernelrt.training.modes import STATISTICS_INDEX
from kernelrt.training.torchscript import (
    GENERATED_NAME,
    find_deduplicated_initialisers,
    find_layer_biases,
    recover_parameter_names,
)


@attrs.frozen
class Ties:
    """Each field maps the name of a tensor to the equal initialiser that the file stores in its place."""

    copies: Mapping[str, str]
    """Copied parameters, which now have their own initialisers. Tensors of one repeated value are not listed."""
    ambiguous: Mapping[str, str]
    """Tensors for which the file does not record whether they are copied or tied. They remain tied."""


def untie_parameters(model: KernelGraph, requested_names: Collection[str]) -> tuple[KernelGraph, Ties]:
    """Return `model` with an initialiser for each copied parameter, and its ties.

    An ambiguous tensor is untied if it is in `requested_names`.
    """
    model, annotated_copies = _split_annotated_parameters(model)
    owners, ambiguous = _classify_duplicates(model, requested_names)
    weights, nodes, copies = dict(model.weights), [], dict(annotated_copies)
    for node in model.nodes:
        weight = weights.get(node.inputs[0]) if node.op_type == "Identity" and node.inputs else None
        if weight and (owner := owners.get(node.outputs[0])):
            weights[owner], copies[owner] = weight.copy(), node.inputs[0]
            if owner != node.outputs[0]:
                nodes.append(attrs.evolve(node, inputs=(owner,)))
        elif weight and is_float(weight.dtype) and is_uniform(weight.read()):
            weights[node.outputs[0]] = weight.copy()
        else:
            nodes.append(node)
    copies = {name: source for name, source in copies.items() if not is_uniform(weights[source].read())}
    return _split_statistics(attrs.evolve(model, weights=weights, nodes=nodes)), Ties(copies, ambiguous)


def is_uniform(elements: np.ndarray) -> bool:
    return bool((elements == elements.flat[:1]).all())


def _split_annotated_parameters(model: KernelGraph) -> tuple[KernelGraph, dict[str, str]]:
    """Apply the metadata of PyTorch's default exporter on which of several equal parameters each node reads."""
    provenance = model.header.provenance
    weights, nodes, used_names = dict(model.weights), [], model.collect_defined_names()
    copies: dict[str, str] = {}
    for node in model.nodes:
        inputs = list(node.inputs)
        for index, name in enumerate(node.inputs if node.outputs else ()):
            copy = provenance.merged.get((node.outputs[0], name))
            if copy and copy not in used_names and name in weights and copies.setdefault(copy, name) == name:
                inputs[index], weights[copy] = copy, weights[name].copy()
        nodes.append(node if tuple(inputs) == node.inputs else attrs.evolve(node, inputs=tuple(inputs)))
    header = attrs.evolve(model.header, provenance=attrs.evolve(provenance, merged={}))
    return attrs.evolve(model, weights=weights, nodes=nodes, header=header), copies


def _classify_duplicates(model: KernelGraph, requested_names: Collection[str]) -> tuple[dict[str, str], dict[str, str]]:
    """For the TorchScript exporter, return the new initialiser that each copy is to read, and `Ties.ambiguous`.

    A duplicate that retains its name is a separate parameter. A renamed one results from folding one use of a
    parameter, so it may also belong to a second call of the same module, or to a module whose weight is tied.
    """
    sources = find_deduplicated_initialisers(model)
    weights = {source: model.weights[source] for source in sources.values()}
    non_uniform = {source for source, x in weights.items() if is_float(x.dtype) and not is_uniform(x.read())}
    owners = {name: name for name, x in sources.items() if x in non_uniform and not GENERATED_NAME.fullmatch(name)}
    named_copies = {name: sources[name] for name in owners}
    parameters, biases = recover_parameter_names(model), find_layer_biases(model)
    uses: dict[tuple[str, str], list[str]] = {}
    for name, source in sorted(sources.items()):
        if source in non_uniform and name not in owners:
            uses.setdefault((source, min(parameters.get(name, [name]))), []).append(name)
    ambiguous = {}
    for (source, parameter), names in uses.items():
        original = min(parameters.get(source, [source]))
        bias, source_bias = biases.get(names[0], ""), biases.get(source, "")
        # Equal matrices are tied if their layers share one bias, or have biases that are not equal.
        is_tied = bias == source_bias or sources.get(bias, bias) != sources.get(source_bias, source_bias)
        if parameter == original or (bias and source_bias and is_tied):
            continue
        is_requested = any(name in requested_names for name in names)
        if is_requested or bias in named_copies or _is_in_copied_module(parameter, original, named_copies):
            owners |= dict.fromkeys(names, names[0])
        else:
            ambiguous[names[0]] = source
    return owners, ambiguous


def _is_in_copied_module(parameter: str, original: str, named_copies: Mapping[str, str]) -> bool:
    """Whether the outermost module that contains `parameter` but not `original` has a copy of an outside parameter."""
    prefixes = (parameter[: index + 1] for index, character in enumerate(parameter) if character == ".")
    module = next((prefix for prefix in prefixes if not original.startswith(prefix)), None)
    if module is None:
        return False
    return any(name.startswith(module) and not source.startswith(module) for name, source in named_copies.items())


def _split_statistics(model: KernelGraph) -> KernelGraph:
    """A new batch norm's statistics equal its scale and bias, so an exporter may store one tensor for both roles."""

    def is_statistic(node: Node, index: int) -> bool:
        return node.op_type == "BatchNormalization" and index >= STATISTICS_INDEX

    operands = {name for node in model.nodes for index, name in enumerate(node.inputs) if not is_statistic(node, index)}
    weights, nodes, used_names = dict(model.weights), [], model.collect_defined_names()
    for node in model.nodes:
        inputs = list(node.inputs)
        for index, name in enumerate(node.inputs):
            is_shared = is_statistic(node, index) and name in operands and name in weights
            if is_shared and is_uniform(weights[name].read()):
                role = "running_mean" if index == STATISTICS_INDEX else "running_var"
                inputs[index] = reserve_name(f"{node.outputs[0]}/{role}", used_names)
                weights[inputs[index]] = weights[name].copy()
        nodes.append(node if tuple(inputs) == node.inputs else attrs.evolve(node, inputs=tuple(inputs)))
    return attrs.evolve(model, weights=weights, nodes=nodes)
