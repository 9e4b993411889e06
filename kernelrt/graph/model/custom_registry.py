"""The table of user-defined operators, which both the graph builder and lowering read."""

import functools
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any, Protocol

import numpy as np

from kernelrt.errors import ModelError, UnsupportedError

ENTRY_POINTS = "kernelrt.operators"
"""Each entry point is named after a domain, and points to the module that defines its custom operators."""


class CustomDefinition(Protocol):
    """The part of a custom operator that the graph builder uses."""

    @property
    def domain(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def since(self) -> int: ...
    @property
    def function(self) -> Callable[..., Any]: ...
    def infer_output_dtypes(self, node: Any, inputs: Mapping[str, np.dtype]) -> dict[str, np.dtype]: ...


CUSTOM_OPERATORS: dict[tuple[str, str], list[CustomDefinition]] = {}
"""The versions of each (domain, name), newest first."""


@functools.cache
def load_plugins(domain: str) -> None:
    """Import the installed modules that declare operators of `domain`."""
    for entry in metadata.entry_points(group=ENTRY_POINTS, name=domain):
        try:
            entry.load()
        except Exception as error:
            raise UnsupportedError(
                f"cannot import {entry.value}, which defines the operators of domain {domain!r}: {error!r}"
            ) from error


def find_custom_operator(reference: str | Callable[..., Any]) -> CustomDefinition:
    """Return the newest version of the custom operator whose function, name or qualified name is `reference`."""
    if isinstance(reference, str) and "." in reference:
        load_plugins(reference.rpartition(".")[0])
    newest = [versions[0] for versions in CUSTOM_OPERATORS.values()]
    matches = [each for each in newest if reference in (each.function, each.name, str(each))]
    if len(matches) > 1:
        raise ModelError(f"operator {reference!r} matches {' and '.join(map(str, matches))}; include its domain")
    if not matches:
        raise UnsupportedError(f"neither ONNX nor kernelrt.custom_op has defined an operator {reference!r}")
    return matches[0]
