"""Selects the initialisers to train."""

from collections.abc import Mapping, Sequence

import attrs

from kernelrt.dtypes import is_float
from kernelrt.errors import InputError, ModelError
from kernelrt.graph import KernelGraph
from kernelrt.graph.model.name_patterns import is_name_match
from kernelrt.training.classification import InitialiserClassifier
from kernelrt.training.inlining import inline_functions
from kernelrt.training.modes import expose_running_statistics
from kernelrt.training.torchscript import recover_parameter_names
from kernelrt.training.trainer_state import remove_training_state
from kernelrt.training.untying import Ties, untie_parameters


@attrs.frozen
class ParameterSelection:
    trainable: tuple[str, ...]
    """The initialisers to train, in the order of their first use."""
    constants: frozenset[str]
    """The initialisers that are classified as constants by their uses or values, and not by exporter metadata."""


def prepare_model(model: KernelGraph, patterns: Sequence[str] | None) -> tuple[KernelGraph, Ties]:
    """Return the model with its functions inlined and an initialiser for each parameter. `patterns` is `trainable`."""
    return untie_parameters(inline_functions(remove_training_state(model)), patterns or ())


def select_parameters(model: KernelGraph, loss: str, patterns: Sequence[str] | None, ties: Ties) -> ParameterSelection:
    """Select the initialisers that `patterns` name, by default all parameters.

    A pattern that is not an initialiser's name selects among the parameters, by their names here or in PyTorch.
    """
    classifier = InitialiserClassifier(model, loss)
    used = classifier.used_initialisers
    parameters = [*filter(classifier.is_parameter, used)]
    aliases = {**recover_parameter_names(model), **model.header.provenance.parameters}
    patterns = ["*"] if patterns is None else patterns
    _check_ambiguous_ties(ties, patterns, parameters, aliases)
    selected = {name for pattern in patterns for name in _match_pattern(model, pattern, used, parameters, aliases)}
    if not selected:
        raise InputError("there is nothing to train: `trainable` is empty")
    if statistics := expose_running_statistics(model)[1].keys() & selected:
        raise InputError(f"{min(statistics)!r} cannot be trained, since it is a batch norm's running statistic")
    constants = frozenset(used).difference(parameters, model.header.provenance.constants)
    return ParameterSelection(tuple(name for name in used if name in selected), constants)


def _has_match(name: str, pattern: str, aliases: Mapping[str, frozenset[str]]) -> bool:
    return any(is_name_match(alias, pattern) for alias in (name, *aliases.get(name, ())))


def _match_pattern(
    model: KernelGraph, pattern: str, used: list[str], parameters: list[str], aliases: Mapping[str, frozenset[str]]
) -> list[str]:
    matched = [name for name in parameters if _has_match(name, pattern, aliases)]
    if pattern in model.weights:
        if not is_float(model.weights[pattern].dtype):
            raise InputError(f"{pattern!r} cannot be trained, since its dtype is {model.weights[pattern].dtype}")
        if pattern not in used:
            raise InputError(f"{pattern!r} cannot be trained, since the loss does not depend on it")
        return [pattern, *(name for name in matched if pattern in aliases.get(name, ()))]
    if not parameters:
        raise InputError("the loss depends on no initialiser that is classified as a weight; list some in `trainable`")
    if not matched:
        examples = ", ".join(repr(min(aliases.get(name) or [name])) for name in parameters[:6])
        raise InputError(f"`trainable` matches no weight {pattern!r}; the model's first weights are {examples}")
    return matched


def _check_ambiguous_ties(
    ties: Ties, patterns: Sequence[str], parameters: list[str], aliases: Mapping[str, frozenset[str]]
) -> None:
    """Reject patterns that select a tensor which may be tied or copied, unless they also say which."""
    for name, source in ties.ambiguous.items():
        is_selected = any(_has_match(each, pattern, aliases) for each in (name, source) for pattern in patterns)
        if is_selected and source in parameters and source not in patterns:
            first, second = (min(aliases.get(each) or [each]) for each in (source, name))
            duplicates = sorted(each for each in ties.ambiguous if ties.ambiguous[each] == source)
            raise ModelError(
                f"the exporter stored {first!r} and {second!r} as one tensor, and the file does not say whether they "
                f"are tied or copies; add {source!r} to `trainable` to tie them, or {', '.join(map(repr, duplicates))} "
                "to train them separately, or export with dynamo=True or do_constant_folding=False"
            )
