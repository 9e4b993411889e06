"""Reads the metadata in which PyTorch's exporter records the origin of each initialiser. Only training uses it.

That exporter stores buffers and folded constants as initialisers, like parameters, and stores equal parameters once.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

if TYPE_CHECKING:
    import onnx

SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
FX_NODE = "pkg.torch.onnx.fx_node"
NAME_SCOPES = "pkg.torch.onnx.name_scopes"
DECLARATION = re.compile(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^'\n]*)'", re.MULTILINE)

METADATA_PREFIX = "kernelrt.training/"
"""A saved model has no exporter metadata, and stores each field of its Provenance under this prefix instead."""


@attrs.frozen
class Provenance:
    """The origins of a model's initialisers. All fields are empty for a file without PyTorch's metadata."""

    constants: frozenset[str] = frozenset()
    """The initialisers that are known to hold no parameter."""
    scalars: frozenset[str] = frozenset()
    """The parameters of one element, such as a temperature, unless an equal constant may have been merged in."""
    merged: Mapping[tuple[str, str], str] = attrs.field(factory=dict, hash=False)
    """By (a node's first output, an initialiser that it reads), a name for the tensor that was merged into it."""
    parameters: Mapping[str, frozenset[str]] = attrs.field(factory=dict, hash=False)
    """By initialiser, the names of the parameters that it stores or was folded from."""

    @staticmethod
    def from_model(model: onnx.ModelProto) -> Provenance:
        graph = model.graph
        if not (declared := DECLARATION.findall(_get_metadata(graph, SIGNATURE))):
            return _parse_metadata(model)
        parameters = {placeholder: target for placeholder, kind, target in declared if kind == "PARAMETER"}
        buffers = {placeholder: target for placeholder, kind, target in declared if kind != "PARAMETER"}
        initialiser_names, parameter_names = {tensor.name for tensor in graph.initializer}, set(parameters.values())
        sources = {target: {target} for _, _, target in declared if target in initialiser_names}
        for value in graph.value_info:
            if value.name in initialiser_names and (
                names := re.findall(r"'([^']*)'", _get_metadata(value, FOLDED_FROM))
            ):
                sources.setdefault(value.name, set()).update(names)
        stored_parameters = {name: frozenset(names & parameter_names) for name, names in sources.items()}
        constants = {name for name, targets in stored_parameters.items() if not targets}
        merged, origins = {}, {name: targets for name, targets in stored_parameters.items() if targets}
        removed_buffers = set(buffers.values()).difference(*sources.values())
        for node, name, referenced in _find_merged_parameters(graph, parameters, stored_parameters):
            copy_name = min(referenced) if name in stored_parameters[name] else f"{min(referenced)}/{name}"
            merged[node.output[0], name], origins[copy_name] = copy_name, referenced
        for node in graph.node if removed_buffers else ():
            # A buffer that equals a parameter, as zeros equal a new bias, must not change with that parameter.
            referenced_buffers = _find_fx_operands(node, buffers) & removed_buffers
            operands = parameter_names.intersection(node.input)
            if (
                len(referenced_buffers) == len(operands) == 1
                and not _find_fx_operands(node, parameters)
                and node.output
            ):
                merged[node.output[0], min(operands)] = min(referenced_buffers)
                constants |= referenced_buffers
        return Provenance(frozenset(constants), _find_scalar_parameters(graph, parameters), merged, origins)

    def to_metadata(self) -> dict[str, str]:
        """Serialise the fields that are not empty, with one entry per line and tabs between an entry's names."""
        fields: dict[str, list[Sequence[str]]] = {
            "constants": [[name] for name in self.constants],
            "scalars": [[name] for name in self.scalars],
            "merged": [[*use, copy_name] for use, copy_name in self.merged.items()],
            "parameters": [[name, *sorted(names)] for name, names in self.parameters.items()],
        }
        return {METADATA_PREFIX + key: "\n".join(sorted(map("\t".join, rows))) for key, rows in fields.items() if rows}


def _parse_metadata(model: onnx.ModelProto) -> Provenance:
    def parse_rows(field: str) -> list[list[str]]:
        return [line.split("\t") for line in str(_get_metadata(model, METADATA_PREFIX + field)).split("\n") if line]

    return Provenance(
        frozenset(row[0] for row in parse_rows("constants")),
        frozenset(row[0] for row in parse_rows("scalars")),
        {(row[0], row[1]): row[2] for row in parse_rows("merged") if len(row) == 3},
        {row[0]: frozenset(row[1:]) for row in parse_rows("parameters")},
    )


def _get_metadata(message: Any, key: str) -> str:
    return next((entry.value for entry in message.metadata_props if entry.key == key), "")


def _find_fx_operands(node: onnx.NodeProto, parameters: Mapping[str, str]) -> set[str]:
    """Return the targets in `parameters` of the placeholders that the FX node of `node` read."""
    return {parameters[x] for x in re.findall(r"%(\w+)", _get_metadata(node, FX_NODE)) if x in parameters}


def _find_scalar_parameters(graph: onnx.GraphProto, parameters: Mapping[str, str]) -> frozenset[str]:
    scalar_names = {tensor.name for tensor in graph.initializer if set(tensor.dims) <= {1}}.intersection(
        parameters.values()
    )
    readers = (node for node in (graph.node if scalar_names else ()) if not scalar_names.isdisjoint(node.input))
    return frozenset(
        scalar_names.difference(*(set(node.input) - _find_fx_operands(node, parameters) for node in readers))
    )


def _find_merged_parameters(
    graph: onnx.GraphProto, parameters: Mapping[str, str], stored_parameters: Mapping[str, frozenset[str]]
) -> Iterator[tuple[onnx.NodeProto, str, frozenset[str]]]:
    """Yield (node, initialiser name, parameter names) for each read of a deduplicated parameter.

    Such a node reads the initialiser of one parameter, but its metadata names another, which no initialiser stores.
    """
    removed_parameters = set(parameters.values()).difference(*stored_parameters.values())
    # An initialiser with one reader was not merged. That node may have a folded batch norm, and its metadata.
    reader_counts = Counter(name for node in graph.node for name in node.input if stored_parameters.get(name))
    for node in graph.node if removed_parameters else ():
        for name in (name for name in node.input if reader_counts[name] > 1):
            attribute_names = {_get_attribute_name(target) for target in stored_parameters[name]}
            referenced = _find_fx_operands(node, parameters)
            if not referenced and name not in stored_parameters[name]:
                # The metadata of a node that reads a folded expression, such as `self.w.T`, names only its module.
                modules = re.findall(r"'([^']*)'", _get_metadata(node, NAME_SCOPES))[-2:-1]
                referenced = {f"{module}.{attribute_name}" for module in modules for attribute_name in attribute_names}
            candidates = (
                removed_parameters.intersection(referenced) if stored_parameters[name].isdisjoint(referenced) else set()
            )
            if len(candidates) > 1:  # The candidates are a layer's weight and its bias.
                candidates = {each for each in candidates if _get_attribute_name(each) in attribute_names}
            if 0 < len(candidates) <= len(attribute_names) and node.output:
                yield node, name, frozenset(candidates)


def _get_attribute_name(parameter: str) -> str:
    return parameter.rpartition(".")[2]
